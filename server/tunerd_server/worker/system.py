"""Settings of a process that only Linux's C library has. Elsewhere they do nothing."""

import ctypes
import signal
import sys

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def die_with_parent() -> None:
    _call("prctl", PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    _call("prctl", PR_SET_CHILD_SUBREAPER, 1)


def keep_freed_memory() -> None:
    """Otherwise a step on the CPU gives its activations back to the kernel, and the next faults them in again."""
    _call("mallopt", M_MMAP_THRESHOLD, 2**25)  # The most that it takes.
    _call("mallopt", M_TRIM_THRESHOLD, 2**31 - 1)


def _call(name: str, option: int, value: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(option, value)
