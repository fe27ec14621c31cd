"""The child's other job: decoding a prepared dataset with TFDS's TensorFlow decoder."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from jaxdata._core.cache.store import StoreWriter
from jaxdata._core.errors import DataError, Location
from jaxdata._core.fields import (
    PICTURES,
    Field,
    Spec,
    collate,
    flatten,
    in_chunks,
    object_array,
)
from jaxdata._images.pixels import resize_frames
from jaxdata._io import files
from jaxdata._io.slices import Slices
from jaxdata._sources.records.containers import open_records
from jaxdata._sources.records.example import decoding, proto
from jaxdata._sources.records.tfrecord import place
from jaxdata._sources.tfds import internals
from jaxdata._sources.tfds.child.prepare import make_builder
from jaxdata._sources.tfds.folder import AGAIN, CONTAINERS, Prepared

_READ_ROWS = 32


def decode(
    report: Callable[[str], None],
    folder: str,
    targets: dict[str, str],
    image_size: Any,
    builder: Any,
) -> None:
    """Write each split to its target folder, as a store."""
    prepared = Prepared(folder)
    features = _features(prepared, builder)
    records = tf.data.Dataset.from_tensors(b"")
    outputs = records.map(features.deserialize_example).element_spec
    found = _spec(outputs)
    known = prepared.features.spec
    spec = {name: known.get(name, found[name]) for name in sorted(found)}
    for key, reason in prepared.features.foreign.items():
        if reason.endswith("audio"):
            spec[key] = dataclasses.replace(spec[key], kind="audio")
    resized = [name for name, field in spec.items() if image_size and field.kind in PICTURES]
    for name in resized:
        shape = spec[name].shape
        spec[name] = dataclasses.replace(spec[name], shape=(*shape[:-3], *image_size, shape[-1]))
    masks = {name: it for name, it in prepared.features.layouts.items() if it.holds_ids}
    parse = tf.function(features.deserialize_example, input_signature=[records.element_spec])

    def example(where: Location, record: bytes) -> dict[str, Any]:
        try:
            values = _to_numpy(parse(record), outputs)
        except tf.errors.OpError as error:
            reason = error.message.split("Detected at node")[-1].strip().splitlines()
            cause = next((line for line in reason[1:] if line[:1].isalpha()), reason[0])
            raise where.error(f"TFDS can't decode it ({cause:.300}). {AGAIN}") from None
        # TensorFlow would give a palette's brightness, and scale ids to the dtype's range.
        for name, layout in masks.items():
            if layout.encoding == "image":
                columns = proto.parse(Slices.of([record]), layout.keys)[0]
                values[name] = decoding.decode(layout, columns, locate=lambda i: where)[0]
        for name in resized:
            values[name] = _resize(values[name], image_size, name in masks)
        return values

    for split, target in targets.items():
        shards = prepared.shard_files(split).items()
        rows = (example(*r) for path, n in shards for r in _records(path, n, prepared.container))
        writer = StoreWriter(Path(target), spec)
        done = 0
        for chunk in in_chunks(rows):
            writer.append({n: collate([row[n] for row in chunk], f) for n, f in spec.items()})
            done += len(chunk)
            report(f"{split}: {done:,}/{prepared.info.splits[split]:,} rows")
        writer.finish(f"{prepared.info.name} {split}, decoded by TFDS")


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
                path=files.join(prepared.folder, "features.json"),
            )
        return internals.feature_classes()[name]

    internals.patch_feature_lookup(registered)
    with tempfile.TemporaryDirectory() as local:
        cls = builder[0] if isinstance(builder, tuple) else builder
        if cls and issubclass(cls, tfds.core.GeneratorBasedBuilder):
            # A custom feature need not be able to restore itself from JSON.
            text = f"{prepared.info.name}:{prepared.info.version}"
            features = make_builder(text, prepared.name, local, builder).info.features
        else:
            features = None
        folder = prepared.folder
        if files.is_remote(folder):
            for name in files.list_dir(folder):
                if f".{prepared.container}" not in name:
                    Path(local, name).write_bytes(files.read_bytes(files.join(folder, name)))
            folder = local
        if features is None:
            return tfds.features.FeatureConnector.from_config(folder)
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


def _resize(value: np.ndarray, size: tuple[int, int], nearest: bool) -> np.ndarray:
    if value.dtype == object:
        frames = [_resize(item, size, nearest) for item in value]
        return np.stack(frames) if frames and value[0].ndim == 3 else object_array(frames)
    return resize_frames(value, size, nearest)


def _records(path: str, count: int, container: str) -> Iterator[tuple[Location, bytes]]:
    """Each record of a shard, after its place. There must be `count` of them."""
    if container in CONTAINERS:
        shards = open_records([path], [count], container)
        for start in range(0, count, _READ_ROWS):
            records = shards.read_rows(np.arange(start, min(start + _READ_ROWS, count)))
            yield from ((shards.locate(start + i), records[i]) for i in range(len(records)))
        return
    found = 0
    try:
        for found, record in enumerate(_foreign_records(path, container), 1):
            yield place(path, found - 1), record
    except (OSError, ValueError, tf.errors.OpError) as error:
        raise place(path, found).error(f"{error} {AGAIN}") from None
    if found != count:
        raise DataError(
            f"{path} holds {found} records, but dataset_info.json says {count}. {AGAIN}",
            path=path,
        )


def _foreign_records(path: str, container: str) -> Iterator[bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        if files.is_remote(path):
            data, path = files.read_bytes(path), os.path.join(scratch, "shard")
            Path(path).write_bytes(data)
        adapters = tfds.core.file_adapters
        adapter = adapters.ADAPTER_FOR_FORMAT[adapters.FileFormat(container)]
        yield from adapter.make_tf_data(path).as_numpy_iterator()
