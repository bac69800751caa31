"""The Universal Transformer (Dehghani et al., 2019): the base model, its stacks and the heads.

The loop itself is in `model/recurrence.py`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.cache_utils import Cache
from transformers.utils import ModelOutput, can_return_tuple, logging

from .configuration_universal_transformer import UniversalTransformerConfig, check_field
from .errors import UsageError
from .integrations.attention import attention_function
from .integrations.compat import slice_logits_to_keep, warns_of_old_cache_name
from .integrations.distributed import is_sharded, on_all_ranks, refuse_redrawn_dropout, sharded_pass, shards_gradients
from .integrations.generation import UniversalTransformerGenerationMixin
from .integrations.graph_loop import loop_in_graph
from .integrations.onednn import cpu_kernels
from .integrations.pipeline import register_pipeline
from .integrations.pretrained import UniversalTransformerPreTrainedModel
from .integrations.trainer import base_for_trainers, head_for_trainers, register_with_trainers
from .model.cache import SHIFTS, all_positions, describe_source, describe_target, new_cache, open_cache
from .model.losses import (
    MAX_LOGITS,
    SINGLE_LABEL,
    cross_entropy,
    row_labels,
    row_losses,
    token_logits_and_losses,
    total_loss,
)
from .model.metadata import AttentionMetadata
from .model.modules import Dropout, ScaledEmbedding, new_norm
from .model.outputs import (
    CACHE,
    AnswerOutput,
    CausalLMOutput,
    ClassifierOutput,
    Seq2SeqLMOutput,
    Seq2SeqModelOutput,
    StackOutput,
    new_output,
)
from .model.packing import Tokens, lay_out
from .model.recorder import Recorder
from .model.recurrence import Recurrence, draw_extra_steps
from .model.validation import (
    IGNORED,
    Ids,
    MaskValues,
    can_read,
    check_call_threshold,
    check_filled,
    check_grid,
    check_initial_step,
    check_keywords,
    check_positions,
    check_same_config,
    check_shape,
    inspect_inputs,
    is_exporting,
)

logger = logging.get_logger("transformers.universal_transformer")

Arguments = dict[str, Any]


def shift_right(config: UniversalTransformerConfig, ids: Tensor, positions: Tensor | None = None) -> Tensor:
    """A decoder's input: each document begins with the start token."""
    if (start := config.decoder_start_token_id) is None:
        raise UsageError("Set `decoder_start_token_id` in the config, or pass `decoder_input_ids`.")
    earlier = ids[:, :-1].masked_fill(ids[:, :-1] == IGNORED, config.pad_token_id or 0)
    if positions is not None:
        check_positions("decoder_position_ids", positions, *ids.shape)
        earlier = earlier.masked_fill(positions[:, 1:] <= positions[:, :-1], start)
    return F.pad(earlier, (1, 0), value=start)


