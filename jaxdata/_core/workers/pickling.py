"""How the parts of a dataset that `pickle` can't take, or would copy, travel between processes."""

import contextlib
import mmap
import os
from typing import Any

import numpy as np

from jaxdata._core.cache.memory_map import mapped_path
from jaxdata._core.errors import DataError
from jaxdata._core.fingerprint import array_digest, evenly_spaced


class Cloudpickled:
    """Unpickles as the object itself, even a lambda or a class from a notebook."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple:
        import cloudpickle

        return cloudpickle.loads, (cloudpickle.dumps(self.value),)


def by_reference(array: np.ndarray, temporary: bool = False) -> Any:
    """What pickles as a reference to its file if the array is mapped from one, else the array.

    With `temporary`, our own maps count too, whose files may last only as long as this process.
    """
    owner: Any = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if temporary and (path := mapped_path(owner)) and os.path.exists(path):
        return _Mapped(path, array.ctypes.data - owner.ctypes.data, array)
    shared = isinstance(owner, np.memmap) and isinstance(owner.base, mmap.mmap)
    if shared and owner.mode == "c":
        return np.array(array)  # it may differ from its file, which joblib would map again
    if not (shared and array.size and owner.filename and os.path.exists(owner.filename)):
        return array
    return _Mapped(str(owner.filename), owner.offset + array.ctypes.data - owner.ctypes.data, array)


class _Mapped:
    def __init__(self, path: str, offset: int, array: np.ndarray) -> None:
        self._arguments = path, offset, array.shape, array.dtype, array.strides, _sample(array)

    def __reduce__(self) -> tuple:
        return _map_again, self._arguments


def _sample(array: np.ndarray) -> str:
    return array_digest(array[evenly_spaced(len(array), 8)])


def _map_again(
    path: str, offset: int, shape: tuple, dtype: np.dtype, strides: tuple, sample: str
) -> np.ndarray:
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        array = np.asarray(np.memmap(path, np.uint8, "r"))
        array = np.ndarray(shape, dtype, array, offset, strides)
        if _sample(array) == sample:
            return array
    raise DataError(
        f"{path} is missing, or has changed since the dataset over it was pickled. Put it back, "
        "or make the dataset again.",
        path=path,
    )
