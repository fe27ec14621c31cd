import glob
import os
import signal
import threading
import time
from concurrent.futures import BrokenExecutor

import numpy as np
import psutil
import pytest

import jaxdata as jd
from jaxdata._core.workers import messages
from jaxdata._core.workers.processes import Workers


@pytest.fixture(scope="module")
def workers():
    with Workers(1) as executor:
        yield executor


def test_workers_run_lambdas_and_see_no_accelerator(workers):
    names = "JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"
    assert list(workers.map(lambda name: os.environ[name], names)) == ["cpu", ""]
    assert workers.submit(os.getpid).result() != os.getpid()


def test_results_are_writable_and_never_overwritten(workers):
    sizes = [10, 10_000, 300_000] * 2
    found = [workers.submit(np.full, size, i).result() for i, size in enumerate(sizes)]
    for i, array in enumerate(found):
        array += 1
        np.testing.assert_array_equal(array, np.full(sizes[i], i + 1))


def test_arrays_and_temporary_caches_are_mapped_rather_than_sent(workers):
    values = np.random.default_rng(0).random((4000, 100))
    cached = jd.from_arrays({"x": values}).map(lambda b: {"x": -b["x"]}, batched=True).cache()
    for dataset, expected, copies in [
        (cached, -values, 0),
        (jd.from_arrays({"x": values}), values, 1),
        (jd.from_arrays({"x": values[:, ::2]}), values[:, ::2], 1),
    ]:
        workers.share(dataset)
        (message,) = workers._sent.values()
        pickled, *arrays = message.spans or [(0, len(message.data))]
        assert pickled[1] < 20_000 and len(arrays) == copies
        np.testing.assert_array_equal(workers.submit(dataset.column, "x").result(), expected)
        assert len({workers.submit(id, dataset).result() for _ in range(3)}) == 1


def test_full_shared_memory_falls_back_on_the_temporary_folder(tmp_path):
    message = messages.dump(np.arange(300_000), [str(tmp_path / "absent"), str(tmp_path)])
    np.testing.assert_array_equal(messages.load(message, last=True), np.arange(300_000))
    assert not os.listdir(tmp_path)


def test_an_exception_that_does_not_pickle_arrives_as_text(workers):
    class Odd(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def fail():
        raise Odd(1, 2)

    with pytest.raises(RuntimeError, match="Odd: 1 and 2") as caught:
        workers.submit(fail).result()
    assert "in fail" in str(caught.value.__cause__)
    with pytest.raises(TypeError, match="lock.*leave processes= out"):
        workers.submit(print, threading.Lock())


def test_a_killed_worker_says_so_and_leaves_nothing():
    with Workers(1) as executor, pytest.raises(BrokenExecutor, match="died with SIGKILL.*memory"):
        executor.submit(lambda: os.kill(os.getpid(), signal.SIGKILL)).result()
    assert not any(map(glob.glob, executor._folders))


def test_an_error_in_the_block_ends_jobs_that_hang():
    with pytest.raises(KeyError), Workers(1) as executor:
        pid = executor.submit(os.getpid).result()
        futures = [executor.submit(time.sleep, 600) for _ in range(9)]
        raise KeyError
    assert all(future.done() for future in futures) and not psutil.pid_exists(pid)
