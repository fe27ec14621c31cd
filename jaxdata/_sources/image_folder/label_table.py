"""Labels that are listed by file name, in a table or a mapping."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._core.errors import DataError, Location, listing, log, unknown
from jaxdata._io import files
from jaxdata._sources.csv.dialect import is_number
from jaxdata._sources.csv.options import Options
from jaxdata._sources.csv.rows import TEXT, whole
from jaxdata._sources.csv.table import Table, read_table
from jaxdata._sources.image_folder import label_values
from jaxdata._sources.image_folder.index import ImageIndex, has_suffix
from jaxdata._sources.image_folder.label_values import Request
from jaxdata._sources.image_folder.labels import SUFFIXES, Labelled

_FILE_COLUMNS = {"id", "file", "filename", "file_name", "image", "image_id", "name", "path"}
_LABEL_COLUMNS = {"label", "class", "category", "target"}
_OTHER_LABEL_COLUMNS = {"labels", "classes", "tags"}
_NAME_AND_LABEL = re.compile(
    rf"(.*?(?:{'|'.join(map(re.escape, SUFFIXES))}))\s+(.*)|(\S*)\s*(.*)", re.I | re.S
)


def from_mapping(index: ImageIndex, labels: Mapping[Any, Any], request: Request) -> Labelled:
    """Labels from a mapping of file name to class, number or tags."""
    keys, values = [str(key) for key in labels], []
    tags = []
    for key, value in labels.items():
        several = isinstance(value, set | frozenset | list | tuple) or np.ndim(value)
        if several and request.label_type == "class":
            raise TypeError(
                f"labels[{key!r}] must be one class, got {value!r:.80}. For several tags, pass "
                "label_type='multi'."
            )
        absent = not several and (value is None or value != value)
        values.append("" if absent else str(value))
        tags.append([str(tag) for tag in value] if several else None)

    def place(i: int) -> Location:
        return Location(f"labels[{keys[i]!r}]")

    options = Options("labels=", has_arguments=False)
    if table := _vectors(keys, tags, options, request):
        return label_values.from_columns(index, keys, table, range(len(table.names)), request)
    if request.label_type == "multi":
        split = label_values.split_tags(
            [v if t is None else "" for v, t in zip(values, tags, strict=True)]
        )
        lists = [
            found if given is None else given for given, found in zip(tags, split, strict=True)
        ]
        return label_values.from_tags(index, keys, lists, "labels=", place, request)
    table = Table(
        options, ["label"], [pa.array(values, TEXT)], np.arange(len(keys)) + 1, ",", False
    )
    return label_values.from_column(index, keys, table, 0, place, request)


def _vectors(
    keys: list[str], lists: list[list[str] | None], options: Options, request: Request
) -> Table | None:
    """A mapping's lists as columns, if they are numbers or multi-hot vectors rather than tags."""
    rows = [row for row in lists if row is not None]
    if not rows:
        return None
    width = len(rows[0])
    uneven = [key for key, row in zip(keys, lists, strict=True) if not row or len(row) != width]
    if uneven and request.label_type == "number":
        raise ValueError(f"labels[{uneven[0]!r}] must hold {width or 1} numbers like the others.")
    if uneven:
        return None
    columns = [pa.array(column, TEXT) for column in zip(*rows, strict=True)]
    names = [*map(str, range(width))]
    if request.label_type == "multi":
        if width < 2 or not all(map(label_values.is_flags, columns)):
            return None
        if request.classes and len(request.classes) == width:
            names = [*request.classes]
    return Table(options, names, columns, np.arange(len(keys)) + 1, ",", True)


def from_table(index: ImageIndex, path: str, request: Request) -> Labelled:
    """Labels from a table with a column of file names."""
    return _labels(index, _read(index, path, request), request)


def from_metadata(index: ImageIndex, path: str, request: Request) -> Labelled | None:
    """Labels from a metadata.csv, if it has any: many hold only captions or sources."""
    asked = request.columns is not None or request.label_type != "class"
    # A file of notes that can't be read as a table must not stop the folder from loading.
    first_line = files.read_bytes(path).partition(b"\n")[0].replace(b"\0", b"").lower()
    words = set(re.findall(r"\w+", first_line.decode("latin-1")))
    if asked or words & (_LABEL_COLUMNS | _OTHER_LABEL_COLUMNS):
        table = _read(index, path, request)
        titles = {name.lower() for name in table.names}
        names_images = any(index.find(c[0].as_py()) for c in table.columns if len(c))
        if asked or (names_images and titles & (_LABEL_COLUMNS | _OTHER_LABEL_COLUMNS)):
            return (
                _labels(index, table, request)
                if asked
                else _unless_folders_agree(index, table, request)
            )
    if len({name.rpartition("/")[0] for name in index.names}) == 1:
        log.warning(
            "%s is not used, as no column is named 'label'. Pass labels='metadata.csv' to take "
            "labels from it, or labels=False.",
            path,
        )
    return None


def _unless_folders_agree(index: ImageIndex, table: Table, request: Request) -> Labelled | None:
    """The table's labels, or None if class folders group the images in the same way."""
    folders = {name: name.partition("/")[0] for name in index.names if "/" in name}
    if len(folders) < len(index.names) or len(set(folders.values())) < 2:
        return _labels(index, table, request)
    path = table.options.path
    try:
        found = _labels(index, table, request._replace(classes=None, drop=True))
    except DataError as error:
        message = "Labels come from the subfolders, as %s can't give them: %s"
        log.warning(message, path, error)
        return None
    pairs = set(zip(map(folders.get, found.names), found.labels.tolist(), strict=True))
    if len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}):
        return None
    message = "Labels come from %s, not from the subfolders. Confirm with labels='metadata.csv'."
    log.warning(message, path)
    return _labels(index, table, request)


def _read(index: ImageIndex, path: str, request: Request) -> Table:
    named = [c for c in request.column_list if isinstance(c, str) and not c.isdecimal()]

    def has_header(rows: list[list[str]]) -> bool:
        """A first row is data if it names an image, in the column where the other rows do."""
        rows = [_split(cells[0]) if len(cells) == 1 else cells for cells in rows]
        first = rows[0]
        if named or any(map(has_suffix, first)):
            return bool(named) and (named[0] in first or not any(map(has_suffix, first)))
        found = [
            len({c[i] for c in rows[1:] if c[i:] and index.find(c[i])}) for i in range(len(first))
        ]
        is_data = any(index.find(c) and n == max(found) for c, n in zip(first, found, strict=True))
        if not first[0] or first[0].lower() in _FILE_COLUMNS:  # and then, perhaps, class numbers
            return not index.find(first[0])
        return not is_data and not all(map(is_number, first))

    table = read_table(files.read_bytes(path), Options(path, has_header, has_arguments=False))
    table.columns = [whole(column) for column in table.columns]
    if len(table.names) > 1:
        return table
    # Lines of a file name and a label, either of which may hold spaces.
    pairs = [_split(cell) for cell in table.columns[0].to_pylist()]
    if not any(label for _, label in pairs):
        return table
    names = _split(table.names[0]) if table.has_header else ["0", "1"]
    columns = [pa.array(column, TEXT) for column in zip(*pairs, strict=True)]
    return dataclasses.replace(table, names=names, columns=columns, delimiter=" ")


def _split(line: str) -> list[str]:
    found = _NAME_AND_LABEL.fullmatch(line)
    assert found
    return [line, ""] if has_suffix(line) else [g for g in found.groups() if g is not None]


def _labels(index: ImageIndex, table: Table, request: Request) -> Labelled:
    if len(table.names) < 2 or not len(table.lines):
        problem = "it needs rows of a file name and a label. Fix or remove it."
        raise table.options.at(None).error(problem)
    if request.columns is None:
        key, chosen = _choose_columns(table, index, request)
    else:
        key, *chosen = (_position(table, column) for column in request.column_list)
    keys = table.columns[key].to_pylist()
    if len(chosen) > 1:
        return label_values.from_columns(index, keys, table, chosen, request)
    if request.label_type == "multi":
        tags = label_values.split_tags(table.columns[chosen[0]].to_pylist())
        return label_values.from_tags(index, keys, tags, table.options.path, table.place, request)
    return label_values.from_column(index, keys, table, chosen[0], table.place, request)


def _position(table: Table, column: str | int) -> int:
    if isinstance(column, int) and 0 <= column < len(table.names):
        return column
    if column not in table.names:
        raise ValueError(f"{table.options.path}: {unknown('column', column, table.names)}")
    return table.names.index(str(column))


def _choose_columns(table: Table, index: ImageIndex, request: Request) -> tuple[int, Sequence[int]]:
    """The column of file names, and that of the label or those of 0s and 1s."""
    titles = [name.lower() for name in table.names]
    scores = []
    for title, column in zip(titles, table.columns, strict=True):
        named = {cell for cell in column[:1000].to_pylist() if index.find(cell)}
        scores.append((len(named), any(map(has_suffix, named)), title in _FILE_COLUMNS))
    key = scores.index(max(scores))
    others = [i for i in range(len(titles)) if i != key]
    if len(others) > 1:
        # pandas and R write their row numbers as a first column with no name.
        others = [
            i for i in others if i or not (table.has_header and titles[0] in ("0", "unnamed: 0"))
        ]
    chosen = others
    if len(others) > 1:
        chosen = [i for i in others if titles[i] in _LABEL_COLUMNS]
        chosen = chosen or [i for i in others if titles[i] in _OTHER_LABEL_COLUMNS]
    flags = not chosen and all(label_values.is_flags(table.columns[i]) for i in others)
    if (len(chosen) == 1 or flags) and not (scores[key][0] and scores.count(scores[key]) > 1):
        return key, chosen or others
    ones = [i for i in others if label_values.is_flags(table.columns[i])]
    several = [table.names[i] for i in ones] if request.label_type == "multi" and ones[1:] else None
    example = (table.names[key], several or table.names[(chosen or others)[0]])
    raise table.options.at(None).error(
        f"can't tell which of the columns {listing(table.names)} hold the file name and the "
        f"label. Pass them by name or position, as in columns={example!r}."
    )
