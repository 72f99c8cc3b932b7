"""Sharing the fits of a large stack between cores."""

import sys
import warnings
from collections.abc import Callable
from time import perf_counter

from lofarfa.factor.result import FactorFit

Fit = Callable[[slice], list[FactorFit]]  # of a part of the stack
_CAN_FORK = sys.platform == "linux"
_WORTH_SHARING_S = 0.15  # work that repays starting processes
_shared: Fit


def _adopt(fit: Fit) -> None:
    global _shared
    _shared = fit


def _call_shared(part: slice) -> list[FactorFit]:
    return _shared(part)


def map_fits(fit: Fit, parts: list[slice], workers: int | None) -> list[list[FactorFit]]:
    """Fit here until it is clear that the rest is worth sharing out."""
    fits: list[list[FactorFit]] = []
    began = perf_counter()
    for done, part in enumerate(parts):
        spent, left = perf_counter() - began, len(parts) - done
        worth_sharing = spent > _WORTH_SHARING_S / 10 and spent * left > _WORTH_SHARING_S * done
        if worth_sharing and workers != 1 and left > 1:
            return fits + _map_parallel(fit, parts[done:], workers)
        fits.append(fit(part))
    return fits


def _map_parallel(fit: Fit, parts: list[slice], workers: int | None) -> list[list[FactorFit]]:
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

    from lofarfa.settings.common import usable_cores

    workers = min(workers or usable_cores(), len(parts))
    # Forked workers share the matrices and need no guard in the user's script. Elsewhere forking is unsafe.
    if workers == 1 or not _CAN_FORK or multiprocessing.current_process().daemon:
        with ThreadPoolExecutor(workers) as threads:
            return list(threads.map(fit, parts))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # BLAS's idle threads set it off
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (fit,)) as pool:
            return list(pool.map(_call_shared, parts, chunksize=max(len(parts) // (8 * workers), 1)))
