"""Where the tokens lie in llm.c's, NumPy's and Megatron's files. All are little-endian."""

import io
import struct
from typing import NamedTuple

import numpy as np

from jaxdata._core.errors import Location

_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LLMC_EVALUATION = 20240522
_LLMC_HEADER_BYTES = 1024
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_AGAIN = "It is truncated or damaged; write or download it again."


class Layout(NamedTuple):
    """A file's tokens: their type, and the byte at which they begin. They run to its end."""

    dtype: np.dtype
    offset: int = 0


def is_token_header(head: bytes) -> bool:
    """Whether a file that starts so is Megatron's index or a shard of llm.c."""
    return head.startswith(_MEGATRON_MAGIC) or int.from_bytes(head[:4], "little") in _LLMC_DTYPES


def header_layout(data: np.ndarray, place: Location) -> Layout | None:
    """The layout that a file's own header gives, if it has one."""
    head = data[:4096].tobytes()
    magic = int.from_bytes(head[:4], "little")
    if magic == _LLMC_EVALUATION:
        raise place.error("this is an evaluation file of llm.c, not a run of tokens. Leave it out.")
    if magic in _LLMC_DTYPES:
        layout = Layout(np.dtype(_LLMC_DTYPES[magic]), _LLMC_HEADER_BYTES)
        count = int.from_bytes(head[8:12], "little")
    elif head.startswith(np.lib.format.MAGIC_PREFIX):
        layout, count = _npy_layout(io.BytesIO(head), place)
    else:
        return None
    if len(data) != (size := layout.offset + count * layout.dtype.itemsize):
        raise place.error(
            f"its header promises {count:,} tokens in {size:,} bytes, but it has {len(data):,}. "
            + _AGAIN
        )
    return layout


def _npy_layout(head: io.BytesIO, place: Location) -> tuple[Layout, int]:
    npy = np.lib.format
    try:
        read = (
            npy.read_array_header_1_0 if npy.read_magic(head)[0] < 2 else npy.read_array_header_2_0
        )
        shape, _, dtype = read(head)
    except Exception as error:  # NumPy lets its parser's errors through
        raise place.error(f"its header can't be read ({error}). {_AGAIN}") from None
    if len(shape) != 1 or dtype.kind not in "iu" or not dtype.isnative:
        raise place.error(
            f"it holds {dtype} of shape {shape}, not one run of integers. Read it with "
            "from_arrays({'tokens': np.load(path, mmap_mode='r')})."
        )
    return Layout(dtype, head.tell()), shape[0]


class MegatronIndex:
    """An `.idx` file, for a `.bin` file of `size` bytes."""

    def __init__(self, data: np.ndarray, size: int, place: Location) -> None:
        start, self._place = _MEGATRON_HEADER.size, place
        head = data[:start].tobytes().ljust(start, b"\xff")
        magic, version, code, count, boundaries = _MEGATRON_HEADER.unpack(head)
        if magic != _MEGATRON_MAGIC or version != 1 or code not in _MEGATRON_DTYPES:
            raise place.error(
                "this is not Megatron's index of integer tokens (MMIDIDX, version 1). To read the "
                ".bin file as bare tokens, move this one away and pass dtype=."
            )
        if len(data) < (end := start + 12 * count + 8 * boundaries):
            raise place.error(f"it has {len(data):,} bytes, and needs {end:,}. {_AGAIN}")
        self.layout = Layout(np.dtype(_MEGATRON_DTYPES[code]))
        self._lengths = np.frombuffer(data, "<i4", count, start)
        self._offsets = np.frombuffer(data, "<i8", count, start + 4 * count)
        self._firsts = np.frombuffer(data, "<i8", boundaries, start + 12 * count)
        width = self.layout.dtype.itemsize
        expected = int(self._offsets[-1]) + int(self._lengths[-1]) * width if count else 0
        if size != expected:
            raise place.error(
                f"it describes {expected:,} bytes of tokens, but the .bin file has {size:,}. One "
                "of them is truncated or belongs to other data; write or download them again."
            )

    def document_ends(self) -> np.ndarray:
        """Where each document ends, in tokens."""
        edges = np.concatenate([[0], np.cumsum(self._lengths, dtype=np.int64)])
        wrong = (edges[:-1] * self.layout.dtype.itemsize != self._offsets) | (self._lengths < 0)
        if wrong.any():
            first = int(wrong.argmax())
            place = self._place.within(f"sequence {first}")._replace(record=first)
            raise place.error(f"it does not follow the one before. {_AGAIN}")
        firsts = self._firsts
        covered = len(firsts) and firsts[0] == 0 and firsts[-1] == len(self._lengths)
        if not covered or (np.diff(firsts) < 0).any():
            raise self._place.error(
                "its documents do not cover its sequences in order. Write or download it again, "
                "or pass the token that ends a document as eos=."
            )
        return edges[firsts[1:]]
