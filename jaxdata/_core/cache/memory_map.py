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


def map_file(path: str | os.PathLike[str], copy: bool = False) -> np.ndarray:
    """A file's bytes. With `copy` they can be written to, which changes no file."""
    if not os.path.getsize(path):
        return np.empty(0, np.uint8)
    if os.name != "posix":
        return np.asarray(np.memmap(path, np.uint8, "c" if copy else "r"))
    return np.asarray(_Map(path, copy))


def keep_freed_pages(large: bool = False) -> None:
    """Have glibc keep the pages of freed batches, for the rest of the process.

    It keeps freed memory up to twice the largest block that it has unmapped (see mallopt(3)). Until
    it has seen a large one, every batch's pages are returned and faulted in again, and packed
    streams run at a third of their speed. This block is never touched, so it takes no memory.
    31 MiB is the most that glibc learns from.
    """
    np.empty((31 if large else 4) << 20, np.uint8)


def mapped_path(array: np.ndarray) -> str | None:
    """The file that `map_file` made this very array from, unless as a copy."""
    return array.base.path if isinstance(array.base, _Map) else None


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


class _Map:
    def __init__(self, path: str | os.PathLike[str], copy: bool) -> None:
        self.path = None if copy else os.path.abspath(path)
        access = mmap.PROT_READ | (mmap.PROT_WRITE if copy else 0)
        sharing = mmap.MAP_PRIVATE if copy else mmap.MAP_SHARED
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            address = _libc().mmap(None, size, access, sharing, file.fileno(), 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), os.fspath(path))
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, not copy)}
        # Threads may still be reading at exit.
        weakref.finalize(self, _libc().munmap, address, size).atexit = False
