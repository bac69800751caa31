"""Runs the causal model in an engine that keeps the keys and values itself, in a slot for each layer at each step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from ..configuration_universal_transformer import UniversalTransformerConfig
from ..errors import UsageError
from ..model.metadata import AttentionMetadata
from ..model.packing import Packed, Rows, Tokens
from ..model.parts.halting import reads_coda
from ..model.parts.transitions import FeedForward, GatedFeedForward
from ..model.validation import Padding


class Engine:
    """An engine's cache during one pass. Keys and values are (tokens, key heads, head size), for all of its tokens."""

    def attend(self, slot: int, module: Any, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Stores the keys and values, and gives what each query finds in its own request. It has the query's shape."""
        raise NotImplementedError

    def store(self, slot: int, keys: Tensor, values: Tensor) -> None:
        raise NotImplementedError


class EngineCacheLayer(NamedTuple):
    """One layer's slots in an engine, one for each step."""

    engine: Engine
    slots: Sequence[int]

    def write(self, step: int, channel: int, new: Tensor) -> Tensor:
        return new  # The engine stores them as it attends.

    def close(self, step: int, frozen: Sequence[Tensor], length: int) -> None:
        for slot in self.slots[step:]:
            self.engine.store(slot, *frozen[0][:, :, 0].chunk(2, dim=1))


@dataclass(eq=False)
class Scheduled(Packed):
    """Halted tokens skip the dense layers. Attention takes all tokens, since the engine has planned for them."""

    moves_queries = False

    def _split(self, halts: Tensor) -> tuple[Tokens | None, Tokens | None]:
        leaving, staying = super()._split(halts)
        return (Scheduled(**vars(leaving)), Scheduled(**vars(staying))) if leaving and staying else (leaving, staying)

    def compact(self, copies: int = 1, shrink: bool = True) -> tuple[Tokens, Rows]:
        return self, None


def slots_of_layers(config: UniversalTransformerConfig, steps: int) -> list[range]:
    """The slots of each of `cache_depths`' layers, numbered as `Block` does."""
    prelude, size, coda = config.num_prelude_layers, config.layers_per_step, config.num_coda_layers
    # For each part of the stack: how many layers it has, and how many times a token passes one of them.
    parts = [(prelude, prelude), (size * config.num_blocks, size * steps), (coda, coda)]
    layers, first = [], 0
    for count, passes in parts + [(coda, coda * steps)] * reads_coda(config):
        layers += [range(first + index, first + passes, count) for index in range(count)]
        first += passes
    return layers


def run_in_engine(
    model: Any,
    engine: Engine,
    embeddings: Tensor,
    positions: Tensor,
    num_decoder_steps: int | None = None,
    halting_threshold: float | None = None,
) -> Tensor:
    """The final states of many requests' new tokens, (tokens, width). To the model, each token is a row of its own."""
    decoder = model.model.decoder
    cap = decoder._cap(num_decoder_steps, 0)

    def attention(module: Any, query: Tensor, keys: Tensor, values: Tensor, _: Any, slot: int, **settings: Any) -> Any:
        return engine.attend(slot, module, query[:, :, 0], keys[:, :, -1], values[:, :, -1])[:, None], None

    fields = decoder._run(
        embeddings[:, None],
        None,
        AttentionMetadata(Padding(), positions.long()[:, None], 1, causal=True),
        cap=cap,
        halting_threshold=halting_threshold,
        head=model.logits_of,
        attention=attention,
        lay_out=lambda states, *padding: Scheduled(len(states), 1),
        cache=Cache(layers=[EngineCacheLayer(engine, slots) for slots in slots_of_layers(model.config, cap)]),
    )
    return fields["last_hidden_state"][:, 0]


@dataclass
class _NoNeighbours:
    transition: str

    def slide(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            f"`transition={self.transition!r}` reads neighbouring tokens, for which an engine's cache has no place. "
            "Use `generate`."
        )

    update = slide


def check_servable(config: UniversalTransformerConfig) -> None:
    """Refuses a model that needs more of a cache than the keys and values of self-attention."""
    if config.is_encoder_decoder or not config.is_decoder:
        kind = "a seq2seq model" if config.is_encoder_decoder else "an encoder"
        raise UsageError(f"Only a causal model can be served in an engine, and this is {kind}.")
    if not config.self_attention:
        raise UsageError("A model without `self_attention` has nothing for an engine's cache to hold. Use `generate`.")
    if config.cache_steps is not None:
        raise UsageError(
            "With `cache_steps`, an answer would depend on how the engine cuts a prompt into chunks. Set it to None."
        )
    if (transition := config.part("transition")) not in (FeedForward, GatedFeedForward):
        with torch.random.fork_rng(devices=[]):  # Only a call tells what a part reads.
            transition(config, True).eval()(torch.zeros(1, config.hidden_size), _NoNeighbours(config.transition))
