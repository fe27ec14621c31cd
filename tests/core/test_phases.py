"""Streams whose plan changes, and which rows were where."""

import collections
import json
import pickle
import shutil

import numpy as np
import pytest

import jaxdata as jd
from tests.core.sources import Counting, numbered, take
from tests.core.test_blocks import Remote
from tests.released import kinds, kinds_v2


def corpus(count, first=0):
    """Documents of 1 to 4 tokens, each of which is the document's id."""
    numbers = np.arange(first, first + count)
    return jd.from_arrays({"id": numbers, "tokens": [[i] * (1 + i % 4) for i in numbers]})


WEB, BOOKS, MATHS = (corpus(n, 1000 * i) for i, n in enumerate([100, 60, 40]))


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
    shuffle = [True, False, jd.Blocks(5, 6)][seed % 3]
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


def jitter(example, rng):
    return {"id": example["id"] + rng.random()}


def jitter_batch(batch, rng):
    return {"id": batch["id"] + rng.random()}


KINDS = {
    "plain": lambda n=8: WEB.stream(n, transform=jitter, batch_transform=jitter_batch),
    "weights": lambda n=8: WEB.stream(n, weights=np.arange(100) % 3),
    "blocks": lambda n=8: WEB.stream(n, shuffle=jd.Blocks(7, 3)),
    "mix": lambda n=8: jd.mix([WEB, BOOKS, MATHS], n, weights=[5, 2, 1]),
    "by batch": lambda n=8: jd.mix([WEB, BOOKS], n, weights=[3, 1], per="batch"),
    "narrow": lambda n=2: jd.mix([WEB, BOOKS, MATHS], n),
    "buckets": lambda n=8: jd.mix([WEB, BOOKS], n, per="batch", buckets={"tokens": [2, 4]}),
    "twins": lambda n=8: jd.mix([WEB, WEB.select("id", "tokens")], n, weights=[3, 1]),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=list(KINDS))
def test_the_same_stream_goes_on_unchanged_and_skip_passes_over_its_batches(make):
    expected = ids(make(), range(60))
    assert ids(make().then(7, make()).then(9, make()), range(60)) == expected
    skipping = make().then(7, make(), skip=5)
    skipping = skipping.then(20, skipping, skip=2)
    assert ids(skipping, range(53)) == expected[:7] + expected[12:25] + expected[27:]


GOLDEN = {
    "plain": [[30, 66, 89], [28, 36, 57]],
    "weights": [[31, 65, 88], [29, 35, 58]],
    "blocks": [[14, 16, 4], [21, 14, 87]],
    "mix": [[0, 29, 2031], [1007, 34, 11]],
    "by batch": [[1032, 1055, 1025], [16, 1, 92]],
    "narrow": [[1003, 10, 2038], [1001, 6, 2020]],
    "buckets": [[89, 93, 48], [1018, 1047, 1023]],
    "twins": [[3, 2, 50], [37, 33, 82]],
}


def test_a_plan_keeps_its_order_for_good():
    got = {}
    for name, make in KINDS.items():
        stream = make().then(5, make(3), skip=1)
        got[name] = [list(map(int, batch)) for batch in ids(stream, [5, 10**9])]
    assert got == GOLDEN


def test_many_short_phases_still_give_a_rare_dataset_its_share():
    stream = jd.mix([WEB, BOOKS], 4, weights=[97, 3])
    for step in range(1, 200):
        stream = stream.then(step, jd.mix([WEB, BOOKS], 4, weights=[97, 3], seed=step))
    assert stream.epochs(200)[1] * len(BOOKS) == pytest.approx(24, abs=1)


def test_a_dataset_is_known_through_maps_caches_read_options_and_copies(tmp_path):
    paths = jd.write_tfrecords(numbered(90), tmp_path / "a" / "n", shards=3)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "n.csv").write_text("id\n" + "".join(f"{i}\n" for i in range(90)))
    records, table = jd.from_tfrecords(paths), jd.from_csv(tmp_path / "n.csv")
    odd = np.arange(90) % 2 == 1
    for before, after in [
        (records, jd.from_tfrecords(paths, fields=["id"], cache=False)),
        (records, jd.from_tfrecords(tmp_path / "b")),
        (records[odd], records.map(dict).cache()[1::2].select("id")),
        (table, jd.from_csv(tmp_path / "n.csv", spec={"id": jd.Field((), np.float32)})),
        (numbered(90), numbered(90).with_columns(more=odd)),
        (jd.concat([WEB, BOOKS]), jd.concat([WEB.select("id"), BOOKS.select("id")])),
    ]:
        stream = before.stream(5).then(3, after.stream(5, seed=9))
        assert ids(stream, range(9)) == ids(before.stream(5), range(9))


