"""NumPy's files, each of which is a row."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.fingerprint import evenly_spaced
from jaxdata._core.results import conform_column, infer_field
from jaxdata._core.source import Decoding
from jaxdata._io.access import MAX_BYTES, parsing
from jaxdata._io.paths import Format, Paths
from jaxdata._sources.image_folder.folder import Folder, Labelled
from jaxdata._sources.image_folder.labels import Columns, Labels, find_labels
from jaxdata._sources.image_folder.source import FolderSource
from jaxdata._sources.npy import read_arrays
from jaxdata._sources.options import ReadOptions

FORMAT = Format((".npy", ".npz"))


class _NumpySource(FolderSource):
    def __init__(self, folder: Folder, found: Labelled, options: ReadOptions) -> None:
        super().__init__(folder, found, options)
        sample = [self._load(row, options.fields) for row in evenly_spaced(len(self), 32)]
        for name in sample[0]:
            self.spec[name] = options.spec.get(name) or infer_field(sample, name, folder.root)
            self._stored.spec.pop(name, None)  # type: ignore[attr-defined]

    def _load(self, row: int, names: Sequence[str] | None) -> dict[str, np.ndarray]:
        with parsing(self.locate(row)):
            arrays = read_arrays(self.read_file(row), MAX_BYTES, names)
        return {name or "array": array for name, array in arrays.items()}

    def decode(self, rows: np.ndarray, name: str, decoding: Decoding) -> np.ndarray:
        def load(row: int) -> np.ndarray:
            found = self._load(row, [name])
            if name not in found:
                raise self.locate(row).error(f"it lacks {name!r}. Leave that out with fields=.")
            return found[name]

        advice = f"If it varies, pass spec={{{name!r}: jaxdata.Field((None, ...), dtype)}}."
        return conform_column(map(load, rows), self.spec[name], self.locator(rows), advice)


def from_numpy(
    paths: Paths,
    *,
    labels: Labels = None,
    classes: Sequence[str] | None = None,
    columns: Columns = None,
    unlabelled: str = "error",
    label_type: str = "class",
    spec: Mapping[str, Any] | None = None,
    **read: Any,
) -> Dataset:
    """A row for each .npy or .npz file, with `file`, and labels as `from_images` has them.

    A .npy file gives the field `array`, and a .npz file a field for each of its arrays. Pickled
    objects are refused. For one file that holds all rows, use
    `from_arrays({"X": np.load(path, mmap_mode="r")})`.

    Args:
        paths: A folder, a file, a glob or a list.
        labels, classes, columns, unlabelled, label_type: As for `from_images`.
        spec: Fields to declare, rather than infer from 32 of the files.
        **read: `fields` and `cache`, as for `load`.

    Limits:
        An array may have 2 GiB.

    Example:
        >>> for i in range(3):
        ...     np.savez(f"cloud{i}.npz", points=np.zeros((10 + i, 3), "float32"), mass=i / 2)
        >>> jd.from_numpy("cloud*.npz").spec
        {'file': str[], 'points': float32[?, 3], 'mass': float64[]}
    """
    options = ReadOptions.of(read, spec, images=False)
    folder = Folder(paths, FORMAT.suffixes, "array")
    found = find_labels(folder, labels, classes, columns, unlabelled, label_type)
    return _NumpySource(folder, found, options).dataset(options)
