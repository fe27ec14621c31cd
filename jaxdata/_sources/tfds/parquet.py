"""TFDS's Parquet shards, which saved states know by their decoded rows."""

import functools

import numpy as np

from jaxdata._core.cache.cached import DECODERS
from jaxdata._core.cache.folder import TemporaryFolder
from jaxdata._core.cache.index import Index
from jaxdata._core.cache.store import Store, StoreWriter
from jaxdata._core.fields import Batch
from jaxdata._core.fingerprint import spec_digest
from jaxdata._core.progress import Progress
from jaxdata._core.view import View
from jaxdata._images.codec import FastSize
from jaxdata._sources.records.example_source import ExampleSource


class ParquetExamples(ExampleSource):
    """Has the fingerprint of the store that TFDS's own decoding makes, as 0.1 had."""

    @functools.cached_property
    def fingerprint(self) -> str:
        """It takes one pass, whose result is kept in the cache."""

        def compute() -> Batch:
            folder, view = TemporaryFolder(), View.of(self)
            writer = StoreWriter(folder.path, dict(sorted(self.spec.items())))
            with Progress("Fingerprinting", len(self)) as progress:
                for batch in view.chunks():
                    writer.append(batch)
                    progress.advance(len(batch[view.fields[0]]))
            writer.finish("")
            return {"digest": np.frombuffer(Store(folder.path).fingerprint.encode(), np.uint8)}

        key = ["fingerprint", DECODERS, self.file_versions, spec_digest(self.spec), self.decoding]
        key += ["fast_decode"] * isinstance(self._image_size, FastSize)
        return (
            Index(key, compute, "fingerprint of TFDS Parquet").arrays["digest"].tobytes().decode()
        )
