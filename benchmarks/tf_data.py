"""tf.data pipelines: the tutorial recipe, and the same work tuned as its performance guide says."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tensorflow as tf

AUTO = tf.data.AUTOTUNE
tf.config.set_visible_devices([], "GPU")


def _finish(dataset: Any, ordered: bool = False) -> Iterable[Any]:
    options = tf.data.Options()
    options.deterministic = ordered
    return dataset.prefetch(AUTO).with_options(options).as_numpy_iterator()


def _load() -> Any:
    import tensorflow_datasets as tfds

    return tfds.load("fashion_mnist", split="train", download=False)


def tutorial(_: Path) -> Iterable[Any]:
    """Load, shuffle it all, batch, prefetch, repeat."""
    import tensorflow_datasets as tfds

    return tfds.as_numpy(_load().shuffle(60_000).batch(128).prefetch(AUTO).repeat())


def from_memory(arrays: Any, batch: int) -> Iterable[Any]:
    """Arrays, shuffled in memory."""
    rows = tf.data.Dataset.from_tensor_slices(arrays).cache()
    return _finish(rows.shuffle(len(rows)).repeat().batch(batch, drop_remainder=True))


def fashion(_: Path) -> Iterable[Any]:
    """Decoded once, then shuffled in memory."""
    return _finish(_load().cache().shuffle(60_000).repeat().batch(128, drop_remainder=True))


def gather(_: Path) -> Iterable[Any]:
    """Batches of indices gathered from whole tensors."""
    whole = _load().batch(60_000).get_single_element()
    indices = tf.data.Dataset.range(60_000).shuffle(60_000).repeat().batch(128, drop_remainder=True)
    return _finish(indices.map(lambda i: {k: tf.gather(v, i) for k, v in whole.items()}, AUTO))


def _files(pattern: Path) -> Any:
    return tf.data.TFRecordDataset(
        tf.io.gfile.glob(str(pattern)), buffer_size=8 << 20, num_parallel_reads=AUTO
    )


def _parse(record: Any) -> dict[str, Any]:
    features = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }
    return tf.io.parse_single_example(record, features)


def _resized(image: Any) -> Any:
    return tf.cast(tf.image.resize(image, (224, 224)), tf.uint8)


def _whole(record: Any) -> dict[str, Any]:
    example = _parse(record)
    return example | {"image": _resized(tf.io.decode_jpeg(example["image"], channels=3))}


def _cropped(example: Any) -> dict[str, Any]:
    example = example if isinstance(example, dict) else _parse(example)
    image, encoded = example["image"], example["image"].dtype == tf.string
    begin, size, _ = tf.image.sample_distorted_bounding_box(
        tf.image.extract_jpeg_shape(image) if encoded else tf.shape(image),
        tf.zeros([1, 0, 4]),
        min_object_covered=0,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1),
        use_image_if_no_bounding_boxes=True,
    )
    if encoded:
        image = tf.io.decode_and_crop_jpeg(image, tf.concat([begin[:2], size[:2]], 0), channels=3)
    else:
        image = tf.slice(image, begin, size)
    return example | {"image": tf.image.random_flip_left_right(_resized(image))}


def crops(examples: Any) -> Iterable[Any]:
    """Random resized crops and flips of records, or of examples with JPEGs or pixels."""
    return _finish(examples.map(_cropped, AUTO).batch(128, drop_remainder=True))


def jpeg(data: Path, cropped: bool = False) -> Iterable[Any]:
    """JPEGs decoded in parallel on every pass."""
    shuffled = _files(data / "train-*").shuffle(1000).repeat()
    if cropped:
        return crops(shuffled)
    return _finish(shuffled.map(_whole, AUTO).batch(128, drop_remainder=True))


def jpeg_cached(data: Path) -> Iterable[Any]:
    """JPEGs decoded once into `cache()`."""
    decoded = _files(data / "train-*").map(_whole, AUTO).cache()
    return _finish(
        decoded.shuffle(1000).repeat().batch(128, drop_remainder=True, num_parallel_calls=AUTO)
    )


def records(data: Path, interleaved: bool = False) -> Iterable[Any]:
    """Batched `parse_example`, with the schema given."""
    features = {name: tf.io.FixedLenFeature([], tf.int64) for name in ("id", "label")}
    features["x"] = tf.io.FixedLenFeature([8], tf.float32)

    def read(files: Any) -> Any:
        return tf.data.TFRecordDataset(files, buffer_size=8 << 20).batch(1024)

    files = sorted(tf.io.gfile.glob(str(data / "small-*")))
    if interleaved:
        batches = tf.data.Dataset.from_tensor_slices(files).interleave(
            read, num_parallel_calls=AUTO
        )
    else:
        batches = read(files)
    parsed = batches.map(lambda batch: tf.io.parse_example(batch, features), AUTO)
    return _finish(parsed, ordered=not interleaved)
