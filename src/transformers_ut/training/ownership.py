"""Tells the files that we wrote from the user's, which are never replaced or removed."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_import_files

from .. import UniversalTransformerConfig

CARD, CURVES, TAG = "README.md", "learning-curves.png", "universal-transformer"
_CODE = ("modeling_universal_transformer.py", "configuration_universal_transformer.py")
# The loaders would read these along with a new model.
_LOADED = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(config|generation_config|tokenizer|tokenizer_config|added_tokens|special_tokens_map)\.json"
)


def check_free(folder: Path, names: Iterable[str] = ()) -> None:
    """Raises if a file of the user's has one of these names, or one that every model needs."""
    names = {*names, *_CODE, CARD}
    for path in sorted(folder.iterdir()):
        if (path.name in names or _LOADED.fullmatch(path.name)) and not _is_ours(path):
            raise ValueError(
                f"The model needs the name of {path}, which transformers-ut did not write. Move it away, and run again."
            )


def model_files(folder: Path) -> list[str]:
    """The names of what the model in the folder brought along."""
    names = {*_CODE, CARD, CURVES}
    with suppress(OSError, ValueError):  # an older checkpoint has more files of code
        names |= {Path(file).name for file in get_relative_import_files(folder / _CODE[0])}
    return [
        path.name
        for path in folder.iterdir()
        if (path.name in names or _LOADED.fullmatch(path.name)) and _is_ours(path)
    ]


def _is_ours(path: Path) -> bool:
    if not path.is_file() or path.suffix == ".jinja":  # people write chat templates by hand, and nothing marks ours
        return False
    if path.suffix == ".py":
        return path.read_bytes().startswith(b"# Part of transformers-ut")
    if path.name == CARD:
        return f"- {TAG}".encode() in path.read_bytes().splitlines()
    if path.name == CURVES:
        return _is_ours(card := path.with_name(CARD)) and f"({CURVES})".encode() in card.read_bytes()
    config = path.with_name("config.json")
    return (
        config.is_file() and f'"model_type": "{UniversalTransformerConfig.model_type}"'.encode() in config.read_bytes()
    )
