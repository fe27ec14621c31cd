"""TFDS's Parquet shards, which saved states know by their decoded rows."""

import functools
from pathlib import Path

import numpy as np

from jaxdata._core.cache.cached import DECODERS
from jaxdata._core.cache.folder import own_store
from jaxdata._core.cache.index import Index
from jaxdata._core.cache.store import StoreWriter
from jaxdata._core.errors import log
from jaxdata._core.fields import Batch
from jaxdata._core.view import View
from jaxdata._sources.records.example_source import ExampleSource


class ParquetExamples(ExampleSource):
    """Has the fingerprint of the store that TFDS's own decoding makes, as 0.1 had."""

    @functools.cached_property
    def fingerprint(self) -> str:
        """It takes one pass, whose result is kept in the cache."""

        def build(folders: list[Path]) -> None:
            log.info("Reading all of this TFDS Parquet split once, to identify it.")
            writer = StoreWriter(folders[0], dict(sorted(self.spec.items())))
            for batch in View.of(self).chunks():
                writer.append(batch)
            writer.finish("")

        def compute() -> Batch:
            fingerprint = own_store(None, "columns", build).fingerprint
            return {"digest": np.frombuffer(fingerprint.encode(), np.uint8)}

        # The type of the size says whether JPEGs are decoded at a reduced scale.
        size = self._image_size, type(self._image_size).__name__
        key = ["fingerprint", DECODERS, self.file_versions, self.decoding, size]
        return bytes(Index(key, compute, "fingerprint of TFDS Parquet").arrays["digest"]).decode()
