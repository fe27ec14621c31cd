"""A batch-normalised CNN with augmentation, on MNIST, Fashion-MNIST or CIFAR-10.

python experiments/cnn.py fashion_mnist --tune   # compare settings on a validation split
python experiments/cnn.py fashion_mnist          # train on every row, then test once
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
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", nargs="?", default="fashion_mnist")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--channels", type=int, nargs="+", default=[32, 64, 128])
    parser.add_argument("--depth", type=int, default=1, help="convolutions a stage")
    parser.add_argument("--dropout", type=float, default=0.2)
    parser.add_argument("--shift", type=int, default=1, help="largest random shift, in pixels")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tune", action="store_true", help="score on 10%% of the training rows")
    parser.add_argument("--quick", action="store_true", help="a few seconds on the 8x8 digits")
    args = parser.parse_args(argv)
    if args.quick:
        args.dataset, args.epochs, args.channels, args.shift = "digits", 3, [16], 0

    train, held_out = jd.load(args.dataset, split=["train", "test"], fields=["image", "label"])
    if args.tune:
        train, held_out = train.split([0.9, 0.1], stratify="label")
    shape, classes = train.spec["image"].shape, train.spec["label"].num_classes

    ops = [pp.preprocess_batch, pp.random_crop(shape[:2], padding=args.shift)]
    if args.dataset not in ("mnist", "digits"):  # A mirrored digit is not that digit.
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
    steps = args.epochs * len(train) // args.batch_size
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
    print(f"{'validation' if args.tune else 'test'} accuracy {scores['accuracy']:.4f}")
    return scores


if __name__ == "__main__":
    main()
