"""The encoder and the decoder: they check and embed their input, then hand it to the loop."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.utils import can_return_tuple, logging

from ..configuration_universal_transformer import UniversalTransformerConfig
from ..integrations.compat import CACHE, is_exporting
from .blueprint import Blueprint
from .cache import SHIFTS, StaticStepCacheLayer, new_cache, open_cache
from .call import Call
from .dropout import refuse_redrawn_dropout
from .outputs import StackOutput, with_lengths
from .places import Places
from .recurrence import Recurrence
from .scene import Source
from .validation import (
    Ids,
    Mask,
    Padding,
    Room,
    can_read,
    check_grid,
    check_positions,
    check_shape,
    inspect_inputs,
    mask_of,
)

logger = logging.get_logger("transformers.universal_transformer")


class ScaledEmbedding(nn.Embedding):
    """Stored at the scale of an output layer, and read out √width times larger, as loud as the coordinates."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        # No padding row: the pad id is also the usual start token, which has to learn.
        super().__init__(config.vocab_size, config.embedding_size or config.hidden_size)
        self.embed_scale = self.embedding_dim**0.5 if config.scale_embedding else 1.0

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) * self.embed_scale


class Stack(nn.Module):
    """What encoder and decoder have in common. The first stack of a model owns the embedding tables."""

    steps_name: str

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__()
        self.config, self.blueprint = config, Blueprint(config)
        self.width = config.embedding_size or config.hidden_size
        self.embed_types = None
        if not (causal and config.is_encoder_decoder):
            self.embed_tokens = ScaledEmbedding(config)
            if config.type_vocab_size:
                self.embed_types = nn.Embedding(config.type_vocab_size, self.width)
        self.recurrence = Recurrence(config, getattr(config, self.steps_name) + config.max_extra_steps, causal)

    def _given(self, ids: Tensor | None, embeddings: Tensor | None, prefix: str = "") -> tuple[int, int, Ids | None]:
        """The input's batch and length, and its ids to inspect."""
        self.blueprint.check(self.config)
        if self.training:
            refuse_redrawn_dropout(self.recurrence)
        if ids is None and embeddings is not None:
            check_grid(f"{prefix}inputs_embeds", embeddings, self.width)
            return embeddings.shape[0], embeddings.shape[1], None
        if ids is None or embeddings is not None:
            raise ValueError(f"Pass exactly one of `{prefix}input_ids` and `{prefix}inputs_embeds`.")
        check_grid(f"{prefix}input_ids", ids)
        return ids.shape[0], ids.shape[1], Ids(f"{prefix}input_ids", ids, "vocab_size", self.config.vocab_size)

    def _types(self, types: Tensor | None, batch: int, length: int) -> Ids | None:
        if types is None or self.embed_types is None:
            return None
        check_shape("token_type_ids", types, batch, length)
        return Ids("token_type_ids", types, "type_vocab_size", self.config.type_vocab_size)

    def _with_types(self, embeddings: Tensor, types: Tensor | None) -> Tensor:
        if self.embed_types is None:
            return embeddings
        return embeddings + self.embed_types(embeddings.new_zeros(1, dtype=torch.int64) if types is None else types)

    def _cap(self, steps: int | None, call: Call) -> int:
        cap = (getattr(self.config, self.steps_name) if steps is None else steps) + call.extra_steps
        table = self.recurrence.coordinates.steps
        if table is not None and cap > table.num_embeddings:
            raise ValueError(
                f"The call needs {cap} steps (`{self.steps_name}`), but the learned step table has "
                f"{table.num_embeddings}. Only a sinusoidal `step_embedding`, or none, runs deeper than it was built."
            )
        return cap


