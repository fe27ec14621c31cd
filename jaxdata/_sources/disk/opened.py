"""Arrays on disk that the user has opened with their own library."""

from typing import Any

import numpy as np

from jaxdata._core.source import WINDOW_BYTES
from jaxdata._io import files
from jaxdata._sources.disk.array import DiskArray
from jaxdata._sources.disk.from_hdf5 import Hdf5Array


def left_on_disk(name: str, values: Any) -> Any:
    """A `DiskArray` if converting these values to NumPy would read them all; else themselves."""
    if isinstance(values, list | tuple) and values and type(values[0]) is np.memmap:
        alike = len({(type(each), each.shape, each.dtype) for each in values}) == 1
        return DiskArray(name, [each[None] for each in values], [1]) if alike else values
    if hasattr(values, "chunk_layout"):  # TensorStore, whose indices may start anywhere
        chunks = values.chunk_layout.read_chunk.shape or [1]
        return DiskArray(name, [values.translate_to[0]], [size or 1 for size in chunks])
    is_loaded = getattr(values, "_in_memory", False)  # xarray
    if is_loaded or not (hasattr(type(values), "chunks") and getattr(values, "ndim", False)):
        return values
    if np.ma.isMA(getattr(values, "_meta", None)):  # NumPy would drop a Dask array's mask
        raise ValueError(f"{name!r} is masked. Fill it in with dask.array.ma.filled(array, value).")
    stored = getattr(values, "encoding", {}).get("preferred_chunks", {})
    chunks = values.chunks or [stored.get(axis, 1) for axis in getattr(values, "dims", "0")]
    # h5py's own objects don't pickle, and end with the `with` block that opened them.
    is_hdf5 = not getattr(values, "is_virtual", True)
    if is_hdf5 and (values.file.mode, values.file.driver) == ("r", "sec2"):
        values = Hdf5Array(files.file_version(files.normalize(values.file.filename)), values.name)
    elif is_hdf5 and values.nbytes < WINDOW_BYTES:
        return values
    return DiskArray(name, [values], [int(np.max(sizes)) or 1 for sizes in chunks])
