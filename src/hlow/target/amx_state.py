"""Linux ends a process with SIGILL if it touches AMX's tiles before asking for room to save them."""

from __future__ import annotations

import ctypes
import sys

# arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA), as a system call's number and its arguments.
REQUEST = 158, 0x1023, 18


def request() -> bool:
    """Whether all threads, and forked children, may now use the tiles. Only for a chip that has them.

    Linux refuses before 5.16, and if some thread's signal stack is too small to hold them.
    """
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, REQUEST)) == 0
