"""From a name or a builder to the folder that it means."""

import os
import re
from typing import Any

from jaxdata._core.errors import listing
from jaxdata._io import files
from jaxdata._sources.tfds import internals
from jaxdata._sources.tfds.folder import find, if_finished, variants

_NAME = re.compile(
    r"(?P<namespace>[\w-]+:)?(?P<name>[a-zA-Z]\w*)"
    r"(?:/(?P<config>[\w+.-]+))?"
    r"(?::(?P<version>(?:\d+|\*)(?:\.(?:\d+|\*)){2}))?"
    r"(?P<arguments>/\w+=.+)?"
)
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[^_])(?=[A-Z][a-z])")


class Request:
    """The dataset that `load`'s arguments ask for.

    Attributes:
        text: The name as it was written.
        name: The dataset's folder under `root`.
        root: The data directory.
        builder: The user's builder class or instance, if any.
        needs_tfds: Whether only TFDS can tell which folder the name means.
        relative: That folder below a data directory, once TFDS has told.
    """

    builder: Any
    needs_tfds = False
    relative: str | None = None
    _config = _version = None

    def __init__(self, what: Any, data_dir: Any) -> None:
        default = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
        self.root = files.normalize(data_dir or default)
        self._added = set(map(files.normalize, () if data_dir else internals.added_data_dirs()))
        if isinstance(what, str):
            self._parse(what)
            return
        self.builder = builder = internals.resolve_lazy_builder(what)
        if not hasattr(builder, "download_and_prepare"):
            raise TypeError(
                f"load needs a TFDS name such as 'mnist', or a builder, got {what!r:.80}. "
                "For a folder, use jaxdata.from_tfds_dir."
            )
        self.text = self.name = builder.name
        if not isinstance(builder, type):
            own = files.normalize(builder.data_dir_root)
            if data_dir and self.root != own:
                raise ValueError(
                    f"The builder keeps its data in {own}, but data_dir is {self.root}. "
                    "Give data_dir to the builder alone, or pass its class."
                )
            self.root = own

    def _parse(self, text: str) -> None:
        match = _NAME.fullmatch(text)
        if not match or match["config"] in (".", ".."):
            raise ValueError(
                f"{text!r} is no TFDS name. Write name[/config][:version], like 'mnist' or "
                "'glue/cola:2.0.0'. For a folder, use jaxdata.from_tfds_dir."
            )
        namespace, name, self._config, self._version, arguments = match.groups()
        # TFDS takes a builder's class name too: FashionMNIST is fashion_mnist.
        self.text, self.name = text, _WORD_START.sub("_", name).lower()
        self.builder = None if namespace else internals.users_builder(self.name)
        self.needs_tfds = bool(namespace or arguments)

    def choose_root(self) -> None:
        """Turn to a folder of `tfds.core.add_data_dir` that has the dataset, if ours has not."""
        if not self._added or self.find(self.root):
            return
        found = sorted(filter(self.find, self._added))
        if len(found) > 1:
            raise ValueError(
                f"{self.text} is prepared in each of {listing(found)}. "
                f"Choose one, as in data_dir={found[0]!r}."
            )
        if found:
            self.root = found[0]

    def folders_by_split(self) -> dict[str, list[str]] | None:
        """Each split's folders, for a builder from `tfds.builder_from_directories`."""
        if isinstance(self.builder, type | None):
            return None
        splits = self.builder.info.splits
        if not any(hasattr(split, "split_infos") for split in splits.values()):
            return None
        try:
            return {
                name: [
                    files.normalize(part.filename_template.data_dir)
                    for part in getattr(split, "split_infos", [split])
                ]
                for name, split in splits.items()
            }
        except AttributeError:
            raise ValueError(
                "The builder joins slices of splits in several folders. Open each with "
                "jaxdata.from_tfds_dir, and join them with jaxdata.concat."
            ) from None

    def find(self, root: str) -> str | None:
        """The prepared folder in a data directory, if there is one."""
        builder, config, version = self.builder, self._config, self._version
        if self.relative:
            return if_finished(files.join(root, self.relative))
        if builder and not isinstance(self.builder, type):  # an instance has its own folder
            return if_finished(files.normalize(builder.data_dir))
        if builder:
            # The code decides, so that raising VERSION or changing the default prepares anew.
            named = (c for c in builder.BUILDER_CONFIGS if c.name == config)
            chosen = next(named, None) if config else builder.default_builder_config
            config = chosen.name if chosen else config or ""
            version = version or str((chosen and chosen.version) or builder.VERSION)
        return find(files.join(root, self.name), config, version)

    def others(self) -> str:
        """A sentence on the other configs and versions that are prepared, if any are."""
        found = [v.rpartition("/") for v in variants(files.join(self.root, self.name))]
        names = [f"{self.name}{slash}{config}:{version}" for config, slash, version in found]
        return f"Prepared in {self.root}: {listing(names)}." if names else ""
