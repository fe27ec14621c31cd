"""Parquet in a bucket, on the server of test_remote."""

import numpy as np
import pyarrow as pa
import pytest

import jaxdata as jd
from jaxdata._core.cache import shared
from jaxdata._io import files
from tests.sources.test_parquet import batches, limit_memory, shards, write
from tests.sources.test_remote import proxy, server, size_of, upload, url  # noqa: F401

pytestmark = pytest.mark.slow

ROWS, GROUP = 1536, 64


@pytest.fixture
def stored(tmp_path, url, monkeypatch):  # noqa: F811
    """Files of 1.5 MB in all, of which memory holds a twelfth."""
    limit_memory(monkeypatch, 128 << 10)
    monkeypatch.setattr("jaxdata._core.cache.policy.AUTO_BYTES", 0)
    rng = np.random.default_rng(0)
    table = pa.table({"id": np.arange(ROWS), "x": [rng.bytes(1000) for _ in range(ROWS)]})
    shards(tmp_path / "data", table, row_group_size=GROUP, write_statistics=False)
    return tmp_path / "data", url, size_of(upload(tmp_path / "data", url))


def test_blocks_fetch_each_row_group_about_once_and_copy_nothing(stored, proxy):  # noqa: F811
    local, remote, size = stored
    blocks, ds = jd.Blocks(4 * GROUP, 2), jd.from_parquet(remote)
    proxy.reset()
    found = batches(
        ds, ROWS // 32 - 9, shuffle=blocks, threads=0
    )  # short of the next epoch's fetch
    assert size * 0.9 < proxy.fetched < size * 1.35
    assert not shared.entries()
    assert found == batches(jd.from_parquet(local), len(found), shuffle=blocks)


def test_small_blocks_warn_with_a_size_that_works(stored):
    ds = jd.from_parquet(stored[1], fields=["x"])
    with pytest.warns(match=r"Blocks\('auto'\)"):
        for start in range(5):  # the windows of Blocks(1, 32), without a thread that outlasts us
            ds._view.source.prefetch(np.arange(start, ROWS, 48), ["x"])
    assert not shared.entries()


def test_only_the_chosen_columns_are_fetched(stored, proxy):  # noqa: F811
    proxy.reset()
    assert jd.from_parquet(f"{stored[1]}/*.parquet").column("id").tolist() == list(range(ROWS))
    assert proxy.fetched < stored[2] / 10


@pytest.mark.filterwarnings("ignore:A global shuffle")
def test_a_global_shuffle_resumes_from_local_files_and_ends_its_downloads(stored, proxy):  # noqa: F811
    local = jd.from_parquet(stored[0], fields=["x"]).stream(32, threads=0)
    remote = jd.from_parquet(stored[1], fields=["x"]).stream(32, threads=0)
    next(local)
    remote.set_state(local.get_state())
    for step in range(20):
        if step == 8:
            proxy.reset()
        assert next(remote)["x"].tolist() == next(local)["x"].tolist()
    assert proxy.requests == 0


def test_a_truncated_object_is_named(tmp_path, stored):
    cut = min(stored[0].iterdir())
    cut.write_bytes(cut.read_bytes()[:-9])
    files.put(cut, target := f"{stored[1]}/{cut.name}")
    with pytest.raises(jd.DataError, match=f"{target}: the file is truncated"):
        jd.from_parquet(stored[1])


def test_an_object_that_is_replaced_by_one_of_the_same_size_is_noticed(tmp_path, url):  # noqa: F811
    def publish(value):
        path = write(tmp_path / "a.parquet", {"n": np.full(40, value)}, row_group_size=10)
        files.put(path, f"{url}/a.parquet")

    publish(5)
    ds = jd.from_parquet(f"{url}/a.parquet", cache=False)
    assert ds[0]["n"] == 5
    publish(6)
    for _ in range(2):
        with pytest.raises(jd.DataError, match="has changed"):
            ds[-1]
