"""What `jaxdata train` learns from a dataset: which inputs, which label, and in what form."""

import dataclasses
import operator
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import jaxdata as jd
from jaxdata._cli.encodings import Encodings, learn_encodings, vectorizer
from jaxdata._core.cache.policy import prepare
from jaxdata._core.errors import listing, unknown
from jaxdata._core.fields import Batch, check_fields
from jaxdata._core.fingerprint import evenly_spaced
from jaxdata._inspect.pictures import picture_fields
from jaxdata._inspect.sample import distinct_names
from jaxdata._sources.csv.class_names import warn_of_lookalikes

_LABELS = ("label", "class", "target", "y", "category", "species")
# Row numbers give the label away in a table that is sorted by class.
_IDENTIFIER = re.compile(r"(.*[_/ ])?id|idx|index|unnamed: \d+|_weight", re.IGNORECASE)
_IMAGES_SAMPLED = 512
_FEW_CLASSES = 20
_MIN_COUNTED_ROWS = 12


@dataclasses.dataclass(frozen=True)
class Task:
    """Training and test rows with two fields, the input and the label."""

    train: jd.Dataset
    test: jd.Dataset
    #: The fields of the source that the input is made from.
    features: list[str]
    label: str
    #: Empty for regression.
    classes: list[str]
    #: What to standardize the input with, if it is an image.
    moments: tuple[Any, Any] | None
    #: Why each other field is no input.
    dropped: dict[str, str]
    #: The mean and deviation that a regression target was standardized with.
    target_moments: tuple[float, float]
    #: How each field becomes numbers, if the input is no image.
    encodings: Encodings = dataclasses.field(default_factory=dict)

    @property
    def input(self) -> str:
        """The name of the input field."""
        return next(iter(self.train.spec))


def choose_label(dataset: jd.Dataset, chosen: str | None, is_table: bool) -> str:
    """The field to predict."""
    spec = dataset.spec
    if chosen is not None and chosen not in spec:
        raise ValueError(unknown("field", chosen, spec))
    scalars = [name for name, field in spec.items() if field.shape in ((), (1,))]
    if chosen is not None and chosen not in scalars:
        raise ValueError(f"--label needs one class per row, but {chosen!r} is {spec[chosen]}.")
    declared = [name for name in scalars if spec[name].kind == "label"]
    usual = [n for word in _LABELS for n in scalars if n.rpartition("/")[2].lower() == word]
    suggested = (dataset.info.supervised_keys or ())[1:]
    candidates = [chosen, *suggested, *(n for n in usual if n in declared), *declared, *usual]
    for name in [*candidates, *scalars[-1:] * is_table]:
        if name is not None and name in scalars:
            return name
    raise ValueError(
        f"Found no label among the fields {listing(spec)}. Name one with --label; for data "
        "without labels, call jaxdata.fit with a loss of your own."
    )


def has_labels(dataset: jd.Dataset, label: str) -> bool:
    """False for the test splits that are published with every label -1."""
    return bool(len(dataset)) and bool(
        (dataset[evenly_spaced(len(dataset), 16)].column(label) != -1).any()
    )


def refuse_quantity(dataset: jd.Dataset, label: str) -> None:
    """Stop whole numbers that measure something from passing for class ids."""
    field = dataset.spec[label]
    if field.kind == "label" or field.dtype.kind not in "iuf":
        return
    column = dataset.column(label).reshape(-1)
    values, counts = np.unique(column[np.isfinite(column) & (column != -1)], return_counts=True)
    if not _FEW_CLASSES < len(values) <= len(column) / 2 or (values != np.round(values)).any():
        return  # few enough to be classes, or refused later as no classes at all
    are_ids = values[0] in (0, 1) and values[-1] <= len(values)
    if are_ids and counts.max() <= 3 * counts.min():
        return
    message = (
        f"{label!r} has {len(values):,} distinct numbers from {values[0]:g} to {values[-1]:g}, "
        "which looks like a regression target. Pass --task regress, or --task classify if they "
        "are classes."
    )
    named = label.rpartition("/")[2].lower() in ("label", "class", "category")
    if np.median(counts) < 10 and not (are_ids or named):
        raise ValueError(message)
    warnings.warn(f"{message} They are taken for classes.", stacklevel=1)


