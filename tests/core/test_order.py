import collections
import math

import numpy as np
import pytest
from scipy import stats

import jaxdata as jd
from tests.core.sources import Counting, numbered, take

SHUFFLES = [True, False, jd.Blocks(7, 3), jd.Blocks(10_000, 2)]


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("n", [1, 2, 5, 100, 4096, 4097, 10_007])
def test_each_epoch_holds_every_row_once(n, shuffle):
    ids = take(numbered(n).stream(257, shuffle=shuffle), math.ceil(3 * n / 257)).ravel()
    for epoch in ids[: 3 * n].reshape(3, n):
        np.testing.assert_array_equal(np.sort(epoch), np.arange(n))


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_the_order_of_rows_does_not_depend_on_the_batch_size(shuffle):
    ds = numbered(5000)
    small, large = ds.stream(3, shuffle=shuffle), ds.stream(6000, shuffle=shuffle)
    np.testing.assert_array_equal(take(small, 4000).ravel(), take(large, 2).ravel())


GOLDEN = {
    "tiny": [[9, 8, 1, 4, 2, 6], [5, 7, 1, 4, 2, 0]],
    "large": [[7755, 37854, 6085, 15342, 11701, 2529], [56636, 4530, 47266, 40738, 52818, 39111]],
    "billion": [
        [915851890, 2498953, 936872704, 835945863, 25296412, 953155200],
        [427997786, 322944666, 785623564, 90431739, 453705555, 814307223],
    ],
    "blocks": [[980, 278, 274, 749, 651, 283], [168, 918, 917, 916, 519, 523]],
    "mix": [[78, 88, 26, 57, 18, 85], [20, 9, 30, 39, 1, 82]],
    "mix by batch": [[34, 13, 70, 52, 61, 1], [84, 48, 45, 0, 63, 69]],
    "split": [[2, 6, 8, 39, 52, 55], [2, 6, 8, 39, 52, 55]],
    "transform": [[96, 365, 598, 166, 415, 301], [436, 295, 225, 409, 296, 370]],
}


def golden_streams():
    big, groups = jd.Dataset(Counting(10**9)), numbered(90).groups("label")

    def noisy(example, rng):
        return {"id": int(rng.bit_generator.random_raw() % 1000)}

    return {
        "tiny": numbered(10).stream(6, seed=0),
        "large": numbered(60_000).stream(6, seed=1),
        "billion": big.stream(6, seed=2),
        "blocks": numbered(1000).stream(6, seed=3, shuffle=jd.Blocks(10, 4)),
        "mix": jd.mix(groups, 6, weights=[3, 2, 1], seed=4),
        "mix by batch": jd.mix(groups, 6, per="batch", seed=5),
        "split": numbered(60).split([0.9, 0.1], 6, "label")[1].stream(6, shuffle=False),
        "transform": numbered(10).stream(6, seed=7, transform=noisy),
    }


def test_a_seed_keeps_its_order_for_good():
    got = {k: [s.at(n)["id"].tolist() for n in (0, 10**9)] for k, s in golden_streams().items()}
    assert got == GOLDEN


@pytest.mark.parametrize("n", [2, 3, 4, 5])
def test_all_permutations_of_a_tiny_dataset_are_equally_likely(n):
    epochs = next(numbered(n).stream(n * 24_000))["id"].reshape(-1, n)
    counts = collections.Counter(map(tuple, epochs.tolist()))
    assert len(counts) == math.factorial(n)
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("n", [4097, 50_000])
def test_positions_neighbours_and_gaps_are_uniform(n):
    epochs = take(numbered(n).stream(n), 40)
    cells = epochs * 20 // n
    by_position = np.bincount((cells * 20 + np.arange(n) * 20 // n).ravel()).reshape(20, 20)
    by_neighbour = np.bincount((cells[:, 1:] * 20 + cells[:, :-1]).ravel()).reshape(20, 20)
    assert stats.chi2_contingency(by_position).pvalue > 1e-3
    assert stats.chi2_contingency(by_neighbour).pvalue > 1e-3
    gaps = np.bincount((np.diff(epochs) % n).ravel(), minlength=n)[1:]
    assert stats.chisquare(gaps).pvalue > 1e-3


def test_the_first_row_is_uniform_over_seeds():
    ds = numbered(5000)
    firsts = [ds.stream(1, seed=seed).at(0)["id"][0] // 500 for seed in range(1000)]
    assert stats.chisquare(np.bincount(firsts)).pvalue > 1e-3


def test_one_seed_does_not_replay_another_seeds_next_epoch():
    ds = numbered(5000)
    assert (ds.stream(5000, seed=0).at(1)["id"] == ds.stream(5000, seed=1).at(0)["id"]).sum() < 10


def test_a_window_of_blocks_reads_only_that_many_runs_of_rows():
    window = np.sort(numbered(10_000).stream(200, shuffle=jd.Blocks(50, 4)).at(3)["id"])
    assert np.count_nonzero(np.diff(window) > 1) <= 4
