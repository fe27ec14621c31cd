import os
import subprocess
import sys

import numpy as np
import pytest

import jaxdata as jd
from jaxdata._cli import bench, cache


@pytest.mark.parametrize("command", ["train", "inspect", "convert", "bench", "cache"])
def test_every_command_has_help(cli, command):
    assert command in cli("--help")
    assert "--json" in cli(command, "--help")


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("", 2, "COMMAND"),
        ("train --batch-size 0", 2, "whole number from 1"),
        ("train --epochs 1 --steps 1", 2, "not allowed"),
        ("train --class-weights cat", 2, "CLASS=WEIGHT"),
        ("inspect iris.csv --image-size big", 2, "240x320"),
        ("inspect iris.csv --split test", 1, "--split is for"),
        ("inspect iris.csv --grid grid.png", 1, "no picture"),
        ("inspect iris.csv --plot absent/plot.png", 1, "absent/plot.png"),
        ("inspect absent.csv", 1, "absent.csv"),
        ("inspect absent/*.tfrecord", 1, "No file matches"),
        ("train iris.csv --label varity", 1, "Did you mean 'variety'"),
        ("train iris.csv --label Id --task classify", 1, "no classes to learn"),
        ("train iris.csv --features variety", 1, "is the label"),
        ("train iris.csv --test iris.csv", 1, "training rows too"),
        ("train iris.csv --model cnn", 1, "needs an image"),
        ("train iris.csv --process-id 0", 1, "together"),
    ],
)
def test_a_mistake_gets_one_line(cli, iris, words, status, said):
    assert said in cli.error(*words.split(), status=status)


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (KeyboardInterrupt(), 130, "interrupted"),
        (SystemExit(143), 143, "checkpoint"),
        (RuntimeError("a\nb"), 1, "RuntimeError: a b"),
    ],
)
def test_interrupts_and_surprises_get_one_line(cli, monkeypatch, error, status, said):
    def fail(args):
        raise error

    monkeypatch.setattr(cache, "run", fail)
    assert said in cli.error("cache", "list", status=status)


def test_a_closed_pipe_ends_the_module_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "jaxdata", "cache", "list"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=120)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_cache_clear_deletes_only_what_jaxdata_wrote(cli, cache_dir, make_photos):
    jd.from_images(make_photos()).to_arrays()
    (cache_dir / "columns-mine").mkdir()
    (cache_dir / "notes.txt").write_text("keep")
    assert cli.json("cache", "list")["bytes"] > 20 * 12 * 16 * 3
    assert "photos" in cli("cache", "list")
    assert "Deleted" in cli("cache", "clear")
    assert cli.json("cache", "list")["entries"] == []
    assert sorted(path.name for path in cache_dir.iterdir()) == ["columns-mine", "notes.txt"]


def test_convert_keeps_rows_and_class_names(cli, make_photos):
    original = jd.from_images(make_photos())
    paths = cli.json("convert", "photos", "out/photos", "--shards", 3)["paths"]
    copy = jd.from_tfrecords(paths)
    assert len(paths) == 3
    assert copy.spec["label"].names == ("green", "red")
    np.testing.assert_array_equal(copy.column("image"), original.column("image"))
    assert cli.json("inspect", "out")["rows"] == 20


def test_convert_passes_on_the_csv_flags(cli, tmp_path):
    (tmp_path / "t.txt").write_bytes("1,5\tsí\n2,5\tno\n".encode("latin-1"))
    flags = r"--format csv --header no --delimiter \t --decimal , --encoding latin-1 --label 1"
    copy = jd.from_tfrecords(cli.json("convert", "t.txt", "t", *flags.split())["paths"])
    assert copy.column("0").tolist() == [1.5, 2.5]
    assert copy.spec["1"].names == ("no", "sí")


@pytest.mark.parametrize("flags", [[], ["--no-cache", "--image-size", "8", "--blocks"]])
def test_bench_measures_each_stage(cli, make_photos, flags):
    found = cli.json("bench", make_photos(), "--seconds", 0.05, "--batch-size", 8, *flags)
    assert found["cached"] == (not flags)
    assert sum(found["shares"].values()) == pytest.approx(1)
    assert found["examples_per_second"] > 0
    assert found["advice"]


def test_bench_finds_nothing_to_decode_in_a_table(cli, iris):
    assert "decoding    0%" in cli("bench", "iris.csv", "--seconds", 0.05)


@pytest.mark.parametrize(
    ("slowest", "said"), [("reading", "Blocks"), ("decoding", "convert"), ("transfer", "uint8")]
)
def test_advice_follows_the_slowest_stage(slowest, said):
    seconds = {"reading": 1, "decoding": 1, "transfer": 1, slowest: 5}
    found = {"cached": False, "remote": True, "threads": 1, "decoded_bytes": 10}
    assert said in " ".join(bench.suggestions(found | {"seconds_per_batch": seconds}, False, True))


def test_bench_says_nothing_of_pixels_for_a_table(cli, iris, monkeypatch):
    monkeypatch.setattr(bench, "_transfer", lambda *_: (100.0, "cpu"))
    said = cli("bench", "iris.csv", "--seconds", 0.05)
    assert "larger batches" in said
    assert "pixels" not in said


def test_cache_list_says_what_each_entry_is(cli, cache_dir, tmp_path):
    paths = jd.write_tfrecords(jd.from_arrays({"x": [1, 2]}), tmp_path / "d", compression="gzip")
    jd.from_tfrecords(paths)[0]
    said = cli("cache", "list")
    assert "d-00000-of-00001: index" in said
    assert "unpacked copy" in said
