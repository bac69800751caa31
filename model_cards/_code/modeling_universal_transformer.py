# Part of transformers-ut (Apache-2.0), joined from its sources. The loop is `Recurrence.loop`; the heads come last.

from .configuration_universal_transformer import CALL_SETTINGS, PARTS, UniversalTransformerConfig, check_count, check_steps, check_threshold

import warnings
import torch.nn.functional as F
import torch.distributed as dist
import torch
import sys
import re
import os
import math
import inspect
import copy
import ast
from typing import NamedTuple
from typing import Any, NoReturn
from typing import Any, NamedTuple
from typing import Any
from types import FrameType
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils import can_return_tuple, logging
from transformers.utils import ModelOutput, can_return_tuple
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.cache_utils import Cache, StaticCache
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache, StaticCache, StaticLayer
from transformers.cache_utils import Cache
from transformers.activations import ACT2FN
from transformers import modeling_outputs, modeling_utils, pipelines
from transformers import modeling_outputs as stock
from transformers import initialization as init
from transformers import PreTrainedModel
from transformers import LogitsProcessorList, StoppingCriteria, StoppingCriteriaList
from transformers import GenerationConfig, GenerationMixin, StoppingCriteriaList
from transformers import GenerationConfig
from transformers import AutoModelForSeq2SeqLM, GenerationConfig, Pipeline, pipelines
from torch.utils.checkpoint import checkpoint
from torch import nn
from torch import Tensor, nn
from torch import Tensor
from pathlib import Path
from inspect import signature
from functools import partial
from functools import lru_cache
from functools import cache
from dataclasses import fields
from dataclasses import dataclass
from contextvars import ContextVar
from contextlib import contextmanager
from collections.abc import Sequence
from collections.abc import Callable, Sequence
from collections.abc import Callable, Iterator
from collections.abc import Callable


# ============================================ compat.py =============================================
# All that differs between the releases of Transformers and torch that we support.


# Transformers 5.24.1 renamed `past_key_values`. Our arguments and outputs answer to both names on every release.
CACHE = "cache" if "cache" in modeling_outputs.BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"


def either_cache_name(forward: Callable[..., Any]) -> Any:
    # From the release that it names on, the decorator renames without a warning.
    renaming = deprecate_kwarg("past_key_values", "5.40.0" if CACHE == "cache" else "5.0.0", new_name="cache")(forward)
    if CACHE != "cache":  # `generate` looks for the name in the signature.
        *named, further = signature(forward).parameters.values()
        old = further.replace(name=CACHE, kind=further.KEYWORD_ONLY, default=None)
        renaming.__signature__ = signature(forward).replace(parameters=[*named, old, further])
    return renaming


class HasCache:
    if CACHE != "cache":
        cache = property(lambda self: self.past_key_values)


def generation_arguments(pipeline: Any, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a pipeline passes to `generate`, and all the settings that result."""
    if hasattr(pipeline, "_prepare_generate_kwargs"):
        arguments = pipeline._prepare_generate_kwargs(given)
        return arguments, pipeline._get_set_generation_params(arguments)
    arguments = {"generation_config": pipeline.generation_config, **given}
    return arguments, {
        **pipeline.generation_config.to_diff_dict(),
        **arguments["generation_config"].to_diff_dict(),
        **given,
    }


def _keep_last(states: Tensor, kept: int | Tensor) -> Tensor:
    return states[:, -kept:] if isinstance(kept, int) else states[:, kept]


slice_logits_to_keep = getattr(modeling_utils, "slice_logits_to_keep", _keep_last)
REMOVED_TASKS: dict[str, Any] = getattr(pipelines, "REMOVED_TASKS", {})


def outside_graphs(reason: str) -> Callable[..., Any]:
    explains = "reason" in signature(torch.compiler.disable).parameters
    return partial(torch.compiler.disable, reason=reason) if explains else torch.compiler.disable


# Without the first, the oneDNN kernel stays off. Without the second, a graph has none of the CPU's shortcuts.
cpu_capabilities: Callable[[], Any] = getattr(torch.cpu, "get_capabilities", dict)
is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)


# ============================================= call.py ==============================================
# The settings of one call, made once by whichever `forward` the caller reached.


class Call(NamedTuple):
    num_encoder_steps: int | None = None  # None is the config's.
    num_decoder_steps: int | None = None
    threshold: float | None = None
    attentions: bool = False  # `output_attentions`
    hidden_states: bool = False  # `output_hidden_states`
    steps: bool = False  # `output_steps`
    extra_steps: int = 0  # drawn by `max_extra_steps`
    # What a head adds:
    head: Callable[[Tensor, Any], Tensor] | None = None  # from the running tokens' normed states to their logits
    scored: bool = False  # Whether it has labels.
    by_row: int = 0  # How many labels it takes for each row, or 0 if it takes one for each token.

    @classmethod
    def of(
        cls,
        config: UniversalTransformerConfig,
        kwargs: dict[str, Any],
        num_encoder_steps: int | None = None,
        num_decoder_steps: int | None = None,
        halting_threshold: float | None = None,
    ) -> "Call":
        """Takes the output switches out of `kwargs`."""
        if num_encoder_steps is not None:
            check_steps("num_encoder_steps", num_encoder_steps)
        if num_decoder_steps is not None:
            check_steps("num_decoder_steps", num_decoder_steps)
        if halting_threshold is not None:
            check_threshold(halting_threshold)
            if not (config.learns_to_halt or torch.compiler.is_compiling()):
                warnings.warn(f"`halting_threshold` has no effect with `halting={config.halting!r}`.", stacklevel=2)
        attentions, states = kwargs.pop("output_attentions", None), kwargs.pop("output_hidden_states", None)
        return cls(
            num_encoder_steps,
            num_decoder_steps,
            halting_threshold,
            bool(config.output_attentions if attentions is None else attentions),
            bool(config.output_hidden_states if states is None else states),
            bool(kwargs.pop("output_steps", None)),
        )


# ========================================== validation.py ===========================================
# Turns bad input into an error that names the cause, before any work is done.


IGNORED = -100  # The label that Transformers leaves out of a loss.
# Trainer, tokenizers and pipelines send these to every model.
_WITHOUT_EFFECT = ("num_items_in_batch", "special_tokens_mask", "offset_mapping", "length")
# Collators that pack documents send these beside `position_ids`, which say the same.
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def can_read(tensor: Tensor) -> bool:
    """Whether a tensor's values can be looked at, as they cannot while a graph is being captured."""
    return not (torch.compiler.is_compiling() or tensor.is_meta or torch.jit.is_tracing())


class Ids(NamedTuple):
    """Integers that must lie below a limit."""

    name: str
    values: Tensor
    limit_name: str
    limit: int
    ignored: bool = False  # Whether they may also be `IGNORED`.

    def measure(self) -> list[Tensor]:
        if self.values.dtype not in (torch.int64, torch.int32):
            raise ValueError(f"`{self.name}` must hold integer ids, got {self.values.dtype}.")
        ids = self.values.masked_fill(self.values == IGNORED, 0) if self.ignored else self.values
        return [ids.flatten()] if ids.numel() <= 64 else [torch.stack(torch.aminmax(ids))]

    def judge(self, values: list[int]) -> None:
        low, high = min(values), max(values)
        if low < 0 or high >= self.limit:
            wrong = low if low < 0 else high
            raise ValueError(f"`{self.name}` holds the id {wrong}, but `{self.limit_name}` is {self.limit}.")


class Padding(NamedTuple):
    """What an attention mask says."""

    real: Tensor | None = None  # (batch, keys), True at tokens. None if there is no padding.
    lengths: list[int] | None = None  # How many tokens each row has among the new places, if that can be read.
    gaps: bool = False  # Whether padding may stand before a token, and not just on the right.


class Mask(NamedTuple):
    """An attention mask whose last `new` places are this call's."""

    name: str
    values: Tensor
    new: int

    def measure(self) -> list[Tensor]:
        real = self.values.bool()
        flags = ((self.values != real).any(), (real[:, 1:] > real[:, :-1]).any(), real.all())
        return [torch.stack(flags), real[:, -self.new :].sum(1)]

    def judge(self, values: list[int]) -> Padding:
        invalid, gaps, full, *lengths = values
        if invalid:
            low, high = self.values.min().item(), self.values.max().item()
            raise ValueError(f"`{self.name}` must be 1 at tokens and 0 at padding, got values from {low} to {high}.")
        return Padding() if full else Padding(self.values.bool(), lengths, bool(gaps))


class Room(NamedTuple):
    """A static cache, whose count of tokens lies on the device, with the width of the mask that came with it."""

    mask_name: str
    values: Tensor
    new: int
    capacity: int
    mask_width: int

    def measure(self) -> list[Tensor]:
        return [self.values.view(1)]

    def judge(self, values: list[int]) -> None:
        total = values[0] + self.new
        if total > self.capacity:
            raise ValueError(f"The static cache's `max_cache_len` is {self.capacity}, but the call needs {total}.")
        if self.mask_width < total:
            raise ValueError(f"`{self.mask_name}` has {self.mask_width} entries for {total} tokens, cached included.")


def inspect_inputs(*inputs: Ids | Mask | Room | None) -> list[Padding]:
    """Checks the values of all the inputs with one wait for the device, and returns what each mask says."""
    given = [item for item in inputs if item is not None]
    if given and not can_read(given[0].values):
        unread = [item if isinstance(item, Mask) else None for item in inputs]
        return [Padding() if mask is None else Padding(mask.values.bool(), None, True) for mask in unread]
    measures = [[] if item is None else item.measure() for item in inputs]
    flat = [measure.to(given[0].values.device) for group in measures for measure in group]
    values = (flat[0] if len(flat) == 1 else torch.cat(flat)).tolist() if flat else []
    results, start = [], 0
    for item, group in zip(inputs, measures, strict=True):
        end = start + sum(measure.shape[0] for measure in group)
        results.append((None if item is None else item.judge(values[start:end])) or Padding())
        start = end
    return results


def check_grid(name: str, tensor: Tensor, *features: int) -> None:
    """Requires the shape (batch, length, *features), and that it is not empty."""
    if tensor.dim() != 2 + len(features) or tensor.shape[2:] != features or 0 in tensor.shape:
        wanted = ", ".join(map(str, ("batch", "length", *features)))
        raise ValueError(f"`{name}` must have the shape ({wanted}) and not be empty, got {tuple(tensor.shape)}.")


def check_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"`{name}` must have the shape {shape}, got {tuple(tensor.shape)}.")


def check_positions(name: str, positions: Tensor, batch: int, length: int) -> Tensor:
    if (kind := getattr(positions, "dtype", type(positions))) not in (torch.int64, torch.int32):
        raise ValueError(f"`{name}` must be a tensor of integers, got {kind}.")
    if positions.shape != (1, length):
        check_shape(name, positions, batch, length)
    return positions


def mask_of(name: str, mask: Tensor | None, batch: int, past: int, length: int) -> Mask | None:
    if mask is None:
        return None
    if mask.shape != (batch, past + length):
        raise ValueError(
            f"`{name}` must have the shape {(batch, past + length)}, an entry for each token, cached ones included; "
            f"got {tuple(mask.shape)}."
        )
    return Mask(name, mask, length)


def refuse_unknown(kwargs: dict[str, Any], position_ids: Tensor | None) -> None:
    """Refuses a further keyword that would be dropped to any effect."""
    for name, value in kwargs.items():
        if value is None or name in _WITHOUT_EFFECT or (name in _BOUNDARIES and position_ids is not None):
            continue
        advice = " It tells documents apart by `position_ids`." if name in _BOUNDARIES else ""
        raise TypeError(f"The Universal Transformer takes no argument `{name}`.{advice}")


# =========================================== trainers.py ============================================
# What the model learns from a Trainer that is running it, which tells a model nothing but a count of labels.


class Update(NamedTuple):
    """The update that a pass belongs to."""

    trainer: Any
    items: Tensor | int | None  # The labels of all its batches, on all processes.
    batches: list[Any]

    @classmethod
    def running(cls) -> "Update | None":
        """Found among the callers, because subclasses such as TRL's keep the count from the model too."""
        frame: FrameType | None = sys._getframe()
        found = None
        while frame is not None:
            names = frame.f_code.co_varnames
            if found is None and frame.f_code.co_name == "training_step" and "num_items_in_batch" in names:
                if hasattr(trainer := frame.f_locals.get("self"), "current_gradient_accumulation_steps"):
                    found = cls(trainer, frame.f_locals["num_items_in_batch"], [])
            elif found is not None and "batch_samples" in names:
                return found._replace(batches=frame.f_locals["batch_samples"])
            frame = frame.f_back
        return found

    @property
    def _counts_all_processes(self) -> bool:
        return self.trainer.args.average_tokens_across_devices and self.trainer.accelerator.num_processes > 1

    def factor(self, count: Tensor) -> Tensor:
        """By how much the backward pass multiplies a sum over this batch's `count` labels."""
        trainer, accelerator = self.trainer, self.trainer.accelerator
        if trainer.is_deepspeed_enabled and trainer.args.fp16:
            raise ValueError(
                "DeepSpeed hides its loss scale, which the ponder cost needs when the model does not compute the loss. "
                "Train in `bf16`, or set `ponder_weight=0` and add your multiple of `outputs.ponder_loss`."
            )
        if self.items is None or getattr(trainer, "loss_is_scaled_for_ga", None) is False:
            factor = 1 / (count.clamp(min=1) * trainer.current_gradient_accumulation_steps)
        else:
            items = torch.as_tensor(self.items, device=count.device).clamp(min=1)
            factor = (accelerator.num_processes if self._counts_all_processes else 1) / items
        factor = factor / accelerator.gradient_accumulation_steps
        return factor if accelerator.scaler is None else accelerator.scaler.scale(factor)

    def after_padding(self, device: torch.device) -> Tensor:
        """How many of the `items` of a causal model follow padding, so that no token predicts them."""
        count = torch.zeros((), dtype=torch.int64, device=device)
        for batch in self.batches:
            if (mask := batch.get("attention_mask")) is not None and mask.shape == batch["labels"].shape:
                given = batch["shift_labels"][:, :-1] if "shift_labels" in batch else batch["labels"][:, 1:]
                count += ((given != IGNORED) & (mask[:, :-1] == 0)).sum().to(device)
        return self.trainer.accelerator.reduce(count, "sum") if self._counts_all_processes else count


# ============================================ losses.py =============================================
# The loss that every head shares: the labels' loss plus the ponder cost, both divided by the number of labels.


SINGLE_LABEL = "single_label_classification"


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)


def check_labels(labels: Tensor, classes_name: str, classes: int) -> None:
    inspect_inputs(Ids("labels", labels, classes_name, classes, ignored=True))


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The loss of each label, and 0 where it is ignored."""
    logits = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    flat = labels.flatten().to(logits.device, torch.int64)
    losses = F.cross_entropy(logits, flat, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing)
    return losses.view(labels.shape)


def row_labels(config: UniversalTransformerConfig, labels: Tensor, batch: int) -> Tensor:
    """A sequence classifier's labels as (batch, 1 or classes). The first ones decide an unset `problem_type`."""
    if config.problem_type is None:
        single = not labels.is_floating_point() and labels.numel() == batch
        kind = SINGLE_LABEL if single else "multi_label_classification"
        config.problem_type = "regression" if config.num_labels == 1 else kind
    labels = labels[:, None] if labels.dim() == 1 else labels
    check_shape("labels", labels, batch, 1 if config.problem_type == SINGLE_LABEL else config.num_labels)
    if config.problem_type == SINGLE_LABEL:
        check_labels(labels, "num_labels", config.num_labels)
    return labels


def row_losses(config: UniversalTransformerConfig, logits: Tensor, labels: Tensor) -> Tensor:
    if config.problem_type == SINGLE_LABEL:
        return cross_entropy(logits, labels, config.label_smoothing)
    measure = F.mse_loss if config.problem_type == "regression" else F.binary_cross_entropy_with_logits
    labels = labels.to(logits.device)
    return measure(logits.float(), labels.float(), reduction="none") * (labels != IGNORED)  # As Trainer counts them.


def predicted_items(items: Tensor | int, counts: Tensor, given: Tensor) -> Tensor:
    """Trainer's count of a causal model's labels, less those that follow padding. `given` is this batch's share."""
    items = torch.as_tensor(items, device=counts.device)
    update = None if torch.compiler.is_compiling() else Update.running()
    if update is None or not update.batches:
        return items * counts.sum() / given.clamp(min=1) + items * (given == 0)
    return items - update.after_padding(counts.device)


def cost_by_labels(body: Any, labelled: Tensor | None) -> Tensor:
    """Each row's ponder cost. A document in a packed row counts once for each label, as in a row of its own."""
    if labelled is None or (excess := body.get("document_excess")) is None:
        return body.ponder_cost
    labelled = labelled.to(excess.device)
    return body.ponder_cost + (excess * labelled).sum(1) / labelled.sum(1).clamp(min=1)


def total_loss(
    summed: Tensor, counts: Tensor, cost: Tensor, ponder_weight: float, items: Tensor | int | None
) -> tuple[Tensor, Tensor]:
    """`loss` and `ponder_loss`, from the labels' summed loss and each row's ponder cost and number of labels.

    Trainer counts only labels across accumulated batches and processes. Weighting each row's cost by its labels lets
    that one count scale both terms, so a batch gives the same update however it is split.
    """
    cost, counts = cost.to(summed.device), counts.to(summed.device)
    summed_cost, count = (cost * counts).sum(), counts.sum()
    items = count if items is None else torch.as_tensor(items, device=summed.device)
    loss = (summed + ponder_weight * summed_cost) / torch.where(items > 0, items, 1)
    return loss, summed_cost / torch.where(count > 0, count, 1)


# ============================================ outputs.py ============================================
# Transformers' output classes, with the ponder fields added at the end so that tuples keep their usual order.
#
# `ponder_steps` is (batch, length) and 0 at padding. `ponder_cost` is each row's mean of N + R, summed over the stacks.
# `ponder_loss` is the weighted mean of the rows' costs, before `ponder_weight`.


def with_ponder_loss(output: Any, ponder_loss: Tensor | None, listed: bool) -> Any:
    """Sets `ponder_loss`, as an attribute only unless `listed`: pipelines split every listed field by row."""
    (setattr if listed else object.__setattr__)(output, "ponder_loss", ponder_loss)
    return output


def with_lengths(output: Any, lengths: list[int] | None) -> Any:
    """Notes how many tokens each row has, which saves a head from waiting for the device to count them."""
    object.__setattr__(output, "row_lengths", lengths)
    return output


class _Sparse:
    """Transformers lists all fields on each assignment, which slows decoding. Most of ours are None."""

    def __setattr__(self, name: str, value: Any) -> None:
        if value is None and name in type(self).__dataclass_fields__:  # type: ignore[attr-defined]
            object.__setattr__(self, name, None)
        else:
            super().__setattr__(name, value)


@dataclass
class StackOutput(_Sparse, stock.BaseModelOutputWithPastAndCrossAttentions, HasCache):
    ponder_steps: Tensor | None = None
    ponder_cost: Tensor | None = None
    ponder_loss: Tensor | None = None  # None from a bare encoder: beam search repeats every field along the batch.
    step_states: tuple[Tensor, ...] | None = None
    halting_weights: Tensor | None = None
    loss_weights: Tensor | None = None
    token_costs: Tensor | None = None  # from a decoder that reads a source, in training
    document_excess: Tensor | None = None  # In packed rows: the mean cost of a token's document, less its row's.
    # What a decoder needs to know of its source, where the attention mask does not tell it:
    positions: Tensor | None = None
    documents: Tensor | None = None


@dataclass
class Seq2SeqModelOutput(_Sparse, stock.Seq2SeqModelOutput, HasCache):
    encoder_ponder_steps: Tensor | None = None
    decoder_ponder_steps: Tensor | None = None
    ponder_cost: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_states: tuple[Tensor, ...] | None = None
    encoder_halting_weights: Tensor | None = None
    decoder_halting_weights: Tensor | None = None
    loss_weights: Tensor | None = None


