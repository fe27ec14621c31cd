"""The one pass over a JSON file, which finds its rows and surveys their types."""

import dataclasses
import itertools
import json
import re
from typing import Any, BinaryIO

import numpy as np

from jaxdata._core.errors import Location
from jaxdata._core.fields import Batch
from jaxdata._sources.text import parsing
from jaxdata._sources.text.lines import Cutter, line_ends
from jaxdata._sources.text.survey import Survey

_ARRAY_START = re.compile(rb"(\xef\xbb\xbf)?\s*\[")
# For each byte, 1 if it gives JSON its structure.
_STRUCTURE = bytes(byte in b'",[]{}' for byte in range(256))


def _item_ends(data: bytes) -> np.ndarray:
    """The offset after each comma of an array whose first item starts here, and after its end."""
    data = data.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
    offsets = np.flatnonzero(np.frombuffer(data.translate(_STRUCTURE), bool))
    marks = np.frombuffer(data, "S1")[offsets]
    outside_text = np.cumsum(marks == b'"') % 2 == 0
    offsets, marks = offsets[outside_text], marks[outside_text]
    depth = np.isin(marks, [b"[", b"{"]).cumsum() - np.isin(marks, [b"]", b"}"]).cumsum()
    return offsets[(depth < 0) | ((depth == 0) & (marks == b","))] + 1


@dataclasses.dataclass(frozen=True)
class JsonScan:
    """Indexes an object on each line, or one array of objects.

    Blank lines are no rows. Bad ones are, so that `drop_damaged` can leave them out: the survey
    counts them as values of the type `str`.
    """

    version: str = "jsonl 3"
    #: The `ArrowLines` that shares the work, if any.
    arrow: Any = dataclasses.field(default=None, repr=False)

    def __call__(self, file: BinaryIO, path: str) -> Batch:
        array = _ARRAY_START.match(file.peek())  # type: ignore[attr-defined]
        # An item ends in a comma or a bracket that is no part of it.
        trim, ending = 1 if array else 0, bytearray()
        cutter = Cutter(path, "item", _item_ends) if array else Cutter(path, "line", line_ends)
        survey = Survey()
        blanks: list[int] = []
        pieces = cutter.pieces(file, array.end() if array else 0)
        if self.arrow and not array:
            pieces = self.arrow.leftovers(pieces, survey, path)
        for data, edges, count in pieces:
            if array:
                ending += bytes(data[edge - 1] for edge in edges[1:])
            values = [parsing.parse(data[a : b - trim]) for a, b in itertools.pairwise(edges)]
            first = count - len(blanks)
            blanks += [i for i, value in enumerate(values, count) if value is None]
            values = [value for value in values if value is not None]
            survey.add(values, first + np.arange(len(values)))
        if array and not re.fullmatch(rb",*\]\s?", ending):
            raise Location.of(path).error(
                "it starts with [, but is not one whole array: it is truncated or damaged, or more "
                "follows the array. Write one array of objects, or one object on each line."
            )
        index = cutter.index()
        bounds = index.pop("edges")
        return index | {
            "starts": np.delete(bounds[:-1], blanks),
            "stops": np.delete(bounds[1:] - trim, blanks),
            "survey": np.frombuffer(json.dumps(survey, default=vars).encode(), np.uint8),
            "blanks": np.array(blanks, np.int64) - np.arange(len(blanks)),
        }
