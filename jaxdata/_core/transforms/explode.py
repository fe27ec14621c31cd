"""`Dataset.explode`."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jaxdata._core.cache.index import Index, cached_lengths, content_key
from jaxdata._core.fields import Batch, Field, check_fields
from jaxdata._core.fingerprint import digest
from jaxdata._core.rows import Rows, as_indices, pick
from jaxdata._core.source import STRICT, Decoding
from jaxdata._core.transforms.pad import refuse_padding
from jaxdata._core.view import View
from jaxdata._core.wrapper import Reindexed


class Exploded(Reindexed):
    """A row for each item of a sequence field, or of a group of them."""

    def __init__(self, view: View, name: str) -> None:
        super().__init__(view)
        self._sequences = check_fields([name], view.spec)
        refuse_padding("explode", self._sequences, view.spec)
        self._parent, self._position = f"{name}_parent", f"{name}_index"
        for taken in {self._parent, self._position} & view.spec.keys():
            raise ValueError(f"explode would overwrite the field {taken!r}; drop it with select.")
        items = {each: _item(each, view.spec[each]) for each in self._sequences}
        numbers = dict.fromkeys([self._parent, self._position], Field((), np.int64))
        self.spec = {**view.spec, **items, **numbers}
        sequences = dataclasses.replace(view, fields=self._sequences)
        key = content_key(sequences)
        self._index = Index(
            key and [key, "explode"], lambda: _edges(sequences), f"lengths of {name}"
        )

    @property
    def _edges(self) -> np.ndarray:
        """The first row of each parent, and then the number of rows."""
        return self._index.arrays["edges"]

    def __len__(self) -> int:
        return int(self._edges[-1])

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self.view.fingerprint(), "explode", self._sequences)

    def changes(self, field: str) -> bool:
        return field in self._sequences or field in (self._parent, self._position)

    def input_fields(self, fields: Sequence[str]) -> Sequence[str]:
        return [name for name in fields if name in self.view.spec]

    def input_rows(self, rows: Rows) -> np.ndarray:
        return self._edges.searchsorted(as_indices(rows), "right") - 1

    def episode_starts(self, rows: Rows) -> np.ndarray:
        if isinstance(rows, range) and rows.step == 1:
            inside = self._edges[(self._edges > rows.start) & (self._edges < rows.stop)]
            return np.unique(np.append(inside - rows.start, 0))
        return np.flatnonzero(np.diff(self.input_rows(rows), prepend=-1))

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        parents = self.input_rows(rows)
        positions = rows - self._edges[parents]
        batch = super().read(rows, [name for name in fields if not self.changes(name)], decoding)
        batch |= {self._parent: parents, self._position: positions}
        if sequences := [name for name in fields if name in self._sequences]:
            # Neighbouring items are one span, so that a crop of audio is not read sample by sample.
            firsts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (positions == 0))
            starts = positions[firsts]
            stops = starts + np.diff(firsts, append=len(rows))
            inner = as_indices(pick(self.view.rows, parents[firsts]))
            batch |= self.view.source.read_spans(inner, sequences, starts, stops)
        return {name: batch[name] for name in fields}


def _item(name: str, field: Field) -> Field:
    if not field.shape:
        raise ValueError(f"explode needs sequences, but {name!r} is {field}. Drop it with select.")
    kind = "image" if field.kind == "video" and len(field.shape) == 4 else field.kind
    return dataclasses.replace(field, shape=field.shape[1:], kind=kind)


def _edges(view: View) -> Batch:
    (first, lengths), *others = cached_lengths(view).items()
    for name, other in others:
        if len(unequal := np.flatnonzero(other != lengths)):
            row = unequal[0]
            raise view.locate(row).error(
                f"{first!r} has {lengths[row]:,} items but {name!r} has {other[row]:,}, so they "
                "can't be exploded together. Drop one with select."
            )
    return {"edges": np.append(0, lengths.cumsum())}
