"""Predict with a model from 'jaxdata train', and write CSV.

There is one line for each row of SOURCE, in order: its class and each class's probability, or
for regression its number. The CSV is UTF-8. Text that a spreadsheet would run as a formula gets a
leading '; --json gives the same rows unchanged.

columns:
  They match by name, whatever their case, in any order and in any kind of source. Others are
  ignored, as is one that was constant in training; a missing one is an error. If training's CSV
  had no header they match by position, with or without the label; if it had --names, give those
  again. Flags such as --delimiter are for the new file alone.
  A missing or infinite number becomes the training mean, and an empty category none.

examples:
  jaxdata train table.csv --label species --checkpoint-dir run
  jaxdata predict run new.csv --keep id > predictions.csv
  jaxdata predict runs/cnn fashion_mnist --split test
  jaxdata predict runs/pets photo.jpg
"""

import csv
import io
import re
from argparse import ArgumentParser, Namespace
from typing import Any

import numpy as np

import jaxdata as jd
from jaxdata import DataError, Dataset, Field
from jaxdata._cli.baseline.encodings import TRUTH, Encodings, categories, spelt_as, vectorizer
from jaxdata._cli.baseline.run_file import Run
from jaxdata._cli.baseline.task import cropped
from jaxdata._cli.common import Report, counted, import_jax
from jaxdata._cli.flags import (
    count,
    declare,
)
from jaxdata._cli.source import Loader, add_source, match_columns, renamed
from jaxdata._core.errors import advise, listing
from jaxdata._inspect.pictures import picture_fields

# A spreadsheet would run text that starts like this, unless it is only a number.
_FORMULA = re.compile(r"(?![-+][0-9.,]+([eE][-+]?[0-9]+)?\Z)\s*[-=+@]|[\t\r]")


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("run", metavar="RUN", help="the --checkpoint-dir of 'jaxdata train'")
    add_source(parser)
    declare(
        parser,
        {
            "keep": (str, "copy these fields too; without any, an image's file", []),
            "allow_unseen": (bool, "take a new category for a missing one"),
            "batch_size": (count, "rows in a batch", 256),
        },
    )


def run(args: Namespace) -> Report:
    """Predict for every row."""
    import_jax()
    trained = Run.read(args.run)
    dataset = _open(args, trained)
    if not len(dataset):
        raise ValueError(f"{args.source} has no rows to predict for.")
    if trained.image:
        inputs = _image(dataset, trained.image, trained.input_shape, args.source)
    else:
        inputs = _table(dataset, trained.encodings, args)
    keep = args.keep or [n for n in ("file", "key") if trained.image and n in dataset.spec]
    kept = {name: _kept(dataset, name) for name in match_columns(keep, dataset.spec, "--keep")}

    model = trained.new_model(0)
    jd.restore(model, args.run)
    preprocess = jd.preprocess.chain(*trained.operations())
    outputs = jd.predict(model, inputs, preprocess=preprocess, batch_size=args.batch_size)
    finite = np.isfinite(outputs).all(1)
    if not finite.all():
        where = dataset._view.locate(finite.argmin())
        raise where.error("the model's output is not finite. Look for a huge or missing value.")
    results = _results(outputs.astype(float), trained)
    clash = kept.keys() & results
    if clash:
        raise ValueError(f"The output has its own {listing(clash)}. Leave it out of --keep.")
    columns = kept | results
    rows = zip(*columns.values(), strict=True)
    if args.json:
        return Report([dict(zip(columns, row, strict=True)) for row in rows], "")
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in [columns, *rows])
    return Report(None, text.getvalue()[:-1])


