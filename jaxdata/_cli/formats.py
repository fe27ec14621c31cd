"""The formats that SOURCE may have, and how they are told apart."""

import os
import re
import sys
from contextlib import suppress

import jaxdata as jd
from jaxdata._core.errors import FileAccessError
from jaxdata._core.source import FileVersion
from jaxdata._io import files
from jaxdata._io.access import versions_of
from jaxdata._io.names import SPLIT, passed_over, suffix
from jaxdata._io.paths import Format, find_files
from jaxdata._io.plain import StreamError, compression
from jaxdata._io.plain_copy import plain_file

#: In a folder that has files of several formats, the first one wins: tables, archives and notes
#: lie beside shards and images.
_FILE_FORMATS = (
    "parquet",
    "tfrecords",
    "images",
    "videos",
    "audio",
    "csv",
    "webdataset",
    "tokens",
    "numpy",
    "hdf5",
    "jsonl",
    "text",
)
#: The name of each format's loader.
LOADERS = {format: f"from_{format}" for format in (*_FILE_FORMATS, "zarr", "coco", "huggingface")}
LOADERS |= {"tfds": "load", "tfds-dir": "from_tfds_dir"}
#: Formats that a suffix settles. Others, such as .txt and .bin, are given to tables and much else.
_SURE = ("parquet", "csv", "webdataset", "jsonl")
HELP = (
    "a TFDS name or folder, a Hugging Face folder, images, sounds, videos, or TFRecord, Parquet, "
    "CSV, JSON Lines, HDF5, Zarr, NumPy, tar, text or token files: one, a folder or a quoted glob"
)

# A configuration's name may hold dots, as in wikipedia/20230601.en, but ends unlike a file's.
_TFDS_NAME = re.compile(
    r"(?!.*(\.([ct]sv|parquet|jsonl?|txt|tar|bin|gz|zst|tfrec\w*)$|-\d+-of-\d+))"
    r"[A-Za-z]\w*(/[\w.=,-]+)*(:[\w.*/-]+)?"
)
_SHARD = re.compile(r"\.(tfrec|record|array_record)|-\d+-of-\d+", re.IGNORECASE)
#: Folders that are told by a name in them.
_FOLDERS = {
    # A repository from the Hub has its splits in data/, where `datasets` tells them apart.
    r"^(dataset_dict\.json|data[^/]*\.arrow|data/[^/]*\.parquet)$": "huggingface",
    r"^(dataset_info\.json$|\d+\.\d+\.\d+/)": "tfds-dir",
    r"^(zarr\.json|\.zgroup|\.zarray)$": "zarr",
}
#: What a file is, by its first bytes, unpacked: a format, or else what to tell the user.
_CONTENTS = {
    rb"PAR[1E]": "parquet",
    # Megatron's index, the two versions of llm.c's shards, and NumPy's run of integers.
    rb"(?s)MMIDIDX|[\x88\xa1][\xd8\xd9]\x34\x01|\x93NUMPY.{15}.[iu].{0,40}\(\d+,\)": "tokens",
    rb"(?s:.{257})ustar": "webdataset",
    # A record starts with its length in 8 bytes, which could begin like anything below.
    rb"(?!PK\x03\x04)(?s:.{4})\0{4}": "tfrecords",
    rb"(\xef\xbb\xbf)?\s*(\{\s*\"|\[\s*\{)": "jsonl",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a spreadsheet or zip file. Save it as CSV, or unpack it",
    rb"ARROW1": "an Arrow table. Read it in Python, with jaxdata.from_arrays",
    rb"\x93NUMPY": "numpy",
    rb"\x89HDF": "hdf5",
    rb"SQLite format 3": "an SQLite database. Export a table as CSV",
    rb"%PDF-": "a PDF document, which holds no dataset",
    rb"(\xef\xbb\xbf)?\s*\[\s*\[": "JSON without field names. Save it as CSV, or as objects",
    rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html|\?xml)": "a web page or XML. Download the data itself",
    rb"\xff\xfe|\xfe\xff|[^\x00-\x08\x0e-\x19]+\Z": "csv",
    rb"": "tfrecords",
}


def detect(source: str) -> str:
    """The format of a source. A path that exists wins over a TFDS name."""
    path = files.normalize(source)
    if files.is_dir(path):
        return _of_folder(path)
    if _TFDS_NAME.fullmatch(source) and not os.path.exists(source.partition("/")[0]):
        return "tfds"
    if os.path.isfile(f"{path.removesuffix('.bin')}.idx") and suffix(path) in ("", ".bin"):
        return "tokens"  # Megatron's, which are also named by their prefix
    found = _by_suffix([path])
    if found in _SURE:
        return found
    try:
        first = find_files(path, Format(())).versions[0]
    except FileAccessError as error:
        if not _SHARD.search(str(error.path)):
            raise
        # The loader reports a missing shard, and inspect checks the others.
        return _by_suffix([str(error.path)]) or "tfrecords"
    found = _by_suffix([first.path])
    return _by_content(first) if found in ("", "tfrecords", "tokens", "text") else found


def _of_folder(folder: str) -> str:
    everything = files.walk(folder)
    listed = "\n".join(everything)
    for pattern, format in _FOLDERS.items():
        if re.search(pattern, listed, re.M):
            return format
    data = [name for name in everything if not passed_over(name)]
    data = list(filter(_SHARD.search, data)) or data
    if not data:
        raise ValueError(f"The folder {folder} holds no data. SOURCE is {HELP}.")
    found = _by_suffix(data)
    if found in _SURE:
        _refuse_other_splits(folder, data, found)
    if found == "tokens" and (arrays := [name for name in data if suffix(name) == ".npy"]):
        found, data = "", arrays
    return found or _by_content(*versions_of([files.join(folder, min(data))]))


def _refuse_other_splits(folder: str, names: list[str], format: str) -> None:
    """Raise if a split is there only in another format, and so would be passed over."""
    named = {(m[0].lower(), _by_suffix([m.string])) for m in map(SPLIT.search, names) if m}
    for split, other in sorted(named):
        if other in _SURE and (split, format) not in named:
            raise ValueError(
                f"{folder} holds {format} files, but its {split} split is {other}. Store them in "
                "one format, pass a file or a quoted glob, or choose with --format."
            )


def _by_suffix(paths: list[str]) -> str:
    suffixes = [*map(suffix, paths)]

    def count(format: str) -> int:
        module = sys.modules[getattr(jd, LOADERS[format]).__module__]
        return sum(map(suffixes.count, module.FORMAT.suffixes))

    found = next(filter(count, _FILE_FORMATS), "")
    # Covers, thumbnails and tables of labels lie beside other files with a row each.
    return (
        max(found, "videos", "audio", "numpy", key=count) if found in ("images", "csv") else found
    )


def _by_content(version: FileVersion) -> str:
    head = b""
    with suppress(StreamError):  # the loader says where it breaks off
        head = plain_file(version, compression).read(1024)
    found = next(what for start, what in _CONTENTS.items() if re.match(start, head))
    if found not in LOADERS:
        raise ValueError(f"{version.path} seems to be {found}. --format overrides this guess.")
    return found
