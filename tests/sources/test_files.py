"""The file layer's rules that are the same whatever the loader. test_contract.py has the rest."""

import itertools
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pyarrow.dataset
import pytest

import jaxdata as jd
from jaxdata._io import remote
from tests.sources.web_server import WebServer


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch, cache_dir):
    monkeypatch.chdir(tmp_path)


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{name}\n")


def read(given):
    return jd.from_text(given).column("text").tolist()


@pytest.fixture
def table():
    pd.DataFrame({"n": range(50_000)}).to_parquet("a b.parquet", row_group_size=10_000)
    return "a b.parquet"


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["503", "drop", "cut"])
def test_a_broken_http_reply_is_asked_for_again(table, fault):
    with WebServer(".", faults=[fault, fault]) as server:
        assert jd.from_parquet(f"{server.url}/{table}").column("n").tolist() == [*range(50_000)]


def test_a_server_that_stays_down_is_not_taken_for_a_missing_file(table, monkeypatch):
    monkeypatch.setattr(remote, "_HTTP_ATTEMPTS", 2)
    server = WebServer(".", faults=itertools.repeat("503"))
    with server, pytest.raises(ConnectionError, match="gave up.*503"):
        jd.from_parquet(f"{server.url}/{table}")


def test_a_server_that_ignores_ranges_is_named(table):
    with WebServer(".", ranges=False) as server, pytest.raises(jd.DataError, match="ignores range"):
        jd.from_parquet(f"{server.url}/{table}").column("n")


def test_a_glob_on_a_web_server_is_explained():
    with WebServer(".") as server, pytest.raises(jd.DataError, match="can't be searched"):
        jd.from_text(f"{server.url}/*.txt")


def test_a_store_that_knows_objects_by_blob_id_is_not_served_stale(monkeypatch):
    store, path = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}/a.txt"
    info = type(store).info

    def by_blob(self, name, **_):
        entry = {key: info(self, name)[key] for key in ("name", "size", "type")}
        return entry | {"blob_id": self.cat_file(name).hex()}

    monkeypatch.setattr(type(store), "info", by_blob)
    for text in ("one", "two"):
        store.pipe_file(path, text.encode())
        assert next(jd.from_text(path).stream(1))["text"].tolist() == [text]


def test_names_that_are_hashes_keep_their_order_as_text():
    names = [f"d/{uuid.UUID(int=7**i % 2**128)}-0.txt" for i in range(60, 80)]
    write(*names)
    assert read("d") == sorted(names)


@pytest.mark.parametrize(
    "name", ["license_plates", "readme_corpus", "_notes", "top-10-of-2020", "license/a"]
)
def test_data_with_a_name_like_metadata_is_data(name):
    write(f"d/{name}.txt")
    assert read("d") == read("d/**/*") == [f"d/{name}.txt"]


def test_shards_may_count_from_one():
    write("d/s-1-of-2.txt", "d/s-2-of-2.txt")
    assert len(read("d")) == 2


def test_a_folder_that_links_to_itself_is_read_once():
    write("d/a.txt")
    Path("d/again").symlink_to(Path("d").absolute())
    assert read("d") == ["d/a.txt"]


def test_braces_past_the_limit_are_refused():
    with pytest.raises(ValueError, match="million"):
        jd.from_text("s-{0..999999999999}.txt")


def test_partitions_equal_pyarrows():
    frame = pd.DataFrame({"x": range(12), "n": [3, 10, 2] * 4, "tag": ["a/b", "c d"] * 6})
    frame.to_parquet("d", partition_cols=["n", "tag"])
    expected = pyarrow.dataset.dataset("d", partitioning="hive").to_table().sort_by("x")
    ds = jd.from_parquet("d")
    ours = ds[np.argsort(ds.column("x"))].to_arrays()
    assert {name: column.tolist() for name, column in ours.items()} == expected.to_pydict()


