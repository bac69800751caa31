"""A data set by its name on the Hub, or a folder laid out like one."""

import re
import tempfile
from pathlib import Path
from typing import Any

import datasets

from ..errors import DataError, gist
from .arrow import dataset_rows
from .delimited import delimited_rows
from .records import json_rows
from .request import Request, Rows
from .store import private_folder
from .text import TextFile

# `datasets` would infer types in these formats, and turn 007 into 7, so it only fetches their files.
_OWN_READERS = {"csv": delimited_rows, "json": json_rows}


def hub_rows(name: str, request: Request) -> Rows:
    split = request.split or "train"
    # `datasets` keeps converted and unpacked copies. Those of downloads belong in its cache, but not a folder's.
    cache = tempfile.mkdtemp(dir=private_folder()) if Path(name).is_dir() else None
    try:
        if _was_saved_to_disk(name):
            request.note_unused("a saved data set", "subset", "header", "delimiter", "encoding", "paragraphs")
            dataset = datasets.load_from_disk(name)
            if request.split and not isinstance(dataset, dict):
                request.report._note("It has no splits, so all its rows were read.")
            return dataset_rows(_split(dataset, split) if isinstance(dataset, dict) else dataset, request, name)
        builder = datasets.load_dataset_builder(name, request.subset, cache_dir=cache)
        splits = builder.config.data_files
        if builder.name not in _OWN_READERS:
            _split(splits, re.split(r"[\[+]", split)[0])  # these readers also take "train[:100]"
            request.note_unused("this data set", "header", "delimiter", "encoding", "paragraphs")
            dataset = datasets.load_dataset(name, request.subset, split=split, cache_dir=cache)
            return dataset_rows(dataset, request, name)
        downloads = datasets.DownloadManager(download_config=datasets.DownloadConfig(cache_dir=cache))
        paths = list(downloads.iter_files(downloads.download_and_extract(list(_split(splits, split)))))
    except Exception as error:  # the Hub client, the network and the builders share no base class
        what = "a data set" if Path(name).is_dir() else "a file, nor a data set on the Hub"
        raise DataError(f"{name} is not {what} that loads: {gist(error)}. Check `subset` and `split`.") from error
    read = _OWN_READERS[builder.name]
    return (row for path in paths for row in read(TextFile(Path(path), request), request))


def _was_saved_to_disk(name: str) -> bool:
    markers = datasets.config.DATASET_STATE_JSON_FILENAME, datasets.config.DATASETDICT_JSON_FILENAME
    return any(Path(name, marker).is_file() for marker in markers)


def _split(splits: dict[str, Any], split: str) -> Any:
    if split not in splits:
        raise LookupError(f"it has no split {split!r}, only {', '.join(map(str, splits))}")
    return splits[split]
