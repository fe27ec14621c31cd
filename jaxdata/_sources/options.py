"""The read options that every file source takes, and the step from a source to a Dataset."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxdata._core.cache.policy import AutoCached
from jaxdata._core.dataset import Dataset, Info
from jaxdata._core.errors import height_width, unknown
from jaxdata._core.fields import check_fields
from jaxdata._core.source import Source
from jaxdata._core.view import View
from jaxdata._core.wrapper import Marked


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The `**read` arguments of the loaders."""

    fields: Sequence[str] | None = None
    image_size: tuple[int, int] | None = None
    cache: bool | str = "auto"
    fast_decode: bool = False

    @classmethod
    def of(cls, read: Mapping[str, Any]) -> "ReadOptions":
        """Check the arguments, before any slow work."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in read.keys() - known:
            raise TypeError(unknown("read option", name, known))
        options = cls(**read)
        if options.cache not in ("auto", True, False):
            raise ValueError(
                f'cache must be "auto", True or False, got {options.cache!r}. '
                "For a folder of your own, call .cache(path) on the dataset."
            )
        if options.fast_decode not in (True, False):
            raise ValueError(f"fast_decode must be True or False, got {options.fast_decode!r}.")
        if options.image_size is None:
            if options.fast_decode:
                raise ValueError(
                    "fast_decode=True decodes JPEGs at a scale near image_size, so it needs "
                    "image_size=(height, width). For crops, use a cache of smaller images: "
                    "ds.map(jaxdata.images.resize_shorter(256)).cache(path)."
                )
            return options
        size = height_width("image_size", options.image_size)
        if options.fast_decode:
            from jaxdata._images.codec import FastSize

            size = FastSize(size)
        return dataclasses.replace(options, image_size=size)

    def view(self, source: Source, title: str, decoding: Any = None) -> View:
        """All rows of a source, with the chosen fields and caching.

        `decoding` is whatever decides the rows besides the source's files and spec, as JSON.
        """
        chosen = source.spec if self.fields is None else self.fields
        fields = check_fields(chosen, source.spec)
        if self.fast_decode:
            source, decoding = Marked(View.of(source), "fast_decode"), [decoding, "fast_decode"]
        if self.cache:
            source = AutoCached(source, [self.image_size, decoding], self.cache is True, title)
        return View(source, range(len(source)), fields)

    def dataset(self, source: Source, name: str, decoding: Any = None) -> Dataset:
        """`view`, as a Dataset."""
        return Dataset._of(self.view(source, name, decoding), Info(name=name))
