"""Weighted mixtures of datasets as one seekable stream."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import listing, unknown, whole_number
from jaxdata._core.fingerprint import digest
from jaxdata._core.labels import check_weights
from jaxdata._core.stream.buckets import Edges, bucketed_plan
from jaxdata._core.stream.mixture import mixed
from jaxdata._core.stream.order import Blocks, derive_key, make_order
from jaxdata._core.stream.plan import BatchTransform, Plan, Transform
from jaxdata._core.stream.stream import Stream
from jaxdata._core.transforms.concat import check_alike, concatenate


def _weights_for(names: list[Any], weights: Any) -> np.ndarray:
    if weights is None:
        return np.ones(len(names))
    if isinstance(weights, Mapping):
        for name in weights:
            if name not in names:
                raise ValueError(unknown("dataset in this mix named", name, names))
        if missing := [name for name in names if name not in weights]:
            raise ValueError(f"weights lacks {listing(missing)}. Give each one; 0 leaves it out.")
        weights = [weights[name] for name in names]
    array = check_weights(weights, "Mixture weights")
    if len(array) != len(names) or not array.any():
        raise ValueError(
            f"Expected {len(names)} weights, not all 0, got {listing(array.tolist())}."
        )
    return array


def mix(
    datasets: Sequence[Dataset] | Mapping[Any, Dataset],
    n: int,
    *,
    weights: Sequence[float] | Mapping[Any, float] | None = None,
    per: str = "example",
    seed: int = 0,
    shuffle: bool | Blocks = True,
    transform: Transform | None = None,
    shard: tuple[int, int] | None = None,
    threads: int | None = None,
    buckets: Edges | None = None,
    batch_transform: BatchTransform | None = None,
    processes: int | None = None,
) -> Stream:
    """A Stream that draws from several datasets, each going through its own epochs.

    `mix(ds.groups("label"), 64)` gives class-balanced batches.

    Args:
        datasets: A list or mapping of datasets with the same fields.
        n: Rows in a batch, over all hosts.
        weights: Relative shares, as a list or by the mapping's keys. Equal by default.
        per: "example" mixes within a batch; "batch" takes each batch from one dataset.
        seed, shuffle, transform, shard, threads, buckets, batch_transform, processes: As for
            `Dataset.stream`.
    """
    if not isinstance(datasets, Mapping | Sequence):
        raise TypeError(f"mix needs a list or mapping of Datasets, got {type(datasets).__name__}.")
    named = dict(datasets) if isinstance(datasets, Mapping) else dict(enumerate(datasets))
    if not named or not all(isinstance(dataset, Dataset) for dataset in named.values()):
        raise ValueError(f"mix needs one or more Datasets, got {datasets!r:.200}.")
    if per not in ("example", "batch"):
        raise ValueError(f'per must be "example" or "batch", got {per!r}.')
    n, seed = whole_number("Batch size", n), whole_number("seed", seed, 0)
    check_alike({name: each._view.spec for name, each in named.items()}, "Mixed")
    given = _weights_for(list(named), weights)
    used = [(name, w) for name, w in zip(named, given.tolist(), strict=True) if w > 0]
    if empty := [name for name, _ in used if not len(named[name])]:
        raise ValueError(f"The datasets {listing(empty)} are empty. Leave them out of the mix.")
    views = [named[name]._view for name, _ in used]
    shares = [w / math.fsum(given) for _, w in used]
    settings = {"per": per, "weights": shares if len(views) <= 8 else digest(shares)}
    if buckets is None:
        lengths = [len(view.rows) for view in views]
        orders = [make_order(k, derive_key("mix", seed, i), shuffle) for i, k in enumerate(lengths)]
        order = mixed(orders, lengths, shares, per, n, bool(shuffle), derive_key("mix", seed))
        plan = Plan(concatenate(views), order, n, seed, shuffle)
    else:
        plan = bucketed_plan(views, shares, per, buckets, n, seed, shuffle)
    plan = dataclasses.replace(
        plan,
        transform=transform,
        batch_transform=batch_transform,
        parts=tuple(views),
        settings=settings,
    )
    return Stream(plan, shard, threads, processes)
