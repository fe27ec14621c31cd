"""Train a baseline model, and report its test score and speed.

It picks the image, sound or feature columns, the label and a held-out split, and says which.
With no SOURCE it trains on 'digits', which needs no network.

label:
  The dataset's own; a field named label, class, target, y, category or species; or a CSV's last
  column. Rows without one count in neither loss nor accuracy. Names in --label, --features and
  the test data match whatever their case; an exact match wins, and two inexact ones are an error.
  A label of over 20 distinct numbers, or of over one for every two rows, may be a quantity. It
  needs --task, unless two of these hold: the numbers are ids from 0 or 1; they are evenly used;
  the field is named label, class or category.
  Classes are sorted, numbers by value, and -1, 0 and 1 are three classes. These need --classes:
  -1 beside other numbers, NA beside names, and names that differ only in spelling (cat, Cat).

inputs:
  The dataset's own; the image or sound; or all numbers and categories but identifiers, row
  counters and the index that pandas or Dask stored. They are standardized by the training rows,
  and a missing number becomes the mean. Text becomes one-hot if it has four rows for each value
  on average and, above 100 values, takes no more than 2 GiB that way.
  With --pretrained, images are standardized by ImageNet's colours and, unless --image-size
  stretches them, scaled and cut to the middle 224 pixels, as in timm. --augment takes random
  crops of half the area or more, and flips.
  Sounds are read at 16 kHz or --sample-rate, padded to the longest or cut to their middle 5
  seconds, and turned into log-mel spectrograms. For them --augment is SpecAugment.

training:
  AdamW with weight decay 0.05 and a cosine schedule. The MLP has hidden layers of 256 and 128.
  With --checkpoint-dir the same command carries on. More --steps extend a run, and may come with
  another --learning-rate or --class-weights. Other data, features or models are refused.

examples:
  jaxdata train
  jaxdata train fashion_mnist --model cnn --checkpoint-dir runs/cnn
  jaxdata train photos/ --image-size 64 --class-weights balanced
  jaxdata train photos/ --model resnet50 --pretrained --augment
  jaxdata train sounds/
  jaxdata train table.csv --label species
  jaxdata train houses.csv --label price --task regress
"""

import contextlib
import math
import os
from argparse import ArgumentParser, Namespace
from typing import Any

import jaxdata as jd
from jaxdata import Dataset
from jaxdata._cli.baseline.labels import (
    choose_label,
    has_labels,
    hold_out,
    refuse_quantity,
    with_targets,
)
from jaxdata._cli.baseline.run_file import MODELS, Run
from jaxdata._cli.baseline.task import Task, make_task
from jaxdata._cli.common import Report, counted, import_jax, say
from jaxdata._cli.flags import (
    Flags,
    address,
    class_weights,
    count,
    declare,
    fraction,
    path_or_url,
    positive,
    whole,
)
from jaxdata._cli.messages import one_line
from jaxdata._cli.source import Loader, add_source, match_columns
from jaxdata._core.errors import listing
from jaxdata._inspect.statistics import as_json
from jaxdata._io.names import SplitsError
from jaxdata._io.overlap import shared_rows

_HELD_OUT = ("test", "testing", "validation", "val", "valid", "dev", "eval")
_EPOCHS = 20
_MIN_STEPS = 500
#: The default batch size and learning rate, by whether the weights are pretrained.
_DEFAULTS = {False: (128, 2e-3), True: (32, 3e-4)}
#: How timm prepares an image for its ResNets.
_CROP = {"size": 224, "resize": 235, "method": "bicubic", "antialias": True}

_FLAGS: Flags = {
    "task": (("classify", "regress"), "(default: classify)"),
    "features": (str, "the fields to predict --label from"),
    "test": (path_or_url, "test data: a split of a TFDS dataset, else a source"),
    "holdout": (fraction, "test on this share of SOURCE instead"),
    "class_weights": (class_weights, "'balanced', or as in 'cat=2,7=0.5'"),
    "model": (tuple(MODELS), "the baseline (default: mlp, or cnn for sounds)"),
    "pretrained": (bool, "fine-tune a ResNet's ImageNet weights"),
    "augment": (bool, "train on random crops and flips, or mask sounds"),
    "batch_size": (count, "over all devices (default: 128, or 32 if pretrained, rounded up)"),
    "learning_rate": (positive, "at its peak (default: 0.002, or 0.0003 if pretrained)"),
    "seed": (whole, "for the split, the order and the weights", 0),
    "blocks": (bool, "shuffle by blocks, as suits remote storage"),
    "resident": (bool, "whether the data stays on the device", "auto"),
    "checkpoint_dir": (str, "save here, to carry on and for predict"),
    "checkpoint_every": (count, "steps between checkpoints"),
    "quiet": (bool, "print only the result"),
}
_LENGTH: Flags = {
    "epochs": (count, f"(default: {_EPOCHS}, and {_MIN_STEPS} steps at least)"),
    "steps": (count, "the step to stop at"),
}
_HOSTS: Flags = {
    "coordinator": (address, "HOST:PORT of process 0"),
    "num_processes": (count, "processes in all"),
    "process_id": (whole, "this process, from 0"),
    "detect_cluster": (bool, "let JAX find these (Slurm, MPI, TPU pods)"),
}


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's arguments."""
    declare(parser, _FLAGS)
    declare(parser.add_mutually_exclusive_group(), _LENGTH)
    add_source(parser, nargs="?", default="digits")
    declare(parser.add_argument_group("several hosts (run the command on each)"), _HOSTS)


