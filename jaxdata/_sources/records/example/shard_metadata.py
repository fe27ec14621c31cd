"""What `write_tfrecords` says about a shard, in a field of its first record that Example lacks.

There it survives copying, and protobuf parsers pass over it. `write_tfrecords` gives the format.
"""

import dataclasses
import functools
import json

from jaxdata._sources.records.example import proto, wire
from jaxdata._sources.records.example.layout import Layout

VERSION = 1


def shard_suffix(shard: int, shards: int) -> str:
    """What follows the prefix in a shard's name."""
    return f"-{shard:05d}-of-{shards:05d}"


@dataclasses.dataclass(frozen=True)
class ShardMetadata:
    """One shard's place in a written dataset, and the dataset's fields."""

    shard: int
    shards: int
    rows: int
    fingerprint: str
    layouts: dict[str, Layout]
    #: Image fields that could not be batched without `image_size`.
    mixed: list[str]

    def attach(self, payload: bytes) -> bytes:
        """A record with this metadata added."""
        stored = vars(self) | {
            "jaxdata": VERSION,
            "layouts": [[name, layout.to_json()] for name, layout in self.layouts.items()],
        }
        text = json.dumps(stored, sort_keys=True, separators=(",", ":"))
        return payload + wire.delimited(wire.METADATA_FIELD, text.encode())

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
                layouts, mixed = _layouts(json.dumps(stored["layouts"])), list(stored["mixed"])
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
