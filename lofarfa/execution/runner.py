"""Mapping a function over units of work: in this process, on local cores, or on a Dask cluster."""

import errno
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from lofarfa.errors import InputError, Resumable
from lofarfa.execution.journal import Journal
from lofarfa.execution.tuning import tune_process
from lofarfa.settings.common import RunSettings, usable_cores

#: Errors of the machine rather than of one unit. They stop the run, which can then be resumed.
OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ONE_AT_A_TIME = threading.Lock()  # casacore is not thread-safe, and Dask workers may have threads


@dataclass(frozen=True)
class Failure:
    """Why a unit gave no result."""

    message: str


def attempt(job: Callable[[], Any]) -> Any:
    """The job's result, or a `Failure`. Setting LOFARFA_DEBUG lets unforeseen errors through."""
    try:
        return job()
    except InputError as error:
        return Failure(str(error))
    except Exception as error:
        if getattr(error, "errno", None) in OUT_OF_SPACE or os.environ.get("LOFARFA_DEBUG"):
            raise
        return Failure(" ".join(f"{type(error).__name__}: {error}".split()))


def _attempt_alone(job: Callable[[], Any]) -> Any:
    """With one thread, which is fastest for small matrices and leaves the other cores to other workers."""
    with _ONE_AT_A_TIME:
        if os.environ.get("OPENBLAS_NUM_THREADS") == "1":
            return attempt(job)
        from threadpoolctl import threadpool_limits

        import_module("scipy.linalg")  # brings a second BLAS, which has to be loaded to be limited
        with threadpool_limits(1):
            return attempt(job)


def _serve_parent() -> None:
    """Leave interrupts to the parent, and do not outlive it."""
    import multiprocessing
    import signal

    def wait_and_exit() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    tune_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_and_exit, daemon=True).start()


class Runner(ExitStack):
    """A context in which `map` works."""

    def __init__(self, settings: RunSettings) -> None:
        super().__init__()
        self.settings = settings
        self.workers = settings.workers or usable_cores()
        self._client: Any = None

    def _connect(self) -> Any:
        try:
            from distributed import Client
        except ImportError:
            raise InputError("--scheduler needs Dask: install lofarfa with its extra 'cluster'") from None
        try:
            return self.enter_context(Client(self.settings.scheduler, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(f"no Dask scheduler answers at {self.settings.scheduler}: {error}") from None

    @contextmanager
    def _executor(self, n_jobs: int) -> Iterator[tuple[Executor | None, Callable[[], int]]]:
        """An executor, or None to work in this process, and how many workers it has."""
        if self.settings.scheduler:
            self._client = self._client or self._connect()
            yield self._client.get_executor(pure=False), lambda: max(2, len(self._client.nthreads()))
        elif (count := min(self.workers, n_jobs)) > 1:
            from concurrent.futures import ProcessPoolExecutor
            from multiprocessing import get_context

            # Forked workers start at once, with all that is imported by now.
            pool = ProcessPoolExecutor(
                count, get_context("fork" if sys.platform == "linux" else "spawn"), _serve_parent
            )
            try:
                yield pool, lambda: count
            except BrokenExecutor:
                raise Resumable(
                    "a worker died, from too little memory, a full disk or a damaged file: "
                    "mend that or use fewer --workers, and the same command resumes"
                ) from None
            finally:
                pool.shutdown(cancel_futures=True)
        else:
            yield None, lambda: 0

    @contextmanager
    def _progress(self, label: str, total: int) -> Iterator[Callable[[], None]]:
        if self.settings.quiet or not sys.stderr.isatty():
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
        jobs: Iterable[Callable[[], Any]],
        total: int,
        label: str,
        *,
        journal: Journal | None = None,
        meanwhile: Sequence[str] = (),
    ) -> Iterator[Any]:
        """Each job's result or `Failure`, in order, with a bounded number under way.

        Jobs must be picklable. Those that the journal holds are not run again. The modules named in
        `meanwhile` are imported here while the workers get going.
        """
        pending: deque[tuple[int, Any]] = deque()
        numbered = enumerate(jobs)
        with self._executor(total) as (executor, count_workers), ExitStack() as stack:

            def fill(depth: int) -> None:
                while len(pending) < depth and (item := next(numbered, None)):
                    number, job = item
                    if journal and (kept := journal.load(number)) is not None:
                        pending.append((number, kept))
                    else:
                        pending.append((number, executor.submit(_attempt_alone, job) if executor else job))

            depth = 1 + 4 * count_workers()
            fill(max(depth, 32 if meanwhile and executor else 0))
            advance = stack.enter_context(self._progress(label, total))  # its thread starts after the fork
            for module in meanwhile if executor else ():
                import_module(module)
            while pending:
                number, entry = pending.popleft()
                if number % 64 == 63:
                    depth = 1 + 4 * count_workers()  # a cluster may grow
                fill(depth - 1)
                if isinstance(entry, tuple):
                    (result,) = entry
                else:
                    result = _result(entry) if executor else _attempt_alone(entry)
                    if journal and not isinstance(result, Failure):
                        journal.save(number, result)
                yield result
                advance()
                fill(1)


def _result(future: Future) -> Any:
    try:
        return future.result()
    except Exception as error:
        if type(error).__name__ == "KilledWorker":  # Dask has given up on a unit that brings workers down
            return Failure("every worker that tried it died")
        raise
