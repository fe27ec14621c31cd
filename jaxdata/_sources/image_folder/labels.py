"""Labels for a folder of images: from subfolder names, a CSV file or a mapping."""

import functools
import posixpath
import tempfile
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata._core.errors import DataError, listing, log, unknown
from jaxdata._core.fields import Field
from jaxdata._formats.csv import cells
from jaxdata._formats.csv.table import TEXT, Table, read_table
from jaxdata._io import files

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".avif",
)
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval"}
_FILE_COLUMNS = {"id", "file", "filename", "file_name", "image", "image_id", "name", "path"}
_LABEL_COLUMNS = {"label", "class", "category", "target"}

# Each image's label, and where the user wrote it.
Listed = tuple[list[str], cells.Place]


def composed(text: str) -> str:
    """One spelling of accents; macOS stores them in file names as separate characters."""
    return unicodedata.normalize("NFC", text)


def class_order(folder: str, names: set[str]) -> list[str]:
    """By value if every name is a whole number, else by code point."""
    seen: dict[str, str] = {}
    for name in sorted(names):
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
        if seen.setdefault(plain, name) != name:
            # Only a warning: "A" and "a" are different classes in a set of letters.
            log.warning(
                "%s: %r and %r look alike but are separate classes. Spell them the same, or "
                "confirm with classes=.",
                *(folder, seen[plain], name),
            )
            break
    numbers = all(name.removeprefix("-").isdecimal() for name in names)
    return sorted(names, key=lambda name: (int(name) if numbers else 0, name))


def class_ids(labels: Sequence[str], classes: Sequence[str], place: cells.Place) -> np.ndarray:
    """Each label's position in `classes`."""
    ids = {name: i for i, name in enumerate(classes)}
    column = np.array([ids.get(label, -1) for label in labels], np.int64)
    for row in np.flatnonzero(column < 0)[:1].tolist():
        raise DataError(
            f"{place(row)}: {unknown('class', labels[row], classes)} Add it to classes=, "
            "or remove its images."
        )
    return column


def numbered(
    labels: Sequence[str], classes: Sequence[str] | None, place: cells.Place
) -> tuple[np.ndarray, Field] | None:
    """Labels that are all numbers, read as `from_csv` reads them, so that an id keeps its value."""
    text = np.array(labels, TEXT)
    numbers = max((cells.normalize(text, mark) for mark in ".,"), key=np.count_nonzero)
    if classes is None:
        missing = cells.is_missing(text, numbers)
        if missing.any() and np.count_nonzero(numbers) > np.count_nonzero(~missing) / 2:
            gap = int(missing.argmax())
            raise DataError(
                f"{place(gap)}: {labels[gap]!r} stands for no label among these class numbers. "
                "Fill it in, or name every class with classes=."
            )
        cells.check_stray_words("label", text, numbers, missing, place)
    if not (numbers != "").all() or any(len(n) > 1 and n[0] == "0" and n.isdigit() for n in labels):
        return None
    values = numbers.astype(np.float64)
    if classes is None and (row := cells.first_fraction(values)) is not None:
        raise DataError(
            f"{place(row)}: the label {labels[row]!r} is no class. For a regression target, pass "
            "labels=False and add it with map; or confirm with classes=."
        )
    return cells.as_classes("label", text, numbers, classes, place)


def from_subfolders(folder: str, names: Sequence[str], trusted: bool) -> list[str] | None:
    """The first folder in each image's path, or None when there are no folders."""
    loose = [name for name in names if "/" not in name]
    if len(loose) == len(names):
        return None
    if loose:
        raise DataError(
            f"{folder} has images in class folders, but also outside them: {listing(loose, 3)}. "
            "Move those into a class folder, or pass labels=False for no labels."
        )
    labels = [composed(name.partition("/")[0]) for name in names]
    found = sorted(set(labels))
    if not trusted and all(label.lower() in _SPLITS for label in found):
        raise DataError(
            f"The folders in {folder} look like splits, not classes: {listing(found)}. Pass one "
            f"of them, such as {files.join(folder, found[0])!r}, or confirm with classes={found}."
        )
    return labels


def from_mapping(folder: str, names: Sequence[str], labels: Mapping[Any, Any]) -> Listed:
    """Each image's label, from a mapping of file name to class."""
    for key, value in labels.items():
        if isinstance(value, set | frozenset | list | tuple) or np.ndim(value):
            raise TypeError(f"labels[{key!r}] must be one class, got {value!r:.80}.")
    keys = [str(key) for key in labels]
    values = ["" if value is None or value != value else str(value) for value in labels.values()]
    return _Index(folder, names).join(keys, values, "labels=", lambda i: f"labels[{keys[i]!r}]")


