"""Shards of Examples as a Source: what TFDS datasets and plain TFRecord files have in common."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import Location
from jaxdata._core.fields import Batch, collate, object_array
from jaxdata._core.fingerprint import batch_digest, digest
from jaxdata._core.source import STRICT, Checksums, Decoding, Source
from jaxdata._sources.records.checksums import checksums_of
from jaxdata._sources.records.example import proto
from jaxdata._sources.records.example.decoding import decode
from jaxdata._sources.records.example.layout import Layout
from jaxdata._sources.records.example.spans import decode_lengths, decode_spans
from jaxdata._sources.records.shards import Shards

_RUN_ROWS = 8192
# Records are read whole, however small the fields that are asked for.
_READ_BYTES = 32 << 20


class ExampleSource(Source):
    """The fields that `layouts` describe, decoded from the records of `shards`."""

    cacheable = True

    def __init__(
        self,
        shards: Shards,
        layouts: Mapping[str, Layout],
        image_size: tuple[int, int] | None = None,
    ) -> None:
        self._shards, self._layouts, self._image_size = shards, dict(layouts), image_size
        self.spec = {name: layout.field(image_size) for name, layout in layouts.items()}
        self._dtypes = _number_dtypes(layouts.values())
        self.file_versions, self.remote = shards.file_versions, shards.remote
        record_bytes = sum(file_version.size for file_version in self.file_versions) // max(
            len(shards), 1
        )
        self._rows_at_once = max(1, _READ_BYTES // max(record_bytes, 1))
        # Images cost far more than a read does, and short runs spread them over the threads.
        has_images = any(layout.encoding == "image" for layout in layouts.values())
        self.preferred_read_rows = min(self._rows_at_once, 256 if has_images else _RUN_ROWS)

    def __len__(self) -> int:
        return len(self._shards)

    @property
    def decoding(self) -> dict[str, list]:
        """What decides the rows besides the files, as JSON."""
        return {
            name: [layout.to_json(), _default_digest(layout)]
            for name, layout in self._layouts.items()
        }

    @functools.cached_property
    def fingerprint(self) -> str:
        defaults = {name: _default_digest(layout) for name, layout in self._layouts.items()}
        return digest(self._shards.fingerprint, {name: d for name, d in defaults.items() if d})

    @functools.cached_property
    def checksums(self) -> frozenset[Checksums]:
        return frozenset([checksums_of(self.file_versions)])

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        if not len(rows):
            return {name: collate([], self.spec[name]) for name in fields}
        whole = functools.partial(decode, image_size=self._image_size, decoding=decoding)
        return _joined([self._read(rows[part], fields, whole) for part in self._parts(rows)])

    def lengths(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        layouts = [self._layouts[name] for name in fields]
        # The first axis of a single image is the resized one.
        if not len(rows) or any(it.resizes(self._image_size) and not it.lengths for it in layouts):
            return super().lengths(rows, fields)
        return _joined([self._read(rows[p], fields, decode_lengths) for p in self._parts(rows)])

    def read_spans(
        self, rows: np.ndarray, fields: Sequence[str], starts: np.ndarray, stops: np.ndarray
    ) -> Batch:
        if not len(rows):
            return super().read_spans(rows, fields, starts, stops)
        batches = []
        for part in self._parts(rows):
            needed, which = np.unique(rows[part], return_inverse=True)
            spans = which, starts[part], stops[part]
            cut = functools.partial(decode_spans, spans=spans, image_size=self._image_size)
            batches.append(self._read(needed, fields, cut))
        return _joined(batches)

    def _parts(self, rows: np.ndarray) -> list[slice]:
        return [slice(i, i + self._rows_at_once) for i in range(0, len(rows), self._rows_at_once)]

    def _read(self, rows: np.ndarray, fields: Sequence[str], decoder: Callable[..., Any]) -> Batch:
        def locate(index: int) -> Location:
            return self.locate(int(rows[index]))

        keys = [key for name in fields for key in self._layouts[name].keys]
        try:
            columns, names = proto.parse(self._shards.read(rows), keys, self._dtypes)
            self._notice(names, columns)
            return {name: decoder(self._layouts[name], columns, locate=locate) for name in fields}
        except proto.RecordError as error:
            raise locate(error.index).error(f"{error}. {self._advice(error)}") from None

    def _notice(self, names: set[str], columns: Mapping[proto.Key, proto.Column]) -> None:
        """Told of the features that were seen in a read, and of those about to be decoded."""

    def _advice(self, error: proto.RecordError) -> str:
        return "The record does not match the dataset's features; prepare or download it again."

    def prefetch(self, rows: np.ndarray, fields: Sequence[str]) -> object:
        return self._shards.prefetch(rows)

    def locate(self, row: int) -> Location:
        return self._shards.locate(row)


def _number_dtypes(layouts: Iterable[Layout]) -> dict[proto.Key, np.dtype]:
    return {it.values_key: it.item.dtype for it in layouts if it.values_key.kind != "bytes_list"}


def _default_digest(layout: Layout) -> str | None:
    default = layout.item.default
    return None if default is None else batch_digest({"": np.asarray(default)})


def _joined(parts: list[Batch]) -> Batch:
    return {name: _concatenate([part[name] for part in parts]) for name in parts[0]}


def _concatenate(parts: list[np.ndarray]) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    if len({part.ndim for part in parts}) > 1:  # a loose read met an image of another size
        return object_array([value for part in parts for value in part])
    return np.concatenate(parts)