@dataclass
class Seq2SeqLMOutput(_Sparse, stock.Seq2SeqLMOutput, HasCache):
    encoder_ponder_steps: Tensor | None = None
    decoder_ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_logits: tuple[Tensor, ...] | None = None
    encoder_halting_weights: Tensor | None = None
    decoder_halting_weights: Tensor | None = None


@dataclass
class CausalLMOutput(_Sparse, stock.CausalLMOutputWithPast, HasCache):
    ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_logits: tuple[Tensor, ...] | None = None
    halting_weights: Tensor | None = None


@dataclass
class ClassifierOutput(stock.SequenceClassifierOutput):
    ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_logits: tuple[Tensor, ...] | None = None
    halting_weights: Tensor | None = None


@dataclass
class AnswerOutput(stock.QuestionAnsweringModelOutput):
    ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_logits: tuple[Tensor, ...] | None = None  # Each is (batch, length, 2): the start's, then the end's.
    halting_weights: Tensor | None = None


# ========================================== model_card.py ===========================================
# Names a converted model's source and licence on its card, which a push would otherwise leave blank.


def fence(text: str, least: int) -> str:
    """More backticks than the text has in a row, so that nothing in it becomes Markdown or HTML."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def code_span(text: str) -> str:
    ticks, text = fence(text, 1), " ".join(text.split())
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def credit(config: Any) -> list[str]:
    """For weights that were converted. What any later training data demands is unknown, so no licence is claimed."""
    if not (source := getattr(config, "converted_from", None)):
        return []
    licence = source.get("license_name") or source.get("license") or []
    names = ", ".join(code_span(str(name)) for name in (licence if isinstance(licence, list) else [licence]))
    return [f"Its weights come from {code_span(source['name'])}" + (f", whose licence is {names}." if names else ".")]


def add_credit(card: Path, config: Any) -> None:
    """Unless the card names the source already."""
    if (lines := credit(config)) and card.is_file():
        text = card.read_text(encoding="utf-8")
        if code_span(config.converted_from["name"]) not in text:
            card.write_text(f"{text}\n\n## Source and licence\n\n{lines[0]}\n", encoding="utf-8")


# =========================================== blueprint.py ===========================================
# Keeps a config true to the model that was built from it.


# These shape the modules. All other fields are read at each call, so a change takes effect.
_BUILT_IN = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_size",
    "hidden_act",
    "transition",
    "self_attention",
    "norm_position",
    "norm_type",
    "norm_eps",
    "use_bias",
    "scale_embedding",
    "embedding_size",
    "type_vocab_size",
    "pooling",
    "layers_per_step",
    "num_prelude_layers",
    "num_coda_layers",
    "halting",
    "halting_bias",
    "position_embedding",
    "step_embedding",
    "sinusoid_base",
    "is_encoder_decoder",
    "is_decoder",
)


def require_as_built(name: str, value: Any, built: Any) -> None:
    if value != built:
        raise ValueError(
            f"`config.{name}` is {value!r}, but the model was built with {built!r}. Set it back, or build another "
            f"model, for instance with `from_pretrained(..., {name}={value!r})`."
        )


class Blueprint:
    def __init__(self, config: UniversalTransformerConfig) -> None:
        self.fields = {**{name: getattr(config, name) for name in _BUILT_IN}, **config.part_settings()}
        self.checked = dict(config.__dict__)

    def check(self, config: UniversalTransformerConfig) -> None:
        compiling = torch.compiler.is_compiling()
        if not compiling and config.__dict__ == self.checked:
            return
        for name, built in self.fields.items():
            # Not `getattr`, which Transformers slows down, and a compiled graph's guards would call for each token.
            require_as_built(name, config.__dict__.get(name, built), built)
        if not compiling:
            config.check_fields()
            self.checked = dict(config.__dict__)


# ============================================= cache.py =============================================
# The decoder's memory of earlier tokens, as layers of Transformers' own dynamic and static caches.
#
# A layer's cache has a slot for each step, and in it a channel for each thing that tokens show to each other.


SHIFTS = -1  # The first layer's channel for how far `position_ids` lie from the tokens' count.
_MIN_CAPACITY = 32
MIN_DEPTH = 8


def _check_crop(tokens_to_remove: int) -> None:
    if tokens_to_remove > 0:
        raise ValueError(f"`crop` takes the negative number of tokens to remove, got {tokens_to_remove}.")


class StepCacheLayer(DynamicLayer):
    """Each channel is a buffer of shape (depth, batch, groups, capacity, size) that is written in place.

    It doubles when tokens or steps fill it, so its depth follows the steps taken and not the cap. Below the cap, the
    deepest slot holds every token's frozen values, and stands for all the slots that are not there yet.
    """

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.length = 0
        self.channels: dict[int, Tensor] = {}
        self.writers: Tensor | None = None  # (batch, tokens so far): the row that first wrote what a place holds

    def write(self, step: int, channel: int, new: Tensor) -> Tensor:
        """Puts new tokens, (batch, groups, length, size), in a step's slot, and returns all tokens of that slot."""
        start, end = self.length, self.length + new.shape[2]
        buffer = self.channels.get(channel)
        if buffer is None or buffer.shape[3] < end or buffer.shape[0] <= min(step, self.steps - 1):
            buffer = self.channels[channel] = self._grown(buffer, step, new)
        slot = buffer[step - 1]
        slot.narrow(2, start, end - start).copy_(new)
        if start == 0:
            return new
        # Autograd saves what attention reads, and a later write to the buffer would spoil a view.
        return slot.narrow(2, 0, end).clone() if torch.is_grad_enabled() else slot.narrow(2, 0, end)

    def _grown(self, buffer: Tensor | None, step: int, new: Tensor) -> Tensor:
        batch, groups, length, size = new.shape
        depth, capacity = (0, 0) if buffer is None else (buffer.shape[0], buffer.shape[3])
        deeper = depth if step < depth else min(self.steps, max(2 * step, MIN_DEPTH))
        end = self.length + length
        longer = capacity if end <= capacity else max(end, 2 * self.length, _MIN_CAPACITY)
        grown = new.new_empty(deeper, batch, groups, longer, size)
        if buffer is None:
            grown[..., : self.length, :] = 0
        else:
            kept = min(end, capacity)  # The new tokens' earlier steps too.
            grown[:depth, ..., :kept, :] = buffer[..., :kept, :]
            grown[depth:, ..., :kept, :] = buffer[-1, ..., :kept, :]
        return grown

    def close(self, step: int, frozen: Sequence[Tensor], length: int) -> None:
        """Puts the new tokens' `frozen` channels in every slot after `step`, and moves past them."""
        if step < self.steps:
            for channel, grid in enumerate(frozen):
                self.channels[channel][step:, :, :, self.length : self.length + length] = grid
        self.length, self.is_initialized = self.length + length, True

    def get_seq_length(self) -> int:
        return self.length

    def reset(self) -> None:
        self.length, self.channels, self.writers, self.is_initialized = 0, {}, None, False

    def crop(self, tokens_to_remove: int) -> None:
        _check_crop(tokens_to_remove)
        self.length, self.writers = max(self.length + int(tokens_to_remove), 0), None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        buffer = next(iter(self.channels.values()), None)
        # Finding the places that differ would make the host wait for an accelerator.
        if buffer is None or not buffer.is_cpu or len(beam_idx) != buffer.shape[1]:
            return self.batch_select_indices(beam_idx)
        # Beams share most of their past, so this copies only the places where a row differs from its new parent.
        beam_idx = beam_idx.cpu()
        writers = torch.arange(len(beam_idx))[:, None].repeat(1, self.length)
        if self.writers is not None:
            writers[:, : self.writers.shape[1]] = self.writers
        self.writers = writers[beam_idx]
        rows, places = (self.writers != writers).nonzero(as_tuple=True)
        for buffer in self.channels.values():
            steps, batch, groups, capacity, size = buffer.shape
            starts = torch.arange(steps * batch * groups).view(steps, batch, groups) * capacity
            to, of = ((starts[:, row] + places[:, None]).flatten() for row in (rows, beam_idx[rows]))
            flat = buffer.view(-1, size)
            flat.index_copy_(0, to, flat.index_select(0, of))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda buffer: buffer.repeat_interleave(repeats, dim=1))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map(lambda buffer: buffer[:, torch.as_tensor(indices, device=buffer.device)])

    def _map(self, change: Callable[[Tensor], Tensor]) -> None:
        self.channels = {channel: change(buffer).contiguous() for channel, buffer in self.channels.items()}
        self.writers = None


def _fixed_in_place(tensor: Tensor) -> Tensor:
    """Tells CUDA graphs that they need not copy the tensor in."""
    if not torch.compiler.is_compiling():
        torch._dynamo.mark_static_address(tensor)
    return tensor


