"""From the SOURCE argument to a Dataset."""

import argparse
import os
import re
from typing import Any

import jaxdata as jd
from jaxdata._cli import named_files
from jaxdata._cli.common import at_least, size
from jaxdata._sources.csv.from_csv import CSV_NAME

KINDS: tuple[str, ...] = (
    "tfds",
    "tfds-dir",
    "tfrecords",
    "parquet",
    "huggingface",
    "images",
    "csv",
)
KINDS += named_files.KINDS
HELP = (
    "a TFDS name or folder, a TFRecord or Parquet file or quoted glob, a Hugging Face folder, "
    "an image folder, or CSV, JSON Lines, tar, text or token files"
)

_NAME = re.compile(r"[A-Za-z]\w*(/[\w.=,-]+)*(:[\w.*/-]+)?")
_RECORDS = re.compile(r"\.(tfrec|record|array_record)|-\d{5}-of-\d{5}", re.IGNORECASE)
_PARQUET = re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE)
_IMAGE = re.compile(r"\.(jpe?g|png|bmp|gif|webp|tiff?|p[pg]m)$", re.IGNORECASE)
_PACKED_TEXT = re.compile(r"\.(txt|data?|tab)\.(gz|bz2|xz|zst)$", re.IGNORECASE)
_INFO = "dataset_info.json"
_CSV_FLAGS = ("header", "names", "delimiter", "decimal", "encoding", "quoting")
_SKIP_FLAGS = ("skip_rows", "skip_footer", "skip_blank_rows")
_LABEL_FLAGS = ("labels", "columns", "unlabelled", "label_type")
_ANSWERS = {"yes": True, "no": False}
# Files that people pass for data, by how they start, and what to do with them.
_OTHER_FILES = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a spreadsheet or zip file. Save it as CSV, or unpack it",
    rb"ARROW1": "an Arrow table. Read it in Python, with jaxdata.from_arrays",
    rb"\x93NUMPY|\x89HDF": "a NumPy or HDF5 file. Read it in Python, with jaxdata.from_arrays",
    rb"SQLite format 3": "an SQLite database. Export a table as CSV",
    rb"(?s:.{257})ustar": "a tar archive. Unpack it, or pass --format webdataset",
    rb"%PDF-": "a PDF document, which holds no dataset",
    rb"(\xef\xbb\xbf)?\s*(\{\s*\"|\[\s*[{\[])": "JSON. For JSON Lines, pass --format jsonl",
    rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html|\?xml)": "a web page or XML. Download the data itself",
}
_FLAGS_FOR = {
    "split": ("tfds", "tfds-dir", "huggingface"),
    "data_dir": ("tfds",),
    "classes": ("images", "csv"),
    **dict.fromkeys(_LABEL_FLAGS, ("images",)),
    "image_size": tuple(k for k in KINDS if k not in ("csv", "jsonl", "text", "tokens")),
    **dict.fromkeys(_CSV_FLAGS + _SKIP_FLAGS, ("csv",)),
    "encoding": ("csv", "jsonl", "text"),
    "separator": ("text",),
    **dict.fromkeys(named_files.TOKEN_FLAGS, ("tokens",)),
}


def add_arguments(parser: argparse.ArgumentParser, fields: bool = True) -> None:
    """The flags that say how to read SOURCE."""
    add = parser.add_argument_group("reading SOURCE").add_argument
    add("--format", choices=KINDS, help="what SOURCE is (default: found from the path)")
    add("--split", help="the split, such as 'train[:10%%]' (default: train)")
    add("--data-dir", metavar="DIR", help="where TFDS keeps datasets (default: $TFDS_DATA_DIR)")
    add("--no-download", action="store_true", help="fail if a TFDS dataset is not prepared yet")
    add("--image-size", type=size, metavar="HxW", help="resize images, as in 64 or 240x320")
    add("--labels", metavar="CSV", help="file names and labels of an image folder, or 'no'")
    add("--columns", nargs="+", metavar="COLUMN", help="its file column, then its label's")
    add("--unlabelled", choices=("error", "drop"), help="for images that --labels doesn't name")
    add("--label-type", choices=("class", "multi", "number"), help="what --labels holds")
    add("--classes", nargs="+", metavar="NAME", help="class names, in order of id")
    if fields:
        add("--fields", nargs="+", metavar="FIELD", help="read only these fields")
        add("--label", metavar="COLUMN", help="the CSV column that holds classes")
    add("--header", choices=("yes", "no"), help="whether a CSV's first row names the columns")
    add("--delimiter", metavar="CHAR", help=r"CSV delimiter; '\t' is a tab (default: detected)")
    add("--decimal", choices=(".", ","), metavar="MARK", help="CSV decimal mark, '.' or ','")
    add("--encoding", metavar="NAME", help="text encoding (default: UTF-8; detected for CSV)")
    add("--names", nargs="+", metavar="NAME", help="names for all the columns of a CSV")
    add("--quoting", choices=("yes", "no", "'"), help="whether quotes enclose CSV values")
    add("--skip-rows", type=at_least(0), metavar="N", help="lines above a CSV's table")
    add("--skip-footer", type=at_least(0), metavar="N", help="lines below a CSV's table")
    add("--skip-blank-rows", choices=("yes", "no"), help="'no' keeps them as missing values")
    named_files.add_arguments(add)


