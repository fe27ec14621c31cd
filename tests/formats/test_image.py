import io
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

import jaxdata as jd
from jaxdata._core.errors import Location
from jaxdata._core.source import ANY_SHAPE, ENCODED, STRICT
from jaxdata._images import codec
from jaxdata._images.pixels import resize
from tests.formats.pictures import chunk, photo, png_of, random_png, saved

PNG_KINDS = [(0, 1), (0, 2), (0, 4), (0, 8), (0, 16), (2, 8), (2, 16), (3, 1), (3, 2), (3, 4)]
PNG_KINDS += [(3, 8), (4, 8), (4, 16), (6, 8), (6, 16)]


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def decode(data, channels=None, dtype=np.uint8, exif=False):
    file = codec.open_image(data, exif)
    return file.decode(channels or file.channels, np.dtype(dtype), ids=False)


def same_as_tensorflow(tf, data, channels, dtype=np.uint8):
    want = tf.image.decode_image(data, channels, dtype, expand_animations=False).numpy()
    assert_array_equal(decode(data, channels, dtype), want, strict=True)


def column(values, shape, dtype=np.uint8, kind="image", **options):
    field = jd.Field(shape, dtype, kind=kind)
    return codec.decode_column(values, field, locate=lambda i: Location(f"record {i}"), **options)


def sampled(pixels, factor):
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor])[1].tobytes()


def jpegs(height, width):
    pixels = photo(height, width)
    for subsampling in (0, 1, 2):
        yield saved(pixels, "JPEG", subsampling=subsampling, quality=90)
        yield saved(pixels, "JPEG", subsampling=subsampling, progressive=True)
    yield saved(pixels, "JPEG", restart_marker_blocks=3, quality=100)
    yield saved(pixels, "JPEG", keep_rgb=True)
    yield saved(pixels, "JPEG", "L")
    yield sampled(pixels, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_411)
    yield sampled(pixels, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_440)


@pytest.mark.parametrize("size", [(1, 1), (3, 4), (37, 51), (64, 48)])
def test_jpeg_equals_tensorflow(tf, size):
    for data in jpegs(*size):
        for channels in (None, 1, 3):
            same_as_tensorflow(tf, data, channels)
        same_as_tensorflow(tf, data, 3, np.uint16)


def test_cmyk_jpeg_equals_tensorflow_with_and_without_the_adobe_segment(tf):
    file = io.BytesIO()
    Image.frombytes("CMYK", (30, 20), photo(20, 30, 4).tobytes()).save(file, "JPEG")
    for data in (file.getvalue(), file.getvalue().replace(b"Adobe", b"Other")):
        same_as_tensorflow(tf, data, 3)
        same_as_tensorflow(tf, data, None)


def test_jpeg_blemishes_that_tensorflow_accepts_decode_alike_and_quietly(tf, capfd):
    data = saved(photo(64, 64), "JPEG", quality=95)
    middle, scan = len(data) // 2, data.index(b"\xff\xda")
    blemished = [
        data[:middle] + bytes(50) + data[middle + 50 :],
        data[:-2] + b"stray bytes here" + data[-2:],
        data[:scan] + b"\1\2\3" + data[scan:],
        data[:11] + b"\7" + data[12:],  # JFIF version 7
        data + b"a trailer",
    ]
    got = [decode(data, 3) for data in blemished]
    assert capfd.readouterr().err == ""
    for data, pixels in zip(blemished, got, strict=True):
        assert_array_equal(pixels, tf.image.decode_jpeg(data, 3))


def test_damaged_jpegs_that_tensorflow_decodes_give_its_pixels(tf):
    rng, decoded = np.random.default_rng(0), 0
    for clean in jpegs(48, 40):
        for _ in range(40):
            data = bytearray(clean)
            data[rng.integers(clean.index(b"\xff\xda"), len(data))] = rng.choice([0, 77, 255])
            try:
                want = tf.image.decode_jpeg(bytes(data), 3)
            except tf.errors.InvalidArgumentError:
                continue
            decoded += 1
            assert_array_equal(decode(bytes(data), 3), want)
    assert decoded > 200


def test_a_fatal_jpeg_fault_after_a_blemish_raises():
    data = saved(photo(64, 64), "JPEG", progressive=True)
    table = data.rindex(b"\xff\xc4")
    broken = data[:table] + b"stray bytes here" + data[table : table + 4] + b"\x1f"
    with pytest.raises(ValueError, match="damaged"):
        decode(broken + data[table + 5 :], 3)


