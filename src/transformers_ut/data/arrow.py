"""Data that already has typed columns: Parquet files and `datasets` objects."""

from collections.abc import Iterable
from itertools import count
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from .columns import choose_columns
from .report import DataError, gist
from .request import Request, Rows

_BATCH_ROWS = 2000


def parquet_rows(path: Path, request: Request) -> Rows:
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            tables = (pa.Table.from_batches([batch]) for batch in file.iter_batches(_BATCH_ROWS))
            yield from _table_rows(tables, file.schema_arrow, request, path)
    except pa.ArrowException as error:
        raise DataError(f"{path} is not a whole Parquet file ({gist(error)}). Save or download it again.") from error


def dataset_rows(dataset: datasets.Dataset, request: Request, origin: str) -> Rows:
    tables = dataset.with_format("arrow").iter(_BATCH_ROWS)
    return _table_rows(tables, dataset.features.arrow_schema, request, origin)


def _table_rows(tables: Iterable[pa.Table], schema: pa.Schema, request: Request, origin: object) -> Rows:
    names = _flat(schema.empty_table()).column_names
    indices = choose_columns(names, request, origin)
    numbers = count(1)
    for table in map(_flat, tables):
        for texts in zip(*(_texts(table.column(index), names[index], origin) for index in indices), strict=True):
            yield f"row {next(numbers)}", texts


def _flat(table: pa.Table) -> pa.Table:
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _texts(column: pa.ChunkedArray, name: str, origin: object) -> list[str]:
    try:
        texts: list[str] = column.cast(pa.large_string()).fill_null("").to_pylist()
    except pa.ArrowException as error:
        raise DataError(
            f"{origin}: column {name!r} holds {column.type}, not text. Choose or make one that does."
        ) from error
    return texts
