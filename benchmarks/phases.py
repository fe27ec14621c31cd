"""Streams whose plan changes, finding a row's steps, and weights on rows."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import jaxdata as jd


class _Numbered:
    """Rows that take no memory."""

    def __init__(self, count: int) -> None:
        self.count, self.spec = count, {"id": jd.Field((), np.int64)}

    def __len__(self) -> int:
        return self.count

    def read(self, indices: np.ndarray, fields: list[str]) -> dict[str, np.ndarray]:
        return {"id": indices}


def _timed(call: Callable[[], object]) -> dict[str, float]:
    began = time.perf_counter()
    call()
    return {"seconds": time.perf_counter() - began}


def fashion(_: Path, phased: bool, mixed: bool = False) -> Iterable[Any]:
    """Fashion-MNIST, alone or as a mix of its halves, with a new phase every 10,000 steps."""
    ds = jd.load("fashion_mnist", download=False)

    def make(seed: int) -> jd.Stream:
        if mixed:
            return jd.mix([ds[:30_000], ds[30_000:]], 128, weights=[2 + seed % 2, 1], seed=seed)
        return ds.stream(128, seed=seed)

    stream = make(0)
    for i in range(1, 100 if phased else 1):
        stream = stream.then(10_000 * i, make(i))
    return stream


def seek(_: Path) -> dict[str, float]:
    """The first `at(10**10)` of 1,000 phases, whose weights and batch sizes change."""
    datasets = [jd.Dataset(_Numbered(count)) for count in (10**9, 10**7, 10**5)]
    stream = jd.mix(datasets, 128)
    for i in range(1, 1000):
        later = jd.mix(datasets, 128 << i % 2, weights=[1000 - i, 100, i])
        stream = stream.then(10**6 * i + 1, later)
    return _timed(lambda: stream.at(10**10))


def steps(_: Path, mixed: bool = False) -> dict[str, float]:
    """The steps of one row in 100 epochs of 3 million."""
    ds, stop = jd.Dataset(_Numbered(3_000_000)), 100 * 3_000_000 // 250
    if mixed:
        stream = jd.mix({"a": ds, "b": ds[:1000]}, 500)
        return _timed(lambda: stream.steps(1_234_567, dataset="a", stop=stop))
    return _timed(lambda: ds.stream(250).steps(1_234_567, stop=stop))


def weights(_: Path) -> Iterable[Any]:
    """Weights on 100 million rows. The peak memory includes their 100 MB."""
    count = 100_000_000
    given = np.random.default_rng(0).integers(0, 256, count, np.uint8)
    return jd.Dataset(_Numbered(count)).stream(128, weights=given, threads=0)
