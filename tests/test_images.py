import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxdata as jd
from jaxdata import images
from tests.formats.pictures import photo, saved


def coordinates(height, width):
    """An image whose pixels say where they are."""
    return np.stack(np.mgrid[:height, :width], -1).astype(np.float32)


def boxes(transform, height, width, count):
    """(top, left, bottom, right) of each crop, read from its corners, for a large output."""
    example = {"where": coordinates(height, width)}
    crops = (transform(example, np.random.default_rng(i))["where"] for i in range(count))
    return np.array([[*crop[0, 0], *crop[-1, -1]] for crop in crops]).astype(int)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for i in range(12):
        options = [{}, {"progressive": True}, {"orientation": 6}, {"mode": "L"}][i % 4]
        data = saved(photo(150 + 7 * i, 90, seed=i), "JPEG" if i < 10 else "PNG", **options)
        (root / f"{i:02}.jpg").write_bytes(data)
    return root


@pytest.mark.parametrize(
    "transform",
    [
        images.random_resized_crop(32, flip=True),
        images.random_resized_crop((20, 200), antialias=True),
        images.center_crop(32),
        images.center_crop(32, resize=40),
        images.resize(24),
        images.chain(images.random_resized_crop(40, method="bicubic"), images.center_crop(32)),
    ],
)
def test_batches_are_the_same_cached_or_not_on_any_threads(folder, transform):
    plain, cached = jd.from_images(folder, cache=False), jd.from_images(folder).cache()
    streams = [
        ds.stream(16, transform=transform, threads=threads)
        for ds, threads in [(cached, 0), (plain, 0), (plain, 3)]
    ]
    for _ in range(4):
        want, *others = (next(stream)["image"] for stream in streams)
        for got in others:
            assert_array_equal(got, want, strict=True)


def test_center_crop_equals_tensorflow_within_rounding():
    import tensorflow as tf

    pixels = photo(75, 101)
    got = images.center_crop((20, 32))({"image": pixels})["image"]
    assert_array_equal(got, tf.image.resize_with_crop_or_pad(pixels, 20, 32))
    for antialias in (False, True):
        got = images.center_crop(32, resize=40, antialias=antialias)({"image": pixels})["image"]
        scaled = tf.image.resize(pixels, (40, 53), antialias=antialias)
        assert np.abs(got - tf.image.resize_with_crop_or_pad(scaled, 32, 32).numpy()).max() <= 1


def test_random_boxes_cover_the_ranges_asked_for():
    crop = images.random_resized_crop(
        100, scale=(0.1, 0.5), ratio=(0.5, 2), flip=True, field=(), masks="where"
    )
    top, first, bottom, last = boxes(crop, 100, 100, 1000).T
    height, width = bottom - top + 1, abs(last - first) + 1
    quartiles = [0, 0.25, 0.5, 0.75, 1]
    area = np.quantile(height * width / 100**2, quartiles)
    assert area == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5], abs=0.02)
    aspect = np.quantile(np.log2(width / height), quartiles)
    assert aspect == pytest.approx([-1, -0.5, 0, 0.5, 1], abs=0.1)
    assert (top.min(), bottom.max(), first.min(), last.max()) == (0, 99, 0, 99)
    assert np.mean(first > last) == pytest.approx(0.5, abs=0.05)


def test_a_box_that_never_fits_becomes_the_central_one():
    crop = images.random_resized_crop(20, scale=(0.9, 1), field=(), masks="where")
    assert boxes(crop, 9, 100, 1).tolist() == [[0, 44, 8, 55]]


def test_the_box_follows_from_uniform_numbers_alone():
    class Uniform:
        def random(self, count):
            return np.resize([0.1, 0.5, 0.25, 0.0, 0.5], count)

    crop = images.random_resized_crop(40, scale=(0.25, 1), flip=True, field="where")
    got = crop({"where": coordinates(80, 80)}, Uniform())["where"]
    assert_array_equal(got, coordinates(80, 80)[20:60, 10:50][:, ::-1])


