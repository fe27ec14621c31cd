"""Predict with a model from 'jaxdata train', and write CSV.

There is one line for each row of SOURCE, in order: its class and each class's probability, or
for regression its number. Columns are matched by name.

examples:
  jaxdata train table.csv --label species --checkpoint-dir run
  jaxdata predict run new.csv --keep id > predictions.csv
  jaxdata predict runs/cnn fashion_mnist --split test
"""

import argparse
import csv
import io
import re
import warnings
from typing import Any

import numpy as np

import jaxdata as jd
from jaxdata._cli import source
from jaxdata._cli.common import Report, at_least, counted, import_jax
from jaxdata._cli.encodings import TRUTH, categories, spelt_as, vectorizer
from jaxdata._cli.run_file import Run
from jaxdata._core.errors import listing, unknown
from jaxdata._inspect.pictures import picture_fields

# A spreadsheet would run text that starts like this, unless it is only a number.
_FORMULA = re.compile(r"(?![-+][\d.]+$)\s*[-=+@]|[\t\r]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("run", metavar="RUN", help="the folder that 'jaxdata train' had as --checkpoint-dir")
    add("source", metavar="SOURCE", help=source.HELP)
    add("--keep", nargs="+", metavar="FIELD", help="copy these too (default: an image's file)")
    add("--allow-unseen", action="store_true", help="take a new category for a missing one")
    add("--batch-size", type=at_least(1), default=256, metavar="N", help="(default: 256)")
    source.add_arguments(parser, fields=False)


def run(args: argparse.Namespace) -> Report:
    """Predict for every row."""
    import_jax()
    trained = Run.read(args.run)
    dataset = _open(args, trained)
    if not len(dataset):
        raise ValueError(f"{args.source} has no rows to predict for.")
    inputs = _image(dataset, trained, args) if trained.image else _table(dataset, trained, args)
    names = args.keep or [n for n in ("file", "key") if trained.image and n in dataset.spec]
    kept = {name: _kept(dataset, name) for name in names}

    jd.restore(model := trained.new_model(0), args.run)
    rename = jd.preprocess.rename(dict.fromkeys(inputs.spec, "X"))
    preprocess = jd.preprocess.chain(rename, *trained.operations())
    outputs = jd.predict(model, inputs, preprocess=preprocess, batch_size=args.batch_size)
    if len(bad := np.flatnonzero(~np.isfinite(outputs).all(1))):
        where = dataset._view.locate(bad[0])
        raise where.error("the model's output is not finite. Look for a huge or missing value.")
    results = _results(outputs.astype(np.float64), trained)
    if clash := kept.keys() & results.keys():
        raise ValueError(f"The output has its own {listing(clash)}. Leave it out of --keep.")
    columns = kept | results
    if args.json:
        rows = zip(*columns.values(), strict=True)
        return Report([dict(zip(columns, row, strict=True)) for row in rows], "")
    return Report(None, _csv(columns))


def _open(args: argparse.Namespace, trained: Run) -> jd.Dataset:
    if args.classes or args.labels:
        raise ValueError("predict reads no labels, so leave --classes and --labels out.")
    kind = source.kind_of(args)
    changes: dict[str, Any] = {
        "cache": False,
        "labels": None if "label" in (args.keep or ()) else "no",
    }
    if trained.image:
        channels = (*trained.input_shape, 1)[2]
        changes["image_size"] = args.image_size or trained.image["size"]
        changes["channels"] = channels if channels in (1, 3, 4) else 3
    if kind != "csv":
        return source.open_source(args, kind, **changes)
    if trained.fields == [str(i) for i in range(len(trained.fields))] and not args.names:
        changes |= _headerless(args, trained)
    elif not args.names:
        changes["header"] = args.header or "yes"
    # The few rows of a new file may look like another type than training's did.
    types = dict.fromkeys(args.keep or (), "str") | {
        name: "str" if each.get("dtype", "bool") == "bool" else "float64"
        for name, each in trained.encodings.items()
    }
    try:
        return source.open_source(args, kind, **changes, spec=types, fields=list(types) or None)
    except jd.DataError as error:  # the types are training's, so advice to change them is no use
        error.args = (
            re.sub(r", declare another dtype.*", ", or leave the cell empty.", str(error)),
        )
        raise


def _headerless(args: argparse.Namespace, trained: Run) -> dict[str, Any]:
    """Training's file had no header, so columns go by position, with or without the label."""
    found = list(source.open_source(args, "csv").spec)
    without = [name for name in trained.fields if name != trained.label]
    if found != [str(i) for i in range(len(found))]:
        raise ValueError(
            f"The model was trained on a file without a header, but {args.source} has one. Pass "
            "--header no if it has none, or name its columns by their old positions with --names."
        )
    if len(found) not in (len(trained.fields), len(without)):
        raise ValueError(
            f"{args.source} has {counted(len(found), 'column')} and no header, but the model was "
            f"trained on {len(without)} and the label. Give it those columns, in the same order."
        )
    return {"names": without} if len(found) == len(without) else {}


def _field(dataset: jd.Dataset, name: str, args: argparse.Namespace) -> jd.Field:
    if name not in dataset.spec:
        problem = unknown("field", name, dataset.spec)
        raise ValueError(f"{args.source} lacks an input of the model. {problem}")
    return dataset.spec[name]


def _image(dataset: jd.Dataset, trained: Run, args: argparse.Namespace) -> jd.Dataset:
    assert trained.image is not None
    name, pictures = trained.image["field"], picture_fields(dataset.spec)
    name = pictures[0] if name not in dataset.spec and len(pictures) == 1 else name
    field, shape = _field(dataset, name, args), tuple(trained.input_shape)
    if (*field.shape, 1)[:3] != (*shape, 1)[:3] or field.dtype != trained.image["dtype"]:
        resize = f"Pass --image-size {shape[0]}x{shape[1]}."
        raise ValueError(
            f"The model takes {trained.image['dtype']}{list(shape)}, but {name!r} in {args.source} "
            f"is {field}. {resize if field.shape[:2] != shape[:2] else 'Convert the images.'}"
        )
    images = dataset.select(name)
    if field.shape == shape:
        return images
    return images.map(lambda batch: {name: batch[name].reshape(-1, *shape)}, batched=True)


def _table(dataset: jd.Dataset, trained: Run, args: argparse.Namespace) -> jd.Dataset:
    for name, encoding in trained.encodings.items():
        field = _field(dataset, name, args)
        is_category = "categories" in encoding
        if encoding.get("dtype") == "bool" and field.dtype == object and not field.shape:
            _check_truth(dataset, name)
            continue
        if list(field.shape) != encoding.get("shape", []) or not (
            is_category or field.dtype.kind in "biuf"
        ):
            was = "a category" if is_category else f"{encoding['dtype']}{encoding['shape']}"
            raise ValueError(f"{name!r} was {was} in training, but is {field} in {args.source}.")
        if is_category:
            _check_categories(dataset, name, encoding["categories"], args.allow_unseen)
    vectorize = vectorizer(trained.encodings, dataset.spec)
    return dataset.select(*trained.encodings).map(lambda b: {"X": vectorize(b)}, batched=True)


def _check_truth(dataset: jd.Dataset, name: str) -> None:
    for row, text in enumerate(categories(dataset.column(name), dataset.spec[name])):
        if text.lower() not in TRUTH:
            problem = f"{name!r} is {text!r:.80}. Write true or false, or leave it empty."
            raise dataset._view.locate(row).error(problem)


def _check_categories(dataset: jd.Dataset, name: str, known: list[str], allowed: bool) -> None:
    values = spelt_as(known, categories(dataset.column(name), dataset.spec[name]))
    fine = {"", *known}
    if not (unseen := [row for row, value in enumerate(values) if value not in fine]):
        return
    if allowed:
        rows = counted(len(unseen), "row")
        warnings.warn(f"{name!r} counts as missing in {rows} of a new category.", stacklevel=1)
        return
    raise (
        dataset._view.locate(unseen[0]).error(
            f"{name!r} is {values[unseen[0]]!r:.80}, a category that training never saw; it saw "
            f"{listing(known)}. Correct it, or pass --allow-unseen to count it as missing "
            f"({counted(len(unseen), 'such row')})."
        )
    )


def _kept(dataset: jd.Dataset, name: str) -> list[str]:
    if name not in dataset.spec:
        raise ValueError(f"--keep: {unknown('field', name, dataset.spec)}")
    if (field := dataset.spec[name]).shape:
        raise ValueError(f"--keep copies one value per row, but {name!r} is {field}.")
    return categories(dataset.column(name), field)


def _results(outputs: np.ndarray, trained: Run) -> dict[str, list[Any]]:
    if not trained.classes:
        mean, std = trained.target_moments
        return {"prediction": (outputs[:, 0] * std + mean).tolist()}
    odds = np.exp(outputs - outputs.max(1, keepdims=True))
    probabilities = (odds / odds.sum(1, keepdims=True)).round(7).T.tolist()
    by_class = zip(trained.classes, probabilities, strict=True)
    best = [trained.classes[i] for i in outputs.argmax(1).tolist()]
    return {"prediction": best} | {f"probability_{name}": column for name, column in by_class}


def _csv(columns: dict[str, list[Any]]) -> str:
    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    text = io.StringIO()
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in rows)
    # A file's name may not be valid Unicode.
    return text.getvalue()[:-1].encode(errors="backslashreplace").decode()
