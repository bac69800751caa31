"""Reads another Transformers model from a folder or the Hub, without running any code that comes with it."""

import json
import logging
import os
import pickle
from collections.abc import Collection, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import CONFIG_MAPPING, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerFast
from transformers.modeling_utils import load_state_dict
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from ..data.configs import read_config
from ..data.tokenization import open_tokenizer
from ..errors import UsageError, gist
from .weights import Readers, Weights

TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")
_MODES = ("do_sample", "num_beams", "use_cache", "return_dict_in_generate")  # Other generation settings depend on them.
_UNREADABLE = (OSError, EOFError, KeyError, RuntimeError, ValueError, SafetensorError, pickle.UnpicklingError)

logger = logging.getLogger(__name__)


def find_file(name: str, file: str) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def model_type(name: str, settings: dict[str, Any], known: Collection[str]) -> str:
    if not isinstance(found := settings.get("model_type"), str) or found not in known:
        choices = ", ".join(map(repr, known))
        raise UsageError(f"{name} cannot be converted: its model_type is {found!r}, and not one of {choices}.")
    return found


class Source:
    """`settings` are as the file has them. `config` adds the defaults of the class that `kinds` gives for its type."""

    def __init__(self, name: str | os.PathLike[str], kinds: Mapping[str, Any]) -> None:
        self.name = os.path.expanduser(name)
        self.settings = read_config(self.name)
        self.type = model_type(self.name, self.settings, kinds)
        try:
            self.config: Any = kinds[self.type].from_dict(dict(self.settings))
        except Exception as error:  # the errors of strict configs have no narrower base class
            raise UsageError(f"{self.name} has a damaged config: {' '.join(str(error).split())}") from error
        self.require("quantization_config", None)

    def require(self, field: str, *supported: Any, within: dict[str, Any] | None = None) -> None:
        """A field that is absent has the first of these values."""
        value = getattr(self.config, field, supported[0]) if within is None else within.get(field, supported[0])
        if value not in supported:
            choices = " or ".join(map(repr, supported))
            raise UsageError(f"{self.name} sets {field!r} to {value!r}, but only {choices} is supported.")

    def architecture(self, *supported: str) -> str:
        """A config that names none has the first."""
        name = (self.config.architectures or supported)[0]
        if name not in supported:
            raise UsageError(f"{self.name} has the architecture {name}, but only {', '.join(supported)} can convert.")
        return str(name)

    def token_ids(self) -> dict[str, Any]:
        ids = {name: getattr(self.config, name, None) for name in TOKEN_IDS}
        # Early Llama configs say -1 for none.
        return {name: None if value == -1 else value for name, value in ids.items()} | {"decoder_start_token_id": None}

    def prompt(self) -> dict[str, Any]:
        """The one generation setting that pipelines read from the model's config."""
        return {"prefix": self.settings["prefix"]} if self.settings.get("prefix") else {}

    @cached_property
    def weights(self) -> Weights:
        """From the files, since `from_pretrained` fills in some missing tensors and passes over some unknown ones."""
        try:
            readers = {name: read for path in self._weight_files() for name, read in _readers(path).items()}
        except _UNREADABLE as error:
            raise UsageError(f"No weights load from {self.name}: {gist(error)}.") from error
        if not readers:
            raise UsageError(f"{self.name} has no weights: neither {SAFE_WEIGHTS_NAME} nor {WEIGHTS_NAME}.")
        return Weights(self.name, readers)

    def _weight_files(self) -> list[str]:
        for file in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
            if path := find_file(self.name, file):
                return [path]
            if index := find_file(self.name, f"{file}.index.json"):
                shards = set(json.loads(Path(index).read_bytes())["weight_map"].values())
                return [cached_file(self.name, shard) for shard in sorted(shards)]
        return []

    def generation_config(self, **defaults: Any) -> GenerationConfig:
        """As in Transformers, a model without that file has these settings in its `config.json`."""
        if find_file(self.name, GENERATION_CONFIG_NAME):
            theirs = GenerationConfig.from_pretrained(self.name)
        else:
            theirs = GenerationConfig.from_model_config(self.settings | self.token_ids() | defaults)
        # Transformers loads a setting that has no effect in its mode, but then refuses to save the model.
        ours, idle = GenerationConfig(**{name: getattr(theirs, name) for name in _MODES}), []
        for name, value in vars(theirs).items():
            setattr(ours, name, value)
            try:
                ours.validate(strict=True)
            except ValueError:
                setattr(ours, name, None)
                idle.append(f"{name}={value!r}")
        if idle:
            logger.warning(
                f"Left out {', '.join(idle)}: the source generates without, and Transformers cannot save so."
            )
        return ours


def read_tokenizer(name: str) -> Any:
    """None for a folder that has none."""
    if Path(name).is_dir() and not any(file.startswith(("tokenizer", "spiece", "vocab")) for file in os.listdir(name)):
        return None
    if read_config(name)["model_type"] in CONFIG_MAPPING:
        open_tokenizer(name, generates=False)  # for its checks; what it returns may have tokens that the source's lacks
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    try:
        # A model with code of its own was made under Transformers 4, which read this file whole. In version 5, a class
        # such as GPT2Tokenizer takes only the vocabulary, and splits text by its own rules.
        if find_file(name, "tokenizer.json"):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
        else:  # With a blank config, since Transformers may fail to read this model's.
            tokenizer = AutoTokenizer.from_pretrained(name, config=PreTrainedConfig(), trust_remote_code=False)
    except Exception as error:  # the Hub client and the tokenizer classes share no base class
        raise UsageError(f"No tokenizer loads from {name}: {gist(error)}.") from error
    if "auto_map" in tokenizer.init_kwargs:
        raise UsageError(f"The tokenizer of {name} sets 'auto_map': it has code of its own, which is not run.")
    return tokenizer


def _readers(path: str) -> Readers:
    if not path.endswith(".safetensors"):
        return {name: tensor.clone for name, tensor in load_state_dict(path).items()}

    def read(name: str) -> torch.Tensor:
        with safe_open(path, "pt") as file:  # anew for each tensor: pages stay in memory while their file is mapped
            return file.get_tensor(name).clone()

    with safe_open(path, "pt") as file:
        return {name: partial(read, name) for name in file.keys()}  # noqa: SIM118
