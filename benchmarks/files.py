"""Tar shards and JSON Lines: the files, and jaxdata's and its peers' pipelines over them."""

import io
import json
import os
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

_SHARDS = 4
_JSONL_BYTES = 200_000_000


def make_tar(folder: Path, photos: Path) -> None:
    """The JPEGs of the other works, with their classes, in tar shards."""
    import jaxdata as jd
    from benchmarks import data

    data.make(folder.parent, photos, "jpeg")
    spec = {"image": jd.Field((), bytes), "label": jd.Field((), "int64")}
    rows = list(jd.from_tfrecords(folder.parent / "jpeg" / "train-*", spec=spec, cache=False))
    for shard in range(_SHARDS):
        with tarfile.open(folder / f"train-{shard}.tar", "w") as archive:
            for i in range(shard, len(rows), _SHARDS):
                for extension, body in ("jpg", rows[i]["image"]), ("cls", b"%d" % rows[i]["label"]):
                    member = tarfile.TarInfo(f"{i:06}.{extension}")
                    member.size = len(body)
                    archive.addfile(member, io.BytesIO(body))


def make_jsonl(folder: Path, _: Path) -> None:
    """Documents of about 1 KB with an id, a label, a score and a nested source."""
    rng = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlucmfwyp"))
    words = ["".join(rng.choice(letters, n)) for n in rng.integers(1, 10, 5000)]
    vocabulary = np.array([*words, *["café", "it\u2019s", "end.\n", '"so"'] * 10], object)
    with (folder / "train.jsonl").open("wb") as file:
        count = 0
        while file.tell() < _JSONL_BYTES:
            text = " ".join(rng.choice(vocabulary, rng.integers(20, 280)))
            meta = {"source": f"site{count % 97}", "year": 1990 + count % 35}
            row = {"id": count, "text": text, "label": count % 10, "score": rng.random()}
            file.write(json.dumps(row | {"meta": meta}, ensure_ascii=False).encode() + b"\n")
            count += 1


def our_tar(data: Path) -> Iterable[Any]:
    """Globally shuffled, with nothing decoded kept."""
    import jaxdata as jd

    dataset = jd.from_webdataset(data, fields=["jpg", "cls"], image_size=224, cache=False)
    return ({"image": batch["jpg"], "label": batch["cls"]} for batch in dataset.stream(128))


def _decode(sample: dict[str, Any]) -> tuple[np.ndarray, int]:
    import cv2
    import simplejpeg

    cv2.setNumThreads(0)
    image = simplejpeg.decode_jpeg(sample["jpg"], fastdct=True)
    return cv2.resize(image, (224, 224)), int(sample["cls"])


def _resize(picture: Any) -> np.ndarray:
    return np.asarray(picture.resize((224, 224), 2))


def webdataset_tar(data: Path, pillow: bool = False) -> Iterable[Any]:
    """Two workers that shuffle encoded samples and batch, with jaxdata's codecs or with Pillow."""
    import webdataset as wds
    from torch.utils.data import DataLoader

    paths = sorted(map(str, data.glob("*.tar")))
    samples = wds.WebDataset(paths, resampled=True, shardshuffle=False).shuffle(250)
    if pillow:
        samples = samples.decode("pil").to_tuple("jpg", "cls").map_tuple(_resize, int)
    else:
        samples = samples.map(_decode)
    loader = DataLoader(samples.batched(128), batch_size=None, num_workers=2)
    return ({"image": image.numpy(), "label": label.numpy()} for image, label in loader)


def _one_pass(batches: Callable[[], Iterable[Any]]) -> dict[str, float]:
    """From opening the file to its last batch. Importing the library is not counted."""
    began = time.perf_counter()
    rows = sum(len(batch["text"]) for batch in batches())
    seconds = time.perf_counter() - began
    return {"rate": rows / seconds, "seconds": seconds}


def our_jsonl(data: Path, cache: bool | str = False) -> dict[str, float]:
    """Index the file and learn its types, then read every field in order."""
    import jaxdata._sources.text.arrow_lines  # noqa: F401
    from jaxdata import from_jsonl

    return _one_pass(lambda: from_jsonl(data / "train.jsonl", cache=cache).batches(1024))


def arrow_jsonl(data: Path, batches: bool) -> dict[str, float]:
    """To an Arrow table; with `batches`, on to the NumPy arrays and `str`s that a batch holds."""
    import pandas  # noqa: F401 (`to_numpy` would import it)
    import pyarrow.json

    def read() -> Iterable[Any]:
        table = pyarrow.json.read_json(data / "train.jsonl").flatten()
        for part in table.to_batches(1024) if batches else [table]:
            names = part.column_names
            yield {name: part[name].to_numpy(False) for name in names} if batches else part

    return _one_pass(read)


def datasets_jsonl(data: Path) -> dict[str, float]:
    """`load_dataset`, then batches of Python values, which it gives sooner than NumPy's."""
    with tempfile.TemporaryDirectory(dir=data) as home:
        os.environ.update(HF_HOME=home, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        import datasets

        datasets.disable_progress_bars()
        path = str(data / "train.jsonl")
        return _one_pass(
            lambda: datasets.load_dataset("json", data_files=path, split="train").iter(1024)
        )
