"""CSV files as a Dataset, one field per column."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from os.path import basename
from typing import Any

import numpy as np

from jaxdata._core.arrays import check_names
from jaxdata._core.columns import parse_json
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import Location, listing, unknown
from jaxdata._core.fields import JSON, Batch, Field, check_fields, check_spec
from jaxdata._core.fingerprint import array_digest, digest
from jaxdata._core.rows import Rows
from jaxdata._core.source import STRICT, Column, Decoding, FileVersion
from jaxdata._core.workers.threads import concurrently, default_threads
from jaxdata._io.paths import Format, Paths
from jaxdata._io.shards import FileSource, Shards
from jaxdata._sources.csv.options import CsvOptions, at_line
from jaxdata._sources.options import ReadOptions, load_files

FORMAT = Format((".csv", ".tsv"))


class CsvSource(FileSource):
    """Columns in memory. Text stays in Arrow's form, a fraction of the size of `str` objects."""

    cacheable = False
    known_by = "_columns"

    def __init__(self, versions: list[FileVersion], read: ReadOptions, options: CsvOptions) -> None:
        from jaxdata._sources.csv.columns import read_columns
        from jaxdata._sources.csv.text_table import read_table

        if len(versions) > 1:  # another file may make text of a column of fractions
            options = dataclasses.replace(options, floats=False)
        # Spark writes an empty file for a partition that has no rows.
        filled = [v for v in versions if v.size or "part-" not in basename(v.path)] or versions
        tables = concurrently(lambda each: read_table(each, options), filled, default_threads())
        counts = {table.path: len(table.lines) for table in tables}
        super().__init__(Shards(versions, [counts.get(each.path, 0) for each in versions]))
        # The values identify the data, so a cache of it outlives a file that is saved again.
        self.file_versions = ()
        self._lines = np.concatenate([table.lines for table in tables])
        names = list(options.names or tables[0].names)
        try:
            fields = _chosen_fields(names, len(tables[0].names), read)
        except ValueError as error:
            raise ValueError(f"{versions[0].path}: {error}") from None
        found = read_columns(tables, names, fields, options.decimal, self.locate)
        self._columns = {name: values for name, (values, _) in found.items()}
        self.spec = {name: field for name, (_, field) in found.items()}

    @functools.cached_property
    def fingerprint(self) -> str:
        # Saved states hold this digest, so it must not change. "T" is NumPy's StringDType.
        return digest(
            {
                name: array_digest(c if isinstance(c, np.ndarray) else np.array(c.to_pylist(), "T"))
                for name, c in self._columns.items()
            }
        )

    def is_decoded(self, rows: Rows, fields: Sequence[str]) -> bool:
        return True

    def column(self, rows: Rows, field: str) -> Column | None:
        return None if self.spec[field].dtype == object else Column(self._columns[field], rows)

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        batch = {}
        for name in fields:
            # Arrow would join the chunks at every `take`. Text that is never read is never copied.
            if hasattr(column := self._columns[name], "chunks"):
                self._columns[name] = column.combine_chunks()
            batch[name] = np.require(self._columns[name].take(rows), self.spec[name].dtype, "W")
            if self.spec[name] == JSON:
                batch[name] = parse_json(batch[name], self.locator(rows))
        return batch

    def locate(self, row: int) -> Location:
        return at_line(self.shards.versions[self.shards.shard_of(row)].path, self._lines[row])


def _chosen_fields(names: list[str], width: int, read: ReadOptions) -> dict[str, Field | None]:
    """The columns to keep, each with its field if `spec=` or `label=` gives one."""
    if not len(names) == len(set(names)) == width:
        raise ValueError(f"it has {width} columns; names= has {listing(names)}.")
    positions: dict[Any, str] = dict(enumerate(names * 2, -width))
    declared = {positions.get(key, key): field for key, field in read.spec.items()}
    for name, field in declared.items():
        if name not in names:
            raise ValueError(unknown("column", name, names))
        if field.shape or field.dtype.kind == "m":
            raise ValueError(f"A cell can't be read as {field}. Pass spec={{{name!r}: 'str'}}.")
    kept = check_fields(read.fields or names, dict.fromkeys(names))
    fields = {name: declared.get(name) for name in kept}
    check_names(dict.fromkeys(fields.keys() & {"_mask"}))  # `_id` and `_c0` are ordinary columns
    return fields


