"""Random access to record files: right rows, kept indices, faults and limits."""

import bz2
import concurrent.futures
import gzip
import lzma
import os
import pickle
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import google_crc32c
import numpy as np
import pytest

from jaxdata import DataError
from jaxdata._io import files
from jaxdata._io.checksums import fingerprint_of
from jaxdata._io.plain_copy import plain_file
from jaxdata._sources.records import tfrecord
from jaxdata._sources.records.containers import open_records
from jaxdata._sources.records.tfrecord import frame

pytestmark = pytest.mark.usefixtures("cache_dir")

COUNTS = [62, 63, 63, 62]
PAYLOADS = [b"%03d" % i * (i % 7 + 1) for i in range(250)]
PACK = {
    "plain": bytes,
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
}
# Where record 31 of the third shard begins.
BYTE = sum(len(payload) + 16 for payload in PAYLOADS[125:156])


def write(folder, kind="plain", payloads=PAYLOADS, counts=COUNTS):
    folder.mkdir(exist_ok=True)
    paths, rest = [str(folder / f"d-{i}") for i in range(len(counts))], iter(payloads)
    for path, count in zip(paths, counts, strict=True):
        records = [next(rest) for _ in range(count)]
        if kind == "array_record":
            module = pytest.importorskip("array_record.python.array_record_module")
            writer = module.ArrayRecordWriter(path, "group_size:1,uncompressed")
            for record in records:
                writer.write(record)
            writer.close()
        else:
            Path(path).write_bytes(PACK[kind](b"".join(map(frame, records))))
    return paths


def opened(paths, kind, counts=None):
    if kind == "array_record":  # only TFDS has these, and it states their counts
        return open_records(paths, counts or COUNTS, kind)
    return open_records(paths, counts)


def first_record(path):
    payload = tfrecord.first_payload(plain_file(files.file_version(path), tfrecord.compression))
    return None if payload is None else payload.tobytes()


def everything(shards):
    return shards.read_rows(np.arange(len(shards))).tolist()


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]


