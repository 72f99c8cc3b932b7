"""Mapping a function over units of work: in this process, on local cores, or on a Dask cluster."""

import errno
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any, Protocol

from lofarfa.errors import InputError
from lofarfa.execution.journal import Journal
from lofarfa.execution.pool import Aside, Pool, WorkersDied
from lofarfa.settings.common import RunSettings, usable_cores

#: Errors of the machine rather than of one unit. They stop the run, which can then be resumed.
OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ONE_AT_A_TIME = threading.Lock()  # casacore is not thread-safe, and Dask workers may have threads
_POLL_S = 0.05

Job = Callable[[], Any]


@dataclass(frozen=True)
class Failure:
    """Why a unit gave no result."""

    message: str


def attempt(job: Job) -> Any:
    """The job's result, or a `Failure`. Setting LOFARFA_DEBUG lets unforeseen errors through."""
    try:
        return job()
    except InputError as error:
        return Failure(str(error))
    except Exception as error:
        if getattr(error, "errno", None) in OUT_OF_SPACE or os.environ.get("LOFARFA_DEBUG"):
            raise
        return Failure(" ".join(f"{type(error).__name__}: {error}".split()))


def _attempt_with(job: Job, threads: int | None = 1) -> Any:
    """One BLAS thread is fastest for small matrices, and leaves the other cores to other workers."""
    with _ONE_AT_A_TIME:
        if threads is None or os.environ.get("OPENBLAS_NUM_THREADS") == str(threads):
            return attempt(job)
        from threadpoolctl import threadpool_limits

        import_module("scipy.linalg")  # brings a second BLAS, which has to be loaded to be limited
        with threadpool_limits(threads):
            return attempt(job)


class Workers(Protocol):
    """Where jobs run. `submit` gives the ticket that `is_done` and then `result` take."""

    def size(self) -> int: ...
    def submit(self, job: Job) -> Any: ...
    def is_done(self, ticket: Any, /) -> bool: ...
    def result(self, ticket: Any, /) -> Any: ...


class _Here:
    """No workers: a job runs in this process, when its result is wanted."""

    def size(self) -> int:
        return 0

    def submit(self, job: Job) -> Job:
        return job

    def is_done(self, job: Job) -> bool:
        return True

    def result(self, job: Job) -> Any:
        return job()


def _unless_died(result: Job) -> Any:
    try:
        return result()
    except WorkersDied:
        return Failure(
            "every worker that tried it died, from too little memory, a full disk or a damaged file: "
            "mend that, or use fewer --workers"
        )


def _result(workers: Workers, ticket: Any) -> Any:
    while not workers.is_done(ticket):
        pass
    return _unless_died(partial(workers.result, ticket))


class Runner(ExitStack):
    """A context in which jobs are run. They must be picklable, and give a result or a `Failure`."""

    def __init__(self, settings: RunSettings) -> None:
        super().__init__()
        self.settings = settings
        self.workers = settings.workers or usable_cores()
        self._cluster: Workers | None = None
        self._has_aside = False

    def _n_processes(self, n_jobs: int) -> int:
        """One for each core. A few equal jobs keep all cores busy to the end if some more share them."""
        cores = self.workers
        if self.settings.workers or cores == 1 or not cores < n_jobs < 4 * cores:
            return min(cores, n_jobs)
        counts = range(cores, cores * 3 // 2 + 1)
        return next((count for count in counts if not 0 < n_jobs % count < cores), cores)

    @contextmanager
    def _workers(self, n_jobs: int, *, is_busy: bool = False) -> Iterator[Workers]:
        """A lone job is run in this process, unless that `is_busy`."""
        if self.settings.scheduler:
            from lofarfa.execution.cluster import Cluster

            self._cluster = self._cluster or self.enter_context(closing(Cluster(self.settings.scheduler)))
            yield self._cluster
        elif (count := self._n_processes(n_jobs)) > 1 or (count and is_busy and self.workers > 1):
            # It also ends with the runner, since an error may leave its results half read.
            pool = self.enter_context(closing(Pool(count, gives_way=self._has_aside)))
            try:
                yield pool
            except BaseException:
                pool.close()
                raise
            pool.release()
        else:
            yield _Here()

    @contextmanager
    def _progress(self, label: str, total: int) -> Iterator[Callable[[], None]]:
        if self.settings.quiet or not label or not sys.stderr.isatty():
            yield lambda: None
            return
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task(label, total=total)
            yield lambda: progress.advance(task)

    def map(
        self,
        jobs: Iterable[Job],
        total: int,
        label: str = "",
        *,
        journal: Journal | None = None,
        meanwhile: Sequence[str] = (),
    ) -> Iterator[Any]:
        """Each job's result, in order, with a bounded number under way.

        Those that the journal holds are not run again. The modules named in `meanwhile` are imported here
        while the workers get going.
        """
        pending: deque[tuple[int, tuple[Any] | None, Any]] = deque()
        numbered = enumerate(jobs)
        to_import = [name for name in meanwhile if name not in sys.modules]
        with self._workers(total, is_busy=bool(to_import)) as workers, ExitStack() as stack:

            def fill(depth: int) -> None:
                while len(pending) < depth and (item := next(numbered, None)):
                    number, job = item
                    kept = journal.load(number) if journal else None
                    ticket = None if kept else workers.submit(partial(_attempt_with, job))
                    pending.append((number, kept, ticket))

            fill(1 + workers.size() * (16 if to_import else 4))
            advance = stack.enter_context(self._progress(label, total))  # its thread starts after the fork
            for module in to_import if workers.size() else ():
                import_module(module)
            while pending:
                number, kept, ticket = pending.popleft()
                fill(4 * workers.size())  # a cluster may grow
                result = kept[0] if kept else _result(workers, ticket)
                if journal and not (kept or isinstance(result, Failure)):
                    journal.save(number, result)
                yield result
                advance()
                fill(1)

    def stream(self, jobs: Iterable[Job | None]) -> Iterator[Any]:
        """`map` for jobs that are still arriving, where None means that there is none yet.

        A job is asked for only when a worker is free, so that it can be of the newest data.
        """
        pending: deque[Any] = deque()
        with self._workers(self.workers) as workers:
            for job in jobs:
                if job:
                    pending.append(workers.submit(partial(_attempt_with, job)))
                elif not pending:
                    time.sleep(_POLL_S)
                while pending and (
                    len(pending) >= workers.size() or (not job and workers.is_done(pending[0]))
                ):
                    yield _result(workers, pending.popleft())
            for ticket in pending:
                yield _result(workers, ticket)

    def start(self, job: Job) -> Job:
        """Begin a job on this machine, beside whatever else is run. Returns what waits for its result.

        With one worker, it is run only when its result is wanted. It may be run twice, and is stopped when
        the runner ends.
        """
        if self.workers == 1:
            return cache(partial(_attempt_with, job))
        self._has_aside = True
        aside = self.enter_context(closing(Aside(partial(_attempt_with, job))))
        return cache(partial(_unless_died, aside.result))

    def call(self, job: Job) -> Any:
        """The result of one large job, whose BLAS has a thread for each of --workers. A failure is raised."""
        with self._workers(1) as workers:
            result = _result(workers, workers.submit(partial(_attempt_with, job, self.settings.workers)))
        if isinstance(result, Failure):
            raise InputError(result.message)
        return result
