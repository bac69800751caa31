"""The terms of a converted model's source, which go with its weights."""

import logging
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from ..card import CARD
from ..errors import gist
from .source import find_file

_TERMS = ("license", "license_name", "license_link")
_LICENCE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md")

logger = logging.getLogger(__name__)


def origin_of(source: str) -> dict[str, Any]:
    """The source's name, without the path of a folder, and the terms that its card states."""
    metadata: dict[str, Any] = {}
    try:
        if path := find_file(source, CARD):
            metadata = metadata_load(path) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        logger.warning(f"The card of {source} cannot be read: {gist(error)}.")
    terms = {name: metadata[name] for name in _TERMS if isinstance(metadata.get(name), str | list)}
    return {"name": Path(source).resolve().name if Path(source).is_dir() else source, **terms}


def licence_files(source: str) -> dict[str, bytes]:
    return {file: Path(path).read_bytes() for file in _LICENCE_FILES if (path := find_file(source, file))}
