"""What `jaxdata train` learns from a dataset: which inputs, and in what form."""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import jaxdata as jd
from jaxdata import Dataset, Field
from jaxdata._cli.baseline.encodings import Encodings, learn_encodings, moments, vectorizer
from jaxdata._cli.baseline.labels import encode_classes
from jaxdata._cli.source import match_columns, renamed
from jaxdata._core.cache.policy import prepare
from jaxdata._core.fields import Batch, Spec, check_fields
from jaxdata._core.fingerprint import evenly_spaced
from jaxdata._core.wrapper import walk
from jaxdata._inspect.pictures import picture_fields

# Row numbers give the label away in a table that is sorted by class.
_IDENTIFIER = re.compile(
    r"(.*[_/ ])?id|idx|index|level_\d|row.?names?|unnamed: [\d.]+|__\w*index\w*__|_weight", re.I
)
_IMAGES_SAMPLED = 512
_MAX_SECONDS = 5
_MIN_COUNTED_ROWS = 12


@dataclass
class Meaning:
    """What a model's input and outputs stand for."""

    label: str
    #: Empty for regression.
    classes: list[str]
    #: The mean and deviation that a regression target was standardized with.
    target_moments: list[float]
    #: For an image: its `field`, `dtype`, `mean` and `std`, the arguments of its `crop`, and in
    #: a run the `size` it was given. A sound has the same, and a `sample_rate`.
    image: dict[str, Any] | None
    #: For any other input: how each field becomes numbers.
    encodings: Encodings

    @property
    def features(self) -> list[str]:
        """The fields of the source that the input is made from."""
        return [self.image["field"]] if self.image else list(self.encodings)

    @property
    def sample_rate(self) -> int | None:
        """That of the input, if it is a sound."""
        return (self.image or {}).get("sample_rate")


@dataclass
class Task(Meaning):
    """Training and test rows with two fields, the input and the label."""

    #: Why each other field is no input.
    dropped: dict[str, str]
    train: Dataset
    test: Dataset

    @property
    def input(self) -> str:
        """The name of the input field."""
        return next(iter(self.train.spec))


def make_task(
    train: Dataset,
    test: Dataset,
    label: str,
    features: Sequence[str] | None,
    regress: bool = False,
    classes: Sequence[str] | None = None,
    crop: dict[str, Any] | None = None,
) -> Task:
    """Choose the inputs, and put them and the labels in the form that the models take."""
    names, dropped = _choose_features(train, label, features, len(train) + len(test))
    image, encodings = None, {}
    is_image = len(names) == 1 and names[0] in _media_fields(train.spec)
    if not is_image:
        encodings = learn_encodings(train.select(*names), features is not None)
        for name in names:
            if name not in encodings:
                is_text = train.spec[name].dtype == object
                dropped[name] = (
                    "text that seldom repeats" if is_text else "no numbers of a fixed shape"
                )
        names = list(encodings)
    parts = [renamed(part, [*names, label], "The test data") for part in (train, test)]
    if is_image:
        if rate := train.spec[names[0]].sample_rate:
            longest = train.select(*names)._view.lengths()[names[0]].max()
            crop = {"samples": min(int(longest), _MAX_SECONDS * rate)}
        parts = [cropped(part, names[0], crop) for part in parts]
        image = _describe_image(names[0], *parts) | {"crop": crop, "sample_rate": rate}
    mean, std, targets = 0.0, 1.0, None
    if regress:
        numbers = [part.column(label).ravel().astype(float) for part in parts]
        mean, std = numbers[0].mean(), numbers[0].std() or 1.0
        classes, targets = [], [((y - mean) / std).astype(np.float32) for y in numbers]
    else:
        classes, targets = encode_classes(parts, label, classes)

    def prepared(part: Dataset, y: np.ndarray) -> Dataset:
        inputs = part.select(*names)
        name, encode = f"{label} inputs", vectorizer(encodings, inputs.spec)
        if image:
            name, encode = names[0], operator.itemgetter(names[0])
        first = encode(inputs._view.read(range(1)))
        spec = {name: Field(first.shape[1:], first.dtype)}
        spec[label] = Field((), y.dtype, names=classes or None)
        rows = Dataset(_Encoded(inputs, encode, y, spec), thread_safe=True)
        return rows if image else rows.cache()

    if targets or not image:
        parts = [*map(prepared, parts, targets or [part.column(label) for part in parts])]
    return Task(label, classes, [mean, std], image, encodings, dropped, *parts)


