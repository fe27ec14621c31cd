"""Object storage, against moto's S3 server on loopback behind a proxy that counts and fails."""

import contextlib
import gzip
import itertools
import os
import pickle
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest

import jaxdata as jd
from benchmarks.fault_proxy import FaultProxy, s3_environment
from jaxdata._io import files, remote, spool
from jaxdata._io.checksums import fingerprint_of
from jaxdata._sources.records.containers import open_records
from jaxdata._sources.records.tfrecord import frame
from tests.sources.test_shards import (
    COUNTS,
    PAYLOADS,
    everything,
    first_record,
    flipped,
    opened,
    write,
)

pytestmark = pytest.mark.slow

ROWS = 2048
BLOCKS = jd.Blocks(64, 2)


@pytest.fixture(scope="module")
def server():
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    with FaultProxy(moto.get_host_and_port()[1]) as proxy, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in s3_environment(proxy.port).items():
            patch.setenv(name, value)
        patch.setattr(fsspec.config, "conf", {})
        patch.setenv("FSSPEC_CONFIG_DIR", os.devnull)
        # The driver's retries are its defaults, less the long pauses.
        patch.setattr("botocore.retryhandler.delay_exponential", lambda *_, **__: 0.001)
        remote._filesystem.cache_clear()
        with contextlib.suppress(FileExistsError):  # moto's buckets last as long as the process
            fsspec.filesystem("s3", skip_instance_cache=True).mkdir("bucket")
        yield proxy
    remote._filesystem.cache_clear()
    moto.stop()


@pytest.fixture
def proxy(server, cache_dir):
    server.reset()
    return server


@pytest.fixture
def url(proxy):
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture(scope="module")
def table():
    x = np.random.default_rng(0).random((ROWS, 256), np.float32)
    return jd.from_arrays({"row": np.arange(ROWS), "x": x})


def upload(folder, url):
    local = sorted(path for path in folder.rglob("*") if path.is_file())
    urls = [f"{url}/{path.relative_to(folder)}" for path in local]
    for path, target in zip(local, urls, strict=True):
        files.put(path, target)
    return urls


def size_of(urls):
    return sum(file_version.size for file_version in files.file_versions(urls))


def forget_downloads():
    """What a new process would find: the indices, but no copies."""
    for copy in spool.SPOOL.folder().iterdir():
        copy.unlink()


def batches(dataset, count, size=32, **options):
    with dataset.stream(size, **options) as stream:
        return list(itertools.islice(stream, count))


def test_files_behave_alike_on_disk_and_in_a_bucket(tmp_path, url):
    (source := tmp_path / "source").write_bytes(b"content")
    for root in (str(tmp_path / "root"), url):
        folder = files.join(root, "sub")
        assert not files.exists(folder) and files.glob(folder, "*") == []
        files.make_dirs(folder)
        for name in ("b", "a", ".hidden"):
            (files.put if root == url else shutil.copy)(source, files.join(folder, name))
        files.move(f"{folder}/b", f"{folder}/c")
        assert files.list_dir(root) == ["sub"]
        assert files.list_dir(folder) == [".hidden", "a", "c"]
        assert sorted(files.glob(root, "*/?")) == ["sub/a", "sub/c"]
        assert files.is_dir(folder) and not files.is_dir(f"{folder}/a")
        assert files.read_bytes(f"{folder}/c") == b"content"
        for _ in range(2):
            files.remove(f"{folder}/a")
        with pytest.raises(FileNotFoundError, match="sub/a"):
            files.file_version(f"{folder}/a")


def test_paths_are_normalized():
    assert files.normalize(Path("gs://bucket/data/")) == "gs://bucket/data"
    assert files.normalize("s3://bucket/data/") == "s3://bucket/data"
    assert files.normalize("file:///data/") == "/data"
    assert files.normalize("~/a") == str(Path.home() / "a")


def test_many_shards_are_opened_with_one_listing(tmp_path, url, proxy):
    write(tmp_path / "d", counts=[25] * 10)
    urls = upload(tmp_path / "d", url)
    proxy.reset()
    shards = open_records(urls, [25] * 10)
    assert proxy.requests == 1
    assert shards.versions == [files.file_version(one) for one in urls]
    with pytest.raises(jd.DataError, match=f"{url}/gone does not exist"):
        open_records([*urls, f"{url}/gone"])


@pytest.mark.parametrize("kind", ["plain", "gzip", "array_record"])
def test_remote_shards_equal_local_ones(tmp_path, url, kind):
    local = opened(write(tmp_path / "d", kind), kind)
    urls = upload(tmp_path / "d", url)
    for _ in range(2):
        shards = opened(urls, kind, COUNTS)
        assert shards.remote and fingerprint_of(shards) == fingerprint_of(local)
        assert everything(shards) == PAYLOADS
        forget_downloads()
    assert kind == "array_record" or first_record(urls[1]) == PAYLOADS[62]


