# Part of transformers-ut (Apache-2.0), joined from its sources. The loop is in `Recurrence`; the heads come last.

from .configuration_universal_transformer import CALL_SETTINGS, PARTS, REGISTER, UniversalTransformerConfig, check_count, check_field, part_name

import warnings
import torch.nn.functional as F
import torch.distributed as dist
import torch
import sys
import symtable
import re
import os
import math
import linecache
import inspect
import hashlib
import copy
import builtins
import ast
from typing import Any, NoReturn
from typing import Any, NamedTuple
from typing import Any
from types import ModuleType
from types import FrameType
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils import cached_file
from transformers.utils import ModelOutput, can_return_tuple, logging
from transformers.tokenization_utils_base import LARGE_INTEGER
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.cache_utils import Cache, StaticCache
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache, StaticCache, StaticLayer
from transformers.cache_utils import Cache
from transformers.activations import ACT2FN
from transformers import modeling_utils, pipelines
from transformers import modeling_outputs as stock
from transformers import initialization as init
from transformers import PreTrainedModel
from transformers import PreTrainedConfig
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList
from transformers import GenerationConfig
from transformers import AutoModelForSeq2SeqLM, GenerationConfig, Pipeline, pipelines
from torch.utils.checkpoint import checkpoint
from torch.utils._pytree import tree_map
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch import nn
from torch import Tensor, nn
from torch import Tensor
from pathlib import Path
from inspect import signature
from functools import partial
from functools import lru_cache
from functools import cache
from dataclasses import dataclass
from contextvars import ContextVar
from contextlib import AbstractContextManager, contextmanager, nullcontext
from collections.abc import Callable, Sequence
from collections.abc import Callable, Iterator, Sequence
from collections.abc import Callable
from collections import defaultdict
from collections import OrderedDict
from collections import Counter


# ============================================ outputs.py ============================================
# Transformers' output classes, with the loop's fields added at the end so that tuples keep their usual order.
#
# `ponder_steps` is (batch, length) and 0 at padding. `ponder_cost` is each row's mean of N + R, summed over the stacks.
# `ponder_loss` is the weighted mean of the rows' costs, before `ponder_weight`.


# Transformers 5.24.1 renamed `past_key_values`. Our arguments and outputs answer to both names on every release.
CACHE = "cache" if "cache" in stock.BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"


def new_output(kind: Any, values: dict[str, Any]) -> Any:
    """`kind(**values)`. The stock constructor lists all fields for each of them, which slows decoding."""
    if torch.compiler.is_compiling():
        return kind(**values)
    output = kind.__new__(kind)
    for name in sorted(values, key=list(kind.__dataclass_fields__).index):
        if values[name] is not None:
            OrderedDict.__setitem__(output, name, values[name])
    vars(output).update(values)
    return output


class _HasCache:
    if CACHE != "cache":
        cache = property(lambda self: self.past_key_values)


def with_ponder_loss(output: Any, ponder_loss: Tensor, listed: bool) -> Any:
    """Sets `ponder_loss`, as an attribute only unless `listed`: pipelines split every listed field by row."""
    (setattr if listed else object.__setattr__)(output, "ponder_loss", ponder_loss)
    return output


@dataclass
class StackOutput(stock.BaseModelOutputWithPastAndCrossAttentions, _HasCache):
    ponder_steps: Tensor | None = None
    ponder_cost: Tensor | None = None
    ponder_loss: Tensor | None = None  # None from a bare encoder: beam search repeats every field along the batch.
    step_states: tuple[Tensor, ...] | None = None
    halting_weights: Tensor | None = None
    final_state: Tensor | None = None
    exit_probabilities: Tensor | None = None
    # For a loss:
    loss_weights: Tensor | None = None
    label_cost: Tensor | None = None  # (batch, length): what each token's label brings, if not its row's cost
    router_logits: tuple[Tensor, ...] | None = None
    # What a decoder needs to know of its source, where the attention mask does not tell it:
    positions: Tensor | None = None
    segment_ids: Tensor | None = None


@dataclass
class Seq2SeqModelOutput(stock.Seq2SeqModelOutput, _HasCache):
    encoder_ponder_steps: Tensor | None = None
    decoder_ponder_steps: Tensor | None = None
    ponder_cost: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_states: tuple[Tensor, ...] | None = None
    encoder_halting_weights: Tensor | None = None
    decoder_halting_weights: Tensor | None = None
    final_state: Tensor | None = None
    exit_probabilities: Tensor | None = None
    loss_weights: Tensor | None = None
    label_cost: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None


@dataclass
class Seq2SeqLMOutput(stock.Seq2SeqLMOutput, _HasCache):
    encoder_ponder_steps: Tensor | None = None
    decoder_ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_logits: tuple[Tensor, ...] | None = None
    encoder_halting_weights: Tensor | None = None
    decoder_halting_weights: Tensor | None = None
    final_state: Tensor | None = None
    exit_probabilities: Tensor | None = None


@dataclass
class CausalLMOutput(stock.CausalLMOutputWithPast, _HasCache):
    ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_logits: tuple[Tensor, ...] | None = None
    halting_weights: Tensor | None = None
    final_state: Tensor | None = None
    exit_probabilities: Tensor | None = None
    aux_loss: Tensor | None = None


@dataclass
class ClassifierOutput(stock.SequenceClassifierOutput):
    ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_logits: tuple[Tensor, ...] | None = None
    halting_weights: Tensor | None = None
    final_state: Tensor | None = None
    exit_probabilities: Tensor | None = None


@dataclass
class AnswerOutput(stock.QuestionAnsweringModelOutput):
    ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_logits: tuple[Tensor, ...] | None = None  # Each is (batch, length, 2): the start's, then the end's.
    halting_weights: Tensor | None = None
    final_state: Tensor | None = None
    exit_probabilities: Tensor | None = None


# ============================================ compat.py =============================================
# What differs between the releases of Transformers and torch that we support.


def warns_of_old_cache_name(forward: Any) -> Any:
    """As Transformers' own models do, on the releases that have renamed `past_key_values`."""
    return deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")(forward) if CACHE == "cache" else forward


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


# Without it, the oneDNN kernel stays off.
cpu_capabilities: Callable[[], Any] = getattr(torch.cpu, "get_capabilities", dict)


# ========================================== validation.py ===========================================
# Turns bad input into an error that names the cause, before any work is done.


IGNORED = -100  # The label that Transformers leaves out of a loss.
# Trainer, tokenizers, pipelines and decoding loops send these to every model.
_WITHOUT_EFFECT = ("num_items_in_batch", "special_tokens_mask", "offset_mapping", "length", "cache_position")
# Collators that pack documents send these beside `position_ids`, which say the same.
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")

# These shape the modules. All other fields are read at each call, so a change takes effect.
_ARCHITECTURE = """
    hidden_size intermediate_size num_attention_heads num_key_value_heads head_size hidden_act transition self_attention
    qk_norm qk_bias norm_position norm_type norm_eps use_bias scale_embedding embedding_size type_vocab_size pooling
    keep_pooler layers_per_step num_prelude_layers num_coda_layers input_injection norm_between_steps norm_before_coda
    halting halting_bias position_embedding step_embedding sinusoid_base is_encoder_decoder is_decoder
"""

is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)  # Old torch lacks it.


def require_as_built(name: str, value: Any, built: Any) -> None:
    if value != built:
        raise ValueError(
            f"`config.{name}` is {value!r}, but the model was built with {built!r}. Set it back, or build another "
            f"model, for instance with `from_pretrained(..., {name}={value!r})`."
        )


def check_same_config(config: UniversalTransformerConfig, built: UniversalTransformerConfig) -> None:
    """Refuses another object in the config's place, whose fields the stacks would never see."""
    if config is not built:
        for name in UniversalTransformerConfig.__annotations__:
            require_as_built(name, getattr(config, name), getattr(built, name))


class ConfigSnapshot:
    """Keeps a config true to the model that was built from it."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        self.built = {name: getattr(config, name) for name in _ARCHITECTURE.split()} | config.part_settings()
        self.checked = dict(config.__dict__)

    def check(self, config: UniversalTransformerConfig) -> None:
        compiling = torch.compiler.is_compiling()
        if not compiling and config.__dict__ == self.checked:
            return
        for name, built in self.built.items():
            # Not `getattr`, which Transformers slows down, and a compiled graph's guards would call for each token.
            require_as_built(name, config.__dict__.get(name, built), built)
        if not compiling:
            config.check_fields()
            self.checked = dict(config.__dict__)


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

    mask: Tensor | None = None  # (batch, keys), True at tokens. None if there is no padding.
    lengths: list[int] | None = None  # How many tokens each row has among the new places, if that can be read.
    gaps: bool = False  # Whether padding may stand before a token, and not just on the right.
    holes: bool = False  # Whether it may stand between two tokens.


class MaskValues(NamedTuple):
    """An attention mask whose last `new` places are this call's."""

    name: str
    values: Tensor
    new: int

    def measure(self) -> list[Tensor]:
        mask = self.values.bool()
        resumes = (mask[:, 1:] > mask[:, :-1]).sum(1)
        flags = ((self.values != mask).any(), resumes.any(), (resumes + mask[:, 0] > 1).any(), mask.all())
        return [torch.stack(flags), mask[:, -self.new :].sum(1)]

    def judge(self, values: list[int]) -> Padding:
        invalid, gaps, holes, full, *lengths = values
        if invalid:
            low, high = self.values.min().item(), self.values.max().item()
            raise ValueError(f"`{self.name}` must be 1 at tokens and 0 at padding, got values from {low} to {high}.")
        return Padding() if full else Padding(self.values.bool(), lengths, bool(gaps), bool(holes))


class CacheRoom(NamedTuple):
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


def inspect_inputs(*inputs: Ids | MaskValues | CacheRoom | None) -> list[Padding]:
    """Checks the values of all the inputs with one wait for the device, and returns what each mask says."""
    given = [item for item in inputs if item is not None]
    if given and not can_read(given[0].values):
        unread = [item if isinstance(item, MaskValues) else None for item in inputs]
        return [Padding() if mask is None else Padding(mask.values.bool(), None, True, True) for mask in unread]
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


def mask_of(name: str, mask: Tensor | None, batch: int, past: int, length: int) -> MaskValues | None:
    if mask is None:
        return None
    if mask.shape != (batch, past + length):
        raise ValueError(
            f"`{name}` must have the shape {(batch, past + length)}, an entry for each token, cached ones included; "
            f"got {tuple(mask.shape)}."
        )
    return MaskValues(name, mask, length)


def refuse_unknown(kwargs: dict[str, Any], position_ids: Tensor | None) -> None:
    """Refuses a further keyword that would be dropped to any effect."""
    for name, value in kwargs.items():
        if value is None or name in _WITHOUT_EFFECT or (name in _BOUNDARIES and position_ids is not None):
            continue
        advice = " It tells documents apart by `position_ids`." if name in _BOUNDARIES else ""
        raise TypeError(f"The Universal Transformer takes no argument `{name}`.{advice}")


# ============================================ packing.py ============================================
# The layouts of the running tokens. All hold them as the rows of a matrix, and give the same results.


Rows = Tensor | slice | None  # Some rows of a tensor; None is all of them.

# Below this many tokens times width squared, an accelerator spends its time launching kernels, and packing adds some.
_MIN_WORK_TO_PACK = 2**34
# Elsewhere attention keeps the batch's shape at every step, since cuDNN plans anew for each shape that it meets.
_SHRINKS_ON = ("cpu",)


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

    def padding_mask(self, device: torch.device) -> Tensor:
        """(batch, length): True at these tokens."""
        return self.unpack(self.pack(torch.ones(self.batch, self.length, dtype=torch.int32, device=device))) > 0

    def split(self, halts: Tensor | bool, last: Tensor | bool) -> tuple["Tokens | None", "Tokens | None"]:
        """The tokens that halt and those that run on, or None for none. At the `last` step all halt."""
        if last is True or halts is True:
            return self, None
        if last is False and halts is False:
            return None, self
        return self._split(halts if last is False else halts | last)  # type: ignore[arg-type]

    def _split(self, halts: Tensor) -> tuple["Tokens | None", "Tokens | None"]:
        """A step's one wait for the device."""
        raise NotImplementedError

    def narrow(self, part: "Tokens", matrix: Tensor, otherwise: Tensor | None = None) -> Tensor:
        """The matrix for one part of a split. Rows that are held outside the part take their value in `otherwise`."""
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
    def of(cls, padding_mask: Tensor, lengths: list[int]) -> "Packed":
        count = sum(lengths)
        if count == padding_mask.numel():
            return cls(*padding_mask.shape)
        return cls(
            len(lengths), padding_mask.shape[1], lengths, (~padding_mask).flatten().int().argsort(stable=True)[:count]
        )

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
        flat, matrix = grid.flatten(0, 1), matrix.to(grid.dtype)
        flat = flat.index_put_((self.index,), matrix) if flat.is_mps else flat.index_copy_(0, self.index, matrix)
        return flat.view(grid.shape)

    def _split(self, halts: Tensor) -> tuple[Tokens | None, Tokens | None]:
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

    def compact(self, copies: int = 1, shrink: bool = True) -> tuple[Tokens, Rows]:
        batch, length, index, lengths = self.batch // copies, self.length * copies, self.index, self.lengths or []
        whole = self if copies == 1 else Packed(batch, length, index=index)
        if index is None or not shrink or index.device.type not in _SHRINKS_ON or not any(lengths):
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
class Gathered(Packed):
    """Packed in an exported graph, which finds the rows by itself. Attention takes the whole batch's grid."""

    def pack(self, grid: Tensor) -> Tensor:
        return take(Tokens.pack(self, grid), self.index)

    def _split(self, halts: Tensor) -> tuple[Tokens | None, Tokens | None]:
        assert self.index is not None
        halts = halts.flatten().expand(self.index.shape)
        leaving, staying = halts.nonzero().flatten(), (~halts).nonzero().flatten()
        return self._gathered(leaving), self._gathered(staying)

    def _gathered(self, origin: Tensor) -> "Gathered":
        return Gathered(self.batch, self.length, None, take(self.index, origin), origin)  # type: ignore[arg-type]

    def overwrite(self, grid: Tensor | None, matrix: Tensor) -> Tensor:
        return self.unpack(matrix, grid)

    def put(self, grid: Tensor, matrix: Tensor) -> Tensor:
        return grid.flatten(0, 1).index_put((self.index,), matrix.to(grid.dtype)).view(grid.shape)  # type: ignore[arg-type]


@dataclass(eq=False)
class Dense(Tokens):
    """Every place has a row, and a mask says which count. Shapes never change, as graphs and export need."""

    mask: Tensor | None = None  # (batch * length). None is all of them.

    def _where(self, matrix: Tensor, otherwise: Tensor | None) -> Tensor:
        if self.mask is None:
            return matrix
        mask = self.mask.view(-1, *[1] * (matrix.dim() - 1))
        return matrix.masked_fill(~mask, 0) if otherwise is None else torch.where(mask, matrix, otherwise)

    def unpack(self, matrix: Tensor, onto: Tensor | None = None) -> Tensor:
        matrix = self._where(matrix, None if onto is None else onto.flatten(0, 1))
        return matrix.view(self.batch, self.length, *matrix.shape[1:])

    def _split(self, halts: Tensor) -> tuple[Tokens | None, Tokens | None]:
        halts = halts.view(-1).expand(self.batch * self.length)
        leaving, staying = (halts, ~halts) if self.mask is None else (halts & self.mask, ~halts & self.mask)
        if can_read(halts):
            some_leave, some_stay = torch.stack((leaving, staying)).any(1).tolist()
            if not (some_leave and some_stay):
                return (None, self) if some_stay else (self, None)
        return Dense(self.batch, self.length, leaving), Dense(self.batch, self.length, staying)

    def narrow(self, part: Any, matrix: Tensor, otherwise: Tensor | None = None) -> Tensor:
        return matrix if otherwise is None or part is self else part._where(matrix, otherwise)


def packing_pays(states: Tensor) -> bool:
    batch, length, width = states.shape
    return can_read(states) and (states.is_cpu or batch * length * width**2 >= _MIN_WORK_TO_PACK)


def lay_out(states: Tensor, padding_mask: Tensor | None, lengths: list[int] | None) -> Tokens:
    """The tokens of (batch, length, width), in the layout that is faster for the device and the size."""
    batch, length, _ = states.shape
    if packing_pays(states):
        if padding_mask is None:
            return Packed(batch, length)
        if lengths is not None:
            return Packed.of(padding_mask, lengths)
    # A copy, since a graph's loop cannot read two views of one tensor.
    return Dense(batch, length, None if padding_mask is None else padding_mask.flatten().clone())


# ============================================= masks.py =============================================
# Attention metadata: the positions, padding and segment ids of a pass, and the masks that follow from them.


# A mask with more entries than this is made for a block of queries at a time, so that memory is linear in length.
_MAX_MASK = {"cpu": 2**21}
_MAX_MASK_ELSEWHERE = 2**26
_MIN_BLOCK = 128


class Mask(NamedTuple):
    """How the running tokens see one set of keys. Their queries lie in `grid`, which keeps the batch's `rows`."""

    grid: Tokens
    rows: Rows = None
    is_causal: bool = False  # With no bias, every key is seen, or with this every earlier one.
    attention_sink: bool = False
    bias: Tensor | None = None  # (rows, heads, queries, keys), each of the first three perhaps 1: added to the scores
    of_block: Callable[[int, int], Tensor] | None = None  # For long rows, in its place: that of some queries.
    block_size: int = 0


