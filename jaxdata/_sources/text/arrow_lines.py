"""Large JSON Lines files, parsed by Arrow on all cores.

Python surveys the first lines. Arrow gets the rest a piece at a time, and is held to the keys and
types that are known so far. A piece that it refuses, or may have read otherwise than `json` does,
goes back to Python, which so meets every new key, every new type and every fault.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from jaxdata._core.workers.threads import ordered_map
from jaxdata._sources.arrow.values import numbers_of, offsets_of
from jaxdata._sources.text.survey import ITEMS, Survey

_TYPES = {"": "null", "bool": "bool", "int": "int64", "float": "double", "str": "string"}


def _arrow_type(survey: Survey) -> Any:
    """The type of all that a survey has seen, or None if Arrow has none."""
    members = {key: _arrow_type(member) for key, member in survey.members.items()}
    with contextlib.suppress(KeyError, TypeError, ValueError):
        if members:
            return pa.list_(members[ITEMS]) if ITEMS in members else pa.struct(members)
        return pa.type_for_alias(_TYPES["".join(sorted(survey.kinds)).replace("floatint", "float")])
    return None


def _is_exact(array: pa.Array) -> Any:
    """Whether no float may have been written as Inf, as -0, or as an integer that it rounds."""
    if array.type == "double":
        floats = numbers_of(array)
        return (abs(floats) < 2**53).all() and not np.signbit(floats[floats == 0]).any()
    members = array.flatten() if array.type.num_fields else []
    return all(map(_is_exact, members if isinstance(members, list) else [members]))


def _parse(piece: tuple, row_type: Any) -> Any:
    """Some lines as an array, if each is one object of this type."""
    data, edges, _ = piece
    # Arrow passes over blank lines, and takes NUL for the end.
    if row_type and b"\0" not in data and (np.frombuffer(data, "S1")[edges[:-1]] == b"{").all():
        with contextlib.suppress(ValueError):
            (rows,) = (
                pyarrow.json.read_json(
                    pa.BufferReader(data),
                    pyarrow.json.ReadOptions(use_threads=False, block_size=len(data)),
                    pyarrow.json.ParseOptions(
                        pa.schema(row_type), unexpected_field_behavior="error"
                    ),
                )
                .to_struct_array()
                .chunks
            )
            rows.validate(full=True)
            return len(rows) == len(edges) - 1 and _is_exact(rows) and rows
    return None


def _add(survey: Survey, array: pa.Array) -> None:
    """Add what values may change in the survey that gave their type."""
    values = array.drop_null() if array.null_count else array
    survey.note("NoneType", 0, array.null_count)
    if isinstance(values, pa.StructArray):
        survey.note("dict", 0, len(values))
        for member in values.type:
            _add(survey.members[member.name], values.field(member.name))
    elif isinstance(values, pa.ListArray):
        survey.note("list", 0, len(values))
        survey.widen(np.diff(offsets_of(values)).tolist())
        _add(survey.members[ITEMS], values.flatten())
    elif values.type == "int64":
        survey.widen([int(numbers_of(values).min(initial=0))])
    elif values.type == "string" and "words" not in survey.types:
        survey.add(values.to_pylist(), np.zeros(len(values)))


class ArrowLines:
    """Surveys lines, and holds up to `room` bytes of them. It pickles as None."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._held: dict[str, list] = {}

    def __reduce__(self) -> tuple:
        return type(None), ()

    def leftovers(self, pieces: Iterable[tuple], survey: Survey, path: str) -> Iterator[tuple]:
        """Survey the pieces that Arrow reads, and yield the others for the caller to survey."""
        self._held[path] = held = []
        jobs = ((piece, _arrow_type(survey)) for piece in pieces)
        # The threads start once the first piece has shown the types.
        first = [(piece, None) for piece in itertools.islice(pieces, 1)]
        rest = ordered_map(lambda job: (job[0], _parse(*job)), jobs)
        for piece, rows in itertools.chain(first, rest):
            if rows:
                _add(survey, rows)
            else:
                yield piece
            self._room -= len(piece[0])
            if self._room > 0 and (rows := rows or _parse(piece, _arrow_type(survey))):
                held.append(rows)

    def rows(self, paths: Iterable[str]) -> Any:
        """Hand over the rows that are held of these files, if they are all of one type."""
        arrays = [array for path in paths for array in self._held.pop(path, ())]
        return pa.chunked_array(arrays) if len({array.type for array in arrays}) == 1 else ()
