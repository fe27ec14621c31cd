"""JSON Lines against `json`, and text against Python's `open`."""

import gzip
import json
import os
import pickle
import re
import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import jaxdata as jd
from jaxdata._core.cache import shared
from jaxdata._core.errors import FileAccessError
from jaxdata._io import indexed, plain
from jaxdata._sources.text import lines

PACKERS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}
LETTERS = ["a", " ", "é", "字", "\U0001f600", "\u2028", "\x85", '"', "\\", "\n", "\r", "\r\n", "\t"]


def write(path, rows):
    path.write_text("".join(f"{r if isinstance(r, str) else json.dumps(r)}\n" for r in rows))
    return path


def as_lists(value):
    return [*map(as_lists, value.tolist())] if isinstance(value, np.ndarray) else (
        [*map(as_lists, value)] if isinstance(value, list) else value
    )  # fmt: skip


def values(ds):
    return {name: as_lists(column) for name, column in ds.to_arrays().items()}


def random_row(rng):
    def text():
        return "".join(rng.choice(LETTERS, rng.integers(12)))

    def some(make):
        return [make() for _ in range(rng.integers(4))]

    return {
        "id": int(rng.integers(-(2**63), 2**63 - 1)),
        "text": text(),
        "meta": {"ok": bool(rng.integers(2)), "p": rng.normal() * 10.0 ** rng.integers(-300, 300)},
        "vector": rng.random(3).tolist(),
        "grid": some(lambda: some(lambda: int(rng.integers(9)))),
        "turns": some(lambda: {"role": text(), "box": rng.integers(9, size=2).tolist()}),
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed, packer", [*enumerate(PACKERS)])
def test_jsonl_values_are_those_of_json(tmp_path, monkeypatch, seed, packer):
    monkeypatch.setattr(lines, "_CHUNK_BYTES", 700)
    rng = np.random.default_rng(seed)
    rows = [random_row(rng) for _ in range(150)]
    for shard in range(3):
        own = rows[50 * shard : 50 * shard + 50]
        ends = rng.choice(["\n", "\r\n", "\n\n", " \n \r\n"], 50)
        text = "".join(
            json.dumps(r, ensure_ascii=shard == 1) + e for r, e in zip(own, ends, strict=True)
        )
        data = ("\ufeff" * (shard > 0) + (text.rstrip() if shard == 2 else text)).encode()
        members = [PACKERS[packer](part) for part in (data[:999], data[999:])]
        (tmp_path / f"{shard}.json").write_bytes(b"".join(members))
    order = rng.integers(150, size=200)
    rows = [rows[i] for i in order]
    expected = {key: [row[key] for row in rows] for key in ("id", "text", "vector", "grid")}
    expected |= {f"meta/{key}": [row["meta"][key] for row in rows] for key in ("ok", "p")}
    for key in ("role", "box"):
        expected[f"turns/{key}"] = [[turn[key] for turn in row["turns"]] for row in rows]
    for cache in (False, True):
        ds = jd.from_jsonl(tmp_path / "{0..2}.json", cache=cache)
        assert values(ds[order]) == expected
    shapes = {name: ds.spec[name].shape for name in ("vector", "grid", "turns/box")}
    assert shapes == {"vector": (3,), "grid": (None, None), "turns/box": (None, 2)}
    copy = jd.from_tfrecords(jd.write_tfrecords(ds, tmp_path / "copy"))
    assert values(copy[order]) == expected
    assert "turns/role" in ds._repr_html_() and len(jd.as_dataframe(ds[:3])) == 3


def test_absent_values_and_declared_fields(tmp_path):
    path = write(tmp_path / "a.jsonl", [
        {"x": 1, "n": 3, "y": "dog", "t": "\ud83d", "l": [1], "never": None, "any": {"a": [1]}},
        {"x": float("inf"), "n": None, "big": 2**64 - 1, "any": "text"},
        {"y": 0, "big": 0, "none": []},
    ])  # fmt: skip
    spec = {
        "n": jd.Field((), "int8", default=-7),
        "big": jd.Field((), "uint64", default=1),
        "y": jd.Field((), "int32", names=["cat", "dog"]),
        "any": jd.Field((), str),
        "new": jd.Field((2,), "int64", default=[4, 5]),
    }
    np.testing.assert_equal(values(jd.from_jsonl(path, spec=spec)), {
        "x": [1, np.inf, np.nan], "n": [3, -7, -7], "y": [1, -1, 0], "t": ["\ud83d", "", ""],
        "l": [[1], [], []], "any": ['{"a": [1]}', "text", ""], "big": [1, 2**64 - 1, 0],
        "new": [[4, 5]] * 3,
    })  # fmt: skip
    counts = [{"counts": {f"word{i}": i}} for i in range(300)]
    ds = jd.from_jsonl(write(path, counts))
    assert [json.loads(text) for text in ds.column("counts")] == [c["counts"] for c in counts]
    with pytest.raises(ValueError, match="Did you mean 'counts'"):
        jd.from_jsonl(path, spec={"count": jd.Field((), str)})


@pytest.mark.filterwarnings("ignore:.*drop_damaged")
@pytest.mark.parametrize("line, spec, message", [
    ('{"n": 1', None, "not JSON"),
    ('{"n": 1} {"n": 2}', None, "not JSON"),
    ("[1]", None, "a list, not an object"),
    ('{"n": ' + "[" * 100_000, None, "not JSON .*recursion"),
    ('{"n": null}', None, r'null.*Field\(\(\), "int64", default=0\)'),
    ('{"n": "3"}', None, "holds text, but an integer at .* line 1"),
    ('{"n": 1e400}', jd.Field((), "int64"), "does not fit int64"),
    ('{"n": 1.5}', jd.Field((), "int64"), "does not fit int64"),
    ('{"n": 300}', jd.Field((), "uint8"), "does not fit uint8"),
    ('{"n": 36893488147419103233}', None, "does not fit"),
    ('{"n": 9007199254740993}', jd.Field((), "float64"), "does not fit float64"),
    ('{"n": 2}', jd.Field((), "bool"), "does not fit bool"),
    ('{"n": "fox"}', jd.Field((), "int64", names=["a", "b"]), "no class 'fox'"),
], ids=lambda value: str(value)[:20])  # fmt: skip
def test_a_bad_line_is_named(tmp_path, line, spec, message):
    path = write(tmp_path / "a.jsonl", [{"n": 1}, "", {"n": 0}, "  ", line, "", {"n": 1}])
    with pytest.raises(jd.DataError, match=f"a.jsonl, line 5: .*{message}") as caught:
        jd.from_jsonl(path, spec=spec and {"n": spec}).to_arrays()
    assert (caught.value.path, caught.value.record) == (str(path), 5)


def test_a_late_key_type_or_length_is_learnt(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "_CHUNK_BYTES", 300)
    rows = [{"t": "a", "é": 1, "v": [1]}] * 99
    late = [{"é": 0.5, "v": [1]}, {"t": None, "v": [1, 2]}, {"new": "b"}]
    path = write(tmp_path / "a.jsonl", [row for each in late for row in (*rows, each)])
    np.testing.assert_equal(values(jd.from_jsonl(path)[99::100]), {
        "t": [""] * 3, "é": [0.5, np.nan, np.nan], "v": [[1], [1, 2], []], "new": ["", "", "b"],
    })  # fmt: skip
    with pytest.raises(jd.DataError, match="line 100: 't' holds an integer, but text"):
        jd.from_jsonl(write(path, [*rows, {"t": 1}]))


@pytest.mark.filterwarnings("ignore:Dropped")
def test_bad_lines_are_named_and_can_be_dropped(tmp_path):
    ds = jd.from_jsonl(write(tmp_path / "a.jsonl", [{"n": 1}, "", "{", {"n": 2}]))
    with pytest.raises(jd.DataError, match="line 3"):
        ds.to_arrays()
    assert values(ds.drop_damaged()) == {"n": [1, 2]}
    (tmp_path / "b.json").write_text(json.dumps({"rows": [{"n": 1}]}, indent=1))
    with pytest.raises(jd.DataError, match="line 1: .*one array of objects"):
        jd.from_jsonl(tmp_path / "b.json")


@pytest.mark.parametrize("indent, packer", [(None, "plain"), (2, "gzip"), (0, "zstd")])
def test_an_array_gives_the_rows_of_its_items_as_lines(tmp_path, monkeypatch, indent, packer):
    monkeypatch.setattr(lines, "_CHUNK_BYTES", 333)
    rng = np.random.default_rng(0)
    rows = [random_row(rng) | {"odd": '\\"],{' * (i % 3) + "\\" * (i % 4)} for i in range(60)]
    text = "\ufeff \n" + json.dumps(rows, indent=indent, ensure_ascii=False) + "\r\n\n"
    (tmp_path / "a.json").write_bytes(PACKERS[packer](text.encode()))
    (tmp_path / "empty.json").write_text("[ ]")
    assert values(jd.from_jsonl(tmp_path)) == values(jd.from_jsonl(write(tmp_path / "b", rows)))


@pytest.mark.filterwarnings("ignore:.*drop_damaged")
@pytest.mark.parametrize("text, message", [
    ('[{"n": 1}, {"n": 2}', "not one whole array"),
    ('[{"n": 1}, {"n": 2},\n', "not one whole array"),
    ('[{"n": 1}, {"n": "2}]', "not one whole array|item 1"),
    ('[{"n": 1}]\n[{"n": 2}]\n', "not one whole array"),
    ('[{"n": 1}]\n{"n": 2}\n', "not one whole array"),
    ("[1, 2]", "item 0: it holds an integer, not an object"),
    ('[{"n": 1}, {"n": [2]}]', "item 1: 'n' holds a list"),
])  # fmt: skip
def test_a_faulty_array_is_refused(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(jd.DataError, match=message):
        jd.from_jsonl(tmp_path / "a.json").to_arrays()


def test_shards_whose_keys_differ_are_unified(tmp_path):
    write(tmp_path / "0.jsonl", [{"id": 1, "text": "a", "x": 0.5, "tags": ["t"]}] * 2)
    write(tmp_path / "1.jsonl", [{"id": 2.5, "n": 7}] * 2)
    with pytest.raises(jd.DataError, match="0.jsonl, line 1: .*'n'.*default=0"):
        jd.from_jsonl(tmp_path).to_arrays()
    ds = jd.from_jsonl(tmp_path, spec={"n": jd.Field((), "int64", default=0)})
    np.testing.assert_equal(values(ds[::2]), {
        "id": [1, 2.5], "text": ["a", ""], "x": [0.5, np.nan], "tags": [["t"], []], "n": [0, 7],
    })  # fmt: skip


@pytest.mark.parametrize(
    "text",
    [
        '{"rows": 2}',
        '{"name": "pets", "rows": 2}',
        '{\n "name": "pets"\n}',
        '[{"id": 0}, {"id": 1}]',
    ],
)
def test_metadata_beside_the_shards_never_becomes_a_row(tmp_path, text):
    write(tmp_path / "0.jsonl", [{"name": "rex"}, {"name": "tom"}])
    (tmp_path / "about.json").write_text(text)
    with pytest.raises(jd.DataError, match="about.json.*leaves it out"):
        jd.from_jsonl(tmp_path, fields=["name"])


def advised_specs(error):
    found = re.findall(r"spec=(\{.*?\})", str(error))
    return [eval(text, {"jaxdata": jd}) for text in found]


def test_numbers_stored_as_text_are_refused_with_a_spec_that_works(tmp_path):
    path = write(tmp_path / "a.jsonl", [
        {"n": "3", "v": ["1", "2e1"], "weight": "4.5 kg", "price": "$1,200"},
        {"n": "N/A", "v": [], "weight": "5", "price": "12,50 €"},
    ])  # fmt: skip
    with pytest.raises(jd.DataError, match="line 1: 'n' holds numbers .* as text") as caught:
        jd.from_jsonl(path)
    parsed, kept = (values(jd.from_jsonl(path, spec=it)) for it in advised_specs(caught.value))
    amounts = {"weight": ["4.5 kg", "5"], "price": ["$1,200", "12,50 €"]}
    np.testing.assert_equal(parsed, amounts | {"n": [3, np.nan], "v": [[1, 20], []]})
    assert kept == amounts | {"n": ["3", "N/A"], "v": [["1", "2e1"], []]}
    with pytest.raises(jd.DataError, match="line 1: '4.5 kg' is not a number"):
        jd.from_jsonl(path, fields="weight", spec={"weight": "float32"}).to_arrays()


def test_ids_and_real_text_stay_text(tmp_path):
    columns = {
        "agent": ["007", "12"], "tweet": ["1234567890123456789", "5"], "user_id": ["1", "2"],
        "answer": ["42", "yes"], "date": ["2024-01-02", "01.02.2024"], "say": ["3 cats", "2 dogs"],
        "blank": ["", "-"],
    }  # fmt: skip
    rows = [{key: column[i] for key, column in columns.items()} for i in (0, 1)]
    assert values(jd.from_jsonl(write(tmp_path / "a.jsonl", rows))) == columns


def test_a_separator_with_a_carriage_return_is_taken_at_its_word(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"a\rb\r\nc\nd\r\n")
    assert values(jd.from_text(tmp_path, separator="\r\n"))["text"] == ["a\nb", "c\nd"]


def test_files_that_are_rows_are_sorted_as_text_and_shards_by_number(tmp_path):
    for name in ("2", "10"):
        write(tmp_path / f"{name}.txt", [name])
    assert values(jd.from_text(tmp_path))["file"] == ["2.txt", "10.txt"]
    assert values(jd.from_text(tmp_path, separator=None))["file"] == ["10.txt", "2.txt"]


@pytest.mark.parametrize("separator", ["\n", "\n\n", "a ", None])
@pytest.mark.parametrize("encoding, packer", [("utf-8", "plain"), ("utf-16", "gzip")])
def test_text_is_that_of_open(tmp_path, monkeypatch, separator, encoding, packer):
    monkeypatch.setattr(lines, "_CHUNK_BYTES", 7)
    rng, expected = np.random.default_rng(0), {"text": [], "file": []}
    for name, size in {"a/0.txt": 900, "a/1.txt": 0, "b/0.txt": 1, "b/1.txt": 500}.items():
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes("".join(rng.choice(LETTERS, size)).encode(encoding))
        rows = [path.read_text(encoding)]
        if separator:
            rows = rows[0].split(separator)
            rows = rows if rows[-1] else rows[:-1]
        path.write_bytes(PACKERS[packer](path.read_bytes()))
        expected["text"] += rows
        expected["file"] += [name] * len(rows)
    ds = jd.from_text(tmp_path / "*/*.txt", separator=separator, encoding=encoding)
    assert values(ds) == expected


@pytest.mark.parametrize("load, form", [(jd.from_text, "%s"), (jd.from_jsonl, '{"text": "%s"}')])
def test_another_encoding_is_named_and_not_guessed(tmp_path, load, form):
    path, text = tmp_path / "a", f"{form % 'tea'}\n{form % 'café'}\n"
    path.write_bytes(text.encode("cp1252"))
    with pytest.raises(jd.DataError, match='line 2: .*café.*encoding="cp1252"'):
        load(path)
    assert values(load(path, encoding="cp1252"))["text"] == ["tea", "café"]
    for marked in ("utf-8-sig", "utf-16", "utf-32"):
        path.write_bytes(text.encode(marked))
        assert values(load(path, encoding="cp1252"))["text"] == ["tea", "café"]
    path.write_bytes(text.encode("utf-16-be"))
    with pytest.raises(jd.DataError, match='line 1: .*"utf-16-be"'):
        load(path)


@pytest.mark.filterwarnings("ignore:Dropped")
def test_bad_bytes_after_valid_utf8_damage_only_their_line(tmp_path):
    (tmp_path / "a.txt").write_bytes("é\n".encode() + b"\xff\nc\n")
    ds = jd.from_text(tmp_path)
    with pytest.raises(jd.DataError, match="line 2: .*not UTF-8"):
        ds.to_arrays()
    assert values(ds.drop_damaged())["text"] == ["é", "c"]


@pytest.mark.parametrize("packer", ["gzip", "zstd"])
def test_a_truncated_stream_is_refused_and_leaves_nothing(tmp_path, cache_dir, packer):
    data = PACKERS[packer](b"".join(b"%d\n" % i for i in range(99_000)))
    (tmp_path / "a").write_bytes(data[:-20])
    with pytest.raises(jd.DataError, match=r"a, line \d+: .*truncated"):
        jd.from_text(tmp_path / "a")
    assert shared.entries() == []


@pytest.mark.slow
def test_limits_are_refused_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_ROW_BYTES", 2 << 20)
    monkeypatch.setattr(plain, "FREE_BYTES", 4 << 20)
    (tmp_path / "long").write_bytes(gzip.compress(b"{}\n") + gzip.compress(b"x" * 2**20) * 9999)
    (tmp_path / "many").write_bytes(gzip.compress((b"x" * 1023 + b"\n") * 1024) * 9999)
    tracemalloc.start()
    try:
        with pytest.raises(jd.DataError, match="line 2: .*limit of 2 MiB"):
            jd.from_jsonl(tmp_path / "long")
        with pytest.raises(jd.DataError, match="inflates past the limit"):
            jd.from_text(tmp_path / "many")
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


def test_the_index_and_the_copy_are_kept_listed_and_made_again(tmp_path, cache_dir, monkeypatch):
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(b"a\nb\n" * 5000))
    jd.from_text(path)
    assert sorted(entry["kind"] for entry in shared.entries()) == ["columns", "inflated"]
    with monkeypatch.context() as patch:
        patch.delattr(indexed.plain, "inflate")
        ds = jd.from_text(path, cache=False)
        assert ds[9999]["text"] == "b"
    pickled = pickle.dumps(ds)
    assert len(pickled) < 2500
    for each in (ds, pickle.loads(pickled)):
        assert shared.entries()
        shared.clear()
        assert not shared.entries()
        assert each[9998]["text"] == "a"
    monkeypatch.setenv("JAXDATA_CACHE_DIR", str(path / "below a file"))
    with pytest.warns(UserWarning, match="Can't write the cache"):
        assert jd.from_text(path)[1]["text"] == "b"


def test_a_state_resumes_on_the_same_text_anywhere_and_on_no_other(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"n": n} for n in range(1000)])
    (tmp_path / "b.gz").write_bytes(gzip.compress(path.read_bytes()))
    (tmp_path / "c").write_bytes(path.read_bytes().replace(b"567", b"765"))
    first, packed, edited = (
        jd.from_jsonl(tmp_path / n).stream(8) for n in ("a.jsonl", "b.gz", "c")
    )
    next(first)
    packed.set_state(first.get_state())
    assert next(packed)["n"].tolist() == next(first)["n"].tolist()
    with pytest.raises(ValueError, match="data"):
        edited.set_state(first.get_state())


