"""TFDS's own builders of the datasets that people try first, on made-up raw files."""

from unittest import mock

import numpy as np
import optax
import pytest
import tensorflow_datasets as tfds
from flax import nnx

import jaxdata as jd
from jaxdata import models
from jaxdata import preprocess as pp
from tests.sources.tfds_helpers import assert_same, prepare, tfds_rows

pytestmark = pytest.mark.slow

ROWS = 30
LABELS = np.arange(ROWS, dtype=np.uint8) % 3


def images(size):
    """Noise, with a bright band whose place gives the class away."""
    noise = np.random.default_rng(0).integers(0, 50, (ROWS, size), np.uint8)
    return np.where(np.arange(size) * 3 // size == LABELS[:, None], 255, noise).astype(np.uint8)


def mnist(raw, monkeypatch):
    for constant in ("_TRAIN_EXAMPLES", "_TEST_EXAMPLES"):
        monkeypatch.setattr(f"{tfds.builder_cls('mnist').__module__}.{constant}", ROWS)
    (raw / "data").write_bytes(bytes(16) + images(784).tobytes())
    (raw / "labels").write_bytes(bytes(8) + LABELS.tobytes())
    return {f"{s}_{kind}": raw / kind for s in ("train", "test") for kind in ("data", "labels")}


def binarized_mnist(raw, monkeypatch):
    np.savetxt(raw / "amat", images(784) > 25, "%d")
    return {f"{split}_data": raw / "amat" for split in ("train", "validation", "test")}


def iris(raw, monkeypatch):
    names = ["Iris-setosa", "Iris-versicolor", "Iris-virginica"]
    rows = zip(images(4) / 50, LABELS, strict=True)
    (raw / "iris.data").write_text(
        "".join(f"{','.join(map(str, x))},{names[y]}\n" for x, y in rows)
    )
    return raw


def cifar10(raw, monkeypatch):
    folder = raw / "cifar-10-batches-bin"
    folder.mkdir()
    (folder / "batches.meta.txt").write_text("\n".join("abcdefghij"))
    records = np.column_stack([LABELS, images(3072)])
    for i, part in enumerate(np.split(records, 5), 1):
        (folder / f"data_batch_{i}.bin").write_bytes(part.tobytes())
    (folder / "test_batch.bin").write_bytes(records.tobytes())
    return raw


@pytest.mark.parametrize("make_raw", [mnist, binarized_mnist, iris, cifar10])
def test_catalogue_dataset_streams_and_trains(make_raw, tmp_path, monkeypatch):
    name = make_raw.__name__
    downloaded = make_raw(tmp_path, monkeypatch)
    for method in ("download", "download_and_extract"):
        monkeypatch.setattr(
            tfds.download.DownloadManager, method, mock.Mock(return_value=downloaded)
        )
    builder = prepare(tfds.builder_cls(name), tmp_path / "tfds", shards=2)

    train = jd.load(name, data_dir=tmp_path / "tfds", download=False)
    assert_same(list(train), tfds_rows(builder))
    assert train.info.supervised_keys == builder.info.supervised_keys
    assert train.info.citation == builder.info.citation
    assert train.info.homepage == builder.info.homepage
    with train.stream(ROWS, seed=0) as stream:
        batch = next(stream)
        assert {len(column) for column in batch.values()} == {ROWS}
        if name == "binarized_mnist":
            assert pp.preprocess_batch(batch).keys() == {"X"}
            return
        feature = train.info.supervised_keys[0]
        ready = pp.rename({feature: "X", "label": "y"}) if name == "iris" else pp.preprocess_batch
        classes = train.spec["label"].num_classes
        model = models.MLP(batch[feature][0].size, classes, hidden=(16,), rngs=nnx.Rngs(0))
        jd.fit(model, optax.adam(1e-2), stream, steps=80, preprocess=ready, progress=False)
    assert jd.evaluate(model, train, preprocess=ready)["accuracy"] == 1
