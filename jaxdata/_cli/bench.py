"""Time the input pipeline on your own data, and say what to change.

It times a shuffled stream as training would use it, then reading, decoding and transfer to
the device apart, on one thread and without the cache.

examples:
  jaxdata bench fashion_mnist
  jaxdata bench photos/ --image-size 224 --no-cache --threads 8
"""

import argparse
import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import jaxdata as jd
from jaxdata._cli import source
from jaxdata._cli.common import Report, at_least, counted, in_bytes, positive
from jaxdata._core.errors import Location
from jaxdata._core.fields import PICTURES, Batch, is_dense
from jaxdata._core.source import ENCODED
from jaxdata._core.view import View
from jaxdata._core.workers.threads import default_threads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("source", metavar="SOURCE", help=source.HELP)
    add("--batch-size", type=at_least(1), default=128, metavar="N", help="(default: 128)")
    add("--seconds", type=positive, default=3, metavar="S", help="time to stream for (default: 3)")
    add("--threads", type=at_least(0), metavar="N", help="decoding threads (default: one per core)")
    add("--processes", type=at_least(0), default=0, metavar="N", help="worker processes instead")
    add("--blocks", action="store_true", help="shuffle by blocks, as suits remote storage")
    caching = parser.add_mutually_exclusive_group().add_argument
    caching("--cache", action="store_true", default="auto", help="cache, whatever the size")
    caching("--no-cache", action="store_false", dest="cache", default="auto", help="never cache")
    source.add_arguments(parser)


def run(args: argparse.Namespace) -> Report:
    """Measure, and advise."""
    kind = source.kind_of(args)
    opening, dataset = _timed(source.open_source, args, kind)
    view = dataset._view
    shuffle = jd.Blocks() if args.blocks else True
    with dataset.stream(
        args.batch_size, shuffle=shuffle, threads=args.threads, processes=args.processes
    ) as stream:
        first, batch = _timed(next, stream)
        began = time.process_time(), time.perf_counter()
        rate = _rate(lambda: next(stream), args.seconds) * args.batch_size
        busy = (time.process_time() - began[0]) / (time.perf_counter() - began[1])
    plain = stored = view
    if kind != "csv":
        plain = stored = source.open_source(args, kind, cache=False)._view
    if args.image_size:  # resizing would decode the images
        stored = source.open_source(args, kind, cache=False, image_size=None)._view
    reading, decoding = _read_and_decode(plain, stored, args)
    transfer, device = _transfer({n: batch[n] for n, f in view.spec.items() if is_dense(f)}, args)
    seconds = {"reading": reading, "decoding": decoding, "transfer": transfer}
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
        "first_batch_seconds": opening + first,
        "examples_per_second": rate,
        "seconds_per_batch": seconds,
        "shares": {stage: spent / sum(seconds.values()) for stage, spent in seconds.items()},
    }
    data["advice"] = advise(data, args.blocks, args.image_size is not None, _has_images(view))
    return Report(data, _text(data))


def _has_images(view: View) -> bool:
    return any(field.kind in PICTURES for field in view.spec.values())


