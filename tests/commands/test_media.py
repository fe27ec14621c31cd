"""The commands on sounds, videos and arrays on disk."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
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