@pytest.mark.parametrize(("colour", "bits"), PNG_KINDS)
def test_every_kind_of_png_equals_tensorflow(tf, colour, bits):
    rng = np.random.default_rng(bits)
    for interlace, size in [(0, (13, 11)), (1, (13, 11)), (1, (2, 1)), (0, (1, 1))]:
        data = random_png(rng, *size, bits, colour, interlace)
        # For grey or palette samples under 8 bits, TensorFlow's added alpha is not opaque.
        wanted = [1, 3] + [4] * (bits >= 8) + [None] * (colour != 4)
        for channels in wanted:
            for dtype in (np.uint8, np.uint16):
                same_as_tensorflow(tf, data, channels, dtype)


def test_png_transparency_and_gamma_equal_tensorflow(tf):
    rng = np.random.default_rng(0)
    coarse = photo(20, 20) // 128 * 200
    files = [
        random_png(rng, 9, 9, 4, 3, extra=chunk(b"tRNS", rng.bytes(9))),
        random_png(rng, 9, 9, 2, 0, extra=chunk(b"tRNS", b"\0\2")),
        saved(coarse, "PNG", transparency=(200, 0, 200)),
        saved(coarse[..., :1], "PNG", transparency=200),
    ]
    for data in files:
        for channels in (None, 1, 3, 4):
            same_as_tensorflow(tf, data, channels)
    for gamma in (chunk(b"gAMA", (45455).to_bytes(4)), chunk(b"sRGB", b"\0")):
        for mode in ("RGB", "RGBA", "P"):
            data = saved(photo(20, 20), "PNG", mode)
            for channels in (1, 3):
                same_as_tensorflow(tf, data[:33] + gamma + data[33:], channels)


@pytest.mark.parametrize("subsampling", [1, 2])
def test_subsampled_cmyk_is_a_few_levels_from_tensorflow(tf, subsampling):
    file = io.BytesIO()
    inks = Image.frombytes("CMYK", (30, 20), photo(20, 30, 4).tobytes())
    inks.save(file, "JPEG", subsampling=subsampling)
    want = tf.image.decode_image(file.getvalue(), 3).numpy().astype(int)
    assert np.abs(decode(file.getvalue(), 3) - want).max() <= 6


def test_bmp_gif_and_webp_equal_tensorflow(tf):
    pixels = photo(21, 18)
    for data in (saved(pixels, "BMP"), saved(pixels, "GIF")):
        same_as_tensorflow(tf, data, 3)
    same_as_tensorflow(tf, saved(pixels, "BMP", "L"), None)
    for format, options in [("WEBP", {"lossless": True}), ("TIFF", {"compression": "tiff_lzw"})]:
        assert_array_equal(decode(saved(pixels, format, **options), 3), pixels)


def test_float_png_is_the_bytes_of_rgba(tf):
    depth = np.random.default_rng(0).normal(size=(7, 5, 1)).astype(np.float32)
    data = tf.image.encode_png(depth.view(np.uint8)).numpy()
    assert_array_equal(decode(data, 1, np.float32), depth, strict=True)
    assert_array_equal(column([data] * 3, (7, 5, 1), np.float32)[2], depth, strict=True)
    assert_array_equal(tf.image.decode_png(codec.encode_png(depth)), depth.view(np.uint8))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_tensorflow_reads_the_pngs_we_write(tf, dtype):
    for channels in (1, 3, 4):
        pixels = np.random.default_rng(0).integers(0, 1 << 16, (6, 9, channels)).astype(dtype)
        assert_array_equal(tf.image.decode_png(codec.encode_png(pixels), dtype=dtype), pixels)
    with pytest.raises(ValueError, match="int32"):
        codec.encode_png(np.zeros((2, 2, 3), np.int32))


def test_a_column_of_small_pngs_equals_tensorflow(tf):
    rng = np.random.default_rng(0)
    kinds = [PNG_KINDS[i] for i in rng.integers(len(PNG_KINDS), size=150)] + [(0, 8)] * 400
    files = [random_png(rng, 28, 28, b, c, i % 7 == 0) for i, (c, b) in enumerate(kinds)]
    files[5] = saved(photo(28, 28), "JPEG")
    want = np.stack([tf.image.decode_image(data, 3) for data in files])
    assert_array_equal(column(files, (28, 28, 3)), want, strict=True)


