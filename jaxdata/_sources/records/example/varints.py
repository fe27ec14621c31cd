"""Protobuf's packed integers, seven bits per byte, many at a time."""

import numpy as np

#: Values or bytes to work on at once. Temporaries are tens of times as large.
BLOCK = 1 << 16
# Each step closes the gap between pairs of groups: (the lower groups' bits, the gap's width).
_STEPS = [(0x007F007F007F007F, 1), (0x00003FFF00003FFF, 2), (0x000000000FFFFFFF, 4)]
# The least value of 2 bytes, of 3, and so on.
_LEAST = 128 ** np.arange(1, 10, dtype=np.uint64)


class UnusualError(Exception):
    """Some record is not in the encoding that protobuf libraries write."""


def decode(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The int64 values of whole varints, and where each begins."""
    begins = np.ones(len(data), bool)
    np.less(data[:-1], 128, out=begins[1:])
    starts = np.flatnonzero(begins)
    padded = np.concatenate([data, np.zeros(9, np.uint8)])
    for size in (4, 8):
        words = np.ndarray(len(data), f"<u{size}", padded, strides=(1,)).take(starts)
        # The lowest bit set marks the value's last byte, if that is within the word.
        marks = ~words & int.from_bytes(b"\x80" * size)
        if marks.min(initial=1):
            break
    longer = np.flatnonzero(marks == 0)
    marks ^= marks - 1
    words &= marks
    words &= int.from_bytes(b"\x7f" * size)
    for mask, gap in _STEPS[: size.bit_length() - 1]:
        lower = np.bitwise_and(words, mask & (1 << 8 * size) - 1, out=marks)
        words ^= lower
        words >>= gap
        words |= lower
    if len(longer):
        ninth = padded[starts[longer] + 8].astype(np.uint64)
        tenth = padded[starts[longer] + 9] * (ninth >> 7)
        if tenth.max() > 1:
            raise UnusualError
        words[longer] |= (ninth & 127) << 56 | tenth << 63
    return words.astype(np.int64), starts


def sizes(values: np.ndarray) -> np.ndarray:
    """The bytes that each value takes."""
    return _LEAST.searchsorted(values.astype(np.int64).view(np.uint64), "right") + 1


def encode(values: np.ndarray) -> bytes:
    """Integers or booleans, end to end."""
    bits: np.ndarray = values.astype(np.int64, copy=False).view(np.uint64)
    widest = (int(bits.max(initial=1)).bit_length() + 6) // 7
    groups = np.empty((len(bits), widest), np.uint8)
    used = np.ones(groups.shape, bool)
    for i in range(widest - 1):
        rest = bits >> 7
        used[:, i + 1] = more = rest > 0
        groups[:, i] = bits.astype(np.uint8) & 127 | more.view(np.uint8) << 7
        bits = rest
    groups[:, -1] = bits
    return groups.ravel().compress(used.ravel()).tobytes()