class UniversalTransformerModel(UniversalTransformerPreTrainedModel):
    """Encoder and decoder with no head. From the checkpoint of a single-stack head, it is that one stack."""

    ponder_share = 1.0  # of `ponder_weight`, in training. It is for warming up, and is not saved.

    def __init__(self, config: UniversalTransformerConfig, *, owner: nn.Module | None = None) -> None:
        super().__init__(config, owner=owner)
        config = self.config
        if config.is_encoder_decoder or not config.is_decoder:
            self.encoder = Encoder(config)
        if config.is_encoder_decoder or config.is_decoder:
            self.decoder = Decoder(config)
        elif owner is None:
            self.pooler = _idle_pooler(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return getattr(self, "encoder" if "encoder" in self._modules else "decoder").embed_tokens

    def set_input_embeddings(self, value: Any) -> None:
        getattr(self, "encoder" if "encoder" in self._modules else "decoder").embed_tokens = value

    @can_return_tuple
    @warns_of_old_cache_name
    @base_for_trainers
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
        initial_state: Tensor | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> Seq2SeqModelOutput | StackOutput:
        config, cache = self.config, past_key_values if cache is None else cache
        last = self.decoder if "decoder" in self._modules else self.encoder
        last.recurrence.snapshot.check(config)
        # The arguments of each stack.
        shared = check_keywords(kwargs, position_ids) | {"halting_threshold": halting_threshold}
        encoding = shared | {"num_encoder_steps": num_encoder_steps}
        decoding = shared | {"num_decoder_steps": num_decoder_steps, "cache": cache, "use_cache": use_cache}
        final = {name: kwargs.get(name) for name in ("head", "initial_step")} | {"initial_state": initial_state}
        (decoding if last.causal else encoding).update(final)
        first = {"input_ids": input_ids, "attention_mask": attention_mask, "inputs_embeds": inputs_embeds}
        first |= {"position_ids": position_ids, "token_type_ids": token_type_ids}
        second = {"input_ids": decoder_input_ids, "attention_mask": decoder_attention_mask}
        second |= {"inputs_embeds": decoder_inputs_embeds, "position_ids": decoder_position_ids}
        draws = config.max_position_offset or config.max_extra_steps or config.depth_distribution != "uniform"
        if self.training and draws:
            continued = cache is not None or bool(use_cache) or encoder_outputs is not None
            self._draw(encoding, decoding, None if continued else inputs_embeds if input_ids is None else input_ids)

        with cpu_kernels(self):
            if config.is_encoder_decoder:
                fields = self._both_stacks(first, second, encoder_outputs, encoding, decoding)
            elif any(given is not None for given in (*second.values(), encoder_outputs)):
                raise UsageError("This model has a single stack, which reads `input_ids` or `inputs_embeds`.")
            elif (num_encoder_steps if last.causal else num_decoder_steps) is not None:
                raise UsageError(f"This model has a single stack, whose depth is `{last.steps_name}`.")
            else:
                output = last(**first, **(decoding if last.causal else encoding), return_dict=True)
                fields = {**output, "metadata": getattr(output, "metadata", None)}

        # With no labels to count, each row is weighted by its tokens.
        tokens = (fields["decoder_ponder_steps" if config.is_encoder_decoder else "ponder_steps"] > 0).sum(1)
        fields["ponder_loss"] = (fields["ponder_cost"] * tokens).sum() / tokens.sum().clamp(min=1)
        return new_output(Seq2SeqModelOutput if config.is_encoder_decoder else StackOutput, fields, self.training)

    def _both_stacks(
        self, source: Arguments, target: Arguments, encoded: Any, encoding: Arguments, decoding: Arguments
    ) -> dict[str, Any]:
        if encoded is None:
            encoded = self.encoder(**source, **encoding, return_dict=True)
        elif not isinstance(encoded, dict):
            encoded = {"last_hidden_state": encoded[0]}
        if target["input_ids"] is None and target["inputs_embeds"] is None:
            target = self._source_as_target(source, target)
        decoded = self.decoder(
            **target,
            **decoding,
            encoder_hidden_states=encoded["last_hidden_state"],
            encoder_attention_mask=source["attention_mask"],
            encoder_positions=encoded.get("positions"),
            encoder_segment_ids=encoded.get("segment_ids"),
            embed=self.encoder.embed_tokens.__call__,  # Not the module, which Accelerate would move as an argument.
            return_dict=True,
        )
        fields = {f"encoder_{name}": encoded.get(name) for name in ("last_hidden_state", *_OF_EACH_STACK)}
        fields |= {f"decoder_{name}" if name in _OF_EACH_STACK else name: value for name, value in decoded.items()}
        if (cost := encoded.get("ponder_cost")) is not None:
            fields["ponder_cost"] = decoded.ponder_cost + cost.to(decoded.ponder_cost.device)
        return fields | {"metadata": getattr(decoded, "metadata", None)}

    def _source_as_target(self, source: Arguments, target: Arguments) -> Arguments:
        """As BART does for feature extraction, the decoder reads the input."""
        if source["input_ids"] is None:
            raise UsageError("Pass `decoder_input_ids` or `decoder_inputs_embeds`.")
        positions = source["position_ids"] if target["position_ids"] is None else target["position_ids"]
        ids, mask = shift_right(self.config, source["input_ids"], positions), target["attention_mask"]
        if mask is None and source["attention_mask"] is not None:
            mask = source["attention_mask"]
            ids = torch.where(mask.long().cumsum(1) <= 1, ids[:, :1], ids)  # The start token moves in behind padding.
        return {"input_ids": ids, "attention_mask": mask, "position_ids": positions}

    def _draw(self, encoding: Arguments, decoding: Arguments, inputs: Tensor | None) -> None:
        """Adds a training pass's depth to the stacks' arguments, and a start for each row's positions."""
        config = self.config
        if inputs is None:
            logger.warning_once("A pass with a cache or given `encoder_outputs` draws no depth and no position offset.")
            return
        if config.max_extra_steps or config.depth_distribution != "uniform":
            caps = [encoding["num_encoder_steps"], decoding["num_decoder_steps"]]
            encoding["extra_steps"], decoding["extra_steps"] = on_all_ranks(
                inputs.device, draw_extra_steps, config, caps
            )
        if config.max_position_offset:
            offset = torch.randint(config.max_position_offset + 1, (inputs.shape[0], 1), device=inputs.device)
            encoding["position_offset"] = decoding["position_offset"] = offset


_OF_EACH_STACK = ("hidden_states", "attentions", "ponder_steps", "halting_weights")


class Stack(nn.Module):
    """Checks and embeds its input, then hands it to the loop. The first stack of a model owns the embedding tables."""

    steps_name: str

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__()
        self.config, self.causal = config, causal
        self.width = config.embedding_size or config.hidden_size
        self.prefix = "decoder_" if causal and config.is_encoder_decoder else ""  # of its arguments, for the caller
        self.embed_types = None
        if not self.prefix:
            self.embed_tokens = ScaledEmbedding(config)
            if config.type_vocab_size:
                self.embed_types = nn.Embedding(config.type_vocab_size, self.width)
        self.recurrence = Recurrence(config, getattr(config, self.steps_name) + config.max_extra_steps, causal)

    def _given(self, ids: Tensor | None, embeddings: Tensor | None, types: Tensor | None) -> tuple[Tensor, list[Any]]:
        """The input, and the ids whose values are still to be inspected."""
        self.recurrence.snapshot.check(self.config)
        for unit in (self.recurrence, self.recurrence.layers[0]) if self.training else ():
            if hasattr(unit, "checkpoint_fn"):
                refuse_redrawn_dropout(unit)
        if ids is not None and embeddings is None:
            check_grid(f"{self.prefix}input_ids", given := ids)
            unread = [Ids(f"{self.prefix}input_ids", ids, "vocab_size", self.config.vocab_size)]
        elif ids is None and embeddings is not None:
            check_grid(f"{self.prefix}inputs_embeds", given := embeddings, self.width)
            unread = []
        else:
            raise UsageError(f"Pass exactly one of `{self.prefix}input_ids` and `{self.prefix}inputs_embeds`.")
        if types is not None and self.embed_types is not None:
            check_shape("token_type_ids", types, *given.shape[:2])
            unread.append(Ids("token_type_ids", types, "type_vocab_size", self.config.type_vocab_size))
        return given, unread

    def _cap(self, steps: int | None, extra_steps: int) -> int:
        if not isinstance(steps, torch.SymInt | None):  # In an export, the input's length is a symbol.
            check_field(self.steps_name, steps)
        cap = (getattr(self.config, self.steps_name) if steps is None else steps) + extra_steps
        table = self.recurrence.coordinates.steps
        if table is not None and cap > table.num_embeddings:
            raise UsageError(
                f"The call needs {cap} steps (`{self.steps_name}`), but the learned step table has "
                f"{table.num_embeddings}. Only a sinusoidal `step_embedding`, or none, runs deeper than it was built."
            )
        return cap

    def _run(self, embeddings: Tensor, types: Tensor | None, metadata: AttentionMetadata, **asked: Any) -> Arguments:
        """The fields of the output. What is `asked` goes on to `new_pass`."""
        config = self.config
        if self.embed_types is not None:
            types = embeddings.new_zeros(1, dtype=torch.int64) if types is None else types
            embeddings = embeddings + self.embed_types(types)
        if asked.get("halting_threshold") is not None:
            check_call_threshold(config, asked["halting_threshold"])
        if (earlier := asked.get("initial_step")) is not None:
            check_initial_step(config, earlier, embeddings.shape[0])
        recorder = Recorder(config, asked, asked.get("has_labels", False))
        if "attention" not in asked:
            asked["attention"] = attention_function(config._attn_implementation, embeddings.is_cpu, recorder.attentions)
        run_loop = loop_in_graph if torch.compiler.is_compiling() else None
        if is_sharded(self.recurrence) or (config.num_blocks > 1 and shards_gradients(self.recurrence)):
            asked |= sharded_pass(self.recurrence, asked["cap"], embeddings.device)
        fields = self.recurrence(embeddings, metadata, run_loop, recorder=recorder, **asked)
        return fields | {"metadata": metadata}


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
        num_encoder_steps: int | None = None,
        halting_threshold: float | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **asked: Any,  # Not `kwargs`, or `generate` would send all of its own.
    ) -> StackOutput:
        given, unread = self._given(input_ids, inputs_embeds, token_type_ids)
        batch, length = given.shape[:2]
        padding = inspect_inputs(MaskValues("attention_mask", attention_mask, length, (batch, length)), *unread)
        embeddings = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds

        metadata = AttentionMetadata.counted(padding, length, length, 0, embeddings.device)
        if position_ids is not None:
            metadata = metadata.at(check_positions("position_ids", position_ids, batch, length).expand(batch, -1))
        if (separator := self.config.position_restart_token_id) is not None:
            if input_ids is None:
                raise UsageError("With `position_restart_token_id` the encoder needs `input_ids`, to find that token.")
            metadata = metadata.restarted(input_ids == separator)

        if self.recurrence.halting.sets_depth:
            if num_encoder_steps is not None:
                halting = self.config.halting
                raise UsageError(f"`num_encoder_steps` cannot be set with `halting={halting!r}`: the input decides.")
            packed = metadata.segment_ids is not None and can_read(metadata.segment_ids)
            num_encoder_steps = (
                int(metadata.segment_lengths().max()) if packed else max(*(padding.lengths or [length]), 1)
            )
        asked |= {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
        cap = self._cap(num_encoder_steps, asked.get("extra_steps", 0))
        fields = self._run(embeddings, token_type_ids, metadata, cap=cap, halting_threshold=halting_threshold, **asked)
        if self.config.is_encoder_decoder:
            fields["segment_ids"] = metadata.segment_ids
            if hasattr(self.recurrence.coordinates.positions, "source_bias"):
                fields["positions"] = metadata.positions.expand(batch, -1)
        return new_output(StackOutput, fields)


class Decoder(Stack):
    steps_name = "num_decoder_steps"

    def __init__(self, config: UniversalTransformerConfig) -> None:
        if config.part("halting").sets_depth and not config.is_encoder_decoder:
            raise UsageError(f"`halting={config.halting!r}` is a rule for the encoder, and this model has none.")
        if config.position_restart_token_id is not None and not config.is_encoder_decoder:
            raise UsageError("`position_restart_token_id` is a setting of the encoder, and this model has none.")
        super().__init__(config, causal=True)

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
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        encoder_positions: Tensor | None = None,
        encoder_segment_ids: Tensor | None = None,
        embed: Callable[[Any], Tensor] | None = None,
        num_decoder_steps: int | None = None,
        **asked: Any,
    ) -> StackOutput:
        """A seq2seq model lends its encoder's table as `embed`."""
        config, source = self.config, encoder_hidden_states
        if self.prefix and (source is None or (inputs_embeds is None and embed is None)):
            raise UsageError("Called alone, this decoder needs `inputs_embeds` and `encoder_hidden_states`.")
        given, unread = self._given(input_ids, inputs_embeds, token_type_ids)
        batch, length = given.shape[:2]
        cap, cache = self._cap(num_decoder_steps, asked.get("extra_steps", 0)), self._cache_to_use(cache, use_cache)
        first = None if cache is None else open_cache(cache, config, cap, given.device)

        metadata = describe_target(f"{self.prefix}attention_mask", attention_mask, given, first, unread)
        if position_ids is not None or (first is not None and SHIFTS in first.channels):
            if position_ids is not None:
                check_positions(f"{self.prefix}position_ids", position_ids, batch, length)
            metadata = metadata.at(all_positions(metadata, position_ids, first, batch))
        else:
            encoder_segment_ids = None  # With no documents of its own, it reads the whole source.
        if source is not None:
            check_grid("encoder_outputs", source, config.hidden_size)
            if source.shape[0] != batch:
                raise UsageError(f"The encoder's input has {len(source)} rows, but the decoder's has {batch}.")
            seen = describe_source(source, encoder_attention_mask, encoder_positions, encoder_segment_ids, cache)
            asked["source"] = source[:: seen.copies] if seen.copies > 1 else source, seen

        embeddings = (embed or self.embed_tokens)(input_ids) if inputs_embeds is None else inputs_embeds
        fields = self._run(embeddings, token_type_ids, metadata, cap=cap, cache=cache, **asked)
        return new_output(StackOutput, fields | {CACHE: cache})

    def _cache_to_use(self, cache: Cache | None, use_cache: bool | None) -> Cache | None:
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training and not is_exporting()
        if self.training and torch.is_grad_enabled() and self.recurrence.layers[0].gradient_checkpointing:
            if cache is not None or use_cache:
                logger.warning_once("Activation checkpointing cannot write to a cache, so none is used.")
            if cache is not None and cache.get_seq_length():
                raise UsageError("A filled `cache` cannot be continued while training with activation checkpointing.")
            return None
        return new_cache(self.config.is_encoder_decoder) if cache is None and use_cache else cache


