"""TFRecord files of Examples or SequenceExamples, with or without a schema."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import unknown
from jaxdata._core.fields import Field, check_fields
from jaxdata._core.fingerprint import evenly_spaced
from jaxdata._core.rows import in_pieces
from jaxdata._core.source import FileVersion
from jaxdata._images.infer import infer_image, sizes_differ
from jaxdata._io import files
from jaxdata._io.paths import Format, Paths, as_list
from jaxdata._io.url import is_http
from jaxdata._sources.defaults import check_default
from jaxdata._sources.options import ReadOptions, load_files
from jaxdata._sources.records.containers import TFRecords
from jaxdata._sources.records.example import inference, proto
from jaxdata._sources.records.example.layout import Layout
from jaxdata._sources.records.example_source import ExampleSource
from jaxdata._sources.records.shard_set import open_shards

# Writers put ".tfrecord" before a shard's number, after it or nowhere, so no suffix is required.
FORMAT = Format((), any_name=True)

_SAMPLE_ROWS = 1024
_SAMPLE_BYTES = 16 << 20
# The sample is read in runs, which cost an object store one request each.
_SAMPLE_RUNS = 32


def from_tfrecords(
    pattern_or_paths: Paths, *, spec: Mapping[str, Any] | None = None, **read: Any
) -> Dataset:
    """Read TFRecord files of `tf.train.Example` or `SequenceExample`, plain or compressed.

    Files from `write_tfrecords` describe themselves. For others the fields are inferred from a
    sample: one value is a scalar, a constant length a vector, image bytes an image, and anything
    else has a variable length. Every record that is read is checked against the fields.

    Args:
        pattern_or_paths: A file, folder, glob or brace range, or a list of these; local or remote.
        spec: Fields to read otherwise than inferred, such as `{"x": Field((28, 28, 1), "uint8")}`
            for a flat list or raw bytes, or `Field((), "int64", default=-1)` for missing values.
        **read: `fields`, `image_size`, `fast_decode` and `cache`, as for `load`.

    Raises:
        DataError: A file is missing or damaged, or does not hold Examples.

    Files:
        Names need no suffix: a folder gives all its files but text, JSON, YAML and CSV.
        TensorFlow's zlib files are read too. For a folder with a dataset_info.json, use
        `from_tfds_dir`. An empty file looks like a failed download, so it raises unless you list
        its path or it is called `part-*`; in a set from `write_tfrecords` it always does.

    Inferred fields:
        The sample is up to 1,024 records (fewer above 16 MiB), spread from the first to the last.

        - Values are int64, float32 or bytes. Where a length varies, a missing feature is empty.
        - An image's height and width are fixed if the sampled ones agree. It has 3 channels if
          theirs differ. Mixed sizes need `image_size` or a transform to be batched.
        - A feature list of a SequenceExample has a first axis of steps. It is named
          `feature_lists/<key>` if the context has that key too, or if the sample lacks it.
        - A record that doesn't fit raises. So does an image that would lose colour or depth, and a
          feature that only records outside the sample have: give it a default in `spec`, or name
          the others in `fields`.

    Declared fields:
        a flat list                 Field((28, 28, 1), "float32"); kind="image" lets it be resized
        raw little-endian or zlib   Field((28, 28, 1), "uint8"); one dimension may be None
        a serialized tensor         Field((None, None, 3), "float32"), with the tensor's own dtype
        one of strings              Field((None,), bytes) or Field((), str)
        class ids                   Field((), "int32", names=["cat", "dog"])
        UTF-8 text                  Field((), str)
        a Netpbm or BigTIFF file    Field((None, None, 3), "uint8"), which also asks for colour
        an image of class ids       Field((None, None, 1), "uint8", kind="mask")
        the stored bytes, unparsed  Field((), bytes)

        An integer is never wrapped or rounded. A float may lose digits, but not overflow.

    Limits:
        - A record may have 1 GiB. A zlib tensor may inflate to its declared size, up to 1 GiB. A
          dataset without rows raises.
        - Shards are unlimited; 5,000 are tested under `ulimit -n 256`. The index takes 4 bytes a
          row, or 8 in shards over 4 GiB.
        - Every record's checksum is verified when it is read. A plain file that is cut exactly
          between records goes unnoticed, unless metadata gives its count.
        - SequenceExamples are parsed one at a time, which is slower than Examples. A read holds
          up to four copies of a record besides the row.
        - A saved state needs checksums of up to 8 MiB of remote shards, fetched once.

    Example:
        >>> paths = jd.write_tfrecords(jd.from_arrays({"n": [1, 2, 3]}), "numbers", shards=2)
        >>> jd.from_tfrecords("numbers-*", spec={"n": "int16"}).column("n")
        array([1, 2, 3], dtype=int16)
    """
    options = ReadOptions.of(read, spec)
    entries = [*map(files.normalize, as_list(pattern_or_paths))]
    only = len(entries) == 1 and entries[0]
    if only and not is_http(only) and files.exists(files.join(only, "dataset_info.json")):
        raise ValueError(
            f"{only} is a TFDS dataset. Read it with jaxdata.from_tfds_dir(path, split=...), "
            "or give a glob for the files of one split."
        )
    return load_files(entries, FORMAT, options, functools.partial(_RecordSource, set(entries)))


def _sample(shards: TFRecords) -> Iterator[tuple[int, memoryview]]:
    """Runs of rows from the first to the last, with their records, read a few at a time."""
    length = len(shards)
    size = max(len(shards.read_rows(row).views()[0]) for row in evenly_spaced(length, 2)[:, None])
    step = max(_SAMPLE_BYTES // max(size, 1), 1)
    count = min(max(step, 8), _SAMPLE_ROWS)
    run = max(count // _SAMPLE_RUNS, 1)
    rows = np.arange(min(count, length))
    if count < length:  # the runs are spaced further apart than they are long
        rows = (evenly_spaced(length - run + 1, count // run)[:, None] + np.arange(run)).ravel()
    for part in in_pieces(rows, step):
        yield from zip(part.tolist(), shards.read_rows(part).views(), strict=True)


def _survey(shards: TFRecords) -> dict[str, inference.Seen]:
    try:
        return inference.survey(_sample(shards))
    except proto.RecordError as error:
        raise shards.locate(error.index).error(f"{error}. {error.advice}") from None


def _declared(
    name: str,
    field: Field,
    found: Mapping[str, Layout],
    written: bool,
    survey: Callable[[], dict[str, inference.Seen]],
) -> Layout:
    """The layout of a field in `spec=`, where those `found` were written or else inferred."""
    check_default(name, field)
    if field.default is None and name not in found:
        raise ValueError(
            f"spec: {unknown('feature', name, found)} If only a few records have it, "
            "give its Field a default."
        )
    if written and name in found:
        layout, stored = found[name], found[name].field()
        if (field.shape, field.dtype) == (stored.shape, stored.dtype):
            keeps_kind = layout.encoding == "image" and field.kind == "tensor"
            kind = stored.kind if keeps_kind else field.kind
            item = dataclasses.replace(field, shape=layout.item.shape, kind=kind)
            return dataclasses.replace(layout, item=item)
        if name not in survey():
            raise ValueError(f"spec gives {name!r} as {field}, but it was written as {stored}.")
    key = name.removeprefix(proto.LIST_PREFIX)
    return inference.declare(name, field, survey().get(name, inference.Seen(key, key != name)))


class _RecordSource(ExampleSource):
    """Examples whose fields were written with them, inferred, or given by the user."""

    shards: TFRecords
    advice = ""

    def __init__(self, listed: set[str], versions: list[FileVersion], options: ReadOptions) -> None:
        shards, written = open_shards(versions, listed)
        spec, survey = options.spec, functools.cache(lambda: _survey(shards))
        if written:
            found, mixed = written.layouts, written.mixed
        else:
            found = {name: inference.infer(name, seen) for name, seen in survey().items()}
            mixed = [
                name for name, it in found.items() if it.encoding == "image" and not it.lengths
            ]
        declared = {
            n: _declared(n, field, found, bool(written), survey) for n, field in spec.items()
        }
        super().__init__(shards, found | declared, options.image_size)
        self._mixed = {name for name in mixed if name not in spec and None in self.spec[name].shape}
        if not written and not options.fields:
            self.known = {
                proto.full_name(k.name, k.stepped) for it in self._layouts.values() for k in it.keys
            }
            # A cache that was built without this check must not hide what it would find.
            self.decoding.append("all features")
        chosen = check_fields(options.fields or self.spec, self.spec)
        self.check_masks(name for name in chosen if name not in spec or spec[name].kind == "tensor")

    def check_batchable(self, fields: Sequence[str]) -> None:
        for name in self._mixed.intersection(fields):
            seen = _survey(self.shards)[name]
            _, sizes = infer_image(seen.strings, self.locator(seen.rows))
            raise sizes_differ(name, sizes)