@pytest.mark.parametrize(
    "transform",
    [
        images.random_resized_crop(30, flip=True, masks="mask"),
        images.center_crop(30, resize=36, masks=["mask"]),
        images.resize(30, masks="mask"),
    ],
)
def test_masks_follow_the_image_and_gain_no_new_values(transform):
    where = coordinates(50, 70)
    mask = (where[..., 0] * 1000 + where[..., 1]).astype(np.int64)
    for seed in range(10):
        got = transform({"image": where, "mask": mask, "label": 3}, np.random.default_rng(seed))
        assert (got["mask"].dtype, got["label"]) == (np.int64, 3)
        assert np.abs(np.stack(divmod(got["mask"], 1000), -1) - got["image"]).max() <= 0.51


def test_a_forgotten_mask_raises_unless_it_is_left_on_purpose():
    example = {"image": photo(20, 20), "segments": photo(20, 20, 1)}
    with pytest.raises(ValueError, match="masks='segments'"):
        images.center_crop(8)(example)
    assert images.center_crop(8, masks=())(example)["segments"] is example["segments"]


def test_results_are_fresh_arrays():
    pixels = photo(8, 8)
    for transform in (images.resize(8), images.center_crop(8), images.center_crop(4, resize=8)):
        assert not np.shares_memory(transform({"image": pixels})["image"], pixels)


def test_a_truncated_file_is_named_even_if_the_crop_lies_above_the_cut(tmp_path):
    (tmp_path / "cut.jpg").write_bytes(saved(photo(400, 32), "JPEG")[:-30])
    stream = jd.from_images(tmp_path, cache=False).stream(2, transform=images.center_crop(8))
    with pytest.raises(jd.DataError, match="cut.jpg: the JPEG is truncated"):
        next(stream)


def test_wrong_calls_say_what_to_do(folder):
    example = {"image": photo(20, 20), "mask": photo(10, 10, 1)}
    with pytest.raises(TypeError, match="transform="):
        jd.from_images(folder).map(images.random_resized_crop(8))
    with pytest.raises(ValueError, match="resize=32"):
        images.center_crop(32)(example)
    with pytest.raises(ValueError, match="no field 'img'.*field="):
        images.resize(8, field="img")(example)
    with pytest.raises(ValueError, match="'mask' is 10x10"):
        images.center_crop(8, masks="mask")(example)
    with pytest.raises(ValueError, match="scale"):
        images.random_resized_crop(8, scale=(8, 100))


def test_all_frames_of_a_stack_get_the_crop_of_a_single_image():
    rng = np.random.default_rng(0)
    frames, ids = rng.integers(0, 256, (3, 20, 30, 3), np.uint8), rng.integers(0, 5, (3, 20, 30))
    crop = jd.images.random_resized_crop(8, flip=True, masks="ids")
    found = crop({"image": frames, "ids": ids}, np.random.default_rng(1))
    for t in range(3):
        single = crop({"image": frames[t], "ids": ids[t]}, np.random.default_rng(1))
        np.testing.assert_equal({name: value[t] for name, value in found.items()}, single)
    with pytest.raises(ValueError, match="no longer line up"):
        jd.images.center_crop(8)({"image": frames, "ids": ids})


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("method", ["bilinear", "bicubic", "area"])
def test_each_method_equals_tensorflow_within_rounding(method, antialias):
    import tensorflow as tf

    rng = np.random.default_rng(0)
    for size in [(20, 31), (30, 23), (7, 200), (133, 150), (60, 45), (1, 1)]:
        for channels, dtype in [(3, np.uint8), (1, np.uint8), (5, np.int32), (2, np.float32)]:
            noise = rng.choice([0, 40, 255], (60, 92, channels)).astype(dtype)
            got = images.resize(size, method=method, antialias=antialias)({"image": noise})["image"]
            want = tf.image.resize(noise, size, method, antialias=antialias).numpy()
            want = want.clip(0, 255) if dtype == np.uint8 else want
            assert got.dtype == dtype
            assert np.abs(got - want).max() <= (0.01 if dtype == np.float32 else 1), size


