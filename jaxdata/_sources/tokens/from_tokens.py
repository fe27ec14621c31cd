"""Token files, laid end to end and cut into documents."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._core.cache.index import Index
from jaxdata._core.columns import split
from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import Location, whole_number
from jaxdata._core.fields import Batch, Field, object_array
from jaxdata._core.fingerprint import array_digest, digest, evenly_spaced
from jaxdata._core.progress import Progress
from jaxdata._core.rows import Rows
from jaxdata._core.source import STRICT, Checksums, Decoding, FileVersion
from jaxdata._io import files
from jaxdata._io.access import versions_of
from jaxdata._io.paths import Format, Paths, as_list
from jaxdata._io.shards import FileSource, Shards
from jaxdata._sources.options import ReadOptions, load_files
from jaxdata._sources.tokens.headers import document_ends
from jaxdata._sources.tokens.run import MAX_COPIED_TOKENS, TokenRun

_SCAN_TOKENS = 1 << 19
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
        **read: `fields` to keep, and `cache`: only True copies the tokens into the cache.

    Documents:
        Name a Megatron pair by either file or by their prefix. Tokens after the last `eos` or
        before the first `bos` make a row too. Finding the documents takes one pass, whose result is
        kept in the cache. `tokens` has the dtype that is stored.

    Limits:
        - Files may hold any number of tokens. A .npy file must have one dimension.
        - Bare tokens that look like halves or pairs of the real ones raise: `dtype` is wrong.
        - A row of over 2^24 tokens within one plain, local file is a read-only map of it, not a
          copy. Don't rewrite the file while you hold one.
        - A saved state knows tokens by their count and a sample, and up to 2^24 by all of them.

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
    options = ReadOptions.of(read, images=False)
    return load_files(
        _bin_paths(pattern_or_paths),
        FORMAT,
        # Tokens need no decoding, so an automatic cache would only be a second copy.
        dataclasses.replace(options, cache=options.cache is True),
        lambda versions, _: TokenSource(versions, dtype, marker),
    )


def _substitute(path: str, pattern: str, new: str) -> str:
    """A path with one part replaced, and the same password if it is a URL."""
    return files.normalize(re.sub(pattern, new, getattr(path, "full", path), count=1))


def _bin_paths(given: Any) -> list[str]:
    """What was given, with Megatron's `.bin` in place of its `.idx` or its prefix."""
    paths, found = [*map(files.normalize, as_list(given))], []
    for path in paths:
        tokens = _substitute(path, r"(\.idx|\.bin)?$", ".bin")
        first_of_range = _substitute(tokens, r"\{([^.,}]*)[^}]*\}", r"\1")
        is_prefix = tokens != path and not files.exists(path) and files.exists(first_of_range)
        if not (is_prefix or path.endswith(".idx")):
            found.append(path)
        elif tokens not in paths:
            found.append(tokens)
    return found


def _index_of(path: str) -> FileVersion | None:
    """The `.idx` beside a `.bin` file, if there is one."""
    index = _substitute(path, r"\.bin(\.\w+)?$", ".idx")
    return versions_of([index])[0] if index != path and files.exists(index) else None


def _cut_by_file(run: TokenRun, indexes: list[FileVersion | None]) -> Batch:
    """The bounds of the documents, and how many there are in each file."""
    ends = [
        start + document_ends(index, stop - start) if index else [stop]
        for index, (start, stop) in zip(indexes, itertools.pairwise(run.edges), strict=True)
    ]
    return {"bounds": np.concatenate([[0], *ends]), "counts": np.array([*map(len, ends)])}


def _cut_at(run: TokenRun, name: str, token: int, path: str) -> Batch:
    """Likewise, for documents that an "eos" token ends or a "bos" token starts."""
    found, total = [np.empty(0, np.int64)], int(run.edges[-1])
    with Progress("Finding documents", total, "tokens") as progress:
        for start in np.arange(0, total, _SCAN_TOKENS)[:, None]:
            chunk = run.read(start, np.minimum(start + _SCAN_TOKENS, total))
            found.append(np.flatnonzero(chunk == token) + start)
            progress.advance(len(chunk))
    cuts = np.concatenate(found) + (1 if name == "eos" else 0)
    if not len(cuts):
        raise Location.of(path).error(
            f"{name}={token} occurs nowhere in it or in any other file, read as {run.dtype}. "
            "Check it and dtype=, or leave it out for one row per file."
        )
    bounds = np.concatenate([[0], cuts[(cuts > 0) & (cuts < total)], [total]])
    return {"bounds": bounds, "counts": np.diff(bounds.searchsorted(run.edges))}


class TokenSource(FileSource):
    """Documents in a run of tokens. Each belongs to the file in which it starts."""

    def __init__(
        self, versions: list[FileVersion], dtype: Any, marker: tuple[str, int] | None
    ) -> None:
        indexes = [_index_of(version.path) for version in versions]
        self._run = run = TokenRun(versions, indexes, dtype)
        self.spec, self.decoding = {"tokens": Field((None,), run.dtype)}, marker
        everything = [each for pair in zip(versions, indexes, strict=True) for each in pair if each]
        path = versions[0].path
        self._index = Index(
            ["documents 2", everything, run.dtype.name, marker] if marker or any(indexes) else None,
            lambda: _cut_at(run, *marker, path) if marker else _cut_by_file(run, indexes),
            f"{path}: documents",
        )
        super().__init__(Shards(versions, self._index.arrays["counts"].tolist()))
        self.file_versions = everything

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
        return self._run.in_place

    def read(self, rows: np.ndarray, fields: Sequence[str], decoding: Decoding = STRICT) -> Batch:
        starts, stops = self._bounds[rows], self._bounds[rows + 1]
        if (stops - starts > MAX_COPIED_TOKENS).any():
            documents = [*map(self._run.view, starts[:, None], stops[:, None])]
        else:
            documents = split(self._run.take(starts, stops), stops - starts)
        return dict.fromkeys(fields, object_array(documents))

    def lengths(self, rows: np.ndarray, fields: Sequence[str]) -> Batch:
        return dict.fromkeys(fields, self._bounds[rows + 1] - self._bounds[rows])

    def read_spans(
        self, rows: np.ndarray, fields: Sequence[str], starts: np.ndarray, stops: np.ndarray
    ) -> Batch:
        firsts = self._bounds[rows]
        return dict.fromkeys(fields, self._run.take(firsts + starts, firsts + stops))
