"""From SOURCE and the flags that say how to read it to a Dataset."""

import argparse
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from inspect import signature
from typing import Any

import jaxdata as jd
from jaxdata import Dataset
from jaxdata._cli.flags import READ_FLAGS, declare, path_or_url
from jaxdata._cli.formats import HELP, LOADERS, detect
from jaxdata._core.errors import listing, unknown
from jaxdata._io.paths import find_files


def add_source(parser: ArgumentParser, **source_options: Any) -> None:
    """Declare SOURCE, and the flags for reading it. Only those that are given get a value."""
    parser.add_argument("source", type=path_or_url, metavar="SOURCE", help=HELP, **source_options)
    group = parser.add_argument_group("reading SOURCE", argument_default=argparse.SUPPRESS)
    group.add_argument("--format", choices=LOADERS, default=None, help="(default: by the files)")
    declare(group, READ_FLAGS)
    group.add_argument("--token-dtype", dest="dtype", help="the same as --dtype")


class Loader:
    """The loader for SOURCE, with the arguments that the flags give it.

    Attributes:
        format: One of `formats.LOADERS`.
        given: The value of each flag that was given, by the name of its argument.
    """

    def __init__(self, args: Namespace, handled: Collection[str] = ()) -> None:
        """Refuse flags that would do nothing, unless they are `handled` by the command."""
        self.path = args.source
        self.given = {name: value for name, value in vars(args).items() if name in READ_FLAGS}
        self.format = args.format or self._format_by_flags() or detect(self.path)
        self._load = getattr(jd, LOADERS[self.format])
        self._accepted = {*signature(self._load).parameters, "fields", "cache"}
        if self.format not in ("csv", "jsonl", "text", "tokens", "audio", "numpy", "hdf5", "zarr"):
            self._accepted.add("image_size")
        if self.format in ("parquet", "huggingface", "webdataset"):
            self._accepted.add("sample_rate")
        for name in self.given:
            if name not in self._accepted and name not in handled:
                raise ValueError(
                    f"--{name.replace('_', '-')} is for other formats, and {self.path} is "
                    f"{self.format}. Leave it out, or set --format."
                )

    def _format_by_flags(self) -> str | None:
        """Bare tokens, prose and annotations can't be told by their first bytes."""
        given = self.given.keys()
        if given & {"eos", "bos"} or ("dtype" in given and not os.path.isdir(self.path)):
            return "tokens"
        if "images" in given:
            return "coco"
        return "text" if "separator" in given else None

    def open(self, path: Any = None, **changes: Any) -> Dataset:
        """SOURCE, or another path like it. `changes` replace flags, where the format has them."""
        given = self.given | changes
        options = {name: given[name] for name in self._accepted.intersection(given)}
        if "spec" in options:
            options["spec"] = dict(options["spec"])
        if len(options.get("columns", ())) > 2:  # a column for each tag
            file, *tags = options["columns"]
            options["columns"] = file, tags
        return self._load(path or self.path, **options)

    def columns(self) -> list[str]:
        """The names of a CSV's columns, found without typing or refusing any cell."""
        from jaxdata._sources.csv.from_csv import FORMAT
        from jaxdata._sources.csv.options import CsvOptions
        from jaxdata._sources.csv.text_table import read_table

        dialect = {name: value for name, value in self.given.items() if hasattr(CsvOptions, name)}
        first = find_files(self.path, FORMAT).versions[0]
        return dialect.get("names") or read_table(first, CsvOptions(**dialect)).names


def match_columns(wanted: Collection[str], columns: Collection[str], where: str) -> list[str]:
    """The column for each name: the very same, or else the one that differs only in case."""
    matches = []
    for name in wanted:
        alike = [column for column in columns if column.casefold() == name.casefold()]
        found = [name] if name in columns else [c for c in alike if c not in wanted]
        if not found:
            raise ValueError(f"{where}: {unknown('field', name, columns)}")
        if len(found) > 1 or found[0] in matches:
            raise ValueError(
                f"{where}: {name!r} matches {listing(found)} only apart from case, which leaves "
                "two readings. Spell the names exactly alike."
            )
        matches += found
    return matches


def renamed(dataset: Dataset, names: Collection[str], where: str) -> Dataset:
    """The fields that `match_columns` finds for these names, under these names."""
    columns = match_columns(names, dataset.spec, where)
    dataset = dataset.select(*columns)
    if columns == list(names):
        return dataset
    return dataset.map(lambda batch: dict(zip(names, batch.values(), strict=True)), batched=True)
