"""Data that already has typed columns: Parquet files and `datasets` objects. Their rows are read as records."""

from collections.abc import Iterable
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import DataError, gist
from .records import record_rows
from .request import Request, Rows

_BATCH_ROWS = 2000


def parquet_rows(path: Path, request: Request) -> Rows:
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from _table_rows(file.iter_batches(_BATCH_ROWS), file.schema_arrow, request, path)
    except pa.ArrowException as error:
        raise DataError(f"{path} is not a whole Parquet file ({gist(error)}). Save or download it again.") from error


def dataset_rows(dataset: datasets.Dataset, request: Request, origin: str) -> Rows:
    return _table_rows(dataset.with_format("arrow").iter(_BATCH_ROWS), dataset.features.arrow_schema, request, origin)


def _table_rows(tables: Iterable[pa.Table], schema: pa.Schema, request: Request, origin: object) -> Rows:
    records = enumerate((record for table in tables for record in _spelled(table).to_pylist()), 1)
    return record_rows(((f"row {number}", record) for number, record in records), request, origin, _class_names(schema))


def _spelled(table: pa.Table) -> pa.Table:
    """Arrow writes a float32's 0.1 as it was typed, where Python would give 0.10000000149."""
    fields = (field.with_type(pa.string()) if pa.types.is_floating(field.type) else field for field in table.schema)
    return table.cast(pa.schema(fields))


def _class_names(schema: pa.Schema) -> dict[str, dict[str, str]]:
    """`datasets` stores a class as its number, and the names beside the table. -1 is a label that is withheld."""
    features = datasets.Features.from_arrow_schema(schema) if b"huggingface" in (schema.metadata or {}) else {}
    return {
        name: {"-1": ""} | {str(number): label for number, label in enumerate(kind.names)}
        for name, feature in features.items()
        if isinstance(kind := getattr(feature, "feature", feature), datasets.ClassLabel)
    }
