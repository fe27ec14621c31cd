"""The images in a folder, and the ways in which people write their names."""

import functools
import posixpath
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import filterfalse
from typing import NamedTuple

import numpy as np

from jaxdata._core.classes import Place
from jaxdata._core.errors import DataError, Location, listing
from jaxdata._core.fields import Field
from jaxdata._io import files
from jaxdata._io.names import passed_over
from jaxdata._io.paths import Format

SUFFIXES = ".jpg .jpeg .jpe .jfif .png .bmp .gif .webp .tif .tiff .avif .ppm .pgm .pbm .pnm"
FORMAT = Format(tuple(SUFFIXES.split()))

#: One spelling of accents; macOS stores them in file names as separate characters.
composed = functools.partial(unicodedata.normalize, "NFC")


def is_image_name(name: str) -> bool:
    """Whether a name ends as an image's does."""
    return name.lower().endswith(FORMAT.suffixes)


class Labelled(NamedTuple):
    """The images that have a label, by path within the folder, and those labels.

    Where there are no labels, it holds all the images and no field.
    """

    names: list[str]
    labels: np.ndarray = np.empty(0)
    field: Field | None = None


class LabelOptions(NamedTuple):
    """The arguments of `from_images` that say how to read labels."""

    classes: Sequence[str] | None
    #: The file's column and then the label's.
    columns: Sequence[str | int]
    label_type: str
    drop: bool


class Folder:
    """The files below a folder.

    Attributes:
        names: The images, by their paths within the folder and in order.
        others: Its other files, likewise.
    """

    def __init__(self, root: str) -> None:
        if not files.is_dir(root):
            raise FileNotFoundError(f"There is no folder {root}. Pass the folder of the images.")
        found = sorted(filterfalse(passed_over, files.walk(root)), key=composed)
        self.root, self.names = root, [*filter(is_image_name, found)]
        self.others = [*filterfalse(is_image_name, found)]
        if not self.names:
            raise DataError(
                f"{root} has no images: no file ends in {SUFFIXES}. Its other files are "
                f"{listing(self.others, 3)}.",
                path=root,
            )

    def place(self, name: str) -> Location:
        """Where a file or subfolder is."""
        path = files.join(self.root, name)
        return Location(path, path)

    @functools.cached_property
    def _exact(self) -> dict[str, list[int]]:
        return _rows_by_name(map(composed, self.names))

    @functools.cached_property
    def _lenient(self) -> dict[str, list[int]]:
        lower = [composed(name).lower() for name in self.names]
        return _rows_by_name(map(posixpath.basename, lower)) | _rows_by_name(lower)

    def find(self, cell: str) -> list[int]:
        """The rows of the images that a cell can mean: a path or bare name, perhaps a stem."""
        key = posixpath.normpath(composed(cell).replace("\\", "/"))
        # A path may start above the folder, as in "train/001.jpg".
        while key:
            rows = self._exact.get(key) or self._lenient.get(key.lower())
            if rows:
                return rows
            key = key.partition("/")[2]
        return []

    def find_one(self, cell: str, place: Place, entry: int) -> int:
        """The row of the one image that a cell means."""
        rows = self.find(cell)
        if not rows:
            raise place(entry).error(
                f"there is no image {cell!r} in {self.root}. Add the image, or remove its label."
            )
        if rows[1:]:
            raise place(entry).error(
                f"{cell!r} could be {self.names[rows[0]]!r} or {self.names[rows[1]]!r}. "
                "Give the path within the folder, with its extension."
            )
        return rows[0]


def _rows_by_name(names: Iterable[str]) -> dict[str, list[int]]:
    rows: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        for key in (name, name.rpartition(".")[0]):
            rows.setdefault(key, []).append(row)
    return rows
