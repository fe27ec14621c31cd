import io
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxdata as jd
from jaxdata._cli import main
from jaxdata._cli.source import Loader
from jaxdata._core.errors import advise
from jaxdata._core.transforms.drop_damaged import Check


@pytest.fixture
def shards(tmp_path):
    """Three files of 100 records."""
    dataset = jd.from_arrays({"x": np.arange(300, dtype=np.float32)})
    return [Path(path) for path in jd.write_tfrecords(dataset, tmp_path / "d", shards=3)]


def spoil(path, record):
    data = bytearray(path.read_bytes())
    end = 0
    for _ in range(record + 1):
        end += 16 + int.from_bytes(data[end : end + 8], "little")
    data[end - 5] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
def test_a_table_is_summarised_as_pandas_would(cli, iris):
    found = cli.json("inspect", "iris.csv", "--label", "variety", "--plot", "plot.png")
    width = found["fields"]["petal width (cm)"]
    assert width["std"] == pytest.approx(iris["petal width (cm)"].std(ddof=0))
    assert found["fields"]["variety"]["counts"] == iris["variety"].value_counts().to_dict()
    assert Image.open("plot.png").width > 100
    assert "Checked 10 records of 150: none damaged" in cli("inspect", "iris.csv", "--limit", 10)


def test_every_damaged_record_is_listed_and_left_out(cli, shards):
    damaged = [1, 31, 32, 150, 299]
    for row in damaged:
        spoil(shards[row // 100], row % 100)
    found = cli.json("inspect", "d*-of-*", status=1)
    assert [item["row"] for item in found["damaged"]] == damaged
    assert f"{shards[1].name}, record 50" in found["damaged"][3]["error"]
    assert found["fields"]["x"]["mean"] == pytest.approx(np.delete(np.arange(300), damaged).mean())
    assert "5 damaged records" in cli.err


def test_damage_that_stops_a_file_opening_is_listed_in_full(cli, shards):
    for record in (0, 40, 99):
        spoil(shards[1], record)
    found = cli.json("inspect", shards[1], status=1)
    places = [item["location"].split(", ")[1].split(" (")[0] for item in found["damaged"]]
    assert places == ["record 0", "record 40", "record 99"]


def test_short_and_missing_files_do_not_hide_damage_in_the_others(cli, shards):
    shards[1].unlink()
    shards[0].write_bytes(shards[0].read_bytes()[:-3])
    spoil(shards[2], 7)
    text = cli("inspect", "d*-of-*", status=1)
    assert f"{shards[0].name}, record 99" in text
    assert f"{shards[1].name} is missing" in text
    assert f"{shards[2].name}, record 7" in text


@pytest.mark.slow
def test_damaged_pictures_are_named_and_the_grid_shows_the_rest(cli, make_photos):
    broken = [make_photos() / "green/0.png", Path("photos/red/5.png").absolute()]
    broken[0].write_bytes(b"not a picture")
    broken[1].write_bytes(broken[1].read_bytes()[:200])
    found = cli.json("inspect", "photos", "--grid", "grid.png", status=1)
    assert [Path(item["location"]) for item in found["damaged"]] == broken
    assert found["fields"]["label"]["counts"] == {"green": 9, "red": 9}
    assert Image.open("grid.png").width > 100


@pytest.mark.slow
def test_pictures_of_several_sizes_are_no_damage(cli, make_photos):
    Image.new("RGB", (5, 30)).save(make_photos() / "red/tall.png")
    image = cli.json("inspect", "photos", "--grid", "grid.png")["fields"]["image"]
    assert (image["smallest"], image["largest"]) == ([12, 5, 3], [30, 16, 3])
    assert "--image-size" in cli.error("train", "photos")
    assert "--image-size" in cli.error("bench", "photos")


def test_rows_with_one_fault_are_one_entry_found_in_few_reads():
    class Source:
        spec, reads = {"x": jd.Field((), int)}, 0

        def __len__(self):
            return 40_000

        def read(self, rows, fields):
            self.reads += 1
            if ((rows >= 1000) & (rows < 30_000)).any():
                raise jd.DataError("shard 1 is cut short")
            return {"x": rows}

    check = Check((jd.Dataset(source := Source()))._view)
    assert sum(len(batch["x"]) for batch in check) == 11_000
    assert [(item.row, item.count) for item in check.damage] == [(1000, 29_000)]
    assert source.reads < 200


def test_warnings_are_prefixed_and_advise_flags(cli, monkeypatch):
    def load(self, **changes):
        advise("It is slow. Pass classes=['elm', 'oak'].")
        return jd.from_arrays({"x": [1]})

    monkeypatch.setattr(Loader, "open", load)
    with warnings.catch_warnings(action="always"):
        cli("inspect", "t.csv", "--format", "csv")
    assert cli.err == "jaxdata: warning: It is slow. Pass --classes elm oak.\n"


def test_a_report_escapes_what_the_code_page_lacks(cli, monkeypatch):
    Path("t.csv").write_bytes("n,fruit\n1,梨\n2,梨\n3,poiré\n".encode())
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp850"))
    assert main(["inspect", "t.csv"]) == 0
    assert r"\u68a8 (2), poiré (1)" in written.getvalue().decode("cp850")


@pytest.mark.slow
def test_step_lists_the_lines_that_a_run_trained_on(cli, iris, monkeypatch, tmp_path):
    streams, fit = [], jd.fit
    monkeypatch.setattr(jd, "fit", lambda *args, **kw: streams.append(args[2]) or fit(*args, **kw))
    flags = "--label", "variety", "--steps", 2, "--batch-size", 16, "--seed", 3
    cli("train", "iris.csv", *flags, "--checkpoint-dir", "run")
    monkeypatch.chdir(tmp_path / "run")
    rows = cli.json("inspect", ".", "--step", 1)
    lines = [int(row["place"].rpartition("line ")[2]) for row in rows]
    classes = iris["variety"].astype("category").cat.codes
    assert [classes[line - 2] for line in lines] == streams[0].at(1)["variety"].tolist()
    assert "iris.csv" in cli("inspect", ".", "--step", 0)
    iris[::-1].to_csv(tmp_path / "iris.csv", index_label="Id")
    assert "has changed since" in cli.error("inspect", ".", "--step", 1)
