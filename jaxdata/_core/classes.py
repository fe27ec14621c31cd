"""Labels, as they were written, to class ids and names.

Labels are text here: pass `str(value)` for a number, and "" for a row without a label.
"""

import collections
import decimal
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from jaxdata._core.errors import Locate, unknown
from jaxdata._core.fields import Field

#: What tables hold for a missing value, in lower case.
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "<na>")
# A code such as 007 is no number, as it would lose its zeros.
_NUMBER = re.compile(r"(?!0\d+$)[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?")
_MAX_CLASS_ID = 100_000


def as_classes(
    labels: Sequence[str],
    place: Locate,
    names: Sequence[str] | None = None,
    *,
    numbers_are_ids: bool,
    tags_advice: str = "spell each list in one order",
) -> tuple[np.ndarray, Field]:
    """Each label's class id, or -1 for none, and the field that names the classes.

    Args:
        labels: One for each row.
        place: Where a row was written, for errors.
        names: The user's `classes=`. Without it, labels that have two readings raise.
        numbers_are_ids: True for the cells of a table: 5, 7 and 10 are ids among eleven classes,
            1.0 is 1, and -1 or NA may stand for no label. False for names, such as those of
            folders: each is a class, so that 5, 7 and 10 are three.
        tags_advice: What to do about labels that look like lists of tags.
    """
    counts = collections.Counter(labels)
    if not names:
        try:
            names = _table_classes(counts) if numbers_are_ids else _sorted_names(counts)
            _check_distinct(names, tags_advice)
        except _Ambiguous as error:
            label, problem = error.args
            raise place(list(labels).index(label)).error(f"the label {label!r} {problem}") from None
    ids = {name: i for i, name in enumerate(names)}
    gaps = (*MISSING, "-1") if numbers_are_ids else ("",)
    for label in counts:
        plain = label if label in ids else _plain_number(label)
        if plain not in ids and plain.lower() not in gaps:
            more = [other for other in counts if other not in ids and other.lower() not in gaps]
            raise place(list(labels).index(label)).error(
                f"{unknown('class', label, names)} Correct it, or pass "
                f"classes={[*names, *sorted(more)]!r:.2000}."
            )
        ids[label] = ids.get(plain, -1)
    return np.array([*map(ids.get, labels)], np.int64), Field((), np.int64, names=names)


class _Ambiguous(Exception):
    """A label, and the rest of a sentence about it."""


def _plain_number(label: str) -> str:
    """One spelling for equal whole numbers. Any other label stays as it is."""
    if _NUMBER.fullmatch(label) and float(label).is_integer():
        return str(int(decimal.Decimal(label)))
    return label


def _is_whole(label: str) -> bool:
    return label.removeprefix("-").isdecimal()


def _sorted_names(labels: Iterable[str]) -> list[str]:
    """By value if all are whole numbers, else by code point."""
    names = sorted(set(labels) - {""})
    return sorted(names, key=int) if all(map(_is_whole, names)) else names


def _table_classes(counts: collections.Counter[str]) -> list[str]:
    """The classes of a table's column, from the number of rows that have each label."""
    present = sorted(label for label in counts if label.lower() not in MISSING)
    if set(present) <= {"-1"}:
        raise _Ambiguous(
            next(iter(counts), ""),
            "stands for none, and there is no label in any row. Choose another column, or for "
            "unlabelled test data pass the training data's classes, as in classes=['a', 'b'].",
        )
    if all(map(_NUMBER.fullmatch, present)):
        return _number_classes({_plain_number(label): label for label in present})
    words = [label for label in present if not (_NUMBER.fullmatch(label) or _is_whole(label))]
    if not words:  # codes
        return present
    names = sorted(set(counts) - {""})
    if 2 * sum(counts[word] for word in words) < sum(counts[label] for label in present):
        raise _Ambiguous(
            words[0],
            "is not a number, though most are. Correct it, or name every class with "
            f"classes={names!r:.2000}.",
        )
    known = [name for name in names if name.lower() not in MISSING or name.lower() == "none"]
    if known != names:
        raise _Ambiguous(
            min(set(names) - set(known)),
            f"has two readings. Pass classes={known!r:.2000} if it means no label, or else "
            f"classes={names!r:.2000}.",
        )
    return names


def _number_classes(written: dict[str, str]) -> list[str]:
    """Numbers from 0 are ids, and keep their value. `written` has each as the table spells it."""
    for number, label in written.items():
        if not _is_whole(number):
            raise _Ambiguous(
                label,
                "is no class. For a regression target pass label=None to from_csv, or "
                "label_type='number' to from_images.",
            )
    ordered = _sorted_names(written)
    low, high = int(ordered[0]), int(ordered[-1])
    # -1 and 1, with or without 0, are negative, positive and neutral.
    if low < -1 or high >= _MAX_CLASS_ID or (low, high) == (-1, 1):
        return ordered
    ids = [*map(str, range(high + 1))]
    if low == -1:
        raise _Ambiguous(
            written["-1"],
            f"has two readings. Pass classes={ids!r:.2000} if it means no label, or "
            f"classes={ordered!r:.2000} if it is a class.",
        )
    return ids


def _words(name: str) -> list[str]:
    """Without case, accents, and the marks that people put between words."""
    plain = unicodedata.normalize("NFKD", name).casefold()
    plain = re.sub("[\u0300-\u036f\u200b-\u200d\ufeff]", "", plain)
    return re.findall(r"(?:[^\s_,;|/.'\"\[\]-]|-(?!\w)|(?<!\w)-|(?<=\d)\.(?=\d))+", plain)


def _check_distinct(names: Sequence[str], tags_advice: str) -> None:
    """Refuse classes that differ only in spelling, or that look like lists of tags."""
    advice = f"{tags_advice}; or confirm with classes={names!r:.2000}."
    spellings: dict[str, str] = {}
    # "A" and "a" are different classes in a set of letters.
    words = {name: _words(name) for name in names if len(name) > 1}
    for name, found in words.items():
        for key in ("".join(found), " ".join(sorted(found))):
            first = spellings.setdefault(key or name, name)
            if first != name:
                raise _Ambiguous(
                    name, f"looks like {first!r}. Spell them the same. For tags, {advice}"
                )
    # One "tiger cat" beside "tiger" and "cat" is a class; many such names are lists.
    known = {*spellings, *names}
    lists = [
        name
        for name, found in words.items()
        if (len(found) > 1 and known.issuperset(found)) or re.fullmatch(r"\[.*,.*\]|.+\|.+", name)
    ]
    if 4 * len(lists) > len(names):
        raise _Ambiguous(lists[0], f"looks like a list of tags. For those, {advice}")
