import tracemalloc

import numpy as np
import pandas as pd
import pytest

import jaxdata as jd

# Starting a stream reserves 4 MiB, which it never touches, to tune the allocator.
ROOM = 5 << 20


def peak_bytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize("part", [np.s_[:], np.s_[:, ::2]])
def test_a_memory_map_above_2_gb_streams_without_a_copy(tmp_path, part):
    data = np.memmap(tmp_path / "x", np.uint8, "w+", shape=(3_000_000, 1024))
    data[-1] = 7
    assert peak_bytes(lambda: next(jd.from_arrays({"x": data[part]}).stream(32))) < ROOM
    assert (jd.from_arrays({"x": data[part]})[-1]["x"] == 7).all()


def test_a_numeric_frame_is_not_copied():
    frame = pd.DataFrame(np.random.default_rng(0).random((2_000_000, 4)))
    assert peak_bytes(lambda: next(jd.from_arrays(frame).stream(32))) < ROOM
    assert jd.from_arrays(frame)[9]["2"] == frame[2][9]


def test_a_frame_gives_text_classes_and_rows_by_position():
    frame = pd.DataFrame({"t": ["a", "b", "c"], "k": pd.Categorical(["y", None, "x"])}, [9, 3, 5])
    ds = jd.from_arrays(frame)
    assert ds.spec["k"].names == ("x", "y")
    assert list(ds) == [{"t": "a", "k": 1}, {"t": "b", "k": -1}, {"t": "c", "k": 0}]


def test_nested_keys_are_joined_and_text_becomes_objects():
    batch = jd.from_arrays({"a": {"b": np.array(["x", "yz"])}, "_weight": [1.0, 2.0]}).to_arrays()
    assert batch["a/b"].dtype == object
    assert batch["a/b"].tolist() == ["x", "yz"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": [1, 2, 3], "y": [1, 2]}, "'x' has 3, 'y' has 2"),
        ({}, "at least one field"),
        ({"x": 3}, "one value per row"),
        ({"_mask": [1]}, "reserved"),
        ({"x": ["a", 1]}, "'x', row 1"),
        (pd.DataFrame({"t": ["a", None]}), "'t', row 1.*missing values"),
    ],
)
def test_bad_arrays_get_one_clear_message(data, message):
    with pytest.raises(ValueError, match=message):
        jd.from_arrays(data)


def test_frame_columns_that_numpy_would_change_are_refused():
    with pytest.raises(ValueError, match="too large to be floats"):
        jd.from_arrays(pd.DataFrame({"id": pd.array([2**60 + 1, None], "Int64")}))


@pytest.mark.parametrize(
    "values",
    [
        [2**53 + 1, 0.5],
        [2**63 + 1, -1],
        [[2**60 + 1, 3], [float("nan"), 1]],
        [[2**60 + 1], [0.5, 1]],
        [[2**60 + 1, 0.5], [1]],
        [np.array([2**60 + 1]), np.array([1], np.uint64)],
        np.array([2**60 + 1, 0.5], object),
    ],
)
def test_a_large_integer_is_never_rounded(values):
    with pytest.raises(ValueError, match=r"'id'.*rounded"):
        jd.from_arrays({"id": values})


def test_large_numbers_that_keep_their_value_are_taken():
    columns = {"a": [2**60, 0.5], "b": [1e300, 3], "c": [2**63 + 1, 2**64 - 1]}
    found = jd.from_arrays(columns).to_arrays()
    assert {name: column.tolist() for name, column in found.items()} == columns


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (1, 1, 0)])
def test_an_empty_list_takes_the_axes_and_dtype_of_its_neighbours(order):
    boxes = [[[[1, 2, 3, 4]], [], [[5, 6, 7, 8], [1, 1, 2, 2]]][i] for i in order]
    for ds in (jd.from_arrays({"b": boxes}), jd.from_generator({"b": each} for each in boxes)):
        assert ds.spec["b"] == jd.Field((None, 4), "int64")
        assert [row["b"].shape for row in ds] == [(len(each), 4) for each in boxes]
        assert [row["b"].tolist() for row in ds] == boxes
