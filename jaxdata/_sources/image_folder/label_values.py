"""The cells of a label table as class ids, multi-hot vectors or numbers."""

import re
from collections.abc import Sequence

import numpy as np

from jaxdata._core.classes import MISSING, as_classes
from jaxdata._core.errors import DataError, listing
from jaxdata._core.fields import Field
from jaxdata._sources.csv.text_table import TextTable, read_floats
from jaxdata._sources.image_folder.folder import Folder, Labelled, LabelOptions, composed

FLAGS = {"0": 0, "0.0": 0, "0,0": 0, "false": 0, "1": 1, "1.0": 1, "1,0": 1, "true": 1}
#: A list as Python prints it.
BRACKETED = re.compile(r"\[.*\]|\(.*\)|\{.*\}")


def label_images(
    folder: Folder, keys: list[str], table: TextTable, options: LabelOptions
) -> Labelled:
    """Give each image its label, or raise for whatever doesn't pair up.

    Args:
        folder: The images.
        keys: The file name in each row of the table.
        table: Only the label's column, or one column for each class or target.
        options: How to read it.
    """
    rows = [folder.find_one(key, table.place, i) for i, key in enumerate(keys)]
    columns = [[*map(composed, column.to_pylist())] for column in table.columns]
    cells = columns[0]
    if options.label_type == "number":
        labels, field, absent = _numbers(table, columns)
    else:
        labels, field, absent = _classes_or_tags(table, columns, rows, options)
    chosen: dict[int, int] = {}
    for i, row in enumerate(rows):
        if absent[i]:
            if options.drop:
                continue
            raise table.place(i).error(
                f"the label of {keys[i]!r} is empty, or stands for none ({cells[i]!r}). Fill it "
                "in, pass unlabelled='drop', or name every class in classes=."
            )
        first = chosen.setdefault(row, i)
        if first != i and np.any(labels[first] != labels[i]):
            raise table.place(i).error(
                f"{keys[i]!r} is labelled {cells[i]!r}, but {cells[first]!r} at "
                f"{table.place(first)}. Keep one label per image, or for several tags pass "
                "label_type='multi'."
            )
    missing = [name for row, name in enumerate(folder.names) if row not in chosen]
    if not chosen or (missing and not options.drop):
        raise DataError(
            f"{table.path} has no label for {listing(missing, 5)} in {folder.root}. Label each "
            "image, or to leave some out pass unlabelled='drop'.",
            path=table.place(0).path,
        )
    kept = sorted(chosen)
    return Labelled([folder.names[row] for row in kept], labels[[*map(chosen.get, kept)]], field)


#: The label in each row of a table, their field, and which rows have none.
_Read = tuple[np.ndarray, Field, Sequence[bool] | np.ndarray]


def _numbers(table: TextTable, columns: list[list[str]]) -> _Read:
    values = np.stack([read_floats(table, i) for i in range(len(columns))], 1)
    for i, column in np.argwhere(~np.isfinite(values)):
        if columns[1:] or columns[0][i].lower() not in MISSING:
            raise table.place(i).error(
                f"the label {columns[column][i]!r} is not a finite number. Correct it, or pass "
                "label_type='class'."
            )
    labels = values if columns[1:] else values[:, 0]
    return labels, Field(labels.shape[1:], np.float64), np.isnan(values[:, 0])


def _classes_or_tags(
    table: TextTable, columns: list[list[str]], rows: list[int], options: LabelOptions
) -> _Read:
    cells, classes = columns[0], options.classes
    if columns[1:]:
        titles = [*map(composed, table.names)]
        classes = classes or titles
        lists = [
            _flagged(table, i, titles, row) for i, row in enumerate(zip(*columns, strict=True))
        ]
    if options.label_type == "multi":
        return _multi_hot(table, lists if columns[1:] else split_tags(cells), rows, classes)
    if columns[1:]:
        cells = ["".join(tags) for tags in lists]
        for i, tags in enumerate(lists):
            if tags[1:]:
                raise table.place(i).error(
                    f"it is in several classes, {listing(tags)}. Pass label_type='multi', or "
                    f"name one column, as in columns={0, titles[0]}."
                )
    elif any(re.fullmatch(r"-?\d+,\d+", cell) for cell in set(cells) - set(classes or ())):
        numbers = read_floats(table, 0).tolist()  # with decimal commas, as in 10,0
        cells = [str(n) if n == n else cell for n, cell in zip(numbers, cells, strict=True)]
    advice = "pass label_type='multi'"
    ids, field = as_classes(cells, table.place, classes, numbers_are_ids=True, tags_advice=advice)
    return ids, field, (ids < 0) & (np.array(cells) != "-1")


def _flagged(table: TextTable, row: int, titles: list[str], cells: Sequence[str]) -> list[str]:
    """The titles of the columns in which a row has a 1."""
    try:
        return [title for title, cell in zip(titles, cells, strict=True) if FLAGS[cell.lower()]]
    except KeyError as error:
        raise table.place(row).error(f"{error} is not 0 or 1. Correct it.") from None


def _multi_hot(
    table: TextTable, lists: list[list[str]], rows: list[int], classes: Sequence[str] | None
) -> _Read:
    """Every row of the table gets the tags of all the rows that name its image."""
    tags = [tag for some in lists for tag in some]
    if not (tags or classes):
        raise table.place(0).error("no row has a tag. Choose another column, as in columns=(0, 2).")
    owners = np.arange(len(lists)).repeat([*map(len, lists)])
    are_ids = all(re.fullmatch(r"0|[1-9][0-9]{0,4}", tag) for tag in set(tags))
    ids, field = as_classes(
        tags, lambda i: table.place(owners[i]), classes, numbers_are_ids=are_ids
    )
    labels = np.zeros((max(rows) + 1, len(field.names or ())), np.float32)
    labels[np.take(rows, owners), ids] = 1
    # Not of kind "label", which would say that its values are class ids.
    field = Field(labels.shape[1:], np.float32, names=field.names, kind="tensor")
    return labels[rows], field, [False] * len(rows)


def split_tags(cells: Sequence[str]) -> list[list[str]]:
    """Lists written with bars, semicolons, commas or else spaces, or as Python prints them."""
    text = "".join(cells)
    mark = next((mark for mark in "|;," if mark in text), None)

    def split(cell: str) -> list[str]:
        if BRACKETED.fullmatch(cell):
            cell = cell[1:-1]
            if re.match("['\"]", cell):
                return [tag[1:-1] for tag in re.findall(r"""'[^']*'|"[^"]*["]""", cell)]
        return [tag.strip() for tag in cell.split(mark) if tag.strip()]

    return [*map(split, cells)]
