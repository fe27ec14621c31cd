import gc
import glob
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import BrokenExecutor

import numpy as np
import psutil
import pytest

import jaxdata as jd
from jaxdata._core.workers import processes
from jaxdata._core.workers.processes import Workers
from tests.core.sources import Counting, numbered, take
from tests.released import kinds


def with_pid(example, rng=None):
    """The first rows are compared with those of the main process, so they give no pid."""
    return {**example, "pid": os.getpid() if example["id"] >= 12 else 0}


def noisy(example, rng):
    return {**example, "noise": rng.random()}


def leftovers(pid):
    folders = "/dev/shm", tempfile.gettempdir()
    patterns = f"jaxdata-{pid}-*", f"sem.loky-{pid}-*"
    return {
        path for folder in folders for each in patterns for path in glob.glob(f"{folder}/{each}")
    }


def wait_until_gone(pids):
    deadline = time.monotonic() + 30
    while alive := [p for p in psutil.process_iter(["status"]) if p.pid in pids]:
        if all(p.info["status"] == psutil.STATUS_ZOMBIE for p in alive):
            return
        assert time.monotonic() < deadline, alive
        time.sleep(0.05)


@pytest.fixture(scope="module")
def started():
    with Workers(2) as workers:
        yield workers


@pytest.fixture
def reused(started, monkeypatch):
    """Streams use the same two workers one after another, which saves starting more."""

    monkeypatch.setattr(processes, "Workers", lambda count: started)
    monkeypatch.setattr(started, "shutdown", lambda **_: None)


@pytest.mark.slow
def test_every_kind_of_stream_has_the_batches_and_state_that_threads_give(reused, tmp_path):
    found = kinds.datasets(tmp_path)
    ragged = jd.from_arrays({"tokens": [np.arange(1 + i % 7) for i in range(50)]})
    lazy = ragged.map(lambda example: {"tokens": example["tokens"] + 1})
    photos, crop = jd.from_images(kinds.FILES / "photos"), jd.images.random_resized_crop(4)

    def rolled(batch, rng):
        return {"id": np.roll(batch["id"], rng.integers(6))}

    cases = [(dataset.stream, {"transform": noisy}) for dataset in found.values()] + [
        (found["tfds resized"].stream, {"shuffle": jd.Blocks(2, 3)}),
        (photos.stream, {"transform": crop}),
        (lazy.stream, {"buckets": {"tokens": [3, 7]}, "shard": (1, 2)}),
        (lazy.pack({"tokens": 8}).stream, {}),
        (numbered(50).stream, {"batch_transform": rolled, "shard": (0, 3)}),
        (lambda n, **options: jd.mix([lazy, ragged], n, **options), {"transform": noisy}),
    ]
    for make, options in cases:
        with make(6, processes=2, **options) as stream, make(6, **options) as threaded:
            for _ in range(12):
                assert kinds.digest(next(stream)) == kinds.digest(next(threaded)), stream
            assert stream.get_state() == threaded.get_state()
            stream.set_state(threaded.get_state() | {"step": 1000})
            assert kinds.digest(next(stream)) == kinds.digest(threaded.at(1000))
            assert kinds.digest(stream.at(3)) == kinds.digest(threaded.at(3))


def test_large_batches_are_writable_and_stay_as_delivered(reused):
    def large(example, rng):
        return {"x": np.full(100_000, example["id"], np.int32)}

    with numbered(100).stream(4, shuffle=False, transform=large, processes=2) as stream:
        kept = [next(stream)["x"] for _ in range(12)]
    for step, x in enumerate(kept):
        x += 1
        assert (x == np.arange(4)[:, None] + 4 * step + 1).all()


def test_an_error_arrives_at_its_step_with_its_row_and_traceback(reused):
    def fragile(example, rng):
        return {"id": example["id"], "inverse": 1 / int(example["id"] - 301)}

    with numbered(400).stream(2, shuffle=False, transform=fragile, processes=2) as stream:
        assert take(stream, 150).ravel().tolist() == list(range(300))
        for _ in range(2):
            with pytest.raises(ZeroDivisionError, match="While transforming row 301") as caught:
                next(stream)
        assert "in fragile" in str(caught.value.__cause__) and stream.step == 150


def test_a_data_error_keeps_its_file_and_record(reused):
    def refuse(example, rng):
        raise jd.DataError("bad", path="a.csv", record=7)

    with pytest.raises(jd.DataError) as caught:
        next(numbered(4).stream(2, transform=refuse, processes=2))
    assert (caught.value.path, caught.value.record) == ("a.csv", 7)


def test_workers_agree_on_the_hash_of_text(started):
    def slowly():
        time.sleep(0.05)
        return os.getpid(), hash("word")

    found = {}
    while len(found) < 2:
        found |= dict(future.result() for future in [started.submit(slowly) for _ in range(2)])
    assert len(set(found.values())) == 1


