"""What the names of files say: whether they are data, their split, their number, their order."""

import collections
import fnmatch
import glob
import os
import re
from collections.abc import Collection, Sequence

from jaxdata._core.errors import DataError, FileAccessError
from jaxdata._io import files

# Beside what is hidden: what writers leave with their output, and files that describe the data.
_PASSED_OVER = re.compile(
    r"(_(SUCCESS|temporary|logs|(common_|spark_)?metadata|delta_log|(committed|started)_.*))/?"
    r"|(readme|licen[cs]e)(\.md|\.txt|\.rst)?|.*\.(crc|idx|index)|.*_\$folder\$"
    r"|(dataset_infos?|dataset_dict|metadata|manifest|croissant|sizes|\d+_stats)\.json",
    re.IGNORECASE,
)
#: Files of these kinds lie beside binary shards to describe them.
DOCUMENTS = {".json", ".txt", ".md", ".csv", ".tsv", ".yaml", ".yml", ".pbtxt"}
# A word ends where letters do, or where a capital follows a small letter, as in TrainData.
_EDGE = r"(?:(?<![a-zA-Z])|(?![a-zA-Z])|(?<=[a-z])(?=[A-Z]))"
SPLIT = re.compile(
    rf"{_EDGE}(?i:train(ing)?|test(ing)?|val|valid|validation|dev|eval)(?=(set|data)?{_EDGE})"
)
_PACKED = re.compile(r"(\.(gz|gzip|bz2|xz|zst|zstd))?(#[\da-f]{8})?$", re.IGNORECASE)
# The head, the shard's number, "-of-", the count, a hash, and the tail.
_COUNTED = re.compile(r"(.*?)(\d+)([-_. ]?of[-_. ]?)(\d+)([-_.][\da-f]{8,})?([^/]*)", re.DOTALL)
# Digits within a UUID or a hash are no number.
_NUMBER = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|[\da-f]{16,}|(\d+)")


class SplitsError(DataError):
    """A folder holds several splits.

    Attributes:
        splits: For each split's name, in lower case, the glob or the list that gives its files.
    """

    splits: dict[str, str | list[str]]


def passed_over(name: str) -> list[str]:
    """The parts of a relative path that are hidden, a writer's own, or metadata."""
    parts = re.findall(r"[^/]+/?", name)  # a folder keeps its slash
    return [p for p in parts if files.is_hidden(p.rstrip("/")) or _PASSED_OVER.fullmatch(p)]


def suffix(path: str) -> str:
    """A name's ending in lower case, before that of a compression; "" if it has none."""
    return os.path.splitext(_PACKED.sub("", path))[1].lower()


def has_count(path: str) -> bool:
    """Whether a name has the form of `train-00001-of-00003`."""
    return _COUNTED.fullmatch(os.path.basename(path)) is not None


def by_number(name: str) -> tuple[str, str]:
    """The key that sorts names as text, but `part.2` before `part.10`."""
    return _NUMBER.sub(lambda match: match[1].zfill(20) if match[1] else match[0], name), name


def check_one_split(folder: str, names: Sequence[str]) -> None:
    """Refuse files below a folder that are named after several splits."""
    splits = collections.defaultdict(list)
    for name in sorted(names, key=by_number):
        if match := SPLIT.search(name):
            splits[match[0].lower()].append(name)
    if len(splits) < 2:
        return
    choices = {split: _choose(folder, own, names) for split, own in splits.items()}
    shown = "; ".join(f"{choice!r:.400} for {split}" for split, choice in choices.items())
    error = SplitsError(
        f"{folder} holds several splits, which would be read as one. Pass {shown}; or, to join "
        f"them all the same, {files.join(folder, '**', '*' + _ending(names[0]))!r}.",
        path=folder,
    )
    error.splits = choices
    raise error


def _ending(name: str) -> str:
    ending = os.path.splitext(name)[1]
    return ending if ending[1:].isalnum() else ""


def _choose(folder: str, own: list[str], names: Sequence[str]) -> str | list[str]:
    """A glob that gives just the files of one split, or else their list."""
    if len(own) == 1 and "=" not in own[0] and not has_count(own[0]):
        return files.join(folder, own[0])
    # Partitions above the split stay wildcards, so that they still give fields.
    word = SPLIT.search(own[0])[0]  # type: ignore[index]
    parts = [f"*{glob.escape(word)}*" if word in part else "*" for part in own[0].split("/")]
    pattern = "/".join(parts) + _ending(own[0])
    matches = [n for n in names if n.count("/") == len(parts) - 1 and fnmatch.fnmatch(n, pattern)]
    if sorted(matches) == sorted(own):
        return files.join(folder, pattern)
    return [files.join(folder, name) for name in own]


def check_complete(folder: str, names: Collection[str], pattern: str = "*") -> None:
    """Refuse a file that is there twice, and a gap in counted names if `pattern` covers it."""
    unpacked: dict[str, str] = {}
    for name in sorted(names):
        if (twin := unpacked.setdefault(_PACKED.sub("", name), name)) != name:
            raise DataError(
                f"{files.join(folder, twin)} is also there as {name}, so its rows would come "
                "twice. Remove one, or pass a glob that matches only one.",
                path=files.join(folder, name),
            )
    sets = collections.defaultdict(list)
    for match in filter(None, map(_COUNTED.fullmatch, sorted(names))):
        sets[match[1], match[6]].append(match)
    for shards in sets.values():
        first = shards[0]
        head, number, of, count, _, _ = first.groups()
        if len(shards) == 1 and len(number) != len(count):  # such as "top-10-of-2020"
            continue
        present: dict[int, re.Match] = {}
        for shard in shards:
            other = present.setdefault(int(shard[2]), shard) if shard[4] == count else first
            if other is not shard:
                raise DataError(
                    f"{files.join(folder, other[0])} and {shard[0]} belong to different sets of "
                    "shards. Remove the stale set, or pass a glob that matches only one.",
                    path=files.join(folder, shard[0]),
                )
        start = int(0 not in present and int(count) in present)  # some writers count from 1
        width = min(len(shard[2]) for shard in shards)
        for index in range(start, start + min(int(count), 1_000_000)):
            name = f"{head}{index:0{width}}{of}{count}{'-*' if first[5] else ''}{first[6]}"
            if index not in present and fnmatch.fnmatch(name, pattern.replace("**/", "*")):
                raise FileAccessError(
                    f"{files.join(folder, name)} is missing: found {len(present)} of {int(count)} "
                    "shards. Write or download it again; to read only some shards, pass a list "
                    "of their paths.",
                    path=files.join(folder, name),
                )
