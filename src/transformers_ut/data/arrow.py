"""Data that already has typed columns: Parquet files and `datasets` objects."""

from collections.abc import Iterable
from itertools import chain, count
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import DataError, gist
from .chat import chat_columns, chat_fields, chat_rows, is_turn
from .columns import choose_columns, note_left_out
from .labels import SINGLE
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
    tables = iter(tables)
    if (first := next(tables, None)) is None:
        return
    if chat := chat_columns(first.slice(0, 20).to_pylist(), request):
        records = (record for table in chain([first], tables) for record in table.to_pylist())
        yield from chat_rows(((f"row {at}", record) for at, record in enumerate(records, 1)), chat, request)
        return
    first, flat = _flat(first), map(_flat, tables)
    names = first.column_names
    sample = list(zip(*(column[:20].to_pylist() for column in first.columns), strict=True))
    indices = choose_columns(names, request, origin, sample)
    note_left_out(((name, first.column(i)[0]) for i, name in enumerate(names) if i not in indices), request)
    lists = indices[len(indices) - request.list_cells :]
    spelling = _class_names(schema).get(names[indices[-1]]) if lists and not request.label_columns else None
    if spelling and not pa.types.is_nested(first.column(indices[-1]).type):
        request.problem_type = request.problem_type or SINGLE
    numbers = count(1)
    for table in chain([first], flat):
        columns = [_cells(table.column(index), index in lists, names[index], origin) for index in indices]
        if spelling:
            columns[-1] = [_named(cell, spelling) for cell in columns[-1]]
        for cells in zip(*columns, strict=True):
            yield f"row {next(numbers)}", cells


def _flat(table: pa.Table) -> pa.Table:
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    for field in table.schema:
        item = getattr(field.type, "value_type", pa.null())
        if pa.types.is_struct(item) and is_turn(dict.fromkeys(item.names)):
            chats = pa.Table.from_pylist([chat_fields(field.name, v or []) for v in table[field.name].to_pylist()])
            table = table.drop_columns(field.name)
            for name in chats.column_names:
                table = table.append_column(name, chats[name])
    return table


def _cells(column: pa.ChunkedArray, may_be_list: bool, name: str, origin: object) -> list[Any]:
    try:
        if may_be_list and pa.types.is_nested(column.type):
            lists = column.cast(pa.large_list(pa.large_string())).to_pylist()
            return ["" if items is None else [item or "" for item in items] for items in lists]
        return column.cast(pa.large_string()).fill_null("").to_pylist()
    except pa.ArrowException as error:
        raise DataError(
            f"{origin}: column {name!r} holds {column.type}, not text. Choose or make one that does."
        ) from error


def _class_names(schema: pa.Schema) -> dict[str, dict[str, str]]:
    """`datasets` stores a class as its number, and the names beside the table. -1 is a label that is withheld."""
    features = {
        name: getattr(kind, "feature", kind) for name, kind in datasets.Features.from_arrow_schema(schema).items()
    }
    return {
        name: {"-1": ""} | {str(number): label for number, label in enumerate(kind.names)}
        for name, kind in features.items()
        if isinstance(kind, datasets.ClassLabel)
    }


def _named(cell: str | list[str], names: dict[str, str]) -> str | list[str]:
    return names.get(cell, cell) if isinstance(cell, str) else [names.get(item, item) for item in cell]