def cropped(dataset: Dataset, name: str, crop: dict[str, Any] | None) -> Dataset:
    """The rows with the middle of one field, as training and `predict` both take them."""
    module = jd.audio if dataset.spec[name].sample_rate else jd.images
    return dataset.map(module.center_crop(**crop, field=name)) if crop else dataset


def _media_fields(spec: Spec) -> list[str]:
    return picture_fields(spec) + [name for name, field in spec.items() if field.sample_rate]


class _Encoded:
    """A source of encoded inputs beside targets that are held in memory.

    `map` and `with_columns` would give these rows under another fingerprint, and a run's
    checkpoints hold the fingerprint.
    """

    def __init__(self, inputs: Dataset, encode: Callable, targets: np.ndarray, spec: dict) -> None:
        prepare(inputs._view, "epochs")
        self._view, self._encode, self._targets, self.spec = inputs._view, encode, targets, spec

    def __len__(self) -> int:
        return len(self._targets)

    def read(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        name, label = self.spec
        batch = {label: self._targets[rows]}
        if name in fields:
            batch[name] = self._encode(self._view.read(rows))
        return batch


def _choose_features(
    dataset: Dataset, label: str, chosen: Sequence[str] | None, total: int
) -> tuple[list[str], dict[str, str]]:
    """The inputs, and why any field that might have been one is not."""
    spec = {name: field for name, field in dataset.spec.items() if name != label}
    if chosen is not None:
        groups = [name.rpartition("/")[0] for name in spec]
        chosen = match_columns(chosen, {*dataset.spec, *groups} - {""}, "--features")
        if label in chosen:
            raise ValueError(f"{label!r} is the label, so it can't be among the --features.")
        return list(check_fields(chosen, spec)), {}
    images = [n for n in _media_fields(spec) if spec[n].kind not in ("mask", "video")]
    for name in [*(dataset.info.supervised_keys or ())[:1], *images]:
        if name in spec:
            return [name], {}
    dropped = {}
    for name in spec:
        if _IDENTIFIER.fullmatch(name):
            dropped[name] = "a sample weight" if name == "_weight" else "an identifier"
        elif name in _row_labels(dataset) or _counts_rows(dataset, name, total):
            dropped[name] = "a row counter"
    if len(dropped) == len(spec):
        raise ValueError(f"There is no field to predict {label!r} from. Name some with --features.")
    return [name for name in spec if name not in dropped], dropped


def _counts_rows(dataset: Dataset, name: str, total: int) -> bool:
    """Whether a field numbers the rows of a source of `total` rows, in any order."""
    field = dataset.spec[name]
    if field.shape or field.dtype.kind not in "iu" or len(dataset) < _MIN_COUNTED_ROWS:
        return False
    values = np.unique(dataset.column(name))
    return len(values) == len(dataset) and int(values[-1]) - int(values[0]) < 2 * total


def _row_labels(dataset: Dataset) -> list[Any]:
    """The columns that hold a data frame's index. In a CSV that is a first one without a name."""
    if next(iter(dataset.spec)) == "0" and "1" not in dataset.spec:
        return ["0"]
    *_, stored = walk(dataset._view)
    return getattr(stored.source, "index_columns", [])


def _describe_image(name: str, train: Dataset, test: Dataset) -> dict[str, Any]:
    field, other = train.spec[name], test.spec[name]
    if None in field.shape or field.shape != other.shape:
        raise ValueError(
            f"A model needs images of one shape, but {name!r} is {field} for training and "
            f"{other} for testing. Pass a size, such as --image-size 64."
        )
    sample = train.select(name)[evenly_spaced(len(train), _IMAGES_SAMPLED)]
    return {"field": name, **moments(jd.statistics(sample, progress=False)[name])}
