# Part of transformers-ut (Apache-2.0). This file is saved with every checkpoint.
"""The encoder and the decoder: they check and embed their input, then hand it to the loop."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.utils import can_return_tuple, logging

from .cache import new_cache, open_cache
from .checks import check_grid, check_ids, real_tokens
from .configuration_universal_transformer import UniversalTransformerConfig, check_count, check_threshold
from .coordinates import restarts
from .outputs import StackOutput
from .recurrence import Recurrence

logger = logging.get_logger("transformers.universal_transformer")


class ScaledEmbedding(nn.Embedding):
    """Stored at the scale of an output layer, and read out √width times larger, as loud as the coordinates."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        # No padding row: the pad id is also the usual start token, which has to learn.
        super().__init__(config.vocab_size, config.hidden_size)
        self.embed_scale = config.hidden_size**0.5

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) * self.embed_scale


class Stack(nn.Module):
    """What encoder and decoder have in common. The first stack of a model owns the one embedding table."""

    steps_name: str

    def __init__(self, config: UniversalTransformerConfig, halting: str, causal: bool) -> None:
        super().__init__()
        self.config = config
        if not (causal and config.is_encoder_decoder):
            self.embed_tokens = ScaledEmbedding(config)
        self.recurrence = Recurrence(config, getattr(config, self.steps_name), halting, causal)

    def embed(self, ids: Tensor | None, embeddings: Tensor | None, prefix: str = "") -> Tensor:
        if ids is None and embeddings is not None:
            check_grid(f"{prefix}inputs_embeds", embeddings, self.config.hidden_size)
            return embeddings
        if ids is None or embeddings is not None:
            raise ValueError(f"Pass exactly one of `{prefix}input_ids` and `{prefix}inputs_embeds`.")
        check_grid(f"{prefix}input_ids", ids)
        check_ids(f"{prefix}input_ids", ids, "vocab_size", self.config.vocab_size)
        return self.embed_tokens(ids)

    def settings(
        self, steps: int | None, threshold: float | None, attentions: bool | None, hidden_states: bool | None
    ) -> dict[str, Any]:
        """The settings of one call, with the config's where none is given."""
        config = self.config
        steps = getattr(config, self.steps_name) if steps is None else steps
        threshold = config.halting_threshold if threshold is None else threshold
        check_count(self.steps_name, steps)
        check_threshold(threshold)
        table = self.recurrence.coordinates.steps
        if table is not None and steps > table.num_embeddings:
            raise ValueError(
                f"The call needs {steps} steps (`{self.steps_name}`), but the learned step table has "
                f"{table.num_embeddings}. Only a sinusoidal `step_embedding`, or none, runs deeper than it was built."
            )
        return {
            "steps": steps,
            "threshold": threshold,
            "eager": config._attn_implementation == "eager",
            "output_attentions": config.output_attentions if attentions is None else attentions,
            "output_hidden_states": config.output_hidden_states if hidden_states is None else hidden_states,
        }


class Encoder(Stack):
    steps_name = "num_encoder_steps"

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config, config.halting, causal=False)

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
    ) -> StackOutput:
        embeddings = self.embed(input_ids, inputs_embeds)
        batch, length, _ = embeddings.shape
        real = real_tokens("attention_mask", attention_mask, batch, length)
        if self.config.halting == "input_length":
            if num_encoder_steps is not None:
                raise ValueError("`num_encoder_steps` cannot be set with `halting='input_length'`: the input decides.")
            num_encoder_steps = length if real is None else max(int(real.sum(1).max()), 1)
        settings = self.settings(num_encoder_steps, halting_threshold, output_attentions, output_hidden_states)
        if (separator := self.config.position_restart_token_id) is not None:
            if input_ids is None:
                raise ValueError("With `position_restart_token_id` the encoder needs `input_ids`, to find that token.")
            moves = restarts(input_ids == separator, real)
            position_offset = moves if position_offset is None else position_offset + moves
        return StackOutput(**self.recurrence(embeddings, real=real, offset=position_offset, **settings))


class Decoder(Stack):
    steps_name = "num_decoder_steps"

    def __init__(self, config: UniversalTransformerConfig) -> None:
        by_length = config.halting == "input_length"
        if by_length and not config.is_encoder_decoder:
            raise ValueError("`halting='input_length'` is a rule for the encoder, and this model has none.")
        if config.position_restart_token_id is not None and not config.is_encoder_decoder:
            raise ValueError("`position_restart_token_id` is a setting of the encoder, and this model has none.")
        super().__init__(config, "none" if by_length else config.halting, causal=True)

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
    ) -> StackOutput:
        cross_attention = self.config.is_encoder_decoder
        if cross_attention and (inputs_embeds is None or encoder_hidden_states is None):
            raise ValueError("Called alone, this decoder needs `inputs_embeds` and `encoder_hidden_states`.")
        embeddings = self.embed(input_ids, inputs_embeds)
        batch, length, width = embeddings.shape
        context = self.settings(num_decoder_steps, halting_threshold, output_attentions, output_hidden_states)

        if encoder_hidden_states is not None:
            check_grid("encoder_outputs", encoder_hidden_states, width)
            sources, source_length, _ = encoder_hidden_states.shape
            if sources != batch:
                raise ValueError(f"The encoder's input has {sources} rows, but the decoder's has {batch}.")
            context["source"] = encoder_hidden_states
            context["source_real"] = real_tokens("attention_mask", encoder_attention_mask, batch, source_length)

        cache = self._cache_to_use(cache, use_cache)
        past = 0
        if cache is not None:
            layers = len(self.recurrence.layers)
            context["slots"], context["source_slots"] = open_cache(cache, layers, context["steps"], cross_attention)
            past = context["slots"][0].length
        mask_name = "decoder_attention_mask" if cross_attention else "attention_mask"
        real = real_tokens(mask_name, attention_mask, batch, past + length)

        return StackOutput(cache=cache, **self.recurrence(embeddings, real=real, offset=position_offset, **context))

    def _cache_to_use(self, cache: Cache | None, use_cache: bool | None) -> Cache | None:
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if self.training and torch.is_grad_enabled() and self.recurrence.layers[0].gradient_checkpointing:
            if cache is not None or use_cache:
                logger.warning_once("Activation checkpointing cannot write to a cache, so none is used.")
            if cache is not None and cache.get_seq_length():
                raise ValueError("A filled `cache` cannot be continued while training with activation checkpointing.")
            return None
        return new_cache(self.config.is_encoder_decoder) if cache is None and use_cache else cache
