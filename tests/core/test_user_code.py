"""What map functions, transforms and sources of users' own may do without spoiling a batch."""

import itertools

import numpy as np
import pytest

import jaxdata as jd
from jaxdata._core.cache import shared
from tests.core.sources import Counting, numbered


class Table:
    """Hands out its own arrays."""

    def __init__(self, values, field):
        self.values, self.spec = values, {"x": field}

    def __len__(self):
        return len(self.values)

    def read(self, indices, fields):
        return {"x": [self.values[i] for i in indices]}


def test_stop_iteration_in_user_code_does_not_end_the_loop_silently():
    def stops(example, rng=None):
        return next(iter(())) if example["id"] == 5 else example

    source = Counting(20)
    source.read = lambda indices, fields: next(iter(()))
    for stream in (
        numbered(20).stream(4, transform=stops),
        numbered(20).map(stops).stream(4),
        jd.Dataset(source).stream(4),
    ):
        with pytest.raises(RuntimeError, match="raised StopIteration"):
            list(itertools.islice(stream, 10))


def test_map_may_return_the_same_buffer_each_time():
    buffer = np.zeros(1, np.int64)

    def fill(example):
        buffer[:] = example["id"]
        return {"x": buffer}

    assert numbered(5).map(fill).column("x").ravel().tolist() == [0, 1, 2, 3, 4]


def test_writing_to_a_batch_leaves_the_users_variable_length_arrays_alone():
    table = [np.ones(n) for n in (1, 2, 3)]
    mapped = numbered(3).map(lambda e: {"x": table[e["id"]]})
    for ds in (mapped, jd.Dataset(Table(table, jd.Field((None,), np.float64)))):
        for value in ds.column("x"):
            value[:] = 0
        assert np.concatenate(table).all()


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_a_transformed_batch_does_not_depend_on_which_example_is_done_first(order):
    def crop(example, rng):
        return example if len(example["x"]) == 2 else {"x": example["x"][:2]}

    ds = jd.from_arrays({"x": [[1, 2], [3, 4, 5], [6]]})
    batch = ds[order].stream(2, shuffle=False, transform=crop).at(0)
    assert batch["x"].dtype == np.int64
    np.testing.assert_array_equal(batch["x"], np.array([[1, 2], [3, 4]])[order])
    ragged = ds[[*order, 2]].stream(3, shuffle=False, transform=crop).at(0)["x"]
    assert [len(each) for each in ragged] == [2, 2, 1]
    with pytest.raises(jd.DataError, match="same fields, shapes"):
        ds.stream(3, transform=lambda e, rng: {"x": e["x"] / 2 if e["x"][0] > 1 else e["x"]}).at(0)


def test_a_mask_that_padding_would_overwrite_is_refused():
    with pytest.raises(ValueError, match="reserved"):
        numbered(4).map(lambda e: {**e, "_mask": e["id"] > 1})


def test_a_source_that_returns_no_dict_is_told_so():
    source = Counting(4)
    source.read = lambda indices, fields: indices
    with pytest.raises(TypeError, match="must return a dict"):
        jd.Dataset(source)[0]


def test_mapping_a_few_rows_does_not_cache_the_whole_source(tmp_path, cache_dir):
    ds = jd.from_tfrecords(jd.write_tfrecords(numbered(100), tmp_path / "n", shards=1))
    for rows, stores in ((5, 0), (50, 2)):
        ds[:rows].map(dict).to_arrays()
        assert sum(entry["kind"] == "columns" for entry in shared.entries()) == stores


@pytest.mark.parametrize(
    ("value", "fields"),
    [
        (
            [np.zeros(4, np.float32)] * 2,
            [jd.Field((4,), np.float32, kind="box", box_format=f) for f in (None, "XYWH")],
        ),
        (["a", b"a"], [jd.Field((), str), jd.Field((), bytes)]),
    ],
)
def test_mix_refuses_fields_that_only_look_alike(value, fields):
    parts = [jd.Dataset(Table([v], field)) for v, field in zip(value, fields, strict=True)]
    with pytest.raises(ValueError, match="same fields"):
        jd.mix(parts, 2)


def test_an_endless_dataset_is_refused():
    class Repeated:
        def __len__(self):
            return 2**63 - 1

        def __getitem__(self, row):
            return {"x": row % 3}

    with pytest.raises(ValueError, match="Repeated is endless"):
        jd.Dataset(Repeated())
