"""Labels and other columns by file name: in a CSV file, a JSON Lines file or a mapping."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import DataError, Location, listing, log, unknown
from jaxdata._core.fields import Batch, Field
from jaxdata._io import files
from jaxdata._io.access import versions_of
from jaxdata._sources.arrays import from_arrays
from jaxdata._sources.csv.from_csv import from_csv
from jaxdata._sources.csv.options import CsvOptions, at_line
from jaxdata._sources.csv.text_table import TextTable, read_table
from jaxdata._sources.image_folder.folder import Folder, Labelled, LabelOptions, composed
from jaxdata._sources.image_folder.label_values import FLAG, label_files
from jaxdata._sources.text.from_jsonl import from_jsonl
from jaxdata._sources.text.parsing import parse

_FILE_TITLE = re.compile(r"(?i)|id|file|file_?name|image|image_id|name|path")
#: In order of preference.
_LABEL_TITLES = ("label|class|category|target", "labels|classes|tags")
_GAP = r' *[,;|"\t\r\n] *'
_ANY_TITLE = f"({'|'.join(_LABEL_TITLES)})"


class _MappingTable(TextTable):
    def place(self, row: int) -> Location:
        return Location(f"labels[{self.lines[row]!r}]")


def from_mapping(folder: Folder, labels: Mapping[Any, Any], options: LabelOptions) -> Labelled:
    """Labels from a mapping of file name to class, number or list."""
    keys = [*map(str, labels)]
    table = _MappingTable("labels=", ["label"], [_as_text(labels.values())], np.array(keys, object))
    if options.label_type == "class" and any(map(_is_list, labels.values())):
        raise TypeError("Each of labels= must be one class. For tags, pass label_type='multi'.")
    return label_files(folder, keys, table, options)


def from_table(folder: Folder, table: TextTable, options: LabelOptions) -> Labelled:
    """Labels from a table with a column of file names."""
    path = table.path
    if len(table.names) < 2 or not len(table.lines):
        raise DataError(f"{path} needs rows of a file name and a label. Fix it.", path=path)
    positions = {name: i for i, title in enumerate(table.names) for name in (i, title)}
    for column in options.columns:
        if column not in positions:
            raise ValueError(f"{path}: {unknown('column', column, table.names)}")
    key, *chosen = [positions[c] for c in options.columns] or _choose_columns(folder, table)
    keys = table.columns[key].to_pylist()
    names = [composed(table.names[i if table.has_header else n]) for n, i in enumerate(chosen)]
    table = dataclasses.replace(table, names=names, columns=[table.columns[i] for i in chosen])
    return label_files(folder, keys, table, options)._replace(columns=names)


def from_metadata(folder: Folder, path: Any, options: LabelOptions) -> Labelled | None:
    """None if it labels no file, or if class folders group the files in the same way."""
    if not re.search(rf"(?i)(^\W*|{_GAP}){_ANY_TITLE}{_GAP}", _start(folder, path)):
        return None
    table = read_cells(folder, path, options)
    if not any(re.fullmatch(_ANY_TITLE, name.lower()) for name in table.names):
        return None
    if all("/" in name for name in folder.names):
        found = from_table(folder, table, options._replace(classes=None, drop=True))
        subfolders = [name.partition("/")[0] for name in found.names]
        pairs = set(zip(subfolders, found.labels, strict=True))
        if 1 < len(pairs) == len(set(subfolders)) == len(set(found.labels)):
            return None
    return from_table(folder, table, options)


def other_columns(
    folder: Folder, path: str, found: Labelled, taken: set[str]
) -> tuple[Batch, dict[str, Field]]:
    """The fields that a metadata file adds. A file that it doesn't list has NaN, or is empty."""
    start = _start(folder, path)
    try:
        if start:
            return _by_file(folder, _read_typed(path), found.names, {*taken, *found.columns})
    except DataError as error:
        if "file_name" in start:
            error.add_note(
                f"To leave out its columns, name only these in fields=: {listing(taken)}."
            )
            raise
        # Without Hugging Face's key column, the file may never have been meant for us.
        log.info("Leaving out the columns of %s", error)
    return {}, {}


def _by_file(folder: Folder, table: Dataset, names: list[str], taken: set[str]) -> tuple:
    columns = table.to_arrays()
    sample = slice(None if folder.chosen else 1000)
    key = max(columns, key=lambda n: len({*filter(folder.find, map(str, columns[n][sample]))}))
    keys = map(str, columns.pop(key))
    columns = {n: v for n, v in columns.items() if n not in taken}
    rows: dict[str, int] = {}
    for i, cell in enumerate(keys if columns else ()):
        if folder.find(cell):
            name = folder.names[folder.find_one(cell, table._view.locate, i)]
            if rows.setdefault(name, i) != i:
                raise table._view.locate(i).error(
                    f"{name!r} has a row already. Keep one row for each file, with lists for "
                    f"several values; or leave {listing(columns)} out with fields=."
                )
    order = [rows.get(name, -1) for name in names]
    if -1 in order and columns:
        blank = {n: v[0][:0] if v.dtype == object else v[0] * np.nan for n, v in columns.items()}
        table = from_arrays({name: [*columns[name], blank[name]] for name in columns})
        columns = table.to_arrays()
    return {n: v[order] for n, v in columns.items()}, {name: table.spec[name] for name in columns}


