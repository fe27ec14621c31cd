"""Zarr stores, through TensorStore."""

import functools
import json
import os
import re
from typing import Any
from urllib.parse import quote

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import Location, needs_extra
from jaxdata._core.source import FileVersion
from jaxdata._io import files
from jaxdata._io.access import check_unchanged, parsing, reading, versions_of
from jaxdata._sources.disk.source import StoredArray, StoredSource, check_unpacked
from jaxdata._sources.options import ReadOptions


class _ZarrArray(StoredArray):
    """The array that a metadata file describes, among all the files of its store."""

    def __init__(self, version: FileVersion, name: str, store: list[FileVersion]) -> None:
        self._folder = version.path.rpartition("/")[0] + "/"
        super().__init__(version, name)
        metadata = self.array.spec().to_json()["metadata"]
        attributes, layout = metadata.get("attributes", {}), self.array.chunk_layout
        self.chunks, self._file_rows = layout.read_chunk.shape, layout.write_chunk.shape[0]
        #: The files of chunks, by their index along the first axis.
        self._files: dict[int, list[FileVersion]] = {}
        pattern = re.compile(rf"{re.escape(self._folder)}(?:c.)?(\d+)")
        for file in store:
            if match := pattern.match(file.path):
                self._files.setdefault(int(match[1]), []).append(file)
            elif file.path == f"{self._folder}.zattrs":
                attributes = _read_json(file.path)
        if "_ARRAY_DIMENSIONS" in attributes:  # in Zarr 2, xarray masks the array's own fill value
            attributes["_FillValue"] = metadata["fill_value"]
        check_unpacked(self.place, attributes)
        if self.dtype.name in ("char", "byte"):
            raise self.place.error(_TEXT)

    @functools.cached_property
    def array(self) -> Any:
        with needs_extra("zarr"):
            import tensorstore
        driver = "zarr3" if self.version.path.endswith("json") else "zarr"
        url = self._folder if files.is_remote(self._folder) else f"file://{quote(self._folder)}"
        try:
            return tensorstore.open({"driver": driver, "kvstore": url}, write=False).result()
        except ValueError as error:
            raise self.place.error(f"{str(error).partition(' [')[0]}. {_TEXT}") from None

    def check_unchanged(self, rows: slice) -> None:
        super().check_unchanged(rows)
        for index in range((rows.start or 0) // self._file_rows, -(-rows.stop // self._file_rows)):
            for file in self._files.get(index, ()):
                check_unchanged(file)


_TEXT = (
    "TensorStore reads only numbers. Leave the array out with fields=, or use "
    "from_arrays(dict(zarr.open(path).arrays()))."
)


def _read_json(path: str) -> Any:
    with parsing(Location.of(path)):
        return json.loads(files.read_bytes(path))


def from_zarr(path: str | os.PathLike[str], **read: Any) -> Dataset:
    """The arrays of a Zarr group as fields, with a row for each index along their first axis.

    It reads Zarr 2 and 3, sharded too. Groups are joined with "/", and a store that is one array
    gives the field `array`. Nothing is read until it is needed; `stream(shuffle=Blocks("auto"))`
    then decodes each chunk once an epoch. It needs the extra `jaxdata[zarr]`.

    Args:
        path: A folder, or its gs:// or s3:// URL.
        **read: `fields` and `cache`, as for `load`. Where the arrays differ in length, `fields`
            chooses those that belong together, or their group.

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
