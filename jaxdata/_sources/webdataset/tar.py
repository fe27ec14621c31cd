"""The files in a tar archive, in one forward pass.

`tarfile` parses each header. Its own loop is not used: it ends without a word at a damaged header,
and reads an extended header of any size into memory.
"""

import io
import tarfile
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

MAX_MEMBER_BYTES = 1 << 30
_MAX_HEADER_BYTES = 1 << 20
_BLOCK = tarfile.BLOCKSIZE
_PEEK_BYTES = 4096
_FILES = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
_EXTENDED = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE, tarfile.GNUTYPE_LONGNAME)
_EMPTY = (tarfile.LNKTYPE, tarfile.SYMTYPE, tarfile.DIRTYPE)
_AGAIN = "The file is truncated or damaged; write or download it again."


class TarError(Exception):
    """The archive can't be read on from here."""


class Member(NamedTuple):
    """A file in an archive. `head` is its first 4 KiB."""

    name: str
    start: int
    size: int
    head: bytes


def members(file: BinaryIO) -> Iterator[Member]:
    """The regular files. Folders and symbolic links are passed over."""
    position, extended = 0, dict[str, str]()
    while (block := file.read(_BLOCK)) != bytes(_BLOCK):
        if len(block) < _BLOCK:
            raise TarError(f"the archive stops short of its end marker. {_AGAIN}")
        try:
            info = tarfile.TarInfo.frombuf(block, "utf-8", "backslashreplace")
            size = 0 if info.type in _EMPTY else int(extended.get("size", info.size))
            if size < 0:
                raise ValueError("negative size")
            name, position = extended.get("path", info.name), position + _BLOCK
            limit = _MAX_HEADER_BYTES if info.type in _EXTENDED else MAX_MEMBER_BYTES
            if size > limit:
                raise TarError(
                    f"{name!r:.200} has {size:,} bytes, over the limit of {limit >> 20:,} MiB. "
                    "Write the shard without it."
                )
            head = file.read(size if info.type in _EXTENDED else min(size, _PEEK_BYTES))
            if info.type == tarfile.GNUTYPE_SPARSE or "GNU.sparse.major" in extended:
                raise TarError(f"{name!r} is a sparse file. Write the shard without --sparse.")
            if info.type == tarfile.LNKTYPE:
                raise TarError(f"{name!r} is a hard link. Write the shard with --hard-dereference.")
            if info.type == tarfile.GNUTYPE_LONGNAME:
                extended["path"] = _text(head.partition(b"\0")[0])
            elif info.type in _EXTENDED:
                extended |= _pax_records(head)
            elif info.type != tarfile.GNUTYPE_LONGLINK:
                extended = {}
        except (tarfile.HeaderError, ValueError) as error:
            what = _AGAIN if position else "It is not a tar archive, plain, gzip or zstd."
            raise TarError(f"no valid header at byte {position} ({error}). {what}") from None
        if info.type in _FILES:
            yield Member(name, position, size, head)
        padded = size + -size % _BLOCK
        _skip(file, padded - len(head))
        position += padded
    while rest := file.read(1 << 20):
        if rest.count(0) < len(rest):
            raise TarError(
                f"data follows the end marker at byte {position}. The file is damaged, or archives "
                "were joined with cat; pass them as shards of their own."
            )


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _pax_records(data: bytes) -> dict[str, str]:
    """Each record is "LENGTH KEY=VALUE" and a line feed."""
    found, at = {}, 0
    while at < len(data):
        space = data.index(b" ", at)
        end = at + int(data[at:space])
        if not space < end <= len(data):
            raise ValueError("bad extended header")
        key, _, value = _text(data[space + 1 : end - 1]).partition("=")
        found[key], at = value, end
    return found


def _skip(file: BinaryIO, count: int) -> None:
    if file.seekable():
        file.seek(count, io.SEEK_CUR)
        return
    while count and (data := file.read(min(count, 1 << 20))):
        count -= len(data)
