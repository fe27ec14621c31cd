"""Rows by random access from arrays that are only quick to slice."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._core.arrays import array_source
from jaxdata._core.errors import DataError, Location, advise
from jaxdata._core.fields import batch_bytes
from jaxdata._core.rows import as_indices, distinct, grouped
from jaxdata._core.source import WINDOW_BYTES
from jaxdata._core.workers.pickling import Cloudpickled, by_reference
from jaxdata._core.workers.threads import concurrently, default_threads
from jaxdata._io.access import check_declared
from jaxdata._io.prefetched import Prefetched, Window
from jaxdata._io.shards import Shards

# Smaller chunks are read several at a time.
_MIN_CHUNK_BYTES = 64 << 10
# After so many reads from all over an array, more will follow.
_SCATTERED_READS = 16


class DiskArray:
    """Arrays laid end to end, as a column of an `ArraySource`. A read decodes each chunk once.

    Args:
        name: The field's.
        parts: Each has `shape` and `dtype`, and a slice of its rows converts to NumPy.
        chunks: The shape of the first one's chunks.

    Attributes:
        shape: That of a row.
        step: The rows in a chunk.
    """

    def __init__(self, name: str, parts: Sequence[Any], chunks: Sequence[int]) -> None:
        self._name, self._parts, self._chunks = name, parts, chunks
        self._shards = Shards([], [part.shape[0] for part in parts])
        first = parts[0]
        place = getattr(first, "place", Location(f"Field {name!r}"))
        for shape in (first.shape[1:], chunks):
            check_declared(
                place, math.prod(shape) * getattr(first.dtype, "numpy_dtype", first.dtype).itemsize
            )
        sample = np.asarray(first[0 : min(1, first.shape[0])])
        self.shape, self.dtype = sample.shape[1:], sample.dtype
        self.field = array_source({name: sample}).spec[name]
        if self.dtype != self.field.dtype and self.dtype.kind == "O":  # HDF5's varying lengths
            self.field = dataclasses.replace(self.field, shape=(*self.shape, None))
        self.nbytes, self.row_bytes = len(self) * sample.nbytes, batch_bytes({name: sample}) or 1
        step = chunks[0] * max(1, _MIN_CHUNK_BYTES // self.row_bytes // chunks[0])
        self.step = min(step, WINDOW_BYTES // self.row_bytes + 1)
        self._prefetched = Prefetched()
        self._scattered = 0

    def __reduce__(self) -> tuple:
        parts = Cloudpickled([*map(by_reference, self._parts)])
        return DiskArray, (self._name, parts, self._chunks)

    def __len__(self) -> int:
        return len(self._shards)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.prefetch(np.arange(len(self))).values

    def __getitem__(self, rows: Any) -> np.ndarray:
        if isinstance(rows, slice):
            rows = as_indices(range(len(self))[rows])
        found, rest = self._prefetched.find(rows)
        if len(rest):
            window = self._read_around(rows[rest])
            found.append((window.values, window.keys.searchsorted(rows[rest]), rest))
        values = np.empty((len(rows), *self.shape), self.dtype)
        for held, at, places in found:
            if len(at) == len(rows):
                return held.take(at, 0)
            values[places] = held[at]
        return values

    def _read_around(self, rows: np.ndarray) -> Window:
        """At least these rows. Those that are likely to be asked for next are kept."""
        first, last = rows.min() // self.step, rows.max() // self.step
        if (last - first - 1) * self.step > len(rows):
            self._scattered += 1
            if self._scattered != _SCATTERED_READS:
                return self.prefetch(rows)
            if len(self) * self.row_bytes > 2 * WINDOW_BYTES:
                advise(
                    f"Scattered rows of {self._name!r} cost a whole chunk each. Use "
                    'stream(shuffle=jaxdata.Blocks("auto")), or keep a copy with .cache().'
                )
                return self.prefetch(rows)
            first, last = 0, len(self)
        around = np.arange(first * self.step, min((last + 1) * self.step, len(self)))
        try:
            window = self._kept = self.prefetch(around)
        except DataError:  # the damage may be in other rows
            return self.prefetch(rows)
        return window

    def prefetch(self, rows: Any) -> Window:
        """Decode these rows. Reads use them for as long as the result is kept."""
        rows = distinct(rows)
        window = np.empty((len(rows), *self.shape), self.dtype)

        def fill(run: tuple[int, np.ndarray, np.ndarray]) -> None:
            part, at, own = run
            values = np.asarray(self._parts[part][int(own[0]) : int(own[-1]) + 1])
            window[at] = values if len(values) == len(own) else values[own - own[0]]

        runs = [
            (part, at[chunk], own[chunk])
            for part, at, own in self._shards.by_file(rows)
            for _, chunk in grouped(own // self.step)
        ]
        concurrently(fill, runs, default_threads())
        return self._prefetched.add(rows, window)
