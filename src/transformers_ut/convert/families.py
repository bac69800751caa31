"""From a source of any family to a model's folder."""

import inspect
import logging
import os
from collections.abc import Callable
from pathlib import Path

from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from ..card import CARD, converted_card
from ..data.configs import read_config
from ..errors import UsageError
from ..publishing import check_empty, claim, save
from . import albert, llama, looped, t5
from .hparams import HPARAMS
from .licence import licence_files, origin_of
from .source import model_type, read_tokenizer
from .tensor2tensor import from_tensor2tensor

_Converter = Callable[..., PreTrainedModel]

_CONVERTERS: dict[str, _Converter] = {
    "ALBERT": albert.from_albert,
    "Llama": llama.from_llama,
    "T5": t5.from_t5,
    "looped models": looped.from_looped,
    "tensor2tensor": from_tensor2tensor,
}
_KINDS = {"ALBERT": albert.KINDS, "Llama": llama.KINDS, "T5": t5.KINDS, "looped models": looped.KINDS}

logger = logging.getLogger(__name__)


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    layers_per_step: int | None = None,
    num_prelude_layers: int | None = None,
    num_coda_layers: int | None = None,
    fold: str | None = None,
    halting: str | None = None,
    target_space_id: int | None = None,
) -> None:
    """Convert a model, and save it with a card and with its tokenizer, if it has one.

    Args:
        source: A model that `from_albert`, `from_llama`, `from_looped` or `from_t5` takes, as a folder or a name on
            the Hub, or a tensor2tensor folder with `hparams.json`.
        output: A new or empty folder.
        layers_per_step, num_prelude_layers, num_coda_layers, fold, halting, target_space_id: As in `from_albert`,
            `from_llama`, `from_t5` and `from_tensor2tensor`. One that the source's function lacks is refused.

    Raises:
        ValueError: The source cannot be converted, or `output` is in use. Nothing has been written.
        OSError: The model cannot be saved. No part of it is left.
    """
    source, output = os.path.expanduser(source), Path(output).expanduser()
    with claim(output):  # which clears what a killed conversion has left
        check_empty(output)
    given = {
        "layers_per_step": layers_per_step,
        "num_prelude_layers": num_prelude_layers,
        "num_coda_layers": num_coda_layers,
        "fold": fold,
        "halting": halting,
        "target_space_id": target_space_id,
    }
    options = {name: value for name, value in given.items() if value is not None}
    family = _family(source)
    for name in options:
        takers = [other for other, each in _CONVERTERS.items() if name in inspect.signature(each).parameters]
        if family not in takers:
            raise UsageError(f"`{name}` applies to {', '.join(takers)}, but {source} is of the family {family}.")

    model = _CONVERTERS[family](source, **options)
    tokenizer = None if family == "tensor2tensor" else read_tokenizer(source)
    origin = origin_of(source)
    model.config.converted_from = origin  # A card is left behind by `save_pretrained` and `push_to_hub`.
    files = licence_files(source)
    files[CARD] = converted_card(output.resolve().name, model, source, options, tokenizer, list(files)).encode()
    save([model] if tokenizer is None else [model, tokenizer], files, output)
    logger.info(f"Saved a model of {model.num_parameters():,} parameters in {output}.")
    if "license" not in origin:
        logger.warning(f"{source} has no card that names a licence. Add it to the new card before sharing the model.")
    if tokenizer is None:
        logger.warning("It has no tokenizer, so it takes token ids. For text, save the model's tokenizer there too.")


def _family(source: str) -> str:
    if (Path(source) / HPARAMS).exists():
        return "tensor2tensor"
    if Path(source).is_dir() and not (Path(source) / CONFIG_NAME).exists():
        raise UsageError(f"{source} has neither a {CONFIG_NAME} nor tensor2tensor's {HPARAMS}.")
    families = {kind: family for family, kinds in _KINDS.items() for kind in kinds}
    return families[model_type(source, read_config(source), families)]
