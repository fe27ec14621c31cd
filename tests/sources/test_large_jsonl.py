"""Arrow's share in reading JSON Lines changes no value, no field and no error."""

import json
import pickle

import numpy as np
import pytest

import jaxdata as jd
from jaxdata._sources.text import from_jsonl, lines, parsing

ROW = {
    "id": 1,
    "score": 0.5,
    "day": "2024-01-02",
    "ok": True,
    "box": [[1, 2], [3, 4]],
    "meta": {"zip": "7"},
    "turns": [{"role": "usér", "weight": 0.25}],
    "later": None,
}


def line(**members):
    """The usual row, with some members written as given."""
    written = {key: json.dumps(value) for key, value in ROW.items()} | members
    return ("{" + ", ".join(f'"{k}": {v}' for k, v in written.items() if v) + "}").encode()


ODD = {
    "score": '3|-0|-0.0|1e-320|1e999|NaN|Inf|9007199254740993|null|0.1234567890123456789|"5"|01|',
    "id": f'1.0|1e3|-0|{2**63}|{2**70}|null|"5"|true|',
    "day": r'null|5|"\ud800"|"\udc00"|"\u0000\ud83d\ude00"|"\x"|' + '"\t"',
    "ok": "1|null",
    "box": "null|[[1, 2]]|[[1, 2], null]|[[1, 2], [3]]|[[1, 2], [3, 4.5]]|[[1, 2], [3, null]]|[1]",
    "meta": 'null|{}|{"zip": "a", "zip": "b"}|{"new": 1.5}|[]',
    "turns": '[]|null|[null, {}]|[{"weight": -0}]',
    "later": '"12"|"word"|[]|{}',
    "new": "0.5",
}
LINES = [
    *(line(**{key: value}) for key, values in ODD.items() for value in values.split("|")),
    *(b"", b"null", b"[]", b"{}", line()[:-1], line() + b"\r", b" " + line(), line() + b"\0x"),
    *(line() + line(), line() + b" x", line().replace(b"2024", b"\xa9")),
]


def outcome(paths):
    """The fields, and for each its values in order or its error."""
    try:
        dataset = jd.from_jsonl(paths, cache=False)
    except jd.DataError as error:
        return str(error)
    found, source = {"spec": dataset.spec}, dataset._view.source
    source._unread *= 100  # each field is read by itself, and all from what is held
    for name in dataset.spec:
        try:
            column = source.read(np.arange(len(dataset)), [name])[name]
            found[name] = column.dtype, [repr(value) for value in column]
        except jd.DataError as error:
            found[name] = str(error)
    return found


@pytest.fixture
def by_arrow(monkeypatch):
    """A call after which small files count as large ones, of several pieces."""

    def switch():
        monkeypatch.setattr(from_jsonl, "_MIN_ARROW_BYTES", 0)
        monkeypatch.setattr(lines, "_CHUNK_BYTES", 600)
        monkeypatch.setattr("jaxdata._sources.text.arrow_lines.ordered_map", map)

    return switch


@pytest.mark.parametrize("odd", LINES)
def test_an_odd_line_is_read_as_python_reads_it(odd, tmp_path, by_arrow):
    path = tmp_path / "a.jsonl"
    path.write_bytes(b"\n".join([line(day='"é"')] * 7 + [odd, line()]))
    expected = outcome(path)
    by_arrow()
    assert outcome(path) == expected


@pytest.mark.parametrize(
    "members", [{"id": "2.5"}, {"id": str(2**63)}, {"later": '"a"'}, {"ok": "3"}, {"box": "[[1]]"}]
)
def test_files_of_different_types_are_read_as_python_reads_them(members, tmp_path, by_arrow):
    (tmp_path / "a.jsonl").write_bytes(b"\n".join([line()] * 7 + [line(id="-1")]))
    (tmp_path / "b.jsonl").write_bytes(b"\n".join([line(**members)] * 8))
    expected = outcome(tmp_path)
    by_arrow()
    assert outcome(tmp_path) == expected


@pytest.mark.slow
def test_a_large_file_is_not_parsed_again_for_its_first_pass(tmp_path, monkeypatch):
    path, texts = tmp_path / "a.jsonl", [f"text {i} " * 500 for i in range(3000)]
    path.write_text("".join(json.dumps({"n": i, "text": t}) + "\n" for i, t in enumerate(texts)))
    dataset = jd.from_jsonl(path, cache=False)
    assert len(pickle.dumps(dataset)) < 10_000
    with monkeypatch.context() as patch:
        patch.setattr(parsing, "parse", None)
        batches = list(dataset.batches(100))
    assert np.concatenate([batch["text"] for batch in batches]).tolist() == texts
    assert not dataset._view.source._held
    assert pickle.loads(pickle.dumps(dataset)).column("n").tolist() == [*range(3000)]


def test_held_rows_are_refused_once_their_file_changes(tmp_path, by_arrow):
    by_arrow()
    (tmp_path / "a.jsonl").write_bytes(b"\n".join([line()] * 9))
    dataset = jd.from_jsonl(tmp_path, cache=False)
    assert len(dataset._view.source._held) == 9
    (tmp_path / "a.jsonl").write_bytes(line())
    with pytest.raises(jd.DataError, match="has changed"):
        dataset.column("id")
