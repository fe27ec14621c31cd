"""The shared cache: where it is, what is in it, and what goes when it outgrows its limit.

An entry is written under the lock `<name>.lock`, as `<name>.partial` or `<name>.partial-<id>`. Its
modification time is that of its last use, and whoever has it open holds it, or its manifest.

Eviction spares open entries, except on macOS, where the order of use alone decides. Unfinished
entries go when the next process adds one. An entry of up to 256 MiB is verified at every opening; a
larger one when it is new, and whenever it has been written to, copied or restored. Caches at a
user's own path are verified alike, and never evicted.
"""

import collections
import contextlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from jaxdata._core.cache.memory_map import hold, is_held

MANIFEST = "jaxdata.json"
#: The folders of JAX's compilation cache, for the command line, and of `notes`. They are small, and
#: are never evicted.
COMPILED, NOTES = "compiled-" + "0" * 32, "notes-" + "0" * 32
# What we write and nothing else: stores, offset indices, inflated records, compiled programs,
# notes, and their leftovers.
_OURS = re.compile(
    r"(columns|offsets|inflated|compiled|notes)-[0-9a-f]{32}(\.partial(-[0-9a-f]{32})?)?"
)
# Measuring the cache takes a pass over it, so a process does that at its first entry, and again
# whenever it has added this fraction of the limit.
_SLACK = 0.02
#: By cache folder, the bytes that this process may add before then.
_allowance = collections.defaultdict[Path, float](float)


def cache_root() -> Path:
    """`JAXDATA_CACHE_DIR`, or the user's cache folder."""
    if chosen := os.environ.get("JAXDATA_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("jaxdata")


def max_bytes() -> float:
    """The limit on the cache's size."""
    text = os.environ.get("JAXDATA_CACHE_MAX_GB") or "100"
    if not re.fullmatch(r"\d*\.?\d+", text):
        raise ValueError(f"JAXDATA_CACHE_MAX_GB must be a number such as 20 or 0.5, got {text!r}.")
    return float(text) * 1e9


def mark_open(path: Path) -> object:
    """Count an entry as used now, and keep it from eviction for as long as the result is kept."""
    with contextlib.suppress(OSError):
        os.utime(path)
    return hold(_held_file(path))


def _held_file(path: Path) -> Path:
    return path / MANIFEST if path.is_dir() else path


def _size(path: Path) -> int:
    return sum(file.lstat().st_size for file in (path.rglob("*") if path.is_dir() else [path]))


def entries() -> list[dict[str, Any]]:
    """What jaxdata wrote in the cache folder: path, kind, bytes, last use and title of each."""
    found: list[dict[str, Any]] = []
    for path in cache_root().glob("*"):
        match = _OURS.fullmatch(path.name)
        if not match or path.is_symlink() or path.with_suffix(".keep").exists():
            continue
        title = "unfinished" if path.suffix else ""
        with contextlib.suppress(OSError, ValueError, KeyError):
            title = title or json.loads((path / MANIFEST).read_bytes())["title"]
        with contextlib.suppress(OSError):  # another process may have removed it
            usage = {"bytes": _size(path), "used": path.stat().st_mtime}
            found.append({"path": str(path), "kind": match[1], "title": title, **usage})
    return found


def make_room(added: Path) -> None:
    """After an entry was written: remove what killed builds left, and evict down to the limit."""
    with contextlib.suppress(OSError):
        _allowance[added.parent] -= _size(added)
    if _allowance[added.parent] > 0:
        return
    _allowance[added.parent] = max_bytes() * _SLACK
    found = entries()
    excess = sum(entry["bytes"] for entry in found) - max_bytes()
    for entry in sorted(found, key=lambda entry: (entry["title"] != "unfinished", entry["used"])):
        path = Path(entry["path"])
        evicted = excess > 0 and path.name not in (COMPILED, NOTES)
        if path.suffix or (evicted and not is_held(_held_file(path))):
            with contextlib.suppress(OSError):  # it is being written, or is another user's
                _remove(path, timeout=0)
                excess -= entry["bytes"]


def clear() -> None:
    """Delete the entries, waiting for any that is being written."""
    for entry in entries():
        _remove(Path(entry["path"]), timeout=-1)


def _remove(path: Path, timeout: float) -> None:
    import filelock

    lock = path.with_suffix(".lock")
    with filelock.FileLock(lock, timeout):
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
        lock.unlink(missing_ok=True)
