"""Temporary folders, which the next run removes if their process was killed."""

import functools
import glob
import os
import shutil
import sys
import tempfile
import weakref
from pathlib import Path

from jaxdata._core.cache.memory_map import hold, is_held
from jaxdata._core.errors import writing

# The file that a folder's process holds. A folder without one is never taken for a leftover.
_OWNER = ".jaxdata-owner"


class TemporaryFolder:
    """A new folder that goes at `remove`, when this object does, or when its process ends."""

    def __init__(self, parent: str | Path | None = None) -> None:
        parent = parent or tempfile.gettempdir()
        _remove_leftovers(parent)
        with writing(parent):
            self.path = Path(tempfile.mkdtemp(prefix=f"jaxdata-{os.getpid()}-", dir=parent))
            self.remove = weakref.finalize(self, _remove_own, self.path, os.getpid())
            # It gets its name only once it is held, or another run might remove the folder.
            draft = self.path / ".new"
            draft.touch()
            self._hold = hold(draft)
            if self._hold and sys.platform == "linux":
                draft.rename(self.path / _OWNER)


def _remove_own(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child leaves it to its parent
        shutil.rmtree(folder, ignore_errors=True)


@functools.cache
def _remove_leftovers(parent: str | Path) -> None:
    for name in glob.glob(f"jaxdata-*/{_OWNER}", root_dir=parent):
        owner = Path(parent, name)
        if not is_held(owner):
            shutil.rmtree(owner.parent, ignore_errors=True)


_for_good: list[TemporaryFolder] = []


def scratch_folder() -> Path:
    """A new folder that goes when this process ends."""
    _for_good.append(folder := TemporaryFolder())
    return folder.path
