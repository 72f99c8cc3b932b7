"""What `subtract` and `locate` share: their checks, their policy, and the list of what they find."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lofarfa.errors import InputError
from lofarfa.execution.run import Run
from lofarfa.execution.step import Step
from lofarfa.formats.chunk import Chunk
from lofarfa.rfi.given import load_signatures
from lofarfa.rfi.linking import Linker
from lofarfa.rfi.policy import Policy
from lofarfa.settings.subtract import RfiSettings
from lofarfa.sky import catalogue

LEAST_ANTENNAS = 5


class RfiStep(Step):
    cross_hands = channels = True
    least_times = 8

    def __init__(self, run: Run, folder: Path, chunks: Sequence[Chunk], settings: RfiSettings) -> None:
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
            signatures, frequency_hz = load_signatures(settings.signatures, chunks)
            self.policy = replace(self.policy, signatures=signatures, signatures_hz=frequency_hz)
        self.linker = Linker()
