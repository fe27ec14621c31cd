"""WebDataset's tar shards, by random access."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import DataError, Location, listing, log, unknown
from jaxdata._core.fields import Batch, Field, Spec, check_fields, check_spec, collate, object_array
from jaxdata._core.fingerprint import array_digest, digest, evenly_spaced
from jaxdata._core.source import STRICT, Checksums, Decoding, Source
from jaxdata._io.patterns import Paths, find_paths
from jaxdata._sources.options import ReadOptions
from jaxdata._sources.webdataset import members
from jaxdata._sources.webdataset.samples import Samples

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.zst")
_SAMPLE_ROWS = 32
_READ_BYTES = 32 << 20


def from_webdataset(
    pattern_or_paths: Paths, *, spec: Mapping[str, Field] | None = None, **read: Any
) -> Dataset:
    """Tar shards, plain, gzip or zstd, as the field `key` and a field for each extension.

    Images become RGB pixels, `cls` an integer, `txt` and `json` text, and `npy` and `npz` arrays.
    Any other member stays bytes; nothing is ever unpickled.

    Args:
        pattern_or_paths: A path or URL, a brace range such as "train-{000..146}.tar", a glob or a
            folder, or a list of those.
        spec: Fields to declare rather than infer: for class names, a mask, grey images, a
            default for samples that lack the member, or `bytes` to leave it as it is.
        **read: `fields`, `image_size`, `fast_decode` and `cache`, as for `load`.
    """
    options, declared = ReadOptions.of(read), check_spec({} if spec is None else spec)
    samples = Samples(find_paths(pattern_or_paths, SUFFIXES))
    source = WebDataset(samples, declared, options.fields, options.image_size)
    return options.dataset(source, samples.files.files[0].path, ["webdataset", source.defaults])


def _extension(name: str) -> str:
    return name.partition("/")[0]


class WebDataset(Source):
    """Only the members of the fields that are asked for are read."""

    cacheable = True

    def __init__(
        self,
        samples: Samples,
        declared: Spec,
        fields: Sequence[str] | None,
        size: tuple[int, int] | None,
    ) -> None:
        self._samples, self._size = samples, size
        self.file_versions, self.remote = samples.files.versions, samples.files.remote
        known = dict.fromkeys(["key", *(each for own in samples.extensions for each in own)])
        if any("key" in own for own in samples.extensions):
            raise self.locate(0).error("'key' names the sample, so no extension may. Rename them.")
        for name, field in declared.items():
            if name == "key" or (_extension(name) not in known and field.default is None):
                raise ValueError(unknown("member", name, [*known][1:]))
            known[_extension(name)] = None
        asked = known if fields is None else [fields] if isinstance(fields, str) else fields
        spec: dict[str, Field] = {}
        self.spec = spec
        for extension in check_fields(map(_extension, asked), known):
            spec |= (
                {"key": Field((), str)} if extension == "key" else self._fields(extension, declared)
            )
        for name, field in spec.items():
            if members.is_image(_extension(name), field):
                if len(field.shape) != 3 or field.default is not None:
                    raise ValueError(f"{name!r} needs (height, width, channels) and no default.")
                spec[name] = members.resized(field, size) if size else field
        #: The defaults that `spec` gives, as JSON.
        self.defaults = {
            name: repr(np.asarray(field.default).tolist())
            for name, field in spec.items()
            if field.default is not None
        }
        self._stored_bytes = sum(int(file.index["sizes"].sum()) for file in samples.files.files)
        self._rows_at_once = max(1, _READ_BYTES * len(self) // max(self._stored_bytes, 1))
        self.preferred_read_rows = min(self._rows_at_once, 256)

    def _fields(self, extension: str, declared: Spec) -> dict[str, Field]:
        own = {name: field for name, field in declared.items() if _extension(name) == extension}
        present = self._samples.present(extension)
        if not present.all() and not any(field.default is not None for field in own.values()):
            self._report_lacking(extension, present)
        if extension in own:
            return own
        rows = np.flatnonzero(present)
        count = members.needs_sample(extension) * (4 if self.remote else _SAMPLE_ROWS)
        rows = rows[evenly_spaced(len(rows), count)]
        sample = _Lazy(self._samples, rows, extension)
        return members.infer(extension, sample, lambda i: self._place(rows[i], extension)) | own

    def _report_lacking(self, extension: str, present: np.ndarray) -> None:
        """Refuse shards that differ. Other samples raise when read, perhaps hours into a run."""
        files, row = self._samples.files, 0
        for count, own in zip(files.counts, self._samples.extensions, strict=True):
            if count and extension not in own:
                other = files.find(int(present.argmax()))[0].path
                raise self.locate(row).error(
                    f"no sample of this shard has a member {extension!r}, as those of {other} do; "
                    f"it has {listing(own)}. List shards of one kind, or pass fields=."
                )
            row += count
        error = self._lacking(int(present.argmin()), extension)
        log.warning("%s Samples without it: %d.", error, len(present) - present.sum())

    def _lacking(self, row: int, extension: str) -> DataError:
        return self.locate(row).error(
            f"it has no member {extension!r}. Leave that out with fields=, give it a default in "
            "spec=, or use drop_damaged(). A sample's members must be adjacent, as "
            "`tar --sort=name` writes them."
        )

    def __len__(self) -> int:
        return len(self._samples.files)

    @functools.cached_property
    def fingerprint(self) -> str:
        """It covers every member's name, size and first 4 KiB."""
        files = self._samples.files
        crcs = [int(file.index["crc"]) for file in files.files]
        return digest("webdataset", files.counts, crcs, self.defaults)

    @functools.cached_property
    def checksums(self) -> frozenset[Checksums]:
        whole = None
        if self._stored_bytes <= _READ_BYTES and not self.remote:
            extensions = sorted({each for own in self._samples.extensions for each in own})
            found = self._samples.read(np.arange(len(self)), extensions).values()
            whole = array_digest(object_array([data or b"" for each in found for data in each]))
        return frozenset([Checksums(self.fingerprint, whole)])

    def locate(self, row: int) -> Location:
        return self._samples.locate(row)

    def _place(self, row: int, name: str) -> Location:
        return self.locate(int(row)).within(f"member {name!r}")

    def check_batchable(self, fields: Sequence[str]) -> None:
        for name in fields:
            if members.is_image(_extension(name), field := self.spec[name]) and None in field.shape:
                path = self.file_versions[0].path
                raise Location(path, path).error(
                    f"the images of {name!r} differ in size, so they can't form a batch. Pass "
                    "image_size=(height, width), or use a transform from jaxdata.images."
                )

    def _extensions(self, fields: Sequence[str]) -> list[str]:
        return [*dict.fromkeys(_extension(name) for name in fields if name != "key")]

    def prefetch(self, rows: np.ndarray, fields: Sequence[str]) -> object:
        return self._samples.prefetch(rows, self._extensions(fields))

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        # Large photographs may be asked for by the thousand, to be made small.
        step = self._rows_at_once
        starts = range(0, len(rows) or 1, step)
        parts = [self._read(rows[i : i + step], fields, decoding) for i in starts]
        return {name: _concatenate([part[name] for part in parts]) for name in fields}

    def _read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding) -> Batch:
        found = self._samples.read(rows, self._extensions(fields))
        return {
            name: self._samples.keys(rows)
            if name == "key"
            else self._column(rows, name, found[_extension(name)], decoding)
            for name in fields
        }

    def _column(self, rows: np.ndarray, name: str, data: list, decoding: Decoding) -> np.ndarray:
        field, extension = self.spec[name], _extension(name)
        present = np.array([each is not None for each in data], bool)
        if field.default is None and not present.all():
            raise self._lacking(int(rows[present.argmin()]), extension)
        data, rows = [each for each in data if each is not None], rows[present]
        column = members.decode(
            data, extension, name, field, self._size, decoding, lambda i: self._place(rows[i], name)
        )
        if present.all():
            return column
        whole = collate([np.array(field.default, field.dtype) for _ in present], field)
        whole[present] = column
        return whole


def _concatenate(parts: list[np.ndarray]) -> np.ndarray:
    if len({part.ndim for part in parts}) > 1:  # a loose read met an image of another size
        return object_array([value for part in parts for value in part])
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


class _Lazy(Sequence[bytes]):
    """Members read as they are asked for, so that large ones never pile up."""

    def __init__(self, samples: Samples, rows: np.ndarray, extension: str) -> None:
        self._samples, self._rows, self._extension = samples, rows, extension

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, i: Any) -> Any:
        return self._samples.read(self._rows[[i]], [self._extension])[self._extension][0]
