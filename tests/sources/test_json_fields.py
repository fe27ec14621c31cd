"""Fields that hold any JSON value, from every source and through every step."""

import csv
import io
import json
import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxdata as jd

CHATS = [
    [{"content": "Hé", "role": "user"}, {"content": "Yes?", "role": "assistant"}],
    [],
    [{"content": "2 + 2", "role": "user"}],
]
ANY = [
    {"a": [1, 2.5], "b": {"c": None}},
    None,
    "7",
    2**70,
    0.1,
    True,
    [1, 2.5, True],
    {},
    [[], [3]],
]
SPEC = {"value": "json"}


def same(dataset, expected):
    """Compare as text, which tells 1 from 1.0 and from True, and a list from an array."""
    assert dataset.spec["value"] == jd.Field((), "json")
    assert repr([row["value"] for row in dataset]) == repr(expected)
    assert repr(dataset[2]["value"]) == repr(expected[2])


def jsonl(folder, values):
    (folder / "a.jsonl").write_text("".join(json.dumps({"value": v}) + "\n" for v in values))
    return jd.from_jsonl(folder / "a.jsonl", spec=SPEC)


def table(folder, values):
    with open(folder / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([("id", "value"), *enumerate(map(json.dumps, values))])
    return jd.from_csv(folder / "a.csv", spec=SPEC)


def parquet(folder, values):
    pq.write_table(pa.table({"value": [*map(json.dumps, values)]}), folder / "a.parquet")
    return jd.from_parquet(folder / "a.parquet", spec=SPEC)


def tar(folder, values):
    with tarfile.open(folder / "a.tar", "w") as archive:
        for i, value in enumerate(values):
            info, data = tarfile.TarInfo(f"{i}.value"), json.dumps(value).encode()
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return jd.from_webdataset(folder / "a.tar", spec=SPEC)


def generator(folder, values):
    return jd.from_generator(({"value": value} for value in values), spec=SPEC)


def arrays(folder, values):
    return jd.from_arrays({"value": values})


def indexable(folder, values):
    return jd.Dataset([{"value": value} for value in values], spec=SPEC)


def mapped(folder, values):
    ids = jd.from_arrays({"id": np.arange(len(values))})
    return ids.map(lambda row: {"value": values[row["id"]]}, spec=SPEC)


def batch_mapped(folder, values):
    ids = jd.from_arrays({"id": np.arange(len(values))})
    return ids.map(lambda rows: {"value": [values[i] for i in rows["id"]]}, spec=SPEC, batched=True)


def records(folder, values):
    jd.write_tfrecords(generator(folder, values), folder / "records.tfrecord")
    return jd.from_tfrecords(folder)


SOURCES = [jsonl, table, parquet, tar, generator, indexable, mapped, batch_mapped, records]


@pytest.mark.parametrize("values", [CHATS, ANY])
@pytest.mark.parametrize("make", SOURCES)
def test_values_come_back_as_they_were_given(make, values, tmp_path):
    dataset = make(tmp_path, values)
    same(dataset, values)
    same(dataset.cache(), values)
    same(dataset.map(lambda row: row).filter(lambda row: True), values)
    same(pickle.loads(pickle.dumps(dataset)), values)
    same(jd.concat([dataset, dataset]), values * 2)
    stream = dataset.stream(len(values), shuffle=False, transform=lambda row, rng: row)
    assert repr(next(stream)["value"].tolist()) == repr(values)
    stream.set_state(stream.get_state())


@pytest.mark.parametrize("make", [*SOURCES, arrays])
def test_changing_a_row_does_not_change_the_dataset(make, tmp_path):
    dataset = make(tmp_path, CHATS)
    dataset[0]["value"][0]["role"] = "changed"
    same(dataset, CHATS)


@pytest.mark.parametrize("values", [CHATS, CHATS[:1] * 3, CHATS[1:] * 2])
def test_lists_of_dicts_need_no_spec(values):
    ids = jd.from_arrays({"id": np.arange(len(values))})
    same(jd.from_arrays({"value": values}), values)
    same(ids.with_columns(value=values), values)
    same(jd.from_generator({"value": value} for value in values), values)
    same(ids.map(lambda row: {"value": values[row["id"]]}), values)
    same(ids.map(lambda rows: {"value": [values[i] for i in rows["id"]]}, batched=True), values)


def test_a_frame_with_arrays_of_dicts_and_gaps_gives_lists_and_none():
    values = [None, *CHATS]
    same(jd.from_arrays(pa.table({"value": values}).to_pandas()), values)


def test_nested_arrow_columns_are_kept_whole(tmp_path):
    datasets = pytest.importorskip("datasets")
    values = [*CHATS, None]
    pq.write_table(pa.table({"value": values}), tmp_path / "a.parquet")
    same(jd.from_parquet(tmp_path / "a.parquet", spec=SPEC), values)
    same(jd.from_huggingface(datasets.Dataset.from_dict({"value": values}), spec=SPEC), values)


def test_json_within_a_hugging_face_column_is_parsed():
    datasets = pytest.importorskip("datasets")
    if not hasattr(datasets, "Json"):
        pytest.skip("this release of datasets has no Json feature")
    values = [[{"role": "7", "content": content}] for content in ("Hi", [{"type": "image"}], None)]
    turn = {"role": datasets.Value("string"), "content": datasets.Json()}
    for feature in (datasets.Json(), datasets.List(datasets.Json()), datasets.List(turn)):
        table = datasets.Dataset.from_dict({"value": values}, datasets.Features(value=feature))
        same(jd.from_huggingface(table, spec=SPEC), values)


def test_statistics_count_json_values():
    found = jd.statistics(jd.from_arrays({"value": [CHATS[2], None, CHATS[2]]}))["value"]
    assert (found.missing, found.counts) == (1, {repr(CHATS[2]): 2})


def test_json_is_not_joined_with_text():
    with pytest.raises(ValueError, match="need the same fields"):
        jd.concat([jd.from_arrays({"value": ["a"]}), jd.from_arrays({"value": CHATS})])


def test_a_map_may_put_tokens_in_the_place_of_a_json_field():
    dataset = jd.from_arrays({"value": CHATS}).map(lambda row: {"value": [len(row["value"])]})
    assert dataset.column("value").tolist() == [[2], [0], [1]]


def test_a_kept_cache_reopens_and_notices_a_changed_value(tmp_path):
    same(arrays(tmp_path, CHATS).cache(tmp_path / "kept"), CHATS)
    same(arrays(tmp_path, CHATS[::-1]).cache(tmp_path / "kept"), CHATS[::-1])


@pytest.mark.slow
def test_workers_give_the_same_values(tmp_path):
    stream = jsonl(tmp_path, ANY).map(lambda row: row).stream(len(ANY), shuffle=False, processes=1)
    assert repr(next(stream)["value"].tolist()) == repr(ANY)


def test_what_is_no_json_raises_with_its_place(tmp_path):
    (tmp_path / "a.csv").write_text("id,value\n1,[]\n2,[{'role': 'user'}]\n3,\n")
    dataset = jd.from_csv(tmp_path / "a.csv", spec=SPEC)
    assert dataset[2]["value"] is None
    with pytest.raises(jd.DataError, match="line 3.*is not JSON"):
        dataset[1]
    with pytest.raises(jd.DataError, match="item 1.*b'x' is no JSON value"):
        jd.from_generator({"value": [{"a": a}]} for a in ("x", b"x"))
    with pytest.raises(ValueError, match="no default="):
        jd.Field((), "json", default=[])


def test_looking_up_a_flattened_group_names_the_fields_and_the_spec(tmp_path):
    import jax

    (tmp_path / "a.jsonl").write_text(2 * (json.dumps({"messages": CHATS[0]}) + "\n"))
    dataset = jd.from_jsonl(tmp_path / "a.jsonl")
    for look in (
        lambda: dataset[0]["messages"],
        lambda: dataset.map(lambda row: row["messages"]),
        lambda: dataset.map(lambda rows: rows["messages"], batched=True),
        lambda: dataset.filter(lambda row: row["messages"]),
    ):
        with pytest.raises(KeyError, match='messages/role.*spec={"messages": "json"}'):
            look()
    assert jax.tree.map(len, dataset[0]) == {"messages/role": 2, "messages/content": 2}


@pytest.mark.parametrize(
    "use",
    [
        lambda ds: ds.where(value=[]),
        lambda ds: ds.groups("value"),
        lambda ds: ds.split([0.5, 0.5], group="value"),
        lambda ds: ds.split([0.5, 0.5], stratify="value"),
        lambda ds: ds.windows({"value": [0, 1]}, by="value"),
    ],
)
def test_choosing_rows_by_a_json_field_says_what_to_do(use):
    with pytest.raises(ValueError, match="'value' is a JSON field.*filter"):
        use(jd.from_arrays({"value": CHATS}))
