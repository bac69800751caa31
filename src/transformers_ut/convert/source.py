"""Reads another Transformers model from a folder or the Hub: its config, tensors and generation config."""

import json
import logging
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig
from transformers.modeling_utils import load_state_dict
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from ..data.configs import read_config
from ..errors import gist
from .weights import State, Weights

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")

logger = logging.getLogger(__name__)


def find_file(name: str, file: str) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def unknown_type(name: str, found: Any, kinds: Sequence[type[PreTrainedConfig]]) -> ValueError:
    known = ", ".join(repr(kind.model_type) for kind in kinds)
    return ValueError(f"{name} cannot be converted: its model_type is {found!r}, and not one of {known}.")


class Source:
    """`settings` are as the file has them, and `config` adds the defaults of their class."""

    def __init__(self, name: str | os.PathLike[str], kinds: Sequence[type[PreTrainedConfig]]) -> None:
        self.name = os.path.expanduser(name)
        self.settings = read_config(self.name)
        found = self.settings.get("model_type")
        if (kind := next((kind for kind in kinds if kind.model_type == found), None)) is None:
            raise unknown_type(self.name, found, kinds)
        try:
            self.config: Any = kind.from_dict(dict(self.settings))
        except Exception as error:  # the errors of strict configs have no narrower base class
            raise ValueError(f"{self.name} has a damaged config: {' '.join(str(error).split())}") from error
        self.require("quantization_config", None)

    def require(self, field: str, needed: Any, within: dict[str, Any] | None = None) -> None:
        """A field that is absent has the needed value."""
        value = getattr(self.config, field, needed) if within is None else within.get(field, needed)
        if value != needed:
            raise ValueError(f"{self.name} sets {field!r} to {value!r}, but only {needed!r} is supported.")

    def architecture(self, supported: Collection[str], default: str) -> str:
        name = (self.config.architectures or [default])[0]
        if name not in supported:
            raise ValueError(f"{self.name} has the architecture {name}, but only {', '.join(supported)} can convert.")
        return str(name)

    def token_ids(self) -> dict[str, Any]:
        ids = {name: getattr(self.config, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
        # Early Llama configs say -1 for none.
        return {name: None if value == -1 else value for name, value in ids.items()} | {"decoder_start_token_id": None}

    def weights(self) -> Weights:
        """From the files, since `from_pretrained` fills in some missing tensors and passes over some unknown ones."""
        try:
            tensors = self._tensors()
        except Exception as error:  # the Hub client, safetensors and pickle share no base class
            raise ValueError(f"No weights load from {self.name}: {gist(error)}.") from error
        if tensors is None:
            raise ValueError(f"{self.name} has no weights: neither {SAFE_WEIGHTS_NAME} nor {WEIGHTS_NAME}.")
        return Weights(self.name, tensors)

    def _tensors(self) -> State | None:
        for file in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
            if path := find_file(self.name, file):
                return load_state_dict(path)
            if index := find_file(self.name, f"{file}.index.json"):
                shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
                paths = (cached_file(self.name, shard) for shard in shards)
                return {key: value for path in paths for key, value in load_state_dict(path).items()}
        return None

    def generation_config(self) -> GenerationConfig | None:
        if not find_file(self.name, GENERATION_CONFIG_NAME):
            return None
        config = GenerationConfig.from_pretrained(self.name)
        # Transformers loads these, but refuses to save them.
        if not config.do_sample and (idle := [name for name in _SAMPLING if getattr(config, name) is not None]):
            logger.warning(f"Left out the generation config's {', '.join(idle)}, as it does not set do_sample.")
            config.update(**dict.fromkeys(idle))
        return config
