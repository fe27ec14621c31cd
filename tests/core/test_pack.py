import collections
import json
import pickle

import numpy as np
import pytest

import jaxdata as jd
from tests.core.sources import take

STEP = 10_000


def documents(lengths, **others):
    """Token j of document i is `i * STEP + j + 1`, so that each tells where it is from."""
    columns = {"tokens": lengths, **others}
    return jd.Dataset(Documents(columns))


class Documents:
    def __init__(self, columns):
        self.columns = columns
        self.spec = dict.fromkeys(columns, jd.Field((None,), np.int64))

    def __len__(self):
        return len(self.columns["tokens"])

    def read(self, indices, fields):
        return {f: [np.arange(self.columns[f][i]) + i * STEP + 1 for i in indices] for f in fields}


def segments(packed, name="tokens"):
    """For each row, the (document, start, length) of each segment, checking its layout."""
    batch, rows = packed.to_arrays(), []
    columns = (batch[name + suffix] for suffix in ("", "_segment_ids", "_positions"))
    for tokens, ids, positions in zip(*columns, strict=True):
        assert tokens.dtype == ids.dtype == positions.dtype == np.int32
        row, at = [], 0
        for number in range(1, ids.max() + 1):
            length = int((ids == number).sum())
            part = slice(at, at + length)
            assert (ids[part] == number).all() and positions[part].tolist() == list(range(length))
            assert (np.diff(tokens[part]) == 1).all()
            row.append((*divmod(int(tokens[at]) - 1, STEP), length))
            at += length
        assert not (tokens[at:].any() or ids[at:].any() or positions[at:].any())
        rows.append(row)
    return rows


def best_fit_decreasing(lengths, capacity):
    """The textbook algorithm, one item at a time. Gives the room left in each bin."""
    room = []
    for length in sorted(lengths, reverse=True):
        fitting = [i for i, free in enumerate(room) if free >= length]
        if fitting:
            room[min(fitting, key=room.__getitem__)] -= length
        else:
            room.append(capacity - length)
    return sorted(room)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("method", ["best_fit", "concatenate"])
def test_every_token_comes_exactly_once(method, seed):
    rng = np.random.default_rng(seed)
    capacity, cap = int(rng.choice([1, 9, 17, 33, 64, 1025])), [None, 1, 3][seed % 3]
    lengths = rng.integers(1, rng.choice([2, capacity + 1, 3 * capacity + 1]), rng.integers(1, 80))
    packed = documents(lengths).pack({"tokens": capacity}, method, "split", cap, seed % 2 or None)
    rows = segments(packed)
    seen = collections.Counter((d, s + j) for row in rows for d, s, n in row for j in range(n))
    assert seen == {(d, j): 1 for d, length in enumerate(lengths) for j in range(length)}
    assert max(map(len, rows)) <= (cap or capacity)
    if method == "best_fit":
        assert all(start % capacity == 0 for row in rows for _, start, _ in row)
    else:
        full = [sum(n for *_, n in row) == capacity or len(row) == cap for row in rows]
        assert all(full[:-1])
    epoch = take(packed.stream(1), len(packed), "tokens")
    assert (
        np.sort(epoch, axis=None).tolist() == np.sort(packed.column("tokens"), axis=None).tolist()
    )


@pytest.mark.parametrize("seed", range(6))
def test_best_fit_leaves_the_room_that_the_textbook_algorithm_does(seed):
    lengths = np.random.default_rng(seed).integers(1, [12, 40, 51][seed % 3], 300)
    rows = segments(documents(lengths).pack({"tokens": 50}))
    assert sorted(50 - sum(n for *_, n in row) for row in rows) == best_fit_decreasing(lengths, 50)


@pytest.mark.parametrize("seed", range(4))
def test_fields_packed_together_hold_the_same_examples(seed):
    a, b, c = np.random.default_rng(seed).integers(1, [[9], [20], [5]], (3, 200))
    packed = documents(a, targets=b, extra=c, mask=a).pack(
        {"tokens": 16, "targets": 32, "extra": 8, "mask": 16}
    )
    found = {name: segments(packed, name) for name in ("tokens", "targets", "extra", "mask")}
    for name, lengths in {"tokens": a, "targets": b, "extra": c, "mask": a}.items():
        assert sorted(s for row in found[name] for s in row) == [
            (i, 0, n) for i, n in enumerate(lengths)
        ]
        assert [[s[0] for s in row] for row in found[name]] == [
            [s[0] for s in row] for row in found["tokens"]
        ]
    assert len(packed) < 1.25 * max(a.sum() / 16, b.sum() / 32, c.sum() / 8)


