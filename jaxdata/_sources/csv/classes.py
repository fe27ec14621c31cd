"""A column of labels to class ids and names."""

import decimal
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._core.errors import listing, log
from jaxdata._core.fields import Field
from jaxdata._sources.csv.cells import check_stray_words, first_fraction, floats, has_codes
from jaxdata._sources.csv.class_names import classes_argument, warn_of_lookalikes
from jaxdata._sources.csv.numbers import is_missing
from jaxdata._sources.csv.options import MISSING, Place

_MAX_CLASS_ID = 100_000


def _spelled(number: str) -> str:
    """One spelling for equal numbers, with every digit of a whole one."""
    exact = decimal.Decimal(number)
    whole = exact.is_finite() and exact.adjusted() < 100 and exact == int(exact)
    return str(int(exact)) if whole else f"{float(number):.15g}"


def _number_names(name: str, found: set[str], place: Place) -> list[str]:
    """Numbers from 0 are ids, and keep their value. -1 among them is a row without a label."""
    ordered = sorted(found, key=decimal.Decimal)
    values = [decimal.Decimal(number) for number in ordered]
    if values[0] < -1 or values[-1] >= _MAX_CLASS_ID or ordered == ["-1", "1"]:
        return ordered
    ids = [str(i) for i in range(int(values[-1]) + 1)]
    if values[0] >= 0:
        return ids
    if not ids:
        raise place(0).error(_no_labels(name))
    is_class = ordered == ["-1", "0", "1"]  # negative, neutral and positive
    log.warning(
        "%s: -1 in column %r is read as %s. Pass %s if it means no label, or %s if it is a class.",
        *(place(0).path or "labels", name, "a class, with id 0" if is_class else "no label"),
        *(classes_argument(ids), classes_argument(ordered)),
    )
    return ordered if is_class else ids


def _no_labels(name: str) -> str:
    return (
        f"column {name!r} has no label in any row. Choose another column, or for unlabelled test "
        "data pass the training data's classes, as in classes=['a', 'b']."
    )


def as_classes(
    name: str, cells: pa.Array, numbers: pa.Array, names: Sequence[str] | None, place: Place
) -> tuple[np.ndarray, Field]:
    """Class ids and their names. An empty cell has no label: -1."""
    missing, origin = is_missing(cells), len(cells) and place(0).path
    numeric = numbers.null_count == np.count_nonzero(missing) < len(cells)
    distinct = set(pc.unique(cells.filter(pa.array(~missing))).to_pylist())
    if names is None and len(cells) and missing.all():
        raise place(0).error(_no_labels(name))
    numeric = numeric and not (has_codes(numbers) if names is None else distinct <= set(names))
    if (
        numeric
        and names is None
        and (row := first_fraction(floats(numbers.fill_null("0")))) is not None
    ):
        raise place(row).error(
            f"{cells[row].as_py()!r} in column {name!r} is no class. For a regression target, "
            "pass label=None."
        )
    coded = (numbers.fill_null("") if numeric else cells).dictionary_encode()
    found = coded.dictionary.to_pylist()
    found = [number and _spelled(number) for number in found] if numeric else found
    if names is None and numeric:
        names = _number_names(name, set(found) - {""}, place)
    elif names is None:
        names = sorted(set(found) - {""})
        fix = f"name every class with {classes_argument(names)}"
        check_stray_words(name, cells, numbers, missing, place, fix)
        if numbers.null_count == np.count_nonzero(missing):  # codes, among which NA is a gap
            names = sorted(distinct)
        elif gaps := [n for n in names if n.lower() in MISSING and n.lower() != "none"]:
            log.warning(
                "%s: %r in column %r is read as a class. If it means no label, pass %s.",
                *(origin, gaps[0], name, classes_argument(n for n in names if n not in gaps)),
            )
        warn_of_lookalikes(f"{origin}, column {name!r}", names)
    index = {"-1": -1} | {known: i for i, known in enumerate(names)} | {"": -1}
    ids = [index.get(value, -1 if value.lower() in MISSING else -2) for value in found]
    labels = np.array(ids, np.int64)[coded.indices.to_numpy()]
    if (labels == -2).any():
        row = int(labels.argmin())
        more = classes_argument([*names, *(v for v, i in zip(found, ids, strict=True) if i == -2)])
        raise place(row).error(
            f"{cells[row].as_py()!r} in column {name!r} is not among the classes "
            f"{listing(names)}. Correct it, or pass {more}."
        )
    return labels, Field((), np.int64, names=names)
