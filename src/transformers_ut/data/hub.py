"""A data set by its name on the Hub, or a folder laid out like one."""

from pathlib import Path
from typing import Any

import datasets

from ..errors import DataError, gist
from .arrow import dataset_rows
from .delimited import delimited_rows
from .records import json_rows
from .request import Request, Rows
from .text import TextFile

# `datasets` would infer types in these formats, and turn 007 into 7, so it only fetches their files.
_OWN_READERS = {"csv": delimited_rows, "json": json_rows}


def hub_rows(name: str, subset: str | None, split: str, request: Request) -> Rows:
    try:
        builder = None if _was_saved_to_disk(name) else datasets.load_dataset_builder(name, subset)
        if builder is None:
            dataset = datasets.load_from_disk(name)
            return dataset_rows(
                dataset if isinstance(dataset, datasets.Dataset) else _split(dataset, split), request, name
            )
        files = getattr(builder.config, "data_files", None)
        if builder.name not in _OWN_READERS or not files:
            return dataset_rows(datasets.load_dataset(name, subset, split=split), request, name)
        downloads = datasets.DownloadManager()
        paths = list(downloads.iter_files(downloads.download_and_extract(list(_split(files, split)))))
    except Exception as error:  # the Hub client, the network and the builders share no base class
        what = "a data set" if Path(name).is_dir() else "a file, nor a data set on the Hub"
        raise DataError(f"{name} is not {what} that loads: {gist(error)}. Check the name, subset and split.") from error
    read = _OWN_READERS[builder.name]
    return (row for path in paths for row in read(TextFile(Path(path), request), request))


def _was_saved_to_disk(name: str) -> bool:
    markers = datasets.config.DATASET_STATE_JSON_FILENAME, datasets.config.DATASETDICT_JSON_FILENAME
    return any(Path(name, marker).is_file() for marker in markers)


def _split(splits: dict[str, Any], split: str) -> Any:
    if split not in splits:
        raise LookupError(f"it has no split {split!r}, only {', '.join(map(str, splits))}")
    return splits[split]