def test_other_rows_start_their_first_epoch():
    stream = WEB[:50].stream(5).then(3, WEB[50:].stream(5, seed=1))
    assert ids(stream, range(3, 9)) == ids(WEB[50:].stream(5, seed=1), range(6))


def test_names_tell_apart_a_dataset_that_a_mix_has_twice():
    both = jd.mix({"a": WEB, "b": WEB}, 10, weights=[4, 1])
    assert both.then(5, jd.mix({"c": WEB, "b": WEB}, 10)).epochs(5) == {"c": 0.4, "b": 0.1}


CHANGES = {
    "packing": (WEB.pack({"tokens": 8}).stream(2), WEB.pack({"tokens": 9}).stream(2)),
    "bucket edges": (WEB.stream(2, buckets={"tokens": [2, 4]}), WEB.stream(2)),
    "row weights": (WEB.stream(2, weights="id"), WEB.stream(2, weights=np.ones(100))),
    "kind of shuffle": (WEB.stream(2), WEB.stream(2, shuffle=False)),
}


@pytest.mark.parametrize("what", CHANGES)
def test_a_dataset_that_cannot_carry_on_raises_unless_it_restarts(what):
    before, after = CHANGES[what]
    with pytest.raises(ValueError, match=f"differs in {what}.*restart=True"):
        before.then(3, after)
    restarted = before.then(3, after, restart=True)
    assert restarted.rows(4).equals(after.rows(1)) and restarted.epochs(3) == 0


def test_restart_leaves_alone_the_datasets_that_can_carry_on():
    def plan(segments):
        books = BOOKS.pack({"tokens": 8}, max_segments=segments)
        return jd.mix({"web": WEB.pack({"tokens": 8}), "books": books}, 4)

    epochs = plan(8).then(5, plan(1), restart=True).epochs(5)
    assert epochs == {"web": plan(8).epochs(5)["web"], "books": 0}


