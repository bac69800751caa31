# Part of transformers-ut (Apache-2.0). This file is saved with every checkpoint.
"""Saves the model's code with its weights, so that a checkpoint opens where the package is not installed."""

import re
import shutil
import warnings
from functools import cache
from itertools import count
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_import_files

_MARK = b"# Part of transformers-ut"
_MODELING = "modeling_universal_transformer"

AUTO_CLASSES = {
    "AutoModel": "UniversalTransformerModel",
    "AutoModelForSeq2SeqLM": "UniversalTransformerForSeq2SeqLM",
    "AutoModelForTextEncoding": "UniversalTransformerEncoderModel",
    "AutoModelForSequenceClassification": "UniversalTransformerForSequenceClassification",
    "AutoModelForTokenClassification": "UniversalTransformerForTokenClassification",
    "AutoModelForCausalLM": "UniversalTransformerForCausalLM",
}
AUTO_MAP = {
    "AutoConfig": "configuration_universal_transformer.UniversalTransformerConfig",
    **{auto: f"{_MODELING}.{name}" for auto, name in AUTO_CLASSES.items()},
}


@cache
def source_files() -> set[Path]:
    modeling = Path(__file__).with_name(f"{_MODELING}.py")
    return {modeling, *map(Path, get_relative_import_files(modeling))}


def _is_foreign(path: Path) -> bool:
    return path.exists() and not path.read_bytes().startswith(_MARK)


def _move_aside(path: Path) -> None:
    spare = next(name for number in count(1) if not (name := path.with_name(f"{path.name}.{number}.bak")).exists())
    path.rename(spare)
    warnings.warn(f"The model's code needs the name {path}, so the file there is now {spare.name}.", stacklevel=2)


def _copy(source: Path, target: Path) -> None:
    if not target.exists() or target.read_bytes() != source.read_bytes():
        target.unlink(missing_ok=True)  # It may be a link into the Hub's cache.
        shutil.copyfile(source, target)


def save_code(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # In mid-training, Trainer pushes the folder above its checkpoints, and copies only config and weights there.
    is_checkpoint = re.fullmatch(r"checkpoint-\d+", folder.name)
    for source in source_files():
        if _is_foreign(folder / source.name):
            _move_aside(folder / source.name)
        _copy(source, folder / source.name)
        if is_checkpoint and not _is_foreign(folder.parent / source.name):
            _copy(source, folder.parent / source.name)
