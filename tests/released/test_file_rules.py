"""States and caches from before shards were sorted by number and Hive's folders gave fields.

A list of files is still read as 0.2 read a folder: in that order, and with no fields from folders.
"""

import ast
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxdata as jd


def write(path, first):
    path.parent.mkdir(parents=True, exist_ok=True)
    ids = range(first, first + 6)
    pq.write_table(pa.table({"id": ids, "tokens": [[i] * (1 + i % 3) for i in ids]}), path)
    return str(path)


@pytest.fixture
def as_text(tmp_path):
    return sorted(write(tmp_path / "shards" / f"part.{i}.parquet", 10 * i) for i in range(12))


@pytest.fixture
def partitions(tmp_path):
    return [write(tmp_path / "table" / f"year={y}" / "part.parquet", y) for y in (2010, 2020)]


STREAMS = {
    "plain": lambda ds: ds.stream(4),
    "pad": lambda ds: ds[1:].pad({"tokens": 3}).stream(4),
    "map": lambda ds: ds.map(lambda row: {"id": -row["id"]}).cache().stream(4),
    "mix": lambda ds: jd.mix([ds[:5], jd.concat([ds[7:], ds[5:7]])], 4),
    "buckets": lambda ds: ds.stream(2, buckets={"tokens": [1, 3]}),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_state_in_the_order_of_text_names_the_list_that_resumes_it(tmp_path, as_text, kind):
    make = STREAMS[kind]
    old = make(jd.from_parquet(as_text))
    next(old)
    with pytest.raises(ValueError, match="sorted as text") as caught:
        make(jd.from_parquet(tmp_path / "shards")).set_state(old.get_state())
    (listed,) = re.findall(r"this list: (\[.*?\])", str(caught.value))
    new = make(jd.from_parquet(ast.literal_eval(listed)))
    new.set_state(old.get_state())
    np.testing.assert_array_equal(next(new)["id"], next(old)["id"])


@pytest.mark.parametrize("kind", STREAMS)
def test_a_state_is_compared_on_the_fields_that_it_had(tmp_path, partitions, kind):
    old, new = (STREAMS[kind](jd.from_parquet(each)) for each in (partitions, tmp_path / "table"))
    next(old)
    assert old.get_state()["data"] != new.get_state()["data"]
    new.set_state(old.get_state())
    np.testing.assert_array_equal(next(new)["id"], next(old)["id"])


def test_a_state_whose_fields_cannot_be_told_apart_spells_out_fields(tmp_path, partitions):
    def make(*args, **kwargs):
        return jd.from_parquet(*args, **kwargs).with_columns(year=np.arange(12)).stream(4)

    state = make(partitions).get_state()
    with pytest.raises(ValueError, match=re.escape("fields=['id', 'tokens']")):
        make(tmp_path / "table").set_state(state)
    make(tmp_path / "table", fields=["id", "tokens"]).set_state(state)


def test_a_state_of_other_partitioned_rows_is_refused(tmp_path, partitions):
    state = jd.from_parquet(partitions[::-1]).stream(4).get_state()
    with pytest.raises(ValueError, match="fingerprint"):
        jd.from_parquet(tmp_path / "table").stream(4).set_state(state)


def test_a_kept_cache_in_the_order_of_text_is_not_served(tmp_path, as_text):
    jd.from_parquet(as_text).cache(tmp_path / "kept")
    ids = jd.from_parquet(tmp_path / "shards").cache(tmp_path / "kept").column("id")
    assert ids.tolist() == sorted(ids)


def test_a_kept_cache_follows_a_partition_that_is_renamed(tmp_path):
    for year in range(2000, 2009):
        write(tmp_path / "table" / f"year={year}0" / "part.parquet", year)
    jd.from_parquet(tmp_path / "table").cache(tmp_path / "kept")
    (tmp_path / "table/year=20010").rename(tmp_path / "table/year=20015")
    assert jd.from_parquet(tmp_path / "table").cache(tmp_path / "kept")[6]["year"] == 20015
