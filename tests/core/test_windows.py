import pickle

import numpy as np
import pytest

import jaxdata as jd
from jaxdata._images.codec import encode_png


def episodes(lengths):
    steps = {
        "t": [np.arange(n) + 100 * e for e, n in enumerate(lengths)],
        "seen": [np.full((n, 2), e, "f4") for e, n in enumerate(lengths)],
    }
    spec = {"steps/t": jd.Field((None,), int), "steps/seen": jd.Field((None, 2), "f4")}
    rows = (
        {"steps": {k: v[e] for k, v in steps.items()}, "name": f"e{e}"} for e in range(len(lengths))
    )
    return jd.from_generator(rows, spec=spec)


def test_explode_gives_a_row_for_each_item():
    steps = episodes([2, 0, 3])[::-1].explode("steps")
    found = {name: column.tolist() for name, column in steps.to_arrays().items()}
    assert found == {
        "steps/t": [200, 201, 202, 0, 1],
        "steps/seen": [[2, 2]] * 3 + [[0, 0]] * 2,
        "name": ["e2"] * 3 + ["e0"] * 2,
        "steps_parent": [0, 0, 0, 2, 2],
        "steps_index": [0, 1, 2, 0, 1],
    }
    assert steps[[4, 4, 0, 1]].column("steps/t").tolist() == [1, 1, 200, 201]


def test_explode_names_a_row_whose_sequences_differ_in_length():
    ds = jd.from_arrays({"s": {"a": [[1], [1, 2]], "b": [[1], [1, 2, 3]]}})
    with pytest.raises(jd.DataError, match="row 1: 's/a' has 2 items but 's/b' has 3"):
        ds.explode("s")