def _cell(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _open(args: Namespace, trained: Run) -> Dataset:
    loader = Loader(args)
    if loader.given.keys() & {"label", "labels", "classes"}:
        raise ValueError("predict reads no labels, so leave --label, --labels and --classes out.")
    defaults: dict[str, Any] = {"cache": False, "labels": None if "label" in args.keep else False}
    if trained.image:
        channels = (*trained.input_shape, 1, 1)[2]
        defaults["sample_rate"] = trained.sample_rate
        defaults["image_size"] = trained.image["size"]
        defaults["channels"] = channels if channels in (1, 3, 4) else 3
    loader.given = defaults | loader.given
    if loader.format != "csv":
        dataset = loader.open()
        # Only floats can be missing.
        inputs = match_columns(trained.encodings, dataset.spec, args.source)
        floats = {
            name: Field(dataset.spec[name].shape, "float64")
            for name, encoding in zip(inputs, trained.encodings.values(), strict=True)
            if "mean" in encoding and dataset.spec[name].dtype.kind in "iu"
        }
        return loader.open(spec=floats | dict(loader.given.get("spec", ()))) if floats else dataset
    if "names" not in args:
        loader.given = _header(loader, trained) | loader.given
    # The few rows of a new file may look like another type than training's did.
    columns = loader.columns()
    if len(columns) > 1:  # a row of commas has a prediction too
        loader.given.setdefault("skip_blank_rows", False)
    types = dict.fromkeys(match_columns(args.keep, columns, "--keep"), "str")
    inputs = match_columns(trained.encodings, columns, args.source)
    for name, encoding in zip(inputs, trained.encodings.values(), strict=True):
        types[name] = "str" if encoding.get("dtype", "bool") == "bool" else "float64"
    try:
        return loader.open(spec=types, fields=list(types))
    except DataError as error:  # the types are training's, so advice to change them is no use
        error.args = (re.sub(r"[,;] (or )?pass spec=.*", ", or leave the cell empty.", str(error)),)
        raise


def _header(loader: Loader, trained: Run) -> dict[str, Any]:
    """If training's CSV had no header, columns go by position, with or without the label."""
    if not _are_positions(trained.fields):
        return {"header": True}
    found = loader.columns()
    inputs = [name for name in trained.fields if name != trained.label]
    if not _are_positions(found):
        raise ValueError(
            f"The model was trained on a file without a header, but {loader.path} has one. Pass "
            "--header no if it has none, or name its columns by their old positions with --names."
        )
    if len(found) not in (len(inputs), len(inputs) + 1):
        raise ValueError(
            f"{loader.path} has {counted(len(found), 'column')} and no header, but the model was "
            f"trained on {len(inputs)} and the label. Give it those columns, in the same order."
        )
    return {"names": inputs} if len(found) == len(inputs) else {}


def _are_positions(names: list[str]) -> bool:
    return names == [str(i) for i in range(len(names))]


def _image(dataset: Dataset, image: dict[str, Any], shape: list[int], where: str) -> Dataset:
    name, pictures = image["field"], picture_fields(dataset.spec)
    if name not in dataset.spec and len(pictures) == 1:
        (name,) = pictures
    images = renamed(dataset, [name], where)
    if images.spec[name].sample_rate != (rate := image.get("sample_rate")):
        raise ValueError(
            f"The model takes {f'sounds at {rate} Hz' if rate else 'images'}, but {name!r} in "
            f"{where} is {images.spec[name]}. Pass such files, without --sample-rate."
        )
    images = cropped(images, name, image.get("crop"))
    field = images.spec[name]
    if [*field.shape, 1][:3] != [*shape, 1][:3] or field.dtype != image["dtype"]:
        resize = f"Pass --image-size {shape[0]}x{shape[1]}."
        raise ValueError(
            f"The model takes {image['dtype']}{shape}, but {name!r} in {where} is {field}. "
            + ("Convert the images." if [*field.shape[:2]] == shape[:2] else resize)
        )
    return images.map(lambda batch: {"X": batch[name].reshape(-1, *shape)}, batched=True)


def _table(dataset: Dataset, encodings: Encodings, args: Namespace) -> Dataset:
    inputs = renamed(dataset, encodings, args.source)
    for name, encoding in encodings.items():
        field, known = inputs.spec[name], encoding.get("categories")
        is_truth = encoding.get("dtype") == "bool" and field.dtype == object
        fits = known or is_truth or field.dtype.kind in "biuf"
        if not fits or list(field.shape) != encoding.get("shape", []):
            was = "a category" if known else f"{encoding['dtype']}{encoding['shape']}"
            raise ValueError(f"{name!r} was {was} in training, but is {field} in {args.source}.")
        if known:
            _check_categories(inputs, name, known, args.allow_unseen)
        elif is_truth:
            _check_categories(inputs, name, list(TRUTH), False, "Write true or false, or nothing.")
    vectorize = vectorizer(encodings, inputs.spec)
    return inputs.map(lambda batch: {"X": vectorize(batch)}, batched=True)


def _check_categories(
    dataset: Dataset, name: str, known: list[str], allowed: bool, advice: str = ""
) -> None:
    values = spelt_as(known, categories(dataset.column(name), dataset.spec[name]))
    fine = {"", *known}
    unseen = [row for row, value in enumerate(values) if value not in fine]
    rows = counted(len(unseen), "row")
    if unseen and allowed:
        advise(f"{name!r} counts as missing in {rows} of a new category.")
    elif unseen:
        advice = advice or (
            f"Training never saw that category; it saw {listing(known)}. Correct it, or pass "
            f"--allow-unseen to count it as missing (in {rows})."
        )
        raise dataset._view.locate(unseen[0]).error(
            f"{name!r} is {values[unseen[0]]!r:.80}. {advice}"
        )


def _kept(dataset: Dataset, name: str) -> list[str]:
    field = dataset.spec[name]
    if field.shape:
        raise ValueError(f"--keep copies one value per row, but {name!r} is {field}.")
    return categories(dataset.column(name), field)


def _results(outputs: np.ndarray, trained: Run) -> dict[str, list[Any]]:
    from scipy.special import softmax

    if not trained.classes:
        mean, std = trained.target_moments
        return {"prediction": (outputs[:, 0] * std + mean).tolist()}
    probabilities = softmax(outputs, 1).round(7).T.tolist()
    by_class = zip(trained.classes, probabilities, strict=True)
    best = [trained.classes[i] for i in outputs.argmax(1).tolist()]
    return {"prediction": best} | {f"probability_{name}": column for name, column in by_class}