@pytest.mark.slow
def test_a_pass_in_processes_equals_one_on_threads():
    ragged = jd.from_arrays({"tokens": [np.arange(1 + i % 7) for i in range(90)]})
    dataset = ragged.with_columns(id=np.arange(90)).map(with_pid)
    options = {"remainder": "pad", "shard": (1, 2), "buckets": {"tokens": [3, 7]}}
    found, expected = (list(dataset.batches(4, **options, processes=n)) for n in (1, None))
    pids = {int(pid) for batch in found for pid in batch.pop("pid")} - {0}
    assert {int(pid) for batch in expected for pid in batch.pop("pid")} == {0, os.getpid()}
    np.testing.assert_equal(found, expected)
    assert len(pids) == 1 and not any(map(psutil.pid_exists, pids))


def test_rows_that_are_only_copied_start_no_process(monkeypatch):
    monkeypatch.setattr(Workers, "__init__", None)
    dataset = numbered(6)
    assert next(dataset.stream(3, shuffle=False, processes=2))["id"].tolist() == [0, 1, 2]
    assert len(list(dataset.batches(3, processes=2))) == 2


@pytest.mark.parametrize(("value", "kind"), [(-1, ValueError), (True, TypeError), (1.5, TypeError)])
def test_processes_must_be_a_count(value, kind):
    for make in (numbered(4).stream, numbered(4).batches):
        with pytest.raises(kind, match="processes"):
            make(2, processes=value)


@pytest.mark.slow
def test_a_stream_goes_on_after_a_killed_worker_and_ends_its_workers_when_dropped():
    stream = numbered(10**6).stream(2, shuffle=False, transform=with_pid, processes=1)
    os.kill(int(take(stream, 8, "pid")[-1, 0]), signal.SIGKILL)
    assert take(stream, 50).ravel().tolist() == list(range(16, 116))
    stream.set_state(stream.get_state() | {"step": 5})
    assert next(stream)["id"].tolist() == [10, 11]
    batch = next(stream)
    del stream
    gc.collect()
    wait_until_gone({int(batch["pid"][0])})


def test_an_abandoned_pass_ends_its_workers():
    batches = iter(jd.Dataset(Counting(1000)).map(with_pid).batches(2, processes=1))
    pid = int(take(batches, 8, "pid")[-1, 0])
    del batches
    wait_until_gone({pid})


SCRIPT = """
import os, sys, time
import numpy as np
import jaxdata as jd

def slow(example, rng):
    time.sleep(600 if example["id"] > 1 else 0)
    return {"x": np.zeros(1 << 20, np.uint8)}

stream = jd.from_arrays({"id": np.arange(99)}).stream(2, shuffle=False, transform=slow, processes=2)
next(stream)
try:
    print("ready", flush=True)
    sys.stdin.readline() or next(stream)
except KeyboardInterrupt:
    pass
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["exit", "ctrl-c", "killed"])
def test_a_script_without_a_main_guard_leaves_nothing_behind(tmp_path, ending):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-W", "error", script]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        children = {child.pid for child in psutil.Process(process.pid).children()}
        assert len(children) >= 2 and leftovers(process.pid)
        process.stdin.write("go\n" * (ending == "exit"))
        process.stdin.close()
        if ending == "ctrl-c":
            time.sleep(0.2)
            os.killpg(process.pid, signal.SIGINT)
        elif ending == "killed":
            process.kill()
        errors = process.stderr.read()
    wait_until_gone(children)
    assert not leftovers(process.pid)
    assert ending == "killed" or (process.returncode, errors) == (0, "")


def dying(mark, times):
    """A transform that kills its worker at row 40, so many times."""
    main = os.getpid()

    def transform(example, rng=None):
        if example["id"] == 40 and os.getpid() != main and len(os.listdir(mark)) < times:
            (mark / str(os.getpid())).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return example

    return transform


@pytest.mark.slow
def test_a_pass_reads_the_batches_of_a_killed_worker_again(tmp_path):
    batches = numbered(100).map(dying(tmp_path, 2)).batches(4, processes=2)
    assert [row for batch in batches for row in batch["id"]] == list(range(100))
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.slow
def test_a_batch_that_always_kills_its_worker_raises_at_its_step(tmp_path):
    stream = numbered(100).stream(4, shuffle=False, transform=dying(tmp_path, 99), processes=2)
    assert take(stream, 10).ravel().tolist() == list(range(40))
    with pytest.raises(BrokenExecutor, match=r"(?s)worker process died.*batch of step 10"):
        next(stream)


def with_process(rows, rng=None):
    return {"process": np.full_like(rows["id"], os.getpid())}


@pytest.mark.parametrize(
    "read",
    [
        lambda ds: ds.stream(4, transform=with_process, processes=2),
        lambda ds: ds.stream(4, batch_transform=with_process, processes=2),
        lambda ds: ds.map(with_process).stream(4, processes=2),
        lambda ds: ds.map(with_process, batched=True).batches(4, processes=2),
        lambda ds: jd.mix([ds.map(with_process)] * 2, 4, processes=2),
    ],
)
def test_workers_that_disagree_with_this_process_raise(reused, read):
    with pytest.raises(ValueError, match="other values of 'process' in a worker"):
        next(iter(read(numbered(20))))
