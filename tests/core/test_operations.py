"""concat, with_columns, filter, drop_damaged, batched map, grouped split, pad and indexables."""

import datetime
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxdata as jd
from tests.core.sources import Counting, numbered, take

NAMES = ("ash", "elm", "oak")


def trees(n=12):
    return jd.from_arrays(
        {"id": np.arange(n), "label": pd.Series(NAMES * (n // 3), dtype="category")}
    )


def ragged():
    return jd.from_arrays({"x": [[1, 2, 3], [], [4]], "words": [["a"], ["b", "c"], []]})


@pytest.mark.parametrize("width", [1, 40_000])
@pytest.mark.parametrize("layout", ["whole", "sliced", "runs", "many", "nested", "uncached"])
def test_concat_streams_as_the_joined_arrays_do(layout, width, monkeypatch):
    monkeypatch.setattr("jaxdata._core.view._MAX_COPIED_BYTES", 1 << 20)
    values = np.arange(300, dtype=np.uint8)[:, None].repeat(width, 1)
    a, b = (jd.from_arrays({"x": v, "id": v[:, 0]}) for v in (values[:100], values[100:]))
    joined, rows = {
        "whole": (jd.concat([a, b[:0], b]), np.r_[:300]),
        "sliced": (jd.concat([b[::2], a, b[[7, 3]]])[::-1], np.r_[100:300:2, :100, 107, 103][::-1]),
        "runs": (jd.concat([b[20:50], a[9:3], a[:-7]])[1:], np.r_[121:150, :93]),
        "many": (jd.concat([a, b] * 3), np.tile(np.r_[:300], 3)),
        "nested": (jd.concat([jd.concat([b, a])[150:], a[5:]]), np.r_[250:300, :100, 5:100]),
        "uncached": (jd.concat([a.map(lambda e: e), b]), np.r_[:300]),
    }[layout]
    expected = jd.from_arrays({"x": values[rows], "id": values[rows, 0]})
    np.testing.assert_equal(joined.to_arrays(), expected.to_arrays())
    ours, theirs = joined.stream(16), expected.stream(16)
    np.testing.assert_equal([next(ours) for _ in range(40)], [next(theirs) for _ in range(40)])


def test_concat_refuses_fields_that_disagree():
    other = jd.from_arrays({"id": [0], "label": pd.Series(["fir"], dtype="category")})
    with pytest.raises(ValueError, match="'label'.*other class names"):
        jd.concat([trees(), other])
    with pytest.raises(ValueError, match="'label'.*absent"):
        jd.concat([trees(), trees().select("id")])
    with pytest.raises(TypeError, match="list"):
        jd.concat(trees())


@pytest.mark.parametrize(
    "operation",
    [
        lambda ds: jd.concat([ds, ds]),
        lambda ds: ds.with_columns(extra=np.ones(12)),
        lambda ds: ds.with_columns(label=np.zeros(12, int)),
        lambda ds: ds.filter(lambda e: e["id"] > 3),
        lambda ds: ds.drop_damaged(),
        lambda ds: ds.map(lambda b: b | {"id": b["id"] + 1}, batched=True),
        lambda ds: ds.split([0.5, 0.5], group="id")[0],
    ],
)
def test_class_names_survive(operation):
    assert operation(trees()).spec["label"].names == NAMES


def test_with_columns_adds_and_replaces_without_reading_the_rest():
    source = Counting(6)
    ds = jd.Dataset(source)[::-1].with_columns({"a/b": list("uvwxyz")}, label=np.arange(6.0))
    assert (ds.column("label").tolist(), source.reads) == ([0, 1, 2, 3, 4, 5], [])
    assert ds[1] == {"id": 4, "label": 1, "a/b": "v"}
    with pytest.raises(ValueError, match="5 values.*6 rows"):
        ds.with_columns(short=np.arange(5))
    states = [numbered(6).with_columns(w=[k] * 6).stream(2).get_state() for k in (0, 1)]
    assert states[0] != states[1]
    assert trees().with_columns(label=np.arange(12)).spec["label"].names is None


@pytest.mark.parametrize("batched", [False, True])
def test_filter_keeps_the_rows_that_pass(batched):
    kept = numbered(20_000)[::-1].filter(lambda e: e["id"] % 7 == 0, batched)
    assert kept.column("id").tolist() == list(range(0, 20_000, 7))[::-1]
    with pytest.raises(TypeError, match="row 0: filter's function must return"):
        numbered(5).filter(lambda e: None, batched)


def test_drop_damaged_names_each_fault_but_raises_for_a_lost_file(tmp_path):
    paths = jd.write_tfrecords(numbered(90), tmp_path / "n", shards=3)
    ds = jd.from_tfrecords(paths, cache=False)
    for path in paths[:2]:
        data = Path(path).read_bytes()
        Path(path).write_bytes(data[:-6] + b"\xff" + data[-5:])
    with pytest.warns(jd.JaxdataWarning) as caught:
        sound = jd.from_tfrecords(paths).drop_damaged()
    assert sound.column("id").tolist() == [i for i in range(90) if i not in (29, 59)]
    assert all(f"{path}, record 29" in str([each.message for each in caught]) for path in paths[:2])
    Path(paths[2]).unlink()
    with pytest.raises(jd.DataError, match="removed"):
        ds[60:].drop_damaged()


@pytest.mark.parametrize("batched", [False, True])
def test_drop_damaged_after_map_drops_the_rows_that_map_samples(tmp_path, batched):
    paths = jd.write_tfrecords(numbered(90), tmp_path / "n", shards=3)
    for path in paths:
        data = Path(path).read_bytes()
        Path(path).write_bytes(data[:-6] + b"\xff" + data[-5:])
    ds = jd.from_tfrecords(paths)[29:]
    mapped = ds.map(lambda e: {"minus": -e["id"]}, batched=batched)
    assert mapped.drop_damaged().column("minus").tolist() == [-i for i in range(30, 89) if i != 59]
    with pytest.raises(jd.DataError, match="record 29"):
        mapped.to_arrays()
    with pytest.raises(jd.DataError, match="record 29"):
        ds[:1].map(lambda e: e, batched=batched)


def map_tokens(rows, dtype="uint16"):
    spec = {"tokens": jd.Field((None,), dtype)}
    return numbered(len(rows)).map(
        lambda b: {"tokens": [rows[i] for i in b["id"]]}, spec=spec, batched=True
    )


@pytest.mark.parametrize("kind", [list, np.array])
@pytest.mark.parametrize(("odd", "dtype"), [(65535, "uint16"), (-100, "int32"), (2**40, "int64")])
def test_token_ids_keep_their_values(kind, odd, dtype):
    rows = [[i, odd if i == 1500 else 7][: i % 7] for i in range(2500)]
    column = map_tokens([kind(row) for row in rows], dtype).column("tokens")
    assert [row.tolist() for row in column] == rows
    assert {row.dtype for row in column} == {np.dtype(dtype)}


@pytest.mark.parametrize("kind", [list, np.array])
@pytest.mark.parametrize("bad", [65536, -1, 0.5, 2**32 + 1])
def test_a_token_id_that_does_not_fit_is_refused_by_its_row(kind, bad):
    rows = [kind([1, bad if i == 1500 else 2]) for i in range(2500)]
    with pytest.raises(jd.DataError, match="row 1500, field 'tokens'"):
        map_tokens(rows).column("tokens")


@pytest.mark.slow
def test_tokenizing_takes_memory_for_neither_the_longest_text_nor_all_lists(tmp_path):
    def tokenize(batch):
        return {"tokens": [list(range(300, 400)) for _ in batch["text"]]}

    tracemalloc.start()
    try:
        texts = jd.from_arrays({"text": ["long" * 2500, *["short"] * 5000]})
        spec = {"tokens": jd.Field((None,), "uint16")}
        texts.map(tokenize, spec=spec, batched=True).cache(tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12e6  # texts of equal width take 200 MB, and all the lists 20 MB


def test_a_batched_map_names_the_row_that_it_fails_on():
    inverse = numbered(999).map(lambda b: {"x": [1 / (int(i) - 5) for i in b["id"]]}, batched=True)
    with pytest.raises(ZeroDivisionError, match="this row alone: row 5"):
        inverse.to_arrays()


def test_a_batched_map_equals_the_map_of_each_row():
    def each(e):
        return {"double": e["id"] * 2.0, "ids": list(range(e["id"] % 4)), "text": str(e["id"])}

    def whole(b):
        ids = [list(range(i % 4)) for i in b["id"]]
        return {"double": b["id"] * 2.0, "ids": ids, "text": b["id"].astype(str)}

    ours, theirs = numbered(50).map(whole, batched=True), numbered(50).map(each)
    assert ours.spec == theirs.spec
    np.testing.assert_equal(list(ours[::-3]), list(theirs[::-3]))
    with pytest.raises(ValueError, match="one value of 'id' for each row"):
        numbered(9).map(lambda b: {"id": b["id"][1:]}, batched=True)
    late = numbered(999).map(lambda b: {"v": [[0] * (1 + (i == 5)) for i in b["id"]]}, batched=True)
    with pytest.raises(jd.DataError, match="row 5, field 'v'.*spec="):
        late.to_arrays()


@pytest.mark.parametrize("stratify", [None, "label"])
def test_no_group_is_in_two_parts(stratify):
    patients = np.random.default_rng(0).integers(300, size=3000)
    ds = jd.from_arrays({"patient": patients.astype(str), "label": patients % 5 == 0})
    parts = ds.split([0.6, 0.1, 0.3], 1, stratify, group="patient")
    held = [set(part.column("patient")) for part in parts]
    assert sum(map(len, held)) == len(set(patients))
    np.testing.assert_allclose([len(part) for part in parts], [1800, 300, 900], atol=25)
    if stratify:
        np.testing.assert_allclose([p.column("label").mean() for p in parts], 0.2, atol=0.05)
    assert held[1] != set(ds.split([0.6, 0.1, 0.3], 2, group="patient")[1].column("patient"))


DAYS = [datetime.date(2020, 1, 1 + i % 10) for i in range(40)]


@pytest.mark.parametrize(
    "add",
    [
        lambda ds: ds.with_columns(day=DAYS),
        lambda ds: ds.with_columns(day=pd.to_datetime(DAYS)),
        lambda ds: ds.map(lambda e: {"day": DAYS[e["id"]]}),
        lambda ds: ds.map(lambda b: {"day": [DAYS[i] for i in b["id"]]}, batched=True),
    ],
)
def test_added_dates_can_be_the_groups_of_a_split(add):
    parts = add(numbered(40)).split([0.7, 0.3], group="day")
    first, second = (set(part.column("day").astype("M8[D]").tolist()) for part in parts)
    assert (len(first), len(second), first | second) == (7, 3, set(DAYS))


def test_a_grouped_split_keeps_its_parts_for_a_seed():
    part = numbered(12, classes=6).split([0.5, 0.5], seed=3, group="label")[0]
    assert part.column("id").tolist() == [0, 2, 3, 6, 8, 9]


@pytest.mark.parametrize("make", [ragged, lambda: ragged().map(lambda e: e)])
def test_pad_takes_values_and_a_side(make):
    left = make().pad({"x": 2, "words": 2}, True, value={"x": -7, "words": "_"}, side="left")
    found = {name: column.tolist() for name, column in left.to_arrays().items()}
    assert found["x"] == [[1, 2], [-7, -7], [-7, 4]]
    assert found["x_mask"] == [[True, True], [False, False], [False, True]]
    assert (found["x_length"], found["words"][0]) == ([2, 0, 1], ["_", "a"])
    assert make().pad({"x": 3}, value=9).column("x").tolist() == [[1, 2, 3], [9, 9, 9], [4, 9, 9]]
    with pytest.raises(ValueError, match="'x' with 0.5"):
        make().pad({"x": 3}, value=0.5)
    states = [make().pad({"x": 3}, value=v).stream(2).get_state() for v in (None, 1)]
    assert states[0] != states[1]


class Pairs:
    def __init__(self, broken=None):
        self.broken, self.buffer = broken, np.zeros(2, np.float32)

    def __len__(self):
        return 100

    def __getitem__(self, i):
        if i == self.broken:
            raise KeyError("lost")
        return np.full(2 + (i == 50), i, np.float32), i % 3


def test_an_indexable_is_a_dataset():
    spec = {"X": jd.Field((None,), "float32"), "y": jd.Field((), int, names=NAMES)}
    ds = jd.Dataset(Pairs(), spec=spec)
    assert ds.spec == spec
    np.testing.assert_array_equal(
        take(ds.stream(8), 20, "y"), take(numbered(100).stream(8), 20, "label")
    )
    assert ds.cache()[50]["X"].tolist() == [50, 50, 50]
    assert jd.Dataset([{"a": {"b": "text"}}])[0] == {"a/b": "text"}


def test_the_faults_of_an_indexable_name_the_row():
    with pytest.raises(jd.DataError, match=r"Pairs\[50\], field 'X'.*spec="):
        jd.Dataset(Pairs()).to_arrays()
    with pytest.raises(KeyError, match=r"Pairs\[7\]"):
        jd.Dataset(Pairs(broken=7))[7]

    class Random(Pairs):
        rng = np.random.default_rng(0)

        def __getitem__(self, i):
            return {"x": self.rng.random()}

    with pytest.raises(ValueError, match="transform="):
        jd.Dataset(Random())


def test_a_value_too_long_to_pad_raises_at_its_own_step():
    values = [[i] * (1 + 2 * (i == 21)) for i in range(40)]
    stream = jd.from_arrays({"x": values}).pad({"x": 2}).stream(2, shuffle=False)
    assert take(stream, 10, "x")[..., 0].ravel().tolist() == list(range(20))
    with pytest.raises(jd.DataError, match="row 21"):
        next(stream)


def test_wrapping_a_dataset_keeps_its_class_names():
    assert jd.Dataset(trees()).spec == trees().spec


def test_columns_come_from_a_data_frame_or_a_bare_categorical():
    more = trees(3).with_columns(pd.DataFrame({"age": [5, 6, 7]}), side=pd.Categorical([*"lrl"]))
    assert more.column("age").tolist() == [5, 6, 7]
    assert (more.spec["side"].names, more.column("side").tolist()) == (("l", "r"), [0, 1, 0])


def test_a_filter_on_a_class_name_points_to_where():
    with pytest.raises(ValueError, match="empty dataset.*sees class ids.*use where"):
        trees().filter(lambda example: example["label"] == "oak").stream(1)


def test_values_in_place_of_a_group_field_point_to_with_columns():
    with pytest.raises(TypeError, match="with_columns"):
        trees().split([0.5, 0.5], group=np.arange(12))


@pytest.mark.parametrize("stored", ["records", "parquet"])
def test_a_mask_without_channels_is_resized_with_its_image(tmp_path, stored):
    import pyarrow as pa
    import pyarrow.parquet as pq

    masks = np.arange(2 * 8 * 8, dtype=np.uint8).reshape(2, 8, 8)
    spec = {"mask": jd.Field((8, 8), "uint8", kind="mask")}
    if stored == "records":
        rows = jd.Dataset([{"mask": mask} for mask in masks], spec=spec)
        jd.write_tfrecords(rows, tmp_path / "a")
        ds = jd.from_tfrecords(tmp_path / "a-*", image_size=4)
    else:
        pq.write_table(pa.table({"mask": masks.tolist()}), tmp_path / "a.parquet")
        ds = jd.from_parquet(tmp_path / "a.parquet", spec=spec, image_size=4)
    np.testing.assert_array_equal(ds.to_arrays()["mask"], masks[:, 1::2, 1::2])


def test_padding_is_never_taken_for_items():
    ds = jd.from_arrays({"t": [[1, 2, 3], [4, 5]], "m": [[0, 1, 1], [0, 1]]})
    for filled in (ds.select("t").pad({"t": 4}), ds.select("t").pack({"t": 4})):
        with pytest.raises(ValueError, match="already padded or packed"):
            filled.pack({"t": 8})
        with pytest.raises(ValueError, match="already padded or packed"):
            filled.explode("t")
    apart = ds.pad({"t": 5}, side="left").pad({"m": 5}).to_arrays()
    with pytest.raises(ValueError, match="different sides"):
        jd.preprocess.next_token("t", mask="m")(apart)
