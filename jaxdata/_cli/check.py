"""Checking the frames of a TFRecord file that has no usable schema."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxdata._core.errors import DataError, Location
from jaxdata._core.fields import Batch, Field
from jaxdata._core.source import STRICT, Decoding, Source
from jaxdata._core.transforms.drop_damaged import Check, Damage
from jaxdata._core.view import View


class _Frames(Source):
    """The records of one TFRecord file, read only for their checksums."""

    def __init__(self, path: str) -> None:
        from jaxdata._sources.records.containers import open_records

        self._shards = open_records([path])
        # Reads hold whole records, so a field of their mean size keeps each read small.
        size = self._shards.versions[0].size // max(len(self), 1)
        self.spec = {"frame": Field((size,), np.uint8)}

    def __len__(self) -> int:
        return len(self._shards)

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        self._shards.read_rows(rows)
        return {"frame": np.empty((len(rows), 0), np.uint8)}

    def locate(self, row: int) -> Location:
        return self._shards.locate(row)


def check_file(path: str) -> list[Damage]:
    """The records of a TFRecord file that fail their checksums. This needs no schema."""
    try:
        check = Check(View.of(_Frames(path)))
    except DataError as error:
        return [Damage(None, None, path, str(error))]
    collections.deque(check, maxlen=0)
    return [dataclasses.replace(damage, row=None) for damage in check.damage]
