"""Digests of files' bytes, wherever the files are. Saved states hold them."""

import bisect
import functools
import itertools
import zlib
from collections.abc import Sequence

from jaxdata._core.fingerprint import digest, evenly_spaced
from jaxdata._core.source import Checksums, FileVersion
from jaxdata._core.workers.threads import concurrently
from jaxdata._io import files
from jaxdata._io.access import check_unchanged, read_chunks, read_range
from jaxdata._io.remote import REQUESTS
from jaxdata._io.shards import FileSource, Shards

_BLOCKS, _BLOCK_BYTES = 32, 256 << 10
# Each file that a block reaches into costs an object store a request.
_FILES_PER_BLOCK = 4
_WHOLE_BYTES = 256 << 20
_FINGERPRINT_FILES, _FINGERPRINT_BYTES = 4, 256


def fingerprint_of(shards: Shards) -> str:
    """Of the files' sizes and counts, and of the two ends of a few."""

    def ends(shard: int) -> list[str]:
        version = shards.versions[shard]
        starts = 0, max(version.size - _FINGERPRINT_BYTES, 0)
        return [read_range(version, at, at + _FINGERPRINT_BYTES).hex() for at in starts]

    chosen = evenly_spaced(len(shards.versions), _FINGERPRINT_FILES).tolist()
    sample = concurrently(ends, chosen, REQUESTS if shards.remote else 1)
    return digest([version.size for version in shards.versions], shards.counts, sample)


class ChecksummedSource(FileSource):
    """A source whose fingerprint sees only a little of its files."""

    @functools.cached_property
    def checksums(self) -> frozenset[Checksums]:
        """Of evenly spaced blocks of the files laid end to end; and of all, if local and small."""
        versions, whole = self.file_versions, None
        sample = concurrently(_range_crc, _sampled(versions), REQUESTS if self.remote else 1)
        if not self.remote and sum(version.size for version in versions) <= _WHOLE_BYTES:
            whole = digest([*map(_file_crc, versions)])
        return frozenset([Checksums(digest(sample), whole)])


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
                ranges.append((version, max(start - edges[i], 0), stop - edges[i]))
    return ranges


def _range_crc(part: tuple[FileVersion, int, int]) -> int:
    version, crc = part[0], zlib.crc32(read_range(*part))
    if not files.is_remote(version.path):
        check_unchanged(version)
    return crc


def _file_crc(version: FileVersion) -> int:
    crc = 0
    for chunk in read_chunks(version):
        crc = zlib.crc32(chunk, crc)
    check_unchanged(version)
    return crc
