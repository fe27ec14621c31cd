"""`fast_decode=` and `cache(jpeg_quality=)`, against Pillow."""

import io
import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import jaxdata as jd
from jaxdata import images
from tests.formats.pictures import photo, saved


def error(a, b):
    return np.abs(np.asarray(a, int) - np.asarray(b, int)).mean()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """One large JPEG, in every kind of file."""
    root = tmp_path_factory.mktemp("large")
    data = saved(photo(400, 640), "JPEG")
    (root / "folder").mkdir()
    (root / "folder" / "a.jpg").write_bytes(data)
    jd.write_tfrecords(jd.from_images(root / "folder"), root / "records")
    pq.write_table(pa.table({"image": [{"bytes": data, "path": "a.jpg"}]}), root / "a.parquet")
    with tarfile.open(root / "a.tar", "w") as tar:
        tar.add(root / "folder" / "a.jpg", "a.jpg")
    return data, {
        "folder": lambda **read: jd.from_images(root / "folder", **read),
        "records": lambda **read: jd.from_tfrecords(root / "records*", **read),
        "parquet": lambda **read: jd.from_parquet(root / "a.parquet", **read),
        "tar": lambda **read: jd.from_webdataset(root / "a.tar", **read),
    }


@pytest.mark.parametrize("kind", ["folder", "records", "parquet", "tar"])
def test_fast_decode_gives_the_reduced_scale_and_is_other_data(sources, kind):
    data, name = sources[0], "jpg" if kind == "tar" else "image"
    exact, fast = (sources[1][kind](image_size=(50, 80), fast_decode=f) for f in (False, True))
    reduced = Image.open(io.BytesIO(data))
    reduced.draft("RGB", (80, 50))
    state = exact.stream(1).get_state()
    assert error(next(exact.stream(1))[name][0], reduced) > 1  # and its cache is not the other's
    assert error(next(fast.stream(1))[name][0], reduced) < 0.5
    assert_array_equal(pickle.loads(pickle.dumps(fast))[0][name], fast[0][name])
    with pytest.raises(ValueError, match="fingerprint"):
        fast.stream(1).set_state(state)


def test_fast_decode_never_goes_below_the_size_and_turns_photographs_upright(tmp_path):
    (tmp_path / "a.jpg").write_bytes(saved(photo(100, 400), "JPEG", orientation=6))
    for size, same in [((100, 100), True), ((201, 50), True), ((200, 50), False)]:
        exact, fast = (jd.from_images(tmp_path, image_size=size, fast_decode=f) for f in (0, 1))
        assert (error(exact[0]["image"], fast[0]["image"]) == 0) == same
        assert error(exact[0]["image"], fast[0]["image"]) < 4
    with pytest.raises(ValueError, match="needs image_size"):
        jd.from_images(tmp_path, fast_decode=True)


@pytest.fixture
def scenes(tmp_path):
    for i in range(6):
        (tmp_path / f"{i}.png").write_bytes(saved(photo(90 + 8 * i, 80, seed=i), "PNG"))
    ids = np.random.default_rng(0).integers(0, 9, (6, 8, 8, 3), np.uint8)
    return jd.from_images(tmp_path).with_columns(mask=ids)


def test_a_jpeg_cache_holds_what_pillow_would_save(scenes, tmp_path):
    small = scenes.map(images.resize_shorter(64))
    cached = small.cache(tmp_path / "cache", jpeg_quality=90, processes=1)
    assert cached.spec == small.spec
    for exact, lossy in zip(small, cached, strict=True):
        file = io.BytesIO()
        Image.fromarray(exact["image"]).save(file, "JPEG", quality=90)
        # Pillow decodes with more accurate arithmetic than TensorFlow and we do.
        assert error(lossy["image"], Image.open(file)) < error(lossy["image"], exact["image"]) / 3
        assert lossy["file"] == exact["file"]
        assert_array_equal(lossy["mask"], exact["mask"])
    stored = sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*.bin"))
    assert stored < sum(example["image"].nbytes for example in small) / 3


def test_crops_of_a_jpeg_cache_equal_those_of_its_pixels(scenes, tmp_path):
    cached = scenes.cache(tmp_path / "cache", jpeg_quality=80)
    crop = images.random_resized_crop(24, flip=True)
    pixels = cached.map(lambda example: example, spec=cached.spec).cache()
    for dataset in (cached, pickle.loads(pickle.dumps(cached))):
        batch = next(dataset.stream(12, transform=crop))
        assert_array_equal(batch["image"], next(pixels.stream(12, transform=crop))["image"])


def test_the_quality_is_part_of_the_key_and_of_a_state(scenes, tmp_path):
    scenes = scenes.map(images.resize(32))
    low, high = (scenes.cache(tmp_path / "cache", jpeg_quality=q) for q in (20, 95))
    exact = scenes.column("image")
    assert error(low.column("image"), exact) > error(high.column("image"), exact)
    for other in (low, scenes):
        with pytest.raises(ValueError, match="fingerprint"):
            high.stream(2).set_state(other.stream(2).get_state())


def test_masks_are_never_jpeg():
    ids = np.random.default_rng(0).integers(0, 9, (3, 16, 16, 3), np.uint8)
    picture = jd.Field((16, 16, 3), np.uint8, kind="image")
    names = "image", "segmentation_mask", "parts"
    rows = [dict.fromkeys(names, each) for each in ids]
    dataset = jd.from_generator(rows, spec=dict.fromkeys(names, picture))
    cached = dataset.map(images.resize(16, masks="parts")).cache(jpeg_quality=50)
    assert [error(cached.column(name), ids) > 0 for name in names] == [True, False, False]
    with pytest.raises(ValueError, match="needs a uint8 image field"):
        dataset.select("segmentation_mask").cache(jpeg_quality=50)
    with pytest.raises(ValueError, match="from 1 to 100"):
        dataset.cache(jpeg_quality=101)


def test_ids_beside_grey_images_are_known_by_their_few_values():
    image = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 1), np.uint8)
    cached = jd.from_arrays({"x": image, "y": image % 5}).cache(jpeg_quality=50).to_arrays()
    assert error(cached["x"], image) > error(cached["y"], image % 5) == 0