def detect(source: str) -> str:
    """Which of `KINDS` a source is. A path that exists wins over a TFDS name."""
    from jaxdata._io import files, patterns

    path = files.normalize(source)
    if files.is_dir(path):
        return _folder_kind(path)
    if CSV_NAME.search(source):
        return "csv"
    if _PARQUET.search(source):
        return "parquet"
    if kind := named_files.kind_of_file(path):
        return kind
    first, nested, _ = source.partition("/")
    pathlike = _RECORDS.search(source) or files.is_remote(path) or (nested and os.path.isdir(first))
    if _NAME.fullmatch(source) and not pathlike and not files.exists(path):
        return "tfds"
    if not (found := [path] if files.exists(path) else patterns.glob(path)):
        raise ValueError(f"Nothing is at {source}. SOURCE is {HELP}.")
    if _IMAGE.search(found[0]) or found[0].endswith(_INFO):
        raise ValueError(f"For {source}, pass the folder instead. SOURCE is {HELP}.")
    if all(CSV_NAME.search(name) for name in found):
        return "csv"
    if all(_PARQUET.search(name) for name in found):
        return "parquet"
    if kind := named_files.kind_of_file(found[0]):
        return kind
    return "tfrecords" if _RECORDS.search(found[0]) else _file_kind(found[0])


def _file_kind(path: str) -> str:
    """What a file with a name that says nothing seems to be. Records are not text."""
    from jaxdata._io import files

    if files.is_dir(path):
        return "tfrecords"
    head = files.read_range(path, 0, min(files.file_version(path).size, 1024))
    if head.startswith(b"PAR1"):
        return "parquet"
    # A record starts with its length in 8 bytes, which could begin like anything.
    if head[4:8] == bytes(4) and not head.startswith(b"PK\x03\x04"):
        return "tfrecords"
    for start, what in _OTHER_FILES.items():
        if re.match(start, head):
            raise ValueError(f"{path} seems to be {what}. --format overrides this guess.")
    marked = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    is_text = marked or (head and not re.search(rb"[\x00-\x08\x0e-\x19]", head))
    return "csv" if is_text or _PACKED_TEXT.search(path) else "tfrecords"


def _folder_kind(path: str) -> str:
    from jaxdata._io import files, patterns

    names = [name for name in files.list_dir(path) if not name.startswith(".")]
    if "dataset_dict.json" in names or {"state.json", _INFO} <= set(names):
        return "huggingface"
    if _INFO in names or any(re.fullmatch(r"\d+\.\d+\.\d+", name) for name in names):
        return "tfds-dir"
    if any(map(_PARQUET.search, names)):
        return "parquet"
    if "data" in names and patterns.glob(files.join(path, "data", "*.parquet")):
        return "huggingface"  # a repository from the Hub, whose splits `datasets` tells apart
    if any(_RECORDS.search(n) and not named_files.kind_of_file(files.join(path, n)) for n in names):
        return "tfrecords"
    kind = "csv" if any(map(CSV_NAME.search, names)) else named_files.kind_of_folder(path, names)
    if kind and not any(_IMAGE.search(name) for _, _, inside in os.walk(path) for name in inside):
        return kind
    return "images"


def kind_of(args: argparse.Namespace) -> str:
    """What `args.source` is, refusing flags that would do nothing for it."""
    kind = args.format or named_files.kind_by_flags(args) or detect(args.source)
    flags = _FLAGS_FOR | ({"label": ("csv",)} if hasattr(args, "fields") else {})
    for flag, kinds in flags.items():
        if getattr(args, flag) is not None and kind not in kinds:
            raise ValueError(
                f"--{flag.replace('_', '-')} is for sources of format {', '.join(kinds)}, and "
                f"{args.source} is {kind}. Leave it out, or set --format."
            )
    if (
        kind == "csv"
        and args.classes
        and not (getattr(args, "label", None) or getattr(args, "target", None))
    ):
        raise ValueError("--classes needs --label, to say which column holds them.")
    return kind


def open_source(args: argparse.Namespace, kind: str, **changes: Any) -> jd.Dataset:
    """Read a source as the flags say. `changes` replace flags, and may add to them."""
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
    if kind == "parquet":
        return jd.from_parquet(source, **read)
    if kind == "huggingface":
        return jd.from_huggingface(source, split=split, **read)
    if kind in named_files.KINDS:
        return named_files.open_source(kind, given, read)
    if kind == "images":
        chosen = {name: given[name] for name in _LABEL_FLAGS if given[name] is not None}
        if chosen.get("labels") == "no":
            chosen["labels"] = False
        chosen["channels"] = given.get("channels", 3)
        if columns := [int(c) if c.isdecimal() else c for c in chosen.get("columns", ())]:
            chosen["columns"] = (columns[0], columns[1:]) if len(columns) > 2 else columns
        return jd.from_images(source, classes=given["classes"], **chosen, **read)
    return jd.from_csv(
        source,
        label=given.get("label") or (given["classes"] and given["target"]),
        classes=given["classes"],
        fields=read["fields"],
        spec=given.get("spec"),
        header=_ANSWERS.get(given["header"], "auto"),
        names=given["names"],
        delimiter=given["delimiter"] and given["delimiter"].replace(r"\t", "\t"),
        decimal=given["decimal"],
        encoding=given["encoding"],
        quoting=_ANSWERS.get(given["quoting"], given["quoting"] or "auto"),
        skip_rows=given["skip_rows"],
        skip_footer=given["skip_footer"],
        skip_blank_rows=_ANSWERS.get(given["skip_blank_rows"]),
    )
