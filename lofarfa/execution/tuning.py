"""Settings for processes that lofarfa owns: its command and its workers, but never a user's Python."""

import atexit
import gc
import os
import sys
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's names for mallopt


def tune_process() -> None:
    gc.set_threshold(100_000)  # imports make many objects and no garbage
    atexit.register(gc.freeze)  # nor is there any use in looking for garbage at the end
    if sys.platform == "linux":
        import ctypes

        # By default each large temporary goes back to the system, and faulting its pages in again can
        # cost as much as the arithmetic.
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_MMAP_THRESHOLD, 2**25)
            mallopt(_TRIM_THRESHOLD, 2**28)


def keep_bytecode() -> None:
    """Where a read-only installation came without bytecode, keep that in the user's cache."""
    cached = Path(cache_from_source(__file__))
    if sys.pycache_prefix or cached.exists() or os.access(Path(__file__).parent, os.W_OK):
        return
    with suppress(OSError, RuntimeError):  # no home to write to
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lofarfa", "bytecode")
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK) and not sys.dont_write_bytecode:
            sys.pycache_prefix = str(folder)
