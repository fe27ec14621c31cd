import struct
from pathlib import Path

import av
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxdata as jd
from jaxdata._media.frames import Video
from tests.media.files import frames_of, part_of, truncate, write_sound, write_video

UNEVEN = np.cumsum([0, *[20, 20, 200, 40, 120] * 8]).tolist()
KINDS = {
    "h264.mp4": {},
    "open-gop.mp4": {"x264-params": "open-gop=1:b-adapt=0"},
    "refresh.mp4": {"x264-params": "intra-refresh=1"},
    "uneven.mp4": {"times": UNEVEN},
    "uneven.mkv": {"times": UNEVEN},
    "trimmed.mp4": {"times": list(range(-200, 1400, 40))},
    "late.mp4": {"times": list(range(5000, 6600, 40))},
    "talk.mp4": {},
    "talk.mkv": {},
    "ten-bit.mp4": {"pixel_format": "yuv420p10le"},
    "fragments.mp4": {"layout": {"movflags": "frag_keyframe+empty_moov"}},
    "live.mkv": {"layout": {"live": "1"}},
    "hevc.mov": {"codec": "libx265", "x265-params": "log-level=none:pools=none"},
    "vp9.webm": {"codec": "libvpx-vp9", "cpu-used": "8"},
    "vp8.webm": {"codec": "libvpx"},
    "mpeg4.mp4": {"codec": "mpeg4", "bf": "2"},
    "mpeg4.avi": {"codec": "mpeg4", "bf": "2"},
    "h264.avi": {},
    "h264.mts": {},
    "h264.flv": {},
    "mpeg2.mpg": {"codec": "mpeg2video", "bf": "2"},
    "wmv2.wmv": {"codec": "wmv2"},
}


@pytest.mark.parametrize("name", KINDS)
def test_each_clip_equals_decoding_from_the_start(name):
    expected = frames_of(write_video(name, **KINDS[name]))
    ds = jd.from_videos(name, cache=False)
    assert ds.spec["video"] == jd.Field((None, 48, 64, 3), "uint8", kind="video")
    assert_array_equal(ds[0]["video"], expected, strict=True)
    for start in range(len(expected) - 2):
        part = slice(start, start + 3)
        assert_array_equal(part_of(ds, "video", part), expected[part])
    start = (len(expected) - 10) // 2
    assert_array_equal(ds.map(jd.video.center_clip(4, 3))[0]["video"], expected[start::3][:4])


@pytest.mark.parametrize("name", ["a.mov", "a.mkv"])
def test_a_file_larger_than_ffmpegs_buffer_is_sought_in(name):
    path = write_video(name, 30, size=(120, 160), qp="1", preset="ultrafast")
    assert path.stat().st_size > 100_000
    assert_array_equal(
        part_of(jd.from_videos(path), "video", slice(25, 28)), frames_of(path)[25:28]
    )


