"""What types JSON objects hold under each key, and the fields that follow from that."""

import dataclasses
import itertools
import json
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from jaxdata._core.errors import Location
from jaxdata._core.fields import Field

#: The way to a value: the key into each object, and None into each list.
Steps = tuple[str | None, ...]

MAX_KEYS = 10_000
# An inner object with more keys than this is a map, and stays JSON text. So does a deeper value.
_MAX_INNER_KEYS = 256
_MAX_DEPTH = 16
_DTYPES = {"bool": "bool", "int": "int64", "float": "float64", "str": str}
NOUNS = {
    "bool": "true or false",
    "int": "an integer",
    "float": "a number",
    "str": "text",
    "list": "a list",
    "dict": "an object",
}


@dataclasses.dataclass
class Survey:
    """The values that were seen in one place of the objects.

    Attributes:
        first: By type, the path and line of the first value of it.
        count: How many values were not null.
        extremes: The least and greatest integer, or length of a list.
        slots: The items of all the lists here.
        members: The surveys of an object's keys, and under None of a list's items.
        opaque: Whether the values are too various or too deep to have members.
    """

    first: dict[str, tuple[str, int]] = dataclasses.field(default_factory=dict)
    count: int = 0
    extremes: list[int] = dataclasses.field(default_factory=list)
    slots: int = 0
    members: dict[str | None, "Survey"] = dataclasses.field(default_factory=dict)
    opaque: bool = False

    def add(self, values: list[Any], path: str, lines: np.ndarray, depth: int = 0) -> None:
        """Take in values, each from one of `lines`."""
        types = set(map(type, values))
        for kind in types - {type(None)}:
            own, at = values, lines
            if len(types) > 1:
                chosen = [type(value) is kind for value in values]
                own, at = list(itertools.compress(values, chosen)), lines[chosen]
            self.first.setdefault(kind.__name__, (path, int(at[0])))
            self.count += len(own)
            if kind is int:
                self._widen([min(own), max(own)])
            elif kind in (list, dict) and (self.opaque or depth == _MAX_DEPTH):
                self.opaque = True
            elif kind is list:
                lengths = [*map(len, own)]
                self._widen([min(lengths), max(lengths)])
                self.slots += sum(lengths)
                items = list(itertools.chain.from_iterable(own))
                self._member(None).add(items, path, at.repeat(lengths), depth + 1)
            elif kind is dict:
                keys = dict.fromkeys(itertools.chain.from_iterable(own))
                if not self._outgrown(keys, depth):
                    for key in keys:
                        self._member(key).add([each.get(key) for each in own], path, at, depth + 1)

    def add_members(self, members: dict[str, list[Any]], path: str, lines: np.ndarray) -> None:
        """Take in more outermost objects, given as the values under each known key."""
        self.count += len(lines)
        for key, values in members.items():
            self.members[key].add(values, path, lines, 1)

    def _member(self, key: str | None) -> "Survey":
        return self.members.setdefault(key, Survey())

    def _widen(self, numbers: list[int]) -> None:
        if numbers := numbers + self.extremes:
            self.extremes = [min(numbers), max(numbers)]

    def _outgrown(self, keys: dict, depth: int) -> bool:
        if self.opaque or len(keys | self.members) > (_MAX_INNER_KEYS if depth else MAX_KEYS):
            self.opaque, self.members = True, {}
        return self.opaque

    def merge(self, other: "Survey", depth: int = 0) -> None:
        """Take in the survey of later objects."""
        self.first = other.first | self.first
        self.count, self.slots = self.count + other.count, self.slots + other.slots
        self.opaque |= other.opaque
        self._widen(other.extremes)
        if not self._outgrown(other.members, depth):
            for key, member in other.members.items():
                self._member(key).merge(member, depth + 1)

    def to_json(self) -> str:
        """The stored form."""
        return json.dumps(self, default=lambda s: vars(s) | {"members": [*s.members.items()]})

    @classmethod
    def from_json(cls, text: bytes) -> "Survey":
        """The inverse of `to_json`."""

        def restore(held: Any) -> Any:
            return cls(**held | {"members": dict(held["members"])}) if "members" in held else held

        return json.loads(text, object_hook=restore)


def place_of(first: tuple[str, int]) -> Location:
    """An entry of `Survey.first` as a location."""
    return Location(f"{first[0]}, line {first[1]}", *first)


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A place that makes a field: its survey, and the lengths of the lists that lead to it."""

    steps: Steps
    survey: Survey
    shape: tuple[int | None, ...]

    @property
    def name(self) -> str:
        """The keys, joined with "/"."""
        return "/".join(step for step in self.steps if step is not None)

    def infer(self) -> Field:
        """The field of a place that has had a value."""
        survey, kinds = self.survey, set(self.survey.first)
        if survey.opaque or kinds == {"str"}:
            return Field((None,) * len(self.shape), str)
        if kinds == {"int"} and survey.extremes[0] >= 0 and survey.extremes[1] >= 2**63:
            return Field(self.shape, "uint64")
        if kinds == {"int", "float"}:
            return Field(self.shape, "float64")
        if len(kinds) == 1:
            return Field(self.shape, _DTYPES[kinds.pop()])
        # Types are ranked by their first line, and integers and floats don't clash.
        seen = sorted(survey.first.items(), key=lambda item: (*item[1], item[0]))
        a, before = seen[0]
        b, at = next(each for each in seen[1:] if {a, each[0]} != {"int", "float"})
        shape = (None,) * len(self.shape)
        raise place_of(at).error(
            f"{self.name!r} holds {NOUNS[b]}, but {NOUNS[a]} at {place_of(before)}. Correct it, "
            f"leave it out with fields=, or pass spec={{{self.name!r}: jaxdata.Field({shape}, "
            "str)} to have whatever is not text as JSON."
        )


def leaves(root: Survey, declared: Container[str]) -> Iterator[Leaf]:
    """Every place that makes a field. One whose name is `declared` is not looked into."""

    def walk(leaf: Leaf, slots: int) -> Iterator[Leaf]:
        survey, kinds = leaf.survey, set(leaf.survey.first)
        whole = survey.opaque or (leaf.steps and leaf.name in declared)
        if whole or kinds not in ({"dict"}, {"list"}):
            yield leaf
        elif kinds == {"list"}:
            least, most = survey.extremes
            length = least if least == most and survey.count == slots else None
            item = Leaf((*leaf.steps, None), survey.members[None], (*leaf.shape, length))
            yield from walk(item, survey.slots)
        else:
            # The number of objects in a list is never taken to be fixed.
            shape = (None,) * len(leaf.shape)
            for key, member in survey.members.items():
                yield from walk(Leaf((*leaf.steps, key), member, shape), slots)

    return walk(Leaf((), root, ()), root.count)
