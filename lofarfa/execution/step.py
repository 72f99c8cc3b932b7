"""What a verb on visibilities gives the chain: a task for each unit, and a place for its results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from lofarfa.execution.run import Run
from lofarfa.formats.chunk import Chunk
from lofarfa.sky.block import Block


@dataclass(frozen=True)
class Done:
    """What a step made of a unit: the block for the next step, its rows of fits.ecsv, and all else."""

    block: Block
    fits: list[dict[str, Any]]
    result: Any = None


#: The part of a step that runs on a worker. It must be picklable, as must its result.
Task = Callable[[Block], Done]


class Step(ABC):
    """One stage of a run, as the process that leads the run sees it.

    Units come in order of time. A resumed run calls `collect` for all of them again, but runs only the
    tasks that had not finished: files that tasks write stay, and those that `collect` writes must start anew.

    Attributes
    ----------
    average_s : the time per fit, or None for one integration. Units hold whole intervals of it, but a block
        arrives in finer steps if another stage wants them, so a task averages it (`sky.averaging.average`).
    cross_hands, channels : whether tasks need those, unaveraged
    has_successor : set by the chain; without one, nothing reads the block that a task returns
    imports : heavy modules that `collect` and `finish` use, loaded while the workers are busy
    """

    average_s: float | None = None
    cross_hands: bool = False
    channels: bool = False
    has_successor: bool = False
    imports: ClassVar[tuple[str, ...]] = ()

    def __init__(self, run: Run, folder: Path, chunks: Sequence[Chunk], settings: Any) -> None:
        self.run, self.folder, self.chunks, self.settings = run, folder, chunks, settings

    @abstractmethod
    def task(self, unit: Chunk) -> Task: ...

    @abstractmethod
    def collect(self, unit: Chunk, result: Any) -> None: ...

    def failed(self, unit: Chunk) -> None:  # noqa: B027
        """Called in place of `collect` for a unit that gave no result."""

    @abstractmethod
    def finish(self) -> None: ...
