"""PGM and PPM. Pillow cuts a 16-bit PPM to 8 bits, and can't give the values as stored."""

import re

import numpy as np

from jaxdata._images.pixels import check_size, stretched

_COMMENT = rb"#[^\r\n]*+"
_NUMBER = rb"(?:\s|%b)++(\d{1,9})" % _COMMENT
HEADER = re.compile(rb"P([2356])%b(?:%b)?\s" % (_NUMBER * 3, _COMMENT))


class Netpbm:
    """A file whose header has been read."""

    def __init__(self, data: bytes) -> None:
        if not (header := HEADER.match(data)):
            raise ValueError("the PGM or PPM is damaged in its header")
        magic, self.width, self.height, self._white = map(int, header.groups())
        check_size(self.height, self.width)
        if not 0 < self._white < 1 << 16:
            raise ValueError(f"the PGM or PPM has the invalid maximum value {self._white}")
        self.channels = 3 if magic in (3, 6) else 1
        self.dtype = np.dtype(np.uint8 if self._white < 256 else np.uint16)
        self._data, self._start, self._is_text = data, header.end(), magic < 4

    def decode(self, ids: bool) -> np.ndarray:
        """The pixels, scaled so that the file's maximum value is white unless they are `ids`."""
        count, body = self.height * self.width * self.channels, self._data[self._start :]
        if self._is_text:
            words = re.sub(_COMMENT, b" ", body).split()[:count]
            if not all(word.isdigit() and len(word) < 10 for word in words):
                raise ValueError("the PGM or PPM holds text that is not a sample")
            values = np.array(list(map(int, words)))
        else:
            found = min(count, len(body) // self.dtype.itemsize)
            values = np.frombuffer(body, self.dtype.newbyteorder(">"), found)
            if self._data[self._start - 1] == ord("\r") and body[values.nbytes :] and body[0] == 10:
                raise ValueError("the PGM or PPM was saved as text, with Windows line ends")
        if len(values) < count:
            raise ValueError("the PGM or PPM is truncated")
        if values.max() > self._white:
            raise ValueError(f"the PGM or PPM holds {values.max()}, over its maximum {self._white}")
        pixels = values.astype(self.dtype).reshape(self.height, self.width, self.channels)
        return pixels if ids else stretched(pixels, self._white)
