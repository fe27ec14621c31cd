"""The commands on sounds, videos and arrays on disk."""

import json
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from numpy.testing import assert_array_equal
from PIL import Image

import jaxdata as jd
from tests.media.files import frames_of, samples_of, truncate, write_sound, write_video

pytestmark = pytest.mark.slow

BENCH = ("--seconds", 0.05, "--batch-size", 2, "--no-cache")


def test_a_folder_of_sounds_is_inspected_converted_and_timed(cli):
    paths = [write_sound(f"d/{'ab'[i // 2]}/{i}.wav", 900 + i) for i in range(4)]
    Image.new("RGB", (8, 8)).save("d/a/cover.jpg")
    report = cli.json("inspect", "d")
    assert (report["format"], report["rows"], report["damaged"]) == ("audio", 4, [])
    cli("convert", "d", "out/d")
    assert_array_equal(jd.from_tfrecords("out")[3]["audio"], samples_of(paths[3]))
    assert cli.json("bench", "d", "--sample-rate", 8000, *BENCH)["decoded_bytes"] < 8000
    assert cli.json("inspect", paths[0])["rows"] == 1
    truncate(paths[1])
    assert "1.wav: " in cli("inspect", "d", status=1)
    write_sound("d/b/slow.wav", rate=8000)
    assert "--sample-rate 16000" in cli.error("inspect", "d")


def test_a_folder_of_videos_is_inspected_converted_and_timed(cli):
    paths = [write_video(f"d/{i}.mp4", 3 + i) for i in range(2)]
    assert cli.json("inspect", "d", "--grid", "grid.png")["format"] == "videos"
    cli("convert", "d", "out/d")
    assert_array_equal(jd.from_tfrecords("out")[1]["video"], frames_of(paths[1]))
    assert cli.json("bench", "d", "--fps", 10, *BENCH)["examples_per_second"] > 0
    assert jd.statistics(jd.from_videos("d")).rows == 2


def test_a_video_among_photographs_leaves_them_a_folder_of_images(cli, make_photos):
    write_video(make_photos() / "red" / "holiday.mp4", 1)
    assert cli.json("inspect", "photos")["format"] == "images"


def test_a_sample_rate_decodes_a_column_and_is_refused_elsewhere(cli):
    pq.write_table(pa.table({"clip": [write_sound("a.wav").read_bytes()]}), "a.parquet")
    assert "audio at 8000 Hz" in cli("inspect", "a.parquet", "--sample-rate", 8000)
    Path("a.csv").write_text("n,m\n1,2\n")
    assert "--sample-rate is for other formats" in cli.error("inspect", "a.csv", "--sample-rate", 8)


X = np.arange(24.0).reshape(4, 3, 2)


def hdf5():
    with h5py.File("a.h5", "w") as file:
        file["x"] = X
    return "hdf5", "x", X, ["a.h5"]


def zarr_group():
    zarr.open_group("a.zarr", mode="w").create_array("x", data=X)
    return "zarr", "x", X, ["a.zarr"]


def npy_files():
    Path("d").mkdir()
    for i, row in enumerate(X):
        np.save(f"d/{i}.npy", row)
    return "numpy", "array", X, ["d"]


def npz_files_with_labels():
    Path("d").mkdir()
    for i, row in enumerate(X):
        np.savez(f"d/{i}.npz", x=row)
    Path("d/labels.csv").write_text("file,label\n0.npz,a\n1.npz,b\n2.npz,a\n3.npz,b\n")
    return "numpy", "label", [0, 1, 0, 1], ["d"]


def npy_tokens():
    Path("d").mkdir()
    for i in range(4):
        np.save(f"d/{i}.npy", np.array([i, 9], "uint16"))
    return "tokens", "tokens", [[i, 9] for i in range(4)], ["d"]


def pictures(folder, mode):
    Path(folder).mkdir()
    for i in range(4):
        Image.new(mode, (8, 4), i).save(f"{folder}/{i}.png")


def masks():
    pictures("d", "RGB")
    pictures("m", "L")
    return "images", "mask", [np.full((4, 8, 1), i) for i in range(4)], ["d", "--masks", "m"]


def coco():
    pictures("d", "RGB")
    box = {"bbox": [0, 0, 4, 2], "category_id": 1, "segmentation": [[0, 0, 4, 0, 4, 2, 0, 2]]}
    notes = {
        "images": [{"id": i, "file_name": f"{i}.png", "height": 4, "width": 8} for i in range(4)],
        "annotations": [{"id": i, "image_id": i, **box} for i in range(4)],
        "categories": [{"id": 1, "name": "dot"}],
    }
    Path("a.json").write_text(json.dumps(notes))
    flags = ["a.json", "--images", "d", "--masks", "yes"]
    return "coco", "boxes", [[[0, 0, 0.5, 0.5]]] * 4, flags


@pytest.mark.parametrize(
    "make", [hdf5, zarr_group, npy_files, npz_files_with_labels, npy_tokens, masks, coco]
)
def test_arrays_and_annotations_are_inspected_converted_and_timed(cli, make):
    format, field, expected, (source, *flags) = make()
    report = cli.json("inspect", source, *flags)
    assert (report["format"], report["rows"]) == (format, 4) and field in report["fields"]
    cli("convert", source, "out/d", *flags)
    assert_array_equal(list(jd.from_tfrecords("out").column(field)), expected)
    assert cli.json("bench", source, *flags, *BENCH)["examples_per_second"] > 0


def test_the_grid_of_a_folder_of_sounds_is_drawn(cli):
    write_sound("d/0.wav", 800)
    assert cli.json("inspect", "d", "--grid", "grid.png")["grid"] == "grid.png"
    assert Path("grid.png").read_bytes().startswith(b"\x89PNG")


def test_the_advice_for_unreadable_photographs_can_be_typed(cli, make_photos):
    (make_photos() / "red" / "phone.heic").touch()
    advice = cli.error("inspect", "photos").partition("or pass ")[2].partition(" to leave")[0]
    assert cli.json("inspect", "photos", *advice.split())["rows"] == 20


def test_a_damaged_test_photograph_is_named_before_training(cli, make_photos, monkeypatch):
    make_photos()
    for name in "red", "green":
        Path("held", name).mkdir(parents=True)
        Image.new("RGB", (16, 12), name).save(f"held/{name}/{name}.png")
    Path("held/red/red.png").write_bytes(Path("held/red/red.png").read_bytes()[:50])
    monkeypatch.setattr(jd, "fit", lambda *_, **__: pytest.fail("It trained."))
    assert "red.png" in cli.error("train", "photos", "--test", "held", "--quiet")
