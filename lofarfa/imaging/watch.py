"""`lofarfa image --watch`: follow growing inputs, and keep the newest images and a status page current."""

import signal
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from lofarfa.errors import InputError
from lofarfa.execution.journal import fingerprint
from lofarfa.execution.output import RECORD, Output
from lofarfa.execution.plan import Reading, work
from lofarfa.execution.run import Outcome, PathLike, Paths, as_paths, describe_run
from lofarfa.execution.runner import Failure, attempt
from lofarfa.execution.survey import about, open_checked
from lofarfa.formats import tables
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.ecsv import append_ecsv
from lofarfa.formats.inputs import data_in
from lofarfa.formats.ms.tables import is_ms
from lofarfa.formats.station_setup import sidecar_path
from lofarfa.formats.yaml_file import is_yaml, write_yaml
from lofarfa.imaging.epochs import find_epochs
from lofarfa.imaging.summary import caption
from lofarfa.imaging.task import ImageTask, write_epoch
from lofarfa.plots.pages import render
from lofarfa.settings.image import ImageSettings
from lofarfa.sky import catalogue
from lofarfa.sky.mirror import mirror_message

_POLL_S = 0.05
_SETTLE_S = 0.3  # an MS has no slots to count, so it must have stood still for this long
_PAGE_S = 2.0
_NEWEST = ("before.fits", "sources.fits", "residual.fits", "summary.png", "status.html")
_TABLES = {"fits.ecsv": tables.FITS, "sources.ecsv": tables.SOURCES, "light_curves.ecsv": tables.LIGHT_CURVES}


class Arrivals:
    """The whole intervals that have come since the last look."""

    def __init__(self, paths: Sequence[Path], settings: ImageSettings, problems: deque[str]) -> None:
        self.paths, self.settings, self.problems = paths, settings, problems
        self.states: dict[Path, tuple[str, float]] = {}
        self.opened: dict[Path, str] = {}
        self.newest_s: dict[tuple[Path, float], float] = {}

    def _changed(self) -> Iterator[Path]:
        for named in self.paths:
            with suppress(FileNotFoundError):  # old data may be cleared away at any moment
                for path in data_in(named) if named.is_dir() and not is_ms(named) else [named]:
                    # A sidecar may come after its data, and an MS is too large to look through each time.
                    parts = [*path.glob("table.f*")] if path.is_dir() else [path, sidecar_path(path)]
                    state = fingerprint(None, parts)
                    if self.states.get(path, ("",))[0] != state:
                        self.states[path] = state, time.monotonic()
                    settled = not path.is_dir() or time.monotonic() - self.states[path][1] > _SETTLE_S
                    if settled and self.opened.get(path) != state:
                        self.opened[path] = state
                        yield path

    def look(self) -> list[tuple[Chunk, range]]:
        """Chunks, each with the integrations at which its new intervals start."""
        found = []
        for path in self._changed():
            chunks = attempt(partial(open_checked, path, self.settings, growing=True))
            if isinstance(chunks, Failure):
                if (problem := about(path, chunks.message)) not in self.problems:
                    self.problems.append(problem)
                continue
            for chunk in chunks:
                key = (path, float(chunk.frequencies_hz[0]))
                count = max(1, round((self.settings.average or 0) / chunk.integration_s))
                first = int(chunk.times_s.searchsorted(self.newest_s.get(key, 0), side="right"))
                if starts := range(first, len(chunk) - count + 1, count):
                    self.newest_s[key] = chunk.times_s[starts[-1] + count - 1]
                    found.append((chunk, starts))
        return found


