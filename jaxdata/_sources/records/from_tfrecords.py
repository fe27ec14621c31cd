"""TFRecord files of Examples or SequenceExamples, with or without a schema."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import DataError, listing, log, unknown
from jaxdata._core.fields import Field, check_fields
from jaxdata._core.fingerprint import evenly_spaced
from jaxdata._core.workers.threads import concurrently
from jaxdata._io import files
from jaxdata._sources.options import ReadOptions
from jaxdata._sources.records.example import inference
from jaxdata._sources.records.example.decoding import default_value
from jaxdata._sources.records.example.layout import Layout
from jaxdata._sources.records.example.proto import (
    LIST_PREFIX,
    Column,
    Key,
    NotExampleError,
    RecordError,
)
from jaxdata._sources.records.example.shard_metadata import ShardMetadata, ShardName
from jaxdata._sources.records.example_source import ExampleSource
from jaxdata._sources.records.paths import Paths, entries_of, record_paths
from jaxdata._sources.records.shards import Shards, first_record
from jaxdata._sources.records.tfrecord import DAMAGED, place
from jaxdata._sources.records.undeclared_masks import warn_of_masks

__all__ = ["from_tfrecords"]

_SAMPLE_ROWS = 1024
_SAMPLE_BYTES = 16 << 20
# The sample is read in runs, which cost an object store one request each.
_SAMPLE_RUNS = 32
_DECLARE_MASK = 'Pass spec={{{name!r}: {field}}}, or kind="image" there if it is a picture.'
_OTHER_RECORDS = (
    "jaxdata reads only those two; decode other records yourself and use jaxdata.from_generator."
)


def from_tfrecords(
    pattern_or_paths: Paths, *, spec: Mapping[str, Field] | None = None, **read: Any
) -> Dataset:
    """Read TFRecord files of `tf.train.Example` or `SequenceExample`, plain, gzip or zlib.

    Files from `write_tfrecords` describe themselves. For others the fields are inferred from a
    sample: one value is a scalar, a constant length a vector, image bytes an image, and anything
    else has a variable length. Every record that is read is checked against the fields.

    Args:
        pattern_or_paths: A glob, a folder, a file, or a list of these; local, `gs://` or `s3://`.
        spec: Fields to read otherwise than inferred, such as `{"x": Field((28, 28, 1), "uint8")}`
            for a flat list or raw bytes, or `Field((), "int64", default=-1)` for missing values.
        **read: `fields`, `image_size`, `fast_decode` and `cache`, as for `load`.

    Raises:
        DataError: A file is missing or damaged, or does not hold Examples.
    """
    options = ReadOptions.of(read)
    spec = _checked({} if spec is None else spec)
    entries = entries_of(pattern_or_paths)
    paths = record_paths(entries)
    threads = 8 if any(map(files.is_remote, paths)) else 1
    starts = concurrently(_start, paths, threads)
    written = _common(paths, [start.metadata for start in starts])
    shards = Shards(paths, _trusted_counts(paths, starts))
    _check_empty(shards, set(entries))
    source = _RecordSource(shards, written, spec, options.image_size)
    chosen = check_fields(options.fields or source.spec, source.spec)
    declared = {name for name, field in spec.items() if field.kind != "tensor"}
    undeclared = {name: source.layouts[name] for name in chosen if name not in declared}
    warn_of_masks(shards, undeclared, options.image_size is not None, _DECLARE_MASK)
    return options.dataset(source, _title(paths), source.decoding)


def _title(paths: list[str]) -> str:
    name = ShardName.of(paths[0])
    if name and all(path.startswith(f"{name.prefix}-") for path in paths):
        return name.prefix
    return paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"


def _checked(spec: Any) -> dict[str, Field]:
    if not isinstance(spec, Mapping) or not all(isinstance(f, Field) for f in spec.values()):
        raise TypeError(
            'spec maps names to jaxdata.Field, as in {"x": jaxdata.Field((28, 28), "float32")}; '
            f"got {spec!r:.200}."
        )
    for name, field in spec.items():
        try:
            if field.default is not None:
                default_value(field.default, field)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"The default of {name!r}, {field.default!r:.80}, does not fit {field}: {error}."
            ) from None
    return dict(spec)


class _Start(NamedTuple):
    """What the start of a file tells."""

    empty: bool
    metadata: ShardMetadata | None


def _start(path: str) -> _Start:
    payload = first_record(path)
    try:
        return _Start(True, None) if payload is None else _Start(False, ShardMetadata.of(payload))
    except RecordError as error:
        advice = f" {_OTHER_RECORDS}" * isinstance(error, NotExampleError)
        raise place(path, 0, 0).error(f"{error}.{advice}") from None


def _is_in_place(path: str, metadata: ShardMetadata) -> bool:
    """Whether a file is still the shard it was written as; others may be joined or filtered."""
    name = ShardName.of(path)
    return name is not None and (name.shard, name.shards) == (metadata.shard, metadata.shards)


def _trusted_counts(paths: list[str], starts: list[_Start]) -> list[int | None]:
    """The records in each file, where that is known without counting."""
    counts: list[int | None] = [
        metadata.rows if metadata and _is_in_place(path, metadata) else 0 if empty else None
        for path, (empty, metadata) in zip(paths, starts, strict=True)
    ]
    sets = [name and name._replace(shard=0) for name in map(ShardName.of, paths)]
    written = {name for name, count in zip(sets, counts, strict=True) if count}
    for path, name, count in zip(paths, sets, counts, strict=True):
        if count == 0 and name in written:  # write_tfrecords leaves no shard empty
            raise place(path, 0).error(f"the file is empty. {DAMAGED}")
    return counts


def _check_empty(shards: Shards, listed: set[str]) -> None:
    """A download that failed looks like an empty shard. Spark's part files often are empty."""
    empty = [path for path, size, *_ in shards.file_versions if not size]
    for path in empty:
        if ShardName.of(path) and path not in listed:
            raise place(path, 0).error(
                f"the file is empty. {DAMAGED} If it is meant to be empty, pass the shards as a "
                "list, such as sorted(glob.glob(pattern))."
            )
    if not len(shards):
        return
    if doubtful := [path for path in empty if not os.path.basename(path).startswith("part-")]:
        log.warning(
            "No records are read from the empty files %s. If they should hold some, write or "
            "download them again.",
            listing(doubtful, 4),
        )