def test_a_changed_or_missing_file_is_no_damaged_row(tmp_path):
    ds = jd.from_text(path := write(tmp_path / "a.txt", ["a", "b"]), cache=False)
    shutil.copy(write(tmp_path / "b.txt", ["c", "d", "e"]), path)
    with pytest.raises(FileAccessError, match="has changed"):
        ds.drop_damaged()
    os.remove(path)
    with pytest.raises(FileAccessError, match="has been removed"):
        ds[0]
    with pytest.raises(FileAccessError, match="does not exist"):
        jd.from_text(path)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_a_frame_in_one_object_is_not_one_row(tmp_path, orient, name):
    import pandas as pd

    frame, path = pd.DataFrame({"n": [1, 2, 3], "t": list("abc")}), tmp_path / name
    frame.to_json(path, orient=orient)
    with pytest.raises(jd.DataError, match='whole table.*orient="records"'):
        jd.from_jsonl(path)
    frame.to_json(path, orient="records")
    assert values(jd.from_jsonl(path)) == frame.to_dict("list")


@pytest.mark.parametrize("row", [
    {"version": "1.1", "data": [{"n": 1}, {"n": 2}]},
    {"pets": [{"n": 1}, {"n": 2}]},
    {"a": [1, 2], "b": [3, 4]},
])  # fmt: skip
def test_an_object_that_wraps_rows_is_one_row_only_on_request(tmp_path, row):
    path = write(tmp_path / "a.json", [row])
    with pytest.raises(jd.DataError, match="whole table.*fields="):
        jd.from_jsonl(path)
    assert len(jd.from_jsonl(path, fields=[*row])) == 1


@pytest.mark.parametrize("row, files", [
    ({"tokens": [1, 2]}, 1),
    ({"id": 1, "turns": [{"n": 1}, {"n": 2}]}, 1),
    ({"meta": {"a": 1, "b": 2}}, 1),
    ({"messages": [{"n": 1}, {"n": 2}]}, 2),
    ({"tokens": [1, 2], "labels": [3, 4]}, 2),
])  # fmt: skip
def test_a_file_may_be_one_row(tmp_path, row, files):
    for i in range(files):
        write(tmp_path / f"{i}.json", [row])
    assert len(jd.from_jsonl(str(tmp_path / "*.json"))) == files
