"""Threads for NumPy work that releases the GIL.

There are as many as BLAS has, so one setting limits both: `OPENBLAS_NUM_THREADS` or
`threadpoolctl.threadpool_limits`. The workers of a command have one.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from lofarfa.settings.common import usable_cores

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor


@dataclass(frozen=True)
class Threads:
    """The caller's thread and `count` − 1 others."""

    count: int = 1
    pool: "ThreadPoolExecutor | None" = None

    def each(self, function: Callable[[Any], object], items: Sequence) -> None:
        """Call the function on every item, in any order."""
        if self.pool is None:
            for item in items:
                function(item)
            return
        waiting = iter(items)

        def work() -> None:
            for item in waiting:
                function(item)

        others = [self.pool.submit(work) for _ in items[1 : self.count]]
        try:
            work()
        finally:
            list(waiting)  # after an interrupt, the others take nothing new
        for other in others:
            other.result()

    def map(self, function: Callable[[Any], Any], items: Iterable) -> Iterator:
        """The results in order. The caller's thread reads the items, only as far ahead as keeps all busy."""
        if self.pool is None:
            yield from map(function, items)
            return
        running: deque[Future] = deque()
        for item in items:
            running.append(self.pool.submit(function, item))
            if len(running) >= 2 * self.count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def shares(self, length: int) -> list[slice]:
        """That many things, in one run for each thread."""
        return runs(length, -(-length // self.count))


def runs(length: int, step: int) -> list[slice]:
    """Slices of at most `step`, and at least 1, that cover that length."""
    step = max(1, step)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


@contextmanager
def available_threads(most: int) -> Iterator[Threads]:
    """Up to `most` threads. BLAS keeps to one meanwhile."""
    if most < 2:
        yield Threads()
        return
    with one_thread() as count, started(min(most, count, usable_cores())) as threads:
        yield threads


@contextmanager
def started(count: int) -> Iterator[Threads]:
    """So many threads, whatever BLAS has."""
    if count < 2:
        yield Threads()
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(count) as pool:
        yield Threads(count, pool)


@contextmanager
def one_thread() -> Iterator[int]:
    """Keep BLAS to one thread, as more only slow down small products. Gives the number that it had."""
    is_limited = os.environ.get("OPENBLAS_NUM_THREADS") == "1"
    libraries = [] if is_limited else _blas("scipy.linalg" in sys.modules)
    counts = [library.get_num_threads() for library in libraries]
    threaded = [(library, count) for library, count in zip(libraries, counts, strict=True) if count != 1]
    for library, _ in threaded:
        library.set_num_threads(1)
    try:
        yield min(counts, default=1)
    finally:
        for library, count in threaded:
            library.set_num_threads(count)


@cache
def _blas(with_scipy: bool) -> list[Any]:
    """The libraries that are loaded. SciPy brings a second."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers
