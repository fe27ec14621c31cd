"""Labels that are listed by file name: in a CSV file, a JSON Lines file or a mapping."""

import io
import re
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from jaxdata._core.errors import DataError, Location, listing, unknown
from jaxdata._io import files
from jaxdata._sources.csv.text_table import TextTable, read_text_table
from jaxdata._sources.image_folder.folder import (
    SUFFIXES,
    Folder,
    Labelled,
    LabelOptions,
    composed,
    is_image_name,
)
from jaxdata._sources.image_folder.label_values import FLAG, label_images

_FILE_TITLE = re.compile(r"(?i)|id|file|file_?name|image|image_id|name|path")
#: In order of preference.
_LABEL_TITLES = ("label|class|category|target", "labels|classes|tags")
_GAP = r' *[,;|"\t\r\n] *'
_TITLED_LINE = re.compile(rf"(?i)(.*{_GAP}|\W*)({'|'.join(_LABEL_TITLES)}){_GAP}")
_NAME_AND_LABEL = re.compile(rf"(?is)(.*?(?:{SUFFIXES.replace(' .', '|[.]')})(?!\S)|\S*)\s*(.*)")


class _MappingTable(TextTable):
    def place(self, row: int) -> Location:
        return Location(f"labels[{self.lines[row]!r}]")


def from_mapping(folder: Folder, labels: Mapping[Any, Any], options: LabelOptions) -> Labelled:
    """Labels from a mapping of file name to class, number or list."""
    keys = [*map(str, labels)]
    table = _MappingTable("labels=", ["label"], [_as_text(labels.values())], np.array(keys, object))
    if options.label_type == "class" and any(map(_is_list, labels.values())):
        raise TypeError("Each of labels= must be one class. For tags, pass label_type='multi'.")
    return label_images(folder, keys, table, options)


def from_table(folder: Folder, path: str, options: LabelOptions) -> Labelled:
    """Labels from a table with a column of file names."""
    table = _read_jsonl(path) if path.endswith(".jsonl") else _read_csv(folder, path, options)
    if len(table.names) < 2 or not len(table.lines):
        raise DataError(f"{path} needs rows of a file name and a label. Fix it.", path=path)
    positions = {name: i for i, title in enumerate(table.names) for name in (i, title)}
    for column in options.columns:
        if column not in positions:
            raise ValueError(f"{path}: {unknown('column', column, table.names)}")
    key, *chosen = [positions[c] for c in options.columns] or _choose_columns(folder, table)
    keys = table.columns[key].to_pylist()
    table.names = [
        composed(table.names[i if table.has_header else n]) for n, i in enumerate(chosen)
    ]
    table.columns = [table.columns[i] for i in chosen]
    return label_images(folder, keys, table, options)


def from_metadata(folder: Folder, path: Any, options: LabelOptions) -> Labelled | None:
    """None if it labels no image, or if class folders group the images in the same way."""
    # Many such files hold only captions, or notes that can't be read as a table.
    start = files.read_bytes(path)[:4096].replace(b"\0", b"").decode(errors="replace")
    if not (_TITLED_LINE.match(start) and any(map(folder.find, re.split(_GAP, start)))):
        return None
    if all("/" in name for name in folder.names):
        found = from_table(folder, path, options._replace(classes=None, drop=True))
        subfolders = [name.partition("/")[0] for name in found.names]
        pairs = set(zip(subfolders, found.labels, strict=True))
        if 1 < len(pairs) == len(set(subfolders)) == len(set(found.labels)):
            return None
    return from_table(folder, path, options)


def _is_list(value: Any) -> bool:
    return isinstance(value, Set | list | tuple) or np.ndim(value) > 0


def _as_text(values: Iterable[Any]) -> pa.Array:
    """Python's values as the cells of a CSV file would hold them."""
    values = [[*map(str, value)] if _is_list(value) else value for value in values]
    return pa.array(["" if v is None or v != v else str(v) for v in values], pa.string())


def _read_jsonl(path: str) -> TextTable:
    try:
        table = pyarrow.json.read_json(io.BytesIO(files.read_bytes(path)))
    except pa.ArrowInvalid as error:
        raise DataError(f"{path}: {error}. Correct it, or pass labels=False.", path=path) from None
    columns = [*map(_as_text, table.to_pydict().values())]
    return TextTable(path, table.column_names, columns, np.arange(len(table)) + 1)


def _read_csv(folder: Folder, path: str, options: LabelOptions) -> TextTable:
    def has_header(rows: list[list[str]]) -> bool:
        """A first row is data if it names an image."""
        first = rows[0] if rows[0][1:] else _split(rows[0][0])
        if any(column in first and not str(column).isdecimal() for column in options.columns):
            return True
        # After a title such as "id", numbers are those of classes and not of images.
        cells = first[:1] if _FILE_TITLE.fullmatch(first[0]) else first
        return not any(is_image_name(cell) or folder.find(cell) for cell in cells)

    table = read_text_table(path, has_header)
    if len(table.names) == 1:  # lines of a file name and a label, either of which may hold spaces
        pairs = map(_split, table.columns[0].to_pylist())
        table.names = _split(table.names[0]) if table.has_header else ["0", "1"]
        table.columns = [*map(pa.array, zip(*pairs, strict=True))]
    return table


def _split(line: str) -> list[str]:
    return [*_NAME_AND_LABEL.findall(line)[0]]


def _choose_columns(folder: Folder, table: TextTable) -> list[int]:
    """The column of file names, and then that of the label or those of 0s and 1s."""
    names, scores = table.names, []
    samples = [column[:1000].to_pylist() for column in table.columns]
    for name, cells in zip(names, samples, strict=True):
        found = set(filter(folder.find, cells))
        scores.append(
            (len(found), any(map(is_image_name, found)), bool(_FILE_TITLE.fullmatch(name)))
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
