"""From a glob, a folder or a list to the record files that it means."""

import collections
import os
import re
from collections.abc import Iterable

from jaxdata._core.errors import DataError, FileAccessError
from jaxdata._io import files, patterns
from jaxdata._sources.records.example.shard_metadata import ShardName

Paths = str | os.PathLike | Iterable[str | os.PathLike]

# What often lies in a folder beside its record files.
_NOT_RECORDS = re.compile(
    r"[._].*|(readme|licen[cs]e|thumbs\.db|desktop\.ini).*"
    r"|.*\.(json|txt|md|csv|tsv|ya?ml|pbtxt|idx|index|crc)",
    re.IGNORECASE,
)


def entries_of(given: Paths) -> list[str]:
    """Each glob, folder or file that was given, normalized."""
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        given = [given]  # type: ignore[list-item]
    return [files.normalize(entry) for entry in given]


def record_paths(given: Paths) -> list[str]:
    """The files, in the order given; the matches of a glob and a folder's files are sorted."""
    paths = [path for entry in entries_of(given) for path in _expand(entry)]
    if not paths:
        raise ValueError("No files were given. Pass a glob, a folder or a list of paths.")
    return paths


def _expand(path: str) -> list[str]:
    # Asking a store about each of a thousand listed shards would take a request apiece.
    if ShardName.of(path) and not re.search(r"[*?[]", path):
        return [path]
    if re.search(r"[*?[]", path) and (files.is_remote(path) or not files.exists(path)):
        found = patterns.glob(path)
        if not found:
            raise DataError(f"No file matches {path}. Check the folder and the pattern.", path=path)
    elif files.is_dir(path):
        names = files.list_dir(path)
        if "dataset_info.json" in names:
            raise ValueError(
                f"{path} is a TFDS dataset. Read it with jaxdata.from_tfds_dir(path, split=...), "
                "or give a glob for the files of one split."
            )
        found = [files.join(path, name) for name in names if not _NOT_RECORDS.fullmatch(name)]
        if not found:
            raise DataError(f"The folder {path} holds no record files.", path=path)
    elif files.exists(path):
        return [path]
    else:
        hint = f" For the shards with this prefix, pass '{path}-*'." * bool(
            patterns.glob(f"{path}-*")
        )
        raise FileAccessError(f"{path} does not exist.{hint}", path=path)
    _check_complete(found)
    return found


def _check_complete(paths: list[str]) -> None:
    sets: dict[tuple[str, str], list[ShardName]] = collections.defaultdict(list)
    for name in filter(None, map(ShardName.of, paths)):
        sets[name.prefix, name.extension].append(name)
    for names in sets.values():
        first = names[0]
        if other := next((name for name in names if name.shards != first.shards), None):
            raise DataError(
                f"{first} and {other} belong to different sets of shards. "
                f"Remove the stale set, or end the pattern with -of-{first.shards:05d}.",
                path=str(other),
            )
        present = {name.shard for name in names}
        # Some writers count from 1.
        start = int(0 not in present and first.shards in present)
        absent = (i for i in range(start, start + first.shards) if i not in present)
        if (missing := next(absent, None)) is not None:
            raise FileAccessError(
                f"{first._replace(shard=missing)} is missing: found {len(present)} of "
                f"{first.shards} shards. Write or download it again; to read only some shards, "
                "pass a list of their paths.",
                path=str(first._replace(shard=missing)),
            )