def test_a_clip_reads_from_its_keyframe_and_lengths_decode_nothing(monkeypatch):
    ds = jd.from_videos(write_video("a.mp4", 240), cache=False).map(jd.video.center_clip(4))
    whole, seen, seek = jd.from_videos("a.mp4", cache=False), [], jd._media.frames._seek
    monkeypatch.setattr(
        "jaxdata._media.frames._seek", lambda *args: (seen.append(f) or f for f in seek(*args))
    )
    ds[0]
    assert 4 <= len(seen) <= 16
    monkeypatch.delattr(Video, "_frames")
    assert whole._view.source.lengths(np.array([0]), ["video"])["video"].tolist() == [240]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_a_phone_video_is_upright(degrees, mirrored):
    stored = frames_of(write_video("a.mp4", 5, turn=(degrees, mirrored)))
    expected = np.rot90(stored, degrees // 90, (1, 2))[:, :, :: -1 if mirrored else 1]
    ds = jd.from_videos("a.mp4")
    assert ds.spec["video"].shape[1:] == expected.shape[1:]
    assert_array_equal(ds[0]["video"], expected)


def test_fps_gives_the_frame_that_is_on_screen():
    stored = frames_of(write_video("a.mp4", times=[0, 100, 150, 500, 600]))
    ds = jd.from_videos("a.mp4", fps=10, cache=False)
    assert_array_equal(ds[0]["video"], stored[[0, 1, 2, 2, 2, 3, 4]])
    assert_array_equal(part_of(ds, "video", slice(3, 6)), stored[[2, 2, 3]])
    even = frames_of(write_video("b.mkv"))
    assert_array_equal(jd.from_videos("b.mkv", fps=25)[0]["video"], even)


def test_clips_chain_with_crops_whatever_the_sizes_and_the_cache():
    short = frames_of(write_video("d/run/a.mp4", 3))
    write_video("d/walk/b.mp4", size=(64, 96))
    ds = jd.from_videos("d", cache=False)
    assert (ds.spec["video"].shape, ds.spec["label"].names) == (
        (None, None, None, 3),
        ("run", "walk"),
    )
    centred = ds.map(jd.images.chain(jd.video.center_clip(5), jd.images.center_crop(48)))
    assert_array_equal(centred[0]["video"], short[[0, 1, 2, 2, 2], :, 8:56])
    both = jd.images.chain(jd.video.random_clip(4, 2), jd.images.random_resized_crop(16))
    batch = ds.stream(2, transform=both).at(3)
    assert batch["video"].shape == (2, 4, 16, 16, 3)
    np.testing.assert_equal(batch, jd.from_videos("d", cache=True).stream(2, transform=both).at(3))
    resized = jd.from_videos("d", image_size=(24, 32))
    assert_array_equal(resized[0]["video"], ds.map(jd.images.resize((24, 32)))[0]["video"])


def test_a_video_of_another_size_than_the_sample_is_named():
    for i in range(12):
        write_video(f"d/{i:02}.mp4", 1, size=(32, 32) if i == 2 else (48, 64))
    with pytest.raises(jd.DataError, match=r"02\.mp4.*32, 32.*image_size="):
        list(jd.from_videos("d").batches(4))


def test_the_masks_of_frames_are_cut_with_them():
    video = np.arange(10, dtype=np.uint8).reshape(10, 1, 1, 1).repeat(3, 3)
    spec = {
        "video": jd.Field((None, 1, 1, 3), "uint8", kind="video"),
        "mask": jd.Field((None, 1, 1, 1), "uint8", kind="mask"),
    }
    rows = jd.from_arrays({"n": [0]}).map(
        lambda _: {"video": video, "mask": video[..., :1]}, spec=spec
    )
    assert rows.map(jd.video.center_clip(2))[0]["mask"].ravel().tolist() == [4, 5]


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv", "a.avi"])
def test_a_truncated_video_is_named(name):
    truncate(write_video(name, 100))
    with pytest.raises(jd.DataError, match=f"{name}: it can't be read"):
        jd.from_videos(name).map(jd.video.center_clip(2))


def test_a_damaged_frame_is_not_concealed():
    data = bytearray(write_video("a.mp4", size=(96, 128)).read_bytes())
    with av.open("a.mp4") as file:
        packet = list(file.demux())[12]
    data[packet.pos + 100 : packet.pos + packet.size] = bytes(packet.size - 100)
    Path("a.mp4").write_bytes(data)
    with pytest.raises(jd.DataError, match=r"a\.mp4: it can't be read"):
        jd.from_videos("a.mp4")[0]


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile real.mts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nreal.mts\n#EXT-X-ENDLIST\n",
        "",
    ],
)
def test_a_playlist_does_not_open_the_files_that_it_names(text):
    write_video("real.mts", 5)
    Path("list.mp4").write_text(text)
    with pytest.raises(jd.DataError, match=r"list\.mp4: it can't be read"):
        jd.from_videos("list.mp4")[0]


def test_a_file_without_pictures_is_named():
    write_sound("a.ogg").rename("a.ogv")
    with pytest.raises(jd.DataError, match=r"a\.ogv.*no frames"):
        jd.from_videos("a.ogv")[0]


@pytest.mark.parametrize(
    ("side", "problem"), [(8000, "limit of 2 GiB"), (16000, "2\\*\\*26 pixels")]
)
def test_sizes_past_the_limits_are_refused(side, problem):
    data = write_video("a.mov", 20, "mjpeg", strict="unofficial", color_range="pc").read_bytes()
    data = data.replace(struct.pack(">2H", 48, 64), struct.pack(">2H", side, side))
    Path("a.mov").write_bytes(
        data.replace(struct.pack(">2H", 64, 48), struct.pack(">2H", side, side))
    )
    with pytest.raises(jd.DataError, match=problem):
        jd.from_videos("a.mov")[0]
