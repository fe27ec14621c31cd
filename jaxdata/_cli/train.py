"""Train a baseline model, and report its test score and speed.

It picks the image or the feature columns, the label and a held-out split, and says which.
With no SOURCE it trains on 'digits', which needs no network.

examples:
  jaxdata train
  jaxdata train fashion_mnist --model cnn --checkpoint-dir runs/cnn
  jaxdata train photos/ --image-size 64 --class-weights balanced
  jaxdata train table.csv --label species
  jaxdata train houses.csv --label price --task regress
"""

import argparse
import math
import os
from typing import Any

import jaxdata as jd
from jaxdata._cli import source
from jaxdata._cli.common import Report, at_least, counted, import_jax, one_line, positive, say
from jaxdata._cli.run_file import Run
from jaxdata._cli.task import (
    Task,
    choose_label,
    has_labels,
    hold_out,
    make_task,
    refuse_quantity,
    with_targets,
)
from jaxdata._core.errors import listing

_HELD_OUT = ("test", "validation", "val", "valid", "dev")
_EPOCHS = 20
_MIN_STEPS = 500
_BATCH = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    count: dict[str, Any] = {"type": at_least(1), "metavar": "N"}
    parser.add_argument("source", metavar="SOURCE", nargs="?", default="digits", help=source.HELP)

    add = parser.add_argument_group("what to learn").add_argument
    add("--label", dest="target", metavar="FIELD", help="the field or column to predict")
    add("--task", choices=("classify", "regress"), help="(default: classify)")
    add("--features", nargs="+", metavar="FIELD", help="the fields to predict it from")
    add("--test", metavar="SOURCE", help="test data: a split of a TFDS dataset, else a source")
    add("--holdout", type=_share, metavar="SHARE", help="test on this share of SOURCE instead")
    add("--class-weights", type=_weights, metavar="W", help="'balanced', or as in 'cat=2,7=0.5'")

    training = parser.add_argument_group("training")
    add, length = training.add_argument, training.add_mutually_exclusive_group().add_argument
    add("--model", choices=("mlp", "cnn", "resnet18"), default="mlp", help="(default: mlp)")
    length("--epochs", **count, help=f"(default: {_EPOCHS}, and {_MIN_STEPS} steps at least)")
    length("--steps", **count, help="the step to stop at")
    add("--batch-size", **count, help=f"over all devices (default: {_BATCH}, rounded up to fit)")
    add("--learning-rate", type=positive, default=2e-3, metavar="R", help="peak (default: 0.002)")
    add("--seed", type=at_least(0), default=0, metavar="N", help="(default: 0)")
    add("--blocks", action="store_true", help="shuffle by blocks, as suits remote storage")
    add("--checkpoint-dir", metavar="DIR", help="save here, to carry on and for predict")
    add("--checkpoint-every", **count, help="steps between checkpoints")
    add("--quiet", action="store_true", help="print only the result")
    source.add_arguments(parser, fields=False)

    add = parser.add_argument_group("several hosts (run the command on each)").add_argument
    add("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    add("--num-processes", **count, help="processes in all")
    add("--process-id", type=at_least(0), metavar="I", help="this process, from 0")
    add("--detect-cluster", action="store_true", help="let JAX find these (Slurm, MPI, TPU pods)")


def _share(text: str) -> float:
    if (share := positive(text)) >= 1:
        raise argparse.ArgumentTypeError(f"expected a share below 1, such as 0.2, got {text!r}")
    return share


def _weights(text: str) -> str | dict[str, float]:
    if text == "balanced":
        return text
    try:
        pairs = [item.rsplit("=", 1) for item in text.split(",")]
        return {name.strip(): float(weight) for name, weight in pairs}
    except ValueError:
        message = f"expected 'balanced' or CLASS=WEIGHT,..., got {text!r}"
        raise argparse.ArgumentTypeError(message) from None


def run(args: argparse.Namespace) -> Report | None:
    """Train and test. Only the first of several hosts reports."""
    if args.test and args.holdout:
        raise ValueError("Pass --test or --holdout, not both.")
    if args.checkpoint_every and not args.checkpoint_dir:
        raise ValueError("--checkpoint-every needs --checkpoint-dir.")
    if args.label_type == "multi":
        raise ValueError("train predicts one class or number. For tags, call jaxdata.fit.")
    if args.label_type == "number":
        args.task = args.task or "regress"
    regress = args.task == "regress"
    if regress and args.class_weights:
        raise ValueError("--class-weights is for classes, so leave it out with --task regress.")
    kind = source.kind_of(args)
    import_jax(keep_programs=not (args.coordinator or args.detect_cluster))
    _join_hosts(args)
    train, test, label, held_out = _load(args, kind)
    task = make_task(train, test, label, args.features, regress)

    import jax

    devices, main = jax.device_count(), jax.process_index() == 0
    batch_size = args.batch_size or math.ceil(_BATCH / devices) * devices
    steps = args.steps or math.ceil((args.epochs or _EPOCHS) * len(train) / batch_size)
    steps = steps if args.steps or args.epochs else max(steps, _MIN_STEPS)
    described = Run.of(task, args.model, args.image_size, train.spec)
    model = described.new_model(args.seed)
    if main and not args.quiet:
        rows = f"{len(train):,} rows to train on, {len(test):,} to test on ({held_out})"
        say(one_line(f"{args.source}: {rows}"))
        what = "a number" if regress else f"{len(task.classes):,} classes"
        say(f"Predicting {label!r} ({what}) from {listing(task.features)}")
        for reason in dict.fromkeys(task.dropped.values()):
            names = [name for name, why in task.dropped.items() if why == reason]
            say(f"Leaving out {listing(names)}: {reason}")
        where = counted(devices, f"{jax.devices()[0].device_kind} device")
        say(f"{type(model).__name__}, {counted(steps, 'step')} of {batch_size} rows on {where}")
    if main and args.checkpoint_dir:
        described.write(args.checkpoint_dir, beside_checkpoints=False)
    result, scores = _fit(args, task, described, model, batch_size, steps)
    if not main:
        return None
    if args.checkpoint_dir:
        described.write(args.checkpoint_dir, beside_checkpoints=True)

    if regress:  # back in the target's own units
        scale = task.target_moments[1]
        scores = {"loss": scores["loss"] * scale**2, "mae": scores["absolute_error"] * scale}
        scores["rmse"] = math.sqrt(scores["loss"])
        score = f"test RMSE {scores['rmse']:.4g}, MAE {scores['mae']:.4g}"
    else:
        scores = {name: scores[name] for name in ("loss", "accuracy")}
        score = f"test accuracy {scores['accuracy']:.4f}"
    rate = result.examples_per_second
    data = {
        "source": args.source,
        "features": task.features,
        "dropped": task.dropped,
        "label": label,
        "task": args.task or "classify",
        "classes": task.classes,
        "train_rows": len(train),
        "test_rows": len(test),
        "held_out": held_out,
        "model": args.model,
        "devices": devices,
        "batch_size": batch_size,
        "steps": result.step,
        **{f"test_{name}": _finite(value) for name, value in scores.items()},
        "examples_per_second": _finite(rate) or None,
        "input_wait": _finite(result.input_wait),
    }
    speed = f"{rate:,.0f} examples/s" if data["examples_per_second"] else "no steps were left"
    return Report(data, f"{score}, {speed}")


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _join_hosts(args: argparse.Namespace) -> None:
    given = [args.coordinator, args.num_processes, args.process_id]
    if not args.detect_cluster:
        if given == [None] * 3:
            return
        if None in given:
            raise ValueError("Pass --coordinator, --num-processes and --process-id together.")
    if None not in given[1:] and args.process_id >= args.num_processes:
        raise ValueError(f"--process-id must be below {args.num_processes}, got {args.process_id}.")
    host, _, port = (args.coordinator or "").rpartition(":")
    if args.coordinator is not None and not (host and port.isdecimal() and int(port) < 2**16):
        raise ValueError(f"--coordinator must be HOST:PORT, got {args.coordinator!r}.")
    import jax

    # JAX listens on every interface by default, which a run on one machine has no use for.
    local = host in ("localhost", "[::1]") or host.startswith("127.")
    jax.distributed.initialize(
        args.coordinator,
        args.num_processes,
        args.process_id,
        coordinator_bind_address=args.coordinator if local else None,
        cluster_detection_method=None if args.detect_cluster else "deactivate",
    )


def _load(args: argparse.Namespace, kind: str) -> tuple[jd.Dataset, jd.Dataset, str, str]:
    """Training rows, test rows, the label, and where the test rows come from."""
    path, key, others = args.source, "source", [args.test] if args.test else []
    if kind == "images" and not args.labels and os.path.isdir(os.path.join(path, "train")):
        beside = [p for name in _HELD_OUT if os.path.isdir(p := os.path.join(path, name))]
        if beside:  # otherwise "train" is a class, beside "car" and "plane"
            path, others = os.path.join(path, "train"), others or beside
    train = source.open_source(args, kind, source=path)
    label = choose_label(train, args.target, kind == "csv")
    if args.task == "regress":
        train = with_targets(train, label)
    elif args.task is None:
        refuse_quantity(train, label)
    if kind in ("tfds", "tfds-dir", "huggingface"):
        key, others = "split", others or [name for name in _HELD_OUT if name in train.info.splits]
    for other in [] if args.holdout else others:
        test = source.open_source(args, kind, **{key: other})
        shared = test._view.shared_rows(train._view)
        if args.test and shared:
            raise ValueError(f"{counted(shared, 'row')} of --test {other} are training rows too.")
        if not shared and label in test.spec and has_labels(test, label):
            test = with_targets(test, label) if args.task == "regress" else test
            return train, test, label, f"split {other}" if key == "split" else other
        if args.test:
            raise ValueError(f"--test {other} has no labels in {label!r}. Try --holdout 0.2.")
    share = args.holdout or 0.2
    if args.task == "regress":
        train, test = train.split([1 - share, share], args.seed)
        return train, test, label, f"a random {share * 100:g}%"
    train, test = hold_out(train, label, share, args.seed)
    return train, test, label, f"a stratified {share * 100:g}%"


def _fit(
    args: argparse.Namespace, task: Task, described: Run, model: Any, batch_size: int, steps: int
) -> tuple["jd.Result", dict[str, float]]:
    import optax

    pp = jd.preprocess
    ops = [pp.rename({task.input: "X", task.label: "y"}), *described.operations()]
    if weights := args.class_weights:
        if isinstance(weights, dict):
            # Names first, since a class may be named "1" and have another id.
            ids = {name: i for i, name in enumerate(task.classes)}
            ids = {str(i): i for i in ids.values()} | ids
            weights = {ids.get(name, name): weight for name, weight in weights.items()}
        ops.append(pp.class_weight(task.train.class_weights(task.label, weights)))
    preprocess, loss = pp.chain(*ops), None if task.classes else jd.losses.squared_error
    schedule = optax.cosine_decay_schedule(args.learning_rate, steps)
    shuffle = jd.Blocks() if args.blocks else True
    with task.train.stream(batch_size, seed=args.seed, shuffle=shuffle) as stream:
        result = jd.fit(
            model,
            optax.adamw(schedule, weight_decay=0.05),
            stream,
            steps=steps,
            preprocess=preprocess,
            loss=loss,
            progress=not args.quiet,
            seed=args.seed,
            checkpoint_dir=args.checkpoint_dir,
            checkpoint_every=args.checkpoint_every,
        )
    return result, jd.evaluate(
        model, task.test, preprocess=preprocess, loss=loss, batch_size=batch_size
    )
