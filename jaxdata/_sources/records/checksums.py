"""Digests of record files' bytes, wherever the files are. Saved states hold them."""

import bisect
import itertools
import zlib
from collections.abc import Sequence

from jaxdata._core.fingerprint import digest
from jaxdata._core.source import Checksums, FileVersion
from jaxdata._core.workers.threads import concurrently
from jaxdata._io import files
from jaxdata._io.access import check_unchanged, read_chunks, reading
from jaxdata._io.remote import PART_BYTES, REQUESTS

_BLOCKS, _BLOCK_BYTES = 32, 256 << 10
# Each file that a block reaches into costs an object store a request.
_FILES_PER_BLOCK = 4
_WHOLE_BYTES = 256 << 20


def checksums_of(versions: Sequence[FileVersion]) -> Checksums:
    """Of evenly spaced blocks of the files laid end to end; and of all, if local and small."""
    remote = any(files.is_remote(version.path) for version in versions)
    sample = concurrently(_range_crc, _sampled(versions), REQUESTS if remote else 1)
    if remote or sum(version.size for version in versions) > _WHOLE_BYTES:
        return Checksums(digest(sample), None)
    return Checksums(digest(sample), digest([*map(_file_crc, versions)]))


def _sampled(versions: Sequence[FileVersion]) -> list[tuple[FileVersion, int, int]]:
    """The blocks, as ranges of files."""
    edges = [0, *itertools.accumulate(version.size for version in versions)]
    count = min(_BLOCKS, (edges[-1] + _BLOCK_BYTES - 1) // _BLOCK_BYTES)
    ranges = []
    for block in range(count):
        start = block * max(edges[-1] - _BLOCK_BYTES, 0) // max(count - 1, 1)
        first, stop = bisect.bisect(edges, start) - 1, start + _BLOCK_BYTES
        for i, version in enumerate(versions[first : first + _FILES_PER_BLOCK], first):
            if edges[i] < stop:
                ranges.append(
                    (version, max(start - edges[i], 0), min(stop - edges[i], version.size))
                )
    return ranges


def _range_crc(part: tuple[FileVersion, int, int]) -> int:
    version, start, stop = part
    with reading(version.path):
        crc = zlib.crc32(files.read_range(version.path, start, stop))
    if not files.is_remote(version.path):
        check_unchanged(version)
    return crc


def _file_crc(version: FileVersion) -> int:
    crc = 0
    for chunk in read_chunks(version, PART_BYTES):
        crc = zlib.crc32(chunk, crc)
    check_unchanged(version)
    return crc
