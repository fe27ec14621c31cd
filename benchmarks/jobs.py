"""The batches that the device benchmarks train on, from jaxdata and from its peers."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxdata as jd
from benchmarks import peers
from benchmarks.cases import CORES

_ROWS = 50_000


def _arrays() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (_ROWS, 32, 32, 3), np.uint8)
    return {"image": images, "label": rng.integers(0, 10, _ROWS)}


def cifar(loader: str) -> Iterable[Any]:
    """Random data in CIFAR-10's shape, from memory, in batches of 128."""
    arrays = _arrays()
    if loader == "tf.data":
        from benchmarks import tf_data

        return iter(tf_data.from_memory(arrays, 128))
    if loader == "Grain":
        rows = [{name: values[i] for name, values in arrays.items()} for i in range(_ROWS)]
        return iter(peers.grain_batches(rows, None, 0, 0))
    if loader == "PyTorch":
        return peers.torch_batches(*arrays.values())
    return jd.from_arrays(arrays).stream(128)


def crops(data: Path, batch: int = 128, **workers: int) -> jd.Stream:
    """ImageNet's training input: JPEG records, with a random resized crop and a flip."""
    crop = jd.images.random_resized_crop(224, flip=True)
    return jd.from_tfrecords(data / "train-*", cache=False).stream(batch, transform=crop, **workers)


def packed(data: Path, batch: int, length: int) -> jd.Stream:
    """Documents end to end, cut into rows, with their segments and positions."""
    return (
        jd.from_tfrecords(data / "text-*")
        .pack({"tokens": length}, method="concatenate")
        .stream(batch)
    )


class _Crops:
    """The JPEGs in memory, with jaxdata's codecs, which are faster than torchvision's."""

    def __init__(self, data: Path) -> None:
        records = jd.from_tfrecords(
            data / "train-*", spec={"image": bytes}, cache=False
        ).to_arrays()
        self.jpegs, self.labels = records["image"], records["label"]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> dict[str, Any]:
        import cv2
        import simplejpeg

        cv2.setNumThreads(0)
        image = simplejpeg.decode_jpeg(self.jpegs[row], fastdct=True)
        share, aspect, down, across, flip = np.random.random(5)
        area, aspect = image[..., 0].size * (0.08 + 0.92 * share), (4 / 3) ** (2 * aspect - 1)
        height = min(int((area / aspect) ** 0.5), image.shape[0])
        width = min(int((area * aspect) ** 0.5), image.shape[1])
        top, left = int(down * (image.shape[0] - height)), int(across * (image.shape[1] - width))
        image = cv2.resize(image[top : top + height, left : left + width], (224, 224))
        return {"image": cv2.flip(image, 1) if flip < 0.5 else image, "label": self.labels[row]}


class _Rows:
    """Rows that were packed beforehand, in memory, taken a batch at a time."""

    def __init__(self, data: Path, length: int) -> None:
        documents = jd.from_tfrecords(data / "text-*")
        self.columns = documents.pack({"tokens": length}, method="concatenate").to_arrays()

    def __len__(self) -> int:
        return len(self.columns["tokens"])

    def __getitem__(self, rows: list[int]) -> dict[str, Any]:
        return {name: column[rows] for name, column in self.columns.items()}


def _arrays_of(loader: Iterable[Any]) -> Iterator[Any]:
    return ({name: tensor.numpy() for name, tensor in batch.items()} for batch in loader)


def torch_crops(data: Path, batch: int = 128, workers: int = CORES) -> Iterator[Any]:
    """The same crops from PyTorch's loader, with no pause between epochs."""
    from torch.utils import data as td

    dataset: Any = _Crops(data)
    sampler = td.RandomSampler(dataset, num_samples=10**9)
    # A fork of JAX's threads may deadlock.
    start = {"multiprocessing_context": "spawn"} if "jax" in sys.modules else {}
    return _arrays_of(td.DataLoader(dataset, batch, sampler=sampler, num_workers=workers, **start))


def torch_packed(data: Path, batch: int, length: int) -> Iterator[Any]:
    """The same rows from PyTorch's loader, which has no packing of its own."""
    from torch.utils import data as td

    dataset: Any = _Rows(data, length)
    sampler = td.BatchSampler(td.RandomSampler(dataset, num_samples=10**9), batch, drop_last=True)
    return _arrays_of(td.DataLoader(dataset, sampler=sampler, batch_size=None))


def batches(data: Path, job: str, loader: str, small: bool) -> tuple[Iterable[Any], int]:
    """A job's batches, and the images or tokens in one. `small` ones suit a CPU."""
    ours = loader == "jaxdata"
    if job.startswith("resnet"):
        batch = 4 if small else 128
        return (crops if ours else torch_crops)(data, batch), batch
    if job == "gpt2":
        batch, length = (1, 128) if small else (8, 1024)
        return (packed if ours else torch_packed)(data, batch, length), batch * length
    return cifar(loader), 128
