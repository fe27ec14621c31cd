import re
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import jaxdata as jd
from jaxdata._cli.baseline import task
from jaxdata._cli.source import match_columns


@pytest.mark.slow
def test_with_no_argument_it_learns_digits_as_well_as_logistic_regression(cli):
    accuracy = re.fullmatch(r"test accuracy (\S+), [\d,]+ examples/s\n", cli("train"))[1]
    assert "split test" in cli.err
    parts = [part.to_arrays() for part in jd.load("digits", split=["train", "test"])]
    train, test = [(part["image"].reshape(-1, 64) / 255, part["label"]) for part in parts]
    assert float(accuracy) > LogisticRegression(max_iter=500).fit(*train).score(*test) - 0.02
    assert cli.json("inspect", "digits", "--split", "test")["rows"] == len(test[1])


@pytest.mark.slow
def test_a_table_trains_on_its_columns_but_the_row_number(cli, iris):
    found = cli.json("train", "iris.csv", "--steps", 100)
    assert (found["label"], found["features"]) == ("variety", list(iris.columns[:4]))
    assert (found["train_rows"], found["test_rows"]) == (120, 30)
    assert found["test_accuracy"] >= 0.9


def test_categories_gaps_and_large_numbers_become_standard_features():
    frame = pd.DataFrame({"when": [10**12, 10**12 + 2] * 4, "gap": [1, np.nan, 3, np.nan] * 2})
    frame = frame.assign(town=["a", "b"] * 4, note=list("stuvwxyz"), y=[-1, 1] * 4)
    made = task.make_task(*[jd.from_arrays(frame)] * 2, "y", None)
    assert (made.features, made.classes) == (["when", "gap", "town"], ["-1", "1"])
    assert made.test.column(made.input)[:2].tolist() == [[-1, -1, 1, 0], [1, 0, 0, 1]]
    with pytest.raises(ValueError, match="regression"):
        task.make_task(*[jd.from_arrays(frame.assign(y=0.5))] * 2, "y", None)


@pytest.mark.slow
def test_train_and_test_folders_agree_on_classes_by_name(cli, make_photos):
    make_photos("set/train", ("blue", "green", "red"))
    make_photos("set/test", ("green", "red"), count=3)
    found = cli.json("train", "set", "--model", "cnn", "--steps", 20, "--batch-size", 8)
    assert (found["test_rows"], found["test_accuracy"]) == (6, 1)


@pytest.mark.slow
def test_class_weights_decide_what_the_features_cannot(cli):
    pd.DataFrame({"x": [0] * 100, "kind": ["usual"] * 80 + ["rare"] * 20}).to_csv(
        "t.csv", index=False
    )
    words = ["train", "t.csv", "--steps", 50, "--class-weights"]
    assert cli.json(*words, "rare=20")["test_accuracy"] == pytest.approx(0.2)
    cli(*words, "rar=20", status=1)
    assert "Did you mean 'rare'" in cli.err


@pytest.mark.slow
def test_a_single_step_is_reported_without_a_rate(cli, iris):
    assert re.fullmatch(r"test accuracy [\d.]+\n", cli("train", "iris.csv", "--steps", 1))


def test_the_same_command_carries_on_from_its_checkpoint(cli, iris, tmp_path):
    words = [
        "train",
        "iris.csv",
        "--steps",
        20,
        "--checkpoint-dir",
        "run",
        "--checkpoint-every",
        10,
    ]
    whole = cli.json(*words)
    finished = cli.json(*words)
    shutil.rmtree(max(path for path in (tmp_path / "run").iterdir() if path.is_dir()))
    assert whole["test_loss"] == finished["test_loss"] == cli.json(*words)["test_loss"]
    assert finished["examples_per_second"] is None


@pytest.mark.slow
def test_the_default_batch_size_divides_among_the_devices(cli, iris, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 6)
    assert cli.json("train", "iris.csv", "--steps", 1)["batch_size"] == 132


@pytest.mark.parametrize(
    ("flags", "detection", "bind"),
    [
        ("--coordinator 127.0.0.1:9 --num-processes 2 --process-id 1", "deactivate", "127.0.0.1:9"),
        ("--detect-cluster", None, None),
    ],
)
def test_clusters_are_probed_only_on_request(cli, iris, monkeypatch, flags, detection, bind):
    asked = {}

    def initialize(*args, **named):
        asked.update(named)
        raise KeyboardInterrupt

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    cli("train", "iris.csv", *flags.split(), status=130)
    assert asked == {"cluster_detection_method": detection, "coordinator_bind_address": bind}


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", [("train.csv", "test.csv"), ("training/a.parquet", "dev/a.parquet")]
)
def test_a_folder_of_splits_trains_on_one_and_tests_on_the_other(cli, iris, tmp_path, names):
    shouting = iris[::5].rename(columns=str.upper)
    for name, frame in zip(names, [iris.drop(shouting.index), shouting], strict=True):
        path = tmp_path / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        getattr(frame, f"to_{path.suffix[1:]}")(path, index=False)
    found = cli.json("train", "data", "--label", "Variety", "--steps", 100)
    assert (found["label"], found["train_rows"], found["test_rows"]) == ("variety", 120, 30)
    assert found["test_accuracy"] >= 0.9
    assert "several splits" in cli.error("inspect", "data")


