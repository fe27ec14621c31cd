"""A built-in transform that works on a whole batch gives what it gives row by row."""

import hashlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxdata as jd
from jaxdata import images
from jaxdata._core.errors import Location
from jaxdata._core.source import ENCODED
from jaxdata._core.stream.generators import uniforms
from jaxdata._images import codec, jpeg
from jaxdata._images.transform import Chain, Transform
from tests.formats.pictures import photo, saved

TRANSFORMS = [
    images.random_resized_crop((12, 9), flip=True),
    images.random_resized_crop(7, flip=True, method="bicubic", antialias=True),
    images.center_crop(8),
    images.random_crop((8, 5), flip=True),
    images.center_crop(8, resize=11),
    images.resize(13, method="area"),
    images.chain(
        images.resize_shorter(20),
        images.random_resized_crop(12, flip=True),
        images.random_resized_crop(10, flip=True),
    ),
]
OPTIONS = [{}, {"progressive": True}, {"orientation": 6}, {"mode": "L"}, {"optimize": True}]


def row_by_row(transform):
    return lambda example, rng: transform(example, rng)


def assert_same_in_one_call(ds, transform, monkeypatch, size=70):
    want = ds.stream(size, seed=3, transform=row_by_row(transform), threads=0).at(2)
    with monkeypatch.context() as patch:
        for kind in (Transform, Chain):
            patch.setattr(kind, "__call__", lambda *args: pytest.fail("went row by row"))
        got = ds.stream(size, seed=3, transform=transform, threads=0).at(2)
    assert list(got) == list(want)
    for name in want:
        assert_array_equal(got[name], want[name], strict=True)


@pytest.fixture(scope="module")
def loaders(tmp_path_factory):
    import shutil

    import pyarrow as pa
    import pyarrow.parquet as pq

    root = tmp_path_factory.mktemp("photos")
    (root / "files").mkdir()
    files = [saved(photo(40 + 5 * i, 30, seed=i), "JPEG", **OPTIONS[i % 5]) for i in range(10)]
    files.append(saved(photo(20, 25), "PNG"))
    for i, data in enumerate(files):
        (root / "files" / f"{i:02}.image.jpg").write_bytes(data)
    folder = jd.from_images(root / "files", cache=False)
    pq.write_table(
        pa.table({"image": [{"bytes": f, "path": ""} for f in files]}), root / "a.parquet"
    )
    tar = jd.from_webdataset(shutil.make_archive(root / "a", "tar", root / "files"), cache=False)
    return {
        "folder": folder,
        "records": jd.from_tfrecords(jd.write_tfrecords(folder, root / "records"), cache=False),
        "parquet": jd.from_parquet(root / "a.parquet", cache=False),
        "tar": tar,
        "cache": folder.cache(root / "pixels"),
        "jpeg cache": folder.cache(root / "jpegs", jpeg_quality=90),
    }


@pytest.mark.parametrize("name", ["folder", "records", "parquet", "tar", "cache", "jpeg cache"])
def test_every_loader_is_transformed_a_batch_at_a_time(loaders, name, monkeypatch):
    crop = images.random_resized_crop(8, flip=True, field="image.jpg")
    for transform in [crop] if name == "tar" else TRANSFORMS:
        assert_same_in_one_call(loaders[name], transform, monkeypatch)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "float32", "float16", "bool"])
@pytest.mark.parametrize("channels", [(), (1,), (3,), (4,)])
def test_any_pixels_are_transformed_a_batch_at_a_time(dtype, channels, monkeypatch):
    values = np.random.default_rng(0).integers(0, 200, (6, 14, 17, *channels)).astype(dtype)
    ds = jd.from_arrays({"words": [[1] * n for n in range(6)], "image": values})
    crop = images.random_resized_crop((9, 11), flip=True)
    got = ds.stream(6, shuffle=False, transform=crop).at(0)["words"]
    assert [len(words) for words in got] == [0, 1, 2, 3, 4, 5]
    assert_same_in_one_call(ds.select("image"), crop, monkeypatch, 6)


def test_crops_are_those_of_the_last_release():
    pixels = np.arange(9 * 30 * 40 * 3).reshape(9, 30, 40, 3) ** 2 % 251
    rows = jd.from_arrays({"image": pixels.astype(np.uint8)})
    crop = images.random_resized_crop(16, flip=True, field=(), masks="image")
    batch = rows.stream(200, seed=7, transform=crop).at(10**6)["image"]
    assert hashlib.sha256(batch).hexdigest()[:16] == "605160fd0a32a60b"


@pytest.mark.parametrize("key", [0, 5, 2**64 - 1])
def test_uniform_numbers_are_numpys(key):
    positions = np.array([0, 1, 2**32, 2**62 - 1, *range(100, 400)])
    want = [np.random.default_rng((key << 64) + int(at)).random(26) for at in positions]
    assert_array_equal(uniforms(key, positions, 26), want)


def test_an_image_that_is_too_small_names_its_row():
    rows = jd.from_arrays({"image": [photo(9, 9), photo(9, 9), photo(4, 9)]})
    with pytest.raises(ValueError, match="resize=8") as caught:
        rows.stream(3, transform=images.center_crop(8)).at(0)
    assert "row 2" in caught.value.__notes__[0]


def test_a_plain_header_is_read_as_any_other_even_if_damaged():
    field = jd.Field((None, None, 3), "uint8", kind="image")

    def place(*_):
        return Location("a file")

    def outcome(make, *args):
        try:
            image = make(*args)
            return image.shape, image.portable, image.decode(rows=9)[:9].tobytes()
        except jd.DataError as error:
            return str(error)[:60]

    def quick(data):
        return codec.decode_column([data], field, decoding=ENCODED, locate=place, exif=True)[0]

    files = [saved(photo(40, 16), "JPEG", **options) for options in OPTIONS]
    assert [bool(jpeg.PLAIN_HEADER.match(data)) for data in files] == [1, 1, 0, 1, 1]
    sound = files[-1]
    flips = [sound[:i] + bytes([sound[i] ^ 2]) + sound[i + 1 :] for i in range(len(sound))]
    for data in [*files, *flips, sound[:-9], sound + b"more"]:
        assert outcome(quick, data) == outcome(codec.Encoded, data, field, True, place, "")
