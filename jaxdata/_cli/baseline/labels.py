"""The label that `jaxdata train` predicts: which field it is, and its classes or its numbers."""

from collections.abc import Sequence

import numpy as np

from jaxdata import Dataset, Field
from jaxdata._cli.baseline.encodings import categories
from jaxdata._cli.source import match_columns
from jaxdata._core.classes import as_classes
from jaxdata._core.errors import Location, advise, listing
from jaxdata._core.fingerprint import evenly_spaced
from jaxdata._core.labels import split_rows
from jaxdata._inspect.sample import names_by_id

_USUAL_NAMES = ("label", "class", "target", "y", "category", "species")
_FEW_CLASSES = 20


def choose_label(dataset: Dataset, chosen: str | None, is_table: bool) -> str:
    """The field to predict."""
    spec = dataset.spec
    scalars = [name for name, field in spec.items() if field.shape in ((), (1,))]
    if chosen is not None:
        (label,) = match_columns([chosen], spec, "--label")
        if label not in scalars:
            raise ValueError(f"--label needs one class per row, but {label!r} is {spec[label]}.")
        return label
    suggested = (dataset.info.supervised_keys or ())[1:]
    usual = [name for word in _USUAL_NAMES for name in scalars if _leaf(name) == word]
    declared = [name for name in usual + scalars if spec[name].kind == "label"]
    for name in [*suggested, *declared, *usual]:
        if name in scalars:
            return name
    if is_table:
        return scalars[-1]
    raise ValueError(
        f"Found no label among the fields {listing(spec)}. Name one with --label; for tags or "
        "data without labels, call jaxdata.fit with a loss of your own."
    )


def _leaf(name: str) -> str:
    return name.rpartition("/")[2].lower()


def _is_named(field: Field) -> bool:
    return bool(field.names) or field.dtype == object


def _values(dataset: Dataset, label: str) -> tuple[Field, np.ndarray]:
    return dataset.spec[label], dataset.column(label).ravel()


def has_labels(dataset: Dataset, label: str) -> bool:
    """False for the test splits that are published with every label -1, or empty."""
    field, sample = _values(dataset[evenly_spaced(len(dataset), 16)], label)
    return not {"", "-1", "nan"}.issuperset(categories(sample, field))


def refuse_quantity(dataset: Dataset, label: str) -> None:
    """Stop whole numbers that measure something from passing for class ids."""
    field, column = _values(dataset, label)
    if field.kind == "label" or field.dtype.kind not in "iuf":
        return
    values, counts = np.unique(column[np.isfinite(column) & (column != -1)], return_counts=True)
    if len(values) <= min(_FEW_CLASSES, len(column) / 2):
        return
    are_ids = values[0] in (0, 1) and values[-1] <= len(values)
    are_even = counts.max() <= 3 * counts.min() and counts.min() > 1
    if sum([are_ids, are_even, _leaf(label) in ("label", "class", "category")]) < 2:
        raise ValueError(
            f"{label!r} has {len(values):,} distinct numbers from {values[0]:g} to {values[-1]:g}, "
            "which looks like a regression target. Pass --task regress, or --task classify if "
            "they are classes."
        )


def with_targets(dataset: Dataset, label: str) -> Dataset:
    """The rows that have a number to regress on."""
    field, column = _values(dataset, label)
    if field.dtype.kind not in "iufb" or field.names:
        raise ValueError(f"--task regress needs numbers, but {label!r} is {field}.")
    known = np.isfinite(column)
    if not known.any():
        raise ValueError(f"{label!r} holds no number. Name another field with --label.")
    if not known.all():
        advise(f"Rows without a {label!r} are left out: {(~known).sum():,}.")
    return dataset[known]


def hold_out(dataset: Dataset, label: str, share: float, seed: int) -> list[Dataset]:
    """Training and test rows, with each class shared out in proportion."""
    field, values = _values(dataset, label)
    keys = categories(values, field) if _is_named(field) else np.nan_to_num(values, nan=-1)
    parts = split_rows(len(dataset), [1 - share, share], seed, np.asarray(keys), None)
    return [dataset[rows] for rows in parts]


def encode_classes(
    parts: Sequence[Dataset], label: str, names: Sequence[str] | None
) -> tuple[list[str], list[np.ndarray] | None]:
    """The class names, and the training and the test ids unless the stored ones serve as they are.

    `names` are those of --classes.
    """
    first, second = (part.spec[label] for part in parts)
    if first == second and not first.shape and len(first.names or ()) > 1:
        return list(names_by_id(first).values()), None
    if _is_named(first) != _is_named(second):
        raise ValueError(
            f"{label!r} mixes class names and numbers: it is {first} for training and {second} "
            "for testing. Store the classes in one way."
        )
    labels = [text for part in parts for text in _as_text(part, label)]
    found = set(labels) - {""}
    if not 2 <= len(found) <= max(len(labels) / 2, _FEW_CLASSES):
        raise ValueError(
            f"{label!r} has {len(found):,} distinct values in {len(labels):,} rows, which makes "
            "no classes to learn. Name another field with --label; for regression, pass "
            "--task regress."
        )
    place, is_cell = Location(f"Field {label!r}"), bool(names) or first.kind != "label"
    ids, field = as_classes(labels, lambda _: place, names, numbers_are_ids=is_cell)
    if not names:  # an id that no row has needs no output
        used = np.unique(ids[ids >= 0])
        names = np.array(field.names, object)[used].tolist()
        # The dtype is part of the fingerprint that checkpoints hold.
        ids = np.where(ids < 0, -1, used.searchsorted(ids)).astype(np.int32)
    return list(names), np.split(ids, [len(parts[0])])


def _as_text(dataset: Dataset, label: str) -> list[str]:
    """Each row's class, by name if classes have names; "" for a row without one."""
    field, column = _values(dataset, label)
    if field.dtype.kind not in "bf":
        return categories(column, field)
    column = column.astype(float)
    fractions = column[column % 1 > 0]
    if len(fractions):
        raise ValueError(
            f"{label!r} holds {fractions[0]:g}, which is no class. Name a class field with "
            "--label; for regression, pass --task regress."
        )
    return [str(int(value)) if value.is_integer() else "" for value in column.tolist()]
