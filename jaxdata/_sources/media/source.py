"""Sound or video files as the rows of a source."""

from typing import Any

import numpy as np

from jaxdata._core.fields import Field
from jaxdata._core.fingerprint import evenly_spaced
from jaxdata._core.source import Decoding
from jaxdata._media.decoder import Decoder
from jaxdata._sources.image_folder.folder import Folder
from jaxdata._sources.image_folder.labels import find_labels
from jaxdata._sources.image_folder.source import FolderSource
from jaxdata._sources.options import ReadOptions


class RecordingSource(FolderSource):
    """Files as one field, which is named after its kind."""

    def __init__(self, field: Field, options: ReadOptions, folder: Folder, *labels: Any) -> None:
        super().__init__(folder, find_labels(folder, *labels), options)
        rows = evenly_spaced(len(self), 4 if self.remote or field.kind == "video" else 64)
        self._decoder = Decoder(field, options, *self._files(rows))
        self.spec = {field.kind: self._decoder.field} | self.spec

    def _files(self, rows: np.ndarray) -> tuple[list, Any]:
        files: list = [self.file_versions[row] for row in rows]
        for i, row in enumerate(rows):
            # `read_file` also tells a pipe or a Git LFS pointer.
            if self.remote or files[i].size < 1024:
                files[i] = self.read_file(row)
        return files, self.locator(rows)

    def decode(self, rows: np.ndarray, name: str, decoding: Decoding) -> np.ndarray:
        return self._decoder.column(*self._files(rows), name, decoding)
