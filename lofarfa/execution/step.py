"""What a verb on visibilities gives the chain: a task for each unit, and a place for its results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lofarfa.execution.run import Run
from lofarfa.formats.chunk import Chunk
from lofarfa.sky.block import Block
from lofarfa.sky.catalogue import Source


@dataclass(frozen=True)
class Done:
    """What a task made of a unit.

    Attributes
    ----------
    block, products : for the later stages, on the same worker. Products, such as images, go by name.
    fits, result : for the leader: the rows of fits.ecsv, and what `Step.collect` gets
    """

    block: Block
    fits: list[dict[str, Any]]
    result: Any = None
    products: Mapping[str, Any] = field(default_factory=dict)


#: The part of a step that runs on a worker: `task(block)`, with a keyword for each of `Step.takes`.
#: It must be picklable, as must its result, and it may be run twice.
#: It may have `together(blocks, tasks)`, which does several small units at once, each with its own task.
Task = Callable[..., Done]
#: The fits and the result of a `Done`.
Made = tuple[list[dict[str, Any]], Any]
#: The time, frequency and polarisation of a row of fits.ecsv.
FitKey = tuple[str, float, str]


@dataclass(frozen=True)
class Taking:
    """A task that is also given the named products of earlier stages, or None for any that they lack."""

    task: Task
    names: tuple[str, ...]

    def __call__(self, block: Block, products: Mapping[str, Any]) -> Done:
        return self.task(block, **{name: products.get(name) for name in self.names})


def run_tasks(blocks: list[Block], stages: Sequence[Sequence[Task]]) -> list[list[Made]]:
    """Pass blocks through stages, which have a task for each. Returns what each stage made of each block.

    Each stage's blocks replace those in the list, so that the earlier ones are let go.
    """
    products: list[dict[str, Any]] = [{} for _ in blocks]
    made: list[list[Made]] = [[] for _ in blocks]
    for tasks in stages:
        if len(blocks) > 1 and hasattr(tasks[0], "together"):
            dones = tasks[0].together(blocks, tasks)
        else:
            dones = [
                task(block, own) if isinstance(task, Taking) else task(block)
                for task, block, own in zip(tasks, blocks, products, strict=True)
            ]
        blocks[:] = [done.block for done in dones]
        for done, own_products, own in zip(dones, products, made, strict=True):
            own_products |= done.products
            own.append((done.fits, done.result))
    return made


class Step(ABC):
    """One stage of a run, as the process that leads the run sees it.

    The chain calls `preview` and `previewed`, then `task` and `collect` for each unit in order of time, then
    `review` and `finish`, which may make further passes with `run.runner.map`. A resumed run calls all of
    these again, but runs only the tasks that had not finished: files that tasks write stay, and those that
    `collect` writes must start anew.

    Attributes
    ----------
    average_s : the time per fit, or None for one integration. Units hold whole intervals of it, but a block
        arrives in finer steps if another stage wants them, so a task averages it (`sky.averaging.average`).
    cross_hands, channels : whether tasks need those, unaveraged
    spectra : whether they need both, but take the channels as `Block.spectra` where that is cheaper
    least_times : how many integrations a task wants to compare. The plan adds `Block.nearby` if need be.
    margin_times : how many integrations on either side of a unit it wants there in any case
    takes : the names of the products of earlier stages that tasks want
    measures : positions on the sky that this stage measures
    imports : heavy modules that `collect` and `finish` use, loaded while the workers are busy
    task_imports : those that tasks use, loaded once before the workers start
    follows, precedes : set by the chain: the verbs of the stages before this one, and after it
    protected : set by the chain: what any stage of the run measures
    """

    average_s: float | None = None
    cross_hands: bool = False
    channels: bool = False
    spectra: bool = False
    least_times: int = 1
    margin_times: int = 0
    takes: tuple[str, ...] = ()
    measures: tuple[Source, ...] = ()
    imports: tuple[str, ...] = ()
    task_imports: tuple[str, ...] = ()
    follows: tuple[str, ...] = ()
    precedes: tuple[str, ...] = ()
    protected: tuple[Source, ...] = ()

    def __init__(self, run: Run, folder: Path, chunks: Sequence[Chunk], settings: Any) -> None:
        self.run, self.folder, self.chunks, self.settings = run, folder, chunks, settings
        self.rejected: dict[FitKey, str] = {}

    @property
    def has_successor(self) -> bool:
        """Without one, nothing reads what a task hands on."""
        return bool(self.precedes)

    @classmethod
    def new_column(cls, settings: Any) -> str | None:
        """The column that the stage writes into the inputs themselves, and which is thus no part of them."""
        return None

    def claim(self, names: Iterable[str]) -> None:
        """Name the files that the stage will write, so that a clash is refused before any work.

        Names start at `folder`, and may be patterns such as snapshots/*MHz_before.fits.
        """
        inside = self.folder.relative_to(self.run.folder)
        self.run.output.claim((inside / name).as_posix() for name in names)

    def reject_fits(self, statuses: Mapping[FitKey, str]) -> None:
        """From `finish`: give some of this stage's rows of fits.ecsv another status."""
        self.rejected.update(statuses)

    def preview(self) -> list[tuple[Chunk, Task]]:
        """A sample of the data to look at before the units, each piece with its task."""
        return []

    def previewed(self, results: list[Any]) -> None:  # noqa: B027
        """Gets the result of each of those tasks, or None where it failed."""

    @abstractmethod
    def task(self, unit: Chunk) -> Task: ...

    @abstractmethod
    def collect(self, unit: Chunk, result: Any) -> None: ...

    def failed(self, unit: Chunk) -> None:  # noqa: B027
        """Called in place of `collect` for a unit that gave no result."""

    def review(self) -> None:  # noqa: B027
        """Called before any stage finishes, while the run can still be refused or started again."""

    @abstractmethod
    def finish(self) -> None: ...
