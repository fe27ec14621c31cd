"""Image files as the rows of a source."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import Location
from jaxdata._core.fields import Batch, Field, join, object_array
from jaxdata._core.fingerprint import digest, evenly_spaced
from jaxdata._core.rows import Rows
from jaxdata._core.source import STRICT, Decoding, Source
from jaxdata._images import codec
from jaxdata._images.infer import Sizes, infer_image, sizes_differ
from jaxdata._io import access, files
from jaxdata._sources.image_folder.folder import Labelled, composed

_MAX_FILE_BYTES = 2 << 30
# Large photographs may be asked for by the thousand, to be made small.
_FILES_AT_ONCE = 32
# A pipe has no size, and a Git LFS pointer has fewer bytes than this.
_TINY_BYTES = 150


class ImageSource(Source):
    """One row per file. Only the `image` field opens it."""

    cacheable = True

    def __init__(self, root: str, found: Labelled, image: Field, size: Any) -> None:
        self.remote, self._size = files.is_remote(root), size
        self.file_versions = access.versions_of([files.join(root, name) for name in found.names])
        self._stored = {"file": object_array(found.names), "label": found.labels}
        self._sizes: Sizes = {}
        if size is None:  # the size is declared if a sample agrees on it
            rows = evenly_spaced(len(self), 4 if self.remote else 32)
            sample = map(self.read_file, rows)
            seen, self._sizes = infer_image(sample, lambda i: self.locate(rows[i]), exif=True)
            size = seen.shape[:2]
        image = dataclasses.replace(image, shape=(*size, image.shape[2]))
        label = {"label": found.field} if found.field else {}
        self.spec = {"image": image, **label, "file": Field((), str)}

    def __len__(self) -> int:
        return len(self.file_versions)

    def check_batchable(self, fields: Sequence[str]) -> None:
        if len(self._sizes) > 1 and "image" in fields:
            raise sizes_differ("image", self._sizes)

    def read_file(self, row: int) -> bytes:
        """The bytes of a file that is still as it was when the folder was loaded."""
        version = self.file_versions[row]
        if version.size > _MAX_FILE_BYTES:
            raise self.locate(row).error(f"{version.size:,} bytes is over 2 GiB. Remove it.")
        if version.size < _TINY_BYTES:
            access.check_unchanged(version)
            access.check_is_data(version)
        data = access.read_range(version, 0, version.size)
        access.check_unchanged(version)  # after the read, so that no change can come between them
        return data

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        parts = np.array_split(rows, len(rows) // _FILES_AT_ONCE + 1 if "image" in fields else 1)
        return join([{name: self._read(part, name, decoding) for name in fields} for part in parts])

    def _read(self, rows: np.ndarray, name: str, decoding: Decoding) -> np.ndarray:
        if name != "image":
            return self._stored[name][rows]
        return codec.decode_column(
            [*map(self.read_file, rows)],
            self.spec["image"],
            size=self._size,
            decoding=decoding,
            locate=lambda i: self.locate(rows[i]),
            exif=True,
        )

    def is_decoded(self, rows: Rows, fields: Sequence[str]) -> bool:
        return "image" not in fields

    def locate(self, row: int) -> Location:
        path = self.file_versions[row].path
        return Location(path, path)

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        return [(self.file_versions[row], range(1)) for row in rows]

    @functools.cached_property
    def fingerprint(self) -> str:
        names = [*map(composed, self._stored["file"])]
        sizes = [version.size for version in self.file_versions]
        labels = self._stored["label"].tolist()
        # Uncompressed images of one shape all have one size, so look inside a few.
        sample = map(self.read_file, evenly_spaced(len(self), 2))
        return digest(names, sizes, labels, [hashlib.sha256(data).hexdigest() for data in sample])
