"""Keeps account of another model's tensors, so that each is used or named, and builds our model from them."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import UniversalTransformerConfig
from ..errors import UsageError

State = dict[str, Tensor]
Readers = dict[str, Callable[[], Tensor]]
Model = TypeVar("Model", bound=PreTrainedModel)

EMBEDDING = "model.encoder.embed_tokens.weight"
OUTPUT_LAYER = "lm_head.weight"
STACKS = ("encoder", "decoder")
_PRECISIONS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

logger = logging.getLogger(__name__)


class Weights:
    """The tensors of a checkpoint that have not been taken yet. Each is read when it is taken."""

    def __init__(self, origin: str, readers: Readers, precision: torch.dtype | None = None) -> None:
        self.origin, self.left = origin, readers
        self.precision = precision  # It widens to hold every tensor that is taken.

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self.left:
            raise UsageError(f"{self.origin} lacks the tensor {name}.")
        tensor = self.left.pop(name)()
        if tensor.shape != shape:
            raise UsageError(f"In {self.origin}, {name} has the shape {tuple(tensor.shape)}, where {shape} is needed.")
        if tensor.dtype not in _PRECISIONS:
            raise UsageError(f"In {self.origin}, {name} holds {tensor.dtype}, but must be floats of 16 bits or more.")
        if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise UsageError(f"In {self.origin}, {name} holds numbers that are not finite.")
        self.precision = torch.promote_types(self.precision or tensor.dtype, tensor.dtype)
        return tensor.to(self.precision)

    def modules(self, wanted: State, names: Mapping[str, str], prefix: str = "") -> State:
        """Those of the `wanted` tensors, in their shapes, for whose module `names` has the source's name."""
        state = {}
        for name, tensor in wanted.items():
            module, _, kind = name.rpartition(".")
            if module in names:
                state[name] = self.take(f"{prefix}{names[module]}.{kind}", *tensor.shape)
        return state

    def output_layer(self, name: str, table: Tensor, required: bool) -> State:
        """Nothing if it is the embedding table. As in Transformers, a tensor of its own outweighs the config's tie."""
        if not required and name not in self.left:
            return {}
        layer = self.take(name, *table.shape)
        return {} if not required and torch.equal(layer, table) else {OUTPUT_LAYER: layer}

    def leave_out(self, names: Iterable[str], why: str) -> None:
        if found := [name for name in list(names) if self.left.pop(name, None) is not None]:
            logger.info(f"Left out {some(found)}, {why}.")

    def build(self, kind: type[Model], config: UniversalTransformerConfig, state: State) -> Model:
        if self.left:
            raise UsageError(f"{self.origin} has tensors that its settings give no place: {some(self.left)}.")
        return build(kind, config, {name: tensor.to(self.precision) for name, tensor in state.items()})


def some(names: Iterable[str], most: int = 5) -> str:
    names = sorted(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def under(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{name}": value for name, value in named.items()}


def in_turn(prefix: str, layers: Iterable[State]) -> State:
    return {
        f"{prefix}.{number}.{name}": tensor for number, layer in enumerate(layers) for name, tensor in layer.items()
    }


def blank(kind: Callable[..., nn.Module], *arguments: object) -> State:
    """The names and the shapes of a module's tensors, which take no memory."""
    with torch.device("meta"):
        return kind(*arguments).state_dict()


def build(kind: type[Model], config: UniversalTransformerConfig, state: State) -> Model:
    """The model with exactly these weights, in evaluation mode."""
    with torch.device("meta"):
        model = kind(config)
    if config.tie_word_embeddings:
        state = {tied: state[table] for tied, table in (kind._tied_weights_keys or {}).items()} | state
    model.load_state_dict({name: tensor.contiguous() for name, tensor in state.items()}, assign=True)
    model.tie_weights()
    return model.eval()