LENGTHS = [5, 2, 11, 3, 3, 7, 1, 4, 2, 6]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"overflow": "split"}, "02 19 2 37 48 56"),
        ({"overflow": "truncate", "max_segments": 2}, "03 19 2 47 56 8"),
        ({"overflow": "split", "seed": 1}, "03 89 2 27 14 65"),
        ({"method": "concatenate"}, "012 2 234 56 789 9"),
        ({"method": "concatenate", "max_segments": 2, "seed": 1}, "08 39 92 27 14 65"),
        ({"lengths": {"tokens": 12, "b": 14}}, "069 1348 2 57"),
    ],
)
def test_plans_never_change(options, expected):
    packed = documents(LENGTHS, b=LENGTHS[::-1]).pack(**{"lengths": {"tokens": 8}} | options)
    assert " ".join("".join(str(s[0]) for s in row) for row in segments(packed)) == expected


def test_truncation_says_what_it_loses_and_the_repr_shows_the_fill():
    with pytest.warns(jd.JaxdataWarning, match="truncated 2 of 12 items"):
        packed = documents([6, 2, 4]).pack({"tokens": 4}, overflow="truncate")
    assert segments(packed) == [[(0, 0, 4)], [(1, 0, 2)], [(2, 0, 4)]]
    assert "3 rows, 83.33% full" in repr(packed)


def test_a_plan_is_kept_in_the_cache_but_never_for_other_lengths(tmp_path, cache_dir):
    def packed(lengths):
        return documents(lengths).cache(tmp_path / "kept", version=str(lengths)).pack({"tokens": 9})

    first = segments(packed([4, 5, 6]))
    (manifest,) = cache_dir.glob("*/jaxdata.json")
    written = manifest.stat().st_mtime_ns
    assert segments(pickle.loads(pickle.dumps(packed([4, 5, 6])))) == first
    assert manifest.stat().st_mtime_ns == written
    assert segments(packed([6, 5, 4])) == [[(0, 0, 6)], [(1, 0, 5), (2, 0, 4)]]


def test_a_packed_mixture_resumes_on_another_host_count():
    def stream(**options):
        parts = [
            documents(range(1, 40)).pack({"tokens": 16}, m, "split")
            for m in ("best_fit", "concatenate")
        ]
        return jd.mix(parts, 4, weights=[3, 1], seed=5, **options)

    halves = [stream(shard=(i, 2)) for i in range(2)]
    before = np.concatenate([take(half, 7, "tokens") for half in halves], axis=1)
    resumed = stream()
    resumed.set_state(json.loads(json.dumps(halves[1].get_state())))
    after = take(resumed, 30, "tokens")
    np.testing.assert_array_equal(np.concatenate([before, after]), take(stream(), 37, "tokens"))


def test_floats_masks_and_vectors_keep_their_dtypes():
    columns = {"x": [np.ones((n, 2), "f4") for n in (1, 2)], "on": [[True], [False, True]]}
    row = jd.from_arrays(columns).pack({"x": 4, "on": 4})[0]
    assert (row["x"].dtype, row["x"][:, 0].tolist()) == ("f4", [1, 1, 1, 0])
    assert row["on"].tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    ("ds", "options", "error", "message"),
    [
        (documents([3, 9]), {}, jd.DataError, "row 1: 'tokens' has 9 items.*overflow=\"split\""),
        (documents([3, 0]), {}, jd.DataError, "row 1: 'tokens' is empty"),
        (
            documents([3, 4], b=[3, 5]),
            {"method": "concatenate"},
            jd.DataError,
            "row 1: .*'b' has 5",
        ),
        (documents([3, 9], b=[4, 10]), {"overflow": "split"}, jd.DataError, "row 1: .*equal"),
        (jd.from_arrays({"tokens": [[1], [2, 2**31]]}), {}, jd.DataError, "row 1: .*int32"),
        (jd.from_arrays({"tokens": ["text"]}), {}, ValueError, "token ids"),
        (documents([3]), {"method": "first"}, ValueError, "best_fit"),
        (documents([3]), {"method": "concatenate", "overflow": "truncate"}, ValueError, "nothing"),
    ],
)
def test_what_cannot_be_packed_is_named(ds, options, error, message):
    with pytest.raises(error, match=message):
        ds.pack(dict.fromkeys(ds.spec, 8), **options).to_arrays()


def test_a_changed_tokenizer_meets_no_stale_cache(tmp_path):
    texts = jd.from_arrays({"text": ["a" * (i % 5 + 1) + "z" * (i % 50 == 7) for i in range(900)]})

    def tokenized(z, **options):
        def tokenize(batch):
            return {"ids": [[z if c == "z" else 1 for c in text] for text in batch["text"]]}

        return texts.map(tokenize, batched=True).cache(tmp_path, **options)

    assert [tokenized(z)[7]["ids"][-1] for z in (2, 3, 2)] == [2, 3, 2]
    tokenized(2, version="second")
    assert len(list(tmp_path.glob("*/jaxdata.json"))) == 3


def test_the_labels_of_a_prompt_are_not_left_behind():
    rows = jd.from_arrays({"input_ids": [[7, 8, 9], [5]], "labels": [[-100, -100, 9], [5]]})
    for operation in (rows.pack, rows.pad):
        with pytest.raises(ValueError, match="leave 'labels'"):
            operation({"input_ids": 4})
    assert rows.select("input_ids").pack({"input_ids": 4})[0]["input_ids"].tolist() == [7, 8, 9, 5]
