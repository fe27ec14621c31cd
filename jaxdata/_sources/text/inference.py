"""The fields that follow from a survey of JSON objects."""

import re
from collections.abc import Container, Iterator
from typing import NamedTuple

from jaxdata._core.errors import DataError, Locate, Location, unknown
from jaxdata._core.fields import Field, Shape, check_fields
from jaxdata._sources.options import ReadOptions
from jaxdata._sources.text.survey import ITEMS, MAX_KEYS, NOUNS, Survey

#: The way to a value: the key into each object, and `ITEMS` into each list.
Steps = tuple[str, ...]

_DTYPES = {"bool": "bool", "int": "int64", "float": "float64"}
# Digits under a key that ends in one of these words are a name, and no quantity.
_NAMING_KEY = re.compile(
    r"((?<![a-z])(?i:[a-z]?[gu]?u?ids?|id_str|idx|key|code|zip|(zip|post|bar)code|phone|isbn|sku"
    r"|version|name|title|text)|(?<=[a-z])I[dD]s?)$"
)


class _Leaf(NamedTuple):
    """A place that makes a field: its survey, and the lengths of the lists that lead to it."""

    steps: Steps
    survey: Survey
    shape: Shape

    @property
    def name(self) -> str:
        """The keys, joined with "/"."""
        return "/".join(step for step in self.steps if step != ITEMS)

    def below(self, declared: Container[str], slots: int) -> Iterator["_Leaf"]:
        """The leaves at or below this place, for which there is room `slots` times."""
        survey = self.survey
        if survey.opaque or self.name in declared or survey.kinds not in ({"dict"}, {"list"}):
            yield self
            return
        for key, member in survey.members.items():
            # The number of objects in a list is never taken to be fixed.
            shape: Shape = (None,) * len(self.shape)
            if key == ITEMS:
                least, most = survey.extremes
                fixed = least == most and survey.count("list") == slots
                shape = (*self.shape, least if fixed else None)
                slots = member.count(*NOUNS, "NoneType")
            yield from _Leaf((*self.steps, key), member, shape).below(declared, slots)

    def infer(self) -> Field:
        """The field that holds all the values: text, if their types clash."""
        kinds = self.survey.kinds
        if kinds == {"int"} and self.survey.extremes[0] >= 0 and self.survey.extremes[1] >= 2**63:
            return Field(self.shape, "uint64")
        if kinds == {"int", "float"}:
            return Field(self.shape, "float64")
        if len(kinds) == 1 and kinds <= _DTYPES.keys():
            return Field(self.shape, _DTYPES[kinds.pop()])
        return Field((None,) * len(self.shape), str)

    @property
    def is_ambiguous(self) -> bool:
        """Whether it would be text, though its types clash or all its text says numbers."""
        survey = self.survey
        if survey.opaque or self.infer().kind != "text":
            return False
        numeric = survey.count("number", "amount") and not survey.count("words")
        return len(survey.kinds) > 1 or bool(numeric and not _NAMING_KEY.search(self.name))

    def advice(self, dtype: str) -> str:
        """An entry for `spec=`: of this dtype if all the values can be, or else text."""
        if self.survey.count("words", "amount", "list", "dict"):
            dtype = "'str'"
        field = f"jaxdata.Field({(None,) * len(self.shape)}, {dtype})" if self.shape else dtype
        return f"{self.name!r}: {field}"


def choose_fields(
    root: Survey, options: ReadOptions, locate: Locate
) -> tuple[dict[str, Field], dict[str, Steps]]:
    """The fields that the options ask for, and the way to each one's values."""
    leaves = _leaves(root, options, locate(0))
    ambiguous = [leaf for leaf in leaves if leaf.is_ambiguous and leaf.name not in options.spec]
    if ambiguous:
        raise _ambiguity_error(ambiguous, locate)
    spec, steps = {}, {}
    for leaf in leaves:
        spec[leaf.name] = field = options.spec.get(leaf.name) or leaf.infer()
        if len(field.shape) < len(leaf.shape) or field.dtype.kind in "cmM":
            raise ValueError(
                f"{leaf.name!r} can't be {field}: JSON holds numbers and text, and this key lies "
                f"within {len(leaf.shape)} lists, each of which needs an axis."
            )
        steps[leaf.name] = leaf.steps + (ITEMS,) * (len(field.shape) - len(leaf.shape))
    return spec, steps


def _leaves(root: Survey, options: ReadOptions, first: Location) -> list[_Leaf]:
    if root.opaque:
        raise first.error(f"the objects have more than the limit of {MAX_KEYS:,} keys.")
    found: dict[str, list[_Leaf]] = {}
    for key, member in root.members.items():
        for leaf in _Leaf((key,), member, ()).below(options.spec, root.count("dict")):
            if leaf.survey.kinds or leaf.name in options.spec:
                found.setdefault(leaf.name, []).append(leaf)
    for name, field in options.spec.items():
        if name not in found and field.default is None:
            raise ValueError(unknown("key", name, found))
        found.setdefault(name, [_Leaf(tuple(name.split("/")), Survey(), ())])
    if not found:
        raise first.error("no key ever has a value, so there are no fields.")
    names = check_fields(options.fields or found, found)
    for name in names:
        if len(found[name]) > 1 or name == "_mask":
            raise first.error(
                f"two keys, or a key and padding, would share the field {name!r}. Rename it, or "
                "leave it out with fields=."
            )
    return [found[name][0] for name in names]


def _ambiguity_error(leaves: list[_Leaf], locate: Locate) -> DataError:
    """The error for the first of these keys, with a `spec=` that settles them all."""
    survey = leaves[0].survey
    *earlier, (row, kind) = sorted((survey.types[kind][0], kind) for kind in survey.kinds)
    others = " and ".join(f"{NOUNS[other]} at {locate(at)}" for at, other in earlier)
    problem = f"{NOUNS[kind]}, but {others}" if others else "numbers or amounts, written as text"
    texts, parsed = (", ".join(leaf.advice(t) for leaf in leaves) for t in ("'str'", "'float64'"))
    numbers = "" if parsed == texts else f"spec={{{parsed}}} to parse the numbers, or "
    return locate(row).error(
        f"{leaves[0].name!r} holds {problem}. Pass {numbers}spec={{{texts}}} to have text as it is "
        "and anything else as JSON, or 'json' for Python's values. Or correct it, or leave it out "
        "with fields=."
    )
