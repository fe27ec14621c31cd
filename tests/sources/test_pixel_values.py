"""Class ids and 16-bit values, from each kind of source."""

import io
import os
import pickle

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from numpy.testing import assert_array_equal
from PIL import Image

import jaxdata as jd
from jaxdata import images
from jaxdata._core.errors import FileAccessError
from tests.formats.pictures import photo, saved

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IDS = np.random.default_rng(0).choice([0, 2, 9, 13], (10, 14, 1)).astype(np.uint8)
RESIZED = tf.image.resize(IDS, (15, 9), "nearest").numpy()


def palette(ids, format="PNG", **options):
    picture = Image.frombytes("P", ids.shape[1::-1], ids.tobytes())
    picture.putpalette(np.random.default_rng(1).bytes(48))
    picture.save(file := io.BytesIO(), format, optimize=False, **options)
    return file.getvalue()


def folder_of(root, *contents):
    root.mkdir(exist_ok=True)
    for i, data in enumerate(contents):
        (root / f"{i}.png").write_bytes(data)
    return root


def records_of(path, name, *contents):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for data in contents:
            example = tf.train.Example()
            example.features.feature[name].bytes_list.value.append(data)
            writer.write(example.SerializeToString())
    return path


MASKS = [palette(IDS, format) for format in ("PNG", "GIF", "BMP", "TIFF")]
MASKS += [palette(IDS, bits=8, transparency=0), saved(IDS, "PNG"), saved(IDS, "PNG", "RGB")]
MASKS += [saved(IDS.astype(np.uint16), format) for format in ("PNG", "TIFF")]
MASKS += [b"P5 14 10 13\n" + IDS.tobytes()]


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_masks_keep_their_ids_through_reading_resizing_and_writing(tmp_path, dtype):
    spec = {"image": jd.Field((None, None, 1), dtype, kind="mask")}
    root, path = folder_of(tmp_path / "a", *MASKS), records_of(tmp_path / "r", "image", *MASKS)
    loaders = [
        lambda **read: jd.from_images(root, kind="mask", channels=1, dtype=dtype, **read),
        lambda **read: jd.from_tfrecords(path, spec=spec, **read),
    ]
    resize = images.resize((15, 9))
    for i, load in enumerate(loaders):
        ds = load(cache=False)
        assert_array_equal([row["image"] for row in ds], [IDS] * len(MASKS))
        written = jd.write_tfrecords(ds, tmp_path / f"out{i}")
        for record in tf.data.TFRecordDataset(written).as_numpy_iterator():
            (data,) = tf.train.Example.FromString(record).features.feature["image"].bytes_list.value
            assert_array_equal(tf.image.decode_image(data, 1, dtype), IDS)
        resized = [load(image_size=(15, 9)), jd.from_tfrecords(written, image_size=(15, 9))]
        columns = [each.column("image") for each in (*resized, ds.map(resize))]
        for each in (ds, ds.cache()):
            columns.append(next(each.stream(len(MASKS), transform=resize))["image"])
        for column in columns:
            assert_array_equal(column, [RESIZED] * len(MASKS))


def test_one_bit_masks_are_zero_and_one(tmp_path):
    bits = IDS > 2
    root = folder_of(tmp_path, *(saved(bits, format) for format in ("PNG", "TIFF", "BMP")))
    assert_array_equal(jd.from_images(root, kind="mask", channels=1).column("image"), [bits] * 3)


def test_a_mask_that_its_field_cannot_hold_raises(tmp_path):
    wide = IDS * np.uint16(1000)
    root = folder_of(tmp_path, saved(wide, "PNG"), saved(photo(10, 14), "PNG"))
    ds = jd.from_images(root, kind="mask", channels=1)
    with pytest.raises(jd.DataError, match='0.png.*id 13000.*dtype="uint16"'):
        ds[0]
    with pytest.raises(jd.DataError, match="1.png.*in colour"):
        ds[1]
    ds = jd.from_images(root, kind="mask", channels=1, dtype="uint16")
    assert_array_equal(ds[0]["image"], wide)


@pytest.mark.parametrize("data", [palette(IDS), saved(IDS, "PNG")], ids=["palette", "grey"])
def test_an_undeclared_mask_is_refused_with_advice_that_works(tmp_path, data):
    path = records_of(tmp_path / "r", "y", data)
    with pytest.raises(jd.DataError, match="'y' seems to be a mask") as caught:
        jd.from_tfrecords(path, image_size=(15, 9))
    advice = str(caught.value).partition("spec=")[2].partition("}")[0] + "}"
    ds = jd.from_tfrecords(path, image_size=(15, 9), spec=eval(advice, {"jaxdata": jd}))
    assert_array_equal(ds[0]["y"], RESIZED)
    root = folder_of(tmp_path / "y", data)
    with pytest.raises(jd.DataError, match='kind="mask", channels=1'):
        jd.from_images(root, image_size=5)
    jd.from_images(root, image_size=5, kind="image")


def test_pictures_and_text_are_not_taken_for_masks_or_pgm(tmp_path):
    data = saved(photo(20, 20, 1), "PNG")
    assert jd.from_tfrecords(records_of(tmp_path / "r", "x", data), image_size=5)[0]["x"].size == 25
    text = b"P2 1 1 9 3"
    assert jd.from_tfrecords(records_of(tmp_path / "t", "x", text))[0]["x"] == text


