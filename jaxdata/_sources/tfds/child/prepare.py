"""The child's first job: making a builder, and having it download and prepare its dataset."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxdata._core.errors import unknown
from jaxdata._sources.tfds import internals

#: Builders at work, whose unfinished folders go if the parent does.
building: list[Any] = []


class UserError(Exception):
    """A wrong argument. The parent raises the message as a ValueError."""


def make_builder(text: str, name: str, root: str, builder: Any) -> Any:
    """The builder for a name, for a class, or for the parts of the parent's instance."""
    import tensorflow_datasets as tfds

    if isinstance(builder, tuple):
        cls, state, file_format = builder
        instance = cls.__new__(cls)
        vars(instance).update(state)
        # The parent's data directory may be remote, while this one is local.
        internals.set_data_dir(instance, root)
        if Path(instance.data_dir, "dataset_info.json").exists():
            instance.info.read_from_directory(instance.data_dir)
        instance.info.set_file_format(file_format, override=True)
        return instance
    parsed, options = tfds.core.naming.parse_builder_name_kwargs(text)
    if parsed.namespace:
        return tfds.builder(text, data_dir=root)
    if builder is None and name == "digits":
        from jaxdata._sources.tfds.digits import Digits

        builder = Digits
    cls = builder or tfds.core.registered.imported_builder_cls(name)
    configs = [config.name for config in cls.BUILDER_CONFIGS]
    try:
        return cls(data_dir=root, **options)
    except (ValueError, AssertionError) as error:
        if "config" in options and options["config"] not in configs:
            raise UserError(unknown(f"{name} config", options["config"], configs)) from None
        if "cannot be loaded at version" in str(error):
            raise UserError(error) from None
        raise


def prepare(
    report: Callable[[str], None],
    text: str,
    name: str,
    root: str,
    builder: Any,
    options: dict[str, Any] | None,
    on_disk: list[str],
) -> str:
    """A dataset's folder below `root`. With `options` for `download_and_prepare`, prepare it."""
    import tensorflow_datasets as tfds

    internals.patch_progress(report)
    internals.patch_timeouts()
    try:
        builder = make_builder(text, name, root, builder)
    except tfds.core.registered.DatasetNotFoundError:
        known = {"digits", *on_disk, *tfds.list_builders(with_community_datasets=False)} - {name}
        raise UserError(unknown("dataset", text, sorted(known))) from None
    if options:
        building.append(builder)
        options["download_config"] = options["download_config"] or tfds.download.DownloadConfig(
            try_download_gcs=False
        )
        builder.download_and_prepare(**options)
    return os.path.relpath(builder.data_dir, root).replace(os.sep, "/")
