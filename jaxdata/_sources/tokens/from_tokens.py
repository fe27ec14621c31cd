"""Token files, mapped in place."""

import functools
import itertools
import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._core.cache.index import Index
from jaxdata._core.cache.memory_map import map_file
from jaxdata._core.dataset import Dataset, Info
from jaxdata._core.errors import DataError, Location, whole_number
from jaxdata._core.fields import Batch, Field, object_array
from jaxdata._core.fingerprint import array_digest, digest, evenly_spaced
from jaxdata._core.progress import Progress
from jaxdata._core.rows import Rows, span_indices, take_spans
from jaxdata._core.source import STRICT, Checksums, Decoding, FileVersion, Source
from jaxdata._core.view import View
from jaxdata._io import files
from jaxdata._io.access import check_unchanged, reading
from jaxdata._io.patterns import Paths, find_paths, versions_of
from jaxdata._sources.tokens.headers import Layout, MegatronIndex, header_layout

_SCAN_TOKENS = 1 << 19
# A longer row, such as a whole file, is handed out as a read-only view instead of a copy.
_MAX_COPIED_TOKENS = 1 << 24
# Looking at every shard for every batch would take longer than cutting the batch does.
_RECHECK_SECONDS = 0.25
_WHOLE_CHECKSUM_TOKENS = 1 << 24


def from_tokens(
    pattern_or_paths: Paths, *, dtype: Any = None, eos: int | None = None, bos: int | None = None
) -> Dataset:
    """Documents of token ids, as the field `tokens`, from files that are mapped in place.

    Megatron's `.bin` and `.idx` pairs, llm.c's shards and `.npy` files say what they hold. Any
    other file is bare little-endian tokens, as nanoGPT writes them.

    A row is a document of Megatron's index, or else a whole file. With `eos` or `bos` the files
    are one run of tokens, cut at that token, so a document may cross from one into the next.

    Args:
        pattern_or_paths: A local path, Megatron prefix, glob, brace range or folder, or a list.
        dtype: The type of a bare file's tokens, such as "uint16".
        eos: The token that ends each document. It stays in the row.
        bos: The token that starts each document, likewise.
    """
    if eos is not None and bos is not None:
        raise ValueError("Pass eos= or bos=, not both: either one decides where documents are cut.")
    if dtype is not None and ((dtype := np.dtype(dtype)).kind not in "iu" or not dtype.isnative):
        raise ValueError(f'dtype must be a little-endian integer such as "uint16", got {dtype}.')
    name, token = ("eos", eos) if bos is None else ("bos", bos)
    marker = None if token is None else (name, whole_number(name, token, 0))
    versions = versions_of(_token_paths(pattern_or_paths))
    source = Tokens([TokenFile(version, dtype) for version in versions], marker)
    return Dataset._of(View.of(source), Info(name=versions[0].path))


def _by_number(path: str) -> list[Any]:
    """Shard 2 before shard 10, since documents run from one into the next."""
    parts = re.split(r"([0-9]+)", path)
    return [(int(part), part) if i % 2 else part for i, part in enumerate(parts)]


def _token_paths(given: Paths) -> list[str]:
    paths = find_paths(given, (".bin", ".npy"), _by_number)
    listed, found = set(paths), []
    for path in paths:
        if files.is_remote(path):
            raise ValueError(f"Token files are memory-mapped, so copy {path} to a local disk.")
        if path.endswith((".gz", ".zst", ".bz2", ".xz", ".zip", ".npz")):
            raise Location(path, path).error("token files are mapped in place; unpack it first.")
        tokens = f"{path.removesuffix('.idx')}.bin"
        if not path.endswith(".idx") and (os.path.exists(path) or not os.path.exists(tokens)):
            found.append(path)
        elif tokens not in listed:
            found.append(tokens)
    return found


def _map(version: FileVersion) -> np.ndarray:
    check_unchanged(version)
    with reading(version.path):
        return map_file(version.path)


