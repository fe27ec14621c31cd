"""Length buckets: rows grouped by the first of some lengths that holds them."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.cache.index import Index, cached_lengths, content_key
from jaxdata._core.errors import whole_number
from jaxdata._core.fields import Batch, check_fields
from jaxdata._core.rows import grouped
from jaxdata._core.stream.mixture import Mixture, mixed
from jaxdata._core.stream.order import Blocks, derive_key, make_order
from jaxdata._core.stream.plan import Buckets, Plan
from jaxdata._core.transforms.concat import concatenate
from jaxdata._core.transforms.pad import Padded
from jaxdata._core.view import View

#: The `buckets=` argument: each field's lengths, rising.
Edges = Mapping[str, Sequence[int]]


def check_buckets(buckets: Any, view: View) -> dict[str, list[int]]:
    """`buckets=` by field, with groups spelled out."""
    lists = isinstance(buckets, Mapping) and all(np.ndim(each) == 1 for each in buckets.values())
    if not lists or not buckets:
        raise TypeError(f"buckets must be like {{'tokens': [32, 64, 128]}}, got {buckets!r:.80}.")
    edges = {
        name: [whole_number("A bucket's length", length) for length in lengths]
        for group, lengths in buckets.items()
        for name in check_fields([group], view.spec)
    }
    counts = {len(lengths) for lengths in edges.values()}
    if len(counts) > 1 or 0 in counts or any(each != sorted(each) for each in edges.values()):
        raise ValueError(f"buckets needs as many lengths for each field, rising; got {edges}.")
    for name in edges:
        if (field := view.spec[name]).shape[:1] != (None,) or None in field.shape[1:]:
            raise ValueError(
                f"buckets needs fields whose first length varies; {name!r} is {field}."
            )
    return edges


def rows_by_bucket(view: View, edges: Edges) -> dict[int, np.ndarray]:
    """The positions of the rows in each bucket that has any."""
    sized = dataclasses.replace(view, fields=tuple(edges))

    def assign() -> Batch:
        bucket = np.zeros(len(view.rows), np.int64)
        for name, lengths in cached_lengths(sized).items():
            if len(over := np.flatnonzero(lengths > edges[name][-1])):
                raise view.locate(over[0]).error(
                    f"{name!r} has {lengths[over[0]]:,} items, more than the last bucket's "
                    f"{edges[name][-1]:,}, as have {len(over) - 1:,} other rows. Add a bucket of "
                    f"{lengths.max():,}, or shorten them with map."
                )
            bucket = np.maximum(bucket, np.searchsorted(edges[name], lengths))
        return {"bucket": bucket.astype(np.min_scalar_type(bucket.max(initial=0)))}

    key = content_key(sized)
    return dict(grouped(Index(key and [key, "buckets", edges], assign, "buckets").arrays["bucket"]))


def padded_to(view: View, edges: Edges, bucket: int) -> View:
    """A view's rows at the lengths of one bucket."""
    return View.of(Padded(view, {name: lengths[bucket] for name, lengths in edges.items()}))


def bucket_views(view: View, buckets: Edges) -> list[View]:
    """The rows of each bucket that has any, padded to its lengths."""
    edges = check_buckets(buckets, view)
    return [padded_to(view, edges, i).take(rows) for i, rows in rows_by_bucket(view, edges).items()]


def bucketed_plan(
    views: Sequence[View],
    weights: Sequence[float],
    per: str,
    buckets: Edges,
    batch_size: int,
    seed: int,
    shuffle: bool | Blocks,
) -> Plan:
    """Batches of one bucket each, from one view or a mixture of several."""
    edges = check_buckets(buckets, views[0])
    # A part is one view's rows in one bucket. It has its own epochs, and its rows' weight.
    parts = sorted(
        (bucket, i, view.take(rows), weight * len(rows) / len(view.rows))
        for i, (view, weight) in enumerate(zip(views, weights, strict=True))
        for bucket, rows in rows_by_bucket(view, edges).items()
    )

    turns = []
    for bucket, group in itertools.groupby(parts, key=lambda part: part[0]):
        found = [
            (
                make_order(len(v.rows), derive_key("bucket", seed, bucket, i), shuffle),
                len(v.rows),
                w,
            )
            for _, i, v, w in group
        ]
        orders, lengths, shares = zip(*found, strict=True)
        key = derive_key("buckets", seed, bucket)
        order = (
            mixed(orders, lengths, shares, per, batch_size, bool(shuffle), key)
            if found[1:]
            else orders[0]
        )
        turns.append((order, sum(lengths), math.fsum(shares), bucket))
    orders, lengths, shares, used = zip(*turns, strict=True)
    whole = concatenate([view for _, _, view, _ in parts])
    stops = tuple(itertools.accumulate(lengths))
    found_buckets = Buckets(edges, stops, tuple(padded_to(whole, edges, i) for i in used))
    # Unshuffled turns keep each bucket's epochs in order.
    order = Mixture(orders, lengths, shares, batch_size, block=1, key=0)
    return Plan(whole, order, batch_size, seed, shuffle, buckets=found_buckets)
