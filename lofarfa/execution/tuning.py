"""Settings for processes that lofarfa owns: its command and its workers, but never a user's Python."""

import atexit
import gc
import sys

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # glibc's names for mallopt


def tune_process() -> None:
    """Without any one of these three, `image` or `subtract` of six subbands takes 5 to 17% more CPU time."""
    gc.set_threshold(100_000)  # imports make many objects and no garbage
    atexit.register(gc.freeze)  # nor is there any use in looking for garbage at the end
    if sys.platform == "linux":
        import ctypes

        # By default each large temporary goes back to the system, and faulting its pages in again can
        # cost as much as the arithmetic.
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_MMAP_MAX, 0)
            mallopt(_TRIM_THRESHOLD, 2**30)
