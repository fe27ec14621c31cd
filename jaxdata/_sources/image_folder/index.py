"""Pairing the file names that people write with the images in a folder."""

import functools
import posixpath
from collections.abc import Callable, Sequence
from typing import Any

from jaxdata._core.errors import DataError, listing
from jaxdata._sources.csv.options import Place
from jaxdata._sources.image_folder.labels import SUFFIXES, composed


def has_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if has_suffix(name) else name


class ImageIndex:
    """Finds images by the ways in which people write their names."""

    def __init__(self, folder: str, names: Sequence[str]) -> None:
        self.folder, self.names = folder, names
        self._exact = self._table(composed)

    def _table(self, spelling: Callable[[str], str]) -> dict[str, tuple[int, ...]]:
        table: dict[str, tuple[int, ...]] = {}
        for row, name in enumerate(map(spelling, self.names)):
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

    def join(
        self, keys: Sequence[str], values: Sequence[Any], origin: str, place: Place, drop: bool
    ) -> dict[int, int]:
        """The entry that labels each image, or an error for whatever doesn't pair up.

        A value of None is no label. With `drop`, images without one are left out.
        """
        entries: dict[int, int] = {}
        for i, (key, value) in enumerate(zip(keys, values, strict=True)):
            rows = self.find(key)
            if not rows:
                count = sum(not self.find(other) for other in keys)
                raise place(i).error(
                    f"there is no image {key!r} in {self.folder} ({count} of {len(keys)} labels "
                    "have none). Add the image, or remove its label."
                )
            name, earlier = self.names[rows[0]], entries.get(rows[0], i)
            if len(rows) > 1:
                raise place(i).error(
                    f"{key!r} could be {name!r} or {self.names[rows[1]]!r}. "
                    "Give the path within the folder, with its extension."
                )
            if value is None:
                if drop:
                    continue
                raise place(i).error(
                    f"the label of {key!r} is empty. Fill it in, or pass unlabelled='drop'."
                )
            if values[earlier] != value:
                raise place(i).error(
                    f"{name!r} is labelled {value!r}, but {values[earlier]!r} at "
                    f"{place(earlier)}. Keep one label per image, or for several tags pass "
                    "label_type='multi'."
                )
            entries[rows[0]] = i
        missing = [name for row, name in enumerate(self.names) if row not in entries]
        if not entries or (missing and not drop):
            fix = "Label each image" + (", or pass unlabelled='drop'." if entries else ".")
            message = f"{origin} has no label for {listing(missing, 5)} in {self.folder}. {fix}"
            raise DataError(message, path=place(0).path if keys else None)
        return dict(sorted(entries.items()))
