"""Parquet files laid end to end."""

import contextlib
import dataclasses
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._core.errors import Location
from jaxdata._core.fingerprint import digest
from jaxdata._core.rows import grouped
from jaxdata._core.source import Checksums, FileVersion
from jaxdata._core.workers.threads import concurrently
from jaxdata._io import files, remote
from jaxdata._sources.arrow import parquet_column, values
from jaxdata._sources.arrow.parquet_column import ParquetColumn
from jaxdata._sources.arrow.parquet_file import ParquetFile
from jaxdata._sources.arrow.schema import Leaf, features_of, leaves_of, plain_type
from jaxdata._sources.arrow.table import Chunks, Found, Table
from jaxdata._sources.records.checksums import checksums_of

# Up to this many rows in order are what a pass reads to learn the size of a row.
_SAMPLE_ROWS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class _Window:
    """Distinct, ascending rows of some columns, in memory."""

    rows: np.ndarray
    columns: dict[str, Chunks]


class ParquetTable(Table):
    """The columns that files have in common.

    Args:
        versions: The files, in order.
        fields: The fields or groups that are to be read, if not all. Only these must agree.
        keep: Whether local copies belong in the shared cache.
    """

    def __init__(
        self, versions: Sequence[FileVersion], fields: Sequence[str] | None, keep: bool
    ) -> None:
        self.file_versions = versions
        self.remote, self._keep = any(files.is_remote(v.path) for v in versions), keep
        self._files = concurrently(ParquetFile, self.file_versions, remote.REQUESTS * self.remote)
        self._edges = np.cumsum([0, *map(len, self._files)])
        self.schema, self.features = _common_schema(self._files, fields)
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["_columns", "_windows", "_lock"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._columns: dict[tuple[int, str], ParquetColumn] = {}
        self._windows: weakref.WeakSet[_Window] = weakref.WeakSet()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return int(self._edges[-1])

    def locate(self, row: int) -> Location:
        """The file of a row, and its row there."""
        file = int(self._edges.searchsorted(row, "right")) - 1
        return self._files[file].locate(int(row - self._edges[file]))

    def fingerprint(self) -> str:
        """A digest of the footers."""
        return digest([file.digest for file in self._files])

    def checksums(self) -> frozenset[Checksums]:
        """Digests of the files' bytes."""
        return frozenset([checksums_of(self.file_versions)])

    def _column(self, file: int, name: str) -> ParquetColumn:
        with self._lock:
            if (file, name) not in self._columns:
                # A wide table's pieces are smaller, so that a few of each column stay in memory.
                share = parquet_column.MEMORY_BYTES // (4 * len(self.schema))
                size = min(parquet_column.PIECE_BYTES, share)
                kind = plain_type(self.schema.field(name).type, large=True)
                column = ParquetColumn(self._files[file], name, kind, size, self._keep)
                self._columns[file, name] = column
            return self._columns[file, name]

    def find(self, column: str, rows: np.ndarray) -> Iterator[Found]:
        """The arrays that hold these rows: in a window if one has them, or else in the files."""
        with self._lock:
            windows = [window for window in self._windows if column in window.columns]
        todo = np.arange(len(rows))
        for window in windows:
            at = window.rows.searchsorted(rows[todo]).clip(max=len(window.rows) - 1)
            held = window.rows[at] == rows[todo]
            yield from _among(window.columns[column].find(at[held]), todo[held])
            todo = todo[~held]
        sample = 1 < len(rows) <= _SAMPLE_ROWS and bool((rows[1:] > rows[:-1]).all())
        for file, at in grouped(self._edges.searchsorted(rows[todo], "right") - 1):
            stored = self._column(file, column)
            with stored.sampling() if sample else contextlib.nullcontext():
                found = stored.find(rows[todo[at]] - self._edges[file], copy=not sample)
                yield from _among(found, todo[at])

    def prefetch(self, rows: np.ndarray, columns: Sequence[str]) -> object:
        """Decode each row group that these rows lie in once, and keep only the rows."""
        rows = np.unique(rows)
        runs = []
        for file, at in grouped(self._edges.searchsorted(rows, "right") - 1):
            own = rows[at] - self._edges[file]
            groups = self._files[file].edges.searchsorted(own, "right")
            runs += [(file, own[part]) for _, part in grouped(groups)]

        def fetch(job: tuple[str, int, np.ndarray]) -> list[pa.Array]:
            name, file, own = job
            found = self._column(file, name).find(own, copy=not self.remote)
            return [values.take(array, items) for array, items, *_ in found]

        jobs = [(name, *run) for name in columns for run in runs]
        parts: dict[str, list[pa.Array]] = {name: [] for name in columns}
        fetched = concurrently(fetch, jobs, remote.DOWNLOADS * self.remote)
        for (name, *_), arrays in zip(jobs, fetched, strict=True):
            parts[name] += arrays
        if self.remote and any(self._column(file, name).is_wasteful for name, file, _ in jobs):
            size = 4 * max(int(np.diff(file.edges).max(initial=1)) for file in self._files)
            warnings.warn(
                "These blocks are much smaller than the Parquet row groups, so each group is "
                f"downloaded many times an epoch. Use jaxdata.Blocks(size={size}, window=2).",
                stacklevel=2,
            )
        window = _Window(rows, {name: Chunks(arrays) for name, arrays in parts.items()})
        if len(rows):
            with self._lock:
                self._windows.add(window)
        return window


def _among(found: Iterator[Found], positions: np.ndarray) -> Iterator[Found]:
    return (Found(array, items, positions[at], memo) for array, items, at, memo in found)


def _within(name: str, group: str) -> bool:
    return name == group or name.startswith(f"{group}/")


def _common_schema(
    shards: Sequence[ParquetFile], fields: Sequence[str] | None
) -> tuple[pa.Schema, dict[str, Any]]:
    """The schema and the features of files that agree. A column that is all null fits any."""
    distinct: list[tuple[pa.Schema, dict[str, Any], dict[str, Leaf], str]] = []
    for file in shards:
        path, schema = file.version.path, file.schema()
        try:
            features = features_of(schema)
            if not any(schema.equals(seen[0]) and features == seen[1] for seen in distinct):
                distinct.append((schema, features, leaves_of(schema, features), path))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Location(path, path).error(f"{error}. Write the file again.") from None
    asked = [fields] if isinstance(fields, str) else fields
    columns, features = [], {}
    for name in dict.fromkeys(leaf.column for seen in distinct for leaf in seen[2].values()):
        own = [{n: x for n, x in seen[2].items() if x.column == name} for seen in distinct]
        best = max(range(len(own)), key=lambda i: (sum(bool(x.field) for x in own[i].values()),
                                                   bool(own[i])))  # fmt: skip
        if asked is None or any(_within(n, group) for n in own[best] for group in asked):
            for leaves, seen in zip(own, distinct, strict=True):
                _check_alike(own[best], distinct[best][3], leaves, seen[3])
        columns.append(distinct[best][0].field(name))
        features |= {k: v for k, v in distinct[best][1].items() if k == name}
    return pa.schema(columns), features


def _check_alike(
    model: Mapping[str, Leaf], model_path: str, leaves: Mapping[str, Leaf], path: str
) -> None:
    nulls = [name for name, leaf in leaves.items() if leaf.field is None]
    for name in {**model, **leaves}:
        if any(_within(name, null) for null in nulls) or model.get(name) == leaves.get(name):
            continue
        here, there = (str(x[name].field) if name in x else "absent" for x in (leaves, model))
        problem = f"{name!r} is {here} here, but {there} in {model_path}"
        if here == there:
            problem = f"{name!r} has other class names or nesting here than in {model_path}"
        raise Location(path, path).error(
            f"{problem}. Read these files apart, or leave the column out with fields=."
        )
