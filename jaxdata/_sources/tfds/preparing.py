"""Having a dataset prepared, once among all who ask, and putting it in its place."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

from jaxdata._core.cache.folder import locked
from jaxdata._core.cache.shared import cache_root
from jaxdata._core.cache.temporary import TemporaryFolder
from jaxdata._core.errors import DataError, log, unknown
from jaxdata._core.fingerprint import digest
from jaxdata._io import files
from jaxdata._sources.tfds.child.launch import check_not_in_child, run_in_child
from jaxdata._sources.tfds.folder import AGAIN, INFO, dataset_names, if_finished
from jaxdata._sources.tfds.request import Request

_REUSE, _UPDATE = "reuse_dataset_if_exists", "update_dataset_info"


def download_mode(request: Request, download: bool, download_config: Any) -> str:
    """The name of the `tfds.GenerateMode` that applies. Refuses one that can't be followed."""
    given = getattr(download_config, "download_mode", _REUSE) if download else _REUSE
    mode = getattr(given, "name", given).lower()
    if mode != _REUSE and type(request.builder).__name__ == "ReadOnlyBuilder":
        raise ValueError(
            f"download_mode is {mode}, but a builder that was read from a folder can't prepare "
            "data. Pass the dataset's name or its builder class."
        )
    if mode == _UPDATE and files.is_remote(request.root):
        raise ValueError(
            f"download_mode {mode} needs a local data_dir. "
            f"Update a local copy, and upload its {INFO}."
        )
    return mode


def ensure_prepared(request: Request, download: bool, download_config: Any) -> str:
    """The dataset's folder, prepared now if it wasn't or if `download_config` says so."""
    if request.needs_tfds:
        local = cache_root() if files.is_remote(request.root) else Path(request.root)
        request.relative = _ask_tfds(request, local, None)
    request.choose_root()
    mode = download_mode(request, download, download_config)
    if mode == _REUSE and (folder := request.find(request.root)):
        return folder
    if not download:
        near = request.others() or unknown("folder", request.name, dataset_names(request.root))
        raise FileNotFoundError(
            f"{request.text} is not prepared in {request.root}, and download=False. {near}"
        )
    return _prepare(request, mode, download_config)


def _prepare(request: Request, mode: str, download_config: Any) -> str:
    check_not_in_child()
    remote = files.is_remote(request.root)
    local = cache_root() if remote else Path(request.root)
    # TFDS deletes a dataset before it prepares it again, so that is done beside it.
    staged = remote or mode not in (_REUSE, _UPDATE)
    with contextlib.ExitStack() as stack:
        try:
            key = digest(request.root, request.name) if remote else request.name
            stack.enter_context(locked(local / ".jaxdata-locks" / key))
            downloads = None if remote else local / "downloads"
            if staged:
                staging = TemporaryFolder(local)
                stack.callback(staging.remove)
                local = staging.path
        except OSError as error:
            raise OSError(
                f"Can't prepare {request.text} in {local} ({error}). Set "
                f"{'JAXDATA_CACHE_DIR' if remote else 'data_dir'} to a writable folder."
            ) from None
        # Whoever held the lock may have done the work.
        if mode == _REUSE and (folder := request.find(request.root)):
            return folder
        log.info("Preparing %s in %s with TFDS.", request.text, request.root)
        options = {"download_config": download_config, "download_dir": downloads}
        relative = _ask_tfds(request, local, options)
        folder = files.join(request.root, relative)
        if not (local / relative / INFO).exists():
            raise DataError(
                f"{folder} has no {INFO}, so it was never finished. {AGAIN}", path=folder
            )
        if staged:
            _publish(local, relative, request.root)
        return folder


def _ask_tfds(request: Request, root: Path, options: dict[str, Any] | None) -> str:
    """The dataset's folder below `root`, prepared with these options unless they are None."""
    return run_in_child(
        f"Preparing {request.text}",
        "prepare",
        request.builder,
        text=request.text,
        name=request.name,
        root=str(root),
        options=options,
        on_disk=dataset_names(request.root),
    )


def _publish(local: Path, relative: str, root: str) -> None:
    """Put a prepared dataset into a data directory, in place of any earlier one.

    The file that marks a version as finished is the first to go and the last to come.
    """
    folder, target = local / relative, files.join(root, relative)
    if if_finished(target):
        for name in [INFO, *files.walk(target)]:
            files.remove(files.join(target, name))
    paths = [*local.glob("*/.config/metadata.json"), *filter(Path.is_file, folder.rglob("*"))]
    for path in sorted(paths, key=lambda path: path == folder / INFO):
        destination = files.join(root, *path.relative_to(local).parts)
        files.make_dirs(os.path.dirname(destination))
        (files.put if files.is_remote(root) else shutil.move)(str(path), destination)
