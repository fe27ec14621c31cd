import numpy as np
import pytest

import jaxdata as jd
from tests.core.sources import numbered, take


def part(label, n):
    return jd.from_arrays({"id": np.arange(n) + 10_000 * label, "label": np.full(n, label)})


def test_realised_shares_match_the_weights_rare_ones_included():
    weights = np.array([0.7, 0.2994, 0.0005, 0.0001, 0])
    stream = jd.mix([part(i, 50) for i in range(5)], 100, weights=weights)
    for start in (0, 10**9):
        stream.set_state(stream.get_state() | {"step": start})
        counts = np.bincount(take(stream, 1000, "label").ravel(), minlength=5)
        assert np.abs(counts - weights * 100_000).max() <= 2


def test_groups_give_balanced_batches_and_each_class_goes_through_its_epochs():
    labels = np.repeat(np.arange(4), [800, 80, 8, 16])
    ds = jd.from_arrays({"id": np.arange(904), "label": labels})
    ids = take(jd.mix(ds.groups("label"), 32), 100)
    assert all(np.bincount(labels[batch]).tolist() == [8] * 4 for batch in ids)
    np.testing.assert_array_equal(np.bincount(ids.ravel()), 800 // np.bincount(labels)[labels])


def test_per_batch_gives_one_dataset_a_batch():
    parts = {"a": part(0, 9), "b": part(1, 9)}
    labels = take(jd.mix(parts, 4, weights={"b": 1, "a": 3}, per="batch"), 64, "label")
    assert (labels == labels[:, :1]).all()
    assert labels[:, 0].sum() == 16


@pytest.mark.parametrize("per", ["example", "batch"])
def test_a_mix_seeks_resumes_and_shards(per):
    def make(**options):
        return jd.mix([part(0, 5000), part(1, 7), part(2, 30)], 12, per=per, **options)

    stream = make()
    whole = take(stream, 50)
    np.testing.assert_array_equal(stream.at(37)["id"], whole[37])
    np.testing.assert_array_equal(take(make(shard=(2, 3)), 50), whole[:, 8:])
    resumed = make()
    resumed.set_state(stream.get_state())
    np.testing.assert_array_equal(take(resumed, 5), take(stream, 5))
    with pytest.raises(ValueError, match="weights was"):
        make(weights=[1, 1, 2]).set_state(stream.get_state())


@pytest.mark.parametrize(
    ("datasets", "weights", "message"),
    [
        ([numbered(4)] * 2, [1, -1], "not negative"),
        ([numbered(4)] * 2, [1], "Expected 2 weights"),
        ({"a": numbered(4)}, {"b": 1}, "no dataset in this mix named 'b'"),
        ([numbered(4), numbered(0)], None, "are empty"),
        ([numbered(4), numbered(4).select("id")], None, "'label' is int64.. in 0 and absent in 1"),
    ],
)
def test_wrong_mixtures_are_refused(datasets, weights, message):
    with pytest.raises(ValueError, match=message):
        jd.mix(datasets, 4, weights=weights)
