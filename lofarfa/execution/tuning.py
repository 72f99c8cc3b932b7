"""Settings for processes that lofarfa owns: its command and its workers, but never a user's Python."""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from contextlib import suppress

_TRIM_THRESHOLD, _MMAP_MAX, _MADV_HUGEPAGE = -1, -4, 14  # glibc's names for mallopt, and Linux's for madvise
_HEAP_BYTES, _HUGE_PAGE_BYTES = 2**29, 2**21


def tune_process() -> None:
    """Python's and the allocator's defaults cost a short job a fifth of its time."""
    gc.set_threshold(1_000_000)  # imports make many objects and no garbage
    sys.setswitchinterval(2e-4)  # or workers wait for the threads that feed them, while the leader computes
    if sys.platform == "linux":
        _tune_heap()


def _tune_heap() -> None:
    """Keep freed memory, and take fresh memory in huge pages: page faults can cost as much as arithmetic.

    The heap is grown ahead, so that it can be marked. None of it is resident until it is used.
    """
    import ctypes
    import resource

    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallopt"):
        return
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, 2 * _HEAP_BYTES)
    libc.malloc.restype = ctypes.c_void_p
    is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY  # as by `ulimit -v`
    if not is_limited and (start := libc.malloc(_HEAP_BYTES)):
        aligned = ctypes.c_void_p(start - start % -_HUGE_PAGE_BYTES)
        libc.madvise(aligned, _HEAP_BYTES - _HUGE_PAGE_BYTES, _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def quick_exit() -> Callable[[int], int]:
    """Returns what takes the exit status. Python then ends without taking each module apart.

    Exit handlers that are registered later, as by libraries, still run.
    """
    statuses: list[int] = []

    def leave() -> None:
        with suppress(OSError):  # Python will report that itself
            if statuses and sys.stdout and sys.stderr:
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(statuses[0])

    def exit_with(status: int) -> int:
        statuses.append(status)
        return status

    atexit.register(leave)
    return exit_with
