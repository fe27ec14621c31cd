"""Arrays that stay on disk: opened by the user, or by from_hdf5, from_zarr and from_numpy."""

import io
import os
import pickle
import subprocess
import sys
import tracemalloc
import uuid
import zipfile
from pathlib import Path

import dask.array
import fsspec
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorstore as ts
import xarray as xr
import zarr

import jaxdata as jd
from jaxdata._io.overlap import shared_rows
from jaxdata._sources.disk import array as disk_array

X = np.random.default_rng(0).integers(0, 99, (100, 64, 32)).astype(">f4")
Y = np.arange(100)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, cache_dir):
    (folder := tmp_path / "a [1] 50%").mkdir()
    monkeypatch.chdir(folder)


def write_hdf5(path="a.h5", **arrays):
    with h5py.File(path, "w") as file:
        for name, values in (arrays or {"x": X, "y": Y}).items():
            chunks = (16, *values.shape[1:]) if len(values) > 16 else None
            file.create_dataset(name, data=values, chunks=chunks, compression=chunks and "gzip")
    return path


def write_zarr(path="a.zarr", version=3, **options):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    group.create_array("x", data=X, chunks=(16, 64, 16), **options)
    group.create_array("y", data=Y)
    return path


def tensorstore():
    store = {"driver": "file", "path": os.path.abspath(write_zarr()) + "/x"}
    return ts.open({"driver": "zarr3", "kvstore": store}).result()[ts.d[0].translate_by[7]]


def closed_hdf5():
    with h5py.File(write_hdf5()) as file:
        return jd.from_arrays(file)


def memory_maps(dtype=X.dtype):
    for i, row in enumerate(X.astype(dtype)):
        np.save(f"{i}.npy", row)
    return [np.load(f"{i}.npy", mmap_mode="r") for i in Y]


def xarray():
    xr.Dataset({"x": (["n", "h", "w"], X)}).to_zarr("x.zarr", consolidated=False)
    return xr.open_dataset("x.zarr", consolidated=False).x


def beside_labels(make):
    return lambda: jd.from_arrays({"x": make(), "y": Y})


def two_hdf5_files():
    write_hdf5("p1.h5", x=X[:37], y=Y[:37])
    write_hdf5("p2.h5", x=X[37:], y=Y[37:])
    return jd.from_hdf5(".", cache=False)


def remote_zarr():
    store, url = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    for path in filter(Path.is_file, Path(write_zarr(shards=(32, 64, 32))).rglob("*")):
        store.pipe_file(f"{url}/{path}", path.read_bytes())
    return jd.from_zarr(f"{url}/a.zarr", cache=False)


DATASETS = {
    "h5py": closed_hdf5,
    "zarr": beside_labels(lambda: zarr.open(write_zarr())["x"]),
    "tensorstore": beside_labels(tensorstore),
    "xarray": beside_labels(xarray),
    "dask": beside_labels(lambda: dask.array.from_zarr(write_zarr(), "x").map_blocks(lambda b: b)),
    "memory maps": beside_labels(memory_maps),
    "from_hdf5": two_hdf5_files,
    "from_zarr remote": remote_zarr,
    "from_zarr 2": lambda: jd.from_zarr(write_zarr(version=2), cache=False),
    "from_zarr sharded": lambda: jd.from_zarr(write_zarr(shards=(32, 64, 32)), cache=False),
}


@pytest.mark.filterwarnings("ignore:A global shuffle")
@pytest.mark.parametrize("kind", DATASETS)
def test_rows_are_those_written_in_any_order_and_pickle_by_reference(kind):
    ds = DATASETS[kind]()
    assert ds.spec == {"x": jd.Field((64, 32), "float32"), "y": jd.Field((), "int64")}
    pickled = pickle.dumps(ds)
    assert len(pickled) < X.nbytes / 10
    rows = [99, 3, 3, 40, 36, 37, 0]
    np.testing.assert_array_equal(pickle.loads(pickled)[rows].column("x"), X[rows])
    for shuffle in (False, True, jd.Blocks(8, 3), jd.Blocks("auto")):
        stream = ds[5:].stream(19, shuffle=shuffle)
        batches = [next(stream) for _ in range(5)]
        assert sorted(np.concatenate([batch["y"] for batch in batches])) == [*Y[5:]]
        for batch in batches:
            np.testing.assert_array_equal(batch["x"], X[batch["y"]].astype("f4"), strict=True)


@pytest.mark.slow
def test_worker_processes_read_hdf5():
    with closed_hdf5().stream(8, processes=1) as stream:
        batch = next(stream)
    np.testing.assert_array_equal(batch["x"], X[batch["y"]])


