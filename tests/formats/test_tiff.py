import contextlib
import io

import numpy as np
import PIL
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from jaxdata._images.codec import open_image
from tests.formats.pictures import photo, saved
from tests.formats.test_image import decode


def tiff(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


def noise(*shape, dtype=np.uint16):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max + 1, shape).astype(dtype)


def by_pillow(data, mode):
    return np.atleast_3d(np.array(Image.open(io.BytesIO(data)).convert(mode)))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_every_storage_gives_the_samples(dtype, channels):
    pixels = noise(21, 35, channels, dtype=dtype)
    storages = [{"byteorder": ">"}, {"tile": (16, 16)}, {"bigtiff": True}, {"rowsperstrip": 4}]
    storages += [{"compression": name, "predictor": True} for name in ("lzw", "zlib", "zstd")]
    layouts = [(pixels, "contig"), (np.moveaxis(pixels, 2, 0), "separate")]
    for array, planes in layouts if channels > 1 else [(pixels[..., 0], None)]:
        for storage in storages:
            data = tiff(
                array,
                photometric="rgb" if channels > 2 else "minisblack",
                planarconfig=planes,
                extrasamples=None if channels % 2 else ["unassalpha"],
                **storage,
            )
            assert_array_equal(decode(data, None, dtype), pixels, strict=True)
            assert_array_equal(decode(data), pixels >> 8 * (pixels.itemsize - 1))


def test_white_is_zero_is_inverted_at_every_depth():
    for dtype, white in [(np.uint8, 255), (np.uint16, 65535)]:
        pixels = noise(5, 6, dtype=dtype)
        data = tiff(pixels, photometric="miniswhite")
        assert_array_equal(decode(data, 1, dtype)[..., 0], white - pixels)


def test_colour_models_and_old_codecs_equal_pillow():
    pixels, four = photo(19, 23), noise(19, 23, 4, dtype=np.uint8)
    modes = ("1", "L", "LA", "P", "PA", "RGBA", "CMYK", "LAB")
    if PIL.__version__ >= "12":  # before, it can't read back what it writes
        modes += ("YCbCr",)
    files = [saved(pixels, "TIFF", mode) for mode in modes]
    files += [saved(pixels, "TIFF", "1", compression=name) for name in ("group4", "packbits")]
    files += [saved(pixels, "TIFF", compression="jpeg"), tiff(pixels, compression="jpeg")]
    for inks in (four, noise(19, 23, 4)):
        files += [tiff(inks, photometric="separated")]
        files += [tiff(inks, photometric="rgb", extrasamples=["assocalpha"])]
    for model in ("minisblack", "miniswhite"):
        files += [tiff(four[..., 0] > 99, photometric=model)]
        with contextlib.suppress(NotImplementedError):  # older imagecodecs can't write these
            files += [
                tiff(four[..., 0] >> 8 - n, bitspersample=n, photometric=model) for n in (2, 4)
            ]
    for i, data in enumerate(files):
        assert_array_equal(decode(data, 3), by_pillow(data, "RGB"), str(i))
        if Image.open(io.BytesIO(data)).has_transparency_data:
            assert_array_equal(decode(data, 4), by_pillow(data, "RGBA"), str(i))


@pytest.mark.parametrize(
    ("array", "options", "cause"),
    [
        (np.ones((5, 5), "f4"), {}, "float32 samples"),
        (np.ones((5, 5, 3), "f2"), {"photometric": "rgb"}, "float16 samples"),
        (np.ones((5, 5), "i1"), {}, "int8 samples"),
        (np.ones((5, 5), "u4"), {}, "uint32 samples"),
        (np.ones((5, 5, 7), "u1"), {"planarconfig": "contig"}, "7 bands"),
        (np.ones((5, 16, 16), "u1"), {"volumetric": True, "tile": (16, 16)}, "5 slices"),
        (np.ones((6, 6), "u2"), {"photometric": "cfa"}, "CFA"),
    ],
)
def test_a_sound_tiff_is_refused_by_what_it_holds(array, options, cause):
    with pytest.raises(ValueError, match=cause):
        decode(tiff(array, **options))


def test_a_stack_of_pages_is_refused_but_a_thumbnail_is_not():
    with pytest.raises(ValueError, match="stack of pages"):
        decode(tiff(noise(5, 6, 7)))
    file, pixels = io.BytesIO(), noise(8, 8, dtype=np.uint8)
    with tifffile.TiffWriter(file) as writer:
        writer.write(pixels)
        writer.write(pixels[::2, ::2])
    assert_array_equal(decode(file.getvalue())[..., 0], pixels)


def test_the_band_after_rgb_is_the_fourth_channel_and_further_bands_are_refused():
    bands = noise(5, 6, 5, dtype=np.uint8)
    infrared = tiff(bands[..., :4], photometric="rgb", extrasamples=["unspecified"])
    assert_array_equal(decode(infrared), bands[..., :3])
    assert_array_equal(decode(infrared, 4), bands[..., :4])
    with pytest.raises(ValueError, match="bands besides"):
        decode(tiff(bands, photometric="rgb", planarconfig="contig"))


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "uint32", "float32"])
def test_signed_wide_and_floating_samples_come_as_stored(dtype):
    values = np.array([[0, 1, 100], [-3, 7, 2]]).astype(dtype)
    for order in "<>":
        got = decode(tiff(values, byteorder=order), 1, dtype)
        assert_array_equal(got[..., 0], values, strict=True)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_orientation_is_applied_once(mode, orientation):
    data = saved(photo(4, 6), "TIFF", mode, orientation=orientation)
    want = by_pillow(data, "RGB")
    assert_array_equal(decode(data, exif=True), want)
    assert open_image(data).size == want.shape[:2]


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits"])
def test_a_truncated_tiff_is_refused(compression):
    data = tiff(noise(30, 30), compression=compression, rowsperstrip=8)
    for length in range(4, len(data) - 8, 37):
        with pytest.raises(ValueError, match="TIFF|starts"):
            decode(data[:length])


@pytest.mark.parametrize("white", [1, 100, 255, 1023, 65535])
def test_pgm_and_ppm_are_scaled_by_their_maximum(white):
    dtype = np.uint8 if white < 256 else np.uint16
    for text, binary, channels in [(2, 5, 1), (3, 6, 3)]:
        values = np.random.default_rng(0).integers(0, white + 1, (4, 7, channels))
        raw = values.astype(np.dtype(dtype).newbyteorder(">")).tobytes()
        for magic, body in [(binary, raw), (text, " ".join(map(str, values.flat)).encode())]:
            data = b"P%d\n# a scanner\n7 4\n%d\n" % (magic, white) + body
            want = np.rint(values / white * np.iinfo(dtype).max)
            assert_array_equal(decode(data, None, dtype), want)
            if white < 256:
                assert_array_equal(decode(data, 3), by_pillow(data, "RGB"))
            with pytest.raises(ValueError, match="truncated"):
                decode(data[:-7])


def test_pbm_is_read_and_other_formats_are_refused():
    data = saved(photo(9, 11), "PPM", "1")
    assert_array_equal(decode(data), by_pillow(data, "L"))
    with pytest.raises(ValueError, match="not a JPEG, PNG"):
        decode(saved(photo(9, 11), "JPEG2000"))
