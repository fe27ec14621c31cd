"""WebDataset's tar shards, by random access."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import listing, unknown
from jaxdata._core.fields import Batch, Field, check_fields, collate, join, object_array
from jaxdata._core.fingerprint import array_digest, digest, evenly_spaced
from jaxdata._core.rows import in_pieces
from jaxdata._core.source import STRICT, Checksums, Decoding, FileVersion
from jaxdata._images import codec
from jaxdata._images.infer import (
    MASK_SAMPLE,
    Sizes,
    check_undeclared_mask,
    infer_image,
    sizes_differ,
)
from jaxdata._images.pixels import resized_field
from jaxdata._io.paths import Format, Paths
from jaxdata._media.decoder import KINDS, MONO, SOUNDS, Decoder
from jaxdata._sources.defaults import check_default, default_row, defaults_of
from jaxdata._sources.options import ReadOptions, load_files
from jaxdata._sources.webdataset import members
from jaxdata._sources.webdataset.samples import DOTS, Samples

FORMAT = Format((".tar", ".tgz"))
_SAMPLE_ROWS = 32
_READ_BYTES = 32 << 20


def from_webdataset(
    pattern_or_paths: Paths, *, spec: Mapping[str, Any] | None = None, **read: Any
) -> Dataset:
    """Tar shards, plain or compressed, as the field `key` and a field for each extension.

    Images become RGB pixels, `cls` an integer, `txt` and `json` text, and `npy` and `npz` arrays.
    Any other member stays bytes; nothing is ever unpickled.

    Args:
        pattern_or_paths: A path or URL, a brace range such as "train-{000..146}.tar", a glob or a
            folder, or a list of those.
        spec: Fields or dtypes to declare rather than infer: for class names, a mask, grey images,
            a default for samples that lack the member, or `bytes` to leave it as it is.
        **read: `fields`, `image_size`, `fast_decode` and `cache`, as for `load`. Sounds and
            videos stay bytes, unless `spec=` gives them that kind, or `sample_rate=` asks for
            the sounds, in mono at that rate.

    Samples:
        A sample is the members of a shard with one `key`: the path up to the first dot of the
        file's name. They need not be adjacent. The rest of the name, in lower case, names the
        field. Only the members of the chosen `fields` are read. Folders, symbolic links, hidden
        files and names without a dot are passed over. A hard link raises. So do names like
        cat.1.jpg, cat.2.jpg, ..., which would be one sample, unless `fields` names them.

        A sample that lacks a member takes the field's `default`. Without one it raises when it is
        read, so `drop_damaged()` can leave it out.

    Types, by the last extension:
        - jpg, jpeg, png, webp, gif, bmp, tif, tiff, avif, ppm, pgm, pbm, pnm, img, image: RGB
          uint8, or uint16 with the files' channels if they have 16 bits. EXIF orientation is not
          applied. If each sample has one picture, in various formats, they are one field with the
          name that sorts first. One that seems to be a mask raises until `spec` gives its kind.
        - cls, cls2: an int64 label. index, inx, count: an int64.
        - txt, text, transcript, json, jsn: `str`. `spec={"json": "json"}` parses it, and a numeric
          field reads a member that holds a number or a JSON list.
        - npy: an array. npz: one for each name in it, as `npz/name`.

        Shapes are learnt from 32 samples, or 4 in a bucket; a later one that differs raises.

    Limits:
        - Opening reads each shard's headers once, and keeps the index in the cache. A truncated
          shard, a damaged header and data after the end marker raise then.
        - Tar has no checksum of a member's content, so damage there shows only if it can't be
          decoded.
        - A member, or what an npz inflates to, may have 1 GiB. A shard may have 256 extensions.
        - A saved state knows the data by every member's name, size and first 4 KiB, and local data
          of up to 32 MiB by all of it.

    Example:
        >>> import pathlib, tarfile
        >>> _ = pathlib.Path("rex.txt").write_text("a dog")
        >>> with tarfile.open("pets.tar", "w") as shard:
        ...     shard.add("rex.txt")
        >>> jd.from_webdataset("pets.tar")[0]
        {'key': 'rex', 'txt': 'a dog'}
    """
    return load_files(pattern_or_paths, FORMAT, ReadOptions.of(read, spec, sounds=True), TarSource)


def _extension(name: str) -> str:
    return name.partition("/")[0]


def _extensions(fields: Sequence[str]) -> list[str]:
    return [*dict.fromkeys(_extension(name) for name in fields if name != "key")]


def _is_encoded(name: str, field: Field, kinds: tuple = ("image", "mask")) -> bool:
    """Whether a field's members are files of these kinds, and not arrays."""
    is_array = members.type_of(_extension(name)) in members.ARRAYS
    return field.kind in kinds and not is_array


