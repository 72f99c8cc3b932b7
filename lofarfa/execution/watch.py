"""`--watch`: units go to the runner as they arrive, and the output folder is kept current."""

import csv
import signal
import threading
import time
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from lofarfa.errors import InputError, printable
from lofarfa.execution.arrivals import Arrival, Arrivals
from lofarfa.execution.journal import fingerprint
from lofarfa.execution.output import Output, remove
from lofarfa.execution.plan import Neighbours, Reading, work
from lofarfa.execution.run import Outcome, PathLike, Paths, as_paths, describe_run, outcome_of
from lofarfa.execution.runner import Failure, Job, Runner, attempt
from lofarfa.execution.step import Task
from lofarfa.execution.tables import FITS
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.ecsv import Column, append_ecsv
from lofarfa.formats.record import RECORD
from lofarfa.formats.yaml_file import is_yaml
from lofarfa.sky import frames

_STATUS_S = 2.0  # between reports of the status, when no data come
_MOST_FAILURES = 20
_MOST_RECENT = 4096  # chunks that may lend integrations to a unit

Rows = Sequence[Mapping[str, Any]]


@dataclass
class Status:
    """How many units were done and passed over since the start, and the latest failures."""

    running: bool = True
    done: int = 0
    skipped: int = 0
    failures: list[str] = field(default_factory=list)


class LiveStep(ABC):
    """A stage that follows arriving data: what `Step` is to a finished observation.

    Attributes
    ----------
    name : of the stage
    settings : they include `idle`, the time without data that ends the run
    reading : the form in which tasks want the data
    catches_up : whether older units are done afterwards, or passed over for newer ones
    in_order : whether every integration is wanted, the oldest first. The last unit of a file may be short.
    unit_s : the length of a unit, if it is not the time per fit of `reading`
    current : the files that `show` and `show_status` replace
    tables : the columns of each table that `collect` has rows for
    patterns : of the files that tasks write, which lie in subfolders and stay
    imports : heavy modules to load before the first data arrive
    """

    name: str
    settings: Any
    reading: Reading
    catches_up: bool
    in_order: bool = False
    unit_s: float | None = None
    current: Sequence[str]
    tables: Mapping[str, Sequence[Column]]
    patterns: Sequence[str] = ()
    imports: Sequence[str] = ()

    @abstractmethod
    def task(self, unit: Chunk, folder: Path) -> Task:
        """What it writes into `folder` is moved to the output once `collect` has accepted its result."""

    @abstractmethod
    def collect(self, unit: Chunk, fits: Rows, result: Any) -> Mapping[str, Rows]:
        """The result's rows for each table. An `InputError` makes the unit a failure."""

    @abstractmethod
    def show(self, folder: Path, result: Any, left_out: Sequence[str]) -> None:
        """Write the files that show the newest result."""

    @abstractmethod
    def show_status(self, folder: Path, status: Status) -> None: ...

    def finish(self) -> Mapping[str, Rows]:
        """The last rows for each table, when the watch stops."""
        return {}


def _name(unit: Chunk) -> str:
    """As a table holds it."""
    return " ".join(printable(unit.path.name).split()).lstrip("#")


class _Done:
    """The intervals that fits.ecsv holds from before a restart."""

    def __init__(self, path: Path) -> None:
        self.times: dict[str, list[tuple[str, float]]] = defaultdict(list)
        with suppress(FileNotFoundError), path.open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(line for line in file if not line.startswith("#")):
                if row["input"]:  # or a kill cut it short
                    self.times[row["input"]].append((row["time"], float(row["frequency"])))
        for times in self.times.values():
            times.sort()

    def __contains__(self, unit: Chunk) -> bool:
        if not (times := self.times.get(_name(unit))):
            return False
        half_s, half_hz = unit.integration_s / 2, unit.channel_width_hz / 2
        ends = unit.times_s[0] - half_s, unit.times_s[-1] + half_s
        first, last = (bisect_left(times, (frames.iso_time(time_s),)) for time_s in ends)
        low_hz, high_hz = unit.frequencies_hz.min() - half_hz, unit.frequencies_hz.max() + half_hz
        return any(low_hz < frequency_hz < high_hz for _, frequency_hz in times[first:last])