def with_targets(dataset: jd.Dataset, label: str) -> jd.Dataset:
    """The rows that have a number to regress on."""
    field = dataset.spec[label]
    if field.dtype.kind not in "iufb" or field.names:
        raise ValueError(f"--task regress needs numbers, but {label!r} is {field}.")
    known = np.isfinite(dataset.column(label).reshape(-1))
    if not known.any():
        raise ValueError(f"{label!r} holds no number. Name another field with --label.")
    if not known.all():
        warnings.warn(f"Rows without a {label!r} are left out: {(~known).sum():,}.", stacklevel=1)
    return dataset if known.all() else dataset[known]


def hold_out(dataset: jd.Dataset, label: str, share: float, seed: int) -> list[jd.Dataset]:
    """Training and test rows, with each class shared out in proportion."""
    values = _class_values(dataset, label)
    classes = _classes(values, label)
    ids = jd.from_arrays({"id": _ids(values, classes), "row": np.arange(len(dataset))})
    return [dataset[part.column("row")] for part in ids.split([1 - share, share], seed, "id")]


def make_task(
    train: jd.Dataset,
    test: jd.Dataset,
    label: str,
    features: Sequence[str] | None,
    regress: bool = False,
) -> Task:
    """Choose the inputs, and put them and the labels in the form that the models take."""
    names, dropped = _choose_features(train, label, features, len(train) + len(test))
    for name in [*names, label]:
        if name not in test.spec:
            raise ValueError(f"In the test data: {unknown('field', name, test.spec)}")
    parts = [train, test]
    classes: list[str]
    ids: list[np.ndarray] | None
    if regress:
        targets = [part.column(label).reshape(-1).astype(np.float64) for part in parts]
        classes, target = [], (float(targets[0].mean()), float(targets[0].std()) or 1.0)
        ids = [((y - target[0]) / target[1]).astype(np.float32) for y in targets]
    else:
        (classes, ids), target = _encode_labels(parts, label), (0.0, 1.0)
    if len(names) == 1 and names[0] in picture_fields(train.spec):
        (name,) = names
        _check_images(parts, name)
        moments = _moments(train, name)
        parts = [part.select(name, label) for part in parts]
        if ids is not None:
            encode = operator.itemgetter(name)
            recoded = zip(parts, ids, strict=True)
            parts = [_recoded(p.select(name), name, encode, label, y, classes) for p, y in recoded]
        return Task(parts[0], parts[1], names, label, classes, moments, dropped, target)
    encodings = learn_encodings(train.select(*names), features is not None)
    usable = list(encodings)
    for name in sorted(set(names) - set(usable), key=names.index):
        is_text = train.spec[name].dtype == object
        dropped[name] = "text that seldom repeats" if is_text else "no numbers of a fixed shape"
    names = usable
    ids = ids or [part.column(label) for part in parts]
    parts = [
        _recoded(
            part.select(*names),
            f"{label} inputs",
            vectorizer(encodings, part.spec),
            label,
            y,
            classes,
        ).cache()
        for part, y in zip(parts, ids, strict=True)
    ]
    return Task(parts[0], parts[1], names, label, classes, None, dropped, target, encodings)


def _counts_rows(dataset: jd.Dataset, name: str, total: int) -> bool:
    """Whether a field numbers the rows of a source of `total` rows, in any order."""
    field = dataset.spec[name]
    if field.shape or field.dtype.kind not in "iu" or len(dataset) < _MIN_COUNTED_ROWS:
        return False
    if len(np.unique(dataset[:100].column(name))) < min(len(dataset), 100):
        return False
    values = np.unique(column := dataset.column(name))
    # An index that pandas wrote has no name. It has gaps if rows were filtered.
    unnamed = name == "0" == next(iter(dataset.spec)) and "1" not in dataset.spec
    dense = int(values[-1]) - int(values[0]) < 2 * total
    return len(values) == len(column) and (dense or unnamed)


def _choose_features(
    dataset: jd.Dataset, label: str, chosen: Sequence[str] | None, total: int
) -> tuple[list[str], dict[str, str]]:
    """The inputs, and why any field that might have been one is not."""
    spec = {name: field for name, field in dataset.spec.items() if name != label}
    if chosen is not None:
        if label in chosen:
            raise ValueError(f"{label!r} is the label, so it can't be among the --features.")
        return list(check_fields(chosen, spec)), {}
    suggested = (dataset.info.supervised_keys or ("",))[0]
    images = [n for n in picture_fields(spec) if spec[n].kind not in ("mask", "video")]
    if suggested in spec or images:
        return [suggested if suggested in spec else images[0]], {}
    dropped = {}
    for name in spec:
        if _IDENTIFIER.fullmatch(name):
            dropped[name] = "a sample weight" if name == "_weight" else "an identifier"
        elif _counts_rows(dataset, name, total):
            dropped[name] = "a row counter"
    if not (names := [name for name in spec if name not in dropped]):
        raise ValueError(f"There is no field to predict {label!r} from. Name some with --features.")
    return names, dropped


