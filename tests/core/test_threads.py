import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxdata as jd
from jaxdata._core.workers.threads import default_threads, read_ahead
from tests.core.sources import Counting, numbered, take


def test_a_hung_transform_holds_up_no_other_stream():
    release = threading.Event()

    def hanging(example, rng):
        time.sleep(0.001)
        if example["id"] >= 40:
            release.wait()
        return example

    stuck = numbered(100).stream(4, shuffle=False, transform=hanging, threads=2)
    try:
        take(stuck, 10)  # both threads are now reading ahead, and never return
        with jd.Dataset(Counting(100, delay=0.001)).stream(4, threads=2) as other:
            np.testing.assert_array_equal(take(other, 9), take(numbered(100).stream(4), 9))
    finally:
        release.set()
        stuck.close()


def test_only_a_few_of_many_streams_keep_threads():
    before = threading.active_count()
    streams = [jd.Dataset(Counting(100, delay=0.001)).stream(8, threads=2) for _ in range(60)]
    for _ in range(5):
        for stream in streams:
            next(stream)
    for _ in range(1000):
        if threading.active_count() <= before + 32:
            break
        time.sleep(0.01)
    assert threading.active_count() <= before + 32


def test_a_stream_that_keeps_seeking_reads_nothing_ahead():
    source = Counting(1000, delay=0.001)
    with jd.Dataset(source).stream(4, threads=2) as stream:
        state = stream.get_state()
        source.reads.clear()
        for step in range(0, 60, 2):
            stream.set_state(state | {"step": step})
            assert next(stream)["id"].tolist() == numbered(1000).stream(4).at(step)["id"].tolist()
    assert len(source.reads) == 30


def test_reading_ahead_raises_each_fault_when_it_is_due():
    def items():
        yield from range(3)
        raise KeyError("no more")

    with ThreadPoolExecutor(2) as pool:
        results = read_ahead(lambda n: pool.submit(pow, n, 2), items(), 8)
        assert [next(results) for _ in range(3)] == [0, 1, 4]
        with pytest.raises(KeyError, match="no more"):
            next(results)


@pytest.mark.slow
@pytest.mark.parametrize("batches", ["1", "3"])
def test_a_script_that_ends_in_the_middle_of_its_streams_prints_nothing(batches):
    script = """if True:
        import sys, numpy as np, jaxdata as jd
        rows = jd.from_arrays({"x": np.arange(999, dtype="int32")}).map(lambda row: row)
        held = [jd.to_device(rows.stream(4), prefetch=0), iter(rows.batches(4)), rows.stream(4)]
        print(len([next(each) for each in held * int(sys.argv[1])]))
    """
    done = subprocess.run([sys.executable, "-c", script, batches], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_the_default_thread_count_keeps_to_a_containers_quota(
    monkeypatch, tmp_path, files, threads
):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("jaxdata._core.workers.threads._CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    assert default_threads() == threads


@pytest.mark.slow
def test_a_read_that_hangs_holds_up_neither_a_signal_nor_the_exit():
    script = """if True:
        import signal, sys, time, numpy as np, jaxdata as jd
        def hanging(row, rng):
            if row["x"] == 40:
                signal.alarm(1)
                time.sleep(600)
            return row
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(7))
        rows = jd.from_arrays({"x": np.arange(99)})
        with rows.stream(4, shuffle=False, transform=hanging, threads=2) as stream:
            list(stream)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (7, b"")
