"""Time the input pipeline on your own data, and say what to change.

It times a shuffled stream as training would use it, then reading, decoding and transfer to
the device apart, on one thread and without the cache. Of videos it takes 16 frames.

figures:
  first batch  from opening the source; it includes building the cache, so run twice to see both
  examples/s   of the stream, over --seconds
  reading      fetching, checking and parsing one batch's records and image headers
  decoding     the further time to decode and resize its images or sounds
  transfer     putting it on the devices, without overlap

examples:
  jaxdata bench fashion_mnist
  jaxdata bench photos/ --image-size 224 --no-cache --threads 8
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from time import perf_counter, process_time
from typing import Any

import numpy as np

import jaxdata as jd
from jaxdata import Dataset
from jaxdata._cli.common import Report, counted, in_bytes
from jaxdata._cli.flags import (
    count,
    declare,
    positive,
    whole,
)
from jaxdata._cli.source import Loader, add_source
from jaxdata._core.fields import PICTURES, Batch
from jaxdata._core.source import ENCODED, STRICT, Decoding
from jaxdata._core.workers.threads import default_threads


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_source(parser)
    declare(
        parser,
        {
            "batch_size": (count, "rows in a batch", 128),
            "seconds": (positive, "time to stream for", 3),
            "threads": (whole, "decoding threads (default: one per core)"),
            "processes": (whole, "worker processes instead", 0),
            "blocks": (bool, "shuffle by blocks, as suits remote storage"),
        },
    )


def run(args: Namespace) -> Report:
    """Measure, and advise."""
    loader = Loader(args)
    began = perf_counter()
    dataset = _clips(loader.open())
    shuffle = jd.Blocks() if args.blocks else True
    with dataset.stream(
        args.batch_size, shuffle=shuffle, threads=args.threads, processes=args.processes
    ) as stream:
        batch = next(stream)
        started, cpu_started = perf_counter(), process_time()
        rate = args.batch_size / _seconds_per_call(lambda: next(stream), args.seconds)
        busy = (process_time() - cpu_started) / (perf_counter() - started)
    view = dataset._view
    has_images = any(field.kind in (*PICTURES, "audio") for field in view.spec.values())
    # Resizing would decode the images.
    undecoded = ENCODED._replace(borrowed=view.fields)
    reading = _read_time(loader.open(cache=False, image_size=None), undecoded, args)
    whole = _read_time(_clips(loader.open(cache=False)), STRICT, args) if has_images else 0
    transfer, device = _transfer({n: v for n, v in batch.items() if v.dtype.kind in "biuf"}, args)
    seconds = {"reading": reading, "decoding": max(whole - reading, 0), "transfer": transfer}
    data = {
        "source": args.source,
        "rows": len(dataset),
        "batch_size": args.batch_size,
        "threads": default_threads() if args.threads is None else args.threads,
        "processes": args.processes,
        "busy_cores": busy,
        "device": device,
        "cached": view.is_decoded,
        "remote": view.source.remote,
        "decoded_bytes": view.row_size() * len(dataset),
        "first_batch_seconds": started - began,
        "examples_per_second": rate,
        "seconds_per_batch": seconds,
        "shares": {stage: spent / sum(seconds.values()) for stage, spent in seconds.items()},
    }
    data["advice"] = list(suggestions(data, args.blocks, "image_size" in args, has_images))
    return Report(data, _text(data))


def _clips(dataset: Dataset) -> Dataset:
    """A batch of whole videos would not fit in memory."""
    has_videos = any(field.kind == "video" for field in dataset.spec.values())
    return dataset.map(jd.video.center_clip(16)) if has_videos else dataset


def _seconds_per_call(call: Callable[[], object], seconds: float) -> float:
    """The mean time of a call, after a warm-up that uses up whatever was read ahead."""
    for span in (seconds / 5, seconds):
        began, calls = perf_counter(), 0
        while not calls or perf_counter() - began < span:
            call()
            calls += 1
    return (perf_counter() - began) / calls


def _read_time(dataset: Dataset, decoding: Decoding, args: Namespace) -> float:
    """Seconds to read a batch of rows that are scattered, or with --blocks adjacent."""
    random = np.random.default_rng()

    def read() -> None:
        rows = random.integers(len(dataset), size=args.batch_size)
        if args.blocks:
            rows = (rows[0] + np.arange(len(rows))) % len(dataset)
        dataset._view.read(rows, decoding)

    return _seconds_per_call(read, args.seconds / 4)


def _transfer(batch: Batch, args: Namespace) -> tuple[float, str]:
    """Seconds to put a batch on the devices, and what they are."""
    from jax import block_until_ready, device_put, devices

    seconds = _seconds_per_call(lambda: block_until_ready(device_put(batch)), args.seconds / 6)
    return seconds, devices()[0].device_kind


def suggestions(
    found: dict[str, Any], blocks: bool, resized: bool, images: bool = True
) -> Iterator[str]:
    """What to change, given the measurements."""
    seconds, size = found["seconds_per_batch"], in_bytes(found["decoded_bytes"])
    slowest, cores = max(seconds, key=seconds.get), default_threads()
    if found["cached"]:
        yield "The rows are already decoded, so training pays for neither reading nor decoding."
    if slowest == "transfer":
        first = "Keep pixels uint8 until the step converts them" if images else "Use larger batches"
        yield (
            f"Transfer costs most. {first}, select only the fields you use, and "
            "let fit or to_device overlap transfers with compute."
        )
    if slowest == "transfer" or found["cached"]:
        return
    yield f"{slowest.capitalize()} costs most. cache=True (--cache) does it once, into {size}."
    threads = 0 if found.get("processes") else min(found["threads"], cores)
    # Threads that wait for a disk keep far less than one core busy, and processes wouldn't help.
    if 0.8 <= found.get("busy_cores", 0) < 0.7 * threads:
        yield (
            f"The threads kept {found['busy_cores']:.1f} of {cores} cores busy, as they share "
            f"Python's interpreter lock. Try processes={cores} (--processes {cores})."
        )
    if slowest == "decoding" and resized:
        yield "Store the images at the size you train on: jaxdata convert --image-size."
    if slowest == "reading" and not blocks:
        yield "On slow storage, shuffle=jaxdata.Blocks() (--blocks) saves a request per row."


def _text(found: dict[str, Any]) -> str:
    route = "decoded columns" if found["cached"] else "files"
    stages = [
        f"  {stage:10}{found['shares'][stage]:4.0%} {spent * 1000:9.2f} ms"
        for stage, spent in found["seconds_per_batch"].items()
    ]
    lines = [
        f"{found['source']}: {counted(found['rows'], 'row')}, batches of {found['batch_size']}",
        f"first batch  {found['first_batch_seconds']:.2f} s, opening and any caching included",
        f"stream       {found['examples_per_second']:,.0f} examples/s from {route}",
        f"One batch without the cache, on one thread, to {found['device']}:",
    ]
    return "\n".join([*lines, *stages, *found["advice"]])
