"""What the leader keeps of each fitted unit between the two passes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lofarfa.formats.chunk import Chunk
from lofarfa.imaging.epochs import Epoch
from lofarfa.imaging.fitting import Fitted, Overview
from lofarfa.imaging.packing import load
from lofarfa.imaging.scaling import ScaleGroup, Scalings
from lofarfa.imaging.visibilities import Visibilities


@dataclass(frozen=True, eq=False)
class Stored:
    """The part of a unit that lies in one epoch.

    Attributes
    ----------
    path, input : the file of its fits, and the one that its data came from
    label, span_s : of its array, and its first and last time
    n_samples, n_baselines : how many times and subbands it has there, and the baselines of each
    is_fitted : False if it is too sparse for a fit, and has only its dirty image to give
    is_first : of its unit's parts. That one gives the unit's rows
    """

    path: Path
    input: Path
    label: str
    epoch: Epoch
    span_s: tuple[float, float]
    subbands: tuple[ScaleGroup, ...]
    n_samples: int
    n_baselines: int
    is_fitted: bool
    is_first: bool

    def own(self, scalings: Scalings) -> Scalings:
        """The few that a job on this unit needs to be sent."""
        return {subband: scalings[subband] for subband in self.subbands}

    def load(self, scalings: Scalings) -> Fitted:
        return load(self.path, body=True).scaled(scalings)

    def samples(self, fitted: Fitted) -> list[Visibilities]:
        """Subband by subband."""
        own = [sample for sample in fitted.samples.values() if self.epoch.holds(sample.time_s)]
        return sorted(own, key=lambda sample: sample.frequency_hz)


def stored_parts(unit: Chunk, path: Path, overview: Overview, epochs: Sequence[Epoch]) -> Iterator[Stored]:
    """One for each of its sky's epochs that the unit has samples in."""
    is_first, span_s = True, (float(unit.times_s[0]), float(unit.times_s[-1]))
    for epoch in epochs:
        if counts := [count for time_s, _, count in overview.samples if epoch.holds(time_s)]:
            own = (tuple(overview.levels), len(counts), counts[0], bool(overview.factors), is_first)
            yield Stored(path, unit.path, unit.array.label, epoch, span_s, *own)
            is_first = False