class AttentionMetadata(NamedTuple):
    """Describes the places that a stack's tokens can attend to: `past` cached ones, then `length` new ones.

    Tensors are (batch or 1, keys). With a static cache there are more keys behind, and `past` is a tensor.
    """

    padding: Padding
    positions: Tensor
    length: int
    past: int | Tensor = 0
    segment_ids: Tensor | None = None  # The documents of a row, from 0. None if no row has more than one.
    causal: bool = False
    source: "AttentionMetadata | None" = None  # that of the encoder's output
    copies: int = 1  # How many consecutive rows share each row of the source, as beams do.
    # Set by `for_pass`:
    config: Any = None
    implementation: str = "sdpa"  # of attention
    attention_function: Any = None  # What `AttentionInterface` has under that name; None for "eager".
    output_attentions: bool = False
    all_rotary: tuple[Tensor, Tensor] | None = None  # cos and sin, (batch or 1, length, 1, head size)
    # Set by `for_tokens`:
    tokens: Any = None
    rotary: tuple[Tensor, Tensor] | None = None
    self_mask: Mask | None = None
    cross_mask: Mask | None = None

    @classmethod
    def counted(
        cls, padding: Padding, keys: int, length: int, past: int | Tensor, device: torch.device, causal: bool = False
    ) -> "AttentionMetadata":
        """Padding does not count, so padding on the left moves no token."""
        if padding.mask is None or not padding.gaps:
            return cls(padding, torch.arange(keys, device=device)[None], length, past, causal=causal)
        return cls(padding, (padding.mask.cumsum(1) - 1).clamp(min=0), length, past, causal=causal)

    def at(self, positions: Tensor) -> "AttentionMetadata":
        """With the caller's positions, in which a restart begins a new document."""
        positions = positions.long()
        segment_ids = _restarts(positions, self._is_token(positions)).cumsum(1)
        if can_read(positions):
            lowest, several = torch.stack(((positions * self._is_token(positions)).min(), segment_ids.max())).tolist()
            if lowest < 0:
                raise ValueError(f"`position_ids` must not be negative, got {lowest}.")
            if not several:
                return self._replace(positions=positions.clamp(min=0))
        return self._replace(positions=positions.clamp(min=0), segment_ids=segment_ids)

    def restarted(self, separators: Tensor) -> "AttentionMetadata":
        """With the token after each separator at position 0 again, in the same document."""
        is_token, positions = self._is_token(separators), self.positions.expand_as(separators)
        begins = _restarts(positions, is_token)
        passed = _latest((positions + 1) * separators, is_token & (separators | begins), 0)
        return self._replace(positions=(positions - passed * ~begins).clamp(min=0))

    def every(self, copies: int) -> "AttentionMetadata":
        """One of each `copies` consecutive rows."""
        mask, lengths = self.padding.mask, self.padding.lengths
        return self._replace(
            padding=self.padding._replace(
                mask=None if mask is None else mask[::copies], lengths=lengths and lengths[::copies]
            ),
            positions=self.positions[::copies],
            segment_ids=None if self.segment_ids is None else self.segment_ids[::copies],
        )

    def for_pass(
        self, config: UniversalTransformerConfig, position: Any, output_attentions: bool, dtype: torch.dtype
    ) -> "AttentionMetadata":
        rotary = None
        if config.self_attention and hasattr(position, "angles"):
            angles = position.angles(self.new(self.positions))[:, :, None]
            cos, sin = (
                (angles.cos() * position.rotary_scale).to(dtype),
                (angles.sin() * position.rotary_scale).to(dtype),
            )
            rotary = torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)
        name = config._attn_implementation
        return self._replace(
            config=config,
            implementation=name,
            attention_function=ALL_ATTENTION_FUNCTIONS.get_interface(name, None),
            output_attentions=output_attentions,
            all_rotary=rotary,
        )

    def for_tokens(self, tokens: Tokens, position: Any, like: Tensor) -> "AttentionMetadata":
        """With the masks of the running tokens, which change only when some halt."""
        if self.tokens is tokens:
            return self
        if self.tokens is not None and not isinstance(tokens, Packed):  # Dense queries never move.
            return self._replace(tokens=tokens)
        new = self._replace(tokens=tokens, rotary=self.rotary_of(tokens))
        if isinstance(tokens, Gathered):  # Its queries go back to their places, so the biases hold.
            own, cross = (mask and mask._replace(grid=tokens) for mask in (self.self_mask, self.cross_mask))
            return new._replace(self_mask=own, cross_mask=cross)
        return new._replace(
            self_mask=_self_attention_mask(new, position, like) if self.config.self_attention else None,
            cross_mask=None if self.source is None else _cross_attention_mask(new, self.source, position, like),
        )

    def rotary_of(self, tokens: Tokens) -> tuple[Tensor, Tensor] | None:
        return None if self.all_rotary is None else (tokens.pack(self.all_rotary[0]), tokens.pack(self.all_rotary[1]))

    def columns(self) -> Tensor:
        """(length): the new tokens' places among the keys."""
        return torch.arange(self.length, device=self.positions.device) + self.past

    def new(self, grid: Tensor) -> Tensor:
        """(batch, keys) -> (batch, length)"""
        if isinstance(self.past, Tensor):
            return grid.index_select(1, self.columns())
        return grid[:, self.past :] if self.past else grid

    @property
    def new_padding_mask(self) -> Tensor | None:
        """(batch, length): which new places hold a token. None if all do."""
        return None if self.padding.mask is None else self.new(self.padding.mask)

    def segment_lengths(self) -> Tensor:
        """For each new place, how many tokens its document has."""
        is_token = self._is_token(self.positions)
        if self.segment_ids is None:
            return is_token.sum(1, keepdim=True).expand(-1, self.length)
        return self.new(_sizes(self.segment_ids, is_token).gather(1, self.segment_ids))

    def segment_means(self, values: Tensor) -> Tensor:
        """For each new place, the mean of its document's `values`, which are 0 at padding."""
        assert self.segment_ids is not None
        segment_ids = self.new(self.segment_ids)
        sums = values.new_zeros(self.segment_ids.shape).scatter_add(1, segment_ids, values)
        return sums.gather(1, segment_ids) / self.segment_lengths().clamp(min=1)

    def remaining(self) -> Tensor:
        """How many tokens follow each one, until the row ends or its positions restart."""
        is_token = self._is_token(self.positions)
        runs = _restarts(self.positions.expand_as(is_token), is_token).cumsum(1)
        return _sizes(runs, is_token).cumsum(1).gather(1, runs) - is_token.cumsum(1)

    def windows(self, before: int, after: int) -> tuple[Tensor, Tensor]:
        """(batch, length, window): the flat places of the tokens around each new one, and which are in its document."""
        batch, keys, device = self.tokens.batch, self.positions.shape[1], self.positions.device
        is_token = self._is_token(self.positions).expand(batch, -1)
        rank = is_token.cumsum(1)  # of tokens, from 1
        flat = torch.arange(batch * keys, device=device).view(batch, keys)
        by_rank = flat.new_zeros(batch, keys + 1).scatter(1, rank * is_token, flat)
        wanted = self.new(rank)[..., None] + torch.arange(-before, after + 1, device=device)
        places = by_rank.gather(1, wanted.clamp(0, keys).flatten(1)).view(wanted.shape)
        inside = (wanted >= 1) & (wanted <= rank[:, -1:, None])
        if self.segment_ids is not None:
            segment_ids = self.segment_ids.expand(batch, -1)
            inside = inside & (segment_ids.flatten()[places] == self.new(segment_ids)[..., None])
        return places, inside

    def _is_token(self, like: Tensor) -> Tensor:
        return torch.ones_like(like, dtype=torch.bool) if self.padding.mask is None else self.padding.mask


def _latest(values: Tensor, marked: Tensor, default: int) -> Tensor:
    """For each place of (batch, length), the value at the nearest marked place before it."""
    rank = marked.cumsum(1)
    table = F.pad(torch.full_like(rank, default), (0, 1), value=default)
    return table.scatter(1, rank * marked, torch.where(marked, values, default)).gather(1, rank - marked.long())


def _restarts(positions: Tensor, is_token: Tensor) -> Tensor:
    """Where a token's position is no higher than that of the token before it."""
    return is_token & (positions <= _latest(positions, is_token, -1))


def _sizes(runs: Tensor, is_token: Tensor) -> Tensor:
    """How many tokens each numbered run of a row has, by its number."""
    return torch.zeros_like(runs, dtype=torch.int32).scatter_add(1, runs, is_token.int()).long()


def _self_attention_mask(metadata: AttentionMetadata, position: Any, like: Tensor) -> Mask:
    tokens, bias, static = metadata.tokens, getattr(position, "bias", None), isinstance(metadata.past, Tensor)
    # Weights are reported at their tokens' own places, so their grid is the batch itself.
    grid, rows = tokens.compact(shrink=not metadata.output_attentions)
    mask = Mask(grid, rows, attention_sink=position.attention_sink)
    keys = {}
    if metadata.segment_ids is not None:
        keys["segment_ids"] = metadata.segment_ids
    if bias is not None:
        keys["positions"] = metadata.positions
    # Padding on the right lies in the future, which a causal stack hides anyway.
    padding = metadata.padding.mask if metadata.padding.gaps or not metadata.causal else None
    if metadata.causal and (static or metadata.length > 1):
        # Only SDPA is sure to honour `is_causal`; any other function gets the mask itself.
        fused = metadata.implementation == "sdpa" and not metadata.output_attentions
        plain = not keys and padding is None and not mask.attention_sink
        if plain and fused and not static and metadata.past == 0 and 2 * mask.grid.length > metadata.length:
            return Mask(tokens.compact(shrink=False)[0], is_causal=True)
        keys["columns"] = torch.arange(metadata.positions.shape[1], device=like.device)[None]
    queries = {name: metadata.new(values) for name, values in keys.items()}
    return _with_bias(mask, metadata, queries, keys if padding is None else {**keys, "padding": padding}, bias, like)


def _cross_attention_mask(metadata: AttentionMetadata, source: AttentionMetadata, position: Any, like: Tensor) -> Mask:
    grid, rows = metadata.tokens.compact(metadata.copies, shrink=not metadata.output_attentions)
    queries, keys = {}, {} if source.padding.mask is None else {"padding": source.padding.mask}
    if source.segment_ids is not None:
        # Each document reads the source's document of the same number, or else its last.
        own = torch.zeros_like(metadata.positions) if metadata.segment_ids is None else metadata.segment_ids
        last = source.segment_ids[:, -1:].repeat_interleave(
            metadata.copies if len(source.segment_ids) > 1 else 1, dim=0
        )
        queries["segment_ids"], keys["segment_ids"] = torch.minimum(metadata.new(own), last), source.segment_ids
    if (bias := getattr(position, "source_bias", None)) is not None:
        queries["positions"] = metadata.new(metadata.positions)
        keys |= {"positions": source.positions, "remaining": source.remaining()}
    return _with_bias(Mask(grid, rows, attention_sink=position.attention_sink), metadata, queries, keys, bias, like)


def _with_bias(
    mask: Mask,
    metadata: AttentionMetadata,
    queries: dict[str, Tensor],
    keys: dict[str, Tensor],
    bias: Any,
    like: Tensor,
) -> Mask:
    """`queries` and `keys` hold what decides a pair's score, each as (batch or 1, places)."""
    if not keys:
        return mask
    grid, tokens, device = mask.grid, metadata.tokens, like.device.type
    if mask.rows is not None or grid.length != tokens.length or grid.batch != tokens.batch:
        queries = {name: grid.unpack(tokens.pack(values)) for name, values in queries.items()}
    keys = {name: values if values.shape[0] == 1 else take(values, mask.rows) for name, values in keys.items()}
    # Autocast would round a wider type's minimum to infinity.
    dtype = torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else like.dtype

    if queries and can_read(like) and not metadata.output_attentions and grid.length > 2 * _MIN_BLOCK:
        entries = grid.batch * next(iter(keys.values())).shape[1] * (metadata.config.num_attention_heads if bias else 1)
        size = max(_MAX_MASK.get(device, _MAX_MASK_ELSEWHERE) // entries, _MIN_BLOCK)
        in_place = "columns" in keys and isinstance(metadata.past, int) and grid.length == metadata.length

        def of_block(start: int, end: int) -> Tensor:
            seen = {name: values[:, : metadata.past + end if in_place else None] for name, values in keys.items()}
            return _bias({name: x[:, start:end] for name, x in queries.items()}, seen, bias, mask.attention_sink, dtype)

        if grid.length > 2 * size:
            return mask._replace(of_block=of_block, block_size=size)
    return mask._replace(bias=_bias(queries, keys, bias, mask.attention_sink, dtype))


def _bias(queries: dict[str, Tensor], keys: dict[str, Tensor], bias: Any, sink: bool, dtype: torch.dtype) -> Tensor:
    scores = next(iter(keys.values())).new_zeros((), dtype=dtype)
    if bias is not None:
        further = (keys["remaining"],) if "remaining" in keys else ()
        scores = bias(queries["positions"], keys["positions"], *further).to(dtype)
    hidden = [~keys["padding"][:, None]] if "padding" in keys else []
    if "columns" in keys:
        hidden.append(keys["columns"][:, None] > queries["columns"][..., None])
    if "segment_ids" in keys:
        hidden.append(keys["segment_ids"][:, None] != queries["segment_ids"][..., None])
    if hidden:
        unseen = hidden[0]
        for more in hidden[1:]:
            unseen = unseen | more
        if "padding" in keys and not sink:
            # Padding, or a token with an empty source, sees the first key: with none, cuDNN's gradient is NaN.
            unseen = torch.cat((unseen[..., :1] & ~unseen.all(-1, keepdim=True), unseen[..., 1:]), dim=-1)
        scores = torch.where(unseen[:, None], torch.finfo(dtype).min, scores)
    # The fused kernels of a GPU need the keys to lie side by side.
    return (F.pad(scores, (1, 0)) if sink else scores).contiguous()


# =========================================== registry.py ============================================
# What the parts that a user can swap have in common, and how they are registered.


# For each of a user's parts: the text of its file when it was registered, and that file's globals.
PART_SOURCES: dict[type, tuple[str, dict[str, Any]]] = {}


class Part(nn.Module):
    """A halting rule, an injection, a transition or a position embedding."""

    settings: dict[str, Any] = {}  # Config fields of its own, with their defaults. They are saved with the model.

    def __init__(self, *arguments: Any) -> None:
        super().__init__()
        self._arguments = arguments

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        """Raises `ValueError` for a config that this part cannot serve."""


def is_built_in(cls: type) -> bool:
    return cls.__module__.rpartition(".")[0] == Part.__module__.rpartition(".")[0]


def is_from_checkpoint(cls: type) -> bool:
    return cls.__module__.startswith("checkpoint_parts_")


def _note_source(cls: type) -> None:
    """A script that `runpy` has run is no module, but its functions know its globals."""
    spaces = [value.__globals__ for value in vars(cls).values() if inspect.isfunction(value)]
    for space in [*spaces, getattr(inspect.getmodule(cls), "__dict__", {})]:
        if os.path.isfile(file := space.get("__file__") or ""):
            linecache.checkcache(file)
            text = "".join(linecache.getlines(file))
            if re.search(rf"^class {re.escape(cls.__qualname__)}\b", text, re.MULTILINE):
                PART_SOURCES[cls] = text, space
                return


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
    if not (is_same_part(taken, cls) or is_from_checkpoint(taken)):  # It would change saved models.
        raise ValueError(f"`{field}={name!r}` is {taken.__name__} already. Choose another name.")
    PARTS[field][name] = cls
    if not is_built_in(cls):
        _note_source(cls)


# ============================================ halting.py ============================================
# The rules that say when a token is done, what it puts out, and what that costs.


Memory = dict[str, Tensor]  # A rule's own state. Each tensor has a row for each running token.


class Step(NamedTuple):
    """What a rule sees after the block has run. Tensors have a row for each running token."""

    number: Any  # from 1: an int, or a tensor inside a graph's loop
    cap: int
    extra: int  # How many of the cap's steps were drawn by `max_extra_steps`.
    threshold: Any  # a float, or a tensor in a graph
    before: Tensor  # (count, width): the block's input, coordinates included
    state: Tensor  # (count, width): its output
    cached: bool  # Whether the tokens of a later call will attend to these.
    has_labels: bool  # Whether the model computes the loss.
    head: Callable[[], Tensor] | None  # None in a stack with no head of its own
    metadata: AttentionMetadata

    @property
    def last(self) -> Any:
        return self.number == self.cap

    @property
    def causal(self) -> bool:
        """Whether this is the decoder."""
        return self.metadata.causal

    def logits(self) -> Tensor | None:
        """(count, classes): what the coda and the head make of the state, or None if this stack has no head."""
        return None if self.head is None else self.head()

    def lengths(self) -> Tensor:
        """(count, 1): how many tokens each one's document has."""
        return self.metadata.tokens.pack(self.metadata.segment_lengths())[:, None]

    def whole_rows(self, holds: Tensor) -> Tensor:
        """(count, 1): whether `holds` is true for all running tokens of the batch's row."""
        tokens = self.metadata.tokens
        missing = tokens.unpack((~holds).int()).sum(1, keepdim=True)
        return tokens.pack(missing.expand(-1, tokens.length, -1)) == 0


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
    exit_probability: Tensor | None = None  # The chance of stopping at just this step, to report.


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
    reads_head: bool | None = None  # Whether it needs `Step.logits`, which some heads cannot give. None is perhaps.
    cost_by_token = False  # Whether a label brings its own token's cost, and not the mean of its row.
    decides_in_training = True  # If not, training can spare the coda at each step.
    fills_cache = False  # Whether cached tokens always run to the cap.

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)

    def start(self, state: Tensor) -> Memory:
        """The memory before the first step, from the tokens' embeddings, (count, width)."""
        return {}

    def forward(self, step: Step, memory: Memory) -> Verdict:
        raise NotImplementedError


def reads_coda(config: UniversalTransformerConfig) -> bool:
    """Whether the coda runs at every step too, so that the rule can read the head."""
    return config.num_coda_layers > 0 and config.part("halting").reads_head is not False


class FixedSteps(HaltingRule):
    """Every token runs to the cap."""

    adaptive = reads_head = False

    def forward(self, step: Step, memory: Memory) -> Verdict:
        return Verdict(halts=False)


class InputLength(HaltingRule):
    """Each of the encoder's rows runs as many steps as it has tokens, as in the Neural GPU."""

    adaptive = reads_head = False
    sets_depth = True

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        if config.backprop_steps or config.depth_distribution != "uniform":
            raise ValueError("`backprop_steps` and `depth_distribution` need one cap, unlike `halting='input_length'`.")

    def forward(self, step: Step, memory: Memory) -> Verdict:
        return Verdict(halts=False if step.causal else step.lengths() + step.extra <= step.number)


def _wide(x: Tensor) -> torch.dtype:
    """Half floats cannot add up many small probabilities."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


class AdaptiveComputationTime(HaltingRule):
    """A token halts once its halting probabilities add up to more than the threshold (Graves 2016)."""

    reads_head = False

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.unit = nn.Linear(config.hidden_size, 1)
        # Read at initialisation: every token starts with nearly the same probability, which the bias sets.
        self.unit.__dict__.update(init_gain=0.1, init_bias=config.halting_bias)

    def probability(self, x: Tensor) -> Tensor:
        return self.unit(x).to(_wide(x)).sigmoid()

    def start(self, state: Tensor) -> Memory:
        return {"total": state.new_zeros(state.shape[0], 1, dtype=_wide(state))}

    def forward(self, step: Step, memory: Memory) -> Verdict:
        p = self.probability(F.layer_norm(step.state, step.state.shape[-1:]))
        total, remainder = memory["total"] + p, 1 - memory["total"]
        halts = total > step.threshold if step.last is False else (total > step.threshold) | step.last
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
    With `halting_whole_rows` a row's tokens halt together, so that each can change its answer until all are sure.
    `halting_dropout` is the share of training rows that run on regardless, so that late steps know easy tokens too.
    Step t's share of the loss goes with t ** `step_loss_exponent`.
    """

    reads_head = True
    settings = {
        "halting_in_training": False,
        "halting_whole_rows": False,
        "halting_dropout": 0.0,
        "step_loss_exponent": 0.0,
    }

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.config, self.decides_in_training = config, config.halting_in_training

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        given = Confidence.settings | config.part_settings()
        for name in ("halting_in_training", "halting_whole_rows"):
            if not isinstance(given[name], bool):
                raise ValueError(f"`{name}` must be True or False, got {given[name]!r}.")
        for name, most in (("halting_dropout", 1), ("step_loss_exponent", 16)):
            if type(given[name]) not in (int, float) or not 0 <= given[name] <= most:
                raise ValueError(f"`{name}` must be a number from 0 to {most}, got {given[name]!r}.")
        if given["halting_dropout"] and not given["halting_in_training"]:
            raise ValueError("`halting_dropout` needs `halting_in_training`. Set it to 0, or switch that on.")

    def start(self, state: Tensor) -> Memory:
        return {"streak": state.new_zeros(state.shape[0], 1, dtype=torch.int64)}

    def forward(self, step: Step, memory: Memory) -> Verdict:
        if not self.training:
            return self._decide(step, memory)
        verdict = self._decide_in_training(step, memory) if self.config.halting_in_training else Verdict(False, memory)
        steps = torch.arange(1, step.cap + 1, dtype=_wide(step.state), device=step.state.device)
        shares = F.normalize((steps / step.cap) ** getattr(self.config, "step_loss_exponent", 0), p=1, dim=0)
        # A token that halts gives this answer at all later steps too.
        later = torch.ones_like(memory["streak"]) * verdict.halts * shares[step.number :].sum()
        return verdict._replace(loss_weight=shares[step.number - 1] + later)

    def _decide_in_training(self, step: Step, memory: Memory) -> Verdict:
        verdict, tokens = self._decide(step, memory), step.metadata.tokens
        if not (share := getattr(self.config, "halting_dropout", 0)):
            return verdict
        if (may_halt := memory.get("may_halt")) is None:
            rows = torch.rand(tokens.batch, 1, 1, device=step.state.device) >= share
            may_halt = tokens.pack(rows.expand(-1, tokens.length, -1))
        return Verdict(may_halt & verdict.halts, verdict.memory | {"may_halt": may_halt})

    def _decide(self, step: Step, memory: Memory) -> Verdict:
        if step.last is True or (logits := step.logits()) is None:
            return Verdict(False, memory)
        sure = logits.softmax(-1, dtype=_wide(logits)).amax(-1, keepdim=True) > step.threshold
        streak = (memory["streak"] + 1) * sure
        halts = streak >= self.config.halting_patience
        if getattr(self.config, "halting_whole_rows", False):
            if step.causal:
                raise ValueError(
                    "`halting_whole_rows` is for an encoder. A decoder's token cannot wait for later ones."
                )
            halts = step.whole_rows(halts)
        return Verdict(halts, {"streak": streak})


class ExitGate(AdaptiveComputationTime):
    """Ouro's (Zhu et al. 2025): each step gives the chance of leaving there, for a token that has come so far.

    A token halts once its exit probabilities add up to the threshold. Training runs every step, weighs each step's loss
    by its probability, and rewards the entropy of those.
    """

    cost_by_token = True

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.has_two_stacks = config.is_encoder_decoder

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        if config.loss_at_every_step:
            raise ValueError("`halting='gate'` weighs each step's loss itself, so `loss_at_every_step` must be False.")

    def start(self, state: Tensor) -> Memory:
        zeros = super().start(state)["total"]
        return {"left": zeros + 1, "cost": zeros}

    def forward(self, step: Step, memory: Memory) -> Verdict:
        if self.has_two_stacks and not step.causal:  # This encoder has no loss of its own to learn a gate from.
            return Verdict(False, memory)
        p = memory["left"] * torch.maximum(self.probability(step.state), torch.zeros_like(memory["left"]) + step.last)
        left, cost = memory["left"] - p, memory["cost"] + p * p.clamp(min=1e-12).log()
        verdict = Verdict(False, {"left": left, "cost": cost}, exit_probability=p)
        if self.training:
            return verdict._replace(cost=cost, loss_weight=p) if step.has_labels else verdict
        # A threshold of 1 runs every step, even where the sum is rounded up to it.
        return verdict._replace(halts=(1 - left >= step.threshold) & (step.threshold < 1))


