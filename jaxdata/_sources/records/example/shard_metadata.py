"""What `write_tfrecords` says about a shard, in a field of its first record that Example lacks.

There it survives copying, and protobuf parsers pass over it. docs/records.md gives the format.
"""

import dataclasses
import functools
import json
import re
from typing import NamedTuple

from jaxdata._sources.records.example import proto, wire
from jaxdata._sources.records.example.layout import Layout
from jaxdata._sources.records.tfrecord import Pieces

VERSION = 1
_SUFFIX = re.compile(r"(.*)-(\d{5,})-of-(\d{5,})(\.[^/\\]*)?", re.DOTALL)


class ShardName(NamedTuple):
    """The parts of `prefix-00002-of-00004.gz`."""

    prefix: str
    shard: int
    shards: int
    extension: str = ""

    @classmethod
    def of(cls, path: str) -> "ShardName | None":
        """The parts of a path, if it has this form."""
        match = _SUFFIX.fullmatch(path)
        return cls(match[1], int(match[2]), int(match[3]), match[4] or "") if match else None

    def __str__(self) -> str:
        return f"{self.prefix}-{self.shard:05d}-of-{self.shards:05d}{self.extension}"


@dataclasses.dataclass(frozen=True)
class ShardMetadata:
    """One shard's place in a written dataset, and the dataset's fields."""

    shard: int
    shards: int
    rows: int
    fingerprint: str
    layouts: dict[str, Layout]
    #: Image fields that could not be batched without `image_size`.
    mixed: tuple[str, ...] = ()

    def attach(self, payload: bytes | Pieces) -> Pieces:
        """A record with this metadata added."""
        stored = vars(self) | {
            "jaxdata": VERSION,
            "layouts": [[name, layout.to_json()] for name, layout in self.layouts.items()],
        }
        text = json.dumps(stored, sort_keys=True, separators=(",", ":"))
        return Pieces.join([payload, wire.delimited(wire.METADATA_FIELD, text.encode())])

    @classmethod
    def of(cls, payload: memoryview) -> "ShardMetadata | None":
        """The metadata in a record, if any. Raises RecordError."""
        text = proto.metadata(payload)
        if b'"jaxdata":' not in text:
            return None
        try:
            stored = json.loads(text)
            if (version := stored["jaxdata"]) <= VERSION:
                shard, shards, rows = (int(stored[name]) for name in ("shard", "shards", "rows"))
                if not 0 < rows < 1 << 48:
                    raise ValueError(f"{rows} rows")
                layouts, mixed = _layouts(json.dumps(stored["layouts"])), tuple(stored["mixed"])
                return cls(shard, shards, rows, stored["fingerprint"], layouts, mixed)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            reason = f"its jaxdata metadata is not valid ({error!r})"
            raise proto.RecordError(0, reason, "Write the file again.") from None
        reason = f"it has format version {version}, and this jaxdata reads up to {VERSION}"
        raise proto.RecordError(0, reason, "Upgrade jaxdata.")


# Thousands of shards share one copy of the class names.
@functools.lru_cache(maxsize=4)
def _layouts(text: str) -> dict[str, Layout]:
    return {name: Layout.from_json(layout) for name, layout in json.loads(text)}
