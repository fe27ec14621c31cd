import numpy as np
import pytest

import jaxdata as jd
from tests.media.files import write_sound, write_video


def drawn(figure):
    return np.stack([axes.images[0].get_array() for axes in figure.axes])


def titles(figure):
    return [axes.get_title() for axes in figure.axes]


def test_a_dataset_shows_its_first_pictures_under_their_literal_class_names(pets):
    figure = jd.show_examples(pets, rows=2, cols=2)
    figure.canvas.draw()
    np.testing.assert_array_equal(drawn(figure), pets.column("image")[:4])
    assert titles(figure) == ["cat", r"$\nope{$", "<b>dog</b>", "cat"]


@pytest.mark.parametrize("transform", [None, lambda row, rng: {**row, "image": ~row["image"]}])
def test_a_stream_shows_its_next_batch_and_does_not_move(pets, transform):
    stream = pets.stream(4, seed=3, shard=(1, 2), transform=transform)
    next(stream)
    figure = jd.show_examples(stream)
    assert stream.step == 1
    np.testing.assert_array_equal(drawn(figure), next(stream)["image"])


@pytest.mark.slow
@pytest.mark.parametrize("scale", [lambda x: x / 255, lambda x: x / 127.5 - 1, lambda x: x * 257.0])
def test_a_preprocessed_batch_looks_like_the_raw_one(pets, scale):
    images = pets.column("image")
    batch = {"X": scale(images), "y": np.eye(3)[pets.column("label")]}
    figure = jd.show_examples(batch, names=["a", "b", "c"])
    np.testing.assert_array_equal(drawn(figure), images)
    assert titles(figure)[:3] == ["a", "b", "c"]


def test_a_bfloat16_batch_on_the_device_shows(pets):
    from jaxdata import preprocess as pp

    batch = pp.dequantize("image", dtype="bfloat16")(pets.to_arrays())
    np.testing.assert_allclose(drawn(jd.show_examples(batch)), pets.column("image"), atol=1)


def test_binarized_grey_pictures_are_black_and_white():
    figure = jd.show_examples({"image": np.eye(4, dtype=np.uint8)[None]})
    np.testing.assert_array_equal(drawn(figure)[0, ..., 1], 255 * np.eye(4))


def test_padding_rows_are_left_out(pets):
    assert len(jd.show_examples(list(pets.batches(5, "pad"))[-1]).axes) == 2


@pytest.mark.parametrize(
    ("layout", "box"),
    [
        (None, [0.1, 0.25, 0.6, 0.5]),
        ("REL_XYXY", [0.25, 0.1, 0.5, 0.6]),
        ("XYXY", [10, 2, 20, 12]),
        ("YXYX", [2, 10, 12, 20]),
        ("XYWH", [10, 2, 10, 10]),
    ],
)
def test_boxes_land_on_their_pixels_with_their_own_class(layout, box):
    class Source:
        spec = {
            "image": jd.Field((20, 40, 3), np.uint8, kind="image"),
            "objects/bbox": jd.Field((None, 4), float, kind="box", box_format=layout),
            "objects/label": jd.Field((None,), int, names=["cat", "$5$"]),
        }

        def __len__(self):
            return 1

        def read(self, rows, fields):
            values = [np.zeros((20, 40, 3), np.uint8), [[0] * 4, box], [-1, 1]]
            return {name: [value] for name, value in zip(self.spec, values, strict=True)}

    (axes,) = jd.show_examples(jd.Dataset(Source())).axes
    (patch,) = axes.patches
    assert patch.get_bbox().bounds == pytest.approx((9.5, 1.5, 10, 10))
    assert [(t.get_text(), t.get_parse_math()) for t in axes.texts] == [("$5$", False)]


def test_wrong_calls_say_what_to_do(pets):
    with pytest.raises(ValueError, match="no picture.*as_dataframe"):
        jd.show_examples(pets.select("label"))
    with pytest.raises(ValueError, match="Did you mean 'image'"):
        jd.show_examples(pets, image="imag")
    with pytest.raises(ValueError, match="For one example"):
        jd.show_examples(pets[0])
    with pytest.raises(ValueError, match="no rows"):
        jd.show_examples(pets[:0])
    with pytest.raises(TypeError, match="Dataset, a Stream or one batch"):
        jd.show_examples([1, 2])


def test_a_mask_tints_its_picture_and_each_of_a_stack_has_its_own_colour():
    image, masks = np.zeros((1, 6, 8, 3), np.uint8), np.zeros((1, 2, 6, 8, 1), np.uint8)
    masks[0, 0, :2], masks[0, 1, 4:] = 1, 1
    ids = masks[:, 0] + 2 * masks[:, 1]
    for beside in ({"masks": masks}, {"mask": ids}):
        figure = jd.show_examples({"image": image, **beside})
        figure.canvas.draw()
        (axes,), screen = figure.axes, np.asarray(figure.canvas.buffer_rgba())[::-1, :, :3]
        places = axes.transData.transform([(3, 0.5), (3, 2.5), (3, 4.5)]).astype(int)
        first, between, second = (screen[y, x].tolist() for x, y in places)
        assert between == [0, 0, 0] != first != second != between


def test_a_sound_is_its_waveform_by_the_second(tmp_path):
    write_sound(tmp_path / "a.wav", 4000, 8000)
    sounds = jd.from_audio(tmp_path)
    (line,) = jd.show_examples(sounds).axes[0].lines
    np.testing.assert_array_equal(line.get_xydata().T, [np.arange(4000) / 8000, sounds[0]["audio"]])


def test_a_video_shows_four_frames_from_its_first_to_its_last(tmp_path):
    write_video(tmp_path / "a.mp4", count=10)
    videos = jd.from_videos(tmp_path)
    tiles = drawn(jd.show_examples(videos)).reshape(2, 48, 2, 64, 3).swapaxes(1, 2)
    np.testing.assert_array_equal(tiles.reshape(4, 48, 64, 3), videos[0]["video"][::3])
    assert "<img" in videos._repr_html_()


def test_a_batch_of_clips_is_drawn_as_its_dataset_is():
    clips = np.random.default_rng(0).integers(0, 256, (1, 4, 6, 8, 3), np.uint8)
    tiles = drawn(jd.show_examples({"video": clips})).reshape(2, 6, 2, 8, 3).swapaxes(1, 2)
    np.testing.assert_array_equal(tiles.reshape(4, 6, 8, 3), clips[0])


def test_names_go_to_the_objects_of_a_batch_and_not_to_its_ids():
    batch = {"image": np.zeros((1, 8, 8, 3), np.uint8), "id": [0], "labels": [[1]]}
    batch["boxes"] = np.float32([[[0, 0, 1, 1]]])
    (axes,) = jd.show_examples(batch, names=["cat", "dog"]).axes
    assert [axes.get_title(), axes.texts[0].get_text()] == ["dog", "dog"]
