"""Where the tokens lie in llm.c's, NumPy's, Megatron's and bare files. All are little-endian."""

import io
import struct

import numpy as np

from jaxdata._core.errors import Location
from jaxdata._core.source import FileVersion
from jaxdata._io.access import read_range

#: The bytes at the start of a file that `find_tokens` needs.
HEAD_BYTES = 4096
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LLMC_EVALUATION = 20240522
_LLMC_HEADER_BYTES = 1024
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_MAX_VOCABULARY = 1 << 24
_AGAIN = "It is truncated or damaged; write or download it again."


def is_token_header(head: bytes) -> bool:
    """Whether a file that starts so is Megatron's index or a shard of llm.c."""
    return head.startswith(_MEGATRON_MAGIC) or int.from_bytes(head[:4], "little") in _LLMC_DTYPES


def find_tokens(
    head: bytes, size: int, dtype: np.dtype | None, place: Location
) -> tuple[np.dtype, int]:
    """The type of a file's tokens, and the byte from which they run to its end.

    `dtype` is used only if the file has no header.
    """
    magic = int.from_bytes(head[:4], "little")
    if magic == _LLMC_EVALUATION:
        raise place.error("this is an evaluation file of llm.c, not a run of tokens. Leave it out.")
    if head.startswith(b"PK\3\4"):
        raise place.error("this is a zip or .npz archive. Unpack it first.")
    if magic in _LLMC_DTYPES:
        dtype, offset = np.dtype(_LLMC_DTYPES[magic]), _LLMC_HEADER_BYTES
        count = int.from_bytes(head[8:12], "little")
    elif head.startswith(np.lib.format.MAGIC_PREFIX):
        dtype, offset, count = _npy_header(io.BytesIO(head), place)
    elif dtype is None:
        raise ValueError(
            f"{place} has no header and no .idx file, so the width of its tokens can't be "
            'told. Pass dtype="uint16", as nanoGPT writes, or dtype="uint32" if the '
            "vocabulary has more than 65,536 tokens."
        )
    elif size % dtype.itemsize:
        raise place.error(
            f"{size:,} bytes are no whole number of {dtype} tokens. The file is truncated, or "
            "dtype= is wrong."
        )
    else:
        _check_width(np.frombuffer(head, dtype), place)
        return dtype, 0
    if size != offset + count * dtype.itemsize:
        raise place.error(f"its header promises {count:,} tokens, in {size:,} bytes. {_AGAIN}")
    return dtype, offset


def _check_width(tokens: np.ndarray, place: Location) -> None:
    """Refuse bare tokens that seem to be halves, or pairs, of the real ones."""
    if len(tokens) < 64:
        return
    if tokens[1::2].max() < min(8, tokens[::2].max() / 16):
        sign, fix = "every second token is 0 or nearly", 'dtype="uint32" or dtype="int64"'
    elif int(tokens.max()) >= _MAX_VOCABULARY:
        sign, fix = f"it has tokens such as {tokens.max():,}", 'dtype="uint16" or dtype="uint32"'
    else:
        return
    raise place.error(
        f"read as {tokens.dtype}, {sign}. Pass the type that it was written in, such as {fix}. "
        "If these are the tokens, save them as a .npy file."
    )


def _npy_header(head: io.BytesIO, place: Location) -> tuple[np.dtype, int, int]:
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
    return dtype, head.tell(), shape[0]


class MegatronIndex:
    """An `.idx` file.

    Attributes:
        dtype: The type of the tokens in its `.bin` file.
    """

    def __init__(self, version: FileVersion) -> None:
        self.version, self._place = version, Location(version.path, version.path)
        head = read_range(version, 0, _MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\xff")
        magic, release, code, self._count, self._boundaries = _MEGATRON_HEADER.unpack(head)
        if magic != _MEGATRON_MAGIC or release != 1 or code not in _MEGATRON_DTYPES:
            raise self._place.error(
                "this is not Megatron's index of integer tokens (MMIDIDX, version 1). To read the "
                ".bin file as bare tokens, move this one away and pass dtype=."
            )
        self.dtype = np.dtype(_MEGATRON_DTYPES[code])

    def document_ends(self, size: int) -> np.ndarray:
        """Where each document ends, in tokens, in a `.bin` file of `size` bytes."""
        data, count = (
            read_range(self.version, _MEGATRON_HEADER.size, self.version.size),
            self._count,
        )
        if len(data) < 12 * count + 8 * self._boundaries:
            raise self._place.error(f"it is too short for its {count:,} sequences. {_AGAIN}")
        lengths = np.frombuffer(data, "<i4", count)
        offsets = np.frombuffer(data, "<i8", count, 4 * count)
        firsts = np.frombuffer(data, "<i8", self._boundaries, 12 * count)
        edges = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        if (edges[:-1] * self.dtype.itemsize != offsets).any() or (lengths < 0).any():
            raise self._place.error(f"its sequences do not follow one another. {_AGAIN}")
        described = edges[-1] * self.dtype.itemsize
        if described != size:
            raise self._place.error(
                f"it describes {described:,} bytes of tokens, but the .bin file has {size:,}. One "
                "of them is truncated or belongs to other data; write or download them again."
            )
        if [*firsts[:1], *firsts[-1:]] != [0, count] or (np.diff(firsts) < 0).any():
            raise self._place.error(
                "its documents do not cover its sequences in order. Write or download it again, "
                "or pass the token that ends a document as eos=."
            )
        return edges[firsts[1:]]
