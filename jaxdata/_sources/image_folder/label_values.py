"""The cells of a label table as class ids, multi-hot vectors or numbers."""

import itertools
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from jaxdata._core.classes import MISSING, as_classes
from jaxdata._core.errors import DataError, listing
from jaxdata._core.fields import Field
from jaxdata._sources.csv.numbers import find_marks, read_numbers
from jaxdata._sources.csv.text_table import TextTable
from jaxdata._sources.image_folder.folder import Folder, Labelled, LabelOptions, composed

#: A cell of a one-hot or multi-hot column, and one that is set.
FLAG, _ONE = re.compile("(?i)[01]([.,]0)?|false|true"), re.compile("(?i)1([.,]0)?|true")
#: A list as Python prints it.
_BRACKETED = re.compile(r"\[.*\]|\(.*\)|\{.*\}")


def label_files(
    folder: Folder, keys: list[str], table: TextTable, options: LabelOptions
) -> Labelled:
    """Give each file its label, or raise for whatever doesn't pair up.

    Args:
        folder: The files.
        keys: The file name in each row of the table.
        table: Only the label's column, or one column for each class or target.
        options: How to read it.
    """
    rows = [folder.find_one(key, table.place, i) for i, key in enumerate(keys)]
    _split_vectors(table, options)
    columns = [[*map(composed, column.to_pylist())] for column in table.columns]
    cells = columns[0]
    if options.label_type == "number":
        labels, field, absent = _numbers(table, columns)
    else:
        labels, field, absent = _classes_or_tags(table, columns, rows, options)
    chosen: dict[int, int] = {}
    for i, row in enumerate(rows):
        if row == len(folder.names):  # a glob or a list left the file out
            continue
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
                f"{table.place(first)}. Keep one label per file, or for several tags pass "
                "label_type='multi'."
            )
    missing = [name for row, name in enumerate(folder.names) if row not in chosen]
    if not chosen or (missing and not options.drop):
        raise DataError(
            f"{table.path} has no label for {listing(missing, 5)} in {folder.root}. Label each "
            "file, or to leave some out pass unlabelled='drop'.",
            path=folder.root,
        )
    kept = sorted(chosen.values(), key=rows.__getitem__)
    return Labelled([folder.names[rows[i]] for i in kept], labels[kept], field)


def _split_vectors(table: TextTable, options: LabelOptions) -> None:
    """Make a column of each item, if the labels are lists of numbers or multi-hot vectors."""
    cells = table.columns[0].to_pylist()
    if options.label_type == "class" or not any(map(_BRACKETED.fullmatch, cells)):
        return
    lists = split_tags(cells)
    width = max(map(len, lists))
    uneven = [i for i, each in enumerate(lists) if len(each) != width]
    is_flags = width > 1 and all(map(FLAG.fullmatch, itertools.chain(*lists)))
    if options.label_type == "multi" and (uneven or not is_flags):
        return
    if uneven:
        raise ValueError(f"{table.place(uneven[0])} must hold {width} numbers like the others.")
    named = options.classes or ()
    table.names = [*map(str, named if len(named) == width else range(width))]
    table.columns = [*map(pa.array, zip(*lists, strict=True))]


#: The label in each row of a table, their field, and which rows have none.
_Read = tuple[np.ndarray, Field, Sequence[bool] | np.ndarray]


def _numbers(table: TextTable, columns: list[list[str]]) -> _Read:
    texts = map(pa.chunked_array, table.columns)
    numbers = [read_numbers(each, find_marks([each], table.delimiter))[1] for each in texts]
    values = np.stack(numbers, 1, dtype=float)
    for i, column in np.argwhere(~np.isfinite(values)):
        if columns[column][i].lower() not in MISSING:
            raise table.place(i).error(
                f"the label {columns[column][i]!r} is no finite number, or has two readings. "
                "Correct it; if it is a class, pass label_type='class' and list all in classes=."
            )
    labels = values if columns[1:] else values[:, 0]
    return labels, Field(labels.shape[1:], np.float64), np.isnan(values).any(1)


def _classes_or_tags(
    table: TextTable, columns: list[list[str]], rows: list[int], options: LabelOptions
) -> _Read:
    cells, classes, lists = columns[0], options.classes, None
    if columns[1:]:
        classes, lists = classes or table.names, _flagged(table, columns)
    if options.label_type == "multi":
        return _multi_hot(table, lists or split_tags(cells), rows, classes)
    if lists:
        cells = [*map("".join, lists)]
        for i, tags in enumerate(lists):
            if tags[1:]:
                raise table.place(i).error(
                    f"it is in several classes, {listing(tags)}. Pass label_type='multi', or "
                    f"name one column, as in columns={0, tags[0]}."
                )
    elif any(re.fullmatch(r"-?\d+,\d+", cell) for cell in set(cells) - set(classes or ())):
        cells = [*map(str, _numbers(table, columns)[0])]  # with decimal commas, as in 10,0
    ids, field = as_classes(
        cells, table.place, classes, numbers_are_ids=True, tags_advice="pass label_type='multi'"
    )
    return ids, field, (ids < 0) & (np.array(cells) != "-1")


def _flagged(table: TextTable, columns: list[list[str]]) -> list[list[str]]:
    """For each row, the names of the columns in which it has a 1."""
    lists: list[list[str]] = [[] for _ in table.lines]
    for name, cells in zip(table.names, columns, strict=True):
        for i, cell in enumerate(cells):
            if _ONE.fullmatch(cell):
                lists[i].append(name)
            elif not FLAG.fullmatch(cell):
                raise table.place(i).error(
                    f"{cell!r} in column {name!r} is not 0 or 1. Correct it."
                )
    return lists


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
    text = re.sub(r"""\[['"].*""", "", "\n".join(cells))  # quoted lists need no mark
    mark = next((mark for mark in "|;," if mark in text), None)

    def split(cell: str) -> list[str]:
        if _BRACKETED.fullmatch(cell):
            cell = cell[1:-1]
            if re.match("['\"]", cell):
                return [tag[1:-1] for tag in re.findall(r"""'[^']*'|"[^"]*["]""", cell)]
        return [tag.strip() for tag in cell.split(mark) if tag.strip()]

    return [*map(split, cells)]
