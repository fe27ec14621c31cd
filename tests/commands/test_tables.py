import gzip
import inspect
import re
import shlex

import numpy as np
import pandas as pd
import pytest

import jaxdata as jd
from jaxdata._cli.baseline import task
from jaxdata._cli.flags import READ_FLAGS
from jaxdata._cli.formats import LOADERS
from jaxdata._cli.messages import one_line
from tests.sources.web_server import WebServer


@pytest.mark.slow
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
    assert cli.json("inspect", "runs.bin")["format"] == "jsonl"
    (tmp_path / "runs").write_bytes(gzip.compress(b'[{"a": 1}, {"a": 2}]'))
    assert cli.json("inspect", "runs")["rows"] == 2
    (tmp_path / "sheet").write_bytes(b"PK\x03\x04" + bytes(40))
    assert "seems to be a spreadsheet" in cli.error("inspect", "sheet")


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
        ("pass decimal='.' or decimal=','.", "pass --decimal '.' or --decimal ','."),
        ("data/header=1/x.csv", "data/header=1/x.csv"),
        ("the cell 'a header=1' isn't a number", "the cell 'a header=1' isn't a number"),
        ("pass spec={'a b': 'str'}.", "pass --spec 'a b=str'."),
        ("spec={'v': Field((), int, default=0)}", "--spec 'v=Field((), int, default=0)'"),
        ("shuffle=jaxdata.Blocks(), or cache=True.", "--blocks, or --cache."),
        ("Pass download=False or resident=False.", "Pass --no-download or --no-resident."),
        ("It is slow. Pass executor=pool. Or wait.", "It is slow. Or wait."),
        ("It is odd. Pass eos=3, or boxes=('a', 'b').", "It is odd. Pass --eos 3."),
        ("No https://me:secret@host/a.csv here", "No https://host/a.csv here"),
    ],
)
def test_arguments_in_a_message_become_flags(advice, typed):
    assert one_line(advice) == typed


def test_advice_to_declare_a_type_can_be_followed(cli, tmp_path):
    (tmp_path / "t.csv").write_text("net weight,n\n" + "2.5,1\n" * 9 + "heavy,1\n" + "3,2\n")
    advice = re.search(r"--spec '.*?'", cli.error("inspect", "t.csv"))[0]
    counts = cli.json("inspect", "t.csv", *shlex.split(advice))["fields"]["net weight"]["counts"]
    assert counts == {"2.5": 9, "heavy": 1, "3": 1}
    (tmp_path / "t.jsonl").write_text('{"v": [1, 2]}\n{}\n')
    declared = "v=jaxdata.Field((2,), np.int32, default=7)"
    assert cli.json("inspect", "t.jsonl", "--spec", declared)["fields"]["v"]["mean"] == [4, 4.5]
    assert "NAME=DTYPE" in cli.error("inspect", "t.csv", "--spec", "n=Field(print(1))", status=2)


@pytest.mark.parametrize("loader", sorted(set(LOADERS.values())))
def test_every_argument_of_a_loader_has_a_flag(loader):
    _, *arguments = inspect.signature(getattr(jd, loader)).parameters
    assert set(arguments) - {"read", "download_config"} <= set(READ_FLAGS)


@pytest.mark.slow
def test_the_secrets_of_a_url_are_sent_and_never_shown_or_stored(cli, iris, tmp_path):
    iris[:8].to_json("rows.jsonl", orient="records", lines=True)
    with WebServer(tmp_path, password="hunter2", query="sig=opensesame") as server:
        url = f"http://me:hunter2@127.0.0.1:{server.server_port}/%s?sig=opensesame"
        words = ["--label", "petal width (cm)", "--task", "regress", "--checkpoint-dir", "run"]
        said = cli("train", url % "rows.jsonl", *words, "--steps", 1, "--json") + cli.err
        said += cli.error("inspect", url % "absent.jsonl")
        said += cli.error("inspect", "iris.csv", url % "extra.csv", status=2)
    said += (tmp_path / "run/jaxdata-run.json").read_text() + cli("cache", "list")
    assert "hunter2" not in said and "opensesame" not in said
