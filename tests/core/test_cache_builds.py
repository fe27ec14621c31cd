"""`Dataset.cache` on workers, and after a build that was cut off."""

import importlib
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxdata as jd
from jaxdata._core import view

ROWS = 700
SPEC = {"ragged": jd.Field((None,), np.int64)}

KILLED = """
import os, signal, sys
from jaxdata._core import view
from tests.core.test_cache_builds import mapped

view.CHUNK_ROWS = 50
kill = lambda row: row == 601 and os.kill(os.getpid(), signal.SIGKILL)
mapped(kill).cache(sys.argv[1], version=1)
"""


def mapped(witness=lambda row: None):
    def widen(example):
        row = int(example["id"])
        text = witness(row) or "é" * (row % 3)
        return {"id": row, "ragged": np.arange(row % 5), "text": text}

    return jd.from_arrays({"id": np.arange(ROWS)}).map(widen, spec=SPEC)


def check(cached):
    assert cached.column("id").tolist() == list(range(ROWS))
    assert [v.tolist() for v in cached.column("ragged")] == [[*range(i % 5)] for i in range(ROWS)]
    assert cached.column("text").tolist() == ["é" * (i % 3) for i in range(ROWS)]


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def fail(row):
    if row == 601:
        raise KeyError("no such word")


@pytest.fixture
def plain(tmp_path):
    check(mapped().cache(tmp_path / "plain", version=1))
    return contents(tmp_path / "plain")


@pytest.mark.slow
def test_processes_and_threads_write_the_same_files(tmp_path, plain):
    check(mapped().cache(tmp_path / "processes", version=1, processes=2))
    with ThreadPoolExecutor(3) as executor:
        check(mapped().cache(tmp_path / "threads", version=1, executor=executor))
    assert contents(tmp_path / "processes") == contents(tmp_path / "threads") == plain
    pids = jd.from_arrays({"id": np.arange(9)})
    pids = pids.map(lambda e: {"pid": os.getpid() if e["id"] == 1 else 0})  # a row not sampled
    assert pids.cache(processes=1)[1]["pid"] not in (0, os.getpid())


@pytest.mark.slow
def test_dask_builds_the_same_files_and_brings_errors_back(tmp_path, plain):
    import distributed

    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        with pytest.raises(KeyError, match="While mapping row 601"):
            mapped(lambda row: {}["no such word"] if row == 601 else None).cache(
                tmp_path / "dask", version=1, executor=client.get_executor()
            )
        check(mapped().cache(tmp_path / "dask", version=1, executor=client.get_executor()))
    assert contents(tmp_path / "dask") == plain


def test_a_killed_build_carries_on(tmp_path, plain):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "kept"]).returncode == -9
    (partial,) = (tmp_path / "kept").glob("*.partial")
    with open(partial / "0.bin", "ab") as file:
        file.write(b"half a chunk")
    seen = []
    check(mapped(seen.append).cache(tmp_path / "kept", version=1))
    assert len(set(seen)) < ROWS / 2 and contents(tmp_path / "kept") == plain


def test_a_build_on_workers_carries_on_after_a_fault(tmp_path, plain, caplog):
    with ThreadPoolExecutor(2) as executor, pytest.raises(KeyError):
        mapped(fail).cache(tmp_path / "kept", version=1, executor=executor)
    seen = []
    with ThreadPoolExecutor(2) as executor, caplog.at_level("INFO", "jaxdata"):
        check(mapped(seen.append).cache(tmp_path / "kept", version=1, executor=executor))
    assert len(set(seen)) < ROWS / 2 and contents(tmp_path / "kept") == plain
    assert "Carrying on with 600" in caplog.text


@pytest.mark.parametrize("fault", ["other results", "a flipped bit"])
def test_an_unfinished_cache_that_is_wrong_is_built_afresh(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(view, "CHUNK_ROWS", 50)
    # The cache's key samples other rows than these.
    odd = fault == "other results"
    with pytest.raises(KeyError):
        mapped(lambda row: fail(row) or (odd and row == 599 and "stale")).cache(tmp_path, version=1)
    if not odd:
        (path,) = tmp_path.glob("*.partial/0.bin")
        path.write_bytes(path.read_bytes()[:8] + b"\xff" + path.read_bytes()[9:])
    check(mapped().cache(tmp_path, version=1))
    assert not list(tmp_path.glob("*.partial"))


def test_wrong_calls_name_the_fix(tmp_path):
    with ThreadPoolExecutor(1) as executor, pytest.raises(ValueError, match="needs a path"):
        mapped().cache(executor=executor)
    with pytest.raises(TypeError, match="concurrent.futures.Executor"):
        mapped().cache(tmp_path, executor=2)


SCALE = 1


def scaled(example, rng=None):
    return {"id": example["id"] * SCALE}


@pytest.mark.slow
def test_workers_that_miss_a_changed_global_are_refused(tmp_path, monkeypatch):
    module = importlib.import_module("tests.core.test_cache_builds")
    monkeypatch.setattr(module, "SCALE", 10)
    rows = jd.from_arrays({"id": np.arange(1, 9)})
    for read in [
        lambda: rows.map(module.scaled).cache(tmp_path, processes=1),
        lambda: next(rows.stream(8, transform=module.scaled, processes=1)),
        lambda: list(rows.map(module.scaled).batches(8, processes=1)),
    ]:
        with pytest.raises(ValueError, match="'id'.*miss globals"):
            read()
    assert rows.map(module.scaled).cache(tmp_path).column("id").tolist() == [*range(10, 90, 10)]
    mapped().cache(tmp_path, processes=1)
    list(mapped().batches(300, "pad", processes=1))


def test_workers_may_round_floats_otherwise():
    here = os.getpid()

    def embed(example, rng):
        values = np.float32([1, 0, np.nan, -np.inf]) + 1e-6 * (os.getpid() != here)
        return {"x": values, "y": values[0]}

    with jd.from_arrays({"id": np.arange(9)}).stream(8, transform=embed, processes=1) as stream:
        assert next(stream)["x"][0, 1] > 0


def test_a_version_is_part_of_a_streams_state(tmp_path):
    one, same, two = (mapped().cache(tmp_path, version=v).stream(2) for v in (1, 1, 2))
    same.set_state(pickle.loads(pickle.dumps(one)).get_state())
    with pytest.raises(ValueError, match="fingerprint"):
        two.set_state(one.get_state())


def test_an_id_outside_its_dtype_is_named():
    spec = {"tokens": jd.Field((None,), np.uint16)}
    with pytest.raises(jd.DataError, match="70000 does not fit uint16. Declare a wider dtype"):
        mapped().map(lambda e: {"tokens": [e["id"] * 1000]}, spec=spec)[70]
