import threading
import time

import numpy as np
import pytest

import jaxdata as jd
from jaxdata._core.workers.threads import default_threads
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


def test_batches_that_a_seek_skips_are_not_kept():
    with jd.Dataset(Counting(1000, delay=0.001)).stream(4, threads=2) as stream:
        for step in range(0, 60, 2):
            stream.set_state(stream.get_state() | {"step": step})
            assert next(stream)["id"].tolist() == stream.at(step)["id"].tolist()
        assert 0 < len(stream._reader._prefetcher._ahead) <= 3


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
