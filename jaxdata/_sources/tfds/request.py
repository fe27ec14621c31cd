"""From a name or a builder to a prepared folder, preparing it once among all who ask."""

import contextlib
import dataclasses
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from jaxdata._core.cache.folder import cache_root, locked
from jaxdata._core.errors import DataError, listing, log, unknown
from jaxdata._core.fingerprint import digest
from jaxdata._io import files
from jaxdata._sources.tfds import internals
from jaxdata._sources.tfds.child.launch import check_not_in_child, run_in_child
from jaxdata._sources.tfds.folder import AGAIN, INFO, dataset_names, find, variants

_NAME = re.compile(
    r"(?P<namespace>[\w-]+:)?(?P<name>[a-zA-Z]\w*)"
    r"(/(?P<config>[\w+.-]+))?"
    r"(:(?P<version>(\d+|\*)(\.(\d+|\*)){2}))?"
    r"(?P<arguments>/\w+=.+)?"
)


@dataclasses.dataclass(frozen=True)
class Request:
    """A dataset that was asked for.

    Attributes:
        text: The name as it was written.
        name: The dataset's folder under `root`.
        root: The data directory.
        config: The config that was named.
        version: The version that was named; `*` stands for any number.
        builder: The user's builder class or instance, if any.
        opaque: Whether only TFDS can tell which folder the name means.
    """

    text: str
    name: str
    root: str
    config: str | None = None
    version: str | None = None
    builder: Any = None
    opaque: bool = False

    @classmethod
    def of(cls, what: Any, data_dir: Any) -> "Request":
        """Interpret `load`'s arguments."""
        default = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
        root = files.normalize(data_dir or default)
        if isinstance(what, str):
            return cls._of_name(what, root)
        what = internals.resolve_lazy_builder(what)
        if not hasattr(what, "download_and_prepare"):
            raise TypeError(
                f"load needs a TFDS name such as 'mnist', or a builder, got {what!r:.80}. "
                "For a folder, use jaxdata.from_tfds_dir."
            )
        if isinstance(what, type):
            return cls(what.name, what.name, root, builder=what)  # type: ignore[attr-defined]
        own = files.normalize(what.data_dir_root)
        if data_dir and root != own:
            raise ValueError(
                f"The builder keeps its data in {own}, but data_dir is {root}. "
                "Give data_dir to the builder alone, or pass its class."
            )
        return cls(what.name, what.name, own, builder=what)

    @classmethod
    def _of_name(cls, text: str, root: str) -> "Request":
        match = _NAME.fullmatch(text)
        if not match or match["config"] in (".", ".."):
            raise ValueError(
                f"{text!r} is no TFDS name. Write name[/config][:version], like 'mnist' or "
                "'glue/cola:2.0.0'. For a folder, use jaxdata.from_tfds_dir."
            )
        # TFDS takes a builder's class name too: FashionMNIST is fashion_mnist.
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[^_])(?=[A-Z][a-z])", "_", match["name"]).lower()
        builder = None if match["namespace"] else _users_builder(name)
        opaque = bool(match["namespace"] or match["arguments"])
        return cls(text, name, root, match["config"], match["version"], builder, opaque)

    def find(self) -> str | None:
        """The prepared folder, if there is one."""
        builder, config, version = self.builder, self.config, self.version
        if self.opaque:
            return None
        if builder is not None and not isinstance(builder, type):
            folder = files.normalize(builder.data_dir)
            return folder if files.exists(files.join(folder, INFO)) else None
        if builder is not None:
            # The code decides, so that raising VERSION or changing the default prepares anew.
            declared: Any = builder
            named = (c for c in declared.BUILDER_CONFIGS if c.name == config)
            chosen = next(named, None) if config else declared.default_builder_config
            config = chosen.name if chosen else config or ""
            version = version or str((chosen and chosen.version) or declared.VERSION)
        return find(self.root, self.name, config, version)

    def others(self) -> str:
        """A sentence on the other configs and versions that are prepared, if any are."""
        found = [v.rpartition("/") for v in variants(files.join(self.root, self.name))]
        names = [f"{self.name}{slash}{config}:{version}" for config, slash, version in found]
        return f" Prepared in {self.root}: {listing(names)}." if names else ""


def _users_builder(name: str) -> type | None:
    """The builder that the user's code has registered under a name."""
    registered = sys.modules.get("tensorflow_datasets.core.registered")
    builder = getattr(registered, "_DATASET_REGISTRY", {}).get(name)
    return None if not builder or builder.__module__.startswith("tensorflow_datasets.") else builder


def ensure_prepared(request: Request, download: bool, download_config: Any) -> str:
    """The dataset's folder, prepared now if it wasn't."""
    if folder := request.find():
        return folder
    if not download and not request.opaque:
        near = (
            request.others() or f" {unknown('folder', request.name, dataset_names(request.root))}"
        )
        raise FileNotFoundError(
            f"{request.text} is not prepared in {request.root}, and download=False.{near}"
        )
    check_not_in_child()
    remote = files.is_remote(request.root)
    with contextlib.ExitStack() as stack:
        local = cache_root() if remote else Path(request.root)
        try:
            key = digest(request.root, request.name) if remote else request.name
            stack.enter_context(locked(local / ".jaxdata-locks" / key))
        except OSError as error:
            raise OSError(
                f"Can't prepare {request.text} in {local} ({error}). Set "
                f"{'JAXDATA_CACHE_DIR' if remote else 'data_dir'} to a writable folder."
            ) from None
        if folder := request.find():
            return folder
        if remote:
            local = Path(stack.enter_context(tempfile.TemporaryDirectory(".tfds", dir=local)))
        log.info("Preparing %s in %s with TFDS.", request.text, request.root)
        folder = run_in_child(
            f"Preparing {request.text}",
            "prepare",
            classes=builder_classes(request.builder),
            text=request.text,
            name=request.name,
            root=str(local),
            builder=portable(request.builder),
            download=download,
            download_config=download_config,
            on_disk=dataset_names(request.root),
            others=request.others(),
        )
        if not Path(folder, INFO).exists():
            raise DataError(
                f"{folder} has no {INFO}, so it was never finished. {AGAIN}", path=folder
            )
        return _upload(local, Path(folder), request.root) if remote else files.normalize(folder)


def builder_classes(builder: Any) -> list[type]:
    """The class of a builder, in a list that is empty when there is no builder."""
    return [] if builder is None else [builder if isinstance(builder, type) else type(builder)]


def portable(builder: Any) -> Any:
    """A builder as the child takes it.

    TFDS's own pickling of an instance drops its file format and its subclass's arguments.
    """
    if builder is None or isinstance(builder, type):
        return builder
    file_format = builder.info.file_format
    return type(builder), vars(builder), file_format and file_format.value


def _upload(local: Path, folder: Path, root: str) -> str:
    """Copy a prepared dataset to remote storage. The file that marks it finished goes last."""
    paths = [*local.glob("*/.config/metadata.json"), *filter(Path.is_file, folder.rglob("*"))]
    for path in sorted(paths, key=lambda path: path == folder / INFO):
        files.put(str(path), files.join(root, *path.relative_to(local).parts))
    return files.join(root, *folder.relative_to(local).parts)
