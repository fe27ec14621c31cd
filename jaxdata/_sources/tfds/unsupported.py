"""What the direct reader can't do: TFDS decodes it once, in the child process, into a store."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxdata._core.cache.cached import DECODERS
from jaxdata._core.cache.folder import cache_root, ensure_stores, scratch_folder, warn_unwritable
from jaxdata._core.cache.store import VERSION, Store
from jaxdata._core.errors import CacheWriteError, log
from jaxdata._core.fingerprint import digest, spec_digest
from jaxdata._io import files
from jaxdata._io.access import versions_of
from jaxdata._sources.tfds import internals
from jaxdata._sources.tfds.child.launch import run_in_child
from jaxdata._sources.tfds.folder import CONTAINERS, INFO, Prepared


def obstacle(prepared: Prepared, fields: Sequence[str] | None) -> str | None:
    """Why these fields can't be read directly, if they can't."""
    if prepared.container not in CONTAINERS:
        return f"its files are {prepared.container}"
    if prepared.container == "parquet":  # its fingerprint is of all fields
        fields = None
    for key, reason in prepared.features.foreign.items():
        if fields is None or not key or any(_overlap(key, name) for name in fields):
            return f"{key!r} is {reason}"
    return None


def _overlap(a: str, b: str) -> bool:
    return f"{a}/".startswith(f"{b}/") or f"{b}/".startswith(f"{a}/")


def decoded_by_tfds(
    prepared: Prepared,
    splits: list[str],
    image_size: tuple[int, int] | None,
    builder: Any,
    reason: str,
) -> list[Store]:
    """A store of each split, decoded now unless the cache has it."""
    keys = {f"columns-{_key(prepared, split, image_size)}": split for split in splits}

    def build(partials: list[Path]) -> None:
        log.info("TFDS decodes %s once into the cache, since %s.", prepared.info.name, reason)
        run_in_child(
            f"Decoding {prepared.info.name}",
            "decode",
            builder,
            classes=_loaded_classes(prepared.features.classes),
            folder=prepared.folder,
            targets={keys[partial.stem]: str(partial) for partial in partials},
            image_size=image_size,
        )

    try:
        return ensure_stores([cache_root() / key for key in keys], build)
    except CacheWriteError as error:
        warn_unwritable(error)
        root = scratch_folder()
        return ensure_stores([root / key for key in keys], build)


def _key(prepared: Prepared, split: str, image_size: Any) -> str:
    paths = [files.join(prepared.folder, INFO), *prepared.shard_files(split)]
    features = prepared.features
    return digest(
        VERSION,
        DECODERS,
        "tfds",
        versions_of(paths),
        spec_digest(features.spec),
        features.foreign,
        image_size,
    )


def _loaded_classes(names: list[str]) -> list[type]:
    """Those of the named feature classes that this process has defined. Nothing is imported."""
    registered = internals.feature_classes()
    # All are sent, since a custom feature may hold others that its JSON hides from us.
    ours = "tensorflow_datasets."
    return [c for c in registered.values() if names and not c.__module__.startswith(ours)]
