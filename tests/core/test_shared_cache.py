"""The shared cache: notes, checksums, its size limit, and what killed processes leave."""

import gc
import gzip
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxdata as jd
from jaxdata._core.cache import folder, notes, shared, store
from jaxdata._core.cache.shared import NOTES
from jaxdata._io.files import file_version
from tests.core.sources import numbered, take

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a map keeps no lock")


def test_a_file_is_checksummed_once_until_it_changes(tmp_path, monkeypatch):
    path, content = tmp_path / "data", np.random.default_rng(0).bytes(1 << 20)
    path.write_bytes(content)
    before = file_version(str(path))
    assert notes.file_checksum(before) == hashlib.sha256(content).hexdigest()
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert notes.file_checksum(before) == hashlib.sha256(content).hexdigest()

    (tmp_path / "new").write_bytes(content[::-1])
    os.utime(tmp_path / "new", ns=(before.modified, before.modified))
    (tmp_path / "new").replace(path)
    assert notes.file_checksum(file_version(str(path))) == hashlib.sha256(content[::-1]).hexdigest()
    path.unlink()
    with pytest.raises(jd.DataError, match="has changed since it was opened"):
        notes.file_checksum(before)


def test_a_damaged_note_is_no_note(cache_dir):
    notes.write_note(["key"], {"count": 12})
    assert notes.read_note(["key"]) == {"count": 12}
    (path,) = (cache_dir / NOTES).iterdir()
    path.write_text(path.read_text().replace(": 12", ": 13"))
    assert notes.read_note(["key"]) is None


def cached(path):
    """A Parquet file of 100 kB of numbers, read so that the shared cache has them."""
    if not path.exists():
        pq.write_table(pa.table({"x": np.arange(12_500)}), path)
    dataset = jd.from_parquet(path)
    assert dataset.column("x").tolist() == list(range(12_500))
    return dataset


def cached_names():
    stores = [entry["title"] for entry in shared.entries() if entry["kind"] == "columns"]
    return sorted(Path(title.partition(":")[0]).stem for title in stores)


