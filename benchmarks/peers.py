"""Grain, PyTorch's DataLoader and plain NumPy. For JPEGs they get the codecs that jaxdata uses."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

CORES = os.cpu_count() or 1


def fashion_arrays(data: Path) -> tuple[np.ndarray, np.ndarray]:
    """The decoded images and labels."""
    with np.load(data / "train.npz") as arrays:
        return arrays["image"], arrays["label"]


def numpy_limit(data: Path, batch: int = 128) -> Iterator[Any]:
    """`take` on decoded columns, with a fresh permutation each epoch."""
    images, labels = fashion_arrays(data)
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(len(labels))
        for rows in order[: len(order) // batch * batch].reshape(-1, batch):
            yield {"image": images.take(rows, 0), "label": labels.take(rows)}


def grain_batches(source: Any, decode: Any, threads: int, workers: int) -> Iterable[Any]:
    """Endless shuffled batches of 128."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    dataset = grain.MapDataset.source(source).shuffle(0).repeat()
    dataset = (dataset if decode is None else dataset.map(decode)).batch(128)
    batches = dataset.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=2 * threads))
    return batches.mp_prefetch(grain.MultiprocessingOptions(workers)) if workers else batches


def grain_memory(data: Path) -> Iterable[Any]:
    """A list in memory, with no read threads, as Grain advises for it."""
    rows = [
        {"image": image, "label": label} for image, label in zip(*fashion_arrays(data), strict=True)
    ]
    return grain_batches(rows, None, 0, 0)


def grain_records(data: Path) -> Iterable[Any]:
    """ArrayRecord decoded by TFDS, in one process per core."""
    import grain
    import tensorflow_datasets as tfds

    features = tfds.builder_from_directory((data / "tfds_dir").read_text()).info.features
    source = grain.sources.ArrayRecordDataSource(str(data / "train.array_record"))
    return grain_batches(source, features.deserialize_example_np, 0, CORES)


def _decode_jpeg(record: bytes) -> dict[str, Any]:
    import cv2
    import simplejpeg
    from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

    cv2.setNumThreads(0)
    found = Example.FromString(record).features.feature
    image = simplejpeg.decode_jpeg(found["image"].bytes_list.value[0], fastdct=True)
    return {"image": cv2.resize(image, (224, 224)), "label": found["label"].int64_list.value[0]}


def grain_jpeg(data: Path) -> Iterable[Any]:
    """JPEGs in ArrayRecord, in one process per core."""
    import grain

    source = grain.sources.ArrayRecordDataSource(str(data / "jpeg.array_record"))
    return grain_batches(source, _decode_jpeg, 0, CORES)


def torch_fashion(data: Path) -> Iterator[Any]:
    """Fashion-MNIST from tensors."""
    return torch_batches(*fashion_arrays(data))


def torch_batches(images: np.ndarray, labels: np.ndarray) -> Iterator[Any]:
    """Tensors in memory, indexed a batch at a time."""
    import torch
    from torch.utils import data as td

    dataset = td.TensorDataset(*map(torch.from_numpy, (images, labels)))
    sampler = td.BatchSampler(td.RandomSampler(dataset), 128, drop_last=True)
    loader = td.DataLoader(dataset, sampler=sampler, batch_size=None)
    for image, label in itertools.chain.from_iterable(itertools.repeat(loader)):
        yield {"image": image.numpy(), "label": label.numpy()}


class _Jpegs:
    def __init__(self, path: Path) -> None:
        from array_record.python.array_record_module import ArrayRecordReader

        self._records = ArrayRecordReader(str(path)).read_all()

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return _decode_jpeg(self._records[index])


def torch_jpeg(data: Path) -> Iterable[Any]:
    """JPEGs already in memory, in one worker per core, with no pause between epochs."""
    from torch.utils import data as td

    dataset: Any = _Jpegs(data / "jpeg.array_record")
    sampler = td.RandomSampler(dataset, num_samples=10**9)
    return td.DataLoader(dataset, 128, sampler=sampler, num_workers=CORES)
