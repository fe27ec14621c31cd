"""The commands over Parquet files and Hugging Face folders."""

import datasets as hf
import numpy as np
import pytest

import jaxdata as jd

pytestmark = pytest.mark.slow


@pytest.fixture
def flowers(tmp_path):
    def split(count):
        kind = np.arange(count) % 2
        table = hf.Dataset.from_dict({"width": kind + np.linspace(0, 0.1, count), "label": kind})
        return table.cast_column("label", hf.ClassLabel(names=["iris", "rose"]))

    both = hf.DatasetDict(train=split(64), test=split(10))
    both.save_to_disk(tmp_path / "saved")
    both["train"].to_parquet(tmp_path / "shards" / "train-00000-of-00001.parquet")
    both["train"].to_parquet(tmp_path / "unnamed")


@pytest.mark.usefixtures("flowers")
def test_the_commands_recognise_them(cli):
    for source in ("shards", "shards/train-*", "unnamed"):
        assert cli.json("inspect", source)["format"] == "parquet"
    assert cli.json("inspect", "saved/test")["format"] == "huggingface"
    cli("convert", "saved", "out", "--split", "test")
    written = jd.from_tfrecords("out-*")
    assert len(written) == 10 and written.spec["label"].names == ("iris", "rose")
    assert cli.json("bench", "shards", "--seconds", "0.01")["rows"] == 64
    assert "split test" in cli("train", "saved", "--steps", "2", "--batch-size", "8") + cli.err
