"""jaxdata's pipelines, with default settings unless a case says otherwise."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import jaxdata as jd


def fashion(_: Path, batch: int = 128) -> Iterable[Any]:
    """Shuffled Fashion-MNIST."""
    return jd.load("fashion_mnist", download=False).stream(batch)


def fashion_tenfold(data: Path) -> Iterable[Any]:
    """Ten copies of Fashion-MNIST."""
    return jd.from_tfrecords(data / "tenfold").stream(128)


def jpeg(
    data: Path, name: str = "train", cache: bool = False, threads: int | None = None
) -> Iterable[Any]:
    """Whole JPEGs at 224x224."""
    dataset = jd.from_tfrecords(data / f"{name}-*", image_size=(224, 224), cache=cache)
    return dataset.stream(128, threads=threads)


def crop(data: Path, threads: int | None = None) -> Iterable[Any]:
    """JPEGs with a random resized crop and a flip."""
    transform = jd.images.random_resized_crop(224, flip=True)
    return jd.from_tfrecords(data / "train-*", cache=False).stream(
        128, transform=transform, threads=threads
    )


def records(data: Path, pattern: str = "small-*", cache: bool | str = False) -> Iterable[Any]:
    """One ordered pass over small Examples, inferring their schema."""
    return jd.from_tfrecords(data / pattern, cache=cache).batches(1024)


def switches(_: Path) -> dict[str, float]:
    """5,000 batches, each from a random one of 1,000 classes in 1.3 million rows."""
    began = time.perf_counter()
    rng = np.random.default_rng(0)
    rows = {
        "x": rng.random((1_300_000, 16), np.float32),
        "label": rng.integers(1000, size=1_300_000),
    }
    streams = {k: part.stream(64) for k, part in jd.from_arrays(rows).groups("label").items()}
    for label in rng.integers(1000, size=5000):
        if (next(streams[label])["label"] != label).any():
            raise AssertionError(f"a batch of class {label} held another class")
    seconds = time.perf_counter() - began
    return {"rate": 5000 * 64 / seconds, "seconds": seconds}


class _Billion:
    def __init__(self) -> None:
        self.spec = {"id": jd.Field((), np.int64)}

    def __len__(self) -> int:
        return 10**9

    def read(self, indices: np.ndarray, fields: list[str]) -> dict[str, np.ndarray]:
        return {"id": indices}


def seek(_: Path) -> dict[str, float]:
    """Batch number 10**9 of a billion rows, from nothing."""
    began = time.perf_counter()
    jd.Dataset(_Billion()).stream(128).at(10**9)
    seconds = time.perf_counter() - began
    return {"rate": 128 / seconds, "seconds": seconds}