def _timed(call: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = call(*args)
    return time.perf_counter() - began, result


def _rate(call: Callable[[], object], seconds: float) -> float:
    """Calls per second, after a warm-up that uses up whatever was read ahead."""
    for span in (seconds / 5, seconds):
        began, calls = time.perf_counter(), 0
        while (spent := time.perf_counter() - began) < span or not calls:
            call()
            calls += 1
    return calls / spent


def _read_and_decode(plain: View, stored: View, args: argparse.Namespace) -> tuple[float, float]:
    """Median seconds to read a batch's records, and to decode their images."""
    random, length, count = np.random.default_rng(1), len(plain.rows), args.batch_size
    has_images = _has_images(plain)
    reading: list[float] = []
    decoding: list[float] = []
    deadline = time.perf_counter() + args.seconds / 2
    while len(reading) < 3 or (time.perf_counter() < deadline and len(reading) < 200):
        rows = random.integers(length, size=count)
        rows = (rows[0] + np.arange(count)) % length if args.blocks else rows
        first, batch = _timed(stored.read, rows, ENCODED)
        headers = _timed(_parse_headers, batch, stored)[0] if has_images else 0
        reading.append(max(first - headers, 0))
        if has_images:
            # The first read may have come from the disk; these two both come from its cache.
            again = _timed(stored.read, rows, ENCODED)[0]
            decoding.append(_timed(plain.read, rows)[0] - (again - headers))
    return float(np.median(reading)), max(float(np.median(decoding or [0])), 0.0)


def _parse_headers(batch: Batch, view: View) -> None:
    """Repeat the part of an encoded read that is decoding; for small images it is the most."""
    from jaxdata._images.codec import Encoded

    for name, field in view.spec.items():
        for value in batch[name] if batch[name].dtype == object else ():
            if type(value) is Encoded:
                Encoded(value.data, field, False, lambda: Location("a sample"))


def _transfer(batch: Batch, args: argparse.Namespace) -> tuple[float, str]:
    """Seconds to put a batch on the devices, and what they are."""
    import jax

    device = jax.devices()[0].device_kind
    if not batch:
        return 0.0, device
    # Identifiers too wide for the device would stay on the host in training; only size matters.
    batch = {n: np.zeros_like(v) if v.dtype.itemsize > 4 else v for n, v in batch.items()}
    moved = jd.to_device(itertools.repeat(batch), prefetch=0)
    try:
        return 1 / _rate(lambda: jax.block_until_ready(next(moved)), args.seconds / 6), device
    finally:
        moved.close()


def advise(found: dict[str, Any], blocks: bool, resized: bool, images: bool = True) -> list[str]:
    """What to change, given the measurements."""
    seconds, size = found["seconds_per_batch"], in_bytes(found["decoded_bytes"])
    first = "Keep pixels uint8 until the step converts them" if images else "Use larger batches"
    moving = (
        f"{first}, select only the fields you use, and "
        "let fit or to_device overlap transfers with compute."
    )
    if found["cached"]:
        advice = [
            "The rows are already decoded, so training pays for neither reading nor decoding."
        ]
        if seconds["transfer"] > found["batch_size"] / found["examples_per_second"]:
            advice.append(f"Transfer is the largest cost left. {moving}")
        return advice
    slowest = max(seconds, key=seconds.get)
    if slowest == "transfer":
        return [f"Transfer costs most. {moving}"]
    advice = [f"{slowest.capitalize()} costs most. cache=True (--cache) does it once, into {size}."]
    cores, processes = default_threads(), found.get("processes", 0)
    # Threads that wait for a disk keep far less than one core busy, and processes wouldn't help.
    locked = 0.8 <= found.get("busy_cores", 0) < 0.7 * min(found["threads"], cores)
    if locked and not processes:
        advice.append(
            f"The threads kept {found['busy_cores']:.1f} of {cores} cores busy, as they share "
            f"Python's interpreter lock. Try processes={cores} (--processes {cores})."
        )
    elif slowest == "decoding" and (processes or found["threads"]) < cores:
        advice.append(
            f"Use more {'processes' if processes else 'threads'}: there is room for {cores}."
        )
    elif slowest == "decoding":
        advice.append("Every core is decoding; a machine with more cores goes faster.")
    if slowest == "decoding" and resized:
        advice.append("Store the images at the size you train on: jaxdata convert --image-size.")
    if slowest == "reading" and not blocks:
        where = "This data is remote, so" if found["remote"] else "On slow or network disks,"
        advice.append(f"{where} shuffle=jaxdata.Blocks() (--blocks) saves a request per row.")
    return advice


def _text(found: dict[str, Any]) -> str:
    workers = (
        counted(found["processes"], "worker")
        if found["processes"]
        else counted(found["threads"], "thread")
    )
    route = "decoded columns" if found["cached"] else f"files, {workers}"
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