def _idle_pooler(config: UniversalTransformerConfig) -> nn.Module | None:
    """Carries a pretrained pooler for a later classifier. As buffers, since DDP would wait for a weight's gradient."""
    if not config.keep_pooler:
        return None
    pooler = nn.Module()
    pooler.register_buffer("weight", torch.eye(config.hidden_size))
    pooler.register_buffer("bias", torch.zeros(config.hidden_size))
    return pooler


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


class _ModelWithHead(UniversalTransformerPreTrainedModel):
    """Runs the base model, reads its output with the head, at every step if need be, and adds up the loss.

    By default a head has a large vocabulary and a label for each token.
    """

    pools_rows = False

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.model = UniversalTransformerModel(self.config, owner=self)

    def logits_of(self, states: Tensor, tokens: Tokens) -> Tensor:
        """(count, width) -> (count, classes). A halting rule may ask for these at any step."""
        raise NotImplementedError

    def _targets(self, labels: Tensor, is_token: Tensor) -> Tensor:
        """The labels as (batch, any number), with `IGNORED` for those that do not count."""
        check_shape("labels", labels, *is_token.shape)
        return labels.to(is_token.device).masked_fill(~is_token, IGNORED)

    def _score(self, states: Tensor, tokens: Tokens, targets: Tensor | None, smoothing: float) -> tuple[Tensor, Any]:
        """The logits, and the loss of each target."""
        limit = math.inf if is_sharded(self) else MAX_LOGITS[self.training] / self.config.vocab_size
        return token_logits_and_losses(self.logits_of, states, tokens, targets, smoothing, limit)

    def _run(self, kind: type, labels: Tensor | None, logits_to_keep: int | Tensor = 0, **inputs: Any) -> Any:
        """The head's output, of this `kind`."""
        config, seq2seq = self.config, self.config.is_encoder_decoder
        if config is not self.model.config:
            check_same_config(config, self.model.config)
        smoothing = inputs.pop("label_smoothing", config.label_smoothing)
        shows_steps = inputs.get("output_steps")
        shows_steps = getattr(config, "output_steps", False) if shows_steps is None else shows_steps
        with cpu_kernels(self):
            base = self.model(**inputs, head=self.logits_of, has_labels=labels is not None, return_dict=True)
            states, metadata = base.last_hidden_state, getattr(base, "metadata", None)
            if self.pools_rows and metadata and metadata.segment_ids is not None and can_read(states):
                raise UsageError("This head gives one answer for a row, so its `position_ids` must not restart.")
            is_token = (base.decoder_ponder_steps if seq2seq else base.ponder_steps).to(states.device) > 0
            targets = None if labels is None else self._targets(labels, is_token)
            padded = inputs.get("decoder_attention_mask" if seq2seq else "attention_mask") is not None
            tokens = lay_out(states, is_token if padded else None, metadata and metadata.padding.lengths)
            steps = [states]
            stepwise = targets is not None and (config.loss_at_every_step or base.loss_weights is not None)
            if shows_steps or stepwise:  # Once all tokens have halted, further steps hold the last one's very tensor.
                steps = [*base.step_states[:-1], states]
            if targets is None and (isinstance(logits_to_keep, Tensor) or 0 < logits_to_keep < states.shape[1]):
                steps = [slice_logits_to_keep(each, logits_to_keep) for each in steps]
                tokens = Tokens(*steps[0].shape[:2])

            fields = {name: value for name, value in base.items() if name not in _ONLY_WITHOUT_HEAD}
            fields["logits"], losses = self._score(steps[-1], tokens, targets, smoothing)
            step_logits, step_losses, last = [], [], (fields["logits"], losses)
            for each in steps:
                logits, step_loss = last if each is steps[-1] else self._score(each, tokens, targets, smoothing)
                step_losses.append(step_loss)
                if shows_steps:
                    step_logits.append(logits)
        fields |= {"step_logits": tuple(step_logits) or None, "ponder_loss": base.ponder_loss}
        if targets is not None:
            losses = self._over_steps(torch.stack(step_losses, -1), base.loss_weights, is_token) if stepwise else losses
            labelled, items = targets != IGNORED, inputs.get("num_items_in_batch")
            if items is not None and labels is not None and padded and config.is_decoder:
                # That count includes the labels that follow padding on the left, which no token predicts.
                items = items * labelled.sum().clamp(min=1) / (labels != IGNORED).sum().clamp(min=1)
            costs = base.ponder_cost[:, None] if self.pools_rows or base.label_cost is None else base.label_cost
            weight = config.ponder_weight * (self.model.ponder_share if self.training else 1)
            fields["loss"], fields["ponder_loss"] = total_loss(losses, labelled, costs, weight, items)
        return new_output(kind, fields, self.training or targets is not None)

    def _over_steps(self, losses: Tensor, weights: Tensor | None, is_token: Tensor) -> Tensor:
        """(batch, labels, steps) -> (batch, labels), by the halting rule's weights if it gives any."""
        if weights is None:
            return losses.mean(-1)
        if self.pools_rows:
            weights = weights.sum(1, keepdim=True) / is_token.sum(1).clamp(min=1)[:, None, None]
        return (losses * weights.to(losses.device)).sum(-1)


