"""Threads for NumPy work that releases the GIL.

There are as many as BLAS has, so one setting limits both: `OPENBLAS_NUM_THREADS` or
`threadpoolctl.threadpool_limits`. The workers of a command have one.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from lofarfa.settings.common import usable_cores


@dataclass(frozen=True)
class Threads:
    """The caller's thread and `count` − 1 others."""

    count: int = 1
    pool: ThreadPoolExecutor | None = None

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
    count = 1
    if most > 1 and os.environ.get("OPENBLAS_NUM_THREADS") != "1":
        count = min(most, usable_cores(), *(blas.get_num_threads() for blas in _blas().lib_controllers))
    if count == 1:
        yield Threads()
        return
    with _blas().limit(limits=1), ThreadPoolExecutor(count) as pool:
        yield Threads(count, pool)


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
