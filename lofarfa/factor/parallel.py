"""Sharing the fits of a large stack between cores."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter

from numpy.typing import NDArray

from lofarfa.factor.estimate import Piece
from lofarfa.factor.result import FactorFit

Job = Callable[[], FactorFit]
_CAN_FORK = sys.platform == "linux"
_WORTH_SHARING_S = 0.15  # work that repays starting processes
_shared: list[Job]


def all_fits(
    fit: Callable[[slice], list[Piece]], batches: list[slice], workers: int | None
) -> Iterator[tuple[NDArray, FactorFit]]:
    """Places with their fits, in any order.

    Batches spend their time in BLAS, so threads share them. The slow fits that they leave spend it in
    Python, and go to processes.
    """
    places, jobs = [], []
    for pieces in (
        map(fit, batches) if workers == 1 or len(batches) == 1 else _in_threads(fit, batches, workers)
    ):
        for own, result in pieces:
            if isinstance(result, FactorFit):
                yield own, result
            else:
                places.append(own)
                jobs.append(result)
    yield from zip(places, _slow_fits(jobs, workers), strict=True)


def _cores(workers: int | None) -> int:
    from lofarfa.settings.common import usable_cores

    return workers or usable_cores()


def _in_threads(function: Callable, arguments: Iterable, workers: int | None) -> Iterator:
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_cores(workers)) as threads:
        yield from threads.map(function, arguments)


def _slow_fits(jobs: list[Job], workers: int | None) -> Iterator[FactorFit]:
    """Fit here until it is clear that the rest is worth sharing out."""
    began = perf_counter()
    for done, job in enumerate(jobs):
        spent, left = perf_counter() - began, len(jobs) - done
        worth_sharing = spent > _WORTH_SHARING_S / 10 and spent * left > _WORTH_SHARING_S * done
        if worth_sharing and workers != 1 and left > 1:
            yield from _in_processes(jobs[done:], min(_cores(workers), left))
            return
        yield job()


def _adopt(jobs: list[Job]) -> None:
    global _shared
    _shared = jobs


def _call_shared(index: int) -> FactorFit:
    return _shared[index]()


def _in_processes(jobs: list[Job], workers: int) -> list[FactorFit]:
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    # Forked workers share the matrices and need no guard in the user's script. Elsewhere forking is unsafe.
    if workers == 1 or not _CAN_FORK or multiprocessing.current_process().daemon:
        return list(_in_threads(lambda job: job(), jobs, workers))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # BLAS's idle threads set it off
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (jobs,)) as pool:
            return list(
                pool.map(_call_shared, range(len(jobs)), chunksize=max(len(jobs) // (8 * workers), 1))
            )
