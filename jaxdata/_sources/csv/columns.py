"""The columns of one or more tables, joined and typed."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from jaxdata._core.fields import Field
from jaxdata._sources.csv import cells
from jaxdata._sources.csv.classes import as_classes
from jaxdata._sources.csv.numbers import find_decimals, is_mostly_words, normalize
from jaxdata._sources.csv.options import Place
from jaxdata._sources.csv.rows import Column, whole
from jaxdata._sources.csv.table import Table

#: For each table, the position of each column.
Positions = Sequence[Mapping[str, int]]


def _parts(tables: Sequence[Table], positions: Positions, name: str) -> list[Column]:
    return [table.columns[at[name]] for table, at in zip(tables, positions, strict=True)]


def _join(parts: list[Column]) -> Column:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    return pa.chunked_array([piece for part in parts for piece in getattr(part, "chunks", [part])])


def can_join(tables: Sequence[Table], positions: Positions, name: str) -> bool:
    """False if files differ in a column's type, so that only their text can settle it."""
    parts = _parts(tables, positions, name)
    kinds = {part.dtype.kind if isinstance(part, np.ndarray) else "text" for part in parts}
    if kinds == {"i", "f"}:
        return all((np.abs(p.astype(float)) < 1e14).all() for p in parts if p.dtype.kind == "i")
    return len(kinds) == 1


def read_columns(
    tables: Sequence[Table],
    positions: Positions,
    names: Sequence[str],
    declared: Mapping[str, Field],
    labels: Mapping[str, Sequence[str] | None],
    place: Place,
) -> tuple[dict[str, Column], dict[str, Field]]:
    """The named columns and their fields. `labels` has the class columns, with any known names."""
    texts = {name for name, field in declared.items() if field.dtype == object} - labels.keys()
    marks = [
        find_decimals(
            table,
            {name: at[name] for name in names if name not in texts},
            [at[name] for name in texts],
        )
        for table, at in zip(tables, positions, strict=True)
    ]
    columns, spec = {}, {}
    plain = {kind: Field((), kind) for kind in (np.dtype(np.int64), np.dtype(np.float64))}
    for name in names:
        parts = _parts(tables, positions, name)
        column, field = _join(parts), declared.get(name)
        if isinstance(column, np.ndarray):
            found = column, plain[column.dtype]
        elif field and name in texts:
            found = cells.as_text(column, field), field
        elif not field and name not in labels and is_mostly_words(column):
            found = cells.infer_words(column)
        else:
            normalized = [normalize(p, m[name]) for p, m in zip(parts, marks, strict=True)]
            column, numbers = whole(column), whole(_join(normalized))
            if name in labels:
                found = as_classes(name, column, numbers, labels[name], place)
            elif field:
                found = cells.convert(name, column, numbers, field, place)
            else:
                found = cells.infer(name, column, numbers, place)
        columns[name], spec[name] = found
    return columns, spec
