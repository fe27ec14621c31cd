"""Shards of Examples as a Source: what TFDS datasets and plain TFRecord files have in common."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxdata._core.errors import DataError
from jaxdata._core.fields import Batch, Size, join
from jaxdata._core.fingerprint import batch_digest, digest
from jaxdata._core.source import STRICT, Decoding
from jaxdata._images.infer import MASK_NAME, MASK_SAMPLE, check_undeclared_mask
from jaxdata._io.checksums import ChecksummedSource, fingerprint_of
from jaxdata._sources.records.containers import Records
from jaxdata._sources.records.example import proto
from jaxdata._sources.records.example.decoding import decode
from jaxdata._sources.records.example.inference import check_known
from jaxdata._sources.records.example.layout import Layout

_RUN_ROWS, _IMAGE_RUN_ROWS = 8192, 256
# Records are read whole, however small the fields that are asked for.
_READ_BYTES = 32 << 20


class ExampleSource(ChecksummedSource):
    """The fields that `layouts` describe, decoded from the records of `shards`."""

    shards: Records
    #: What to do about a record that does not fit. Without it, the error advises on `spec=`.
    advice = "The record does not match the dataset's features; prepare or download it again."
    #: The features that a record may have, unless any may.
    known: set[str] | None = None

    def __init__(
        self,
        shards: Records,
        layouts: Mapping[str, Layout],
        image_size: Size | None = None,
    ) -> None:
        super().__init__(shards)
        self._layouts, self._image_size = layouts, image_size
        self.spec = {name: layout.field(image_size) for name, layout in layouts.items()}
        self._dtypes = {layout.values_key: layout.item.dtype for layout in layouts.values()}
        self._defaults = {
            name: batch_digest({"": np.asarray(layout.item.default)})
            for name, layout in layouts.items()
            if layout.item.default is not None
        }
        self.decoding = [{name: it.to_json() for name, it in layouts.items()}, self._defaults]
        record_bytes = sum(version.size for version in shards.versions) // max(len(shards), 1)
        self._rows_at_once = max(1, _READ_BYTES // max(record_bytes, 1))
        # Images cost far more than a read does, and short runs spread them over the threads.
        has_images = any(layout.encoding == "image" for layout in layouts.values())
        run = _IMAGE_RUN_ROWS if has_images else _RUN_ROWS
        self.preferred_read_rows = min(self._rows_at_once, run)

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(fingerprint_of(self.shards), self._defaults)

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        return join([self._read(rows[part], fields, decoding) for part in self._parts(rows)])

    def read_spans(
        self, rows: np.ndarray, fields: Sequence[str], starts: np.ndarray, stops: np.ndarray
    ) -> Batch:
        whole = super().read_spans
        return join([whole(rows[at], fields, starts[at], stops[at]) for at in self._parts(rows)])

    def _parts(self, rows: np.ndarray) -> list[slice]:
        """Parts that are small enough to hold, or one empty part."""
        step = self._rows_at_once
        return [slice(at, at + step) for at in range(0, max(len(rows), 1), step)]

    def _read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding) -> Batch:
        locate = self.locator(rows)
        keys = [key for name in fields for key in self._layouts[name].keys]
        try:
            records = self.shards.read_rows(rows)
            columns, names = proto.parse(records, keys, self._dtypes)
            if self.known is not None and not names <= self.known:
                check_known(records, self.known)
            return {
                name: decode(
                    self._layouts[name],
                    columns,
                    image_size=self._image_size,
                    decoding=decoding,
                    locate=locate,
                    borrowed=name in decoding.borrowed,
                )
                for name in fields
            }
        except proto.RecordError as error:
            raise locate(error.index).error(f"{error}. {self.advice or error.advice}") from None

    def prefetch(self, rows: np.ndarray, fields: Sequence[str]) -> object:
        return self.shards.prefetch_rows(rows)

    def check_masks(self, fields: Iterable[str], fix: str = "") -> None:
        """Refuse any of these fields that seems to be a mask, and would lose its ids as a picture.

        `fix` is advice in place of `spec=`; "{name}" in it stands for the field.
        """
        resized = self._image_size is not None
        for name in fields:
            layout = self._layouts[name]
            is_picture = layout.encoding == "image" and not layout.holds_ids
            if is_picture and layout.item.dtype.kind != "f" and (resized or MASK_NAME.search(name)):
                try:
                    records = self.shards.read_rows(np.arange(min(len(self), MASK_SAMPLE)))
                    (files,) = proto.parse(records, [layout.values_key])[0].values()
                except (DataError, proto.RecordError):
                    return  # the read that needs these records reports it
                sample, advice = files.values.tolist(), fix.replace("{name}", name)
                check_undeclared_mask(name, sample, layout.field(), resized=resized, fix=advice)
