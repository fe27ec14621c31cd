"""From a path, a folder, a glob, a brace range, a URL or a list of those to the files meant."""

import contextlib
import fnmatch
import math
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from urllib.parse import unquote

import braceexpand

from jaxdata._core.errors import DataError, FileAccessError, StrPath, listing
from jaxdata._core.source import FileVersion
from jaxdata._io import files, names
from jaxdata._io.access import check_is_data, reading, versions_of
from jaxdata._io.url import Url, is_http

Paths = StrPath | Iterable[StrPath]

_MAX_EXPANSION = 1_000_000
_WILDCARD = re.compile(r"[*?[]")
_UNREAD_PACKINGS = (".zip", ".7z", ".deflate", ".snappy", ".lz4", ".lzo", ".br")
_TABLES = {
    r"(.*/)?_delta_log/.*": ("Delta Lake", "deltalake.DeltaTable(folder).file_uris()"),
    r"(.*/)?metadata/.*\.metadata\.json": (
        "Iceberg",
        "[task.file.file_path for task in table.scan().plan_files()] from pyiceberg",
    ),
}


class Format(NamedTuple):
    """How a loader's files are told from others in a folder.

    Attributes:
        suffixes: The endings of their names, before that of a compression.
        any_name: Whether a folder without such names gives all its files but documents and
            tables. That suits a format whose parser knows its files by their content.
        order: The key by which the files of a folder or a glob are sorted.
    """

    suffixes: tuple[str, ...]
    any_name: bool = False
    order: Callable[[str], Any] = names.by_number


class Files(NamedTuple):
    """Files in the order of their rows.

    Attributes:
        partitions: For each file, the `key=value` folders between it and what was asked for.
    """

    versions: list[FileVersion]
    partitions: list[dict[str, str]]

    @property
    def title(self) -> str:
        """A name for the dataset."""
        first, *others = self.versions
        return f"{first.path} and {len(others)} more" if others else str(first.path)


def as_list(given: Any) -> list[Any]:
    """One path or several, as a list."""
    is_one = isinstance(given, str | bytes) or not isinstance(given, Iterable)
    return [given] if is_one else [*given]


def find_files(given: Paths, format: Format) -> Files:
    """The files that a loader's first argument means. docs/files.md has the rules.

    Raises:
        SplitsError: A folder holds several splits.
        DataError: There is no such file, or a shard is missing.

    `[`, `*`, `?` and `{` are no pattern in the working folder, in a name that exists, or in a URL's
    query. Braces may give up to a million names. Files in `key=value` folders need no suffix.
    `names.passed_over` says which files are left out. Git LFS pointers, pipes and devices raise.
    """
    paths, partitions = [], []
    for each in as_list(given):
        fixed, entries = _expand_braces(each)
        for entry in entries:
            folder, found = _search(entry, format)
            for path in [files.join(folder, n) for n in sorted(found, key=format.order)] or [entry]:
                pairs = re.findall(r"/([^/=]+)=([^/]*)(?=/)", path[len(fixed or folder) :])
                paths.append(path)
                partitions.append({unquote(key): unquote(value) for key, value in pairs})
    if not paths:
        raise ValueError("No files were given. Pass a path, a glob, a folder or a list of paths.")
    versions = versions_of(paths)
    for version in versions:
        check_is_data(version)
    return Files(versions, partitions)


def _expand_braces(given: StrPath) -> tuple[str, list[str]]:
    """The folder above any braces, and `x-{08..10}` and `{a,b}` expanded as a shell does."""
    path = files.normalize(given)
    if str(given).endswith("*/"):  # only folders match
        path = files.join(path, "**", "*")
    if "{" not in path or os.path.exists(path):
        return "", [path]
    folder, pattern = _split(path, re.compile(r"[{*?[]"))
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)", pattern)
    if math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges) > _MAX_EXPANSION:
        raise ValueError(f"The braces in {path} stand for over a million names. Use a glob.")
    try:
        patterns = braceexpand.braceexpand(pattern, escape=False)
    except ValueError:  # unbalanced braces are part of a name
        return "", [path]
    return folder, [files.join(folder, each) for each in patterns]


