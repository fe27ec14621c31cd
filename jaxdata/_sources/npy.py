"""NumPy's .npy and .npz files. Unlike `np.load`, this allocates nothing on a header's word."""

import io
import zipfile
from collections.abc import Container

import numpy as np


def npy_header(head: io.BytesIO) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape of a .npy file, whether it is in Fortran's order, and its dtype."""
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(head)[0] < 2 else npy.read_array_header_2_0
    return read(head)


def read_arrays(data: bytes, limit: int, names: Container[str] | None = None) -> dict:
    """A .npy file's array under "", or a .npz file's by name, if they hold up to `limit` bytes."""
    if not data.startswith(b"PK"):
        return {"": _parse(data)}
    archive, arrays, size = zipfile.ZipFile(io.BytesIO(data)), {}, 0
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        if name in (names or [name]):
            size += member.file_size
            if size > limit:
                raise ValueError(f"it inflates past the limit of {limit >> 30} GiB")
            arrays[name] = _parse(archive.read(member))
    return arrays


def _parse(data: bytes) -> np.ndarray:
    shape, fortran, dtype = npy_header(file := io.BytesIO(data))
    if dtype.hasobject or dtype.names:
        raise ValueError("it holds records, or pickled objects; save plain arrays")
    array = np.ndarray(shape, dtype, data, file.tell(), order="F" if fortran else "C")
    return array.astype(dtype.newbyteorder("="), "C")
