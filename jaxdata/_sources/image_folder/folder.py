"""The files that are a dataset's rows, and the ways in which people write their names."""

import functools
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import filterfalse
from typing import NamedTuple

import numpy as np

from jaxdata._core.errors import DataError, Locate, Location, listing
from jaxdata._core.fields import Field
from jaxdata._io import files
from jaxdata._io.names import DOCUMENTS, passed_over, suffix
from jaxdata._io.paths import Format, Paths, find_files
from jaxdata._io.url import is_http

#: One spelling of accents; macOS stores them in file names as separate characters.
composed = functools.partial(unicodedata.normalize, "NFC")


class Labelled(NamedTuple):
    """The files that have a label, by path within the folder, and those labels.

    Where there are no labels, it holds all the files and no field.
    """

    names: list[str]
    labels: np.ndarray = np.empty(0)
    field: Field | None = None
    #: The columns of a table that gave the labels.
    columns: Sequence[str] = ()


class LabelOptions(NamedTuple):
    """The arguments of `from_images` that say how to read labels."""

    classes: Sequence[str] | None
    #: The file's column and then the label's.
    columns: Sequence[str | int]
    label_type: str
    drop: bool


class Folder:
    """The files below a folder, or those of a glob or a list below the folder that they share.

    Args:
        given: A loader's first argument.
        suffixes: The endings of the files to read.
        noun: What each holds, for messages.
        unread: A pattern for the endings of such files that can't be read. They raise.

    Attributes:
        names: The files, by their paths within the folder and in order.
        others: Its other files, likewise.
        chosen: For a glob or a list, the path of each name.
    """

    def __init__(
        self, given: Paths, suffixes: tuple[str, ...], noun: str, unread: str = ""
    ) -> None:
        self.suffixes, self.noun, self.chosen = suffixes, noun, {}
        root = self.root = files.normalize(given) if isinstance(given, str | os.PathLike) else ""
        if root and files.is_dir(root):
            found = sorted(filterfalse(passed_over, files.walk(root)), key=composed)
            self.names = [*filter(self.has_suffix, found)]
            self.others = [*filterfalse(self.has_suffix, found)]
        elif root and not re.search(r"[*?[{]|\.\w+$", root):
            raise FileNotFoundError(f"There is no folder {root}. Pass the folder of the {noun}s.")
        else:
            paths = [v.path for v in find_files(given, Format(suffixes, order=composed)).versions]
            root = self.root = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071
            self.names = [path[len(root) + 1 :] for path in paths if suffix(path) not in DOCUMENTS]
            self.chosen = {path[len(root) + 1 :]: path for path in paths}
            self.others, unread = sorted(self.entries), ""
        if not self.names:
            raise DataError(
                f"{root} has no {noun}s: no file ends in {' '.join(suffixes)}. Its other files are "
                f"{listing(self.others, 3)}.",
                path=root,
            )
        # Downloading may spoil an ending, or lose it.
        pattern = rf"(?i).*(\.({unread})|/[^./]*\d[^./]*)"
        if unread and (lost := [name for name in self.others if re.fullmatch(pattern, name)]):
            raise self.place(lost[0]).error(
                f"{noun}s of these names can't be read: {listing(lost, 5)}. Convert or rename them "
                f"to {suffixes[0]}, or pass skip_unreadable=True to leave them out."
            )

    def has_suffix(self, name: str) -> bool:
        """Whether a name ends as those of the files to read do."""
        return name.lower().endswith(self.suffixes)

    @functools.cached_property
    def entries(self) -> set[str]:
        """The files and subfolders at the top. A web server can't list them."""
        return set([] if is_http(self.root) else files.list_dir(self.root or "/"))

    def beside(self, *wanted: str) -> str | None:
        """The path of the first of these other files that is there, in any case."""
        own = {name.lower(): name for name in self.others}
        return next((self.path(own[name]) for name in wanted if name in own), None)

    def path(self, name: str) -> str:
        """That of a file or subfolder."""
        return self.chosen.get(name) or files.join(self.root, name)

    def place(self, name: str) -> Location:
        """Where a file or subfolder is."""
        return Location.of(self.path(name))

    @functools.cached_property
    def _exact(self) -> dict[str, list[int]]:
        return _rows_by_name(map(composed, self.names))

    @functools.cached_property
    def _lenient(self) -> dict[str, list[int]]:
        lower = [composed(name).lower() for name in self.names]
        return _rows_by_name(map(posixpath.basename, lower)) | _rows_by_name(lower)

    def find(self, cell: str) -> list[int]:
        """The rows of the files that a cell can mean: a path or bare name, perhaps a stem."""
        key = whole = posixpath.normpath(composed(cell).replace("\\", "/"))
        # A path may start above the folder, as in "train/001.jpg". But "dog/1.jpg", if it is
        # missing or was not chosen, must not come to mean "cat/1.jpg".
        while key:
            rows = self._exact.get(key) or self._lenient.get(key.lower())
            path = rows and self.chosen.get(self.names[rows[0]])
            if rows and (not path or f"/{whole}" in composed(f"/{path}")):
                return rows
            above, _, key = key.partition("/")
            if key and above in self.entries:
                break
        return []

    def find_one(self, cell: str, place: Locate, entry: int) -> int:
        """The row of the one file that a cell means; past the last, if it was not chosen."""
        rows = self.find(cell)
        if not rows:
            if self.chosen:
                return len(self.names)
            raise place(entry).error(
                f"there is no {self.noun} {cell!r} in {self.root}. Add it, or remove its label."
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
