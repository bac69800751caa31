"""Opens a trained model and its tokenizer, or says in one line why it cannot."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, logging

from .. import UniversalTransformerConfig
from .. import modeling_universal_transformer as models
from ..configuration_universal_transformer import as_loaded
from ..data.configs import read_config
from ..data.tokenization import end_texts, open_tokenizer
from ..errors import UsageError, gist
from ..publishing import is_unfinished
from .heads import Head, saved_head

LABELS = ("id2label", "label2id", "problem_type", "finetuning_task")
_NUMBERS = re.compile(r"(max|min|top)_.*|.*_(token_id|penalty)|num_beams|temperature")  # of a generation config
_SWAPPED = {"halting": "halting.", "input_injection": "injection."}  # a config field, and the weights of its part


def load_model(
    name: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    trust_remote_code: bool = False,
    **config: Any,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Open a model of any head with its tokenizer, from a folder or the Hub.

    Args:
        device: Where to put the model. By default it goes to the accelerator, if there is one.
        trust_remote_code: Whether to run the file of a user's own parts that the model carries.
        config: Config fields to change. They must fit the saved weights.

    Raises:
        ValueError: There is no such model, or it is damaged or of another kind.
    """
    model, tokenizer = open_to_run(name, config, device, trust_remote_code, new_parts=True)
    model.config.warn_of_idle(config)
    return model, tokenizer


def open_to_run(
    name: str | os.PathLike[str],
    changes: dict[str, Any],
    device: str | torch.device | None = None,
    trust_remote_code: bool = False,
    new_parts: bool = False,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """With `new_parts`, another halting rule or injection may bring untrained weights."""
    device = _usable(device)
    head_in(name)
    model, tokenizer = open_model(name, changes, trust_remote_code, new_parts)
    return model.to(device), tokenizer


def head_in(name: str | os.PathLike[str], encoder_types: Collection[str] = ()) -> type[Head]:
    """For another encoder of these types, the head that it has once it is converted."""
    saved = saved_config(name, encoder_types)
    if saved["model_type"] in encoder_types:
        kinds = [re.sub(".*For", "UniversalTransformerFor", str(kind)) for kind in saved.get("architectures") or ()]
        saved |= {"is_encoder_decoder": False, "architectures": kinds}
    if head := saved_head(saved):
        return head
    raise UsageError(f"{name} has no head that gives texts, labels or tags. Fine-tune it, and choose a `head`.")


def open_model(
    name: str | os.PathLike[str],
    changes: dict[str, Any],
    trust_remote_code: bool = False,
    new_parts: bool = True,
    will_generate: bool = False,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model as it was saved, whatever its head."""
    name, saved = os.path.expanduser(name), saved_config(name)
    given = ", ".join(f"`{field}`" for field in changes if field not in LABELS)
    given = given and f" with the given {given}"
    with _blaming(f"The config in {name} cannot be used{given}", ValueError, StrictDataclassError):
        # Not `from_dict`, which would take an idle change for a saved key, and drop it before it can be refused.
        config = UniversalTransformerConfig(**as_loaded(saved, changes) | changes)
    if (path := Path(name, GENERATION_CONFIG_NAME)).exists():  # Transformers would go on without a damaged one
        with _blaming(f"{path} is damaged", OSError, TypeError, ValueError):
            generation = GenerationConfig.from_pretrained(name)
        _check_generation(generation, path, config.is_encoder_decoder)

    kind = getattr(models, (config.architectures or [""])[0], models.UniversalTransformerModel)
    kind = head.kind if (head := saved_head(saved)) else kind
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # Transformers' table of unfit weights says at length what is raised below
    try:
        model, found = kind.from_pretrained(
            name,
            config=config,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except (SafetensorError, JSONDecodeError) as error:  # a shard, or the index of the shards
        raise UsageError(f"The weights in {name} are cut short or damaged ({gist(error)}). Copy them again.") from error
    except (OSError, RuntimeError) as error:
        raise UsageError(f"No weights load from {name}: {gist(error)}.") from error
    finally:
        logging.set_verbosity(verbosity)

    # A part that is swapped takes its weights with it, and other labels their output layer. All else must fit.
    free = [key for field, key in _SWAPPED.items() if field in changes and changes[field] != saved.get(field)]
    unused = [key for key in found["unexpected_keys"] if not any(part in key for part in ("halting.", *free))]
    free = free * new_parts + ["classifier."] * ("id2label" in changes and changes["id2label"] is None)
    lacking = [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]
    if unfit := sorted(unused + [key for key in lacking if not any(part in key for part in free)]):
        raise UsageError(f"The weights in {name} do not fit its config{given}, such as {unfit[0]}.")
    generates, size = will_generate or config.is_encoder_decoder or config.is_decoder, config.vocab_size
    tokenizer = open_tokenizer(name, generates)
    if config.is_encoder_decoder or (generates and not config.is_decoder):
        end_texts(tokenizer)
    if Path(name).is_dir() and not Path(name, "tokenizer_config.json").exists():  # with its limit and special tokens
        raise UsageError(f"{name} has no tokenizer_config.json. Copy the model again.")
    if len(tokenizer) > size:
        raise UsageError(f"The tokenizer in {name} has {len(tokenizer):,} tokens, but the model only {size:,}.")
    return model, tokenizer


def saved_config(name: str | os.PathLike[str], other_types: Collection[str] = ()) -> dict[str, Any]:
    path = Path(name := os.path.expanduser(name))
    if path.is_dir() and not (path / CONFIG_NAME).is_file():
        if is_unfinished(path):
            raise UsageError(f"Training in {name} has not finished. Run the same command again to resume it.")
        raise UsageError(f"{name} holds no model: it has no {CONFIG_NAME}. Give the folder that training wrote.")
    saved = read_config(name)
    with _blaming(f"{name} has a damaged config", AttributeError, TypeError, ValueError, StrictDataclassError):
        PreTrainedConfig(**{field: value for field, value in saved.items() if field in (*LABELS, "dtype")})
    if not isinstance(kinds := saved.get("architectures"), list | None):
        raise UsageError(f"{name} has a damaged config: architectures is {kinds!r}.")
    if (found := saved.get("model_type")) not in (UniversalTransformerConfig.model_type, *other_types):
        raise UsageError(
            f"{name} is not a Universal Transformer: its model type is {found!r}. Run 'transformers-ut convert' first."
        )
    return saved


def saved_labels(saved: dict[str, Any]) -> PreTrainedConfig:
    return PreTrainedConfig.from_dict({field: saved[field] for field in LABELS if field in saved})


def _check_generation(saved: GenerationConfig, path: Path, needs_start: bool) -> None:
    if needs_start and saved.decoder_start_token_id is None and saved.bos_token_id is None:
        raise UsageError(f"{path} is damaged: it has no decoder_start_token_id.")
    for field, value in saved.to_dict().items():
        if isinstance(value, str) and _NUMBERS.fullmatch(field):
            raise UsageError(f"{path} is damaged: {field} must be a number, got {value!r}.")


@contextmanager
def _blaming(cause: str, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise UsageError(f"{cause}: {gist(error)}.") from error


def _usable(device: str | torch.device | None) -> torch.device:
    try:
        if not device and torch.accelerator.is_available():
            device = torch.accelerator.current_accelerator()
        return torch.empty(0, device=device or None).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"The device {device} cannot be used: {gist(error)}.") from error
