"""Any Dataset to TFRecord shards, which appear all together or not at all."""

import collections
import contextlib
import itertools
import os
import re
import secrets
import zlib
from collections.abc import Generator, Iterable

from jaxdata._core.cache.temporary import TemporaryFolder
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import DataError, StrPath, listing, naming_full_disk, whole_number
from jaxdata._core.fields import CHUNK_BYTES
from jaxdata._core.fingerprint import evenly_spaced
from jaxdata._core.progress import Progress
from jaxdata._core.rows import Rows, in_pieces
from jaxdata._core.source import ENCODED
from jaxdata._core.view import View
from jaxdata._io import files
from jaxdata._sources.records import tfrecord
from jaxdata._sources.records.example import encoding, proto
from jaxdata._sources.records.example.layout import Layout
from jaxdata._sources.records.example.shard_metadata import ShardMetadata, shard_suffix

_SHARD_BYTES = 256 << 20
# Rows of this size are encoded one at a time, since each thread would hold some.
_LARGE_ROW_BYTES = 16 << 20
_WINDOW_BITS = {"gzip": 31, "zlib": 15}


def write_tfrecords(
    dataset: Dataset,
    prefix: StrPath,
    *,
    shards: int | None = None,
    compression: str | None = None,
) -> list[str]:
    """Write a dataset, in order, to `prefix-00000-of-000NN` files of `tf.train.Example`.

    TensorFlow parses the files with ordinary feature descriptions, and `from_tfrecords` reads
    them back with the same shapes, dtypes and class names. Earlier shards with this prefix are
    replaced once all the new ones are complete; if writing fails, they stay as they were.

    Args:
        dataset: The rows to write.
        prefix: The start of the files' paths; local, `gs://` or `s3://`.
        shards: The number of files. By default, one for about every 256 MiB.
        compression: "gzip", "zlib" or None. Uncompressed files are the quickest to read.

    Returns:
        The paths of the shards.

    Writing:
        - The same dataset and arguments give the same bytes, with the same zlib and imagecodecs.
        - Shards are written under hidden names. Then earlier shards move aside, the new ones take
          their names, and the earlier ones are deleted. An error or Ctrl-C undoes this.
        - A killed process can leave hidden `.partial` files. If it dies during the renames, the
          visible set is incomplete and the earlier shards are in hidden `.earlier` files. The next
          successful write to that prefix deletes both kinds.
        - Two processes must not write to one prefix at once.
        - A row takes up to seven times its size in memory while it is encoded.
        - A remote shard is built in the temporary folder, which needs room for one.

    How a field `k` is stored:
        integers, booleans    int64_list in row-major order; uint64 as the same bits
        floats to 32 bits     float_list
        float64               float_list, rounded; and `k/exact`, the little-endian bytes
        text, bytes, JSON     bytes_list; text is UTF-8
        complex, dates        the raw little-endian bytes
        an image or mask      the source's JPEG or PNG if TensorFlow decodes it to the same pixels,
                              else a PNG if that can hold it; float32 as RGBA bytes, as in TFDS
        a video or sequence   one such file for each frame
        one varying axis      the flat values
        several varying axes  `k/shape` and `k/value`
        ragged sequences      `k/ragged_flat_values`, and `k/ragged_row_lengths_0` and so on,
                              outermost first

        So TensorFlow reads an image as `tf.io.FixedLenFeature((), tf.string)`, and a label as
        `FixedLenFeature((), tf.int64)`. Copied images are not decoded, so damage past a header is
        copied too. A negative integer takes 10 bytes, so records of int8 or int16 can be several
        times the size of their rows.

    Metadata:
        The first record of each shard ends with protobuf field 27236, which Example doesn't define
        and TensorFlow passes over. So a copied shard needs no file beside it. It holds JSON:

        jaxdata              the format version; a higher one than this release's is refused
        layouts              each field's name, shape, dtype, kind, class names and features
        mixed                the image fields that need `image_size` to be batched
        shard, shards, rows  this shard's number, the number of shards, and this shard's records
        fingerprint          the dataset's identity, on which the shards of a set must agree

        While a file's name ends in its own `-00002-of-00004`, `rows` is trusted: the shard is
        indexed only when first read, and a cut between records is caught. Under any other name it
        is counted on opening, so shards can be joined with `cat`.

    Example:
        >>> paths = jd.write_tfrecords(jd.from_arrays({"n": [1, 2, 3]}), "out/train", shards=2)
        >>> [path[-20:] for path in paths]
        ['train-00000-of-00002', 'train-00001-of-00002']
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"Expected a jaxdata.Dataset, got {type(dataset).__name__}. "
            "Make one with jaxdata.from_arrays or jaxdata.from_generator."
        )
    method = compression.lower() if isinstance(compression, str) else compression
    if method not in (None, *_WINDOW_BITS):
        raise ValueError(f'compression must be "gzip", "zlib" or None, got {compression!r}.')
    if not len(dataset):
        raise ValueError("The dataset has no rows, so there is nothing to write.")
    if shards is not None and whole_number("shards", shards) > len(dataset):
        raise ValueError(f"{len(dataset)} rows can't fill {shards} shards. Ask for fewer.")
    start = files.normalize(prefix)
    if os.fspath(prefix).endswith(("/", os.sep)) or re.fullmatch(r"\w+://[^/]*", start):
        raise ValueError(f"The prefix must end in a file name, such as {start}/train.tfrecord.")
    records = _Encoder(dataset._view)
    while True:
        # Which layout a ragged field needs shows only in its values; it is seldom past the first.
        try:
            return _write(records, start, int(shards or records.default_shards()), method)
        except encoding.MisfitError as misfit:
            records.widen(*misfit.args)


class _Encoder:
    """A view's rows as serialised Examples."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.layouts = {name: encoding.layout_for(name, field) for name, field in view.spec.items()}
        self.mixed = [name for name in view.fields if not self._is_batchable(name)]
        self._row_size = view.take(range(1)).row_size()
        if self._row_size < _LARGE_ROW_BYTES:
            self._row_size = view.row_size()

    def _is_batchable(self, name: str) -> bool:
        try:
            self.view.source.check_batchable([name])
        except DataError:
            return self.layouts[name].encoding != "image"
        return True

    def check_keys(self) -> None:
        keys = collections.Counter(
            key.name
            for name, layout in self.layouts.items()
            for written in encoding.written_layouts(name, layout)
            for key in written.keys
        )
        if clashes := [key for key, count in keys.items() if count > 1]:
            raise ValueError(f"Two fields would be stored under {listing(clashes)}; rename one.")

    def default_shards(self) -> int:
        length = len(self.view)
        sample, step = evenly_spaced(length, 16), max(CHUNK_BYTES // self._row_size, 1)
        size = sum(sum(map(len, self._payloads(part))) for part in in_pieces(sample, step))
        return min(length, 1 + size * length // len(sample) // _SHARD_BYTES)

    def _payloads(self, positions: Rows) -> list[bytes]:
        batch = self.view.read(positions, ENCODED)
        columns: proto.Features = {}
        for name, layout in list(self.layouts.items()):
            try:
                columns |= encoding.encode(name, layout, batch[name])
            except proto.RecordError as error:
                place = self.view.locate(int(positions[error.index]))
                raise place.error(f"{error}. Correct it or leave the field out.") from None
        return proto.serialize(columns)

    def widen(self, name: str, layout: Layout) -> None:
        self.layouts[name] = layout
        if layout.encoding == "image" and not layout.lengths:
            self.mixed.append(name)

    def payloads(self) -> Generator[bytes, None, None]:
        threaded = self._row_size < _LARGE_ROW_BYTES
        chunks = self.view.map_chunks(self._payloads, threaded, self._row_size)
        with contextlib.closing(chunks), Progress("Writing", len(self.view)) as progress:
            for chunk in chunks:
                progress.advance(len(chunk))
                yield from chunk
                del chunk  # before the next is read


def _write(records: _Encoder, prefix: str, shards: int, compression: str | None) -> list[str]:
    records.check_keys()
    length, fingerprint = len(records.view), records.view.fingerprint()
    paths = [f"{prefix}{shard_suffix(i, shards)}" for i in range(shards)]
    token = secrets.token_hex(4)
    staged: list[str] = []
    files.make_dirs(os.path.dirname(prefix))
    payloads = records.payloads()
    try:
        for i, path in enumerate(paths):
            rows = length * (i + 1) // shards - length * i // shards
            metadata = ShardMetadata(i, shards, rows, fingerprint, records.layouts, records.mixed)
            first = metadata.attach(next(payloads))
            staged.append(_hidden(path, token, "partial"))
            rest = itertools.islice(payloads, rows - 1)
            _write_file(staged[-1], itertools.chain([first], rest), compression)
        _publish(prefix, staged, paths, token)
    except BaseException:
        _remove(staged)
        raise
    finally:
        payloads.close()
    return paths


def _hidden(path: str, token: str, state: str) -> str:
    """A name beside `path` that no glob for the shards matches."""
    name = os.path.basename(path)
    return f"{path.removesuffix(name)}.{name}.{token}.{state}"


def _write_file(path: str, payloads: Iterable[bytes], compression: str | None) -> None:
    if files.is_remote(path):
        folder = TemporaryFolder()
        _write_file(local := str(folder.path / "shard"), payloads, compression)
        files.put(local, path)
        return
    with naming_full_disk(path), open(path, "wb", buffering=1 << 20) as file:
        frames = map(tfrecord.frame, payloads)
        if compression:
            # Unlike the gzip module, this puts no time or file name in the header.
            deflater = zlib.compressobj(wbits=_WINDOW_BITS[compression])
            file.writelines(map(deflater.compress, frames))
            file.write(deflater.flush())
        else:
            file.writelines(frames)
        file.flush()
        os.fsync(file.fileno())


def _publish(prefix: str, staged: list[str], paths: list[str], token: str) -> None:
    """Swap the new shards in. Old ones leave first, so a crash can't leave a mixed set."""
    folder, base = os.path.dirname(prefix), re.escape(os.path.basename(prefix))
    shard, present = rf"{base}-\d{{5,}}-of-\d{{5,}}", files.list_dir(folder)
    earlier = [files.join(folder, name) for name in present if re.fullmatch(shard, name)]
    aside = [_hidden(path, token, "earlier") for path in earlier]
    begun: list[tuple[str, str]] = []
    try:
        for move in [*zip(earlier, aside, strict=True), *zip(staged, paths, strict=True)]:
            begun.append(move)
            files.move(*move)
    except BaseException as failure:
        _remove([path for _, path in begun[len(earlier) :]])
        for path, hidden in begun[: len(earlier)]:
            try:
                if files.exists(hidden):
                    files.move(hidden, path)
            except (OSError, DataError) as error:
                failure.add_note(f"Can't move {hidden} back to {path} ({error}). Do it by hand.")
        raise
    # A write that was killed leaves hidden files too.
    leftover = rf"\.{shard}\.[0-9a-f]{{8}}\.(partial|earlier)"
    left = {files.join(folder, name) for name in present if re.fullmatch(leftover, name)}
    _remove([*aside, *left.difference(staged)])


def _remove(paths: list[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError, DataError):  # the next write tries again
            files.remove(path)
