"""Fashion-MNIST from Parquet, through jaxdata and through Hugging Face `datasets`; and `concat`."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxdata as jd

BATCH = 128


def write_fashion(folder: Path, _: Path) -> None:
    """Fashion-MNIST laid out as on the Hub: PNGs and class ids, in row groups of 100."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from jaxdata._core.source import ENCODED

    train = jd.load("fashion_mnist", download=False, cache=False)
    rows = train._view.read(range(len(train)), ENCODED)
    file = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    images = pa.array([{"bytes": image.data} for image in rows["image"]], file)
    label = {"_type": "ClassLabel", "names": train.spec["label"].names}
    info = {"info": {"features": {"image": {"_type": "Image"}, "label": label}}}
    metadata = {"huggingface": json.dumps(info)}
    table = pa.table({"image": images, "label": rows["label"]}, metadata=metadata)
    pq.write_table(table, folder / "train.parquet", row_group_size=100)


def parquet(data: Path) -> Iterable[Any]:
    """Shuffled, with default settings."""
    return jd.from_parquet(data / "train.parquet").stream(BATCH)


def concatenated(_: Path) -> Iterable[Any]:
    """Fashion-MNIST's two splits, each from its own cache."""
    splits = jd.load("fashion_mnist", split=["train", "test"], download=False)
    return jd.concat(splits).stream(BATCH)


def _load(data: Path) -> Any:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(data / "home"))
    import datasets

    return datasets.Dataset.from_parquet(str(data / "train.parquet"), keep_in_memory=True)


def _epochs(dataset: Any) -> Iterator[Any]:
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(len(dataset))
        for start in range(0, len(order) - BATCH + 1, BATCH):
            yield dataset[order[start : start + BATCH]]


def hugging_face(data: Path) -> Iterable[Any]:
    """The file as it is, in memory, as shuffled NumPy batches."""
    return _epochs(_load(data).with_format("numpy"))


def hugging_face_decoded(data: Path) -> Iterator[Any]:
    """Pixels decoded once by `map` into flat lists of fixed length, which is its quickest form."""
    dataset = _load(data)
    import datasets

    pixels = datasets.List(datasets.Value("uint8"), length=28 * 28)
    decoded = dataset.map(
        lambda batch: {"image": [np.asarray(image).ravel() for image in batch["image"]]},
        batched=True,
        features=datasets.Features({**dataset.features, "image": pixels}),
        cache_file_name=str(data / "decoded.arrow"),
    )
    in_memory = datasets.Dataset(decoded.data.table.combine_chunks())
    for batch in _epochs(in_memory.with_format("numpy", dtype=np.uint8)):
        yield batch | {"image": batch["image"].reshape(-1, 28, 28, 1)}
