"""The heads of the Universal Transformer (Dehghani et al., 2019). The loop itself is in `model/recurrence.py`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.cache_utils import Cache
from transformers.utils import ModelOutput, can_return_tuple

from .configuration_universal_transformer import UniversalTransformerConfig
from .integrations.compat import either_cache_name, slice_logits_to_keep
from .model.body import UniversalTransformerModel, shift_right
from .model.dropout import Dropout
from .model.generation import UniversalTransformerGenerationMixin
from .model.head import Head, Reading
from .model.layer import new_norm
from .model.linear import project
from .model.losses import SINGLE_LABEL, check_labels, cross_entropy, predicted_items, row_labels, row_losses
from .model.outputs import AnswerOutput, CausalLMOutput, ClassifierOutput, Seq2SeqLMOutput, StackOutput
from .model.pretrained import UniversalTransformerPreTrainedModel  # noqa: F401
from .model.registration import register_with_libraries
from .model.tokens import Tokens
from .model.validation import IGNORED, check_grid, check_shape


class UniversalTransformerEncoderModel(UniversalTransformerModel):
    """The encoder alone, for features."""

    stacks = ("encoder",)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> StackOutput:
        further = {"inputs_embeds": inputs_embeds, "position_ids": position_ids, "token_type_ids": token_type_ids}
        return super().forward(input_ids, attention_mask, **further, **kwargs)


class _LanguageModel(Head):
    def __init__(self, config: UniversalTransformerConfig) -> None:
        if config.tie_word_embeddings and config.embedding_size not in (None, config.hidden_size):
            raise ValueError("With an `embedding_size` of its own, this head needs `tie_word_embeddings=False`.")
        super().__init__(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def logits_of(self, states: Tensor, tokens: Tokens | None) -> Tensor:
        return project(states, self.lm_head)


class UniversalTransformerForSeq2SeqLM(_LanguageModel, UniversalTransformerGenerationMixin):
    """Encoder and decoder with a language-model head, for translation and other text-to-text tasks."""

    stacks = ("encoder", "decoder")
    _tied_weights_keys = {"lm_head.weight": "model.encoder.embed_tokens.weight"}

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        return shift_right(self.config, labels)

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
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        num_encoder_steps: int | None = None,
        num_decoder_steps: int | None = None,
        halting_threshold: float | None = None,
        position_ids: Tensor | None = None,
        decoder_position_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> Seq2SeqLMOutput:
        call = self.begin(kwargs, labels is not None, num_encoder_steps, num_decoder_steps, halting_threshold)
        given = decoder_inputs_embeds if decoder_input_ids is None else decoder_input_ids
        if labels is not None:
            check_grid("labels", labels)
            check_labels(labels, "vocab_size", self.config.vocab_size)
            use_cache = bool(use_cache)
            if given is None:
                decoder_input_ids = shift_right(self.config, labels, decoder_position_ids)
            else:
                check_shape("labels", labels, *given.shape[:2])
            decoder_attention_mask = _mask_for_labels(decoder_attention_mask, labels, cached=cache is not None)
        elif given is None and (self.training or "num_items_in_batch" in kwargs):
            raise ValueError(
                "A loss needs `labels` or `decoder_input_ids`. Where Trainer keeps the labels from the model, "
                "`DataCollatorForSeq2Seq(tokenizer, model=model)` makes the decoder's input."
            )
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
            position_ids=position_ids,
            decoder_position_ids=decoder_position_ids,
            call=call,
            return_dict=True,
            **kwargs,
        )
        steps = None if decoder_attention_mask is None else body.decoder_ponder_steps
        reading = self.by_token(body, steps, labels, self.config.vocab_size)
        return self.result(Seq2SeqLMOutput, body, call, reading, kwargs.get("num_items_in_batch"))


def _mask_for_labels(mask: Tensor | None, labels: Tensor, cached: bool) -> Tensor | None:
    if mask is None and not cached:
        # Collators send no decoder mask: padding is the trailing run of ignored labels.
        later = (labels[:, 1:] != IGNORED).flip(1).cumsum(1).flip(1) > 0
        return F.pad(later, (1, 0), value=True)
    if mask is not None and mask.shape == labels.shape:
        # A mask made by comparing with the pad id would hide the start token, and its label with it.
        return torch.cat(((mask[:, :1] != 0) | (labels[:, :1] != IGNORED), mask[:, 1:]), dim=1)
    return mask


class UniversalTransformerForCausalLM(_LanguageModel, UniversalTransformerGenerationMixin):
    """The decoder alone, as a language model."""

    stacks = ("decoder",)
    _tied_weights_keys = {"lm_head.weight": "model.decoder.embed_tokens.weight"}

    @can_return_tuple
    @either_cache_name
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
        position_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> CausalLMOutput:
        targets = kwargs.pop("shift_labels", None)  # In the signature, Trainer would expect it in every batch.
        if targets is None and labels is not None:
            check_grid("labels", labels)
            targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)  # Each position predicts the next label.
        if targets is not None:
            check_labels(targets, "vocab_size", self.config.vocab_size)
        encoder_steps = kwargs.pop("num_encoder_steps", None)
        call = self.begin(kwargs, targets is not None, encoder_steps, num_decoder_steps, halting_threshold)
        body = self.model(
            input_ids,
            attention_mask,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache if targets is None else bool(use_cache),
            position_ids=position_ids,
            call=call,
            return_dict=True,
            **kwargs,
        )
        steps, items = body.ponder_steps, kwargs.get("num_items_in_batch")
        if targets is None and (isinstance(logits_to_keep, Tensor) or 0 < logits_to_keep < steps.shape[1]):
            reading = Reading(lambda states: (self._some_logits(states, logits_to_keep), None))
        else:
            reading = self.by_token(body, None if attention_mask is None else steps, targets, self.config.vocab_size)
        if items is not None and targets is not None and attention_mask is not None and reading.counts is not None:
            items = predicted_items(items, reading.counts, (targets != IGNORED).sum())
        return self.result(CausalLMOutput, body, call, reading, items)

    def _some_logits(self, states: Tensor, kept: int | Tensor) -> Tensor:
        states = slice_logits_to_keep(states, kept)
        return self.logits_of(states.flatten(0, -2), None).unflatten(0, states.shape[:-1])


class _EncoderHead(Head):
    stacks = ("encoder",)

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.drop = Dropout(self.config)

    def encode(self, scored: bool, by_row: int, **inputs: Any) -> tuple[Any, Any]:
        settings = [inputs.pop(name, None) for name in ("num_encoder_steps", "num_decoder_steps", "halting_threshold")]
        call = self.begin(inputs, scored, *settings)._replace(by_row=by_row)
        return self.model(**inputs, call=call, return_dict=True), call

    def refuse_rule_that_reads(self, what: str) -> None:
        if self.config.part("halting").reads_head:
            raise ValueError(f"`halting={self.config.halting!r}` needs one choice among classes, unlike {what}.")


class _Classifier(_EncoderHead):
    """Takes `labels`, and reads them as `_read` says."""

    def _labels_per_row(self) -> int:
        return 0

    def _read(self, body: Any, labels: Tensor | None, padded: bool) -> Reading:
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
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> ClassifierOutput:
        body, call = self.encode(
            labels is not None,
            self._labels_per_row(),
            input_ids=input_ids,
            attention_mask=attention_mask,
            inputs_embeds=inputs_embeds,
            num_encoder_steps=num_encoder_steps,
            halting_threshold=halting_threshold,
            position_ids=position_ids,
            token_type_ids=token_type_ids,
            **kwargs,
        )
        reading = self._read(body, labels, attention_mask is not None)
        return self.result(ClassifierOutput, body, call, reading, kwargs.get("num_items_in_batch"))


class UniversalTransformerForMaskedLM(_Classifier):
    """The encoder with BERT's head, which fills in masked tokens."""

    _tied_weights_keys = {"lm_head.weight": "model.encoder.embed_tokens.weight"}

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        width = config.embedding_size or config.hidden_size
        dense = nn.Linear(config.hidden_size, width, config.use_bias)
        self.transform = nn.Sequential(dense, ACT2FN[config.hidden_act], new_norm(config, width))
        self.lm_head = nn.Linear(width, config.vocab_size)
        self.post_init()

    def logits_of(self, states: Tensor, tokens: Tokens) -> Tensor:
        return project(self.transform(states), self.lm_head)

    def _read(self, body: Any, labels: Tensor | None, padded: bool) -> Reading:
        if labels is not None:
            check_labels(labels, "vocab_size", self.config.vocab_size)
        return self.by_token(body, body.ponder_steps if padded else None, labels, self.config.vocab_size)


