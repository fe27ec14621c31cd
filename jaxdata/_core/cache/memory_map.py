"""Files as read-only arrays that hold no file descriptor.

`mmap.mmap` keeps one open for each map before Python 3.13, so a mix of a thousand cached datasets
would use them all up. libc's `mmap` needs none once it has returned.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import weakref
from typing import Any, BinaryIO

import numpy as np

from jaxdata._core.errors import StrPath

# A process may have only about 65,000 maps, so small files are read, and holds are limited.
_MAP_BYTES = 1 << 20
_MAX_HOLDS = 16384
_holds: "weakref.WeakSet[_Map]" = weakref.WeakSet()


def map_file(path: StrPath, copy: bool = False) -> np.ndarray:
    """A file's bytes. With `copy` they can be written to, which changes no file."""
    size = os.path.getsize(path)
    if size < _MAP_BYTES:
        return np.fromfile(path, np.uint8)
    if os.name != "posix":
        return np.asarray(np.memmap(path, np.uint8, "c" if copy else "r"))
    with open(path, "rb") as file:
        return np.asarray(_Map(file, size, copy))


def hold(path: StrPath) -> object:
    """Mark a file as open until the result is dropped or the process ends. None if it can't be.

    The mark is a shared `flock`, which Linux keeps for as long as the file is mapped.
    """
    with contextlib.suppress(ImportError, OSError):
        import fcntl

        if len(_holds) < _MAX_HOLDS:
            with open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                _holds.add(held := _Map(file, 1))
            return held
    return None


def is_held(path: StrPath) -> bool:
    """Whether any process holds a file, or that can't be told."""
    with contextlib.suppress(ImportError, OSError):
        import fcntl

        with open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    return os.path.exists(path)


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
    def __init__(self, file: BinaryIO, size: int, copy: bool = False) -> None:
        self.path = None if copy else os.path.abspath(file.name)
        access = mmap.PROT_READ | (mmap.PROT_WRITE if copy else 0)
        sharing = mmap.MAP_PRIVATE if copy else mmap.MAP_SHARED
        address = _libc().mmap(None, size, access, sharing, file.fileno(), 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, not copy)}
        # Threads may still be reading at exit.
        weakref.finalize(self, _libc().munmap, address, size).atexit = False
