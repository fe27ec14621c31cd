"""CSV files as a Dataset, one field per column."""

import functools
import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdata._core.arrays import check_names
from jaxdata._core.dataset import Dataset, Info
from jaxdata._core.errors import DataError, Location, listing, unknown, whole_number
from jaxdata._core.fields import Batch, Field, check_fields
from jaxdata._core.fingerprint import array_digest, digest
from jaxdata._core.rows import Rows
from jaxdata._core.source import STRICT, Column, Decoding, Source
from jaxdata._sources.csv.options import Options

if TYPE_CHECKING:
    from jaxdata._sources.csv.table import Table

PathLike = str | os.PathLike[str]
CSV_NAME = re.compile(r"\.[ct]sv(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)


class _Lines:
    """Which file and line each row came from."""

    def __init__(self, tables: Sequence["Table"]) -> None:
        self.paths = [os.path.realpath(table.options.path) for table in tables]
        self.starts = np.cumsum([0, *(len(table.lines) for table in tables)])
        self._lines = np.concatenate([table.lines for table in tables])

    def __call__(self, row: int) -> Location:
        return Options(self.paths[np.searchsorted(self.starts, row, "right") - 1]).at(
            self._lines[row]
        )


class _CsvSource(Source):
    """Columns in memory. Text stays in Arrow's form, a fraction of the size of `str` objects."""

    def __init__(self, columns: dict[str, Any], spec: dict[str, Field], lines: _Lines) -> None:
        self._columns, self.spec, self._lines = columns, spec, lines

    def __len__(self) -> int:
        return int(self._lines.starts[-1])

    @functools.cached_property
    def fingerprint(self) -> str:
        def whole(column: Any) -> np.ndarray:
            is_text = not isinstance(column, np.ndarray)
            return np.array(column.to_pylist(), np.dtypes.StringDType()) if is_text else column

        return digest({name: array_digest(whole(c)) for name, c in self._columns.items()})

    def is_decoded(self, rows: Rows, fields: Sequence[str]) -> bool:
        return True

    def column(self, rows: Rows, field: str) -> Column | None:
        return None if self.spec[field].dtype == object else Column([self._columns[field]], rows)

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        return {name: self._read(name, rows) for name in fields}

    def _read(self, name: str, rows: np.ndarray) -> np.ndarray:
        column = self._columns[name]
        if getattr(column, "num_chunks", 0):
            # Arrow would join the pieces at every `take`. Text that is never read is never copied.
            column = self._columns[name] = column.combine_chunks()
        values = column.take(rows)
        if isinstance(values, np.ndarray):
            return values.astype(self.spec[name].dtype, copy=False)
        return values.to_numpy(zero_copy_only=False, writable=True)

    def locate(self, row: int) -> Location:
        return self._lines(row)

    def origins(self, rows: Rows) -> list[tuple[Any, Rows]]:
        rows = np.asarray(rows)
        spans = zip(self._lines.paths, self._lines.starts, self._lines.starts[1:], strict=False)
        return [(path, rows[(rows >= a) & (rows < b)] - a) for path, a, b in spans]


def _find(pattern_or_paths: PathLike | Iterable[PathLike]) -> list[str]:
    one = isinstance(pattern_or_paths, str | os.PathLike)
    paths: list[str] = []
    for given in [pattern_or_paths] if one else pattern_or_paths:  # type: ignore[union-attr]
        path = Path(given).expanduser()  # type: ignore[arg-type]
        if path.is_dir():
            found = [str(p) for p in path.glob("[!.]*") if CSV_NAME.search(p.name)]
        else:
            found = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)
        if not found:
            message = f"No local CSV file matches {path.absolute()}. Check the path."
            raise DataError(message, path=str(path))
        paths += sorted(found)
    if not paths:
        raise ValueError("from_csv needs at least one file, got none.")
    return paths


def _positions(table: "Table", first: "Table", names: Sequence[str]) -> dict[str, int]:
    """Where a file has each of the first file's columns; with a header, in any order."""
    if table.has_header != first.has_header or sorted(table.names) != sorted(first.names):
        raise table.options.at(1).error(
            f"the columns are {listing(table.names)}, but {first.options.path} has "
            f"{listing(first.names)}. Leave it out, give it the same columns, or pass "
            "header=True or header=False."
        )
    if table.names == first.names:
        return {name: i for i, name in enumerate(names)}
    own = {name: i for i, name in enumerate(table.names)}
    return {name: own[written] for name, written in zip(names, first.names, strict=True)}


def _check_dialect(header: Any, delimiter: Any, decimal: Any, quoting: Any) -> None:
    if header not in ("auto", True, False) or decimal not in (None, ".", ","):
        raise ValueError(
            f"header is 'auto', True or False and decimal '.' or ','; got {header!r}, {decimal!r}."
        )
    if delimiter is not None and (len(delimiter) != 1 or delimiter in "\r\n"):
        raise ValueError(
            f"delimiter must be one character, got {delimiter!r}. For runs of spaces, pass "
            "delimiter=' '."
        )
    # The csv module's constants are numbers, and its QUOTE_NONE would pass for True.
    if not isinstance(quoting, bool) and quoting not in ("auto", '"', "'"):
        raise ValueError(f"""quoting is 'auto', True, False or "'", got {quoting!r}.""")


