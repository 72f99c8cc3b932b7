"""Which data share a sky, and so a set of images."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.names import file_stamp, safe_name, sky_key
from lofarfa.settings.image import ImageSettings
from lofarfa.sky.beam import beam_name
from lofarfa.sky.grid import SkyGrid, choose_grid

_MOST_CUBE_PIXELS = 2**28  # a file of 1 GB
#: From I, Q, U and V to XX, YY, Re XY and Im XY, and to the same of RR, LL and RL.
_LINEAR = np.array([[1.0, 1, 0, 0], [1, -1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
_CIRCULAR = _LINEAR[:, [0, 2, 3, 1]]


@dataclass(frozen=True, eq=False)
class Epoch:
    """The data of one `sky_key` from `start_s` until before `stop_s`. A run's only one has no name.

    Attributes
    ----------
    edges_hz : of the planes of its cube
    feed_mueller : as the function of that name gives it
    """

    name: str
    key: Any
    start_s: float
    stop_s: float
    grid: SkyGrid
    edges_hz: NDArray[np.float64]
    feed_mueller: NDArray[np.float64] | None

    def channel(self, frequency_hz: float) -> int:
        """The plane that holds a subband."""
        return int(self.edges_hz[1:-1].searchsorted(frequency_hz, side="right"))

    def holds(self, time_s: float) -> bool:
        return self.start_s <= time_s < self.stop_s


def feed_mueller(chunk: Chunk) -> NDArray[np.float64] | None:
    """What the feeds alone make of I, Q, U and V, where the beam is not known; None where it is.

    Data of an array that tracks were calibrated by other programs, and keep the signs of their file.
    """
    is_circular = chunk.polarisations[0][0] in "RL"
    if chunk.phase_centre is None and not (is_circular or chunk.array.unknown_beam):
        return None
    sign = -1 if chunk.phase_centre is not None and chunk.ms_is_conjugate else 1
    return (_CIRCULAR if is_circular else _LINEAR) * [[1], [1], [1], [sign]]


def _channel_edges(chunks: Sequence[Chunk], count: int) -> NDArray[np.float64]:
    """Evenly spaced subbands fall evenly into the channels, and on their middles if they are as many."""
    subbands_hz = np.unique(np.concatenate([chunk.subband_frequencies_hz for chunk in chunks]).round(-2))
    if count > len(subbands_hz):
        raise InputError(
            f"--channels-out {count} is more than the {len(subbands_hz)} subbands of {chunks[0].array.label}"
        )
    half_hz = np.ptp(subbands_hz) / max(len(subbands_hz) - 1, 1) / 2
    return np.linspace(subbands_hz[0] - half_hz, subbands_hz[-1] + half_hz, count + 1)


def _refuse_impossible(grid: SkyGrid, chunks: Sequence[Chunk], settings: ImageSettings) -> None:
    label = chunks[0].array.label
    if settings.channels_out * len(settings.stokes) * grid.size**2 > _MOST_CUBE_PIXELS:
        raise InputError("each cube would take over 1 GB: lower --channels-out or --size")
    if (settings.min_baseline or 0) * grid.resolution >= 1:
        raise InputError(
            f"--min-baseline leaves nothing: {label}'s longest is {1 / grid.resolution:.4g} wavelengths"
        )
    if settings.polarised and all(len(chunk.polarisations) < 4 for chunk in chunks):
        products = " and ".join(chunks[0].polarisations)
        raise InputError(
            f"--stokes IQUV needs all four correlation products, and {label} has only {products}"
        )
    if settings.beam_corrected and feed_mueller(chunks[0]) is not None:
        raise InputError(
            f"--beam-corrected needs the beam of {label}, which is known only for single dipoles"
        )


def _spans(times_s: np.ndarray, most_s: float) -> list[np.ndarray]:
    """Cut sorted times at long gaps, then into equal parts that are short enough."""
    parts = []
    for run in np.split(times_s, np.flatnonzero(np.diff(times_s) > most_s) + 1):
        count = int(np.ceil((run[-1] - run[0]) / most_s)) or 1
        parts += np.split(run, np.searchsorted(run, np.linspace(run[0], run[-1], count + 1)[1:-1]))
    return [part for part in parts if len(part)]


def find_epochs(chunks: Sequence[Chunk], settings: ImageSettings) -> list[Epoch]:
    """All-sky data share a grid, about their middle zenith, for `settings.span`; tracked fields always do."""
    groups: dict[Any, list[Chunk]] = defaultdict(list)
    for chunk in chunks:
        groups[sky_key(chunk)].append(chunk)
    found = []
    for key, members in groups.items():
        array = max((member.array for member in members), key=lambda array: array.baseline_range_m[1])
        centre, highest_hz = members[0].phase_centre, max(member.frequencies_hz.max() for member in members)
        times_s = members[0].times_s
        for member in members[1:]:
            if not np.array_equal(member.times_s, times_s):
                times_s = np.union1d(times_s, member.times_s)
        spans = _spans(times_s, settings.span if centre is None else np.inf)
        edges = [-np.inf, *((a[-1] + b[0]) / 2 for a, b in itertools.pairwise(spans)), np.inf]
        beam_name(array, highest_hz)  # loads the stations' frames once, and not in each worker
        edges_hz = _channel_edges(members, settings.channels_out)
        for span, start_s, stop_s in zip(spans, edges[:-1], edges[1:], strict=True):
            grid = choose_grid(
                array,
                centre,
                (span[0] + span[-1]) / 2,
                highest_hz,
                size=settings.size,
                field_deg=settings.field,
            )
            _refuse_impossible(grid, members, settings)
            name = file_stamp(span[0] - members[0].integration_s / 2).removesuffix(".000")
            if len(groups) > 1:
                name += "_" + safe_name(array.label)
            found.append(Epoch(name, key, start_s, stop_s, grid, edges_hz, feed_mueller(members[0])))

    if len(found) == 1:
        return [replace(found[0], name="")]
    seen: Counter[str] = Counter()
    for number, epoch in enumerate(found):
        seen[epoch.name] += 1
        if seen[epoch.name] > 1:
            found[number] = replace(epoch, name=f"{epoch.name}_{seen[epoch.name]}")
    return found
