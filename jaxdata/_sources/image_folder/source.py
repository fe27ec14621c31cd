"""Files as the rows of a source."""

import functools
import hashlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._core.arrays import ArraySource
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import Location
from jaxdata._core.fields import Batch, Field, join, object_array
from jaxdata._core.fingerprint import array_digest, batch_digest, digest, evenly_spaced
from jaxdata._core.rows import Rows
from jaxdata._core.source import STRICT, Decoding
from jaxdata._io import access
from jaxdata._io.shards import FileSource, Shards
from jaxdata._sources.image_folder.folder import Folder, Labelled, composed
from jaxdata._sources.options import ReadOptions

# Large photographs may be asked for by the thousand, to be made small.
_FILES_AT_ONCE = 32
# A pipe has no size, and a Git LFS pointer has fewer bytes than this.
_TINY_BYTES = 150
# The loaders' own fields, which no column of the metadata replaces.
_OWN = {"image", "mask", "audio", "video", "label", "file"}


class FolderSource(FileSource):
    """A row for each file, with the fields `label`, `file` and those of the folder's metadata.

    A subclass adds to `spec` the fields that open the file, and gives them in `decode`.

    Attributes:
        partitions: The columns of the metadata, which states from before 0.3 don't know.
    """

    spec: dict[str, Field]
    partitions: Batch

    def __init__(self, folder: Folder, found: Labelled, options: ReadOptions) -> None:
        versions = access.versions_of([*map(folder.path, found.names)])
        super().__init__(Shards(versions, [1] * len(versions)))
        self.title = os.path.basename(folder.root)
        self._columns = {"file": object_array(found.names), "label": found.labels}
        self.spec = ({"label": found.field} if found.field else {}) | {"file": Field((), str)}
        path = folder.beside("metadata.csv", "metadata.jsonl")
        if path and not _OWN.issuperset(options.fields or [""]):
            from jaxdata._sources.image_folder.label_table import other_columns  # brings in Arrow

            self.partitions, spec = other_columns(folder, path, found, _OWN)
            self.spec |= spec
        columns = self._columns | self.partitions
        self._stored = ArraySource({name: columns[name] for name in self.spec}, dict(self.spec))

    def decode(self, rows: np.ndarray, name: str, decoding: Decoding) -> np.ndarray:
        """One of the subclass's fields, for a few rows."""
        raise NotImplementedError

    def dataset(self, options: ReadOptions, *decoding: Any) -> Dataset:
        """All rows. `decoding` is whatever else decides them, as JSON."""
        labels = array_digest(self._columns["label"])
        self.decoding = [labels, batch_digest(self.partitions), decoding]
        return options.dataset(self, self.title)

    def read_file(self, row: int) -> bytes:
        """The bytes of a file that is still as it was when the folder was loaded."""
        version = self.file_versions[row]
        access.check_declared(self.locate(row), version.size)
        if version.size < _TINY_BYTES:
            access.check_unchanged(version)
            access.check_is_data(version)
        data = access.read_range(version, 0, version.size)
        access.check_unchanged(version)  # after the read, so that no change can come between them
        return data

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        batch = self._stored.read(rows, [name for name in fields if name in self._stored.spec])
        opened = [name for name in fields if name not in batch]
        parts = np.array_split(rows, len(rows) // _FILES_AT_ONCE + 1)
        batch |= join([{n: self.decode(part, n, decoding) for n in opened} for part in parts])
        return {name: batch[name] for name in fields}

    def is_decoded(self, rows: Rows, fields: Sequence[str]) -> bool:
        return set(fields) <= set(self._stored.spec)

    def locate(self, row: int) -> Location:
        return Location.of(self.file_versions[row].path)

    @functools.cached_property
    def fingerprint(self) -> str:
        names = [*map(composed, self._columns["file"])]
        sizes = [version.size for version in self.file_versions]
        # Uncompressed images of one shape all have one size, so look inside a few.
        sample = [self.file_versions[row] for row in evenly_spaced(len(self), 2)]
        sums = [
            hashlib.sha256(access.read_range(v, 0, access.MAX_BYTES)).hexdigest() for v in sample
        ]
        metadata = map(array_digest, self.partitions.values())
        return digest(names, sizes, self._columns["label"].tolist(), sums, *metadata)
