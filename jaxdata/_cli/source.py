"""From the SOURCE argument to a Dataset."""

import argparse
import os
import re
from typing import Any

import jaxdata as jd
from jaxdata._cli.common import size

KINDS = ("tfds", "tfds-dir", "tfrecords", "images", "csv")
HELP = "a TFDS name or folder, a TFRecord file or quoted glob, an image folder, or a CSV file"

_NAME = re.compile(r"[A-Za-z]\w*(/[\w.=,-]+)*(:[\w.*/-]+)?")
_CSV = re.compile(r"\.[ct]sv(\.gz)?$", re.IGNORECASE)
_RECORDS = re.compile(r"\.(tfrec|record|array_record)|-\d{5}-of-\d{5}", re.IGNORECASE)
_IMAGE = re.compile(r"\.(jpe?g|png|bmp|gif|webp|tiff?|p[pg]m)$", re.IGNORECASE)
_INFO = "dataset_info.json"
_CSV_FLAGS = ("header", "delimiter", "decimal", "encoding")
_FLAGS_FOR = {
    "split": ("tfds", "tfds-dir"),
    "data_dir": ("tfds",),
    "labels": ("images",),
    "image_size": KINDS[:-1],
    **dict.fromkeys(_CSV_FLAGS, ("csv",)),
}


def add_arguments(parser: argparse.ArgumentParser, fields: bool = True) -> None:
    """The flags that say how to read SOURCE."""
    add = parser.add_argument_group("reading SOURCE").add_argument
    add("--format", choices=KINDS, help="what SOURCE is (default: found from the path)")
    add("--split", help="TFDS split, such as 'train[:10%%]' (default: train)")
    add("--data-dir", metavar="DIR", help="where TFDS keeps datasets (default: $TFDS_DATA_DIR)")
    add("--no-download", action="store_true", help="fail if a TFDS dataset is not prepared yet")
    add("--image-size", type=size, metavar="HxW", help="resize images, as in 64 or 240x320")
    add("--labels", metavar="CSV", help="file names and labels of an image folder")
    if fields:
        add("--fields", nargs="+", metavar="FIELD", help="read only these fields")
        add("--label", metavar="COLUMN", help="the CSV column that holds classes")
    add("--header", choices=("yes", "no"), help="whether a CSV's first row names the columns")
    add("--delimiter", metavar="CHAR", help=r"CSV delimiter; '\t' is a tab (default: detected)")
    add("--decimal", choices=(".", ","), metavar="MARK", help="CSV decimal mark, '.' or ','")
    add("--encoding", metavar="NAME", help="CSV text encoding (default: detected)")


def detect(source: str) -> str:
    """Which of `KINDS` a source is. A path that exists wins over a TFDS name."""
    from jaxdata._io import files

    path = files.normalize(source)
    if files.is_dir(path):
        return _folder_kind(path)
    if _CSV.search(source):
        return "csv"
    first, nested, _ = source.partition("/")
    pathlike = _RECORDS.search(source) or files.is_remote(path) or (nested and os.path.isdir(first))
    if _NAME.fullmatch(source) and not pathlike and not files.exists(path):
        return "tfds"
    if not (found := [path] if files.exists(path) else files.glob(path)):
        raise ValueError(f"Nothing is at {source}. SOURCE is {HELP}.")
    if _IMAGE.search(found[0]) or found[0].endswith(_INFO):
        raise ValueError(f"For {source}, pass the folder instead. SOURCE is {HELP}.")
    return "csv" if all(_CSV.search(name) for name in found) else "tfrecords"


def _folder_kind(path: str) -> str:
    from jaxdata._io import files

    names = [name for name in files.list_dir(path) if not name.startswith(".")]
    if _INFO in names or any(re.fullmatch(r"\d+\.\d+\.\d+", name) for name in names):
        return "tfds-dir"
    if any(_RECORDS.search(name) for name in names):
        return "tfrecords"
    if any(_CSV.search(name) for name in names) and not any(
        _IMAGE.search(name) for _, _, inside in os.walk(path) for name in inside
    ):
        return "csv"
    return "images"


def kind_of(args: argparse.Namespace) -> str:
    """What `args.source` is, refusing flags that would do nothing for it."""
    kind = args.format or detect(args.source)
    flags = _FLAGS_FOR | ({"label": ("csv",)} if hasattr(args, "fields") else {})
    for flag, kinds in flags.items():
        if getattr(args, flag) is not None and kind not in kinds:
            raise ValueError(
                f"--{flag.replace('_', '-')} is for sources of format {', '.join(kinds)}, and "
                f"{args.source} is {kind}. Leave it out, or set --format."
            )
    return kind


def open_source(args: argparse.Namespace, kind: str, **changes: Any) -> jd.Dataset:
    """Read a source as the flags say. `changes` replace flags, and may set `cache`."""
    given = {"cache": "auto", **vars(args), **changes}
    source, split = given["source"], given["split"] or "train"
    read: dict[str, Any] = {name: given.get(name) for name in ("fields", "image_size", "cache")}
    if kind == "tfds":
        download = not given["no_download"]
        return jd.load(source, split=split, data_dir=given["data_dir"], download=download, **read)
    if kind == "tfds-dir":
        return jd.from_tfds_dir(source, split=split, **read)
    if kind == "tfrecords":
        return jd.from_tfrecords(source, **read)
    if kind == "images":
        return jd.from_images(source, labels=given["labels"], **read)
    return jd.from_csv(
        source,
        label=given.get("label"),
        fields=read["fields"],
        header="auto" if given["header"] is None else given["header"] == "yes",
        delimiter=given["delimiter"] and given["delimiter"].replace(r"\t", "\t"),
        decimal=given["decimal"],
        encoding=given["encoding"],
    )
