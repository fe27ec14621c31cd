"""Copying from memory maps without the risk of a bus error.

A process that touches a map whose file has shrunk is killed, and no check beforehand can rule that
out. If the kernel does the copying, it only reports a short count. So the spans are written to a
file in memory and read back, which is as fast as slicing. A `pread` for each takes 2.5 times that.
"""

import ctypes
import functools
import os
import threading
from typing import Any

import numpy as np

_MAX_SPANS = 1024  # IOV_MAX
# The file in memory never shrinks, and larger reads lose little to `pread`.
_MAX_BYTES = 8 << 20


@functools.cache
def _scratch(process: int) -> tuple[int, Any, Any]:
    """A file in memory, its lock and `writev`. A forked process gets its own."""
    return os.memfd_create("jaxdata-tokens"), threading.Lock(), ctypes.CDLL(None).writev


def copy_spans(addresses: np.ndarray, sizes: np.ndarray) -> np.ndarray | None:
    """The bytes at these addresses, end to end; None if they can't all be had in this way."""
    if not hasattr(os, "memfd_create") or sizes.sum() > _MAX_BYTES:
        return None
    file, lock, writev = _scratch(os.getpid())
    spans, out = np.array([addresses, sizes]).T.copy(), np.empty(sizes.sum(), np.uint8)
    with lock:
        written = os.lseek(file, 0, os.SEEK_SET)
        for first in range(0, len(spans), _MAX_SPANS):
            some = spans[first : first + _MAX_SPANS]
            written += writev(file, some.ctypes, len(some))
        os.preadv(file, [out], 0)
    return out if written == len(out) else None
