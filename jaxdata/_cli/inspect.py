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

import jaxdata as jd
from jaxdata._cli import source
from jaxdata._cli.check import check_file
from jaxdata._cli.common import Report, at_least, counted, one_line
from jaxdata._core.transforms.drop_damaged import Check, Damage
from jaxdata._inspect.pictures import picture_fields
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
        _check_picture_path(path)
    kind = source.kind_of(args)
    whole, damage = _open(args, kind)
    data: dict[str, Any] = {"source": args.source, "format": kind}
    data |= {"splits": {}, "rows": 0, "checked": 0, "fields": {}}
    lines = []
    if whole is not None:
        if args.grid and not picture_fields(whole.spec):
            raise ValueError(f"{args.source} has no picture field for --grid. Try --plot.")
        dataset = whole[: args.limit]
        check = Check(dataset._view)
        stats = Statistics(dataset.spec, len(dataset), check)
        saved = _draw(args, dataset, check, stats) if stats.rows else {}
        data |= {"splits": dict(whole.info.splits), "rows": len(whole), "checked": len(dataset)}
        data |= {"fields": stats.to_dict()["fields"], **saved}
        title = f"{whole._title if kind.startswith('tfds') else args.source} ({kind})"
        splits = ", ".join(f"{name} {rows:,}" for name, rows in whole.info.splits.items())
        lines = [one_line(title) + (f"; splits: {splits}" if splits else ""), repr(stats), ""]
        lines += [f"Saved {path}" for path in saved.values()]
        scope = "" if len(dataset) == len(whole) else f" of {len(whole):,}"
        checked = f"Checked {counted(len(dataset), 'record')}{scope}: {_verdict(check.damage)}"
        lines += [checked, *(f"  {_describe(item)}" for item in check.damage)]
    if damage:
        lines += ["In files that can't be opened, and so are left out of the statistics:"]
        lines += [f"  {_describe(item)}" for item in damage]
    if whole is not None:
        # With files left out, row numbers would mislead; the locations are still true.
        damage += [dataclasses.replace(d, row=None) if damage else d for d in check.damage]
    data["damaged"] = [dataclasses.asdict(item) for item in damage]
    return Report(data, "\n".join(lines), f"{args.source}: {_verdict(damage)}" if damage else "")


def _check_picture_path(path: str) -> None:
    """Fail now rather than after the pass, whose report would be lost."""
    from matplotlib.backend_bases import FigureCanvasBase

    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise ValueError(f"Can't write {path}: there is no folder {folder}.")
    if os.path.isdir(path):
        raise ValueError(f"Can't write {path}: it is a folder. Name a file, such as examples.png.")
    ending = os.path.splitext(path)[1]
    if ending and ending[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"Can't write {path}: {ending} is no picture format. Use .png or .pdf.")


def _draw(
    args: argparse.Namespace, dataset: jd.Dataset, check: Check, stats: Statistics
) -> dict[str, str]:
    saved = {}
    if args.grid:
        shown = dataset[check.sound_rows(args.rows * args.cols)]
        saved["grid"] = _save(lambda: jd.show_examples(shown, args.rows, args.cols), args.grid)
    if args.plot:
        saved["plot"] = _save(stats.plot, args.plot)
    return saved


def _open(args: argparse.Namespace, kind: str) -> tuple[jd.Dataset | None, list[Damage]]:
    """The dataset, less any TFRecord files too damaged to open, and the damage in those."""
    if kind != "tfrecords":
        return source.open_source(args, kind, cache=False), []
    paths, damage = _record_files(args.source)
    while paths:
        try:
            return source.open_source(args, kind, source=paths, cache=False), damage
        except jd.DataError as error:
            # Without a record, the fault is not in one file's content: two may disagree.
            if error.path is None or error.path not in paths or error.record is None:
                raise
            damage += check_file(error.path) or [Damage(None, None, error.path, str(error))]
            paths.remove(error.path)
    return None, damage


def _record_files(pattern: str) -> tuple[list[str], list[Damage]]:
    """The files to check, even if their set of shards is incomplete, which is reported."""
    from jaxdata._io import files, patterns
    from jaxdata._sources.records.paths import record_paths

    try:
        return record_paths(pattern), []
    except jd.DataError as error:
        path = files.normalize(pattern)
        if not (paths := patterns.glob(files.join(path, "*-of-*") if files.is_dir(path) else path)):
            raise
        return paths, [Damage(None, None, pattern, str(error))]


def _verdict(damage: list[Damage]) -> str:
    records = sum(item.count or 0 for item in damage)
    files = sum(item.count is None for item in damage)
    found = [(records, "damaged record"), (files, "unreadable file")]
    return " and ".join(counted(n, noun) for n, noun in found if n) or "none damaged"


def _describe(item: Damage) -> str:
    several = f"{item.count:,} records: " if (item.count or 0) > 1 else ""
    return several + one_line(item.error)


def _save(draw: Callable[[], "Figure"], path: str) -> str:
    import matplotlib
    import matplotlib.pyplot as plt

    matplotlib.use("Agg")
    figure = draw()
    # Matplotlib would add ".png" to a name without an ending.
    figure.savefig(path, dpi=110, format=None if os.path.splitext(path)[1] else "png")
    plt.close(figure)
    return path
