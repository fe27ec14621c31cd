import threading
from concurrent.futures import Future

import pytest

import jaxdata as jd
from jaxdata._core import threads, view
from tests.core.sources import Counting, numbered


def test_a_thread_that_fails_to_start_takes_no_place_in_the_pool(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    workers = threads.Pool(1)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(threading.Thread, "start", refuse)
        workers.submit(int)
    assert workers.submit(int, "7").result(30) == 7


def test_stuck_jobs_are_waited_for_together(monkeypatch):
    waits, stuck = [], [Future() for _ in range(5)]
    for future in stuck:
        future.set_running_or_notify_cancel()
    monkeypatch.setattr(threads, "wait", lambda futures, seconds: waits.append(futures))
    threads.abandon([*stuck, Future()], threads.Pool(1))
    assert waits == [stuck]


def test_a_cache_is_built_while_every_reading_thread_waits_for_it(tmp_path, monkeypatch):
    ds = jd.from_tfrecords(jd.write_tfrecords(numbered(100), tmp_path / "n", shards=1))
    monkeypatch.setattr(view, "_CHUNK_ROWS", 10)
    built, readers = threading.Event(), threads.shared_pool(threads.default_threads(), "read")
    waiting = [readers.submit(built.wait, 30) for _ in range(readers.size)]
    assert ds.column("id").tolist() == list(range(100))
    built.set()
    assert all(job.result() for job in waiting)


def test_batches_that_a_seek_skips_are_not_kept():
    with jd.Dataset(Counting(1000, delay=0.001)).stream(4, threads=2) as stream:
        for step in range(0, 60, 2):
            stream.set_state(stream.get_state() | {"step": step})
            assert next(stream)["id"].tolist() == stream.at(step)["id"].tolist()
        assert 0 < len(stream._reader._prefetcher._ahead) <= 3
