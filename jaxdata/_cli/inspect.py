"""Show a source's fields and statistics, and check every record.

Every record is read from its file and decoded, past any cache. Damaged ones are all listed
and left out of the statistics, and the exit status is then 1.

A shard that is cut short is one entry, and all its records count as damaged. A TFRecord file
that can't be opened has only its checksums checked. A malformed CSV file, or a TFDS dataset that
lacks a shard, stops the command at that fault.

With --json, 'damaged' is a list of 'location', 'error', 'count' (records; null for a whole file)
and 'row' (the first of them; null when a file had to be left out).

--step opens the run's data again, and refuses if that has changed. It can't open a run with
--spec, or with a URL that has a password or query, as those are not stored.

examples:
  jaxdata inspect fashion_mnist --split test --grid examples.png
  jaxdata inspect 'data/train-*.tfrecord' --json
  jaxdata inspect runs/cnn --step 900
"""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import jaxdata as jd
from jaxdata._cli.check import open_readable_files
from jaxdata._cli.common import Report, counted
from jaxdata._cli.flags import count, declare, whole
from jaxdata._cli.messages import one_line
from jaxdata._cli.source import Loader, add_source
from jaxdata._cli.train import rows_of_step
from jaxdata._core.transforms.drop_damaged import Check, Damage
from jaxdata._inspect.pictures import picture_fields, sound_fields
from jaxdata._inspect.statistics import Statistics


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_source(parser)
    declare(
        parser,
        {
            "grid": (str, "save a grid of the first pictures in this file (.png, .pdf, .svg)"),
            "plot": (str, "save class counts and histograms in this file"),
            "rows": (count, "rows in the grid", 3),
            "cols": (count, "columns in the grid", 5),
            "limit": (count, "read only this many records"),
            "step": (whole, "SOURCE is a run of jaxdata train: list the rows of this step"),
        },
    )


def run(args: Namespace) -> Report:
    """Make one pass over the source."""
    if args.step is not None:
        return rows_of_step(args.source, args.step)
    if args.grid or args.plot:
        import matplotlib

        matplotlib.use("Agg")
    loader = Loader(args)
    is_records = loader.format == "tfrecords"
    source, unopened = open_readable_files(loader) if is_records else (loader.open(cache=False), [])
    data = {"source": args.source, "format": loader.format}
    data |= {"splits": {}, "rows": 0, "checked": 0, "fields": {}}
    lines, damage = [], []
    if source is not None:
        if args.grid and not picture_fields(source.spec) + sound_fields(source.spec):
            raise ValueError(f"{args.source} has no picture or sound for --grid. Try --plot.")
        dataset = source[: args.limit]
        check = Check(dataset._view)
        stats = Statistics(dataset.spec, len(dataset), check)
        saved = {}
        if args.grid and stats.rows:
            shown = dataset[check.readable][: args.rows * args.cols]
            saved["grid"] = _save(jd.show_examples(shown, args.rows, args.cols), args.grid)
        if args.plot and stats.rows:
            saved["plot"] = _save(stats.plot(), args.plot)
        splits = dict(source.info.splits)
        data |= {"splits": splits, "rows": len(source), "checked": len(dataset)}
        data |= {"fields": stats.to_dict()["fields"], **saved}
        title = f"{source._title if 'tfds' in loader.format else args.source} ({loader.format})"
        if splits:
            title += "; splits: " + ", ".join(f"{s} {n:,}" for s, n in splits.items())
        scope = "" if len(dataset) == len(source) else f" of {len(source):,}"
        damage = check.damage
        lines = [
            one_line(title),
            f"{stats!r}\n",
            *(f"Saved {path}" for path in saved.values()),
            f"Checked {counted(len(dataset), 'record')}{scope}: {_verdict(damage)}",
            *map(_describe, damage),
        ]
    if unopened:
        lines.append("In files that can't be opened, and so are left out of the statistics:")
        lines += map(_describe, unopened)
        # With files left out, row numbers would mislead; the locations are still true.
        damage = [replace(item, row=None) for item in unopened + damage]
    data["damaged"] = [vars(item) | {"error": one_line(item.error)} for item in damage]
    return Report(data, "\n".join(lines), f"{args.source}: {_verdict(damage)}" if damage else "")


def _save(figure: Any, path: str) -> str:
    # Matplotlib would add ".png" to a name without an ending.
    figure.savefig(path, dpi=110, format=Path(path).suffix[1:] or "png")
    return path


def _verdict(damage: list[Damage]) -> str:
    found = {
        "damaged record": sum(item.count or 0 for item in damage),
        "unreadable file": sum(item.count is None for item in damage),
    }
    return " and ".join(counted(n, noun) for noun, n in found.items() if n) or "none damaged"


def _describe(item: Damage) -> str:
    several = f"{item.count:,} records: " if (item.count or 0) > 1 else ""
    return f"  {several}{one_line(item.error)}"
