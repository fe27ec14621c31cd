"""Checks on the names of classes, wherever they were written."""

import re
import unicodedata
from collections.abc import Collection, Iterable

from jaxdata._core.errors import log


def classes_argument(names: Iterable[str]) -> str:
    """`classes=` with these names spelled out, if they fit a message."""
    names = list(names)
    return f"classes={names!r}" if len(names) <= 40 else f"classes= (all {len(names):,} names)"


def _words(name: str) -> list[str]:
    """Without case, accents, and the marks that people put between words."""
    plain = unicodedata.normalize("NFKD", name).casefold()
    plain = re.sub("[\u0300-\u036f\u200b-\u200d\ufeff]", "", plain)
    return re.findall(r"(?:[^\s_,;|/.'\"\[\]-]|-(?!\w)|(?<!\w)-|(?<=\d)\.(?=\d))+", plain)


def warn_of_lookalikes(origin: str, names: Collection[str], tags_advice: str = "") -> None:
    """Mention classes that differ only in spelling, or that look like lists of tags.

    These are only warnings: "A" and "a" are different classes in a set of letters.
    """
    words = {name: found for name in sorted(names) if (found := _words(name))}
    confirm = f"confirm with {classes_argument(sorted(names))}"
    spellings: dict[str, str] = {}
    for name, found in words.items():
        if (first := spellings.setdefault("".join(found), name)) != name:
            message = (
                "%s: %r and %r look alike but are separate classes. Spell them the same, or %s."
            )
            log.warning(message, origin, first, name, confirm)
            break
    orders: dict[frozenset[str], str] = {}
    for name, found in words.items():
        first = orders.setdefault(frozenset(found), name)
        if "".join(words[first]) != "".join(found):
            problem = f"{first!r} and {name!r} have the same words but are separate classes"
        elif len(found) > 1 and all(word in spellings for word in found):
            problem = f"{name!r} is a class of its own, though each of its words is a class too"
        elif re.fullmatch(r"\[.*,.*\]|.+\|.+", name):
            problem = f"{name!r} is one class, though it looks like a list"
        else:
            continue
        advice = tags_advice or "spell each list in one order"
        log.warning("%s: %s. For lists of tags, %s; or %s.", origin, problem, advice, confirm)
        break
