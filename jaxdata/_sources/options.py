"""The read options that every file source takes, and the step from a source to a Dataset."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxdata._core.cache.policy import AutoCached
from jaxdata._core.dataset import Dataset, Info
from jaxdata._core.errors import height_width, unknown
from jaxdata._core.fields import Field, Size, check_fields, check_spec
from jaxdata._core.source import FileVersion, Source
from jaxdata._core.view import View
from jaxdata._core.wrapper import Marked
from jaxdata._io.paths import Format, Paths, find_files
from jaxdata._io.shards import FileSource
from jaxdata._sources.partitions import Partitioned


@dataclasses.dataclass
class ReadOptions:
    """The `**read` arguments of the loaders, and their `spec=`."""

    fields: Sequence[str] | None = None
    image_size: Size | None = None
    cache: bool | str = "auto"
    fast_decode: bool = False
    sample_rate: int | None = None
    spec: Mapping[str, Field] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, read: Mapping[str, Any], spec: Any = None, images: bool = True, sounds: bool = False
    ) -> "ReadOptions":
        """Check the arguments, before any slow work. The flags say what the format can hold."""
        known = ["fields", "cache", "image_size", "fast_decode"] if images else ["fields", "cache"]
        if sounds:
            known.append("sample_rate")
        for name, value in read.items():
            # Passing an option's default asks for nothing.
            if name not in known and value is not getattr(cls, name, cls):
                raise TypeError(unknown("read option", name, known))
        options = cls(**read, spec={} if spec is None else check_spec(spec))
        if isinstance(options.fields, str):
            options.fields = [options.fields]
        if options.cache not in ("auto", True, False):
            raise ValueError(
                f'cache must be "auto", True or False, got {options.cache!r}. '
                "For a folder of your own, call .cache(path) on the dataset."
            )
        if options.fast_decode not in (True, False):
            raise ValueError(f"fast_decode must be True or False, got {options.fast_decode!r}.")
        if options.image_size is not None:
            options.image_size = height_width("image_size", options.image_size)
        if options.fast_decode:
            from jaxdata._images.codec import FastSize

            if not options.image_size:
                raise ValueError(
                    "fast_decode=True decodes JPEGs at a scale near image_size, so it needs "
                    "image_size=(height, width). For crops, use a cache of smaller images: "
                    "ds.map(jaxdata.images.resize_shorter(256)).cache(path)."
                )
            options.image_size = FastSize(options.image_size)
        return options

    def view(self, source: Source, title: str, used: Any = None) -> View:
        """All rows of a source, with the chosen fields and caching.

        `used` names the fields that the caller will keep, if not all.
        """
        chosen = source.spec if self.fields is None else self.fields
        fields = check_fields(chosen, source.spec)
        if self.image_size:
            from jaxdata._images.beside import check_follows_resize

            for name in check_fields(used or fields, source.spec):
                check_follows_resize(name, source.spec[name])
        decoding = source.decoding
        if self.fast_decode:
            source, decoding = Marked(View.of(source), "fast_decode"), [decoding, "fast_decode"]
        if self.cache and source.cacheable:
            source = AutoCached(source, [self.image_size, decoding], self.cache is True, title)
        return View(source, range(len(source)), fields)

    def dataset(self, source: Source, name: str) -> Dataset:
        """`view`, as a Dataset."""
        return Dataset._of(self.view(source, name), Info(name=name))


def load_files(
    given: Paths,
    format: Format,
    options: ReadOptions,
    open_source: Callable[[list[FileVersion], ReadOptions], FileSource],
) -> Dataset:
    """All that a loader of files does besides parsing them.

    `open_source` gets the files, and the options without the fields that their folders give.
    """
    found = find_files(given, format)
    keys = dict.fromkeys(key for partition in found.partitions for key in partition)
    own = dataclasses.replace(
        options,
        fields=[name for name in options.fields or () if name not in keys] or None,
        spec={name: field for name, field in options.spec.items() if name not in keys},
    )
    source = open_source(found.versions, own)
    view = dataclasses.replace(options, fields=None).view(source, found.title, own.fields)
    added = {k: options.spec.get(k) for k in keys if k in options.spec or k not in source.spec}
    if added:
        view = View.of(Partitioned(view.source, source.shards, found, added))
    chosen = view.fields if options.fields is None else check_fields(options.fields, view.spec)
    return Dataset._of(view.select(chosen), Info(name=found.title))
