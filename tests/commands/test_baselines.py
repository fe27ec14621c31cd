"""`train` from published weights, with augmentation or on sounds, and `predict` after it."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import soundfile
from flax import nnx
from PIL import Image

import jaxdata as jd
from jaxdata._cli.baseline.run_file import Run

pytestmark = pytest.mark.slow


def test_published_weights_are_tuned_and_used_with_their_own_preprocessing(cli, make_photos):
    make_photos(count=5)
    flags = ["--model", "resnet18", "--steps", 1, "--batch-size", 2, "--checkpoint-dir", "run"]
    cli("train", "photos", *flags, "--pretrained")
    assert "--pretrained True, not False" in cli.error("train", "photos", *flags, "--quiet")
    jd.restore(model := nnx.eval_shape(lambda: jd.models.ResNet18(2, rngs=nnx.Rngs(0))), "run")
    moved = model.stem.conv.kernel[...] - jd.models.ResNet18.pretrained().stem.conv.kernel[...]
    assert 0 < abs(moved).max() < 1e-3

    coarse = np.random.default_rng(0).integers(60, 200, (10, 20, 3), np.uint8)
    (photo := Image.fromarray(coarse).resize((940, 470), Image.BICUBIC)).save("new.png")
    as_timm = photo.resize((470, 235), Image.BICUBIC).crop((123, 5, 347, 229))
    x = (np.array(as_timm)[None] / 255 - model.MEAN) / model.STD
    expected = jax.nn.softmax(jd.predict(model, jd.from_arrays({"X": x})))[0]
    (found,) = cli.json("predict", "run", "new.png")
    assert found["file"] == "new.png"
    assert found["probability_red"] == pytest.approx(float(expected[1]), abs=0.005)


def test_published_weights_take_grey_images_as_colours():
    image = {"mean": [0, 10, 20], "std": [1, 1, 2]}
    run = Run("y", ["a", "b"], [0, 1], image, {}, "resnet50", {}, [1, 1], [], pretrained=True)
    batch = jd.preprocess.chain(*run.operations())({"X": np.full((1, 1, 1), 30, "uint8")})
    assert batch["X"].tolist() == [[[[30, 20, 5]]]]


def test_augment_changes_training_but_not_the_images_that_are_tested(cli):
    plain, augmented = (
        cli.json("train", "--steps", 30, "--checkpoint-dir", name, *flags)
        for name, flags in [("plain", []), ("augmented", ["--augment"])]
    )
    assert plain["test_loss"] < augmented["test_loss"] < np.log(10)
    predicted = [
        row["prediction"] for row in cli.json("predict", "augmented", "digits", "--split", "test")
    ]
    labels = jd.load("digits", split="test").column("label").astype(str)
    assert np.mean(labels == predicted) == pytest.approx(augmented["test_accuracy"])
    assert json.loads(Path("augmented/jaxdata-run.json").read_text())["training"]["--augment"]


@pytest.mark.parametrize(
    ("flag", "words"), [("--pretrained", "needs a ResNet"), ("--augment", "needs an image")]
)
def test_a_table_takes_neither(cli, iris, flag, words):
    assert words in cli.error("train", "iris.csv", flag)


def write_tone(path, pitch, rate, seconds=0.1):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.sin(2 * np.pi * pitch * np.arange(seconds * rate) / rate) / 2, rate)


def test_sounds_of_any_rate_and_length_are_learnt_and_predicted(cli):
    for i in range(10):
        for name, pitch in [("low", 300), ("high", 2000)]:
            write_tone(f"tones/{name}/{i}.wav", pitch + 9 * i, (8000, 22050)[i % 2], 0.05 + i / 200)
    flags = ["--steps", 20, "--batch-size", 8, "--augment", "--checkpoint-dir", "run"]
    found = cli.json("train", "tones", *flags, "--classes", "low", "high")
    assert (found["model"], found["classes"], found["test_accuracy"]) == ("cnn", ["low", "high"], 1)
    write_tone("new/a.flac", 2030, 44100, 1)
    write_tone("new/b.wav", 320, 8000)
    assert [row["prediction"] for row in cli.json("predict", "run", "new")] == ["high", "low"]
    assert cli("predict", "run", "new/b.wav").splitlines()[1].startswith("b.wav,low,")
    assert "16000 Hz" in cli.error("predict", "run", "new", "--sample-rate", 8000)


def test_a_stored_run_of_version_2_still_predicts(cli):
    """fixtures/v3/run is `jaxdata train` on the tones above, with a tiny network."""
    write_tone("new/a.wav", 2030, 44100, 0.07)
    write_tone("new/b.wav", 320, 8000, 0.07)
    rows = cli.json("predict", Path(__file__).parents[1] / "fixtures/v3/run", "new")
    assert [row["prediction"] for row in rows] == ["high", "low"]
