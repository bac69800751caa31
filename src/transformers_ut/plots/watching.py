"""Runs a model on one text, and keeps its steps and attention."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..configuration_universal_transformer import CALL_SETTINGS, UniversalTransformerConfig, check_count
from ..data.pairs import Text, as_input
from ..data.token_ids import MAX_ROW_TOKENS
from ..errors import UsageError
from ..inference.heads.symbols import grid_of
from .labels import readable, token_labels
from .trace import MAX_GUESSES, MAX_TOKENS, MAX_WEIGHTS, Attention, Board, Side, Thinking

_NEW_TOKENS, _NEW_TOKENS_IF_CAUSAL = 128, 32  # A language model seldom stops by itself.
_ENCODER_STEPS, _DECODER_STEPS = "num_encoder_steps", "num_decoder_steps"
_ONE_CLASS = (None, "single_label_classification")
_READING = "each row is a token, and shows where it looks"


def watch(
    model: Any, tokenizer: Any, text: Text, options: dict[str, Any], as_board: bool = False, solution: str | None = None
) -> Thinking | Board:
    """With `as_board`, a model that labels the cells of a grid gives its board."""
    config = getattr(model, "config", None)
    if getattr(config, "model_type", None) != UniversalTransformerConfig.model_type:
        raise UsageError(f"Only a Universal Transformer's thinking can be drawn, got {type(model).__name__}.")
    if not hasattr(tokenizer, "convert_ids_to_tokens"):
        raise UsageError(f"`tokenizer` must be the model's tokenizer, got {type(tokenizer).__name__}.")
    if _has_head(model, "Sequence"):
        text = as_input(text, config, tokenizer)
    elif not isinstance(text, str):
        raise UsageError(f"`text` must be one string, got {type(text).__name__}.")
    if not text:
        raise UsageError("The text is empty.")
    if re.search("[\ud800-\udfff]", "".join(text)):
        raise UsageError("The text holds bytes that are not valid Unicode. Give it as UTF-8.")
    as_board = as_board and bool(grid_of(config)) and _has_head(model, "Token")
    if solution is not None and not as_board:
        raise UsageError("`solution` applies only to the board of a model with a `grid_shape`, and so to no `kind`.")
    run = _Run(model, tokenizer, text, options, MAX_ROW_TOKENS if as_board else MAX_TOKENS)
    with _evaluating(model), torch.no_grad():
        if as_board:
            return run.board(solution)
        return run.two_stacks() if model.config.is_encoder_decoder else run.one_stack()


class _Run:
    def __init__(self, model: Any, tokenizer: Any, text: Text, options: dict[str, Any], limit: int) -> None:
        self.model, self.config, self.tokenizer, self.options = model, model.config, tokenizer, options
        parts = [text] if isinstance(text, str) else text
        self.text, self.encoded = " | ".join(parts), tokenizer(*parts, verbose=False)
        self.ids = _checked("text", self.encoded.input_ids, limit)
        self.settings = {name: value for name in CALL_SETTINGS if (value := self._option(name)) is not None}

    def two_stacks(self) -> Thinking:
        if not self.model.can_generate():
            raise UsageError(f"{type(self.model).__name__} writes no text. Load it with AutoModelForSeq2SeqLM.")
        start, *written = self._generate(_NEW_TOKENS)
        inputs, outputs = token_labels(self.tokenizer, self.ids), token_labels(self.tokenizer, written)
        caps = self._cap(_ENCODER_STEPS), self._cap(_DECODER_STEPS)
        size = caps[0] * len(inputs) ** 2 + caps[1] * len(outputs) * (len(inputs) + len(outputs))
        # The cache is exact, so one pass over the result has the steps and the attention that wrote it.
        result = self._forward(size, decoder_input_ids=self._batch([start, *written[:-1]]), use_cache=False)
        source = Side("Input", inputs, result.encoder_ponder_steps[0].tolist(), caps[0], len(inputs))
        target = Side("Output", outputs, result.decoder_ponder_steps[0].tolist(), caps[1], 0)
        writing = "each row is a token being written, and shows where it looks in the "
        read = [" <start>", *outputs[:-1]]
        attentions = [
            *self._attention("Encoder attention", _READING, source, inputs, result.encoder_attentions),
            *self._attention("Cross-attention", writing + "input", target, inputs, result.cross_attentions),
            *self._attention("Decoder attention", writing + "output so far", target, read, result.decoder_attentions),
        ]
        return Thinking(
            self.text, self.tokenizer.decode(written, skip_special_tokens=True), [source, target], attentions
        )

    def board(self, solution: str | None) -> Board:
        cap, cells = self._cap(self._own_steps()), math.prod(self.config.grid_shape)
        wanted = None if solution is None else self.tokenizer.tokenize(solution)
        for name, tokens in (("text", self.ids), ("solution", wanted)):
            if tokens is not None and len(tokens) != cells:
                raise UsageError(f"The {name} has {len(tokens):,} tokens, but the model's grid has {cells:,} cells.")
        steps, halts = cap, self.config.learns_to_halt
        if halts:  # A pass holds a result for each step up to its cap, which may lie far beyond the last.
            steps = int(self._forward(math.inf).ponder_steps.max())
        if steps * cells > MAX_GUESSES:
            raise UsageError(f"This board can be drawn for {MAX_GUESSES // cells:,} steps. Lower `num_encoder_steps`.")
        self.settings[_ENCODER_STEPS] = steps
        guesses = torch.cat(self._forward(math.inf, output_steps=True).step_logits).argmax(-1).tolist()
        names = [str(self.config.id2label[label]) for label in range(self.config.num_labels)]
        wrong = wanted and [at for at, label in enumerate(guesses[-1]) if names[label] != wanted[at]]
        names, inputs = (list(map(readable, each)) for each in (names, self.tokenizer.convert_ids_to_tokens(self.ids)))
        return Board(list(self.config.grid_shape), names, guesses, inputs, cap, halts and steps == cap, wrong)

    def _own_steps(self) -> str:
        """The setting for the depth of a single stack. Refuses the options that such a model would ignore."""
        own, other = (_DECODER_STEPS, _ENCODER_STEPS) if self.config.is_decoder else (_ENCODER_STEPS, _DECODER_STEPS)
        for name, value in self.options.items():
            if value is not None and (name == other or not (self.model.can_generate() or name in CALL_SETTINGS)):
                raise UsageError(f"`{name}` does not apply to {type(self.model).__name__}.")
        self.settings.pop(other, None)
        return own

    def one_stack(self) -> Thinking:
        own, title, answer, given = self._own_steps(), "Input", None, len(self.ids)
        if self.model.can_generate():
            if given > 1 and self.ids[-1] == self.tokenizer.eos_token_id:
                self.ids, given = self.ids[:-1], given - 1  # The tokenizer ended a text that is to go on.
            if self.options.get("max_new_tokens") != 0:
                self.ids = self._generate(_NEW_TOKENS_IF_CAUSAL)
                title = "Input and continuation"
                answer = self.tokenizer.decode(self.ids[given:], skip_special_tokens=True)
        tokens, cap = token_labels(self.tokenizer, self.ids), self._cap(own)
        types = None if self.model.can_generate() else self.encoded.get("token_type_ids")
        result = self._forward(cap * len(tokens) ** 2, **({"token_type_ids": self._batch(types)} if types else {}))
        if _has_head(self.model, "Sequence") and self.config.num_labels > 1 and self.config.problem_type in _ONE_CLASS:
            answer = str(self.config.id2label[int(result.logits.argmax())])
            title = f"Input, classed as {readable(answer)}"
        tags = self._tags(result.logits) if _has_head(self.model, "Token") else None
        side = Side(title, tokens, result.ponder_steps[0].tolist(), cap, given, tags)
        return Thinking(
            self.text, answer, [side], self._attention("Attention", _READING, side, tokens, result.attentions)
        )

    def _option(self, name: str) -> Any:
        """A setting from wherever `generate` would take it."""
        configs = (self.options.get("generation_config"), getattr(self.model, "generation_config", None))
        values = (self.options.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in values if value is not None), None)

    def _cap(self, name: str) -> int:
        if name == _ENCODER_STEPS and self.config.halting == "input_length":
            return len(self.ids)
        cap = self.settings.get(name, getattr(self.config, name))
        check_count(name, cap)
        return cap

    def _generate(self, default_length: int) -> list[int]:
        """The best sequence alone: among several, it would be filled up to the length of the longest."""
        options = {**self.options, **self.settings, "num_return_sequences": 1, "return_dict_in_generate": False}
        if self._option("max_new_tokens") is None and self._option("max_length") is None:
            options["max_new_tokens"] = default_length
        inputs = self._batch(self.ids)
        generated = self.model.generate(input_ids=inputs, attention_mask=torch.ones_like(inputs), **options)
        return _checked("output", generated[0].tolist())

    def _forward(self, weights_per_head: float, **inputs: Any) -> Any:
        fits = weights_per_head * self.config.layers_per_step * self.config.num_attention_heads <= MAX_WEIGHTS
        ids = self._batch(self.ids)
        return self.model(input_ids=ids, **inputs, **self.settings, output_attentions=fits, return_dict=True)

    def _attention(
        self, title: str, summary: str, queries: Side, keys: list[str], entries: tuple[Tensor, ...] | None
    ) -> list[Attention]:
        if entries is None:
            return []
        layers = self.config.layers_per_step
        looped = entries[self.config.num_prelude_layers :]
        weights = torch.cat(looped[: max(queries.steps) * layers]).unflatten(0, (-1, layers))
        return [Attention(title, summary, queries, keys, weights.float().cpu().numpy())]

    def _tags(self, logits: Tensor) -> list[str]:
        """What a tagger chose, at the first token of each word."""
        chosen = [readable(str(self.config.id2label[label])) for label in logits[0].argmax(-1).tolist()]
        if not self.encoded.is_fast or getattr(self.config, "finetuning_task", None) == "symbols":
            return chosen
        firsts = {self.encoded.char_to_token(word.start()) for word in re.finditer(r"\S+", self.text)}
        return [tag if at in firsts else "" for at, tag in enumerate(chosen)]

    def _batch(self, ids: list[int]) -> Tensor:
        return torch.tensor([ids], device=self.model.device)


def _has_head(model: Any, kind: str) -> bool:
    return any(each.__name__.endswith(f"For{kind}Classification") for each in type(model).__mro__)


def _checked(name: str, ids: list[int], limit: int = MAX_TOKENS) -> list[int]:
    if not 0 < len(ids) <= limit:
        raise UsageError(f"The {name} has {len(ids):,} tokens, and a picture holds 1 to {limit:,}.")
    return ids


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}  # Each its own: a part may be frozen.
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
