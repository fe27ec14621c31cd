"""`Dataset.explode`."""

import bisect
import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxdata._core.cache.index import cached_lengths, view_index
from jaxdata._core.fields import Batch, Field, check_fields
from jaxdata._core.rows import Rows, as_indices, pick
from jaxdata._core.transforms.checks import refuse_overwriting, refuse_padding
from jaxdata._core.view import View
from jaxdata._core.wrapper import Reindexed


class Exploded(Reindexed):
    """A row for each item of a sequence field, or of a group of them."""

    def __init__(self, view: View, name: str) -> None:
        super().__init__(view)
        sequences = view.select(check_fields([name], view.spec))
        refuse_padding("explode", sequences.fields, view.spec)
        self._parent, self._position = numbers = f"{name}_parent", f"{name}_index"
        refuse_overwriting("explode", numbers, view.spec)
        items = {each: _item(each, field) for each, field in sequences.spec.items()}
        self.spec = {**view.spec, **items, **dict.fromkeys(numbers, Field((), np.int64))}
        self.made_from = {each: each for each in items} | dict.fromkeys(numbers)
        self.marks = "explode", sequences.fields
        self._index = view_index(
            sequences, ["explode"], lambda: _edges(sequences), f"lengths of {name}"
        )

    @property
    def _edges(self) -> np.ndarray:
        """The first row of each parent, and then the number of rows."""
        return self._index.arrays["edges"]

    def __len__(self) -> int:
        return int(self._edges[-1])

    def input_rows(self, rows: Rows) -> np.ndarray:
        return self._edges.searchsorted(as_indices(rows), "right") - 1

    def episode_starts(self, rows: Rows) -> np.ndarray:
        # Bisecting never spells out a range, which may be of billions of items.
        return np.unique([bisect.bisect_left(rows, edge) for edge in self._edges.tolist()])[:-1]

    def make(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        parents = self.input_rows(rows)
        positions = rows - self._edges[parents]
        batch = {self._parent: parents, self._position: positions}
        if sequences := self.input_fields(fields):
            # Neighbouring items are one span, so that a crop of audio is not read sample by sample.
            firsts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (positions == 0))
            starts = positions[firsts]
            stops = starts + np.diff(firsts, append=len(rows))
            inner = as_indices(pick(self.view.rows, parents[firsts]))
            batch |= self.view.source.read_spans(inner, sequences, starts, stops)
        return batch


def _item(name: str, field: Field) -> Field:
    if not field.shape:
        raise ValueError(f"explode needs sequences, but {name!r} is {field}. Drop it with select.")
    kind = "image" if field.kind == "video" and len(field.shape) == 4 else field.kind
    return dataclasses.replace(field, shape=field.shape[1:], kind=kind)


def _edges(view: View) -> Batch:
    (first, lengths), *others = cached_lengths(view).items()
    for name, other in others:
        for row in np.flatnonzero(other != lengths):
            raise view.locate(row).error(
                f"{first!r} has {lengths[row]:,} items but {name!r} has {other[row]:,}, so they "
                "can't be exploded together. Drop one with select."
            )
    return {"edges": np.append(0, lengths.cumsum())}
