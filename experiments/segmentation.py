"""A small U-Net on a folder of images and masks, validated by mean IoU.

python experiments/segmentation.py
python experiments/segmentation.py --images JPEGImages --masks SegmentationClass --classes 21

Without folders it draws discs, squares and triangles, and saves their masks as Pascal VOC does:
palette PNGs with 255 on the outlines, which count for neither the loss nor the score.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from PIL import Image, ImageDraw

import jaxdata as jd
from jaxdata import preprocess as pp

VOID = 255


def draw_shapes(folder: Path, count: int, side: int, seed: int) -> None:
    """Shapes of any colour on a noisy ground, so that only its form tells a shape's class."""
    rng = np.random.default_rng(seed)
    for name in ("images", "masks"):
        (folder / name).mkdir()
    for i in range(count):
        image = Image.new("RGB", (side, side), tuple(rng.integers(0, 90, 3).tolist()))
        mask = Image.new("P", image.size)
        mask.putpalette(rng.bytes(768))
        for kind in rng.integers(1, 4, 2).tolist():
            circle = (*rng.uniform(6, side - 6, 2), rng.uniform(6, 10))
            colour = tuple(rng.integers(120, 256, 3).tolist())
            corners = {1: 32, 2: 4, 3: 3}[kind]
            ImageDraw.Draw(image).regular_polygon(circle, corners, fill=colour)
            ImageDraw.Draw(mask).regular_polygon(circle, corners, fill=kind, outline=VOID)
        pixels = (np.asarray(image) + rng.normal(0, 10, (side, side, 3))).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / "images" / f"{i}.jpg", quality=95)
        mask.save(folder / "masks" / f"{i}.png")


class UNet(nnx.Module):
    """Halves the picture for each width, then doubles it back beside what it had at each size."""

    def __init__(
        self, classes: int, widths: tuple[int, ...] = (12, 24, 48), *, rngs: nnx.Rngs
    ) -> None:
        def block(before: int, after: int, stride: int = 1) -> nnx.Module:
            conv = nnx.Conv(before, after, (3, 3), stride, use_bias=False, rngs=rngs)
            return nnx.Sequential(conv, nnx.BatchNorm(after, momentum=0.9, rngs=rngs), nnx.relu)

        steps = list(zip((3, *widths), widths, strict=False))
        self.down = nnx.List([nnx.Sequential(block(a, b, 2), block(b, b)) for a, b in steps])
        self.up = nnx.List([block(a + b, max(a, widths[0])) for a, b in reversed(steps)])
        self.head = nnx.Linear(widths[0], classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Logits for each pixel."""
        skips = []
        for block in self.down:
            skips.append(x)
            x = block(x)
        for block in self.up:
            x = block(jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skips.pop()], -1))
        return self.head(x)


def prepare(batch: dict, key: jax.Array | None = None) -> dict:
    """`X` from the image, and `y` from the mask."""
    return pp.preprocess_batch(batch, key) | {"y": batch["mask"][..., 0]}


def best_classes(model: nnx.Module, batch: dict) -> jax.Array:
    """A byte for each pixel, so that all predictions fit in memory."""
    return model(batch["X"]).argmax(-1).astype(jnp.uint8)


def mean_iou(truth: np.ndarray, predicted: np.ndarray) -> float:
    """Intersection over union of each class that occurs, over all pixels at once, averaged."""
    truth, predicted = truth[truth != VOID], predicted[truth != VOID]
    pairs = [(truth == each, predicted == each) for each in np.union1d(truth, predicted)]
    return float(np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs]))


def train(args: argparse.Namespace, images: Path, masks: Path) -> dict[str, float]:
    """Fit on nine tenths of the pictures, and score the rest."""
    side = args.side + args.side // 4
    data = jd.from_images(images, masks=masks, labels=False, image_size=side)
    data = data.select("image", "mask")
    held_out = np.arange(len(data)) % 10 == 0
    validation = data[held_out].map(jd.images.center_crop(args.side))
    truth = validation.column("mask")[..., 0]

    def score(model: nnx.Module) -> dict[str, float]:
        predicted = jd.predict(
            model, validation, preprocess=prepare, fn=best_classes, batch_size=32
        )
        return {"miou": mean_iou(truth, predicted)}

    crop = jd.images.random_crop(args.side, flip=True)  # the mask follows by itself
    result = jd.fit(
        UNet(args.classes, rngs=nnx.Rngs(args.seed)),
        optax.adam(optax.cosine_decay_schedule(1e-2, args.steps)),
        data[~held_out].stream(16, seed=args.seed, transform=crop),
        steps=args.steps,
        preprocess=prepare,
        loss=functools.partial(jd.losses.cross_entropy, ignore=VOID),
        validation={"val": score},
        eval_every=args.steps // 4,
    )
    miou, baseline = result.history[-1]["val_miou"], mean_iou(truth, np.zeros_like(truth))
    print(f"mean IoU {miou:.3f}; calling everything background gives {baseline:.3f}")
    return {"miou": miou, "baseline": baseline}


def main(argv: list[str] | None = None) -> dict[str, float]:
    """Return the validation set's mean IoU, and that of predicting only background."""
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--images", type=Path, help="a folder or glob of pictures")
    parser.add_argument("--masks", type=Path, help="a folder with a mask for each")
    parser.add_argument("--classes", type=int, default=4, help="the background among them")
    parser.add_argument("--side", type=int, default=32, help="of a crop; a multiple of 8")
    parser.add_argument("--count", type=int, default=2000, help="pictures to draw")
    parser.add_argument("--steps", type=int, default=800, help="to train for")
    parser.add_argument("--seed", type=int, default=0, help="of pictures, weights and order")
    parser.add_argument("--quick", action="store_true", help="a few seconds on fewer pictures")
    if parser.parse_args(argv).quick:
        parser.set_defaults(count=200, steps=60)
    args = parser.parse_args(argv)
    if bool(args.images) != bool(args.masks):
        parser.error("--images and --masks go together")
    if args.images:
        return train(args, args.images, args.masks)
    with tempfile.TemporaryDirectory() as folder:
        draw_shapes(Path(folder), args.count, args.side + args.side // 4, args.seed)
        return train(args, Path(folder, "images"), Path(folder, "masks"))


if __name__ == "__main__":
    main()
