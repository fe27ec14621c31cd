"""`stream(weights=)`."""

import numpy as np
import pytest

import jaxdata as jd
from tests.core.sources import numbered, take

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "uniform": RANDOM.random(300),
    "heavy-tailed": RANDOM.lognormal(0, 3, 300),
    "one giant": np.append(RANDOM.random(299), 1000)[RANDOM.permutation(300)],
    "mostly zero": RANDOM.random(300) * (RANDOM.random(300) < 0.05),
    "halving": 0.5 ** np.arange(300),
    "one row": np.ones(1),
}


@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=list(WEIGHTS))
def test_every_row_is_within_two_draws_of_its_share_after_each_epoch(weights):
    n = len(weights)
    epochs = take(numbered(n).stream(n, weights=weights), 150)
    counts = np.cumsum([np.bincount(epoch, minlength=n) for epoch in epochs], 0)
    assert abs(counts - np.arange(1, 151)[:, None] * n * weights / weights.sum()).max() < 2
    assert not counts[-1][weights == 0].any()


def test_equal_weights_give_the_unweighted_order():
    ds = numbered(5000)
    assert (
        ds.stream(64, weights=np.full(5000, 0.1)).at(10**8)["id"] == ds.stream(64).at(10**8)["id"]
    ).all()


def test_seeds_draw_different_light_rows():
    weights = np.append(np.ones(64), 64)
    drawn = [set(next(numbered(65).stream(65, seed=s, weights=weights))["id"]) for s in range(2)]
    assert drawn[0] != drawn[1]


def test_a_field_a_list_and_any_host_count_give_the_same_batches():
    ds = numbered(50)
    expected = take(ds.stream(8, weights=ds.column("label").tolist()), 20)
    halves = [take(ds.stream(8, weights="label", shard=(i, 2)), 20) for i in range(2)]
    np.testing.assert_array_equal(np.hstack(halves), expected)


def test_buckets_take_turns_by_the_weight_of_their_rows():
    ds = jd.from_arrays({"id": np.arange(6), "x": [[1], [1], [1, 1], [1, 1], [1] * 3, [1] * 3]})
    stream = ds.stream(4, weights=[1, 2, 0, 0, 3, 4], buckets={"x": [1, 2, 3]})
    np.testing.assert_allclose(
        np.bincount(take(stream, 250).ravel()), [100, 200, 0, 0, 300, 400], atol=4
    )


def test_a_state_knows_the_weights():
    state = numbered(9).stream(2, weights="id").get_state()
    numbered(9).stream(2, weights=np.arange(9.0)).set_state(state)
    with pytest.raises(ValueError, match="row_weights was"):
        numbered(9).stream(2, weights="label").set_state(state)


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ([1, -1, 1], "not negative, got -1"),
        ([1, np.nan, 1], "finite"),
        ([0, 0, 0], "above 0"),
        ([1, 1], "one value per row"),
        (np.ones((3, 2)), "one value per row"),
        ("labl", "Did you mean 'label'"),
    ],
)
def test_bad_weights_raise(weights, words):
    with pytest.raises(ValueError, match=words):
        numbered(3).stream(2, weights=weights)
