"""The cells of a label table as class ids, multi-hot vectors or numbers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._core.errors import Location, log
from jaxdata._core.fields import Field
from jaxdata._sources.csv import cells
from jaxdata._sources.csv.class_names import classes_argument
from jaxdata._sources.csv.classes import as_classes
from jaxdata._sources.csv.numbers import find_decimals, is_missing, normalize
from jaxdata._sources.csv.options import Place
from jaxdata._sources.csv.rows import TEXT
from jaxdata._sources.csv.table import Table
from jaxdata._sources.image_folder.index import ImageIndex
from jaxdata._sources.image_folder.labels import Labelled, class_ids, class_order, composed

_FLAGS = {"0": 0, "0.0": 0, "0,0": 0, "false": 0, "1": 1, "1.0": 1, "1,0": 1, "true": 1}


class Request(NamedTuple):
    """The arguments of `from_images` that bear on listed labels."""

    classes: Sequence[str] | None
    columns: tuple[Any, Any] | None
    label_type: str
    drop: bool

    @property
    def column_list(self) -> list[str | int]:
        """The file column and then the label's, if they are given."""
        if self.columns is None:
            return []
        key, label = self.columns
        return [key, *([label] if isinstance(label, str | int) else label)]


def _by_image(
    index: ImageIndex, entries: Mapping[int, int], place: Place
) -> tuple[list[str], Place]:
    """The labelled images, and where the label of each was written."""
    names, written = [index.names[row] for row in entries], list(entries.values())

    def image_place(row: int) -> Location:
        found = place(written[row])
        return found._replace(text=f"{found} ({names[row]})")

    return names, image_place


def _numbers(table: Table, column: int) -> pa.Array:
    name = table.names[column]
    return normalize(table.columns[column], find_decimals(table, {name: column})[name])


def from_column(
    index: ImageIndex, keys: list[str], table: Table, column: int, place: Place, request: Request
) -> Labelled:
    """A class or a number for each image."""
    origin, written = table.options.path, table.columns[column]
    texts = [composed(text) for text in written.to_pylist()]
    named = request.classes is not None and {*texts} <= {*request.classes, ""}
    numbers = pa.nulls(len(texts), TEXT) if named else _numbers(table, column)
    gaps = is_missing(written)
    # Among names, "none" may be one.
    numeric = len(texts) - numbers.null_count > np.count_nonzero(~gaps) / 2
    lacking = request.label_type == "number" or (request.drop and numeric)
    values = [
        None if lacking and gap else text or None for text, gap in zip(texts, gaps, strict=True)
    ]
    entries = index.join(keys, values, origin, place, request.drop)
    names, place = _by_image(index, entries, place)
    labels, numbers = [texts[i] for i in entries.values()], numbers.take(list(entries.values()))
    if request.label_type == "number":
        found = cells.floats(numbers)
        if not np.isfinite(found).all():
            row = int(np.isfinite(found).argmin())
            raise place(row).error(
                f"the label {labels[row]!r} is not a finite number. Correct it, or pass "
                "label_type='class'."
            )
        return Labelled(names, np.array(found), Field((), np.float64))
    return _checked(
        origin, Labelled(names, *_classes(origin, labels, numbers, request.classes, place)), request
    )


def _classes(
    origin: str, labels: list[str], numbers: pa.Array, classes: Sequence[str] | None, place: Place
) -> tuple[np.ndarray, Field]:
    """Numbers are read as `from_csv` reads them, so that an id keeps its value."""
    text = pa.array(labels, TEXT)
    confirm = f"name every class with {classes_argument(sorted(set(labels)))}"
    if classes is None:
        missing = is_missing(text)
        if missing.any() and len(text) - numbers.null_count > np.count_nonzero(~missing) / 2:
            gap = int(missing.argmax())
            raise place(gap).error(
                f"{labels[gap]!r} stands for no label among these class numbers. Fill it in, pass "
                f"unlabelled='drop', or {confirm}."
            )
        lists = any(re.fullmatch(r"\d+([ ,;|]+\d+)+", label) for label in set(labels))
        fix = f"pass label_type='multi' for lists of tags, or {confirm}" if lists else confirm
        cells.check_stray_words("label", text, numbers, missing, place, fix)
    if numbers.null_count or cells.has_codes(text):
        order = classes or class_order(origin, set(labels), "pass label_type='multi'")
        return class_ids(labels, order, place), Field((), np.int64, names=order)
    if classes is None and (row := cells.first_fraction(cells.floats(numbers))) is not None:
        raise place(row).error(
            f"the label {labels[row]!r} is no class. Pass label_type='number' for a regression "
            f"target or label_type='multi' for lists of tags, or {confirm}."
        )
    return as_classes("label", text, numbers, classes, place)


def _checked(origin: str, found: Labelled, request: Request) -> Labelled:
    used = np.unique(found.labels[found.labels >= 0])
    if request.classes is None and len(used) == 1 and len(found.names) > 1:
        names = found.field.names or ()
        log.warning(
            "%s: all images fall into one class, %r. Choose another column with columns=, or "
            "confirm with %s.",
            *(origin, names[used[0]], classes_argument(names)),
        )
    return found