class _Watch:
    """Each file of the output is replaced in one step, so a reader never sees half of it."""

    def __init__(self, step: LiveStep, paths: Sequence[Path], output: Output) -> None:
        self.step, self.output = step, output
        self.arrivals = Arrivals(
            paths, step.settings, step.unit_s or step.reading.average_s, takes_ends=step.in_order
        )
        self.recent: dict[tuple, Chunk] = {}
        self.stopping = threading.Event()
        self.earlier = _Done(output.folder / "fits.ecsv")
        self.status = Status()
        self.failed: deque[str] = deque(maxlen=_MOST_FAILURES)
        self.under_way: deque[tuple[Chunk, tuple, Path, bool]] = deque()
        self.shown_rank: tuple = ()
        self.status_time = self.next_look = 0.0

    def report(self) -> None:
        self.status.failures = [*self.arrivals.unreadable.values(), *self.failed][-_MOST_FAILURES:]
        self.step.show_status(self.output.staged, self.status)
        self.output.update(self.output.staged)
        self.status_time = time.monotonic()

    def _worth_doing(self, backlog: list[Arrival], new: list[Arrival], *, at_start: bool) -> list[Arrival]:
        """The next to do comes last. Without catching up, it is only the newest interval of each input."""
        waiting = backlog + new
        if self.step.in_order:
            return sorted(waiting, key=lambda arrival: -arrival.start_s)
        if not self.step.catches_up and new:
            kept = [max(new, key=Arrival.rank)] if at_start else new
            self.status.skipped += sum(len(arrival.starts) for arrival in waiting) - len(kept)
            waiting = [arrival.split(oldest=False)[0] for arrival in kept]
        return sorted(waiting, key=Arrival.rank)

    def _look(self) -> list[Arrival]:
        """Not more often than is worth while: a folder of thousands of files is slow to look through."""
        if (started := time.monotonic()) < self.next_look:
            return []
        new = self.arrivals.look()
        self.next_look = 2 * time.monotonic() - started
        return new

    def _arrivals(self) -> Iterator[Arrival | None]:
        """One interval at a time, or None while there is none, until the watch is stopped or idle."""
        in_order, idle_s = self.step.in_order, self.step.settings.idle
        backlog, last_data = self._worth_doing([], self._look(), at_start=True), time.monotonic()
        while not self.stopping.is_set() and (
            backlog or idle_s is None or time.monotonic() - last_data < idle_s
        ):
            if backlog:
                one, others = backlog.pop().split(oldest=in_order)
                if others.starts:
                    backlog = self._worth_doing([*backlog, others], [], at_start=False)
                yield one
                last_data = time.monotonic()
            else:
                yield None
            if new := self._look():
                backlog = self._worth_doing(backlog, new, at_start=False)
        if not backlog:
            yield from sorted(self.arrivals.ends(at_once=True), key=lambda arrival: arrival.start_s)

    def _neighbours(self, chunk: Chunk, unit: Chunk) -> list[Chunk]:
        """As the plan lends them, from what has been seen so far."""
        if self.step.reading.least_times == 1:
            return []
        self.recent[chunk.path, chunk.frequencies_hz[0], chunk.slots[0]] = chunk
        if len(self.recent) > _MOST_RECENT:
            del self.recent[next(iter(self.recent))]
        alike = [other for other in self.recent.values() if other.frequencies_hz[0] == unit.frequencies_hz[0]]
        return Neighbours(alike, self.step.reading).of(unit)

    def jobs(self) -> Iterator[Job | None]:
        number = 0
        for arrival in self._arrivals():
            if arrival is None:
                if time.monotonic() - self.status_time > _STATUS_S:
                    self.report()
                yield None
                continue
            unit, folder = arrival.unit, self.output.work / f"unit{number}"
            is_repeat = arrival.is_first and unit in self.earlier
            if is_repeat and (number or self.step.in_order):  # the newest is done again, to be shown
                continue
            folder.mkdir()
            self.under_way.append((unit, arrival.rank(), folder, is_repeat))
            tasks, number = [self.step.task(unit, folder)], number + 1
            yield partial(work, unit, self.step.reading, tasks, self._neighbours(arrival.chunk, unit))

    def _accept(self, unit: Chunk, rank: tuple, folder: Path, is_repeat: bool, made: Any) -> None:
        left_out, ((fits, result),) = made
        where = {"stage": self.step.name, "input": _name(unit)}
        append = partial(self._append, is_repeat=is_repeat)
        try:
            rows = self.step.collect(unit, fits, result)
            self.output.update(folder)
            for name, columns in self.step.tables.items():
                append(name, columns, rows.get(name, ()))
        finally:
            append("fits.ecsv", FITS, [row | where for row in fits])
        self.status.done += 1
        if self.step.in_order or rank >= self.shown_rank:
            self.shown_rank = rank
            self.step.show(self.output.staged, result, left_out)

    def _append(self, name: str, columns: Sequence[Column], rows: Rows, *, is_repeat: bool) -> None:
        if rows and not is_repeat:
            self.output.touch()
            append_ecsv(self.output.folder / name, columns, rows)

    def collect(self, made: Any) -> None:
        unit, rank, folder, is_repeat = self.under_way.popleft()
        if not isinstance(made, Failure):
            made = attempt(partial(self._accept, unit, rank, folder, is_repeat, made))
        if isinstance(made, Failure):
            self.failed.append(f"{unit}: {made.message}")
        remove(folder)
        self.report()

    def finish(self) -> None:
        for name, rows in self.step.finish().items():
            self._append(name, self.step.tables[name], rows, is_repeat=False)


