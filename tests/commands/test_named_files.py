import gzip
import json
import tarfile

import numpy as np
import pytest

import jaxdata as jd

pytestmark = pytest.mark.slow


def test_json_lines_are_inspected_converted_and_trained_on(cli, tmp_path):
    points = np.random.default_rng(0).normal(size=(200, 2)).tolist()
    rows = [{"a": a, "b": b, "label": int(a > 0)} for a, b in points]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train-00000-of-00001.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    for source in ("data", "data/*.gz"):
        found = cli.json("inspect", source)
        assert (found["format"], found["rows"]) == ("jsonl", 200)
    cli("convert", "data", "out/d")
    assert list(jd.from_tfrecords("out")) == rows
    assert cli.json("train", "data", "--steps", 100)["test_accuracy"] > 0.8


def test_tar_shards_are_timed_and_trained_on(cli, make_photos):
    with tarfile.open("s-0.tar", "w") as shard:
        for i, path in enumerate(sorted(make_photos().glob("*/*"))):
            shard.add(path, f"{i}.png")
            path.write_text(str(int(path.parent.name == "red")))
            shard.add(path, f"{i}.cls")
    assert cli.json("bench", "s-{0..0}.tar", "--seconds", 0.1, "--image-size", 8)["rows"] == 20
    assert cli.json("train", "s-0.tar", "--steps", 40)["test_accuracy"] == 1


def test_text_and_tokens_are_told_by_header_folder_or_flag(cli, tmp_path):
    def found(*words):
        report = cli.json("inspect", *words)
        return report["format"], report["rows"]

    (tmp_path / "books").mkdir()
    (tmp_path / "books/a.txt").write_text("a\nb\n\nc\n")
    assert found("books") == ("text", 4)
    assert found("books/a.txt", "--separator", r"\n\n") == ("text", 2)
    assert found("books/a.txt", "--separator", "none") == ("text", 1)
    tokens = np.array([9, 1, 9, 2], "<u2").tobytes()
    header = np.array([20240520, 1, 4, *[0] * 253], "<i4").tobytes()
    (tmp_path / "shard.bin").write_bytes(header + tokens)
    (tmp_path / "bare.bin").write_bytes(tokens)
    assert found("shard.bin") == ("tokens", 1)
    assert "--dtype uint16" in cli.error("inspect", "bare.bin", "--bos", 9)
    assert found("bare.bin", "--token-dtype", "uint16", "--bos", 9) == ("tokens", 2)
    assert cli.json("bench", "shard.bin", "--bos", 9, "--seconds", 0.1)["rows"] == 2
