"""The tokens of some files, end to end.

They are read, not mapped: a process that touches the map of a file that has shrunk is killed, and
no check beforehand can rule that out. Reads cost more than slices do, so a small corpus is held
in memory.
"""

import dataclasses
import functools
import io
from typing import Any, BinaryIO

import numpy as np

from jaxdata._core.cache.memory_map import map_file
from jaxdata._core.errors import Location
from jaxdata._core.fields import Batch
from jaxdata._core.rows import span_indices, take_spans
from jaxdata._core.source import FileVersion
from jaxdata._io.access import check_unchanged
from jaxdata._io.indexed import IndexedShards
from jaxdata._sources.tokens.headers import HEAD_BYTES, find_tokens, index_dtype

#: A longer row, such as a whole file, is handed out as a read-only view instead of a copy.
MAX_COPIED_TOKENS = 1 << 24
_MAX_HELD_TOKENS = 1 << 24


@dataclasses.dataclass(frozen=True)
class _TokenScan:
    """Gives a file's first bytes, and its size as the end of its one row."""

    version: str = "tokens 1"

    def __call__(self, file: BinaryIO, path: str) -> Batch:
        head = file.read(HEAD_BYTES)
        if file.seekable():
            size = file.seek(0, io.SEEK_END)
        else:
            size = len(head) + sum(map(len, iter(lambda: file.read(1 << 20), b"")))
        return {"edges": np.array([0, size]), "head": np.frombuffer(head, np.uint8)}


class TokenRun:
    """Files of one type of token, with Megatron's index for those that have one.

    Attributes:
        edges: The first token of each file, then the number of tokens.
        in_place: Whether all files are plain and local.
    """

    def __init__(
        self, versions: list[FileVersion], indexes: list[FileVersion | None], dtype: Any
    ) -> None:
        self._shards = IndexedShards(versions, _TokenScan())
        offsets, sizes = [], [int(file.index["stops"][0]) for file in self._shards.files]
        expected = dtype
        for file, size, index in zip(self._shards.files, sizes, indexes, strict=True):
            place, head = Location.of(file.path), file.index["head"].tobytes()
            own, offset = (
                (index_dtype(index), 0) if index else find_tokens(head, size, dtype, place)
            )
            if expected is not None and own != expected:
                raise place.error(
                    f"its tokens are {own}, but dtype= or the files before it give {expected}. "
                    "Leave out dtype=, and list only files of one tokenizer."
                )
            self.dtype = expected = own
            offsets.append(offset)
        self.edges = np.cumsum([0, *np.subtract(sizes, offsets) // own.itemsize])
        # For each file, what turns a position in the run, in bytes, into one in the file.
        self._shifts = offsets - self.edges[:-1] * own.itemsize
        self.in_place = not self._shards.remote and sizes == [each.size for each in versions]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_held"}

    @functools.cached_property
    def _held(self) -> np.ndarray:
        return self.read(self.edges[:1], self.edges[-1:])

    def _ranges(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, ...]:
        """Spans of tokens as ranges of bytes, cut where files end: file, start and stop."""
        edges = self.edges
        shards = edges[:-1].searchsorted(starts, "right") - 1
        if (stops > edges[shards + 1]).any():
            counts = np.maximum(edges.searchsorted(stops) - shards, 0)
            shards = span_indices(shards, counts)
            starts = np.maximum(starts.repeat(counts), edges[shards])
            stops = np.minimum(stops.repeat(counts), edges[shards + 1])
        width, shifts = self.dtype.itemsize, self._shifts[shards]
        return shards, starts * width + shifts, stops * width + shifts

    def read(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """These spans of tokens, end to end."""
        found = self._shards.read(*self._ranges(starts, stops))
        return take_spans(found.buffer, found.starts, found.stops).view(self.dtype)

    def take(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """`read`, but from memory if the files are small and local."""
        if self.edges[-1] > _MAX_HELD_TOKENS or self._shards.remote:
            return self.read(starts, stops)
        for shard in np.flatnonzero(np.bincount(self.edges[1:-1].searchsorted(starts, "right"))):
            check_unchanged(self._shards.versions[shard])
        return take_spans(self._held, starts, stops)

    def view(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """One span, as a view if it is long and lies within one plain, local file."""
        shards, firsts, ends = self._ranges(starts, stops)
        if len(shards) != 1 or not self.in_place or stops - starts <= MAX_COPIED_TOKENS:
            return self.take(starts, stops)
        version = self._shards.versions[shards[0]]
        check_unchanged(version)
        return map_file(version.path)[firsts[0] : ends[0]].view(self.dtype)