def from_csv(
    pattern_or_paths: Paths,
    *,
    label: str | int | None = None,
    classes: Sequence[str] | None = None,
    fields: Sequence[str] | None = None,
    spec: Mapping[str, Any] | None = None,
    header: bool | str = "auto",
    names: Sequence[str] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    quoting: bool | str = "auto",
    skip_rows: int | None = None,
    skip_after_header: int = 0,
    skip_footer: int | None = None,
    skip_blank_rows: bool | None = None,
    cache: bool | str = "auto",
) -> Dataset:
    """Read CSV files into memory: int64, float64 (missing is NaN), bool or `str` a column.

    A file that can be read in two ways raises a `DataError` with the argument that settles it.

    Args:
        pattern_or_paths: A file, a folder, a glob, a brace range, a URL, or a list of them.
        label: The name or position of a column, or the key of `key=value` folders, to make a
            class field. Whole numbers from 0 are class ids; other values are sorted into class
            names. An empty cell gives -1.
        classes: The label's class names in order, so that separate files agree.
        fields: The columns to keep.
        spec: A dtype or a `Field((), dtype)` for each column whose type should not be inferred.
            "datetime64[D]" and its like read ISO dates.
        header: Whether the first row names the columns. Without one they are "0", "1", ...
        names: Names for all the columns, in place of the file's.
        delimiter, decimal: Found from each file unless given.
        encoding: That of a file which is not UTF-8 and has no byte-order mark.
        quoting: False if a quote is an ordinary character, or "'" for single quotes. "auto" is
            True, but raises if quotes would join the lines of a tab-separated file.
        skip_rows: Lines above the table. By default, those that look like a title.
        skip_after_header: Lines between the header and the data, such as a row of units.
        skip_footer: Lines below the table. By default none, and a row of totals raises.
        skip_blank_rows: False keeps a row of empty cells, as missing values.
        cache: Taken as by the other loaders. The columns are in memory, so none is built.

    What is found, unless an argument says:
        - The delimiter is a comma, semicolon, tab or bar, whichever gives rows of equal width; else
          runs of spaces, if a column is then numbers.
        - Comments, and short lines above a header, are a title. Text above numbers is a header, and
          so is a first row of text unlike the rest of its column.
        - The decimal mark is told by values such as 1,5. If all are like 1,234 it raises, and so
          does a column with the other mark than the rest.
        - Blank rows, repeated headers and spaces around values are passed over. In a table of one
          column, an empty line above the last raises, and "" is a missing value.
        - An unclosed quote, a row of units below the header, and a last row that starts with Total
          or Sum raise.
        - An unnamed column, such as pandas' index, is called by its position, or "Unnamed: 0" if
          another has that name. Several files are joined by column name.

    Types:
        Codes such as 007, and whole numbers that would lose digits, stay text. Among numbers, an
        empty cell, NA, N/A, NaN, null, None and ? are NaN, or the `default` of the column's Field;
        among text they stay text. A datetime64 dtype turns times with a zone into UTC, and refuses
        to drop a time of day.

        A row of another width, a value that doesn't fit its dtype, a word among numbers, and
        amounts such as "4.5 kg", "$1,200" or "12%" raise. `spec={"price": "str"}` reads them as
        text.

    Labels:
        In a column of only -1 and 1, or -1, 0 and 1, each is a class. With `classes`, -1 and NA are
        no label unless listed. Without it, these raise: -1 among other ids, NA among names, a word
        among numbers, names that differ only in spelling or word order, lists of tags, and a column
        with no label at all.

    Speed:
        Arrow does the parsing. A file with padding around quotes, aligned columns or spare
        delimiters is first tidied row by row, which is several times slower.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("pets.csv").write_text("name;kg;kind\\nTom;4,5;cat\\nRex;31;dog\\n")
        >>> pets = jd.from_csv("pets.csv", label="kind")
        >>> pets.column("kg").tolist(), pets.spec["kind"].names
        ([4.5, 31.0], ('cat', 'dog'))
    """
    options = CsvOptions(
        header,
        None if names is None else list(names),
        delimiter,
        decimal,
        encoding,
        quoting,
        skip_rows,
        skip_after_header,
        skip_footer,
        skip_blank_rows,
        floats=not spec and classes is None,
    )
    if classes is not None and (label is None or len(set(classes)) != len(classes)):
        raise ValueError("classes= needs label=, and each class name once.")
    declared: dict[Any, Field] = check_spec(spec or {})
    if label is not None:
        known = getattr(declared.get(label), "names", None) if classes is None else classes
        declared[label] = Field((), np.int64, names=known, kind="label")
    read = ReadOptions.of({"fields": fields, "cache": cache}, declared)
    return load_files(pattern_or_paths, FORMAT, read, functools.partial(CsvSource, options=options))
