"""Prepared TFDS datasets on disk: finding one, and what its metadata says."""

import fnmatch
import json
import re
from typing import Any

from jaxdata._core.dataset import Info
from jaxdata._core.errors import DataError, Location, listing
from jaxdata._io import files
from jaxdata._io.access import parsing
from jaxdata._io.names import by_number
from jaxdata._sources.records.containers import Records, open_records
from jaxdata._sources.tfds.features import TfdsFeatures

INFO = "dataset_info.json"
_PREFERRED = ("tfrecord", "array_record")
CONTAINERS = (*_PREFERRED, "parquet")
AGAIN = "Delete the folder and load the dataset again, or copy it anew."

_VERSION = re.compile(r"(0|[1-9]\d*)(\.(0|[1-9]\d*)){2}")
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_FRAME_BYTES = 16


class SplitInfo:
    """One split's entry in dataset_info.json."""

    def __init__(self, entry: dict[str, Any]) -> None:
        self.lengths = [int(length) for length in entry.get("shardLengths", ())]
        self.payload_bytes = int(entry.get("numBytes", 0))
        self.template = entry.get("filepathTemplate") or _TEMPLATE
        if min(self.lengths, default=0) < 0:
            raise ValueError("it lists a shard of negative length")


def _children(folder: str) -> list[str]:
    try:
        return files.list_dir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def if_finished(folder: str) -> str | None:
    """The folder of a version, if it has the file that TFDS writes last."""
    return folder if files.exists(files.join(folder, INFO)) else None


def find(folder: str, config: str | None, version: str | None) -> str | None:
    """In the folder of a dataset, that of the highest prepared version that matches, if any."""
    defaults = files.join(folder, ".config", "metadata.json")
    configs = [config]
    if config is None and files.exists(defaults):
        with parsing(Location.of(defaults)):
            configs.insert(0, json.loads(files.read_bytes(defaults)).get("default_config_name"))
    for chosen in configs:
        parent = files.join(folder, chosen) if chosen else folder
        names = fnmatch.filter(_children(parent), version or "*")
        for name in sorted(filter(_VERSION.fullmatch, names), key=by_number, reverse=True):
            if found := if_finished(files.join(parent, name)):
                return found
    return None


def dataset_names(root: str) -> list[str]:
    """The datasets that have a folder in a data directory."""
    return [name for name in _children(root) if name != "downloads" and "." not in name]


def variants(folder: str) -> list[str]:
    """The prepared `version` and `config/version` folders of one dataset."""
    found = files.glob(folder, f"*.*.*/{INFO}") + files.glob(folder, f"*/*.*.*/{INFO}")
    return sorted(name.removesuffix(f"/{INFO}") for name in found)


class Prepared:
    """The metadata in the folder of one version of a dataset."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._present = set(_children(folder))
        if INFO not in self._present:
            below = [files.join(folder, variant) for variant in variants(folder)]
            hint = f"Did you mean {listing(below)}?" if below else "It ends like 'mnist/3.0.1'."
            raise FileNotFoundError(
                f"There is no {INFO} in {folder}. Name the folder of one prepared version. {hint}"
            )
        path = self.info_path = files.join(folder, INFO)
        with parsing(Location.of(path)):
            info = json.loads(files.read_bytes(path))
            self._read_info(info)
        if "isBlocked" in info:
            raise DataError(f"{path} marks this version as blocked: {info['isBlocked']}", path=path)
        if "features.json" in self._present:
            path = files.join(folder, "features.json")
        elif "features" not in info:
            raise DataError(
                f"{folder} has no features.json: it is incomplete, or from TFDS 3.2.1 or earlier. "
                "Prepare it again, or read its shards with jaxdata.from_tfrecords.",
                path=folder,
            )
        with parsing(Location.of(path)):
            root = info["features"] if path.endswith(INFO) else json.loads(files.read_bytes(path))
            self.features = TfdsFeatures(root, self._class_names)

    def _read_info(self, info: dict[str, Any]) -> None:
        self.name: str = info["name"]
        formats = [info.get("fileFormat") or "tfrecord", *info.get("alternativeFileFormats", ())]
        self.container: str = next((f for f in formats if f in _PREFERRED), formats[0])
        self._is_written_as_tfrecord = formats[0] == "tfrecord"
        self.splits = {split["name"]: SplitInfo(split) for split in info["splits"]}
        self.info = Info(
            name="/".join(filter(None, [self.name, info.get("configName")])),
            version=info.get("version", ""),
            description=info.get("description", ""),
            citation=info.get("citation", ""),
            homepage=next(iter(info.get("location", {}).get("urls", ())), ""),
            supervised_keys=_supervised_keys(info.get("supervisedKeys", {})),
        )

    def _class_names(self, path: tuple[str, ...], count: int) -> list[str] | None:
        file = "-".join(path).replace("/", ".") + ".labels.txt"
        if file not in self._present:
            return [str(i) for i in range(count)] or None
        lines = files.read_bytes(files.join(self.folder, file)).decode().split("\n")
        names = [line.strip() for line in lines if line.strip()]
        if count and len(names) != count:
            raise ValueError(f"it declares {count} classes, but {file} lists {len(names)}")
        return names or None

    def shard_files(self, name: str) -> dict[str, int]:
        """The path and row count of each shard of a split that holds any rows."""
        split, prepared = self.splits[name], any(each.lengths for each in self.splits.values())
        if not split.lengths and (split.payload_bytes or not prepared):
            raise DataError(
                f"{self.info_path} gives no shard lengths for {name!r}, so the split has no "
                f"data. {AGAIN}",
                path=self.info_path,
            )
        count, found = f"{len(split.lengths):05}", {}
        for i, length in enumerate(split.lengths):
            index = str(i).zfill(len(count))
            with parsing(Location.of(self.info_path)):
                file = split.template.format(
                    DATASET=self.name,
                    SPLIT=name,
                    FILEFORMAT=self.container,
                    SHARD_X_OF_Y=f"{index}-of-{count}",
                    SHARD_INDEX=index,
                    NUM_SHARDS=count,
                )
            if length:
                found[files.join(self.folder, file)] = length
        return found

    def shards(self, name: str) -> Records:
        """A split's records, checked as far as the files' sizes allow."""
        counts = self.shard_files(name)
        shards = open_records([*counts], [*counts.values()], self.container)
        # Parquet's footers have their own counts.
        for (path, count), found in zip(counts.items(), shards.counts, strict=True):
            if found != count:
                raise DataError(
                    f"{path} holds {found} records, but {INFO} says {count}. Prepare the dataset "
                    "again as TFRecord or ArrayRecord; TFDS's Parquet writer can lose rows.",
                    path=path,
                )
        payload = sum(version.size for version in shards.versions) - _FRAME_BYTES * len(shards)
        wrong_size = self.splits[name].payload_bytes not in (0, payload)
        # numBytes may be what is wrong, so the shards decide. Remote ones would all have to be
        # downloaded; they are checked when first read.
        if wrong_size and self._is_written_as_tfrecord and not shards.remote:
            shards.read_rows(shards.edges[1:] - 1)
        return shards


def _supervised_keys(keys: dict[str, Any]) -> tuple[str, str] | None:
    """The (input, target) pair. Nested structures have no such pair."""
    items = [item.get("featureKey") for item in keys.get("tuple", {}).get("items", ())]
    first, second = items[:2] if len(items) > 1 else (keys.get("input"), keys.get("output"))
    return (first, second) if first and second else None