def _split(path: str, special: re.Pattern) -> tuple[str, str]:
    """The folder above the first special character that is in no existing name, and the rest."""
    parts = (Url.of(path).full if files.is_remote(path) else path.replace(os.sep, "/")).split("/")
    first = 3 if files.is_remote(path) else 1  # past the scheme and the host, or the root
    for at in range(first, len(parts) - 1):
        head = "/".join(parts[: at + 1])
        if special.search(parts[at]) and (is_http(path) or not files.exists(head)):
            break
    else:
        at = len(parts) - 1
    return files.normalize("/".join(parts[:at]) + "/"), "/".join(parts[at:])


def _search(path: str, format: Format) -> tuple[str, list[str]]:
    """The folder that a folder or a glob starts from and the names below it; none for a file."""
    if is_http(path) or os.path.isfile(path):
        return path, []
    if _WILDCARD.search(path) and not files.exists(path):
        folder, pattern = _split(path, _WILDCARD)
        if _WILDCARD.search(pattern):
            return folder, _matches(folder, pattern, format)
    # Asking a store about each of a thousand listed shards would take a request apiece.
    if (files.is_remote(path) and names.has_count(path)) or not files.is_dir(path):
        return path, []
    return path, _contents(path, format)


def _matches(folder: str, pattern: str, format: Format) -> list[str]:
    named = names.passed_over(pattern)

    def is_named(part: str) -> bool:
        return any(fnmatch.fnmatch(part, each) for each in named)

    found = set()
    for name in files.glob(folder, pattern):
        if not all(map(is_named, names.passed_over(name))):
            continue
        if not name.endswith("/"):
            found.add(name)
        elif "**" not in pattern and ("=" in name or names.suffix(name[:-1]) in format.suffixes):
            # Spark and Dask write a table as a folder that is named like a file.
            found.update(name + each for each in _data_in(files.join(folder, name[:-1]), format))
    if not found:
        path = files.join(folder, pattern)
        raise FileAccessError(f"No file matches {path}. Check the pattern.", path=path)
    _refuse_part_of_table(folder)
    names.check_complete(folder, found, pattern)
    return list(found)


def _data_in(folder: str, format: Format) -> list[str]:
    """The files of a format below a folder."""
    with reading(folder):
        everything = files.walk(folder)
    _refuse_table(folder, everything)
    shown = [name for name in everything if not names.passed_over(name)]
    found = [name for name in shown if names.suffix(name) in format.suffixes]
    if format.any_name and not found:
        found = [name for name in shown if names.suffix(name) not in names.DOCUMENTS]
    else:
        # Hive gives its files no suffix. The parser tells by their content whether they are ours.
        found += [name for name in shown if "=" in os.path.dirname(name) and not names.suffix(name)]
    for name in set(shown) - set(found):
        unpacked, packing = os.path.splitext(name)
        unread = packing in _UNREAD_PACKINGS and names.suffix(unpacked) in format.suffixes
        if unread and unpacked not in found:
            path = files.join(folder, name)
            raise FileAccessError(
                f"{path} is packed in a way that isn't read. Unpack it.", path=path
            )
    return found


def _contents(folder: str, format: Format) -> list[str]:
    found = _data_in(folder, format)
    if not found:
        wanted = f"ends in {listing(format.suffixes)}" if format.suffixes else "could be data"
        raise FileAccessError(
            f"The folder {folder} holds no file that {wanted}. For other names, pass a glob such "
            f"as {files.join(folder, '**', '*')!r}.",
            path=folder,
        )
    _refuse_part_of_table(folder)
    names.check_one_split(folder, found)
    names.check_complete(folder, found)
    return found


def _refuse_part_of_table(folder: str) -> None:
    """Look for a table's log in a folder, or above its partitions and Iceberg's `data`."""
    root = re.sub(r"(/[^/]*=[^/]*)+$", "", folder)
    # A store may open only the folder itself, and the shortened URL has no password.
    with contextlib.suppress(PermissionError):
        _refuse_table(root, files.glob(root, "_delta_log/*"))
        for above in {root, root.removesuffix("/data") or root}:
            _refuse_table(above, files.glob(above, "metadata/*"))


def _refuse_table(folder: str, contents: list[str]) -> None:
    for pattern, (kind, call) in _TABLES.items():
        if any(re.fullmatch(pattern, name) for name in contents):
            raise DataError(
                f"{folder} holds a table of {kind}, whose files include rows that have been "
                f"deleted or replaced. Pass the list of its live files: {call}.",
                path=folder,
            )