def flip(path, at):
    """Damage a file, and keep its size and modification time."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("own", [False, True])
def test_a_large_file_is_not_read_at_each_opening_but_damage_is_found(
    tmp_path, cache_dir, monkeypatch, own
):
    monkeypatch.setattr(store, "_VERIFY_BYTES", 1000)

    def column():
        rows = numbered(12_500).select("id").cache(cache_dir / "own") if own else None
        return rows.column("id") if own else cached(tmp_path / "a.parquet").column("x")

    column()
    with monkeypatch.context() as patch:
        patch.delattr(zlib, "crc32")
        column()
    (file,) = cache_dir.rglob("0.bin")
    os.utime(file.with_name(shared.MANIFEST), (0, 0))  # as if some time had passed
    flip(file, 50_000)
    assert column().tolist() == list(range(12_500))


def test_a_damaged_copy_of_a_parquet_column_is_made_again(tmp_path, cache_dir, monkeypatch):
    from jaxdata._sources.arrow.parquet_column import ParquetColumn

    monkeypatch.setattr("jaxdata._core.cache.policy.AUTO_BYTES", 0)
    select = ParquetColumn.select
    monkeypatch.setattr(ParquetColumn, "select", lambda c, *a: c._make_copy() or select(c, *a))
    cached(tmp_path / "a.parquet")
    (file,) = cache_dir.glob("inflated-*/0.bin")
    sound = file.read_bytes()
    flip(file, 50_000)
    cached(tmp_path / "a.parquet")
    assert file.read_bytes() == sound


@pytest.mark.slow
def test_the_entry_that_was_used_least_recently_is_evicted(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setenv("JAXDATA_CACHE_MAX_GB", "0.00035")
    for name in "abcad":
        cached(tmp_path / f"{name}.parquet")
        gc.collect()
    assert cached_names() == ["a", "c", "d"]


@pytest.mark.slow
@on_linux
def test_eviction_spares_what_is_open_and_what_is_not_ours(tmp_path, cache_dir, monkeypatch):
    cached(tmp_path / "closed.parquet")
    numbered(5).cache(cache_dir)
    (cache_dir / "columns-mine").write_text("mine")
    own = {p for p in cache_dir.iterdir() if p.suffix != ".lock"}
    own -= {Path(entry["path"]) for entry in shared.entries()}
    assert len(own) == 3
    (tmp_path / "lines.gz").write_bytes(gzip.compress(b"one\ntwo\n"))
    lines = jd.from_text(tmp_path / "lines.gz", cache=False)
    code = "import sys, jaxdata as jd; d = jd.from_parquet(sys.argv[1]); d.column('x'); input('.')"
    command = [sys.executable, "-c", code, shutil.copy(tmp_path / "closed.parquet", tmp_path / "b")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.read(1)
        gc.collect()
        monkeypatch.setenv("JAXDATA_CACHE_MAX_GB", "0")
        shared._allowance.clear()
        cached(tmp_path / "c.parquet")
        other.communicate(b"\n")
    assert [name for name in cached_names() if name != "lines"] == ["b", "c"]
    assert len(list(cache_dir.glob("inflated-*[0-9a-f]"))) == 1 and len(lines) == 2
    assert all(path.exists() for path in own)


def test_a_limit_that_is_no_number_is_refused(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setenv("JAXDATA_CACHE_MAX_GB", "20GB")
    with pytest.raises(ValueError, match="JAXDATA_CACHE_MAX_GB must be a number"):
        cached(tmp_path / "a.parquet")


def test_unfinished_entries_go_unless_they_are_being_written(tmp_path, cache_dir):
    dead, alive = (cache_dir / f"columns-{digit * 32}.partial" for digit in "12")
    for partial in dead, alive:
        partial.mkdir(parents=True)
    (copy := cache_dir / f"inflated-{'3' * 32}.partial-{'4' * 32}").touch()
    with folder.locked(alive.with_suffix("")):
        cached(tmp_path / "a.parquet")
        assert [dead.exists(), alive.exists(), copy.exists()] == [False, True, False]


@pytest.mark.slow
def test_workers_start_after_the_cache_was_removed(tmp_path, cache_dir):
    table = {"t": [[i] * (1 + i % 9) for i in range(200)], "wide": [[0] * 1000] * 200}
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    rows = jd.from_parquet(tmp_path / "a.parquet").cache()
    for dataset in [rows.select("t").pack({"t": 16}), rows.select("wide").pad({"wide": 1000})]:
        name = next(iter(dataset.spec))
        expected = take(dataset.stream(4), 3, name)
        shutil.rmtree(cache_dir, ignore_errors=True)
        with dataset.stream(4, transform=lambda row, rng: row, processes=1) as stream:
            np.testing.assert_array_equal(take(stream, 3, name), expected)


RUN = """
import numpy as np, jaxdata as jd
rows = jd.from_arrays({"x": np.arange(9)}).map(lambda row: row).cache()
stream = rows.stream(3, transform=lambda row, rng: row, processes=1)
next(stream)
input(".")
"""


@on_linux
@pytest.mark.slow
def test_a_run_removes_the_folders_of_killed_runs_and_no_others(tmp_path):
    def start():
        options = {"env": os.environ | {"TMPDIR": str(tmp_path)}, "start_new_session": True}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        run = subprocess.Popen([sys.executable, "-c", RUN], **options, **pipes)
        assert run.stdout.read(1) == b"."
        return run

    def folders(run):
        name = f"jaxdata-{run.pid}-*"
        return [*tmp_path.glob(name), *Path("/dev/shm").glob(name)]

    (tmp_path / "jaxdata-mine").mkdir()
    alive, killed = start(), start()
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()
    for semaphore in Path("/dev/shm").glob(f"sem.loky-{killed.pid}-*"):
        semaphore.unlink()
    assert folders(killed)
    start().communicate(b"\n")
    assert (len(folders(alive)), folders(killed)) == (3, [])
    alive.communicate(b"\n")
    assert os.listdir(tmp_path) == ["jaxdata-mine"]
