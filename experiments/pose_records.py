"""Pose regression from TFRecords that this script writes: image, box, pitch, yaw and roll.

    python experiments/pose_records.py

The pictures are drawn: a cube with coloured faces, somewhere on a noisy background.
"""

import argparse
import itertools
import tempfile
from collections.abc import Iterator

import numpy as np
import optax
from flax import nnx
from PIL import Image, ImageDraw
from scipy.spatial.transform import Rotation

import jaxdata as jd
from jaxdata import images, losses, models
from jaxdata import preprocess as pp

ANGLES = ("pitch", "yaw", "roll")
SIDE, CROP, LIMIT = 64, 24, 40.0
COLOURS = ("red", "cyan", "lime", "magenta", "blue", "yellow")
CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))
shrink = images.resize(CROP, antialias=True)


def draw_cubes(count: int, seed: int) -> Iterator[dict]:
    """Examples with angles in degrees, and a box of ymin, xmin, ymax, xmax from 0 to 1."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        angles = rng.uniform(-LIMIT, LIMIT, 3).astype(np.float32)
        turned = Rotation.from_euler("xyz", angles, degrees=True).apply(CORNERS)
        points = turned[:, :2] * rng.uniform(8, 12) + rng.uniform(22, SIDE - 22, 2)
        picture = Image.fromarray(rng.integers(0, 90, (SIDE, SIDE, 3), np.uint8))
        for (axis, sign), colour in zip(itertools.product(range(3), (-1, 1)), COLOURS, strict=True):
            face = np.flatnonzero(CORNERS[:, axis] == sign)[[0, 1, 3, 2]]
            if turned[face, 2].mean() > 0:
                ImageDraw.Draw(picture).polygon(points[face].ravel().tolist(), colour)
        box = np.float32([*points.min(0)[::-1], *points.max(0)[::-1]]) / SIDE
        yield {"image": np.asarray(picture), "box": box, **dict(zip(ANGLES, angles, strict=True))}


def crop_to_box(example: dict) -> dict:
    """Keep what is inside the box, at one size."""
    top, left, bottom, right = np.round(example["box"] * SIDE).astype(int)
    return shrink({**example, "image": example["image"][top:bottom, left:right]})


def main(argv: list[str] | None = None) -> dict[str, float]:
    """Train, and return the test set's mean absolute error in degrees."""
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--examples", type=int, default=5000, help="pictures to draw")
    parser.add_argument("--steps", type=int, default=1500, help="to train for")
    parser.add_argument("--seed", type=int, default=0, help="of weights and order")
    parser.add_argument("--quick", action="store_true", help="400 pictures and 100 steps")
    if parser.parse_args(argv).quick:
        parser.set_defaults(examples=400, steps=100)
    args = parser.parse_args(argv)

    with tempfile.TemporaryDirectory() as folder:
        drawn = jd.from_generator(draw_cubes(args.examples, args.seed))
        records = jd.from_tfrecords(jd.write_tfrecords(drawn, f"{folder}/pose", shards=4))
        train, test = records.map(crop_to_box).cache().split([0.8, 0.2], seed=args.seed)

        prepare = pp.chain(
            pp.preprocess_batch, pp.stack(ANGLES, into="y"), pp.rescale(1 / LIMIT, field="y")
        )
        model = models.CNN((CROP, CROP, 3), 3, channels=(16, 32), rngs=nnx.Rngs(args.seed))
        optimizer = optax.adam(optax.cosine_decay_schedule(2e-3, args.steps))
        objective = {"preprocess": prepare, "loss": losses.squared_error}
        jd.fit(model, optimizer, train.stream(32, seed=args.seed), steps=args.steps, **objective)
        degrees = jd.evaluate(model, test, **objective)["absolute_error"] * LIMIT
    print(f"mean absolute error {degrees:.2f} degrees; always answering 0 gives {LIMIT / 2:.0f}")
    return {"degrees": degrees}


if __name__ == "__main__":
    main()