def test_resize_shorter_has_varying_sides_even_if_the_sampled_rows_agree():
    sizes = [(40, 60), (90, 30), *[(40, 60)] * 8, (10, 10), (40, 60)]
    rows = [{"image": photo(*size), "ids": np.full(size, 7)} for size in sizes]
    scenes = jd.from_generator(lambda: iter(rows))
    shrink = images.resize_shorter(20, masks="ids")
    for function in (shrink, images.chain(images.chain(shrink), lambda example: example)):
        small = scenes.map(function).cache()
        assert [f.shape for f in small.spec.values()] == [(None, None, 3), (None, None)]
        assert [small[i]["ids"].shape for i in (0, 1, 10)] == [(20, 30), (60, 20), (20, 20)]
    with pytest.raises(ValueError, match="masks='ids'"):
        scenes.map(images.resize_shorter(20))
    two_steps = scenes.map(images.chain(shrink, images.center_crop(16, masks="ids")))
    one_step = scenes.map(images.center_crop(16, resize=20, masks="ids"))
    assert two_steps.spec == one_step.spec
    np.testing.assert_equal(two_steps.to_arrays(), one_step.to_arrays())


def test_a_chain_is_its_steps_in_order_and_still_decodes_only_upper_rows(folder, monkeypatch):
    from jaxdata._images import jpeg

    def add_noise(example, rng):
        return example | {"image": example["image"] + rng.random()}

    crop, photos = images.random_resized_crop(16), jd.from_images(folder, cache=False)[:2]
    want = photos.stream(8, transform=lambda e, rng: add_noise(crop(e, rng), rng)).at(0)
    asked, shortened = [], jpeg.shortened
    monkeypatch.setattr(jpeg, "shortened", lambda *args: asked.append(args[2]) or shortened(*args))
    np.testing.assert_equal(photos.stream(8, transform=images.chain(crop, add_noise)).at(0), want)
    assert len(asked) == 8 and min(asked) < 150


