"""JSON Lines: an object on each line."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import DataError, Location, log, unknown
from jaxdata._core.fields import Batch, Field, Spec, check_fields, check_spec, join
from jaxdata._core.source import STRICT, Decoding
from jaxdata._io.indexed import IndexedFiles
from jaxdata._io.patterns import Paths
from jaxdata._sources.options import ReadOptions
from jaxdata._sources.text import parsing
from jaxdata._sources.text.columns import column
from jaxdata._sources.text.lines import Cutter, Lines, line_place, open_lines
from jaxdata._sources.text.survey import MAX_KEYS, Leaf, Steps, Survey, leaves


def from_jsonl(
    pattern_or_paths: Paths,
    *,
    spec: Mapping[str, Field] | None = None,
    encoding: str = "utf-8",
    **read: Any,
) -> Dataset:
    """JSON Lines files, plain, gzip or zstd, with a field for each key.

    Types are learnt from every line, in one pass whose result is kept in the cache. Nested keys are
    joined with "/". A null or missing float is NaN, a label -1, text "" and a list empty; any other
    takes its field's default, or raises.

    Args:
        pattern_or_paths: A path or URL, a glob, a brace range or a folder, or a list of those.
        spec: Fields to declare rather than infer: for a default, class names, a narrower dtype,
            or `str` to keep any value as JSON text.
        encoding: The files' encoding.
        **read: `fields` and `cache`, as for `load`.
    """
    options, declared = ReadOptions.of(read), check_spec({} if spec is None else spec)
    files = open_lines(pattern_or_paths, [".jsonl", ".ndjson", ".json"], _Scan(), encoding)
    files.require_rows("JSON object")
    source = JsonLines(files, *_fields(files, declared, options.fields))
    source.report_bad_lines()
    return options.dataset(source, files.files[0].path, [source.settings, encoding])


def _find_ends(data: bytes) -> np.ndarray:
    return np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1


@dataclasses.dataclass(frozen=True)
class _Scan:
    """Blank lines are no rows. Bad ones are, so that `drop_damaged` can leave them out."""

    version: str = "jsonl 1"

    def __call__(self, file: BinaryIO, path: str) -> Batch:
        cutter, survey = Cutter(_find_ends, lambda number: line_place(path, number + 1)), Survey()
        starts: list[np.ndarray] = []
        bad, blank = [], []
        for data, edges in cutter.pieces(file):
            own = edges[:-1] + cutter.offset
            lines = np.arange(len(own)) + cutter.count + 1
            if members := parsing.known_members(memoryview(data)[: edges[-1]], len(own), survey):
                survey.add_members(members, path, lines)
            else:
                bounds = itertools.pairwise(edges.tolist())
                values = parsing.objects_of([data[start:stop] for start, stop in bounds])
                good = np.array([isinstance(value, dict) for value in values], bool)
                empty = np.array([value is None for value in values], bool)
                bad.append(lines[~good & ~empty])
                blank.append(lines[empty])
                survey.add([*itertools.compress(values, good)], path, lines[good])
                own = own[~empty]
            starts.append(own)
        blanks, bads = (np.concatenate([np.empty(0, np.int64), *each]) for each in (blank, bad))
        return cutter.index(starts) | {
            "survey": np.frombuffer(survey.to_json().encode(), np.uint8),
            # For each blank line, the number of rows before it.
            "blanks": blanks - np.arange(1, len(blanks) + 1),
            "bad": bads - 1 - blanks.searchsorted(bads),
        }


def _fields(
    files: IndexedFiles, declared: Spec, wanted: Sequence[str] | None
) -> tuple[dict[str, Field], dict[str, Steps]]:
    """The chosen fields, and the way to each one's values."""
    surveys = [Survey.from_json(file.index["survey"].tobytes()) for file in files.files]
    root, first = Survey(), Location(path := files.files[0].path, path)
    for shard, (file, survey) in enumerate(zip(files.files, surveys, strict=True)):
        # A file in another format has a few lines that are objects, at most.
        if survey.count < len(bad := file.index["bad"]):
            raise _bad_line(files, shard, int(bad[0]))
        root.merge(survey)
    if root.opaque:
        raise first.error(f"the objects have more than the limit of {MAX_KEYS:,} keys.")
    found: dict[str, list[Leaf]] = {}
    for leaf in leaves(root, declared):
        if leaf.survey.first or leaf.name in declared:
            found.setdefault(leaf.name, []).append(leaf)
    for name, field in declared.items():
        if name not in found and field.default is None:
            raise ValueError(unknown("key", name, found))
        found.setdefault(name, [Leaf(tuple(name.split("/")), Survey(), ())])
    if not found:
        raise first.error("no key ever has a value, so there are no fields.")
    spec, steps = {}, {}
    for name in check_fields(found if wanted is None else wanted, found):
        leaf, *others = found[name]
        if others or name == "_mask":
            problem = "two keys would both be" if others else "padding reserves the name of"
            raise first.error(f"{problem} the field {name!r}. Rename it, or pass fields=.")
        if name not in declared:
            _check_shards(files, surveys, leaf)
        spec[name] = field = declared.get(name) or leaf.infer()
        lists = len(field.shape) - leaf.steps.count(None)
        if lists < 0 or field.dtype.kind in "cmM":
            raise ValueError(
                f"{name!r} can't be {field}: JSON holds numbers and text, and this key lies within "
                f"{leaf.steps.count(None)} lists, each of which needs an axis."
            )
        steps[name] = leaf.steps + (None,) * lists
    return spec, steps


