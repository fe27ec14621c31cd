"""Field descriptions, and the conversions between examples and batches."""

import copy
import dataclasses
import datetime
import functools
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.errors import listing, unknown, whole_number

Batch = dict[str, np.ndarray]
Example = dict[str, Any]
Shape = tuple[int | None, ...]
#: A height and a width.
Size = tuple[int, int]

_KINDS = ("tensor", "label", "image", "mask", "video", "audio", "box", "text", "bytes", "json")
#: The kinds of field that hold pixels.
PICTURES = ("image", "mask", "video")
#: How much a pass over a dataset holds at a time.
CHUNK_BYTES, CHUNK_ROWS = 4 << 20, 16384


@dataclasses.dataclass(frozen=True, repr=False)
class Field:
    """What one example holds under one name.

    Attributes:
        shape: Shape of one example's value; `None` marks a length that varies.
        dtype: NumPy dtype of the elements. `str` and `bytes` become `object`. So does "json",
            for any JSON value as Python objects, such as the messages of a chat.
        names: Class names, by class id.
        kind: "tensor", "label", "image", "mask" (an image of class ids), "video", "audio",
            "box", "text" (`str` values), "bytes" or "json". Derived from the rest when omitted.
        default: In `spec=`, the value that stands in for a missing one.
        box_format: Order of a box's coordinates; `None` is ymin, xmin, ymax, xmax in 0..1.
        sample_rate: A sound's samples per second, or a video's frames. In `spec=`, files are
            resampled to it.

    Example:
        >>> jd.Field((None, 4), "float32")
        float32[?, 4]
        >>> jd.Field((), "int32", names=["cat", "dog"])
        int32[] label of 2 classes
    """

    shape: Shape
    dtype: Any
    _: dataclasses.KW_ONLY
    names: Sequence[str] | None = None
    kind: str = ""
    default: Any = None
    box_format: str | None = None
    sample_rate: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.shape, Iterable):
            raise TypeError(f"A shape is a tuple such as (28, 28, 1) or (), got {self.shape!r}.")
        shape = tuple(None if n in (None, -1) else whole_number("shape", n, 0) for n in self.shape)
        if str(self.dtype) == "json":
            vars(self).update(dtype=object, kind="json")
        dtype = as_dtype(self.dtype)
        names = None if self.names is None else tuple(map(str, self.names))
        text = {"U": "text", "T": "text", "S": "bytes", "O": "bytes"}.get(dtype.kind)
        kind = self.kind or text or ("tensor" if names is None else "label")
        if kind not in _KINDS:
            raise ValueError(unknown("kind of field", kind, _KINDS))
        if kind == "json" and self.default is not None:
            raise ValueError("A JSON field takes no default=, as a missing value is None.")
        # The class is frozen, so these can't be assigned.
        vars(self).update(
            shape=shape, dtype=np.dtype(object) if text else dtype, names=names, kind=kind
        )

    @property
    def num_classes(self) -> int | None:
        """The number of classes, or `None` when this is no class field.

        Example:
            >>> jd.Field((), "int32", names=["cat", "dog"]).num_classes
            2
        """
        return None if self.names is None else len(self.names)

    def __repr__(self) -> str:
        dtype = {"text": "str", "bytes": "bytes", "json": "json"}.get(self.kind, self.dtype.name)
        text = f"{dtype}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"
        if self.sample_rate:
            return f"{text} {self.kind} at {self.sample_rate} Hz"
        if self.names is not None:
            return f"{text} {self.kind} of {len(self.names)} classes"
        return text if self.kind in ("tensor", "text", dtype) else f"{text} {self.kind}"


Spec = Mapping[str, Field]
NO_FIELDS: Spec = {}


def as_dtype(dtype: Any) -> np.dtype:
    """`np.dtype`, knowing TensorFlow's dtypes, and bfloat16 before JAX is imported."""
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8")):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, dtype))
    if hasattr(dtype, "as_numpy_dtype"):  # TensorFlow's
        dtype = dtype.as_numpy_dtype
    return np.dtype(dtype)


JSON = Field((), "json")


def is_dense(field: Field) -> bool:
    """Whether a batch of this field is one numeric array, which a device can hold."""
    return field.dtype != object and None not in field.shape


def row_bytes(field: Field) -> int:
    """Bytes in one value, counting a varying length as 1."""
    return field.dtype.itemsize * math.prod(1 if n is None else n for n in field.shape)


def fits(shape: Sequence[int], declared: Shape) -> bool:
    """Whether a real shape is one that `declared` allows."""
    return len(shape) == len(declared) and all(
        want in (None, got) for got, want in zip(shape, declared, strict=True)
    )


def field_to_json(field: Field) -> dict[str, Any]:
    """The stored form of a field. Fingerprints hash it, so its keys must not change."""
    return {
        "shape": list(field.shape),
        "dtype": field.dtype.name,
        "names": None if field.names is None else list(field.names),
        "kind": field.kind,
        "box_format": field.box_format,
        **({"sample_rate": field.sample_rate} if field.sample_rate else {}),
    }


