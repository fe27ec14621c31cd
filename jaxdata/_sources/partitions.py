"""Hive's `key=value` folders as fields."""

import json
from collections.abc import Sequence

import numpy as np

from jaxdata._core.errors import Location, unknown
from jaxdata._core.fields import Batch, Field, object_array
from jaxdata._core.rows import Rows
from jaxdata._core.source import STRICT, Decoding, Source
from jaxdata._core.view import View
from jaxdata._core.wrapper import Wrapper
from jaxdata._io.paths import Files
from jaxdata._io.shards import Shards

_NULL = "__HIVE_DEFAULT_PARTITION__"


class Partitioned(Wrapper):
    """A source beside fields that have one value for each of its files.

    Attributes:
        partitions: Those values, by field.
    """

    only_copies = True

    def __init__(
        self, source: Source, shards: Shards, found: Files, declared: dict[str, Field | None]
    ) -> None:
        super().__init__(View.of(source))
        self._shards, self.spec, self.partitions = shards, dict(source.spec), {}
        for key, field in declared.items():
            self.partitions[key], self.spec[key] = _column(found, key, field)

    def changes(self, field: str) -> bool:
        return field in self.partitions

    def input_fields(self, fields: Sequence[str]) -> Sequence[str]:
        return [name for name in fields if name not in self.partitions]

    def original(self, rows: Rows) -> tuple[Source, Rows]:
        # Views of the files' own fields keep the fingerprint that they have without the folders.
        return self.view.source.original(rows)

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        batch = super().read(rows, self.input_fields(fields), decoding)
        shards = self._shards.shard_of(rows)
        return {n: batch[n] if n in batch else self.partitions[n][shards] for n in fields}


def _column(found: Files, key: str, field: Field | None) -> tuple[np.ndarray, Field]:
    """Each file's value of a key, typed as declared or else as all the values allow."""
    texts = [partition.get(key, _NULL) for partition in found.partitions]
    field = field or _infer(texts)
    values = []
    for text, version in zip(texts, found.versions, strict=True):
        try:
            values.append(_parse(text, field))
        except (ValueError, OverflowError) as error:
            raise Location(version.path, version.path).error(
                f"its folder's {key!r} can't be read as {field} ({error}). "
                f"To read it as text, pass spec={{{key!r}: 'str'}}."
            ) from None
    return object_array(values) if field.dtype == object else np.array(values, field.dtype), field


def _infer(texts: list[str]) -> Field:
    """Numbers or booleans if all are written as JSON writes them, so that 007 stays text."""
    try:
        values = np.array([np.nan if t == _NULL else json.loads(t.lower()) for t in texts])
    except ValueError:
        return Field((), str)
    return Field((), values.dtype if values.dtype.kind in "bif" and values.ndim == 1 else str)


def _parse(text: str, field: Field) -> object:
    if text == _NULL:
        if field.default is not None:
            return field.default
        text = "nan" if field.dtype.kind == "f" else ""
    if field.names is not None and not (text.isdigit() and text not in field.names):
        if text not in field.names:
            raise ValueError(unknown("class", text, field.names))
        return field.names.index(text)
    if field.dtype == bool:
        return json.loads(text.lower())
    return text if field.dtype == object else np.array(text).astype(field.dtype)