class TarSource(Samples):
    """Only the members of the fields that are asked for are read."""

    def __init__(self, versions: list[FileVersion], options: ReadOptions) -> None:
        super().__init__(versions)
        self._size = options.image_size
        #: The sampled sizes of each image field that was inferred.
        self._sizes: dict[str, Sizes] = {}
        self._decoders = {}
        spec: dict[str, Field] = {}
        for extension in self._choose(options):
            own = {n: field for n, field in options.spec.items() if _extension(n) == extension}
            if options.sample_rate and f".{members.type_of(extension)}" in SOUNDS:
                own.setdefault(extension, MONO)
            spec |= {"key": Field((), str)} if extension == "key" else self._fields(extension, own)
        for name, field in spec.items():
            if _is_encoded(name, field, KINDS):
                rows = evenly_spaced(len(self), 4)
                sample = self.read_members(rows, [name])[name]
                locate = self.locator(rows, f"member {name!r}")
                self._decoders[name] = Decoder(field, options, sample, locate)
                spec[name] = self._decoders[name].field
            if _is_encoded(name, field):
                if len(field.shape) != 3 or field.default is not None:
                    raise ValueError(f"{name!r} needs (height, width, channels) and no default.")
                spec[name] = resized_field(field, self._size)
        self.spec, self.decoding = spec, ["webdataset", defaults_of(spec)]
        indexes = [file.index for file in self.shards.files]
        self._stored_bytes = sum(int((each["stops"] - each["starts"]).sum()) for each in indexes)
        self._rows_at_once = max(1, _READ_BYTES * len(self) // max(self._stored_bytes, 1))
        self.preferred_read_rows = min(self._rows_at_once, 256)

    def _choose(self, options: ReadOptions) -> tuple[str, ...]:
        """The extensions that are asked for, and "key"."""
        found = self.extensions
        if "key" in found:
            raise self.locate(0).error("'key' names the sample, so no extension may. Rename them.")
        # Pictures named like cat.1.jpg would be one sample with a field for each.
        numbered = [each for each in found if re.search(r"\d.*\.", each)]
        if len(numbered) >= max(len(self), 3) and not options.fields:
            raise self.locate(0).error(
                f"there are only {len(self)} samples, with members such as {listing(numbered, 3)}. "
                f"{DOTS} If that is what you mean, pass fields={['key', *found]}."
            )
        for name, field in options.spec.items():
            if name == "key" or (_extension(name) not in found and field.default is None):
                raise ValueError(unknown("member", name, found))
            check_default(name, field)
        known = dict.fromkeys(["key", *found, *map(_extension, options.spec)])
        return check_fields(map(_extension, options.fields or known), known)

    def _fields(self, extension: str, declared: dict[str, Field]) -> dict[str, Field]:
        """The fields of one extension, from a sample of its members unless they are declared."""
        kind = members.type_of(extension)
        if extension in declared or kind not in (*members.IMAGES, *members.ARRAYS):
            return declared or {extension: members.PLAIN.get(kind, Field((), bytes))}
        rows = np.flatnonzero(self.present(extension))
        rows = rows[evenly_spaced(len(rows), 4 if self.remote else _SAMPLE_ROWS)]
        # Read one by one, so that large members never pile up.
        sample = (self.read_members(row, [extension])[extension][0] for row in rows[:, None])
        locate = self.locator(rows, f"member {extension!r}")
        if kind in members.ARRAYS:
            return members.infer_arrays(extension, sample, locate) | declared
        field, self._sizes[extension] = infer_image(sample, locate)
        first = self.read_members(rows[:MASK_SAMPLE], [extension])[extension]
        check_undeclared_mask(extension, first, field, resized=bool(self._size))
        return {extension: field}

    @functools.cached_property
    def fingerprint(self) -> str:
        """It covers every member's name, size and first 4 KiB."""
        crcs = [int(file.index["crc"]) for file in self.shards.files]
        return digest("webdataset", self.shards.counts, crcs, defaults_of(self.spec))

    @functools.cached_property
    def checksums(self) -> frozenset[Checksums]:
        whole = None
        if self._stored_bytes <= _READ_BYTES and not self.remote:
            found = self.read_members(np.arange(len(self)), sorted(self.extensions))
            stored = [data or b"" for column in found.values() for data in column]
            whole = array_digest(object_array(stored))
        return frozenset([Checksums(self.fingerprint, whole)])

    def check_batchable(self, fields: Sequence[str]) -> None:
        for name in fields:
            if _is_encoded(name, self.spec[name]) and None in self.spec[name].shape:
                raise sizes_differ(name, self._sizes.get(name, {}))

    def prefetch(self, rows: np.ndarray, fields: Sequence[str]) -> object:
        ranges = self.ranges(rows, _extensions(fields))
        return self.shards.prefetch(*ranges) if self.remote else None

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        # Large photographs may be asked for by the thousand, to be made small.
        parts = []
        for own in [*in_pieces(rows, self._rows_at_once)] or [rows]:
            found = self.read_members(own, _extensions(fields))
            parts.append({name: self._column(own, name, found, decoding) for name in fields})
        return join(parts)

    def _column(
        self, rows: np.ndarray, name: str, found: dict[str, list], decoding: Decoding
    ) -> np.ndarray:
        if name == "key":
            return object_array([*map(self.key, rows)])
        field, extension = self.spec[name], _extension(name)
        present = np.array([each is not None for each in found[extension]], bool)
        if field.default is None and not present.all():
            raise self.locate(rows[present.argmin()]).error(
                f"it has no member {extension!r}. Leave that out with fields=, give it a default "
                "in spec=, or use drop_damaged()."
            )
        data = [each for each in found[extension] if each is not None]
        locate = self.locator(rows[present], f"member {name!r}")
        if name in self._decoders:
            return self._decoders[name].column(data, locate, name, decoding)
        if _is_encoded(name, field):
            grey = name if name in self._sizes and field.shape[-1] in (1, 2) else ""
            return codec.decode_column(
                data, field, size=self._size, decoding=decoding, locate=locate, inferred=grey
            )
        column = members.decode(data, extension, name, field, locate)
        if present.all():
            return column
        default = default_row(field)
        whole = collate([default.copy() for _ in present], field)
        whole[present] = column
        return whole