@pytest.mark.slow
def test_a_program_ends_cleanly_while_threads_read_hdf5():
    code = (
        "import jaxdata as jd; s = jd.from_hdf5('a.h5').stream(8, shuffle=jd.Blocks(4, 2))"
        "\nfor _ in range(9): next(s)"
    )
    write_hdf5()
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def test_exit_hooks_run_only_after_the_jobs_that_other_jobs_submit():
    code = """
import time
from jaxdata._core.workers.threads import Pool
import atexit
atexit.register(print, "hook")
pool = Pool(1)
pool.submit(lambda: (time.sleep(0.1), pool.submit(lambda: (time.sleep(0.1), print("job")))))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert done.stdout.split() == [b"job", b"hook"]


def test_a_small_array_outlives_the_file_that_was_being_written():
    with h5py.File("a.h5", "w") as file:
        file["y"] = Y
        ds = jd.from_arrays(file)
    assert ds[7] == {"y": 7}


def test_a_state_is_refused_where_other_chunks_would_give_another_order():
    auto = jd.Blocks("auto")
    state = jd.from_arrays({"x": X, "y": Y}).stream(8, shuffle=auto).get_state()
    with pytest.raises(ValueError, match="chunks was"):
        closed_hdf5().stream(8, shuffle=auto).set_state(state)


def test_a_state_of_arrays_in_memory_resumes_on_disk():
    stream = closed_hdf5().stream(8)
    stream.set_state(jd.from_arrays({"x": X, "y": Y}).stream(8).get_state() | {"step": 3})
    assert stream.step == 3


def test_memory_maps_of_different_lengths_pickle_by_reference():
    maps = [each[: 60 + i % 3] for i, each in enumerate(memory_maps("f4"))]
    pickled = pickle.dumps(jd.from_arrays({"x": maps}))
    assert len(pickled) < X.nbytes / 10
    np.testing.assert_array_equal(pickle.loads(pickled)[4]["x"], X[4, :61])


class Counted:
    """An array in chunks of 16 rows that counts the chunks which it decodes."""

    shape, dtype, ndim, chunks, decoded = (4096, 1024), np.dtype("i4"), 2, (16, 1024), 0

    def __getitem__(self, rows):
        self.decoded += len(set(np.arange(4096)[rows] // 16))
        return np.arange(4096, dtype="i4")[rows, None].repeat(1024, 1)


@pytest.fixture
def small_windows(monkeypatch):
    for module in ("jaxdata._core.stream.order", "jaxdata._sources.disk.array"):
        monkeypatch.setattr(f"{module}.WINDOW_BYTES", 1 << 20)


@pytest.mark.parametrize("shuffle", [False, jd.Blocks("auto")])
@pytest.mark.parametrize("start", [0, 40])
def test_an_epoch_decodes_each_chunk_about_once(small_windows, shuffle, start):
    ds = jd.from_arrays({"x": (array := Counted())})[start:]
    assert array.decoded == 1
    stream = ds.stream(8, shuffle=shuffle, threads=0)
    rows = np.concatenate([next(stream)["x"][:, 0] for _ in range(len(ds) // 8)])
    assert sorted(rows) == list(range(start, 4096))
    assert array.decoded < 256 * 1.2
    assert len(set(rows[:64] // 16)) > (8 if shuffle else 0)


def test_a_full_shuffle_holds_a_small_array():
    stream = jd.from_arrays({"x": (array := Counted())}).stream(8, threads=0)
    rows = np.concatenate([next(stream)["x"][:, 0] for _ in range(512)])
    assert sorted(rows) == list(range(4096)) and array.decoded < 2 * 256


def test_a_full_shuffle_of_a_large_array_names_the_faster_way(small_windows):
    stream = jd.from_arrays({"x": Counted()}).stream(8, threads=0)
    with pytest.warns(jd.JaxdataWarning, match=r'Blocks\("auto"\)'):
        for _ in range(disk_array._SCATTERED_READS):
            next(stream)


def test_auto_blocks_are_the_row_groups_of_parquet(small_windows):
    table = pa.table({"n": np.arange(1000), "text": [f"{i:02000}" for i in range(1000)]})
    pq.write_table(table, "a.parquet", row_group_size=50)
    first = next(jd.from_parquet("a.parquet").stream(300, shuffle=jd.Blocks("auto")))["n"]
    assert set(np.bincount(first // 50)) == {0, 50}
    assert (np.diff(first) == 1).mean() < 0.1


@pytest.mark.parametrize("version", [2, 3])
def test_packed_values_are_decoded_by_xarray_and_refused_without_it(version):
    values = np.array([280.5, np.nan, 281.25])
    packed = {"dtype": "int16", "scale_factor": 0.25, "add_offset": 280, "_FillValue": -9}
    masked = {"_FillValue": -9.0}
    data = xr.Dataset(dict.fromkeys(["packed", "masked", "plain"], ("n", values)))
    options = {"zarr_format": version, "consolidated": False}
    data.to_zarr("a.zarr", encoding={"packed": packed, "masked": masked}, **options)
    for column in jd.from_arrays(xr.open_dataset("a.zarr", **options)).to_arrays().values():
        np.testing.assert_array_equal(column, values)
    np.testing.assert_array_equal(jd.from_zarr("a.zarr", fields=["plain"]).column("plain"), values)
    for name in ("packed", "masked"):
        with pytest.raises(jd.DataError, match=f"'{name}'.*_FillValue.*xarray"):
            jd.from_zarr("a.zarr", fields=[name])


def test_text_and_varying_lengths_in_hdf5():
    with h5py.File("a.h5", "w") as file:
        file["meta/name"], file["code"], file["count"] = ["é", "b"], np.array([b"x", b"yz"]), 2
        file.create_dataset("ids", (2,), h5py.vlen_dtype("i4"))[:] = [[1, 2], [3]]
    ds = jd.from_hdf5("a.h5")
    assert ds.spec["ids"] == jd.Field((None,), "int32")
    np.testing.assert_equal(ds[1], {"code": b"yz", "ids": [3], "meta/name": "b"})
    assert ds.column("meta/name").tolist() == ["é", "b"]


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize(("version", "dtype"), [(2, "S2"), (2, "U2"), (3, "T")])
def test_text_in_zarr_is_refused_with_a_call_that_reads_it(version, dtype):
    names = np.array(["a", "bc"], dtype)
    zarr.open_group("a.zarr", zarr_format=version).create_array("name", data=names, fill_value="")
    with pytest.raises(jd.DataError, match=r"'name'.*from_arrays\(zarr.open\(path\)\)"):
        jd.from_zarr("a.zarr")
    ds = jd.from_arrays(zarr.open("a.zarr"))
    assert ds.column("name").tolist() == names.tolist()


def test_arrays_of_unequal_length_are_chosen_by_fields_and_do_not_overlap():
    write_hdf5(**{"train/x": X[:90], "train/y": Y[:90], "test/x": X[90:]})
    with pytest.raises(jd.DataError, match=r"a\.h5, array 'train/x'.*fields=\['test/x'\]"):
        jd.from_hdf5("a.h5")
    train, test = (jd.from_hdf5("a.h5", fields=[name])._view for name in ("train", "test"))
    assert shared_rows(train, test) == 0
    assert shared_rows(train, jd.from_hdf5("a.h5", fields=["train"])[:7]._view) == 7
    with pytest.raises(ValueError, match="same number of rows"):
        jd.from_arrays(h5py.File("a.h5"))


def test_files_of_different_dtypes_are_not_joined():
    with pytest.raises(jd.DataError, match=r"b\.h5, array 'y'.*f8"):
        jd.from_hdf5([write_hdf5(y=Y), write_hdf5("b.h5", y=Y / 2)])


def test_a_virtual_dataset_is_not_read_as_its_fill_value():
    layout = h5py.VirtualLayout((100,), "i8")
    layout[:] = h5py.VirtualSource(write_hdf5(), "y", (100,))
    with h5py.File("v.h5", "w") as file:
        file.create_virtual_dataset("y", layout)
    with pytest.raises(jd.DataError, match="other files"):
        jd.from_hdf5("v.h5")
    np.testing.assert_array_equal(jd.from_arrays(h5py.File("v.h5")).column("y"), Y)


def test_a_damaged_chunk_spoils_only_its_own_rows():
    with h5py.File(write_hdf5(), "r+") as file:
        file["x"].id.write_direct_chunk((32, 0, 0), b"not gzip")
    ds = jd.from_hdf5("a.h5", cache=False)
    np.testing.assert_array_equal(ds[[31, 48]].column("x"), X[[31, 48]])
    with pytest.raises(jd.DataError, match=r"a\.h5, array 'x': it can't be read"):
        ds[33]
    os.truncate("a.h5", 5000)
    with pytest.raises(jd.DataError, match=r"a\.h5.*truncated"):
        jd.from_hdf5("a.h5")


@pytest.mark.parametrize("version", [2, 3])
def test_a_chunk_of_zarr_that_changes_raises_and_is_then_read_afresh(version):
    ds = jd.from_zarr(write_zarr(version=version), cache=False)
    assert next(jd.from_zarr("a.zarr").stream(100, shuffle=False))["x"][40].max() > 0
    zarr.open("a.zarr")["x"][40] = -1
    with pytest.raises(jd.DataError, match="has changed"):
        ds[40]
    assert next(jd.from_zarr("a.zarr").stream(100, shuffle=False))["x"][40].max() == -1


def test_a_kept_cache_sees_one_changed_value_of_an_opened_array():
    array = zarr.open(write_zarr())["x"]
    for value in (-1, -2):
        array[41, 0, 0] = value
        assert jd.from_arrays({"x": array}).cache("kept")[41]["x"][0, 0] == value


def test_a_store_of_one_array_and_a_folder_of_none():
    np.testing.assert_array_equal(jd.from_zarr(write_zarr() + "/y").column("array"), Y)
    with pytest.raises(jd.DataError, match="nowhere.*no array"):
        jd.from_zarr("nowhere")


def test_numpy_files_are_rows_with_the_labels_of_their_folders():
    for i, name in enumerate(["ant/0", "ant/1", "bee/2"]):
        Path("npy", name).parent.mkdir(parents=True, exist_ok=True)
        np.save(f"npy/{name}", np.asfortranarray(X[i, : i + 2]))
        np.savez_compressed(f"{i}.npz", x=X[i], name=name, label=i + 5)
    ds = jd.from_numpy("npy")
    assert ds.spec["array"] == jd.Field((None, 32), "float32")
    assert ds.column("label").tolist() == [0, 0, 1]
    np.testing.assert_array_equal(ds[2]["array"], X[2, :4])
    batch = next(jd.from_numpy("*.npz").stream(3, shuffle=False))
    np.testing.assert_array_equal(batch["x"], X[:3])
    assert (batch["name"][2], batch["label"][2]) == ("bee/2", 7)


def test_a_numpy_file_unlike_the_sampled_ones_is_named():
    for i in range(70):
        np.save(f"{i:02}.npy", np.zeros(3 + (i == 1)))
    with pytest.raises(jd.DataError, match=r"01\.npy: expected float64\[3\].*spec="):
        jd.from_numpy(".")[1]
    assert len(jd.from_numpy(".", spec={"array": jd.Field((None,), "f8")})[1]["array"]) == 4


def test_pickled_objects_are_not_loaded():
    np.save("a.npy", np.array([{"a": 1}]))
    with pytest.raises(jd.DataError, match=r"a\.npy.*pickled"):
        jd.from_numpy("a.npy")


def test_huge_declared_sizes_are_refused_without_allocating():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (4, 1 << 31), "u2", chunks=(1, 1024))
    zarr.create_array("a.zarr", shape=(1 << 32,), chunks=(1 << 32,), dtype="u1")
    with open("a.npy", "wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (1 << 29,)}
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.write("a.npy")
        archive.filelist[0].file_size = 3 << 30
    Path("a.npz").write_bytes(packed.getvalue())
    cases = {"a.h5": jd.from_hdf5, "a.zarr": jd.from_zarr, "a.npz": jd.from_numpy}
    tracemalloc.start()
    try:
        for path, load in cases.items():
            with pytest.raises(jd.DataError, match=f"{path}.* 2 GiB"):
                load(path)
        with pytest.raises(jd.DataError, match=r"a\.npy.*truncated"):
            jd.from_numpy("a.npy")
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("module", "extra"), [("h5py", "hdf5"), ("tensorstore", "zarr")])
def test_a_missing_extra_gives_the_install_command(module, extra, monkeypatch):
    path = {"hdf5": write_hdf5, "zarr": write_zarr}[extra]()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install 'jaxdata\[{extra}\]'"):
        getattr(jd, f"from_{extra}")(path)


def test_arrays_of_other_lengths_are_both_offered_as_fields():
    with pytest.raises(jd.DataError, match=r"fields=\['x'\]"):
        jd.from_hdf5(write_hdf5(classes=Y[:2], x=X))


def test_numpy_files_take_the_options_of_label_tables():
    for i in range(3):
        np.save(f"{i}.npy", X[i])
    Path("table.csv").write_text("id,mass,age\n0,0.5,7\n2,1.5,8\n")
    options = {"columns": ("id", "mass"), "unlabelled": "drop", "label_type": "number"}
    ds = jd.from_numpy(".", labels="table.csv", **options)
    assert [(row["file"], row["label"]) for row in ds] == [("0.npy", 0.5), ("2.npy", 1.5)]


def test_variables_along_different_dimensions_are_not_paired():
    data = xr.Dataset({"rain": (("day", "site"), np.eye(3)), "height": ("site", np.ones(3))})
    with pytest.raises(ValueError, match="different dimensions"):
        jd.from_arrays(data)
    assert len(jd.from_arrays(data.transpose("site", "day"))) == 3


def test_a_masked_dask_array_is_refused():
    import dask.array

    masked = dask.array.ma.masked_less(dask.array.arange(6, chunks=2), 2)
    with pytest.raises(ValueError, match="'x' is masked"):
        jd.from_arrays({"x": masked})
    filled = jd.from_arrays({"x": dask.array.ma.filled(masked, -1)})
    assert filled.column("x").tolist() == [-1, -1, 2, 3, 4, 5]
