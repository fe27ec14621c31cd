"""`damaged="replace"`."""

from pathlib import Path

import numpy as np
import pytest

import jaxdata as jd
from jaxdata._images.codec import encode_png
from tests.core.sources import Counting, numbered, take

pytestmark = pytest.mark.filterwarnings("ignore:Reading .* without a cache")


def records(folder, shards):
    """300 rows, of which the last of each shard is damaged."""
    paths = jd.write_tfrecords(numbered(300), folder / "n", shards=shards)
    for path in map(Path, paths):
        data = path.read_bytes()
        path.write_bytes(data[:-6] + b"\xff" + data[-5:])
    return jd.from_tfrecords(paths)


@pytest.mark.parametrize("options", [{}, pytest.param({"processes": 2}, marks=pytest.mark.slow)])
def test_only_the_damaged_slots_change_and_each_row_is_logged_once(tmp_path, caplog, options):
    ds = records(tmp_path, 3)
    with ds.stream(60, damaged="replace", **options) as stream:
        got = take(stream, 10)
    assert sorted(record.message.count("record 99") for record in caplog.records) == [1, 1, 1]
    clean = take(numbered(300).stream(60), 10)
    np.testing.assert_array_equal(got != clean, clean % 100 == 99)
    halves = [take(ds.stream(60, damaged="replace", shard=(i, 2)), 10) for i in range(2)]
    np.testing.assert_array_equal(np.hstack(halves), got)


@pytest.mark.parametrize("options", [{}, pytest.param({"processes": 2}, marks=pytest.mark.slow)])
def test_more_than_one_percent_raises(tmp_path, options):
    stream = records(tmp_path, 4).stream(30, damaged="replace", **options)
    with stream, pytest.raises(jd.DataError, match=r"4 of 300 rows.*drop_damaged"):
        take(stream, 10)


def test_a_run_that_stopped_at_a_damaged_row_resumes_with_replace(tmp_path):
    ds = records(tmp_path, 1)
    with pytest.raises(jd.DataError, match="record 299"):
        take(ds.stream(30), 10)
    ds.stream(30, damaged="replace").set_state(ds.stream(30).get_state())


def test_the_replacement_is_of_the_same_dataset(tmp_path):
    other = jd.from_arrays({"id": np.full(300, -1), "label": np.zeros(300, np.int64)})
    stream = jd.mix([records(tmp_path, 3), other], 60, damaged="replace", source="from")
    for batch in map(stream.at, range(20)):
        assert ((batch["id"] == -1) == batch["from"]).all() and batch["from"].sum() == 30


def test_errors_of_input_and_output_still_raise(tmp_path):
    with pytest.raises(OSError, match="row 5"):
        next(jd.Dataset(Counting(200, broken=5)).stream(200, damaged="replace"))
    stream = records(tmp_path, 3).stream(300, damaged="replace")
    next(tmp_path.glob("n*00002-of*")).unlink()
    with pytest.raises(jd.DataError, match="removed"):
        next(stream)


def test_a_picture_that_fails_in_a_transform_is_replaced_but_one_of_another_size_is_not(tmp_path):
    (tmp_path / "a").mkdir()
    for i in range(120):
        data = encode_png(np.full((8, 9 if i == 33 else 8, 3), i, np.uint8))
        (tmp_path / "a" / f"{i:03}.png").write_bytes(data[:40] if i == 50 else data)
    ds = jd.from_images(tmp_path, cache=False)
    crop = jd.images.random_resized_crop(4)
    batch = next(ds.stream(120, shuffle=False, transform=crop, damaged="replace"))
    assert np.flatnonzero(batch["image"][:, 0, 0, 0] != np.arange(120)).tolist() == [50]
    with pytest.raises(jd.DataError, match=r"033\.png"):
        next(ds.stream(120, damaged="replace"))


def test_replacing_keeps_the_bucket_and_the_weights_and_precedes_a_batch_transform():
    def check(row):
        if row["id"] == 7:
            raise jd.DataError("row 7 is damaged")
        return row

    ds = jd.from_arrays({"id": np.arange(200)}).map(check)
    ds = ds.with_columns(x=[[i] * (1 + i % 2) for i in range(200)])
    options = {"buckets": {"x": [1, 2]}, "weights": np.arange(200) < 20, "damaged": "replace"}
    stream = ds.stream(10, batch_transform=lambda batch, rng: batch, **options)
    for batch in map(stream.at, range(30)):
        assert 7 not in batch["id"] and batch["id"].max() < 20 and len({*batch["id"] % 2}) == 1
