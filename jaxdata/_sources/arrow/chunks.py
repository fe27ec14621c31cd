"""Rows of a column that lies in several Arrow arrays."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jaxdata._core.errors import FileAccessError
from jaxdata._core.rows import grouped
from jaxdata._sources.arrow.schema import plain_type
from jaxdata._sources.arrow.values import take


class Selection(NamedTuple):
    """Of the rows that were asked for, those at `positions` are the items `items` of `array`."""

    array: pa.Array
    items: np.ndarray
    positions: np.ndarray


def gather(selections: Iterable[Selection]) -> pa.Array:
    """One or more rows, from arrays of one type, in the order in which they were asked for."""
    # Not `ChunkedArray.take`, which joins all chunks of a list or text column first.
    arrays, positions = zip(*[(take(a, items), at) for a, items, at in selections], strict=True)
    joined = pa.concat_arrays(arrays)
    order = np.concatenate(positions)
    return joined if (np.diff(order) > 0).all() else take(joined, order.argsort())


class Chunks:
    """Arrays laid end to end.

    Args:
        arrays: Each is made plain when it is first used.
        path: For arrays in mapped files, gives the file of a row. Each array is then checked,
            because Arrow trusts offsets, and would read outside a damaged file.
    """

    def __init__(self, arrays: list[pa.Array], path: Callable[[int], Any] | None = None) -> None:
        self._edges = edges = np.cumsum([0, *map(len, arrays)])

        @functools.cache
        def prepared(chunk: int) -> pa.Array:
            array = arrays[chunk]
            try:
                array.validate(full=path is not None)
            except (pa.ArrowInvalid, pa.ArrowIndexError) as error:
                file = path and path(int(edges[chunk]))
                raise FileAccessError(
                    f"{file} holds damaged Arrow data ({error}). If that is in jaxdata's cache, "
                    "delete it; otherwise write or download it again.",
                    path=file,
                ) from None
            return array.cast(plain_type(array.type))

        self._prepared = prepared

    def select(self, rows: np.ndarray, positions: np.ndarray) -> Iterator[Selection]:
        """The arrays that hold these rows, which were asked for at these positions."""
        chunks = self._edges.searchsorted(rows, "right") - 1
        items = rows - self._edges[chunks]
        for chunk, at in grouped(chunks):
            yield Selection(self._prepared(chunk), items[at], positions[at])
