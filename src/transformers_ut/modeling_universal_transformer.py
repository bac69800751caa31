# Part of transformers-ut (Apache-2.0). This file is saved with every checkpoint.
"""The Universal Transformer (Dehghani et al., 2019) and its heads. The loop itself is in `recurrence.py`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import ModelOutput, can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from .checks import IGNORED, check_grid, check_ids, check_shape, supported
from .configuration_universal_transformer import UniversalTransformerConfig
from .generation import UniversalTransformerGenerationMixin
from .linear import project
from .losses import Score, check_unlabelled, cross_entropy, sequence_loss, total_loss, weighted_mean
from .outputs import (
    CausalLMOutput,
    ClassifierOutput,
    Seq2SeqLMOutput,
    Seq2SeqModelOutput,
    StackOutput,
    with_ponder_loss,
)
from .packing import Packing
from .pipeline import register_pipeline
from .pretrained import UniversalTransformerPreTrainedModel, with_stacks
from .stacks import Decoder, Encoder, logger

_accept_old_cache_name = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")


def _shift_right(config: UniversalTransformerConfig, ids: Tensor) -> Tensor:
    if config.decoder_start_token_id is None:
        raise ValueError("Set `decoder_start_token_id` in the config, or pass `decoder_input_ids`.")
    shifted = F.pad(ids[:, :-1], (1, 0), value=config.decoder_start_token_id)
    return shifted.masked_fill(shifted == IGNORED, config.pad_token_id or 0)


class UniversalTransformerModel(UniversalTransformerPreTrainedModel):
    """Encoder and decoder with no head. From the checkpoint of a single-stack head, it is that one stack."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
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

    def _position_offset(self, inputs: Tensor | None, continued: bool) -> Tensor | None:
        """A random start for each row. Both stacks share it, so that source and target positions stay aligned."""
        if not (self.training and self.config.max_position_offset):
            return None
        if continued or inputs is None:
            logger.warning_once(
                "`max_position_offset` has no effect on a pass with a cache or given `encoder_outputs`."
            )
            return None
        return torch.randint(self.config.max_position_offset + 1, (inputs.shape[0], 1), device=inputs.device)

    @can_return_tuple
    @_accept_old_cache_name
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
        **kwargs: Any,
    ) -> Seq2SeqModelOutput | StackOutput:
        shared = {"halting_threshold": halting_threshold, **supported(kwargs)}
        continued = cache is not None or bool(use_cache) or encoder_outputs is not None
        shared["position_offset"] = self._position_offset(inputs_embeds if input_ids is None else input_ids, continued)
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "inputs_embeds": inputs_embeds}
        encoding = {"num_encoder_steps": num_encoder_steps, "return_dict": True, **shared}
        decoding = {"num_decoder_steps": num_decoder_steps, "cache": cache, "use_cache": use_cache, **shared}

        if not self.config.is_encoder_decoder:
            if decoder_input_ids is not None or decoder_inputs_embeds is not None or encoder_outputs is not None:
                raise ValueError("This model has a single stack, which reads `input_ids` or `inputs_embeds`.")
            if (num_encoder_steps if self.config.is_decoder else num_decoder_steps) is not None:
                raise ValueError(f"This model has a single stack, whose depth is `{self._first_stack().steps_name}`.")
            if self.config.is_decoder:
                output = self.decoder(**inputs, **decoding, return_dict=True)
            else:
                output = self.encoder(**inputs, **encoding)
            return self._with_ponder_loss(output, output.ponder_steps)

        if encoder_outputs is None:
            encoded = self.encoder(**inputs, **encoding)
        else:
            encoded = (
                encoder_outputs if isinstance(encoder_outputs, dict) else {"last_hidden_state": encoder_outputs[0]}
            )
        if decoder_input_ids is None and decoder_inputs_embeds is None:
            # As BART does for feature extraction, the decoder reads the input.
            if input_ids is None:
                raise ValueError("Pass `decoder_input_ids` or `decoder_inputs_embeds`.")
            decoder_input_ids = _shift_right(self.config, input_ids)
            if decoder_attention_mask is None and attention_mask is not None:
                decoder_attention_mask = attention_mask
                first = attention_mask.long().cumsum(1) <= 1  # Behind padding on the left, the start token moves in.
                decoder_input_ids = torch.where(first, decoder_input_ids[:, :1], decoder_input_ids)
        decoded = self.decoder(
            inputs_embeds=self.encoder.embed(decoder_input_ids, decoder_inputs_embeds, prefix="decoder_"),
            attention_mask=decoder_attention_mask,
            encoder_hidden_states=encoded["last_hidden_state"],
            encoder_attention_mask=attention_mask,
            return_dict=True,
            **decoding,
        )
        cost = decoded.ponder_cost
        if (encoder_cost := encoded.get("ponder_cost")) is not None:
            cost = cost + encoder_cost.to(cost.device)
        output = Seq2SeqModelOutput(
            last_hidden_state=decoded.last_hidden_state,
            cache=decoded.cache,
            decoder_hidden_states=decoded.hidden_states,
            decoder_attentions=decoded.attentions,
            cross_attentions=decoded.cross_attentions,
            encoder_last_hidden_state=encoded["last_hidden_state"],
            encoder_hidden_states=encoded.get("hidden_states"),
            encoder_attentions=encoded.get("attentions"),
            encoder_ponder_steps=encoded.get("ponder_steps"),
            decoder_ponder_steps=decoded.ponder_steps,
            ponder_cost=cost,
        )
        return self._with_ponder_loss(output, decoded.ponder_steps)

    def _with_ponder_loss(self, output: Any, steps: Tensor) -> Any:
        """With no labels to count, each row is weighted by its tokens."""
        return with_ponder_loss(output, weighted_mean(output.ponder_cost, steps.count_nonzero(1)), self.training)


