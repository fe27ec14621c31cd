import numpy as np
import pandas as pd
import pytest

import jaxdata as jd
from jaxdata._cli import task
from jaxdata._cli.common import one_line


def test_a_quantity_is_refused_as_classes_and_learnt_by_regression(cli):
    area = np.random.default_rng(0).uniform(30, 130, 300)
    frame = pd.DataFrame({"area": area, "rent": (area + 400).astype(int)})
    frame.sample(frac=1, random_state=0).to_csv("flats.csv")
    assert "--task regress" in cli.error("train", "flats.csv")
    found = cli.json("train", "flats.csv", "--task", "regress", "--steps", 100)
    assert found["test_mae"] <= found["test_rmse"] < frame["rent"].std() / 5
    assert "Leaving out '0': a row counter" in cli.err


def test_fields_that_are_left_out_are_named_with_the_reason():
    rows = np.arange(40)
    columns = {"No": rows + 1, "cost": rows**2, "note": rows.astype(str), "y": rows % 2}
    made = task.make_task(*jd.from_arrays(columns).split([0.8, 0.2]), "y", None)
    assert made.features == ["cost"]
    assert made.dropped == {"No": "a row counter", "note": "text that seldom repeats"}


def test_a_file_is_told_by_its_content_when_its_name_says_nothing(cli, tmp_path):
    (tmp_path / "runs.dat").write_text("1.5 2\n2.5 3\n")
    assert cli.json("inspect", "runs.dat")["rows"] == 2
    (tmp_path / "runs.bin").write_text('{"a": 1}\n')
    assert "seems to be JSON" in cli.error("inspect", "runs.bin")


def test_advice_can_be_typed_as_it_is_printed(cli, tmp_path, make_photos):
    (tmp_path / "t.csv").write_text("a,b\nx,1\ny,2\nTotal,3\n")
    assert "--skip-footer 1 to leave" in cli.error("inspect", "t.csv")
    assert cli.json("inspect", "t.csv", "--skip-footer", 1)["rows"] == 2
    (tmp_path / "y.txt").write_text("red/0.png 1\nred/1.png 0\n")
    words = ["inspect", make_photos(), "--labels", "y.txt"]
    assert "--unlabelled drop." in cli.error(*words)
    assert cli.json(*words, "--unlabelled", "drop")["rows"] == 2


@pytest.mark.parametrize(
    ("advice", "typed"),
    [
        ("header=True or header=False.", "--header yes or --header no."),
        (r"delimiter=';' or delimiter='\t';", r"--delimiter ';' or --delimiter '\t';"),
        ("columns=('id', ['a b', 'c']).", "--columns id 'a b' c."),
        ("image_size=(height, width), or encoding=.", "--image-size, or --encoding."),
        ("data/header=1/x.csv", "data/header=1/x.csv"),
    ],
)
def test_arguments_in_a_message_become_flags(advice, typed):
    assert one_line(advice) == typed