def run(args: Namespace) -> Report | None:
    """Train and test. Only the first of several hosts reports."""
    loader = Loader(args, handled=("label", "classes"))
    _settle_task(args, loader.given.get("label_type"))
    import_jax(keep_programs=not (args.coordinator or args.detect_cluster))
    _join_hosts(args)
    train, test, label, held_out = _load(args, loader)
    regress = args.task == "regress"
    crop = _CROP if args.pretrained and "image_size" not in args else None
    classes = getattr(args, "classes", None)
    task = make_task(train, test, label, args.features, regress, classes, crop)
    for _ in task.test._view.chunks():  # a damaged file must not wait for the end of training
        pass

    import jax

    devices, main = jax.device_count(), jax.process_index() == 0
    batch_size, learning_rate = _DEFAULTS[args.pretrained]
    args.batch_size = args.batch_size or math.ceil(batch_size / devices) * devices
    args.learning_rate = args.learning_rate or learning_rate
    steps = math.ceil((args.epochs or _EPOCHS) * len(train) / args.batch_size)
    args.steps = args.steps or (steps if args.epochs else max(steps, _MIN_STEPS))
    args.model = args.model or ("cnn" if task.sample_rate else "mlp")
    described = Run.of(task, args, train.spec)
    model = described.new_model(args.seed, args.pretrained)
    if main and not args.quiet:
        _announce(args, task, held_out)
        where = counted(devices, f"{jax.devices()[0].device_kind} device")
        length = f"{counted(args.steps, 'step')} of {args.batch_size} rows"
        say(f"{type(model).__name__}, {length} on {where}")
    if main and args.checkpoint_dir:
        if "spec" not in args:  # which is not JSON
            described.command = dict(vars(args), folder=os.getcwd(), rows=train._view.fingerprint())
        described.write(args.checkpoint_dir, beside_checkpoints=False)
    result, scores = _fit(args, task, described, model)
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
        score = f"test accuracy {scores['accuracy']:.4f}"
    rate = as_json(result.examples_per_second) or None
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
        "batch_size": args.batch_size,
        "steps": result.step,
        **{f"test_{name}": value for name, value in scores.items()},
        "examples_per_second": rate,
        "input_wait": result.input_wait,
    }
    return Report(as_json(data), f"{score}, {rate:,.0f} examples/s" if rate else score)


def _settle_task(args: Namespace, label_type: str | None) -> None:
    """Set `args.task` if the labels tell it, and refuse flags that don't go together."""
    if args.test and args.holdout:
        raise ValueError("Pass --test or --holdout, not both.")
    if args.pretrained and "resnet" not in str(args.model):
        raise ValueError("--pretrained needs a ResNet, such as --model resnet50.")
    if label_type == "number":
        args.task = args.task or "regress"
    if args.task == "regress" and args.class_weights:
        raise ValueError("--class-weights is for classes, so leave it out with --task regress.")


def _announce(args: Namespace, task: Task, held_out: str) -> None:
    rows = f"{len(task.train):,} rows to train on, {len(task.test):,} to test on ({held_out})"
    say(one_line(f"{args.source}: {rows}"))
    what = f"{len(task.classes):,} classes" if task.classes else "a number"
    say(f"Predicting {task.label!r} ({what}) from {listing(task.features)}")
    for reason in dict.fromkeys(task.dropped.values()):
        names = [name for name, why in task.dropped.items() if why == reason]
        say(f"Leaving out {listing(names)}: {reason}")


def _join_hosts(args: Namespace) -> None:
    given = args.coordinator, args.num_processes, args.process_id
    if not args.detect_cluster:
        if set(given) == {None}:
            return
        if None in given:
            raise ValueError("Pass --coordinator, --num-processes and --process-id together.")
    import jax

    # JAX listens on every interface by default, which a run on one machine has no use for.
    local = str(args.coordinator).startswith(("localhost:", "[::1]:", "127."))
    jax.distributed.initialize(
        *given,
        coordinator_bind_address=args.coordinator if local else None,
        cluster_detection_method=None if args.detect_cluster else "deactivate",
    )


