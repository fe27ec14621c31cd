"""A batch-normalised CNN with augmentation, on MNIST, Fashion-MNIST or CIFAR-10.

python experiments/cnn.py fashion_mnist --tune   # compare settings on a validation split
python experiments/cnn.py fashion_mnist          # train on every row, then test once

The default has three convolutions, and trains for 15 epochs with one-pixel shifts, flips, label
smoothing and a cosine schedule. Two sizes were compared on a stratified tenth of Fashion-MNIST's
training rows, with `--tune --epochs 8`: `--channels 32 64` reached 0.9298, and the default 0.9325.
The other settings are untuned, and the test set was scored once. The dataset's README lists 0.916
for two convolutions, and 0.934 with batch normalisation.
"""

import argparse
import functools

import optax
from flax import nnx

import jaxdata as jd
from jaxdata import losses, models
from jaxdata import preprocess as pp


def main(argv: list[str] | None = None) -> dict[str, float]:
    """Train, and return the held-out loss and accuracy."""
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("dataset", nargs="?", default="fashion_mnist", help="a TFDS name")
    parser.add_argument("--epochs", type=int, default=15, help="passes over the data")
    parser.add_argument("--batch-size", type=int, default=32, help="rows per step")
    parser.add_argument("--learning-rate", type=float, default=2e-3, help="at its peak")
    parser.add_argument(
        "--channels", type=int, nargs="+", default=[32, 64, 128], help="of each stage"
    )
    parser.add_argument("--depth", type=int, default=1, help="convolutions a stage")
    parser.add_argument("--dropout", type=float, default=0.2, help="its rate")
    parser.add_argument("--shift", type=int, default=1, help="largest random shift, in pixels")
    parser.add_argument("--seed", type=int, default=0, help="of weights and order")
    parser.add_argument("--tune", action="store_true", help="score on 10%% of the training rows")
    parser.add_argument("--quick", action="store_true", help="a few seconds on the 8x8 digits")
    if parser.parse_args(argv).quick:
        parser.set_defaults(dataset="digits", epochs=3, channels=[16], shift=0)
    args = parser.parse_args(argv)

    train, held_out = jd.load(args.dataset, split=["train", "test"], fields=["image", "label"])
    if args.tune:
        train, held_out = train.split([0.9, 0.1], stratify="label")
    shape, classes = train.spec["image"].shape, train.spec["label"].num_classes

    ops = [pp.preprocess_batch, pp.random_crop(shape[:2], padding=args.shift)]
    # A mirrored shirt is a shirt, but a mirrored digit or letter is not that digit or letter.
    if train.info.name in ("fashion_mnist", "cifar10", "cifar100"):
        ops.append(pp.random_flip())
    prepare = pp.chain(*ops)

    model = models.CNN(
        shape,
        classes,
        channels=args.channels,
        depth=args.depth,
        dropout=args.dropout,
        batch_norm=True,
        rngs=nnx.Rngs(args.seed),
    )
    steps = max(1, args.epochs * len(train) // args.batch_size)
    schedule = optax.warmup_cosine_decay_schedule(0, args.learning_rate, steps // 10, steps)
    jd.fit(
        model,
        optax.adamw(schedule, weight_decay=0.05),
        train.stream(args.batch_size, seed=args.seed),
        steps=steps,
        preprocess=prepare,
        loss=functools.partial(losses.cross_entropy, label_smoothing=0.1),
        seed=args.seed,
    )
    scores = jd.evaluate(model, held_out, preprocess=prepare)
    part = "validation" if args.tune else "test"
    print(f"{args.dataset}: {part} accuracy {scores['accuracy']:.4f}")
    return scores


if __name__ == "__main__":
    main()
