"""Measures one case in this process, and prints its figures as the last line."""

import importlib
import json
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import WORKS

_WARM_SECONDS = 1.5
_SECONDS = 3
_IMAGES = ("jpeg", "large", "tar", "episodes", "device")


def _rows(batch: dict[str, Any]) -> int:
    return len(next(iter(batch.values())))


def rate(batches: Iterator[Any], size: int, seconds: float) -> float:
    """Examples a second, in batches of `size`."""
    count, run, began = 0, 2, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        # The clock is read seldom, since a batch can take less time than reading it does.
        run = 2 * run if elapsed < seconds / 50 and count else run
        for _ in range(run):
            next(batches)
        count += run
    return count * size / elapsed


def measure(work_name: str, call: str, options: dict, data: Path, launched: float) -> dict:
    """Examples per second, seconds from process start to the first batch, and peak megabytes."""
    work = WORKS[work_name]
    # Peers get the allocator state that jaxdata gives itself, for small batches or large ones.
    np.empty((31 if work.data in _IMAGES else 4) << 20, np.uint8)
    module, function = call.split(".")
    make = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    began = time.perf_counter()
    made = make(data / work.data, **options)
    if isinstance(made, dict):
        figures = made
    else:
        batches = iter(made)
        size = _rows(next(batches))
        figures = {"first": time.time() - launched}
        if work.once:
            rows = size + sum(map(_rows, batches))
            figures["rate"] = rows / (time.perf_counter() - began)
        else:
            rate(batches, size, _WARM_SECONDS)
            figures["rate"] = rate(batches, size, _SECONDS)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return figures | {"memory": peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)}


if __name__ == "__main__":
    work, call, options, data, launched = sys.argv[1:]
    print(json.dumps(measure(work, call, json.loads(options), Path(data), float(launched))))