class StaticStepCacheLayer(StaticLayer):
    """Each channel is a tensor of shape (batch, groups, max_cache_len, size) for each step, and never moves."""

    def __init__(self, steps: int, max_cache_len: int, device: torch.device) -> None:
        super().__init__(max_cache_len)
        self.steps = steps
        self.length = self.cumulative_length = _fixed_in_place(torch.zeros((), dtype=torch.int64, device=device))
        self.channels: dict[int, list[Tensor]] = {}

    def _places(self, new: Tensor) -> tuple[Any, ...]:
        return slice(None), slice(None), torch.arange(new.shape[2], device=new.device) + self.length.to(new.device)

    def write(self, step: int, channel: int, new: Tensor) -> Tensor:
        if channel not in self.channels:
            shape = (*new.shape[:2], self.max_cache_len, new.shape[3])
            self.channels[channel] = [_fixed_in_place(new.new_zeros(shape)) for _ in range(self.steps)]
        slot = self.channels[channel][step - 1]
        if slot.shape[0] != new.shape[0]:
            raise ValueError(f"This static cache was made for {slot.shape[0]} rows, but the call has {new.shape[0]}.")
        slot[self._places(new)] = new
        return slot.clone() if torch.is_grad_enabled() else slot

    def with_new(self, step: int, channel: int, new: Tensor) -> Tensor:
        """What `write` returns, as a copy."""
        return self.channels[channel][step - 1].index_copy(2, self._places(new)[2], new)

    def close(self, step: int, frozen: Sequence[Tensor], length: int) -> None:
        for channel, grid in enumerate(frozen):
            places = self._places(grid)
            for slot in self.channels[channel][step:]:
                slot[places] = grid
        self.length.add_(length)
        self.is_initialized = True

    def get_seq_length(self) -> Any:
        return self.length if self.is_initialized else 0

    def reset(self) -> None:
        self.length.zero_()
        self.channels.pop(SHIFTS, None)

    def crop(self, tokens_to_remove: int) -> None:
        _check_crop(tokens_to_remove)
        self.length.add_(tokens_to_remove).clamp_(min=0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for slots in self.channels.values():
            for number, slot in enumerate(slots):
                chosen = slot.index_select(0, beam_idx.to(slot.device))
                slots[number] = slot.copy_(chosen) if chosen.shape == slot.shape else chosen


class SourceCacheLayer(DynamicLayer):
    """Cross-attention keys and values, stored once for all steps, and once for all rows that share a source."""

    copies = 1  # How many consecutive rows each stored row stands for.
    known: Any = None  # The encoder's output and mask as they were last given, and what was made of them.

    def keep(self, keys: Tensor, values: Tensor, copies: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = _fixed_in_place(keys.contiguous()), _fixed_in_place(values.contiguous())
        self.copies, self.is_initialized, self.device = copies, True, keys.device
        return self.keys, self.values

    def reset(self) -> None:
        self.keys, self.values, self.copies, self.is_initialized = None, None, 1, False  # type: ignore[assignment]
        self.known = None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.copies, self.known = self.copies * repeats, None

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_repeat_interleave(self.copies)
        super().batch_select_indices(indices)
        self.copies, self.known = 1, None


class LayerCache(NamedTuple):
    steps: Any  # a StepCacheLayer or a StaticStepCacheLayer
    source: SourceCacheLayer | None


def new_cache(cross_attention: bool) -> Cache:
    return EncoderDecoderCache(DynamicCache(), DynamicCache()) if cross_attention else DynamicCache()


def own_cache(cache: Cache) -> Cache:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def open_cache(cache: Cache, config: UniversalTransformerConfig, steps: int, device: torch.device) -> Any:
    """The first of our layers in a cache. An empty one gets them now, so the object that a caller holds fills."""
    own, paired = own_cache(cache), isinstance(cache, EncoderDecoderCache)
    if not isinstance(own, DynamicCache | StaticCache) or own.offloading or config.is_encoder_decoder != paired:
        wanted = "an EncoderDecoderCache of two caches, each " if config.is_encoder_decoder else ""
        raise ValueError(
            f"The Universal Transformer keeps a cache slot for each step and needs {wanted}a DynamicCache or a "
            f"StaticCache, got {type(own).__name__}. Quantized, offloaded and paged caches are not supported: leave "
            "`cache_implementation` unset, or set it to 'static'."
        )
    depths = [1] * config.num_prelude_layers + [steps] * config.layers_per_step + [1] * config.num_coda_layers
    first = own.layers[0] if own.layers else None
    ours = isinstance(first, StepCacheLayer | StaticStepCacheLayer) and len(own.layers) == len(depths)
    if ours and (found := own.layers[config.num_prelude_layers].steps) == steps:
        if isinstance(first, StaticStepCacheLayer) or own.get_seq_length():
            return first
    elif first is not None and first.is_initialized and own.get_seq_length():
        if not ours:
            raise ValueError("This cache was filled by another model, or by prefix tuning, which is not supported.")
        raise ValueError(f"The cache was filled with `num_decoder_steps` {found} and cannot continue with {steps}.")
    if isinstance(own, StaticCache):
        own.layers = [StaticStepCacheLayer(depth, own.layers[0].max_cache_len, device) for depth in depths]
    else:
        own.layers = [StepCacheLayer(depth) for depth in depths]
    if paired:
        cache.cross_attention_cache.layers = [SourceCacheLayer() for _ in depths]
    return own.layers[0]


def layer_caches(cache: Cache | None, prelude: int, looped: int) -> tuple[Sequence[LayerCache], ...]:
    """What an opened cache holds for each layer of the prelude, the loop and the coda."""
    if cache is None:
        return (), (), ()
    own = own_cache(cache).layers
    sources = cache.cross_attention_cache.layers if isinstance(cache, EncoderDecoderCache) else [None] * len(own)
    layers = [LayerCache(steps, source) for steps, source in zip(own, sources, strict=True)]
    return layers[:prelude], layers[prelude : prelude + looped], layers[prelude + looped :]


# ============================================ linear.py =============================================
# Applies `nn.Linear` layers by the fastest route that gives their result.
#
# torch sends float32 products to MKL, which on AMD CPUs is slow for few rows and leaves AVX-512 units half idle. The
# oneDNN kernel inside torch is neither, but is a private op, so it stays in this file and the layers stay stock modules.


_AVX512 = cpu_capabilities().get("avx512_f")
# oneDNN has a fixed cost per call. With AVX-512 it pays from this many multiplications...
_MIN_WORK = 2**23 if _AVX512 else math.inf
# ...or, with a weight that may be prepacked, from this many.
_MIN_WORK_PREPACKED = 2**20 if _AVX512 else math.inf
# In decoding it always pays for a weight too large for a core's cache.
_LARGE_WEIGHT = 2**18
# Prepacking costs what it saves in about this many calls with one row, or an eighth as many with a few rows.
_CALLS_TO_REPAY = 48
# Above this many rows a product is no longer bound by reading the weight, so prepacking saves nothing.
_MAX_ROWS_PREPACKED = 256


def _onednn_dtypes() -> tuple[torch.dtype, ...]:
    """Decided by the kind of CPU, not by a timing, so that two runs round alike."""
    cpu = cpu_capabilities()
    present = all(hasattr(torch.ops.mkldnn, op) for op in ("_linear_pointwise", "_reorder_linear_weight"))
    if not (torch.backends.mkldnn.is_available() and present and cpu.get("avx2") and "AMD" in cpu["cpu_name"]):
        return ()
    return (torch.float32, torch.bfloat16) if cpu.get("avx512_bf16") else (torch.float32,)


_ONEDNN_DTYPES = _onednn_dtypes()


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _in_few_shapes(product: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN compiles and keeps code for each shape, and halting makes every row count. This rounds them up."""
    rows = x.shape[0]
    spare = 0 if rows <= 32 else -rows % max(16, 2 ** (rows.bit_length() - 4))
    if not spare:
        return product(x, weight, bias)
    return product(torch.cat((x, x.new_zeros(spare, x.shape[1]))), weight, bias)[:rows]


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    enabled = bool(torch.backends.mkldnn.enabled)
    return enabled and x.is_cpu and weight.is_cpu and x.dtype == weight.dtype and x.dtype in _ONEDNN_DTYPES


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        product = F.linear if torch.is_grad_enabled() else _onednn  # A second derivative needs a differentiable op.
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            product(grad, weight.t()) if for_x else None,
            product(grad.t(), x.t()) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def is_hooked(module: nn.Module) -> bool:
    """Whether a call runs more than the class's `forward`, as it does under hooks, offloading and sharding."""
    every = nn.modules.module
    return "forward" in module.__dict__ or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


def _is_plain(layer: nn.Module) -> bool:
    """Whether calling the layer is exactly `F.linear`: no adapter, quantisation or hook."""
    return type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and not is_hooked(layer)


def _is_eager(x: Tensor) -> bool:
    return not (
        (x.device.type != "meta" and torch.is_autocast_enabled(x.device.type))
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def _apply(x: Tensor, layer: Any) -> Tensor:
    large = _is_plain(layer) and x.dim() == 2 and x.shape[0] * layer.weight.numel() >= _MIN_WORK
    # In bfloat16, F.linear is oneDNN already.
    if large and x.dtype == torch.float32 and _suits_onednn(x, layer.weight) and _is_eager(x):
        return _in_few_shapes(_OneDnnLinear.apply, x, layer.weight, layer.bias)
    return layer(x)


class _Fused:
    """Layers that read the same input, as one matrix, which is laid out for oneDNN once that pays."""

    def __init__(self, x: Tensor, layers: tuple[Any, ...]) -> None:
        self.weight, self.bias = layers[0].weight, layers[0].bias
        if len(layers) > 1:
            self.weight = torch.cat([layer.weight for layer in layers])
            self.bias = None if self.bias is None else torch.cat([layer.bias for layer in layers])
        size = self.weight.numel()
        min_rows = 1 if size >= _LARGE_WEIGHT else _MIN_WORK_PREPACKED / size
        self.min_rows = min_rows if _suits_onednn(x, self.weight) else math.inf
        self.prepacked: Tensor | None = None
        self.calls = 0

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        if rows < self.min_rows:
            return F.linear(x, self.weight, self.bias)
        if self.prepacked is None and rows <= _MAX_ROWS_PREPACKED:
            self.calls += 1 if rows == 1 else 8
            if self.calls > _CALLS_TO_REPAY:
                self.prepacked = torch.ops.mkldnn._reorder_linear_weight(self.weight, 32)
        return _in_few_shapes(_onednn, x, self.weight if self.prepacked is None else self.prepacked, self.bias)


_fused: ContextVar[dict[tuple[nn.Module, ...], _Fused | None] | None] = ContextVar("fused", default=None)


@contextmanager
def constant_weights() -> Iterator[None]:
    """Lets `project` keep fused and prepacked copies of weights until the block ends.

    They cannot live longer: fused optimizers and writes to `.data` change a weight without leaving a trace.
    """
    token = _fused.set({})
    try:
        yield
    finally:
        _fused.reset(token)


def is_one_row_in_graph(x: Tensor) -> bool:
    """Whether to write a product out: the compiler then fuses it with its neighbours, as it cannot a call to MKL."""
    one_row = torch.compiler.is_compiling() and x.is_cpu and x.shape[0] == 1 and x.dtype == torch.float32
    return one_row and not (is_exporting() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))


def _in_graph(x: Tensor, layer: Any) -> Tensor:
    if not (is_one_row_in_graph(x) and _is_plain(layer)):
        return layer(x)
    product = (x[:, None] * layer.weight).sum(-1)
    return product if layer.bias is None else product + layer.bias


def project(x: Tensor, *layers: nn.Module) -> Tensor:
    """The outputs of the layers for the packed matrix `x`, side by side."""
    if torch.compiler.is_compiling():
        outputs = [_in_graph(x, layer) for layer in layers]
    else:
        kept = _fused.get()
        if kept is not None and not torch.is_grad_enabled():
            if layers not in kept:
                kept[layers] = _Fused(x, layers) if all(map(_is_plain, layers)) and _is_eager(x) else None
            if (fused := kept[layers]) is not None:
                return fused(x)
        outputs = [_apply(x, layer) for layer in layers]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


# =========================================== progress.py ============================================
# One call of `generate` as the model follows it: which rows have finished, and the steps of the new tokens.


class Progress:
    def __init__(self, keeps_steps: bool, stock_loop: bool) -> None:
        self.keeps_steps, self.stock_loop = keeps_steps, stock_loop
        self.follows_rows = False  # Whether a row stays in its place, and gets filler once it has finished.
        self.skips_rows = False  # Whether no one sees what the model makes of that filler.
        self.finished: Tensor | None = None
        self.prompt = self.accepted = self.offered = 0  # Lengths. A draft's tokens are offered before they count.
        self.steps: list[Tensor] = []
        self.encoder_steps: Tensor | None = None

    def advance(self, steps: Tensor, new: int) -> None:
        """Notes the steps at the places whose logits gave the `new` tokens."""
        if self.keeps_steps:
            steps = steps[:, -max(self.offered - self.accepted, 0) - 1 :][:, :new].clone()
            self.steps.append(steps if self.finished is None else steps * ~self.finished.to(steps.device)[:, None])
        self.accepted += new

    def without_finished(self, mask: Tensor | None, length: int) -> Tensor | None:
        """The attention mask, with the newest token of each finished row as padding, which costs nothing."""
        if not self.skips_rows or self.finished is None or not any(self.finished.tolist()):
            return mask
        mask = self.finished.new_ones(len(self.finished), length) if mask is None else mask.clone()
        mask[:, -1] = ~self.finished
        return mask

    def report(self, output: Any, seq2seq: bool) -> None:
        rows, length = output.sequences.shape
        steps = torch.cat(self.steps, dim=1)[:, : length - self.prompt].to(output.sequences.device)
        if (beams := output.get("beam_indices")) is not None:
            steps = steps.gather(0, beams.long().clamp(min=0)) * (beams >= 0)
        output["decoder_ponder_steps" if seq2seq else "ponder_steps"] = steps
        if (encoder := self.encoder_steps) is not None:
            output["encoder_ponder_steps"] = encoder.repeat_interleave(rows // len(encoder), dim=0)


# Not an attribute of the model, which may generate in several threads, or draft for itself.
current_progress: ContextVar[Progress | None] = ContextVar("progress", default=None)


class WatchedCriteria(StoppingCriteriaList):
    def __init__(self, criteria: StoppingCriteriaList, progress: Progress) -> None:
        super().__init__(criteria)
        self.progress = progress

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        done, before = super().__call__(input_ids, scores, **kwargs), self.progress.finished
        self.progress.finished = done if before is None else before | done
        return done


class QuickProcessors(LogitsProcessorList):
    """The stock list reads each processor's signature for every token to learn what to pass."""

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        if kwargs:
            return super().__call__(input_ids, scores, **kwargs)
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


class DecodedStopStrings(StoppingCriteria):
    """`stop_strings` for a small vocabulary. Transformers' own criterion needs one that can spell "abcdef"."""

    def __init__(self, tokenizer: Any, stops: str | list[str]) -> None:
        self.tokenizer, self.stops = tokenizer, [stops] if isinstance(stops, str) else list(stops)
        self.window = max(len(stop.encode()) for stop in self.stops) + 1

    @staticmethod
    def is_needed(tokenizer: Any) -> bool:
        return "abcdef" not in tokenizer.decode(tokenizer("abcdef", add_special_tokens=False)["input_ids"])

    def _ends_in_newest(self, ids: list[int]) -> bool:
        text, known = self.tokenizer.decode(ids), len(self.tokenizer.decode(ids[:-1]))
        return any(stop in text[max(known - len(stop) + 1, 0) :] for stop in self.stops)

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        found = [self._ends_in_newest(ids) for ids in input_ids[:, -self.window :].tolist()]
        return torch.tensor(found, device=input_ids.device)


# ========================================== generation.py ===========================================
# What the two language models add to the stock `generate`, each through one of its hooks.


_OWN_MODULE = "modeling_universal_transformer"


def _only_ids_come_out(model: Any, arguments: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether no tensor of the call can reach other code: no hook, wrapper, callback, cache or detailed output."""
    modules: list[nn.Module] = list(model.modules())
    defaults = model.generation_config
    return (
        all(value is None or isinstance(value, Tensor | int | float) for value in arguments)
        and not (kwargs.get("return_dict_in_generate") or defaults.return_dict_in_generate)
        and defaults.cache_implementation is None
        and type(model).__module__.endswith(_OWN_MODULE)
        and not any(map(is_hooked, modules))
        and all(type(weight) is nn.Parameter for module in modules for weight in module.parameters(recurse=False))
    )


def _call_settings(generation_config: GenerationConfig) -> dict[str, Any]:
    return {name: value for name in CALL_SETTINGS if (value := getattr(generation_config, name, None)) is not None}


def _memory_of(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**40


class UniversalTransformerGenerationMixin(GenerationMixin):
    def generate(self, *args: Any, return_ponder_steps: bool = False, **kwargs: Any) -> Any:
        """The stock `generate`. It also takes `num_encoder_steps`, `num_decoder_steps` and `halting_threshold`.

        With `return_ponder_steps` and `return_dict_in_generate`, the output has the steps that each new token took.
        """
        self._follow_token_ids()
        progress = Progress(return_ponder_steps, stock_loop=kwargs.get("custom_generate") is None)
        earlier = current_progress.set(progress)
        try:
            with constant_weights():
                if _only_ids_come_out(self, [*args, *kwargs.values()], kwargs):
                    # Inference mode makes each small operation cheaper, but its tensors could not be trained on later.
                    with torch.inference_mode():
                        ids = super().generate(*args, **kwargs)
                    return ids.clone()
                output = super().generate(*args, **kwargs)
        finally:
            current_progress.reset(earlier)
        if return_ponder_steps:
            if not progress.steps:
                raise ValueError("`return_ponder_steps` cannot follow this `custom_generate` loop.")
            progress.report(output, self.config.is_encoder_decoder)
        return output

    def generate_batch(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "Continuous batching needs a paged cache, which has no slot for each step. Use `generate` on a padded "
            "batch, where finished rows cost nothing."
        )

    init_continuous_batching = continuous_batching_context_manager = generate_batch

    def _follow_token_ids(self) -> None:
        """A change to the config's special tokens holds for `generate` too, unless that has been given its own."""
        for name, earlier in self._token_ids.items():
            now = self._token_ids[name] = getattr(self.config, name)
            if now != earlier and getattr(self.generation_config, name) == earlier:
                setattr(self.generation_config, name, now)

    def _keep_call_settings(self) -> None:
        """Before saving: a generation config that counts as derived from the model's loses unknown keys on loading."""
        if any(hasattr(self.generation_config, name) for name in CALL_SETTINGS):
            self.generation_config._from_model_config = False

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> tuple[GenerationConfig, dict[str, Any]]:
        settings, model_kwargs = super()._prepare_generation_config(*args, **kwargs)
        if (progress := current_progress.get()) and progress.keeps_steps and not settings.return_dict_in_generate:
            raise ValueError("`return_ponder_steps` needs `return_dict_in_generate=True`.")
        # A keyword that the generation config also holds stays in it, and would never reach `forward`.
        return settings, {**_call_settings(settings), **model_kwargs}

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """The model counts the same ones, without a wait for the device."""

    def _expand_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        if (progress := current_progress.get()) and isinstance(encoded := kwargs.get("encoder_outputs"), dict):
            progress.encoder_steps = encoded.get("ponder_steps")
        ids, model_kwargs = super()._expand_inputs_for_generation(*args, **kwargs)
        if progress:
            progress.prompt = progress.accepted = ids.shape[1]
        return ids, model_kwargs

    def _prepare_cache_for_generation(
        self, settings: GenerationConfig, model_kwargs: dict[str, Any], mode: Any, batch_size: int, length: int
    ) -> None:
        steps = model_kwargs.get("num_decoder_steps")
        check_steps("num_decoder_steps", steps := self.config.num_decoder_steps if steps is None else steps)
        made_here = model_kwargs.get(CACHE) is None and settings.use_cache is not False
        dynamic = made_here and settings.cache_implementation in (None, "dynamic")
        if made_here:
            self._check_cache_fits(settings, batch_size, length, steps, dynamic)
        if dynamic:
            model_kwargs[CACHE] = new_cache(self.config.is_encoder_decoder)
        else:
            super()._prepare_cache_for_generation(settings, model_kwargs, mode, batch_size, length)
        if isinstance(cache := model_kwargs.get(CACHE), Cache):  # Here, so that a compiled `forward` need not.
            open_cache(cache, self.config, steps, self.device)

        if (progress := current_progress.get()) and progress.stock_loop:
            progress.follows_rows = mode in ("greedy_search", "sample") and settings._eos_token_tensor is not None
            shown = settings.return_dict_in_generate and (
                settings.output_scores
                or settings.output_logits
                or settings.output_attentions
                or settings.output_hidden_states
            )
            several = batch_size * settings.num_return_sequences > 1
            progress.skips_rows = (
                progress.follows_rows and dynamic and several and not shown and self.device.type == "cpu"
            )

    def _check_cache_fits(self, settings: GenerationConfig, batch: int, length: int, steps: int, dynamic: bool) -> None:
        """By the least that it takes to reach `length`: a dynamic cache may get there with one row and few steps."""
        config = self.config
        if dynamic and config.learns_to_halt and not config.part("halting").fills_cache:
            steps = min(steps, MIN_DEPTH)
        may_end = dynamic and settings._eos_token_tensor is not None
        rows = 1 if may_end else batch * max(settings.num_beams, settings.num_return_sequences)
        slots = config.num_prelude_layers + steps * config.layers_per_step + config.num_coda_layers
        heads = config.num_key_value_heads or config.num_attention_heads
        size = rows * length * slots * 2 * heads * config.attention_head_size * self.dtype.itemsize
        if size > (memory := _memory_of(self.device)):
            name = "max_length" if settings.max_new_tokens is None else "max_new_tokens"
            raise ValueError(
                f"With `{name}={getattr(settings, name)}` the cache needs {size / 2**30:,.0f} GiB, but the device "
                f"has {memory / 2**30:,.0f} GiB. Lower `{name}`, `num_decoder_steps` or the batch size."
            )

    def create_masks_for_generate(self, attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor | None:
        """A mask of one width for all of a static cache's tokens, so that one graph serves them."""
        cache = own_cache(kwargs[CACHE])
        if attention_mask is None or not isinstance(cache, StaticCache):
            return attention_mask
        return F.pad(attention_mask, (0, max(cache.layers[0].max_cache_len - attention_mask.shape[1], 0)))

    def prepare_inputs_for_generation(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> dict[str, Any]:
        kwargs.pop("tokenizer", None)  # It is for `stop_strings`, but the stock loop passes it on.
        inputs = super().prepare_inputs_for_generation(input_ids, *args, **kwargs)
        if progress := current_progress.get():
            progress.offered = input_ids.shape[1]
            if progress.skips_rows:
                name = "decoder_attention_mask" if self.config.is_encoder_decoder else "attention_mask"
                inputs[name] = progress.without_finished(inputs.get(name), inputs[CACHE].get_seq_length() + 1)
        return inputs

    # `generate` looks in the signature for the arguments that a model takes.
    prepare_inputs_for_generation.__wrapped__ = GenerationMixin.prepare_inputs_for_generation  # type: ignore[attr-defined]

    def _update_model_kwargs_for_generation(
        self, outputs: Any, model_kwargs: dict[str, Any], is_encoder_decoder: bool = False, num_new_tokens: int = 1
    ) -> dict[str, Any]:
        if progress := current_progress.get():
            steps = outputs.get("decoder_ponder_steps" if is_encoder_decoder else "ponder_steps")
            progress.advance(steps, int(num_new_tokens))
        return super()._update_model_kwargs_for_generation(outputs, model_kwargs, is_encoder_decoder, num_new_tokens)

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> QuickProcessors:
        return QuickProcessors(super()._get_logits_processor(*args, **kwargs))

    def _get_stopping_criteria(
        self, generation_config: GenerationConfig, stopping_criteria: Any, tokenizer: Any = None, **kwargs: Any
    ) -> StoppingCriteriaList:
        own = []
        if generation_config.stop_strings and tokenizer is not None and DecodedStopStrings.is_needed(tokenizer):
            own.append(DecodedStopStrings(tokenizer, generation_config.stop_strings))
            generation_config = copy.copy(generation_config)
            generation_config.stop_strings = None
        criteria = super()._get_stopping_criteria(generation_config, stopping_criteria, tokenizer, **kwargs)
        criteria.extend(own)
        progress = current_progress.get()
        watched = progress and progress.follows_rows and (progress.skips_rows or progress.keeps_steps)
        return WatchedCriteria(criteria, progress) if progress and watched else criteria

    def _reorder_cache(self, cache: Cache, beam_idx: Tensor) -> Cache:
        """A beam descends from one with the same source, so the source's keys stay where they are."""
        own_cache(cache).reorder_cache(beam_idx)
        return cache

    def _get_candidate_generator(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> Any:
        """A draft runs with its own step settings. Under `assistant_early_exit` it is this model, with fewer steps."""
        settings = copy.copy(generation_config)
        for name in CALL_SETTINGS:
            vars(settings).pop(name, None)
        if (steps := settings.assistant_early_exit) is not None:
            check_steps("assistant_early_exit", steps)
            settings.assistant_early_exit, kwargs["assistant_model"] = None, self
            model_kwargs = {**model_kwargs, "num_decoder_steps": steps}
        elif (draft := kwargs.get("assistant_model")) is not None:
            others = {name: value for name, value in model_kwargs.items() if name not in CALL_SETTINGS}
            model_kwargs = {**others, **_call_settings(draft.generation_config)}
        generator = super()._get_candidate_generator(generation_config=settings, model_kwargs=model_kwargs, **kwargs)
        if steps is not None and self.generation_config.assistant_early_exit is not None:
            generator.assistant_kwargs["assistant_early_exit"] = None  # Or the draft would draft for itself.
        return generator


# ============================================ places.py =============================================
# Where the tokens of one pass stand: their positions, their documents and the padding between them.


def _latest(values: Tensor, marked: Tensor, default: int) -> Tensor:
    """For each place of (batch, length), the value at the nearest marked place before it."""
    rank = marked.cumsum(1)
    table = F.pad(torch.full_like(rank, default), (0, 1), value=default)
    return table.scatter(1, rank * marked, torch.where(marked, values, default)).gather(1, rank - marked.long())


def _restarts(positions: Tensor, real: Tensor) -> Tensor:
    """Where a token's position is no higher than that of the token before it."""
    return real & (positions <= _latest(positions, real, -1))


def _sizes(runs: Tensor, real: Tensor) -> Tensor:
    """How many tokens each numbered run of a row has, by its number."""
    return torch.zeros_like(runs, dtype=torch.int32).scatter_add(1, runs, real.int()).long()


class Places(NamedTuple):
    """The places that a stack's tokens can attend to: cached ones, then `length` new ones.

    Tensors are (batch or 1, keys). With a static cache there are more keys behind, and `past` is a tensor.
    """

    padding: Padding
    positions: Tensor
    length: int
    past: int | Tensor = 0
    documents: Tensor | None = None  # Numbered from 0 in each row. None if no row has more than one.

    @classmethod
    def counted(cls, padding: Padding, keys: int, length: int, past: int | Tensor, device: torch.device) -> "Places":
        """Padding does not count, so padding on the left moves no token."""
        if padding.real is None or not padding.gaps:
            return cls(padding, torch.arange(keys, device=device)[None], length, past)
        return cls(padding, (padding.real.cumsum(1) - 1).clamp(min=0), length, past)

    def at(self, positions: Tensor) -> "Places":
        """With the caller's positions, in which a restart begins a new document."""
        positions = positions.long()
        documents = _restarts(positions, self._real(positions)).cumsum(1)
        if can_read(positions):
            lowest, several = torch.stack(((positions * self._real(positions)).min(), documents.max())).tolist()
            if lowest < 0:
                raise ValueError(f"`position_ids` must not be negative, got {lowest}.")
            if not several:
                return self._replace(positions=positions.clamp(min=0))
        return self._replace(positions=positions.clamp(min=0), documents=documents)

    def restarted(self, separators: Tensor) -> "Places":
        """With the token after each separator at position 0 again, in the same document."""
        real, positions = self._real(separators), self.positions.expand_as(separators)
        begins = _restarts(positions, real)
        passed = _latest((positions + 1) * separators, real & (separators | begins), 0)
        return self._replace(positions=(positions - passed * ~begins).clamp(min=0))

    def columns(self) -> Tensor:
        """(length): the new tokens' places among the keys."""
        return torch.arange(self.length, device=self.positions.device) + self.past

    def new(self, grid: Tensor) -> Tensor:
        """(..., keys) -> (..., length)"""
        if isinstance(self.past, Tensor):
            return grid.index_select(1, self.columns())
        return grid[:, self.past :] if self.past else grid

    @property
    def real(self) -> Tensor | None:
        """(batch, length): which new places hold a token. None if all do."""
        return None if self.padding.real is None else self.new(self.padding.real)

    def document_lengths(self) -> Tensor:
        real = self._real(self.positions)
        if self.documents is None:
            return real.sum(1, keepdim=True).expand(-1, self.length)
        return self.new(_sizes(self.documents, real).gather(1, self.documents))

    def document_means(self, values: Tensor) -> Tensor:
        """For each new place, the mean of its document's `values`, which are 0 at padding."""
        assert self.documents is not None
        documents = self.new(self.documents)
        sums = values.new_zeros(self.documents.shape).scatter_add(1, documents, values)
        return sums.gather(1, documents) / self.document_lengths().clamp(min=1)

    def remaining(self) -> Tensor:
        """How many tokens follow each one, until the row ends or its positions restart."""
        real = self._real(self.positions)
        runs = _restarts(self.positions.expand_as(real), real).cumsum(1)
        return _sizes(runs, real).cumsum(1).gather(1, runs) - real.cumsum(1)

    def every(self, copies: int) -> "Places":
        """One of each `copies` consecutive rows."""
        if copies == 1:
            return self
        real, lengths, gaps = self.padding
        padding = Padding(None if real is None else real[::copies], lengths and lengths[::copies], gaps)
        documents = None if self.documents is None else self.documents[::copies]
        return self._replace(padding=padding, positions=self.positions[::copies], documents=documents)

    def _real(self, like: Tensor) -> Tensor:
        return torch.ones_like(like, dtype=torch.bool) if self.padding.real is None else self.padding.real


# ============================================ tokens.py =============================================
# The two layouts of the running tokens. Both hold them as the rows of a matrix, and give the same results.


Rows = Tensor | slice | None  # Some rows of a tensor; None is all of them.

# Below this many tokens times width squared, an accelerator spends its time launching kernels, and packing adds some.
_MIN_WORK_TO_PACK = 2**34


def take(tensor: Tensor, rows: Rows) -> Tensor:
    if rows is None:
        return tensor
    return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)


@dataclass(eq=False)
class Tokens:
    """Some places of a (batch, length) grid."""

    batch: int
    length: int

    def pack(self, grid: Tensor) -> Tensor:
        """(batch or 1, length, ...) -> (count, ...)"""
        return (grid if grid.shape[0] == self.batch else grid.expand(self.batch, *grid.shape[1:])).flatten(0, 1)

    def pack_heads(self, grid: Tensor) -> Tensor:
        """(batch, length, heads, size) -> (count, heads * size)"""
        return grid.reshape(self.batch * self.length, -1)

    def unpack(self, matrix: Tensor, onto: Tensor | None = None) -> Tensor:
        """(count, ...) -> (batch, length, ...). The other places keep their value in `onto`, or else are zero."""
        return matrix.view(self.batch, self.length, *matrix.shape[1:])

    def overwrite(self, grid: Tensor | None, matrix: Tensor) -> Tensor:
        """Like `unpack`, onto a grid that the caller gives up."""
        return self.unpack(matrix, grid)

    def marks(self, matrix: Tensor) -> Tensor:
        """(batch, 1, length, 1): True at these tokens, as a factor for attention weights."""
        return self.unpack(matrix.new_ones(matrix.shape[0], dtype=torch.bool))[:, None, :, None]

    def split(self, halts: Tensor) -> tuple["Tokens | None", "Tokens | None"]:
        """The tokens that halt and those that run on, or None for none. A step's one wait for the device."""
        raise NotImplementedError

    def narrow(self, part: "Tokens", matrix: Tensor, otherwise: Tensor | None = None) -> Tensor:
        """The matrix for one part of a split. Rows that are held outside the part take their value in `otherwise`."""
        raise NotImplementedError

    def join(self, parts: Sequence["Tokens"], matrices: Sequence[Tensor]) -> Tensor:
        """One grid from the matrices of all parts that were split off."""
        raise NotImplementedError

    def compact(self, copies: int = 1, shrink: bool = True) -> tuple["Tokens", Rows]:
        """The grid in which attention takes these tokens as queries, and the rows that it keeps.

        Each `copies` consecutive rows become one, and with `shrink` it leaves out as many idle places as pays.
        """
        return Tokens(self.batch // copies, self.length * copies), None


@dataclass(eq=False)
class Packed(Tokens):
    """Only running tokens have a row, so halted ones and padding cost nothing. The data decides the shapes."""

    lengths: list[int] | None = None  # The tokens in each row, known on the host so that no shape needs a wait.
    index: Tensor | None = None  # Flat places. None is all of them, which needs no gather.
    origin: Tensor | None = None  # Their rows in the matrix that they were split from.

    @classmethod
    def of(cls, real: Tensor, lengths: list[int]) -> "Packed":
        count = sum(lengths)
        if count == real.numel():
            return cls(*real.shape)
        return cls(len(lengths), real.shape[1], lengths, (~real).flatten().int().argsort(stable=True)[:count])

    def pack(self, grid: Tensor) -> Tensor:
        if grid.shape[0] != self.batch:
            return super().pack(grid) if self.index is None else grid[0].index_select(0, self.index % self.length)
        return grid.flatten(0, 1) if self.index is None else grid.flatten(0, 1).index_select(0, self.index)

    def pack_heads(self, grid: Tensor) -> Tensor:
        matrix = super().pack_heads(grid)
        return matrix if self.index is None else matrix.index_select(0, self.index)

    def unpack(self, matrix: Tensor, onto: Tensor | None = None) -> Tensor:
        if self.index is None:
            return matrix.view(self.batch, self.length, *matrix.shape[1:])
        if onto is None:
            return self.put(matrix.new_zeros(self.batch, self.length, *matrix.shape[1:]), matrix)
        return self.put(onto.clone(memory_format=torch.contiguous_format), matrix)

    def overwrite(self, grid: Tensor | None, matrix: Tensor) -> Tensor:
        if grid is None or self.index is None or torch.is_grad_enabled():
            return self.unpack(matrix, grid)
        return self.put(grid.contiguous(), matrix)

    def put(self, grid: Tensor, matrix: Tensor) -> Tensor:
        assert self.index is not None
        flat = grid.flatten(0, 1)
        flat = flat.index_put_((self.index,), matrix) if flat.is_mps else flat.index_copy_(0, self.index, matrix)
        return flat.view(grid.shape)

    def split(self, halts: Tensor) -> tuple[Tokens | None, Tokens | None]:
        count = halts.shape[0]
        if count <= 1:
            return (self, None) if count == 0 or bool(halts) else (None, self)
        halts = halts.view(-1).int()
        if self.index is None:
            leaving = halts.view(self.batch, self.length).sum(1).tolist()
        else:
            leaving = halts.new_zeros(self.batch).index_add_(0, self.index // self.length, halts).tolist()
        staying = count - sum(leaving)
        if staying in (0, count):
            return (None, self) if staying else (self, None)
        lengths = self.lengths or [self.length] * self.batch
        order = halts.argsort(stable=True)
        left = [length - gone for length, gone in zip(lengths, leaving, strict=True)]
        return self._part(leaving, order[staying:]), self._part(left, order[:staying])

    def _part(self, lengths: list[int], origin: Tensor) -> "Packed":
        return Packed(self.batch, self.length, lengths, origin if self.index is None else self.index[origin], origin)

    def narrow(self, part: Any, matrix: Tensor, otherwise: Tensor | None = None) -> Tensor:
        return matrix if part is self else matrix.index_select(0, part.origin)

    def join(self, parts: Sequence[Any], matrices: Sequence[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0].unpack(matrices[0])
        return Packed(self.batch, self.length, index=torch.cat([part.index for part in parts])).unpack(
            torch.cat(list(matrices))
        )

    def compact(self, copies: int = 1, shrink: bool = True) -> tuple[Tokens, Rows]:
        batch, length, index, lengths = self.batch // copies, self.length * copies, self.index, self.lengths or []
        whole = self if copies == 1 else Packed(batch, length, index=index)
        if index is None or not shrink or not any(lengths):
            return whole, None
        if copies > 1:
            lengths = [sum(lengths[row : row + copies]) for row in range(0, self.batch, copies)]
        live, width = [row for row, count in enumerate(lengths) if count], max(lengths)
        # Rows that lie side by side are a view. Leaving out others copies keys, which pays only when few remain.
        adjacent = live[-1] - live[0] + 1 == len(live)
        fewer = len(live) < batch and (adjacent or len(live) <= batch // 3)
        if length == 1 and fewer:
            return Packed(len(live), 1), slice(live[0], live[-1] + 1) if adjacent else index
        if width == length and not fewer:
            return whole, None
        row = index // length
        column = torch.arange(len(row), device=row.device) - torch.searchsorted(row, row)
        if not fewer:
            return Packed(batch, width, index=row * width + column), None
        rank = (column == 0).cumsum(0) - 1
        rows = slice(live[0], live[-1] + 1) if adjacent else row.new_zeros(len(live)).scatter_(0, rank, row)
        return Packed(len(live), width, index=rank * width + column), rows


@dataclass(eq=False)
class Dense(Tokens):
    """Every place has a row, and a mask says which count. Shapes never change, as graphs and export need."""

    mask: Tensor | None = None  # (batch * length). None is all of them.
    may_be_empty: bool = False  # In a graph, where a split cannot look at its parts.

    def _where(self, matrix: Tensor, otherwise: Tensor | None) -> Tensor:
        if self.mask is None:
            return matrix
        mask = self.mask.view(-1, *[1] * (matrix.dim() - 1))
        return matrix.masked_fill(~mask, 0) if otherwise is None else torch.where(mask, matrix, otherwise)

    def unpack(self, matrix: Tensor, onto: Tensor | None = None) -> Tensor:
        matrix = self._where(matrix, None if onto is None else onto.flatten(0, 1))
        return matrix.view(self.batch, self.length, *matrix.shape[1:])

    def split(self, halts: Tensor) -> tuple[Tokens | None, Tokens | None]:
        halts = halts.view(-1)
        leaving, staying = (halts, ~halts) if self.mask is None else (halts & self.mask, ~halts & self.mask)
        if can_read(halts):
            some_leave, some_stay = torch.stack((leaving, staying)).any(1).tolist()
            if not (some_leave and some_stay):
                return (None, self) if some_stay else (self, None)
        unseen = torch.compiler.is_compiling()
        return Dense(self.batch, self.length, leaving, unseen), Dense(self.batch, self.length, staying, unseen)

    def narrow(self, part: Any, matrix: Tensor, otherwise: Tensor | None = None) -> Tensor:
        return matrix if otherwise is None or part is self else part._where(matrix, otherwise)

    def join(self, parts: Sequence[Tokens], matrices: Sequence[Tensor]) -> Tensor:
        grid = None
        for part, matrix in zip(parts, matrices, strict=True):
            grid = part.unpack(matrix, grid)
        assert grid is not None
        return grid


def packing_pays(states: Tensor) -> bool:
    batch, length, width = states.shape
    return can_read(states) and (states.is_cpu or batch * length * width**2 >= _MIN_WORK_TO_PACK)


def lay_out(states: Tensor, real: Tensor | None, lengths: list[int] | None) -> Tokens:
    """The `real` places of (batch, length, width), in the layout that is faster for the device and the size."""
    batch, length, _ = states.shape
    if packing_pays(states):
        if real is None:
            return Packed(batch, length)
        if lengths is not None:
            return Packed.of(real, lengths)
    return Dense(batch, length, None if real is None else real.flatten())


# =========================================== registry.py ============================================
# The three things that a user can swap by name: what they have in common, and how they are registered.


class Part(nn.Module):
    """A halting rule, a transition or a position embedding."""

    settings: dict[str, Any] = {}  # Config fields of its own, with their defaults. They are saved with the model.

    def __init__(self, *arguments: Any) -> None:
        super().__init__()
        self._arguments = arguments

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        """Raises `ValueError` for a config that this part cannot serve."""


def is_built_in(cls: type) -> bool:
    return cls.__module__.rpartition(".")[0] == Part.__module__.rpartition(".")[0]


def is_same_part(one: type, other: type) -> bool:
    """A user's class may be defined anew, as when a notebook's cell runs again."""
    return one.__qualname__ == other.__qualname__ and is_built_in(one) == is_built_in(other)


def fill_as_written(part: Part) -> None:
    """Gives each tensor that no checkpoint has filled the value that the part's `__init__` makes.

    Transformers initialises layers anew, and to load a model it runs `__init__` without memory.
    """
    fresh = dict(type(part)(*part._arguments).named_modules())
    for path, module in part.named_modules():
        if (written := fresh.get(path)) is None:
            continue
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            init.copy_(tensor, getattr(written, name))
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                vars(module)[name] = getattr(written, name)


def register_part(field: str, interface: type[Part], name: str, cls: type[Part]) -> None:
    if not isinstance(name, str) or not name:
        raise ValueError(f"The name of a {interface.__name__} must be a string, got {name!r}.")
    if not (isinstance(cls, type) and issubclass(cls, interface)):
        raise TypeError(f"{name!r} must be a subclass of {interface.__name__}, got {cls!r}.")
    for owner in (UniversalTransformerConfig, GenerationConfig()):
        if clashes := [setting for setting in cls.settings if hasattr(owner, setting)]:
            kind = "config" if owner is UniversalTransformerConfig else "generation config"
            raise ValueError(f"The {kind} has a `{clashes[0]}` already, so {cls.__name__} cannot have it as a setting.")
    taken = PARTS[field].get(name, cls)
    if not is_same_part(taken, cls):  # It would change saved models.
        raise ValueError(f"`{field}={name!r}` is {taken.__name__} already. Choose another name.")
    PARTS[field][name] = cls


# ============================================ halting.py ============================================
# The rules that say when a token is done, what it puts out, and what that costs.


Memory = dict[str, Tensor]  # A rule's own state. Each tensor has a row for each running token.


class Step(NamedTuple):
    """What a rule sees after the block has run. Tensors have a row for each running token."""

    number: int  # from 1
    cap: int
    extra: int  # How many of the cap's steps were drawn by `max_extra_steps`.
    threshold: float
    before: Tensor  # (count, width): the block's input, coordinates included
    state: Tensor  # (count, width): its output
    causal: bool  # Whether this is the decoder.
    cached: bool  # Whether the tokens of a later call will attend to these.
    head: Callable[[Tensor, Tokens], Tensor] | None  # None in a stack with no head of its own
    tokens: Tokens
    places: Places

    @property
    def last(self) -> bool:
        return self.number == self.cap

    def logits(self) -> Tensor | None:
        """(count, classes): what the head makes of the state, or None if this stack has no head of its own."""
        return None if self.head is None else self.head(self.state, self.tokens)

    def lengths(self) -> Tensor:
        """(count, 1): how many tokens each one's document has."""
        return self.tokens.pack(self.places.document_lengths())[:, None]

    def whole_rows(self, holds: Tensor) -> Tensor:
        """(count, 1): whether `holds` is true for all running tokens of the batch's row."""
        missing = self.tokens.unpack(~holds).any(1, keepdim=True)
        return self.tokens.pack(~missing.expand(-1, self.tokens.length, -1))


class Verdict(NamedTuple):
    """A rule's answer for one step. Tensors are (count, 1).

    A token's output becomes `keep * output + weight * state`, or just the state if there is no `weight`.
    """

    halts: Tensor | bool  # Which tokens stop now. At the cap all do.
    memory: Memory = {}  # for the next step
    weight: Tensor | None = None
    cost: Tensor | None = None  # The token's whole ponder cost, should it stop now.
    keep: Tensor | None = None  # None is 1.
    loss_weight: Tensor | None = None  # If given, the labels' loss is the sum over the steps' logits, weighted by this.
    steps: Tensor | None = None  # What to report as its steps, if not how many it ran.


def check_verdict(verdict: Verdict, rule: "HaltingRule", count: int) -> None:
    """A wrong shape or type could broadcast or round to a result that looks right."""
    for name, value in zip(Verdict._fields, verdict, strict=True):
        if isinstance(value, Tensor):
            if value.shape == (count, 1) and (name != "halts" or value.dtype == torch.bool):
                continue
            found = f"{value.dtype} of shape {tuple(value.shape)}"
        elif name == "memory" or (isinstance(value, bool) if name == "halts" else value is None):
            continue
        else:
            found = repr(value)
        wanted = "a boolean tensor" if name == "halts" else "a tensor"
        raise ValueError(f"{type(rule).__name__}'s `{name}` must be {wanted} of shape ({count}, 1), got {found}.")


class HaltingRule(Part):
    """Decides which tokens stop. `forward` must not keep or change anything: it can be asked twice about one step."""

    adaptive = True  # Whether the state decides, and so `halting_threshold` matters.
    sets_depth = False  # Whether the encoder's cap is its input's length, in place of `num_encoder_steps`.
    reads_head = False  # Whether it needs `Step.logits`, which some heads cannot give.
    fills_cache = False  # Whether cached tokens always run to the cap.

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        if cls.reads_head and config.num_coda_layers:
            raise ValueError(
                f"`halting={config.halting!r}` reads the head at each step, so `num_coda_layers` must be 0."
            )

    def start(self, state: Tensor) -> Memory:
        """The memory before the first step, from the tokens' embeddings, (count, width)."""
        return {}

    def forward(self, step: Step, memory: Memory) -> Verdict:
        raise NotImplementedError


class FixedSteps(HaltingRule):
    """Every token runs to the cap."""

    adaptive = False

    def forward(self, step: Step, memory: Memory) -> Verdict:
        return Verdict(halts=False)


class InputLength(HaltingRule):
    """Each of the encoder's rows runs as many steps as it has tokens, as in the Neural GPU."""

    adaptive = False
    sets_depth = True

    def forward(self, step: Step, memory: Memory) -> Verdict:
        return Verdict(halts=False if step.causal else step.lengths() + step.extra <= step.number)


def _wide(x: Tensor) -> torch.dtype:
    """Half floats cannot add up many small probabilities."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


class AdaptiveComputationTime(HaltingRule):
    """A token halts once its halting probabilities add up to more than the threshold (Graves 2016)."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.unit = nn.Linear(config.hidden_size, 1)
        # Read at initialisation: every token starts with nearly the same probability, which the bias sets.
        self.unit.__dict__.update(init_gain=0.1, init_bias=config.halting_bias)

    def probability(self, x: Tensor) -> Tensor:
        return project(x, self.unit).to(_wide(x)).sigmoid()

    def start(self, state: Tensor) -> Memory:
        return {"total": state.new_zeros(state.shape[0], 1, dtype=_wide(state))}

    def forward(self, step: Step, memory: Memory) -> Verdict:
        p = self.probability(F.layer_norm(step.state, step.state.shape[-1:]))
        total, remainder = memory["total"] + p, 1 - memory["total"]
        halts = torch.ones_like(p, dtype=torch.bool) if step.last else total > step.threshold
        # `where` even when all halt: it keeps the unit in the graph, so every rank reduces the same gradients.
        return Verdict(halts, {"total": total}, torch.where(halts, remainder, p), cost=remainder + step.number)


class Accumulated(AdaptiveComputationTime):
    """ACT as in the authors' tensor2tensor code. The unit reads the block's input, and the cap forces no halt.

    Halting ends only a token's output. Its state goes on changing, and the others attend to that, so a row runs until
    its last token has halted. For a cache it runs to the cap, since a later token may get there.
    """

    fills_cache = True

    def start(self, state: Tensor) -> Memory:
        zeros = super().start(state)["total"]
        return {"total": zeros, "remainder": zeros, "steps": zeros.long()}

    def forward(self, step: Step, memory: Memory) -> Verdict:
        p = self.probability(step.before)
        counting = memory["total"] <= step.threshold
        total, steps = memory["total"] + p, memory["steps"] + counting
        over = total > step.threshold
        remainder = torch.where(counting & over, 1 - memory["total"], memory["remainder"])
        return Verdict(
            halts=False if step.cached else step.whole_rows(over),
            memory={"total": total, "remainder": remainder, "steps": steps},
            weight=torch.where(over, remainder, p) * counting,
            cost=steps + remainder,
            steps=steps,
        )


class Basic(Accumulated):
    """The default of that code: each step's weight also takes its share from the earlier steps."""

    def forward(self, step: Step, memory: Memory) -> Verdict:
        verdict = super().forward(step, memory)
        assert verdict.weight is not None
        return verdict._replace(keep=1 - verdict.weight)


class Confidence(HaltingRule):
    """Trains every step to give the answer. A token halts once the head has been sure for a while.

    In training it halts only with `halting_in_training`, from which the others learn to attend to halted tokens.
    """

    reads_head = True
    settings = {"halting_in_training": False}

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.config = config

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        super().check(config)
        if not isinstance(value := config.part_settings()["halting_in_training"], bool):
            raise ValueError(f"`halting_in_training` must be True or False, got {value!r}.")

    def start(self, state: Tensor) -> Memory:
        return {"streak": state.new_zeros(state.shape[0], 1, dtype=torch.int64)}

    def forward(self, step: Step, memory: Memory) -> Verdict:
        if not self.training:
            return self._decide(step, memory)
        verdict = self._decide(step, memory) if self.config.halting_in_training else Verdict(False, memory)
        # A token that halts gives this answer at all later steps too.
        answers = 1 + torch.ones_like(memory["streak"]) * verdict.halts * (step.cap - step.number)
        return verdict._replace(loss_weight=answers / step.cap)

    def _decide(self, step: Step, memory: Memory) -> Verdict:
        if step.last or (logits := step.logits()) is None:
            return Verdict(False, memory)
        sure = logits.softmax(-1, dtype=_wide(logits)).amax(-1, keepdim=True) > step.threshold
        streak = (memory["streak"] + 1) * sure
        return Verdict(streak >= self.config.halting_patience, {"streak": streak})


def register_halting_rule(name: str, cls: type[HaltingRule]) -> None:
    """Makes `halting=name` choose this class."""
    register_part("halting", HaltingRule, name, cls)


register_halting_rule("act", AdaptiveComputationTime)
register_halting_rule("none", FixedSteps)
register_halting_rule("input_length", InputLength)
register_halting_rule("basic", Basic)
register_halting_rule("accumulated", Accumulated)
register_halting_rule("confidence", Confidence)


# =========================================== positions.py ===========================================
# The ways to tell the block where a token stands.


def _frequencies(width: int, base: float, device: torch.device) -> Tensor:
    values = [base ** (-channel / width) for channel in range(0, width, 2)]
    return torch.tensor(values, dtype=torch.float32, device=device)


@lru_cache(maxsize=16)
def _kept_frequencies(width: int, base: float, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return _frequencies(width, base, device)


def _angles(positions: Tensor, width: int, base: float) -> Tensor:
    """(...) -> (..., width / 2), in float32 whatever the model's precision: half floats cannot count far."""
    lasting = can_read(positions) and type(positions) is Tensor
    return positions[..., None] * (_kept_frequencies if lasting else _frequencies)(width, base, positions.device)


def sinusoid(positions: Tensor, width: int, base: float) -> Tensor:
    """The paper's signal: sines in the even channels, cosines in the odd ones."""
    angles = _angles(positions, width, base)
    return torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(-2)[..., :width]


class PositionEmbedding(Part):
    """A subclass defines any of the five methods below. Positions are integers, (rows, tokens); rows can be 1.

    start(positions) -> (rows, tokens, embedding width), added to the embeddings once.
    signal(positions) -> (rows, tokens, width), added to the state before every step.
    angles(positions) -> (rows, tokens, head size / 2), by which self-attention turns queries and keys.
    bias(queries, keys) -> (rows, heads or 1, queries, keys), added to the scores of self-attention.
    source_bias(queries, keys, remaining) -> the same for cross-attention; `remaining` counts the keys from their end.
    """

    start: Callable[[Tensor], Tensor]
    signal: Callable[[Tensor], Tensor]
    angles: Callable[[Tensor], Tensor]
    bias: Callable[[Tensor, Tensor], Tensor]
    source_bias: Callable[[Tensor, Tensor, Tensor], Tensor]

    resting_key = False  # Whether attention has one more key, with a score and a value of zero.
    restarts = True  # Whether it honours `position_restart_token_id`.
    stored_as = "position"  # Its name in the state dict.

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        if config.position_restart_token_id is not None and not cls.restarts:
            raise ValueError(
                "`position_restart_token_id` must be None unless `position_embedding` can restart, as 'sinusoidal' "
                f"and 'aligned' can, got {config.position_restart_token_id}."
            )
        if hasattr(cls, "angles") and (size := config.attention_head_size) % 2:
            name = "hidden_size / num_attention_heads" if config.head_size is None else "head_size"
            raise ValueError(f"`{name}` must be even for rotary positions, got {size}.")


class Sinusoidal(PositionEmbedding):
    """The paper's: a sinusoid of the position, added at every step."""

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.width, self.base = config.hidden_size, config.sinusoid_base

    def signal(self, positions: Tensor) -> Tensor:
        return sinusoid(positions, self.width, self.base)


class RelativeBias(PositionEmbedding):
    """A learned attention bias per head for each bucket of distances: one bucket each when near, then ever wider."""

    restarts = False
    stored_as = "relative"
    buckets = 32
    max_distance = 128

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.causal = causal
        if config.self_attention:
            self.table = nn.Embedding(self.buckets, config.num_attention_heads)

    def bias(self, queries: Tensor, keys: Tensor) -> Tensor:
        far, span = self.max_distance, self.buckets if self.causal else self.buckets // 2
        near = span // 2
        ahead = torch.arange(-far, far + 1, device=keys.device)
        distance = ahead.abs()
        spread = (distance.clamp(min=near).float() / near).log() / math.log(far / near)
        bucket = torch.where(distance < near, distance, (near + (spread * near).long()).clamp(max=span - 1))
        by_distance = self.table(bucket if self.causal else bucket + span * (ahead > 0))
        return _look_up(by_distance, keys[:, None, :] - queries[:, :, None])


def _look_up(table: Tensor, ahead: Tensor) -> Tensor:
    """(2n + 1, heads) for the distances -n to n, at (rows, Q, K) -> (rows, heads, Q, K). Further ones get the ends'."""
    reach = table.shape[0] // 2
    return F.embedding(ahead.clamp(-reach, reach) + reach, table).permute(0, 3, 1, 2)


class Rotary(PositionEmbedding):
    """Channels j and j + half of each query and key turn together, by an angle in proportion to the position."""

    restarts = False

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.size, self.base = config.attention_head_size, config.sinusoid_base

    def angles(self, positions: Tensor) -> Tensor:
        return _angles(positions, self.size, self.base)


class Aligned(PositionEmbedding):
    """A learned bias for near distances and a linear penalty beyond, so that no length looks new.

    In cross-attention, the first half of the heads count the source from its start and the others from its end.
    """

    resting_key = True
    reach = 3
    gain = 10.0  # on the table, so that a head settles on a distance within few updates

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.forwards = (config.num_attention_heads + 1) // 2
        if config.self_attention:
            self.table = self._new_table(config)
        if causal and config.is_encoder_decoder:
            self.source_table = self._new_table(config)

    def _new_table(self, config: UniversalTransformerConfig) -> nn.Embedding:
        table = nn.Embedding(2 * self.reach + 1, config.num_attention_heads)
        table.__dict__.update(init_gain=1 / self.gain)
        return table

    def _scores(self, table: nn.Embedding, heads: slice, queries: Tensor, keys: Tensor) -> Tensor:
        near = table(torch.arange(2 * self.reach + 1, device=keys.device))[:, heads] * self.gain
        ahead = keys[:, None, :] - queries[:, :, None]
        return _look_up(near, ahead) - (ahead.abs() - self.reach).clamp(min=0)[:, None]

    def bias(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self._scores(self.table, slice(None), queries, keys)

    def source_bias(self, queries: Tensor, keys: Tensor, remaining: Tensor) -> Tensor:
        from_start = self._scores(self.source_table, slice(self.forwards), queries, keys.expand_as(remaining))
        if self.forwards == self.source_table.embedding_dim:
            return from_start
        from_end = self._scores(self.source_table, slice(self.forwards, None), queries, remaining)
        return torch.cat((from_start, from_end), dim=1)


class Learned(PositionEmbedding):
    """A row of a table for each position, added once, as in BERT and ALBERT."""

    restarts = False
    # Not a field of every config, since Transformers' tools take its presence for a limit on length.
    settings = {"max_position_embeddings": 512}

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        check_count("max_position_embeddings", config.max_position_embeddings)
        self.table = nn.Embedding(config.max_position_embeddings, config.embedding_size or config.hidden_size)

    def start(self, positions: Tensor) -> Tensor:
        inspect_inputs(Ids("position_ids", positions, "max_position_embeddings", self.table.num_embeddings))
        return self.table(positions)


def register_position_embedding(name: str, cls: type[PositionEmbedding]) -> None:
    """Makes `position_embedding=name` choose this class."""
    register_part("position_embedding", PositionEmbedding, name, cls)


register_position_embedding("sinusoidal", Sinusoidal)
register_position_embedding("relative", RelativeBias)
register_position_embedding("rotary", Rotary)
register_position_embedding("aligned", Aligned)
register_position_embedding("learned", Learned)


# ============================================= masks.py =============================================
# Which keys the running tokens may see, in the form that attention takes.


# A mask with more entries than this is made for a block of queries at a time, so that memory is linear in length.
_MAX_MASK = {"cpu": 2**21}
_MAX_MASK_ELSEWHERE = 2**26
_MIN_BLOCK = 128


class Marks(NamedTuple):
    """What decides a pair's score, for the queries or for the keys. Each is (rows or 1, places), or not needed."""

    columns: Tensor | None = None  # A key with a higher one lies in the future.
    documents: Tensor | None = None
    positions: Tensor | None = None
    real: Tensor | None = None
    remaining: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Marks":
        return Marks(*[None if mark is None else change(mark) for mark in self])


class Sight:
    """How the running tokens see one set of keys. Their queries lie in `grid`, which keeps the batch's `rows`."""

    def __init__(self, grid: Tokens, rows: Rows = None, is_causal: bool = False) -> None:
        """With no mask: every key is seen, or under `is_causal` every earlier one."""
        self.grid, self.rows, self.is_causal = grid, rows, is_causal
        self.resting_key = False
        self.mask: Tensor | None = None
        self.block = 0  # If set, `mask` is not kept, and is made for this many queries at a time.


class MaskedSight(Sight):
    def __init__(
        self, grid: Tokens, rows: Rows, queries: Marks, keys: Marks, bias: Callable[..., Tensor] | None
    ) -> None:
        super().__init__(grid, rows)
        self.queries, self.bias = queries, bias
        self.keys = keys.map(lambda mark: mark if mark.shape[0] == 1 else take(mark, rows))

    def prepare(self, like: Tensor, heads: int, resting_key: bool, in_blocks: bool) -> "MaskedSight":
        device = like.device.type
        # Autocast would round a wider type's minimum to infinity.
        autocast = device != "meta" and torch.is_autocast_enabled(device)
        self.dtype, self.resting_key = torch.get_autocast_dtype(device) if autocast else like.dtype, resting_key
        if in_blocks and self.grid.length > 2 * _MIN_BLOCK and any(mark is not None for mark in self.queries):
            keys = max(mark.shape[1] for mark in self.keys if mark is not None)
            each = self.grid.batch * keys * (heads if self.bias else 1)
            block = max(_MAX_MASK.get(device, _MAX_MASK_ELSEWHERE) // each, _MIN_BLOCK)
            self.block = block if self.grid.length > 2 * block else 0
        if not self.block:
            self.mask = self._mask(self.queries, self.keys)
        return self

    def part(self, start: int, end: int, reach: int | None) -> Tensor | None:
        """The mask of some queries over the first `reach` keys."""
        return self._mask(self.queries.map(lambda mark: mark[:, start:end]), self.keys.map(lambda m: m[:, :reach]))

    def _mask(self, queries: Marks, keys: Marks) -> Tensor | None:
        """(rows, heads, queries, keys), each of the first three perhaps 1: what to add to the scores."""
        hidden = [] if keys.real is None else [~keys.real[:, None]]
        if queries.columns is not None and keys.columns is not None:
            hidden.append(keys.columns[:, None] > queries.columns[..., None])
        if queries.documents is not None and keys.documents is not None:
            hidden.append(keys.documents[:, None] != queries.documents[..., None])
        mask = None
        if self.bias is not None:
            further = () if keys.remaining is None else (keys.remaining,)
            mask = self.bias(queries.positions, keys.positions, *further).to(self.dtype)
        if hidden:
            unseen = hidden[0]
            for more in hidden[1:]:
                unseen = unseen | more
            # Finite, so that a query with no key to see gives no NaN.
            seen = unseen.new_zeros((), dtype=self.dtype) if mask is None else mask
            mask = torch.where(unseen[:, None], torch.finfo(self.dtype).min, seen)
        if mask is None:
            return None
        # The fused kernels of a GPU need the keys to lie side by side.
        return (F.pad(mask, (1, 0)) if self.resting_key else mask).contiguous()


# ============================================= scene.py =============================================
# What the running tokens have around them during one pass of a stack.


class Source(NamedTuple):
    """The encoder's output, once for each `copies` consecutive rows, which share it as beams do."""

    states: Tensor
    places: Places
    copies: int = 1


class View(NamedTuple):
    """The scene as one set of running tokens has it."""

    tokens: Tokens
    places: Places
    turns: Tensor | None  # (count, 2, head size / 2): the cosines and sines of their angles
    own: Sight | None
    source: Sight | None
    implementation: str  # of attention
    function: Any  # What `AttentionInterface` has under that name; None for "eager".
    keep_weights: bool
    causal: bool


class Scene:
    """Makes the views of a pass. Masks change only when tokens halt, so the latest view is kept."""

    def __init__(
        self,
        config: UniversalTransformerConfig,
        position: Any,
        places: Places,
        source: Source | None,
        causal: bool,
        keep_weights: bool,
    ) -> None:
        self.position, self.places, self.source = position, places, source
        self.causal, self.keep_weights = causal, keep_weights
        self.heads, self.self_attention = config.num_attention_heads, config.self_attention
        self.implementation = config._attn_implementation
        self.function = ALL_ATTENTION_FUNCTIONS.get_interface(self.implementation, None)
        # Only SDPA is sure to honour `is_causal`; any other function gets the mask itself.
        self.fused = self.implementation == "sdpa" and not keep_weights
        self.turns = None
        if self.self_attention and hasattr(position, "angles"):
            angles = position.angles(places.new(places.positions))
            self.turns = torch.stack((angles.cos(), angles.sin()), dim=-2)
        self.latest: View | None = None

    def view(self, tokens: Tokens, like: Tensor) -> View:
        latest = self.latest
        if latest is not None and latest.tokens is tokens:
            return latest
        if latest is not None and not isinstance(tokens, Packed):  # Dense queries never move.
            self.latest = latest._replace(tokens=tokens)
        else:
            own = self._own_sight(tokens, like) if self.self_attention else None
            source = None if self.source is None else self._source_sight(tokens, self.source, like)
            lasting = self.implementation, self.function, self.keep_weights, self.causal
            self.latest = View(tokens, self.places, self.turns_of(tokens), own, source, *lasting)
        return self.latest

    def turns_of(self, tokens: Tokens) -> Tensor | None:
        return None if self.turns is None else tokens.pack(self.turns)

    def _own_sight(self, tokens: Tokens, like: Tensor) -> Sight:
        places, bias = self.places, getattr(self.position, "bias", None)
        static = isinstance(places.past, Tensor)
        # Weights are reported at their tokens' own places, so their grid is the batch itself.
        grid, rows = tokens.compact(shrink=not self.keep_weights)
        # Padding on the right lies in the future, which a causal stack hides anyway.
        real = places.padding.real if places.padding.gaps or not self.causal else None
        future = self.causal and (static or places.length > 1)
        if real is None and bias is None and places.documents is None and not self.position.resting_key:
            if not future:
                return Sight(grid, rows)
            if self.fused and not static and places.past == 0 and 2 * grid.length > places.length:
                return Sight(tokens.compact(shrink=False)[0], is_causal=True)
        columns = torch.arange(places.positions.shape[1], device=like.device)[None] if future else None
        keys = Marks(columns, places.documents, None if bias is None else places.positions, real)
        return self._masked(tokens, grid, rows, keys._replace(real=None).map(places.new), keys, bias, like)

    def _source_sight(self, tokens: Tokens, source: Source, like: Tensor) -> Sight:
        places, seen, bias = self.places, source.places, getattr(self.position, "source_bias", None)
        grid, rows = tokens.compact(source.copies, shrink=not self.keep_weights)
        if seen.padding.real is None and seen.documents is None and bias is None and not self.position.resting_key:
            return Sight(grid, rows)
        queries, keys = Marks(), Marks(documents=seen.documents, real=seen.padding.real)
        if seen.documents is not None:
            # Each document reads the source's document of the same number, or else its last.
            own = torch.zeros_like(places.positions) if places.documents is None else places.documents
            last = seen.documents[:, -1:].repeat_interleave(source.copies if seen.documents.shape[0] > 1 else 1, dim=0)
            queries = Marks(documents=torch.minimum(places.new(own), last))
        if bias is not None:
            queries = queries._replace(positions=places.new(places.positions))
            keys = keys._replace(positions=seen.positions, remaining=seen.remaining())
        return self._masked(tokens, grid, rows, queries, keys, bias, like)

    def _masked(
        self, tokens: Tokens, grid: Tokens, rows: Rows, queries: Marks, keys: Marks, bias: Any, like: Tensor
    ) -> Sight:
        if rows is not None or grid.length != tokens.length or grid.batch != tokens.batch:
            queries = queries.map(lambda mark: grid.unpack(tokens.pack(mark)))
        in_blocks = can_read(like) and not self.keep_weights
        return MaskedSight(grid, rows, queries, keys, bias).prepare(
            like, self.heads, self.position.resting_key, in_blocks
        )


# ========================================== neighbours.py ===========================================
# How a running token sees the other tokens of its row: running, halted and cached.


Keep = Callable[[int, Tensor], Tensor]  # From a channel's number and the new tokens to all tokens, through a cache.


class Neighbours:
    """What the tokens show to each other in one layer, at one step.

    Each call opens the next channel: one for keys and values, one for the input of each convolution. Running tokens
    overwrite their places in it, so a halted token goes on showing what it wrote last. Padding shows zeros.
    """

    def __init__(self, view: View, held: Sequence[Tensor], keep: Keep | None) -> None:
        self._view, self._held, self._keep = view, held, keep
        self.shown: list[Tensor] = []

    def share(self, matrix: Tensor) -> Tensor:
        """(count, groups, size) of the running tokens -> (batch, groups, keys, size) of all tokens"""
        channel = len(self.shown)
        self.shown.append(self._view.tokens.overwrite(self._held[channel] if self._held else None, matrix))
        grid = self.shown[channel].transpose(1, 2)
        return grid if self._keep is None else self._keep(channel, grid)

    def slide(self, x: Tensor, function: Callable[[Tensor], Tensor], before: int, after: int = 0) -> Tensor:
        """Mixes each token's row of `x`, (count, size), with the rows of its `before` and `after` neighbours.

        `function` maps (rows, before + n + after, size) to (rows, n, any size), as a convolution without padding does.
        Beyond a document's ends it reads zeros.
        """
        if after and self._view.causal:
            raise ValueError(f"A causal transition cannot see the future, so `after` must be 0, got {after}.")
        tokens, places = self._view.tokens, self._view.places
        row = self.share(x[:, None])[:, 0]  # (batch, keys, size)
        if places.documents is None and isinstance(places.past, int):
            reach = before + places.length
            row = row[:, -reach:]
            return tokens.pack(function(F.pad(row, (0, 0, reach - row.shape[1], after))))

        # Each token gets a window of its own.
        keys, device = row.shape[1], row.device
        columns = places.columns()[:, None] + torch.arange(-before, after + 1, device=device)
        inside = (columns >= 0) & (columns < keys)
        flat = torch.arange(tokens.batch, device=device)[:, None, None] * keys + columns.clamp(0, keys - 1)
        if places.documents is not None:
            documents = places.documents.expand(tokens.batch, -1)
            inside = inside & (documents.flatten()[flat] == places.new(documents)[..., None])
        windows = row.flatten(0, 1)[tokens.pack(flat)] * tokens.pack(inside.expand_as(flat))[..., None]
        return function(windows)[:, 0]


# ========================================== transitions.py ==========================================
# The transition function that follows attention in each layer.


class Transition(Part):
    """Maps the running tokens, (count, width), to their updates. The layer adds the norm, dropout and the residual.

    Rows of `x` that lie side by side need not be neighbours in the text: `neighbours.slide` is the way to those.
    """

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)

    def forward(self, x: Tensor, neighbours: Neighbours) -> Tensor:
        raise NotImplementedError


class FeedForward(Transition):
    """Two dense layers, applied to each token alone."""

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.fc1 = nn.Linear(config.hidden_size, config.intermediate_size, config.use_bias)
        self.act = ACT2FN[config.hidden_act]
        self.fc2 = nn.Linear(config.intermediate_size, config.hidden_size, config.use_bias)

    def forward(self, x: Tensor, neighbours: Neighbours) -> Tensor:
        return project(self.act(project(x, self.fc1)), self.fc2)


class GatedFeedForward(FeedForward):
    """The activation gates a second projection of the token (Shazeer 2020): GEGLU or SwiGLU, by `hidden_act`."""

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.up = nn.Linear(config.hidden_size, config.intermediate_size, config.use_bias)

    def forward(self, x: Tensor, neighbours: Neighbours) -> Tensor:
        return project(self.act(project(x, self.fc1)) * project(x, self.up), self.fc2)


class DepthwiseConvolution(nn.Module):
    """Mixes each feature with the same feature of nearby tokens: centred, or looking back only if causal."""

    def __init__(self, width: int, taps: int, causal: bool) -> None:
        super().__init__()
        # Two-dimensional, because only that kernel reads features last, which is several times faster.
        self.conv = nn.Conv2d(width, width, (1, taps), groups=width, bias=False)
        self.before = taps - 1 if causal else taps // 2
        self.after = taps - 1 - self.before

    def forward(self, x: Tensor, neighbours: Neighbours) -> Tensor:
        return neighbours.slide(x, self._convolve, self.before, self.after)

    def _convolve(self, rows: Tensor) -> Tensor:
        return self.conv(rows[:, None].permute(0, 3, 1, 2))[:, :, 0].transpose(1, 2)


class SeparableConvolution(FeedForward):
    """A depthwise convolution before each dense layer, with the authors' widths of 3 and 5 tokens."""

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.depthwise1 = DepthwiseConvolution(config.hidden_size, 3, causal)
        self.depthwise2 = DepthwiseConvolution(config.intermediate_size, 5, causal)

    def forward(self, x: Tensor, neighbours: Neighbours) -> Tensor:
        x = self.act(project(self.depthwise1(x, neighbours), self.fc1))
        return project(self.depthwise2(x, neighbours), self.fc2)


def register_transition(name: str, cls: type[Transition]) -> None:
    """Makes `transition=name` choose this class."""
    register_part("transition", Transition, name, cls)


register_transition("ffn", FeedForward)
register_transition("gated", GatedFeedForward)
register_transition("sepconv", SeparableConvolution)


# =========================================== shipping.py ============================================
# Saves the model's code with its weights, so that a checkpoint opens where the package is not installed.


_MARK = "# Part of transformers-ut"
_CONFIGURATION, _MODELING = "configuration_universal_transformer", "modeling_universal_transformer"
CODE_FILES = (f"{_CONFIGURATION}.py", f"{_MODELING}.py")
# What the first release put beside those two.
_FORMER_FILES = (
    "attention block cache checks coordinates generation halting layer linear losses neighbours outputs packing "
    "pipeline pretrained recurrence shipping stacks transitions"
)

AUTO_CLASSES = {
    "AutoModel": "UniversalTransformerModel",
    "AutoModelForSeq2SeqLM": "UniversalTransformerForSeq2SeqLM",
    "AutoModelForTextEncoding": "UniversalTransformerEncoderModel",
    "AutoModelForSequenceClassification": "UniversalTransformerForSequenceClassification",
    "AutoModelForTokenClassification": "UniversalTransformerForTokenClassification",
    "AutoModelForCausalLM": "UniversalTransformerForCausalLM",
    "AutoModelForMaskedLM": "UniversalTransformerForMaskedLM",
    "AutoModelForQuestionAnswering": "UniversalTransformerForQuestionAnswering",
}
AUTO_MAP = {
    "AutoConfig": f"{_CONFIGURATION}.UniversalTransformerConfig",
    **{auto: f"{_MODELING}.{name}" for auto, name in AUTO_CLASSES.items()},
}


class _Bundle:
    """Source files as one, each after those that it imports."""

    def __init__(self) -> None:
        self.from_config: set[str] = set()
        self.imports: set[str] = set()
        self.sections: dict[Path, str] = {}

    def add(self, path: Path) -> None:
        text = path.read_text(encoding="utf-8")
        tree, lines = ast.parse(text), text.splitlines()
        body = next(node for node in tree.body[1:] if not isinstance(node, ast.Import | ast.ImportFrom))
        heading = tree.body[1 : tree.body.index(body)]
        for node in heading:
            if not (isinstance(node, ast.ImportFrom) and node.level):
                self.imports.add(ast.unparse(node))
            elif node.module == _CONFIGURATION:
                self.from_config.update(alias.name for alias in node.names)
            elif (
                needed := path.parents[node.level - 1] / f"{str(node.module).replace('.', '/')}.py"
            ) not in self.sections:
                self.add(needed)
        about = "".join(f"# {line}".rstrip() + "\n" for line in (ast.get_docstring(tree) or "").splitlines())
        code = "\n".join(lines[heading[-1].end_lineno :]).strip()
        self.sections[path] = f"# {f' {path.name} ':=^100}\n{about}\n\n{code}\n"

    def text(self) -> str:
        return "\n\n".join(
            (
                f"{_MARK} (Apache-2.0), joined from its sources. The loop is `Recurrence.loop`; the heads come last.",
                # First, because it checks the versions of the libraries.
                f"from .{_CONFIGURATION} import {', '.join(sorted(self.from_config))}",
                "\n".join(sorted(self.imports, reverse=True)) + "\n",
                *self.sections.values(),
            )
        )


@cache
def shipped_code() -> dict[str, bytes]:
    configuration = Path(inspect.getfile(UniversalTransformerConfig))
    modeling = configuration.with_name(CODE_FILES[1])
    code = modeling.read_text(encoding="utf-8")
    if not code.startswith(_MARK):  # Else this is a checkpoint's code, which is joined already.
        bundle = _Bundle()
        bundle.add(modeling)
        code = bundle.text()
    return {configuration.name: configuration.read_bytes(), modeling.name: code.encode()}


def _is_ours(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(_MARK.encode())


def _write_code(folder: Path) -> None:
    for name, code in shipped_code().items():
        path = folder / name
        if path.exists() and not _is_ours(path):
            warnings.warn(
                f"{path} is not ours and stays as it is, so `trust_remote_code` will load it in place of the model's "
                "code. Rename it and save again.",
                stacklevel=4,
            )
        elif not path.exists() or path.read_bytes() != code:
            path.unlink(missing_ok=True)  # It may be a link into the Hub's cache.
            path.write_bytes(code)
    if all(_is_ours(folder / name) for name in CODE_FILES):
        for name in _FORMER_FILES.split():
            if _is_ours(path := folder / f"{name}.py"):
                path.unlink()


def save_code(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _write_code(folder)
    # In mid-training, Trainer pushes the folder above its checkpoints, and copies only config and weights there.
    if re.fullmatch(r"checkpoint-\d+", folder.name):
        _write_code(folder.parent)


# ============================================ dropout.py ============================================
# Dropout that trainers can turn off, and that is never recomputed with other random numbers.


class Dropout(nn.Dropout):
    """Follows a field of the config, until someone sets `p`, as TRL's `disable_dropout` does."""

    def __init__(self, config: UniversalTransformerConfig, field: str = "dropout") -> None:
        super().__init__()
        self.config, self.field = config, field
        self.given: float | None = None

    @property
    def p(self) -> float:
        return getattr(self.config, self.field) if self.given is None else self.given

    @p.setter
    def p(self, value: float) -> None:
        self.given = value


def refuse_redrawn_dropout(loop: nn.Module) -> None:
    """Under FSDP2, Accelerate checkpoints the loop without its random state, which makes the gradient wrong."""
    settings = getattr(getattr(loop, "checkpoint_fn", None), "keywords", {})
    if settings.get("preserve_rng_state") is False and any(isinstance(m, nn.Dropout) and m.p for m in loop.modules()):
        raise ValueError(
            "The `activation_checkpointing` of FSDP's config draws dropout anew in the backward pass, so the gradient "
            "would be wrong. Use the training argument of that name, or set `dropout=0` and `attention_dropout=0`."
        )


# =========================================== attention.py ===========================================
# Self-attention and cross-attention for the running tokens, through Transformers' `AttentionInterface`.


def eager_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **settings: Any
) -> Any:
    if (groups := module.num_key_value_groups) > 1:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    scores = (query * settings["scaling"]) @ key.transpose(2, 3)
    scores = scores if mask is None else scores + mask
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(value.dtype)
    weights = weights * settings["running"] if "running" in settings else weights
    return (F.dropout(weights, settings["dropout"]) @ value).transpose(1, 2), weights


def _for_one_query(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """SDPA written out, for a scaled query of (1, heads, 1, head size)."""
    grouped = (keys.shape[1], -1)
    scores = (query.unflatten(1, grouped) * keys[:, :, None]).sum(-1).flatten(1, 2)
    weights = (scores if mask is None else scores + mask[:, :, 0]).softmax(-1)
    return (weights.unflatten(1, grouped)[..., None] * values[:, :, None]).sum(-2).flatten(1, 2)[:, None]


class Attention(nn.Module):
    """Multi-head attention of the running tokens' queries over keys and values in the batch's grid."""

    is_causal = False  # Attention functions fall back on this. Ours says so in each call, or gives a mask.

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.heads, self.head_size = config.num_attention_heads, config.attention_head_size
        self.key_heads = config.num_key_value_heads or self.heads
        self.num_key_value_groups = self.heads // self.key_heads
        self.scaling = self.head_size**-0.5
        self.dropout = Dropout(config, "attention_dropout")
        self.q_proj = nn.Linear(config.hidden_size, self.heads * self.head_size, config.use_bias)
        self.k_proj = nn.Linear(config.hidden_size, self.key_heads * self.head_size, config.use_bias)
        self.v_proj = nn.Linear(config.hidden_size, self.key_heads * self.head_size, config.use_bias)
        self.out_proj = nn.Linear(self.heads * self.head_size, config.hidden_size, config.use_bias)

    def split_heads(self, x: Tensor, *layers: nn.Module) -> Tensor:
        """(count, width) -> (count, the heads of each layer, head size)"""
        projected = project(x, *layers)
        return projected.view(x.shape[0], projected.shape[1] // self.head_size, self.head_size)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, sight: Any, view: View) -> tuple[Tensor, Any]:
        running = view.tokens.marks(query).view(sight.grid.batch, 1, -1, 1) if view.keep_weights else None
        query = sight.grid.unpack(query).transpose(1, 2)  # (rows, heads, grid length, head size)
        if sight.rows is not None:
            keys, values = take(keys, sight.rows), take(values, sight.rows)
        if sight.resting_key:
            keys, values = F.pad(keys, (0, 0, 1, 0)), F.pad(values, (0, 0, 1, 0))
        if sight.block:
            mixed, weights = self._in_blocks(query, keys, values, sight, view), None
        else:
            mixed, weights = self._mix(query, keys, values, sight.mask, sight.is_causal, view, running)
        if sight.resting_key and weights is not None:
            weights = weights[..., 1:]
        return project(sight.grid.pack_heads(mixed), self.out_proj), weights

    def _mix(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        is_causal: bool,
        view: View,
        running: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Given which queries are `running`, it also returns their weights."""
        dropout = self.dropout.p if self.training else 0.0
        settings = {"dropout": dropout, "scaling": self.scaling, "is_causal": is_causal}
        if running is not None and view.implementation in ("sdpa", "eager"):
            return eager_attention(self, query, keys, values, mask, running=running, **settings)
        if view.implementation == "sdpa" and is_one_row_in_graph(query) and query.shape[2] == 1 and not dropout:
            return _for_one_query(query * self.scaling, keys, values, mask), None
        mixed, weights = (view.function or eager_attention)(self, query, keys, values, mask, **settings)
        if running is not None and weights is None:
            name = view.implementation
            raise ValueError(f"`attn_implementation={name!r}` returns no weights, which `output_attentions` needs.")
        return mixed, None if running is None else weights * running

    def _in_blocks(self, query: Tensor, keys: Tensor, values: Tensor, sight: Any, view: View) -> Tensor:
        """Long rows, a block of queries at a time. The backward pass makes each block's mask again."""
        places = view.places
        in_place = (
            sight.keys.columns is not None and isinstance(places.past, int) and sight.grid.length == places.length
        )

        def block(query: Tensor, keys: Tensor, values: Tensor, start: int) -> Tensor:
            end = start + query.shape[2]
            reach = int(places.past) + end if in_place else keys.shape[2] - sight.resting_key  # Later keys are hidden.
            seen = slice(reach + sight.resting_key)
            mask = sight.part(start, end, reach)
            return self._mix(query, keys[:, :, seen], values[:, :, seen], mask, False, view)[0]

        mixed = []
        for number, part in enumerate(query.split(sight.block, dim=2)):
            arguments = part, keys, values, number * sight.block
            again = torch.is_grad_enabled()
            mixed.append(checkpoint(block, *arguments, use_reentrant=False) if again else block(*arguments))
        return torch.cat(mixed, dim=1)


class SelfAttention(Attention):
    def forward(self, x: Tensor, view: View, neighbours: Neighbours) -> tuple[Tensor, Tensor | None]:
        heads = self._rotate(self.split_heads(x, self.q_proj, self.k_proj, self.v_proj), view.turns)
        query, shown = heads.split_with_sizes((self.heads, 2 * self.key_heads), dim=1)
        keys, values = neighbours.share(shown).chunk(2, dim=1)
        return self.attend(query, keys, values, view.own, view)

    def keys_and_values(self, x: Tensor, turns: Tensor | None) -> Tensor:
        return self._rotate(self.split_heads(x, self.k_proj, self.v_proj), turns)

    def _rotate(self, heads: Tensor, turns: Tensor | None) -> Tensor:
        """Turns all but the values, which come last."""
        if turns is None:
            return heads
        cos, sin = turns.to(heads.dtype).split(1, dim=1)
        first, second = heads[:, : -self.key_heads].chunk(2, dim=-1)
        turned = torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)
        return torch.cat((turned, heads[:, -self.key_heads :]), dim=1)


class CrossAttention(Attention):
    def forward(self, x: Tensor, view: View, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.attend(self.split_heads(x, self.q_proj), keys, values, view.source, view)

    def keys_and_values(self, source: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The encoder's output, (batch, length, width) -> twice (batch, heads, length, head size)"""
        matrix = tokens.pack(source)
        keys, values = (self.split_heads(matrix, layer) for layer in (self.k_proj, self.v_proj))
        return tokens.unpack(keys).transpose(1, 2), tokens.unpack(values).transpose(1, 2)


# ============================================= layer.py =============================================
# One layer of the tied block.


def new_norm(config: UniversalTransformerConfig, width: int | None = None) -> nn.Module:
    if config.norm_type == "rms":
        return nn.RMSNorm(width or config.hidden_size, config.norm_eps)
    return nn.LayerNorm(width or config.hidden_size, config.norm_eps, bias=config.use_bias)


class Store(NamedTuple):
    """What one layer has of the other tokens."""

    held: tuple[Tensor, ...] = ()  # What each token last showed, by channel. Keys and values come first.
    source: tuple[Tensor, ...] = ()  # The keys and values of the encoder's output.
    keep: Keep | None = None


class Layer(GradientCheckpointingLayer):
    """Self-attention, cross-attention and the transition, each with a residual, dropout and a norm."""

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__()
        self.config, self.pre_norm = config, config.norm_position == "pre"
        self.self_attn = SelfAttention(config) if config.self_attention else None
        if self.self_attn is not None:
            self.self_attn_norm = new_norm(config)
        self.cross_attn = CrossAttention(config) if causal and config.is_encoder_decoder else None
        if self.cross_attn is not None:
            self.cross_attn_norm = new_norm(config)
        self.transition = config.part("transition")(config, causal)
        self.transition_norm = new_norm(config)
        self.dropout = Dropout(config)

    def forward(
        self, x: Tensor, view: View, store: Store
    ) -> tuple[Tensor, tuple[Tensor, ...], Tensor | None, Tensor | None]:
        """The new state, what the tokens now show, and both attentions' weights.

        It changes none of its arguments, since activation checkpointing runs it again.
        """
        neighbours = Neighbours(view, store.held, store.keep)
        weights = cross_weights = None
        if self.self_attn is not None:
            update, weights = self.self_attn(self._read(x, self.self_attn_norm), view, neighbours)
            x = self._add(x, update, self.self_attn_norm)
        if self.cross_attn is not None:
            update, cross_weights = self.cross_attn(self._read(x, self.cross_attn_norm), view, *store.source)
            x = self._add(x, update, self.cross_attn_norm)
        update = self.transition(self._read(x, self.transition_norm), neighbours)
        return self._add(x, update, self.transition_norm), tuple(neighbours.shown), weights, cross_weights

    def keys_and_values(self, x: Tensor, turns: Tensor | None) -> Tensor:
        assert self.self_attn is not None
        return self.self_attn.keys_and_values(self._read(x, self.self_attn_norm), turns)

    def _read(self, x: Tensor, norm: nn.Module) -> Tensor:
        return norm(x) if self.pre_norm else x

    def _add(self, x: Tensor, update: Tensor, norm: nn.Module) -> Tensor:
        x = x + (self.dropout(update) if self.training else update)
        return x if self.pre_norm else norm(x)


# ============================================= trace.py =============================================
# What a caller asked to see of a pass: states, attention weights, and each step's output and share.


class Trace:
    """Records have an entry for every step up to the cap, however early the tokens halt."""

    def __init__(self, call: Call, scene: Scene, start: Tensor) -> None:
        self.call, self.scene = call, scene
        self.watches_layers = call.attentions or call.hidden_states
        self.hidden_states = [start] if call.hidden_states else []
        self.attentions: list[Tensor] = []
        self.cross_attentions: list[Tensor] = []
        self.outputs: list[Tensor] = []  # For each step, the output had that been the cap.
        self.shares: list[Tensor] = []
        self.loss_weights: list[Tensor] = []

    def layer_ran(self, state: Tensor, tokens: Tokens, weights: Tensor | None, cross_weights: Tensor | None) -> None:
        if self.call.hidden_states:
            before = self.hidden_states[-1]
            self.hidden_states.append(tokens.unpack(state.to(before.dtype), onto=before))
        if self.call.attentions:
            self.attentions.append(self._identity(state) * tokens.marks(state) if weights is None else weights)
            if cross_weights is not None and self.scene.source is not None:
                if (copies := self.scene.source.copies) > 1:
                    cross_weights = cross_weights.unflatten(2, (copies, -1)).transpose(1, 2).flatten(0, 1)
                self.cross_attentions.append(cross_weights)

    def _identity(self, state: Tensor) -> Tensor:
        """The weights of a layer without self-attention: each token looks at itself."""
        places = self.scene.places
        itself = torch.arange(places.positions.shape[1], device=state.device) == places.columns()[:, None]
        return itself.to(state.dtype).expand(1, self.scene.heads, -1, -1)

    def judged(self, verdict: Verdict, state: Tensor, tokens: Tokens) -> None:
        if verdict.loss_weight is not None:
            self.loss_weights.append(tokens.unpack(verdict.loss_weight))
        if not self.call.steps:
            return
        ones = state.new_ones(state.shape[0], 1, dtype=torch.promote_types(state.dtype, torch.float32))
        weight, keep = (ones, 0 * ones) if verdict.weight is None else (verdict.weight, verdict.keep)
        if keep is not None and self.shares:
            self.shares = [torch.cat(self.shares, dim=-1) * (1 - tokens.unpack(1 - keep))]
        self.shares.append(tokens.unpack(weight))

    def capped(self, output: Tensor, tokens: Tokens) -> None:
        self.outputs.append(tokens.unpack(output, onto=self.outputs[-1] if self.outputs else None))

    def skip(self, layers: int) -> None:
        """Accounts for layers that no token needed."""
        if self.watches_layers and layers:
            self.hidden_states += self.hidden_states[-1:] * layers
            for record in (self.attentions, self.cross_attentions):
                record += [torch.zeros_like(last) for last in record[-1:]] * layers

    def fields(self, cap: int) -> dict[str, Any]:
        def by_step(record: list[Tensor]) -> Tensor | None:
            joined = torch.cat(record, dim=-1) if record else None
            return None if joined is None else F.pad(joined, (0, cap - joined.shape[-1]))

        return {
            "hidden_states": tuple(self.hidden_states) or None,
            "attentions": tuple(self.attentions) or None,
            "cross_attentions": tuple(self.cross_attentions) or None,
            "halting_weights": by_step(self.shares),
            "loss_weights": by_step(self.loss_weights),
        }


# ============================================= block.py =============================================
# The layers during one pass, with what they remember of halted and cached tokens.


class Block:
    """Runs layers on the running tokens. Halted ones stay in the layers' stores, for the others to attend to."""

    def __init__(self, layers: Sequence[Any], caches: Sequence[LayerCache], scene: Scene, trace: Trace) -> None:
        self.layers, self.caches, self.scene, self.trace = layers, caches, scene, trace
        self.held: list[tuple[Tensor, ...]] = [() for _ in layers]
        self.sources = [self._source(number) for number in range(len(layers))]

    def __call__(self, state: Tensor, tokens: Tokens, step: int) -> Tensor:
        view = self.scene.view(tokens, state)
        for number, layer in enumerate(self.layers):
            if step > 1 and self._branches(tokens):
                state = self._unless_all_halted(number, state, tokens, step)
                continue
            keep = partial(self.caches[number].steps.write, step) if self.caches else None
            state, self.held[number], *weights = layer(
                state, view, Store(self.held[number], self.sources[number], keep)
            )
            self.trace.layer_ran(state, tokens, *weights)
        return state

    def freeze(self, state: Tensor, tokens: Tokens) -> None:
        """Projects the keys and values that these tokens show from now on."""
        if not self.scene.self_attention:
            return
        turns = self.scene.turns_of(tokens)
        for number, layer in enumerate(self.layers):

            def frozen(state: Tensor, shown: Tensor, layer: Any = layer) -> tuple[Tensor, ...]:
                return (tokens.overwrite(shown, layer.keys_and_values(state, turns)),)

            shown, *others = self.held[number]
            (shown,) = _if_any(tokens, frozen, (state, shown), 1) if self._branches(tokens) else frozen(state, shown)
            self.held[number] = (shown, *others)

    def close(self, step: int) -> None:
        """Ends the pass after `step`. Later tokens may think longer, and find these frozen in the cache."""
        for cache, held in zip(self.caches, self.held, strict=False):
            cache.steps.close(step, [grid.transpose(1, 2) for grid in held], self.scene.places.length)

    def _source(self, number: int) -> tuple[Tensor, ...]:
        source, kept = self.scene.source, self.caches[number].source if self.caches else None
        if source is None:
            return ()
        if kept is not None and kept.is_initialized:
            return kept.keys, kept.values
        tokens = lay_out(source.states, source.places.real, source.places.padding.lengths)
        keys, values = self.layers[number].cross_attn.keys_and_values(source.states, tokens)
        return (keys, values) if kept is None else kept.keep(keys, values, source.copies)

    def _branches(self, tokens: Tokens) -> bool:
        """Whether a compiled decoder skips the work that no token needs. On a GPU that would split its CUDA graph."""
        return (
            isinstance(tokens, Dense)
            and tokens.may_be_empty
            and isinstance(self.scene.places.past, Tensor)
            and self.scene.places.positions.is_cpu
            and not (torch.is_grad_enabled() or is_exporting() or self.trace.watches_layers)
        )

    def _unless_all_halted(self, number: int, state: Tensor, tokens: Tokens, step: int) -> Tensor:
        """A graph's branch must not write to its inputs, so the layer reads a copy, and the cache is written after."""
        view, slots = self.scene.view(tokens, state), self.caches[number].steps

        def run(state: Tensor, *held: Tensor) -> tuple[Tensor, ...]:
            store = Store(held, self.sources[number], partial(slots.with_new, step))
            state, held, _, _ = self.layers[number](state, view, store)
            return state, *held

        state, *held = _if_any(tokens, run, (state, *self.held[number]), 0)
        self.held[number] = tuple(held)
        for channel, grid in enumerate(held):
            slots.write(step, channel, grid.transpose(1, 2))
        return state


def _if_any(tokens: Any, work: Callable[..., Any], inputs: tuple[Tensor, ...], first: int) -> tuple[Tensor, ...]:
    """In a graph: `work(*inputs)` if there are any tokens, and else the inputs from `first` on."""

    def done(*inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.clone(memory_format=torch.contiguous_format) for result in work(*inputs))

    def skipped(*inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(given.clone(memory_format=torch.contiguous_format) for given in inputs[first:])

    return torch.cond(tokens.mask.any(), done, skipped, tuple(given.contiguous() for given in inputs))


# ========================================== coordinates.py ==========================================
# What is added to the state before each step: the token's position, the step's number, and perhaps its input.


def _step_sinusoid(step: int, width: int, base: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return sinusoid(torch.full((), step, device=device), width, base).to(dtype)


@lru_cache(maxsize=1024)
def _kept_step_sinusoid(step: int, width: int, base: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kept between calls, as decoding asks again for every token."""
    with torch.inference_mode(False):
        return _step_sinusoid(step, width, base, dtype, device)


class Coordinates(nn.Module):
    """One stack's position embedding and step embedding."""

    def __init__(self, config: UniversalTransformerConfig, steps: int, causal: bool) -> None:
        super().__init__()
        position = config.part("position_embedding")(config, causal)
        self.stored_as = position.stored_as
        self.add_module(position.stored_as, position)
        self.base = config.sinusoid_base if config.step_embedding == "sinusoidal" else None
        self.steps = nn.Embedding(steps, config.hidden_size) if config.step_embedding == "learned" else None

    @property
    def positions(self) -> Any:
        return self._modules[self.stored_as]


class Signals:
    """The coordinates of one pass, built once and handed out for whichever tokens run."""

    def __init__(self, coordinates: Coordinates, positions: Tensor, cap: int, like: Tensor) -> None:
        signal = getattr(coordinates.positions, "signal", None)
        self.first = self.later = None if signal is None else signal(positions).to(like.dtype)
        self.table = None if coordinates.steps is None else coordinates.steps(torch.arange(cap, device=like.device))
        self.base = coordinates.base
        self.packed: tuple[Tokens, Tensor, Tensor] | None = None  # The latest, since tokens change only by halting.
        self.sinusoid = _kept_step_sinusoid if can_read(like) and type(like) is Tensor else _step_sinusoid

    def inject(self, start: Tensor) -> None:
        """Adds the loop's input, (batch, length, width), again from the second step on."""
        self.later = start if self.first is None else start + self.first

    def add(self, state: Tensor, tokens: Tokens, step: int) -> Tensor:
        """state + coordinate(i, step). Steps count from 1; a prelude is step 0, which has no signal of its own."""
        if (by_place := self.later if step > 1 else self.first) is not None:
            if self.packed is None or self.packed[0] is not tokens or self.packed[1] is not by_place:
                self.packed = tokens, by_place, tokens.pack(by_place)
            state = state + self.packed[2]
        if step and self.table is not None:
            return state + self.table[step - 1]
        if step and self.base is not None:
            return state + self.sinusoid(step, state.shape[-1], self.base, state.dtype, state.device)
        return state


# ============================================ ponder.py =============================================
# Carries each token's state, output and memory from step to step, until it halts.


class Halted(NamedTuple):
    """Tokens that stopped at one step. Each tensor has a row for each of them."""

    tokens: Tokens
    state: Tensor
    output: Tensor
    steps: Tensor
    cost: Tensor | None


class Running(NamedTuple):
    """The tokens that have not halted. The memory is the rule's, and is carried along unread."""

    tokens: Tokens
    state: Tensor
    memory: Memory
    output: Tensor | None = None

    def blend(self, state: Tensor, verdict: Verdict) -> Tensor:
        """What the tokens put out if they stop at this state."""
        if verdict.weight is None:
            return state
        if self.output is None:
            return verdict.weight * state
        return torch.addcmul(self.output if verdict.keep is None else verdict.keep * self.output, verdict.weight, state)

    def advance(self, state: Tensor, verdict: Verdict, step: int, last: bool) -> tuple[Halted | None, "Running | None"]:
        """Carries out a verdict: the tokens that halt and those that run on, or None for none."""
        tokens, output = self.tokens, self.blend(state, verdict)
        leaving: Tokens | None
        staying: Tokens | None
        if last or isinstance(verdict.halts, bool):
            leaving, staying = (tokens, None) if last or verdict.halts else (None, tokens)
        else:
            leaving, staying = tokens.split(verdict.halts)
        if leaving is None:
            return None, Running(tokens, state, verdict.memory, output)

        def of(part: Tokens, matrix: Tensor | None, otherwise: Tensor | None = None) -> Any:
            return None if matrix is None else tokens.narrow(part, matrix, otherwise)

        final, steps = of(leaving, state), of(leaving, verdict.steps)
        steps = torch.full((final.shape[0], 1), step, device=state.device) if steps is None else steps
        halted = Halted(
            leaving, final, final if output is state else of(leaving, output), steps, of(leaving, verdict.cost)
        )
        if staying is None:
            return halted, None
        # A dense layout goes on computing halted tokens. They keep their earlier values, so that those stay finite.
        memory = {name: of(staying, value, self.memory.get(name)) for name, value in verdict.memory.items()}
        rest = of(staying, state, self.state)
        return halted, Running(staying, rest, memory, rest if output is state else of(staying, output))


def gather(tokens: Tokens, halted: list[Halted]) -> tuple[Tensor, Tensor, Tensor | None]:
    """Every token's output, steps and cost, back at its place in the batch."""
    parts, costs = [group.tokens for group in halted], [group.cost for group in halted if group.cost is not None]
    if costs and len(costs) != len(halted):
        raise ValueError("A halting rule must give a `cost` at every step or at none.")
    return (
        tokens.join(parts, [group.output for group in halted]),
        tokens.join(parts, [group.steps for group in halted])[..., 0],
        tokens.join(parts, costs)[..., 0] if costs else None,
    )


# ========================================== recurrence.py ===========================================
# The recurrent loop, which encoder and decoder share.


class Recurrence(nn.Module):
    """Runs one block again and again, on the tokens that have not halted.

    This is the unit to shard or place on a device. Ranks halt at different steps, so they would gather a sharded
    layer a different number of times and hang.
    """

    def __init__(self, config: UniversalTransformerConfig, steps: int, causal: bool) -> None:
        super().__init__()
        self.config, self.causal = config, causal
        self.is_last = causal or not config.is_encoder_decoder
        self.coordinates = Coordinates(config, steps, causal)
        self.entry = None
        if (size := config.embedding_size) is not None:
            self.entry = nn.Sequential(new_norm(config, size), nn.Linear(size, config.hidden_size, config.use_bias))
        self.prelude = nn.ModuleList(Layer(config, causal) for _ in range(config.num_prelude_layers))
        self.layers = nn.ModuleList(Layer(config, causal) for _ in range(config.layers_per_step))
        self.coda = nn.ModuleList(Layer(config, causal) for _ in range(config.num_coda_layers))
        self.halting = config.part("halting")(config)
        self.final_norm = new_norm(config) if config.norm_position == "pre" else nn.Identity()

    def loop(self, running: Running, block: Block, signals: Signals, cap: int, judge: Any) -> tuple[list[Halted], int]:
        """The paper's algorithm. Returns the tokens in the order they halted, and the last step that ran."""
        results = []
        for step in range(1, cap + 1):
            before = signals.add(running.state, running.tokens, step)
            state = block(before, running.tokens, step)
            verdict = judge(running, step, before, state)  # asks the halting rule
            halted, rest = running.advance(state, verdict, step, last=step == cap)
            if halted is not None:
                results.append(halted)
                # Tokens that still run, or that come later through the cache, go on attending to the halted ones.
                if step < cap and (rest is not None or block.caches):
                    block.freeze(signals.add(halted.state, halted.tokens, step + 1), halted.tokens)
            if rest is None:
                break
            running = rest
        return results, step

    def forward(
        self,
        embeddings: Tensor,
        places: Places,
        cap: int,
        call: Call,
        offset: Tensor | None = None,
        source: Source | None = None,
        cache: Cache | None = None,
    ) -> dict[str, Any]:
        position, positions = self.coordinates.positions, places.new(places.positions)
        if hasattr(position, "start"):
            embeddings = embeddings + position.start(positions).to(embeddings.dtype)
        if self.entry is not None:
            embeddings = self.entry(embeddings).to(embeddings.dtype)
        tokens = lay_out(embeddings, places.real, places.padding.lengths)
        if call.hidden_states:  # Zero at padding, and on the way to the output, for those who ask for its gradient.
            embeddings = tokens.unpack(tokens.pack(embeddings))
        state = tokens.pack(embeddings)
        signals = Signals(self.coordinates, positions if offset is None else positions + offset, cap, state)
        scene = Scene(self.config, position, places, source, self.causal, call.attentions)
        trace = Trace(call, scene, embeddings)
        first, looped, final = layer_caches(cache, len(self.prelude), len(self.layers))

        if self.prelude:
            state = _once(self.prelude, first, signals.add(state, tokens, 0), tokens, trace)
        if self.config.input_injection:
            signals.inject(tokens.unpack(state))
        block = Block(list(self.layers), looped, scene, trace)
        judge = _Judge(self, call, cap, trace, cached=cache is not None)
        halted, step = self.loop(Running(tokens, state, self.halting.start(state)), block, signals, cap, judge)
        block.close(step)
        trace.skip((cap - step) * len(self.layers))

        def finish(output: Tensor, caches: Sequence[LayerCache], trace: Trace) -> Tensor:
            state = tokens.pack(output).to(embeddings.dtype)
            return tokens.unpack(self.final_norm(_once(self.coda, caches, state, tokens, trace)))

        output, steps, costs = gather(tokens, halted)
        output = finish(output, final, trace)
        step_states = None
        if trace.outputs:
            if self.coda and cache is not None and (isinstance(places.past, Tensor) or places.past):
                raise ValueError("With a coda, each step's output needs a pass without a filled or static cache.")
            unseen = Trace(Call(), Scene(self.config, position, places, source, self.causal, False), embeddings)
            step_states = (*(finish(early, (), unseen) for early in trace.outputs[:-1]), *[output] * (cap - step + 1))
        cost = _row_costs(costs, steps)
        fields = {"last_hidden_state": output, "ponder_steps": steps, "ponder_cost": cost, "step_states": step_states}
        if self.training and source is not None:
            fields["token_costs"] = costs
        packed = places.documents is not None and not self.config.is_encoder_decoder
        if packed and costs is not None and (self.training or call.scored):
            fields["document_excess"] = places.document_means(costs) - cost[:, None]
        return {**fields, **trace.fields(cap)}


def _row_costs(costs: Tensor | None, steps: Tensor) -> Tensor:
    """Each row's mean over its tokens."""
    if costs is None:
        return torch.zeros(steps.shape[0], device=steps.device)
    return costs.sum(1) / (steps > 0).sum(1).clamp(min=1)


def _once(layers: Any, caches: Sequence[LayerCache], state: Tensor, tokens: Tokens, trace: Trace) -> Tensor:
    """Untied layers, before or after the loop."""
    if not layers:
        return state
    block = Block(list(layers), caches, trace.scene, trace)
    state = block(state, tokens, 1)
    block.close(1)
    return state


class _Judge:
    """Asks the halting rule about each step, and notes in the trace what a caller wants to see of that."""

    def __init__(self, recurrence: Recurrence, call: Call, cap: int, trace: Trace, cached: bool) -> None:
        self.rule, self.trace, self.is_last = recurrence.halting, trace, recurrence.is_last
        self.foreign = not is_built_in(type(self.rule))
        self.every_step = call.steps or (call.scored and recurrence.config.loss_at_every_step)
        threshold = recurrence.config.halting_threshold if call.threshold is None else call.threshold
        head = call.head if self.is_last else None
        through_norm = None if head is None else lambda state, tokens: head(recurrence.final_norm(state), tokens)
        known: dict[str, Any] = {
            "cap": cap,
            "extra": call.extra_steps,
            "threshold": threshold,
            "causal": recurrence.causal,
            "cached": cached,
        }
        self.step = partial(Step, head=through_norm, places=trace.scene.places, **known)

    def __call__(self, running: Running, number: int, before: Tensor, state: Tensor) -> Verdict:
        step = self.step(number=number, before=before, state=state, tokens=running.tokens)
        verdict = self.rule(step, running.memory)
        if self.foreign:
            check_verdict(verdict, self.rule, state.shape[0])
        self.trace.judged(verdict, state, running.tokens)
        if self.is_last and (self.every_step or verdict.loss_weight is not None):
            as_cap = verdict if step.last else self.rule(step._replace(cap=number), running.memory)
            self.trace.capped(running.blend(state, as_cap), running.tokens)
        return verdict


# ============================================ stacks.py =============================================
# The encoder and the decoder: they check and embed their input, then hand it to the loop.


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


# ========================================== pretrained.py ===========================================
# What all the models have in common: initialisation, loading and saving.


_INTERFACES = {"halting": HaltingRule, "transition": Transition, "position_embedding": PositionEmbedding}
_SPECIAL_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")
# By `is_encoder_decoder` and `is_decoder`.
_HOLDS = {
    (True, False): "an encoder and a decoder that reads it. Open it with `AutoModelForSeq2SeqLM` "
    "(`UniversalTransformerForSeq2SeqLM`; in lm-evaluation-harness, `backend=seq2seq`)",
    (False, True): "a decoder alone. Open it with `AutoModelForCausalLM` (`UniversalTransformerForCausalLM`)",
    (False, False): "an encoder alone. Open it with `AutoModel`, or a head on the encoder such as `{saved_as}`",
}


def _stacks_of(config: UniversalTransformerConfig) -> tuple[bool, bool]:
    return config.is_encoder_decoder, config.is_decoder and not config.is_encoder_decoder


class UniversalTransformerPreTrainedModel(PreTrainedModel):
    config: UniversalTransformerConfig
    config_class = UniversalTransformerConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _supports_sdpa = True
    _supports_attention_backend = True
    _can_compile_fullgraph = True
    _no_split_modules = ["Recurrence"]
    _skip_keys_device_placement = ["cache", "past_key_values"]
    stacks: tuple[str, ...] = ()  # "encoder", "decoder" or both. With neither, the config says.

    def __init__(self, config: UniversalTransformerConfig) -> None:
        if not isinstance(config, UniversalTransformerConfig) and config.model_type == self.config_class.model_type:
            # Transformers imports a local checkpoint's config file twice, and only this copy knows the parts.
            config = copy.copy(config)
            config.__class__ = UniversalTransformerConfig
        given = _stacks_of(config)
        flags = (len(self.stacks) == 2, self.stacks == ("decoder",)) if self.stacks else given
        # A copy if it differs, as the caller's may serve other heads.
        if (config.is_encoder_decoder, config.is_decoder) != flags:
            config = copy.deepcopy(config)
            config.is_encoder_decoder, config.is_decoder = flags
        config.validate()
        super().__init__(config)
        self._given_stacks, self._built_from, self._built_tied = given, config, config.tie_word_embeddings
        self._token_ids = {name: getattr(config, name) for name in _SPECIAL_TOKENS}

    def initialize_weights(self) -> None:
        users = [module for module in self.modules() if isinstance(module, Part) and not is_built_in(type(module))]
        waiting = [part for part in users if not getattr(part, "_is_hf_initialized", False)]
        super().initialize_weights()
        with torch.no_grad():
            for part in waiting:
                fill_as_written(part)

    def _init_weights(self, module: nn.Module) -> None:
        gain = getattr(module, "init_gain", 1.0)
        if isinstance(module, nn.Linear):
            init.normal_(module.weight, std=module.in_features**-0.5 * gain)
            if module.bias is not None:
                init.constant_(module.bias, getattr(module, "init_bias", 0.0))
        elif isinstance(module, nn.Conv2d):
            init.normal_(module.weight, std=module.kernel_size[1] ** -0.5)
        elif isinstance(module, nn.Embedding):
            of_tokens = isinstance(module, ScaledEmbedding)
            init.normal_(module.weight, std=1 / module.embedding_dim**0.5 if of_tokens else gain / 2)
        else:
            super()._init_weights(module)

    def _check_and_adjust_attn_implementation(self, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        if any(kind in (attn_implementation or "") for kind in ("flash", "flex", "paged")):
            raise ValueError(
                f"`attn_implementation={attn_implementation!r}` cannot take the masks that halted tokens need. Use "
                "'sdpa', which picks a fused kernel where it can, 'eager', or a function given to `AttentionInterface`."
            )
        return super()._check_and_adjust_attn_implementation(attn_implementation, *args, **kwargs)

    def _set_gradient_checkpointing(self, enable: bool = True, *args: Any, **kwargs: Any) -> None:
        function = kwargs.get("gradient_checkpointing_func")
        if isinstance(function, partial) and function.keywords.get("use_reentrant"):
            warnings.warn(
                "Reentrant checkpointing cannot serve a block that runs many times, so `use_reentrant=False` is used.",
                stacklevel=2,
            )
            kwargs["gradient_checkpointing_func"] = partial(function, use_reentrant=False)
        super()._set_gradient_checkpointing(enable, *args, **kwargs)

    def _adjust_missing_and_unexpected_keys(self, loading_info: Any) -> None:
        """Transformers would fill a stack that the checkpoint lacks with random weights."""
        vital = ("embed_tokens.weight", "recurrence.layers.0.transition_norm.weight")
        if self._given_stacks != _stacks_of(self.config) and any(k.endswith(vital) for k in loading_info.missing_keys):
            saved_as = (self.config.architectures or ["UniversalTransformerEncoderModel"])[0]
            holds = _HOLDS[self._given_stacks].format(saved_as=saved_as)
            raise ValueError(f"{type(self).__name__} cannot open this checkpoint, which holds {holds}.")
        super()._adjust_missing_and_unexpected_keys(loading_info)

    def check_config(self) -> None:
        """Refuses another object in the config's place, whose fields the stacks would never see."""
        if self.config is not self._built_from:
            for field in fields(UniversalTransformerConfig):
                if field.name in UniversalTransformerConfig.__annotations__:
                    require_as_built(
                        field.name, getattr(self.config, field.name), getattr(self._built_from, field.name)
                    )

    def _check_reloads_alike(self) -> None:
        config = self.config
        self.check_config()
        rows = getattr(self.get_input_embeddings(), "num_embeddings", config.vocab_size)
        require_as_built("vocab_size", config.vocab_size, rows)
        if (classes := getattr(getattr(self, "classifier", None), "out_features", None)) is not None:
            require_as_built("num_labels", config.num_labels, classes)
        if config.tie_word_embeddings != self._built_tied and (output := self.get_output_embeddings()) is not None:
            tied = output.weight is self.get_input_embeddings().weight
            require_as_built("tie_word_embeddings", config.tie_word_embeddings, tied)
        for module in self.modules():
            if isinstance(module, Stack):
                module.blueprint.check(config)
                if (table := module.recurrence.coordinates.steps) is not None:
                    built = table.num_embeddings - config.max_extra_steps
                    require_as_built(module.steps_name, getattr(config, module.steps_name), built)
            for name, interface in _INTERFACES.items():
                if isinstance(module, interface) and not is_same_part(type(module), config.part(name)):
                    raise ValueError(
                        f"The model holds a {type(module).__name__}, but `{name}={getattr(config, name)!r}` "
                        f"would reload as {config.part(name).__name__}. Register the class, and name it in the config."
                    )

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Saves as every model does, and adds the code."""
        self._check_reloads_alike()
        if self.should_save_on_this_rank(is_main_process):
            self.config.auto_map = {**getattr(self.config, "auto_map", {}), **AUTO_MAP}
            save_code(Path(save_directory))
        if isinstance(self, UniversalTransformerGenerationMixin):
            self._follow_token_ids()
            self._keep_call_settings()
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)

    def _get_files_timestamps(self, working_dir: str | os.PathLike[str]) -> dict[str, float]:
        """A push uploads the files that are not listed here or are newer, which must include the code."""
        listed = super()._get_files_timestamps(working_dir)
        return {name: time for name, time in listed.items() if name not in CODE_FILES}

    def _upload_modified_files(self, working_dir: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        add_credit(Path(working_dir) / "README.md", self.config)
        return super()._upload_modified_files(working_dir, *args, **kwargs)


# ============================================ riding.py =============================================
# Brings the ponder cost into the gradient when someone else computes the loss.
#
# The cost rides on the backward pass of the output states, as a mixture of experts' auxiliary loss does. It stays out
# if the loss has it already.


_OWN_LOSS = "To do that yourself, set `ponder_weight=0` and add your multiple of `outputs.ponder_loss`."


class _Ride(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.devices = settings, [None if cost is None else cost.device for cost in inputs[:4]]
        # Not views, which a caller could not change in place.
        return tuple(given.clone() for given in inputs[3:])

    @staticmethod
    def backward(ctx: Any, for_cost: Tensor | None, *for_states: Tensor | None) -> tuple[Tensor | None, ...]:
        weight, by_row, update, counted = ctx.settings
        reached = [(gradient != 0).any(-1) for gradient in for_states if gradient is not None]
        if for_cost is not None or not reached:
            return None, None, None, None, for_cost, *for_states
        # A token has a label if the loss depends on it. As in the model's own loss, a row counts once for each.
        labelled = torch.stack(reached).any(0)
        counts = labelled.any(1) * by_row if by_row else labelled.sum(1)
        if update is not None:
            factor = update.factor(counts.sum())
        elif counted:
            raise ValueError(
                "The ponder cost cannot be scaled like a loss that this trainer computes, as under DataParallel. "
                f"Launch a process for each device with `torchrun`. {_OWN_LOSS}"
            )
        else:
            factor = 1 / counts.sum().clamp(min=1)
            warnings.warn(
                "This loss lacks the ponder cost, so `ponder_weight` times its mean was added to the gradient. That is "
                f"right unless the loss is scaled, as for accumulation or float16. {_OWN_LOSS}",
                stacklevel=1,
            )
        for_rows = weight * factor * counts
        source, target, excess, whole = ctx.devices
        if target is None:
            for_excess = excess and (weight * factor * labelled).to(excess)
            return None, None, None, for_excess, for_rows.to(whole), *for_states
        real = labelled.flip(1).cumsum(1).flip(1) > 0
        for_target = real * (for_rows / real.sum(1).clamp(min=1))[:, None]
        return None, source and for_rows.to(source), for_target.to(target), None, None, *for_states


@outside_graphs("Without `labels`, the ponder cost joins the gradient outside the graph. Or set `ponder_weight=0`.")
def ride(output: Any, weight: float, by_row: int, counted: bool, source: Any = None, target: Any = None) -> None:
    """`counted` says that a trainer passed its count of labels.

    A seq2seq decoder without a mask gives its cost in two parts, that of each `source` row and each `target` token,
    since only the loss can tell where its padding begins.
    """
    states = {id(state): state for state in (output.last_hidden_state, *(output.step_states or ()))}
    settings = (weight, by_row, Update.running(), counted)
    costs = (source, target, output.get("document_excess"), output.ponder_cost)
    output.ponder_cost, *ridden = _Ride.apply(settings, *costs, *states.values())
    replaced = dict(zip(states, ridden, strict=True))
    output.last_hidden_state = ridden[0]
    if output.step_states is not None:
        output.step_states = tuple(replaced[id(state)] for state in output.step_states)


@outside_graphs("A loss at every step needs `labels`.")
def miss_labels(setting: str, counted: bool) -> None:
    """The loss at every step cannot ride along, since it needs the labels."""
    message = (
        f"{setting} trains on every step's logits, but the model got no `labels`. Let the model compute the loss, with "
        "`label_smoothing` in its config if you need that, or pass `output_steps=True` and score `step_logits`."
    )
    if counted or Update.running() is not None:
        raise ValueError(message)
    warnings.warn(message, stacklevel=2)


# ============================================= body.py ==============================================
# The stacks with no head, and what holds for a whole pass through them.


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


# ============================================= head.py ==============================================
# What every head does around its own layers: it reads the stacks' output, at every step if need be, and scores it.


_NOT_FOR_CALLERS = ("last_hidden_state", "ponder_cost", "step_states", "loss_weights", "document_excess")
# More logits than this are made in pieces, so that they are held once. In training, pieces slow the backward pass.
_MAX_LOGITS = {False: 2**23, True: 2**26}
_PIECES = 8


class Reading(NamedTuple):
    """How a head turns states into logits and each label's loss, and how many labels each row has."""

    read: Callable[[Tensor], tuple[Tensor, Tensor | None]]
    counts: Tensor | None = None  # None without labels
    labelled: Tensor | None = None  # Which tokens have one, if labels belong to tokens.


def _refuse_sharded_head(states: Tensor, tokens: Tokens) -> Tensor:
    """FSDP2 makes one unit of tied embeddings, and ranks that read it at different steps would hang."""
    raise ValueError(
        "Under FSDP, a halting rule cannot read a tied head in training, as `halting_in_training` does. "
        "Use DDP, or `tie_word_embeddings=False`."
    )


class Head(UniversalTransformerPreTrainedModel):
    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.model = UniversalTransformerModel(self.config)

    def logits_of(self, states: Tensor, tokens: Tokens) -> Tensor:
        """(count, width) -> (count, classes). A halting rule may ask for these at any step."""
        raise NotImplementedError

    def _is_sharded(self) -> bool:
        """Whether the head is a unit of FSDP2 in training. Then every rank must call it as often, or they hang."""
        return self.training and hasattr(self.get_output_embeddings(), "unshard")

    def begin(self, kwargs: dict[str, Any], scored: bool, *settings: Any) -> Call:
        self.check_config()
        head = _refuse_sharded_head if self._is_sharded() and self.config.tie_word_embeddings else self.logits_of
        return Call.of(self.config, kwargs, *settings)._replace(head=head, scored=scored)

    def by_token(self, body: Any, steps: Tensor | None, labels: Tensor | None, classes: int) -> Reading:
        """For a head with a label for each token. Padding, which `steps` marks, costs nothing and has zero logits."""
        states = body.last_hidden_state
        real = None if steps is None else (steps > 0).to(states.device)
        tokens = lay_out(states, real, getattr(body, "row_lengths", None))
        if labels is None:
            return Reading(lambda states: self._read_tokens(states, tokens, None, classes))
        check_shape("labels", labels, *states.shape[:2])
        targets = labels.to(states.device) if real is None else labels.to(states.device).masked_fill(~real, IGNORED)
        labelled = targets != IGNORED
        return Reading(lambda states: self._read_tokens(states, tokens, targets, classes), labelled.sum(1), labelled)

    def _read_tokens(
        self, states: Tensor, tokens: Tokens, labels: Tensor | None, classes: int
    ) -> tuple[Tensor, Tensor | None]:
        smoothing = self.config.label_smoothing
        if not isinstance(tokens, Packed) or tokens.index is None:
            logits = self.logits_of(tokens.pack(states), tokens).to(states.device)
            if isinstance(tokens, Dense) and tokens.mask is not None:
                logits = logits.masked_fill_(~tokens.mask[:, None], 0)
            logits = logits.view(*states.shape[:2], -1)
            return logits, None if labels is None else cross_entropy(logits, labels, smoothing)
        grid: Any = None
        losses = None
        large = len(tokens.index) * classes > _MAX_LOGITS[self.training]
        for part in tokens.index.chunk(_PIECES if large and not self._is_sharded() else 1):
            piece = Packed(tokens.batch, tokens.length, index=part)
            logits = self.logits_of(piece.pack(states), piece).to(states.device)
            if labels is not None:
                losses = piece.unpack(cross_entropy(logits, piece.pack(labels), smoothing), losses)
            grid = piece.unpack(logits) if grid is None else piece.put(grid, logits)
        return grid, losses

    def finish(self, body: Any, call: Call, reading: Reading, items: Any) -> tuple[dict[str, Any], Tensor]:
        """The fields of the head's output, and `ponder_loss`."""
        fields = {name: value for name, value in body.items() if name not in _NOT_FOR_CALLERS}
        fields["logits"], losses = reading.read(body.last_hidden_state)
        stepwise = losses is not None and (self.config.loss_at_every_step or body.loss_weights is not None)
        if call.steps or stepwise:
            # Once all tokens have halted, the further steps hold the last one's very tensor.
            last, known = (fields["logits"], losses), None if self._is_sharded() else body.last_hidden_state
            steps = [last if states is known else reading.read(states) for states in body.step_states[:-1]] + [last]
            if call.steps:
                fields["step_logits"] = tuple(logits for logits, _ in steps)
            if stepwise:
                losses = self._over_steps(torch.stack([each for _, each in steps], dim=-1), body, call)  # type: ignore[misc]
        if losses is None or reading.counts is None:
            return fields, body.ponder_loss
        weight, cost = self.model.ponder_weight(), cost_by_labels(body, reading.labelled)
        fields["loss"], ponder_loss = total_loss(losses.sum(), reading.counts, cost, weight, items)
        return fields, ponder_loss

    def _over_steps(self, losses: Tensor, body: Any, call: Call) -> Tensor:
        """(batch, labels, steps) -> (batch, labels)"""
        if self.config.loss_at_every_step:
            return losses.mean(-1)
        weights = body.loss_weights.to(losses.device)
        if call.by_row:
            weights = weights.sum(1, keepdim=True) / (body.ponder_steps > 0).sum(1).clamp(min=1)[:, None, None]
        return (losses * weights).sum(-1)

    def result(self, kind: Callable[..., Any], body: Any, call: Call, reading: Reading, items: Any) -> Any:
        fields, ponder_loss = self.finish(body, call, reading, items)
        return with_ponder_loss(kind(**fields), ponder_loss, self.training or call.scored)


# =========================================== pipeline.py ============================================
# The `text2text-generation` pipeline, which Transformers 5 no longer has.


_STOCK_NAME = "text2text-generation"
_OWN_NAME = "universal-transformer"


class UniversalTransformerPipeline(Pipeline):
    """Text in, `{"generated_text": ...}` out. Further keywords go to `generate`.

    With `return_ponder_steps=True`, a result also has the tokens of both sides and the steps that each took.
    """

    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_video_processor = _load_feature_extractor = False
    _pipeline_calls_generate = True
    _default_generation_config = GenerationConfig(max_new_tokens=256)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A text gives a list of results. A list of texts gives a result each, or a list each if there are several."""
        if isinstance(inputs, str):
            return super().__call__(inputs, *args, **kwargs)
        if hasattr(inputs, "column_names"):
            raise TypeError("Pass one column of the data set, such as `dataset['source']`.")
        if isinstance(inputs, list | tuple):
            results = super().__call__(list(inputs), *args, **kwargs) if inputs else []
            return [result[0] for result in results] if all(len(result) == 1 for result in results) else results
        if not isinstance(inputs, torch.utils.data.Dataset | dict | bytes) and hasattr(inputs, "__iter__"):
            inputs = (text for text in inputs)  # The base class streams only generators and torch's data sets.
        return super().__call__(inputs, *args, **kwargs)

    def save_pretrained(self, save_directory: Any, **kwargs: Any) -> None:
        # The base class would write `custom_pipelines`, which demands `trust_remote_code` even from our own users.
        self.model.save_pretrained(save_directory, **kwargs)
        self.tokenizer.save_pretrained(save_directory, **kwargs)

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        def pop(*names: str) -> dict[str, Any]:
            return {name: kwargs.pop(name) for name in names if name in kwargs}

        pop("return_text")  # Text is what comes out anyway, unless `return_tensors` is set.
        reading, writing = pop("truncation"), pop("return_tensors", "clean_up_tokenization_spaces")
        return reading, {**kwargs.pop("generate_kwargs", {}), **kwargs}, writing

    def preprocess(self, text: Any, truncation: bool = False) -> dict[str, Tensor]:
        if not isinstance(text, str):
            raise TypeError(f"The pipeline takes strings, got {type(text).__name__}.")
        encoded = self.tokenizer(
            (self.prefix or "") + text, truncation=truncation, return_attention_mask=True, return_tensors="pt"
        )
        return {name: encoded[name] for name in ("input_ids", "attention_mask")}

    def _forward(
        self, inputs: dict[str, Tensor], return_ponder_steps: bool = False, **kwargs: Any
    ) -> dict[str, Tensor]:
        kwargs, settings = generation_arguments(self, kwargs)
        if settings.get("stop_strings"):
            kwargs.setdefault("tokenizer", self.tokenizer)
        if return_ponder_steps:
            if not hasattr(self.model.config, "halting"):
                raise ValueError("`return_ponder_steps` needs a Universal Transformer.")
            kwargs.update(return_ponder_steps=True, return_dict_in_generate=True)
        generated: Any = self.model.generate(**inputs, **kwargs)
        sequences = generated if isinstance(generated, Tensor) else generated.sequences
        # A row ends with its first end token. What follows is filler, whose length depends on the batch.
        ends = torch.tensor(settings.get("eos_token_id") if settings.get("eos_token_id") is not None else [-1])
        is_end = torch.isin(sequences[:, 1:], ends.to(sequences.device))
        outputs = {"output_ids": sequences[:, 1:], "output_mask": is_end.cumsum(1) - is_end.long() == 0}

        batch = len(inputs["input_ids"])
        if return_ponder_steps:
            outputs.update({name: rows.repeat_interleave(len(sequences) // batch, 0) for name, rows in inputs.items()})
            outputs.update(input_steps=generated.encoder_ponder_steps, output_steps=generated.decoder_ponder_steps)
            outputs["output_mask"] &= generated.decoder_ponder_steps > 0  # A stop string ends a row too.
        return {name: value.unflatten(0, (batch, -1)) for name, value in outputs.items()}

    def postprocess(
        self, outputs: dict[str, Tensor], return_tensors: bool = False, clean_up_tokenization_spaces: bool = False
    ) -> list[dict[str, Any]]:
        results = []
        for number in range(outputs["output_ids"].shape[1]):
            row = {name: value[0, number] for name, value in outputs.items()}
            ids = row["output_ids"][row["output_mask"]]
            if return_tensors:
                result: dict[str, Any] = {"generated_token_ids": ids}
            else:
                cleaning = {"clean_up_tokenization_spaces": clean_up_tokenization_spaces}
                result = {"generated_text": self.tokenizer.decode(ids, skip_special_tokens=True, **cleaning)}
            if "input_steps" in row:
                real = row["attention_mask"].bool()
                result["input_tokens"] = self.tokenizer.convert_ids_to_tokens(row["input_ids"][real].tolist())
                result["encoder_ponder_steps"] = row["input_steps"][real].tolist()
                result["generated_tokens"] = self.tokenizer.convert_ids_to_tokens(ids.tolist())
                result["decoder_ponder_steps"] = row["output_steps"][row["output_mask"]].tolist()
            results.append(result)
        return results


def register_pipeline() -> None:
    """Registers both task names, except one that is taken already."""
    registry = pipelines.PIPELINE_REGISTRY
    for task in (_OWN_NAME, _STOCK_NAME):
        if task not in registry.get_supported_tasks():
            registry.register_pipeline(task, UniversalTransformerPipeline, pt_model=AutoModelForSeq2SeqLM, type="text")
    # `pipeline()` refuses a name on this list before it looks in the registry.
    REMOVED_TASKS.pop(_STOCK_NAME, None)


# ========================================= registration.py ==========================================
# Enters the model in the lists by which other libraries know what to do with it.


def register_with_libraries() -> None:
    register_pipeline()
    name = UniversalTransformerConfig.model_type
    # Under `label_smoothing_factor`, Trainer shifts the labels only for the classes on this list.
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault(name, AUTO_CLASSES["AutoModelForCausalLM"])
    try:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as lora_targets
    except ImportError:
        return
    lora_targets.setdefault(name, ["q_proj", "v_proj"])


# ================================ modeling_universal_transformer.py =================================
# The heads of the Universal Transformer (Dehghani et al., 2019). The loop itself is in `model/recurrence.py`.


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
