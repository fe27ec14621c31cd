"""Transforms on threads and in worker processes, ours and the peers'."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers


def _loop(example: dict[str, Any], rng: Any = None) -> dict[str, Any]:
    """About a millisecond of pure Python."""
    total, pixels = 0, example["image"].ravel().tolist()
    for _ in range(25):
        for pixel in pixels:
            total = (31 * total + pixel) % 65521
    return {**example, "total": total}


def python(_: Path, **workers: int) -> Iterable[Any]:
    """Fashion-MNIST through a pure-Python transform."""
    import jaxdata as jd

    return jd.load("fashion_mnist", download=False).stream(128, transform=_loop, **workers)


def nothing(_: Path) -> Iterable[Any]:
    """Fashion-MNIST through a transform that does nothing."""
    import jaxdata as jd

    return jd.load("fashion_mnist", download=False).stream(128, transform=lambda row, rng: row)


class _Rows:
    def __init__(self, data: Path) -> None:
        self._images, self._labels = peers.fashion_arrays(data)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return _loop({"image": self._images[index], "label": self._labels[index]})


def torch_python(data: Path) -> Iterable[Any]:
    """The same in two DataLoader workers, with no pause between epochs."""
    from torch.utils import data as td

    rows: Any = _Rows(data)
    return td.DataLoader(
        rows, 128, sampler=td.RandomSampler(rows, num_samples=10**9), num_workers=2
    )


def grain_python(data: Path) -> Iterable[Any]:
    """The same in two of Grain's workers."""
    return peers.grain_batches(_Rows(data), None, 0, 2)


def handover(data: Path) -> dict[str, float]:
    """Crops of JPEGs in two processes, and what receiving them costs the main one."""
    import psutil

    import jaxdata as jd

    def seconds() -> np.ndarray:
        workers = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
        return np.array([time.perf_counter(), time.process_time(), workers])

    crop = jd.images.random_resized_crop(224, flip=True)
    photos = jd.from_tfrecords(data / "train-*", cache=False)
    with photos.stream(128, transform=crop, processes=2) as stream:
        for count in (10, 50):
            began = seconds()
            for _ in range(count):
                next(stream)["image"].reshape(-1)[
                    ::4096
                ].sum()  # maps every page, as training would
        wall, main, workers = seconds() - began
    return {"rate": count * 128 / wall, "main_cpu": main / workers}
