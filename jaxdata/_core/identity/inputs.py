"""What decides the rows of a view, in full."""

import operator
from collections.abc import Iterator
from typing import Any

from jaxdata._core.cache.notes import file_checksum, read_note, write_note
from jaxdata._core.fingerprint import digest
from jaxdata._core.view import View
from jaxdata._core.wrapper import Wrapper

#: The label of the user's code, for which a `version=` stands in.
USER_CODE = "your function or source"


def inputs_of(view: View) -> Iterator[tuple[str, Any]]:
    """The files, arrays, caches and functions behind a view, each with a label."""
    yield "the rows or fields", view.fingerprint()
    yield from _behind(view)


def _behind(view: View) -> Iterator[tuple[str, Any]]:
    source = view.source
    if not isinstance(view.rows, range):
        yield "the rows or fields", view.rows
    if source.known_by:
        label = USER_CODE if source.sampled_rows else "the arrays"
        yield label, operator.attrgetter(source.known_by)(source)
    if source.stored:
        yield "the cache before it", source.stored
    elif isinstance(source, Wrapper):
        for inner in source.views:
            yield from _behind(inner)
    elif versions := source.file_versions:
        # One note for all, as there may be a million small files.
        checksum = read_note(versions) or digest([*map(file_checksum, versions)])
        write_note(versions, checksum)
        yield "the files", checksum
    elif not source.known_by:
        yield USER_CODE, source
