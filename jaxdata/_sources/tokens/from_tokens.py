"""Token files, laid end to end and cut into documents."""

import dataclasses
import functools
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np

from jaxdata._core.cache.index import Index
from jaxdata._core.cache.memory_map import map_file
from jaxdata._core.columns import split
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import DataError, Location, whole_number
from jaxdata._core.fields import Batch, Field, object_array
from jaxdata._core.fingerprint import array_digest, digest, evenly_spaced
from jaxdata._core.progress import Progress
from jaxdata._core.rows import Rows, span_indices, take_spans
from jaxdata._core.source import STRICT, Checksums, Decoding, FileVersion
from jaxdata._io import files
from jaxdata._io.access import check_unchanged, versions_of
from jaxdata._io.indexed import IndexedShards
from jaxdata._io.paths import Format, Paths
from jaxdata._io.shards import FileSource, Shards
from jaxdata._sources.options import ReadOptions, load_files
from jaxdata._sources.tokens.headers import HEAD_BYTES, MegatronIndex, find_tokens

_SCAN_TOKENS = 1 << 19
# A longer row, such as a whole file, is handed out as a read-only view instead of a copy.
_MAX_COPIED_TOKENS = 1 << 24
_WHOLE_CHECKSUM_TOKENS = 1 << 24


def _by_number(path: str) -> list[Any]:
    """Shard 2 before shard 10. Documents cross shards, so this order must never change."""
    parts = re.split(r"([0-9]+)", path)
    return [(int(part), part) if i % 2 else part for i, part in enumerate(parts)]


FORMAT = Format((".bin", ".npy"), order=_by_number)


def from_tokens(
    pattern_or_paths: Paths,
    *,
    dtype: Any = None,
    eos: int | None = None,
    bos: int | None = None,
    **read: Any,
) -> Dataset:
    """Documents of token ids, as the field `tokens`, from files that are read in place.

    Megatron's `.bin` and `.idx` pairs, llm.c's shards and `.npy` files say what they hold. Any
    other file is bare little-endian tokens, as nanoGPT writes them.

    A row is a document of Megatron's index, or else a whole file. With `eos` or `bos` the files
    are one run of tokens, cut at that token, so a document may cross from one into the next.

    Args:
        pattern_or_paths: A path or URL, Megatron prefix, glob, brace range or folder, or a list.
        dtype: The type of a bare file's tokens, such as "uint16".
        eos: The token that ends each document. It stays in the row.
        bos: The token that starts each document, likewise.
        **read: `fields` to keep, and `cache`: "auto", True or False. Only remote files are cached.

    Example:
        >>> np.array([5, 6, 0, 7, 0], "uint16").tofile("train.bin")
        >>> [row["tokens"].tolist() for row in jd.from_tokens("train.bin", dtype="uint16", eos=0)]
        [[5, 6, 0], [7, 0]]
    """
    if eos is not None and bos is not None:
        raise ValueError("Pass eos= or bos=, not both: either one decides where documents are cut.")
    dtype = None if dtype is None else np.dtype(dtype)
    if dtype is not None and (dtype.kind not in "iu" or not dtype.isnative):
        raise ValueError(f'dtype must be a little-endian integer such as "uint16", got {dtype}.')
    name, token = ("eos", eos) if bos is None else ("bos", bos)
    marker = None if token is None else (name, whole_number(name, token, 0))
    return load_files(
        _bin_paths(pattern_or_paths),
        FORMAT,
        # Tokens need no decoding, so a cache would only be a second copy.
        ReadOptions.of(read | {"cache": read.get("cache") is True}, images=False),
        lambda versions, _: TokenSource(_TokenRun(versions, dtype), marker),
    )


def _sibling(path: str, pattern: str, ending: str) -> str:
    """A path with another ending, and the same password if it is a URL."""
    return files.normalize(re.sub(pattern, ending, getattr(path, "full", path), count=1))


