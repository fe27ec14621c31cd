"""What the direct reader can't do: TFDS decodes it once, in the child process, into a store."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxdata._core.cache.cached import DECODERS
from jaxdata._core.cache.folder import cache_root, ensure_stores, own_store, warn_unwritable
from jaxdata._core.cache.store import VERSION, Store
from jaxdata._core.errors import CacheWriteError, log
from jaxdata._core.fields import Size
from jaxdata._core.fingerprint import digest, spec_digest
from jaxdata._core.identity.code import is_library
from jaxdata._core.identity.walker import NoDigestError, digests
from jaxdata._io.access import versions_of
from jaxdata._sources.tfds import internals
from jaxdata._sources.tfds.child.launch import run_in_child
from jaxdata._sources.tfds.folder import CONTAINERS, Prepared


def why_unsupported(prepared: Prepared, fields: Sequence[str] | None) -> str | None:
    """Why these fields can't be read directly, if they can't."""
    if prepared.container not in CONTAINERS:
        return f"its files are {prepared.container}"
    if prepared.container == "parquet":  # its fingerprint is of all fields
        fields = None
    for key, reason in prepared.features.foreign.items():
        # A field may be a group that holds the feature, or a part of the feature.
        related = (
            f"{key}/".startswith(f"{n}/") or n.startswith(f"{key}/") for n in fields or [key]
        )
        if not key or any(related):
            return f"{key!r} is {reason}"
    return None


def decoded_by_tfds(
    prepared: Prepared, split: str, image_size: Size | None, builder: Any, reason: str
) -> Store:
    """A store of a split, decoded now unless the cache has it from the same custom features."""
    versions = versions_of([prepared.info_path, *prepared.shard_files(split)])
    features = spec_digest(prepared.features.spec), prepared.features.foreign
    key = VERSION, DECODERS, "tfds", versions, *features, image_size
    # All of them count, since a custom feature may hold others that its JSON hides from us.
    classes = internals.feature_classes()

    def build(targets: list[Path]) -> None:
        log.info("TFDS decodes %s once into the cache, since %s.", prepared.info.name, reason)
        run_in_child(
            f"Decoding {prepared.info.name} {split}",
            "decode",
            builder,
            classes=[*classes.values()],
            folder=prepared.folder,
            split=split,
            target=targets[0],
            image_size=image_size,
        )

    try:
        code = digests((name, c) for name, c in classes.items() if not is_library(c.__module__))
        entry = cache_root() / f"columns-{digest(*key, *sorted(code.values()))}"
        return ensure_stores([entry], build)[0]
    except NoDigestError:
        log.info("The decoded rows are not kept, as a custom feature's code can't be digested.")
    except CacheWriteError as error:
        warn_unwritable(error)
    return own_store(None, "columns", build)