def test_bad_calls_name_the_fix():
    plain = WEB.stream(4)
    phased, moved = plain.then(10, plain), WEB.stream(4)
    take(moved, 3)
    for call, error, words in [
        (lambda: phased.then(10, plain), ValueError, "step=11"),
        (lambda: moved.then(2, plain), ValueError, "step=3"),
        (lambda: plain.then(1.5, plain), TypeError, "whole number"),
        (lambda: plain.then(5, plain, skip=-1), ValueError, "skip must be at least 0"),
        (lambda: plain.then(5, WEB), TypeError, r"dataset.stream\(n\)"),
        (lambda: plain.then(5, phased), ValueError, "Chain the calls"),
        (lambda: plain.then(5, WEB.stream(4, shard=(0, 2))), ValueError, "same shard="),
        (lambda: plain.steps(100, stop=5), IndexError, "outside this dataset of 100"),
        (lambda: jd.mix({"web": WEB}, 2).steps(0, stop=5), ValueError, "'web'.*dataset="),
        (lambda: jd.mix([WEB], 2, source="id"), ValueError, "new field"),
        (lambda: WEB.stream(4, damaged="skip"), ValueError, "'replace'"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_a_stream_that_is_being_read_changes_course_where_it_is():
    stream = WEB.stream(10)
    seen = take(stream, 4).ravel().tolist()
    stream = stream.then(stream.step, WEB.stream(20))
    assert stream.batch_size == 20
    assert sorted(seen + take(stream, 3).ravel().tolist()) == list(range(100))


def test_a_state_compares_only_the_phases_that_it_has_begun():
    def broad():
        return jd.mix([WEB, BOOKS], 4)

    stream = broad().then(5, WEB.stream(8)).then(9, MATHS.stream(2))
    states = []
    for _ in range(8):
        states.append(json.loads(json.dumps(stream.get_state())))
        next(stream)
    broad().set_state(states[5])
    other = broad().then(5, WEB.stream(8)).then(7, BOOKS.stream(6))
    for step in (7, 0, 6):
        other.set_state(states[step])
        assert next(other)["id"].tolist() == other.at(step)["id"].tolist()
    for wrong, words in [
        (broad(), r"had then\(5, ...\)"),
        (WEB.stream(8), "batch size was 4"),
        (broad().then(5, WEB.stream(6)), "from step 5, batch size was 8"),
        (broad().then(5, WEB.stream(8), skip=1), "skipped was"),
        (broad().then(4, WEB.stream(8)), "start was 5"),
        (broad().then(5, WEB.stream(8)).then(6, broad()), r"without this one's then\(6"),
    ]:
        with pytest.raises(ValueError, match=rf"{words}.*\.then\(7, "):
            wrong.set_state(states[7])


@pytest.mark.slow
def test_the_states_of_an_earlier_release_take_a_then(tmp_path):
    streams = kinds_v2.streams(shutil.copytree(kinds_v2.V2 / "kept", tmp_path / "kept"))
    for name, saved in json.loads((kinds_v2.V2 / "streams.json").read_text()).items():
        stream = streams[name].then(saved["state"]["step"], streams[name])
        stream.set_state(saved["state"])
        assert kinds.digest(next(stream)) == saved["next"], name


def test_a_phased_stream_pickles_and_can_then_go_on():
    cached = BOOKS.map(lambda row: row).cache()
    stream = KINDS["by batch"]().then(3, cached.stream(5, transform=lambda row, rng: row))
    take(stream, 2)
    again = pickle.loads(pickle.dumps(stream))
    assert again.step == 2 and again.get_state() == stream.get_state()
    assert ids(again.then(6, cached.stream(2)), range(9)) == ids(
        stream.then(6, cached.stream(2)), range(9)
    )


@pytest.mark.slow
def test_each_phase_may_have_worker_processes():
    def plan(**options):
        first = WEB.stream(4, transform=jitter)
        return first.then(3, jd.mix([BOOKS, WEB], 6, transform=jitter, **options), skip=1)

    with plan(processes=1) as stream:
        assert [next(stream)["id"].tolist() for _ in range(9)] == ids(plan(), range(9))


@pytest.mark.parametrize("shard", [None, (1, 2)])
def test_a_later_phase_reads_its_blocks_from_their_windows(shard):
    source, options = Remote(), {"shuffle": jd.Blocks(10, 10), "threads": 0, "shard": shard}
    ds = jd.Dataset(source).select("id")
    stream = jd.mix([ds, WEB.select("id")], 6, per="batch", **options)
    stream = stream.then(7, ds.stream(8, **options))
    source.missed = 0  # the fingerprint's rows
    for _ in range(100):
        next(stream)
    assert source.missed == 0


def test_the_repr_shows_phases_weights_and_epochs():
    stream = jd.mix({"web": WEB, "books": BOOKS}, 10, weights={"web": 4, "books": 1})
    take(stream, 3)
    assert repr(stream.then(8000, WEB.stream(20), skip=2)) == (
        "Stream(batches of 10 from 160 rows with weights {'web': 4.0, 'books': 1.0}, seed 0, then "
        "from step 8,000 batches of 20 from 100 rows, seed 0, 2 skipped, step 3, epochs "
        "'web': 0.24, 'books': 0.10; id: int64[], tokens: int64[?])"
    )


def test_rows_give_places_and_read_nothing(tmp_path):
    paths = jd.write_tfrecords(numbered(90), tmp_path / "n", shards=3)
    source = Counting(50)
    stream = jd.mix({"files": jd.from_tfrecords(paths)[30:], "own": jd.Dataset(source)}, 8)
    rows = stream.rows(20)
    assert not source.reads and rows["slot"].tolist() == list(range(8))
    for line, number in zip(rows.itertuples(), stream.at(20)["id"], strict=True):
        if line.dataset == "own":
            assert (line.row, line.epoch) == (number, 1)
        else:
            assert line.row == number - 30
            assert f"{paths[number // 30]}, record {number % 30}" in line.place


@pytest.mark.parametrize("method", ["best_fit", "concatenate"])
def test_rows_and_steps_of_packed_data_are_of_its_documents(method):
    packed = BOOKS[10:].pack({"tokens": 3}, method, "split").map(dict)[2:]
    stream, steps = packed.stream(4), collections.defaultdict(list)
    for step in range(25):
        rows, batch = stream.rows(step), stream.at(step)
        for slot, tokens in enumerate(batch["tokens"]):
            listed = rows["row"][rows["slot"] == slot] + 1010
            assert listed.tolist() == list(dict.fromkeys(tokens[tokens > 0]))
        for row in set(rows["row"]):
            steps[row].append(step)
    assert all(stream.steps(row, stop=25) == steps[row] for row in range(50))


@pytest.mark.parametrize("shuffle", [True, False, jd.Blocks(7, 3), jd.Blocks(3, 1500)])
@pytest.mark.parametrize("weighted", [False, True])
def test_steps_invert_a_large_order(shuffle, weighted):
    weights = np.arange(5003) % 4 if weighted else None
    stream = numbered(5003).stream(1000, shuffle=shuffle, weights=weights, seed=3)
    batches = take(stream, 16)
    for row in (0, 1, 2503, 5002):
        assert stream.steps(row, stop=16) == np.flatnonzero((batches == row).any(1)).tolist()


def test_source_adds_each_rows_dataset_as_a_named_class():
    named = {"web": WEB, "books": BOOKS, "maths": MATHS}
    for buckets in (None, {"tokens": [2, 4]}):
        stream = jd.mix(named, 8, weights=[1, 0, 1], source="corpus", buckets=buckets)
        batch = stream.at(3)
        assert batch["corpus"].tolist() == (batch["id"] // 1000).tolist()
        assert "corpus: int32[] label of 3 classes" in repr(stream)
        assert stream.epochs(0) == dict.fromkeys(named, 0)


@pytest.mark.parametrize("make", KINDS.values(), ids=list(KINDS))
def test_steps_agree_with_rows_across_skips_and_batch_sizes(make):
    stream = make().then(0, make(), skip=2).then(5, make(12), skip=3)
    frames = [stream.rows(step) for step in range(20)]
    for line in frames[6][:3].itertuples():
        held = [((f["row"] == line.row) & f["dataset"].isin([line.dataset])).any() for f in frames]
        assert stream.steps(line.row, dataset=line.dataset, stop=20) == [*np.flatnonzero(held)]
    with pytest.raises(ValueError, match=r"had then\(0, "):
        make().set_state(stream._state_at(1))


@pytest.mark.parametrize("buckets", [None, {"tokens": [2, 4]}])
def test_a_name_keeps_its_source_id_through_phases(buckets):
    def plan(source):
        def mix(**named):
            return jd.mix(named, 8, source=source, buckets=buckets)

        stream = mix(web=WEB, books=BOOKS).then(2, mix(maths=MATHS, web=WEB))
        stream = stream.then(4, WEB.stream(8, buckets=buckets))
        return stream.then(5, mix(books=BOOKS, maths=MATHS))

    stream = pickle.loads(pickle.dumps(plan("corpus")))
    assert ids(stream, range(8)) == ids(plan(None), range(8))
    for batch in map(stream.at, [0, 1, 2, 3, 5, 6, 7]):
        assert batch["corpus"].tolist() == (batch["id"] // 1000).tolist()


@pytest.mark.parametrize("packed", [False, True])
def test_a_pickled_cache_carries_on_from_the_dataset_built_anew(packed):
    def build():
        rows = corpus(100)[10:].map(dict)
        return rows.pack({"tokens": 8}) if packed else rows

    copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(build().cache()))))
    for rows in (slice(None), slice(5, 25)):
        plain = build()[rows].stream(4)
        for stream in (copy[rows].stream(4).then(2, plain), plain.then(2, copy[rows].stream(4))):
            for step in range(5):
                np.testing.assert_equal(
                    list(stream.at(step)["tokens"]), [*plain.at(step)["tokens"]]
                )
    assert copy[:20].stream(4).then(2, build()[:21].stream(4)).epochs(2) == 0


def test_steps_finds_a_row_that_only_one_plain_phase_has():
    stream = WEB.stream(10, shuffle=False).then(10, MATHS.stream(10, shuffle=False))
    assert stream.steps(95, stop=20) == [9]
    assert stream.steps(35, stop=20) == [3, 13, 17]


def test_repr_tells_of_row_weights():
    assert "with row weights" in repr(WEB.stream(4, weights=np.arange(100)))
