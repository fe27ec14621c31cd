"""The files in a tar archive, in one forward pass of `tarfile`.

Left to itself, that ends without a word at a damaged header, and reads an extended header of any
size into memory.
"""

import tarfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from jaxdata._io.plain import StreamError

MAX_MEMBER_BYTES = 1 << 30
_MAX_HEADER_BYTES = 1 << 20
_PEEK_BYTES = 4096
_AGAIN = "The file is truncated or damaged; write or download it again."
_SHORT = f"the archive stops short of its end marker. {_AGAIN}"


class _CheckedInfo(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except (tarfile.EmptyHeaderError, tarfile.TruncatedHeaderError):  # type: ignore[attr-defined]
            raise StreamError(_SHORT) from None
        except (tarfile.InvalidHeaderError, ValueError) as error:  # type: ignore[attr-defined]
            what = _AGAIN if archive.offset else "It is not a tar archive, plain or compressed."
            raise StreamError(
                f"no valid header at byte {archive.offset} ({error}). {what}"
            ) from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """The hook that `tarfile` gives subclasses, between reading a header and acting on it."""
        _check_size(self)
        return super()._proc_member(archive)  # type: ignore[misc]


def _check_size(info: tarfile.TarInfo) -> None:
    limit = MAX_MEMBER_BYTES if info.isreg() else _MAX_HEADER_BYTES
    if not 0 <= info.size <= limit:
        raise StreamError(
            f"{info.name!r:.200} has {info.size:,} bytes, outside the limit of {limit >> 20:,} "
            "MiB. Write the shard without it."
        )


def regular_files(file: BinaryIO) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    """Each file's header and first 4 KiB. Folders and symbolic links are passed over.

    Raises:
        StreamError: The archive can't be read on from here.
    """
    mode: Any = "r:" if file.seekable() else "r|"
    try:
        with tarfile.open(
            None, mode, file, tarinfo=_CheckedInfo, encoding="utf-8", errors="backslashreplace"
        ) as archive:
            for info in iter(archive.next, None):
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
                _check_size(info)  # which an extended header may have replaced
                if info.islnk() or info.issparse():
                    raise StreamError(
                        f"{info.name!r} is a hard link or a sparse file. Write the shard with "
                        "--hard-dereference and without --sparse."
                    )
                if info.isreg():
                    yield info, archive.fileobj.read(min(info.size, _PEEK_BYTES))
            while rest := archive.fileobj.read(1 << 20):
                if rest.count(0) < len(rest):
                    raise StreamError(
                        f"data follows the end marker at byte {archive.offset}. The file is "
                        "damaged, or archives were joined with cat; pass each as a shard."
                    )
    except tarfile.TarError:
        raise StreamError(_SHORT) from None
