"""Rows to a memory-mapped `Dataset`, in a file named after its contents.

The user's file is parsed on every read, so there is no cache to go stale. Each process writes a file of its own and
renames it, so none sees half of another's. Equal rows get an equal fingerprint, so `Dataset.map` reuses its results.
"""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import datasets
import pyarrow as pa
from datasets.table import MemoryMappedTable

from ..errors import DataError, gist

_BATCH_ROWS = 10_000
_BATCH_CHARACTERS = 4_000_000


def store(rows: Iterable[Sequence[str]], schema: pa.Schema) -> datasets.Dataset:
    folder = Path(datasets.config.HF_DATASETS_CACHE, "transformers_ut")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, "rows.arrow")
            with draft.open("wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
                for batch in _batches(rows):
                    writer.write_batch(pa.record_batch(list(zip(*batch, strict=True)), schema=schema))
            with draft.open("rb") as stream:
                fingerprint = hashlib.file_digest(stream, "sha256").hexdigest()[:32]
            path = folder / f"{fingerprint}.arrow"
            try:
                draft.replace(path)
            except PermissionError:  # Windows will not replace a mapped file, which has these very rows
                if not path.exists():
                    raise
    except OSError as error:
        raise DataError(
            f"Cannot write to {folder} ({gist(error)}). Set HF_DATASETS_CACHE to another folder."
        ) from error
    return datasets.Dataset(MemoryMappedTable.from_file(str(path)), fingerprint=fingerprint)


def _batches(rows: Iterable[Sequence[str]]) -> Iterator[list[Sequence[str]]]:
    batch, characters = [], 0
    for row in rows:
        batch.append(row)
        characters += sum(map(len, row))
        if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