def _open(args: Namespace, loader: Loader) -> tuple[Dataset, dict[str, dict]]:
    """The training rows, and by name the arguments that open each candidate for the test rows."""
    try:
        train, splits = loader.open(), {}
    except SplitsError as error:
        splits = error.splits
        path = splits.get("train") or splits.get("training")
        if not path:
            raise
        train = loader.open(path)
    if loader.format in ("tfds", "tfds-dir", "huggingface"):
        names = [args.test] if args.test else [n for n in _HELD_OUT if n in train.info.splits]
        return train, {f"split {name}": {"split": name} for name in names}
    if args.test:
        return train, {args.test: {"path": args.test}}
    return train, {f"split {name}": {"path": splits[name]} for name in _HELD_OUT if name in splits}


def _load(args: Namespace, loader: Loader) -> tuple[Dataset, Dataset, str, str]:
    """Training rows, test rows, the label, and where the test rows come from."""
    # Classes are named once for both parts, by `make_task`.
    chosen = loader.given.pop("label", None)
    if loader.format == "audio":
        loader.given.setdefault("sample_rate", 16_000)
    elif loader.format != "images":
        loader.given.pop("classes", None)
    train, candidates = _open(args, loader)
    label = choose_label(train, chosen, loader.format == "csv")
    regress = args.task == "regress"
    if regress:
        train = with_targets(train, label)
    elif args.task is None and "classes" not in args:
        refuse_quantity(train, label)
    for name in [] if args.holdout else candidates:
        test = loader.open(**candidates[name])
        shared = shared_rows(test._view, train._view)
        if args.test and shared:
            raise ValueError(f"{counted(shared, 'row')} of --test {name} are training rows too.")
        if not shared and label.casefold() in map(str.casefold, test.spec):
            (own,) = match_columns([label], test.spec, name)
            if has_labels(test, own):
                return train, with_targets(test, own) if regress else test, label, name
        if args.test:
            raise ValueError(f"--test {name} has no labels in {label!r}. Try --holdout 0.2.")
    share = args.holdout or 0.2
    if regress:
        train, test = train.split([1 - share, share], args.seed)
    else:
        train, test = hold_out(train, label, share, args.seed)
    return train, test, label, f"a {'random' if regress else 'stratified'} {share * 100:g}%"


def _stream(args: Namespace, train: Dataset) -> jd.Stream:
    shuffle = jd.Blocks() if args.blocks else True
    return train.stream(args.batch_size, seed=args.seed, shuffle=shuffle)


def rows_of_step(directory: str, step: int) -> Report:
    """The rows of one step of a run, from the data that it was trained on."""
    args = Namespace(**Run.read(directory).command)
    if "rows" not in args:
        raise ValueError(
            f"{directory} does not say how its data was read, as it was trained with --spec or by "
            "jaxdata 0.2. Run the same train command again, or in Python call stream.rows(step)."
        )
    with contextlib.chdir(args.folder):
        train, *_ = _load(args, Loader(args, handled=("label", "classes")))
        if train._view.fingerprint() != args.rows:
            raise ValueError(f"{args.source} has changed since {directory} was trained on it.")
        rows = _stream(args, train).rows(step).drop(columns="dataset")
    return Report(rows.to_dict("records"), rows.to_string(index=False))


def _fit(
    args: Namespace, task: Task, described: Run, model: Any
) -> tuple["jd.Result", dict[str, float]]:
    import optax

    pp = jd.preprocess
    ops = [pp.rename({task.input: "X", task.label: "y"}), *described.operations(args.augment)]
    weights = args.class_weights
    if isinstance(weights, dict):  # a name wins, since a class may be named "1" and have another id
        ids = {name: int(name) for name in weights if name.isdecimal() and name not in task.classes}
        weights = {ids.get(name, name): weight for name, weight in weights.items()}
    if weights:
        ops.append(pp.class_weight(task.train.class_weights(task.label, weights)))
    objective: dict[str, Any] = {
        "preprocess": pp.chain(*ops),
        "loss": None if task.classes else jd.losses.squared_error,
    }
    schedule = optax.cosine_decay_schedule(args.learning_rate, args.steps)
    with _stream(args, task.train) as stream:
        result = jd.fit(
            model,
            optax.adamw(schedule, weight_decay=0.05),
            stream,
            steps=args.steps,
            progress=not args.quiet,
            seed=args.seed,
            resident=args.resident,
            checkpoint_dir=args.checkpoint_dir,
            checkpoint_every=args.checkpoint_every,
            **objective,
        )
    return result, jd.evaluate(model, task.test, batch_size=args.batch_size, **objective)
