"""JSON Lines, text, token files and tar shards as SOURCE: their flags, and how they are told."""

import argparse
import codecs
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import jaxdata as jd
from jaxdata._cli.common import at_least

KINDS = ("webdataset", "tokens", "jsonl", "text")
TOKEN_FLAGS = ("token_dtype", "eos", "bos")

_ENDINGS = {
    "webdataset": r"\.(tar(\.gz|\.zst)?|tgz)$",
    "jsonl": r"(?<!dataset_info)\.(jsonl?|ndjson)(\.gz|\.zst)?$",
    "tokens": r"\.(bin|idx)$",
    "text": r"\.txt(\.gz|\.zst)?$",
}


def add_arguments(add: Callable[..., Any]) -> None:
    """The flags of these sources."""
    add("--separator", metavar="TEXT", help=r"what ends a row of text, such as '\n\n', or 'none'")
    add("--token-dtype", metavar="DTYPE", help="the type of bare tokens, such as uint16")
    add("--eos", type=at_least(0), metavar="ID", help="the token that ends a document")
    add("--bos", type=at_least(0), metavar="ID", help="the token that starts a document")


def kind_by_flags(args: argparse.Namespace) -> str | None:
    """What the flags say of files whose names, `.bin` and `.txt`, are used for much else."""
    if kind_by_name(args.source) in ("webdataset", "jsonl") or ".csv" in args.source.lower():
        return None
    if any(getattr(args, flag) is not None for flag in TOKEN_FLAGS):
        return "tokens"
    return None if args.separator is None else "text"


def kind_by_name(name: str) -> str | None:
    """The kind that a file's ending suggests."""
    return next((kind for kind, end in _ENDINGS.items() if re.search(end, name, re.I)), None)


def kind_of_file(path: str) -> str | None:
    """The kind that a file surely is. A `.txt` file may well be a table."""
    from jaxdata._sources.tokens.headers import is_token_header

    if (kind := kind_by_name(path)) in ("webdataset", "jsonl"):
        return kind
    index = f"{path.removesuffix('.bin')}.idx"
    for each in (index, path) if kind == "tokens" else () if os.path.exists(path) else (index,):
        if os.path.isfile(each):
            with open(each, "rb") as file:
                if is_token_header(file.read(9)):
                    return "tokens"
    return None


def kind_of_folder(path: str, names: list[str]) -> str | None:
    """The kind of a folder's files. Archives and notes may lie beside folders of images."""
    from jaxdata._io import files

    found = set(map(kind_by_name, names))
    others = [files.join(path, name) for name in names if not kind_by_name(name)]
    if any(
        files.is_remote(each) or os.path.isdir(each) or each.endswith("avif") for each in others
    ):
        return None
    return next((kind for kind in KINDS if kind in found), None)


def open_source(kind: str, given: Mapping[str, Any], read: dict[str, Any]) -> jd.Dataset:
    """Read one of `KINDS` as the flags say."""
    source, encoding = given["source"], given["encoding"] or "utf-8"
    if kind == "webdataset":
        return jd.from_webdataset(source, **read)
    if kind == "jsonl":
        return jd.from_jsonl(source, encoding=encoding, **read)
    if kind == "text":
        typed = given["separator"] or r"\n"
        separator = codecs.decode(typed.encode("latin-1", "backslashreplace"), "unicode_escape")
        return jd.from_text(
            source, separator=None if typed == "none" else separator, encoding=encoding, **read
        )
    try:
        tokens = jd.from_tokens(
            source, dtype=given["token_dtype"], eos=given["eos"], bos=given["bos"]
        )
    except ValueError as error:
        raise ValueError(re.sub(r'dtype="(\w+)"', r"--token-dtype \1", str(error))) from None
    return tokens.select(read["fields"] or "tokens")
