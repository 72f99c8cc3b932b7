"""What `subtract` and `locate` share: the search for interference, and the list of what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.execution.run import Run
from lofarfa.execution.step import Step
from lofarfa.formats.chunk import Chunk, distinct_arrays
from lofarfa.formats.signatures import read_signatures
from lofarfa.rfi.clean import Subtraction, subtract
from lofarfa.rfi.linking import Linker
from lofarfa.rfi.policy import Policy
from lofarfa.rfi.surroundings import Observation, Surroundings
from lofarfa.settings.subtract import SearchSettings
from lofarfa.sky import catalogue
from lofarfa.sky.block import Block

LEAST_ANTENNAS = 5


def _signatures(path: Path, chunks: Sequence[Chunk]) -> tuple[NDArray, float | None]:
    """(feed, antenna, n), and their frequency. Those of one polarisation are tried on each feed."""
    given = read_signatures(path)
    if not given.reliable:
        raise InputError(f"{path.name} is unreliable ({given.problems[0]}): unmix more samples first")
    n_antennas, n_sources = len(given.mixing) // given.n_polarisations, given.mixing.shape[1]
    if n_sources >= n_antennas:
        raise InputError(
            f"{path.name} holds {n_sources} signatures for {n_antennas} antennas, which would take the "
            "sky with them: subtract needs fewer interferers than antennas"
        )
    for array in distinct_arrays(chunks):
        other_set = given.antenna_set and array.antenna_set and given.antenna_set != array.antenna_set
        if (
            n_antennas != len(array)
            or other_set
            or (given.station.upper() or array.name.upper()) != array.name.upper()
        ):
            made_for = " ".join(f"{n_antennas} antennas {given.station} {given.antenna_set}".split())
            raise InputError(
                f"{path.name} is for {made_for}, not the {len(array)} of {array.label}: unmix its voltages"
            )
    probe = Policy(signatures_hz=given.frequency_hz)
    if not any(probe.covers(chunk.frequencies_hz, chunk.channel_width_hz) for chunk in chunks):
        raise InputError(
            f"{path.name} holds for {given.frequency_hz:.0f} Hz, and no input has that frequency"
        )
    mixing = given.mixing.reshape(n_antennas, given.n_polarisations, n_sources).swapaxes(0, 1)
    if given.n_polarisations == 1:
        mixing = np.concatenate([mixing * [[[1]], [[0]]], mixing * [[[0]], [[1]]]], axis=2)
    return mixing, given.frequency_hz


@dataclass(frozen=True, eq=False)
class Search:
    """The search of one unit, on a worker."""

    unit: Chunk
    policy: Policy
    settings: SearchSettings
    surroundings: Surroundings

    def __call__(self, block: Block) -> Subtraction:
        """The change is in the units of the data as they were read."""
        return subtract(block, self.policy, self.settings, self.surroundings)


class SearchStep(Step):
    cross_hands = channels = True

    def __init__(self, run: Run, folder: Path, chunks: Sequence[Chunk], settings: SearchSettings) -> None:
        super().__init__(run, folder, chunks, settings)
        for chunk in chunks:
            if len(chunk.array) < LEAST_ANTENNAS:
                raise InputError(
                    f"{chunk.path.name} has {len(chunk.array)} antennas, and it takes "
                    f"{LEAST_ANTENNAS} to tell an interferer from the sky: flag it instead"
                )
        protect = catalogue.find_sources(settings.protect)
        self.policy = Policy(protect=protect, average_s=settings.average)
        if settings.signatures:
            signatures, frequency_hz = _signatures(settings.signatures, chunks)
            self.policy = replace(self.policy, signatures=signatures, signatures_hz=frequency_hz)
        self.observation, self.linker = Observation(chunks), Linker()

    def search(self, unit: Chunk) -> Search:
        return Search(unit, self.policy, self.settings, self.observation.surroundings(unit))