class TokenFile:
    """One file's tokens. It pickles without them."""

    _checked = -np.inf

    def __init__(self, version: FileVersion, dtype: np.dtype | None) -> None:
        self.version, path = version, version.path
        place, index = Location(path, path), f"{path.removesuffix('.bin')}.idx"
        paired = path.endswith(".bin") and os.path.exists(index)
        self.index_version = versions_of([index])[0] if paired else None
        layout = self.index().layout if paired else header_layout(_map(version), place)
        if layout is None:
            if dtype is None:
                raise ValueError(
                    f"{path} has no header and no .idx file, so the width of its tokens can't be "
                    'told. Pass dtype="uint16", as nanoGPT writes, or dtype="uint32" if the '
                    "vocabulary has more than 65,536 tokens."
                )
            layout = Layout(dtype)
        if dtype is not None and dtype != layout.dtype:
            raise place.error(f"its tokens are {layout.dtype}, not {dtype}. Leave out dtype=.")
        self.dtype, self._offset = layout
        self.count, rest = divmod(version.size - layout.offset, self.dtype.itemsize)
        if rest:
            raise place.error(
                f"{version.size:,} bytes are no whole number of {dtype} tokens. The file is "
                "truncated, or dtype= is wrong."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_tokens", "_checked")
        }

    def index(self) -> MegatronIndex:
        """The file's `.idx`."""
        assert self.index_version
        path = self.index_version.path
        return MegatronIndex(_map(self.index_version), self.version.size, Location(path, path))

    @functools.cached_property
    def _tokens(self) -> np.ndarray:
        return _map(self.version)[self._offset :].view(self.dtype)

    def tokens(self, max_age: float = 0) -> np.ndarray:
        """The mapped tokens, of a file that was unchanged at most `max_age` seconds ago.

        Reading a map whose file has shrunk would kill the process.
        """
        if (now := time.monotonic()) - self._checked >= max_age:
            check_unchanged(self.version)
            self._checked = now
        return self._tokens

    def chunks(self) -> Iterator[np.ndarray]:
        """The tokens in order, read rather than mapped so that memory stays flat."""
        with reading(self.version.path), open(self.version.path, "rb") as file:
            file.seek(self._offset)
            while len(chunk := np.fromfile(file, self.dtype, _SCAN_TOKENS)):
                yield chunk
        check_unchanged(self.version)


