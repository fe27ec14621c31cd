"""What `jaxdata.audio` and `jaxdata.video` return: a stretch of time cut out of an example."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxdata._core.errors import whole_number
from jaxdata._core.fields import Example, Spec
from jaxdata._core.transforms.builtin import BuiltinTransform
from jaxdata._core.transforms.checks import refuse_padding

Names = str | Sequence[str] | None

#: The kinds of field that are cut by default.
SOUND, FRAMES = ("audio",), ("video", "mask", "box")


@dataclasses.dataclass
class Cut(BuiltinTransform):
    """Keeps `count` items, `stride` apart, along the first axis of some fields."""

    kinds: tuple[str, ...]
    field: Names
    count: int
    stride: int = 1
    random: bool = False

    def __post_init__(self) -> None:
        whole_number("the length", self.count)
        whole_number("stride", self.stride)
        names = (self.field,) if isinstance(self.field, str) else self.field
        self.borrows = self.touches = tuple(names or self.kinds[:1])

    def for_spec(self, spec: Spec) -> Self:
        bound, found = copy.copy(self), tuple(n for n in spec if spec[n].kind in self.kinds)
        if found and not self.field:
            bound.borrows = bound.touches = found
        refuse_padding(self.made_by[0], bound.borrows, spec)
        return bound

    def __call__(self, example: Example, rng: Any = None) -> Example:
        lengths = {len(example[name]) if name in example else None for name in self.borrows}
        length = lengths.pop()
        if lengths or length is None:
            raise ValueError(
                f"To be cut alike, {list(self.borrows)} must be among the fields {list(example)} "
                "and have one length. Choose with field=."
            )
        if self.random and rng is None:
            raise TypeError(
                "A random cut needs a generator: pass it as stream(transform=...). For map, use "
                "center_crop or center_clip."
            )
        span = (self.count - 1) * self.stride + 1
        room = max(length - span, 0)
        start = int(rng.random() * (room + 1)) if self.random else room // 2
        result = dict(example)
        for name in self.borrows:
            part = example[name][start : start + span : self.stride]
            if len(part) < self.count:
                widths = [(0, self.count - len(part))] + [(0, 0)] * (part.ndim - 1)
                part = np.pad(part, widths, "constant" if self.kinds == SOUND else "edge")
            result[name] = part.copy() if isinstance(example[name], np.ndarray) else part
        return result
