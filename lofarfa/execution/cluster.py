"""The workers of a Dask cluster, and what becomes of a run that loses them or their scheduler."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from typing import Any

from lofarfa.errors import InputError, Resumable, one_line
from lofarfa.execution.pool import WorkersDied

_POLL_S = 0.1
_COUNT_EVERY_S = 1.0


class Cluster:
    """Waits for a scheduler, or for a worker, for as long as Dask is set to wait for a connection."""

    def __init__(self, address: str) -> None:
        try:
            import dask
            from distributed import Client
        except ImportError:
            raise InputError("--scheduler needs Dask: install lofarfa with its extra 'cluster'") from None
        self.address = address
        self._patience_s = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        try:
            self._client = Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"no Dask scheduler answers at {address}: {one_line(error)}") from None
        self._executor = self._client.get_executor(pure=False)
        # Its client logs a traceback for each trouble that is told here in one line.
        names = ("distributed", "distributed.client", "tornado", "asyncio")
        self._levels = {log: log.level for log in map(logging.getLogger, names)}
        for log in self._levels:
            log.setLevel(logging.CRITICAL + 1)
        self._count, self._counted_at, self._manned_at = 0, -_COUNT_EVERY_S, time.monotonic()

    def _give_up(self, message: str) -> Resumable:
        """The logs stay quiet, since the client goes on reporting abandoned jobs after it is closed."""
        self._levels.clear()
        return Resumable(message)

    def _lost(self) -> Resumable:
        return self._give_up(
            f"the Dask scheduler at {self.address} was lost: with a new one, the command resumes"
        )

    def _check(self) -> None:
        if self._client.status != "running":
            raise self._lost()
        if (now := time.monotonic()) - self._counted_at < _COUNT_EVERY_S:
            return
        try:
            count = len(self._client.nthreads(callback_timeout=self._patience_s))
        except (OSError, AttributeError, CancelledError):  # a client that has just lost it has no `scheduler`
            raise self._lost() from None
        if count or self._count:
            self._manned_at = now
        elif now - self._manned_at > self._patience_s:
            raise self._give_up(
                f"the Dask cluster at {self.address} has had no workers for {self._patience_s:g} s: "
                "start some, and the same command resumes"
            )
        self._count, self._counted_at = count, now

    def size(self) -> int:
        self._check()
        return max(2, self._count)

    def submit(self, job: Callable[[], Any]) -> Future:
        try:
            return self._executor.submit(job)
        except Exception:
            self._check()
            raise

    def is_done(self, future: Future) -> bool:
        """After a short wait."""
        self._check()
        return future.cancelled() or bool(wait([future], _POLL_S).done)

    def result(self, future: Future) -> Any:
        from distributed import KilledWorker

        try:
            return future.result()
        except KilledWorker:
            raise WorkersDied from None
        except CancelledError:
            raise self._lost() from None
        except Exception:
            self._check()
            raise

    def close(self) -> None:
        with suppress(OSError, CancelledError):
            self._client.close(timeout=2)
        for log, level in self._levels.items():
            log.setLevel(level)