def test_a_partition_can_be_declared_as_classes_and_may_be_null():
    for folder in ("k=cat/v=0.5", "k=dog/v=__HIVE_DEFAULT_PARTITION__"):
        Path("d", folder).mkdir(parents=True)
        Path("d", folder, "a.jsonl").write_text('{"x": 1}\n')
    ds = jd.from_jsonl("d", spec={"k": jd.Field((), int, names=["dog", "cat"])})
    np.testing.assert_equal([ds.column("k"), ds.column("v")], [[1, 0], [0.5, np.nan]])
    with pytest.raises(jd.DataError, match="k=cat.*'str'"):
        jd.from_jsonl("d", spec={"k": "int32"})


def test_a_redirect_keeps_its_signature():
    write("a.txt")
    with WebServer(".", query="sig=S%2Fa%7E") as server:
        assert read(f"{server.url}/moved/a.txt") == ["a.txt"]


def test_a_glob_searches_the_folders_that_stand_for_files():
    write("d/feb.txt", "d/jan.txt/part-0.txt", "d/k=1/a.txt", "d/other/b.txt")
    assert read("d/*.txt") == ["d/feb.txt", "d/jan.txt/part-0.txt"]
    assert jd.from_text("d/k=*")[0]["k"] == jd.from_text("d/k={1..1}/*")[0]["k"] == 1
    assert read("d/*/") == ["d/jan.txt/part-0.txt", "d/k=1/a.txt", "d/other/b.txt"]


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        (["TrainData.txt", "TestData.txt"], "several splits"),
        (["trainset.txt", "myDevSet.txt"], "several splits"),
        (["a.txt", "a.txt.gz"], "twice"),
        (["a.txt", "b.txt.zip"], "Unpack"),
    ],
)
def test_a_folder_that_would_give_other_rows_than_meant_is_refused(names, problem):
    write(*(f"d/{name}" for name in names))
    with pytest.raises(jd.DataError, match=problem):
        read("d")


def test_an_archive_beside_what_was_unpacked_from_it_is_passed_over():
    write("d/a.txt", "d/a.txt.zip")
    assert read("d") == ["d/a.txt"]


@pytest.mark.parametrize(
    ("log", "part"), [("_delta_log/0.json", "k=1"), ("metadata/v1.metadata.json", "data/k=1")]
)
def test_a_partition_of_a_table_with_a_log_is_refused(log, part):
    write(f"d/{log}", f"d/{part}/a.txt")
    for given in (f"d/{part}", f"d/{part}/*.txt"):
        with pytest.raises(jd.DataError, match="live files"):
            read(given)


NULL = "__HIVE_DEFAULT_PARTITION__"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["3.1", "3.10"], ["3.1", "3.10"]),
        (["1", "2.5"], [1.0, 2.5]),
        (["False", "true"], [False, True]),
        (["0", "1"], [0, 1]),
        (["9007199254740993", NULL], ["9007199254740993", ""]),
        ([NULL, "true"], ["", "true"]),
    ],
)
def test_partition_values_lose_nothing(written, expected):
    write(*(f"d/{i}/v={value}/a.txt" for i, value in enumerate(written)))
    assert repr(jd.from_text("d").column("v").tolist()) == repr(expected)


def test_a_remote_name_that_exists_is_no_pattern():
    folder = f"memory://{uuid.uuid4().hex}/v[1]"
    fsspec.filesystem("memory").pipe_file(f"{folder}/k=1/a.txt", b"one")
    assert read(folder) == read(f"{folder}/**/*") == ["one"]


def test_csv_as_spark_writes_it_is_read():
    for folder, text in {"k=1": "", "k=2": "_c0,_c1\n1,2\n"}.items():
        Path("d", folder).mkdir(parents=True)
        Path("d", folder, "part-00000.csv").write_text(text)
    assert list(jd.from_csv("d")) == [{"_c0": 1, "_c1": 2, "k": 2}]