class Tokens(Source):
    """Files laid end to end, and cut into documents."""

    cacheable = True

    def __init__(self, shards: list[TokenFile], marker: tuple[str, int] | None) -> None:
        self._files, first = shards, shards[0]
        for file in shards:
            if file.dtype != first.dtype:
                raise Location(file.version.path, file.version.path).error(
                    f"its tokens are {file.dtype}, but those of {first.version.path} are "
                    f"{first.dtype}. List only files of one tokenizer."
                )
        self.spec = {"tokens": Field((None,), first.dtype)}
        self.file_versions = [v for f in shards for v in (f.version, f.index_version) if v]
        self._edges = np.array([0, *itertools.accumulate(f.count for f in shards)], np.int64)
        computed = marker or any(file.index_version for file in shards)
        self._index = Index(
            ["documents", self.file_versions, first.dtype.name, marker] if computed else None,
            lambda: {"bounds": self._cut_at(*marker) if marker else self._cut_by_file()},
            f"{first.version.path}: documents",
        )

    def _cut_by_file(self) -> np.ndarray:
        ends = [
            start + (file.index().document_ends() if file.index_version else np.array([file.count]))
            for file, start in zip(self._files, self._edges, strict=False)
        ]
        return np.concatenate([self._edges[:1], *ends])

    def _cut_at(self, name: str, token: int) -> np.ndarray:
        dtype, total = self._files[0].dtype, int(self._edges[-1])
        if token > np.iinfo(dtype).max:
            raise ValueError(f"{name}={token} does not fit {dtype}. Check it, and dtype=.")
        found, done = [np.empty(0, np.int64)], 0
        with Progress("Finding documents", total, "tokens") as progress:
            for chunk in itertools.chain.from_iterable(file.chunks() for file in self._files):
                found.append(np.flatnonzero(chunk == token) + (done + (name == "eos")))
                done += len(chunk)
                progress.advance(len(chunk))
        if not len(cuts := np.concatenate(found)):
            path = self.file_versions[0].path
            raise DataError(
                f"{name}={token} occurs nowhere in {path}{' and the rest' * (len(self._files) > 1)}"
                f", read as {dtype}. Check it, or leave it out for one row per file.",
                path=path,
            )
        return np.concatenate([[0], cuts[(cuts > 0) & (cuts < total)], [total]])

    @property
    def _bounds(self) -> np.ndarray:
        """Document i runs from token `_bounds[i]` to `_bounds[i + 1]`, over all files."""
        return self._index.arrays["bounds"]

    def __len__(self) -> int:
        return len(self._bounds) - 1

    @functools.cached_property
    def fingerprint(self) -> str:
        total = int(self._edges[-1])
        starts = evenly_spaced(max(total - 255, 1), 64)
        sample = self._take(starts, np.minimum(starts + 256, total))
        bounds = self._bounds[evenly_spaced(len(self) + 1, 1024)]
        return digest("tokens", len(self), bounds.tolist(), array_digest(sample))

    @functools.cached_property
    def checksums(self) -> frozenset[Checksums]:
        whole = None
        if self._edges[-1] <= _WHOLE_CHECKSUM_TOKENS:
            tokens = self._take(self._edges[:-1], self._edges[1:])
            whole = digest(array_digest(tokens), array_digest(self._bounds))
        return frozenset([Checksums(self.fingerprint, whole)])

    def locate(self, row: int) -> Location:
        start = self._bounds[row]
        shard = int(self._edges[:-1].searchsorted(start, "right")) - 1
        path, edge = self._files[shard].version.path, self._edges[shard]
        record = int(row - self._bounds.searchsorted(edge))
        return Location(f"{path}, document {record} (token {start - edge})", path, record)

    def is_decoded(self, rows: Rows, fields: Sequence[str]) -> bool:
        return True

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        starts, stops = self._bounds[rows], self._bounds[rows + 1]
        parts = iter(self._slices(starts, stops))
        documents = []
        for length in (stops - starts).tolist():
            own = [next(parts) if length else np.empty(0, self._files[0].dtype)]
            while sum(map(len, own)) < length:
                own.append(next(parts))
            in_place = len(own) == 1 and length > _MAX_COPIED_TOKENS
            documents.append(own[0] if in_place else np.concatenate(own))
        return dict.fromkeys(fields, object_array(documents))

    def lengths(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        return dict.fromkeys(fields, self._bounds[rows + 1] - self._bounds[rows])

    def read_spans(
        self, rows: np.ndarray, fields: Sequence[str], starts: np.ndarray, stops: np.ndarray
    ) -> Batch:
        firsts = self._bounds[rows]
        return dict.fromkeys(fields, self._take(firsts + starts, firsts + stops))

    def _take(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """These spans of the tokens of all files, end to end."""
        if len(self._files) == 1:
            return take_spans(self._files[0].tokens(), starts, stops)
        empty = np.empty(0, self._files[0].dtype)
        return np.concatenate([empty, *self._slices(starts, stops, _RECHECK_SECONDS)])

    def _by_file(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, ...]:
        """The spans that hold tokens, cut where files end: each part's file, start and stop."""
        edges, filled = self._edges, stops > starts
        starts, stops = starts[filled], stops[filled]
        shards = edges.searchsorted(starts, "right") - 1
        if (stops > edges[shards + 1]).any():
            counts = edges.searchsorted(stops) - shards
            shards = span_indices(shards, counts)
            starts = np.maximum(starts.repeat(counts), edges[shards])
            stops = np.minimum(stops.repeat(counts), edges[shards + 1])
        return shards, starts - edges[shards], stops - edges[shards]

    def _slices(self, starts: np.ndarray, stops: np.ndarray, max_age: float = 0) -> list:
        shards, starts, stops = self._by_file(starts, stops)
        numbers = shards.tolist()
        tokens = {shard: self._files[shard].tokens(max_age) for shard in set(numbers)}
        spans = zip(numbers, starts.tolist(), stops.tolist(), strict=True)
        return [tokens[shard][start:stop] for shard, start, stop in spans]
