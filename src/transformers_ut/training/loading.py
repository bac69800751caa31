"""Opens a trained model and its tokenizer, or says in one line why it cannot."""

import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME, logging

from .. import UniversalTransformerConfig
from .. import modeling_universal_transformer as models
from ..data import causal_tokenizer
from ..data.configs import read_config
from ..data.tokenization import tokenizer_within
from ..errors import gist
from .heads import Head, saved_head
from .output import is_unfinished


def load_model(
    name: str | os.PathLike[str], *, device: str | torch.device | None = None, **config: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Open a text-to-text model, classifier, tagger or causal model with its tokenizer, from a folder or the Hub.

    Args:
        device: Where to put the model. By default it goes to the accelerator, if there is one.
        config: Config fields to change. They must fit the saved weights.

    Raises:
        ValueError: There is no such model, or it is damaged or of another kind.
    """
    device = _usable(device)
    head_in(name)
    model, tokenizer = open_model(name, config)
    return model.to(device), tokenizer


def head_in(name: str | os.PathLike[str]) -> type[Head]:
    if head := saved_head(_read_config(os.path.expanduser(name))):
        return head
    raise ValueError(f"{name} has no head that gives texts, labels or tags. Fine-tune it, and choose a `head`.")


def open_model(name: str | os.PathLike[str], config: dict[str, Any]) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model as it was saved, whatever its head."""
    name = os.path.expanduser(name)
    settings = _read_config(name)
    saved = (settings.get("architectures") or [""])[0]
    kind = head.kind if (head := saved_head(settings)) else getattr(models, saved, models.UniversalTransformerModel)
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # Transformers' table of unfit weights says at length what is raised below
    try:
        model, found = kind.from_pretrained(
            name,
            config=UniversalTransformerConfig.from_dict(settings | config),
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except SafetensorError as error:
        raise ValueError(f"The weights in {name} are cut short or damaged ({gist(error)}). Copy them again.") from error
    except (OSError, RuntimeError) as error:
        raise ValueError(f"No weights load from {name}: {gist(error)}.") from error
    finally:
        logging.set_verbosity(verbosity)

    # Another halting rule may have no use for the halting unit, or need a new one. Every other weight must fit.
    unused = [key for key in found["unexpected_keys"] if "halting" not in key]
    same_rule = settings.get("halting", "act") == config.get("halting", settings.get("halting", "act"))
    missing = [key for key in found["missing_keys"] if same_rule or "halting" not in key]
    if unfit := sorted([*missing, *(key for key, *_ in found["mismatched_keys"]), *unused]):
        changes = " with the given " + ", ".join(f"`{field}`" for field in config) if config else ""
        raise ValueError(f"The weights in {name} do not fit its config{changes}, such as {unfit[0]}.")
    # This sees to an end token, even where a causal model was saved with none.
    tokenizer = tokenizer_within(name, size := model.config.vocab_size)
    if model.config.is_decoder and AutoTokenizer.from_pretrained(name, trust_remote_code=False)("").input_ids == [
        tokenizer.bos_token_id
    ]:
        tokenizer = causal_tokenizer(tokenizer)
    if len(tokenizer) > size:
        raise ValueError(f"The tokenizer in {name} has {len(tokenizer):,} tokens, but the model only {size:,}.")
    return model, tokenizer


def _read_config(name: str) -> dict[str, Any]:
    path = Path(name)
    if path.is_dir() and not (path / CONFIG_NAME).is_file():
        if is_unfinished(path):
            raise ValueError(f"Training in {name} has not finished. Run the same command again to resume it.")
        raise ValueError(f"{name} holds no model: it has no {CONFIG_NAME}. Give the folder that training wrote.")
    settings = read_config(name)
    if (kind := settings.get("model_type")) != UniversalTransformerConfig.model_type:
        raise ValueError(f"{name} is not a Universal Transformer: its model type is {kind!r}.")
    return settings


def _usable(device: str | torch.device | None) -> torch.device:
    try:
        if not device and torch.accelerator.is_available():
            device = torch.accelerator.current_accelerator()
        return torch.empty(0, device=device or None).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"The device {device} cannot be used: {gist(error)}.") from error
