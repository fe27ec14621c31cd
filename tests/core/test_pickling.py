import pickle
import shutil

import joblib
import numpy as np
import pytest

import jaxdata as jd
from tests.released import kinds


@pytest.fixture(scope="module")
def streams(tmp_path_factory):
    found = kinds.streams(tmp_path_factory.mktemp("kept"))
    for stream in found.values():
        next(stream)  # opens files, caches and threads
    return found


def summary(stream):
    return stream.get_state(), kinds.digest(stream.at(stream.step)), kinds.digest(stream.at(99))


def test_every_kind_of_stream_pickles_at_its_step(streams):
    for name, stream in streams.items():
        copy = pickle.loads(pickle.dumps(stream))
        assert summary(copy) == summary(stream), name
        assert kinds.digest(next(copy)) == kinds.digest(stream.at(1)), name


@pytest.mark.slow
def test_every_kind_of_stream_gives_the_same_batches_in_joblib_workers(streams):
    found = joblib.Parallel(2)(joblib.delayed(summary)(stream) for stream in streams.values())
    assert found == [summary(stream) for stream in streams.values()]


@pytest.mark.slow
def test_every_kind_of_dataset_gives_the_same_rows_in_grain_workers(tmp_path):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    datasets = [dataset[:3] for dataset in kinds.datasets(tmp_path).values()]
    rows = grain.MapDataset.concatenate([grain.MapDataset.source(ds) for ds in datasets])
    options = grain.multiprocessing.MultiprocessingOptions(num_workers=1)
    found = list(rows.to_iter_dataset().mp_prefetch(options))
    np.testing.assert_equal(found, [row for dataset in datasets for row in dataset])


def test_a_pickle_keeps_its_fingerprint_before_anything_was_read(tmp_path):
    for name, dataset in kinds.datasets(tmp_path).items():
        copy = pickle.loads(pickle.dumps(dataset))
        assert copy[1:].stream(2).get_state() == dataset[1:].stream(2).get_state(), name


def test_files_and_kept_caches_go_by_reference(tmp_path):
    values = np.random.default_rng(0).random((2000, 100))
    np.save(tmp_path / "values.npy", values)
    mapped = np.load(tmp_path / "values.npy", mmap_mode="r")
    records = jd.from_tfrecords(jd.write_tfrecords(jd.from_arrays({"x": values}), tmp_path / "r"))
    next(records.stream(4))
    for dataset, expected in [
        (jd.from_arrays({"x": mapped[::-2, 3:]}), values[::-2, 3:]),
        (jd.from_arrays({"x": values}).map(lambda e: {"x": -e["x"]}).cache(tmp_path), -values),
        (records, values),
    ]:
        for _ in range(2):
            pickled = pickle.dumps(dataset)
            assert len(pickled) < 10_000
            dataset = pickle.loads(pickled)
        np.testing.assert_array_equal(dataset.column("x"), expected)


def test_temporary_caches_and_edited_maps_go_by_value(tmp_path):
    pickled = pickle.dumps(jd.from_generator({"x": np.arange(i)} for i in range(5)))
    assert pickle.loads(pickled)[4]["x"].tolist() == [0, 1, 2, 3]
    np.save(tmp_path / "values.npy", np.zeros(100))
    edited = np.load(tmp_path / "values.npy", mmap_mode="c")
    edited[50] = 1
    assert pickle.loads(pickle.dumps(jd.from_arrays({"x": edited})))[50] == {"x": 1}


def test_a_pickle_of_files_that_have_gone_or_changed_says_so(tmp_path):
    np.save(path := tmp_path / "values.npy", np.arange(50))
    mapped = jd.from_arrays({"x": np.load(path, mmap_mode="r")})
    pickles = pickle.dumps(mapped), pickle.dumps(mapped.cache(tmp_path / "kept"))
    path.unlink()
    np.save(path, -np.arange(50))
    shutil.rmtree(tmp_path / "kept")
    for pickled, named in zip(pickles, ("values.npy", "kept"), strict=True):
        with pytest.raises(jd.DataError, match=named):
            pickle.loads(pickled)


def test_edits_to_a_copy_on_write_map_reach_joblib_workers(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(4))
    x = np.load(tmp_path / "x.npy", mmap_mode="c")
    x[:] = 7
    ds = jd.from_arrays({"x": x})
    [found] = joblib.Parallel(2)([joblib.delayed(jd.Dataset.to_arrays)(ds)])
    assert found["x"].tolist() == [7] * 4
