"""The streams of kinds.py, and those that release 0.2.0 added, with its public API alone.

`python -m tests.released.kinds_v2`, run on that release, wrote fixtures/v2/streams.json and
fixtures/v2/kept. Never write them anew.
"""

import numpy as np

import jaxdata as jd
from tests.released import kinds

V2 = kinds.V1.with_name("v2")


def reverse(batch, rng):
    return {"id": batch["id"][::-1], "noise": rng.random(len(batch["id"]))}


def streams(kept):
    text = jd.from_arrays({"tokens": [np.arange(1, 2 + i * i % 9) for i in range(40)]})
    steps = text.explode("tokens")
    numbers = jd.from_arrays({"id": np.arange(50)})
    photos = jd.from_images(kinds.FILES / "photos", image_size=4).select("image")
    datasets = {
        "best fit": text.pack({"tokens": 8}, overflow="split", seed=1),
        "concatenated": text.pack({"tokens": 8}, "concatenate"),
        "exploded": steps,
        "windows": steps.windows({"tokens": range(-1, 2)}, edge="repeat"),
        "concat": jd.concat([numbers[::2], numbers[:7]]),
        "groups": numbers.with_columns(key=np.arange(50) // 4).split([0.5, 0.5], group="key")[0],
        "named cache": text.map(lambda e: {"tokens": -e["tokens"]}).cache(kept, version="minus"),
        # Arrays, as a cache of files is known by their modification times.
        "jpeg cache": jd.from_arrays(photos.to_arrays()).cache(kept, jpeg_quality=90),
    }
    added = {name: dataset.stream(6, seed=2) for name, dataset in datasets.items()}
    added["buckets"] = text.stream(6, buckets={"tokens": [2, 5, 9]})
    added["batch transform"] = numbers.stream(6, batch_transform=reverse)
    return kinds.streams(kept) | added


if __name__ == "__main__":
    kinds.write(streams, V2)