def check_spec(spec: Any) -> dict[str, Field]:
    """A `spec=` argument as a dict of fields. A bare dtype stands for one value of it."""
    try:
        return {n: f if isinstance(f, Field) else Field((), f) for n, f in spec.items()}
    except (AttributeError, TypeError):
        raise TypeError(
            'A spec maps names to a dtype or a jaxdata.Field, as in {"n": "int32", "x": '
            f'jaxdata.Field((28, 28), "float32")}}; got {spec!r:.200}.'
        ) from None


def check_fields(names: Iterable[str], spec: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the names once each; the name of a nested group stands for its members."""
    found: list[str] = []
    for name in [names] if isinstance(names, str) else names:
        members = [name] if name in spec else [key for key in spec if key.startswith(f"{name}/")]
        if not members:
            raise ValueError(unknown("field", name, spec))
        found += members
    if not found:
        raise ValueError(f"No field was asked for. Name at least one of {listing(spec)}.")
    return tuple(dict.fromkeys(found))


def flatten(nested: Mapping[Any, Any], spec: Spec = NO_FIELDS, prefix: str = "") -> dict[str, Any]:
    """Join the keys of nested mappings with "/", except within the JSON fields of `spec`."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        name = f"{prefix}{key}"
        is_group = isinstance(value, Mapping) and spec.get(name) != JSON
        found = flatten(value, spec, f"{name}/") if is_group else {name: value}
        if clash := flat.keys() & found.keys():
            raise ValueError(f"Two fields are both named {listing(clash)}; rename one.")
        flat |= found
    return flat


def object_array(values: Collection[Any]) -> np.ndarray:
    """A 1-D object array; `np.array` would stack values that happen to share a shape."""
    return np.fromiter(values, dtype=object, count=len(values))


def as_value(value: Any) -> np.ndarray:
    """One example's value as an array, with text as objects so trailing NULs survive."""
    if isinstance(value, str | bytes):
        return np.array(value, dtype=object)
    try:
        array = np.asarray(value)
    except ValueError:
        return object_array([as_value(item) for item in value])
    if array.dtype == np.float64 and isinstance(value, list | tuple):
        # NumPy makes floats of a list that mixes floats and integers, or int64 and uint64.
        large = np.abs(array) >= 2**53
        for given in np.array(value, object)[large] if large.any() else ():
            if isinstance(given, int | np.integer) and int(given) != float(given):
                raise TypeError(
                    f"the integer {given} would be rounded, as its neighbours need float64"
                )
    times = as_times(array.ravel()) if array.dtype == object else None
    if times is not None:
        return times.reshape(array.shape)
    return np.array(value, dtype=object) if array.dtype.kind in "UST" else array


def as_times(values: Any) -> np.ndarray | None:
    """Python's dates, times or durations as NumPy's, in UTC; None if the values are others."""
    given = [value for value in values if value is not None]

    def plain(value: Any) -> Any:
        if hasattr(value, "to_numpy"):  # pandas' own, which have nanoseconds
            return value.to_numpy()
        zoned = getattr(value, "tzinfo", None)
        return value.astimezone(datetime.UTC).replace(tzinfo=None) if zoned else value

    for dtype, kind in (("M8", datetime.date), ("m8", datetime.timedelta)):
        if given and all(isinstance(value, kind) for value in given):
            return np.array([*map(plain, values)], dtype)
    return None


def deep_copy(value: Any, field: Field | None = None) -> Any:
    """A value that shares no memory with the one given."""
    if isinstance(value, str | bytes | int | float | np.generic):
        return value
    if field == JSON:
        return copy.deepcopy(value)
    array = as_value(value)
    return copy.deepcopy(array) if array.dtype == object else array.copy()


def implied_kind(shape: Shape, dtype: Any) -> str:
    """The kind "image" for bytes laid out as pixels are, and else none."""
    is_image = np.dtype(dtype) == np.uint8 and len(shape) == 3 and shape[2] in (1, 3, 4)
    return "image" if is_image else ""


def has_dicts(value: Any) -> bool:
    """Whether a value is a dict, or holds one in its lists or object arrays."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    return any(map(has_dicts, value)) if isinstance(value, list) else isinstance(value, dict)


def describe(value: Any) -> Field:
    """The field that one value implies."""
    array = as_value(value)
    if array.dtype != object:
        return Field(array.shape, array.dtype, kind=implied_kind(array.shape, array.dtype))
    items = list(array.flat)
    for text in (bytes, str):
        if all(isinstance(item, text) for item in items):
            return Field(array.shape, text)
    if has_dicts(items):
        return JSON
    if array.ndim != 1 or not all(isinstance(item, np.ndarray | list) for item in items):
        raise TypeError(
            f'expected numbers, text or arrays of them (or "json" in spec=), got {value!r:.80}'
        )
    inner = widest(items)
    return dataclasses.replace(inner, shape=(len(items), None, *inner.shape[1:]))


def widen(a: Field, b: Field) -> Field:
    """A field that holds the values of both."""
    if a == b:
        return a
    if JSON in (a, b):
        return JSON
    # An empty list has no dtype of its own, and doesn't show the axes of its items.
    for empty, other in ((a, b), (b, a)):
        if empty.shape == (0,) and other.shape:
            return dataclasses.replace(other, shape=(None, *other.shape[1:]))
    if len(a.shape) != len(b.shape) or (object in (a.dtype, b.dtype) and a.kind != b.kind):
        raise TypeError(f"expected {a} like the values before it, got {b}")
    shape = tuple(m if m == n else None for m, n in zip(a.shape, b.shape, strict=True))
    dtype = np.promote_types(a.dtype, b.dtype)
    return Field(shape, dtype, kind=a.kind if a.kind == b.kind else "")


def widest(values: Iterable[Any]) -> Field:
    """A field that holds all of these values."""
    fields = [describe(value) for value in values]
    return functools.reduce(widen, fields) if fields else Field((), bytes)


def collate(values: Sequence[Any], field: Field) -> np.ndarray:
    """Join values that fit `field` into one column of a batch."""
    if None in field.shape or field == JSON:
        return object_array(values)
    column = np.empty((len(values), *field.shape), field.dtype)  # type: ignore[type-var]
    for i, value in enumerate(values):
        column[i, ...] = value
    return column


def stack_frames(frames: np.ndarray) -> np.ndarray:
    """A video whose size is not declared is one array all the same, if its frames agree."""
    alike = len({(frame.shape, frame.dtype) for frame in frames}) == 1
    return np.stack(list(frames)) if alike and frames[0].dtype != object else frames


def join(parts: Sequence[Batch]) -> Batch:
    """Lay batches end to end."""
    if len(parts) == 1:
        return parts[0]
    batch = {}
    for name in parts[0]:
        columns = [part[name] for part in parts]
        if (
            len({column.ndim for column in columns}) > 1
        ):  # a loose read met an image of another size
            columns = [object_array(column) for column in columns]
        batch[name] = np.concatenate(columns)
    return batch


class _NestedRow(Example):
    """A row with nested names, which explains a lookup of their group."""

    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"{unknown('field', name, self)} To keep nested values whole, load the data with "
            f'spec={{"{name}": "json"}}.'
        )


@functools.cache
def _register_row(jax: Any) -> None:
    """JAX would take a subclass of dict for a leaf."""
    jax.tree_util.register_pytree_node(
        _NestedRow, lambda row: ([dict(row)], None), lambda _, parts: _NestedRow(*parts)
    )


def row_type(names: Iterable[str]) -> type[Example]:
    """The kind of dict in which users get these fields."""
    if "/" not in "".join(names):
        return dict
    if jax := sys.modules.get("jax"):
        _register_row(jax)
    return _NestedRow


def examples(batch: Batch) -> list[Example]:
    """Split a batch into its examples."""
    # Field by field takes half the time of `dict(zip(...))` for each row.
    kind = row_type(batch)
    rows = [kind() for _ in range(len(next(iter(batch.values()), ())))]
    for name, column in batch.items():
        for row, value in zip(rows, column, strict=True):
            row[name] = value
    return rows


def batch_bytes(batch: Batch) -> int:
    """Memory that a batch holds, counting what its object arrays point to."""

    def size(value: Any) -> int:
        if isinstance(value, np.ndarray):
            return value.nbytes + (sum(map(size, value.flat)) if value.dtype == object else 0)
        if isinstance(value, list | dict):
            value = repr(value)
        return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0)

    return sum(map(size, batch.values()))


def in_chunks(items: Iterable, size_of: Callable, limit: int = CHUNK_BYTES) -> Iterator[list]:
    """Consecutive items, in lists that end once they hold `limit` bytes."""
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += size_of(item)
        if size >= limit or len(chunk) >= CHUNK_ROWS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def is_flat(field: Field) -> bool:
    """Whether a field is numbers that vary only in their first length, as tokens do."""
    return field.dtype != object and field.shape[:1] == (None,) and None not in field.shape[1:]


def items_of(values: Iterable[np.ndarray], field: Field) -> np.ndarray:
    """The items along the first axis of these values, end to end, as a column of their own."""
    item = dataclasses.replace(field, shape=field.shape[1:])
    empty = collate([], item)
    parts = list(filter(len, values))
    if is_flat(field) or all((p.ndim, p.dtype) == (empty.ndim, empty.dtype) for p in parts):
        return np.concatenate([empty, *parts], dtype=empty.dtype)
    return collate([each for part in parts for each in part], item)


def slices_of(
    column: np.ndarray, rows: np.ndarray, starts: np.ndarray, stops: np.ndarray, field: Field
) -> np.ndarray:
    """The items `column[row][start:stop]` of each span, end to end."""
    spans = zip(rows.tolist(), starts.tolist(), stops.tolist(), strict=True)
    return items_of([column[row][start:stop] for row, start, stop in spans], field)
