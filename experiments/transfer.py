"""Transfer learning: a new head on a pretrained ResNet-18, for an image folder with labels.csv.

    pip install huggingface-hub safetensors
    python experiments/transfer.py --folder photos

Without --folder it writes such a folder from the pictures of --stand-in.
"""

import argparse
import math
import tempfile
from pathlib import Path

import optax
from flax import nnx
from PIL import Image

import jaxdata as jd
from jaxdata import models
from jaxdata import preprocess as pp


def write_folder(dataset: jd.Dataset, folder: str) -> str:
    """Save each picture as a PNG, beside a labels.csv."""
    lines = ["file,label"]
    for i, example in enumerate(dataset):
        Image.fromarray(example["image"].squeeze()).save(f"{folder}/{i:05}.png")
        lines.append(f"{i:05}.png,{dataset.spec['label'].names[example['label']]}")
    Path(folder, "labels.csv").write_text("\n".join(lines))
    return folder


def run(args: argparse.Namespace, folder: str) -> dict[str, float]:
    """Train the head on 70% of the folder, watch 10%, and test on 20%."""
    pictures = jd.from_images(folder, image_size=(args.size, args.size))
    if "label" not in pictures.spec:
        raise SystemExit(f"{folder} needs a labels.csv, or a subfolder for each class.")
    train, validation, test = pictures.split([0.7, 0.1, 0.2], seed=args.seed, stratify="label")
    prepare = pp.chain(
        pp.preprocess_batch, pp.standardize(models.ResNet18.MEAN, models.ResNet18.STD)
    )
    model = models.ResNet18.pretrained(
        args.weights, classes=pictures.spec["label"].num_classes, rngs=nnx.Rngs(args.seed)
    )
    steps = math.ceil(args.epochs * len(train) / args.batch_size)
    rate = optax.piecewise_constant_schedule(
        args.learning_rate, {steps // 2: 0.3, steps * 3 // 4: 0.3}
    )
    # fit also keeps the batch statistics of the layers that it doesn't train.
    head_only = nnx.Optimizer(
        model, optax.adam(rate), wrt=nnx.All(nnx.Param, nnx.PathContains("head"))
    )
    stream = train.stream(args.batch_size, seed=args.seed)
    jd.fit(model, head_only, stream, steps=steps, preprocess=prepare, validation=validation)
    scores = jd.evaluate(model, test, preprocess=prepare)
    print(f"test accuracy {scores['accuracy']:.4f} on {len(test)} images")
    return scores


def main(argv: list[str] | None = None) -> dict[str, float]:
    """Train, and return the test loss and accuracy."""
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--folder", help="images and a labels.csv")
    parser.add_argument("--stand-in", default="fashion_mnist", help="a TFDS dataset")
    parser.add_argument("--images", type=int, default=2000, help="how many to take from it")
    parser.add_argument("--weights", default="timm/resnet18.a1_in1k", help="a name or a file")
    parser.add_argument("--size", type=int, default=60, help="of the square pictures")
    parser.add_argument("--epochs", type=int, default=4, help="passes over the data")
    parser.add_argument("--batch-size", type=int, default=32, help="rows per step")
    parser.add_argument("--learning-rate", type=float, default=1e-2, help="at its peak")
    parser.add_argument("--seed", type=int, default=0, help="of weights and order")
    parser.add_argument("--quick", action="store_true", help="300 of the 8x8 digits")
    if parser.parse_args(argv).quick:
        parser.set_defaults(stand_in="digits", images=300, size=32, epochs=2)
    args = parser.parse_args(argv)
    if args.folder:
        return run(args, args.folder)
    with tempfile.TemporaryDirectory() as folder:
        return run(args, write_folder(jd.load(args.stand_in)[: args.images], folder))


if __name__ == "__main__":
    main()
