"""The callers of these move to `paths.find_files`."""

import glob as globbing

from jaxdata._io import files
from jaxdata._io.access import versions_of
from jaxdata._io.paths import _WILDCARD, Format, Paths, _split, find_files

__all__ = ["Paths", "find_paths", "glob", "versions_of"]


def find_paths(given: Paths, suffixes: object, order: object = None) -> list[str]:
    """Paths."""
    from jaxdata._io.names import suffix

    endings = tuple(suffix("a" + each) for each in suffixes)  # type: ignore[attr-defined]
    return [version.path for version in find_files(given, Format(endings)).versions]


def glob(pattern: str) -> list[str]:
    """Paths."""
    if not files.is_remote(pattern):
        return sorted(globbing.glob(pattern, recursive=True))
    folder, rest = _split(pattern, _WILDCARD)
    return sorted(files.join(folder, name) for name in files.glob(folder, rest))
