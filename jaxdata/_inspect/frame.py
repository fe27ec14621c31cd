"""Rows as a pandas frame."""

from collections.abc import Sequence
from html import escape
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from jaxdata._core.fields import Field, describe, object_array
from jaxdata._inspect.html import block, cells, table
from jaxdata._inspect.pictures import is_picture
from jaxdata._inspect.sample import Viewable, brief, distinct_names, take

_SHOWN = 20


class Frame(pd.DataFrame):
    """A pandas frame that shows pictures as thumbnails in a notebook, and arrays in brief."""

    _metadata: ClassVar = ["_fields"]
    _fields: Any = None

    @property
    def _constructor(self) -> type["Frame"]:
        return Frame

    def _array_field(self, position: int) -> Field | None:
        """The field of a column that holds an array in each of the rows shown."""
        values = self.iloc[:_SHOWN, position]
        if not len(values) or not all(isinstance(value, np.ndarray) for value in values):
            return None
        seen, known = describe(values.iloc[0]), (self._fields or {}).get(self.columns[position])
        return known if known and len(known.shape) == len(seen.shape) else seen

    def __repr__(self) -> str:
        plain = pd.DataFrame(self).copy(deep=False)
        for i in range(self.shape[1]):
            if field := self._array_field(i):
                plain.isetitem(i, [brief(value, field) for value in self.iloc[:, i]])
        return repr(plain)

    def _repr_html_(self) -> str | None:
        fields = [self._array_field(i) for i in range(self.shape[1])]
        names = [str(name) for name in self.columns]
        if not any(f and is_picture(n, f) for n, f in zip(names, fields, strict=True)):
            plain = super()._repr_html_()
            return plain and block(plain)
        head = self.iloc[:_SHOWN]
        columns = [cells(list(head.index), "", None)]
        columns += [cells(list(head.iloc[:, i]), name, fields[i]) for i, name in enumerate(names)]
        rest = f"<p>The first {_SHOWN} of {len(self):,} rows</p>" if len(self) > _SHOWN else ""
        return block(table(["", *map(escape, names)], zip(*columns, strict=True)) + rest)


def as_dataframe(x: Viewable, *, names: Sequence[str] | None = None) -> pd.DataFrame:
    """A pandas frame with one row per example and one column per field.

    Class fields become categorical columns of names, with label -1 as missing. A field that is
    not a scalar holds an array in each cell, and pictures show as thumbnails in a notebook.

    Args:
        x: A Dataset (every row, so slice a large one first), a Stream (its next batch; it does
            not move), or one batch.
        names: Class names by id, which a batch does not carry: `ds.spec["label"].names`.
    """
    sample = take(x, names=names)
    frame = Frame({name: _column(sample.batch[name], f) for name, f in sample.spec.items()})
    frame._fields = dict(sample.spec)
    return frame


def _column(values: np.ndarray, field: Field) -> Any:
    if values.ndim > 1:
        return object_array(list(values))
    names = field.names if values.dtype.kind in "iu" else None
    # Ids that have no name stay numbers, so that they are seen.
    if names and ((values >= -1) & (values < len(names))).all():
        return pd.Categorical.from_codes(values.astype(np.int64), distinct_names(names))
    return values.astype(np.float32) if values.dtype.kind == "V" else values
