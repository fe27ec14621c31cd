"""The label of each file in a folder: from a table, a mapping or its subfolder."""

import os
import re
from collections.abc import Mapping, Sequence, Set
from typing import Any, Literal

from jaxdata._core.classes import as_classes
from jaxdata._core.errors import StrPath, listing, one_of
from jaxdata._io import files
from jaxdata._io.names import SPLIT, SplitsError, passed_over
from jaxdata._sources.image_folder.folder import Folder, Labelled, LabelOptions, composed

#: The types of the arguments `labels` and `columns`.
Labels = StrPath | Mapping[Any, Any] | Literal[False] | None
Columns = tuple[str | int, str | int | Sequence[str | int]] | None

_TABLE = re.compile(r"(?i)(?!metadata\.)[^/]*\.[ct]sv")


def find_labels(
    folder: Folder, labels: Labels, classes: Any, columns: Columns, unlabelled: str, label_type: str
) -> Labelled:
    """The files and their labels. `from_images` describes the arguments."""
    one_of("unlabelled", unlabelled, ("error", "drop"))
    one_of("label_type", label_type, ("class", "multi", "number"))
    how = LabelOptions(_class_names(classes), _columns(columns), label_type, unlabelled == "drop")
    found = _from_argument(folder, labels, how) or Labelled(folder.names)
    if how.classes and (label_type == "number" or not found.field):
        raise ValueError(
            f"The {folder.noun}s in {folder.root} have no class labels. Pass classes=None."
        )
    # A glob or a list may join splits, as long as they don't become its classes.
    if not (labels or how.classes) and (found.field or not folder.chosen):
        _check_one_split(folder.root, found.names)
    return found


def _class_names(classes: Any) -> list[str] | None:
    if classes is None:
        return None
    if isinstance(classes, str | Set | Mapping | int):
        raise TypeError(f"classes must be a list of names in order of id, got {classes!r:.80}.")
    names = [composed(str(name)) for name in classes]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"classes must name each class once, got {listing(names)}.")
    return names


def _columns(columns: Any) -> list[str | int]:
    if columns is None:
        return []
    if isinstance(columns, str) or len(columns) != 2:
        raise ValueError(f"columns must be a (file name, label) pair, got {columns!r}.")
    key, label = columns
    return [key, label] if isinstance(label, str | int) else [key, *label]


def _check_one_split(root: str, names: list[str]) -> None:
    folders = sorted({name.partition("/")[0] for name in names})
    splits = {name.lower(): files.join(root, name) for name in filter(SPLIT.fullmatch, folders)}
    if len(splits) > 1:
        error = SplitsError(
            f"The folders in {root} look like splits, which would be read as one. Pass one of "
            f"{listing(splits.values())}; or, if they are classes, classes={folders}.",
            path=root,
        )
        error.splits = dict(splits)
        raise error


def _from_argument(folder: Folder, labels: Any, how: LabelOptions) -> Labelled | None:
    """From what `labels` names; by default from the folder's own table, or else its subfolders."""
    metadata = folder.beside("metadata.csv", "metadata.jsonl")
    needs_table = how.columns or how.label_type != "class"
    if labels is None:
        labels = folder.beside("labels.csv") or (metadata if needs_table else None)
    if needs_table and not labels:
        raise ValueError("columns= and label_type= need a table of labels. Pass labels=path.")
    if labels is False:
        return None
    if labels is None and not metadata:
        return _from_subfolders(folder, how.classes)
    from jaxdata._sources.image_folder import label_table  # it brings in Arrow

    if labels is None:
        found = label_table.from_metadata(folder, metadata, how)
        return found or _from_subfolders(folder, how.classes)
    if isinstance(labels, Mapping) and labels:
        return label_table.from_mapping(folder, labels, how)
    if not isinstance(labels, str | os.PathLike):
        raise TypeError(
            "labels must be a table's path, a mapping of file name to class, or False; "
            f"got {labels!r:.80}. To give the order of the classes, use classes=."
        )
    for path in (files.normalize(labels), files.join(folder.root, os.fspath(labels))):
        if files.exists(path) and not files.is_dir(path):
            return label_table.from_table(folder, label_table.read_cells(folder, path, how), how)
    raise FileNotFoundError(f"There is no labels file {files.normalize(labels)}, nor {path}.")


def _from_subfolders(folder: Folder, classes: Sequence[str] | None) -> Labelled | None:
    """Labels from the first folder in each file's path, or None when there are no folders."""
    names = folder.names
    loose = [name for name in names if "/" not in name]
    if loose == names:
        return None
    if loose:
        raise folder.place(loose[0]).error(
            f"there are {folder.noun}s in class folders, but also outside them: "
            f"{listing(loose, 3)}. Move those into a class folder, or pass labels=False."
        )
    # An empty folder is a class too.
    entries = [] if classes else sorted(folder.entries)
    paths = names + [
        name
        for name in entries
        if not passed_over(f"{name}/image") and files.is_dir(files.join(folder.root, name))
    ]
    labels = [composed(path.partition("/")[0]) for path in paths]
    ids, field = as_classes(
        labels, lambda i: folder.place(paths[i]), classes, numbers_are_ids=False
    )
    tables = [*filter(_TABLE.fullmatch, folder.others)]
    if not classes and field.num_classes == 1 and (tables or names[0].count("/") > 1):
        fix = f"labels={tables[0]!r}" if tables else "this folder"
        raise folder.place(labels[0]).error(
            f"all {folder.noun}s fall into one class, this subfolder. For their classes pass "
            f"{fix}; for none pass labels=False; or confirm with classes={labels[:1]}."
        )
    return Labelled(names, ids[: len(names)], field)
