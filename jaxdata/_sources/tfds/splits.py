"""TFDS split expressions, such as `train[:80%]+test`, as ranges of rows."""

import re
import types
from collections.abc import Mapping
from typing import Any

from jaxdata._core.errors import unknown

ShardLengths = Mapping[str, list[int]]

_INTEGER = r"-?\d+(?:_\d+)*"
# The numbers that each unit takes.
_UNITS = {"": _INTEGER, "%": r"-?(?:\d+\.?\d*|\.\d+)", "shard": _INTEGER}
_FORMS = "Write it like 'train', 'train[:80%]', 'train[100:200]', 'train[0shard]' or 'train+test'."


def resolve(split: Any, shards: ShardLengths) -> list[tuple[str, range]]:
    """The parts of a split expression, in order, as (name of a split, its rows)."""
    if not isinstance(split, str):
        return _resolve_object(split, shards)
    parts = []
    for term in map(str.strip, split.split("+")):
        name, start, stop, unit = _parse(term)
        if name == "all":
            parts += [(each, range(sum(lengths))) for each, lengths in shards.items()]
        elif name in shards:
            parts.append((name, _rows(term, start, stop, unit, shards[name])))
        else:
            raise ValueError(unknown("split", name, shards))
    return parts


def _parse(term: str) -> tuple[str, str | None, str | None, str]:
    """The name, the two bounds (None where open) and their unit."""
    if term.startswith("all["):
        raise ValueError(f"'all' can't be sliced, as in {term!r}. Slice each split and add them.")
    # One shard is the slice up to the next.
    sliced = re.sub(
        r"\[(-?\d+)shard\]", lambda one: f"[{one[1]}shard:{int(one[1]) + 1 or ''}]", term
    )
    for unit, number in _UNITS.items():
        # A unit on either bound covers both, and one bound at least is given.
        bound = f"(?:({number})(?:{unit})?)?"
        if match := re.fullmatch(rf"([\w-]+)(?:\[(?!:\])(?=.*{unit}){bound}:{bound}\])?", sliced):
            return match[1], match[2], match[3], unit
    raise ValueError(f"Can't read the split {term!r}. {_FORMS}")


def _rows(term: str, start: str | None, stop: str | None, unit: str, lengths: list[int]) -> range:
    total = sum(lengths)
    limit = {"%": 100, "shard": len(lengths), "": total}[unit]

    def row(text: str) -> int:
        bound = float(text)
        if abs(bound) > limit:
            whole = {"%": "100%", "shard": f"{limit} shards", "": f"{limit} rows"}[unit]
            raise ValueError(f"The slice {term!r} reaches outside the split's {whole}.")
        if unit == "shard":
            return sum(lengths[: int(bound)])
        # Ties go to the even row, as in TFDS.
        position = round(bound * total / 100.0 if unit == "%" else bound)
        return position + total if position < 0 else position

    return _checked_range(term, row(start or "0"), row(stop) if stop else total)


def _checked_range(term: Any, start: int, stop: int) -> range:
    if stop < start:
        raise ValueError(f"The slice {term!r} ends at row {stop}, before it starts at {start}.")
    return range(start, stop)


def _resolve_object(split: Any, shards: ShardLengths) -> list[tuple[str, range]]:
    """ReadInstruction, even_splits and their sums work out their own bounds."""
    infos = {
        name: types.SimpleNamespace(num_examples=sum(lengths), shard_lengths=lengths)
        for name, lengths in shards.items()
    }
    parts = []
    for part in split.to_absolute(infos):
        stop = infos[part.splitname].num_examples if part.to is None else part.to
        parts.append((part.splitname, _checked_range(split, int(part.from_ or 0), int(stop))))
    return parts
