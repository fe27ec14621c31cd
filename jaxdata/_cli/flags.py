"""The types of the commands' arguments, and the flags that stand for the loaders' arguments."""

import argparse
import ast
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from jaxdata._core.fields import Field, Size
from jaxdata._io import files

#: By name: a flag's kind, its help, and any default. The kind is a function that parses a word,
#: a tuple of choices, or `bool` for a switch.
Flags = dict[str, tuple]


def declare(parser: Any, flags: Flags) -> None:
    """Add flags to a parser, or to a group of its arguments."""
    for name, (kind, text, *default) in flags.items():
        options = {"type": kind, "nargs": "+" if name in _LISTS else None}
        if kind is bool:
            options = {
                "action": argparse.BooleanOptionalAction if name in SWITCHES else "store_true"
            }
        elif isinstance(kind, tuple):
            options = {"choices": kind}
        if default:
            options["default"], text = default[0], f"{text} (default: %(default)s)"
        parser.add_argument(f"--{name.replace('_', '-')}", help=text, **options)


def _checked(convert: Callable, is_valid: Callable, expected: str) -> Callable[[str], Any]:
    """An argument type whose error says what was expected."""

    def parse(text: str) -> Any:
        with suppress(ValueError, TypeError, SyntaxError):
            value = convert(text)
            if is_valid(value):
                return value
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


def path_or_url(text: str) -> str:
    """A path as it was typed, or a `Url`, which prints without its secrets."""
    return files.normalize(text) if files.is_remote(text) else text


def _yes_or_no(text: str) -> bool | str:
    """An answer, or else a word or a path."""
    return {"yes": True, "no": False}.get(text, path_or_url(text))


def _unescaped(text: str) -> str | None:
    if text.lower() == "none":
        return None
    return text.encode("latin-1", "backslashreplace").decode("unicode_escape")


def _size(text: str) -> Size:
    sides = re.split("[x,]", text, maxsplit=1)
    return int(sides[0]), int(sides[-1])


def _class_weights(text: str) -> str | dict[str, float]:
    if text == "balanced":
        return text
    pairs = [item.rsplit("=", 1) for item in text.split(",")]
    return {name.strip(): float(weight) for name, weight in pairs}


def _spec_entry(text: str) -> tuple[str, Field]:
    """`NAME=DTYPE`, or `NAME=Field(...)` with literal arguments. Nothing is run."""
    name, field = re.split(r"=(?=\w+(?:\[\w+\])?$|(?:\w+\.)?Field\()", text, maxsplit=1)
    call = ast.parse(field, mode="eval").body
    if not isinstance(call, ast.Call):
        return name, Field((), field)
    keywords: dict[Any, Any] = {each.arg: _literal(each.value) for each in call.keywords}
    return name, Field(*map(_literal, call.args), **keywords)


def _literal(node: ast.expr) -> Any:
    """A literal, in which a name such as `bytes` or `np.int32` stands for that dtype."""
    return getattr(node, "id", None) or getattr(node, "attr", None) or ast.literal_eval(node)


whole = _checked(int, lambda n: n >= 0, "a whole number from 0")
count = _checked(int, lambda n: n >= 1, "a whole number from 1")
positive = _checked(float, lambda x: 0 < x < math.inf, "a number above 0")
address = _checked(str, lambda text: urlsplit(f"//{text}").port and text[0] != ":", "HOST:PORT")
fraction = _checked(float, lambda x: 0 < x < 1, "a share between 0 and 1, such as 0.2")
class_weights = _checked(_class_weights, bool, "'balanced' or CLASS=WEIGHT,...")
_answer = _checked(_yes_or_no, lambda answer: isinstance(answer, bool), "yes or no")

#: The flag for each argument of a loader.
READ_FLAGS: Flags = {
    "fields": (str, "read only these fields"),
    "spec": (
        _checked(_spec_entry, bool, "NAME=DTYPE or 'NAME=Field(shape, dtype, ...)'"),
        "types for some fields, as in zip=str or 'tags=Field((None,), int32)'",
    ),
    "split": (str, "the split, such as 'train[:10%%]' (default: train)"),
    "data_dir": (path_or_url, "where TFDS keeps datasets (default: $TFDS_DATA_DIR)"),
    "config": (str, "the configuration of a dataset on the Hugging Face Hub"),
    "revision": (str, "its branch, tag or commit"),
    "image_size": (
        _checked(_size, lambda size: min(size) > 0, "a size such as 224 or 240x320"),
        "resize images, as in 64 or 240x320",
    ),
    "sample_rate": (count, "decode sounds at this rate, in Hz"),
    "fps": (count, "decode videos at this many frames a second"),
    "channels": (
        count,
        "of a folder's pictures: 1, 3 (default) or 4; or of its sounds (1)",
    ),
    "kind": (str, "what the pictures are: image or mask"),
    "dtype": (str, "the type of their pixels, or of bare tokens, such as uint16"),
    "images": (path_or_url, "the folder of pictures, where SOURCE is COCO's JSON file"),
    "masks": (_yes_or_no, "a folder of the pictures' masks; for COCO, 'yes'"),
    "labels": (
        _yes_or_no,
        "a CSV of a folder's file names and labels, or 'no'",
    ),
    "columns": (
        lambda text: int(text) if text.isdecimal() else text,
        "its file column, then its label's",
    ),
    "unlabelled": (str, "for files that --labels doesn't name: error or drop"),
    "label_type": (str, "what --labels holds: class, multi or number"),
    "skip_unreadable": (bool, "leave out files of other formats, such as .heic"),
    "classes": (str, "class names, in order of id"),
    "label": (str, "the column that holds classes; for train, the field to predict"),
    "header": (_answer, "whether a CSV's first row names the columns: yes or no"),
    "names": (str, "names for all the columns of a CSV"),
    "delimiter": (lambda text: text.replace(r"\t", "\t"), r"as in ';' or '\t' (default: detected)"),
    "decimal": (str, "a CSV's decimal mark, '.' or ','"),
    "quoting": (_yes_or_no, "whether quotes enclose CSV values: yes, no, or ' for single quotes"),
    "skip_rows": (whole, "lines above a CSV's table"),
    "skip_after_header": (whole, "lines between its header and its rows, such as one of units"),
    "skip_footer": (whole, "lines below a CSV's table"),
    "skip_blank_rows": (_answer, "'no' keeps them as missing values"),
    "encoding": (str, "text encoding (default: UTF-8)"),
    "separator": (_unescaped, r"what ends a row of text, such as '\n\n', or 'none'"),
    "eos": (whole, "the token that ends a document"),
    "bos": (whole, "the token that starts a document"),
    "download": (bool, "whether to prepare a TFDS dataset that is not there"),
    "cache": (bool, "whether train and bench decode once (default: by size)"),
}
#: The flags that take several words.
_LISTS = ("fields", "spec", "columns", "classes", "names", "features", "keep")
#: The flags that have an opposite that starts with --no.
SWITCHES = ("cache", "download", "resident", "skip_unreadable")
