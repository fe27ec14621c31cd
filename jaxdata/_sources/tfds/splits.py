"""TFDS split expressions, such as `train[:80%]+test`, as ranges of rows."""

import re
import types
from collections.abc import Mapping, Sequence
from typing import Any

from jaxdata._core.errors import unknown

ShardLengths = Mapping[str, Sequence[int]]

_TERM = re.compile(r"(?P<name>[\w-]+)(?:\[(?P<slice>[^\]]*)\])?")
_BOUND = re.compile(r"(?:(?P<number>-?[\d_.]+)(?P<unit>%|shard)?)?")
_FORMS = "Write it like 'train', 'train[:80%]', 'train[100:200]', 'train[0shard]' or 'train+test'."


def check_split(split: Any) -> None:
    """Refuse what can be no split of any dataset, before anything is downloaded."""
    if isinstance(split, str):
        for term in split.split("+"):
            _parse(term.strip())
    elif not hasattr(split, "to_absolute"):
        raise TypeError(
            f"split must be a string like 'train', a TFDS split or a list of them, got {split!r}."
        )


def resolve(split: Any, shards: ShardLengths) -> list[tuple[str, range]]:
    """The parts of a split expression, in order, as (name of a split, its rows)."""
    if not isinstance(split, str):
        return _resolve_object(split, shards)
    parts = []
    for term in (term.strip() for term in split.split("+")):
        name, start, stop, unit = _parse(term)
        if name == "all":
            parts += [(each, range(sum(lengths))) for each, lengths in shards.items()]
        elif name in shards:
            parts.append((name, _rows(term, start, stop, unit, shards[name])))
        else:
            raise ValueError(unknown("split", name, shards))
    return parts


def _parse(term: str) -> tuple[str, Any, Any, str]:
    """The name, the two bounds (None where open) and their unit."""
    malformed = ValueError(f"Can't read the split {term!r}. {_FORMS}")
    if not (match := _TERM.fullmatch(term)):
        raise malformed
    if match["slice"] is None:
        return match["name"], None, None, ""
    if match["name"] == "all":
        raise ValueError(f"'all' can't be sliced, as in {term!r}. Slice each split and add them.")
    texts = match["slice"].split(":")
    bounds = [bound for text in texts if (bound := _BOUND.fullmatch(text))]
    units = {bound["unit"] for bound in bounds} - {None}
    if len(bounds) != len(texts) or len(units) > 1 or not any(texts):
        raise malformed
    unit = units.pop() if units else ""
    number = float if unit == "%" else int
    try:
        values = [number(bound["number"]) if bound["number"] else None for bound in bounds]
    except ValueError:
        raise malformed from None
    if len(values) == 1 and unit == "shard":
        values.append(((values[0] or 0) + 1) or None)
    if len(values) != 2:
        raise malformed
    return match["name"], values[0], values[1], unit


def _rows(term: str, start: Any, stop: Any, unit: str, lengths: Sequence[int]) -> range:
    total = sum(lengths)
    limit = {"%": 100, "shard": len(lengths), "": total}[unit]

    def row(bound: Any, default: int) -> int:
        if bound is None:
            return default
        if abs(bound) > limit:
            whole = {"%": "100%", "shard": f"{limit} shards", "": f"{limit} rows"}[unit]
            raise ValueError(f"The slice {term!r} reaches outside the split's {whole}.")
        if unit == "shard":
            return sum(lengths[:bound])
        # Ties go to the even row, as in TFDS.
        position = round(bound * total / 100.0) if unit == "%" else bound
        return position + total if position < 0 else position

    return _forward(term, row(start, 0), row(stop, total))


def _forward(term: Any, start: int, stop: int) -> range:
    if stop < start:
        raise ValueError(f"The slice {term!r} ends at row {stop}, before it starts at {start}.")
    return range(start, stop)


def _resolve_object(split: Any, shards: ShardLengths) -> list[tuple[str, range]]:
    """ReadInstruction, even_splits and their sums work out their own bounds."""
    infos = {
        name: types.SimpleNamespace(num_examples=sum(lengths), shard_lengths=list(lengths))
        for name, lengths in shards.items()
    }
    parts = []
    for part in split.to_absolute(infos):
        stop = infos[part.splitname].num_examples if part.to is None else part.to
        parts.append((part.splitname, _forward(split, int(part.from_ or 0), int(stop))))
    return parts
