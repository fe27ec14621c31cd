"""Counting the rows that two datasets share, in one source, one file or copies of a file."""

import bisect
import os
from collections.abc import Callable
from typing import Any

from jaxdata._core.cache.notes import file_checksum
from jaxdata._core.errors import FileAccessError
from jaxdata._core.rows import as_indices, distinct, in_pieces, search
from jaxdata._core.source import FileVersion
from jaxdata._core.transforms.leaks import stored_rows
from jaxdata._core.view import View
from jaxdata._core.workers.threads import concurrently
from jaxdata._core.wrapper import Reindexed, Wrapper, walk
from jaxdata._io.access import check_unchanged, read_range
from jaxdata._io.remote import REQUESTS

# With more files of equal sizes than this, only those of equal names are opened.
_MAX_OPENED_FILES = 20_000
_SAMPLE_BYTES = 1024
_PIECE_ROWS = 1 << 20


def shared_rows(ours: View, theirs: View) -> int:
    """How many of the stored rows behind one view are behind the other too."""
    own, other = sources = [{part.source for part in walk(view)} for view in (ours, theirs)]
    common = set.intersection(
        *({each.fingerprint for each in side if isinstance(each, Reindexed)} for side in sources)
    )

    def count(stop: Callable[[Reindexed], Any]) -> int:
        wanted, held = stored_rows([ours], stop), stored_rows([theirs], stop)
        # Equal files within one source, such as a picture that a folder has twice, are equal rows.
        if not all(isinstance(source, Wrapper) for source in own - other):
            held |= _copies(wanted.keys() - held, held)
        return sum(
            _count_among(distinct(rows), distinct(others))
            for origin in wanted.keys() & held
            for rows in wanted[origin]
            for others in held[origin]
        )

    # Parts of one packed or exploded dataset may cut a document in two and yet share nothing, so
    # their own rows decide. Equal fingerprints may also be of data that is merely equal.
    if common and not count(lambda source: source.fingerprint in common and source.fingerprint):
        return 0
    return count(lambda _: None)


def _count_among(rows: Any, others: Any) -> int:
    """How many of some ascending rows are among others, without listing a long range."""
    rows = rows[bisect.bisect_left(rows, others[0]) : bisect.bisect(rows, others[-1])]
    return sum(search(others, as_indices(part))[1].sum() for part in in_pieces(rows, _PIECE_ROWS))


def _copies(origins: set, held: dict) -> dict:
    """For each file that is a copy of a held one, that one's rows. Cheap tests come first."""
    sides: Any = [[o for o in side if isinstance(o, FileVersion)] for side in (origins, held)]
    sides = _alike(sides, lambda file: file.size, 0)
    if sum(map(len, sides)) > _MAX_OPENED_FILES:
        sides = _alike(sides, lambda file: (file.size, os.path.basename(file.path)), 0)
    copies, originals = _alike(_alike(sides, _sample), file_checksum)
    rows = {checksum: held[file] for file, checksum in originals.items()}
    return {file: rows[checksum] for file, checksum in copies.items()}


def _alike(sides: list, key: Callable, threads: int = REQUESTS) -> list[dict]:
    """The files of each side whose key the other side has too, with that key."""
    keys = [concurrently(key, list(side), threads) for side in sides]
    common = set(keys[0]) & set(keys[1])
    return [
        {file: value for file, value in zip(*pair, strict=True) if value in common}
        for pair in zip(sides, keys, strict=True)
    ]


def _sample(file: FileVersion) -> Any:
    try:
        check_unchanged(file)
    except FileAccessError:  # a table that was read into memory outlives its file
        return file
    return read_range(file, file.size // 2, file.size // 2 + _SAMPLE_BYTES)
