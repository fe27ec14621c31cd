"""Where the pixels of one example go."""

from typing import Any, NamedTuple

import numpy as np

from jaxdata._core.fields import Size
from jaxdata._images import pixels
from jaxdata._images.codec import Encoded


class Geometry(NamedTuple):
    """Cut out a box, resize it, perhaps keep a part from `corner` on, and perhaps mirror it."""

    top: int
    left: int
    height: int
    width: int
    size: Size
    flip: bool = False
    corner: Size | None = None

    def fill(self, out: np.ndarray, image: Any, how: dict[str, Any]) -> None:
        """Write what becomes of an image into `out`. `how` is for `pixels.resize_into`."""
        top, left, height, width, size, flip, corner = self
        array = image.decode(rows=top + height) if isinstance(image, Encoded) else image
        box = array[top : top + height, left : left + width]
        if corner:
            rest = pixels.resize(box, size, **how)[corner[0] :, corner[1] :]
            out[...] = rest[: len(out), : out.shape[1]]
        else:
            pixels.resize_into(out, box, how)
        if flip:
            pixels.mirror(out)

    def apply(self, value: Any, leading: int, size: Size | None, how: dict[str, Any]) -> np.ndarray:
        """What becomes of an image, or of each along the `leading` axes."""
        value = np.asarray(value) if leading else value  # a video may not be decoded yet
        frames, channels = value.shape[:leading], value.shape[leading + 2 :]
        out = np.empty((*frames, *(size or self.size), *channels), value.dtype)
        for at in np.ndindex(frames) if frames else [()]:
            self.fill(out[at], value[at] if at else value, how)
        return out