class UniversalTransformerEncoderModel(UniversalTransformerModel):
    """The encoder alone, for features."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(with_stacks(config, encoder=True, decoder=False))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> StackOutput:
        return super().forward(input_ids, attention_mask, inputs_embeds=inputs_embeds, **kwargs)


class _Head(UniversalTransformerPreTrainedModel):
    def __init__(self, config: UniversalTransformerConfig, encoder: bool, decoder: bool) -> None:
        super().__init__(with_stacks(config, encoder, decoder))
        self.model = UniversalTransformerModel(self.config)

    def _result(self, kind: type, body: Any, logits: Tensor, scored: Score | None, kwargs: dict[str, Any]) -> Any:
        fields = {name: value for name, value in body.items() if name not in ("last_hidden_state", "ponder_cost")}
        items, ponder_loss = kwargs.get("num_items_in_batch"), body.ponder_loss
        if scored is not None:
            fields["loss"], ponder_loss = total_loss(self.config, *scored, body.ponder_cost, items)
        else:
            check_unlabelled(self.config, self.training, items)
        return with_ponder_loss(kind(logits=logits, **fields), ponder_loss, self.training or scored is not None)


class _LanguageModel(_Head):
    def __init__(self, config: UniversalTransformerConfig, encoder: bool) -> None:
        super().__init__(config, encoder, decoder=True)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def _predict(self, states: Tensor, real: Tensor | None, labels: Tensor | None) -> tuple[Tensor, Score | None]:
        """The logits, zero at padding, which skips the widest layer and the softmax; and their score."""
        tokens = Packing.of(None if real is None else real.to(states.device).bool(), *states.shape[:2])
        packed = project(tokens.pack(states), self.lm_head).to(states.device)
        logits = tokens.unpack(packed)
        if labels is None:
            return logits, None
        check_shape("labels", labels, *states.shape[:2])
        labels = labels.to(states.device)
        if real is not None:
            labels = labels.masked_fill(real.to(states.device) == 0, IGNORED)
        summed = cross_entropy(
            self.config, logits if tokens.index is None else packed, tokens.pack(labels), "vocab_size"
        )
        return logits, (summed, (labels != IGNORED).sum(1))


class UniversalTransformerForSeq2SeqLM(_LanguageModel, UniversalTransformerGenerationMixin):
    """Encoder and decoder with a language-model head, for translation and other text-to-text tasks."""

    _tied_weights_keys = {"lm_head.weight": "model.encoder.embed_tokens.weight"}

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config, encoder=True)

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        return _shift_right(self.config, labels)

    @can_return_tuple
    @_accept_old_cache_name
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
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        num_encoder_steps: int | None = None,
        num_decoder_steps: int | None = None,
        halting_threshold: float | None = None,
        **kwargs: Any,
    ) -> Seq2SeqLMOutput:
        no_decoder_input = decoder_input_ids is None and decoder_inputs_embeds is None
        if labels is not None:
            check_grid("labels", labels)
            check_ids("labels", labels, "vocab_size", self.config.vocab_size, ignored=True)
            use_cache = bool(use_cache)
            if no_decoder_input:
                decoder_input_ids = _shift_right(self.config, labels)
            elif (given := decoder_inputs_embeds if decoder_input_ids is None else decoder_input_ids) is not None:
                check_shape("labels", labels, *given.shape[:2])
            if decoder_attention_mask is None and cache is None:
                # Collators send no decoder mask: padding is the trailing run of ignored labels.
                decoder_attention_mask = (labels != IGNORED).flip(1).cumsum(1).flip(1) > 0
                decoder_attention_mask[:, 0] = True
            elif decoder_attention_mask is not None and decoder_attention_mask.shape == labels.shape:
                # A mask made by comparing with the pad id would hide the start token, and its label with it.
                start = (decoder_attention_mask[:, :1] != 0) | (labels[:, :1] != IGNORED)
                decoder_attention_mask = torch.cat((start, decoder_attention_mask[:, 1:]), dim=1)
        elif no_decoder_input and (self.training or "num_items_in_batch" in kwargs):
            check_unlabelled(self.config, self.training, kwargs.get("num_items_in_batch"))
            raise ValueError("A loss needs `labels` or `decoder_input_ids`.")
        body = self.model(
            input_ids,
            attention_mask,
            decoder_input_ids,
            decoder_attention_mask,
            encoder_outputs,
            cache,
            inputs_embeds,
            decoder_inputs_embeds,
            use_cache,
            num_encoder_steps,
            num_decoder_steps,
            halting_threshold,
            return_dict=True,
            **kwargs,
        )
        real = None if decoder_attention_mask is None else body.decoder_ponder_steps
        logits, scored = self._predict(body.last_hidden_state, real, labels)
        return self._result(Seq2SeqLMOutput, body, logits, scored, kwargs)


class UniversalTransformerForCausalLM(_LanguageModel, UniversalTransformerGenerationMixin):
    """The decoder alone, as a language model."""

    _tied_weights_keys = {"lm_head.weight": "model.decoder.embed_tokens.weight"}

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config, encoder=False)

    @can_return_tuple
    @_accept_old_cache_name
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        num_decoder_steps: int | None = None,
        halting_threshold: float | None = None,
        **kwargs: Any,
    ) -> CausalLMOutput:
        targets = kwargs.pop("shift_labels", None)  # In the signature, Trainer would expect it in every batch.
        if targets is None and labels is not None:
            check_grid("labels", labels)
            targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)  # Each position predicts the next label.
        body = self.model(
            input_ids,
            attention_mask,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache if targets is None else bool(use_cache),
            num_decoder_steps=num_decoder_steps,
            halting_threshold=halting_threshold,
            return_dict=True,
            **kwargs,
        )
        states, real = body.last_hidden_state, None if attention_mask is None else body.ponder_steps
        if targets is None and (isinstance(logits_to_keep, Tensor) or logits_to_keep):
            states, real = slice_logits_to_keep(states, logits_to_keep), None
        if states.dim() == 2:  # A boolean `logits_to_keep` has picked single tokens.
            logits, scored = project(states, self.lm_head), None
        else:
            logits, scored = self._predict(states, real, targets)
        return self._result(CausalLMOutput, body, logits, scored, kwargs)


class _Classifier(_Head):
    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config, encoder=True, decoder=False)
        self.num_labels = config.num_labels
        self.dropout = nn.Dropout(config.dropout)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def _classify(self, states: Tensor, real: Tensor, labels: Tensor | None) -> tuple[Tensor, Score | None]:
        raise NotImplementedError

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        num_encoder_steps: int | None = None,
        halting_threshold: float | None = None,
        **kwargs: Any,
    ) -> ClassifierOutput:
        body = self.model(
            input_ids,
            attention_mask,
            inputs_embeds=inputs_embeds,
            num_encoder_steps=num_encoder_steps,
            halting_threshold=halting_threshold,
            return_dict=True,
            **kwargs,
        )
        logits, scored = self._classify(body.last_hidden_state, body.ponder_steps > 0, labels)
        return self._result(ClassifierOutput, body, logits, scored, kwargs)


class UniversalTransformerForSequenceClassification(_Classifier):
    """Classification or regression from the mean of the encoder's output over a row's tokens."""

    def _classify(self, states: Tensor, real: Tensor, labels: Tensor | None) -> tuple[Tensor, Score | None]:
        mean = (states / real.sum(1).clamp(min=1)[:, None, None]).sum(1)  # States are zero at padding.
        logits = self.classifier(self.dropout(mean))
        return logits, None if labels is None else sequence_loss(self.config, logits, labels)


class UniversalTransformerForTokenClassification(_Classifier):
    """A class for each token, from the encoder's output."""

    def _classify(self, states: Tensor, real: Tensor, labels: Tensor | None) -> tuple[Tensor, Score | None]:
        logits = self.classifier(self.dropout(states))
        if labels is None:
            return logits, None
        check_shape("labels", labels, *real.shape)
        labels = labels.to(real.device).masked_fill(~real, IGNORED)
        return logits, (cross_entropy(self.config, logits, labels, "num_labels"), (labels != IGNORED).sum(1))


register_pipeline()
