"""The streams of kinds_v2.py, with release 0.3.0's states and kept entries.

`python -m tests.released.kinds_v3`, run on that release, wrote fixtures/v3/streams.json and
fixtures/v3/kept. Never write them anew.
"""

import numpy as np

import jaxdata as jd
from tests.released import kinds, kinds_v2

V3 = kinds.V1.with_name("v3")


def streams(kept):
    squares = jd.from_arrays({"image": np.arange(240, dtype=np.uint8).reshape(5, 4, 4, 3)})
    cropped = squares.map(jd.images.center_crop(2)).cache(kept)
    return kinds_v2.streams(kept) | {"cached operation": cropped.stream(6, seed=2)}


if __name__ == "__main__":
    kinds.write(streams, V3)
