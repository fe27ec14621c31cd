"""Show a source's fields and statistics, and check every record.

Every record is read from its file and decoded, past any cache. Damaged ones are all listed
and left out of the statistics, and the exit status is then 1.

examples:
  jaxdata inspect fashion_mnist --split test --grid examples.png
  jaxdata inspect 'data/train-*.tfrecord' --json
"""

import argparse
import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

import jaxdata as jd
from jaxdata._commands import source
from jaxdata._commands.check import Check, Damage
from jaxdata._commands.common import Report, at_least, counted, one_line
from jaxdata._inspect.statistics import Statistics

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("source", metavar="SOURCE", help=source.HELP)
    add("--grid", metavar="FILE", help="save a grid of the first pictures (.png, .pdf, .svg)")
    add("--plot", metavar="FILE", help="save class counts and histograms")
    add("--rows", type=at_least(1), default=3, metavar="N", help="rows in the grid (default: 3)")
    add("--cols", type=at_least(1), default=5, metavar="N", help="columns in the grid (default: 5)")
    add("--limit", type=at_least(1), metavar="N", help="read only the first N records")
    source.add_arguments(parser)


def run(args: argparse.Namespace) -> Report:
    """Make one pass over the source."""
    for path in filter(None, (args.grid, args.plot)):
        if not os.path.isdir(folder := os.path.dirname(path) or "."):
            raise ValueError(f"Can't write {path}: there is no folder {folder}.")
    kind = source.kind_of(args)
    whole, unopened = _open(args, kind)
    dataset = whole[: args.limit]
    check = Check(dataset)
    stats = Statistics(dataset.spec, len(dataset), check)
    damage, saved = unopened + check.damage, {}
    if args.grid and stats.rows:
        shown = dataset[check.sound_rows(args.rows * args.cols)]
        saved["grid"] = _save(lambda: jd.show_examples(shown, args.rows, args.cols), args.grid)
    if args.plot and stats.rows:
        saved["plot"] = _save(stats.plot, args.plot)

    info = whole.info
    title = f"{whole._title if kind.startswith('tfds') else args.source} ({kind})"
    splits = ", ".join(f"{name} {rows:,}" for name, rows in info.splits.items())
    scope = "" if len(dataset) == len(whole) else f" of {len(whole):,}"
    lines = [one_line(title) + (f"; splits: {splits}" if splits else ""), repr(stats), ""]
    lines += [f"Saved {path}" for path in saved.values()]
    lines += [f"Checked {counted(len(dataset), 'record')}{scope}: {_verdict(damage)}"]
    lines += [f"  {_describe(item)}" for item in damage]
    data: dict[str, Any] = {
        "source": args.source,
        "format": kind,
        "splits": dict(info.splits),
        "rows": len(whole),
        "checked": len(dataset),
        "fields": stats.to_dict()["fields"],
        "damaged": [dataclasses.asdict(item) for item in damage],
        **saved,
    }
    return Report(data, "\n".join(lines), f"{args.source}: {_verdict(damage)}" if damage else "")


def _open(args: argparse.Namespace, kind: str) -> tuple[jd.Dataset, list[Damage]]:
    """The dataset, less any TFRecord files too damaged to open, which are reported."""
    try:
        return source.open_source(args, kind, cache=False), []
    except jd.DataError:
        if kind != "tfrecords" or len(paths := source.record_paths(args.source)) < 2:
            raise
        read = {"fields": args.fields, "image_size": args.image_size, "cache": False}
        damage = {}
        for path in paths:
            try:
                jd.from_tfrecords(path, cache=False)
            except jd.DataError as error:
                damage[path] = Damage(None, None, path, str(error))
        if not damage or len(damage) == len(paths):
            if len(damage) > 1:
                raise jd.DataError(" ".join(item.error for item in damage.values())) from None
            raise
    return jd.from_tfrecords([p for p in paths if p not in damage], **read), list(damage.values())


def _verdict(damage: list[Damage]) -> str:
    records = sum(item.count or 0 for item in damage)
    files = sum(item.count is None for item in damage)
    found = [(records, "damaged record"), (files, "unreadable file")]
    return " and ".join(counted(n, noun) for n, noun in found if n) or "none damaged"


def _describe(item: Damage) -> str:
    if item.row is None or item.count is None:
        return one_line(item.error)
    rows = f"row {item.row}" if item.count == 1 else f"rows {item.row}-{item.row + item.count - 1}"
    return f"{rows}: {one_line(item.error)}"


def _save(draw: Callable[[], "Figure"], path: str) -> str:
    import matplotlib
    import matplotlib.pyplot as plt

    matplotlib.use("Agg")
    with np.errstate(all="ignore"):
        figure = draw()
    # Matplotlib would add ".png" to a name without an ending.
    figure.savefig(path, dpi=110, format=None if os.path.splitext(path)[1] else "png")
    plt.close(figure)
    return path
