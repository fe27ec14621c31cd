"""HDF5 files."""

import functools
import weakref
from typing import Any

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import Location, needs_extra
from jaxdata._core.source import FileVersion
from jaxdata._io.access import RangeFile, parsing
from jaxdata._io.paths import Format, Paths
from jaxdata._sources.disk.source import StoredArray, StoredSource, check_unpacked
from jaxdata._sources.options import ReadOptions, load_files

FORMAT = Format((".h5", ".hdf5", ".hdf", ".he5"))


def _open(version: FileVersion, owner: object) -> Any:
    with needs_extra("hdf5"):
        import h5py
    # Given a path, h5py would hold a descriptor, and a lock that keeps writers out.
    file = h5py.File(RangeFile(version))
    weakref.finalize(owner, file.close)  # HDF5 crashes if it must close this once Python has ended
    return file


class Hdf5Array(StoredArray):
    """A dataset of an HDF5 file, as h5py reads it."""

    @functools.cached_property
    def array(self) -> Any:
        return _open(self.version, self)[self.name]


class _CheckedArray(Hdf5Array):
    """A dataset that means what it holds, with its text decoded."""

    @functools.cached_property
    def array(self) -> Any:
        array = super().array
        check_unpacked(self.place, array.attrs)
        # HDF5 gives the fill value for what is in a file that it can't find.
        if array.is_virtual or array.external:
            raise self.place.error("its values are in other files. Pass those instead.")
        self.chunks = array.chunks or [1]
        is_text = (array.dtype.metadata or {}).get("vlen") is str
        return array.asstr() if is_text else array


class _Hdf5Source(StoredSource):
    def __init__(self, versions: list[FileVersion], options: ReadOptions) -> None:
        items: dict[str, Any] = {}
        with parsing(Location.of(versions[0].path)):
            _open(versions[0], self).visititems(items.__setitem__)
        names = {name: None for name, item in items.items() if getattr(item, "shape", ())}
        super().__init__(versions, names, options.fields, _CheckedArray)


def from_hdf5(paths: Paths, **read: Any) -> Dataset:
    """The arrays of HDF5 files as fields, with a row for each index along their first axis.

    Groups are joined with "/", and files laid end to end. Nothing is read until it is needed;
    `stream(shuffle=Blocks("auto"))` then decodes each chunk once an epoch. It needs the extra
    `jaxdata[hdf5]`.

    Args:
        paths: A file, a glob, a folder, a URL or a list of them.
        **read: `fields` and `cache`, as for `load`. Where the arrays differ in length, `fields`
            chooses those that belong together, or their group.

    Limits:
        - A row or a chunk may have 2 GiB.
        - Virtual and external datasets raise, as their values are in other files.
        - So do values that are encoded by a `scale_factor`, `_FillValue`, `calendar` or the like.
          `from_arrays(xarray.open_dataset(path))` decodes them.
        - After a file that ends in a part of a chunk, `Blocks("auto")` decodes each chunk twice.

    Example:
        >>> import h5py
        >>> with h5py.File("scans.h5", "w") as file:
        ...     file["train/x"], file["test/x"] = np.zeros((90, 8)), np.ones((10, 8))
        >>> len(jd.from_hdf5("scans.h5", fields=["train"]))
        90
    """
    return load_files(paths, FORMAT, ReadOptions.of(read, images=False), _Hdf5Source)
