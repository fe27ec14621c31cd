"""What every loader of files does alike. A new one joins by a line in `LOADERS` or `ROW_FILES`."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import tarfile
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import fsspec
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from PIL import Image

import jaxdata as jd
from jaxdata._io.overlap import shared_rows
from tests.media.files import write_sound, write_video
from tests.sources.web_server import WebServer


def as_csv(values):
    return ("n,twice\n" + "".join(f"{v},{2 * v}\n" for v in values)).encode()


def as_jsonl(values):
    return "".join(json.dumps({"n": v}) + "\n" for v in values).encode()


def as_json_array(values):
    return json.dumps([{"n": v} for v in values], indent=1).encode()


def as_text(values):
    return "".join(f"{v}\n" for v in values).encode()


def as_parquet(values):
    pq.write_table(pa.table({"n": values}), stored := io.BytesIO(), row_group_size=2)
    return stored.getvalue()


def as_hdf5(values):
    with h5py.File(stored := io.BytesIO(), "w") as file:
        file.create_dataset("n", data=values, chunks=(1,), compression="gzip")
    return stored.getvalue()


def as_records(values):
    from jaxdata._sources.records.tfrecord import frame

    # An Example whose feature "n" is one integer below 128.
    return b"".join(frame(b"\n\x0c\n\n\n\x01n\x12\x05\x1a\x03\n\x01" + bytes([v])) for v in values)


def as_tar(values):
    with tarfile.open(fileobj=(stored := io.BytesIO()), mode="w") as archive:
        for value in values:
            member = tarfile.TarInfo(f"{value}.cls")
            member.size = len(data := str(value).encode())
            archive.addfile(member, io.BytesIO(data))
    return stored.getvalue()


def as_tokens(values):
    return np.array([[v, 999] for v in values], "uint16").tobytes()


class Loader(NamedTuple):
    load: Callable
    suffix: str
    encode: Callable  # numbers from 1 to 127, as a file with a row for each
    field: str = "n"
    images: bool = False
    compressed: bool = True

    def write(self, name, values, codec=bytes):
        path = Path(name.format(self.suffix) if "{}" in name else name + self.suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(codec(self.encode(values)))
        return path

    def values(self, given, **read):
        dataset = given if isinstance(given, jd.Dataset) else self.load(given, **read)
        return [int(np.ravel(value)[0]) for value in dataset.column(self.field)]


from_tokens = partial(jd.from_tokens, dtype="uint16", eos=999)
LOADERS = {
    "csv": Loader(jd.from_csv, ".csv", as_csv),
    "jsonl": Loader(jd.from_jsonl, ".jsonl", as_jsonl),
    "json": Loader(jd.from_jsonl, ".json", as_json_array),
    "text": Loader(jd.from_text, ".txt", as_text, "text"),
    "parquet": Loader(jd.from_parquet, ".parquet", as_parquet, images=True, compressed=False),
    "hdf5": Loader(jd.from_hdf5, ".h5", as_hdf5, compressed=False),
    "tfrecord": Loader(jd.from_tfrecords, ".tfrecord", as_records, images=True),
    "tar": Loader(jd.from_webdataset, ".tar", as_tar, "cls", images=True),
    "tokens": Loader(from_tokens, ".bin", as_tokens, "tokens"),
}
CODECS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.fixture(params=LOADERS)
def loader(request, tmp_path, monkeypatch, cache_dir):
    # Special characters in the working folder are no pattern.
    (here := tmp_path / "run [1] {a,b}").mkdir()
    monkeypatch.chdir(here)
    return LOADERS[request.param]


@pytest.fixture
def bucket():
    """Uploads the folder `data` to a store in memory, and gives its URL."""
    store, url = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"

    def upload():
        for path in filter(Path.is_file, Path("data").rglob("*")):
            store.pipe_file(f"{url}/{path}", path.read_bytes())
        return f"{url}/data"

    yield upload
    store.rm(url, recursive=True)


@pytest.fixture(params=["local", "remote"])
def place(request):
    """Gives the folder `data`, as it is now, on the disk or in a store."""
    return request.getfixturevalue("bucket") if request.param == "remote" else lambda: "data"


def test_every_form_of_path_gives_the_same_rows(loader, place):
    for shard in range(3):
        loader.write(f"data/p{shard}", [2 * shard + 1, 2 * shard + 2])
    folder, end = place(), loader.suffix
    forms = [
        folder,
        f"{folder}/",
        f"{folder}/*",
        f"{folder}/**/p?{end}",
        f"{folder}/p{{0..2}}{end}",
    ]
    forms += [[f"{folder}/p0{end}", f"{folder}/p[12]{end}"], iter([folder])]
    if folder == "data":
        forms += [Path(folder), f"file://{os.path.abspath(folder)}"]
    for form in forms:
        assert loader.values(form) == [1, 2, 3, 4, 5, 6], form


def test_a_name_that_exists_is_no_pattern(loader):
    loader.write("data/a1", [1, 2])
    assert loader.values(loader.write("data/a[1]", [3, 4])) == [3, 4]


def test_what_is_not_there_is_named(loader, place):
    loader.write("data/a", [1, 2])
    for name in (f"b{loader.suffix}", "b*"):
        with pytest.raises(jd.DataError, match="data/b"):
            loader.load(f"{place()}/{name}")


def test_shards_come_in_the_order_of_their_numbers_and_a_list_in_its_own(loader):
    paths = [loader.write(f"data/part.{i}", [i + 1]) for i in range(12)]
    assert loader.values("data") == loader.values("data/*") == list(range(1, 13))
    assert loader.values(paths[::-1]) == list(range(12, 0, -1))


def test_hidden_files_and_those_of_writers_are_passed_over_unless_named(loader, place):
    loader.write("data/_own", [1, 2])
    loader.write(f"data/result{loader.suffix}/part", [3, 4])
    for name in (".hidden", "_temporary/0/part", ".ipynb_checkpoints/old"):
        loader.write(f"data/{name}", [5, 6])
    for name in ("_SUCCESS", "README.md", "dataset_infos.json"):
        Path("data", name).write_text("{}")
    folder = place()
    assert loader.values(folder) == loader.values(f"{folder}/**/*") == [1, 2, 3, 4]
    assert loader.values(f"{folder}/_temporary/**/*") == loader.values(f"{folder}/.h*") == [5, 6]


@pytest.mark.parametrize(
    "layout",
    ["{}", "{}/0", "{}-00000-of-00001", "set_{}_a", "split={}/year=1/0", "{}2017"],
)
def test_a_folder_of_splits_is_refused_with_what_reads_each(loader, place, layout):
    loader.write("data/" + layout.format("train"), [1, 2])
    loader.write("data/" + layout.format("Test"), [3, 4])
    with pytest.raises(jd.DataError, match="several splits") as caught:
        loader.load(place())
    choices = caught.value.splits
    assert all(repr(choice) in str(caught.value) for choice in choices.values())
    assert {name: loader.values(each) for name, each in choices.items()} == {
        "train": [1, 2],
        "test": [3, 4],
    }
    assert sorted(loader.values(f"{place()}/**/*")) == [1, 2, 3, 4]


def test_words_that_only_contain_a_split_are_none(loader):
    loader.write("data/latest", [1, 2])
    loader.write("data/strain", [3, 4])
    assert loader.values("data") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "name", ["s-0000{0}-of-00003", "s.{0}_of_3", "s-{0}-of-3-0a1b2c3d4e5f6a7{0}"]
)
def test_a_gap_is_refused_unless_the_shards_were_chosen(loader, place, name):
    paths = [loader.write("data/" + name.format(i), [i + 1, i + 2]) for i in (0, 2)]
    for form in (place(), f"{place()}/s*"):
        with pytest.raises(jd.DataError, match="missing: found 2 of 3"):
            loader.load(form)
    chosen = f"data/{name.partition('{')[0]}[02]*"
    assert loader.values(paths) == loader.values(chosen) == [1, 2, 3, 4]


def test_shards_of_two_writes_are_not_joined(loader):
    for name in ("0-of-1", "0-of-2", "1-of-2"):
        loader.write(f"data/s-{name}", [1, 2])
    with pytest.raises(jd.DataError, match="different sets"):
        loader.load("data")


def test_partitions_give_fields(loader, place):
    loader.write("data/year=2020/city=S%C3%A3o Paulo/000000_0", [1, 2])
    loader.write("data/year=999/city=007/part", [3])
    first = next(Path("data").rglob("000000_0*"))
    first.rename(first.with_suffix(""))  # as Hive names its files
    ds = loader.load(place())
    assert loader.values(ds) == [3, 1, 2]
    assert ds.column("year").tolist() == [999, 2020, 2020]
    assert ds.column("city").tolist() == ["007", "São Paulo", "São Paulo"]
    assert ds.where(year=2020)[0]["city"] == "São Paulo"
    assert list(loader.load(place(), fields=["year"]).spec) == ["year"]
    assert "year" not in loader.load(f"{place()}/year=2020/*/*").spec


@pytest.mark.parametrize(
    ("log", "named"),
    [("_delta_log/00.json", "Delta Lake.*file_uris"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_a_table_with_a_log_is_refused(loader, place, log, named):
    loader.write("data/old", [1, 2])
    Path("data", log).parent.mkdir()
    Path("data", log).write_text("{}")
    for form in (place(), f"{place()}/**/*{loader.suffix}"):
        with pytest.raises(jd.DataError, match=named):
            loader.load(form)


def test_a_git_lfs_pointer_is_named(loader):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12345\n"
    with pytest.raises(jd.DataError, match="git lfs pull"):
        loader.load(loader.write("a", [1], lambda _: pointer.encode()))


@pytest.mark.parametrize("codec", CODECS)
def test_compressed_files_are_read(loader, place, codec):
    path = loader.write("data/a{}." + codec, [1, 2, 3], CODECS[codec])
    if not loader.compressed:
        with pytest.raises(jd.DataError, match="compress"):
            loader.load(place())
        return
    assert loader.values(place()) == [1, 2, 3]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(jd.DataError, match=path.name):
        loader.values(place())


def test_a_state_moves_between_a_disk_a_store_and_a_web_server(loader, bucket):
    for shard in range(2):
        loader.write(f"data/p{shard}", list(range(10 * shard + 1, 10 * shard + 11)))
    here = loader.load("data", fields=[loader.field]).stream(4, seed=1)
    next(here)
    with WebServer("data") as server:
        for given in (bucket(), f"{server.url}/p{{0,1}}{loader.suffix}"):
            there = loader.load(given, fields=[loader.field]).stream(4, seed=1)
            there.set_state(here.get_state())
            np.testing.assert_equal(*(list(b[loader.field]) for b in (next(there), here.at(1))))


def test_the_secrets_of_a_url_are_sent_and_neither_shown_nor_stored(loader, tmp_path):
    path = loader.write("data/a", [1, 2, 3])
    with WebServer("data", password="hush1", query="sig=hush2%2F") as server:
        url = f"{server.url.replace('//', '//me:hush1@')}/{path.name}?sig=hush2%2F"
        ds = loader.load(url)
        assert loader.values(pickle.loads(pickle.dumps(ds))) == [1, 2, 3]
        shown = [repr(ds), repr(ds.info), ds._repr_html_(), repr(ds.cache("kept"))]
        shown.append(json.dumps(ds.stream(1).get_state()))
        with pytest.raises(PermissionError) as caught:
            loader.load(url + "x")
    assert "hush" not in f"{shown} {caught.getrepr(style='native')}".replace(__file__, "")
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"hush" in p.read_bytes()]


@pytest.mark.parametrize("cache", [False, True])
def test_a_file_that_changes_is_never_mixed_with_the_old_one(loader, place, cache):
    path = loader.write("data/a", [11, 12, 13, 14])
    ds = loader.load(place(), cache=cache)
    assert loader.values(ds[:1]) == [11]
    loader.write("data/a", [21, 22, 23, 24])
    os.utime(path, (1, 1))
    folder = place()
    try:
        assert loader.values(ds) == [11, 12, 13, 14]
    except jd.DataError as error:
        assert "changed" in str(error)
    assert loader.values(folder, cache=cache) == [21, 22, 23, 24]


def test_a_server_that_gives_no_version_is_read_afresh(loader):
    with WebServer("data", versions=False) as server:
        for values in ([11, 12], [21, 22]):
            path = loader.write("data/a", values)
            assert loader.values(f"{server.url}/{path.name}", cache=True) == values


def test_a_file_in_two_datasets_is_an_overlap(loader):
    loader.write("data/a", [1, 2])
    part = loader.load(loader.write("data/b", [3, 4, 5]))
    assert shared_rows(part._view, loader.load("data")._view) == 3
    assert shared_rows(part._view, loader.load("data")[:3]._view) == 1


def test_read_options(loader):
    path = loader.write("a", [1, 2])
    assert list(loader.load(path, fields=[loader.field]).spec) == [loader.field]
    assert loader.values(path, cache=False) == loader.values(path, cache=True) == [1, 2]
    with pytest.raises(ValueError, match="no field 'other'"):
        loader.load(path, fields=["other"])
    for option in ["colour", *([] if loader.images else ["image_size"])]:
        with pytest.raises(TypeError, match=option):
            loader.load(path, **{option: 8})


def test_a_dtype_is_a_spec(loader):
    if loader.suffix in (".txt", ".bin", ".h5"):
        pytest.skip("the format has one type, or stores its own")
    ds = loader.load(
        loader.write("k=1/a", [1, 2]).parents[1], spec={loader.field: "int32", "k": "f4"}
    )
    assert (ds[0][loader.field].dtype, ds[0]["k"].dtype) == (np.int32, np.float32)


def test_a_dataset_pickles(loader, place):
    loader.write("data/k=1/a", [1, 2])
    loader.write("data/k=2/a", [3, 4])
    copy = pickle.loads(pickle.dumps(loader.load(place())[1:]))
    assert loader.values(copy) == [2, 3, 4] and copy.column("k").tolist() == [1, 2, 2]


#: The loaders with a row for each file: their field, an ending, and a writer of some size.
ROW_FILES = {
    "from_images": ("image", ".png", lambda path, n: Image.new("L", (4, n), n).save(path)),
    "from_numpy": ("array", ".npy", lambda path, n: np.save(path, np.ones(n))),
    "from_audio": ("audio", ".wav", lambda path, n: write_sound(path, np.zeros((n, 600)))),
    "from_videos": ("video", ".mp4", lambda path, n: write_video(path, n)),
}


@pytest.fixture(params=ROW_FILES)
def row_files(request, tmp_path, monkeypatch, cache_dir):
    """A loader whose folder `data` has rows of the lengths 1 to 4, in two classes."""
    monkeypatch.chdir(tmp_path)
    field, end, save = ROW_FILES[request.param]

    def write(name, length):
        (path := Path("data", name + end)).parent.mkdir(parents=True, exist_ok=True)
        save(path, length)
        return path

    def lengths(dataset):
        return [len(row[field]) for row in dataset]

    for length, name in enumerate(["cat/1", "cat/2", "dog/1", "dog/2", "dog/.hidden"], 1):
        write(name, length)
    return getattr(jd, request.param), write, lengths


def test_row_files_are_found_labelled_and_pickled(row_files, place):
    load, _, lengths = row_files
    for form in (place(), f"{place()}/*/*"):
        ds = pickle.loads(pickle.dumps(load(form)))
        assert lengths(ds) == [1, 2, 3, 4] and ds.column("label").tolist() == [0, 0, 1, 1]
    assert lengths(load(place(), cache=True)) == [1, 2, 3, 4]
    assert list(load(place(), fields=["label"]).spec) == ["label"]
    with pytest.raises(TypeError, match="colour"):
        load(place(), colour=8)


def test_row_files_keep_their_state_in_a_store_and_tell_an_overlap(row_files, bucket):
    load = row_files[0]
    here, there = (load(form).select("file").stream(2, seed=1) for form in ("data", bucket()))
    next(here)
    there.set_state(here.get_state())
    np.testing.assert_equal(next(there), here.at(1))
    assert shared_rows(load("data/cat")._view, load("data")[1:]._view) == 1


def test_row_files_that_change_or_are_not_data_raise(row_files):
    load, write, lengths = row_files
    ds = load("data", cache=False)
    assert lengths(ds) == [1, 2, 3, 4]
    os.utime(path := write("cat/1", 9), (1, 1))
    with pytest.raises(jd.DataError, match="changed"):
        lengths(ds)
    assert lengths(load("data")) == [9, 2, 3, 4]
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 99\n")
    with pytest.raises(jd.DataError, match="git lfs pull"):
        lengths(load("data"))


def test_row_files_in_splits_are_refused(row_files):
    os.rename("data/cat", "data/train")
    os.rename("data/dog", "data/test")
    with pytest.raises(jd.DataError, match="splits"):
        row_files[0]("data")


def test_a_zarr_store_is_held_to_what_applies_to_one_folder(
    tmp_path, monkeypatch, cache_dir, bucket
):
    monkeypatch.chdir(tmp_path)
    zarr.save_group("data", n=np.arange(20), twice=np.arange(20) * 2)
    here, there = (
        jd.from_zarr(form, fields=["n"]).stream(4, seed=1) for form in ("data", bucket())
    )
    next(here)
    there.set_state(here.get_state())
    np.testing.assert_equal(next(there), here.at(1))
    for cache in (False, True):
        ds = pickle.loads(pickle.dumps(jd.from_zarr(bucket(), cache=cache)[18:]))
        assert ds.column("twice").tolist() == [36, 38]
    assert shared_rows(jd.from_zarr("data")[:5]._view, jd.from_zarr("data")[3:]._view) == 2
    with pytest.raises(ValueError, match="no field 'other'"):
        jd.from_zarr("data", fields=["other"])
    with pytest.raises(TypeError, match="image_size"):
        jd.from_zarr("data", image_size=8)
