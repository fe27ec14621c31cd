"""The child's other job: decoding a prepared dataset with TFDS's TensorFlow decoder."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from jaxdata._core.cache.store import StoreWriter
from jaxdata._core.errors import DataError
from jaxdata._core.fields import Batch, Field, Spec, collate, flatten, object_array
from jaxdata._core.source import STRICT, Decoding
from jaxdata._core.view import View
from jaxdata._io import files
from jaxdata._io.access import versions_of
from jaxdata._io.indexed import check_count
from jaxdata._sources.records.containers import ArrayRecords
from jaxdata._sources.records.example_source import ExampleSource
from jaxdata._sources.tfds import internals
from jaxdata._sources.tfds.child.prepare import make_builder
from jaxdata._sources.tfds.folder import AGAIN, CONTAINERS, Prepared


def decode(
    report: Callable[[str], None],
    folder: str,
    split: str,
    target: Path,
    image_size: Any,
    builder: Any,
) -> None:
    """Write a split to the target folder, as a store."""
    prepared = Prepared(folder)
    parse = _features(prepared, builder).deserialize_example
    source = _DecodedByTfds(prepared, split, image_size, parse)
    writer = StoreWriter(target, source.spec)
    for batch in View.of(source).chunks():
        writer.append(batch)
        report(f"{writer.rows:,}/{len(source):,} rows")
    writer.finish(f"{prepared.info.name} {split}, decoded by TFDS")


class _DecodedByTfds(ExampleSource):
    """The features that we can't decode come from `parse`, and the others are read as ever."""

    def __init__(self, prepared: Prepared, split: str, image_size: Any, parse: Callable) -> None:
        if prepared.container in CONTAINERS:
            shards = prepared.shards(split)
        else:
            counts = prepared.shard_files(split)
            shards = _RiegeliRecords(versions_of([*counts]), [*counts.values()])
        super().__init__(shards, prepared.features.layouts, image_size)
        records = tf.data.Dataset.from_tensors(b"")
        self._outputs = records.map(parse).element_spec
        self._deserialize = tf.function(parse, input_signature=[records.element_spec])
        self.spec = spec = dict(sorted({**_spec(self._outputs), **self.spec}.items()))
        for key, reason in prepared.features.foreign.items():
            if reason.endswith("audio"):
                spec[key] = dataclasses.replace(spec[key], kind="audio")

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        batch = super().read(rows, [name for name in fields if name in self._layouts], decoding)
        examples = [*map(self._example, rows.tolist(), self.shards.read_rows(rows).tolist())]
        for name in set(fields) - batch.keys():
            batch[name] = collate([example[name] for example in examples], self.spec[name])
        return batch

    def _example(self, row: int, record: bytes) -> dict[str, Any]:
        try:
            return _to_numpy(self._deserialize(record), self._outputs)
        except tf.errors.OpError as error:
            reason = error.message.split("Detected at node")[-1].strip().splitlines()
            cause = next((line for line in reason[1:] if line[:1].isalpha()), reason[0])
            raise self.locate(row).error(f"TFDS can't decode it ({cause:.300}). {AGAIN}") from None


class _RiegeliRecords(ArrayRecords):
    """The format that ArrayRecord builds on. It has no index, so shards are read whole."""

    def _read(self, shard: int, records: np.ndarray) -> list[bytes]:
        path = self.versions[shard].path
        found = _read_riegeli(path)
        check_count(path, len(found), self.counts[shard])
        return [found[record] for record in records]


@functools.lru_cache(2)
def _read_riegeli(path: str) -> list[bytes]:
    return [*tfds.core.file_adapters.RiegeliFileAdapter.make_tf_data(path).as_numpy_iterator()]


def _features(prepared: Prepared, builder: Any) -> Any:
    """The dataset's features, from classes that are loaded already or belong to TFDS."""

    def registered(name: str) -> type:
        if name not in internals.feature_classes():
            # A dataset of TFDS's catalogue may bring its own feature classes.
            with contextlib.suppress(tfds.core.registered.DatasetNotFoundError):
                tfds.core.registered.imported_builder_cls(prepared.name)
        if name not in internals.feature_classes():
            raise DataError(
                f"{prepared.folder}: features.json names the custom feature {name}, and jaxdata "
                "imports no code that a file names. If you trust it, import its module before "
                "loading; or leave the field out with fields=.",
                path=prepared.folder,
            )
        return internals.feature_classes()[name]

    internals.patch_feature_lookup(registered)
    with tempfile.TemporaryDirectory() as local:
        cls = builder[0] if isinstance(builder, tuple) else builder
        folder = prepared.folder
        if files.is_remote(folder):
            for name in files.list_dir(folder):
                if f".{prepared.container}" not in name:
                    Path(local, name).write_bytes(files.read_bytes(files.join(folder, name)))
            folder = local
        if not (cls and issubclass(cls, tfds.core.GeneratorBasedBuilder)):
            return tfds.features.FeatureConnector.from_config(folder)
        # A custom feature need not be able to restore itself from JSON.
        text = f"{prepared.info.name}:{prepared.info.version}"
        features = make_builder(text, prepared.name, local, builder).info.features
        features.load_metadata(folder, feature_name=None)
        return features


def _spec(outputs: Any, prefix: str = "", lengths: tuple[None, ...] = ()) -> Spec:
    if isinstance(outputs, tf.data.DatasetSpec):
        return _spec(outputs.element_spec, prefix, (*lengths, None))
    if isinstance(outputs, dict):
        groups = [_spec(value, f"{prefix}{key}/", lengths) for key, value in outputs.items()]
        return {name: field for group in groups for name, field in group.items()}
    if outputs.shape.rank is None:
        raise DataError(f"The feature {prefix[:-1]!r} decodes to an unknown rank; set its shape.")
    dtype = bytes if outputs.dtype == tf.string else outputs.dtype.name
    return {prefix[:-1]: Field((*lengths, *outputs.shape.as_list()), dtype)}


def _to_numpy(value: Any, outputs: Any) -> Any:
    """A decoded value as arrays, in a flat dict where it has named parts."""
    if isinstance(outputs, dict):
        return flatten({key: _to_numpy(value[key], outputs[key]) for key in outputs})
    if isinstance(outputs, tf.data.DatasetSpec):
        steps = [_to_numpy(step, outputs.element_spec) for step in value]
        spec = _spec(outputs.element_spec)
        if "" in spec:
            return collate(steps, spec[""])
        return {name: collate([step[name] for step in steps], spec[name]) for name in spec}
    if isinstance(value, tf.RaggedTensor):
        return object_array([_to_numpy(row, None) for row in value])
    return value.numpy()
