"""ImageNet-style TFRecords: JPEGs of any size, in separate train and validation shards.

    python experiments/imagenet_records.py --folder /data/imagenet --classes 1000 --size 224 \\
        --model resnet18 --min-area 0.08 --flip

Without --folder it writes such shards from the pictures of --stand-in.
"""

import argparse
import io
import tempfile
from collections.abc import Iterator

import numpy as np
import optax
from flax import nnx
from PIL import Image

import jaxdata as jd
from jaxdata import images, models
from jaxdata import preprocess as pp

IMAGE, LABEL = "image/encoded", "image/class/label"
SPEC = {IMAGE: jd.Field((None, None, 3), np.uint8, kind="image"), LABEL: jd.Field((), np.int64)}


def as_imagenet(dataset: jd.Dataset) -> Iterator[dict]:
    """Each picture as a JPEG of a random size, with its label counted from 1."""
    rng = np.random.default_rng(0)
    for example in dataset:
        picture, jpeg = Image.fromarray(example["image"].squeeze()), io.BytesIO()
        picture.resize(rng.integers(40, 48, 2).tolist()).save(jpeg, "JPEG", quality=90)
        yield {IMAGE: jpeg.getvalue(), LABEL: example["label"] + 1}


def run(args: argparse.Namespace, folder: str) -> dict[str, float]:
    """Train on the folder's train shards and score its validation shards."""
    train = jd.from_tfrecords(f"{folder}/train*", spec=SPEC)
    validation = jd.from_tfrecords(f"{folder}/validation*", spec=SPEC)
    # A label that became -1 would mean "no label", and its class would drop out of the score.
    if (least := validation.column(LABEL).min()) < args.first_label:
        raise SystemExit(f"The labels in {folder} start at {least}. Pass --first-label {least}.")

    def labels_from_zero(batch: dict, key: object = None) -> dict:
        return {**batch, "y": batch["y"] - args.first_label}

    centre = images.center_crop(args.size, resize=args.size * 8 // 7, field=IMAGE)
    crop = images.random_resized_crop(
        args.size, scale=(args.min_area, 1), flip=args.flip, field=IMAGE
    )
    prepare = pp.chain(pp.rename({IMAGE: "X", LABEL: "y"}), labels_from_zero, pp.rescale())
    shape, rngs = (args.size, args.size, 3), nnx.Rngs(args.seed)
    if args.model == "cnn":
        model = models.CNN(shape, args.classes, channels=(16, 32), batch_norm=True, rngs=rngs)
    else:
        model = models.ResNet18(args.classes, rngs=rngs)
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, args.steps))
    with train.stream(args.batch_size, seed=args.seed, transform=crop) as stream:
        jd.fit(model, optimizer, stream, steps=args.steps, preprocess=prepare)
    scores = jd.evaluate(model, validation.map(centre), preprocess=prepare)
    print(f"validation accuracy {scores['accuracy']:.4f}")
    return scores


def main(argv: list[str] | None = None) -> dict[str, float]:
    """Train, and return the validation loss and accuracy."""
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--folder", help="holds the shards train* and validation*")
    parser.add_argument("--stand-in", default="fashion_mnist", help="a TFDS dataset")
    parser.add_argument("--classes", type=int, default=10, help="how many")
    parser.add_argument("--first-label", type=int, default=1, help="ImageNet leaves 0 unused")
    parser.add_argument(
        "--model", choices=["cnn", "resnet18"], default="cnn", help="from random weights"
    )
    parser.add_argument("--size", type=int, default=28, help="of the square pictures")
    parser.add_argument("--min-area", type=float, default=0.6, help="of a random crop")
    parser.add_argument("--flip", action="store_true", help="mirror half of the crops")
    parser.add_argument("--steps", type=int, default=2000, help="to train for")
    parser.add_argument("--batch-size", type=int, default=32, help="rows per step")
    parser.add_argument("--seed", type=int, default=0, help="of weights and order")
    parser.add_argument("--quick", action="store_true", help="a few seconds on the 8x8 digits")
    if parser.parse_args(argv).quick:
        parser.set_defaults(stand_in="digits", size=14, steps=100)
    args = parser.parse_args(argv)
    if args.folder:
        return run(args, args.folder)

    with tempfile.TemporaryDirectory() as folder:
        for split, name, shards in (("train", "train", 8), ("test", "validation", 2)):
            rows = jd.from_generator(as_imagenet(jd.load(args.stand_in, split=split)))
            jd.write_tfrecords(rows, f"{folder}/{name}", shards=shards)
        return run(args, folder)


if __name__ == "__main__":
    main()
