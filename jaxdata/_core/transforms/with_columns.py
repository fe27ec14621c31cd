"""`Dataset.with_columns`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.arrays import array_source
from jaxdata._core.fields import Batch, Field
from jaxdata._core.rows import Rows
from jaxdata._core.source import Column
from jaxdata._core.view import View
from jaxdata._core.wrapper import Maker


def _as_series(values: Any) -> Any:
    """A bare `pandas.Categorical` as a Series, since only that is read as classes."""
    if not hasattr(values, "categories"):
        return values
    import pandas as pd

    return pd.Series(values)


class WithColumns(Maker):
    """A view beside arrays of one value per row."""

    known_by = "_added.sampled_columns"

    def __init__(self, view: View, columns: Mapping[str, Any]) -> None:
        super().__init__(view)
        if not columns:
            raise TypeError("with_columns needs fields, as in with_columns(id=np.arange(len(ds))).")
        columns = {name: _as_series(values) for name, values in columns.items()}
        self._added, self.cacheable = array_source(columns), False
        if len(self._added) != len(self):
            raise ValueError(
                f"{next(iter(self._added.spec))!r} has {len(self._added):,} values, but the "
                f"dataset has {len(self):,} rows. Give one value per row, in the dataset's order."
            )
        self.made_from = dict.fromkeys(self._added.spec)
        self.spec = {**view.spec, **{name: self._field(name) for name in self._added.spec}}

    def _field(self, name: str) -> Field:
        new, old = self._added.spec[name], self.view.spec.get(name)
        if not (old and old.names and not new.names and new.shape == old.shape == ()):
            return new
        ids = self._added.read(np.arange(len(self)), [name])[name]
        are_ids = ids.dtype.kind in "iu" and ((ids >= -1) & (ids < len(old.names))).all()
        return dataclasses.replace(old, dtype=new.dtype) if are_ids else new

    @property
    def marks(self) -> list[str]:  # type: ignore[override]
        return [self._added.fingerprint]

    def make(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        return self._added.read(rows, fields)

    def column(self, rows: Rows, field: str) -> Column | None:
        return (
            self._added.column(rows, field) if self.changes(field) else super().column(rows, field)
        )