@pytest.mark.parametrize(("colour", "bits"), PNG_KINDS)
def test_large_pngs_equal_tensorflow(tf, colour, bits):
    data = random_png(np.random.default_rng(bits), 70, 90, bits, colour)
    for channels in (1, 3):
        same_as_tensorflow(tf, data, channels)


@pytest.mark.parametrize("side", [8, 80])
def test_every_chunk_of_a_png_is_checked(side, capfd):
    data = saved(photo(side, side), "PNG")
    renamed = chunk(b"tRNS", bytes(6)).replace(b"tRNS", b"tRNs")
    for extra, reason in [(renamed, "checksum mismatch"), (chunk(b"t\0NS", b""), "invalid name")]:
        for at in (33, -12):
            with pytest.raises(jd.DataError, match=f"record 1: .*{reason}"):
                column([data, data[:at] + extra + data[at:]], (side, side, 3))
    assert capfd.readouterr().err == ""


def test_grey_with_alpha_is_written_as_pillow_reads_it():
    pixels = photo(6, 9, 2)
    assert_array_equal(Image.open(io.BytesIO(codec.encode_png(pixels))), pixels)


def test_a_damaged_png_among_many_is_named():
    files = [saved(photo(8, 8, seed=i), "PNG") for i in range(9)]
    files[6] = files[6][:60] + bytes([files[6][60] ^ 1]) + files[6][61:]
    with pytest.raises(jd.DataError, match="record 6: the PNG has a checksum mismatch"):
        column(files, (8, 8, 3))


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_an_odd_size_is_an_error_only_in_a_batch(format):
    files = [saved(photo(h, 8, seed=i), format) for i, h in enumerate((8, 5, 8, 6))]
    with pytest.raises(jd.DataError, match="record 1: the image is 5x8.*8x8.*image_size="):
        column(files, (8, 8, 3))
    for shape, decoding in [((8, 8, 3), ANY_SHAPE), ((None, None, 3), STRICT)]:
        for pixels, data in zip(column(files, shape, decoding=decoding), files, strict=True):
            assert_array_equal(pixels, decode(data))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_applies_when_asked(format):
    for orientation in range(1, 9):
        data = saved(photo(12, 20), format, orientation=orientation)
        want = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert codec.open_image(data, exif=True).size == want.shape[:2]
        assert np.abs(decode(data, exif=True) - want.astype(int)).max() <= 6
        assert format == "TIFF" or decode(data).shape == (12, 20, 3)


def test_only_bytes_that_tensorflow_decodes_alike_are_portable():
    pixels = photo(8, 8)
    files = [saved(pixels, "JPEG"), saved(pixels, "PNG")]
    files += [saved(pixels, "JPEG", orientation=3), saved(pixels, "TIFF")]
    encoded = column(files, (8, 8, 3), decoding=ENCODED, exif=True)
    assert [item.portable for item in encoded] == [True, True, False, False]
    assert [item.data for item in encoded] == files


def test_the_upper_rows_of_a_jpeg_decode_exactly_without_the_rest():
    for data in jpegs(170, 40):
        (encoded,) = column([data], (None, None, 3), decoding=ENCODED)
        whole = encoded.decode()
        for rows in range(1, 171):
            assert_array_equal(encoded.decode(rows=rows), whole[:rows])
        (cut,) = column([data[:-20]], (None, None, 3), decoding=ENCODED)
        with pytest.raises(jd.DataError, match="record 0: the JPEG is truncated"):
            cut.decode(rows=1)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "WEBP"])
def test_a_file_cut_anywhere_raises_quietly(format, capfd):
    data = saved(photo(12, 12), format)
    for length in range(len(data)):
        with pytest.raises(ValueError):
            decode(data[:length], 3)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "GIF", "WEBP"])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_random_damage_gives_pixels_or_a_value_error_quietly(format, capfd):
    rng, pixels = np.random.default_rng(0), photo(16, 16)
    clean = saved(pixels, format)
    for _ in range(300):
        data = bytearray(clean)
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        try:
            got = decode(bytes(data), 3)
        except ValueError:
            continue
        assert format != "PNG" or np.array_equal(got, pixels)
    assert capfd.readouterr().err == ""


