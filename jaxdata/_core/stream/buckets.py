"""Length buckets: rows grouped by the first of some lengths that holds them."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.cache.index import cached_lengths, view_index
from jaxdata._core.errors import whole_number
from jaxdata._core.fields import Batch
from jaxdata._core.rows import grouped
from jaxdata._core.stream.order import Blocks, derive_key
from jaxdata._core.stream.plan import Buckets, Plan
from jaxdata._core.stream.sampling.mixture import by_quota, mixed
from jaxdata._core.stream.sampling.part import Member, Part
from jaxdata._core.transforms.checks import by_field
from jaxdata._core.transforms.concat import concatenate
from jaxdata._core.transforms.pad import Padded
from jaxdata._core.view import View

#: The `buckets=` argument: each field's lengths, rising.
Edges = Mapping[str, Sequence[int]]


def check_buckets(buckets: Any, view: View) -> dict[str, list[int]]:
    """`buckets=` by field, with groups spelled out."""
    given = by_field(buckets, view.spec, "buckets", "{'tokens': [32, 64, 128]}")
    if any(np.ndim(lengths) != 1 for lengths in given.values()):
        raise TypeError(f"buckets must be like {{'tokens': [32, 64, 128]}}, got {buckets!r:.80}.")
    edges = {name: [whole_number("A bucket's length", n) for n in given[name]] for name in given}
    counts = {len(lengths) for lengths in edges.values()}
    if len(counts) > 1 or 0 in counts or any(each != sorted(each) for each in edges.values()):
        raise ValueError(f"buckets needs as many lengths for each field, rising; got {edges}.")
    for name, field in view.select(edges).spec.items():
        if field.shape[:1] != (None,) or None in field.shape[1:]:
            raise ValueError(
                f"buckets needs fields whose first length varies; {name!r} is {field}."
            )
    return edges


def rows_by_bucket(view: View, edges: Edges) -> list[tuple[int, np.ndarray]]:
    """Each bucket that has any rows, with their positions."""
    sized = view.select(edges)

    def assign() -> Batch:
        bucket = np.zeros(len(view), np.int64)
        for name, lengths in cached_lengths(sized).items():
            over = np.flatnonzero(lengths > edges[name][-1])
            if len(over):
                raise view.locate(over[0]).error(
                    f"{name!r} has {lengths[over[0]]:,} items, more than the last bucket's "
                    f"{edges[name][-1]:,}, as have {len(over) - 1:,} other rows. Add a bucket of "
                    f"{lengths.max():,}, or shorten them with map."
                )
            bucket = np.maximum(bucket, np.searchsorted(edges[name], lengths))
        return {"bucket": bucket.astype(np.min_scalar_type(bucket.max(initial=0)))}

    index = view_index(sized, ["buckets", edges], assign, "buckets")
    return grouped(index.arrays["bucket"])


def padded_to(view: View, edges: Edges, bucket: int) -> View:
    """A view's rows at the lengths of one bucket."""
    return View.of(Padded(view, {name: edges[name][bucket] for name in edges}))


def bucket_views(view: View, buckets: Edges) -> list[View]:
    """The rows of each bucket that has any, padded to its lengths."""
    edges = check_buckets(buckets, view)
    return [padded_to(view, edges, i).take(rows) for i, rows in rows_by_bucket(view, edges)]


def bucketed_plan(
    members: Sequence[Member],
    per: str,
    buckets: Edges,
    batch_size: int,
    seed: int,
    shuffle: bool | Blocks,
) -> Plan:
    """Batches of one bucket each, from one dataset or a mixture of several."""
    edges = check_buckets(buckets, members[0].view)
    # A part is one member's rows in one bucket. It has its own epochs, and its rows' weight.
    shares: dict[int, dict[Part, float]] = collections.defaultdict(dict)
    for i, member in enumerate(members):
        member.edges = edges
        for bucket, rows in rows_by_bucket(member.view, edges):
            part = Part(member, derive_key("bucket", seed, bucket, i), shuffle, rows)
            share = member.share * len(rows) / len(member.view)
            if share := part.quotas.totals[-1] if part.quotas else share:
                shares[bucket][part] = share

    orders, totals, used = [], [], sorted(shares)
    for bucket in used:
        parts, weights = zip(*shares[bucket].items(), strict=True)
        key = derive_key("buckets", seed, bucket)
        orders.append(mixed(parts, weights, per, batch_size, key) if parts[1:] else parts[0])
        totals.append(math.fsum(weights))
    # Unshuffled turns keep each bucket's epochs in order.
    order = by_quota(orders, totals, batch_size)
    whole = concatenate([part.member.view.take(part.chosen) for part in order.leaves])
    stops = np.cumsum([each.length for each in orders])
    found = Buckets(edges, stops, [padded_to(whole, edges, i) for i in used])
    return Plan(whole, order, batch_size, seed, shuffle, buckets=found)
