"""From a source of any family to a model's folder."""

import inspect
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from ..card import CARD, converted_card
from ..data.configs import read_config
from ..errors import UsageError
from ..inference.loading import saved_config
from ..publishing import check_empty, claim, save
from . import encoders, llama, looped, t5
from .embedders import Modules
from .hparams import HPARAMS
from .licence import licence_files, origin_of
from .source import model_type, read_tokenizer
from .tensor2tensor import from_tensor2tensor

# Each family's converter, and the model types that it takes.
_FAMILIES: dict[str, tuple[Callable[..., PreTrainedModel], Iterable[str]]] = {
    "ALBERT": (encoders.from_albert, encoders.ALBERT_KINDS),
    "BERT": (encoders.from_bert, encoders.BERT_KINDS),
    "Llama": (llama.from_llama, llama.KINDS),
    "T5": (t5.from_t5, t5.KINDS),
    "looped models": (looped.from_looped, looped.KINDS),
    "tensor2tensor": (from_tensor2tensor, ()),
}

logger = logging.getLogger(__name__)


def convert(source: str | os.PathLike[str], output: str | os.PathLike[str], **options: int | str | None) -> None:
    """Convert a model, and save it with a card and with its tokenizer, if it has one.

    Args:
        source: A model that `from_albert`, `from_bert`, `from_llama`, `from_looped` or `from_t5` takes, as a folder or
            a name on the Hub, or a tensor2tensor folder with `hparams.json`.
        output: A new or empty folder.
        options: Keywords of the source's function, such as `layers_per_step` or `halting`. Any other is refused.

    Raises:
        ValueError: The source cannot be converted, or `output` is in use. Nothing has been written.
        OSError: The model cannot be saved. No part of it is left.
    """
    source, output = os.path.expanduser(source), Path(output).expanduser()
    with claim(output):  # which clears what a killed conversion has left
        check_empty(output)
    options, family = {name: value for name, value in options.items() if value is not None}, _family(source)
    for name in options:
        takers = [other for other, (each, _) in _FAMILIES.items() if name in inspect.getfullargspec(each).kwonlyargs]
        if family not in takers:
            takers = takers or ["no family"]
            raise UsageError(f"`{name}` applies to {', '.join(takers)}, but {source} is of the family {family}.")

    model, tokenizer = _write(source, family, output, options)
    logger.info(f"Saved a model of {model.num_parameters():,} parameters in {output}.")
    if "license" not in model.config.converted_from:
        logger.warning(f"{source} has no card that names a licence. Add it to the new card before sharing the model.")
    if tokenizer is None:
        logger.warning("It has no tokenizer, so it takes token ids. For text, save the model's tokenizer there too.")


@contextmanager
def as_universal(name: str | os.PathLike[str]) -> Iterator[str]:
    """The name of a Universal Transformer as it is, or a passing folder with the conversion of another encoder."""
    name = os.path.expanduser(name)
    if saved_config(name, encoders.ENCODER_TYPES)["model_type"] not in encoders.ENCODER_TYPES:
        yield name
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Windows keeps a file that is mapped.
        _write(name, _family(name), Path(folder), {})
        try:
            yield folder
        except UsageError as error:  # The user knows the model by its own name.
            error.args = (str(error).replace(folder, name),)
            raise


def _write(source: str, family: str, output: Path, options: dict[str, Any]) -> tuple[PreTrainedModel, Any]:
    model = _FAMILIES[family][0](source, **options)
    tokenizer = None if family == "tensor2tensor" else read_tokenizer(source)
    model.config.converted_from = origin_of(source)  # A card is left behind by `save_pretrained` and `push_to_hub`.
    files = licence_files(source)
    files[CARD] = converted_card(output.resolve().name, model, source, options, tokenizer, list(files)).encode()
    model._has_own_folder = True  # Among several processes, each converts for itself.
    modules = Modules(source) if family in ("ALBERT", "BERT") else None
    save([part for part in (model, tokenizer, modules) if part is not None], files, output)
    return model, tokenizer


def _family(source: str) -> str:
    if (Path(source) / HPARAMS).exists():
        return "tensor2tensor"
    if Path(source).is_dir() and not (Path(source) / CONFIG_NAME).exists():
        raise UsageError(f"{source} has neither a {CONFIG_NAME} nor tensor2tensor's {HPARAMS}.")
    families = {kind: family for family, (_, kinds) in _FAMILIES.items() for kind in kinds}
    return families[model_type(source, read_config(source), families)]
