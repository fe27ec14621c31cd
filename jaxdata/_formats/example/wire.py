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

import numpy as np

from jaxdata._core.fields import objects
from jaxdata._core.rows import grouped

#: Where `write_tfrecords` keeps its metadata: a field number that Example does not use.
METADATA_FIELD = 0x6A64
_NUMBERS = {"bytes_list": 1, "float_list": 2, "int64_list": 3}
_LONGEST_KEY = 256
_MASKS = np.array([(1 << 8 * n) - 1 for n in range(9)], np.uint64)
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class UnusualError(Exception):
    """Some record is not in the common encoding."""


def _require(condition: np.ndarray | np.bool_ | bool) -> None:
    if not (condition.all() if isinstance(condition, np.ndarray) else condition):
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


class Features:
    """Where each feature of each record lies. Values are read only when asked for."""

    def __init__(self, buffer: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
        _require(len(buffer) >= 8)
        self._buffer = buffer = np.ascontiguousarray(buffer)
        self._words = np.ndarray(len(buffer) - 7, "<u8", buffer, strides=(1,))
        self._count = len(starts)
        first, last = self._field(starts, ends, 1)
        for i in np.flatnonzero(last != ends):
            self._skip_last_field(last[i : i + 1], ends[i : i + 1])
        self._owners, first, last = self._repeated(first, last)
        key_starts, key_ends = self._field(first, last, 1)
        self._starts, self._ends = self._field(key_ends, last, 2)
        _require(self._ends == last)
        #: The entries under each name.
        self.names = self._by_name(key_starts, key_ends - key_starts)

    def _length(self, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The spans announced by the lengths at these offsets."""
        length = self._buffer.take(at, mode="clip").astype(np.int64)
        start = at + 1
        longer = np.flatnonzero(length > 127)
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

    def _skip_last_field(self, at: np.ndarray, end: np.ndarray) -> None:
        tag = varint(METADATA_FIELD << 3 | 2)
        _require(self._buffer[at[0] : at[0] + len(tag)].tobytes() == tag)
        _require(self._length(at + len(tag))[1] == end)

    def _repeated(self, at: np.ndarray, limit: np.ndarray) -> list[np.ndarray]:
        """Owner, start and end of every field 1 in these spans: all firsts, all seconds, ..."""
        owners = np.arange(len(at))
        found = [(owners[:0],) * 3]
        while True:
            if not (more := at < limit).all():
                owners, at, limit = owners[more], at[more], limit[more]
            if not len(owners):
                return [np.concatenate(part) for part in zip(*found, strict=True)]
            # A few long lists would cost a round of NumPy calls for each value.
            _require(len(found) < 256 or len(owners) >= 16)
            start, at = self._field(at, limit, 1)
            found.append((owners, start, at))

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
            hashes = (hashes ^ hashes >> np.uint64(29) ^ part) * _MIXER
        names = {}
        for _, members in grouped(hashes):
            first = members[0]
            for part in parts:
                _require(part[members] == part[first])
            name = self._buffer[starts[first] : starts[first] + lengths[first]].tobytes()
            try:
                names[name.decode()] = members
            except UnicodeDecodeError:
                raise UnusualError from None
        return names

    def column(self, name: str, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """One feature's values end to end, and their number in each record (-1: missing)."""
        members = self.names.get(name, self._owners[:0])
        members = members[np.argsort(self._owners[members], kind="stable")]
        _require(np.diff(self._owners[members]) > 0)
        members = members[self._starts[members] < self._ends[members]]
        limit = self._ends[members]
        start, end = self._field(self._starts[members], limit, _NUMBERS[kind])
        _require(end == limit)
        counts = np.full(self._count, -1)
        if kind == "bytes_list":
            values, counts[self._owners[members]] = self._strings(start, end)
            return values, counts
        filled = start < end
        start[filled], end = self._field(start[filled], end[filled], 1)
        _require(end == limit[filled])
        read = _floats if kind == "float_list" else _integers
        values, counts[self._owners[members]] = read(self._join(start, limit), limit - start)
        return values, counts

    def _strings(self, start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        owners, first, last = self._repeated(start, end)
        order = np.argsort(owners, kind="stable")
        data = self._buffer.data
        spans = zip(first[order].tolist(), last[order].tolist(), strict=True)
        values = objects([data[a:b].tobytes() for a, b in spans])
        return values, np.bincount(owners, minlength=len(start))

    def _join(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """These spans end to end, as a fresh array."""
        sizes = end - start
        total = int(sizes.sum())
        if total > 96 * len(start):
            spans = zip(start.tolist(), end.tolist(), strict=True)
            return np.concatenate([self._buffer[a:b] for a, b in spans])
        return self._buffer.take(np.arange(total) + np.repeat(end - sizes.cumsum(), sizes))


def _floats(data: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    _require(sizes & 3 == 0)
    return data.view("<f4"), sizes >> 2


def _integers(data: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    final = data < 128
    if final.all():
        return data.astype(np.int64), sizes
    bounds = sizes.cumsum()
    _require(final[bounds[sizes > 0] - 1])
    ends = np.flatnonzero(final)
    widths = np.diff(ends, prepend=-1)
    widest = int(widths.max())
    _require(widest < 10 or (widest == 10 and (data[ends[widths == 10]] < 2).all()))
    values = data[ends].astype(np.int64)
    longer = np.flatnonzero(widths > 1)
    for back in range(1, widest):
        values[longer] = values[longer] << 7 | data[ends[longer] - back] & 127
        longer = longer[widths[longer] > back + 1]
    return values, np.diff(np.searchsorted(ends, bounds), prepend=0)


def _varints(values: np.ndarray) -> tuple[bytes, np.ndarray]:
    """int64 values as varints, and the offset of each, with the total at the end."""
    bits = values.view(np.uint64)
    widest = len(varint(int(bits.max(initial=0))))
    groups = np.empty((len(bits), widest), np.uint8)
    used = np.ones(groups.shape, bool)
    for i in range(widest):
        groups[:, i] = bits & np.uint64(127)
        bits = bits >> np.uint64(7)
        if i + 1 < widest:
            used[:, i + 1] = bits > 0
    groups[:, :-1] |= used[:, 1:].view(np.uint8) << 7
    return groups[used].tobytes(), np.concatenate([[0], used.sum(1).cumsum()])


def entries(name: str, kind: str, values: np.ndarray, counts: np.ndarray) -> list[bytes]:
    """One feature of each record, as an Entry."""
    bounds = np.concatenate([[0], counts.cumsum()])
    if kind == "bytes_list":
        items = [b"\n" + varint(len(value)) + value for value in values]
        lists = [b"".join(items[a:b]) for a, b in itertools.pairwise(bounds.tolist())]
    else:
        if kind == "float_list":
            data, bounds = values.astype("<f4").tobytes(), bounds * 4
        else:
            data, offsets = _varints(values)
            bounds = offsets[bounds]
        lists = [data[a:b] for a, b in itertools.pairwise(bounds.tolist())]

    def head(size: int) -> bytes:
        """What precedes a list of this many bytes."""
        text = b"\n" + varint(size) if size and kind != "bytes_list" else b""
        text = bytes([_NUMBERS[kind] << 3 | 2]) + varint(len(text) + size) + text
        text = delimited(1, name.encode()) + b"\x12" + varint(len(text) + size) + text
        return b"\n" + varint(len(text) + size) + text

    heads = {size: head(size) for size in set(map(len, lists))}
    return [heads[len(data)] + data for data in lists]