def from_csv(
    folder: str, names: Sequence[str], path: str, columns: Sequence[str | int] | None
) -> Listed:
    """Each image's label, from a table with a column of file names."""
    index = _Index(folder, names)
    table = _read(path, "auto")
    named = columns is not None and any(isinstance(column, str) for column in columns)
    if named and not table.has_header:
        table = _read(path, True)
    elif table.has_header and any(index.find(c) or _has_suffix(c) for c in table.names):
        # A first row of text passes for a header. An unnamed column is called by its number.
        data = _read(path, False)
        first = [str(column[0]) for column in data.columns]
        if not named and any(index.find(cell) or _has_suffix(cell) for cell in first):
            table = data
    if columns is None:
        key, label = _choose_columns(path, table, index)
    else:
        key, label = (_position(path, table, column) for column in columns)
    keys, values = table.columns[key].tolist(), table.columns[label].tolist()
    return index.join(keys, values, path, lambda i: f"{path}, line {table.lines[i]}")


def _read(path: str, header: bool | str) -> Table:
    if not files.is_remote(path):
        return read_table(path, header)
    with tempfile.TemporaryDirectory() as scratch:
        local = Path(scratch, "labels.csv")
        local.write_bytes(files.read_bytes(path))
        try:
            return read_table(local, header)
        except DataError as error:
            raise DataError(str(error).replace(str(local), path)) from None


def _position(path: str, table: Table, column: str | int) -> int:
    if isinstance(column, int) and 0 <= column < len(table.names):
        return column
    if column not in table.names:
        raise ValueError(f"{path}: {unknown('column', column, table.names)}")
    return table.names.index(str(column))


def _choose_columns(path: str, table: Table, index: "_Index") -> tuple[int, int]:
    if len(table.names) < 2 or not len(table.lines):
        raise DataError(f"{path} needs rows of a file name and a label. Fix or remove it.")
    titles = [name.lower() for name in table.names]
    scores = []
    for title, column in zip(titles, table.columns, strict=True):
        named = {cell for cell in column[:1000].tolist() if index.find(cell)}
        scores.append((len(named), any(map(_has_suffix, named)), title in _FILE_COLUMNS))
    key = scores.index(max(scores))
    others = [i for i in range(len(titles)) if i != key]
    if len(others) > 1:
        # pandas writes its row numbers as a first column with no name.
        others = [i for i in others if i or not (table.has_header and titles[0] == "0")]
    if len(others) > 1:
        others = [i for i in others if titles[i] in _LABEL_COLUMNS]
    if len(others) != 1 or (scores[key][0] and scores.count(scores[key]) > 1):
        raise DataError(
            f"{path}: can't tell which of the columns {listing(table.names)} hold the file name "
            "and the label. Pass columns=(file, label), by name or position."
        )
    return key, others[0]


def _has_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if _has_suffix(name) else name


class _Index:
    """Finds images by the ways in which people write their names."""

    def __init__(self, folder: str, names: Sequence[str]) -> None:
        self._folder, self._names = folder, names
        self._exact = self._table(composed)

    def _table(self, spelling: Callable[[str], str]) -> dict[str, tuple[int, ...]]:
        table: dict[str, tuple[int, ...]] = {}
        for row, name in enumerate(map(spelling, self._names)):
            for key in (name, _stem(name)):
                table[key] = (*table.get(key, ())[:1], row)
        return table

    @functools.cached_property
    def _lenient(self) -> dict[str, tuple[int, ...]]:
        bare = self._table(lambda name: composed(name).lower().rpartition("/")[2])
        return bare | self._table(lambda name: composed(name).lower())

    def find(self, cell: str) -> tuple[int, ...]:
        """The image that a cell names; two if it is ambiguous."""
        if rows := self._exact.get(cell):
            return rows
        key = posixpath.normpath(composed(cell).replace("\\", "/"))
        # A path may start above the folder, as in "train/001.jpg".
        while key:
            if rows := self._exact.get(key) or self._lenient.get(key.lower()):
                return rows
            key = key.partition("/")[2]
        return ()

    def join(self, keys: list[str], values: list[str], origin: str, place: cells.Place) -> Listed:
        """One label for each image, or an error for whatever doesn't pair up."""
        entries = [-1] * len(self._names)
        for i, (key, value) in enumerate(zip(keys, values, strict=True)):
            rows = self.find(key)
            if not rows:
                count = sum(not self.find(other) for other in keys)
                raise DataError(
                    f"{place(i)}: there is no image {key!r} in {self._folder} ({count} of "
                    f"{len(keys)} labels have none). Add the image, or remove its label."
                )
            name, earlier = self._names[rows[0]], entries[rows[0]]
            if len(rows) > 1:
                raise DataError(
                    f"{place(i)}: {key!r} could be {name!r} or {self._names[rows[1]]!r}. "
                    "Give the path within the folder, with its extension."
                )
            if not value:
                raise DataError(f"{place(i)}: the label of {key!r} is empty. Fill it in.")
            if earlier >= 0 and values[earlier] != value:
                raise DataError(
                    f"{place(i)}: {name!r} is labelled {value!r}, but {values[earlier]!r} at "
                    f"{place(earlier)}. Keep one label per image."
                )
            entries[rows[0]] = i
        if missing := [name for name, i in zip(self._names, entries, strict=True) if i < 0]:
            raise DataError(
                f"{origin} has no label for {listing(missing, 5)} in {self._folder}. "
                "Label each image, or move it out of the folder."
            )
        labels = [composed(values[i]) for i in entries]
        return labels, lambda row: f"{place(entries[row])} ({self._names[row]})"
