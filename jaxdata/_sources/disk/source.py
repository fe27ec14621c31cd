"""Sources with columns on disk."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.arrays import ArraySource
from jaxdata._core.errors import Location, listing
from jaxdata._core.fields import Spec, check_fields
from jaxdata._core.fingerprint import batch_digest
from jaxdata._core.rows import Rows
from jaxdata._core.source import FileVersion, Source
from jaxdata._core.view import View
from jaxdata._io.access import parsing
from jaxdata._io.checksums import ChecksummedSource
from jaxdata._io.shards import Shards
from jaxdata._sources.disk.array import DiskArray


class DiskSource(ArraySource):
    """Columns of which some are `DiskArray`s."""

    origins = Source.origins

    def __init__(self, columns: dict[str, Any], spec: Spec) -> None:
        super().__init__(columns, spec)
        self._on_disk = {n: each for n, each in columns.items() if isinstance(each, DiskArray)}
        widths = [each.row_bytes for each in self._on_disk.values()]
        self.preferred_read_rows = step = [*self._on_disk.values()][np.argmax(widths)].step
        self.chunk = step, step * sum(widths)

    @property
    def sampled_columns(self) -> list[Any]:
        return [*map(batch_digest, View.of(self).chunks())]

    def is_decoded(self, rows: Rows, fields: Sequence[str]) -> bool:
        return self._on_disk.keys().isdisjoint(fields)

    def prefetch(self, rows: np.ndarray, fields: Sequence[str]) -> object:
        return [self._on_disk[name].prefetch(rows) for name in self._on_disk.keys() & fields]


class StoredArray:
    """An array in a file. It pickles, and is held to the file's version.

    A subclass gives `array`, as its library opens it.
    """

    array: Any

    def __init__(self, version: FileVersion, name: str) -> None:
        self.version, self.name = version, name
        self.place = Location(f"{version.path}, array {name!r}", version.path)
        with parsing(self.place):
            self.shape, self.dtype = self.array.shape, self.array.dtype

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "array"}

    def __getitem__(self, rows: slice) -> np.ndarray:
        with parsing(self.place, self.version):
            return np.asarray(self.array[rows])


def check_unpacked(place: Location, attributes: Mapping[str, Any]) -> None:
    """Refuse values that netCDF's and xarray's attributes say are not the real ones."""
    found = [
        name
        for name in ("scale_factor", "add_offset", "_FillValue", "missing_value", "calendar")
        # A NaN needs no decoding. xarray writes it in Base64 for Zarr 3.
        if not re.search("(?i)nan|none|[+]H8=", str(attributes.get(name)))
    ]
    if found:
        raise place.error(
            f"its values are encoded, by {listing(found)}. To have them decoded, use "
            "from_arrays(xarray.open_dataset(path)); or leave it out with fields=."
        )


class StoredSource(ChecksummedSource, DiskSource):
    """Files that hold the same arrays, laid end to end.

    Args:
        versions: The files.
        names: The arrays of the first.
        fields: Those to read, or None for all.
        open_array: Opens a file's array, by name.
    """

    known_by, fingerprint = "", Source.fingerprint

    def __init__(
        self, versions: list[FileVersion], names: Any, fields: Any, open_array: Callable[..., Any]
    ) -> None:
        if not names:
            raise Location.of(versions[0].path).error(
                "it holds no array with rows. Check the path: a Zarr store is one folder, on disk "
                "or in an object store, so unzip or download it, and join several with concat."
            )
        chosen = check_fields(fields or names, names)
        arrays = {name: [open_array(version, name) for version in versions] for name in chosen}
        leading = arrays[chosen[0]]
        for parts in arrays.values():
            for part, other in zip(parts, leading, strict=True):
                expected = (other.shape[0], *parts[0].shape[1:]), parts[0].dtype
                if (part.shape, part.dtype) != expected:
                    raise part.place.error(
                        f"its shape and dtype are {part.shape, part.dtype}, but {other.name!r} and "
                        f"the first file call for {expected}. Choose arrays with a row for each "
                        f"example, as in fields={[other.name]} or fields={[part.name]}."
                    )
        super().__init__(Shards(versions, [part.shape[0] for part in leading]))
        self.shards.require_rows("row")
        columns = {name: DiskArray(name, parts, parts[0].chunks) for name, parts in arrays.items()}
        DiskSource.__init__(self, columns, {name: each.field for name, each in columns.items()})
        self._apart = min(names) not in chosen and min(chosen)

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        # One file may hold a training set and a test set, as different arrays.
        found = super().origins(rows)
        return [((file, self._apart), own) for file, own in found] if self._apart else found