@pytest.mark.parametrize("container", ["tfrecord", "parquet"])
def test_tfds_masks_keep_their_ids(tmp_path, container):
    shape = (None, None, 1)
    features = tfds.features.FeaturesDict(
        {
            "ids": tfds.features.LabeledImage(labels=14),
            "clip": tfds.features.Video((None, *shape), use_colormap=True),
            "annotation": tfds.features.Image(shape=shape),
        }
    )
    row = {"ids": palette(IDS), "clip": [IDS, IDS], "annotation": IDS}
    tfds.dataset_builders.store_as_tfds_dataset(
        "scenes", "1.0.0", features, {"train": [(0, row)]}, data_dir=tmp_path, file_format=container
    )
    options = {"split": "train", "data_dir": tmp_path, "image_size": (15, 9)}
    got = jd.load("scenes", fields=["ids", "clip"], **options)[0]
    assert_array_equal([got["ids"], *got["clip"]], [RESIZED] * 3)
    if container == "tfrecord":
        with pytest.raises(jd.DataError, match="masks='annotation'"):
            jd.load("scenes", **options)


def test_16_bits_are_kept_when_asked_for(tmp_path):
    deep = np.random.default_rng(0).integers(0, 1 << 16, (6, 5, 1)).astype(np.uint16)
    root = folder_of(tmp_path / "a", *(saved(deep, format) for format in ("PNG", "TIFF", "PPM")))
    ds = jd.from_images(root, channels=1, dtype=np.uint16)
    for each in (ds, ds.cache(), jd.from_tfrecords(jd.write_tfrecords(ds, tmp_path / "out"))):
        assert_array_equal(each.column("image"), np.stack([deep] * 3), strict=True)
    assert_array_equal(jd.from_images(root, channels=1).column("image"), [deep >> 8] * 3)
    with pytest.raises(jd.DataError, match="float32"):
        jd.from_images(root, dtype="float32")[0]


def test_a_12_bit_image_is_refused_as_uint8_wherever_it_is(tmp_path):
    dark = IDS * np.uint16(50)
    dark[0, 0] = 65535
    contents = [saved(IDS, "PNG")] * 10
    contents[1] = contents[2] = saved(dark, "PNG")
    root = folder_of(tmp_path / "a", *contents)
    with pytest.raises(jd.DataError, match='1.png: a 16-bit.*dtype="uint16"'):
        jd.from_images(root).column("image")
    assert_array_equal(jd.from_images(root, channels=1, dtype="uint16")[1]["image"], dark)
    with pytest.raises(jd.DataError, match="uint16"):
        jd.from_tfrecords(records_of(tmp_path / "r", "x", *contents)).column("x")


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_picture_that_is_all_in_the_alpha_channel_is_not_dropped(tmp_path, format, channels):
    ink = np.dstack([np.zeros((10, 14, 3), np.uint8), photo(10, 14, 1)])
    cut_out = photo(10, 14, 4)
    root = folder_of(tmp_path, *(saved(each, format, lossless=True) for each in (ink, cut_out)))
    ds = jd.from_images(root, channels=channels, kind="image")
    with pytest.raises(jd.DataError, match="0.png.*alpha.*channels=4"):
        ds[0]
    assert ds[1]["image"].shape == (10, 14, channels)
    assert_array_equal(jd.from_images(root, channels=4)[0]["image"], ink)


def test_a_32_bit_tiff_mask_fits_any_dtype_that_holds_its_ids(tmp_path):
    ids = IDS.astype(np.int32)
    root = folder_of(tmp_path, saved(ids, "TIFF"), saved(ids * 10_000 - 1, "TIFF"))
    narrow = jd.from_images(root, kind="mask", channels=1)
    assert_array_equal(narrow[0]["image"], IDS, strict=True)
    with pytest.raises(jd.DataError, match='1.png.*id 129999.*dtype="int32"'):
        narrow[1]
    wide = jd.from_images(root, kind="mask", channels=1, dtype="int32")
    assert_array_equal(wide[1]["image"], ids * 10_000 - 1, strict=True)


@pytest.mark.parametrize("mode", ["1", "L", "RGB"])
def test_black_and_white_drawings_are_not_taken_for_masks(tmp_path, mode):
    drawing = saved(IDS[..., 0] > 2, "PNG", mode)
    assert len(jd.from_images(folder_of(tmp_path / "letters", drawing), image_size=5)) == 1
    with pytest.raises(jd.DataError, match="seems to be a mask"):
        jd.from_images(folder_of(tmp_path / "masks", drawing), image_size=5)


def test_transforms_neither_blend_ids_nor_leave_them_behind():
    example = {"image": photo(10, 14), "ids": IDS, "depth": photo(10, 14, 1)}
    with pytest.raises(ValueError, match="'ids' would no longer line up.*masks='ids'"):
        images.resize(5)(example)
    with pytest.raises(ValueError, match="'ids' seems to hold class ids.*masks='ids'"):
        images.resize(5, field=list(example))(example)
    del example["ids"]
    assert images.resize(5, field=list(example))(example)["depth"].shape == (5, 5, 1)


def test_an_image_that_changes_while_its_dataset_is_open_raises(tmp_path):
    first, second = (saved(photo(4, 4, seed=seed), "BMP") for seed in (0, 1))
    root = folder_of(tmp_path, *[first] * 4)
    os.utime(root / "0.png", (0, 0))
    ds = jd.from_images(root, cache=False)
    pickled = pickle.dumps(ds)
    folder_of(root, second, b"")
    (root / "2.png").unlink()
    for each in (ds, pickle.loads(pickled)):
        for row, cause in enumerate(["has changed", "has changed", "has been removed"]):
            with pytest.raises(FileAccessError, match=cause) as caught:
                each[row]
            assert caught.value.path == str(root / f"{row}.png")
        assert_array_equal(each[3]["image"], photo(4, 4))