_ONLY_WITHOUT_HEAD = (
    "last_hidden_state",
    "ponder_cost",
    "step_states",
    "loss_weights",
    "label_cost",
    "router_logits",
)


class _LanguageModel(_ModelWithHead):
    def __init__(self, config: UniversalTransformerConfig) -> None:
        if config.tie_word_embeddings and config.embedding_size not in (None, config.hidden_size):
            raise UsageError("With an `embedding_size` of its own, this head needs `tie_word_embeddings=False`.")
        super().__init__(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def logits_of(self, states: Tensor, tokens: Tokens) -> Tensor:
        return self.lm_head(states)


class UniversalTransformerForSeq2SeqLM(_LanguageModel, UniversalTransformerGenerationMixin):
    """Encoder and decoder with a language-model head, for translation and other text-to-text tasks."""

    stacks = ("encoder", "decoder")
    _tied_weights_keys = {"lm_head.weight": "model.encoder.embed_tokens.weight"}

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        return shift_right(self.config, labels)

    @can_return_tuple
    @warns_of_old_cache_name
    @head_for_trainers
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
        initial_state: Tensor | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> Seq2SeqLMOutput:
        cache = past_key_values if cache is None else cache
        no_target = decoder_input_ids is None and decoder_inputs_embeds is None
        if labels is not None:
            check_grid("labels", labels)
            inspect_inputs(Ids("labels", labels, "vocab_size", self.config.vocab_size, ignored=True))
            if no_target:
                decoder_input_ids = shift_right(self.config, labels, decoder_position_ids)
            else:
                given: Any = decoder_inputs_embeds if decoder_input_ids is None else decoder_input_ids
                check_shape("labels", labels, *given.shape[:2])
            decoder_attention_mask = _mask_for_labels(decoder_attention_mask, labels, cached=cache is not None)
        elif no_target and (self.training or "num_items_in_batch" in kwargs):
            raise UsageError(
                "A loss needs `labels` or `decoder_input_ids`. Where Trainer keeps the labels from the model, "
                "`DataCollatorForSeq2Seq(tokenizer, model=model)` makes the decoder's input."
            )
        return self._run(
            Seq2SeqLMOutput,
            labels,
            input_ids=input_ids,
            attention_mask=attention_mask,
            decoder_input_ids=decoder_input_ids,
            decoder_attention_mask=decoder_attention_mask,
            encoder_outputs=encoder_outputs,
            cache=cache,
            inputs_embeds=inputs_embeds,
            decoder_inputs_embeds=decoder_inputs_embeds,
            use_cache=use_cache if labels is None else bool(use_cache),
            num_encoder_steps=num_encoder_steps,
            num_decoder_steps=num_decoder_steps,
            halting_threshold=halting_threshold,
            position_ids=position_ids,
            decoder_position_ids=decoder_position_ids,
            initial_state=initial_state,
            **kwargs,
        )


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
    @warns_of_old_cache_name
    @head_for_trainers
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
        initial_state: Tensor | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutput:
        targets = kwargs.pop("shift_labels", None)  # In the signature, Trainer would expect it in every batch.
        if targets is None and labels is not None:
            check_grid("labels", labels)
            targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)  # Each position predicts the next label.
        if targets is not None:
            inspect_inputs(Ids("labels", targets, "vocab_size", self.config.vocab_size, ignored=True))
        return self._run(
            CausalLMOutput,
            targets,
            logits_to_keep,
            input_ids=input_ids,
            attention_mask=attention_mask,
            cache=past_key_values if cache is None else cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache if targets is None else bool(use_cache),
            num_decoder_steps=num_decoder_steps,
            halting_threshold=halting_threshold,
            position_ids=position_ids,
            initial_state=initial_state,
            **kwargs,
        )


