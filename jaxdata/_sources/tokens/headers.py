"""Where the tokens lie in llm.c's, NumPy's, Megatron's and bare files. All are little-endian."""

import io
import struct

import numpy as np

from jaxdata._core.errors import Location
from jaxdata._core.source import FileVersion
from jaxdata._io.access import parsing, read_range
from jaxdata._sources.npy import npy_header

#: The bytes at the start of a file that `find_tokens` needs.
HEAD_BYTES = 4096
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LLMC_EVALUATION = 20240522
_LLMC_HEADER_BYTES = 1024
# The magic, the version and the code of a dtype; then the counts of sequences and of boundaries.
_MEGATRON_HEADER = struct.Struct("<18xQQ")
_MEGATRON_DTYPES = {
    struct.pack("<9sQB", b"MMIDIDX\0\0", 1, code): name
    for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()
}
_MAX_VOCABULARY = 1 << 24
_AGAIN = "It is truncated or damaged; write or download it again."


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
        dtype, offset, count = _npy_tokens(io.BytesIO(head), place)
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


def _npy_tokens(head: io.BytesIO, place: Location) -> tuple[np.dtype, int, int]:
    with parsing(place):
        shape, _, dtype = npy_header(head)
    if len(shape) != 1 or dtype.kind not in "iu" or not dtype.isnative:
        raise place.error(
            f"it holds {dtype} of shape {shape}, not one run of integers. Read it with "
            "from_arrays({'tokens': np.load(path, mmap_mode='r')})."
        )
    return dtype, head.tell(), shape[0]


def index_dtype(index: FileVersion) -> np.dtype:
    """The type of the tokens that one of Megatron's `.idx` files describes."""
    head = read_range(index, 0, _MEGATRON_HEADER.size)
    if head[:-16] not in _MEGATRON_DTYPES:
        raise Location.of(index.path).error(
            "this is not Megatron's index of integer tokens (MMIDIDX, version 1), or is truncated. "
            "To read the .bin file as bare tokens, move this one away and pass dtype=."
        )
    return np.dtype(_MEGATRON_DTYPES[head[:-16]])


def document_ends(index: FileVersion, tokens: int) -> np.ndarray:
    """Where the documents of an index end, in a `.bin` file of so many tokens."""
    data, place = read_range(index, 0, index.size), Location.of(index.path)
    count, boundaries = _MEGATRON_HEADER.unpack_from(data)
    start, width = _MEGATRON_HEADER.size, index_dtype(index).itemsize
    if len(data) < start + 12 * count + 8 * boundaries:
        raise place.error(f"it is too short for its {count:,} sequences. {_AGAIN}")
    edges = np.concatenate([[0], np.frombuffer(data, "<u4", count, start).cumsum(dtype=np.int64)])
    offsets = np.frombuffer(data, "<i8", count, start + 4 * count)
    firsts = np.frombuffer(data, "<i8", boundaries, start + 12 * count)
    if edges[-1] != tokens or (edges[:-1] * width != offsets).any():
        raise place.error(
            f"it describes {edges[-1] * width:,} bytes of tokens, which are not the "
            f"{tokens * width:,} of the .bin file in order. One of them is truncated or belongs to "
            "other data; write or download them again."
        )
    if [*firsts[:1], *firsts[-1:]] != [0, count] or (np.diff(firsts) < 0).any():
        raise place.error(
            "its documents do not cover its sequences in order. Write or download it again, "
            "or pass the token that ends a document as eos=."
        )
    return edges[firsts[1:]]
