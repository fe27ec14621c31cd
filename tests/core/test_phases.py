import collections

import numpy as np
import pytest

import jaxdata as jd


def numbered(count, first=0):
    return jd.from_arrays({"id": np.arange(first, first + count)})


def ids(stream, steps):
    return [stream.at(step)["id"].tolist() for step in steps]


def random_phase(rng, datasets, shuffle, buckets):
    """A function from `shard` to a stream of some of the datasets, under shuffled names."""
    size, seed = 4 * int(rng.integers(1, 5)), int(rng.integers(3))
    options = {"seed": seed, "shuffle": shuffle, "buckets": buckets, "threads": 0}
    chosen = rng.permutation(len(datasets))[: rng.integers(1, len(datasets) + 1)].tolist()
    if len(chosen) == 1:
        return lambda shard: datasets[chosen[0]].stream(size, shard=shard, **options)
    options |= {"weights": rng.integers(1, 9, len(chosen)), "per": rng.choice(["example", "batch"])}
    named = {f"d{i}": datasets[i] for i in chosen}
    return lambda shard: jd.mix(named, size, shard=shard, **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_plans_agree_with_a_simulation_that_deals_each_datasets_epochs(seed):
    rng = np.random.default_rng(seed)
    shuffle = [True, False, jd.Blocks(3, 2)][seed % 3]
    buckets = {"tokens": [1, 2]} if seed % 4 == 3 else None
    datasets = [
        jd.from_arrays(
            {"id": 1000 * i + np.arange(n), "tokens": [[1] * (1 + row % 2) for row in range(n)]}
        )
        for i, n in enumerate(rng.integers(5, 90, 6))
    ]
    makers = [random_phase(rng, datasets, shuffle, buckets) for _ in range(5)]
    starts, hosts = rng.integers(1, 14, 4).cumsum().tolist(), int(rng.choice([1, 2, 4]))
    stop = starts[-1] + 20

    def plan(count, shard=None):
        stream = makers[0](shard)
        for start, make in zip(starts[: count - 1], makers[1:], strict=False):
            stream = stream.then(start, make(shard))
        return stream

    stream, shards = plan(5), [plan(5, (host, hosts)) for host in range(hosts)]
    batches = [np.concatenate([next(s)["id"] for s in shards]).tolist() for _ in range(stop)]
    assert batches == ids(stream, range(stop))
    for count, start in enumerate(starts, 1):
        assert ids(plan(count), range(start)) == batches[:start]

    # The simulation: a deck for each dataset (or bucket) and epoch, from which each row is drawn.
    decks, steps = {}, collections.defaultdict(set)
    for step, batch in enumerate(batches):
        frame = stream.rows(step)
        assert frame["row"].tolist() == [each % 1000 for each in batch]
        for each, epoch in zip(batch, frame["epoch"], strict=True):
            i, group = each // 1000, each % 2 if buckets else None
            deck = range(1000 * i + (group or 0), 1000 * i + len(datasets[i]), 2 if buckets else 1)
            decks.setdefault((i, group, epoch), set(deck)).remove(each)
            steps[each].add(step)
    # No row is passed over: all that a mix has put off is read once its dataset goes on alone.
    for i, dataset in enumerate(datasets):
        alone = dataset.stream(64, shuffle=shuffle, buckets=buckets, threads=0)
        drawn = collections.Counter(x for batch in batches for x in batch if x // 1000 == i)
        if not buckets:
            epochs = 2 + max(drawn.values(), default=0)
            rest = ids(
                stream.then(stop, alone), range(stop, stop + epochs * len(dataset) // 64 + 1)
            )
            drawn.update(np.ravel(rest)[: epochs * len(dataset) - drawn.total()].tolist())
            assert drawn == dict.fromkeys(dataset.column("id").tolist(), epochs)

    for name, epochs in getattr(stream.epochs(stop), "items", list)():
        if name is not None:
            i = int(name[1])
            count = sum(x // 1000 == i for batch in batches for x in batch)
            assert epochs == pytest.approx(count / len(datasets[i]))
            for row in range(3):
                found = stream.steps(row, dataset=name, stop=stop)
                assert found == sorted(steps[1000 * i + row])
