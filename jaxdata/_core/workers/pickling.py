"""How the parts of a dataset that `pickle` can't take, or would copy, travel between processes."""

import contextlib
import mmap
import operator
import os
from typing import Any

import numpy as np

from jaxdata._core.cache.memory_map import mapped_path
from jaxdata._core.errors import DataError
from jaxdata._core.fields import object_array
from jaxdata._core.fingerprint import array_digest, evenly_spaced


class Cloudpickled:
    """Unpickles as the object itself, even a lambda or a class from a notebook."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple:
        import cloudpickle

        return cloudpickle.loads, (cloudpickle.dumps(self.value),)


def by_reference(array: Any, temporary: bool = False) -> Any:
    """What pickles as a reference to its file if the array is mapped from one, else the array.

    With `temporary`, our own maps count too, whose files may last only as long as this process.
    """
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype == object and array.ndim == 1:  # rows that vary in length
        return object_array([*map(by_reference, array)])
    owner: Any = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    path, offset = mapped_path(owner) if temporary else None, array.ctypes.data - owner.ctypes.data
    if isinstance(owner, np.memmap) and isinstance(owner.base, mmap.mmap):
        if owner.mode == "c":
            return np.array(array)  # it may differ from its file, which joblib would map again
        path, offset = owner.filename, offset + owner.offset
    if not (path and array.size and os.path.exists(path)):
        return array
    return _Call(
        _map_again, str(path), offset, array.shape, array.dtype, array.strides, _sample(array)
    )


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, *call: Any) -> None:
        self._call = call

    def __reduce__(self) -> tuple:
        return operator.call, self._call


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
