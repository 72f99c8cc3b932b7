"""Worker processes on this machine, which are replaced when they die.

Each has a pipe of its own. Those of the standard pool share one, so a worker that dies while it sends its
result leaves half a message there, for whose end that pool waits for ever.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from lofarfa.execution.tuning import tune_process

_TRIES = 3  # workers that a job may bring down
_GIVING_WAY = 5  # the niceness of a third of the usual share
_POLL_S = 0.1
_GRACE_S = 5.0  # for a worker to close its files when it is told to stop


class WorkersDied(Exception):
    """Every worker that tried a job died."""


def _serve(pipe: Any, niceness: int) -> None:
    """Run jobs. Leave interrupts to the parent, and do not outlive it."""

    def wait_and_exit() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    threading.Thread(target=wait_and_exit, daemon=True).start()
    gc.freeze()  # looking through what a fork has inherited would copy all its pages
    tune_process()
    if niceness and os.name == "posix":
        os.nice(niceness)
    while True:
        try:
            job = pipe.recv_bytes()
            try:
                reply = pickle.dumps((pickle.loads(job)(), None), pickle.HIGHEST_PROTOCOL)
            except Exception as error:
                error.add_note(traceback.format_exc())
                reply = pickle.dumps((None, error))
            pipe.send_bytes(reply)
        except (EOFError, OSError):
            return


def _start_worker(niceness: int = 0) -> tuple[Any, Any]:
    """A process and its pipe. A forked one starts at once, with all that is imported by now."""
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    ours, theirs = context.Pipe()
    with theirs:
        process = context.Process(target=_serve, args=(theirs, niceness))
        process.start()
    return process, ours


def _unpacked(reply: bytes) -> Any:
    result, error = pickle.loads(reply)
    if error:
        raise error
    return result


def _stop(processes: list[Any]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _GRACE_S
    try:
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
    finally:
        for process in processes:
            process.kill()
            process.join()


class Aside:
    """One job in a process of its own. No thread waits for it, so that workers can be forked meanwhile."""

    def __init__(self, job: Callable[[], Any]) -> None:
        self._job = pickle.dumps(job, pickle.HIGHEST_PROTOCOL)
        self._start()

    def _start(self) -> None:
        self._process, self._pipe = _start_worker()
        with suppress(OSError):  # `result` will find it dead
            self._pipe.send_bytes(self._job)

    def result(self) -> Any:
        for tries_left in reversed(range(_TRIES)):
            try:
                reply = self._pipe.recv_bytes()
            except (EOFError, OSError):
                self.close()
                if tries_left:
                    self._start()
            else:
                self._process.terminate()
                return _unpacked(reply)
        raise WorkersDied

    def close(self) -> None:
        _stop([self._process])
        self._pipe.close()


class Pool:
    """A thread for each worker carries bytes to and fro. All else, forking too, is in the caller's thread."""

    def __init__(self, size: int, *, gives_way: bool = False) -> None:
        """Workers that give way leave a whole core to an `Aside`, which might otherwise end last."""
        self._size, self._niceness = size, _GIVING_WAY * gives_way
        self._processes: list[Any] = []
        self._idle: SimpleQueue = SimpleQueue()  # pipes, or None once the pool is closed
        self._broken: SimpleQueue = SimpleQueue()
        self._threads = ThreadPoolExecutor(size)

    def _start_worker(self) -> None:
        process, pipe = _start_worker(self._niceness)
        self._processes.append(process)
        self._idle.put(pipe)

    def _exchange(self, job: bytes) -> bytes:
        for _ in range(_TRIES):
            if (pipe := self._idle.get()) is None:
                self._idle.put(None)
                break
            try:
                pipe.send_bytes(job)
                reply = pipe.recv_bytes()
            except (EOFError, OSError):
                self._broken.put(pipe)
            else:
                self._idle.put(pipe)
                return reply
        raise WorkersDied

    def size(self) -> int:
        return self._size

    def submit(self, job: Callable[[], Any]) -> Future:
        for _ in range(0 if self._processes else self._size):
            self._start_worker()
        return self._threads.submit(self._exchange, pickle.dumps(job, pickle.HIGHEST_PROTOCOL))

    def is_done(self, future: Future) -> bool:
        """After a short wait."""
        while not self._broken.empty():
            self._broken.get().close()
            self._processes = [process for process in self._processes if process.is_alive()]
            self._start_worker()
        return bool(wait([future], _POLL_S).done)

    def result(self, future: Future) -> Any:
        return _unpacked(future.result())

    def release(self) -> None:
        """Once all results are in: let the workers end, without waiting until they have."""
        self._threads.shutdown()
        for process in self._processes:
            process.kill()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._idle.put(None)
        processes, self._processes = self._processes, []
        _stop(processes)
        self._threads.shutdown()
