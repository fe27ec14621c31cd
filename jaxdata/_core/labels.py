"""Choosing, splitting and weighting rows by the value of one field."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import listing, unknown
from jaxdata._core.fields import Field
from jaxdata._core.rows import grouped
from jaxdata._core.stream.order import derive_key, permuted


def stored_value(value: Any, name: str, field: Field) -> Any:
    """What the field stores for a value as users write it: a class name becomes its id."""
    if field.kind == "bytes" and isinstance(value, str):
        return value.encode()
    if field.dtype == object or not isinstance(value, str):
        return value.item() if hasattr(value, "item") else value
    if field.names is None:
        raise ValueError(f"{name!r} has no class names, so it can't be {value!r}. Use a number.")
    ids = [i for i, known in enumerate(field.names) if known == value]
    if not ids:
        raise ValueError(unknown(f"{name!r} class", value, field.names))
    if len(ids) > 1:
        raise ValueError(f"The classes {listing(ids)} are all named {value!r}. Use a class id.")
    return ids[0]


def matching(column: np.ndarray, wanted: Any, name: str, field: Field) -> np.ndarray:
    """Which rows hold one of the wanted values. Each value must occur."""
    several = isinstance(wanted, Iterable) and not isinstance(wanted, str | bytes)
    several = several and getattr(wanted, "ndim", 1) > 0
    values = list(wanted) if several else [wanted]
    if not values:
        raise ValueError(f"where got no value for {name!r}, so no row matches.")
    stored = [stored_value(value, name, field) for value in values]
    if column.dtype == object:
        choices = set(stored)
        mask = np.fromiter((value in choices for value in column), bool, len(column))
    else:
        exact = column.dtype if column.dtype.kind == "f" else None
        stored = np.array(stored, exact).tolist()
        mask = np.isin(column, stored)
    found = set(column[mask].tolist())
    for value, key in zip(values, stored, strict=True):
        if key not in found:
            present = listing(np.unique(column).tolist())
            raise ValueError(f"No row has {name} = {value!r}. Values present: {present}.")
    return mask


def split_rows(
    length: int,
    fractions: Sequence[float],
    seed: int,
    strata: np.ndarray | None,
    groups: np.ndarray | None,
) -> list[np.ndarray]:
    """Disjoint, covering parts in file order, with each stratum shared out to within a row."""
    shares, key = np.asarray(fractions, np.float64), derive_key("split", seed)
    if shares.ndim != 1 or not (shares > 0).all():
        raise ValueError(
            f"split needs a list of positive fractions such as [0.7, 0.1, 0.2], got {fractions!r}; "
            "a fraction of 0 would give an empty part."
        )
    total = math.fsum(shares)
    if abs(total - 1) > 1e-6:
        raise ValueError(
            f"Fractions must sum to 1, but {shares.tolist()} sum to {total:g}. "
            "Divide them by their sum."
        )
    if groups is None:
        part = _deal_rows(length, shares / total, key, strata)
    else:
        part = _deal_groups(groups, shares / total, key, strata)
    for share in np.delete(shares, part):
        raise ValueError(
            f"A fraction of {share:g} of {length} rows gives an empty part. "
            f"Use a larger fraction or more {'rows' if groups is None else 'groups'}."
        )
    return [positions for _, positions in grouped(part)]


def _deal_rows(length: int, shares: np.ndarray, key: int, strata: np.ndarray | None) -> np.ndarray:
    shuffled = permuted(key, length, np.arange(length))
    groups = [shuffled] if strata is None else [shuffled[at] for _, at in grouped(strata[shuffled])]
    part = np.empty(length, np.int64)
    owed = np.zeros(len(shares))
    for rows in groups:
        exact = np.round(shares * len(rows), 6)
        counts = np.floor(exact).astype(np.int64)
        # Spare rows go to the parts that rounding has cost most so far, which keeps totals true.
        owed += exact - counts
        claims = np.where(exact > counts, owed, -np.inf)
        spare = np.argsort(-claims, kind="stable")[: len(rows) - counts.sum()]
        counts[spare] += 1
        owed[spare] -= 1
        part[rows] = np.repeat(np.arange(len(shares)), counts)
    return part


def _deal_groups(
    groups: np.ndarray, shares: np.ndarray, key: int, strata: np.ndarray | None
) -> np.ndarray:
    """Each group in turn goes to the part that is furthest below its fraction."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = permuted(key, len(sizes), np.arange(len(sizes)))
    if strata is not None:
        # Dealing by commonest value keeps each value's rows near the fractions too.
        values = np.unique(strata, return_inverse=True)[1]
        pairs, counts = np.unique(np.stack([group, values], 1), axis=0, return_counts=True)
        commonest = np.lexsort((counts, pairs[:, 0]))[np.bincount(pairs[:, 0]).cumsum() - 1]
        order = order[np.argsort(pairs[commonest, 1][order], kind="stable")]
    part, owed, fractions = np.empty(len(sizes), np.int64), [0.0] * len(shares), shares.tolist()
    for index, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        owed = [debt + size * fraction for debt, fraction in zip(owed, fractions, strict=True)]
        part[index] = chosen = owed.index(max(owed))
        owed[chosen] -= size
    return part[group]


def check_weights(weights: Any, what: str) -> np.ndarray:
    """Weights as a float64 vector; each must be finite and not negative."""
    array = np.asarray(weights, np.float64)
    if array.ndim != 1:
        raise ValueError(f"{what} must be one number each, got shape {array.shape}.")
    for bad in array[~(np.isfinite(array) & (array >= 0))]:
        raise ValueError(f"{what} must be finite and not negative, got {bad:g}.")
    return array


def class_weights(labels: np.ndarray, weights: Any, name: str, field: Field) -> np.ndarray:
    """One weight per class. See `Dataset.class_weights`."""
    if labels.dtype.kind not in "iub":
        raise ValueError(f"Class weights need integer labels, but {name!r} is {field}.")
    labels = labels.astype(np.int64)
    classes = field.num_classes or int(labels.max(initial=-1)) + 1
    for stray in labels[(labels < -1) | (labels >= classes)]:
        raise ValueError(f"{name!r} holds {stray}, which is none of its {classes} classes.")
    if isinstance(weights, Mapping):
        result = np.ones(classes)
        for key, weight in weights.items():
            index = stored_value(key, name, field)
            if index not in range(classes):
                raise ValueError(unknown(f"{name!r} class", key, range(classes)))
            result[int(index)] = weight
        return check_weights(result, "Class weights")
    if not isinstance(weights, str) or weights != "balanced":
        raise ValueError(f'weights must be "balanced" or a mapping by class, got {weights!r}.')
    counts = np.bincount(labels[labels >= 0], minlength=classes)
    balanced = counts.sum() / (max(np.count_nonzero(counts), 1) * np.maximum(counts, 1))
    return np.where(counts > 0, balanced, 1.0)