def header(length):
    crc = google_crc32c.value(start := length.to_bytes(8, "little"))
    return start + (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


def run_limited(script, *args):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    start = (
        "import resource, sys, numpy, jaxdata\nfrom jaxdata._sources.records.containers import *\n"
    )
    command = [sys.executable, "-c", start + script, *map(str, args)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_files_written_by_tensorflow_give_their_records(tmp_path, compression):
    import tensorflow as tf

    rng = np.random.default_rng(0)
    sizes = [3, 0, 1 << 20, 40_000, *rng.integers(0, 300, 9000), 3_000_000, 1]
    payloads = [rng.bytes(size) for size in sizes]
    with tf.io.TFRecordWriter(path := str(tmp_path / "d"), compression) as writer:
        for payload in payloads:
            writer.write(payload)
    assert everything(open_records([path])) == payloads
    assert first_record(path) == payloads[0]


@pytest.mark.parametrize("counts", [None, COUNTS])
@pytest.mark.parametrize("kind", [*PACK, "array_record"])
def test_rows_come_in_the_order_asked_on_any_thread(tmp_path, kind, counts):
    shards = opened(write(tmp_path, kind), kind, counts)
    asks = [np.random.default_rng(size).integers(0, 250, size) for size in range(0, 400, 20)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for rows, records in zip(asks, pool.map(shards.read_rows, asks), strict=True):
            assert records.tolist() == [PAYLOADS[row] for row in rows]
    assert (len(shards), shards.counts) == (250, COUNTS)
    assert str(shards.locate(156)).startswith(f"{tmp_path}/d-2, record 31")


def test_shards_known_to_be_empty_are_passed_over(tmp_path):
    counts = [0, 100, 0, 150, 0]
    assert everything(open_records(write(tmp_path, counts=counts), counts)) == PAYLOADS
    assert first_record(str(tmp_path / "d-0")) is None
    assert everything(open_records(write(tmp_path, "gzip", counts=counts))) == PAYLOADS


def test_shards_with_counts_are_indexed_only_when_read(tmp_path, cache_dir):
    shards = open_records(write(tmp_path, "gzip"), COUNTS)
    assert fingerprint_of(shards) and not cache_dir.exists()
    shards.read_rows(np.array([70]))
    assert len(list(cache_dir.glob("inflated-" + "?" * 32))) == 1


@pytest.mark.parametrize("kind", ["plain", "gzip"])
def test_a_file_is_scanned_only_once(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("jaxdata._io.indexed._SMALL_BYTES", 0)
    open_records(paths := write(tmp_path, kind))
    monkeypatch.delattr(tfrecord, "_walk")
    assert everything(open_records(paths)) == PAYLOADS


@pytest.mark.parametrize("entry", ["columns-*/0.bin", "inflated-" + "?" * 32])
@pytest.mark.parametrize("harm", [lambda d: b"", lambda d: d[:-8], lambda d: flipped(d, 40)])
def test_damaged_cache_entries_are_made_again(tmp_path, cache_dir, entry, harm):
    open_records(paths := write(tmp_path, "gzip"))
    assert list(cache_dir.glob(entry))
    for path in cache_dir.glob(entry):
        path.write_bytes(harm(path.read_bytes()))
    assert everything(open_records(paths)) == PAYLOADS


def test_only_the_blocks_of_a_plain_copy_that_are_read_are_checked(tmp_path, cache_dir):
    payloads = [bytes([i]) * 5000 for i in range(250)]
    open_records(paths := write(tmp_path, "gzip", payloads, [250]))
    (copy,) = cache_dir.glob("inflated-" + "?" * 32)
    whole = copy.read_bytes()
    copy.write_bytes(damaged := whole[:1_000_000] + bytes(4096) + whole[1_004_096:])
    shards = open_records(paths)
    assert shards.read_rows(np.arange(100)).tolist() == payloads[:100]
    assert copy.read_bytes() == damaged
    assert everything(shards) == payloads and copy.read_bytes() == whole


@pytest.mark.parametrize("kind", ["gzip", "array_record"])
def test_a_file_that_is_read_through_a_copy_or_a_library_may_not_change_either(tmp_path, kind):
    shards = opened(paths := write(tmp_path, kind), kind)
    assert everything(shards) == PAYLOADS
    os.utime(paths[1], (1, 1))
    with pytest.raises(DataError, match="d-1 has changed"):
        everything(shards)


def test_clearing_the_cache_does_not_harm_an_open_dataset(tmp_path, cache_dir):
    shards = open_records(write(tmp_path, "gzip"))
    shutil.rmtree(cache_dir)
    assert everything(shards) == PAYLOADS


@pytest.mark.parametrize("kind", ["plain", "gzip"])
def test_an_unwritable_cache_only_warns(tmp_path, cache_dir, monkeypatch, kind):
    cache_dir.write_text("a file where the folder should be")
    monkeypatch.setattr("jaxdata._io.indexed._SMALL_BYTES", 0)
    with pytest.warns(UserWarning, match="JAXDATA_CACHE_DIR"):
        assert everything(open_records(write(tmp_path, kind))) == PAYLOADS


def test_a_file_rewritten_with_its_old_size_and_date_is_indexed_anew(tmp_path):
    (path,) = write(tmp_path, counts=[250])
    before = open_records([path]).versions[0]
    while files.file_version(path) == before:  # until the clock ticks
        write(tmp_path, payloads=PAYLOADS[::-1], counts=[250])
        os.utime(path, ns=(0, before.modified))
    assert everything(open_records([path])) == PAYLOADS[::-1]


def test_a_file_replaced_or_removed_after_opening_is_an_error(tmp_path):
    shards = open_records(paths := write(tmp_path))
    write(tmp_path, payloads=[payload[::-1] for payload in PAYLOADS])
    os.utime(paths[0], (1, 1))
    with pytest.raises(DataError, match="d-0 has changed since it was opened"):
        shards.read_rows(np.array([1]))
    os.remove(paths[1])
    with pytest.raises(DataError, match="d-1 has been removed"):
        shards.read_rows(np.array([70]))


def test_the_fingerprint_follows_the_content_and_not_the_path(tmp_path):
    fingerprint = fingerprint_of(open_records(write(tmp_path / "a")))
    assert fingerprint_of(open_records(write(tmp_path / "b"), COUNTS)) == fingerprint
    other = write(tmp_path / "c", payloads=[payload[::-1] for payload in PAYLOADS])
    assert fingerprint_of(open_records(other)) != fingerprint


def test_staged_rows_are_served_from_memory_while_the_stage_is_kept(tmp_path):
    shards = open_records(paths := write(tmp_path))
    stages = [shards.prefetch_rows(np.arange(30, 0, -1)), shards.prefetch_rows(np.arange(20, 50))]
    os.remove(paths[0])
    rows = [45, 200, 3, 25, 3, 70]
    assert shards.read_rows(np.array(rows)).tolist() == [PAYLOADS[row] for row in rows]
    stages.clear()
    with pytest.raises(DataError, match="removed"):
        shards.read_rows(np.array([3]))


@pytest.mark.parametrize("kind", ["plain", "gzip"])
@pytest.mark.parametrize(
    ("harm", "problem"),
    [
        (lambda d: d[: BYTE + 14], "truncated, 11 bytes before the record ends"),
        (lambda d: d[: BYTE + 5], "truncated inside the record's header"),
        (lambda d: d[:BYTE], "the file holds 31 records, but its metadata says 63"),
        (lambda d: flipped(d, BYTE + 13), "checksum mismatch\\."),
        (lambda d: flipped(d, BYTE), "checksum mismatch in the length"),
        (lambda d: flipped(d, BYTE + 7), "checksum mismatch in the length"),
    ],
)
def test_a_fault_names_the_file_and_the_record(tmp_path, kind, harm, problem):
    paths = write(tmp_path)
    Path(paths[2]).write_bytes(PACK[kind](harm(Path(paths[2]).read_bytes())))
    shards = open_records(paths, COUNTS)
    byte = "" if "metadata" in problem else f" \\(byte {BYTE}.*"
    with pytest.raises(DataError, match=f"d-2, record 31{byte}: {problem}"):
        everything(shards)
    assert shards.read_rows(np.arange(125)).tolist() == PAYLOADS[:125]


@pytest.mark.parametrize("counts", [None, COUNTS])
@pytest.mark.parametrize(
    ("harm", "problem"),
    [
        (Path.unlink, " does not exist"),
        (lambda path: path.unlink() or path.mkdir(), ".* is a folder"),
        (lambda path: path.write_bytes(b""), ", record 0: the file is empty"),
        (lambda path: path.write_text("id,label\n1,cat\n"), ".*not a TFRecord file"),
        (lambda path: path.write_bytes(gzip.compress(b"id,label\n" * 9)), ".*not a TFRecord file"),
        (
            lambda path: path.write_bytes(gzip.compress(path.read_bytes())[:-4]),
            ".*compressed.*truncated",
        ),
    ],
)
def test_a_missing_empty_or_foreign_file_is_named(tmp_path, counts, harm, problem):
    paths = write(tmp_path)
    harm(Path(paths[2]))
    with pytest.raises(DataError, match=f"d-2{problem}"):
        everything(open_records(paths, counts))


def test_a_damaged_array_record_file_is_named(tmp_path):
    paths = write(tmp_path, "array_record")
    data = Path(paths[2]).read_bytes()
    Path(paths[2]).write_bytes(flipped(data, data.index(PAYLOADS[156])))
    Path(paths[3]).write_bytes(data[: len(data) // 2])
    shards = open_records(paths, COUNTS, "array_record")
    with pytest.raises(DataError, match="d-2, record 31: "):
        shards.read_rows(np.arange(188))
    with pytest.raises(DataError, match="d-3: truncated"):
        shards.read_rows(np.array([200]))
    assert shards.read_rows(np.array([155])).tolist()[0] == PAYLOADS[155]


@pytest.mark.parametrize("kind", [*PACK, "array_record"])
def test_random_damage_gives_an_error_or_the_right_rows(tmp_path, kind):
    (path,) = write(tmp_path, kind, counts=[250])
    data, rng, errors = Path(path).read_bytes(), np.random.default_rng(0), 0
    for trial in range(200):
        at, size = rng.integers(len(data)), rng.integers(1, 40)
        versions = [
            flipped(data, at),
            data[:at],
            data[:at] + data[at + size :],
            data[:at] + rng.bytes(size) + data[at:],
            data[:at] + bytes(size) + data[at + size :],
        ]
        (damaged := tmp_path / f"damaged-{trial}").write_bytes(versions[trial % 5])
        try:
            assert everything(opened([str(damaged)], kind, [250])) == PAYLOADS
        except DataError as error:
            assert str(damaged) in str(error)
            errors += 1
    assert errors > (50 if kind == "array_record" else 190)  # the former is mostly padding


@pytest.mark.skipif(sys.platform != "linux", reason="needs a working RLIMIT_AS")
def test_files_past_the_limits_are_refused_under_a_memory_cap(tmp_path, cache_dir):
    zeros = gzip.compress(bytes(1 << 24))
    (tmp_path / "record").write_bytes(header(2**30 + 1))
    os.truncate(tmp_path / "record", 2**30 + 17)
    (tmp_path / "packed").write_bytes(gzip.compress(header(2**40)) + zeros * 64)
    (tmp_path / "zeros").write_bytes(zeros * 64)
    (tmp_path / "framed").write_bytes(gzip.compress(frame(bytes(1 << 24))) * 1000)
    script = """
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (128 << 20),) * 2)
for path in sys.argv[1:]:
    if path.endswith("framed"):  # spares the disk a gigabyte, and is still above the cap
        jaxdata._io.plain.FREE_BYTES = 160 << 20
    try:
        open_records([path])
    except jaxdata.DataError as error:
        print(error)
"""
    names = ("record", "packed", "zeros", "framed")
    record, packed, zeros, framed = run_limited(script, *(tmp_path / name for name in names))
    assert "above the limit of 1 GiB" in record and "above the limit of 1 GiB" in packed
    assert "not a TFRecord file" in zeros
    assert "inflates past the limit" in framed
    assert all(path.suffix == ".lock" for path in cache_dir.glob("*"))


@pytest.mark.parametrize(("container", "count"), [("tfrecord", 5000), ("array_record", 400)])
def test_thousands_of_shards_need_few_file_descriptors(tmp_path, container, count):
    kind = "plain" if container == "tfrecord" else container
    write(tmp_path, kind, [b"%d" % i for i in range(count)], [1] * count)
    script = f"""
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
paths = [f"{{sys.argv[1]}}/d-{{i}}" for i in range({count})]
shards = open_records(paths, [1] * {count}, {container!r})
rows = numpy.random.default_rng(0).permutation({count})
print([int(record) for record in shards.read_rows(rows).tolist()] == rows.tolist())
"""
    assert run_limited(script, tmp_path) == ["True"]


@pytest.mark.parametrize("kind", ["plain", "gzip", "array_record"])
def test_shards_pickle_small_and_notice_a_file_replaced_meanwhile(tmp_path, kind):
    paths = write(tmp_path / "d", kind)
    shards = opened(paths, kind)
    size = len(pickle.dumps(shards))
    held = shards.prefetch_rows(np.arange(len(shards)))
    pickled = pickle.dumps(shards)
    assert (held or kind == "array_record") and len(pickled) == size < 2000
    copy = pickle.loads(pickled)
    assert everything(copy) == PAYLOADS and fingerprint_of(copy) == fingerprint_of(shards)
    assert copy.locate(156)[1:] == (paths[2], 31)
    os.replace(paths[2], paths[1])
    os.utime(paths[1], (1, 1))  # the two may be equal in size and time
    copy = pickle.loads(pickled)
    assert copy.read_rows(np.array([0])).tolist()[0] == PAYLOADS[0]
    for row, path, fault in [(70, paths[1], "has changed"), (156, paths[2], "has been removed")]:
        with pytest.raises(DataError, match=fault) as caught:
            copy.read_rows(np.array([row]))
        assert caught.value.path == path
