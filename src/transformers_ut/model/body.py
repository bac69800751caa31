"""The stacks with no head, and what holds for a whole pass through them."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.utils import ModelOutput, can_return_tuple

from ..configuration_universal_transformer import UniversalTransformerConfig
from ..integrations.compat import CACHE, either_cache_name, is_exporting, outside_graphs
from .call import Call
from .losses import weighted_mean
from .outputs import Seq2SeqModelOutput, StackOutput, with_lengths, with_ponder_loss
from .pretrained import UniversalTransformerPreTrainedModel
from .riding import miss_labels, ride
from .stacks import Decoder, Encoder, logger
from .validation import IGNORED, check_positions, refuse_unknown


def shift_right(config: UniversalTransformerConfig, ids: Tensor, positions: Tensor | None = None) -> Tensor:
    """A decoder's input: each document begins with the start token."""
    if (start := config.decoder_start_token_id) is None:
        raise ValueError("Set `decoder_start_token_id` in the config, or pass `decoder_input_ids`.")
    earlier = ids[:, :-1].masked_fill(ids[:, :-1] == IGNORED, config.pad_token_id or 0)
    if positions is not None:
        check_positions("decoder_position_ids", positions, *ids.shape)
        earlier = earlier.masked_fill(positions[:, 1:] <= positions[:, :-1], start)
    return F.pad(earlier, (1, 0), value=start)


@outside_graphs("`max_extra_steps` gives each pass another depth.")
def _draw_extra_steps(most: int, device: torch.device) -> int:
    drawn = torch.randint(most + 1, (1,), device="cpu")
    if dist.is_available() and dist.is_initialized():
        drawn = drawn.to(device)
        dist.broadcast(drawn, 0)
    return int(drawn)


