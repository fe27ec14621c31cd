"""The tokens of some files, end to end."""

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
from jaxdata._io.access import check_unchanged, reading
from jaxdata._io.indexed import IndexedShards
from jaxdata._sources.tokens.headers import HEAD_BYTES, find_tokens, index_dtype
from jaxdata._sources.tokens.mapped import copy_spans

#: A longer row, such as a whole file, is handed out as a read-only view instead of a copy.
MAX_COPIED_TOKENS = 1 << 24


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
        in_place: Whether all files are plain and local, and so are mapped.
    """

    def __init__(
        self, versions: list[FileVersion], indexes: list[FileVersion | None], dtype: Any
    ) -> None:
        self._shards = IndexedShards(versions, _TokenScan())
        offsets, sizes = [], [int(file.index["stops"][0]) for file in self._shards.files]
        expected = dtype
        for file, size, index in zip(self._shards.files, sizes, indexes, strict=True):
            place, head = Location(file.path, file.path), file.index["head"].tobytes()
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
        return {name: value for name, value in vars(self).items() if name != "_maps"}

    @functools.cached_property
    def _maps(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Each file's map, and its address."""
        maps = []
        for version in self._shards.versions:
            with reading(version.path):
                maps.append(map_file(version.path))
        return maps, np.array([each.ctypes.data for each in maps])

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
        """`read`, but from the maps if that can be done."""
        shards, firsts, ends = self._ranges(starts, stops)
        data = copy_spans(self._maps[1][shards] + firsts, ends - firsts) if self.in_place else None
        if data is None:
            return self.read(starts, stops)
        for shard in set(shards.tolist()):
            check_unchanged(self._shards.versions[shard])
        return data.view(self.dtype)

    def view(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """One span, as a view if it is long and lies within one map."""
        shards, firsts, ends = self._ranges(starts, stops)
        if len(shards) != 1 or not self.in_place or stops - starts <= MAX_COPIED_TOKENS:
            return self.take(starts, stops)
        check_unchanged(self._shards.versions[shards[0]])
        return self._maps[0][shards[0]][firsts[0] : ends[0]].view(self.dtype)