def test_pngs_that_make_libpng_complain_are_handled_quietly(capfd):
    data = saved(photo(9, 9), "PNG")
    profile = chunk(b"iCCP", b"x\0\0" + zlib.compress(b"too short"))
    assert_array_equal(decode(data[:33] + profile + data[33:]), photo(9, 9))
    for lines, reason in [(b"\7ab\0cd", "filter"), (b"\0ab", "Not enough")]:
        with pytest.raises(ValueError, match=reason):
            decode(png_of(2, 2, 8, 0, zlib.compress(lines)))
    assert capfd.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_huge_images_are_refused_under_a_memory_cap(tmp_path):
    jpeg, bmp = bytearray(saved(photo(8, 8), "JPEG")), bytearray(saved(photo(8, 8), "BMP"))
    frame = jpeg.index(b"\xff\xc0")
    jpeg[frame + 5 : frame + 9] = (30000).to_bytes(2) * 2
    bmp[18:26] = (30000).to_bytes(4, "little") * 2
    packer = zlib.compressobj(1)
    zeros = b"".join(packer.compress(bytes(1 << 20)) for _ in range(128)) + packer.flush()
    files = [jpeg, bmp, png_of(30000, 30000, 8, 2, zeros), png_of(8, 8, 8, 2, zeros)]
    for i, data in enumerate(files):
        (tmp_path / str(i)).write_bytes(data)
    script = """
import cv2, imagecodecs._png, numpy, pathlib, resource, simplejpeg, PIL.BmpImagePlugin
from jaxdata._images import codec
used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (64 << 20),) * 2)
for name in "0123":
    try:
        file = codec.open_image(pathlib.Path(name).read_bytes())
        print(file.decode(3, numpy.dtype("u1"), False).shape)
    except ValueError as error:
        print(error)
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    *refusals, overfull = run.stdout.decode().splitlines()
    assert ["limit" in line for line in refusals] == [True] * 3, run.stderr
    assert overfull == "(8, 8, 3)"


@pytest.mark.parametrize("size", [(224, 224), (45, 60), (30, 40), (17, 200), (1, 1), (90, 120)])
@pytest.mark.parametrize("antialias", [False, True])
def test_resize_is_within_rounding_of_tensorflow(tf, size, antialias):
    rng = np.random.default_rng(0)
    for dtype in (np.uint8, np.uint16, np.int32, np.float32):
        for channels in (1, 2, 3, 4, 6):
            pixels = rng.integers(0, 256 if dtype == np.uint8 else 4096, (90, 120, channels))
            got = resize(pixels.astype(dtype), size, antialias=antialias)
            want = tf.image.resize(pixels, size, antialias=antialias).numpy()
            assert (got.dtype, got.shape) == (dtype, want.shape)
            assert np.abs(got - want).max() <= (0.1 if dtype == np.float32 else 1.01)


@pytest.mark.parametrize("width", [1, 4096, 9000])
def test_resize_of_very_narrow_and_wide_images_is_within_rounding(tf, width):
    pixels = np.random.default_rng(0).integers(0, 256, (5, width, 3), np.uint8)
    want = tf.image.resize(pixels, (7, 224)).numpy()
    assert np.abs(resize(pixels, (7, 224)) - want).max() <= 1.01


def test_masks_resize_exactly_as_tensorflows_nearest(tf):
    rng = np.random.default_rng(0)
    for height, width, *size in rng.integers(1, 120, (60, 4)).tolist():
        mask = rng.integers(0, 256, (height, width, 1), np.uint8)
        got = column([saved(mask, "PNG")], (*size, 1), kind="mask", size=tuple(size))
        assert_array_equal(got[0], tf.image.resize(mask, size, "nearest"))


def test_a_jpeg_with_unusual_chroma_sampling_is_close_to_tensorflow(tf):
    # Relabelled as 4:1:0. The pixels are then arbitrary, but the same for any decoder.
    data = bytearray(sampled(np.full((32, 64, 3), 128, np.uint8), 0x411111))
    frame = data.index(b"\xff\xc0")
    data[frame + 11] = 0x42
    for channels in (1, 3):
        want = tf.image.decode_jpeg(bytes(data), channels).numpy().astype(int)
        assert np.abs(decode(bytes(data), channels) - want).max() <= 6


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "dtype"), [(1, np.uint16), (3, np.uint8), (4, np.uint16)])
def test_a_large_image_is_written_as_tensorflow_reads_it(tf, channels, dtype):
    pixels = np.random.default_rng(0).integers(0, 600, (1500, 1500, channels)).astype(dtype)
    data = codec.encode_png(pixels[::-1])
    np.testing.assert_array_equal(tf.io.decode_png(data, dtype=dtype), pixels[::-1])
    np.testing.assert_array_equal(decode(data, dtype=dtype), pixels[::-1])