class Converged(HaltingRule):
    """A token halts once a step moves its state by less than 1 - threshold of its length. Training runs every step."""

    reads_head = False

    def start(self, state: Tensor) -> Memory:
        return {"previous": state}

    def forward(self, step: Step, memory: Memory) -> Verdict:
        if self.training:
            return Verdict(False, memory)
        state = step.state.to(_wide(step.state))
        moved, length = (state - memory["previous"]).norm(dim=-1, keepdim=True), state.norm(dim=-1, keepdim=True)
        return Verdict((moved < (1 - step.threshold) * length) & (step.number > 1), {"previous": step.state})


class KLDivergence(HaltingRule):
    """A token halts once a step moves the head's distribution by less than 1 - threshold. Training runs every step."""

    reads_head = True
    decides_in_training = False

    def forward(self, step: Step, memory: Memory) -> Verdict:
        if self.training or step.last is True or (logits := step.logits()) is None:
            return Verdict(False, memory)
        current = logits.log_softmax(-1, dtype=_wide(logits))
        previous = memory.get("previous", current)
        divergence = (previous.exp() * (previous - current)).sum(-1, keepdim=True).clamp(min=0)
        return Verdict((divergence < 1 - step.threshold) & (step.number > 1), {"previous": current})


def register_halting_rule(name: str, cls: type[HaltingRule]) -> None:
    """Makes `halting=name` choose this class."""
    register_part("halting", HaltingRule, name, cls)


register_halting_rule("act", AdaptiveComputationTime)
register_halting_rule("none", FixedSteps)
register_halting_rule("input_length", InputLength)
register_halting_rule("basic", Basic)
register_halting_rule("accumulated", Accumulated)
register_halting_rule("confidence", Confidence)
register_halting_rule("gate", ExitGate)
register_halting_rule("converged", Converged)
register_halting_rule("kl", KLDivergence)


# ============================================= cache.py =============================================
# The decoder's memory of earlier tokens, as layers of Transformers' own dynamic and static caches.
#
# A layer's cache has a slot for each step, and in it a channel for each thing that tokens show to each other.
# With `cache_steps` there are fewer slots, and the steps use them in turn.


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

    def __init__(self, steps: int, slots: int) -> None:
        super().__init__()
        self.steps, self.slots = steps, slots
        self.length = 0
        self.channels: dict[int, Tensor] = {}
        self.writers: Tensor | None = None  # (batch, tokens so far): the row that first wrote what a place holds

    def write(self, step: int, channel: int, new: Tensor) -> Tensor:
        """Puts new tokens, (batch, groups, length, size), in a step's slot, and returns all tokens of that slot."""
        start, end = self.length, self.length + new.shape[2]
        buffer = self.channels.get(channel)
        if buffer is None or buffer.shape[3] < end or buffer.shape[0] <= min(step, self.slots - 1):
            buffer = self.channels[channel] = self._grown(buffer, step, new)
        slot = buffer[(step - 1) % self.slots, :, :, :end]
        slot.narrow(2, start, end - start).copy_(new)
        if start == 0:
            return new
        # Autograd saves what attention reads, and a later write to the buffer would spoil a view.
        return slot.clone() if torch.is_grad_enabled() else slot

    def _grown(self, buffer: Tensor | None, step: int, new: Tensor) -> Tensor:
        batch, groups, length, size = new.shape
        depth, capacity = (0, 0) if buffer is None else (buffer.shape[0], buffer.shape[3])
        deeper = depth if step < depth else min(self.slots, max(2 * step, MIN_DEPTH))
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
        start = step % self.slots
        end = start + min(self.steps - step, self.slots)
        for slots in [slice(start, end)] * (start < end) + [slice(end - self.slots)] * (end > self.slots):
            for channel, grid in enumerate(frozen):
                self.channels[channel][slots, :, :, self.length : self.length + length] = grid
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


def slots_after(step: int | Tensor, steps: int, slots: int, device: torch.device) -> Tensor:
    """(slots, 1, 1, 1, 1): which slots the steps after this one would have written."""
    return ((torch.arange(slots, device=device) - step) % slots < steps - step).view(-1, 1, 1, 1, 1)


def _fixed_in_place(tensor: Tensor) -> Tensor:
    """Tells CUDA graphs that they need not copy the tensor in."""
    if not torch.compiler.is_compiling():
        torch._dynamo.mark_static_address(tensor)
    return tensor


class StaticStepCacheLayer(StaticLayer):
    """Each channel is a buffer of shape (slots, batch, groups, max_cache_len, size) that never moves."""

    carried = ()  # What a graph's loop must hand from step to step for it. Nothing, since it is written in place.

    def __init__(self, steps: int, slots: int, max_cache_len: int, device: torch.device) -> None:
        super().__init__(max_cache_len)
        self.steps, self.slots = steps, slots
        self.length = self.cumulative_length = _fixed_in_place(torch.zeros((), dtype=torch.int64, device=device))
        self.channels: dict[int, Tensor] = {}

    def carrying(self, carried: Any) -> "StaticStepCacheLayer":
        return self

    def columns(self, new: Tensor) -> Tensor:
        return torch.arange(new.shape[-2], device=new.device) + self.length.to(new.device)

    def write(self, step: int | Tensor, channel: int, new: Tensor) -> Tensor:
        if channel not in self.channels:
            shape = (self.slots, *new.shape[:2], self.max_cache_len, new.shape[3])
            self.channels[channel] = _fixed_in_place(new.new_zeros(shape))
        buffer, slot = self.channels[channel], (step - 1) % self.slots
        if buffer.shape[1] != new.shape[0]:
            raise ValueError(f"This static cache was made for {buffer.shape[1]} rows, but the call has {new.shape[0]}.")
        if isinstance(slot, Tensor):
            buffer[slot.view(1), :, :, self.columns(new)] = new.permute(2, 0, 1, 3)
            return buffer.index_select(0, slot.view(1))[0]
        buffer[slot, :, :, self.columns(new)] = new
        return buffer[slot].clone() if torch.is_grad_enabled() else buffer[slot]

    def close(self, step: int | Tensor, frozen: Sequence[Tensor], length: int) -> None:
        if isinstance(step, Tensor) or step < self.steps:
            for channel, grid in enumerate(frozen):
                buffer, columns = self.channels[channel], self.columns(grid)
                later = slots_after(step, self.steps, self.slots, grid.device)
                buffer[:, :, :, columns] = torch.where(later, grid, buffer[:, :, :, columns])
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
        for channel, buffer in self.channels.items():
            chosen = buffer.index_select(1, beam_idx.to(buffer.device))
            self.channels[channel] = buffer.copy_(chosen) if chosen.shape == buffer.shape else chosen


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


def cache_depths(config: UniversalTransformerConfig, steps: int) -> list[tuple[int, int]]:
    """The steps and slots of each layer: prelude, loop, coda, and the coda as a halting rule reads it in mid-loop."""
    once, looped, coda = (1, 1), (steps, min(steps, config.cache_steps or steps)), config.num_coda_layers
    layers = [once] * config.num_prelude_layers + [looped] * config.layers_per_step + [once] * coda
    return layers + [looped] * coda if reads_coda(config) else layers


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
    depths = cache_depths(config, steps)
    first = own.layers[0] if own.layers else None
    ours = isinstance(first, StepCacheLayer | StaticStepCacheLayer) and len(own.layers) == len(depths)
    looped = own.layers[config.num_prelude_layers] if ours else None
    if looped is not None and (looped.steps, looped.slots) == depths[config.num_prelude_layers]:
        if isinstance(first, StaticStepCacheLayer) or own.get_seq_length():
            return first
    elif first is not None and first.is_initialized and own.get_seq_length():
        if looped is None:
            raise ValueError("This cache was filled by another model, or by prefix tuning, which is not supported.")
        if looped.steps == steps:
            raise ValueError(f"The cache was filled with {looped.slots} slots, and `cache_steps` has changed since.")
        raise ValueError(
            f"The cache was filled with `num_decoder_steps` {looped.steps} and cannot continue with {steps}."
        )
    if isinstance(own, StaticCache):
        own.layers = [StaticStepCacheLayer(*depth, own.layers[0].max_cache_len, device) for depth in depths]
    else:
        own.layers = [StepCacheLayer(*depth) for depth in depths]
    if paired:
        count = config.num_prelude_layers + config.layers_per_step + config.num_coda_layers
        cache.cross_attention_cache.layers = [SourceCacheLayer() for _ in range(count)]
    return own.layers[0]


def cache_layers(cache: Cache) -> tuple[list[Any], list[Any]]:
    """What an opened cache holds for self-attention and for cross-attention."""
    return own_cache(cache).layers, cache.cross_attention_cache.layers if isinstance(cache, EncoderDecoderCache) else []


def source_copies(states: Tensor, metadata: Any, cache: Cache | None) -> int:
    """How many consecutive rows have the same source, as they do under beams or several samples."""
    if not isinstance(cache, EncoderDecoderCache):
        return 1
    if (kept := cache.cross_attention_cache.layers[0]).is_initialized:
        return kept.copies
    if not can_read(states) or torch.is_grad_enabled() or len(states) == 1:
        return 1
    differs = (states[1:] != states[:-1]).flatten(1).any(1)
    for marks in (metadata.padding.mask, metadata.positions, metadata.segment_ids):
        if marks is not None and len(marks) > 1:
            differs |= (marks[1:] != marks[:-1]).any(1)
    return math.gcd(len(states), *(row for row, new in enumerate(differs.tolist(), 1) if new))


def all_positions(metadata: Any, given: Tensor | None, first: Any, batch: int) -> Tensor:
    """The positions of cached and new tokens. The cache remembers how far the caller's lay from the tokens' count."""
    counted = metadata.positions.expand(batch, -1)
    if first is None and given is not None:
        return given.expand(batch, -1)

    def remember(shifts: Tensor) -> Tensor:
        return first.write(1, SHIFTS, shifts[:, None, :, None])[:, 0, :, 0]

    if given is not None:
        return counted + remember(given - metadata.new(counted))
    latest = remember(torch.zeros_like(metadata.new(counted))).index_select(
        1, (metadata.columns()[:1] - 1).clamp(min=0)
    )
    return counted + remember(latest.expand(-1, metadata.length))


# ============================================ modules.py ============================================
# The small modules that layers and heads are built from: norms, dropout and the token embedding.


def new_norm(config: UniversalTransformerConfig, width: int | None = None) -> nn.Module:
    if config.norm_type == "rms":
        return nn.RMSNorm(width or config.hidden_size, config.norm_eps)
    return nn.LayerNorm(width or config.hidden_size, config.norm_eps, bias=config.use_bias)


class Dropout(nn.Dropout):
    """Follows a field of the config, until someone sets `p`, as TRL's `disable_dropout` does."""

    def __init__(self, config: UniversalTransformerConfig, field: str = "dropout") -> None:
        super().__init__()
        self.config, self.field = config, field
        self.given: float | None = None

    @property
    def p(self) -> float:
        rate = getattr(self.config, self.field) if self.given is None else self.given
        return self.config.dropout if rate is None else rate

    @p.setter
    def p(self, value: float) -> None:
        self.given = value


class ScaledEmbedding(nn.Embedding):
    """Stored at the scale of an output layer, and read out √width times larger, as loud as the coordinates."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        # No padding row: the pad id is also the usual start token, which has to learn.
        super().__init__(config.vocab_size, config.embedding_size or config.hidden_size)
        self.embed_scale = self.embedding_dim**0.5 if config.scale_embedding else 1.0

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) * self.embed_scale


# =========================================== attention.py ===========================================
# How a running token sees other tokens: self-attention, cross-attention, and its neighbours in the row.


class Neighbours:
    """The other tokens of a row, in one layer at one step: running, halted and cached."""

    def __init__(
        self,
        metadata: AttentionMetadata,
        earlier: Sequence[Tensor],
        update_cache: Callable[[int, Tensor], Tensor] | None,
    ) -> None:
        self._metadata, self._earlier, self._update_cache = metadata, earlier, update_cache
        self.key_values: list[Tensor] = []

    def update(self, x: Tensor) -> Tensor:
        """(count, groups, size) of the running tokens -> (batch, groups, keys, size) of all tokens.

        Each call opens the next channel: one for keys and values, one for the input of each convolution. Running tokens
        overwrite their places in it, so a halted token goes on showing what it wrote last. Padding shows zeros.
        """
        channel = len(self.key_values)
        self.key_values.append(self._metadata.tokens.overwrite(self._earlier[channel] if self._earlier else None, x))
        grid = self.key_values[channel].transpose(1, 2)
        return grid if self._update_cache is None else self._update_cache(channel, grid)

    def slide(self, x: Tensor, function: Callable[[Tensor], Tensor], before: int, after: int = 0) -> Tensor:
        """Mixes each token's row of `x`, (count, size), with the rows of its `before` and `after` neighbours.

        `function` maps (rows, before + n + after, size) to (rows, n, any size), as a convolution without padding does.
        It skips padding, and beyond a document's ends it reads zeros.
        """
        metadata, tokens = self._metadata, self._metadata.tokens
        if after and metadata.causal:
            raise ValueError(f"A causal transition cannot see the future, so `after` must be 0, got {after}.")
        row = self.update(x[:, None])[:, 0]  # (batch, keys, size)
        # A graph must serve a past of any length, even one that is shorter than the window.
        is_known = isinstance(metadata.past, int) and not (metadata.causal and is_exporting())
        if metadata.segment_ids is None and is_known and not metadata.padding.holes:
            reach = before + metadata.length
            row = row[:, -reach:]
            return tokens.pack(function(F.pad(row, (0, 0, reach - row.shape[1], after))))
        places, inside = metadata.windows(before, after)  # Each token gets a window of its own.
        return function(row.flatten(0, 1)[tokens.pack(places)] * tokens.pack(inside)[..., None])[:, 0]


def eager_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **settings: Any
) -> tuple[Tensor, Tensor]:
    if (groups := module.num_key_value_groups) > 1:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    scores = (query * settings["scaling"]) @ key.transpose(2, 3)
    scores = scores if mask is None else scores + mask
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(value.dtype)
    weights = weights * settings["running"] if "running" in settings else weights
    return (F.dropout(weights, settings["dropout"]) @ value).transpose(1, 2), weights


def _compiles_one_query(query: Tensor) -> bool:
    if not torch.compiler.is_compiling() or is_exporting() or torch.is_grad_enabled():
        return False
    return query.is_cpu and query.shape[0] == 1 and query.shape[2] == 1 and query.dtype == torch.float32


def _one_query_attention(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """SDPA written out for a scaled query of (1, heads, 1, head size), so that the compiler can fuse it."""
    grouped = (keys.shape[1], -1)
    scores = (query.unflatten(1, grouped) * keys[:, :, None]).sum(-1).flatten(1, 2)
    weights = (scores if bias is None else scores + bias[:, :, 0]).softmax(-1)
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
        width, queries, keys = config.hidden_size, self.heads * self.head_size, self.key_heads * self.head_size
        self.q_proj = nn.Linear(width, queries, config.use_bias or config.qk_bias)
        self.k_proj = nn.Linear(width, keys, config.use_bias or config.qk_bias)
        self.v_proj = nn.Linear(width, keys, config.use_bias)
        self.out_proj = nn.Linear(queries, width, config.use_bias)
        self.q_norm = self.k_norm = None
        if config.qk_norm is not None:
            sizes = (self.head_size, self.head_size) if config.qk_norm == "head" else (queries, keys)
            self.q_norm, self.k_norm = (new_norm(config, size) for size in sizes)

    def split_heads(self, x: Tensor, projection: nn.Module, norm: Any = None) -> Tensor:
        """(count, width) -> (count, heads, head size)"""
        projected = projection(x)
        if norm is not None:
            groups = projected.unflatten(1, (-1, norm.normalized_shape[0]))
            projected = norm(groups.to(x.dtype)).to(projected.dtype).flatten(1)
        return projected.view(x.shape[0], projected.shape[1] // self.head_size, self.head_size)

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Mask, metadata: AttentionMetadata
    ) -> tuple[Tensor, Tensor | None]:
        running = None
        if metadata.output_attentions:
            running = metadata.tokens.padding_mask(query.device).view(mask.grid.batch, 1, -1, 1)
        query = mask.grid.unpack(query).transpose(1, 2)  # (rows, heads, grid length, head size)
        if mask.rows is not None:
            keys, values = take(keys, mask.rows), take(values, mask.rows)
        if mask.attention_sink:
            keys, values = F.pad(keys, (0, 0, 1, 0)), F.pad(values, (0, 0, 1, 0))
        if mask.of_block is None:
            mixed, weights = self._mix(query, keys, values, mask.bias, metadata, mask.is_causal, running)
        else:
            mixed, weights = self._in_blocks(query, keys, values, mask, metadata), None
        if mask.attention_sink and weights is not None:
            weights = weights[..., 1:]
        return self.out_proj(mask.grid.pack_heads(mixed)), weights

    def _mix(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        bias: Tensor | None,
        metadata: AttentionMetadata,
        is_causal: bool = False,
        running: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Given which queries are `running`, it also returns their weights."""
        name = metadata.implementation
        settings = {
            "dropout": self.dropout.p if self.training else 0.0,
            "scaling": self.scaling,
            "is_causal": is_causal,
        }
        if running is not None and name in ("sdpa", "eager"):
            return eager_attention(self, query, keys, values, bias, running=running, **settings)
        if name == "sdpa" and query.is_cpu and bias is not None and bias.requires_grad:
            # For a learned bias, SDPA falls back on a slower way to write out the same.
            return eager_attention(self, query, keys, values, bias, **settings)[0], None
        if name == "sdpa" and not settings["dropout"] and _compiles_one_query(query):
            return _one_query_attention(query * self.scaling, keys, values, bias), None
        if name == "sdpa" and query.is_cpu and query.requires_grad and query.dtype == torch.bfloat16:
            with torch.autocast("cpu", enabled=False):  # SDPA's backward pass is several times as slow in bfloat16.
                wide = query.float(), keys.float(), values.float(), None if bias is None else bias.float()
                return self._mix(*wide, metadata, is_causal)[0].to(query.dtype), None
        mixed, weights = (metadata.attention_function or eager_attention)(self, query, keys, values, bias, **settings)
        if running is not None and weights is None:
            raise ValueError(f"`attn_implementation={name!r}` returns no weights, which `output_attentions` needs.")
        return mixed, None if running is None else weights * running

    def _in_blocks(self, query: Tensor, keys: Tensor, values: Tensor, mask: Any, metadata: AttentionMetadata) -> Tensor:
        """Long rows, a block of queries at a time. The backward pass makes each block's mask again."""

        def block(query: Tensor, keys: Tensor, values: Tensor, start: int) -> Tensor:
            bias = mask.of_block(start, start + query.shape[2])
            seen = bias.shape[-1]  # It leaves out keys that lie in the future of the whole block.
            return self._mix(query, keys[:, :, :seen], values[:, :, :seen], bias, metadata)[0]

        mixed = []
        for index, part in enumerate(query.split(mask.block_size, dim=2)):
            arguments = part, keys, values, index * mask.block_size
            again = torch.is_grad_enabled()
            mixed.append(checkpoint(block, *arguments, use_reentrant=False) if again else block(*arguments))
        return torch.cat(mixed, dim=1)


def _rotate(heads: Tensor, rotary: tuple[Tensor, Tensor] | None) -> Tensor:
    if rotary is None:
        return heads
    cos, sin = rotary  # The sine's first half is negated.
    first, second = heads.chunk(2, dim=-1)  # Not `roll`, which a graph cannot trace for an unknown count.
    return torch.addcmul(heads * cos, torch.cat((second, first), dim=-1), sin).to(heads.dtype)


class SelfAttention(Attention):
    def forward(self, x: Tensor, metadata: AttentionMetadata, neighbours: Neighbours) -> tuple[Tensor, Tensor | None]:
        assert metadata.self_mask is not None
        query, key_values = self.project(x, metadata.rotary)
        keys, values = neighbours.update(key_values).chunk(2, dim=1)
        return self.attend(query, keys, values, metadata.self_mask, metadata)

    def project(self, x: Tensor, rotary: tuple[Tensor, Tensor] | None) -> Sequence[Tensor]:
        return _rotate(self.split_heads(x, self.q_proj, self.q_norm), rotary), self.key_values(x, rotary)

    def key_values(self, x: Tensor, rotary: tuple[Tensor, Tensor] | None) -> Tensor:
        """(count, width) -> (count, key heads + value heads, head size)"""
        keys = _rotate(self.split_heads(x, self.k_proj, self.k_norm), rotary)
        return torch.cat((keys, self.split_heads(x, self.v_proj)), dim=1)


