"""Tar shards as samples: the members whose names share a key."""

import dataclasses
import itertools
import json
import re
from collections.abc import Sequence
from typing import BinaryIO

import google_crc32c
import numpy as np

from jaxdata._core.errors import Location, listing
from jaxdata._core.fields import Batch
from jaxdata._core.source import FileVersion
from jaxdata._io.indexed import IndexedShards
from jaxdata._io.plain import StreamError
from jaxdata._io.shards import FileSource
from jaxdata._sources.webdataset import tar
from jaxdata._sources.webdataset.members import IMAGES

DOTS = "A key ends at the first dot of a name, so keep dots out of keys."
_MAX_EXTENSIONS = 256
# A key and an extension, unless the name is that of a writer's metadata.
_NAME = re.compile(r"(?!__[^/]*__(?:$|/)|__MACOSX/)((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)


def _place(path: str, number: int, key: str) -> Location:
    return Location(f"{path}, sample {number} ({key!r})", path, number)


@dataclasses.dataclass(frozen=True)
class _TarScan:
    """`starts` and `stops` have a line for each sample and a column for each extension.

    Both are 0 for a member that is absent. Members of one key that lie apart are one sample, unless
    an extension comes again, which starts another.
    """

    version: str = "webdataset 2"

    def __call__(self, file: BinaryIO, path: str) -> Batch:
        rows: dict[str, int] = {}
        columns: dict[str, int] = {}
        found: dict[tuple[int, int], tuple[int, int]] = {}
        keys: list[bytes] = []
        key, row, crc = "", 0, 0
        try:
            for info, head in tar.regular_files(file):
                match = _NAME.fullmatch(info.name)
                if not match:
                    continue
                previous, key, extension = key, match[1], match[2].lower()
                column = columns.setdefault(extension, len(columns))
                if key not in rows or (key != previous and (rows[key], column) in found):
                    rows[key] = len(keys)
                    keys.append(key.encode())
                row = rows[key]
                if (row, column) in found:
                    raise StreamError(f"{info.name!r} comes twice. Give each sample its own key.")
                if column == _MAX_EXTENSIONS:
                    raise StreamError(
                        f"the members have over {column} extensions: {listing(columns, 3)}. {DOTS}"
                    )
                found[row, column] = info.offset_data, info.offset_data + info.size
                crc = google_crc32c.extend(crc, f"{key}.{extension}\0{info.size}\0".encode() + head)
        except StreamError as error:
            place = _place(path, row, key) if key else Location.of(path)
            raise place.error(str(error)) from None
        ranges = np.zeros((len(keys), len(columns), 2), np.int64)
        for cell, bounds in found.items():
            ranges[cell] = bounds
        return {
            "starts": ranges[..., 0],
            "stops": ranges[..., 1],
            "extensions": np.frombuffer(json.dumps([*columns]).encode(), np.uint8),
            "keys": np.frombuffer(b"".join(keys), np.uint8),
            "key_edges": np.cumsum([0, *map(len, keys)]),
            "crc": np.array(crc),
        }


class Samples(FileSource):
    """The keys and members of some shards, by row. A subclass decodes them.

    Attributes:
        extensions: The names of the members, in the order in which they first come.
    """

    shards: IndexedShards

    def __init__(self, versions: list[FileVersion]) -> None:
        super().__init__(IndexedShards(versions, _TarScan()))
        self.shards.require_rows("member named like KEY.EXTENSION")
        # The extension of each column of each shard's index.
        self._columns = [json.loads(f.index["extensions"].tobytes()) for f in self.shards.files]
        # Pictures of several formats, of which no sample has two, go by the first of their names.
        pictures = sorted(set(IMAGES).intersection(itertools.chain(*self._columns)))
        if pictures[1:] and np.sum([*map(self.present, pictures)], 0).max() == 1:
            renamed = dict.fromkeys(pictures, pictures[0])
            self._columns = [[renamed.get(each, each) for each in own] for own in self._columns]
        self.extensions = [*dict.fromkeys(itertools.chain(*self._columns))]

    def key(self, row: int) -> str:
        """A row's key."""
        shard, record = self.shards.find(row)
        index = self.shards.files[shard].index
        return index["keys"][slice(*index["key_edges"][record : record + 2])].tobytes().decode()

    def locate(self, row: int) -> Location:
        shard, record = self.shards.find(row)
        return _place(self.shards.versions[shard].path, record, self.key(row))

    def _offsets(
        self, shard: int, name: str, records: slice | np.ndarray, extension: str
    ) -> np.ndarray:
        """The "starts" or "stops" of a member in some samples of a shard."""
        columns = [each == extension for each in self._columns[shard]]
        return self.shards.files[shard].index[name][records][:, columns].max(1, initial=0)

    def present(self, extension: str) -> np.ndarray:
        """For every row, whether it has this member."""
        shards = range(len(self._columns))
        return np.concatenate(
            [self._offsets(i, "stops", slice(None), extension) > 0 for i in shards]
        )

    def ranges(self, rows: np.ndarray, extensions: Sequence[str]) -> np.ndarray:
        """The shards, starts and stops of these members of each row, by extension."""
        found = np.zeros((3, len(extensions), len(rows)), np.int64)
        for shard, positions, records in self.shards.by_file(rows):
            found[0][:, positions] = shard
            for i, extension in enumerate(extensions):
                found[1, i, positions] = self._offsets(shard, "starts", records, extension)
                found[2, i, positions] = self._offsets(shard, "stops", records, extension)
        return found.reshape(3, -1)

    def read_members(
        self, rows: np.ndarray, extensions: Sequence[str]
    ) -> dict[str, list[bytes | None]]:
        """These members of each row, with None for any that it lacks."""
        shards, starts, stops = self.ranges(rows, extensions)
        views = self.shards.read(shards, starts, stops).views()
        found = [bytes(views[i]) if stop else None for i, stop in enumerate(stops)]
        return {each: found[i * len(rows) :][: len(rows)] for i, each in enumerate(extensions)}