def test_ranged_reads_are_merged_and_split(tmp_path, url, proxy, monkeypatch):
    write(tmp_path / "d", counts=[250])
    open_records(urls := upload(tmp_path / "d", url))
    forget_downloads()
    shards = open_records(urls)

    def cost(rows):
        proxy.reset()
        assert shards.read_rows(np.array(rows)).tolist() == [PAYLOADS[row] for row in rows]
        return proxy.requests - 1, proxy.fetched  # one asks for the object's version

    runs = [*range(200, 220), *range(10, 30)]
    assert cost(runs) == (2, sum(len(PAYLOADS[row]) + 16 for row in runs))
    assert cost(range(0, 250, 5))[0] == 1
    monkeypatch.setattr(remote, "PART_BYTES", 1000)
    size = size_of(urls)
    assert cost(range(250)) == (-(-size // 1000), size)


def test_a_shard_read_in_many_small_ranges_is_downloaded_instead(tmp_path, url, proxy):
    write(tmp_path / "d", counts=[250])
    open_records(urls := upload(tmp_path / "d", url))
    forget_downloads()
    shards = open_records(urls)
    proxy.reset()
    assert [shards.read_rows(np.array([row])).tolist()[0] for row in range(250)] == PAYLOADS
    assert proxy.requests == 2 * 16  # each fetch is followed by a look at the version
    assert proxy.fetched < 1.1 * size_of(urls)


def test_shards_past_the_spools_bound_are_read_by_range(tmp_path, url, monkeypatch):
    write(tmp_path / "d")
    urls = upload(tmp_path / "d", url)
    monkeypatch.setattr("jaxdata._io.indexed.SPOOL", small := spool.Spool())
    monkeypatch.setattr(spool, "MAX_BYTES", size_of(urls) * 0.6)
    assert everything(open_records(urls)) == PAYLOADS
    assert len(list(small.folder().glob("[!.]*"))) == 2


def test_damaged_replaced_and_removed_objects_are_named(tmp_path, url):
    paths = write(tmp_path / "d")
    data = Path(paths[2]).read_bytes()
    Path(paths[2]).write_bytes(flipped(data, data.index(PAYLOADS[156])))
    open_records(urls := upload(tmp_path / "d", url))
    forget_downloads()
    shards = open_records(urls)
    with pytest.raises(jd.DataError, match=f"{urls[2]}, record 31 .*checksum mismatch"):
        everything(shards)
    Path(paths[0]).write_bytes(gzip.compress(data))
    files.put(paths[0], urls[0])
    for row in (0, 61):
        with pytest.raises(jd.DataError, match=f"{urls[0]}.* has changed"):
            shards.read_rows(np.array([row]))
    assert everything(open_records(urls[:1])) == PAYLOADS[125:188]
    files.remove(urls[1])
    with pytest.raises(jd.DataError, match=f"{urls[1]} has been removed"):
        shards.read_rows(np.array([70]))


def test_unpickled_shards_notice_an_object_replaced_by_one_of_the_same_layout(tmp_path, url):
    (path := tmp_path / "d").write_bytes(frame(b"old"))
    files.put(path, url)
    pickled = pickle.dumps(open_records([url]))
    forget_downloads()
    assert everything(pickle.loads(pickled)) == [b"old"]
    path.write_bytes(frame(b"new"))
    files.put(path, url)
    with pytest.raises(jd.DataError, match="has changed"):
        everything(pickle.loads(pickled))


def test_open_shards_notice_an_object_replaced_by_one_of_the_same_layout(tmp_path, url):
    (path := tmp_path / "d").write_bytes(frame(b"old"))
    files.put(path, url)
    shards = open_records([url])
    forget_downloads()
    path.write_bytes(frame(b"new"))
    files.put(path, url)
    with pytest.raises(jd.DataError, match="has changed"):
        everything(shards)


def test_a_file_listed_twice_is_read_by_overlapping_ranges(tmp_path, url):
    write(tmp_path / "d", counts=[250])
    open_records(urls := upload(tmp_path / "d", url))
    forget_downloads()
    rows = np.r_[10:90, 250:270, 300:310]
    assert open_records(urls * 2).read_rows(rows).tolist() == [PAYLOADS[row % 250] for row in rows]


@pytest.mark.parametrize("fault", ["503", "drop", "cut"])
def test_passing_faults_are_survived(tmp_path, url, proxy, fault):
    write(tmp_path / "d", counts=[250])
    proxy.reset(itertools.cycle([fault, fault, None]))
    urls = upload(tmp_path / "d", url)
    for _ in range(2):
        assert everything(open_records(urls)) == PAYLOADS
        forget_downloads()
    assert proxy.injected >= 4


def test_a_store_that_stays_down_is_given_up_on(url, proxy):
    proxy.reset(itertools.repeat("503"))
    with pytest.raises(ConnectionError, match=f"{url}/d: gave up"):
        files.read_range(f"{url}/d", 0, 1)
    assert 1 < proxy.requests <= 6
    for ask in (files.exists, files.list_dir, lambda path: files.glob(path, "*")):
        with pytest.raises(ConnectionError):  # and never "there is nothing"
            ask(url)


def test_refused_and_missing_credentials_are_explained(url, proxy, monkeypatch):
    proxy.reset(itertools.repeat("403"))
    with pytest.raises(PermissionError, match=f"{url}.*refused.*AWS_ACCESS_KEY_ID"):
        jd.from_tfrecords(f"{url}/d*")
    assert proxy.requests < 6
    proxy.reset()
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        with pytest.raises(PermissionError, match="credentials are missing"):
            files.exists(url)
    assert not files.exists(url)


@pytest.mark.parametrize(("scheme", "driver"), [("s3", "s3fs"), ("gs", "gcsfs")])
def test_a_missing_driver_is_named(monkeypatch, scheme, driver):
    def absent(protocol):
        raise ImportError(protocol)

    remote._filesystem.cache_clear()
    monkeypatch.setattr(fsspec, "get_filesystem_class", absent)
    with pytest.raises(ImportError, match=f"pip install {driver}"):
        jd.from_tfrecords(f"{scheme}://bucket/d*")


def test_an_unknown_scheme_is_refused():
    with pytest.raises(ValueError, match="gs:// or s3://"):
        jd.from_tfrecords("gss://bucket/d*")


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_what_is_written_to_a_bucket_reads_back_like_a_local_copy(
    tmp_path, url, table, compression
):
    paths = jd.write_tfrecords(table, tmp_path / "d/d", shards=3, compression=compression)
    urls = jd.write_tfrecords(table, f"{url}/d", shards=3, compression=compression)
    assert files.list_dir(url) == files.list_dir(str(tmp_path / "d"))
    here, there = jd.from_tfrecords(paths), jd.from_tfrecords(f"{url}/d*")
    assert there.spec == jd.from_tfrecords(urls).spec == table.spec
    np.testing.assert_equal(batches(there, 5), batches(table, 5))
    with here.stream(32) as started, there.stream(32) as resumed:
        next(started)
        resumed.set_state(started.get_state())
        np.testing.assert_equal(next(resumed), next(started))


def test_an_epoch_of_blocks_fetches_the_data_about_once(url, proxy, table):
    size = size_of(jd.write_tfrecords(table, f"{url}/d", shards=4))
    expected = batches(table, ROWS // 32, shuffle=BLOCKS)
    for _ in ("first run", "index kept"):
        proxy.reset()
        dataset = jd.from_tfrecords(f"{url}/d*", cache=False)
        np.testing.assert_equal(batches(dataset, ROWS // 32, shuffle=BLOCKS), expected)
        assert size <= proxy.fetched <= 1.2 * size
        assert proxy.requests < ROWS / 16
        forget_downloads()


def test_a_global_shuffle_of_remote_data_warns(url, table):
    urls = jd.write_tfrecords(table[:64], f"{url}/d")
    with pytest.warns(UserWarning, match="Blocks"):
        batches(jd.from_tfrecords(urls, cache=False), 1)


def test_prepared_datasets_load_from_a_bucket_without_tensorflow(tmp_path, url):
    import tensorflow_datasets as tfds

    class RemoteToy(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"id": np.int64, "label": tfds.features.ClassLabel(names=["a", "b"])}
            return self.dataset_info_from_configs(features=tfds.features.FeaturesDict(features))

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((i, {"id": i, "label": i % 2}) for i in range(100))

    config = tfds.download.DownloadConfig(num_shards=3, try_download_gcs=False)
    RemoteToy(data_dir=tmp_path / "tfds").download_and_prepare(download_config=config)
    upload(tmp_path / "tfds", url)
    local = jd.from_tfds_dir(tmp_path / "tfds/remote_toy/1.0.0", split="train[10:]")
    script = f"""
import sys, jaxdata as jd
for dataset in (
    jd.from_tfds_dir("{url}/remote_toy/1.0.0", split="train[10:]"),
    jd.load("remote_toy", split="train[10:]", data_dir="{url}", download=False, cache=False),
):
    print(dataset.spec, next(dataset.stream(90, shuffle=jd.Blocks(8, 2)))["id"].tolist())
assert "tensorflow" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ids = batches(local, 1, 90, shuffle=jd.Blocks(8, 2))[0]["id"].tolist()
    assert done.stdout.splitlines() == [f"{local.spec} {ids}"] * 2
