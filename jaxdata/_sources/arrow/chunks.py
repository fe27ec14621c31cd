"""Rows of a column that lies in several Arrow arrays."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jaxdata._core.errors import DataError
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
    joined = pa.concat_arrays(arrays) if len(arrays) > 1 else arrays[0]
    order = np.concatenate(positions)
    return joined if (np.diff(order) > 0).all() else take(joined, order.argsort())


def as_plain(array: pa.Array, large: bool = False) -> pa.Array:
    """An array in its `plain_type`."""
    while isinstance(array.type, pa.BaseExtensionType):
        array = array.storage
    kind = plain_type(array.type, large)
    return array if array.type == kind else array.cast(kind)


class Chunks:
    """Arrays laid end to end.

    Args:
        arrays: Each is made plain when it is first used.
        invalid: For the arrays of a mapped file, gives the error for one that is damaged, from its
            first row and Arrow's reason. Arrow trusts offsets, and would read outside the file.
    """

    def __init__(
        self, arrays: list[pa.Array], invalid: Callable[[int, Exception], DataError] | None = None
    ) -> None:
        self._edges = edges = np.cumsum([0, *map(len, arrays)])

        @functools.cache
        def prepared(chunk: int) -> pa.Array:
            if invalid:
                try:
                    arrays[chunk].validate(full=True)
                except (pa.ArrowInvalid, pa.ArrowIndexError) as error:
                    raise invalid(int(edges[chunk]), error) from None
            return as_plain(arrays[chunk])

        self._prepared = prepared

    def select(self, rows: np.ndarray, positions: np.ndarray) -> Iterator[Selection]:
        """The arrays that hold these rows, which were asked for at these positions."""
        chunks = self._edges.searchsorted(rows, "right") - 1
        items = rows - self._edges[chunks]
        for chunk, at in grouped(chunks):
            yield Selection(self._prepared(chunk), items[at], positions[at])
