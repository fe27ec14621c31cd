"""Files as read-only arrays that hold no file descriptor.

`mmap.mmap` keeps one open for each map before Python 3.13, so a mix of a thousand cached datasets
would use them all up. libc's `mmap` needs none once it has returned.
"""

import ctypes
import functools
import mmap
import os
import weakref
from typing import Any

import numpy as np


def map_file(path: str | os.PathLike[str]) -> np.ndarray:
    """A file's bytes."""
    if not os.path.getsize(path):
        return np.empty(0, np.uint8)
    return np.asarray(_Map(path) if os.name == "posix" else np.memmap(path, np.uint8, "r"))


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


class _Map:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), os.fspath(path))
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, True)}
        # Threads may still be reading at exit.
        weakref.finalize(self, _libc().munmap, address, size).atexit = False
