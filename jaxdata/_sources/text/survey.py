"""What types JSON objects hold under each key."""

import collections
import itertools
import re
from typing import Any

import numpy as np

#: In place of a key, the step from a list to its items.
ITEMS = "\0items"
MAX_KEYS = 10_000
# An inner object with more keys than this is a map, and stays JSON text. So does a deeper value.
_MAX_INNER_KEYS = 256
_MAX_DEPTH = 16

NOUNS = {
    "bool": "true or false",
    "int": "an integer",
    "float": "a number",
    "str": "text",
    "list": "a list",
    "dict": "an object",
}
#: Text that stands for no value among numbers.
BLANK = re.compile(r"\s*((?i:n/?a|nan|null|none)|[-?])?\s*")
# Digits after a leading zero, or more of them than a float holds, are an id.
_NUMBER = rf"{BLANK.pattern}|\s*[-+]?(?!0\d|\d{{16}})(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{{1,3}})?\s*"
_AMOUNT = (
    r"\s*[-+\u2212(]?([A-Z]{0,2}[$€£¥₹]|USD|EUR|GBP|CHF)?\s?[-+]?(?!0\d|\d{16})"
    r"(\d+([,.'\s]\d{3})*([.,]\d+)?|\.\d+)\)?\s?"
    r"([%‰$€£¥₹]|USD|EUR|GBP|CHF|°[CF]?|[kmcµn]?[gmlLsWV][²³23]?(/[hslL])?|[kKMGT]i?B|[kMG]?Hz"
    r"|kWh|kcal|mph|lbs?|oz|ft|in|mi|sec|min|h|hrs?|(hour|day|week|month|year)s?)?\s*"
)
# What text may say. Each kind takes in the one before.
_SPELLINGS = {
    "blank": BLANK,
    "number": re.compile(_NUMBER),
    "amount": re.compile(f"{_NUMBER}|{_AMOUNT}"),
    "words": re.compile(".*", re.DOTALL),
}


def _spelling(texts: list[str]) -> str:
    """The first of `_SPELLINGS` that takes in all these texts. Real text ends each try at once."""
    return next(kind for kind, pattern in _SPELLINGS.items() if all(map(pattern.fullmatch, texts)))


class Survey:
    """The values that were seen in one place of the objects.

    Attributes:
        types: For each type's name, the row of its first value and the number of values. Text is
            also entered by what it says, as "blank", "number", "amount" or "words".
        extremes: The least and greatest integer, or length of a list.
        members: The surveys of an object's keys, or under `ITEMS` of a list's items.
        opaque: Whether the values are too various or too deep to have members.
    """

    def __init__(self) -> None:
        self.types: dict[str, tuple[int, int]] = {}
        self.extremes: list[int] = []
        self.members = collections.defaultdict[str, Survey](Survey)
        self.opaque = False

    @property
    def kinds(self) -> set[str]:
        """The types of the values that are not null."""
        return self.types.keys() & NOUNS

    def count(self, *types: str) -> int:
        """The number of values of these types."""
        return sum(self.types[name][1] for name in types if name in self.types)

    def add(self, values: list[Any], rows: np.ndarray, depth: int = 0) -> None:
        """Take in values, each from one of `rows`."""
        types = set(map(type, values))
        for kind in types:
            own, at = values, rows
            if len(types) > 1:
                chosen = [type(value) is kind for value in values]
                own, at = list(itertools.compress(values, chosen)), rows[chosen]
            self.note(kind.__name__, int(at[0]), len(own))
            if kind is int:
                self.widen(own)
            elif kind is str and "words" not in self.types:
                self.note(_spelling(own), int(at[0]), len(own))
            elif kind in (list, dict) and (self.opaque or depth == _MAX_DEPTH):
                self.opaque = True
            elif kind is list:
                lengths = [*map(len, own)]
                self.widen(lengths)
                items = list(itertools.chain.from_iterable(own))
                self.members[ITEMS].add(items, at.repeat(lengths), depth + 1)
            elif kind is dict:
                for key in self._admit(dict.fromkeys(itertools.chain.from_iterable(own)), depth):
                    self.members[key].add([each.get(key) for each in own], at, depth + 1)

    def merge(self, other: dict[str, Any], offset: int, depth: int = 0) -> None:
        """Take in the `vars` of a survey of later objects, whose rows start at `offset`."""
        for name, (row, count) in other["types"].items():
            self.note(name, row + offset, count)
        self.opaque |= other["opaque"]
        self.widen(other["extremes"])
        for key in self._admit(other["members"], depth):
            self.members[key].merge(other["members"][key], offset, depth + 1)

    def note(self, name: str, row: int, count: int) -> None:
        """Count values of a type, the first of which is in `row`."""
        first, before = self.types.get(name, (row, 0))
        self.types[name] = first, before + count

    def widen(self, numbers: list[int]) -> None:
        """Take in integers, or lengths of lists."""
        numbers = numbers + self.extremes
        self.extremes = [min(numbers), max(numbers)] if numbers else []

    def _admit(self, keys: dict[str, Any], depth: int) -> dict[str, Any]:
        """These keys, or none if they make too many."""
        if self.opaque or len(keys | self.members) > (_MAX_INNER_KEYS if depth else MAX_KEYS):
            self.opaque = True
            self.members.clear()
        return {} if self.opaque else keys
