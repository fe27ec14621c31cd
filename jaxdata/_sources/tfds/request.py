"""From a name or a builder to the folder that it means."""

import dataclasses
import os
import re
from typing import Any

from jaxdata._core.errors import listing
from jaxdata._io import files
from jaxdata._sources.tfds import internals
from jaxdata._sources.tfds.folder import find, if_finished, variants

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
        needs_tfds: Whether only TFDS can tell which folder the name means.
        relative: That folder below a data directory, once TFDS has told.
        added: Further data directories to look in, from `tfds.core.add_data_dir`.
    """

    text: str
    name: str
    root: str
    config: str | None = None
    version: str | None = None
    builder: Any = None
    needs_tfds: bool = False
    relative: str | None = None
    added: tuple[str, ...] = ()

    @classmethod
    def of(cls, what: Any, data_dir: Any) -> "Request":
        """Interpret `load`'s arguments."""
        default = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
        root = files.normalize(data_dir or default)
        registered = () if data_dir else map(files.normalize, internals.added_data_dirs())
        added = tuple(sorted(set(registered) - {root}))
        if isinstance(what, str):
            return dataclasses.replace(cls._of_name(what, root), added=added)
        what = internals.resolve_lazy_builder(what)
        if not hasattr(what, "download_and_prepare"):
            raise TypeError(
                f"load needs a TFDS name such as 'mnist', or a builder, got {what!r:.80}. "
                "For a folder, use jaxdata.from_tfds_dir."
            )
        if isinstance(what, type):
            return cls(what.name, what.name, root, builder=what, added=added)  # type: ignore[attr-defined]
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
        builder = None if match["namespace"] else internals.users_builder(name)
        needs_tfds = bool(match["namespace"] or match["arguments"])
        return cls(text, name, root, match["config"], match["version"], builder, needs_tfds)

    def located(self) -> "Request":
        """This request, in whichever data directory has the dataset. The default comes first."""
        if not self.added or self.find():
            return self
        found = [root for root in self.added if dataclasses.replace(self, root=root).find()]
        if len(found) > 1:
            raise ValueError(
                f"{self.text} is prepared in each of {listing(found)}. "
                f"Choose one, as in data_dir={found[0]!r}."
            )
        return dataclasses.replace(self, root=found[0]) if found else self

    def folders_by_split(self) -> dict[str, list[str]] | None:
        """Each split's folders, for a builder from `tfds.builder_from_directories`."""
        if self.builder is None or isinstance(self.builder, type):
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

    def find(self) -> str | None:
        """The prepared folder, if there is one."""
        builder, config, version = self.builder, self.config, self.version
        if self.relative:
            return if_finished(files.join(self.root, self.relative))
        if builder is not None and not isinstance(builder, type):
            return if_finished(files.normalize(builder.data_dir))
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