@pytest.mark.slow
def test_a_test_file_without_labels_is_left_alone(cli, iris, tmp_path):
    (tmp_path / "data").mkdir()
    iris[::2].to_csv("data/train.csv", index=False)
    iris[1::2].drop(columns="variety").to_csv("data/test.csv", index=False)
    found = cli.json("train", "data", "--steps", 1)
    assert (found["train_rows"], found["test_rows"]) == (60, 15)


def test_names_that_differ_only_in_case_need_the_exact_spelling():
    assert match_columns(["AGE", "kg"], ["KG", "age", "kg"], "t.csv") == ["age", "kg"]
    for wanted, columns in [(["Age"], ["age", "AGE"]), (["Age", "AGE"], ["age"])]:
        with pytest.raises(ValueError, match="t.csv.*apart from case"):
            match_columns(wanted, columns, "t.csv")
    with pytest.raises(ValueError, match="no field 'A'"):
        match_columns(["a", "A"], ["a"], "t.csv")


@pytest.mark.parametrize(
    ("labels", "given", "classes", "ids"),
    [
        ([1, 0, -1], None, ["-1", "0", "1"], [2, 1, 0]),
        ([10, 2, -1], ["2", "10"], ["2", "10"], [1, 0, -1]),
        ([10, 2, 10], None, ["2", "10"], [1, 0, 1]),
        ([1.0, np.nan, 0.0], None, ["0", "1"], [1, -1, 0]),
        (["elm", "NA", "oak"], ["oak", "elm"], ["oak", "elm"], [1, -1, 0]),
    ],
)
def test_labels_become_classes(labels, given, classes, ids):
    rows = jd.from_arrays({"x": [0.5, 1.5, 2.5], "y": labels})
    made = task.make_task(rows, rows, "y", None, classes=given)
    assert (made.classes, made.test.column("y").tolist()) == (classes, ids)


@pytest.mark.slow
@pytest.mark.parametrize("labels", [[-1, 0, 1, 2], ["elm", "NA", "oak"]])
def test_a_label_with_two_readings_is_refused_as_from_csv_refuses_it(cli, labels):
    pd.DataFrame({"x": np.arange(12) % 5, "y": np.resize(labels, 12)}).to_csv("t.csv", index=False)
    advice = re.search(r"two readings. Pass (.*) if it means no", cli.error("train", "t.csv"))[1]
    assert (
        cli.json("train", "t.csv", "--steps", 1, *advice.split())["classes"] == advice.split()[1:]
    )


@pytest.mark.parametrize(
    ("name", "values"), [("price", np.arange(15) * 7 + 90), ("label", np.r_[20:60, [30] * 200])]
)
def test_quantities_are_no_classes_in_a_short_table_or_under_the_name_label(cli, name, values):
    pd.DataFrame({"x": values % 3, name: values}).to_csv("t.csv", index=False)
    assert "--task regress" in cli.error("train", "t.csv")


def test_a_category_may_have_many_values():
    towns = [f"t{i % 300:03}" for i in range(1500)]
    rows = jd.from_arrays({"town": towns, "y": np.arange(1500) % 2})
    made = task.make_task(rows, rows, "y", None)
    np.testing.assert_array_equal(made.test.column(made.input), np.tile(np.eye(300), (5, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_a_frames_index_is_no_feature_whatever_its_name_and_values(cli, format):
    index = pd.Index(np.arange(40) // 2 * 50, name="seen" if format == "parquet" else None)
    frame = pd.DataFrame({"x": np.arange(40) % 3, "y": np.arange(40) // 20}, index)
    getattr(frame, f"to_{format}")(f"t.{format}")
    assert cli.json("train", f"t.{format}", "--steps", 1)["features"] == ["x"]


def test_a_copy_of_the_training_file_is_no_test(cli, iris):
    copy = shutil.copy("iris.csv", "other.csv")
    assert "150 rows of --test" in cli.error("train", "iris.csv", "--test", copy)


@pytest.mark.slow
def test_a_finished_run_refuses_other_flags_unless_it_is_extended(cli, iris):
    words = ["train", "iris.csv", "--quiet", "--checkpoint-dir", "run", "--steps"]
    cli(*words, 4)
    assert "--steps 4, not 3" in cli.error(*words, 3)
    for flags in ("--learning-rate 0.1", "--class-weights balanced"):
        assert f"a run with {flags.split()[0]}" in cli.error(*words, 4, *flags.split())
    for flags in ("--seed 1", "--batch-size 8", "--holdout 0.5", "--blocks"):
        cli.error(*words, 4, *flags.split())
    assert cli.json(*words, 6, "--learning-rate", 0.1)["steps"] == 6


@pytest.mark.parametrize(
    "names",
    ["train.csv test.parquet", "train.csv test.csv sample.parquet", "train.csv test.jsonl"],
)
def test_a_folder_whose_splits_differ_in_format_is_refused(cli, tmp_path, names):
    (tmp_path / "data").mkdir()
    for name in names.split():
        (tmp_path / "data" / name).write_text("x,y\n")
    assert "one format" in cli.error("train", "data")
