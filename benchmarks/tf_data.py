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


def _example(record: Any, cropped: bool) -> dict[str, Any]:
    features = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }
    example = tf.io.parse_single_example(record, features)
    if cropped:
        begin, size, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(example["image"]),
            tf.zeros([1, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1),
            use_image_if_no_bounding_boxes=True,
        )
        window = tf.concat([begin[:2], size[:2]], 0)
        image = tf.io.decode_and_crop_jpeg(example["image"], window, channels=3)
    else:
        image = tf.io.decode_jpeg(example["image"], channels=3)
    image = tf.cast(tf.image.resize(image, (224, 224)), tf.uint8)
    return example | {"image": tf.image.random_flip_left_right(image) if cropped else image}


def jpeg(data: Path, cropped: bool = False) -> Iterable[Any]:
    """JPEGs decoded in parallel on every pass."""
    shuffled = _files(data / "train-*").shuffle(1000).repeat()
    return _finish(
        shuffled.map(lambda r: _example(r, cropped), AUTO).batch(128, drop_remainder=True)
    )


def jpeg_cached(data: Path) -> Iterable[Any]:
    """JPEGs decoded once into `cache()`."""
    decoded = _files(data / "train-*").map(lambda r: _example(r, False), AUTO).cache()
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
