"""Classes by name, and the labels that subfolders give."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdata._core.errors import DataError, Location, listing, log, unknown
from jaxdata._core.fields import Field
from jaxdata._io import files
from jaxdata._sources.csv.class_names import classes_argument, warn_of_lookalikes
from jaxdata._sources.csv.options import Place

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
    ".ppm",
    ".pgm",
    ".pbm",
    ".pnm",
)
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval"}


class Labelled(NamedTuple):
    """The images that have a label, by path within the folder, and those labels."""

    names: list[str]
    labels: np.ndarray
    field: Field


def composed(text: str) -> str:
    """One spelling of accents; macOS stores them in file names as separate characters."""
    return unicodedata.normalize("NFC", text)


def class_order(origin: str, names: set[str], tags_advice: str = "") -> list[str]:
    """By value if every name is a whole number, else by code point."""
    warn_of_lookalikes(origin, names, tags_advice)
    numbers = all(name.removeprefix("-").isdecimal() for name in names)
    return sorted(names, key=lambda name: (int(name) if numbers else 0, name))


def class_ids(labels: Sequence[str], classes: Sequence[str], place: Place) -> np.ndarray:
    """Each label's position in `classes`."""
    ids = {name: i for i, name in enumerate(classes)}
    column = np.array([ids.get(label, -1) for label in labels], np.int64)
    if (column < 0).any():
        row, more = int(column.argmin()), sorted(set(labels) - set(classes))
        raise place(row).error(
            f"{unknown('class', labels[row], classes)} Pass "
            f"{classes_argument([*classes, *more])}, or remove its images."
        )
    return column


def from_subfolders(
    folder: str, names: list[str], subfolders: Sequence[str], classes: Sequence[str] | None
) -> Labelled | None:
    """Labels from the first folder in each image's path, or None when there are no folders."""
    loose = [name for name in names if "/" not in name]
    if len(loose) == len(names):
        return None
    if loose:
        raise DataError(
            f"{folder} has images in class folders, but also outside them: {listing(loose, 3)}. "
            "Move those into a class folder, or pass labels=False for no labels.",
            path=files.join(folder, loose[0]),
        )
    labels = [composed(name.partition("/")[0]) for name in names]
    found = sorted(set(labels))
    if classes is None and all(label.lower() in _SPLITS for label in found):
        raise DataError(
            f"The folders in {folder} look like splits, not classes: {listing(found)}. Pass one "
            f"of them, such as {files.join(folder, found[0])!r}, or confirm with classes={found}.",
            path=folder,
        )
    if classes is None and len(found) == 1:
        _warn_of_one_folder(folder, names)
    classes = classes or class_order(folder, {*labels, *map(composed, subfolders)})

    def place(row: int) -> Location:
        return Location(path := files.join(folder, names[row]), path)

    return Labelled(names, class_ids(labels, classes, place), Field((), np.int64, names=classes))


def _warn_of_one_folder(folder: str, names: Sequence[str]) -> None:
    only = names[0].partition("/")[0]
    tables = [n for n in files.list_dir(folder) if n.lower().endswith((".csv", ".tsv", ".txt"))]
    fixes = []
    if any(name.count("/") > 1 for name in names):
        fixes.append(f"if the class folders are inside it, load {files.join(folder, only)!r}")
    if tables:
        fixes.append(f"if a table has the labels, pass it as in labels={tables[0]!r}")
    fixes.append(f"for no labels pass labels=False, or confirm with classes={[only]}")
    fix = "; ".join(fixes)
    log.warning(
        "%s: all images fall into one class, the subfolder %r. %s.",
        folder,
        only,
        fix[0].upper() + fix[1:],
    )
