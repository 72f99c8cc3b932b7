"""What `subtract` and `locate` share: their checks, their policy, and the list of what they find."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.execution.plan import find_series, series_key
from lofarfa.execution.run import Run
from lofarfa.execution.step import Done, Step, Task
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.sky_map import diffuse_sky
from lofarfa.rfi.clean import Cleaning, Preview, clean, clean_together, preview_subbands
from lofarfa.rfi.given import load_signatures
from lofarfa.rfi.linking import Linker
from lofarfa.rfi.masts import Peak, choose_epochs, find_masts
from lofarfa.rfi.policy import Policy
from lofarfa.settings.subtract import RfiSettings
from lofarfa.sky import catalogue
from lofarfa.sky.block import Block

LEAST_ANTENNAS = 5
_LEAST_TO_SHARE_GAINS = 64  # integrations, from which one more solution saves several


@dataclass(frozen=True, eq=False)
class RfiTask:
    """What a worker needs for a unit. A sky model is large, and so each worker loads it itself."""

    policy: Policy
    settings: RfiSettings

    @property
    def full_policy(self) -> Policy:
        return replace(self.policy, diffuse=diffuse_sky(self.settings.sky_model))


class CleaningTask(RfiTask, ABC):
    """Cleans a unit, or several small ones at once, and makes something of each result."""

    def __call__(self, block: Block) -> Done:
        return self.done(block, clean(block, self.full_policy, self.settings))

    def together(self, blocks: Sequence[Block], tasks: Sequence[Self]) -> list[Done]:
        cleanings = clean_together(blocks, [task.full_policy for task in tasks], self.settings)
        return [task.done(block, own) for task, block, own in zip(tasks, blocks, cleanings, strict=True)]

    @abstractmethod
    def done(self, block: Block, cleaning: Cleaning) -> Done: ...


class _PreviewTask(RfiTask):
    def __call__(self, block: Block) -> Done:
        return Done(block, [], preview_subbands(block, self.full_policy, self.settings))


class RfiStep(Step):
    settings: RfiSettings
    cross_hands = spectra = True
    least_times = 8

    def __init__(self, run: Run, folder: Path, chunks: Sequence[Chunk], settings: RfiSettings) -> None:
        super().__init__(run, folder, chunks, settings)
        for chunk in chunks:
            if len(chunk.array) < LEAST_ANTENNAS:
                raise InputError(
                    f"{chunk.path.name} has {len(chunk.array)} antennas, and it takes "
                    f"{LEAST_ANTENNAS} to tell an interferer from the sky: flag it instead"
                )
        diffuse_sky(settings.sky_model)  # a bad file is refused before any work
        protect = catalogue.find_sources(settings.protect)
        self.policy = Policy(odds=settings.odds, protect=protect, average_s=settings.average)
        if settings.signatures:
            signatures, frequency_hz = load_signatures(settings.signatures, chunks)
            self.policy = replace(self.policy, signatures=signatures, signatures_hz=frequency_hz)
        self.linker = Linker()
        self._epochs: list[Chunk] = []
        self._masts: dict[Hashable, tuple[Peak, ...]] = {}
        self._gains: dict[Hashable, dict[float, NDArray]] = defaultdict(dict)

    def preview(self) -> list[tuple[Chunk, Task]]:
        """A few snapshots of each subband that the run follows for long."""
        for series in find_series(self.chunks).values():
            places = choose_epochs(series.times_s)
            if not len(places) and len(series.times_s) >= _LEAST_TO_SHARE_GAINS:
                places = np.array([len(series.times_s) // 2])
            if series.chunks[0].phase_centre is None:
                self._epochs += [series.cuts(place[None])[0] for place in places]
        return [(chunk, _PreviewTask(self.policy, self.settings)) for chunk in self._epochs]

    def previewed(self, results: list[list[Preview] | None]) -> None:
        epochs: dict[Hashable, list[list[list[Peak]]]] = defaultdict(list)
        arrays = {series_key(chunk): chunk.array for chunk in self._epochs}
        for chunk, previews in zip(self._epochs, results, strict=True):
            if previews:
                epochs[series_key(chunk)].append([preview.peaks for preview in previews])
                self._gains[series_key(chunk)][chunk.times_s[0]] = np.array([one.gains for one in previews])
        for key, peaks in epochs.items():
            self._masts[key] = tuple(
                m for own in zip(*peaks, strict=True) for m in find_masts(arrays[key], own)
            )

    def policy_for(self, unit: Chunk) -> Policy:
        """With what the preview tells of the unit. Whatever any stage of the run measures is protected."""
        protect, key = tuple(dict.fromkeys((*self.policy.protect, *self.protected))), series_key(unit)
        nearest_s = min(self._gains[key], key=lambda time_s: abs(time_s - unit.times_s[0]), default=0.0)
        gains = self._gains[key].get(nearest_s)
        return replace(self.policy, protect=protect, masts=self._masts.get(key, ()), gains=gains)
