"""JSON Lines, with an object on each line, and JSON files that are one array of objects."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.columns import Nesting, null_advice
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import DataError, Location, listing
from jaxdata._core.fields import Batch, join
from jaxdata._core.rows import in_pieces
from jaxdata._core.source import STRICT, Decoding, FileVersion
from jaxdata._io import names
from jaxdata._io.access import check_unchanged
from jaxdata._io.indexed import IndexedShards
from jaxdata._io.paths import Format, Paths
from jaxdata._sources.defaults import defaults_of
from jaxdata._sources.options import ReadOptions, load_files
from jaxdata._sources.text import parsing
from jaxdata._sources.text.columns import json_column
from jaxdata._sources.text.inference import choose_fields
from jaxdata._sources.text.json_index import JsonScan
from jaxdata._sources.text.lines import LineSource, check_encoding
from jaxdata._sources.text.survey import ITEMS, Survey

FORMAT = Format((".jsonl", ".ndjson", ".json"))
# Less is parsed sooner than Arrow is imported.
_MIN_ARROW_BYTES = 8 << 20
_MAX_HELD_BYTES = 256 << 20
_WRAPPERS = ("data", "rows", "records", "examples")
_LEAVE_OUT = "If it is no shard of the data, pass a glob or a list that leaves it out."


def from_jsonl(
    pattern_or_paths: Paths,
    *,
    spec: Mapping[str, Any] | None = None,
    encoding: str = "utf-8",
    **read: Any,
) -> Dataset:
    r"""JSON Lines files, or JSON files that are one array of objects, with a field for each key.

    Types are learnt from every row, in one pass whose result is kept in the cache. Nested keys are
    joined with "/". A null or missing float is NaN, a label -1, text "" and a list empty; any other
    takes its field's default, or raises.

    Args:
        pattern_or_paths: A path or URL, a glob, a brace range or a folder, or a list of those.
        spec: Fields or dtypes to declare rather than infer: for a default, class names, a narrower
            dtype, numbers that are stored as text, or "json" to keep a value whole.
        encoding: The encoding of files without a byte-order mark.
        **read: `fields` to keep, and `cache`: "auto", True or False.

    Types:
        Values equal those of Python's `json`. A folder stands for its .jsonl, .ndjson and .json
        files, whose keys may differ. Blank lines are no rows.

        - Integers are int64, or uint64 if need be; numbers with fractions are float64.
        - A list adds an axis, of fixed length if it holds numbers and always as many.
        - An object with over 256 keys in all, or a value nested over 16 deep, is its JSON as `str`.
        - A key that is always null or empty is left out.

    Declared fields:
        `names` makes a label of class names or ids. "str" takes anything, and gives the JSON of
        what is not text. A numeric dtype also parses text such as "3", where "" and "N/A" are
        missing. A narrower float rounds; a number that an integer dtype can't hold exactly raises.

    What raises on opening:
        - A key with values of two types.
        - A key whose text is all numbers ("3") or amounts ("4.5 kg"). Declare "float64" or "str".
          Ids need neither: digits with a leading zero or over 15 of them, and keys that end in a
          word such as id, code, name or text.
        - A file that seems to be metadata: it shares no key with the largest, or is a .json file of
          one object that differs from it. Pass a glob or a list without it.
        - A single object that seems to be a table, as from `df.to_json()`. Write it with
          `orient="records"`; or if it is one row, name its keys in `fields`.
        - A file whose lines are mostly no JSON objects, or an array that is cut short. Single bad
          lines raise when they are read, so `drop_damaged()` can leave them out.

    Limits:
        A row may have 64 MiB, and the outermost objects 10,000 keys. Encodings and saved states are
        as for `from_text`. From 8 MiB, Arrow does the first pass on all cores. Up to 256 MiB of
        local files without `spec` then stay in memory until they have been read once.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("a.jsonl").write_text('{"say": "hi", "meta": {"stars": "5"}}\n')
        >>> rows = jd.from_jsonl("a.jsonl", spec={"meta/stars": "int32"})
        >>> rows.column("say").tolist(), rows.column("meta/stars").tolist()
        (['hi'], [5])
    """
    check_encoding(encoding)
    return load_files(
        pattern_or_paths,
        FORMAT,
        ReadOptions.of(read, spec, images=False),
        lambda versions, options: JsonSource(versions, options, encoding),
    )


class JsonSource(LineSource):
    """Objects, parsed as they are read. The first pass takes them from the scan, if it ran here."""

    def __init__(self, versions: list[FileVersion], options: ReadOptions, encoding: str) -> None:
        arrow, size = None, sum(version.size for version in versions)
        if size >= _MIN_ARROW_BYTES:
            from jaxdata._sources.text.arrow_lines import ArrowLines

            arrow = ArrowLines(0 if options.spec or size > _MAX_HELD_BYTES else _MAX_HELD_BYTES)
        self.shards = shards = IndexedShards(versions, JsonScan(arrow=arrow), encoding=encoding)
        shards.require_rows("JSON object")
        surveys = [json.loads(file.index["survey"].tobytes()) for file in shards.files]
        root = Survey()
        for shard, survey in enumerate(surveys):
            start = int(shards.edges[shard])
            # A file in another format has a few lines that are objects, at most.
            first_bad, bad = survey["types"].get("str", (0, 0))
            if 2 * bad > shards.counts[shard]:
                raise self._bad_row(start + first_bad, _LEAVE_OUT)
            root.merge(survey, start)
        _refuse_strays(shards, [survey["members"].keys() for survey in surveys])
        if max(shards.counts) == 1 and not options.fields:
            self._refuse_table()
        self.spec, self._steps = choose_fields(root, options, self.locate)
        super().__init__(shards, ["jsonl", defaults_of(self.spec)], encoding)
        self._held: Any = arrow.rows(version.path for version in versions) if arrow else ()
        self._unread = len(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": ()}

    def _parse(self, rows: Any) -> list[Any]:
        """The object of each row, or else what is wrong with it."""
        return [*map(parsing.parse, self.shards.read_rows(np.asarray(rows)).tolist())]

    def _refuse_table(self) -> None:
        (row,), place = self._parse([0]), self.locate(0)
        if _is_table(row, alone=len(self) == 1 and names.suffix(str(place.path)) == ".json"):
            raise place.error(
                "this one object seems to hold a whole table. Write its rows as an array of "
                'objects, as in df.to_json(path, orient="records"). If it is one row, pass '
                f"fields={[*row]!r:.500}."
            )

    def _bad_row(self, row: int, advice: str) -> DataError:
        (problem,) = self._parse([row])
        return self.locate(row).error(f"{problem} {advice}")

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        # Lines are parsed whole, however small the fields that are asked for.
        parts = [*in_pieces(rows, 2 * self.preferred_read_rows)] or [rows]
        return join([self._read(part, fields) for part in parts])

    def _read(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        held, self._unread = self._held, self._unread - len(rows)
        if self._unread <= 0:
            self._held = ()
        if len(held) == len(self) and set(np.diff(rows).tolist()) == {1} and not self.remote:
            return self._decode(held.slice(rows[0], len(rows)).combine_chunks(), rows, fields)
        objects, batch = self._parse(rows), {}
        for i, value in enumerate(objects):
            if type(value) is not dict:
                raise self._bad_row(rows[i], "drop_damaged() leaves such rows out.")
        for name in fields:
            key, *steps = self._steps[name]
            values = [each.get(key) for each in objects]
            batch[name] = json_column(values, steps, name, self.spec[name], self.locator(rows))
        return batch

    def _decode(self, array: Any, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        from jaxdata._sources.arrow.values import ArrowField, decode

        for shard in np.unique(self.shards.shard_of(rows)):
            check_unchanged(self.shards.versions[shard])
        batch, place, nesting = {}, self.locate(0), Nesting(self.locator(rows))
        for name in fields:
            steps = tuple(None if step == ITEMS else step for step in self._steps[name])
            found = ArrowField(name, name, place, steps, self.spec[name].shape, self.spec[name])
            batch[name] = decode(array, found, nesting, null_advice)
        return batch


def _is_table(row: dict[str, Any], alone: bool) -> bool:
    """Whether an object is in one of pandas' other orients, or wraps a list of rows.

    Lists of one length, or a list of objects under any name, are also what a sound file for each
    row holds, so they count only in a `.json` file that is `alone`.
    """
    values = [*row.values()]
    for key, value in row.items():
        is_rows = isinstance(value, list) and set(map(type, value)) == {dict}
        if is_rows and (key in _WRAPPERS or (alone and len(row) == 1)):
            return True
    types = set(map(type, values))
    if types == {dict}:  # by column or by index
        same_keys = len(set(map(frozenset, values))) == 1
        return same_keys and (len(row) > 1 or "0" in values[0])
    if types == {list} and len(row) > 1:
        return row.keys() >= {"columns", "data"} or (alone and len(set(map(len, values))) == 1)
    return False


def _refuse_strays(shards: IndexedShards, keys: list[Any]) -> None:
    """Refuse a file that describes the data, and would otherwise give rows of missing values.

    That is one which shares no key with the file of the most rows, or a `.json` file of one object
    that differs from that file in its ending or by a key of its own.
    """
    main = int(np.argmax(shards.counts))
    main_path = shards.versions[main].path
    for version, own, count in zip(shards.versions, keys, shards.counts, strict=True):
        lone = count == 1 < shards.counts[main] and names.suffix(version.path) == ".json"
        differs = own - keys[main] or names.suffix(main_path) not in (".json", "")
        if (own and own.isdisjoint(keys[main])) or (lone and differs):
            raise Location.of(version.path).error(
                f"it seems to be metadata: it has the keys {listing(own, 5)}, and {main_path} has "
                f"{listing(keys[main], 5)}. {_LEAVE_OUT}"
            )
