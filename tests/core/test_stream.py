import gc
import json
import pickle
import signal
import threading
import tracemalloc

import numpy as np
import pytest

import jaxdata as jd
from jaxdata._core.stream.generators import generators
from tests.core.sources import Counting, numbered, take, workers_after_settling


def jitter(example, rng):
    return {**example, "noise": rng.random(2)}


def test_at_is_pure_and_equals_iteration():
    stream = numbered(50).stream(8, seed=3)
    expected = [stream.at(step)["id"] for step in range(40)]
    assert stream.step == 0
    np.testing.assert_array_equal(take(stream, 39), expected[:39])
    np.testing.assert_array_equal(stream.next()["id"], expected[39])
    assert stream.step == 40


def test_batches_are_fresh_and_writable():
    ds = numbered(4)
    stream = ds.stream(4, shuffle=False)
    first = next(stream)
    first["id"][:] = -1
    assert next(stream)["id"].tolist() == ds.column("id").tolist() == [0, 1, 2, 3]
    assert first["id"].tolist() == [-1] * 4


@pytest.mark.parametrize("shuffle", [True, jd.Blocks(5, 3)])
@pytest.mark.parametrize("threads", [0, 1, 4])
@pytest.mark.parametrize("cached", [False, True])
def test_threads_and_cache_change_no_batch(shuffle, threads, cached):
    source = Counting(100, delay=0.001)
    ds = jd.Dataset(source).cache() if cached else jd.Dataset(source)
    source.threads.clear()
    expected = numbered(100).stream(16, shuffle=shuffle, transform=jitter)
    with ds.stream(16, shuffle=shuffle, transform=jitter, threads=threads) as stream:
        for step in range(20):
            np.testing.assert_equal(next(stream), expected.at(step))
    assert bool(source.threads) != cached
    assert ("jaxdata" in source.threads) == (threads > 0 and not cached)


def test_shards_are_the_contiguous_parts_of_the_global_batch():
    ds = numbered(100)
    whole = take(ds.stream(12, transform=jitter), 20, "noise")
    parts = [take(ds.stream(12, transform=jitter, shard=(i, 3)), 20, "noise") for i in range(3)]
    np.testing.assert_array_equal(np.concatenate(parts, axis=1), whole)
    assert len(np.unique(whole)) == whole.size


def test_state_survives_json_another_host_count_and_a_cache():
    stream = numbered(100)[10:].stream(12, seed=5)
    take(stream, 7)
    state = json.loads(json.dumps(stream.get_state()))
    resumed = numbered(100).cache()[np.arange(10, 100)].stream(12, seed=5, shard=(1, 2))
    resumed.set_state(state)
    np.testing.assert_array_equal(take(resumed, 9), take(stream, 9)[:, 6:])


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (lambda: numbered(100).stream(12, seed=1), "seed was 0, now 1"),
        (lambda: numbered(100).stream(8), "batch size was 12, now 8"),
        (lambda: numbered(100).stream(12, shuffle=False), "shuffle"),
        (lambda: numbered(100, classes=4).stream(12), "fingerprint"),
        (lambda: numbered(100)[::-1].stream(12), "fingerprint"),
        (lambda: jd.mix([numbered(100)], 12), "weights"),
    ],
)
def test_state_of_another_stream_is_refused(other, named):
    with pytest.raises(ValueError, match=named):
        other().set_state(numbered(100).stream(12).get_state())


def test_a_billion_rows_seek_in_constant_memory():
    source = Counting(10**9)
    tracemalloc.start()
    for shuffle in (True, jd.Blocks()):
        stream = jd.Dataset(source)[5:].stream(128, shuffle=shuffle)
        assert len(set(stream.at(10**9)["id"])) == 128
        stream.get_state()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20
    assert sum(len(rows) for rows, _ in source.reads) < 300


def test_a_worker_error_reaches_the_caller_at_its_own_step():
    stream = jd.Dataset(Counting(100, delay=0.001, broken=85)).stream(10, shuffle=False)
    take(stream, 8)
    for _ in range(2):
        with pytest.raises(OSError, match="row 85 is broken"):
            next(stream)
    assert stream.step == 8


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_an_ended_stream_leaves_no_thread(ending):
    before, source = threading.enumerate(), Counting(100, delay=0.002)
    stream = jd.Dataset(source).stream(10)
    take(stream, 8)
    assert "jaxdata" in source.threads
    if ending == "close":
        stream.close()
        with pytest.raises(ValueError, match="closed"):
            next(stream)
    else:
        del stream
        gc.collect()
    assert not workers_after_settling(before)


def test_ctrl_c_leaves_no_thread_and_loses_no_batch():
    class Interrupting(Counting):
        armed = True

        def read(self, indices, fields):
            if 70 in indices and self.armed:
                self.armed = False
                signal.raise_signal(signal.SIGINT)
            return super().read(indices, fields)

    before = threading.enumerate()
    stream = jd.Dataset(Interrupting(100, delay=0.002)).stream(10, shuffle=False)
    with pytest.raises(KeyboardInterrupt):
        take(stream, 1000)
    assert not workers_after_settling(before)
    step = stream.step
    assert next(stream)["id"][0] == step * 10 % 100


def test_many_slow_streams_share_one_budget():
    source = Counting(1000, delay=0.0005)
    streams = [jd.Dataset(source).stream(4, seed=i, threads=2) for i in range(50)]
    for _ in range(6):
        for stream in streams:
            next(stream)
    for stream in streams:
        stream.close()
    assert sum(len(rows) for rows, _ in source.reads) <= (50 * 6 + 8 + 3) * 4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ds: ds.stream(0), ValueError, "Batch size must be at least 1, got 0"),
        (lambda ds: ds.stream(2.5), TypeError, "whole number"),
        (lambda ds: ds[:0].stream(4), ValueError, "empty dataset"),
        (lambda ds: ds.stream(10, shard=(0, 4)), ValueError, "use 8 or 12"),
        (lambda ds: ds.stream(4, transform=lambda e: e), TypeError, "use Dataset.map"),
        (lambda ds: ds.stream(4, shuffle=1000), TypeError, "no buffer"),
        (lambda ds: next(ds.stream(4, transform=lambda e, rng: None)), TypeError, "dict"),
        (
            lambda ds: next(ds.stream(4, transform=lambda e, rng: {"x": np.ones(e["id"])})),
            jd.DataError,
            r"row \d+: transform gave 'x'",
        ),
    ],
)
def test_wrong_calls_say_what_to_do(call, error, message):
    with pytest.raises(error, match=message):
        call(numbered(10))


@pytest.mark.parametrize("key", [0, 1, 2**32, 2**64 - 1])
@pytest.mark.parametrize("first", [0, 2**32 - 3, 2**61])
def test_generators_have_the_bits_of_numpys_own_seeding(key, first):
    positions = first + np.arange(9)
    for rng, position in zip(generators(key, positions), positions.tolist(), strict=True):
        expected = np.random.Generator(np.random.PCG64((key << 64) + position))
        assert rng.bytes(32) == expected.bytes(32)
        assert rng.spawn(2)[1].random() == expected.spawn(2)[1].random()
        assert pickle.loads(pickle.dumps(rng)).spawn(1)[0].random() == expected.spawn(1)[0].random()
