"""Examples and SequenceExamples as columns, by whichever parser suits the records.

`wire` takes many small records in the common encoding, and protobuf all others.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._io.slices import Slices
from jaxdata._sources.records.example import lists, messages, wire
from jaxdata._sources.records.example.varints import UnusualError

LIST_DTYPES = {"bytes_list": "object", "float_list": "float32", "int64_list": "int64"}
# Below this, NumPy's cost per call outweighs protobuf's cost per value.
LOCK_STEP_RECORDS = 64
# It holds 8 bytes for each integer, and several times as much while it decodes them.
_MAX_LOCK_STEP_BYTES = 1 << 20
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


def metadata(payload: memoryview) -> bytes:
    """What a record holds in `wire.METADATA_FIELD`, if anything."""
    with contextlib.suppress(ValueError):
        return messages.parse(payload).metadata
    return b""


def lists_of(payload: memoryview, index: int) -> dict[tuple[str, bool], list[tuple[Any, Any]]]:
    """By name and whether it has steps: the kind and values of a feature, or of each step."""
    try:
        record = messages.parse(payload)
        found = {(name, False): [data] for name, data in record.features.item.items()}
        found |= {(name, True): steps.feature for name, steps in record.lists.item.items()}
        return {key: [*map(lists.of_feature, found[key])] for key in found}
    except ValueError:
        raise not_an_example(payload, index) from None


def parse(
    records: Slices, keys: Iterable[Key], dtypes: Mapping[Key, np.dtype] | None = None
) -> tuple[Features, set[str]]:
    """These features of every record, and the names of all features that the records hold.

    Integers may come in their `dtypes`, where these hold them.
    """
    keys = list(dict.fromkeys(keys))
    is_small = (records.stops - records.starts).max(initial=0) < _MAX_LOCK_STEP_BYTES
    if is_small and len(records) >= LOCK_STEP_RECORDS and not any(key.stepped for key in keys):
        with contextlib.suppress(UnusualError):
            return parse_in_lock_step(records, keys)
    return parse_each(records, keys, dtypes or {})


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
    records: Slices, keys: Sequence[Key], dtypes: Mapping[Key, np.dtype]
) -> tuple[Features, set[str]]:
    """`parse` a record at a time."""
    found = [lists_of(payload, index) for index, payload in enumerate(records.views())]
    columns = {}
    for key in keys:
        name, expected, stepped = key
        filled, counts, widths = [], [], []
        for index, features in enumerate(found):
            steps = features.get((name, stepped))
            for kind, values in steps or ():
                if kind != expected and values:
                    raise RecordError(index, f"{name!r} is stored as {kind}, not {expected}")
                filled.append(values)
                widths.append(len(values))
            if steps is None or not (stepped or steps[0][0]):
                counts.append(-1)
            else:
                counts.append(len(steps) if stepped else widths[-1])
        try:
            joined = lists.join([*filter(None, filled)], expected, dtypes.get(key, np.int64))
        except UnusualError:
            raise RecordError(
                0, f"{name!r} holds an integer of over 64 bits, here or later"
            ) from None
        step_widths = np.array(widths, np.int64) if stepped else None
        columns[key] = Feature(joined, np.array(counts, np.int64), step_widths)
    return columns, {full_name(*key) for key in set().union(*found)}


def serialize(columns: Features) -> list[bytes]:
    """An Example for each record. Keys go in the order given, so equal input gives equal bytes."""
    parts = [wire.entries(key.name, key.kind, c.values, c.counts) for key, c in columns.items()]
    return [wire.delimited(1, b"".join(entries)) for entries in zip(*parts, strict=True)]
