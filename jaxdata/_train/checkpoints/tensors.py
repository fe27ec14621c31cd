"""Safetensors files: one, or a folder of shards as Hugging Face publishes them."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jaxdata._core.errors import DataError
from jaxdata._device.placement import Placement
from jaxdata._train.checkpoints import folders

SUFFIX, _CLASSES = ".safetensors", "jaxdata.classes"


def find(source: Any) -> list[Path]:
    """The file that is named, or a folder's files or index. None in a folder of checkpoints."""
    path = Path(str(source)).expanduser()
    if source and path.is_dir() and not folders.complete_steps(path):
        for pattern in (f"model{SUFFIX}", f"*{SUFFIX}.index.json", f"[!.]*{SUFFIX}"):
            if found := sorted(path.glob(pattern)):
                return found
    return [path] if path.is_file() else []


def read(files: Iterable[Path], names: dict) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor in turn, with its name. The files' class names are put in `names`."""
    for path in files:
        try:
            if path.suffix == ".json":
                shards = set(json.loads(path.read_text())["weight_map"].values())
                yield from read(map(path.parent.joinpath, sorted(shards)), names)
                continue
            # The pages of a memory map would stay resident, beside the arrays made from them.
            with safetensors.safe_open(path, "numpy", backend="pread") as file:
                names |= json.loads((file.metadata() or {}).get(_CLASSES, "{}"))
                for name in file.offset_keys():
                    yield name, file.get_tensor(name)
        # An AttributeError is for a dtype that NumPy lacks, such as float8.
        except (safetensors.SafetensorError, AttributeError, KeyError, ValueError) as error:
            raise DataError(
                f"{path}: not a safetensors file that can be read ({error}). If it is damaged, "
                "write or download it again.",
                path=str(path),
            ) from error


def write(target: Any, pairs: list[tuple[str, np.ndarray]], names: dict, hosts: Placement) -> None:
    """Write one file, on the first host. It takes the place of an old one only once it is whole."""
    # The library writes an array's memory as it lies.
    arrays = {name: np.asarray(array, order="C") for name, array in pairs}
    if len(arrays) < len(pairs):
        raise ValueError("rename gave two arrays the same name.")
    if folders.is_remote(target):
        raise ValueError(f"Safetensors are written to a local disk, not to {target}.")
    if hosts.is_main:
        path = Path(target).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        # transformers 4 asks for this `format`.
        safetensors.numpy.save_file(arrays, path, {"format": "pt", _CLASSES: json.dumps(names)})
        path.chmod(path.parent.stat().st_mode & 0o666)  # it began as a private temporary file
    hosts.any_host(False)  # all wait for the file
