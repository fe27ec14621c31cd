"""From a path, a glob, a brace range, a folder or a list of those to the files that it means."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxdata._core.errors import FileAccessError, RemoteError, listing
from jaxdata._core.source import FileVersion
from jaxdata._io import files

Paths = str | os.PathLike | Iterable[str | os.PathLike]

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_MAX_EXPANSION = 1_000_000


def find_paths(
    given: Paths, suffixes: Sequence[str], order: Callable[[str], Any] = str
) -> list[str]:
    """The paths in the order given. A glob's matches and a folder's files are sorted by `order`.

    A folder stands for its files that end in one of `suffixes`, hidden ones aside.
    """
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        given = [given]  # type: ignore[list-item]
    entries = [files.normalize(entry) for entry in given]
    if not entries:
        raise ValueError("No files were given. Pass a path, a glob, a folder or a list of paths.")
    entries = [e for each in entries for e in ([each] if os.path.exists(each) else _unbrace(each))]
    return [path for entry in entries for path in sorted(_matches(entry, suffixes), key=order)]


def _unbrace(pattern: str) -> list[str]:
    """`x-{08..10}` and `{a,b}`, expanded as a shell does."""
    if not (match := _BRACES.search(pattern)):
        return [pattern]
    first, last, choices = match.groups()
    head, tails = pattern[: match.start()], _unbrace(pattern[match.end() :])
    if choices:
        return [head + choice + tail for choice in choices.split(",") for tail in tails]
    if not 0 < (int(last) - int(first) + 1) * len(tails) <= _MAX_EXPANSION:
        raise ValueError(f"{match[0]} in {pattern} must ascend, over at most a million names.")
    numbers = (str(n).zfill(len(first)) for n in range(int(first), int(last) + 1))
    return [head + number + tail for number in numbers for tail in tails]


def _matches(path: str, suffixes: Sequence[str]) -> list[str]:
    if re.search(r"[*?[]", path) and not os.path.exists(path):
        if found := [match for match in files.glob(path) if not os.path.isdir(match)]:
            return found
        raise FileAccessError(f"No file matches {path}. Check the pattern.", path=path)
    endings = tuple(suffixes)
    # Asking a store about each of a thousand listed shards would take a request apiece.
    if (files.is_remote(path) and path.lower().endswith(endings)) or not files.is_dir(path):
        return [path]
    try:
        names = [n for n in files.list_dir(path) if n.lower().endswith(endings) and n[0] != "."]
    except RemoteError:
        raise
    except OSError as error:
        raise FileAccessError(f"{path} can't be read: {error.strerror}.", path=path) from None
    if not names:
        raise FileAccessError(
            f"The folder {path} holds no file that ends in {listing(suffixes)}. For other names "
            f"or subfolders, pass a glob such as {files.join(path, '**', '*')!r}.",
            path=path,
        )
    return [files.join(path, name) for name in names]


def versions_of(paths: Sequence[str]) -> list[FileVersion]:
    """`files.file_versions`, with a file that is not there as a fault of the data."""
    try:
        return files.file_versions(paths)
    except FileNotFoundError as error:
        path = error.filename
        raise FileAccessError(f"{path} does not exist. Check the path.", path=path) from None
    except RemoteError:
        raise
    except OSError as error:
        path = error.filename
        raise FileAccessError(f"{path} can't be read: {error.strerror}.", path=path) from None
