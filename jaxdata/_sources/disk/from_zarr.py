"""Zarr stores, through TensorStore."""

import collections
import functools
import json
import os
import re
from typing import Any

import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import Location, StrPath, needs_extra
from jaxdata._core.source import FileVersion
from jaxdata._io import files
from jaxdata._io.access import parsing, read_range, reading, versions_of
from jaxdata._sources.disk.source import StoredArray, StoredSource, check_unpacked
from jaxdata._sources.options import ReadOptions

_ONLY_NUMBERS = (
    "TensorStore reads only numbers. Leave the array out with fields=, or use "
    "from_arrays(zarr.open(path))."
)


class _ZarrArray(StoredArray):
    """The array that a metadata file describes, among all the files of its store."""

    def __init__(self, version: FileVersion, name: str, store: list[FileVersion]) -> None:
        self._folder = version.path.rpartition("/")[0] + "/"
        self._remote = files.is_remote(version.path)
        super().__init__(version, name)
        metadata, layout = _read_json(version.path), self.array.chunk_layout
        attributes, self._file_rows = metadata.get("attributes", {}), layout.write_chunk.shape[0]
        self.chunks = (layout.write_chunk if self._remote else layout.read_chunk).shape
        #: The files of chunks, by their index along the first axis.
        self._files = collections.defaultdict(list)
        for file in store:
            if match := re.match(r"(?:c.)?(\d+)", file.path.removeprefix(self._folder)):
                self._files[int(match[1])].append(file)
            elif file.path == f"{self._folder}.zattrs":
                attributes = _read_json(file.path)
        if "_ARRAY_DIMENSIONS" in attributes:  # in Zarr 2, xarray masks the array's own fill value
            attributes["_FillValue"] = metadata["fill_value"]
        check_unpacked(self.place, attributes)
        if self.dtype.name in ("char", "byte"):
            raise self.place.error(_ONLY_NUMBERS)

    @functools.cached_property
    def array(self) -> Any:
        return self._open([self.version])

    def _open(self, needed: list[FileVersion]) -> Any:
        """Remote files are fetched as every loader's are, and handed over in memory."""
        with needs_extra("zarr"):
            import tensorstore
        address = "memory://" if self._remote else {"driver": "file", "path": self._folder}
        store = tensorstore.KvStore.open(address).result()
        for file in needed if self._remote else ():
            store[file.path.removeprefix(self._folder)] = read_range(file, 0, file.size)
        driver = "zarr3" if self.version.path.endswith("json") else "zarr"
        try:
            return tensorstore.open({"driver": driver}, kvstore=store, write=False).result()
        except ValueError as error:
            raise self.place.error(f"{str(error).partition(' [')[0]}. {_ONLY_NUMBERS}") from None

    def __getitem__(self, rows: slice) -> np.ndarray:
        indices = range(rows.start // self._file_rows, (rows.stop - 1) // self._file_rows + 1)
        needed = [self.version, *(file for index in indices for file in self._files[index])]
        with parsing(self.place, *needed):
            return np.asarray((self._open(needed) if self._remote else self.array)[rows])


def _read_json(path: str) -> Any:
    with parsing(Location.of(path)):
        return json.loads(files.read_bytes(path))


def from_zarr(path: StrPath, **read: Any) -> Dataset:
    """The arrays of a Zarr group as fields, with a row for each index along their first axis.

    It reads Zarr 2 and 3, sharded too. Groups are joined with "/", and a store that is one array
    gives the field `array`. Nothing is read until it is needed; `stream(shuffle=Blocks("auto"))`
    then decodes each chunk once an epoch. It needs the extra `jaxdata[zarr]`.

    Args:
        path: A folder, or its URL in an object store, from which each shard is fetched whole.
        **read: `fields` and `cache`, as for `load`. Where the arrays differ in length, `fields`
            chooses those that belong together, or their group.

    Limits:
        A row or a chunk may have 2 GiB. Text raises; `from_arrays(zarr.open(path))` reads it. So do
        values that are encoded by a `scale_factor`, `_FillValue`, `calendar` or the like, which
        `from_arrays(xarray.open_dataset(path))` decodes.

    Example:
        >>> import zarr
        >>> zarr.save_group("scans.zarr", x=np.zeros((100, 8), "float32"), y=np.arange(100))
        >>> jd.from_zarr("scans.zarr").spec
        {'x': float32[8], 'y': int64[]}
    """
    options, root = ReadOptions.of(read, images=False), files.normalize(path)
    with reading(root):
        found = sorted(files.walk(root)) if files.is_dir(root) else []
    store = versions_of([files.join(root, name) for name in found])
    arrays = {
        os.path.dirname(name) or "array": file
        for name, file in zip(found, store, strict=True)
        if name.endswith((".zarray", "zarr.json")) and _read_json(file.path).get("shape")
    }
    source = StoredSource(
        [FileVersion(root, 0, None)],
        arrays,
        options.fields,
        lambda _, name: _ZarrArray(arrays[name], name, store),
    )
    source.file_versions = store
    return options.dataset(source, root)