@contextmanager
def _until_stopped(stopping: threading.Event) -> Iterator[None]:
    """Ctrl-C and SIGTERM are how a watch is meant to end. The first lets the units under way finish."""

    def stop(*_: object) -> None:
        if stopping.is_set():
            raise KeyboardInterrupt
        stopping.set()

    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def follow(step: LiveStep, inputs: Paths, output: PathLike) -> Outcome:
    """Run a stage on inputs that grow, until it is stopped. The same command goes on where it left off."""
    paths, (folder,), settings = as_paths(inputs), as_paths(output), step.settings
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder to watch")
        if is_yaml(path):
            raise InputError(f"--watch cannot follow the manifest {path.name}: name a folder or a file")
    recipe = describe_run({step.name: settings}, paths)
    record = {"command": fingerprint(describe_run({step.name: replace(settings, idle=None)}, paths), [])}
    changing = [*step.current, *step.tables, "fits.ecsv"]

    with closing(Output(folder, step.name, paths)) as target, Runner(settings) as runner:
        target.recover()
        was_empty = not target.earlier.content
        is_restart = target.earlier.facts.get("command") == record["command"]
        target.begin(str(time.time()), may_replace=settings.overwrite or is_restart)
        try:
            target.claim([*changing, *step.patterns])
            for module in step.imports:
                import_module(module)  # now, so that the first result is as prompt as the rest
            target.publish(recipe | {"record": record}, clear=not is_restart, changing=changing)
            for name, columns in step.tables.items():
                append_ecsv(folder / name, columns, [])
            watch = _Watch(step, paths, target)
            try:
                with _until_stopped(watch.stopping):
                    watch.report()
                    for made in runner.stream(watch.jobs()):
                        watch.collect(made)
                    watch.finish()
            finally:
                runner.close()
                status = _stop(watch, recipe, record)
            if status.failures and not status.done:
                for name in (*changing, RECORD) if was_empty else ():  # the mended command finds it free
                    (folder / name).unlink(missing_ok=True)
                raise InputError(status.failures[0])
        finally:
            target.discard()
    return outcome_of(folder, record)


def _stop(watch: _Watch, recipe: dict[str, Any], record: dict[str, Any]) -> Status:
    """Say that the watch has ended, and record its files as they are now."""
    target, status = watch.output, watch.status
    for path in target.staged.iterdir():
        remove(path)  # what the stop cut short
    status.running = False
    watch.report()
    record |= {
        "files": target.results(),
        "notes": [f"intervals done: {status.done}"],
        "failures": status.failures,
    }
    target.publish(recipe | {"record": record}, clear=False)
    return status
