"""Decoding less: shrunk caches and reduced-scale decoding.

`python -m benchmarks.lossy DATA` prints their pixel error and their effect on accuracy. DATA is the
folder in which `benchmarks.run --only small large` made its files.
"""

import functools
import itertools
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import jaxdata as jd

_LARGE = 24


def make_large(folder: Path, photos: Path) -> None:
    """Photographs enlarged to 4000x3000, with a camera's noise, at quality 90."""
    import cv2

    rng, paths = np.random.default_rng(0), sorted(photos.rglob("*.jpg"))
    (folder / "photos").mkdir()
    for i in range(_LARGE):
        picture = cv2.resize(cv2.imread(str(paths[i % len(paths)])), (4000, 3000))
        noisy = picture + 2 * rng.standard_normal((3000, 4000, 1), np.float32)
        quality = [cv2.IMWRITE_JPEG_QUALITY, 90]
        cv2.imwrite(
            str(folder / "photos" / f"{i}.jpg"), noisy.clip(0, 255).astype(np.uint8), quality
        )


def _large(data: Path, fast: bool) -> jd.Dataset:
    return jd.from_images(data / "photos", image_size=224, cache=False, fast_decode=fast)


def large(data: Path, fast: bool) -> Iterable[Any]:
    """Large photographs to 224x224."""
    return _large(data, fast).stream(8)


def _shrunk(data: Path, quality: int | None) -> jd.Dataset:
    photos = jd.from_tfrecords(data / "train-*", cache=False)
    small = photos.map(jd.images.resize_shorter(256, method="area"))
    return small.cache(data / "shrunk", jpeg_quality=quality)


def crop(data: Path, quality: int | None = None) -> Iterable[Any]:
    """Random resized crops and flips from a cache whose shorter side is 256."""
    transform = jd.images.random_resized_crop(224, flip=True)
    return _shrunk(data, quality).stream(128, transform=transform)


def tf_crop(data: Path, quality: int | None = None) -> Iterable[Any]:
    """The same from pixels or JPEGs in tf.data's memory."""
    import tensorflow as tf

    from benchmarks import tf_data

    rows = _shrunk(data, None)
    images: Any = np.stack(rows.column("image"))
    if quality:
        images = [tf.io.encode_jpeg(image, quality=quality).numpy() for image in images]
    examples = tf.data.Dataset.from_tensor_slices({"image": images, "label": rows.column("label")})
    return tf_data.crops(examples.cache().shuffle(len(rows)).repeat())


def _error(what: str, exact: np.ndarray, lossy: np.ndarray) -> None:
    error = exact.astype(np.float32) - lossy
    psnr = 10 * np.log10(255**2 / np.square(error).mean())
    print(f"{what}: mean error {np.abs(error).mean():.2f} levels, PSNR {psnr:.1f} dB")


def _pixel_errors(data: Path) -> None:
    def centres(dataset: jd.Dataset) -> np.ndarray:
        crop = jd.images.center_crop(224, resize=256, antialias=True)
        return dataset[:200].map(crop).column("image")

    exact = centres(jd.from_tfrecords(data / "jpeg" / "train-*", cache=False))
    for what, quality in [("pixel cache", None), ("JPEG cache", 90)]:
        _error(what, exact, centres(_shrunk(data / "jpeg", quality)))
    full, fast = (_large(data / "large", fast).column("image") for fast in (False, True))
    _error("fast_decode against full decoding", full, fast)
    whole = jd.from_images(data / "large" / "photos", cache=False)
    smooth = whole.map(jd.images.resize(224, method="area")).column("image")
    _error("full decoding against an area average", smooth, full)
    _error("fast_decode against an area average", smooth, fast)


