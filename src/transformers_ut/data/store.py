"""Rows to a memory-mapped `Dataset`, in a folder that only this user can read and that goes when the process does."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from operator import length_hint
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets.table import MemoryMappedTable
from filelock import FileLock

from ..errors import DataError, gist

_PREFIX = "transformers-ut-rows-"
_BATCH_ROWS = 10_000
_BATCH_CHARACTERS = 4_000_000


@cache
def private_folder() -> Path:
    """This process's own. It holds a lock there, so a folder whose lock is free was left by one that was killed."""
    for marker in list(Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/claimed")):
        with suppress(OSError):  # as when the lock is held
            with FileLock(marker.with_name("lock"), timeout=0):
                pass
            shutil.rmtree(marker.parent)
    folder, owner = Path(tempfile.mkdtemp(prefix=_PREFIX)), os.getpid()
    lock = FileLock(folder / "lock", thread_local=False)
    lock.acquire()
    (folder / "claimed").touch()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not in a forked worker
            lock.release()
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def store(rows: Iterator[dict[str, Any]]) -> datasets.Dataset:
    """Cells are texts, lists or flags. Equal rows get an equal fingerprint, by which a resumed run knows its data."""
    first = next(rows)
    kinds = {str: pa.string(), bool: pa.bool_(), list: pa.list_(pa.string())}
    schema = pa.schema({name: kinds[type(cell)] for name, cell in first.items()})
    try:
        with (
            tempfile.NamedTemporaryFile(suffix=".arrow", dir=private_folder(), delete=False) as sink,
            pa.ipc.new_stream(sink, schema) as writer,
        ):
            for batch in _batches(chain([first], rows)):
                writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))
    except OSError as error:
        raise DataError(f"Cannot write a temporary file ({gist(error)}). Set TMPDIR to a folder with room.") from error
    with open(sink.name, "rb") as stream:
        fingerprint = hashlib.file_digest(stream, "sha256").hexdigest()[:32]
    return datasets.Dataset(MemoryMappedTable.from_file(sink.name), fingerprint=fingerprint)


def _batches(rows: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    batch, characters = [], 0
    for row in rows:
        batch.append(row)
        characters += sum(map(length_hint, row.values()))
        if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