def _read_typed(path: str) -> Dataset:
    if not path.lower().endswith(".jsonl"):
        return from_csv(path)
    table, floats = from_jsonl(path, cache=False), {}
    for name, field in table.spec.items():
        try:
            table.column(name)
        except DataError:  # whole numbers with nulls become floats, as in a CSV file
            floats[name] = Field(field.shape, float)
    return from_jsonl(path, spec=floats, cache=False)


def _start(folder: Folder, path: str) -> str:
    """How a metadata file starts, or "" if it names no file: many hold notes that are no table."""
    start = files.read_bytes(path)[: None if folder.chosen else 4096]
    text = start.replace(b"\0", b"").decode(errors="replace")
    return text[:4096] if any(map(folder.find, re.split(_GAP, text))) else ""


def _is_list(value: Any) -> bool:
    return isinstance(value, Set | list | tuple) or np.ndim(value) > 0


def _as_text(values: Iterable[Any]) -> pa.Array:
    """Python's values as the cells of a CSV file would hold them."""
    values = [[*map(str, value)] if _is_list(value) else value for value in values]
    return pa.array(["" if v is None or v != v else str(v) for v in values], pa.string())


def read_cells(folder: Folder, path: str, options: LabelOptions) -> TextTable:
    """A CSV or JSON Lines file, as text."""
    if not path.lower().endswith(".jsonl"):
        return _read_csv(folder, path, options)
    rows = {}
    for line, row in enumerate(map(parse, files.read_bytes(path).splitlines()), 1):
        if isinstance(row, str):
            raise at_line(path, line).error(row)
        if row:
            rows[line] = row
    names = [*dict.fromkeys(name for row in rows.values() for name in row)]
    columns = [_as_text(row.get(name) for row in rows.values()) for name in names]
    return TextTable(path, names, columns, np.array([*rows]))


def _read_csv(folder: Folder, path: str, options: LabelOptions) -> TextTable:
    name_and_label = rf"(?is)(.*?(?:{'|'.join(map(re.escape, folder.suffixes))})(?!\S)|\S*)\s*(.*)"

    def split(line: str) -> list[str]:
        return [*re.findall(name_and_label, line)[0]]

    def has_header(rows: list[list[str]]) -> bool:
        """A first row is data if it names a file."""
        first = rows[0] if rows[0][1:] else split(rows[0][0])
        if any(column in first and not str(column).isdecimal() for column in options.columns):
            return True
        # After a title such as "id", numbers are those of classes and not of files.
        cells = first[:1] if _FILE_TITLE.fullmatch(first[0]) else first
        return not any(folder.has_suffix(cell) or folder.find(cell) for cell in cells)

    try:
        table = read_table(versions_of([path])[0], CsvOptions(has_header, skip_footer=0))
    except DataError as error:
        error.add_note(
            "An argument named here is one of from_csv. Save the table as plain CSV in UTF-8, or "
            "read it with from_csv and pass a mapping of file names to labels."
        )
        raise
    if len(table.names) == 1:  # lines of a file name and a label, either of which may hold spaces
        pairs = map(split, table.columns[0].to_pylist())
        table.names = split(table.names[0]) if table.has_header else ["0", "1"]
        table.columns = [*map(pa.array, zip(*pairs, strict=True))]
    return table


def _choose_columns(folder: Folder, table: TextTable) -> list[int]:
    """The column of file names, and then that of the label or those of 0s and 1s."""
    names, scores = table.names, []
    samples = [column[:1000].to_pylist() for column in table.columns]
    for name, cells in zip(names, samples, strict=True):
        found = set(filter(folder.find, cells))
        scores.append(
            (len(found), any(map(folder.has_suffix, found)), bool(_FILE_TITLE.fullmatch(name)))
        )
    key = scores.index(max(scores))
    others = [i for i in range(len(names)) if i != key]
    # pandas and R write their row numbers as a first column with no name.
    if key and others[1:] and table.has_header and names[0].lower() in ("0", "unnamed: 0"):
        del others[0]
    titled = [[i for i in others if re.fullmatch(t, names[i].lower())] for t in _LABEL_TITLES]
    chosen = next(filter(None, titled), others)
    is_flags = all(FLAG.fullmatch(cell) for i in others for cell in samples[i])
    is_sure = len(chosen) == 1 or (chosen is others and is_flags)
    if not is_sure or (scores[key][0] and scores.count(scores[key]) > 1):
        raise DataError(
            f"{table.path}: can't tell which of the columns {listing(names)} hold the file name "
            f"and the label. Pass them by name or position, as in "
            f"columns={names[key], names[chosen[0]]}; the label may be a list of columns.",
            path=table.path,
        )
    return [key, *chosen]
