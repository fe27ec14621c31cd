"""`buckets=` and `batch_transform=`."""

import collections
import pickle

import numpy as np
import pytest

import jaxdata as jd
from tests.core.sources import Counting, numbered

BUCKETS = {"tokens": [4, 8, 12, 16]}
LENGTHS = np.array([*[1, 4] * 30, *[5, 8, 6] * 10, *[16] * 10])


def sentences(lengths=LENGTHS, first=0):
    tokens = [np.full(n, i + first + 1) for i, n in enumerate(lengths)]
    return jd.from_arrays({"tokens": tokens, "id": np.arange(len(lengths)) + first})


def test_buckets_take_turns_by_their_rows_and_go_through_their_own_epochs():
    stream, seen = sentences().stream(5, buckets=BUCKETS), collections.defaultdict(list)
    for _ in range(180):
        batch = next(stream)
        width = batch["tokens"].shape[1]
        lengths = LENGTHS[batch["id"]]
        assert (batch["tokens_length"] == lengths).all() and (lengths > width - 4).all()
        np.testing.assert_array_equal(
            batch["tokens"], (np.arange(width) < lengths[:, None]) * (batch["id"][:, None] + 1)
        )
        seen[width] += batch["id"].tolist()
    assert {width: len(ids) for width, ids in seen.items()} == {4: 540, 8: 270, 16: 90}
    assert sorted(seen[8][:30]) == sorted(seen[8][30:60]) == list(range(60, 90))


def test_a_bucketed_order_never_changes():
    stream = sentences().stream(2, seed=1, buckets=BUCKETS)
    assert [next(stream)["id"].tolist() for _ in range(5)] == [
        [23, 57],
        [83, 85],
        [55, 26],
        [80, 86],
        [11, 12],
    ]
    both = jd.mix([sentences(), sentences(first=100)], 2, seed=1, buckets=BUCKETS)
    assert [next(both)["id"].tolist() for _ in range(5)] == [
        [105, 23],
        [83, 173],
        [102, 57],
        [85, 182],
        [142, 55],
    ]


@pytest.mark.parametrize("per", ["example", "batch"])
def test_a_bucketed_mix_keeps_its_weights(per):
    parts = [sentences(), sentences([2, 7, 7, 9], first=1000)]
    stream = jd.mix(parts, 4, weights=[1, 3], per=per, buckets=BUCKETS)
    ids = np.stack([next(stream)["id"] for _ in range(800)])
    assert (ids >= 1000).mean() == pytest.approx(0.75, abs=0.01)
    assert (ids == 1003).mean() == pytest.approx(0.75 / 4, abs=0.01)
    assert ((ids >= 1000).all(1) == (ids >= 1000).any(1)).all() == (per == "batch")


def test_a_bucketed_stream_shards_resumes_and_pickles():
    whole, half = (sentences().stream(4, buckets=BUCKETS, shard=s) for s in (None, (1, 2)))
    half.set_state(whole.get_state() | {"step": 10**6})
    batch = next(pickle.loads(pickle.dumps(half)))
    np.testing.assert_equal(batch, {k: v[2:] for k, v in whole.at(10**6).items()})
    with pytest.raises(ValueError, match="buckets"):
        sentences().stream(4, buckets={"tokens": [4, 8, 16]}).set_state(whole.get_state())


def test_a_row_takes_the_first_bucket_where_all_its_fields_fit():
    ds = jd.from_arrays({"a": [[1], [1], [1, 2, 3]], "b": [[1], [1, 2, 3], [1]]})
    batches = list(ds.batches(2, "pad", buckets={"a": [2, 4], "b": [2, 3]}))
    assert [(b["a"].shape, b["b"].shape, b["_mask"].sum()) for b in batches] == [
        ((2, 2), (2, 2), 1),
        ((2, 4), (2, 3), 2),
    ]


@pytest.mark.parametrize(
    ("buckets", "error", "message"),
    [
        ({"tokens": [4, 8]}, jd.DataError, "row 90: 'tokens' has 16 items.*bucket of 16"),
        ({"tokens": [16, 8]}, ValueError, "rising"),
        ({"id": [4]}, ValueError, "first length varies"),
        ({"tokens": 16}, TypeError, "must be like"),
    ],
)
def test_wrong_buckets_say_what_to_do(buckets, error, message):
    with pytest.raises(error, match=message):
        sentences().stream(4, buckets=buckets)


def collate(batch, rng):
    return {
        "groups": batch["id"].reshape(2, -1),
        "all": {"sum": np.full(4, batch["id"].sum())},
        "noise": rng.random(8),
    }


def test_a_transform_that_shortens_rows_is_padded_to_the_bucket_again():
    def drop_first(example, rng):
        return {**example, "tokens": example["tokens"][1:], "draw": rng.integers(99)}

    def mark(example, rng):
        return {**example, "real": example["tokens"] > 0, "draw": rng.integers(99)}

    shortened, marked = (
        sentences().stream(5, buckets=BUCKETS, transform=each) for each in (drop_first, mark)
    )
    for step in range(12):
        got, whole = shortened.at(step), marked.at(step)
        lengths, places = LENGTHS[whole["id"]], np.arange(whole["tokens"].shape[1])
        assert (whole["real"] == (places < lengths[:, None])).all()
        assert (got["tokens_length"] == lengths - 1).all() and (got["draw"] == whole["draw"]).all()
        np.testing.assert_array_equal(
            got["tokens"], (places < lengths[:, None] - 1) * (whole["id"][:, None] + 1)
        )
    doubled = lambda example, rng: {"tokens": np.tile(example["tokens"], 2)}  # noqa: E731
    with pytest.raises(ValueError, match="lengthen rows with map"):
        next(sentences([3, 4]).stream(2, buckets=BUCKETS, transform=doubled))


def test_a_batch_transform_sees_the_whole_batch_on_every_host():
    plain, whole = numbered(50).stream(12), numbered(50).stream(12, batch_transform=collate)
    slow = jd.Dataset(Counting(50, delay=0.001))
    halves = [slow.stream(12, batch_transform=collate, shard=(i, 2), threads=2) for i in range(2)]
    for step in range(9):
        parts, batch = [next(half) for half in halves], whole.at(step)
        np.testing.assert_equal({k: np.concatenate([p[k] for p in parts]) for k in batch}, batch)
        assert batch["all/sum"][0] == plain.at(step)["id"].sum()
    assert len({whole.at(step)["noise"][0] for step in range(9)}) == 9
    with pytest.raises(ValueError, match="batch_transform"):
        plain.set_state(whole.get_state())
    with pytest.raises(ValueError, match="'groups'.*divides among 3"):
        next(numbered(50).stream(12, batch_transform=collate, shard=(1, 3)))


def test_a_batch_transform_comes_after_the_transform_and_may_reuse_a_buffer():
    buffer = np.zeros(4, int)
    stream = numbered(50).stream(
        4,
        shuffle=False,
        transform=lambda example, rng: {"id": example["id"] + 1},
        batch_transform=lambda batch, rng: {"id": np.cumsum(batch["id"], out=buffer)},
    )
    assert [b["id"].tolist() for b in (next(stream), next(stream))] == [
        [1, 3, 6, 10],
        [5, 11, 18, 26],
    ]