ROUTES = {
    "exploded": lambda steps: (steps, None),
    "selected": lambda steps: (steps.select("steps/t"), None),
    "mapped": lambda steps: (steps.map(lambda e: {"steps/t": e["steps/t"]}), None),
    "pickled": lambda steps: (pickle.loads(pickle.dumps(steps.map(lambda e: e).cache())), None),
    "by": lambda steps: (jd.from_arrays(steps.to_arrays()), "name"),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("seed", range(6))
def test_no_window_crosses_an_episode(seed, route):
    rng = np.random.default_rng(seed)
    lengths, stride = [*rng.integers(0, 12, 8), 12], int(rng.integers(1, 4))
    offsets, edge = rng.integers(-4, 5, rng.integers(1, 5)).tolist(), ["drop", "repeat"][seed % 2]
    steps, by = ROUTES[route](episodes(lengths).explode("steps"))
    found = steps.windows({"w": ("steps/t", offsets)}, by, edge, stride).to_arrays()
    expected = []
    for e, n in enumerate(lengths):
        own = [t for t in range(n) if edge == "repeat" or all(0 <= t + o < n for o in offsets)]
        for t in own[::stride]:
            window = [100 * e + min(max(t + o, 0), n - 1) for o in offsets]
            expected.append((100 * e + t, window, [0 <= t + o < n for o in offsets]))
    masks = found.get("w_mask", np.ones(found["w"].shape, bool)).tolist()
    assert list(zip(found["steps/t"].tolist(), found["w"].tolist(), masks, strict=True)) == expected


def test_windows_of_joined_or_filtered_episodes_stay_apart():
    steps = episodes([4]).explode("steps")
    assert (
        jd.concat([steps, steps]).windows({"steps": range(4)}).column("steps/t").tolist()
        == [[0, 1, 2, 3]] * 2
    )
    odd = episodes([4, 4]).explode("steps")[1::2]
    assert odd.windows({"steps/t": [0, 1]}).column("steps/t").tolist() == [[1, 3], [101, 103]]


def test_a_forecast_equals_numpys_sliding_windows():
    temp = np.random.default_rng(0).random(60)
    ds = jd.from_arrays({"temp": temp}).windows({"X": ("temp", range(-24, 0)), "y": ("temp", 0)})
    expected = np.lib.stride_tricks.sliding_window_view(temp, 25)
    np.testing.assert_array_equal(ds.column("X"), expected[:, :24])
    np.testing.assert_array_equal(ds.column("y"), expected[:, 24])
    assert (ds.spec["X"].shape, ds.spec["y"].shape) == ((24,), ())


def test_crops_of_long_audio():
    clips = jd.from_arrays({"audio": [np.arange(n, dtype="i2") for n in (30_000, 9_000)]})
    crops = clips.explode("audio").windows({"audio": range(8000)}, stride=8000).column("audio")
    np.testing.assert_array_equal(crops, np.array([[0], [8000], [16000], [0]]) + np.arange(8000))


def test_windows_of_text_and_of_ragged_values():
    ds = jd.from_arrays({"word": ["a", "b", "c"], "ids": [[1], [2, 3], []]})
    first = ds.windows({"word": range(2), "ids": range(2)})[0]
    assert (first["word"].tolist(), [v.tolist() for v in first["ids"]]) == (
        ["a", "b"],
        [[1], [2, 3]],
    )


SERIES = jd.from_arrays({"v": np.arange(6), "site": list("aabbaa")})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: SERIES.windows({"v": range(2)}, "site"),
            jd.DataError,
            "row 4: site = 'a' comes again",
        ),
        (
            lambda: SERIES[:4].windows({"v": range(3)}, "site"),
            ValueError,
            "longer than every.*row 0",
        ),
        (lambda: SERIES[[2, 0, 1]].windows({"v": 1}), ValueError, "shuffled"),
        (lambda: SERIES[::-1].map(lambda e: e).windows({"v": 1}), ValueError, "shuffled"),
        (lambda: SERIES.windows({"v": 0.5}), TypeError, "whole numbers"),
        (lambda: SERIES.windows({"site": ("v", 1)}), ValueError, "overwrite"),
        (lambda: SERIES.explode("v"), ValueError, "needs sequences"),
    ],
)
def test_wrong_calls_say_what_to_do(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_order_of_the_users_own_can_be_confirmed():
    assert jd.concat([SERIES[[2, 0, 1]]]).windows({"v": 1}).column("v").tolist() == [0, 1]


@pytest.mark.parametrize("image_size", [None, 4])
def test_a_window_of_records_decodes_only_its_own_frames(tmp_path, image_size):
    frames = np.random.default_rng(0).integers(0, 256, (9, 6, 8, 3), np.uint8)
    files = [encode_png(frame) for frame in frames]
    files[8] = files[8][:-20]
    steps = {"image": [files[:5], files[5:]], "t": [range(5), range(5, 9)]}
    paths = jd.write_tfrecords(jd.from_arrays({"steps": steps}), tmp_path / "e")
    spec = {"steps/image": jd.Field((None, 6, 8, 3), "uint8", kind="image")}
    ds = jd.from_tfrecords(paths, spec=spec, image_size=image_size, cache=False)
    windows = ds.explode("steps").windows({"steps": range(3)})
    if image_size:
        frames = jd.images.resize(image_size)({"image": frames})["image"]
    batch = windows[[3, 0, 2]].to_arrays()
    assert batch["steps/t"].tolist() == [[5, 6, 7], [0, 1, 2], [2, 3, 4]]
    np.testing.assert_array_equal(batch["steps/image"], frames[batch["steps/t"]])
    with pytest.raises(jd.DataError, match=r"record 1 .*'steps/image'"):
        windows[4]


@pytest.mark.parametrize("size", [(6, 8), (None, None)])
def test_a_clip_of_records_decodes_only_its_own_frames(tmp_path, size):
    frames = np.random.default_rng(0).integers(0, 256, (2, 7, 6, 8, 3), np.uint8)
    files = [[encode_png(frame) for frame in video] for video in frames]
    files[1][6] = files[1][6][:-20]
    paths = jd.write_tfrecords(jd.from_arrays({"video": files}), tmp_path / "v")
    spec = {"video": jd.Field((None, *size, 3), "uint8", kind="video")}
    ds = jd.from_tfrecords(paths, spec=spec, cache=False)
    clip = jd.images.chain(jd.video.center_clip(3), jd.images.center_crop(4))
    batch = ds.stream(2, shuffle=False, transform=clip).at(0)
    np.testing.assert_array_equal(batch["video"], frames[:, 2:5, 1:5, 2:6])
    np.testing.assert_array_equal(
        ds[:1].map(jd.images.center_crop(4))[0]["video"], frames[0, :, 1:5, 2:6]
    )
