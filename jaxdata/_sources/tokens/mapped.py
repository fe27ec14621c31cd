"""Copying from memory maps without the risk of a bus error.

A process that touches a map whose file has shrunk is killed, and no check beforehand can rule that
out. If the kernel does the copying, it only reports a short count. So the spans are written to a
file in memory and read back, which is as fast as slicing. A `pread` for each takes 2.5 times that.
"""

import ctypes
import functools
import os
import threading
from typing import BinaryIO

import numpy as np

_MAX_SPANS = 1024  # IOV_MAX
_load_library = functools.cache(ctypes.CDLL)


@functools.lru_cache(32)
def _scratch(process: int, thread: int) -> BinaryIO:
    """A file in memory for one thread. It is kept, as new pages would cost more than the copy."""
    return open(os.memfd_create("jaxdata-tokens"), "r+b", buffering=0)


def copy_spans(addresses: np.ndarray, sizes: np.ndarray) -> np.ndarray | None:
    """The bytes at these addresses, end to end; None unless this is Linux and all could be read."""
    if not hasattr(os, "memfd_create"):
        return None
    file, spans = (
        _scratch(os.getpid(), threading.get_ident()),
        np.array([addresses, sizes]).T.copy(),
    )
    file.seek(0)
    for first in range(0, len(spans), _MAX_SPANS):
        some = spans[first : first + _MAX_SPANS]
        _load_library(None).writev(file.fileno(), some.ctypes, len(some))
    out = np.empty(sizes.sum(), np.uint8)
    return out if file.tell() == os.preadv(file.fileno(), [out], 0) == len(out) else None