def _common(paths: list[str], described: list[ShardMetadata | None]) -> ShardMetadata | None:
    """The description that the written files among these share."""
    found = [(path, m) for path, m in zip(paths, described, strict=True) if m is not None]
    if not found:
        return None
    sets: dict[ShardName, tuple[str, str]] = {}
    first_path, first = found[0]
    for path, metadata in found:
        if (name := ShardName.of(path)) and _is_in_place(path, metadata):
            other, fingerprint = sets.setdefault(
                name._replace(shard=0), (path, metadata.fingerprint)
            )
            if fingerprint != metadata.fingerprint:
                raise DataError(
                    f"{other} and {path} were written from different data. "
                    "Write or download the whole set again.",
                    path=path,
                )
        if metadata.layouts is not first.layouts and metadata.layouts != first.layouts:
            names = first.layouts | metadata.layouts
            differing = [n for n in names if first.layouts.get(n) != metadata.layouts.get(n)]
            raise DataError(
                f"{first_path} and {path} differ in the fields {listing(differing)}. "
                "Read them as two datasets.",
                path=path,
            )
    return first


class _RecordSource(ExampleSource):
    """Examples whose fields were written with them, inferred, or given by the user."""

    def __init__(
        self,
        shards: Shards,
        written: ShardMetadata | None,
        spec: Mapping[str, Field],
        image_size: tuple[int, int] | None,
    ) -> None:
        self._shards = shards
        if not len(shards):
            path = shards.file_versions[0].path
            raise DataError(f"{path} holds no records. Write it again.", path=path)
        if written is None:
            layouts = {name: inference.infer(seen) for name, seen in self._seen.items()}
            mixed = [n for n, it in layouts.items() if it.encoding == "image" and not it.lengths]
        else:
            layouts, mixed = dict(written.layouts), list(written.mixed)
        for name, field in spec.items():
            layouts[name] = self._declared(name, field, layouts, written is not None)
        super().__init__(shards, layouts, image_size)
        self.layouts = layouts
        self._mixed = {name for name in mixed if name not in spec and None in self.spec[name].shape}
        self._known = None if written else {k.full_name for it in layouts.values() for k in it.keys}
        self._grey = {
            it.values_key
            for name, it in layouts.items()
            if not written and name not in spec and it.encoding == "image"
            if it.item.shape[-1] in (1, 2)
        }
        vars(self).pop("_seen", None)  # it holds megabytes of sampled values

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_seen", "_sample")}

    @functools.cached_property
    def _record_bytes(self) -> int:
        ends = evenly_spaced(len(self._shards), 2)
        return max(len(self._shards.read(row).views()[0]) for row in ends[:, None])

    def _sampled(self) -> Iterator[memoryview]:
        step = max(_SAMPLE_BYTES // max(self._record_bytes, 1), 1)
        for at in range(0, len(self._sample), step):
            yield from self._shards.read(self._sample[at : at + step]).views()

    @functools.cached_property
    def _sample(self) -> np.ndarray:
        """Runs of rows from the first to the last."""
        length = len(self._shards)
        size = self._record_bytes
        count = min(max(_SAMPLE_BYTES // max(size, 1), 8), _SAMPLE_ROWS)
        if count >= length:
            return np.arange(length)
        run = max(count // _SAMPLE_RUNS, 1)
        return np.unique(evenly_spaced(length - run + 1, count // run)[:, None] + np.arange(run))

    @functools.cached_property
    def _seen(self) -> dict[str, inference.Seen]:
        try:
            return inference.survey(self._sampled())
        except RecordError as error:
            where = self.locate(int(self._sample[error.index]))
            raise where.error(f"{error}. {_OTHER_RECORDS}") from None

    def _declared(
        self, name: str, field: Field, layouts: Mapping[str, Layout], written: bool
    ) -> Layout:
        layout = layouts.get(name)
        if layout is None and field.default is None:
            raise ValueError(
                f"spec: {unknown('feature', name, layouts)} If only a few records have it, "
                "give its Field a default."
            )
        if written and layout is not None:
            stored = layout.field()
            if (field.shape, field.dtype) == (stored.shape, stored.dtype):
                item = dataclasses.replace(field, shape=layout.item.shape)
                if layout.encoding == "image" and field.kind == "tensor":
                    item = dataclasses.replace(item, kind=stored.kind)
                return dataclasses.replace(layout, item=item)
            if name not in self._seen:
                raise ValueError(f"spec gives {name!r} as {field}, but it was written as {stored}.")
        unseen = inference.Seen(name.removeprefix(LIST_PREFIX), name.startswith(LIST_PREFIX))
        return inference.declare(name, field, self._seen.get(name, unseen))

    def check_batchable(self, fields: Sequence[str]) -> None:
        for name in self._mixed.intersection(fields):
            sizes = {header[:2]: index for header, index in self._seen[name].headers().items()}
            odd = [(self.locate(int(self._sample[i])), size) for size, i in sizes.items()][:2]
            shown = " and ".join(f"{where} is {height}x{width}" for where, (height, width) in odd)
            raise DataError(
                f"The images in {name!r} differ in size: {shown}. "
                "Pass image_size=(height, width) to resize them all.",
                path=odd[-1][0].path if odd else None,
                record=odd[-1][0].record if odd else None,
            )

    def _notice(self, names: set[str], columns: Mapping[Key, Column]) -> None:
        for key in self._grey.intersection(columns):
            inference.check_grey(key.name, columns[key])
        if self._known is not None and (new := names - self._known):
            self._known = self._known | new
            warnings.warn(
                f"Some records of {_title([s.path for s in self.file_versions])} hold "
                f"{listing(sorted(new))}, "
                "which the sampled ones lack, so it is not read. To read it, name it in spec= "
                "with a default.",
                stacklevel=2,
            )

    def _advice(self, error: RecordError) -> str:
        if isinstance(error, NotExampleError):
            return "Write the file again without it."
        if isinstance(error, inference.ColourError):
            return 'Choose the channels in spec=, as in Field((None, None, 3), "uint8").'
        return (
            "If the record is right, describe the field in spec=: Field((None,), dtype) lets its "
            "length vary, and Field(shape, dtype, default=...) fills in missing values."
        )
