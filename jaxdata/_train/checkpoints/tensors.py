"""Safetensors files: one, or a folder of shards as Hugging Face publishes them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jaxdata._core.errors import DataError
from jaxdata._device.placement import Placement
from jaxdata._train.checkpoints import folders

SUFFIX, _INDEX, _CLASSES = ".safetensors", ".safetensors.index.json", "jaxdata.classes"


def find(source: Any) -> list[Path]:
    """The files that a file, an index or a folder stands for. None, for a folder of checkpoints."""
    path = Path(str(source)).expanduser()
    if path.is_dir() and not folders.complete_steps(path):
        for pattern in (f"model{SUFFIX}", f"*{_INDEX}", f"[!.]*{SUFFIX}"):
            if found := sorted(path.glob(pattern)):
                return [file for each in found for file in find(each)]
    if not path.is_file():
        return []
    if not path.name.endswith(_INDEX):
        return [path]
    return sorted({path.parent / n for n in json.loads(path.read_text())["weight_map"].values()})


def read(files: list[Path], names: dict) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor in turn, with its name. The files' class names are put in `names`."""
    for path in files:
        try:
            # The pages of a memory map would stay resident, beside the arrays made from them.
            with safetensors.safe_open(path, "numpy", backend="pread") as file:
                names |= json.loads((file.metadata() or {}).get(_CLASSES, "{}"))
                for name in file.offset_keys():
                    yield name, file.get_tensor(name)
        except (safetensors.SafetensorError, AttributeError) as error:  # NumPy lacks the dtype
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
