"""Weighted mixtures of datasets as one seekable stream."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import listing, one_of, unknown, whole_number
from jaxdata._core.fields import Field
from jaxdata._core.fingerprint import digest
from jaxdata._core.labels import check_weights
from jaxdata._core.stream.buckets import Edges, bucketed_plan
from jaxdata._core.stream.order import Blocks, derive_key
from jaxdata._core.stream.plan import BatchTransform, Plan, Transform
from jaxdata._core.stream.sampling.mixture import mixed
from jaxdata._core.stream.sampling.part import Member, Part
from jaxdata._core.stream.stream import Stream
from jaxdata._core.transforms.concat import check_alike, concatenate
from jaxdata._core.transforms.with_columns import WithColumns
from jaxdata._core.view import View


def _weights_for(names: list[Any], weights: Any) -> np.ndarray:
    if weights is None:
        return np.ones(len(names))
    if isinstance(weights, Mapping):
        for name in weights.keys() - names:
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


def _with_source(view: View, field: str | None, names: list[Any], name: Any) -> View:
    """A dataset's view, with its place among the names in a field, if one is asked for."""
    if field is None:
        return view
    if not isinstance(field, str) or field in view.spec:
        raise ValueError(f'source must name a new field, as in source="corpus"; got {field!r}.')
    ids = np.broadcast_to(np.int32(names.index(name)), len(view))
    source = WithColumns(view, {field: ids})
    source.spec = {**source.spec, field: Field((), np.int32, names=[*map(str, names)])}
    return Dataset(source)._view


def _arrange(
    used: dict[Any, View],
    shares: list[float],
    field: str | None,
    per: str,
    buckets: Edges | None,
    n: int,
    seed: int,
    shuffle: bool | Blocks,
    names: list[Any],
) -> Plan:
    """A mixture's rows and their order, with `names` as the classes of its source field."""
    views = [_with_source(used[name], field, names, name) for name in used]
    members = [*map(Member, views, used, shares)]
    if buckets is None:
        parts = [Part(each, derive_key("mix", seed, i), shuffle) for i, each in enumerate(members)]
        order = mixed(parts, shares, per, n, derive_key("mix", seed))
        plan = Plan(concatenate(views), order, n, seed, shuffle)
    else:
        plan = bucketed_plan(members, per, buckets, n, seed, shuffle)
    return dataclasses.replace(plan, parts=views)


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
    source: str | None = None,
    damaged: str = "error",
) -> Stream:
    """A Stream that draws from several datasets, each going through its own epochs.

    `mix(ds.groups("label"), 64)` gives class-balanced batches.

    Rows are dealt by quota, so each dataset gets its share to within a few rows over any stretch of
    batches. With `buckets`, those take turns in proportion to their weight. With `Blocks`, each
    dataset and bucket has windows of its own.

    Args:
        datasets: A list or mapping of datasets with the same fields.
        n: Rows in a batch, over all hosts.
        weights: Relative shares, as a list or by the mapping's keys. Equal by default.
        per: "example" mixes within a batch; "batch" takes each batch from one dataset.
        source: The name of a field to add, with each row's dataset as a class id: its place in
            `datasets`. The classes have the datasets' names. In a later phase of `Stream.then`,
            a name keeps the id that it had, and new names take the next ids.
        seed, shuffle, transform, shard, threads, buckets, batch_transform, processes, damaged: As
            for `Dataset.stream`.

    Example:
        >>> web, books = (jd.from_arrays({"source": [name] * 100}) for name in ("web", "books"))
        >>> batch = next(jd.mix([web, books], 8, weights=[3, 1]))
        >>> list(batch["source"]).count("web")
        6
    """
    if not isinstance(datasets, Mapping | Sequence):
        raise TypeError(f"mix needs a list or mapping of Datasets, got {type(datasets).__name__}.")
    named = dict(datasets) if isinstance(datasets, Mapping) else dict(enumerate(datasets))
    if not named or not all(isinstance(dataset, Dataset) for dataset in named.values()):
        raise ValueError(f"mix needs one or more Datasets, got {datasets!r:.200}.")
    one_of("per", per, ("example", "batch"))
    n, seed = whole_number("Batch size", n), whole_number("seed", seed, 0)
    check_alike({name: named[name]._view.spec for name in named}, "Mixed")
    given = dict(zip(named, _weights_for(list(named), weights).tolist(), strict=True))
    used = {name: named[name]._view for name in named if given[name] > 0}
    if empty := [name for name in used if not len(named[name])]:
        raise ValueError(f"The datasets {listing(empty)} are empty. Leave them out of the mix.")
    total = math.fsum(given.values())
    shares = [given[name] / total for name in used]
    arrange = functools.partial(_arrange, used, shares, source, per, buckets, n, seed, shuffle)
    plan = dataclasses.replace(
        arrange(list(named)),
        sources=list(named) if source else [],
        arrange=source and arrange,
        transform=transform,
        batch_transform=batch_transform,
        settings={"per": per, "weights": shares if len(shares) <= 8 else digest(shares)},
        weights=given,
        damaged=damaged,
    )
    return Stream(plan, shard, threads, processes)
