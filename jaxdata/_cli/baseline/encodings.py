"""How the fields of a table become one vector per row, as JSON that a run keeps."""

import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import jaxdata as jd
from jaxdata import Dataset, Field
from jaxdata._core.fields import Batch, Spec, is_dense
from jaxdata._inspect.sample import brief, names_by_id
from jaxdata._inspect.tally import FieldStatistics

#: By field: its `categories`, as text; or its `shape`, `dtype`, `mean` and `std`, and its
#: value if that was `constant`.
Encodings = dict[str, dict[str, Any]]
#: A column of bools that has gaps comes as text.
TRUTH = {"true": 1.0, "false": 0.0, "1": 1.0, "0": 0.0, "": np.nan}
# 2 GiB of float32 for a field.
_MAX_ONE_HOT_CELLS = 1 << 29


def learn_encodings(dataset: Dataset, chosen: bool) -> Encodings:
    """The encoding of each usable field. If the user has `chosen` them, all must be."""
    stats = jd.statistics(dataset)
    limit = min(max(stats.rows / 4, 2), max(_MAX_ONE_HOT_CELLS / stats.rows, 100))
    encodings: Encodings = {}
    for name, field in dataset.spec.items():
        found = stats[name]
        if field.dtype == object and not field.shape:
            values = sorted(filter(None, set(dataset.column(name))))
            if 0 < len(values) <= limit:
                encodings[name] = {"categories": categories(values, field)}
        elif field.kind == "label" and not field.shape and found.max is not None:
            encodings[name] = {"categories": categories(range(found.max + 1), field)}
        elif is_dense(field) and found.mean is not None:
            encodings[name] = {"shape": list(field.shape), **moments(found)}
            if found.min == found.max and not found.missing:
                encodings[name]["constant"] = float(found.min)
    if not encodings or (chosen and len(encodings) < len(stats)):
        rest = [f"{brief(n)} ({f})" for n, f in dataset.spec.items() if n not in encodings]
        raise ValueError(
            f"Can't learn from {', '.join(rest[:6])}. The baselines take an image, numbers of a "
            "fixed shape, or categories; choose such fields with --features."
        )
    return encodings


def moments(found: FieldStatistics) -> dict[str, Any]:
    """A field's `dtype`, and the `mean` and `std` that standardize it."""
    std = np.where(found.std > 0, found.std, 1).tolist()
    return {"dtype": found.dtype.name, "mean": np.asarray(found.mean).tolist(), "std": std}


def categories(column: Iterable, field: Field) -> list[str]:
    """Each value as text, and a class by its name, so that sources agree. No label is ""."""
    names = names_by_id(field)
    if field.kind == "label":
        names[-1] = ""
    return [
        v.decode(errors="surrogateescape") if isinstance(v, bytes) else names.get(v, str(v))
        for v in np.array(column, object)
    ]


def spelt_as(known: list[str], values: list[str]) -> list[str]:
    """The values, with accents composed, and TRUE capitalized, as in the known categories."""

    def plain(text: str) -> str:
        return text.lower() if text.lower() in TRUTH else unicodedata.normalize("NFC", text)

    by_plain = {plain(each): each for each in known}
    spellings = {value: by_plain.get(plain(value), value) for value in {*values} - {*known}}
    return [spellings.get(value, value) for value in values]


def vectorizer(encodings: Encodings, spec: Spec) -> Callable[[Batch], np.ndarray]:
    """A function that joins a batch's fields, of this spec, into one vector per row.

    Numbers are standardized, with 0 for a missing one. Categories become one-hot, or all 0.
    """

    def encode(name: str, column: np.ndarray) -> np.ndarray:
        encoding = encodings[name]
        if "categories" in encoding:
            known = encoding["categories"]
            given = spelt_as(known, categories(column, spec[name]))
            ids = np.unique(np.array(known + given, object), return_inverse=True)[1]
            return ids[len(known) :, None] == ids[: len(known)]
        if column.dtype == object:
            column = np.array([TRUTH[text.lower()] for text in categories(column, spec[name])])
        if "constant" in encoding:  # nothing was learnt about other values
            column = np.full(column.shape, encoding["constant"])
        mean, std = encoding["mean"], encoding["std"]
        scaled = (column.astype(float) - mean) / std
        # The deviation of a vector's constant element is rounding error.
        scaled = np.where(std < 1e-13 * np.abs(mean), scaled.clip(-2, 2), scaled)
        return np.where(np.isfinite(scaled), scaled, 0).reshape(len(column), -1)

    def vectorize(batch: Batch) -> np.ndarray:
        return np.concatenate([encode(n, batch[n]) for n in encodings], axis=1, dtype=np.float32)

    return vectorize
