"""Folders of image files."""

import os
import re
from collections.abc import Mapping, Sequence, Set
from typing import Any, Literal

from jaxdata._core.classes import as_classes
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import listing, one_of
from jaxdata._core.fields import Field
from jaxdata._core.fingerprint import array_digest, evenly_spaced
from jaxdata._images.infer import MASK_SAMPLE, check_undeclared_mask
from jaxdata._io import files
from jaxdata._io.names import SPLIT, SplitsError, passed_over
from jaxdata._sources.image_folder.folder import (
    FORMAT,
    Folder,
    Labelled,
    LabelOptions,
    composed,
)
from jaxdata._sources.image_folder.source import ImageSource
from jaxdata._sources.options import ReadOptions

__all__ = ["FORMAT", "from_images"]

# A picture of another format, or one whose ending was spoilt or lost in downloading.
_PICTURE = re.compile(
    r"(?i).*(\.(hei[cf]|jxl|jp2|j2k|dcm|exr|hdr|psd|tga|pcx|ico|pam|pfm|dng|cr[23]|nef|arw|raf"
    r"|(jpe?g|png)[^./]+)|/[^./]*\d[^./]*)"
)
_TABLE = re.compile(r"(?i)(?!metadata\.)[^/]*\.[ct]sv")
_DECLARE_MASK = 'Pass kind="mask", channels={channels}; or kind="image" if they are pictures.'

_Labels = str | os.PathLike[str] | Mapping[Any, Any] | Literal[False] | None


def from_images(
    folder: str | os.PathLike[str],
    *,
    labels: _Labels = None,
    classes: Sequence[str] | None = None,
    columns: tuple[str | int, str | int | Sequence[str | int]] | None = None,
    unlabelled: Literal["error", "drop"] = "error",
    label_type: Literal["class", "multi", "number"] = "class",
    channels: int = 3,
    dtype: Any = "uint8",
    kind: Literal["image", "mask"] | None = None,
    skip_unreadable: bool = False,
    **read: Any,
) -> Dataset:
    """The images under a folder, in order of path, as the fields `image`, `label` and `file`.

    Images are turned upright by their EXIF orientation.

    Args:
        folder: Searched at every depth. Hidden files and system clutter are passed over.
        labels: A CSV or .jsonl file of file names and labels, a mapping of the same, or False for
            none. By default the folder's labels.csv, else a metadata.csv or metadata.jsonl
            with a label column, else its subfolders' names, else none. File names may lack their
            extension.
        classes: Class names in order of id. By default they are sorted: by value if all are
            whole numbers, else by code point. In a CSV file or a mapping, whole numbers from 0
            are the ids themselves.
        columns: The CSV file's (file name, label) columns, where they can't be told. The label
            may be a list of columns.
        unlabelled: "drop" leaves out the images to which the table or mapping gives no label.
        label_type: "class" is a class id, also from one-hot columns; "multi" a multi-hot vector,
            from lists of tags or columns of 0 and 1; "number" a float.
        channels: 3 for RGB, 1 for grey or 4 for RGBA, whatever each file holds.
        dtype: uint8, or uint16 to keep 16-bit files whole. Others, such as int32 and float32 for
            such TIFFs, give the values as they are stored.
        kind: "mask", with `channels=1`, for files of class ids, which are then never scaled or
            blended. By default they are images, but files that seem to be masks raise where
            their ids would change.
        skip_unreadable: Leave out pictures whose names end otherwise than those that are read,
            such as .heic. By default they raise.
        **read: `fields`, `image_size`, `fast_decode` and `cache`, as for `load`.

    Example:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> for name in ["cat", "dog"]:
        ...     Path("pets", name).mkdir(parents=True)
        ...     Image.new("RGB", (80, 60), "orange").save(f"pets/{name}/1.jpg")
        >>> pets = jd.from_images("pets", image_size=32)
        >>> pets.spec["label"].names, pets[0]["image"].shape
        (('cat', 'dog'), (32, 32, 3))
    """
    options = ReadOptions.of(read)
    one_of("channels", channels, (1, 3, 4))
    one_of("kind", kind, (None, "image", "mask"))
    one_of("unlabelled", unlabelled, ("error", "drop"))
    one_of("label_type", label_type, ("class", "multi", "number"))
    how = LabelOptions(_class_names(classes), _columns(columns), label_type, unlabelled == "drop")
    images = Folder(files.normalize(folder))
    if not skip_unreadable and (lost := [*filter(_PICTURE.fullmatch, images.others)]):
        raise images.place(lost[0]).error(
            f"pictures of these names can't be read: {listing(lost, 5)}. Convert or rename them "
            "to .jpg or .png, or pass skip_unreadable=True to leave them out."
        )
    found = _find_labels(images, labels, how) or Labelled(images.names)
    if how.classes and (label_type == "number" or not found.field):
        raise ValueError(f"The images in {images.root} have no class labels. Pass classes=None.")
    if not (labels or how.classes):
        _check_one_split(images.root, found.names)
    field = Field((None, None, channels), dtype, kind=kind or "image")
    source = ImageSource(images.root, found, field, options.image_size)
    title = os.path.basename(images.root)
    if not kind and "image" in (options.fields or source.spec):
        sample = map(source.read_file, evenly_spaced(len(source), MASK_SAMPLE))
        resized = bool(options.image_size)
        check_undeclared_mask(title, sample, field, resized=resized, fix=_DECLARE_MASK)
    return options.dataset(source, title, array_digest(found.labels))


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


def _find_labels(folder: Folder, labels: Any, how: LabelOptions) -> Labelled | None:
    """From what `labels` names; by default from the folder's own table, or else its subfolders."""
    own = {name.lower(): files.join(folder.root, name) for name in folder.others}
    metadata = own.get("metadata.csv") or own.get("metadata.jsonl")
    needs_table = how.columns or how.label_type != "class"
    if labels is None:
        labels = own.get("labels.csv") or (metadata if needs_table else None)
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
            return label_table.from_table(folder, path, how)
    raise FileNotFoundError(f"There is no labels file {files.normalize(labels)}, nor {path}.")


def _from_subfolders(folder: Folder, classes: Sequence[str] | None) -> Labelled | None:
    """Labels from the first folder in each image's path, or None when there are no folders."""
    names = folder.names
    loose = [name for name in names if "/" not in name]
    if loose == names:
        return None
    if loose:
        raise folder.place(loose[0]).error(
            f"there are images in class folders, but also outside them: {listing(loose, 3)}. "
            "Move those into a class folder, or pass labels=False for no labels."
        )
    # An empty folder is a class too.
    entries = [] if classes else files.list_dir(folder.root)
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
            f"all images fall into one class, this subfolder. For their classes pass {fix}; for "
            f"none pass labels=False; or confirm with classes={labels[:1]}."
        )
    return Labelled(names, ids[: len(names)], field)