class CrossAttention(Attention):
    def forward(
        self, x: Tensor, metadata: AttentionMetadata, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        assert metadata.cross_mask is not None
        return self.attend(self.split_heads(x, self.q_proj, self.q_norm), keys, values, metadata.cross_mask, metadata)

    def key_values(self, source: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The encoder's output, (batch, length, width) -> twice (batch, heads, length, head size)"""
        x = tokens.pack(source)
        keys, values = self.split_heads(x, self.k_proj, self.k_norm), self.split_heads(x, self.v_proj)
        return tokens.unpack(keys).transpose(1, 2), tokens.unpack(values).transpose(1, 2)


# ============================================ onednn.py =============================================
# Faster matrix products on a CPU, for a model's stock `nn.Linear` layers. `cpu_kernels` is the one way in.
#
# torch sends float32 products to MKL, which on AMD CPUs is slow for few rows and leaves AVX-512 units half idle. The
# oneDNN kernel inside torch is neither, but is a private op.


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
# A prepacked weight is a second copy. Larger models do without.
_MAX_PREPACKED_BYTES = 2**30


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


class _OneDnnProduct(torch.autograd.Function):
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


class _Products:
    """Chooses the kernel for each product. If the weights are `constant`, it prepacks those that are used often."""

    def __init__(self, constant: bool, size: int) -> None:
        self.constant, self.prepacks = constant, size <= _MAX_PREPACKED_BYTES
        self.dtypes = _ONEDNN_DTYPES if torch.backends.mkldnn.enabled else ()
        self.calls: Counter[nn.Module] = Counter()
        self.fused: dict[nn.Module, nn.Module] = {}
        self.prepacked: dict[nn.Module, Tensor] = {}

    def __call__(self, layer: Any, x: Tensor) -> Tensor:
        weight, bias = layer._parameters.values()
        rows, size = x.shape[0], weight.numel()
        decoding = self.constant and not torch.is_grad_enabled()
        pays = size >= _LARGE_WEIGHT or rows * size >= _MIN_WORK_PREPACKED if decoding else rows * size >= _MIN_WORK
        if not pays or x.dtype != weight.dtype or x.dtype not in self.dtypes or torch.is_autocast_enabled("cpu"):
            return F.linear(x, weight, bias)
        if not decoding:  # In bfloat16, F.linear is oneDNN already.
            return _in_few_shapes(_OneDnnProduct.apply if x.dtype == torch.float32 else F.linear, x, weight, bias)
        if self.prepacks and layer not in self.prepacked and rows <= _MAX_ROWS_PREPACKED:
            self.calls[layer] += 1 if rows == 1 else 8
            if self.calls[layer] > _CALLS_TO_REPAY:
                self.prepacked[layer] = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
        return _in_few_shapes(_onednn, x, self.prepacked.get(layer, weight), bias)


_products: ContextVar[_Products | None] = ContextVar("products", default=None)


class _OneDnnLinear(nn.Linear):
    """What a layer without hooks is inside `cpu_kernels`. To other threads it is the stock one."""

    def __call__(self, x: Tensor) -> Tensor:  # Not `forward`: in decoding, the way there takes as long as the product.
        products = None if torch.compiler.is_compiling() else _products.get()
        if products is None:
            return super().__call__(x)
        return products(self, x) if x.dim() == 2 else products(self, x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)


class _FusedSelfAttention(SelfAttention):
    """Makes queries, keys and values in one product, while the weights are constant."""

    def project(self, x: Tensor, rotary: tuple[Tensor, Tensor] | None) -> Sequence[Tensor]:
        products = None if torch.compiler.is_compiling() else _products.get()
        if products is None or not products.constant or rotary is not None or torch.is_grad_enabled():
            return super().project(x, rotary)
        if (fused := products.fused.get(self)) is None:
            fused = products.fused[self] = nn.Module()
            for name in ("weight", "bias"):
                parts = [getattr(layer, name) for layer in (self.q_proj, self.k_proj, self.v_proj)]
                fused.register_parameter(name, None if parts[0] is None else nn.Parameter(torch.cat(parts), False))
        heads = products(fused, x).view(x.shape[0], self.heads + 2 * self.key_heads, self.head_size)
        return heads.split_with_sizes((self.heads, 2 * self.key_heads), dim=1)


class _OneRowLinear(nn.Linear):
    """Writes out the product of a single token. The compiler then fuses it, as it cannot a call to MKL."""

    def forward(self, x: Tensor) -> Tensor:
        one_row = torch.compiler.is_compiling() and x.dim() == 2 and x.shape[0] == 1 and x.dtype == torch.float32
        if not one_row or torch.is_autocast_enabled("cpu"):
            return F.linear(x, self.weight, self.bias)
        product = (x[:, None] * self.weight).sum(-1)
        return product if self.bias is None else product + self.bias


def is_hooked(module: nn.Module) -> bool:
    """Whether a call runs more than the class's `forward`, as it does under hooks, offloading and sharding."""
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    everywhere = vars(nn.modules.module)
    return "forward" in vars(module) or any(vars(module)[name] or everywhere[f"_global{name}"] for name in hooks)


@contextmanager
def _with_kernels(model: nn.Module, kind: type[nn.Linear], constant: bool) -> Iterator[None]:
    """The layers' class changes only for the block, since quantisers take nothing but `nn.Linear` itself."""
    modules: list[Any] = list(model.modules())
    layers = [m for m in modules if type(m) is nn.Linear and type(m.weight) is nn.Parameter and m.weight.is_cpu]
    layers = [layer for layer in layers if not is_hooked(layer) and list(layer._parameters) == ["weight", "bias"]]
    # Checkpointing runs layers again after the block has ended, and must then get the same kernel.
    if not constant and any(getattr(m, "gradient_checkpointing", 0) or hasattr(m, "checkpoint_fn") for m in modules):
        layers = []
    products = _Products(constant, sum(layer.weight.nbytes for layer in layers))
    kinds: dict[nn.Module, tuple[type, type]] = dict.fromkeys(layers, (nn.Linear, kind))
    if constant and products.prepacks:
        for each in modules:
            plain = type(each) is SelfAttention and each.q_norm is None and not each.config.qk_bias
            if plain and all(layer in kinds for layer in (each.q_proj, each.k_proj, each.v_proj)):
                kinds[each] = SelfAttention, _FusedSelfAttention
    token = _products.set(products)
    try:
        for module, (_, fast) in kinds.items():
            module.__class__ = fast
        yield
    finally:
        for module, (stock, _) in kinds.items():
            module.__class__ = stock
        _products.reset(token)


def cpu_kernels(model: nn.Module, constant_weights: bool = False) -> AbstractContextManager[Any]:
    """Inside this block, the model's linear layers take the fastest route that gives their result.

    Prepacked weights end with it: fused optimizers and writes to `.data` change a weight without leaving a trace.
    """
    if torch.compiler.is_compiling() or _products.get() is not None:
        return nullcontext()
    if constant_weights and (model._compiled_call_impl or hasattr(model.forward, "_torchdynamo_orig_callable")):
        return _with_kernels(model, _OneRowLinear, True)
    pays = constant_weights or (_ONEDNN_DTYPES and math.isfinite(_MIN_WORK))
    if not pays or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return nullcontext()
    return _with_kernels(model, _OneDnnLinear, constant_weights)


# ========================================== generation.py ===========================================
# What the two language models add to the stock `generate`, each through one of its hooks.


class GenerationState:
    """One call of `generate` as the model follows it: which rows have finished, and the new tokens' steps."""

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
_generation_state: ContextVar[GenerationState | None] = ContextVar("generation_state", default=None)


class WatchedCriteria(StoppingCriteriaList):
    def __init__(self, criteria: StoppingCriteriaList, state: GenerationState) -> None:
        super().__init__(criteria)
        self.state = state

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        done, before = super().__call__(input_ids, scores, **kwargs), self.state.finished
        self.state.finished = done if before is None else before | done
        return done


class _QuickProcessors(LogitsProcessorList):
    """The stock list reads each processor's signature for every token: 2% of the time at width 128."""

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


def _only_ids_come_out(model: Any, arguments: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether no tensor of the call can reach other code: no hook, wrapper, callback, cache or detailed output."""
    modules: list[nn.Module] = list(model.modules())
    defaults = model.generation_config
    return (
        all(value is None or isinstance(value, Tensor | int | float) for value in arguments)
        and not (kwargs.get("return_dict_in_generate") or defaults.return_dict_in_generate)
        and defaults.cache_implementation is None
        and type(model).__module__.endswith("modeling_universal_transformer")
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
        state = GenerationState(return_ponder_steps, stock_loop=kwargs.get("custom_generate") is None)
        earlier = _generation_state.set(state)
        try:
            with cpu_kernels(self, constant_weights=True):
                if _only_ids_come_out(self, [*args, *kwargs.values()], kwargs):
                    # Inference mode makes each small operation cheaper, but its tensors could not be trained on later.
                    with torch.inference_mode():
                        ids = super().generate(*args, **kwargs)
                    return ids.clone()
                output = super().generate(*args, **kwargs)
        finally:
            _generation_state.reset(earlier)
        if return_ponder_steps:
            if not state.steps:
                raise ValueError("`return_ponder_steps` cannot follow this `custom_generate` loop.")
            state.report(output, self.config.is_encoder_decoder)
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
        if (state := _generation_state.get()) and state.keeps_steps and not settings.return_dict_in_generate:
            raise ValueError("`return_ponder_steps` needs `return_dict_in_generate=True`.")
        # A keyword that the generation config also holds stays in it, and would never reach `forward`.
        return settings, {**_call_settings(settings), **model_kwargs}

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """The model counts the same ones, without a wait for the device."""

    def _expand_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        if (state := _generation_state.get()) and isinstance(encoded := kwargs.get("encoder_outputs"), dict):
            state.encoder_steps = encoded.get("ponder_steps")
        ids, model_kwargs = super()._expand_inputs_for_generation(*args, **kwargs)
        if state:
            state.prompt = state.accepted = ids.shape[1]
        return ids, model_kwargs

    def _prepare_cache_for_generation(
        self, settings: GenerationConfig, model_kwargs: dict[str, Any], mode: Any, batch_size: int, length: int
    ) -> None:
        steps = model_kwargs.get("num_decoder_steps")
        check_field("num_decoder_steps", steps := self.config.num_decoder_steps if steps is None else steps)
        made_here = model_kwargs.get(CACHE) is None and settings.use_cache is not False
        dynamic = made_here and settings.cache_implementation in (None, "dynamic")
        if made_here:
            self._check_cache_fits(settings, batch_size, length, steps, dynamic)
        if dynamic:
            model_kwargs[CACHE] = new_cache(self.config.is_encoder_decoder)
        else:
            super()._prepare_cache_for_generation(settings, model_kwargs, mode, batch_size, length)
        if isinstance(cache := model_kwargs.get(CACHE), Cache):  # Here, so that a compiled `forward` need not.
            first = open_cache(cache, self.config, steps, self.device)
            if isinstance(first, StaticStepCacheLayer):
                self._prepare_for_graphs(settings, model_kwargs, batch_size, is_allocated=first.is_initialized)

        if (state := _generation_state.get()) and state.stock_loop:
            state.follows_rows = mode in ("greedy_search", "sample") and settings._eos_token_tensor is not None
            shown = settings.return_dict_in_generate and (
                settings.output_scores
                or settings.output_logits
                or settings.output_attentions
                or settings.output_hidden_states
            )
            several = batch_size * settings.num_return_sequences > 1
            state.skips_rows = state.follows_rows and dynamic and several and not shown and self.device.type == "cpu"

    def _prepare_for_graphs(
        self, settings: GenerationConfig, model_kwargs: dict[str, Any], batch: int, is_allocated: bool
    ) -> None:
        """Does now what would otherwise become a part of a compiled `forward`."""
        if settings.prefill_chunk_size and not (is_allocated or self.config.is_encoder_decoder):
            # The first chunk is compiled too. Only a pass tells which buffers the layers need.
            rows = batch * max(settings.num_beams, settings.num_return_sequences)
            ids = torch.zeros(rows, 1, dtype=torch.int64, device=self.device)
            self.model.decoder(ids, cache=model_kwargs[CACHE], num_decoder_steps=model_kwargs.get("num_decoder_steps"))
            model_kwargs[CACHE].reset()
        if self.config.learns_to_halt and self.model.decoder.recurrence.is_built_in:
            threshold = model_kwargs.get("halting_threshold")
            threshold = self.config.halting_threshold if threshold is None else threshold
            if not isinstance(threshold, Tensor):  # One graph serves every value of a tensor.
                check_field("halting_threshold", threshold)
                model_kwargs["halting_threshold"] = torch.tensor(threshold, dtype=torch.float32, device=self.device)

    def _check_cache_fits(self, settings: GenerationConfig, batch: int, length: int, steps: int, dynamic: bool) -> None:
        """By the least that it takes to reach `length`: a dynamic cache may get there with one row and few steps."""
        config = self.config
        if dynamic and config.learns_to_halt and not config.part("halting").fills_cache:
            steps = min(steps, MIN_DEPTH)
        may_end = dynamic and settings._eos_token_tensor is not None
        rows = 1 if may_end else batch * max(settings.num_beams, settings.num_return_sequences)
        slots = sum(slots for _, slots in cache_depths(config, steps))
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

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, *args: Any, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        kwargs.pop("tokenizer", None)  # It is for `stop_strings`, but the stock loop passes it on.
        inputs = super().prepare_inputs_for_generation(input_ids, *args, inputs_embeds=inputs_embeds, **kwargs)
        if (first := inputs.get("initial_state")) is not None:  # It covers the prompt and the tokens to come.
            start = 0 if inputs.get(CACHE) is None else int(inputs[CACHE].get_seq_length())
            new = inputs.get("decoder_input_ids" if self.config.is_encoder_decoder else "input_ids")
            length = (inputs["inputs_embeds"] if new is None else new).shape[1]
            if first.dim() != 3 or first.shape[1] < start + length:
                raise ValueError(f"`initial_state` must cover the prompt and all new tokens, got {tuple(first.shape)}.")
            inputs["initial_state"] = first[:, start : start + length]
        if state := _generation_state.get():
            state.offered = input_ids.shape[1]
            if state.skips_rows:
                name = "decoder_attention_mask" if self.config.is_encoder_decoder else "attention_mask"
                inputs[name] = state.without_finished(inputs.get(name), inputs[CACHE].get_seq_length() + 1)
        return inputs

    def _update_model_kwargs_for_generation(
        self, outputs: Any, model_kwargs: dict[str, Any], is_encoder_decoder: bool = False, num_new_tokens: int = 1
    ) -> dict[str, Any]:
        if state := _generation_state.get():
            steps = outputs.get("decoder_ponder_steps" if is_encoder_decoder else "ponder_steps")
            state.advance(steps, int(num_new_tokens))
        return super()._update_model_kwargs_for_generation(outputs, model_kwargs, is_encoder_decoder, num_new_tokens)

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> LogitsProcessorList:
        return _QuickProcessors(super()._get_logits_processor(*args, **kwargs))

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
        state = _generation_state.get()
        watched = state and state.follows_rows and (state.skips_rows or state.keeps_steps)
        return WatchedCriteria(criteria, state) if state and watched else criteria

    def _reorder_cache(self, cache: Cache, beam_idx: Tensor) -> Cache:
        """A beam descends from one with the same source, so the source's keys stay where they are."""
        own_cache(cache).reorder_cache(beam_idx)
        return cache

    def _get_candidate_generator(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> Any:
        """A draft runs with its own step settings. Under `assistant_early_exit` it is this model, with fewer steps."""
        if self.config.cache_steps is not None:
            raise ValueError("With `cache_steps`, checking several drafted tokens at once would change the text.")
        settings = copy.copy(generation_config)
        for name in CALL_SETTINGS:
            vars(settings).pop(name, None)
        if (steps := settings.assistant_early_exit) is not None:
            check_field("assistant_early_exit", steps, like="num_decoder_steps")
            settings.assistant_early_exit, kwargs["assistant_model"] = None, self
            model_kwargs = {**model_kwargs, "num_decoder_steps": steps}
        elif (draft := kwargs.get("assistant_model")) is not None:
            others = {
                name: value for name, value in model_kwargs.items() if name not in (*CALL_SETTINGS, "initial_state")
            }
            model_kwargs = {**others, **_call_settings(draft.generation_config)}
        generator = super()._get_candidate_generator(generation_config=settings, model_kwargs=model_kwargs, **kwargs)
        if steps is not None and self.generation_config.assistant_early_exit is not None:
            generator.assistant_kwargs["assistant_early_exit"] = None  # Or the draft would draft for itself.
        return generator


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

    def preprocess(self, text: Any, truncation: bool | None = None) -> dict[str, Tensor]:
        if not isinstance(text, str):
            raise TypeError(f"The pipeline takes strings, got {type(text).__name__}.")
        if truncation is None:  # Cut where training did, if the tokenizer has a limit.
            truncation = self.tokenizer.model_max_length < LARGE_INTEGER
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


# =========================================== injection.py ===========================================
# The ways to start the loop, and to show it the token's input again at each step.


class Injection(Part):
    """Makes the first state and each step's input. Tensors are (count, width), with a row for each running token."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.config = config

    def start(self, inputs: Tensor) -> Tensor:
        """The first state, as `state_init` says, unless the caller gives an `initial_state`."""
        if self.config.state_init == "random":
            # Normal noise within three deviations. `trunc_normal_` would branch on its values, which no graph can.
            uniform = 2 * torch.rand_like(inputs, dtype=torch.float32) - 1
            noise = (uniform * math.erf(3 / math.sqrt(2))).erfinv() * math.sqrt(2)
            return (noise * self.config.state_init_std).to(inputs.dtype)
        return torch.zeros_like(inputs) if self.config.state_init == "zeros" else inputs

    def forward(self, state: Tensor, inputs: Tensor, number: Any) -> Tensor:
        """What the block reads at step `number`, from 1, before the coordinates are added."""
        raise NotImplementedError


class NoInjection(Injection):
    """The paper's: the input is the first state, and is not seen again."""

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        if config.state_init != "input":
            raise ValueError(f"`state_init={config.state_init!r}` needs `input_injection`, or the input is never read.")

    def forward(self, state: Tensor, inputs: Tensor, number: Any) -> Tensor:
        return state


class AddInjection(Injection):
    """The state plus the input."""

    def start(self, inputs: Tensor) -> Tensor:
        # The first step adds the input, so starting from it too would count it twice.
        return torch.zeros_like(inputs) if self.config.state_init == "input" else super().start(inputs)

    def forward(self, state: Tensor, inputs: Tensor, number: Any) -> Tensor:
        return state + inputs


class ConcatInjection(Injection):
    """A linear adapter on the state and the input, side by side (Geiping et al. 2025)."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.adapter = nn.Linear(2 * config.hidden_size, config.hidden_size, config.use_bias)

    def forward(self, state: Tensor, inputs: Tensor, number: Any) -> Tensor:
        return self.adapter(torch.cat((state, inputs), dim=-1))


def register_injection(name: str, cls: type[Injection]) -> None:
    """Makes `input_injection=name` choose this class."""
    register_part("input_injection", Injection, name, cls)


register_injection("none", NoInjection)
register_injection("add", AddInjection)
register_injection("concat", ConcatInjection)


# =========================================== positions.py ===========================================
# The ways to tell the block where a token stands, and which step it is on.


def _frequencies(width: int, base: float) -> tuple[float, ...]:
    """Not a buffer, which would be cast with the model: half floats cannot count far."""
    return tuple(base ** (-channel / width) for channel in range(0, width, 2))


def _tensor(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


_kept_tensor = lru_cache(maxsize=16)(torch.inference_mode(False)(_tensor))


def _angles(positions: Tensor, frequencies: tuple[float, ...]) -> Tensor:
    """(...) -> (..., frequencies), in float32"""
    kept = can_read(positions) and type(positions) is Tensor
    return positions[..., None] * (_kept_tensor if kept else _tensor)(frequencies, positions.device)


def sinusoid(angles: Tensor, width: int) -> Tensor:
    """The paper's signal: sines in the even channels, cosines in the odd ones."""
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

    attention_sink = False  # Whether attention has one more key, with a score and a value of zero.
    rotary_scale = 1.0  # on the cosines and sines of `angles`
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

    def check_positions(self, positions: Tensor) -> None:
        """Raises `ValueError` for a position that it cannot serve."""


class Sinusoidal(PositionEmbedding):
    """The paper's: a sinusoid of the position, added at every step."""

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.width, self.frequencies = config.hidden_size, _frequencies(config.hidden_size, config.sinusoid_base)

    def signal(self, positions: Tensor) -> Tensor:
        return sinusoid(_angles(positions, self.frequencies), self.width)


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
    settings = {"rotary_scaling": None}  # as Transformers' `rope_parameters`

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.frequencies = _frequencies(config.attention_head_size, config.sinusoid_base)
        if config.rotary_scaling is not None:
            self.frequencies, self.rotary_scale = self._scaled(config)

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        super().check(config)
        if config.rotary_scaling is not None:
            cls._scaled(config)

    @staticmethod
    def _scaled(config: UniversalTransformerConfig) -> tuple[tuple[float, ...], float]:
        scaling, stock = config.rotary_scaling, PreTrainedConfig()
        # The frequencies of the other types depend on the text's length, so no cache could be exact.
        known = isinstance(scaling, dict) and scaling.get("rope_type") in ("linear", "llama3", "yarn")
        if not known or not scaling.get("factor") or scaling.keys() & {"rope_theta", "partial_rotary_factor"}:
            raise ValueError(
                "`rotary_scaling` must be None or a dict with a `factor`, a `rope_type` of 'linear', 'llama3' or "
                f"'yarn', and no `rope_theta` or `partial_rotary_factor`, got {scaling!r}."
            )
        stock.hidden_size, stock.num_attention_heads = config.attention_head_size, 1
        stock.rope_parameters = {**scaling, "rope_theta": config.sinusoid_base}
        try:
            if scaling["rope_type"] != "linear":
                stock.max_position_embeddings = scaling["original_max_position_embeddings"] * scaling["factor"]
            with torch.device("cpu"):
                frequencies, scale = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](stock)
        except KeyError as missing:
            raise ValueError(f"`rotary_scaling` lacks {missing}.") from None
        return tuple(frequencies.tolist()), scale

    def angles(self, positions: Tensor) -> Tensor:
        return _angles(positions, self.frequencies)


class Aligned(PositionEmbedding):
    """A learned bias for near distances and a linear penalty beyond, so that no length looks new.

    In cross-attention, the first half of the heads count the source from its start and the others from its end.
    """

    attention_sink = True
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
        return self.table(positions)

    def check_positions(self, positions: Tensor) -> None:
        inspect_inputs(Ids("position_ids", positions, "max_position_embeddings", self.table.num_embeddings))


class Grid(PositionEmbedding):
    """Tokens are the cells of an array, in row order. Each head learns a bias for each set of axes that two share."""

    restarts = False
    settings = {"grid_shape": ()}
    gain = 10.0  # on the table, so that a head settles on a relation within few updates

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.shape = tuple(config.grid_shape)
        if config.self_attention:
            self.table = nn.Embedding(2 ** len(self.shape), config.num_attention_heads)
            self.table.__dict__.update(init_gain=1 / self.gain)

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        super().check(config)
        shape = config.grid_shape
        if not (
            isinstance(shape, list | tuple) and 1 <= len(shape) <= 12 and all(type(n) is int and n > 0 for n in shape)
        ):
            raise ValueError(f"`grid_shape` must be 1 to 12 sizes, such as [3, 3, 3, 3] for Sudoku, got {shape!r}.")

    def check_positions(self, positions: Tensor) -> None:
        if can_read(positions) and (last := int(positions.max())) >= (cells := math.prod(self.shape)):
            raise ValueError(f"A row reaches position {last}, but `grid_shape` {list(self.shape)} has {cells} cells.")

    def bias(self, queries: Tensor, keys: Tensor) -> Tensor:
        shared: Any = 0  # a bit for each axis
        for size in reversed(self.shape):
            shared = 2 * shared + (queries[:, :, None] % size == keys[:, None, :] % size)
            queries, keys = queries // size, keys // size
        return (self.table(shared) * self.gain).permute(0, 3, 1, 2)


@lru_cache(maxsize=1024)
def _step_sinusoid(number: int, width: int, base: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kept between calls, as decoding asks again for every token."""
    with torch.inference_mode(False):
        return sinusoid(_angles(torch.full((), number, device=device), _frequencies(width, base)), width).to(dtype)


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

    def position_signal(self, positions: Tensor, offset: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        if not hasattr(self.positions, "signal"):
            return None
        return self.positions.signal(positions if offset is None else positions + offset).to(dtype)

    def add_step_signal(self, x: Tensor, number: Any, cap: int) -> Tensor:
        if self.steps is None and self.base is None:
            return x
        if self.base is not None and isinstance(number, int) and can_read(x) and type(x) is Tensor:
            return x + _step_sinusoid(number, x.shape[-1], self.base, x.dtype, x.device)
        number = number.view(1) if isinstance(number, Tensor) else x.new_full((1,), number, dtype=torch.int64)
        if self.steps is not None:  # A graph's loop also projects keys for a step past the cap, which no token reads.
            return x + self.steps(number.clamp(max=self.steps.num_embeddings) - 1)
        assert self.base is not None
        # Computed, because the compiler cannot take a constant tensor into a loop. For all steps, so that it folds.
        frequencies = self.base ** (torch.arange(0, x.shape[-1], 2, device=x.device) / -x.shape[-1])
        table = sinusoid(torch.arange(cap + 2, device=x.device)[:, None] * frequencies, x.shape[-1])
        return x + table.index_select(0, number).to(x.dtype)


def register_position_embedding(name: str, cls: type[PositionEmbedding]) -> None:
    """Makes `position_embedding=name` choose this class."""
    register_part("position_embedding", PositionEmbedding, name, cls)


register_position_embedding("sinusoidal", Sinusoidal)
register_position_embedding("relative", RelativeBias)
register_position_embedding("rotary", Rotary)
register_position_embedding("aligned", Aligned)
register_position_embedding("learned", Learned)
register_position_embedding("grid", Grid)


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
        return self.fc2(self.act(self.fc1(x)))


class GatedFeedForward(FeedForward):
    """The activation gates a second projection of the token (Shazeer 2020): GEGLU or SwiGLU, by `hidden_act`."""

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.up = nn.Linear(config.hidden_size, config.intermediate_size, config.use_bias)

    def forward(self, x: Tensor, neighbours: Neighbours) -> Tensor:
        return self.fc2(self.act(self.fc1(x)) * self.up(x))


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
        x = self.act(self.fc1(self.depthwise1(x, neighbours)))
        return self.fc2(self.depthwise2(x, neighbours))


def register_transition(name: str, cls: type[Transition]) -> None:
    """Makes `transition=name` choose this class."""
    register_part("transition", Transition, name, cls)


register_transition("ffn", FeedForward)
register_transition("gated", GatedFeedForward)
register_transition("sepconv", SeparableConvolution)


# ========================================== graph_loop.py ===========================================
# The loop inside a compiled or exported graph, where `torch.while_loop` ends it with the last token.
#
# What such a loop carries from step to step must keep its shapes. There are three forms of the step that see to that.


HAS_LOOPS = torch.__version__ >= "2.13"  # Before that, a loop's body could not write to the cache.

Carried = dict[str, Any]  # "runs" says which tokens do, and "loop" holds fields of the `LoopState`.
_PER_TOKEN = ("state", "memory", "output")
_FIELDS = ("number", "key_values", "coda_key_values", *_PER_TOKEN)


def can_loop_in_graph(loop: Any, context: Any) -> bool:
    """Else the graph holds every step up to the cap, as a backward pass and a CUDA graph need."""
    if not (torch.compiler.is_compiling() and HAS_LOOPS and context.cap > 1 and context.recorder.is_idle):
        return False
    fits = is_exporting() or (loop.state.is_cpu and not torch.is_grad_enabled())
    return fits and all(hasattr(cache, "carried") for cache in context.block.caches)


def _given(record: Any, *names: str) -> Carried:
    return {name: getattr(record, name) for name in names if getattr(record, name) is not None}


def _with_sizes_of(inputs: Tensor, loop: Any) -> Any:
    """Export cannot relate a size that it kept as a number outside the loop to the tensors inside."""
    metadata, tokens = loop.metadata, Dense(inputs.shape[0], inputs.shape[1], loop.running.mask)
    past = metadata.past if isinstance(metadata.past, Tensor) else metadata.positions.shape[1] - tokens.length
    grid, _ = tokens.compact()
    own = metadata.self_mask and metadata.self_mask._replace(grid=grid)
    cross = metadata.cross_mask and metadata.cross_mask._replace(grid=grid)
    metadata = metadata._replace(length=tokens.length, past=past, tokens=tokens, self_mask=own, cross_mask=cross)
    return loop._replace(running=tokens, metadata=metadata)


class Masked:
    """Tokens halt one by one, and every step computes them all. A compiler needs such fixed shapes."""

    def __init__(self, recurrence: Any, first: Any) -> None:
        self.recurrence, self.first = recurrence, first

    def resume(self, carried: Carried, context: Any) -> Any:
        loop = self.first._replace(**carried["loop"])
        return _with_sizes_of(context.inputs, loop) if is_exporting() else loop

    def start(self) -> Carried:
        return {"runs": self.first.running.padding_mask(self.first.state.device).flatten(), "loop": {}}

    def step(self, carried: Carried, context: Any) -> Carried:
        loop = self.resume(carried, context)
        running = Dense(loop.running.batch, loop.running.length, carried["runs"])
        loop = self.recurrence.step(loop._replace(running=running), context)
        return {"runs": loop.running.mask, "loop": _given(loop, *_FIELDS, "halted")}

    def finish(self, carried: Carried, context: Any) -> Any:
        return self.first._replace(running=None, **carried["loop"])


class Skipping(Masked):
    """Each step gathers the running tokens, so that halted ones and padding skip the dense layers."""

    def step(self, carried: Carried, context: Any) -> Carried:
        index, loop = carried["runs"].nonzero().flatten(), self.resume(carried, context)
        torch._check(index.shape[0] > 0)
        rows = tree_map(lambda x: x.index_select(0, index), _given(loop, *_PER_TOKEN))
        running = Gathered(loop.running.batch, loop.running.length, index=index)
        loop = self.recurrence.step(loop._replace(running=running, **rows), context)

        def spread(x: Tensor) -> Tensor:
            return x.new_zeros(carried["runs"].shape[0], *x.shape[1:]).index_put((loop.running.index,), x)

        fields = _given(loop, *_FIELDS, "halted") | tree_map(spread, _given(loop, *_PER_TOKEN))
        return {"runs": spread(torch.ones_like(loop.running.index, dtype=torch.bool)), "loop": fields}


class Together(Masked):
    """All tokens stop at one step, as under fixed steps or when there is just one. They halt after the loop."""

    def start(self) -> Carried:
        return {"runs": self.first.state.new_ones((), dtype=torch.bool), "loop": {}}

    def step(self, carried: Carried, context: Any) -> Carried:
        loop, verdict = self.recurrence.advance(self.resume(carried, context), context)
        runs = loop.number < context.cap
        if verdict.halts is not False:
            runs = runs & ~torch.as_tensor(verdict.halts, device=runs.device).view(())
        return {"runs": runs, "loop": _given(loop, *_FIELDS), "verdict": _given(verdict, "cost", "steps")}

    def finish(self, carried: Carried, context: Any) -> Any:
        loop = self.first._replace(**carried["loop"])
        if self.recurrence.is_built_in and not self.recurrence.halting.adaptive:  # No later step needs keys.
            loop = loop._replace(number=context.cap)
        return self.recurrence.halt(loop.running, None, Verdict(True, **carried["verdict"]), loop, context)


def _caches(context: Any) -> list[Any]:
    return [*context.block.caches, *(context.coda.caches if context.coda else ())]


def _with_caches(context: Any, carried: list[Any]) -> Any:
    def block(given: Any, carried: list[Any]) -> Any:
        return given._replace(caches=[cache.carrying(x) for cache, x in zip(given.caches, carried, strict=False)])

    coda = context.coda and block(context.coda, carried[len(context.block.caches) :])
    return context._replace(block=block(context.block, carried), coda=coda)


def _copied(carried: Carried) -> Carried:
    """What a loop carries must not share memory."""
    return tree_map(lambda x: x.clone(memory_format=torch.contiguous_format), carried)


def loop_in_graph(recurrence: Any, loop: Any, context: Any) -> Any:
    first, rule = loop._replace(number=loop.state.new_zeros((), dtype=torch.int64)), recurrence.halting
    is_fixed = recurrence.is_built_in and not (rule.adaptive or rule.sets_depth)
    kind = Skipping if is_exporting() else Masked
    form = (Together if is_fixed or statically_known_true(loop.state.shape[0] == 1) else kind)(recurrence, first)

    def step(carried: Carried) -> Carried:
        inner = _with_caches(context, carried["caches"])
        return _copied(form.step(carried, inner) | {"caches": [cache.carried for cache in _caches(inner)]})

    # The first step runs by itself, which gives every carried tensor its shape.
    start = form.start() | {"caches": [cache.carried for cache in _caches(context)]}
    carried = step(start)
    if is_exporting() and carried["loop"]["memory"].keys() == first.memory.keys():
        # If only the shapes are used, the graph drops that step, and a runtime holds the block's weights once.
        blank = tree_map(lambda x: torch.zeros(x.shape, dtype=x.dtype, device=x.device), carried)
        carried = _copied(blank | start | {"loop": blank["loop"] | _given(first, "state", "memory")})

    [carried] = torch.while_loop(lambda carried: carried["runs"].any(), lambda carried: (step(carried),), (carried,))
    for cache, values in zip(_caches(context), carried["caches"], strict=True):
        if values:
            cache.carried = values
    return form.finish(carried, context)


# ============================================= layer.py =============================================
# One layer, and a block of them during a pass.


# For each layer, what all tokens of the pass last showed to the others: keys and values, then each convolution's input.
KeyValues = tuple[tuple[Tensor, ...], ...]

# Where a sublayer f has its first and second norm, in `sum`(x + `output`(f(`input`(x)))).
_NORM_POSITIONS = {
    "pre": ("input",),
    "post": ("sum",),
    "output": ("output",),
    "sandwich": ("input", "output"),
    "pre_post": ("input", "sum"),
}


class Layer(GradientCheckpointingLayer):
    """Self-attention, cross-attention and the transition, each with a residual, dropout and its norms."""

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__()
        self.norm_names: dict[tuple[str, str], str] = {}
        self.self_attn = SelfAttention(config) if config.self_attention else None
        self._add_norms(config, "self_attn")
        self.cross_attn = CrossAttention(config) if causal and config.is_encoder_decoder else None
        self._add_norms(config, "cross_attn")
        self.transition = config.part("transition")(config, causal)
        self._add_norms(config, "transition")
        self.dropout = Dropout(config)

    def _add_norms(self, config: UniversalTransformerConfig, sublayer: str) -> None:
        if getattr(self, sublayer) is not None:
            for place, suffix in zip(_NORM_POSITIONS[config.norm_position], ("_norm", "_post_norm"), strict=False):
                self.norm_names[sublayer, place] = sublayer + suffix
                self.add_module(sublayer + suffix, new_norm(config))

    def forward(
        self,
        x: Tensor,
        metadata: AttentionMetadata,
        key_values: tuple[Tensor, ...],
        source_key_values: tuple[Tensor, ...],
        update_cache: Callable[[int, Tensor], Tensor] | None,
    ) -> tuple[Tensor, tuple[Tensor, ...], Tensor | None, Tensor | None]:
        """(count, width) -> the same, the new keys and values, and both attentions' weights.

        It changes none of its arguments, since activation checkpointing runs it again.
        """
        neighbours = Neighbours(metadata, key_values, update_cache)
        weights = cross_weights = None
        if self.self_attn is not None:
            update, weights = self.self_attn(self.norm("self_attn", "input", x), metadata, neighbours)
            x = self._residual("self_attn", x, update)
        if self.cross_attn is not None:
            update, cross_weights = self.cross_attn(self.norm("cross_attn", "input", x), metadata, *source_key_values)
            x = self._residual("cross_attn", x, update)
        x = self._residual("transition", x, self.transition(self.norm("transition", "input", x), neighbours))
        return x, tuple(neighbours.key_values), weights, cross_weights

    def norm(self, sublayer: str, place: str, x: Tensor) -> Tensor:
        name = self.norm_names.get((sublayer, place))
        return x if name is None else self._modules[name](x)  # type: ignore[misc]

    def _residual(self, sublayer: str, x: Tensor, update: Tensor) -> Tensor:
        if (sublayer, "output") in self.norm_names:
            update = self.norm(sublayer, "output", update.to(x.dtype))
        return self.norm(sublayer, "sum", x + (self.dropout(update) if self.training else update))


class Block(NamedTuple):
    """Layers that run one after the other, with their caches and their keys and values of the encoder's output."""

    layers: Sequence[Any]
    source_key_values: KeyValues
    caches: Sequence[Any]  # empty without a cache
    recorder: Any

    def __call__(
        self, x: Tensor, metadata: AttentionMetadata, key_values: KeyValues, step: Any
    ) -> tuple[Tensor, KeyValues]:
        updated = []
        for index, layer in enumerate(self.layers):
            update_cache = partial(self.caches[index].write, step) if self.caches else None
            earlier = key_values[index] if key_values else ()
            x, latest, *weights = layer(x, metadata, earlier, self.source_key_values[index], update_cache)
            updated.append(latest)
            if self.recorder is not None:
                self.recorder.add_layer(x, metadata.tokens, *weights)
        return x, tuple(updated)

    def once(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        x, key_values = self(x, metadata, (), 1)
        self.close(1, key_values, metadata.length)
        return x

    def project_halted(
        self, x: Tensor, tokens: Tokens, metadata: AttentionMetadata, key_values: KeyValues
    ) -> KeyValues:
        """Gives halted tokens the keys and values that every layer makes of `x`."""
        if self.layers[0].self_attn is None:
            return key_values
        rotary = metadata.rotary_of(tokens)
        return tuple(
            (tokens.overwrite(held, layer.self_attn.key_values(layer.norm("self_attn", "input", x), rotary)), *others)
            for layer, (held, *others) in zip(self.layers, key_values, strict=True)
        )

    def close(self, step: int, key_values: KeyValues, length: int) -> None:
        """Ends the pass after `step`. Later tokens may think longer, and find these keys and values in the cache."""
        for cache, channels in zip(self.caches, key_values, strict=False):
            cache.close(step, [grid.transpose(1, 2) for grid in channels], length)


def new_blocks(
    recurrence: Any, metadata: AttentionMetadata, source: Tensor | None, cache: Cache | None, recorder: Any
) -> tuple[Block, Block, Block, Block]:
    """The prelude, the looped block, the coda, and the coda again for reading the head in mid-loop."""
    layers = [*recurrence.prelude, *recurrence.layers, *recurrence.coda]
    caches, source_caches = ([], []) if cache is None else cache_layers(cache)
    sources: list[tuple[Tensor, ...]] = [()] * len(layers)
    if source is not None and metadata.source is not None:
        if source_caches and source_caches[0].is_initialized:
            sources = [(kept.keys, kept.values) for kept in source_caches]
        else:
            tokens = lay_out(source, metadata.source.padding.mask, metadata.source.padding.lengths)
            sources = [layer.cross_attn.key_values(source, tokens) for layer in layers]
            for index, kept in enumerate(source_caches):
                sources[index] = kept.keep(*sources[index], metadata.copies)
    looped, coda, end = len(recurrence.prelude), len(layers) - len(recurrence.coda), len(layers)
    return (
        Block(layers[:looped], tuple(sources[:looped]), caches[:looped], recorder),
        Block(layers[looped:coda], tuple(sources[looped:coda]), caches[looped:coda], recorder),
        Block(layers[coda:], tuple(sources[coda:]), caches[coda:end], recorder),
        Block(layers[coda:], tuple(sources[coda:]), caches[end:], None),
    )


# =========================================== recorder.py ============================================
# Collects what a caller asked to see of a pass: states, attention weights, and each step's output and share.


class Recorder:
    """Records have an entry for every step up to the cap, however early the tokens halt."""

    def __init__(
        self, config: UniversalTransformerConfig, options: Any, metadata: AttentionMetadata, embeddings: Tensor
    ) -> None:
        self.options, self.metadata = options, metadata
        self.every_step = options.output_steps or (options.has_labels and config.loss_at_every_step)
        self.is_idle = not (self.every_step or options.output_attentions or options.output_hidden_states)
        self.layers: dict[str, list[Tensor]] = {"hidden_states": [], "attentions": [], "cross_attentions": []}
        self.steps: dict[str, list[Tensor]] = {"halting_weights": [], "loss_weights": [], "exit_probabilities": []}
        self.outputs: list[Tensor] = []  # For each step, the output had that been the cap.
        if options.output_hidden_states:
            self.layers["hidden_states"].append(embeddings)

    def add_layer(self, state: Tensor, tokens: Tokens, weights: Tensor | None, cross_weights: Tensor | None) -> None:
        if states := self.layers["hidden_states"]:
            states.append(tokens.unpack(state.to(states[-1].dtype), onto=states[-1]))
        if self.options.output_attentions:
            if weights is None:
                weights = self._identity(state) * tokens.padding_mask(state.device)[:, None, :, None]
            self.layers["attentions"].append(weights)
            if cross_weights is not None:
                by_row = cross_weights.unflatten(2, (self.metadata.copies, -1)).transpose(1, 2).flatten(0, 1)
                self.layers["cross_attentions"].append(by_row if self.metadata.copies > 1 else cross_weights)

    def _identity(self, state: Tensor) -> Tensor:
        """The weights of a layer without self-attention: each token looks at itself."""
        metadata = self.metadata
        itself = torch.arange(metadata.positions.shape[1], device=state.device) == metadata.columns()[:, None]
        return itself.to(state.dtype).expand(1, metadata.config.num_attention_heads, -1, -1)

    def add_verdict(self, verdict: Verdict, state: Tensor, tokens: Tokens) -> None:
        if verdict.loss_weight is not None:
            self.steps["loss_weights"].append(tokens.unpack(verdict.loss_weight))
        if not self.options.output_steps:
            return
        if verdict.exit_probability is not None:
            self.steps["exit_probabilities"].append(tokens.unpack(verdict.exit_probability))
        ones = state.new_ones(state.shape[0], 1, dtype=torch.promote_types(state.dtype, torch.float32))
        weight, keep = (ones, 0 * ones) if verdict.weight is None else (verdict.weight, verdict.keep)
        shares = self.steps["halting_weights"]
        if keep is not None and shares:
            shares[:] = [torch.cat(shares, dim=-1) * (1 - tokens.unpack(1 - keep))]
        shares.append(tokens.unpack(weight))

    def add_output(self, output: Tensor, tokens: Tokens) -> None:
        self.outputs.append(tokens.unpack(output, onto=self.outputs[-1] if self.outputs else None))

    def skip(self, layers: int) -> None:
        """Accounts for layers that no token needed."""
        for name, record in self.layers.items():
            if record:
                record += [record[-1] if name == "hidden_states" else torch.zeros_like(record[-1])] * layers

    def fields(self, cap: int) -> dict[str, Any]:
        joined = {name: torch.cat(record, dim=-1) for name, record in self.steps.items() if record}
        by_step = {name: F.pad(values, (0, cap - values.shape[-1])) for name, values in joined.items()}
        return by_step | {name: tuple(record) for name, record in self.layers.items() if record}


# ========================================== recurrence.py ===========================================
# The recurrent loop, which encoder and decoder share: a step, the halting test and the weighted sum.


class Options(NamedTuple):
    """What the caller asks of one pass."""

    num_encoder_steps: int | None = None  # None is the config's.
    num_decoder_steps: int | None = None
    halting_threshold: float | Tensor | None = None  # A graph serves every value of a tensor.
    initial_state: Tensor | None = None
    output_attentions: bool = False
    output_hidden_states: bool = False
    output_steps: bool = False
    output_final_state: bool = False
    # Drawn in training:
    extra_steps: tuple[int, int] = (0, 0)  # of the encoder and the decoder
    position_offset: Tensor | None = None
    # What a head adds:
    head: Callable[[Tensor, Tokens], Tensor] | None = None  # from the running tokens' final states to their logits
    has_labels: bool = False
    pools_rows: bool = False  # Whether its labels belong to rows, and not to tokens.


class Context(NamedTuple):
    """What stays the same during a loop."""

    cap: int
    threshold: float | Tensor
    inputs: Tensor  # (batch, length, width): the embeddings, after the prelude
    position_signal: Tensor | None  # (batch or 1, length, width)
    metadata: AttentionMetadata
    block: Block
    coda: Block | None  # if the halting rule reads the head through it
    options: Options
    recorder: Recorder


class LoopState(NamedTuple):
    """What one step hands to the next. `state`, `output` and the memory have a row for each running token."""

    number: Any  # of steps so far: an int, or a tensor in a graph
    running: Tokens | None  # None once all have halted
    metadata: AttentionMetadata
    state: Tensor
    memory: Memory  # the halting rule's own
    output: Tensor | None = None  # the weighted sum so far
    key_values: KeyValues = ()  # of all tokens, halted ones too
    coda_key_values: KeyValues = ()
    halted: dict[str, Tensor] = {}  # What halted tokens ended with, each (batch, length, ...).


def draw_extra_steps(config: UniversalTransformerConfig, options: Options) -> list[int]:
    """How far a training pass's depth lies from the cap, in the encoder and in the decoder."""
    if config.depth_distribution == "uniform":
        return [int(torch.randint(config.max_extra_steps + 1, (1,), device="cpu"))] * 2
    # Huginn's: one more than a Poisson count, whose rate is log-normal with the cap as its mean.
    caps = [getattr(options, name) or getattr(config, name) for name in ("num_encoder_steps", "num_decoder_steps")]
    rates = torch.tensor(caps, device="cpu") * (torch.randn((), device="cpu") / 2 - 1 / 8).exp()
    return [1 + int(count) - cap for count, cap in zip(torch.poisson(rates), caps, strict=True)]


def weighted_sum(output: Tensor | None, state: Tensor, verdict: Verdict) -> Tensor:
    """What the tokens put out if they stop at this state."""
    if verdict.weight is None:
        return state
    if output is None:
        return verdict.weight * state
    return torch.addcmul(output if verdict.keep is None else verdict.keep * output, verdict.weight, state)


class Recurrence(nn.Module):
    """Runs one block again and again, on the tokens that have not halted.

    This is the unit to shard or place on a device. Ranks halt at different steps, so they would gather a sharded
    layer a different number of times and hang.
    """

    _z3_leaf = True  # DeepSpeed's mark for such a unit

    def __init__(self, config: UniversalTransformerConfig, steps: int, causal: bool) -> None:
        super().__init__()
        self.config, self.causal, self.snapshot = config, causal, ConfigSnapshot(config)
        self.is_last = causal or not config.is_encoder_decoder
        self.coordinates = Coordinates(config, steps, causal)
        self.entry = None
        if (size := config.embedding_size) is not None:
            self.entry = nn.Sequential(new_norm(config, size), nn.Linear(size, config.hidden_size, config.use_bias))
        self.prelude = nn.ModuleList(Layer(config, causal) for _ in range(config.num_prelude_layers))
        self.injection = config.part("input_injection")(config)
        self.layers = nn.ModuleList(Layer(config, causal) for _ in range(config.layers_per_step))
        self.coda = nn.ModuleList(Layer(config, causal) for _ in range(config.num_coda_layers))
        self.halting = config.part("halting")(config)
        self.is_built_in = is_built_in(type(self.halting)) and is_built_in(type(self.injection))
        self.loops_in_graphs = self.is_built_in  # A user's part may branch on the step's number, a tensor there.
        self.idle_passes: int | None = 0  # Counts until a token first reaches the steps that carry gradients.
        self.norm_between_steps = config.norm_between_steps
        normed = config.norm_position != "post" or config.norm_between_steps or config.norm_before_coda
        self.final_norm = new_norm(config) if normed else nn.Identity()

    def step(self, loop: LoopState, context: Context) -> LoopState:
        """One step of the paper's algorithm, for the tokens that still run."""
        new, verdict = self.advance(loop, context)
        tokens = new.metadata.tokens
        halting, running = tokens.split(verdict.halts, last=new.number == context.cap)
        if halting is None:
            return new
        new = self.halt(halting, running, verdict, new, context)
        if running is None:
            return new
        # A dense layout goes on computing halted tokens. They keep their earlier values, so that those stay finite.
        return new._replace(
            state=tokens.narrow(running, new.state, loop.state),
            output=None if new.output is None else tokens.narrow(running, new.output),
            memory={name: tokens.narrow(running, x, loop.memory.get(name)) for name, x in new.memory.items()},
        )

    def advance(self, loop: LoopState, context: Context) -> tuple[LoopState, Verdict]:
        """Runs the block, asks the halting rule, and adds to the weighted sum."""
        assert loop.running is not None
        tokens, number = loop.running, loop.number + 1
        metadata = loop.metadata.for_tokens(tokens, self.coordinates.positions, loop.state)

        before = self._step_input(loop.state, tokens, number, context)
        state, key_values = context.block(before, metadata, loop.key_values, number)
        if self.norm_between_steps:
            state = self.final_norm(state)
        loop = loop._replace(number=number, metadata=metadata, key_values=key_values)

        verdict, loop = self._ask_halting_rule(before, state, loop, context)
        output = None if verdict.weight is None else weighted_sum(loop.output, state, verdict)
        return loop._replace(state=state, output=output, memory=verdict.memory), verdict

    def loop(self, loop: LoopState, context: Context) -> LoopState:
        """Steps until no token runs. Only the last `backprop_steps` of the cap carry gradients."""
        if self.loops_in_graphs and not self.training and can_loop_in_graph(loop, context):
            return loop_in_graph(self, loop, context)
        detached = context.cap - (self.config.backprop_steps or context.cap)
        if detached > 0 and torch.is_grad_enabled():
            with torch.no_grad():
                while loop.running is not None and loop.number < detached:
                    loop = self.step(loop, context)
            if self.training and self.idle_passes is not None:
                self._check_that_it_learns(loop, detached)
            # A learned bias in the masks, and weights that autocast has converted, must be made again with gradients.
            loop = loop._replace(metadata=context.metadata)
            if not torch.compiler.is_compiling():
                torch.clear_autocast_cache()
        while loop.running is not None:
            loop = self.step(loop, context)
        return loop

    def _check_that_it_learns(self, loop: LoopState, detached: int) -> None:
        self.idle_passes = (self.idle_passes or 0) + 1 if loop.running is None else None
        if self.idle_passes == 16:
            raise ValueError(
                f"With `backprop_steps={self.config.backprop_steps}` gradients begin at step {detached + 1}, but in 16 "
                "passes all tokens halted before that, so the loop learns nothing. Raise `backprop_steps`, lower the "
                "cap or `halting_bias`, or set `halting='none'`."
            )

    def _step_input(self, state: Tensor, tokens: Tokens, number: Any, context: Context) -> Tensor:
        """The injection's result, plus coordinate(position, step)."""
        x = self.injection(state, tokens.pack(context.inputs), number).to(state.dtype)
        if context.position_signal is not None:
            x = x + tokens.pack(context.position_signal)
        return self.coordinates.add_step_signal(x, number, context.cap)

    def _ask_halting_rule(
        self, before: Tensor, state: Tensor, loop: LoopState, context: Context
    ) -> tuple[Verdict, LoopState]:
        options, tokens, read = context.options, loop.metadata.tokens, state
        if context.coda is not None:
            read, key_values = context.coda(self._into_coda(state), loop.metadata, loop.coda_key_values, loop.number)
            loop = loop._replace(coda_key_values=key_values)

        def head() -> Tensor:
            if self.coda and context.coda is None:
                raise ValueError(f"{type(self.halting).__name__} reads the head, but declares `reads_head = False`.")
            return options.head(self._closing_norm(read), tokens)  # type: ignore[misc]

        step = Step(
            number=loop.number,
            cap=context.cap,
            extra=options.extra_steps[self.causal],
            threshold=context.threshold,
            before=before,
            state=state,
            cached=bool(context.block.caches),
            has_labels=options.has_labels,
            head=head if self.is_last and options.head is not None else None,
            metadata=loop.metadata,
        )
        verdict = self.halting(step, loop.memory)
        if not self.is_built_in:
            check_verdict(verdict, self.halting, state.shape[0])

        context.recorder.add_verdict(verdict, state, tokens)
        if self.is_last and (context.recorder.every_step or verdict.loss_weight is not None):
            at_cap = verdict if step.last else self.halting(step._replace(cap=step.number), loop.memory)
            context.recorder.add_output(weighted_sum(loop.output, state, at_cap), tokens)
        return verdict, loop

    def halt(
        self, halting: Tokens, running: Tokens | None, verdict: Verdict, loop: LoopState, context: Context
    ) -> LoopState:
        """Puts away the results of the tokens that halt, and leaves their keys and values for the others."""
        tokens, state = loop.metadata.tokens, loop.state
        count, number = state.shape[0], loop.number
        steps = (
            number.expand(count, 1)
            if isinstance(number, Tensor)
            else state.new_full((count, 1), number, dtype=torch.int64)
        )
        output = state if loop.output is None else loop.output
        results = {"output": output, "steps": steps if verdict.steps is None else verdict.steps}
        if verdict.cost is not None:
            results["cost"] = verdict.cost
        if context.options.output_final_state and self.is_last:
            results["state"] = state
        if loop.halted and loop.halted.keys() != results.keys():
            raise ValueError("A halting rule must give a `cost` at every step or at none.")
        halted = {
            name: halting.overwrite(loop.halted.get(name), tokens.narrow(halting, x)) for name, x in results.items()
        }

        # Tokens that still run, or that come later through the cache, go on attending to the halted ones.
        key_values = loop.key_values
        attended = running is not None or (context.block.caches and (number == context.cap) is not True)
        if attended and self.config.halted_keys == "projected":
            following = self._step_input(tokens.narrow(halting, state), halting, loop.number + 1, context)
            key_values = context.block.project_halted(following, halting, loop.metadata, key_values)
        return loop._replace(running=running, halted=halted, key_values=key_values)

    def _into_coda(self, state: Tensor) -> Tensor:
        return self.final_norm(state) if self.config.norm_before_coda else state

    def _closing_norm(self, state: Tensor) -> Tensor:
        """With a norm between steps and no coda, the state has just had it."""
        return state if self.norm_between_steps and not self.coda else self.final_norm(state)

    def forward(
        self,
        embeddings: Tensor,
        metadata: AttentionMetadata,
        cap: int,
        options: Options,
        source: Tensor | None = None,
        cache: Cache | None = None,
    ) -> dict[str, Any]:
        """The prelude, the loop and the coda. `source` is the encoder's output."""
        config, position = self.config, self.coordinates.positions
        positions = metadata.new(metadata.positions)
        position.check_positions(positions)
        if hasattr(position, "start"):
            embeddings = embeddings + position.start(positions).to(embeddings.dtype)
        if self.entry is not None:
            embeddings = self.entry(embeddings).to(embeddings.dtype)
        tokens = lay_out(embeddings, metadata.new_padding_mask, metadata.padding.lengths)
        if options.output_hidden_states:  # Zero at padding, and on the way to the output, so that it has a gradient.
            embeddings = tokens.unpack(tokens.pack(embeddings))
        metadata = metadata.for_pass(config, position, options.output_attentions, embeddings.dtype)
        metadata = metadata.for_tokens(tokens, position, embeddings)
        signal = self.coordinates.position_signal(positions, options.position_offset, embeddings.dtype)
        recorder = Recorder(config, options, metadata, embeddings)
        prelude, block, coda, coda_at_each_step = new_blocks(self, metadata, source, cache, recorder)

        inputs = embeddings
        if self.prelude:
            inputs = tokens.unpack(prelude.once(tokens.pack(inputs if signal is None else inputs + signal), metadata))
        if self.is_last and options.initial_state is not None:
            check_shape("initial_state", options.initial_state, *inputs.shape)
            state = tokens.pack(options.initial_state.to(inputs))
        else:
            state = self.injection.start(tokens.pack(inputs))

        decides = cache is not None or not self.training or self.halting.decides_in_training
        read_coda = coda_at_each_step if self.is_last and decides and reads_coda(config) else None
        context = Context(
            cap,
            config.halting_threshold if options.halting_threshold is None else options.halting_threshold,
            inputs,
            signal,
            metadata,
            block,
            read_coda,
            options,
            recorder,
        )
        loop = self.loop(LoopState(0, tokens, metadata, state, self.halting.start(tokens.pack(inputs))), context)
        block.close(loop.number, loop.key_values, metadata.length)
        if read_coda is not None:
            read_coda.close(loop.number, loop.coda_key_values, metadata.length)
        recorder.skip((cap - loop.number) * len(self.layers))

        def finish(output: Tensor, coda: Block) -> Tensor:
            state = coda.once(self._into_coda(tokens.pack(output).to(embeddings.dtype)), metadata)
            return tokens.unpack(self._closing_norm(state))

        output = finish(self._with_unused_weights(loop.halted, context, source), coda)
        fields = {"last_hidden_state": output, "final_state": loop.halted.get("state"), **recorder.fields(cap)}
        if recorder.outputs:
            if self.coda and cache is not None and (isinstance(metadata.past, Tensor) or metadata.past):
                raise ValueError("With a coda, each step's output needs a pass without a filled or static cache.")
            early = [finish(each, coda_at_each_step._replace(caches=())) for each in recorder.outputs[:-1]]
            fields["step_states"] = (*early, *[output] * (cap - loop.number + 1))
        return fields | self._costs(loop.halted, metadata, options)

    def _with_unused_weights(self, halted: dict[str, Tensor], context: Context, source: Tensor | None) -> Tensor:
        """The output, tied by a factor of zero to what it may not depend on. DDP waits for every weight's gradient."""
        idle: list[Tensor] = []
        if self.training and torch.is_grad_enabled():
            if self.config.backprop_steps or context.options.initial_state is not None:
                idle = [*self.parameters(), context.inputs, *([] if source is None else [source])]
            elif "cost" not in halted:
                idle = list(self.halting.parameters())
        if not idle:
            return halted["output"]
        return halted["output"] + 0 * torch.stack([x.flatten()[0].float() for x in idle]).sum()

    def _costs(self, halted: dict[str, Tensor], metadata: AttentionMetadata, options: Options) -> dict[str, Tensor]:
        """The steps of each token, and the mean cost of each row and of each document that is packed into one."""
        steps = halted["steps"][..., 0]
        if "cost" not in halted:
            return {"ponder_steps": steps, "ponder_cost": torch.zeros(steps.shape[0], device=steps.device)}
        costs = halted["cost"][..., 0]
        fields = {"ponder_steps": steps, "ponder_cost": costs.sum(1) / (steps > 0).sum(1).clamp(min=1)}
        if options.has_labels and self.halting.cost_by_token and not options.pools_rows:
            fields["label_cost"] = costs
        elif metadata.segment_ids is not None and options.has_labels and not self.config.is_encoder_decoder:
            fields["label_cost"] = metadata.segment_means(costs)
        return fields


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


# ========================================== remote_code.py ==========================================
# Saves the model's code with its weights, so that a checkpoint opens where the package is not installed.


_MARK = "# Part of transformers-ut"
_PART_MARK = "# A user's part, saved by transformers-ut"
_CONFIGURATION, _MODELING = "configuration_universal_transformer", "modeling_universal_transformer"
CODE_FILES = (f"{_CONFIGURATION}.py", f"{_MODELING}.py")
PART_FILES = {field: f"custom_{field}.py" for field in PARTS}
_HUB_ARGUMENTS = ("cache_dir", "force_download", "proxies", "token", "revision", "local_files_only", "subfolder")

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
        if path in self.sections:
            return
        text = path.read_text(encoding="utf-8")
        tree, lines = ast.parse(text), text.splitlines()
        body = next(node for node in tree.body[1:] if not isinstance(node, ast.Import | ast.ImportFrom))
        heading = tree.body[1 : tree.body.index(body)]
        for node in heading:
            if not (isinstance(node, ast.ImportFrom) and node.level):
                self.imports.add(ast.unparse(node))
            elif node.module == _CONFIGURATION:
                self.from_config.update(alias.name for alias in node.names)
            else:
                self.add(path.parents[node.level - 1] / f"{str(node.module).replace('.', '/')}.py")
        about = "".join(f"# {line}".rstrip() + "\n" for line in (ast.get_docstring(tree) or "").splitlines())
        code = "\n".join(lines[heading[-1].end_lineno :]).strip()
        self.sections[path] = f"# {f' {path.name} ':=^100}\n{about}\n\n{code}\n"

    def text(self) -> str:
        return "\n\n".join(
            (
                f"{_MARK} (Apache-2.0), joined from its sources. The loop is in `Recurrence`; the heads come last.",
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


def _globals_read(code: str) -> set[str]:
    """A method's own variables are not among them."""
    tables, names = [symtable.symtable(code, "part", "exec")], set()
    for table in tables:
        tables += table.get_children()
        names |= {each.get_name() for each in table.get_symbols() if each.is_referenced() and each.is_global()}
    return names


def _extract(name: str, source: str, values: dict[str, Any]) -> list[str]:
    """A class of a file, after the imports, functions and classes that it uses, and its constants as they are now.

    The rest may be a training script, which must not run on loading, and whose secrets must not be published.
    """
    tree, lines = ast.parse(source), source.split("\n")
    definitions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    imports = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = f"from {'.' * node.level}{node.module or ''} " if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                imports[alias.asname or alias.name.partition(".")[0]].append(f"{origin}import {ast.unparse(alias)}")
    heading, defined, needed = [line for line in imports["annotations"] if "__future__" in line], {}, [name]
    for each in needed:
        if (definition := definitions.get(each)) is not None:
            first = min(node.lineno for node in (definition, *definition.decorator_list))
            defined[first] = "\n".join(lines[first - 1 : definition.end_lineno])
            needed += sorted(_globals_read(defined[first]) - {*needed})
        elif imports[each] and not any(line.startswith("from .") for line in imports[each]):
            heading += dict.fromkeys(imports[each])
        elif each in values and not each.startswith("__"):
            try:
                heading.append(f"{each} = {ast.literal_eval(repr(values[each]))!r}")
            except (ValueError, SyntaxError):
                raise LookupError(f"it reads the global `{each}`, which is not a plain constant") from None
    return ["\n".join(heading), *(defined[first] for first in sorted(defined))]


def part_code(field: str, name: str, cls: type) -> str | None:
    """The file that a checkpoint carries for a part. None for one of ours, or with a warning if there can be none."""
    if is_built_in(cls):
        return None
    try:
        if cls not in PART_SOURCES:
            raise LookupError("its source cannot be found at the top level of a file")
        code = _extract(cls.__name__, *PART_SOURCES[cls])
    except LookupError as reason:
        warnings.warn(
            f"The checkpoint cannot carry {cls.__name__}: {reason}. It opens only where `{REGISTER[field]}` has been "
            "called.",
            stacklevel=4,
        )
        return None
    registering = f"from transformers_ut import {REGISTER[field]}\n\n{REGISTER[field]}({name!r}, {cls.__name__})\n"
    return "\n\n\n".join((f"{_PART_MARK}. It runs only under `trust_remote_code=True`.", *code, registering))


def _run_part_file(path: str) -> None:
    """In a checkpoint's own code, `transformers_ut` means that code, which has the same public names."""
    code = Path(path).read_text(encoding="utf-8")
    module = ModuleType(f"checkpoint_parts_{hashlib.sha256(code.encode()).hexdigest()[:16]}")
    if __name__.endswith(_MODELING):

        def importing(name: str, *args: Any, **kwargs: Any) -> Any:
            return sys.modules[__name__] if name == "transformers_ut" else builtins.__import__(name, *args, **kwargs)

        vars(module)["__builtins__"] = {**vars(builtins), "__import__": importing}
    module.__file__, sys.modules[module.__name__] = path, module
    exec(compile(code, path, "exec"), vars(module))


def load_parts(checkpoint: Any, kwargs: dict[str, Any]) -> None:
    """Registers the parts that a checkpoint carries, if it is trusted. A part that the caller has registered stays."""
    trusted = kwargs.get("trust_remote_code") is True
    if checkpoint is None or not (
        trusted or any(is_from_checkpoint(part) for parts in PARTS.values() for part in parts.values())
    ):
        return
    hub = {name: kwargs[name] for name in _HUB_ARGUMENTS if name in kwargs}
    config: Any = kwargs.get("config")
    if not hasattr(config, "to_dict"):
        config = UniversalTransformerConfig.get_config_dict(config or checkpoint, **hub)[0] | kwargs
    for field, parts in PARTS.items():
        value = config.get(field) if isinstance(config, dict) else getattr(config, field)
        if value is None or ((known := parts.get(part_name(value))) and not is_from_checkpoint(known)):
            continue
        if trusted:
            if path := cached_file(checkpoint, PART_FILES[field], _raise_exceptions_for_missing_entries=False, **hub):
                _run_part_file(path)
        elif known:  # Another checkpoint brought a part of this name, which need not be the same.
            raise ValueError(f"`{field}={value!r}` is a checkpoint's own code, which needs `trust_remote_code=True`.")


def _write_code(folder: Path, files: dict[str, bytes | None]) -> None:
    for name, code in files.items():
        path = folder / name
        if path.exists() and not path.read_bytes().startswith((_MARK.encode(), _PART_MARK.encode())):
            if code is not None:
                warnings.warn(
                    f"{path} is not ours and stays as it is, so `trust_remote_code` will load it in place of the "
                    "model's code. Rename it and save again.",
                    stacklevel=4,
                )
        elif not path.exists() or path.read_bytes() != code:
            path.unlink(missing_ok=True)  # It may be a link into the Hub's cache.
            if code is not None:
                path.write_bytes(code)


def save_code(folder: Path, config: UniversalTransformerConfig, parts: dict[str, type]) -> None:
    """`parts` are the classes that the model holds, whose names another checkpoint may have taken over since."""
    files: dict[str, bytes | None] = dict(shipped_code())
    for field, file in PART_FILES.items():
        code = part_code(field, getattr(config, field), parts[field])
        files[file] = None if code is None else code.encode()
    folder.mkdir(parents=True, exist_ok=True)
    _write_code(folder, files)
    # In mid-training, Trainer pushes the folder above its checkpoints, and copies only config and weights there.
    if re.fullmatch(r"checkpoint-\d+", folder.name):
        _write_code(folder.parent, files)


# ========================================== pretrained.py ===========================================
# What all the models have in common: initialisation, loading and saving.


_INTERFACES = {
    "halting": HaltingRule,
    "input_injection": Injection,
    "transition": Transition,
    "position_embedding": PositionEmbedding,
}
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

    def __init__(self, config: UniversalTransformerConfig, *, owner: nn.Module | None = None) -> None:
        """A model keeps a copy of the config, which the caller may go on to change. Only its own head shares that."""
        given = _stacks_of(config)
        if owner is None:
            config = copy.deepcopy(config)
            if not isinstance(config, UniversalTransformerConfig) and config.model_type == self.config_class.model_type:
                # Transformers imports a local checkpoint's config file twice, and only this copy knows the parts.
                config.__class__ = UniversalTransformerConfig
            flags = (len(self.stacks) == 2, self.stacks == ("decoder",)) if self.stacks else given
            config.is_encoder_decoder, config.is_decoder = flags
            config.check_fields()
        super().__init__(config)
        self._given_stacks, self._built_tied = given, config.tie_word_embeddings
        self._token_ids = {name: getattr(config, name) for name in _SPECIAL_TOKENS}

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Loads as every model does. With `trust_remote_code=True` it first runs the checkpoint's own parts."""
        load_parts(pretrained_model_name_or_path, kwargs)
        return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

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
            if type(pooler := getattr(module, "pooler", None)) is nn.Module:  # one that is only carried along
                init.eye_(pooler.weight)
                init.zeros_(pooler.bias)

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
        if not any("recurrence.halting." in name for name, _ in self.named_parameters()):  # This rule has no weights.
            loading_info.unexpected_keys = {k for k in loading_info.unexpected_keys if "recurrence.halting." not in k}
        super()._adjust_missing_and_unexpected_keys(loading_info)

    def _check_reloads_alike(self) -> None:
        config = self.config
        rows = getattr(self.get_input_embeddings(), "num_embeddings", config.vocab_size)
        require_as_built("vocab_size", config.vocab_size, rows)
        if (classes := getattr(getattr(self, "classifier", None), "out_features", None)) is not None:
            require_as_built("num_labels", config.num_labels, classes)
        if config.tie_word_embeddings != self._built_tied and (output := self.get_output_embeddings()) is not None:
            tied = output.weight is self.get_input_embeddings().weight
            require_as_built("tie_word_embeddings", config.tie_word_embeddings, tied)
        for module in self.modules():
            if isinstance(module, Recurrence):
                check_same_config(config, module.config)
                module.snapshot.check(config)
                if (table := module.coordinates.steps) is not None:
                    steps = "num_decoder_steps" if module.causal else "num_encoder_steps"
                    require_as_built(steps, getattr(config, steps), table.num_embeddings - config.max_extra_steps)
            for name, interface in _INTERFACES.items():
                if not isinstance(module, interface) or is_from_checkpoint(type(module)):
                    continue
                if not is_same_part(type(module), config.part(name)):
                    raise ValueError(
                        f"The model holds a {type(module).__name__}, but `{name}={getattr(config, name)!r}` "
                        f"would reload as {config.part(name).__name__}. Register the class, and name it in the config."
                    )

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Saves as every model does, and adds the code."""
        self._check_reloads_alike()
        self.config.__dict__.pop("calibrated_from", None)  # It describes the weights that were loaded, not these.
        if self.should_save_on_this_rank(is_main_process):
            self.config.auto_map = {**getattr(self.config, "auto_map", {}), **AUTO_MAP}
            parts = {
                name: next(type(m) for m in self.modules() if isinstance(m, kind)) for name, kind in _INTERFACES.items()
            }
            save_code(Path(save_directory), self.config, parts)
        if isinstance(self, UniversalTransformerGenerationMixin):
            self._follow_token_ids()
            self._keep_call_settings()
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)

    def _get_files_timestamps(self, working_dir: str | os.PathLike[str]) -> dict[str, float]:
        """A push uploads the files that are not listed here or are newer, which must include the code."""
        listed = super()._get_files_timestamps(working_dir)
        return {name: time for name, time in listed.items() if name not in (*CODE_FILES, *PART_FILES.values())}

    def _upload_modified_files(self, working_dir: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        add_credit(Path(working_dir) / "README.md", self.config)
        return super()._upload_modified_files(working_dir, *args, **kwargs)


# ============================================ trainer.py ============================================
# Gets the ponder cost into the loss of trainers that compute their own, and says when it is left out.


class _ModelsOwnLoss:
    """Trainer's label smoother, for a model that has smoothed its loss already."""

    def __init__(self, stock: Any) -> None:
        self.stock, self.epsilon = stock, stock.epsilon

    def __call__(self, outputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        own = torch.is_grad_enabled() and "loss" in outputs
        return outputs["loss"] if own else self.stock(outputs, *args, **kwargs)


@outside_graphs("Under `label_smoothing_factor`, Trainer keeps the labels from the model.")
def labels_to_smooth() -> tuple[Tensor, float] | None:
    """The labels and the factor, if the stock Trainer is about to compute a smoothed loss from the logits alone.

    That loss would lack the ponder cost, and Trainer has no hook for it. So the model computes the loss, and Trainer's
    smoother is told to hand that on.
    """
    stock = sys.modules.get("transformers.trainer")
    frame: FrameType | None = sys._getframe()
    while stock is not None and frame is not None:
        if frame.f_code is stock.Trainer.compute_loss.__code__:
            trainer, labels = frame.f_locals["self"], frame.f_locals.get("labels")
            if labels is None or trainer.compute_loss_func is not None:
                return None
            if not isinstance(trainer.label_smoother, _ModelsOwnLoss):
                trainer.label_smoother = _ModelsOwnLoss(trainer.label_smoother)
            return labels, trainer.label_smoother.epsilon
        frame = frame.f_back
    return None


def router_logits(cost: Tensor, places: int) -> tuple[Tensor, ...]:
    """The logits of a router whose load-balancing loss is `cost`, or 1.01 with the gradient of `cost` if that is less.

    TRL adds `router_aux_loss_coef` times that loss, but computes it itself from the base model's `router_logits`. With
    one expert for each token, it is the number of experts times the probability of the one that all tokens choose.
    """
    cost = cost + (1.01 - cost.detach()).clamp(min=0)
    experts = int(cost.detach()) + 2
    first = cost.view(1) / experts
    return (torch.cat((first, ((1 - first) / (experts - 1)).expand(experts - 1))).log().expand(places, -1),)


class _NoticeMissingCost(torch.autograd.Function):
    """Changes no value and no gradient."""

    @staticmethod
    def forward(ctx: Any, model: Any, count: int, *states_and_costs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.model, ctx.count = model, count
        return tuple(given.clone() for given in states_and_costs)  # Not views, which no one could change in place.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(gradient is None for gradient in gradients[ctx.count :]) and not ctx.model.told_of_missing_cost:
            ctx.model.told_of_missing_cost = True
            warnings.warn(
                "This loss leaves out the ponder cost, so nothing teaches tokens to halt early. Use the model's own "
                "`loss`, or add `model.config.ponder_weight * outputs.ponder_loss` to yours: in `compute_loss_func`, "
                "or for TRL's RewardTrainer in a subclass's `compute_loss`. With `ponder_weight=0` no cost is meant.",
                stacklevel=1,
            )
        return None, None, *gradients


def notice_missing_cost(model: Any, output: Any) -> None:
    """Has the backward pass say, once for a model, that it reached the output but not the ponder cost."""
    if model.told_of_missing_cost or torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return
    names = [name for name in ("last_hidden_state", "ponder_cost", "label_cost") if name in output]
    last, watched = output.last_hidden_state, _NoticeMissingCost.apply(model, 1, *(output[name] for name in names))
    for name, value in zip(names, watched, strict=True):
        output[name] = value
    if output.step_states is not None:
        output.step_states = tuple(watched[0] if states is last else states for states in output.step_states)


@outside_graphs("A loss at every step needs `labels`.")
def report_missing_labels(setting: str, in_trainer: bool) -> None:
    message = (
        f"{setting} trains on every step's logits, but the model got no `labels`. Let the model compute the loss, as "
        "the stock Trainer does, or pass `output_steps=True` and score `step_logits`."
    )
    if in_trainer:
        raise ValueError(message)
    warnings.warn(message, stacklevel=2)


def on_all_ranks(drawn: list[int], device: torch.device) -> list[int]:
    """The first process's draw. With depths of their own, all would wait for the deepest."""
    if not (dist.is_available() and dist.is_initialized()):
        return drawn
    dist.broadcast(shared := torch.tensor(drawn, device=device), 0)
    return shared.tolist()


def refuse_redrawn_dropout(loop: nn.Module) -> None:
    """Under FSDP2, Accelerate checkpoints the loop without its random state, which makes the gradient wrong."""
    if getattr(getattr(loop, "checkpoint_fn", None), "keywords", {}).get("preserve_rng_state") is not False:
        return
    if loop.config.state_init == "random" or any(isinstance(m, nn.Dropout) and m.p for m in loop.modules()):  # type: ignore[union-attr]
        raise ValueError(
            "The `activation_checkpointing` of FSDP's config draws dropout anew in the backward pass, and a random "
            "first state too, so the gradient would be wrong. Use the training argument of that name."
        )


def register_with_trainers() -> None:
    name = UniversalTransformerConfig.model_type
    # When it evaluates under `label_smoothing_factor`, Trainer shifts the labels only for the classes on this list.
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault(name, "UniversalTransformerForCausalLM")
    try:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as lora_targets
    except ImportError:
        return
    lora_targets.setdefault(name, ["q_proj", "v_proj"])


# ============================================ losses.py =============================================
# The loss that every head shares: the labels' loss plus the ponder cost, both divided by the number of labels.


SINGLE_LABEL = "single_label_classification"
# More logits than this are made in pieces, so that they are held once. In training, pieces slow the backward pass.
_MAX_LOGITS = {False: 2**23, True: 2**26}
_PIECES = 8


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


def pieces_for(tokens: Tokens, classes: int, training: bool) -> int:
    large = (
        isinstance(tokens, Packed) and tokens.index is not None and len(tokens.index) * classes > _MAX_LOGITS[training]
    )
    return _PIECES if large else 1


def token_logits_and_losses(
    head: Callable[[Tensor, Tokens], Tensor],
    states: Tensor,
    tokens: Tokens,
    labels: Tensor | None,
    smoothing: float,
    pieces: int,
) -> tuple[Tensor, Tensor | None]:
    """For a head with a large vocabulary. Padding costs nothing, and has zero logits."""
    if not isinstance(tokens, Packed) or tokens.index is None:
        logits = head(tokens.pack(states), tokens).to(states.device)
        if isinstance(tokens, Dense) and tokens.mask is not None:
            logits = logits.masked_fill_(~tokens.mask[:, None], 0)
        logits = logits.view(*states.shape[:2], -1)
        return logits, None if labels is None else cross_entropy(logits, labels, smoothing)
    grid: Any = None
    losses = None
    for index in tokens.index.chunk(pieces):
        piece = Packed(tokens.batch, tokens.length, index=index)
        logits = head(piece.pack(states), piece).to(states.device)
        if labels is not None:
            losses = piece.unpack(cross_entropy(logits, piece.pack(labels), smoothing), losses)
        grid = piece.unpack(logits) if grid is None else piece.put(grid, logits)
    return grid, losses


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


def row_losses(problem_type: str, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    if problem_type == SINGLE_LABEL:
        return cross_entropy(logits, labels, smoothing)
    measure = F.mse_loss if problem_type == "regression" else F.binary_cross_entropy_with_logits
    labels = labels.to(logits.device)
    return measure(logits.float(), labels.float(), reduction="none") * (labels != IGNORED)  # As Trainer counts them.


def total_loss(
    losses: Tensor, labelled: Tensor, costs: Tensor, ponder_weight: float, items: Tensor | int | None
) -> tuple[Tensor, Tensor]:
    """`loss` and `ponder_loss`. Each label brings its loss, and the ponder cost of its row or document.

    Trainer counts only labels across accumulated batches and processes, as `items`. A cost for each label lets that one
    count scale both terms, so a batch gives the same update however it is split.
    """
    labelled = labelled.to(losses.device)
    cost, count = (costs.to(losses.device) * labelled).sum(), labelled.sum()
    items = count if items is None else torch.as_tensor(items, device=losses.device)
    return (losses.sum() + ponder_weight * cost) / torch.where(items > 0, items, 1), cost / count.clamp(min=1)


# ================================ modeling_universal_transformer.py =================================
# The Universal Transformer (Dehghani et al., 2019): the base model, its stacks and the heads.
#
# The loop itself is in `model/recurrence.py`.


logger = logging.get_logger("transformers.universal_transformer")


def _options(config: UniversalTransformerConfig, kwargs: dict[str, Any]) -> Options:
    """Takes what concerns the loop out of a call's keywords."""
    given = {name: value for name in CALL_SETTINGS if (value := kwargs.pop(name, None)) is not None}
    for name, value in given.items():
        if name != "halting_threshold" or not isinstance(value, Tensor):
            check_field(name, value)
        elif can_read(value):
            check_field(name, value.tolist())
    if "halting_threshold" in given and not (config.learns_to_halt or torch.compiler.is_compiling()):
        warnings.warn(f"`halting_threshold` has no effect with `halting={config.halting!r}`.", stacklevel=2)
    for name in ("output_attentions", "output_hidden_states", "output_steps", "output_final_state"):
        given[name] = bool(getattr(config, name, False) if (value := kwargs.pop(name, None)) is None else value)
    return Options(initial_state=kwargs.pop("initial_state", None), **given)


def shift_right(config: UniversalTransformerConfig, ids: Tensor, positions: Tensor | None = None) -> Tensor:
    """A decoder's input: each document begins with the start token."""
    if (start := config.decoder_start_token_id) is None:
        raise ValueError("Set `decoder_start_token_id` in the config, or pass `decoder_input_ids`.")
    earlier = ids[:, :-1].masked_fill(ids[:, :-1] == IGNORED, config.pad_token_id or 0)
    if positions is not None:
        check_positions("decoder_position_ids", positions, *ids.shape)
        earlier = earlier.masked_fill(positions[:, 1:] <= positions[:, :-1], start)
    return F.pad(earlier, (1, 0), value=start)


class UniversalTransformerModel(UniversalTransformerPreTrainedModel):
    """Encoder and decoder with no head. From the checkpoint of a single-stack head, it is that one stack."""

    ponder_share = 1.0  # of `ponder_weight`, in training. It is for warming up, and is not saved.
    told_of_missing_cost = False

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
        return self._first_stack().embed_tokens

    def set_input_embeddings(self, value: Any) -> None:
        self._first_stack().embed_tokens = value

    def _first_stack(self) -> "Encoder | Decoder":
        return self.encoder if "encoder" in self._modules else self.decoder

    def ponder_weight(self) -> float:
        return self.config.ponder_weight * (self.ponder_share if self.training else 1)

    @can_return_tuple
    @warns_of_old_cache_name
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
        if (options := kwargs.pop("options", None)) is None:  # A head passes its own.
            kwargs.update(num_encoder_steps=num_encoder_steps, num_decoder_steps=num_decoder_steps)
            kwargs.update(halting_threshold=halting_threshold, initial_state=initial_state)
            options = _options(config, kwargs)
        for_trl = kwargs.pop("output_router_logits", config.output_router_logits)
        refuse_unknown(kwargs, position_ids)
        check_same_config(config, self._first_stack().config)
        if self.training and (
            config.max_position_offset or config.max_extra_steps or config.depth_distribution != "uniform"
        ):
            continued = cache is not None or bool(use_cache) or encoder_outputs is not None
            options = self._draw(options, inputs_embeds if input_ids is None else input_ids, continued)

        first = {"input_ids": input_ids, "attention_mask": attention_mask, "inputs_embeds": inputs_embeds}
        first |= {"position_ids": position_ids, "token_type_ids": token_type_ids}
        second = {"input_ids": decoder_input_ids, "attention_mask": decoder_attention_mask}
        second |= {"inputs_embeds": decoder_inputs_embeds, "position_ids": decoder_position_ids}
        caching = {"cache": cache, "use_cache": use_cache}
        output: Any
        with cpu_kernels(self):
            if config.is_encoder_decoder:
                output = self._both_stacks(first, second, encoder_outputs, caching, options)
            else:
                output = self._one_stack(first, [*second.values(), encoder_outputs], caching, options)

        if self.training and torch.is_grad_enabled() and not is_exporting():
            self._check_callers_loss(
                output, options, in_trainer=for_trl or kwargs.get("num_items_in_batch") is not None
            )
        # With no labels to count, each row is weighted by its tokens.
        steps = output.decoder_ponder_steps if config.is_encoder_decoder else output.ponder_steps
        ponder_loss = weighted_mean(output.ponder_cost, (steps > 0).sum(1))
        if for_trl:
            output.router_logits = router_logits(ponder_loss * self.ponder_share, steps.numel())
        return with_ponder_loss(output, ponder_loss, self.training)

    def _one_stack(self, inputs: dict[str, Any], others: list[Any], caching: dict[str, Any], options: Options) -> Any:
        stack = self._first_stack()
        stack.recurrence.snapshot.check(self.config)
        if any(given is not None for given in others):
            raise ValueError("This model has a single stack, which reads `input_ids` or `inputs_embeds`.")
        if (options.num_encoder_steps if self.config.is_decoder else options.num_decoder_steps) is not None:
            raise ValueError(f"This model has a single stack, whose depth is `{stack.steps_name}`.")
        return stack(**inputs, **(caching if self.config.is_decoder else {}), options=options, return_dict=True)

    def _both_stacks(
        self, source: dict[str, Any], target: dict[str, Any], encoded: Any, caching: dict[str, Any], options: Options
    ) -> Seq2SeqModelOutput:
        if encoded is None:
            encoded = self.encoder(**source, options=options, return_dict=True)
        elif not isinstance(encoded, dict):
            encoded = {"last_hidden_state": encoded[0]}
        if target["input_ids"] is None and target["inputs_embeds"] is None:
            target = self._source_as_target(source, target)
        decoded = self.decoder(
            **target,
            **caching,
            encoder_hidden_states=encoded["last_hidden_state"],
            encoder_attention_mask=source["attention_mask"],
            encoder_positions=encoded.get("positions"),
            encoder_segment_ids=encoded.get("segment_ids"),
            embed=self.encoder.embed_tokens.__call__,  # Not the module, which Accelerate would move as an argument.
            options=options,
            return_dict=True,
        )
        fields = {f"encoder_{name}": encoded.get(name) for name in ("last_hidden_state", *_OF_EACH_STACK)}
        fields |= {f"decoder_{name}" if name in _OF_EACH_STACK else name: value for name, value in decoded.items()}
        if (cost := encoded.get("ponder_cost")) is not None:
            fields["ponder_cost"] = decoded.ponder_cost + cost.to(decoded.ponder_cost.device)
        output = new_output(Seq2SeqModelOutput, fields)
        object.__setattr__(output, "row_lengths", getattr(decoded, "row_lengths", None))
        return output

    def _source_as_target(self, source: dict[str, Any], target: dict[str, Any]) -> dict[str, Any]:
        """As BART does for feature extraction, the decoder reads the input."""
        if source["input_ids"] is None:
            raise ValueError("Pass `decoder_input_ids` or `decoder_inputs_embeds`.")
        positions = source["position_ids"] if target["position_ids"] is None else target["position_ids"]
        ids, mask = shift_right(self.config, source["input_ids"], positions), target["attention_mask"]
        if mask is None and source["attention_mask"] is not None:
            mask = source["attention_mask"]
            ids = torch.where(mask.long().cumsum(1) <= 1, ids[:, :1], ids)  # The start token moves in behind padding.
        return {"input_ids": ids, "attention_mask": mask, "position_ids": positions}

    def _draw(self, options: Options, inputs: Tensor | None, continued: bool) -> Options:
        """A training pass's depth, and a start for each row's positions."""
        config = self.config
        if continued or inputs is None:
            logger.warning_once("A pass with a cache or given `encoder_outputs` draws no depth and no position offset.")
            return options
        if config.max_extra_steps or config.depth_distribution != "uniform":
            options = options._replace(extra_steps=self._draw_depth(options, inputs.device))
        if config.max_position_offset:
            offset = torch.randint(config.max_position_offset + 1, (inputs.shape[0], 1), device=inputs.device)
            options = options._replace(position_offset=offset)
        return options

    @outside_graphs("Each pass draws another depth.")
    def _draw_depth(self, options: Options, device: torch.device) -> tuple[int, ...]:
        return tuple(on_all_ranks(draw_extra_steps(self.config, options), device))

    def _check_callers_loss(self, output: Any, options: Options, in_trainer: bool) -> None:
        config = self.config
        stepwise = config.loss_at_every_step or output.loss_weights is not None
        if stepwise and not (options.has_labels or options.output_steps):
            setting = "`loss_at_every_step`" if config.loss_at_every_step else f"`halting={config.halting!r}`"
            report_missing_labels(setting, in_trainer)
        elif self._first_stack().recurrence.halting.cost_by_token and not (options.has_labels or options.output_steps):
            report_missing_labels(f"`halting={config.halting!r}`", in_trainer=False)  # The last step still trains.
        if config.ponder_weight and output.ponder_cost.requires_grad:
            notice_missing_cost(self, output)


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
        if self.training:
            refuse_redrawn_dropout(self.recurrence)
        if ids is not None and embeddings is None:
            check_grid(f"{self.prefix}input_ids", given := ids)
            unread = [Ids(f"{self.prefix}input_ids", ids, "vocab_size", self.config.vocab_size)]
        elif ids is None and embeddings is not None:
            check_grid(f"{self.prefix}inputs_embeds", given := embeddings, self.width)
            unread = []
        else:
            raise ValueError(f"Pass exactly one of `{self.prefix}input_ids` and `{self.prefix}inputs_embeds`.")
        if types is not None and self.embed_types is not None:
            check_shape("token_type_ids", types, *given.shape[:2])
            unread.append(Ids("token_type_ids", types, "type_vocab_size", self.config.type_vocab_size))
        return given, unread

    def _with_types(self, embeddings: Tensor, types: Tensor | None) -> Tensor:
        if self.embed_types is None:
            return embeddings
        return embeddings + self.embed_types(embeddings.new_zeros(1, dtype=torch.int64) if types is None else types)

    def _cap(self, steps: int | None, options: Options) -> int:
        cap = (getattr(self.config, self.steps_name) if steps is None else steps) + options.extra_steps[self.causal]
        table = self.recurrence.coordinates.steps
        if table is not None and cap > table.num_embeddings:
            raise ValueError(
                f"The call needs {cap} steps (`{self.steps_name}`), but the learned step table has "
                f"{table.num_embeddings}. Only a sinusoidal `step_embedding`, or none, runs deeper than it was built."
            )
        return cap

    def _output(self, fields: dict[str, Any], metadata: AttentionMetadata) -> StackOutput:
        output = new_output(StackOutput, fields)
        object.__setattr__(output, "row_lengths", metadata.padding.lengths)  # Saves a head from waiting for the device.
        return output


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
        options: Options | None = None,
    ) -> StackOutput:
        """A model passes its `options`, which stand for the four settings before `position_ids`."""
        if options is None:
            settings = {"num_encoder_steps": num_encoder_steps, "halting_threshold": halting_threshold}
            settings |= {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
            options = _options(self.config, settings)
        given, unread = self._given(input_ids, inputs_embeds, token_type_ids)
        batch, length = given.shape[:2]
        padding, *_ = inspect_inputs(mask_of("attention_mask", attention_mask, batch, 0, length), *unread)
        embeddings = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds

        metadata = AttentionMetadata.counted(padding, length, length, 0, embeddings.device)
        if position_ids is not None:
            metadata = metadata.at(check_positions("position_ids", position_ids, batch, length).expand(batch, -1))
        packed = metadata.segment_ids is not None and can_read(metadata.segment_ids)
        if packed and options.pools_rows:
            raise ValueError("This head gives one answer for a row, so its `position_ids` must not restart.")
        if (separator := self.config.position_restart_token_id) is not None:
            if input_ids is None:
                raise ValueError("With `position_restart_token_id` the encoder needs `input_ids`, to find that token.")
            metadata = metadata.restarted(input_ids == separator)

        steps = options.num_encoder_steps
        if self.recurrence.halting.sets_depth:
            if steps is not None:
                halting = self.config.halting
                raise ValueError(f"`num_encoder_steps` cannot be set with `halting={halting!r}`: the input decides.")
            steps = int(metadata.segment_lengths().max()) if packed else max(*(padding.lengths or [length]), 1)
        fields = self.recurrence(
            self._with_types(embeddings, token_type_ids), metadata, self._cap(steps, options), options
        )
        if self.config.is_encoder_decoder:
            fields["segment_ids"] = metadata.segment_ids
            if hasattr(self.recurrence.coordinates.positions, "source_bias"):
                fields["positions"] = metadata.positions.expand(batch, -1)
        return self._output(fields, metadata)


class Decoder(Stack):
    steps_name = "num_decoder_steps"

    def __init__(self, config: UniversalTransformerConfig) -> None:
        if config.part("halting").sets_depth and not config.is_encoder_decoder:
            raise ValueError(f"`halting={config.halting!r}` is a rule for the encoder, and this model has none.")
        if config.position_restart_token_id is not None and not config.is_encoder_decoder:
            raise ValueError("`position_restart_token_id` is a setting of the encoder, and this model has none.")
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
        options: Options | None = None,
        **kwargs: Any,
    ) -> StackOutput:
        """A seq2seq model lends its encoder's table as `embed`."""
        options = options or _options(self.config, kwargs)
        refuse_unknown(kwargs, position_ids)
        source = encoder_hidden_states
        if self.prefix and (source is None or (inputs_embeds is None and embed is None)):
            raise ValueError("Called alone, this decoder needs `inputs_embeds` and `encoder_hidden_states`.")
        given, unread = self._given(input_ids, inputs_embeds, token_type_ids)
        batch, length = given.shape[:2]
        cap, cache = self._cap(options.num_decoder_steps, options), self._cache_to_use(cache, use_cache)
        first = None if cache is None else open_cache(cache, self.config, cap, given.device)

        source_mask, known = None, self._known_source(cache, source, encoder_attention_mask)
        if source is not None:
            check_grid("encoder_outputs", source, self.config.hidden_size)
            if source.shape[0] != batch:
                raise ValueError(f"The encoder's input has {len(source)} rows, but the decoder's has {batch}.")
            if known is None:
                source_mask = mask_of("attention_mask", encoder_attention_mask, batch, 0, source.shape[1])
        metadata, source_padding = self._metadata(attention_mask, first, given, [source_mask, *unread])
        if position_ids is not None or (first is not None and SHIFTS in first.channels):
            if position_ids is not None:
                check_positions(f"{self.prefix}position_ids", position_ids, batch, length)
            metadata = metadata.at(all_positions(metadata, position_ids, first, batch))
        else:
            encoder_segment_ids = None  # With no documents of its own, it reads the whole source.

        if source is not None:
            if known is None:
                seen = AttentionMetadata.counted(source_padding, source.shape[1], source.shape[1], 0, source.device)
                positions = seen.positions if encoder_positions is None else encoder_positions
                seen = seen._replace(positions=positions, segment_ids=encoder_segment_ids)
                copies = source_copies(source, seen, cache)
                known = seen.every(copies), copies
                if isinstance(cache, EncoderDecoderCache) and can_read(source):
                    cache.cross_attention_cache.layers[0].known = source, encoder_attention_mask, known
            metadata = metadata._replace(source=known[0], copies=known[1])
            source = source[:: metadata.copies] if metadata.copies > 1 else source

        embeddings = (embed or self.embed_tokens)(input_ids) if inputs_embeds is None else inputs_embeds
        fields = self.recurrence(self._with_types(embeddings, token_type_ids), metadata, cap, options, source, cache)
        return self._output(fields | {CACHE: cache}, metadata)

    def _metadata(self, mask: Any, first: Any, given: Tensor, unread: list[Any]) -> tuple[AttentionMetadata, Padding]:
        """Also inspects the `unread` inputs in the same wait, and returns what the first of them says."""
        name, (batch, length) = f"{self.prefix}attention_mask", given.shape[:2]
        if not isinstance(first, StaticStepCacheLayer):
            past = 0 if first is None else first.length
            padding, other, *_ = inspect_inputs(mask_of(name, mask, batch, past, length), *unread)
            return AttentionMetadata.counted(padding, past + length, length, past, given.device, causal=True), other
        keys, held = first.max_cache_len, first.length.clone()
        if mask is not None and (mask.dim() != 2 or mask.shape[0] != batch or mask.shape[1] > keys):
            raise ValueError(f"`{name}` must have {batch} rows of at most {keys} entries, got {tuple(mask.shape)}.")
        room = CacheRoom(name, held, length, keys, keys if mask is None else mask.shape[1])
        padding, other, *_ = inspect_inputs(None if mask is None else MaskValues(name, mask, length), *unread, room)
        if padding.mask is not None:
            padding = Padding(F.pad(padding.mask, (0, keys - padding.mask.shape[1])), None, True, True)
        return AttentionMetadata.counted(padding, keys, length, held, given.device, causal=True), other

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

    @staticmethod
    def _known_source(cache: Cache | None, source: Tensor | None, mask: Tensor | None) -> Any:
        """What the cache's last call made of the source, if this one brings the same tensors, as `generate` does."""
        if not isinstance(cache, EncoderDecoderCache) or torch.compiler.is_compiling():
            return None
        known = cache.cross_attention_cache.layers[0].known
        return known[2] if known is not None and known[0] is source and known[1] is mask else None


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
        pieces = 1 if self._is_sharded() else pieces_for(tokens, self.config.vocab_size, self.training)
        return token_logits_and_losses(self.logits_of, states, tokens, targets, smoothing, pieces)

    def _is_sharded(self) -> bool:
        """Whether the head is a unit of FSDP2 in training. Then every rank must call it as often, or they hang."""
        return self.training and hasattr(self.get_output_embeddings(), "unshard")

    def _read_for_halting(self, states: Tensor, tokens: Tokens) -> Tensor:
        if self._is_sharded() and self.config.tie_word_embeddings:  # FSDP2 makes one unit of tied embeddings.
            raise ValueError(
                "Under FSDP, a halting rule cannot read a tied head in training, as `halting_in_training` does. "
                "Use DDP, or `tie_word_embeddings=False`."
            )
        return self.logits_of(states, tokens)

    def _labels(self, labels: Tensor | None, kwargs: dict[str, Any]) -> tuple[Tensor | None, float]:
        """The labels, and by how much to smooth them."""
        # A subclass may go on to change the logits, and then Trainer's own loss is the one that is meant.
        withheld = labels is None and "num_items_in_batch" in kwargs and type(self).forward.__module__ == __name__
        return (withheld and labels_to_smooth()) or (labels, self.config.label_smoothing)

    def _run(
        self, labels: Tensor | None, smoothing: float, logits_to_keep: int | Tensor = 0, **inputs: Any
    ) -> tuple[dict[str, Any], Tensor]:
        """The fields of the head's output, and `ponder_loss`."""
        check_same_config(self.config, self.model.config)
        options = _options(self.config, inputs)
        options = options._replace(
            head=self._read_for_halting, has_labels=labels is not None, pools_rows=self.pools_rows
        )
        with cpu_kernels(self):
            base = self.model(**inputs, options=options, return_dict=True)
            states, seq2seq = base.last_hidden_state, self.config.is_encoder_decoder
            is_token = (base.decoder_ponder_steps if seq2seq else base.ponder_steps).to(states.device) > 0
            targets = None if labels is None else self._targets(labels, is_token)
            padded = inputs.get("decoder_attention_mask" if seq2seq else "attention_mask") is not None
            tokens = lay_out(states, is_token if padded else None, getattr(base, "row_lengths", None))

            def score(states: Tensor) -> tuple[Tensor, Any]:
                if targets is None and (isinstance(logits_to_keep, Tensor) or 0 < logits_to_keep < states.shape[1]):
                    states = slice_logits_to_keep(states, logits_to_keep)
                    return self._score(states, Tokens(*states.shape[:2]), None, smoothing)
                return self._score(states, tokens, targets, smoothing)

            fields = {name: value for name, value in base.items() if name not in _ONLY_WITHOUT_HEAD}
            fields["logits"], losses = score(states)
            stepwise = losses is not None and (self.config.loss_at_every_step or base.loss_weights is not None)
            if options.output_steps or stepwise:
                step_logits, step_losses = [], []
                for index, early in enumerate(base.step_states, 1):
                    # Once all tokens have halted, the further steps hold the last one's very tensor.
                    known = index == len(base.step_states) or (early is states and not self._is_sharded())
                    logits, each = (fields["logits"], losses) if known else score(early)
                    step_logits += [logits] * options.output_steps
                    step_losses.append(each)
                fields["step_logits"] = tuple(step_logits) or None
                if stepwise:
                    losses = self._over_steps(torch.stack(step_losses, dim=-1), base.loss_weights, is_token)
        if targets is None:
            return fields, base.ponder_loss
        labelled, costs = targets != IGNORED, base.get("label_cost", base.ponder_cost[:, None])
        items = inputs.get("num_items_in_batch")
        if items is not None and labels is not None and padded and self.config.is_decoder:
            # Trainer also counts the labels that follow padding on the left, which no token predicts.
            items = items * labelled.sum().clamp(min=1) / (labels != IGNORED).sum().clamp(min=1)
        fields["loss"], ponder_loss = total_loss(losses, labelled, costs, self.model.ponder_weight(), items)
        return fields, ponder_loss

    def _over_steps(self, losses: Tensor, weights: Tensor, is_token: Tensor) -> Tensor:
        """(batch, labels, steps) -> (batch, labels)"""
        if self.config.loss_at_every_step:
            return losses.mean(-1)
        if self.pools_rows:
            weights = weights.sum(1, keepdim=True) / is_token.sum(1).clamp(min=1)[:, None, None]
        return (losses * weights.to(losses.device)).sum(-1)

    def _output(self, kind: type, fields: dict[str, Any], ponder_loss: Tensor) -> Any:
        return with_ponder_loss(new_output(kind, fields), ponder_loss, self.training or "loss" in fields)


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
            raise ValueError("With an `embedding_size` of its own, this head needs `tie_word_embeddings=False`.")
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
        labels, smoothing = self._labels(labels, kwargs)
        cache = past_key_values if cache is None else cache
        no_target = decoder_input_ids is None and decoder_inputs_embeds is None
        if labels is not None:
            check_grid("labels", labels)
            check_labels(labels, "vocab_size", self.config.vocab_size)
            if no_target:
                decoder_input_ids = shift_right(self.config, labels, decoder_position_ids)
            else:
                given: Any = decoder_inputs_embeds if decoder_input_ids is None else decoder_input_ids
                check_shape("labels", labels, *given.shape[:2])
            decoder_attention_mask = _mask_for_labels(decoder_attention_mask, labels, cached=cache is not None)
        elif no_target and (self.training or "num_items_in_batch" in kwargs):
            raise ValueError(
                "A loss needs `labels` or `decoder_input_ids`. Where Trainer keeps the labels from the model, "
                "`DataCollatorForSeq2Seq(tokenizer, model=model)` makes the decoder's input."
            )
        fields, ponder_loss = self._run(
            labels,
            smoothing,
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
        return self._output(Seq2SeqLMOutput, fields, ponder_loss)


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
        labels, smoothing = self._labels(labels, kwargs)
        targets = kwargs.pop("shift_labels", None)  # In the signature, Trainer would expect it in every batch.
        if targets is None and labels is not None:
            check_grid("labels", labels)
            targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)  # Each position predicts the next label.
        if targets is not None:
            check_labels(targets, "vocab_size", self.config.vocab_size)
        fields, ponder_loss = self._run(
            targets,
            smoothing,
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
        if kwargs.get("output_router_logits", self.config.output_router_logits):
            fields["aux_loss"] = ponder_loss * self.model.ponder_share
        return self._output(CausalLMOutput, fields, ponder_loss)


class _EncoderWithHead(_ModelWithHead):
    stacks = ("encoder",)

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.pooler: Any = _idle_pooler(self.config)
        self.drop = Dropout(self.config, "classifier_dropout")

    def _refuse_rule_that_reads(self, what: str) -> None:
        if self.config.part("halting").reads_head:
            raise ValueError(f"`halting={self.config.halting!r}` needs one choice among classes, unlike {what}.")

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
        initial_state: Tensor | None = None,
        **kwargs: Any,
    ) -> ClassifierOutput:
        fields, ponder_loss = self._run(
            *self._labels(labels, kwargs),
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
        return self._output(ClassifierOutput, fields, ponder_loss)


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
        check_labels(labels, "vocab_size", self.config.vocab_size)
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

    def _targets(self, labels: Tensor, is_token: Tensor) -> Tensor:
        check_labels(labels, "num_labels", self.config.num_labels)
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
        return self.classifier(self.drop(self.pooler(states.gather(1, first)[:, 0]).tanh()))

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
                raise ValueError("`label_smoothing` must be 0 for question answering.")
            ends = torch.stack((start_positions.flatten(), end_positions.flatten()), dim=1)
        elif start_positions is not None or end_positions is not None:
            raise ValueError("Pass both `start_positions` and `end_positions`, or neither.")
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "inputs_embeds": inputs_embeds}
        inputs |= {"position_ids": position_ids, "token_type_ids": token_type_ids}
        fields, ponder_loss = self._run(ends, 0.0, 0, **inputs, **kwargs)
        fields["start_logits"], fields["end_logits"] = (each.contiguous() for each in fields.pop("logits").unbind(-1))
        return self._output(AnswerOutput, fields, ponder_loss)


register_pipeline()
register_with_trainers()
