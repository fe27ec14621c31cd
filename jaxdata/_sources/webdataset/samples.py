"""Tar shards as samples: runs of adjacent members whose names share a key."""

import array
import dataclasses
import json
import re
from collections.abc import Sequence
from typing import BinaryIO

import google_crc32c
import numpy as np

from jaxdata._core.errors import Location, listing
from jaxdata._core.fields import Batch, object_array
from jaxdata._io.indexed import IndexedFile, IndexedFiles, Ranges
from jaxdata._io.plain import StreamError
from jaxdata._sources.webdataset import tar

_MAX_EXTENSIONS = 256
_METADATA = re.compile(r"__[^/]*__($|/)|__MACOSX/")


def _place(path: str, number: int, key: str | None = None) -> Location:
    return Location(f"{path}, sample {number}" + f" ({key!r})" * bool(key), path, number)


@dataclasses.dataclass(frozen=True)
class _Scan:
    """`starts` and `sizes` have a line for each sample and a column for each extension."""

    version: str = "webdataset 1"

    def __call__(self, file: BinaryIO, path: str) -> Batch:
        columns: dict[str, int] = {}
        found, keys, key_starts = array.array("q"), bytearray(), array.array("q")
        last, seen, crc = None, set[str](), 0
        try:
            for member in tar.members(file):
                folder, slash, base = member.name.rpartition("/")
                stem, dot, extension = base.partition(".")
                if not (stem and dot) or _METADATA.match(member.name):
                    continue
                key, extension = folder + slash + stem, extension.lower()
                if key != last:
                    last, seen = key, set()
                    key_starts.append(len(keys))
                    keys += key.encode()
                if extension in seen:
                    raise tar.TarError(
                        f"{member.name!r} comes twice. Give each sample its own key."
                    )
                seen.add(extension)
                if (column := columns.setdefault(extension, len(columns))) == _MAX_EXTENSIONS:
                    raise tar.TarError(
                        f"the members have over {_MAX_EXTENSIONS} extensions: {listing(columns, 3)}"
                        ". A key ends at the first dot of a name, so keep dots out of keys."
                    )
                found.extend((len(key_starts) - 1, column, member.start, member.size))
                named = f"{key}.{extension}\0{member.size}\0".encode()
                crc = google_crc32c.extend(crc, named + member.head)
        except (tar.TarError, StreamError) as error:
            raise _place(path, max(len(key_starts) - 1, 0), last).error(str(error)) from None
        sample, which, start, size = np.array(found, np.int64).reshape(-1, 4).T
        starts = np.full((len(key_starts), len(columns)), -1, np.int64)
        sizes = np.zeros(starts.shape, np.int32)
        starts[sample, which], sizes[sample, which] = start, size
        return {
            "starts": starts,
            "sizes": sizes,
            "extensions": np.frombuffer(json.dumps([*columns]).encode(), np.uint8),
            "keys": np.array(keys, np.uint8),
            "key_edges": np.array([*key_starts, len(keys)], np.int64),
            "crc": np.array(crc),
        }


def _key(file: IndexedFile, number: int) -> str:
    index = file.index
    return index["keys"][slice(*index["key_edges"][number : number + 2])].tobytes().decode()


class Samples:
    """The keys and members of some shards, by row.

    Attributes:
        files: The shards.
        extensions: Those of each shard, in the order of its index's columns.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self.files = IndexedFiles(paths, _Scan())
        self.files.require_rows("member named like KEY.EXTENSION")
        self.extensions: list[list[str]] = [
            json.loads(file.index["extensions"].tobytes()) for file in self.files.files
        ]

    def locate(self, row: int) -> Location:
        """A row's shard, number and key."""
        file, number = self.files.find(row)
        return _place(file.path, number, _key(file, number))

    def keys(self, rows: np.ndarray) -> np.ndarray:
        """The key of each row."""
        return object_array([_key(*self.files.find(row)) for row in rows.tolist()])

    def present(self, extension: str) -> np.ndarray:
        """For every row, whether it has this member."""
        parts = [
            file.index["starts"][:, own.index(extension)] >= 0
            if extension in own
            else np.zeros(len(file.index["starts"]), bool)
            for file, own in zip(self.files.files, self.extensions, strict=True)
        ]
        return np.concatenate(parts)

    def _ranges(self, rows: np.ndarray, extensions: Sequence[str]) -> tuple[list[Ranges], list]:
        """The members that are there, and where each goes in a table of rows by extensions."""
        wanted, cells = [], []
        for shard, positions, numbers in self.files.by_file(rows):
            index, own = self.files.files[shard].index, self.extensions[shard]
            asked = np.array([i for i, each in enumerate(extensions) if each in own], np.int64)
            chosen = numbers[:, None], np.array([own.index(extensions[i]) for i in asked], np.int64)
            starts, sizes = index["starts"][chosen].ravel(), index["sizes"][chosen].ravel()
            order = starts.argsort()[(starts < 0).sum() :]
            wanted.append((shard, starts[order], starts[order] + sizes[order]))
            cells.append((positions[:, None] * len(extensions) + asked).ravel()[order])
        return wanted, cells

    def read(self, rows: np.ndarray, extensions: Sequence[str]) -> dict[str, list[bytes | None]]:
        """These members of each row, with None for any that it lacks."""
        wanted, cells = self._ranges(rows, extensions)
        table = np.full(len(rows) * len(extensions), None, object)
        for at, parts in zip(cells, self.files.read(wanted), strict=True):
            table[at] = object_array(parts)
        return {each: table[i :: len(extensions)].tolist() for i, each in enumerate(extensions)}

    def prefetch(self, rows: np.ndarray, extensions: Sequence[str]) -> object:
        """Fetch remote members in bulk, for as long as the result is kept."""
        return self.files.prefetch(self._ranges(rows, extensions)[0]) if self.files.remote else None
