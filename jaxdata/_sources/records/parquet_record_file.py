"""One of TFDS's Parquet files, whose column `data` holds the records."""

import numpy as np

from jaxdata._core.fields import Field
from jaxdata._sources.records.record_file import RecordFile
from jaxdata._sources.records.tfrecord import DAMAGED


class ParquetRecordFile(RecordFile):
    """A shard. `open` must come before `read`."""

    def _index(self) -> int:
        from jaxdata._sources.arrow.parquet_source import ParquetSource
        from jaxdata._sources.options import ReadOptions

        self._source = ParquetSource([self.version], ReadOptions())
        if self._source.spec != {"data": Field((), bytes)}:
            raise self.locate(0).error(f"the file is not one binary column, 'data'. {DAMAGED}")
        return len(self._source)

    def read(self, records: list[int]) -> list[bytes]:
        """These payloads."""
        return self._source.read(np.array(records), ["data"])["data"].tolist()