def _accuracies(folder: Path) -> None:
    """Fashion-MNIST enlarged to 224x224 JPEGs, and brought back to 28x28 by each route."""
    import cv2
    import optax
    from flax import nnx

    def enlarged(example: dict[str, Any]) -> dict[str, Any]:
        picture = cv2.resize(example["image"], (224, 224), interpolation=cv2.INTER_CUBIC)
        return {"image": cv2.imencode(".jpg", picture)[1].tobytes(), "label": example["label"]}

    train, test = jd.load("fashion_mnist", split=["train", "test"], download=False)
    jd.write_tfrecords(jd.concat([train, test]).map(enlarged), folder / "large")
    spec = {"image": jd.Field((224, 224, 1), np.uint8, kind="image")}
    files = functools.partial(jd.from_tfrecords, folder / "large-*", spec=spec, cache=False)
    small, resize = files().map(jd.images.resize_shorter(32, method="area")), jd.images.resize(28)
    routes = {
        "full decoding": files(image_size=28),
        "fast_decode": files(image_size=28, fast_decode=True),
        "pixel cache": small.cache().map(resize),
        "JPEG cache": small.cache(jpeg_quality=90).map(resize),
    }
    for what, route in routes.items():
        rows, scores = route.cache(folder / "cache"), []
        for seed in range(3):
            model = jd.models.MLP(784, 10, rngs=nnx.Rngs(seed))
            stream, prepare = (
                rows[: len(train)].stream(128, seed=seed),
                jd.preprocess.preprocess_batch,
            )
            tx = optax.adam(optax.cosine_decay_schedule(2e-3, 4000))
            jd.fit(model, tx, stream, steps=4000, preprocess=prepare, progress=False)
            scores.append(jd.evaluate(model, rows[len(train) :], preprocess=prepare)["accuracy"])
        print(f"{what}: accuracy {np.mean(scores):.4f} ({min(scores):.4f} to {max(scores):.4f})")


if __name__ == "__main__":
    _pixel_errors(Path(sys.argv[1]))
    with tempfile.TemporaryDirectory() as scratch:
        _accuracies(Path(scratch))


def make_tiny(folder: Path, _: Path) -> None:
    """Records of 16x16 JPEGs, whose decoding takes so little time that Python's share shows."""
    import simplejpeg

    pixels = np.random.default_rng(0).integers(0, 256, (4096, 4, 4, 3), np.uint8)
    (files := folder / "files").mkdir()
    for i, blocks in enumerate(pixels.repeat(4, 1).repeat(4, 2)):
        (files / str(i % 10)).mkdir(exist_ok=True)
        data = simplejpeg.encode_jpeg(blocks, colorsubsampling="420")
        (files / str(i % 10) / f"{i}.jpg").write_bytes(data)
    images = jd.from_images(files, cache=False).select("image", "label")
    jd.write_tfrecords(images, folder / "train", shards=4)


def tiny_crop(data: Path) -> Iterable[Any]:
    """Random resized crops of the records to 8x8, on the caller's thread."""
    crop = jd.images.random_resized_crop(8, flip=True)
    return jd.from_tfrecords(data / "train-*", cache=False).stream(128, transform=crop, threads=0)


def bare_crop(data: Path) -> Iterable[Any]:
    """Only decoding, resizing and flipping: the files are in memory, and the boxes drawn before."""
    import cv2
    import simplejpeg

    cv2.setNumThreads(1)
    files = [path.read_bytes() for path in sorted(data.glob("files/*/*.jpg"))]
    boxes = np.random.default_rng(0).integers((0, 0, 8, 8, 0), (5, 5, 13, 13, 2), (len(files), 5))
    rows = itertools.cycle(zip(files, boxes.tolist(), strict=True))
    buffer = np.empty((16, 16, 3), np.uint8)
    while True:
        batch = np.empty((128, 8, 8, 3), np.uint8)
        for out, (file, (top, left, height, width, flip)) in zip(batch, rows, strict=False):
            pixels = simplejpeg.decode_jpeg(file, fastdct=True, buffer=buffer)
            cv2.resize(pixels[top : top + height, left : left + width], (8, 8), dst=out)
            if flip:
                cv2.flip(out, 1, dst=out)
        yield {"image": batch}