def _declared(spec: Mapping[str, Any] | None) -> dict[str, Field]:
    declared = {n: f if isinstance(f, Field) else Field((), f) for n, f in (spec or {}).items()}
    if shaped := [name for name, field in declared.items() if field.shape]:
        raise ValueError(f"A column holds one value per row, so {listing(shaped)} needs shape ().")
    if spans := [name for name, field in declared.items() if field.dtype.kind == "m"]:
        raise ValueError(f"Durations can't be read. Pass spec={{{spans[0]!r}: 'str'}}.")
    return declared


def from_csv(
    pattern_or_paths: PathLike | Iterable[PathLike],
    *,
    label: str | int | None = None,
    classes: Sequence[str] | None = None,
    fields: Sequence[str] | None = None,
    spec: Mapping[str, Any] | None = None,
    header: bool | str = "auto",
    names: Sequence[str] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    quoting: bool | str = "auto",
    skip_rows: int | None = None,
    skip_footer: int | None = None,
    skip_blank_rows: bool | None = None,
) -> Dataset:
    """Read CSV files into memory: int64, float64 (missing is NaN), bool or `str` a column.

    Args:
        pattern_or_paths: A file, a folder, a glob (read in sorted order), or a list of them.
        label: The name or position of a column to make a class field. Whole numbers from 0 are
            class ids; other values are sorted into class names. An empty cell gives -1.
        classes: The label's class names in order, so that separate files agree.
        fields: The columns to keep.
        spec: A dtype or a `Field((), dtype)` for each column whose type should not be inferred.
            "datetime64[D]" and its like read ISO dates.
        header: Whether the first row names the columns. Without one they are "0", "1", ...
        names: Names for all the columns, in place of the file's.
        delimiter, decimal, encoding: Found from each file unless given.
        quoting: False if a quote is an ordinary character, or "'" for single quotes. "auto" is
            True, except in a tab-separated file whose quotes enclose no values.
        skip_rows: Lines above the table. By default, those that look like a title.
        skip_footer: Lines below the table. By default none, and a row of totals raises.
        skip_blank_rows: False keeps a row of empty cells, as missing values.
    """
    from jaxdata._sources.csv.columns import can_join, read_columns
    from jaxdata._sources.csv.table import read_table

    _check_dialect(header, delimiter, decimal, quoting)
    if classes is not None and (label is None or len(set(classes)) != len(classes)):
        raise ValueError("classes= needs label=, and each class name once.")
    declared, paths = _declared(spec), _find(pattern_or_paths)
    names = None if names is None else list(names)
    options = functools.partial(
        Options,
        header=None if header == "auto" else bool(header),
        names=names,
        delimiter=delimiter,
        decimal=decimal,
        encoding=encoding,
        quoting=None if quoting == "auto" else quoting,
        skip_rows=skip_rows and whole_number("skip_rows", skip_rows, 0),
        skip_footer=skip_footer and whole_number("skip_footer", skip_footer, 0),
        skip_blank_rows=skip_blank_rows,
    )
    tables: list[Table] = []

    def inferred(written: list[str]) -> set[int]:
        """The columns of a file whose type is left to their values."""
        order = tables[0].names if tables else written
        given = order if names is None else names
        chosen = {*declared, given[label] if _is_position(label, given) else label}  # type: ignore[index]
        typed = {old for old, new in zip(order, given, strict=False) if new in chosen}
        return {i for i, name in enumerate(written) if name not in typed}

    for path in paths:
        tables.append(read_table(Path(path).read_bytes(), options(path), inferred))
    first = tables[0]
    known = dict.fromkeys(first.names if names is None else names)
    if len(known) != len(first.names) or len(names or known) != len(known):
        raise ValueError(
            f"{paths[0]} has {len(first.names)} columns; names= has {listing(names or ())}."
        )
    if _is_position(label, known):
        label = list(known)[label]  # type: ignore[index]
    for name in [*declared, *([] if label is None else [label])]:
        if name not in known:
            raise ValueError(f"{paths[0]}: {unknown('column', name, known)}")
    try:
        kept = check_fields(known if fields is None else fields, known)
    except ValueError as error:
        raise ValueError(f"{paths[0]}: {error}") from None
    check_names(dict.fromkeys(kept))
    labels = {name: field.names or None for name, field in declared.items() if field.names}
    if label is not None:
        labels[str(label)] = (
            [str(c) for c in classes]
            if classes is not None and len(classes)
            else labels.get(str(label))
        )
    positions = [_positions(table, first, list(known)) for table in tables]
    if len(tables) > 1 and not all(can_join(tables, positions, name) for name in kept):
        tables = [read_table(Path(path).read_bytes(), options(path)) for path in paths]
    lines = _Lines(tables)
    columns, found = read_columns(tables, positions, kept, declared, labels, lines)
    title = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
    source = _CsvSource(columns, found, lines)
    return Dataset._of(Dataset(source)._view, Info(name=title))


def _is_position(label: Any, names: Sequence[str] | Mapping[str, Any]) -> bool:
    return isinstance(label, int) and -len(names) <= label < len(names)