class _EncoderWithHead(_ModelWithHead):
    stacks = ("encoder",)

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.pooler: Any = _idle_pooler(self.config)
        self.drop = Dropout(self.config, "classifier_dropout")

    def _refuse_rule_that_reads(self, what: str) -> None:
        if self.config.part("halting").reads_head:
            raise UsageError(f"`halting={self.config.halting!r}` needs one choice among classes, unlike {what}.")

    @can_return_tuple
    @head_for_trainers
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
        initial_state: Tensor | None = None,
        **kwargs: Any,
    ) -> ClassifierOutput:
        return self._run(
            ClassifierOutput,
            labels,
            input_ids=input_ids,
            attention_mask=attention_mask,
            inputs_embeds=inputs_embeds,
            num_encoder_steps=num_encoder_steps,
            halting_threshold=halting_threshold,
            position_ids=position_ids,
            token_type_ids=token_type_ids,
            initial_state=initial_state,
            **kwargs,
        )


class UniversalTransformerForMaskedLM(_EncoderWithHead):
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
        return self.lm_head(self.transform(states))

    def _targets(self, labels: Tensor, is_token: Tensor) -> Tensor:
        inspect_inputs(Ids("labels", labels, "vocab_size", self.config.vocab_size, ignored=True))
        return super()._targets(labels, is_token)