class Encoder(Stack):
    steps_name = "num_encoder_steps"

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config, causal=False)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        position_offset: Tensor | None = None,
        num_encoder_steps: int | None = None,
        halting_threshold: float | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        call: Call | None = None,
    ) -> StackOutput:
        """A model passes its `call`, which stands for the four settings before `position_ids`."""
        if call is None:
            switches = {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
            call = Call.of(self.config, switches, num_encoder_steps, None, halting_threshold)
        batch, length, ids = self._given(input_ids, inputs_embeds)
        mask = mask_of("attention_mask", attention_mask, batch, 0, length)
        padding, _, _ = inspect_inputs(mask, ids, self._types(token_type_ids, batch, length))
        embeddings = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds

        places = Places.counted(padding, length, length, 0, embeddings.device)
        if position_ids is not None:
            places = places.at(check_positions("position_ids", position_ids, batch, length).expand(batch, -1))
        if places.documents is not None and call.by_row and can_read(places.documents):
            raise ValueError("This head gives one answer for a row, so its `position_ids` must not restart.")
        if (separator := self.config.position_restart_token_id) is not None:
            if input_ids is None:
                raise ValueError("With `position_restart_token_id` the encoder needs `input_ids`, to find that token.")
            places = places.restarted(input_ids == separator)

        steps = call.num_encoder_steps
        if self.recurrence.halting.sets_depth:
            if steps is not None:
                halting = self.config.halting
                raise ValueError(f"`num_encoder_steps` cannot be set with `halting={halting!r}`: the input decides.")
            steps = max(*(padding.lengths or [length]), 1)
            if places.documents is not None and can_read(places.documents):
                steps = int(places.document_lengths().max())
        embeddings = self._with_types(embeddings, token_type_ids)
        fields = self.recurrence(embeddings, places, self._cap(steps, call), call, position_offset)
        if self.config.is_encoder_decoder:
            fields["documents"] = places.documents
            if hasattr(self.recurrence.coordinates.positions, "source_bias"):
                fields["positions"] = places.positions.expand(batch, -1)
        return with_lengths(StackOutput(**fields), padding.lengths)


class Decoder(Stack):
    steps_name = "num_decoder_steps"

    def __init__(self, config: UniversalTransformerConfig) -> None:
        if config.part("halting").sets_depth and not config.is_encoder_decoder:
            raise ValueError(f"`halting={config.halting!r}` is a rule for the encoder, and this model has none.")
        if config.position_restart_token_id is not None and not config.is_encoder_decoder:
            raise ValueError("`position_restart_token_id` is a setting of the encoder, and this model has none.")
        super().__init__(config, causal=True)
        self.prefix = (
            "decoder_" if config.is_encoder_decoder else ""
        )  # of its arguments, as the model's caller has them

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        position_offset: Tensor | None = None,
        num_decoder_steps: int | None = None,
        halting_threshold: float | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        call: Call | None = None,
        encoder_positions: Tensor | None = None,
        encoder_documents: Tensor | None = None,
        embed: Callable[[Any], Tensor] | None = None,
    ) -> StackOutput:
        """A seq2seq model lends its encoder's table as `embed`."""
        if call is None:
            switches = {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
            call = Call.of(self.config, switches, None, num_decoder_steps, halting_threshold)
        states = encoder_hidden_states
        if self.prefix and (states is None or (inputs_embeds is None and embed is None)):
            raise ValueError("Called alone, this decoder needs `inputs_embeds` and `encoder_hidden_states`.")
        batch, length, ids = self._given(input_ids, inputs_embeds, self.prefix)
        device = (inputs_embeds if ids is None else ids.values).device  # type: ignore[union-attr]
        cap, cache = self._cap(call.num_decoder_steps, call), self._cache_to_use(cache, use_cache)
        first = None if cache is None else open_cache(cache, self.config, cap, device)

        source_mask = None
        known = _known_source(cache, states, encoder_attention_mask)
        if states is not None:
            check_grid("encoder_outputs", states, self.config.hidden_size)
            if states.shape[0] != batch:
                raise ValueError(f"The encoder's input has {len(states)} rows, but the decoder's has {batch}.")
            if known is None:
                source_mask = mask_of("attention_mask", encoder_attention_mask, batch, 0, states.shape[1])
        others = (source_mask, ids, self._types(token_type_ids, batch, length))
        places, source_padding = self._places(attention_mask, first, batch, length, device, others)
        if position_ids is not None or (first is not None and SHIFTS in first.channels):
            if position_ids is not None:
                check_positions(f"{self.prefix}position_ids", position_ids, batch, length)
            places = places.at(_all_positions(places, position_ids, first, batch))
        else:
            encoder_documents = None  # With no documents of its own, it reads the whole source.

        source = known
        if states is not None and known is None:
            seen = Places.counted(source_padding, states.shape[1], states.shape[1], 0, states.device)
            if encoder_positions is not None or encoder_documents is not None:
                positions = seen.positions if encoder_positions is None else encoder_positions
                seen = seen._replace(positions=positions, documents=encoder_documents)
            copies = _source_copies(states, seen, cache)
            source = Source(states[::copies] if copies > 1 else states, seen.every(copies), copies)
            if isinstance(cache, EncoderDecoderCache) and can_read(states):
                cache.cross_attention_cache.layers[0].known = states, encoder_attention_mask, source

        if inputs_embeds is None:
            inputs_embeds = (embed or self.embed_tokens)(input_ids)
        embeddings = self._with_types(inputs_embeds, token_type_ids)
        fields = self.recurrence(embeddings, places, cap, call, position_offset, source, cache)
        return with_lengths(StackOutput(**fields, **{CACHE: cache}), places.padding.lengths)

    def _places(
        self, mask: Tensor | None, first: Any, batch: int, length: int, device: torch.device, others: tuple[Any, ...]
    ) -> tuple[Places, Padding]:
        """Also inspects the `others` in the same wait, and returns what the first of them says."""
        name = f"{self.prefix}attention_mask"
        if not isinstance(first, StaticStepCacheLayer):
            past = 0 if first is None else first.length
            padding, other, *_ = inspect_inputs(mask_of(name, mask, batch, past, length), *others)
            return Places.counted(padding, past + length, length, past, device), other
        keys, held = first.max_cache_len, first.length.clone()
        if mask is not None and (mask.dim() != 2 or mask.shape[0] != batch or mask.shape[1] > keys):
            raise ValueError(f"`{name}` must have {batch} rows of at most {keys} entries, got {tuple(mask.shape)}.")
        room = Room(name, held, length, keys, keys if mask is None else mask.shape[1])
        padding, other, *_ = inspect_inputs(None if mask is None else Mask(name, mask, length), *others, room)
        if padding.real is not None:
            padding = Padding(F.pad(padding.real, (0, keys - padding.real.shape[1])), None, True)
        return Places.counted(padding, keys, length, held, device), other

    def _cache_to_use(self, cache: Cache | None, use_cache: bool | None) -> Cache | None:
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training and not is_exporting()
        if self.training and torch.is_grad_enabled() and self.recurrence.layers[0].gradient_checkpointing:
            if cache is not None or use_cache:
                logger.warning_once("Activation checkpointing cannot write to a cache, so none is used.")
            if cache is not None and cache.get_seq_length():
                raise ValueError("A filled `cache` cannot be continued while training with activation checkpointing.")
            return None
        return new_cache(self.config.is_encoder_decoder) if cache is None and use_cache else cache


def _all_positions(places: Places, given: Tensor | None, first: Any, batch: int) -> Tensor:
    """The positions of cached and new tokens. The cache remembers how far the caller's lay from the tokens' count."""
    counted = places.positions.expand(batch, -1)
    if first is None and given is not None:
        return given.expand(batch, -1)

    def remember(shifts: Tensor) -> Tensor:
        return first.write(1, SHIFTS, shifts[:, None, :, None])[:, 0, :, 0]

    if given is not None:
        return counted + remember(given - places.new(counted))
    latest = remember(torch.zeros_like(places.new(counted))).index_select(1, (places.columns()[:1] - 1).clamp(min=0))
    return counted + remember(latest.expand(-1, places.length))


def _known_source(cache: Cache | None, states: Tensor | None, mask: Tensor | None) -> Source | None:
    """The source of the cache's last call, if this one brings the very same tensors, as `generate` does."""
    if not isinstance(cache, EncoderDecoderCache) or torch.compiler.is_compiling():
        return None
    known = cache.cross_attention_cache.layers[0].known
    return known[2] if known is not None and known[0] is states and known[1] is mask else None


def _source_copies(states: Tensor, places: Places, cache: Cache | None) -> int:
    """How many consecutive rows have the same source, as they do under beams or several samples."""
    if not isinstance(cache, EncoderDecoderCache):
        return 1
    if (kept := cache.cross_attention_cache.layers[0]).is_initialized:
        return kept.copies
    if not can_read(states) or torch.is_grad_enabled() or len(states) == 1:
        return 1
    differs = (states[1:] != states[:-1]).flatten(1).any(1)
    for marks in (places.padding.real, places.positions, places.documents):
        if marks is not None and len(marks) > 1:
            differs |= (marks[1:] != marks[:-1]).any(1)
    return math.gcd(len(states), *(row for row, new in enumerate(differs.tolist(), 1) if new))
