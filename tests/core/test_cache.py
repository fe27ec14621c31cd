import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import jaxdata as jd
from jaxdata._core.cache import policy, shared
from jaxdata._core.workers.threads import default_threads
from tests.core.sources import Counting, numbered, take

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"

BUILD = """
import os, signal, sys, time
import jaxdata as jd
from jaxdata._core.cache.store import StoreWriter

finish = StoreWriter.finish
def watched(self, title):
    print("built", flush=True)
    os.kill(os.getpid(), signal.SIGKILL) if sys.argv[2] == "kill" else time.sleep(0.5)
    finish(self, title)
StoreWriter.finish = watched
ds = jd.from_tfrecords(sys.argv[1], fields=["id"])
assert ds.column("id").tolist() == list(range(300))
"""


def assorted():
    return jd.from_arrays(
        {
            "image": np.arange(36, dtype=np.uint8).reshape(3, 2, 2, 3),
            "half": np.array([0.5, -1, 3], np.float16),
            "text": ["é", "", "nul\0"],
            "raw": [b"\xff", b"", b"\0"],
            "ragged": [[1, 2], [], [3]],
            "nested": [[[1], [2, 3]], [[4, 5], [6], [7]], [[8, 9], [0]]],
        }
    )


def plain(value):
    if isinstance(value, dict):
        return {name: plain(column) for name, column in value.items()}
    if isinstance(value, np.ndarray):
        return (
            [plain(item) for item in value]
            if value.dtype == object
            else (value.dtype, value.tolist())
        )
    return value


@pytest.fixture
def records(tmp_path):
    return jd.write_tfrecords(numbered(300), tmp_path / "data" / "n", shards=1)[0]


def builder(records, how):
    return subprocess.Popen([sys.executable, "-c", BUILD, records, how], stdout=subprocess.PIPE)


def test_every_kind_of_value_comes_back_from_a_cache(tmp_path):
    cached = assorted().cache(tmp_path)
    assert cached.spec == assorted().spec
    assert plain(cached[::-1].to_arrays()) == plain(assorted()[::-1].to_arrays())


def test_a_cache_at_a_path_is_reused_but_never_for_other_data(tmp_path):
    jd.Dataset(Counting(500)).cache(tmp_path, version=1)
    source = Counting(500)
    assert jd.Dataset(source).cache(tmp_path, version=1).column("id").tolist() == [*range(500)]
    assert sum(len(rows) for rows, _ in source.reads) < 20
    for factor in (2, 3):
        mapped = numbered(50).map(lambda e, k=factor: {"id": e["id"] * k}).cache(tmp_path)
        np.testing.assert_array_equal(mapped.column("id"), np.arange(50) * factor)


def test_results_of_map_are_not_kept_in_the_shared_cache(cache_dir):
    assert numbered(9).map(lambda e: {"id": e["id"] + 1}).cache()[0] == {"id": 1}
    assert not shared.entries()


@pytest.mark.parametrize("damage", ["cut", "flip", "remove", "manifest"])
def test_a_damaged_cache_is_rebuilt(records, cache_dir, damage):
    jd.from_tfrecords(records).column("id")
    (path,) = cache_dir.glob("columns-*/" + ("jaxdata.json" if damage == "manifest" else "0.bin"))
    data = path.read_bytes()
    changed = {
        "cut": data[:-8],
        "flip": b"\1" + data[1:],
        "manifest": data.replace(b"int64", b"float64"),
    }
    path.unlink() if damage == "remove" else path.write_bytes(changed[damage])
    assert jd.from_tfrecords(records).column("id").tolist() == list(range(300))
    assert path.read_bytes() == data


@pytest.mark.slow
def test_after_a_kill_two_processes_build_the_cache_once(records, cache_dir):
    killed = builder(records, "kill")
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    pair = [builder(records, "wait") for _ in range(2)]
    assert sorted(process.communicate()[0] for process in pair) == [b"", b"built\n"]
    assert [process.returncode for process in pair] == [0, 0]
    assert not list(cache_dir.glob("*.partial"))


def test_files_written_anew_are_not_served_from_the_old_cache(records, cache_dir):
    jd.from_tfrecords(records).to_arrays()
    jd.write_tfrecords(numbered(300)[::-1], Path(records).with_name("n"), shards=1)
    assert jd.from_tfrecords(records).column("id").tolist() == list(range(300))[::-1]


def test_reading_goes_on_when_the_cache_cannot_be_written(records, monkeypatch):
    monkeypatch.setenv("JAXDATA_CACHE_DIR", f"{records}/not-a-folder")
    with pytest.warns(UserWarning, match="JAXDATA_CACHE_DIR"):
        ids = take(jd.from_tfrecords(records).stream(10), 3)
    np.testing.assert_array_equal(ids, take(numbered(300).stream(10), 3))


@pytest.mark.parametrize(("setting", "stores"), [("auto", 0), (True, 2), (False, 0)])
def test_only_cache_true_stores_what_is_over_the_limit(
    records, cache_dir, monkeypatch, setting, stores
):
    monkeypatch.setattr(policy, "AUTO_BYTES", 1000)
    next(jd.from_tfrecords(records, cache=setting).stream(10))
    assert sum(entry["kind"] == "columns" for entry in shared.entries()) == stores


