"""Many byte strings in one buffer."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Slices:
    """The byte strings `buffer[start:stop]`, which may lie in any order."""

    buffer: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, parts: Sequence[bytes | memoryview]) -> Self:
        """These parts, copied end to end."""
        sizes = np.fromiter(map(len, parts), np.int64, len(parts))
        stops = sizes.cumsum()
        return cls(np.frombuffer(bytearray().join(parts), np.uint8), stops - sizes, stops)

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, positions: np.ndarray) -> Self:
        """Some of them, over the same buffer."""
        return type(self)(self.buffer, self.starts[positions], self.stops[positions])

    def views(self) -> list[memoryview]:
        """Each of them, without a copy."""
        data, bounds = self.buffer.data, zip(self.starts.tolist(), self.stops.tolist(), strict=True)
        return [data[start:stop] for start, stop in bounds]

    def tolist(self) -> list[bytes]:
        """Each of them, as bytes."""
        return [*map(memoryview.tobytes, self.views())]
