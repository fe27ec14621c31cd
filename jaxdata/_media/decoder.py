"""A field of sound or video files, for every loader."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxdata._core.errors import DataError, Locate, optional_number
from jaxdata._core.fields import Field, fits, object_array
from jaxdata._core.source import Decoding

KINDS = ("audio", "video")
MONO = Field((None,), "float32", kind="audio")
SOUNDS = tuple(".wav .wave .flac .ogg .oga .opus .mp3 .aif .aiff .aifc .au .caf .w64".split())  # noqa: SIM905
_VALID = r"float32\[\?(, [1-9]\d*)?] audio|uint8\[\?, (\?, \?|\d+, \d+), 3] video"


class Decoder:
    """Decodes a field's files. A sample of them settles the rate or size that is left open.

    Args:
        field: As it was declared, of one of the `KINDS`.
        options: The read options, for `sample_rate` and `image_size`.
        sample: Some of the files. Damaged ones are left for the read that needs them.
        locate: Names the place of the i-th.

    Attributes:
        field: As it is read.
    """

    def __init__(self, field: Field, options: Any, sample: Iterable, locate: Locate) -> None:
        if not re.match(_VALID, repr(field)) or field.default is not None:
            raise ValueError(
                "A sound is float32 of the shape (None,) or (None, channels), and a video uint8 of "
                f"the shape (None, None, None, 3). Neither has a default. Got {field}."
            )
        if field.kind == "audio":
            from jaxdata._media.sound import Sound as Value

            field = replace(field, sample_rate=field.sample_rate or options.sample_rate)
        else:
            from jaxdata._media.frames import Video as Value  # type: ignore[assignment]

            field = replace(field, shape=(None, *(options.image_size or field.shape[1:3]), 3))
        optional_number("the rate", field.sample_rate)
        self._class, self._asked, self.field = Value, field, field
        seen: dict = {}
        for value in self._values(sample, locate):
            with contextlib.suppress(DataError):
                seen.setdefault(value.form, value)
        # Videos of several sizes can still be cropped to one.
        if len(seen) == 1 or (seen and field.kind == "audio"):
            rate, shape = next(iter(seen))
            self.field = replace(field, shape=(None, *shape), sample_rate=rate)
        for value in seen.values():
            self._check(value)

    def _values(self, files: Iterable, locate: Locate) -> list:
        return [self._class(file or b"", locate(i), self._asked) for i, file in enumerate(files)]

    def _check(self, value: Any) -> None:
        (rate, shape), field = value.form, self.field
        if rate != field.sample_rate:
            raise value.place.error(
                f"it is at {rate} Hz, but other files are {field}. To resample them all, pass "
                f"sample_rate={field.sample_rate or rate}, or another rate."
            )
        if not fits(shape, field.shape[1:]):
            raise value.place.error(
                f"its frames are {shape}, but other files are {field}. Pass image_size=(height, "
                "width), or use a transform from jaxdata.images."
            )

    def column(self, files: Iterable, locate: Locate, name: str, decoding: Decoding) -> np.ndarray:
        """One column of a batch. A borrowed field is left undecoded."""
        values = self._values(files, locate)
        if decoding.strict_shapes or self.field.kind == "audio":
            for value in values:
                self._check(value)
        return object_array(values if name in decoding.borrowed else [v[:] for v in values])