class Display:
    """The output folder. Each file is replaced in one step, so a reader never sees half of it."""

    def __init__(self, output: Output, paths: Sequence[Path], settings: ImageSettings) -> None:
        self.output, self.settings = output, settings
        self.problems: deque[str] = deque(maxlen=20)
        self.shown_s = self.page_time = 0.0
        self.status: dict[str, Any] = {
            "inputs": [path.name for path in paths],
            "imaged": 0,
            "skipped": 0,
            "caption": "",
        }

    def _move_up(self) -> None:
        for path in [path for path in self.output.staged.rglob("*") if path.is_file()]:
            path.replace(self.output.folder / path.relative_to(self.output.staged))

    def write_page(self, *, running: bool = True) -> None:
        now = f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}"
        page = render(
            "status.html",
            **self.status,
            now=now,
            running=running,
            problems=reversed(self.problems) if self.problems else (),
        )
        (self.output.staged / "status.html").write_text(page, encoding="utf-8")
        self._move_up()
        self.page_time = time.monotonic()

    def show(self, unit: Chunk) -> None:
        settings, staged = self.settings, self.output.staged
        (epoch,) = find_epochs([unit], replace(settings, span=7200))[:1]
        task = ImageTask(settings, settings.average, [epoch], f"{staged}/snapshots/")
        left_out, ((fits, result),) = work(unit, Reading(settings.average, False, False), [task])
        rows = [
            [row | {"stage": "image", "input": unit.path.name} for row in fits],
            result.sources,
            result.light_curves,
        ]
        for (name, columns), new in zip(_TABLES.items(), rows, strict=True):
            if new:
                append_ecsv(self.output.folder / name, columns, new)
        if result.handedness < 0:
            for path in staged.glob("snapshots/*"):
                path.unlink()
            raise InputError(mirror_message(unit.path.name, settings.conjugate))
        if not result.images:
            raise InputError(f"not imaged: {fits[0]['status'] if fits else 'no data'}")
        self.status["imaged"] += 1
        if unit.times_s[-1] >= self.shown_s:
            self.shown_s, images = unit.times_s[-1], result.images[epoch.name]
            write_epoch(staged, epoch, images, settings)
            self.status |= {"caption": caption(images), "sources": result.sources[:24], "left_out": left_out}
        self._move_up()


def _follow(arrivals: Arrivals, display: Display, settings: ImageSettings) -> None:
    """The newest data always go first. Older ones are caught up with only if snapshots are kept."""
    backlog: list[tuple[Chunk, range]] = []
    last_data = time.monotonic()
    while backlog or settings.idle is None or time.monotonic() - last_data < settings.idle:
        backlog = sorted(backlog + arrivals.look(), key=lambda item: item[0].times_s[item[1][-1]])
        if not backlog:
            if time.monotonic() - display.page_time > _PAGE_S:
                display.write_page()
            time.sleep(_POLL_S)
            continue
        chunk, starts = backlog.pop()
        backlog += [(chunk, starts[:-1])] if len(starts) > 1 else []
        if not settings.snapshots:
            display.status["skipped"] += sum(len(rest) for _, rest in backlog)
            backlog = []
        unit = chunk.cut(starts[-1], starts[-1] + starts.step)
        if isinstance(failure := attempt(partial(display.show, unit)), Failure):
            display.problems.append(f"{unit}: {failure.message}")
        display.write_page()
        last_data = time.monotonic()


@contextmanager
def _until_stopped() -> Iterator[None]:
    """Ctrl-C and SIGTERM are how a watch is meant to end."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        if is_main:
            signal.signal(signal.SIGTERM, previous)


def watch(inputs: Paths, output: PathLike, settings: ImageSettings) -> Outcome:
    paths, (folder,) = as_paths(inputs), as_paths(output)
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder to watch")
        if is_yaml(path):
            raise InputError(
                f"--watch cannot follow the manifest {path.name}: name the data's folder or file"
            )
    catalogue.find_sources(settings.light_curve)  # refuses an unknown one before any work
    for module in ("scipy.linalg", "finufft"):
        import_module(module)  # now, so that the first image is as prompt as the rest
    target = Output(folder, str(time.time()), paths, overwrite=settings.overwrite)
    display = Display(target, paths, settings)
    try:
        target.claim([*_NEWEST, *_TABLES, "snapshots"] if settings.snapshots else [*_NEWEST, *_TABLES])
        for name in (*_NEWEST, *_TABLES):
            (folder / name).unlink(missing_ok=True)
        for parent in (folder, target.staged) if settings.snapshots else ():
            (parent / "snapshots").mkdir(exist_ok=True)
        write_yaml(target.staged / RECORD, describe_run({"image": settings}, paths))
        display.write_page()
        with _until_stopped():
            _follow(Arrivals(paths, settings, display.problems), display, settings)
        for path in [path for path in target.staged.rglob("*") if path.is_file()]:
            path.unlink()  # what the stop cut short
        display.write_page(running=False)
        if display.problems and not display.status["imaged"]:
            for name in (*_NEWEST, *_TABLES, RECORD):  # so that the mended command finds the folder free
                (folder / name).unlink(missing_ok=True)
            with suppress(OSError):
                (folder / "snapshots").rmdir()
            raise InputError(display.problems[0])
    finally:
        target.discard()
    files = tuple(
        path for name in (*_NEWEST, *_TABLES, "snapshots", RECORD) if (path := folder / name).exists()
    )
    return Outcome(folder, files, (f"intervals imaged: {display.status['imaged']}",), tuple(display.problems))
