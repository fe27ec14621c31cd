import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxdata as jd
from jaxdata._cli import bench, main
from jaxdata._cli.baseline import encodings, task

FIXTURE = Path(__file__).parents[1] / "fixtures" / "v2" / "run"


def table(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"size": rng.normal(5000, 100, rows).round(), "new": rng.random(rows) > 0.5}
    )
    frame["zone"] = rng.choice(["01", "02", "x"], rows)
    frame["kind"] = np.where(
        frame["zone"] == "01", "=big", np.where(frame["size"] > 5000, "-1", "é")
    )
    return frame


def frame_of(text, **options):
    return pd.read_csv(io.StringIO(text), dtype={"prediction": str, "id": str}, **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    table().to_csv(folder / "t.csv", index=False)
    words = [
        "train",
        folder / "t.csv",
        "--steps",
        150,
        "--spec",
        "zone=str",
        "--checkpoint-dir",
        folder / "run",
    ]
    assert main(list(map(str, words))) == 0
    return folder / "run"


@pytest.mark.slow
def test_columns_match_by_name_and_text_stays_text(cli, run):
    new = table(60, seed=1).query(
        "zone != 'x' and abs(size - 5000) > 20"
    )  # zones look like numbers
    new["id"] = [f"00{i}" for i in range(len(new))]
    new[["zone", "id", "new", "size"]].to_csv("new.csv", index=False, sep=";")
    found = frame_of(cli("predict", run, "new.csv", "--keep", "id"))
    assert list(found) == [
        "id",
        "prediction",
        "probability_-1",
        "probability_=big",
        "probability_é",
    ]
    assert found["id"].tolist() == new["id"].tolist()
    assert found["prediction"].tolist() == new["kind"].replace("=big", "'=big").tolist()
    np.testing.assert_allclose(found.iloc[:, 2:].sum(axis=1), 1, atol=1e-6)
    new.to_parquet("new.parquet")
    rows = cli.json("predict", run, "new.parquet")
    assert [row["prediction"] for row in rows] == new["kind"].tolist()
    np.testing.assert_allclose([row["probability_é"] for row in rows], found["probability_é"])


def test_a_missing_column_and_an_unseen_category_are_named(cli, run):
    Path("a.csv").write_text("sise,new,zone\n5000,true,x\n")
    assert "'size'" in (line := cli.error("predict", run, "a.csv")) and "a.csv" in line
    Path("b.csv").write_text("size,new,zone\n5000,true,\n5000,true,y\n")
    line = cli.error("predict", run, "b.csv")
    assert "b.csv, line 3" in line and "'zone' is 'y'" in line and "--allow-unseen" in line
    missing, unseen = cli.json("predict", run, "b.csv", "--allow-unseen")
    assert missing == unseen and "1 row" in cli.err


def test_columns_match_whatever_their_case(cli, run):
    Path("a.csv").write_text("size,new,zone,id\n4900,true,01,007\n")
    Path("b.csv").write_text("SIZE,New,Zone,id\n4900,true,01,007\n")
    expected = cli("predict", run, "a.csv", "--keep", "id")
    assert cli("predict", run, "b.csv", "--keep", "ID") == expected
    Path("c.csv").write_text("SIZE,Size,new,zone\n4900,1,true,01\n")
    assert "'SIZE', 'Size'" in cli.error("predict", run, "c.csv")


def test_kept_numbers_stay_numbers_and_the_output_loses_nothing_to_a_code_page(
    cli, run, monkeypatch
):
    numbers, formulas = (
        ["-2e-07", "+3.5E+10", "-.5", "梨"],
        ["-2e", "-1+2", "=1e5", "@A1", "-1e5-A1"],
    )
    table(9).assign(id=numbers + formulas).to_csv("new.csv", index=False)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp437"))
    assert main(["predict", str(run), "new.csv", "--keep", "id"]) == 0
    kept = frame_of(written.getvalue().decode())["id"].tolist()
    assert kept == numbers + [f"'{text}" for text in formulas]


def test_a_run_without_its_file_says_how_to_get_it(cli, run):
    copy = shutil.copytree(run, Path("run"))
    source = run.parent / "t.csv"
    expected = cli("predict", copy, source)
    text = (path := copy / "jaxdata-run.json").read_text()
    path.write_text(text.replace('"01"', '"03"'))
    assert "damaged" in cli.error("predict", copy, source)
    path.unlink()
    assert "jaxdata 0.1" in cli.error("predict", copy, source)
    cli(
        "train",
        source,
        "--spec",
        "zone=str",
        "--features",
        "size",
        "--steps",
        150,
        "--checkpoint-dir",
        copy,
        status=1,
    )
    assert not path.exists()
    cli("train", source, "--spec", "zone=str", "--steps", 150, "--checkpoint-dir", copy)
    assert cli("predict", copy, source) == expected
    assert "no checkpoint" in cli.error("predict", "nothing", source)


@pytest.mark.slow
def test_regression_is_in_the_labels_units_and_a_file_may_lack_its_header_and_label(cli):
    x = np.random.default_rng(0).random((300, 2))
    np.savetxt("t.csv", np.c_[1000 + 50 * x[:, 0], x], delimiter=",")
    cli(
        "train", "t.csv", "--label", 0, "--task", "regress", "--steps", 200, "--checkpoint-dir", "r"
    )
    np.savetxt("new.csv", x[:9], delimiter=",")
    found = pd.read_csv(io.StringIO(cli("predict", "r", "new.csv")))
    assert list(found) == ["prediction"]
    np.testing.assert_allclose(found["prediction"], 1000 + 50 * x[:9, 0], atol=1.5)
    np.savetxt("short.csv", x[:9, 0])
    assert "trained on 2 and the label" in cli.error("predict", "r", "short.csv")


@pytest.mark.slow
def test_images_score_as_in_training_from_tfds_and_from_a_folder(cli):
    accuracy = cli.json("train", "--steps", 60, "--checkpoint-dir", "run")["test_accuracy"]
    found = frame_of(cli("predict", "run", "digits", "--split", "test"))
    test = jd.load("digits", split="test").to_arrays()
    assert (found["prediction"].astype(int) == test["label"]).mean() == pytest.approx(accuracy)
    os.mkdir("new")
    for i in range(3):
        Image.fromarray(test["image"][i, ..., 0]).save(f"new/{i}.png")
    files = frame_of(cli("predict", "run", "new"), index_col="file")
    assert list(files.index) == ["0.png", "1.png", "2.png"]
    np.testing.assert_allclose(files.iloc[:, 1:], found.iloc[:3, 1:], atol=1e-5)
    Image.new("RGB", (20, 20)).save("new/3.png")
    assert "--image-size 8x8" in cli.error("predict", "run", "new")


def test_categories_stored_as_bytes_are_inputs():
    rows = jd.from_arrays({"town": np.array([b"a", b"b"] * 4, object), "y": [0, 1] * 4})
    made = task.make_task(rows, rows, "y", None)
    assert made.test.column(made.input)[:2].tolist() == [[1, 0], [0, 1]]


@pytest.mark.slow
def test_constant_columns_and_bools_with_gaps(cli):
    frame = table().assign(k=0.1, gaps=[True, False, None, True] * 50, y=lambda f: f["new"])
    frame[["new", "k", "gaps", "y"]].to_csv("t.csv", index=False)
    cli("train", "t.csv", "--steps", 40, "--checkpoint-dir", "r")
    Path("new.csv").write_text("new,k,gaps\nTRUE,0.1,FALSE\ntrue,0.2,False\nTrue,,false\n,0.1,\n")
    first, second, third, _ = cli.json("predict", "r", "new.csv")
    assert first == second == third and first["prediction"] == "True"
    for row, words in [("maybe,0.1,", "line 2: 'new' is 'maybe'"), ("true,a,", "cell empty.")]:
        Path("bad.csv").write_text(f"new,k,gaps\n{row}\n")
        assert words in cli.error("predict", "r", "bad.csv")
    cli("train", "t.csv", "--label", "new", "--checkpoint-dir", "r", status=1)
    assert "--label 'y', not 'new'" in cli.err


def test_a_category_is_known_however_its_accents_are_stored():
    vectorize = encodings.vectorizer(
        {"x": {"categories": ["a", "\u00e9"]}}, {"x": jd.Field((), str)}
    )
    assert vectorize({"x": np.array(["e\u0301", "a"], object)}).tolist() == [[0, 1], [1, 0]]


@pytest.mark.slow
def test_a_stored_run_predicts_in_a_new_process_that_keeps_its_programs(
    cli, cache_dir, monkeypatch
):
    """fixtures/v2/run is `jaxdata train` on x from 0 to 39 and y "low" below 20, else "high"."""
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    Path("new.csv").write_text("x\n2\n37\n")
    command = [sys.executable, "-m", "jaxdata", "predict", FIXTURE, "new.csv"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert frame_of(done.stdout)["prediction"].tolist() == ["low", "high"]
    assert json.loads((FIXTURE / "jaxdata-run.json").read_text())["version"] == 1
    (entry,) = cli.json("cache", "clear")["entries"]
    assert entry["kind"] == "compiled" and entry["bytes"] and not list(cache_dir.iterdir())


@pytest.mark.parametrize(("busy", "helps"), [(0.3, False), (1.2, True), (7.5, False)])
def test_bench_suggests_processes_when_threads_share_the_lock(monkeypatch, busy, helps):
    monkeypatch.setattr(bench, "default_threads", lambda: 8)
    found = {"seconds_per_batch": {"reading": 2, "decoding": 1}, "decoded_bytes": 1, "threads": 8}
    found |= {"cached": False, "remote": False, "busy_cores": busy, "processes": 0}
    assert ("--processes 8" in " ".join(bench.suggestions(found, False, False))) == helps


@pytest.mark.slow
def test_a_missing_whole_number_is_the_training_mean_in_any_format(cli, tmp_path):
    rows = np.arange(40)
    pd.DataFrame({"age": rows % 7, "zone": rows % 3, "y": rows % 2}).to_csv("t.csv", index=False)
    cli("train", "t.csv", "--steps", 2, "--checkpoint-dir", "run")
    (tmp_path / "new.csv").write_text("Age,zone\n1,2\n,\n5,0\n")
    new = pd.DataFrame({"Age": [1, None, 5], "zone": [2, None, 0]}, dtype="Int64")
    new.to_parquet("new.parquet")
    new.to_json("new.jsonl", orient="records", lines=True)
    found = [cli.json("predict", "run", f"new.{kind}") for kind in ("csv", "parquet", "jsonl")]
    assert len(found[0]) == 3 and found[0] == found[1] == found[2]
