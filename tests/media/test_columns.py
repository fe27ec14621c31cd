"""Sounds and videos in Parquet, Hugging Face and tar data."""

import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import jaxdata as jd
from tests.media.files import frames_of, part_of, samples_of, write_sound, write_video

SOUND = jd.Field((None,), "float32", kind="audio")
VIDEO = jd.Field((None, None, None, 3), "uint8", kind="video")


def parquet(name, paths):
    pq.write_table(pa.table({name: [path.read_bytes() for path in paths]}), "a.parquet")
    return lambda **read: jd.from_parquet("a.parquet", **read)


def structs(name, paths):
    files = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    pq.write_table(pa.table({name: files}), "a.parquet")
    return lambda **read: jd.from_parquet("a.parquet", **read)


def huggingface(name, paths):
    import datasets

    feature = datasets.Video() if name == "mp4" else datasets.Audio()
    rows = datasets.Dataset.from_dict({name: [str(path) for path in paths]})
    return lambda **read: jd.from_huggingface(rows.cast_column(name, feature), **read)


def tar(name, paths):
    with tarfile.open("a.tar", "w") as archive:
        for path in paths:
            archive.add(path)
    return lambda **read: jd.from_webdataset("a.tar", **read)


@pytest.fixture(params=[parquet, structs, pytest.param(huggingface, marks=pytest.mark.slow), tar])
def store(request):
    return request.param


def test_sounds_stay_bytes_unless_asked_for(store):
    paths = [write_sound(f"{i}.flac", 9000 + i, seed=i) for i in range(3)]
    load = store("flac", paths)
    assert paths[1].read_bytes() in load()[1].values()
    for ds in (load(sample_rate=16000), load(spec={"flac": SOUND}, cache=False)):
        assert repr(ds.spec["flac"]) == "float32[?] audio at 16000 Hz"
        assert_array_equal(ds[2]["flac"], samples_of(paths[2]))
        assert_array_equal(part_of(ds, "flac", slice(50, 90)), samples_of(paths[0])[50:90])
        assert ds.stream(3, transform=jd.audio.random_crop(100)).at(0)["flac"].shape == (3, 100)
    assert_array_equal(
        load(sample_rate=8000)[0]["flac"], jd.from_audio(paths, sample_rate=8000)[0]["audio"]
    )


def test_faults_name_the_row(store):
    paths = [write_sound("0.wav"), write_sound("1.wav", rate=8000), Path("2.wav")]
    paths[2].write_bytes(b"RIFF")
    load = store("wav", paths)
    with pytest.raises(jd.DataError, match=r"1.*8000 Hz.*sample_rate="):
        load(spec={"wav": SOUND})
    with pytest.raises(jd.DataError, match=r"2.*'wav'.*can't be read"):
        load(sample_rate=8000)[2]
    with pytest.raises(ValueError, match="A sound is float32"):
        load(spec={"wav": jd.Field((None,), "int16", kind="audio")})


def test_videos_stay_bytes_unless_asked_for(store):
    expected = frames_of(path := write_video("0.mp4", 20))
    load = store("mp4", [path])
    assert path.read_bytes() in load()[0].values()
    ds = load(spec={"mp4": VIDEO})
    assert ds.spec["mp4"].shape == (None, 48, 64, 3)
    assert_array_equal(ds.map(jd.video.center_clip(4))[0]["mp4"], expected[8:12])
    assert load(spec={"mp4": VIDEO}, image_size=8)[0]["mp4"].shape == (20, 8, 8, 3)


def test_a_rate_that_would_do_nothing_raises():
    pq.write_table(pa.table({"audio": [np.zeros(5)]}), "a.parquet")
    with pytest.raises(ValueError, match="Leave sample_rate= out"):
        jd.from_parquet("a.parquet", sample_rate=16000)
