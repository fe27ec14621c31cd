"""Opening TFRecord files as a set, by what `write_tfrecords` left in their first records."""

import os
import re
from collections.abc import Collection

from jaxdata._core.errors import DataError, differing, listing
from jaxdata._core.source import FileVersion
from jaxdata._core.workers.threads import concurrently
from jaxdata._io import files
from jaxdata._io.plain import StreamError
from jaxdata._io.plain_copy import plain_file
from jaxdata._io.remote import DOWNLOADS
from jaxdata._sources.records import tfrecord
from jaxdata._sources.records.containers import TFRecords
from jaxdata._sources.records.example.proto import RecordError
from jaxdata._sources.records.example.shard_metadata import ShardMetadata, shard_suffix
from jaxdata._sources.records.tfrecord import DAMAGED, place

# What may follow a shard's numbers, such as ".gz".
_ENDING = r"(\.[^/\\]*)?$"


def open_shards(
    versions: list[FileVersion], listed: Collection[str]
) -> tuple[TFRecords, ShardMetadata | None]:
    """The files, and the description that the written ones among them share.

    `listed` are the paths that the user spelled out, which may be empty files.
    """
    paths = [version.path for version in versions]
    described = concurrently(_metadata, versions, DOWNLOADS if files.is_remote(paths[0]) else 1)
    written = {path: found for path, found in zip(paths, described, strict=True) if found}
    counts, sets = {}, dict[str, str]()
    first = next(iter(written), "")
    for path, metadata in written.items():
        if names := differing(written[first].layouts, metadata.layouts):
            raise DataError(
                f"{first} and {path} differ in the fields {listing(names)}. "
                "Read them as two datasets.",
                path=path,
            )
        # Only a file that is still the shard it was written as is trusted; others may be joined.
        if re.search(shard_suffix(metadata.shard, metadata.shards) + _ENDING, path):
            counts[path], other = metadata.rows, sets.setdefault(_set_of(path), path)
            if written[other].fingerprint != metadata.fingerprint:
                raise DataError(
                    f"{other} and {path} were written from different data. "
                    "Write or download the whole set again.",
                    path=path,
                )
    shards = TFRecords(versions, tfrecord.FrameScan(), [*map(counts.get, paths)])
    for (path, size, *_), count in zip(versions, shards.counts, strict=True):
        if not count and _set_of(path) in sets:  # write_tfrecords leaves no shard empty
            raise place(path, 0).error(f"the file is empty. {DAMAGED}")
        # A download that failed looks like an empty shard. Spark's part files often are empty.
        if not size and path not in listed and not os.path.basename(path).startswith("part-"):
            raise place(path, 0).error(
                f"the file is empty. {DAMAGED} If it is meant to be empty, pass the shards as a "
                "list, such as sorted(glob.glob(pattern))."
            )
    shards.require_rows("record")
    return shards, written.get(first)


def _metadata(version: FileVersion) -> ShardMetadata | None:
    try:
        payload = tfrecord.first_payload(plain_file(version, tfrecord.compression))
        return None if payload is None else ShardMetadata.of(payload.data)
    except StreamError:  # the scan reports it
        return None
    except RecordError as error:
        raise place(version.path, 0, 0).error(f"{error}. {error.advice}") from None


def _set_of(path: str) -> str:
    """A path without its shard's number."""
    return re.sub(rf"-\d{{5,}}(?=-of-\d{{5,}}{_ENDING})", "-*", path)
