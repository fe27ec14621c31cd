"""PGM and PPM. Pillow cuts a 16-bit PPM to 8 bits, and can't give the values as stored."""

import math
import re
from typing import Any

import numpy as np

from jaxdata._core.fields import Size
from jaxdata._images.file import ImageFile
from jaxdata._images.pixels import library_faults, stretched

_COMMENT = rb"#[^\r\n]*+"
_NUMBER = rb"(?:\s|%b)++0*([1-9]\d{0,5})" % _COMMENT
HEADER = rb"P([2356])%b(?:%b)?\s" % (_NUMBER * 3, _COMMENT)


class Netpbm(ImageFile):
    """A file that starts with `HEADER`."""

    def read_header(self) -> Size:
        header: Any = re.match(HEADER, self.data)
        self._magic, width, height, self._white = map(int, header.groups())
        self.channels = 3 if self._magic in (3, 6) else 1
        self.dtype, self._start = np.min_scalar_type(self._white), header.end()
        return height, width

    def samples(self, channels: int, as_stored: bool) -> np.ndarray:
        """Scaled so that the file's maximum value is white, unless `as_stored`."""
        count, body = math.prod(self.size) * self.channels, self.data[self._start :]
        with library_faults("truncated or damaged PGM or PPM"):
            if self._magic < 4:
                values = np.array(re.sub(_COMMENT, b" ", body).split()[:count], np.uint32)
            else:
                values = np.frombuffer(body, self.dtype.newbyteorder(">"), count)
                if self.data.startswith(b"\r\n", self._start - 1) and len(body) > values.nbytes:
                    raise ValueError("it was saved as text, with Windows line ends")
            pixels = values.astype(self.dtype).reshape(*self.size, self.channels)
        if values.max() > self._white:
            raise ValueError(f"the PGM or PPM holds {values.max()}, over its maximum {self._white}")
        return pixels if as_stored else stretched(pixels, self._white)
