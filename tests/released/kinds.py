"""One stream of every kind of dataset, made with the public API of release 0.1.0 alone.

`python -m tests.released.kinds`, run on that release, wrote fixtures/v1/streams.json and
fixtures/v1/kept. They stand for what users stored. Never write them anew: a later format gets a
folder of its own.
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import jaxdata as jd

V1 = Path(__file__).parents[1] / "fixtures" / "v1"
FILES = V1 / "files"
FAR = 10**7


class Squares:
    spec = {"square": jd.Field((), np.int64)}

    def __len__(self):
        return 40

    def read(self, indices, fields):
        return {"square": indices**2}


def sentences():
    for i in range(11):
        yield {"tokens": np.arange(i % 4, dtype=np.int32), "points": np.full((i, 2), i / 4)}


def with_noise(example, rng):
    return {**example, "noise": rng.random()}


def datasets(kept):
    """`kept` is the folder of the caches that have a path."""
    shapes = jd.from_tfds_dir(FILES / "shapes" / "1.0.0")
    numbers = jd.from_arrays({"id": np.arange(5000), "label": np.arange(5000) % 4})
    ragged = jd.from_arrays({"tokens": [np.arange(i % 6) for i in range(17)]})
    generated = jd.from_generator(sentences)
    return {
        "arrays": numbers,
        "slice": numbers[4000:10:-3],
        "where": numbers.where(label=[0, 3]).select("id"),
        "split": numbers.split([0.2, 0.8], seed=4, stratify="label")[0],
        "source": jd.Dataset(Squares()),
        "tfds": shapes,
        "tfds splits": jd.from_tfds_dir(FILES / "shapes" / "1.0.0", split="train[:50%]+test"),
        "tfds resized": jd.from_tfds_dir(FILES / "shapes" / "1.0.0", image_size=3, cache=False),
        "records": jd.from_tfrecords(V1 / "records").select("label"),
        "foreign records": jd.from_tfrecords(f"{FILES}/shapes/1.0.0/*-train.*"),
        "images": jd.from_images(FILES / "photos", image_size=4),
        "labelled images": jd.from_images(FILES / "photos", labels=FILES / "ages.csv")[::2].select(
            "label", "file"
        ),
        "csv": jd.from_csv(FILES / "plants.csv", label="kind"),
        "generator": generated,
        "kept generator": jd.from_generator(sentences, path=kept),
        "map": shapes.map(lambda example: {"sum": example["image"].sum(dtype=np.int64)}),
        "pad": ragged.pad({"tokens": 4}, truncate=True),
        "cache": shapes[::2].cache(),
        "kept cache": ragged.map(lambda example: {"tokens": example["tokens"] + 1}).cache(kept),
    }


def streams(kept):
    found = datasets(kept)
    numbers, shapes = found["arrays"], found["tfds"]
    crop = jd.images.random_resized_crop(4, flip=True)
    return {name: dataset.stream(6, seed=2) for name, dataset in found.items()} | {
        "in order": numbers.stream(6, shuffle=False),
        "blocks": shapes.stream(6, shuffle=jd.Blocks(2, 3)),
        "transform": numbers.stream(6, seed=1, transform=with_noise),
        "crop": jd.from_images(FILES / "photos").stream(6, transform=crop),
        "mix": jd.mix(numbers.groups("label"), 6, weights=[1, 2, 3, 4]),
        "mix per batch": jd.mix([found["tfds splits"], shapes[3:]], 6, per="batch"),
    }


def digest(batch):
    state = hashlib.sha256()
    for name, column in sorted(batch.items()):
        values = [np.asarray(value) for value in column]
        state.update(repr((name, column.dtype.str)).encode())
        state.update(repr([(v.dtype.str, v.shape, v.tolist()) for v in values]).encode())
    return state.hexdigest()[:16]


def record(stream):
    next(stream)
    state = stream.get_state()
    return {"state": state, "next": digest(next(stream)), "far": digest(stream.at(FAR))}


def write(streams, fixtures):
    with tempfile.TemporaryDirectory() as folder:
        saved = {name: record(stream) for name, stream in streams(folder).items()}
        for lock in Path(folder).glob("*.lock"):
            lock.unlink()
        shutil.copytree(folder, fixtures / "kept")
    (fixtures / "streams.json").write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    write(streams, V1)
