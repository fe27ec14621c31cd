"""Having a dataset prepared, once among all who ask, and putting it in its place."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from jaxdata._core.cache.folder import cache_root, locked
from jaxdata._core.errors import DataError, log, unknown
from jaxdata._core.fingerprint import digest
from jaxdata._io import files
from jaxdata._sources.tfds.child.launch import check_not_in_child, run_in_child
from jaxdata._sources.tfds.folder import AGAIN, INFO, dataset_names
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
        request = dataclasses.replace(request, relative=_ask_tfds(request, local, None))
    request = request.located()
    mode = download_mode(request, download, download_config)
    if mode == _REUSE and (folder := request.find()):
        return folder
    if not download:
        known = dataset_names(request.root)
        near = request.others() or f" {unknown('folder', request.name, known)}"
        raise FileNotFoundError(
            f"{request.text} is not prepared in {request.root}, and download=False.{near}"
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
                local = Path(stack.enter_context(tempfile.TemporaryDirectory(".tfds", dir=local)))
        except OSError as error:
            raise OSError(
                f"Can't prepare {request.text} in {local} ({error}). Set "
                f"{'JAXDATA_CACHE_DIR' if remote else 'data_dir'} to a writable folder."
            ) from None
        # Whoever held the lock may have done the work.
        if mode == _REUSE and (folder := request.find()):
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
            (_upload if remote else _swap)(local, relative, request.root)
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
        others=request.others(),
    )


def _swap(local: Path, relative: str, root: str) -> None:
    """Move a prepared dataset into a local data directory, in place of any earlier one."""
    target, earlier = Path(root, relative), local / "earlier.version"
    target.parent.mkdir(parents=True, exist_ok=True)
    for defaults in local.glob("*/.config"):
        shutil.copytree(defaults, root / defaults.relative_to(local), dirs_exist_ok=True)
    try:
        if target.exists():
            shutil.move(target, earlier)
        shutil.move(local / relative, target)
    except BaseException:
        if earlier.exists() and not target.exists():
            shutil.move(earlier, target)
        raise


def _upload(local: Path, relative: str, root: str) -> None:
    """Copy a prepared dataset to remote storage. The file that marks it finished goes last."""
    folder, target = local / relative, files.join(root, relative)
    if files.exists(files.join(target, INFO)):
        files.remove(files.join(target, INFO))
        with contextlib.suppress(FileNotFoundError):
            for name in set(files.list_dir(target)) - set(os.listdir(folder)):
                if not files.is_dir(stale := files.join(target, name)):
                    files.remove(stale)
    paths = [*local.glob("*/.config/metadata.json"), *filter(Path.is_file, folder.rglob("*"))]
    for path in sorted(paths, key=lambda path: path == folder / INFO):
        files.put(str(path), files.join(root, *path.relative_to(local).parts))
