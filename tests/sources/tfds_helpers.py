"""Has TFDS write small datasets, and read them back with its own TensorFlow decoder."""

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from jaxdata._core.fields import flatten

tfds.disable_progress_bar()


def builder_class(name, features, splits, **attributes):
    """An unregistered builder of the given rows."""

    class Made(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager):
            return {split: self._generate_examples(rows) for split, rows in splits.items()}

        def _generate_examples(self, rows):
            yield from enumerate(rows)

    for key, value in {"name": name, **attributes}.items():
        setattr(Made, key, value)
    return Made


def prepare(cls, root, shards=1, **options):
    """Prepare in this process, which is quicker than in a child."""
    builder = cls(data_dir=root, **options)
    config = tfds.download.DownloadConfig(num_shards=shards, try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
    return builder


def _plain(value):
    if isinstance(value, dict):
        return flatten({key: _plain(item) for key, item in value.items()})
    if isinstance(value, tf.data.Dataset):
        steps = [_plain(step) for step in value]
        return {key: [step[key] for step in steps] for key in flatten(value.element_spec)}
    if isinstance(value, tf.RaggedTensor):
        return [_plain(row) for row in value]
    return value.numpy()


def tfds_rows(builder, split="train"):
    """What TFDS reads, in file order. Ragged values are lists."""
    config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    return [_plain(row) for row in builder.as_dataset(split=split, read_config=config)]


def assert_same(ours, theirs, where=""):
    """Equal in structure, shape, dtype and bits."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where} {key}")
    elif isinstance(theirs, list):
        assert len(ours) == len(theirs), where
        for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            assert_same(a, b, f"{where}[{i}]")
    elif isinstance(theirs, bytes):
        assert isinstance(ours, bytes) and ours == theirs, where
    else:
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        same = ours.tolist() == theirs.tolist() if ours.dtype == object else None
        assert same or np.asarray(ours).tobytes() == np.asarray(theirs).tobytes(), where