def split_tags(texts: Sequence[str]) -> list[list[str]]:
    """Lists written with bars, semicolons, commas or else spaces, or as Python prints them."""
    mark = next((mark for mark in "|;," if any(mark in text for text in texts)), None)

    def split(text: str) -> list[str]:
        if re.fullmatch(r"\[.*\]|\(.*\)|\{.*\}", text):
            text = text[1:-1]
            if quoted := re.findall(r"""'([^']*)'|"([^"]*)["]""", text):
                return [single or double for single, double in quoted]
        return [tag.strip() for tag in text.split(mark) if tag.strip()]

    return [split(text) for text in texts]


def _multi_hot(names: list[str], labels: np.ndarray, classes: Sequence[str]) -> Labelled:
    # Not of kind "label", which would say that its values are class ids.
    field = Field((len(classes),), np.float32, names=classes, kind="tensor")
    return Labelled(names, labels.astype(np.float32), field)


def from_tags(
    index: ImageIndex,
    keys: list[str],
    tags: list[list[str]],
    origin: str,
    place: Place,
    request: Request,
) -> Labelled:
    """A multi-hot vector for each image, from the tags of all the rows that name it."""
    entries = index.join(keys, [True] * len(keys), origin, place, request.drop)
    rows = {row: i for i, row in enumerate(entries)}
    pairs = [(i, composed(tag)) for i, some in enumerate(tags) for tag in some]
    found = {tag for _, tag in pairs}
    if not (classes := request.classes) and not found:
        raise place(0).error("no row has a tag. Choose another column, as in columns=(0, 2).")
    if classes is None:
        ids = all(re.fullmatch(r"0|[1-9][0-9]{0,4}", tag) for tag in found)
        classes = (
            [*map(str, range(max(map(int, found)) + 1))] if ids else class_order(origin, found)
        )
    columns = class_ids([tag for _, tag in pairs], classes, lambda at: place(pairs[at][0]))
    labels = np.zeros((len(entries), len(classes)), bool)
    labels[[rows[index.find(keys[i])[0]] for i, _ in pairs], columns] = True
    return _multi_hot([index.names[row] for row in entries], labels, classes)


def is_flags(column: pa.Array) -> bool:
    """Whether a column has only 0s and 1s, or truth values."""
    return all(cell.lower() in _FLAGS for cell in pc.unique(column).to_pylist())


def from_columns(
    index: ImageIndex, keys: list[str], table: Table, chosen: Sequence[int], request: Request
) -> Labelled:
    """From a column for each class or target: a class id, a multi-hot vector, or numbers."""
    origin, titles = table.options.path, [composed(table.names[i]) for i in chosen]
    titles = titles if table.has_header else [*map(str, range(len(chosen)))]
    found = []
    for i in chosen:
        if request.label_type == "number":
            values, expected = cells.floats(_numbers(table, i)), "a finite number"
        else:
            coded, expected = table.columns[i].dictionary_encode(), "0 or 1"
            flags = [_FLAGS.get(cell.lower(), np.nan) for cell in coded.dictionary.to_pylist()]
            values = np.array(flags, np.float32)[coded.indices.to_numpy()]
        if not np.isfinite(values).all():
            row = int(np.isfinite(values).argmin())
            cell = table.columns[i][row].as_py()
            problem = f"{cell!r} in column {table.names[i]!r} is not {expected}. Correct it."
            raise table.place(row).error(problem)
        found.append(values)
    matrix, one_hot = np.stack(found, 1), request.label_type == "class"
    if one_hot and len(several := np.flatnonzero(matrix.sum(1) > 1)):
        raise table.place(several[0]).error(
            f"{keys[several[0]]!r} is in several classes. Pass label_type='multi', or name one "
            f"column as in columns={(0, table.names[chosen[0]])!r}."
        )
    if one_hot and not request.drop and len(empty := np.flatnonzero(~matrix.any(1))):
        raise table.place(empty[0]).error(
            f"{keys[empty[0]]!r} is in no class. Pass label_type='multi' or unlabelled='drop'."
        )
    rows = [None if one_hot and not any(row) else row for row in matrix.tolist()]
    entries = index.join(keys, rows, origin, table.place, request.drop)
    names, matrix = _by_image(index, entries, table.place)[0], matrix[list(entries.values())]
    if request.label_type == "number":
        return Labelled(names, matrix, Field(matrix.shape[1:], np.float64))
    classes = request.classes or titles
    ids = class_ids(titles, classes, lambda _: table.options.at(None))
    if one_hot:
        field = Field((), np.int64, names=classes)
        return _checked(origin, Labelled(names, ids[matrix.argmax(1)], field), request)
    labels = np.zeros((len(names), len(classes)), bool)
    labels[:, ids] = matrix
    return _multi_hot(names, labels, classes)