class UniversalTransformerForTokenClassification(_Classifier):
    """A class for each token, from the encoder's output."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def logits_of(self, states: Tensor, tokens: Tokens | None) -> Tensor:
        return self.classifier(self.drop(states))

    def _read(self, body: Any, labels: Tensor | None, padded: bool) -> Reading:
        if labels is None:
            return Reading(lambda states: (self.logits_of(states, None), None))
        check_shape("labels", labels, *body.ponder_steps.shape)
        check_labels(labels, "num_labels", self.config.num_labels)
        targets = labels.to(body.ponder_steps.device).masked_fill(body.ponder_steps == 0, IGNORED)

        def read(states: Tensor) -> tuple[Tensor, Tensor]:
            logits = self.logits_of(states, None)
            return logits, cross_entropy(logits, targets, self.config.label_smoothing)

        return Reading(read, (targets != IGNORED).sum(1), targets != IGNORED)


class UniversalTransformerForSequenceClassification(_Classifier):
    """Classification or regression from the mean of a row's tokens, or from its first as in BERT."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.pooler = nn.Linear(config.hidden_size, config.hidden_size) if config.pooling == "first" else None
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self._check_problem()
        self.post_init()

    def _check_problem(self) -> None:
        if self.config.num_labels == 1 or self.config.problem_type not in (None, SINGLE_LABEL):
            self.refuse_rule_that_reads("regression and multi-label classification")

    def _labels_per_row(self) -> int:
        return 1 if self.config.problem_type in (None, SINGLE_LABEL) else self.config.num_labels

    def _row_logits(self, states: Tensor, real: Tensor) -> Tensor:
        """States are zero at padding."""
        if self.pooler is None:
            return self.classifier(self.drop((states / real.sum(1).clamp(min=1)[:, None, None]).sum(1)))
        first = real.int().argmax(1)[:, None, None].expand(-1, 1, states.shape[2])
        return self.classifier(self.drop(self.pooler(states.gather(1, first)[:, 0]).tanh()))

    def logits_of(self, states: Tensor, tokens: Tokens) -> Tensor:
        """Each token gets its row's, so a row halts as a whole."""
        real = tokens.unpack(states.new_ones(states.shape[0], dtype=torch.bool))
        return tokens.pack(self._row_logits(tokens.unpack(states), real)[:, None].expand(-1, tokens.length, -1))

    def _read(self, body: Any, labels: Tensor | None, padded: bool) -> Reading:
        real = body.ponder_steps > 0
        targets = None if labels is None else row_labels(self.config, labels, real.shape[0])
        self._check_problem()

        def read(states: Tensor) -> tuple[Tensor, Tensor | None]:
            logits = self._row_logits(states, real)
            return logits, None if targets is None else row_losses(self.config, logits, targets)

        return Reading(read, None if targets is None else (targets != IGNORED).sum(1))


