"""The protobuf wire format of Examples, in NumPy.

The parser walks all records of a batch in lock-step, so Python's cost is per feature rather than
per value. It knows only the one encoding that protobuf libraries write:

    Example  = 0A len Entry*  [one further field]
    Entry    = 0A len (0A len key) (12 len [Feature])
    Feature  = 0A len (0A len bytes)*  |  12 len [0A len floats]  |  1A len [0A len varints]

Anything else, valid or not, raises `UnusualError` and is left to protobuf.

On 4,096 small Examples the parser takes 6 ms against protobuf's 116, and the writer 14 against 34.
On 256 Examples of 1,024 floats the writer takes 2.5 ms against 21.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxdata._core.columns import split
from jaxdata._core.fields import object_array
from jaxdata._core.rows import in_pieces, take_spans
from jaxdata._io.slices import Slices
from jaxdata._sources.records.example import varints
from jaxdata._sources.records.example.varints import UnusualError

#: Where `write_tfrecords` keeps its metadata: a field number that Example does not use.
METADATA_FIELD = 0x6A64
LIST_NUMBERS = {"bytes_list": 1, "float_list": 2, "int64_list": 3}
_LONGEST_KEY = 256
_MASKS = np.array([(1 << 8 * n) - 1 for n in range(9)], np.uint64)
_MIXER = 0x9E3779B97F4A7C15


def _require(condition: np.ndarray | np.bool_ | bool) -> None:
    if np.count_nonzero(np.logical_not(condition)):  # a third of the time of `all`
        raise UnusualError


def varint(number: int) -> bytes:
    """A number that is not negative, seven bits per byte."""
    out = bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    out.append(number)
    return bytes(out)


def delimited(number: int, data: bytes) -> bytes:
    """A length-delimited field."""
    return varint(number << 3 | 2) + varint(len(data)) + data


_METADATA_TAG = varint(METADATA_FIELD << 3 | 2)


class Entries:
    """Where each feature of each record lies. Values are read only when asked for."""

    def __init__(self, buffer: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
        _require(len(buffer) >= 8)
        self._buffer = buffer
        self._words = np.ndarray(len(buffer) - 7, "<u8", buffer, strides=(1,))
        self._count = len(starts)
        first, last = self._field(starts, ends, 1)
        for i in np.flatnonzero(last != ends):  # only our metadata may follow the features
            _require(buffer[last[i] : last[i] + len(_METADATA_TAG)].tobytes() == _METADATA_TAG)
            _require(self._length(last[[i]] + len(_METADATA_TAG))[1] == ends[i])
        self._owners, first, last = self._repeated(first, last)
        key_starts, key_ends = self._field(first, last, 1)
        self._starts, self._ends = self._field(key_ends, last, 2)
        _require(self._ends == last)
        #: The entries under each name, in the order of their records.
        self.names = self._by_name(key_starts, key_ends - key_starts)

    def _length(self, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The spans announced by the lengths at these offsets."""
        length = self._buffer.take(at, mode="clip").astype(np.int64)
        start = at + 1
        (longer,) = (length > 127).nonzero()
        for shift in (7, 14, 21):
            if not len(longer):
                break
            byte = self._buffer.take(start[longer], mode="clip").astype(np.int64)
            length[longer] += (byte - 1) << shift  # the 1 takes back the continuation bit
            start[longer] += 1
            longer = longer[byte > 127]
        _require(not len(longer))
        return start, start + length

    def _field(self, at: np.ndarray, limit: np.ndarray, number: int) -> tuple[np.ndarray, ...]:
        """The contents of the field `number`, which must come next."""
        start, end = self._length(at + 1)
        _require((self._buffer.take(at, mode="clip") == number << 3 | 2) & (end <= limit))
        return start, end

    def _repeated(self, at: np.ndarray, limit: np.ndarray) -> list[np.ndarray]:
        """Owner, start and end of every field 1 in these spans: all firsts, all seconds, ..."""
        owners, limits = np.arange(len(at)), limit
        found = [(owners[:0],) * 4]
        while True:
            if np.count_nonzero(more := at < limit) < len(owners):
                owners, at, limit = owners[more], at[more], limit[more]
            if not len(owners):
                break
            # A few long lists would cost a round of NumPy calls for each value.
            _require(len(found) < 256 or len(owners) >= 16)
            start, end = self._length(at + 1)
            found.append((owners, at, start, end))
            at = end
        owners, tags, start, end = map(np.concatenate, zip(*found, strict=True))
        _require((self._buffer[tags] == 1 << 3 | 2) & (end <= limits[owners]))
        return [owners, start, end]

    def _by_name(self, starts: np.ndarray, lengths: np.ndarray) -> dict[str, np.ndarray]:
        longest = int(lengths.max(initial=0))
        _require(longest <= _LONGEST_KEY)
        parts = [lengths.astype(np.uint64)]
        for offset in range(0, longest, 8):
            at = np.minimum(starts + offset, len(self._words) - 1)
            word = self._words[at] >> ((starts + offset - at) * 8).astype(np.uint64)
            parts.append(word & _MASKS.take(lengths - offset, mode="clip"))
        hashes = np.zeros(len(starts), np.uint64)
        for part in parts:
            hashes = (hashes ^ hashes >> 29 ^ part) * _MIXER
        if not len(hashes):
            return {}
        # One sort orders by name and then by record. Names that collide fail the check below.
        bits = np.uint64(self._count.bit_length())
        keys = hashes >> bits << bits | self._owners.astype(np.uint64)
        order = np.argsort(keys)
        keys = keys[order]
        _require(keys[1:] != keys[:-1])
        same = keys[1:] >> bits == keys[:-1] >> bits
        for part in parts:
            part = part[order]
            _require((part[1:] == part[:-1]) | ~same)
        bounds = [0, *(np.flatnonzero(~same) + 1).tolist(), len(order)]
        views = Slices(self._buffer, starts, starts + lengths).take(order[bounds[:-1]]).views()
        try:
            names = [str(view, "utf-8") for view in views]
        except UnicodeDecodeError:
            raise UnusualError from None
        return {name: order[a:b] for name, a, b in zip(names, bounds, bounds[1:], strict=False)}

    def columns(self, names: Sequence[str], kind: str) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each feature's values end to end, and their number in each record (-1: missing)."""
        each = [self.names.get(name, self._owners[:0]) for name in names]
        members, which = np.concatenate(each), np.arange(len(each)).repeat([*map(len, each)])
        listed = self._starts[members] < self._ends[members]
        members, which = members[listed], which[listed]
        limit = self._ends[members]
        start, end = self._field(self._starts[members], limit, LIST_NUMBERS[kind])
        _require(end == limit)
        if kind == "bytes_list":
            values, found = self._strings(start, end)
        else:
            filled = start < end
            start[filled], end = self._field(start[filled], end[filled], 1)
            _require(end == limit[filled])
            read = _floats if kind == "float_list" else _integers
            values, found = read(take_spans(self._buffer, start, limit), limit - start)
        counts = np.full((len(names), self._count), -1)
        counts[which, self._owners[members]] = found
        # Copied, so that a field that is kept doesn't keep the others.
        parts = split(values, np.maximum(counts, 0).sum(1))
        return [(part.copy(), row) for part, row in zip(parts, counts, strict=True)]

    def _strings(self, start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        owners, first, last = self._repeated(start, end)
        order = np.argsort(owners, kind="stable")
        values = object_array(Slices(self._buffer, first[order], last[order]).tolist())
        return values, np.bincount(owners, minlength=len(start))


def _floats(data: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    _require(sizes & 3 == 0)
    return data.view("<f4"), sizes >> 2


def _integers(data: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if data.max(initial=0) < 128:
        return data.astype(np.int64), sizes
    bounds = sizes.cumsum()
    _require(data[bounds[sizes > 0] - 1] < 128)
    values, starts = varints.decode(data)
    counts = starts.searchsorted(bounds)
    counts[1:] -= counts[:-1].copy()
    return values, counts


def list_head(kind: str, size: int) -> bytes:
    """What precedes a list of this many bytes in its Feature."""
    text = b"\n" + varint(size) if size and kind != "bytes_list" else b""
    return bytes([LIST_NUMBERS[kind] << 3 | 2]) + varint(len(text) + size) + text


def _entry_head(name: str, kind: str, size: int) -> bytes:
    text = list_head(kind, size)
    text = delimited(1, name.encode()) + b"\x12" + varint(len(text) + size) + text
    return b"\n" + varint(len(text) + size) + text


def entries(name: str, kind: str, values: np.ndarray, counts: np.ndarray) -> list[bytes]:
    """One feature of each record, as an Entry."""
    bounds = np.concatenate([[0], counts.cumsum()])
    if kind == "bytes_list":
        items = [b"\n" + varint(len(value)) + value for value in values]
        lists = [b"".join(items[a:b]) for a, b in itertools.pairwise(bounds.tolist())]
    elif kind == "int64_list" and counts.max() > varints.BLOCK:  # in little memory
        rows = (in_pieces(row, varints.BLOCK) for row in split(values, counts))
        lists = [b"".join(map(varints.encode, parts)) for parts in rows]
    else:
        if kind == "float_list":
            with np.errstate(over="ignore", invalid="ignore"):
                data, bounds = values.astype("<f4", copy=False).tobytes(), bounds * 4
        else:
            parts = [*in_pieces(values, varints.BLOCK)]
            data = b"".join(map(varints.encode, parts))
            bounds = np.concatenate([[0], *map(varints.sizes, parts)]).cumsum()[bounds]
        lists = [data[a:b] for a, b in itertools.pairwise(bounds.tolist())]
    heads = {size: _entry_head(name, kind, size) for size in set(map(len, lists))}
    return [heads[len(data)] + data for data in lists]
