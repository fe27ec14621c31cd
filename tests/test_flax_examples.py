"""The pipelines of experiments/flax_examples.py, on stand-ins that TFDS writes."""

import functools
import os
import runpy
from types import SimpleNamespace

import numpy as np
import pytest

import jaxdata as jd
from tests.docs_helpers import ROOT

pytestmark = pytest.mark.slow

SCRIPT = SimpleNamespace(**runpy.run_path(str(ROOT / "experiments/flax_examples.py")))
RNG = np.random.default_rng(0)


def sentence(words):
    return " ".join(f"w{i}" for i in RNG.zipf(1.5, words) % 1000)


def photo(height, width):
    ramp = np.add.outer(np.linspace(0, 120, height), np.linspace(0, 120, width))
    return (ramp[..., None] + [0, 5, 10]).astype(np.uint8)


DIGITS = RNG.integers(0, 256, (8, 28, 28, 1), np.uint8)
PAIRS = [{"de": sentence(n), "en": sentence(100 - n)} for n in range(2, 99, 4)]
ROWS = {
    "mnist/3.0.1": [{"image": image, "label": i} for i, image in enumerate(DIGITS)],
    "binarized_mnist/1.0.0": [{"image": image // 128} for image in DIGITS],
    "glue/sst2/2.0.0": [{"sentence": sentence(n), "label": n % 2, "idx": n} for n in range(1, 53)],
    "lm1b/1.1.0": [{"text": sentence(n)} for n in range(1, 60)],
    "wmt17_translate/de-en/1.0.0": PAIRS,
    "wmt14_translate/de-en/1.0.0": PAIRS,
    "imagenet2012/5.1.0": [
        {"image": photo(*size), "label": 7, "file_name": "a.JPEG"}
        for size in [(300, 400), (380, 260)]
    ],
}


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    import tensorflow_datasets as tfds

    root, features = tmp_path_factory.mktemp("stand-ins"), tfds.features
    for path, rows in ROWS.items():
        name, *config, version = path.split("/")
        known = {"label": features.ClassLabel(num_classes=10), "idx": np.int32}
        known["image"] = features.Image(shape=(28, 28, 1))
        if name == "imagenet2012":
            known["image"] = features.Image(encoding_format="jpeg")
        chosen = features.FeaturesDict({key: known.get(key, features.Text()) for key in rows[0]})
        if rows is PAIRS:
            chosen = features.Translation(["de", "en"])
        os.makedirs(root / path)
        identity = tfds.core.DatasetIdentity(
            name, tfds.core.Version(version), str(root / path), __name__, *config
        )
        writer = tfds.core.SequentialWriter(
            tfds.core.DatasetInfo(builder=identity, features=chosen), max_examples_per_shard=1000
        )
        splits = ["train", "validation", "test"]
        writer.initialize_splits(splits)
        writer.add_examples(dict.fromkeys(splits, rows))
        writer.close_all()
    return root


@pytest.fixture
def pipeline(request, data_dir, tmp_path, monkeypatch):
    """The pipeline that the test is named after."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jd, "load", functools.partial(jd.load, data_dir=data_dir, download=False))
    return SCRIPT.PIPELINES[request.node.name.split("_")[1]]()


def segments(rows, field):
    """The texts in packed rows of bytes, by row and segment."""
    return {
        (row, segment): bytes(t - 3 for t in tokens[ids == segment].tolist() if t > 2).decode()
        for row, (tokens, ids) in enumerate(
            zip(rows[field], rows[f"{field}_segment_ids"], strict=True)
        )
        for segment in range(1, ids.max() + 1)
    }


def test_mnist_is_scaled_to_one(pipeline):
    batch = pipeline.prepare(next(pipeline.stream))
    assert batch["image"].shape == (128, 28, 28, 1)
    np.testing.assert_allclose(batch["image"], DIGITS[batch["label"]] / 255, rtol=1e-6)


def test_mnist_is_described_by_the_command(pipeline, capsys):
    SCRIPT.main(["mnist"])
    assert "image uint8 (128, 28, 28, 1)" in capsys.readouterr().out


def test_vae_gets_flat_binary_floats(pipeline):
    flat = np.asarray(pipeline.prepare(next(pipeline.stream))["image"])
    assert flat.shape == (128, 784) and flat.dtype == np.float32
    assert set(map(tuple, flat)) == set(map(tuple, DIGITS.reshape(8, -1) // 128))


def test_sst2_pads_known_words_to_multiples_of_eight(pipeline):
    words = {i: word.decode() for word, i in pipeline.ids.items()}
    texts = [row["sentence"].split() for row in ROWS["glue/sst2/2.0.0"]]
    batches = list(pipeline.test_batches)
    assert sum(len(batch["label"]) for batch in batches) == len(texts)
    for batch in [*batches, next(pipeline.stream)]:
        for ids, length in zip(batch["token_ids"], batch["token_ids_length"], strict=True):
            assert len(ids) == 8 * np.ceil(length / 8) and not ids[length:].any()
            assert (ids[0], ids[length - 1]) == (SCRIPT.START, SCRIPT.END)
            expected = [word if word in words.values() else None for word in texts[length - 3]]
            assert [words.get(i) for i in ids[1 : length - 1]] == expected


@pytest.mark.filterwarnings("ignore:pack dropped")
def test_lm1b_packs_each_sentence_that_fits_once(pipeline):
    texts = [row["text"] for row in ROWS["lm1b/1.1.0"]]
    short, rows = [text for text in texts if len(text) + 2 <= 128], pipeline.train.to_arrays()
    assert len(pipeline.train) < len(short) < len(texts)
    assert sorted(segments(rows, "tokens").values()) == sorted(short)
    assert sorted(segments(pipeline.test.to_arrays(), "tokens").values()) == sorted(texts)
    assert (pipeline.prepare(rows)["y"] >= 0).sum() == sum(len(text) + 1 for text in short)
    assert next(pipeline.stream)["tokens"].shape == (256, 128)


def test_wmt_keeps_each_sentence_with_its_translation(pipeline):
    short = [(pair["de"], pair["en"]) for pair in PAIRS if max(map(len, pair.values())) < 256]
    german, english = (segments(pipeline.train.to_arrays(), side) for side in ("inputs", "targets"))
    assert sorted((german[place], english[place]) for place in german) == sorted(short)
    assert len(pipeline.test) == len(short) < len(PAIRS)
    assert next(pipeline.stream)["targets_positions"].shape == (256, 256)


def test_imagenet_is_cropped_and_standardized_as_tensorflow_would(pipeline):
    import tensorflow as tf

    crops = pipeline.stream.at(0)["image"]
    assert crops.shape == (128, 224, 224, 3) and len({crop.tobytes() for crop in crops}) > 100
    scored = pipeline.prepare(pipeline.test.to_arrays())["image"]
    for ours, row in zip(scored, ROWS["imagenet2012/5.1.0"], strict=True):
        side = min(row["image"].shape[:2]) * 224 // 256
        middle = tf.image.resize_with_crop_or_pad(row["image"], side, side)
        theirs = tf.image.resize(middle, (224, 224), "bicubic").numpy() / 255
        np.testing.assert_allclose(ours, (theirs - SCRIPT.MEAN) / SCRIPT.STD, atol=0.08)


def test_every_pipeline_is_tested():
    assert SCRIPT.PIPELINES.keys() <= {name.split("_")[1] for name in globals() if "test_" in name}
