"""Hive's `key=value` folders as fields."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._core.classes import as_classes
from jaxdata._core.errors import Location
from jaxdata._core.fields import Batch, Field
from jaxdata._core.rows import Rows
from jaxdata._core.source import Source
from jaxdata._core.view import View
from jaxdata._core.wrapper import Maker
from jaxdata._io.paths import Files
from jaxdata._io.shards import Shards

_NULL = "__HIVE_DEFAULT_PARTITION__"


class Partitioned(Maker):
    """A source beside fields that have one value for each of its files.

    Attributes:
        partitions: Those values, by field.
    """

    known_by = "partitions"

    def __init__(
        self, source: Source, shards: Shards, found: Files, declared: dict[str, Field | None]
    ) -> None:
        super().__init__(View.of(source))
        self._shards, self.spec, self.partitions = shards, dict(source.spec), {}
        for key, field in declared.items():
            self.partitions[key], self.spec[key] = _column(found, key, field)
        self.made_from = dict.fromkeys(declared)

    def original(self, rows: Rows) -> tuple[Source, Rows]:
        # Views of the files' own fields keep the fingerprint that they have without the folders.
        return self.view.source.original(rows)

    def make(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        shards = self._shards.shard_of(rows)
        return {name: self.partitions[name][shards] for name in fields}


def _column(found: Files, key: str, field: Field | None) -> tuple[np.ndarray, Field]:
    """Each file's value of a key, typed as declared or else as all the values allow."""
    texts = [partition.get(key, _NULL) for partition in found.partitions]
    field = field or _infer(texts)
    places = [Location.of(version.path) for version in found.versions]
    if field.kind == "label":
        labels = ["" if text == _NULL else text for text in texts]
        return as_classes(labels, places.__getitem__, field.names, numbers_are_ids=True)
    values = np.empty(len(texts), field.dtype)
    for i, text in enumerate(texts):
        try:
            values[i] = _parse(text, field)
        except (ValueError, OverflowError):
            raise places[i].error(
                f"its folder's {key}={text} can't be read as {field}. "
                f"To read it as text, pass spec={{{key!r}: 'str'}}."
            ) from None
    return values, field


def _infer(texts: list[str]) -> Field:
    """The type in which each value is written just so; else text, which keeps 007 and 3.10."""
    known = set(texts) - {_NULL}
    for dtype in (np.float64,) if _NULL in texts else (np.bool_, np.int64, np.float64):
        field = Field((), dtype)
        with contextlib.suppress(ValueError, OverflowError):
            if all(str(dtype(_parse(t, field))).lower() in (t.lower(), f"{t}.0") for t in known):
                return field
    return Field((), str)


def _parse(text: str, field: Field) -> Any:
    if text != _NULL:
        return json.loads(text.lower()) if field.dtype == bool else text  # NumPy parses the rest
    if field.default is not None:
        return field.default
    return "nan" if field.dtype.kind == "f" else ""