class UniversalTransformerForQuestionAnswering(_EncoderHead):
    """Marks the start and the end of an answer among the encoder's tokens."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.refuse_rule_that_reads("question answering")
        self.qa_outputs = nn.Linear(config.hidden_size, 2)
        self.post_init()

    def logits_of(self, states: Tensor, tokens: Tokens | None) -> Tensor:
        return self.qa_outputs(states)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        **kwargs: Any,
    ) -> AnswerOutput:
        if (start_positions is None) != (end_positions is None):
            raise ValueError("Pass both `start_positions` and `end_positions`, or neither.")
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "inputs_embeds": inputs_embeds}
        inputs.update(position_ids=position_ids, token_type_ids=token_type_ids)
        body, call = self.encode(start_positions is not None, 1, **inputs, **kwargs)
        real, ends = body.ponder_steps > 0, None
        if start_positions is not None and end_positions is not None:
            ends = torch.stack((start_positions.flatten(), end_positions.flatten()), dim=1).to(real.device).long()
            check_shape("start_positions", ends[:, 0], real.shape[0])
            # An answer that truncation has cut off is left out.
            inside = (ends >= 0) & (ends < real.shape[1]) & real.gather(1, ends.clamp(0, real.shape[1] - 1))
            ends = ends.masked_fill(~inside, IGNORED)

        def read(states: Tensor) -> tuple[Tensor, Tensor | None]:
            logits = self.logits_of(states, None).masked_fill(~real[..., None], -1e4)  # Padding is never the answer.
            return logits, None if ends is None else cross_entropy(logits.transpose(1, 2), ends, 0.0)

        def answer(logits: Tensor, **fields: Any) -> AnswerOutput:
            return AnswerOutput(
                start_logits=logits[..., 0].contiguous(), end_logits=logits[..., 1].contiguous(), **fields
            )

        if self.config.label_smoothing and ends is not None:
            raise ValueError("`label_smoothing` must be 0 for question answering.")
        return self.result(answer, body, call, Reading(read, None if ends is None else (ends != IGNORED).sum(1)), None)


register_with_libraries()
