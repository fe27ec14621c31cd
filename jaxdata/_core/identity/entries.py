"""The entries in a folder of the user's, each named by the digests of what it was made from."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

from jaxdata._core.cache.folder import own_store
from jaxdata._core.cache.notes import read_note, write_note
from jaxdata._core.cache.store import Store
from jaxdata._core.errors import differing, listing, log, writing
from jaxdata._core.fingerprint import digest
from jaxdata._core.identity.walker import Labelled, NoDigestError, digests

_IDENTITY = "identity.json"


def kept_store(
    path: Path, kind: str, parts: Labelled, old: Store | None, build: Callable[[list[Path]], None]
) -> Store:
    """Open the entry that was made from these parts, building it if there is none.

    `old` is the entry that 0.1 or 0.2 would have opened. It says nothing of what it was made
    from, so it serves the first parts that ask for it, and from then on only those.
    """
    try:
        found = digests(parts)
    except NoDigestError:
        if old is None or read_note(old.file_versions):
            raise
        return old
    # An unfinished build has the digest in its name too, so no other function carries it on.
    name = f"{kind}-{digest(found)}"
    if (
        old is not None
        and not (path / name).exists()
        and read_note(old.file_versions) in (None, found)
    ):
        write_note(old.file_versions, found)
        return old

    def build_and_describe(folders: list[Path]) -> None:
        _say_what_changed(path, found)
        build(folders)
        with writing(folders[0]):
            (folders[0] / _IDENTITY).write_text(json.dumps(found))

    return own_store(path, name, build_and_describe, resumable=kind == "columns")


def _say_what_changed(path: Path, now: dict[str, str]) -> None:
    changes = []
    for file in path.glob(f"*/{_IDENTITY}"):
        with contextlib.suppress(OSError, ValueError):
            changes.append(differing(now, json.loads(file.read_bytes())))
    if nearest := min(changes, key=len, default=None):
        log.info("Building anew in %s, as these changed: %s.", path, listing(nearest))