def _check_images(parts: list[jd.Dataset], name: str) -> None:
    fields = [part.spec[name] for part in parts]
    if None in fields[0].shape or fields[0].shape != fields[1].shape:
        raise ValueError(
            f"A model needs images of one shape, but {name!r} is {fields[0]} for training and "
            f"{fields[1]} for testing. Pass a size, such as --image-size 64."
        )


def _moments(dataset: jd.Dataset, name: str) -> tuple[Any, Any]:
    sample = dataset.select(name)[evenly_spaced(len(dataset), _IMAGES_SAMPLED)]
    found = jd.statistics(sample, progress=False)[name]
    return found.mean, np.where(np.asarray(found.std) > 0, found.std, 1)


def _class_values(dataset: jd.Dataset, label: str) -> list[Any]:
    """Each row's class, by name if classes have names; None for a row without one."""
    field, column = dataset.spec[label], dataset.column(label).reshape(-1)
    if field.dtype == object:
        return [(v.decode(errors="replace") if isinstance(v, bytes) else v) or None for v in column]
    known = column[np.isfinite(column)]
    if field.dtype.kind == "f" and len(fractions := known[known != np.round(known)]):
        raise ValueError(
            f"{label!r} holds {fractions[0]:g}, which is no class. Name a class field with "
            "--label; for regression, pass --task regress."
        )
    signed = field.kind != "label" and set(np.unique(known).tolist()) == {-1, 1}
    names = dict(enumerate(distinct_names(field.names or ())))
    return [
        names.get(v, int(v)) if abs(v) < np.inf and (v != -1 or signed) else None
        for v in column.tolist()
    ]


def _classes(values: list[Any], label: str) -> list[Any]:
    classes = sorted(set(values) - {None}, key=lambda value: (isinstance(value, str), value))
    if len(classes) < 2 or len(classes) > max(len(values) / 2, _FEW_CLASSES):
        raise ValueError(
            f"{label!r} has {len(classes):,} distinct values in {len(values):,} rows, which makes "
            "no classes to learn. Name another field with --label; for regression, pass "
            "--task regress."
        )
    return classes


def _ids(values: list[Any], classes: list[Any]) -> np.ndarray:
    index = {None: -1} | {value: i for i, value in enumerate(classes)}
    return np.array([index[value] for value in values], np.int32)


def _encode_labels(
    parts: list[jd.Dataset], label: str
) -> tuple[list[str], list[np.ndarray] | None]:
    """Class names, and each part's class ids unless the stored labels serve as they are."""
    first, second = (part.spec[label] for part in parts)
    if first.names and len(first.names) > 1 and first == second and not first.shape:
        return distinct_names(first.names), None
    values = [_class_values(part, label) for part in parts]
    if len({isinstance(v, str) for some in values for v in set(some) - {None}}) > 1:
        raise ValueError(
            f"{label!r} mixes class names and numbers: it is {first} for training and {second} "
            "for testing. Store the classes in one way."
        )
    classes = _classes(values[0] + values[1], label)
    if first.dtype == object:  # other names were checked when they were loaded
        warn_of_lookalikes(repr(label), classes)
    return [str(value) for value in classes], [_ids(some, classes) for some in values]


class _Recoded:
    """A source of encoded inputs beside class ids that are held in memory."""

    def __init__(
        self, inputs: jd.Dataset, encode: Callable[[Batch], np.ndarray], ids: np.ndarray
    ) -> None:
        self._view, self._encode, self._ids = inputs._view, encode, ids
        self.spec: dict[str, jd.Field] = {}

    def __len__(self) -> int:
        return len(self._ids)

    def read(self, indices: np.ndarray, fields: Sequence[str]) -> Batch:
        name, label = self.spec
        batch = {label: self._ids[indices]}
        if name in fields:
            batch[name] = self._encode(self._view.read(indices))
        return batch


def _recoded(
    inputs: jd.Dataset,
    name: str,
    encode: Callable[[Batch], np.ndarray],
    label: str,
    ids: np.ndarray,
    classes: list[str],
) -> jd.Dataset:
    prepare(inputs._view, "epochs")
    source, first = _Recoded(inputs, encode, ids), encode(inputs._view.read(range(1)))
    source.spec[name] = jd.Field(first.shape[1:], first.dtype)
    source.spec[label] = jd.Field((), ids.dtype, names=classes or None)
    return jd.Dataset(source)
