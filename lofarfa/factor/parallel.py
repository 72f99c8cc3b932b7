"""Sharing the fits of a large stack between cores."""

import sys
import warnings
from collections.abc import Callable, Iterator
from itertools import chain
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.estimate import Piece
from lofarfa.factor.kernels import kernels
from lofarfa.factor.result import FactorFit
from lofarfa.settings.common import usable_cores
from lofarfa.threads import one_thread, started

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
    places, jobs, cores = [], [], workers or usable_cores()
    with started(min(cores, len(batches))) as threads:
        for own, result in chain.from_iterable(threads.map(fit, batches)):
            if isinstance(result, FactorFit):
                yield own, result
            else:
                places.append(own)
                jobs.append(result)
    yield from zip(places, _slow_fits(jobs, cores), strict=True)


def _slow_fits(jobs: list[Job], workers: int) -> Iterator[FactorFit]:
    """Fit here until it is clear that the rest is worth sharing out."""
    began = perf_counter()
    for done, job in enumerate(jobs):
        spent, left = perf_counter() - began, len(jobs) - done
        worth_sharing = spent > _WORTH_SHARING_S / 10 and spent * left > _WORTH_SHARING_S * done
        if worth_sharing and workers != 1 and left > 1:
            yield from _in_processes(jobs[done:], min(workers, left))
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
    if not _CAN_FORK or multiprocessing.current_process().daemon:
        kernels(np.dtype(float))  # loads SciPy's BLAS, so that its threads are limited once, for all
        with one_thread(), started(workers) as threads:
            return list(threads.map(lambda job: job(), jobs))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # BLAS's idle threads set it off
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (jobs,)) as pool:
            return list(
                pool.map(_call_shared, range(len(jobs)), chunksize=max(len(jobs) // (8 * workers), 1))
            )