class UniversalTransformerForTokenClassification(_EncoderWithHead):
    """A class for each token, from the encoder's output."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def logits_of(self, states: Tensor, tokens: Tokens) -> Tensor:
        return self.classifier(self.drop(states))

    def _run(self, kind: type, labels: Tensor | None, logits_to_keep: int | Tensor = 0, **inputs: Any) -> Any:
        fields = vars(self.config)
        if "grid_shape" in fields and fields.get("finetuning_task") == "symbols" and inputs["position_ids"] is None:
            check_filled(self.config, inputs["input_ids"], inputs["attention_mask"])
        return super()._run(kind, labels, **inputs)

    def _targets(self, labels: Tensor, is_token: Tensor) -> Tensor:
        inspect_inputs(Ids("labels", labels, "num_labels", self.config.num_labels, ignored=True))
        return super()._targets(labels, is_token)

    def _score(self, states: Tensor, tokens: Tokens, targets: Tensor | None, smoothing: float) -> tuple[Tensor, Any]:
        logits = self.logits_of(states, tokens)
        return logits, None if targets is None else cross_entropy(logits, targets, smoothing)


class UniversalTransformerForSequenceClassification(_EncoderWithHead):
    """Classification or regression from the mean of a row's tokens, or from its first as in BERT."""

    pools_rows = True

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        if config.pooling == "first":
            self.pooler = nn.Linear(config.hidden_size, config.hidden_size)
            self.pooler_act = ACT2FN[config.pooler_act]
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self._check_problem()
        self.post_init()

    def _check_problem(self) -> None:
        if self.config.num_labels == 1 or self.config.problem_type not in (None, SINGLE_LABEL):
            self._refuse_rule_that_reads("regression and multi-label classification")

    def _row_logits(self, states: Tensor, tokens: Tokens) -> Tensor:
        """States are zero at padding."""
        is_token = tokens.padding_mask(states.device)
        if self.config.pooling == "mean":
            return self.classifier(self.drop((states / is_token.sum(1).clamp(min=1)[:, None, None]).sum(1)))
        first = is_token.int().argmax(1)[:, None, None].expand(-1, 1, states.shape[2])
        return self.classifier(self.drop(self.pooler_act(self.pooler(states.gather(1, first)[:, 0]))))

    def logits_of(self, states: Tensor, tokens: Tokens) -> Tensor:
        """Each token gets its row's, so a row halts as a whole."""
        return tokens.pack(self._row_logits(tokens.unpack(states), tokens)[:, None].expand(-1, tokens.length, -1))

    def _targets(self, labels: Tensor, is_token: Tensor) -> Tensor:
        targets = row_labels(self.config, labels, is_token.shape[0])
        self._check_problem()
        return targets

    def _score(self, states: Tensor, tokens: Tokens, targets: Tensor | None, smoothing: float) -> tuple[Tensor, Any]:
        logits = self._row_logits(states, tokens)
        return logits, None if targets is None else row_losses(self.config.problem_type, logits, targets, smoothing)


