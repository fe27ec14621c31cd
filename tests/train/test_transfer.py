import collections
import functools
import subprocess
import sys
import warnings

import jax
import numpy as np
import optax
import pytest

import jaxdata as jd
from tests.train import job, toys


@pytest.mark.parametrize("prefetch", [0, 1, 5])
def test_a_stream_counts_only_the_batches_delivered(prefetch):
    stream = job.data().stream(8, seed=3)
    batches = jd.to_device(stream, prefetch=prefetch)
    assert stream.step == 0
    for step in range(9):
        np.testing.assert_array_equal(next(batches)["image"], stream.at(step)["image"])
        assert stream.step == stream.get_state()["step"] == step + 1
    batches.close()
    np.testing.assert_array_equal(next(stream)["id"], stream.at(9)["id"])


def test_moving_the_stream_discards_what_was_sent_ahead():
    stream = job.data().stream(8, seed=3)
    batches = jd.to_device(stream)
    next(batches)
    state = stream.get_state()
    next(stream)
    np.testing.assert_array_equal(next(batches)["id"], stream.at(2)["id"])
    stream.set_state(state)
    np.testing.assert_array_equal(next(batches)["id"], stream.at(1)["id"])
    stream.close()
    with pytest.raises(ValueError, match="closed"):
        next(batches)


@pytest.mark.slow
def test_a_script_that_ends_in_the_middle_of_its_iterators_prints_no_error():
    script = """if True:
        import numpy as np, jaxdata as jd
        rows = jd.from_arrays({"v": np.arange(400)})
        kept = [
            jd.to_device(rows.stream(8, transform=lambda row, rng: row, threads=2)),
            jd.to_device(rows.map(lambda row: row).batches(8)),
        ]
        print([int(next(batches)["v"].size) for batches in kept])
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[8, 8]\n")
    assert "Traceback" not in done.stderr and "Exception" not in done.stderr


def test_numbers_go_to_the_device_and_text_stays():
    batches = list(jd.to_device(job.data().batches(16)))
    assert [len(batch["id"]) for batch in batches] == [16, 16, 16, 2]
    assert isinstance(batches[0]["image"], jax.Array) and batches[0]["image"].dtype == np.uint8
    assert batches[-1]["name"].tolist() == ["row 48", "row 49"]


def test_a_shard_of_a_stream_keeps_its_rows():
    batch = next(jd.to_device(job.data().stream(8, shard=(1, 2))))
    np.testing.assert_array_equal(batch["id"], job.data().stream(8).at(0)["id"][4:])


def test_plain_iterables_keep_their_structure():
    pair = collections.namedtuple("Pair", "x y")(np.ones((2, 3)), {"n": [1, 2], "rate": 0.5})
    (got,) = jd.to_device([pair], sharding=jax.make_mesh((1,), ("data",)))
    assert got.x.shape == (2, 3) and got.y["n"].tolist() == [1, 2] and got.y["rate"] == 0.5


def test_transfers_run_ahead_and_a_fault_waits_for_its_batch():
    made = []

    def batches():
        for i in range(4):
            made.append(i)
            yield np.full(2, i)
        raise KeyError("late")

    sent = jd.to_device(batches(), prefetch=2)
    next(sent)
    assert made == [0, 1, 2]
    assert [int(next(sent)[0]) for _ in range(3)] == [1, 2, 3]
    with pytest.raises(KeyError, match="late"):
        next(sent)


@pytest.mark.parametrize("value", [2**33 + 5, -(2**31) - 1, np.uint64(2**32), 1e300])
def test_numbers_too_large_for_the_device_name_their_field(value):
    with pytest.raises(ValueError, match="'user' holds"):
        next(jd.to_device([{"user": np.array([value])}]))


def test_wrong_calls_say_what_is_expected():
    with pytest.raises(TypeError, match="dataset.batches"):
        jd.to_device(job.data())
    with pytest.raises(TypeError, match="NamedSharding"):
        jd.to_device([], sharding=jax.P("data"))
    with pytest.raises(ValueError, match="prefetch"):
        jd.to_device([], prefetch=-1)


def test_an_iterator_may_fill_the_same_buffers_again():
    memory = np.zeros(2048, np.int32)
    aligned = memory[-memory.ctypes.data % 256 // 4 :][:1024]  # which the CPU device would share
    text = np.array([""], object)

    def batches():
        for i in range(5):
            aligned[:], text[0] = i, str(i)
            yield aligned, {"text": text}

    sent = list(jd.to_device(batches()))
    assert [(int(x.max()), rest["text"][0]) for x, rest in sent] == [(i, str(i)) for i in range(5)]


MERGED = {
    "id": [2.0**24 + 1],
    "one feature": [[0.1, 52.5200001], [9.0, 52.5200002]],
    "underflow": [1e-60, 3e-60],
    "gap": [np.nan, 1e12 + 1],
    "far apart": 1.7e9 + np.array([1.0, 40_000, 80_000]),
    "windows": np.array([[1.2e9], [1.7e9]]) + np.arange(8),
    "zero for missing": [0, 1.7e9 + 1, 1.7e9 + 2],
}


@pytest.mark.parametrize("values", MERGED.values(), ids=MERGED)
def test_float64_values_that_float32_merges_are_refused(values):
    with pytest.raises(ValueError, match="'when' is float64.*JAX_ENABLE_X64=1"):
        next(jd.to_device([{"when": np.array(values)}]))


def test_timestamps_are_refused_wherever_they_would_reach_a_device():
    rows = toys.data(when=1.7e9 + np.arange(50.0))
    train = functools.partial(toys.fit, toys.linear(), optax.sgd(0.1), steps=1)
    for call in (
        lambda: train(rows.stream(8), resident=True),
        lambda: train(rows.stream(8), resident=False),
        lambda: train(iter(rows.batches(8))),
        lambda: jd.evaluate(toys.linear(), rows),
        lambda: jd.predict(toys.linear(), rows),
    ):
        with pytest.raises(ValueError, match="'when' is float64"):
            call()


def test_ordinary_rounding_passes():
    noise = np.random.default_rng(0).normal(size=(8, 9))
    columns = [
        noise,
        np.random.default_rng(0).lognormal(20, size=100_000).round(),  # such as revenues
        [1 - 1e-9, 1 - 1e-10],
        [[1e-60, 1], [3e-60, 2]],
        np.full(3, 1e9 + 1),
        np.full(3, 0.1),
        [0.3, 0.1 + 0.2],
        [2.0**40, 0],
        [1e-60, 1],
        [np.inf, 0.1],
        0.1,
    ]
    with warnings.catch_warnings(action="error"):
        for batch in jd.to_device({"x": np.array(column)} for column in columns):
            assert batch["x"].dtype == np.float32
