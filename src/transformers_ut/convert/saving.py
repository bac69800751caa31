"""From a source of either kind to a model's folder, which gets the whole model or nothing."""

import logging
import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import CONFIG_NAME

from ..data import load_tokenizer
from ..data.report import gist
from .hparams import HPARAMS
from .t5 import from_t5
from .tensor2tensor import from_tensor2tensor

logger = logging.getLogger(__name__)


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    layers_per_step: int | None = None,
    fold: str | None = None,
    halting: str | None = None,
    target_space_id: int | None = None,
) -> None:
    """Convert a model, and save it with its tokenizer if it has one.

    Args:
        source: A T5 model, as a folder or a name on the Hub, or a tensor2tensor folder with `hparams.json`.
        output: A new or empty folder.
        layers_per_step, fold, halting: For T5 alone, as in `from_t5`.
        target_space_id: For tensor2tensor alone, as in `from_tensor2tensor`.

    Raises:
        ValueError: The source cannot be converted, or `output` is in use. Nothing has been written.
        OSError: The model cannot be saved. No part of it is left.
    """
    source, output = os.path.expanduser(source), Path(output).expanduser()
    if output.exists() and not output.is_dir():
        raise ValueError(f"{output} is a file. Give a folder for the model.")
    if output.exists() and any(not path.name.startswith(".") for path in output.iterdir()):
        raise ValueError(f"{output} is not empty. Choose another folder.")
    options: dict[str, Any] = {"layers_per_step": layers_per_step, "fold": fold, "halting": halting}
    options = {name: value for name, value in options.items() if value is not None}

    if (Path(source) / HPARAMS).exists():
        if options:
            raise ValueError(f"`{next(iter(options))}` applies to T5. A tensor2tensor model keeps its own shape.")
        model, tokenizer = from_tensor2tensor(source, target_space_id=target_space_id), None
    elif Path(source).is_dir() and not (Path(source) / CONFIG_NAME).exists():
        raise ValueError(f"{source} has neither T5's {CONFIG_NAME} nor tensor2tensor's {HPARAMS}.")
    elif target_space_id is not None:
        raise ValueError(f"`target_space_id` applies to tensor2tensor, and {source} has no {HPARAMS}.")
    else:
        model, tokenizer = from_t5(source, **options), _tokenizer(source)
    _save([model] if tokenizer is None else [model, tokenizer], output)
    logger.info(f"Saved a model of {model.num_parameters():,} parameters in {output}.")
    if tokenizer is None:
        logger.warning("It has no tokenizer, so it takes token ids. For text, save the model's tokenizer there too.")


def _tokenizer(source: str) -> Any:
    if Path(source).is_dir() and not any(name.startswith(("tokenizer", "spiece")) for name in os.listdir(source)):
        return None
    load_tokenizer(source)  # for its checks; what it returns is set to split T5's sentinel tokens
    return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def _save(parts: list[Any], output: Path) -> None:
    folder = output.resolve()
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as draft:
            for part in parts:
                part.save_pretrained(draft)
            _publish(Path(draft), folder)
    except Exception as error:  # for a full disk, safetensors raises its own class and tokenizers a bare Exception
        raise OSError(f"The model cannot be saved in {output}: {gist(error)}.") from error
    finally:
        for path in new:
            with suppress(OSError):  # it holds the model, or someone else's file
                path.rmdir()


def _publish(draft: Path, folder: Path) -> None:
    """Moves all files or none, and replaces none: the folder was empty, but converting takes a while."""
    with ExitStack() as undo:
        # The config comes last, since it is what makes a folder a model.
        for file in sorted(draft.iterdir(), key=lambda file: file.name == CONFIG_NAME):
            target = folder / file.name
            target.touch(exist_ok=False)
            undo.callback(target.unlink)
            file.replace(target)
        undo.pop_all()