class UniversalTransformerModel(UniversalTransformerPreTrainedModel):
    """Encoder and decoder with no head. From the checkpoint of a single-stack head, it is that one stack."""

    ponder_share = 1.0  # of `ponder_weight`, in training. It is for warming up, and is not saved.

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        config = self.config
        if config.is_encoder_decoder or not config.is_decoder:
            self.encoder = Encoder(config)
        if config.is_encoder_decoder or config.is_decoder:
            self.decoder = Decoder(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self._first_stack().embed_tokens

    def set_input_embeddings(self, value: Any) -> None:
        self._first_stack().embed_tokens = value

    def _first_stack(self) -> Encoder | Decoder:
        return self.encoder if "encoder" in self._modules else self.decoder

    def ponder_weight(self) -> float:
        return self.config.ponder_weight * (self.ponder_share if self.training else 1)

    @can_return_tuple
    @either_cache_name
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: ModelOutput | tuple[Tensor, ...] | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        decoder_inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        num_encoder_steps: int | None = None,
        num_decoder_steps: int | None = None,
        halting_threshold: float | None = None,
        position_ids: Tensor | None = None,
        decoder_position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> Seq2SeqModelOutput | StackOutput:
        config = self.config
        call = kwargs.pop("call", None) or Call.of(
            config, kwargs, num_encoder_steps, num_decoder_steps, halting_threshold
        )
        refuse_unknown(kwargs, position_ids)
        self.check_config()
        offset = None
        if self.training and (config.max_position_offset or config.max_extra_steps):
            continued = cache is not None or bool(use_cache) or encoder_outputs is not None
            call, offset = self._vary(call, inputs_embeds if input_ids is None else input_ids, continued)
        shared = {"call": call, "position_offset": offset, "return_dict": True}
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "inputs_embeds": inputs_embeds}
        inputs.update(position_ids=position_ids, token_type_ids=token_type_ids)

        if not config.is_encoder_decoder:
            self._first_stack().blueprint.check(config)
            second = (decoder_input_ids, decoder_attention_mask, decoder_inputs_embeds, decoder_position_ids)
            if encoder_outputs is not None or any(given is not None for given in second):
                raise ValueError("This model has a single stack, which reads `input_ids` or `inputs_embeds`.")
            if (call.num_encoder_steps if config.is_decoder else call.num_decoder_steps) is not None:
                raise ValueError(f"This model has a single stack, whose depth is `{self._first_stack().steps_name}`.")
            if config.is_decoder:
                output = self.decoder(**inputs, **shared, cache=cache, use_cache=use_cache)
            else:
                output = self.encoder(**inputs, **shared)
            return self._with_ponder_loss(output, output.ponder_steps, call, kwargs)

        if encoder_outputs is None:
            encoded = self.encoder(**inputs, **shared)
        else:
            listed = isinstance(encoder_outputs, dict)
            encoded = encoder_outputs if listed else {"last_hidden_state": encoder_outputs[0]}
        if decoder_input_ids is None and decoder_inputs_embeds is None:
            # As BART does for feature extraction, the decoder reads the input.
            if input_ids is None:
                raise ValueError("Pass `decoder_input_ids` or `decoder_inputs_embeds`.")
            decoder_position_ids = position_ids if decoder_position_ids is None else decoder_position_ids
            decoder_input_ids = shift_right(config, input_ids, decoder_position_ids)
            if decoder_attention_mask is None and attention_mask is not None:
                decoder_attention_mask = attention_mask
                first = attention_mask.long().cumsum(1) <= 1  # Behind padding on the left, the start token moves in.
                decoder_input_ids = torch.where(first, decoder_input_ids[:, :1], decoder_input_ids)
        decoded = self.decoder(
            input_ids=decoder_input_ids,
            attention_mask=decoder_attention_mask,
            inputs_embeds=decoder_inputs_embeds,
            position_ids=decoder_position_ids,
            encoder_hidden_states=encoded["last_hidden_state"],
            encoder_attention_mask=attention_mask,
            encoder_positions=encoded.get("positions"),
            encoder_documents=encoded.get("documents"),
            embed=self.encoder.embed_tokens.__call__,  # Not the module, which Accelerate would move as an argument.
            cache=cache,
            use_cache=use_cache,
            **shared,
        )
        unmasked = () if decoder_attention_mask is not None else (encoded.get("ponder_cost"), decoded.token_costs)
        return self._with_ponder_loss(_both(encoded, decoded), decoded.ponder_steps, call, kwargs, unmasked)

    def _vary(self, call: Call, inputs: Tensor | None, continued: bool) -> tuple[Call, Tensor | None]:
        """A training pass's extra steps, and a start for each row's positions. Both stacks get the same."""
        config = self.config
        if continued or inputs is None:
            logger.warning_once(
                "`max_position_offset` and `max_extra_steps` have no effect on a pass with a cache or given "
                "`encoder_outputs`."
            )
            return call, None
        if config.max_extra_steps:
            call = call._replace(extra_steps=_draw_extra_steps(config.max_extra_steps, inputs.device))
        if not config.max_position_offset:
            return call, None
        return call, torch.randint(config.max_position_offset + 1, (inputs.shape[0], 1), device=inputs.device)

    def _with_ponder_loss(
        self, output: Any, steps: Tensor, call: Call, kwargs: dict[str, Any], unmasked: Any = ()
    ) -> Any:
        if self.training and torch.is_grad_enabled() and not is_exporting():
            self._serve_another_loss(output, call, kwargs.get("num_items_in_batch") is not None, unmasked)
        # With no labels to count, each row is weighted by its tokens.
        return with_ponder_loss(output, weighted_mean(output.ponder_cost, (steps > 0).sum(1)), self.training)

    def _serve_another_loss(self, output: Any, call: Call, counted: bool, unmasked: Any) -> None:
        config = self.config
        if not (call.scored or call.steps) and (config.loss_at_every_step or output.loss_weights is not None):
            miss_labels(
                "`loss_at_every_step`" if config.loss_at_every_step else f"`halting={config.halting!r}`", counted
            )
        # Even with labels, since a Trainer's subclass may pass them and then score the logits in its own way.
        own_loss = call.scored and torch.compiler.is_compiling()
        if config.ponder_weight and output.ponder_cost.requires_grad and not own_loss:
            ride(output, self.ponder_weight(), call.by_row, counted, *unmasked)


def _both(encoded: Any, decoded: StackOutput) -> Seq2SeqModelOutput:
    cost = decoded.ponder_cost
    if cost is not None and (encoder_cost := encoded.get("ponder_cost")) is not None:
        cost = cost + encoder_cost.to(cost.device)
    output = Seq2SeqModelOutput(
        last_hidden_state=decoded.last_hidden_state,
        decoder_hidden_states=decoded.hidden_states,
        decoder_attentions=decoded.attentions,
        cross_attentions=decoded.cross_attentions,
        encoder_last_hidden_state=encoded["last_hidden_state"],
        encoder_hidden_states=encoded.get("hidden_states"),
        encoder_attentions=encoded.get("attentions"),
        encoder_ponder_steps=encoded.get("ponder_steps"),
        decoder_ponder_steps=decoded.ponder_steps,
        ponder_cost=cost,
        step_states=decoded.step_states,
        encoder_halting_weights=encoded.get("halting_weights"),
        decoder_halting_weights=decoded.halting_weights,
        loss_weights=decoded.loss_weights,
        **{CACHE: decoded.get(CACHE)},
    )
    return with_lengths(output, getattr(decoded, "row_lengths", None))