def _check_shards(files: IndexedFiles, surveys: list[Survey], leaf: Leaf) -> None:
    """Refuse a key that every line of one file has and no line of another."""
    key = leaf.steps[0]
    pairs = [(f.path, s) for f, s in zip(files.files, surveys, strict=True) if s.count]
    having = (p for p, s in pairs if key in s.members and s.members[key].count == s.count > 1)
    lacking = next((s for _, s in pairs if key not in s.members and s.count > 1), None)
    if lacking and (other := next(having, None)):
        field = leaf.infer()
        dtype = "str" if field.kind == "text" else repr(field.dtype.name)
        default = "''" if field.kind == "text" else field.dtype.type(0).item()
        raise line_place(*lacking.first["dict"]).error(
            f"no line of this file has the key {key!r}, and every line of {other} does. List "
            f"files of one kind, choose shared keys with fields=, or pass spec={{{leaf.name!r}: "
            f"jaxdata.Field({field.shape}, {dtype}, default={default})}}."
        )


def _locate(files: IndexedFiles, row: int) -> Location:
    file, number = files.find(row)
    return line_place(
        file.path, number + 1 + int(file.index["blanks"].searchsorted(number, "right"))
    )


def _bad_line(files: IndexedFiles, shard: int, number: int) -> DataError:
    row = sum(files.counts[:shard]) + number
    (line,) = Lines(files, None).read_rows(np.array([row]))
    return _locate(files, row).error(str(parsing.parse(line)))


class JsonLines(Lines):
    """Objects, parsed as they are read."""

    def __init__(self, files: IndexedFiles, spec: Spec, steps: Mapping[str, Steps]) -> None:
        defaults = {
            name: repr(np.asarray(field.default).tolist())
            for name, field in spec.items()
            if field.default is not None
        }
        super().__init__(files, ["jsonl", defaults])
        self.spec, self._steps = spec, steps

    def report_bad_lines(self) -> None:
        """Say now what a read of these lines will raise, perhaps hours into a run."""
        bad = [file.index["bad"] for file in self._files.files]
        if count := sum(map(len, bad)):
            shard = next(i for i, numbers in enumerate(bad) if len(numbers))
            error = _bad_line(self._files, shard, int(bad[shard][0]))
            log.warning("%s Bad lines: %d. drop_damaged() leaves them out.", error, count)

    def locate(self, row: int) -> Location:
        return _locate(self._files, row)

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        # Lines are parsed whole, however small the fields that are asked for.
        step = 2 * self.preferred_read_rows
        return join(
            [self._read(rows[i : i + step], fields) for i in range(0, len(rows) or 1, step)]
        )

    def _read(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        def locate(i: int) -> Location:
            return self.locate(int(rows[i]))

        lines, steps = self.read_rows(rows), self._steps
        keys = tuple(dict.fromkeys(str(steps[name][0]) for name in fields))
        if (members := parsing.members_of(lines, keys)) is None:
            values = parsing.objects_of(lines)
            for i, value in enumerate(values):
                if not isinstance(value, dict):
                    problem = value or "it is blank, beside a line of several objects."
                    raise locate(i).error(f"{problem} drop_damaged() leaves such lines out.")
            members = {key: [value.get(key) for value in values] for key in keys}
        return {
            name: column(
                members[str(steps[name][0])], steps[name][1:], name, self.spec[name], locate
            )
            for name in fields
        }
