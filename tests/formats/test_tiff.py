import io

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from jaxdata._images import codec
from jaxdata._images.file import ImageFile
from tests.formats.pictures import photo, saved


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
            assert_array_equal(codec.decode(data, None, dtype), pixels, strict=True)
            assert_array_equal(codec.decode(data), pixels >> 8 * (pixels.itemsize - 1))


def test_white_is_zero_is_inverted_at_every_depth():
    for dtype, white in [(np.uint8, 255), (np.uint16, 65535)]:
        pixels = noise(5, 6, dtype=dtype)
        data = tiff(pixels, photometric="miniswhite")
        assert_array_equal(codec.decode(data, 1, dtype)[..., 0], white - pixels)


def test_colour_models_and_old_codecs_equal_pillow():
    pixels, four = photo(19, 23), noise(19, 23, 4, dtype=np.uint8)
    modes = ("1", "L", "LA", "P", "PA", "RGBA", "CMYK", "YCbCr", "LAB")
    files = [saved(pixels, "TIFF", mode) for mode in modes]
    files += [saved(pixels, "TIFF", "1", compression=name) for name in ("group4", "packbits")]
    files += [saved(pixels, "TIFF", compression="jpeg"), tiff(pixels, compression="jpeg")]
    for inks in (four, noise(19, 23, 4)):
        files += [tiff(inks, photometric="separated")]
        files += [tiff(inks, photometric="rgb", extrasamples=["assocalpha"])]
    for model in ("minisblack", "miniswhite"):
        files += [tiff(four[..., 0] > 99, photometric=model)]
        files += [tiff(four[..., 0] >> 8 - n, bitspersample=n, photometric=model) for n in (2, 4)]
    for i, data in enumerate(files):
        assert_array_equal(codec.decode(data, 3), by_pillow(data, "RGB"), str(i))
        if Image.open(io.BytesIO(data)).has_transparency_data:
            assert_array_equal(codec.decode(data, 4), by_pillow(data, "RGBA"), str(i))


@pytest.mark.parametrize(
    ("array", "options", "cause"),
    [
        (np.ones((5, 5), "f4"), {}, "32-bit floating-point"),
        (np.ones((5, 5, 3), "f2"), {"photometric": "rgb"}, "16-bit floating-point"),
        (np.ones((5, 5), "i1"), {}, "8-bit signed"),
        (np.ones((5, 5), "u4"), {}, "32-bit unsigned"),
        (np.ones((5, 5, 7), "u1"), {"planarconfig": "contig"}, "7 bands"),
        (np.ones((5, 16, 16), "u1"), {"volumetric": True, "tile": (16, 16)}, "5 slices"),
        (np.ones((6, 6), "u2"), {"photometric": "cfa"}, "CFA"),
    ],
)
def test_a_sound_tiff_is_refused_by_what_it_holds(array, options, cause):
    with pytest.raises(ValueError, match=cause):
        codec.decode(tiff(array, **options))


def test_pages_and_bands_that_are_left_out_are_named():
    assert "pages" in ImageFile(tiff(noise(5, 6, 7))).losses[0]
    infrared = tiff(noise(5, 6, 4), photometric="rgb", extrasamples=["unspecified"])
    assert "1 of its 4 bands" in ImageFile(infrared).losses[0]
    assert not ImageFile(tiff(noise(5, 6))).losses


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits"])
def test_a_truncated_tiff_is_refused(compression):
    data = tiff(noise(30, 30), compression=compression, rowsperstrip=8)
    for length in range(4, len(data) - 8, 37):
        with pytest.raises(ValueError, match="TIFF|starts"):
            codec.decode(data[:length])


@pytest.mark.parametrize("white", [1, 100, 255, 1023, 65535])
def test_pgm_and_ppm_are_scaled_by_their_maximum(white):
    dtype = np.uint8 if white < 256 else np.uint16
    for text, binary, channels in [(2, 5, 1), (3, 6, 3)]:
        values = np.random.default_rng(0).integers(0, white + 1, (4, 7, channels))
        raw = values.astype(np.dtype(dtype).newbyteorder(">")).tobytes()
        for magic, body in [(binary, raw), (text, " ".join(map(str, values.flat)).encode())]:
            data = b"P%d\n# a scanner\n7 4\n%d\n" % (magic, white) + body
            want = np.rint(values / white * np.iinfo(dtype).max)
            assert_array_equal(codec.decode(data, None, dtype), want)
            if white < 256:
                assert_array_equal(codec.decode(data, 3), by_pillow(data, "RGB"))
            with pytest.raises(ValueError, match="truncated"):
                codec.decode(data[:-7])


def test_pbm_is_read_and_other_formats_are_named():
    data = saved(photo(9, 11), "PPM", "1")
    assert_array_equal(codec.decode(data), by_pillow(data, "L"))
    with pytest.raises(ValueError, match="JPEG 2000"):
        codec.decode(saved(photo(9, 11), "JPEG2000"))