class UniversalTransformerForQuestionAnswering(_EncoderWithHead):
    """Marks the start and the end of an answer among the encoder's tokens."""

    pools_rows = True

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self._refuse_rule_that_reads("question answering")
        self.qa_outputs = nn.Linear(config.hidden_size, 2)
        self.post_init()

    def logits_of(self, states: Tensor, tokens: Tokens) -> Tensor:
        return self.qa_outputs(states)

    def _targets(self, labels: Tensor, is_token: Tensor) -> Tensor:
        """An answer that truncation has cut off is left out."""
        ends, length = labels.to(is_token.device).long(), is_token.shape[1]
        check_shape("start_positions", ends[:, 0], is_token.shape[0])
        return ends.masked_fill(
            ~((ends >= 0) & (ends < length) & is_token.gather(1, ends.clamp(0, length - 1))), IGNORED
        )

    def _score(self, states: Tensor, tokens: Tokens, targets: Tensor | None, smoothing: float) -> tuple[Tensor, Any]:
        padding = ~tokens.padding_mask(states.device)[..., None]  # It is never the answer.
        logits = self.logits_of(states, tokens).masked_fill(padding, -1e4)
        return logits, None if targets is None else cross_entropy(logits.transpose(1, 2), targets, 0.0)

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
        ends = None
        if start_positions is not None and end_positions is not None:
            if self.config.label_smoothing:
                raise UsageError("`label_smoothing` must be 0 for question answering.")
            ends = torch.stack((start_positions.flatten(), end_positions.flatten()), dim=1)
        elif start_positions is not None or end_positions is not None:
            raise UsageError("Pass both `start_positions` and `end_positions`, or neither.")
        kwargs |= {"input_ids": input_ids, "attention_mask": attention_mask, "inputs_embeds": inputs_embeds}
        output = self._run(ClassifierOutput, ends, position_ids=position_ids, token_type_ids=token_type_ids, **kwargs)
        fields = {**output, "ponder_loss": output.ponder_loss}
        fields["start_logits"], fields["end_logits"] = (each.contiguous() for each in fields.pop("logits").unbind(-1))
        return new_output(AnswerOutput, fields, "ponder_loss" in output)


register_pipeline()
register_with_trainers()