def test_a_cache_of_a_later_format_is_refused_and_left_alone(tmp_path):
    numbered(5).cache(tmp_path)
    (manifest,) = tmp_path.glob("*/jaxdata.json")
    manifest.write_text('{"version": 99}')
    with pytest.raises(jd.DataError, match="Upgrade jaxdata"):
        numbered(5).cache(tmp_path)
    assert manifest.read_text() == '{"version": 99}'


def test_version_1_caches_open_without_being_rebuilt(tmp_path):
    kept = shutil.copytree(FIXTURES / "cache", tmp_path / "kept")
    before = {path: path.stat().st_mtime_ns for path in kept.rglob("*")}
    assert plain(assorted().cache(kept).to_arrays()) == plain(assorted().to_arrays())
    generated = jd.from_generator(lambda: pytest.fail("run again"), path=kept)
    assert plain(generated.to_arrays()) == plain(assorted().to_arrays())
    assert {path: path.stat().st_mtime_ns for path in kept.rglob("*")} == before


def test_version_1_stream_states_resume():
    saved = json.loads((FIXTURES / "stream_states.json").read_text())
    streams = [numbered(100).stream(4, seed=1), jd.mix(numbered(100).groups("label"), 4)]
    for stream, case in zip(streams, saved, strict=True):
        stream.set_state(case["state"])
        assert next(stream)["id"].tolist() == case["next"]


def cached_rows():
    """The number of rows in each store of the shared cache."""
    stores = [entry["path"] for entry in shared.entries() if entry["kind"] == "columns"]
    return sorted(json.loads(Path(path, "jaxdata.json").read_text())["rows"] for path in stores)


@pytest.mark.parametrize(
    "part",
    [
        lambda ds: ds[10:40],
        lambda ds: ds[299:0:-10],
        lambda ds: ds[[*range(0, 90, 3)] * 2],
        lambda ds: ds.map(lambda example: example)[5:35],
    ],
)
def test_a_small_view_caches_only_its_own_rows(records, cache_dir, part):
    stream = part(jd.from_tfrecords(records, fields=["id"])).stream(8)
    np.testing.assert_array_equal(take(stream, 9), take(part(numbered(300)).stream(8), 9))
    assert cached_rows() == [30]


def test_many_small_views_end_in_one_cache_of_the_whole(records, cache_dir):
    ds = jd.from_tfrecords(records, fields=["id"])
    for start in range(0, 300, 10):
        batch = next(ds[start : start + 10].stream(10, shuffle=False))
        assert batch["id"].tolist() == list(range(start, start + 10))
    assert cached_rows() == [10, 10, 10, 10, 300]


@pytest.mark.filterwarnings("error::jaxdata.JaxdataWarning")
def test_damage_outside_a_view_leaves_its_cache_on(records, cache_dir):
    data = Path(records).read_bytes()
    Path(records).write_bytes(data[:-6] + b"\xff" + data[-5:])
    stream = jd.from_tfrecords(records, fields=["id"])[:250].stream(10, shuffle=False)
    next(stream)
    Path(records).unlink()
    assert stream.at(24)["id"].tolist() == list(range(240, 250))


def test_a_ragged_field_is_stored_as_its_values_end_to_end(tmp_path):
    jd.from_arrays({"x": [np.int16([1, 2]), np.int16([]), np.int16([3])]}).cache(tmp_path)
    (store,) = filter(Path.is_dir, tmp_path.iterdir())
    assert np.fromfile(store / "0.bin", "<i2").tolist() == [1, 2, 3]
    assert np.fromfile(store / "0.idx", "<i8").tolist() == [2, 2, 3]


@pytest.mark.slow
def test_temporary_files_go_with_their_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    datasets = [numbered(9).map(lambda e: e).cache()[2:], jd.from_generator(iter(numbered(9)))]
    assert len(list(tmp_path.iterdir())) == 2
    del datasets
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_mapped_caches_hold_no_file_descriptors(tmp_path):
    rows = jd.from_arrays({"x": np.arange(1 << 18)})
    before = len(os.listdir("/proc/self/fd"))
    caches = [rows.cache(tmp_path) for _ in range(20)]
    assert len(os.listdir("/proc/self/fd")) < before + 5
    assert caches[-1][77] == {"x": 77}


def test_a_wide_source_is_cached_in_one_pass_and_one_store(tmp_path, cache_dir):
    wide = jd.from_arrays({f"f{i}": np.arange(9) * i for i in range(100)})
    paths = jd.write_tfrecords(wide, tmp_path / "wide")
    for _ in range(2):
        np.testing.assert_equal(next(jd.from_tfrecords(paths).stream(4)), next(wide.stream(4)))
    assert cached_rows() == [9]


def test_a_column_whose_sampled_rows_are_empty_is_not_read_as_one_chunk(tmp_path, cache_dir):
    values = [b"x" * 100_000 if row % 4 == 1 else b"" for row in range(7 * 240 + 1)]
    paths = jd.write_tfrecords(jd.from_arrays({"clip": values}), tmp_path / "clips", shards=1)
    rows = jd.from_tfrecords(paths)
    tracemalloc.start()
    stream = rows.stream(2, shuffle=False, threads=0)
    assert next(stream)["clip"].tolist() == values[:2]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (2 + default_threads()) * 3 * 2**22 + sum(map(len, values)) // 2
