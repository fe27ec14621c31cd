"""Parquet files as a Dataset."""

import glob
import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import listing
from jaxdata._core.fields import Field
from jaxdata._io import files, patterns
from jaxdata._io.patterns import Paths, find_paths, versions_of
from jaxdata._sources.arrow.parquet_table import ParquetTable
from jaxdata._sources.arrow.source import ArrowSource
from jaxdata._sources.options import ReadOptions
from jaxdata._sources.records.example.shard_metadata import ShardName
from jaxdata._sources.records.paths import record_paths


def from_parquet(
    pattern_or_paths: Paths, *, spec: Mapping[str, Field] | None = None, **read: Any
) -> Dataset:
    """The rows of Parquet files, local or remote, reading only the columns that are used.

    Members of structs are joined with "/", lists vary in length, and dates become datetime64.
    Hugging Face's class names, images and fixed arrays are recognised.

    Args:
        pattern_or_paths: A file, a glob, a folder or a list of them.
        spec: Fields to declare rather than infer: a default for nulls, a fixed length, another
            dtype, class names for a text column, or `kind="image"` for a binary one.
        **read: `fields`, `image_size`, `fast_decode` and `cache`, as for `load`.
    """
    options = ReadOptions.of(read)
    paths = _paths(pattern_or_paths)
    table = ParquetTable(versions_of(paths), options.fields, keep=bool(options.cache))
    source = ArrowSource(table, table.features, spec, options)
    one = isinstance(pattern_or_paths, str | os.PathLike)
    return source.dataset(options, os.fspath(pattern_or_paths) if one else paths[0])  # type: ignore[arg-type]


def _paths(given: Paths) -> list[str]:
    if not isinstance(given, str | os.PathLike) or "{" in str(given):
        return find_paths(given, [".parquet"])
    folder = files.normalize(given)
    if (re.search(r"[*?[]", folder) and files.is_remote(folder)) or not files.is_dir(folder):
        return record_paths(given)
    pattern = files.join(glob.escape(folder), "**", "*.parquet")
    found = record_paths(pattern if patterns.glob(pattern) else folder)
    # Spark keeps unfinished work, and Delta Lake its log, under such names.
    paths = [path for path in found if not re.search(r"/[_.]", path[len(folder) :])]
    if sets := sorted({os.path.basename(n.prefix) for n in map(ShardName.of, paths) if n})[1:]:
        warnings.warn(
            f"{folder} holds several sets of shards, which are all read. For one split, pass a "
            f"glob such as '{folder}/**/{sets[-1]}-*'.",
            stacklevel=3,
        )
    if keys := {
        key for path in paths for key in re.findall(r"/(\w+)=[^/]*(?=/)", path[len(folder) :])
    }:
        warnings.warn(
            f"{listing(sorted(keys))} in the names of the folders under {folder} give no fields. "
            "To keep them, read each folder, and use with_columns and concat.",
            stacklevel=3,
        )
    return paths or found
