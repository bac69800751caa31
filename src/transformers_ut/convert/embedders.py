"""What sentence-transformers keeps beside a model. Without it the same weights give other embeddings and scores."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from ..errors import UsageError, gist
from .source import find_file

_MODULES = "modules.json"
_ENCODER_FILES = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "albert", "xlm-roberta")]


def reranker_fields(settings: dict[str, Any]) -> dict[str, Any]:
    """The keys of a config in which `CrossEncoder` looks for its activation, the newer and the older."""
    names = ("sentence_transformers", "sbert_ce_default_activation_function")
    return {name: settings[name] for name in names if name in settings}


class Modules:
    """The files of the pooling and the other modules that follow the encoder, and of its limit on length."""

    def __init__(self, source: str) -> None:
        self.files: dict[str, str] = {}
        if listing := find_file(source, _MODULES):
            names = [_MODULES, "config_sentence_transformers.json", *_ENCODER_FILES]
            for folder in _folders(source, listing):
                names += [f"{folder}/{name}" for name in (CONFIG_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_NAME)]
            self.files = {name: path for name in names if (path := find_file(source, name))}

    def save_pretrained(self, folder: Path) -> None:
        for name, path in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)


def _folders(source: str, listing: str) -> list[str]:
    try:
        modules = [(str(module["type"]), str(module["path"])) for module in json.loads(Path(listing).read_bytes())]
    except (ValueError, TypeError, KeyError) as error:
        raise UsageError(f"{source} has a damaged {_MODULES}: {gist(error)}.") from error
    for number, (kind, folder) in enumerate(modules):
        if not kind.startswith("sentence_transformers."):
            raise UsageError(f"The {_MODULES} of {source} names {kind}, which is code of its own and is not run.")
        if not re.fullmatch(r"\w+" if number else "", folder):  # The encoder comes first, and lies at the top.
            raise UsageError(f"The {_MODULES} of {source} puts a module in {folder!r}, which is not supported.")
    return [folder for _, folder in modules[1:]]
