"""One of TFDS's Parquet files, whose column `data` holds the records."""

import numpy as np

from jaxdata._sources.records.record_file import RecordFile
from jaxdata._sources.records.tfrecord import DAMAGED


class ParquetRecordFile(RecordFile):
    """A shard. `open` must come before `read`."""

    def _index(self) -> int:
        import pyarrow as pa

        from jaxdata._sources.arrow.parquet_table import ParquetTable

        self._table = ParquetTable([self.version], ["data"], keep=True)
        if self._table.schema.types != [pa.binary()] or self._table.schema.names != ["data"]:
            raise self.locate(0).error(f"the file is not one binary column, 'data'. {DAMAGED}")
        return len(self._table)

    def read(self, records: list[int]) -> list[bytes]:
        """These payloads."""
        payloads = self._table.take("data", np.array(records)).to_pylist()
        if None in payloads:
            raise self.locate(records[payloads.index(None)]).error(f"it is null. {DAMAGED}")
        return payloads
