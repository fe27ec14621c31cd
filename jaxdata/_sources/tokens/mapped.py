"""Copying from memory maps without the risk of a bus error.

A process that touches a map whose file has shrunk is killed, and no check beforehand can rule that
out. Linux's `process_vm_readv` has the kernel do the copying, and only reports a short count. It
gathers spans about as fast as slicing does, and in half the time of a `pread` for each.
"""

import contextlib
import ctypes
import os

import numpy as np

_MAX_SPANS = 1024  # IOV_MAX

_readv = None
with contextlib.suppress(AttributeError, TypeError):  # other systems have no such call
    _readv = ctypes.CDLL(None).process_vm_readv
    _readv.argtypes, _readv.restype = [ctypes.c_size_t] * 6, ctypes.c_ssize_t


def copy_spans(addresses: np.ndarray, sizes: np.ndarray) -> np.ndarray | None:
    """The bytes at these addresses of this process, end to end; None unless all could be read."""
    if _readv is None:
        return None
    spans, out = np.column_stack([addresses, sizes]), np.empty(sizes.sum(), np.uint8)
    done = 0
    for first in range(0, len(spans), _MAX_SPANS):
        some = spans[first : first + _MAX_SPANS]
        into = np.array([out.ctypes.data + done, len(out) - done])
        done += max(0, _readv(os.getpid(), into.ctypes.data, 1, some.ctypes.data, len(some), 0))
    return out if done == len(out) else None
