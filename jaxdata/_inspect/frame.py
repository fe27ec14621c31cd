"""Rows as a pandas frame."""

from collections.abc import Sequence
from html import escape
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from jaxdata._core.fields import Field, Spec, describe, object_array
from jaxdata._inspect.html import block, cells, table
from jaxdata._inspect.pictures import picture_fields
from jaxdata._inspect.sample import Viewable, brief, names_by_id, take

_SHOWN = 20


class Frame(pd.DataFrame):
    """A pandas frame that shows pictures as thumbnails in a notebook, and arrays in brief."""

    _metadata: ClassVar = ["_fields"]
    _fields: Spec = {}  # noqa: RUF012

    @property
    def _constructor(self) -> type["Frame"]:
        return Frame

    def _array_fields(self) -> Spec:
        """The field of each column that holds an array in all of the rows shown."""
        return {
            name: self._fields.get(name) or describe(values.iloc[0])
            for name, values in self.head(_SHOWN).items()
            if set(map(type, values)) == {np.ndarray}
        }

    def __repr__(self) -> str:
        plain = pd.DataFrame(self, copy=True)
        for name, field in self._array_fields().items():
            plain[name] = [brief(value, field) for value in self[name]]
        return repr(plain)

    def _repr_html_(self) -> str | None:
        fields = self._array_fields()
        if not picture_fields(fields):
            plain = super()._repr_html_()
            return plain and block(plain)
        head = self.head(_SHOWN)
        columns = [cells(head.index, "", None)]
        columns += [cells(values, name, fields.get(name)) for name, values in head.items()]
        rows = table(["", *map(escape, map(str, head))], columns)
        return block(f"{rows}<p>{len(head)} of {len(self):,} rows</p>")


def as_dataframe(x: Viewable, *, names: Sequence[str] | None = None) -> pd.DataFrame:
    """A pandas frame with one row per example and one column per field.

    Class fields become categorical columns of names, with label -1 as missing. A field that is
    not a scalar holds an array in each cell, and pictures show as thumbnails in a notebook.

    Args:
        x: A Dataset (every row, so slice a large one first), a Stream (its next batch; it does
            not move), or one batch.
        names: Class names by id, which a batch does not carry: `ds.spec["label"].names`.

    Example:
        >>> jd.as_dataframe({"kg": [4.5, 30.0], "label": [0, 1]}, names=["cat", "dog"])
             kg label
        0   4.5   cat
        1  30.0   dog
    """
    batch, spec = take(x, names=names)
    frame = Frame({name: _column(batch[name], field) for name, field in spec.items()})
    frame._fields = spec
    return frame


def _column(values: np.ndarray, field: Field) -> Any:
    if values.ndim > 1:
        return object_array(list(values))
    names = names_by_id(field)
    # Ids that have no name stay numbers, so that they are seen.
    if names and values.dtype.kind in "iu" and np.isin(values, [-1, *names]).all():
        return pd.Categorical.from_codes(values.astype(int), list(names.values()))
    return values.astype(np.float32) if values.dtype.kind == "V" else values
