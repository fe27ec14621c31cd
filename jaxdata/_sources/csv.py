"""CSV files as a Dataset, one field per column."""

import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata._core import internal
from jaxdata._core.arrays import ArraySource, check_names
from jaxdata._core.dataset import Dataset, Info
from jaxdata._core.errors import DataError, Location, listing, unknown
from jaxdata._core.fields import Field, check_fields
from jaxdata._core.rows import Rows
from jaxdata._formats.csv import cells
from jaxdata._formats.csv.table import Table, read_table

PathLike = str | os.PathLike[str]
_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")


class _Lines:
    """Which file and line each row came from."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.paths = [os.path.realpath(table.path) for table in tables]
        self.starts = np.cumsum([0, *(len(table.lines) for table in tables)])
        self._lines = np.concatenate([table.lines for table in tables])

    def __call__(self, row: int) -> str:
        path = self.paths[np.searchsorted(self.starts, row, "right") - 1]
        return f"{path}, line {self._lines[row]}"


class _CsvSource(ArraySource):
    lines: _Lines

    def locate(self, row: int) -> Location:
        return Location(self.lines(row))

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        rows = np.asarray(rows)
        spans = zip(self.lines.paths, self.lines.starts, self.lines.starts[1:], strict=False)
        return [(path, rows[(rows >= a) & (rows < b)] - a) for path, a, b in spans]


def _find(pattern_or_paths: PathLike | Iterable[PathLike]) -> list[str]:
    one = isinstance(pattern_or_paths, str | os.PathLike)
    paths: list[str] = []
    for given in [pattern_or_paths] if one else pattern_or_paths:  # type: ignore[union-attr]
        path = Path(given).expanduser()  # type: ignore[arg-type]
        if path.is_dir():
            found = [str(p) for p in path.glob("[!.]*") if p.name.lower().endswith(_SUFFIXES)]
        else:
            found = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)
        if not found:
            raise DataError(f"No local CSV file matches {path.absolute()}. Check the path.")
        paths += sorted(found)
    if not paths:
        raise ValueError("from_csv needs at least one file, got none.")
    return paths


def _by_name(table: Table, first: Table, names: Sequence[str]) -> dict[str, np.ndarray]:
    """A file's columns under the first file's names; with a header, in any order."""
    if table.has_header != first.has_header or sorted(table.names) != sorted(first.names):
        raise DataError(
            f"{table.path}, line 1: the columns are {listing(table.names)}, but {first.path} has "
            f"{listing(first.names)}. Leave it out, give it the same columns, or pass header=."
        )
    columns = [table.columns[table.names.index(name)] for name in first.names]
    return dict(zip(names, columns, strict=True))


def from_csv(
    pattern_or_paths: PathLike | Iterable[PathLike],
    *,
    label: str | int | None = None,
    classes: Sequence[str] | None = None,
    fields: Sequence[str] | None = None,
    spec: Mapping[str, Field] | None = None,
    header: bool | str = "auto",
    names: Sequence[str] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Dataset:
    """Read CSV files into memory: int64, float64 (missing is NaN), bool or `str` a column.

    Args:
        pattern_or_paths: A file, a folder, a glob (read in sorted order), or a list of them.
        label: The name or position of a column to make a class field. Whole numbers from 0 are
            class ids; other values are sorted into class names. An empty cell gives -1.
        classes: The label's class names in order, so that separate files agree.
        fields: The columns to keep.
        spec: `{column: Field((), dtype)}` for columns whose type should not be inferred.
        header: Whether the first row names the columns. Without one they are "0", "1", ...
        names: Names for all the columns, in place of the file's.
        delimiter, decimal, encoding: Found from each file unless given.
    """
    if header not in ("auto", True, False) or decimal not in (None, ".", ","):
        raise ValueError(
            f"header is 'auto', True or False and decimal '.' or ','; got {header!r}, {decimal!r}."
        )
    if delimiter is not None and len(delimiter) != 1:
        raise ValueError(f"delimiter must be one character, got {delimiter!r}.")
    if classes is not None and (label is None or len(set(classes)) != len(classes)):
        raise ValueError("classes= needs label=, and each class name once.")
    paths = _find(pattern_or_paths)
    tables = [read_table(path, header, delimiter=delimiter, encoding=encoding) for path in paths]
    first, lines = tables[0], _Lines(tables)
    names = first.names if names is None else list(names)
    if len(set(names)) != len(first.names) or len(names) != len(first.names):
        raise ValueError(
            f"{first.path} has {len(first.names)} columns; names= has {listing(names)}."
        )
    if isinstance(label, int) and -len(names) <= label < len(names):
        label = names[label]
    declared = dict(spec or {})
    for name in [*declared, *([] if label is None else [label])]:
        if name not in names:
            raise ValueError(f"{first.path}: {unknown('column', name, names)}")
    if shaped := [name for name, field in declared.items() if field.shape]:
        raise ValueError(f"A column holds one value per row, so {listing(shaped)} needs shape ().")
    try:
        kept = check_fields(names if fields is None else fields, dict.fromkeys(names))
    except ValueError as error:
        raise ValueError(f"{first.path}: {error}") from None
    check_names(dict.fromkeys(kept))
    files = [_by_name(table, first, names) for table in tables]
    numeric = [name for name in kept if name not in declared or declared[name].dtype != object]
    marks = [decimal] * len(files) if decimal else _decimals(tables, files, numeric, lines)
    columns, found = {}, {}
    for name in kept:
        text = np.concatenate([file[name] for file in files])
        numbers = np.concatenate(
            [cells.normalize(f[name], m) for f, m in zip(files, marks, strict=True)]
        )
        field = declared.get(name)
        if name == label or (field and field.names):
            given = (
                [str(c) for c in classes] if classes and name == label else field and field.names
            )
            columns[name], found[name] = cells.as_classes(name, text, numbers, given or None, lines)
        elif field:
            columns[name], found[name] = cells.convert(name, text, numbers, field, lines), field
        else:
            columns[name], found[name] = cells.infer(name, text, numbers, lines)
    source = _CsvSource(columns, found)
    source.lines = lines
    title = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
    return internal.dataset_of(internal.view_of(Dataset(source)), Info(name=title))


def _decimals(
    tables: Sequence[Table],
    files: Sequence[Mapping[str, np.ndarray]],
    names: list[str],
    lines: _Lines,
) -> list[str]:
    return [
        cells.find_decimal(
            [file[name] for name in names],
            table.delimiter,
            lambda row, at=start: lines(at + row),  # type: ignore[misc]
        )
        for table, file, start in zip(tables, files, lines.starts, strict=False)
    ]