@pytest.mark.parametrize("size", [lambda i: (300, 400), lambda i: (300 + i, 400 - i)])
def test_a_crop_from_a_cache_copies_no_whole_image_and_lends_none_to_users(size):
    def spoil(example, rng):
        for value in example.values():
            value[...] = 0
        return example

    rows = [{"image": photo(*size(i)), "ids": np.arange(1 + i)} for i in range(4)]
    cached = jd.from_generator(lambda: iter(rows)).map(lambda example: example).cache()
    crop = images.center_crop(8)
    stream = cached.stream(4, shuffle=False, transform=crop, threads=0)
    assert_array_equal(stream.at(0)["image"], [crop(row)["image"] for row in rows])
    tracemalloc.start()
    stream.at(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows[0]["image"].nbytes / 4
    for steps in [(crop, spoil), (spoil, crop)]:
        assert not cached.stream(4, transform=images.chain(*steps)).at(0)["image"].any()
    np.testing.assert_equal([cached[i] for i in range(4)], rows)


def test_wrong_methods_and_chains_say_what_to_do():
    with pytest.raises(ValueError, match="'bicubic'.*got 'nearest'.*masks="):
        images.resize(8, method="nearest")
    with pytest.raises(TypeError, match="one or more functions"):
        images.chain([images.resize(8)])
    with pytest.raises(TypeError, match="must return a dict"):
        images.chain(lambda example: None, images.resize(8))({"image": photo(9, 9)})


def test_a_second_mask_a_smaller_one_and_a_stack_are_not_left_behind():
    image, ids = photo(20, 30), photo(20, 30, 1)
    for name, value in [("depth", ids), ("y", ids[::2, ::2]), ("parts", np.zeros((5, 20, 30)))]:
        with pytest.raises(ValueError, match=f"masks='{name}'"):
            images.center_crop(8, masks="ids")({"image": image, "ids": ids, name: value})
    with pytest.raises(ValueError, match="masks='ids'"):
        images.resize(8)({"image": image, "ids": ids})
    others = {"pose": np.eye(2, 3), "label": np.zeros(20), "num_boxes": np.zeros(1)}
    assert images.center_crop(8)({"image": image, **others})["pose"] is others["pose"]


@pytest.mark.parametrize("field", ["mask", ["image", "mask"]])
@pytest.mark.parametrize("mask", [photo(20, 20), photo(20, 20, 1).astype("float32")])
def test_ids_are_not_blended_when_a_function_hides_their_kind(field, mask):
    example = {"image": photo(20, 20)[: 20 if "image" in field else 3], "mask": mask}
    with pytest.raises(ValueError, match="blend.*masks='mask'"):
        images.resize(7, field=field)(example)
    cut = images.center_crop(4, field=field)(example)["mask"]
    np.testing.assert_array_equal(cut, mask[8:12, 8:12])


def test_boxes_raise_where_they_would_be_out_of_place():
    def scenes(box):
        rows = [{"image": photo(20, 20), "where": np.float32(box)}]
        return jd.Dataset(rows, spec={"where": jd.Field((4,), "float32", kind="box")})

    shares, in_pixels = scenes([0, 0, 0.5, 1]), scenes([0, 0, 10, 20])
    assert shares.map(images.resize(8))[0]["where"].tolist() == [0, 0, 0.5, 1]
    assert shares.map(images.center_crop(8, boxes=()))[0]["image"].shape == (8, 8, 3)
    assert shares.map(images.center_crop(8))[0]["where"].tolist() == [0, 0, 0.5, 1]
    for transform in (images.center_crop(8), images.resize(8)):
        with pytest.raises(ValueError, match=r"'where'.*boxes=\(\)"):
            in_pixels.map(transform)
    with pytest.raises(ValueError, match="'objects/bbox'"):
        images.center_crop(8)({"image": photo(20, 20), "objects/bbox": np.zeros((0, 4))})


@pytest.mark.parametrize(("name", "shape"), [("bbox", (4,)), ("mask", (20, 20))])
def test_image_size_refuses_to_leave_arrays_behind(tmp_path, name, shape):
    import pyarrow as pa
    import pyarrow.parquet as pq

    file = {"bytes": saved(photo(20, 20), "PNG"), "path": "1.png"}
    columns = {"image": [file], name: [np.full(shape, 9).tolist()]}
    pq.write_table(pa.table(columns), path := tmp_path / "scenes.parquet")
    with pytest.raises(ValueError, match=f"'{name}'.*fields="):
        jd.from_parquet(path, image_size=8)
    assert jd.from_parquet(path, image_size=8, fields=["image"])[0]["image"].shape == (8, 8, 3)
    jd.write_tfrecords(jd.from_parquet(path), tmp_path / "a.tfrecord")
    with pytest.raises(ValueError, match=f"'{name}'.*fields="):
        jd.from_tfrecords(tmp_path / "a.tfrecord*", image_size=8)
    assert len(jd.from_tfrecords(tmp_path / "a.tfrecord*", image_size=8, fields=["image"])) == 1


def test_pictures_that_cant_be_read_are_left_out_only_on_request(tmp_path):
    for name in ["1.png", "notes.pdf", "LICENSE"]:
        (tmp_path / name).write_bytes(saved(photo(4, 4), "PNG"))
    assert len(jd.from_images(tmp_path)) == 1
    (tmp_path / "2.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(jd.DataError, match="2.HEIC.*skip_unreadable=True"):
        jd.from_images(tmp_path)
    assert len(jd.from_images(tmp_path, skip_unreadable=True)) == 1
