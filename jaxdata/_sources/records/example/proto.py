"""Examples and SequenceExamples as columns, by whichever parser suits the records.

`wire` takes many small records and `large` a few large ones. Both know only the common encoding,
and leave the rest to protobuf, in `messages`.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jaxdata._io.slices import Slices
from jaxdata._sources.records.example import large, messages, wire
from jaxdata._sources.records.example.varints import UnusualError

LIST_DTYPES = {"bytes_list": "object", "float_list": "float32", "int64_list": "int64"}
# Below this, NumPy's cost per call outweighs protobuf's cost per value.
LOCK_STEP_RECORDS = 64
#: Sets the name of a feature list apart from that of a context feature.
LIST_PREFIX = "feature_lists/"
_DESCRIBE = (
    "If the record is right, describe the field in spec=: Field((None,), dtype) lets its "
    "length vary, and Field(shape, dtype, default=...) fills in missing values."
)


class RecordError(ValueError):
    """A fault in one record of a batch; whoever knows the file turns it into a DataError.

    Attributes:
        advice: What a caller of `from_tfrecords` can do about it.
    """

    def __init__(self, index: Any, reason: str, advice: str = _DESCRIBE) -> None:
        super().__init__(reason)
        self.index, self.advice = int(index), advice


class Key(NamedTuple):
    """A feature to read: its name, its kind of list, and whether it is among the feature lists."""

    name: str
    kind: str
    stepped: bool = False


class Feature(NamedTuple):
    """One feature of many records."""

    #: Every record's values, end to end.
    values: np.ndarray
    #: Values in each record, or steps for a feature list; -1 where the feature is missing.
    counts: np.ndarray
    #: For a feature list, the values in each step.
    widths: np.ndarray | None = None


Features = dict[Key, Feature]


def full_name(name: str, stepped: bool) -> str:
    """A feature's name as `parse` reports it, which tells a feature list from the context's."""
    return LIST_PREFIX + name if stepped else name


def run_sums(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The sums of consecutive runs of these lengths."""
    totals = np.concatenate([[0], values.cumsum()])
    ends = counts.cumsum()
    return totals[ends] - totals[ends - counts]


def owner(counts: np.ndarray, position: Any) -> int:
    """Which of the runs of these lengths holds a position."""
    return int(counts.cumsum().searchsorted(position, "right"))


def not_an_example(payload: bytes | memoryview, index: int) -> RecordError:
    """The fault of a record that holds something else."""
    return RecordError(
        index,
        f"this is not a tf.train.Example or SequenceExample; it begins {bytes(payload[:24])!r}",
        "jaxdata reads only those two. Write the file without it, or decode the records yourself "
        "and use jaxdata.from_generator.",
    )


def _features(parser: ModuleType, payload: memoryview, index: int) -> dict[tuple[str, bool], Any]:
    try:
        return parser.features(payload)
    except ValueError:
        raise not_an_example(payload, index) from None


def metadata(payload: memoryview) -> bytes:
    """What a record holds in `wire.METADATA_FIELD`, if anything."""
    with contextlib.suppress(UnusualError):
        return bytes(dict(large.fields(payload)).get(wire.METADATA_FIELD, b""))
    return b""


def lists_of(payload: memoryview, index: int) -> dict[tuple[str, bool], list[tuple[Any, Any]]]:
    """By name and whether it has steps: the kind and values of a feature, or of each step."""

    def read(parser: ModuleType) -> dict:
        found = _features(parser, payload, index)
        return {key: parser.lists(value, key[1]) for key, value in found.items()}

    if len(payload) >= large.MIN_BYTES:
        with contextlib.suppress(UnusualError):
            return read(large)
    return read(messages)


def parse(
    records: Slices, keys: Iterable[Key], dtypes: Mapping[Key, np.dtype] | None = None
) -> tuple[Features, set[str]]:
    """These features of every record, and the names of all features that the records hold.

    The numbers of large records come in their `dtypes`, where these hold them.
    """
    keys = list(dict.fromkeys(keys))
    with contextlib.suppress(UnusualError):
        if (records.stops - records.starts).max(initial=0) >= large.MIN_BYTES:
            return parse_each(large, records, keys, dtypes or {})
        if len(records) >= LOCK_STEP_RECORDS and not any(key.stepped for key in keys):
            return parse_in_lock_step(records, keys)
    return parse_each(messages, records, keys, {})


def parse_in_lock_step(records: Slices, keys: Sequence[Key]) -> tuple[Features, set[str]]:
    """`parse` for records as protobuf libraries write them; others raise `UnusualError`."""
    found = wire.Entries(records.buffer, records.starts, records.stops)
    columns: Features = {}
    for kind in dict.fromkeys(key.kind for key in keys):
        alike = [key for key in keys if key.kind == kind]
        parsed = found.columns([key.name for key in alike], kind)
        columns |= {key: Feature(*each) for key, each in zip(alike, parsed, strict=True)}
    return columns, set(found.names)


def parse_each(
    parser: ModuleType, records: Slices, keys: Sequence[Key], dtypes: Mapping[Key, np.dtype]
) -> tuple[Features, set[str]]:
    """`parse` a record at a time, with `large` or `messages`."""
    found = [_features(parser, payload, index) for index, payload in enumerate(records.views())]
    columns = {}
    for key in keys:
        name, expected, stepped = key
        filled, counts, widths = [], [], []
        for index, features in enumerate(found):
            value = features.get((name, stepped))
            steps = [] if value is None else parser.lists(value, stepped)
            for kind, values in steps:
                if kind != expected and values:
                    raise RecordError(index, f"{name!r} is stored as {kind}, not {expected}")
                filled.append(values)
                widths.append(len(values))
            if value is None or not (stepped or steps[0][0]):
                counts.append(-1)
            else:
                counts.append(len(steps) if stepped else widths[-1])
        dtype = np.dtype(LIST_DTYPES[expected])
        joined = parser.join(filled, sum(widths), dtype, dtypes.get(key, dtype))
        step_widths = np.array(widths, np.int64) if stepped else None
        columns[key] = Feature(joined, np.array(counts, np.int64), step_widths)
    return columns, {full_name(*key) for key in set().union(*found)}


def serialize(columns: Features) -> list[bytes]:
    """An Example for each record. Keys go in the order given, so equal input gives equal bytes."""
    parts = [wire.entries(key.name, key.kind, c.values, c.counts) for key, c in columns.items()]
    return [wire.delimited(1, b"".join(entries)) for entries in zip(*parts, strict=True)]
