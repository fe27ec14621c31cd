"""Files whose rows are laid end to end, and the base of the sources that read them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import Location
from jaxdata._core.rows import Rows, by_part, grouped
from jaxdata._core.source import FileVersion, Source
from jaxdata._io import files


class Shards:
    """Maps the rows of a source to files and the records in them.

    Attributes:
        edges: The first row of each file, then the number of rows.
    """

    #: What messages call a row of a file.
    unit = "row"

    def __init__(self, versions: Sequence[FileVersion], counts: Sequence[int]) -> None:
        self.versions, self.counts = list(versions), list(counts)
        self.remote = any(files.is_remote(version.path) for version in versions)
        self.edges = np.array([0, *itertools.accumulate(counts)], np.int64)

    def __len__(self) -> int:
        return int(self.edges[-1])

    def require_rows(self, what: str) -> None:
        """Refuse files that hold nothing between them."""
        if not len(self):
            path, others = self.versions[0].path, " or the other files" if self.counts[1:] else ""
            raise Location.of(path).error(f"there is no {what} in it{others}.")

    def shard_of(self, rows: Any) -> Any:
        """The number of each row's file."""
        return self.edges.searchsorted(rows, "right") - 1

    def find(self, row: int) -> tuple[int, int]:
        """The number of a row's file, and its record there."""
        shard = int(self.shard_of(row))
        return shard, int(row - self.edges[shard])

    def locate(self, row: int) -> Location:
        """The file of a row, and its place there."""
        shard, record = self.find(row)
        path = self.versions[shard].path
        return Location(f"{path}, {self.unit} {record}", path, record)

    def by_file(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each file of these rows: its number, positions in `rows`, and records, ascending."""
        for shard, positions in grouped(self.shard_of(rows)):
            positions = positions[rows[positions].argsort(kind="stable")]
            yield shard, positions, rows[positions] - self.edges[shard]


class FileSource(Source):
    """A source whose rows are those of some files. A subclass gives `spec` and `read`."""

    cacheable = True

    def __init__(self, shards: Shards) -> None:
        self.shards, self.file_versions, self.remote = shards, shards.versions, shards.remote

    def __len__(self) -> int:
        return len(self.shards)

    def locate(self, row: int) -> Location:
        return self.shards.locate(row)

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        return [(self.shards.versions[i], own) for i, own in by_part(rows, self.shards.edges)]