def _bin_paths(given: Any) -> list[str]:
    """What was given, with Megatron's `.bin` in place of its `.idx` or its prefix."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    paths, found = [*map(files.normalize, given if is_list else [given])], []
    for path in paths:
        tokens = _sibling(path, r"(\.idx|\.bin)?$", ".bin")
        first_of_range = _sibling(tokens, r"\{([^.,}]*)[^}]*\}", r"\1")
        is_prefix = tokens != path and not files.exists(path) and files.exists(first_of_range)
        if not (is_prefix or path.endswith(".idx")):
            found.append(path)
        elif tokens not in paths:
            found.append(tokens)
    return found


@dataclasses.dataclass(frozen=True)
class _TokenScan:
    """Gives a file's first bytes, and its size as the end of its one row."""

    version: str = "tokens 1"

    def __call__(self, file: BinaryIO, path: str) -> Batch:
        head = file.read(HEAD_BYTES)
        if file.seekable():
            size = file.seek(0, io.SEEK_END)
        else:
            size = len(head) + sum(map(len, iter(lambda: file.read(1 << 20), b"")))
        return {"edges": np.array([0, size]), "head": np.frombuffer(head, np.uint8)}


class _TokenRun:
    """The tokens of some files, end to end.

    They are read with system calls: a map of a file that shrinks would kill the process.

    Attributes:
        files: The files, each as one row of bytes.
        indexes: Each file's `.idx`, if it has one.
        edges: The first token of each file, then the number of tokens.
    """

    def __init__(self, versions: list[FileVersion], dtype: np.dtype | None) -> None:
        self.files = IndexedShards(versions, _TokenScan())
        self.indexes = [_index_of(version.path) for version in versions]
        layouts = []
        for file, index in zip(self.files.files, self.indexes, strict=True):
            place, size = Location(file.path, file.path), int(file.index["stops"][0])
            head = file.index["head"].tobytes()
            own, offset = (index.dtype, 0) if index else find_tokens(head, size, dtype, place)
            if dtype is not None and own != dtype:
                raise place.error(f"its tokens are {own}, not {dtype}. Leave out dtype=.")
            if layouts and own != self.dtype:
                raise place.error(
                    f"its tokens are {own}, but those of {versions[0].path} are {self.dtype}. "
                    "List only files of one tokenizer."
                )
            self.dtype: np.dtype = own
            layouts.append((offset, size))
        self._offsets, self.sizes = np.array(layouts).T
        self.edges = np.cumsum([0, *(self.sizes - self._offsets) // self.dtype.itemsize])

    def ranges(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, ...]:
        """Spans of tokens as ranges of bytes, cut where files end: file, start and stop."""
        edges = self.edges
        shards = edges[:-1].searchsorted(starts, "right") - 1
        if (stops > edges[shards + 1]).any():
            counts = np.maximum(edges.searchsorted(stops) - shards, 0)
            shards = span_indices(shards, counts)
            starts = np.maximum(starts.repeat(counts), edges[shards])
            stops = np.minimum(stops.repeat(counts), edges[shards + 1])
        width = self.dtype.itemsize
        shift = self._offsets[shards] - edges[shards] * width
        return shards, starts * width + shift, stops * width + shift

    def take(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """These spans of tokens, end to end."""
        found = self.files.read(*self.ranges(starts, stops))
        return take_spans(found.buffer, found.starts, found.stops).view(self.dtype)

    def view(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """One span, mapped if it lies in one plain, local file."""
        (shard, *others), (start, *_), (stop, *_) = self.ranges(starts, stops)
        file = self.files.files[shard]
        if others or self.files.remote or self.sizes[shard] != file.version.size:
            return self.take(starts, stops)
        check_unchanged(file.version)
        return map_file(file.path)[start:stop].view(self.dtype)


def _index_of(path: str) -> MegatronIndex | None:
    index = _sibling(path, r"\.bin(\.\w+)?$", ".idx")
    paired = index != path and files.exists(index)
    return MegatronIndex(versions_of([index])[0]) if paired else None


class TokenSource(FileSource):
    """Documents in a run of tokens. Each belongs to the file in which it starts."""

    def __init__(self, run: _TokenRun, marker: tuple[str, int] | None) -> None:
        self._run, self.spec = run, {"tokens": Field((None,), run.dtype)}
        self._path, self.decoding = run.files.versions[0].path, marker
        versions = []
        for version, index in zip(run.files.versions, run.indexes, strict=True):
            versions += [version, index.version] if index else [version]
        self._index = Index(
            ["documents 2", versions, run.dtype.name, marker]
            if marker or any(run.indexes)
            else None,
            lambda: self._cut_at(*marker) if marker else self._cut_by_file(),
            f"{self._path}: documents",
        )
        super().__init__(Shards(run.files.versions, self._index.arrays["counts"].tolist()))
        self.file_versions = versions

    def _cut_by_file(self) -> Batch:
        edges = self._run.edges
        ends = [
            edges[i] + index.document_ends(self._run.sizes[i]) if index else edges[i + 1 : i + 2]
            for i, index in enumerate(self._run.indexes)
        ]
        return {"bounds": np.concatenate([[0], *ends]), "counts": np.array([*map(len, ends)])}

    def _cut_at(self, name: str, token: int) -> Batch:
        dtype, total = self._run.dtype, int(self._run.edges[-1])
        if token > np.iinfo(dtype).max:
            raise ValueError(f"{name}={token} does not fit {dtype}. Check it, and dtype=.")
        found = [np.empty(0, np.int64)]
        with Progress("Finding documents", total, "tokens") as progress:
            for start in np.arange(0, total, _SCAN_TOKENS)[:, None]:
                chunk = self._run.take(start, np.minimum(start + _SCAN_TOKENS, total))
                found.append(np.flatnonzero(chunk == token) + start)
                progress.advance(len(chunk))
        cuts = np.concatenate(found) + (1 if name == "eos" else 0)
        if not len(cuts):
            raise DataError(
                f"{name}={token} occurs nowhere in {self._path} or any other of the files, read "
                f"as {dtype}. Check it and dtype=, or leave it out for one row per file.",
                path=self._path,
            )
        bounds = np.concatenate([[0], cuts[(cuts > 0) & (cuts < total)], [total]])
        return {"bounds": bounds, "counts": np.diff(bounds.searchsorted(self._run.edges))}

    @property
    def _bounds(self) -> np.ndarray:
        """Document i runs from token `_bounds[i]` to `_bounds[i + 1]`, over all files."""
        return self._index.arrays["bounds"]

    @functools.cached_property
    def fingerprint(self) -> str:
        total = int(self._bounds[-1])
        starts = evenly_spaced(max(total - 255, 1), 64)
        sample = self._run.take(starts, np.minimum(starts + 256, total))
        bounds = self._bounds[evenly_spaced(len(self) + 1, 1024)]
        return digest("tokens", len(self), bounds.tolist(), array_digest(sample))

    @functools.cached_property
    def checksums(self) -> frozenset[Checksums]:
        whole = None
        if self._bounds[-1] <= _WHOLE_CHECKSUM_TOKENS:
            tokens = self._run.take(self._bounds[:1], self._bounds[-1:])
            whole = digest(array_digest(tokens), array_digest(self._bounds))
        return frozenset([Checksums(self.fingerprint, whole)])

    def locate(self, row: int) -> Location:
        shard, record = self.shards.find(row)
        path, token = self.shards.versions[shard].path, self._bounds[row] - self._run.edges[shard]
        return Location(f"{path}, document {record} (token {token})", path, record)

    def is_decoded(self, rows: Rows, fields: Sequence[str]) -> bool:
        return not self.remote

    def prefetch(self, rows: np.ndarray, fields: Sequence[str]) -> object:
        ranges = self._run.ranges(self._bounds[rows], self._bounds[rows + 1])
        return self._run.files.prefetch(*ranges) if self.remote else None

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        starts, stops = self._bounds[rows], self._bounds[rows + 1]
        huge = stops - starts > _MAX_COPIED_TOKENS
        copied = np.where(huge, starts, stops)
        documents = object_array(split(self._run.take(starts, copied), copied - starts))
        for i in np.flatnonzero(huge):
            documents[i] = self._run.view(starts[[i]], stops[[i]])
        return dict.fromkeys(fields, documents)

    def lengths(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        return dict.fromkeys(fields, self._bounds[rows + 1] - self._bounds[rows])

    def read_spans(
        self, rows: np.ndarray, fields: Sequence[str], starts: np.ndarray, stops: np.ndarray
    ) -> Batch:
        firsts = self._bounds[rows]
        return dict.fromkeys(fields, self._run.take(firsts + starts, firsts + stops))
