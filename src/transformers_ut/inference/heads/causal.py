"""A language model, which continues a text."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ... import UniversalTransformerForCausalLM
from ...configuration_universal_transformer import CALL_SETTINGS, check_count
from ...data import causal_tokenizer, tokenize_texts
from ...data.chat import Template, tokenize_chats
from ...data.token_ids import IGNORED, leaves_open, text_ids
from ...errors import UsageError
from ...model.outputs import CACHE
from ..batches import by_length
from .base import Head, Lengths, Output, decode, no_bars, within_positions

_KEPT = ("split_special_tokens", "clean_up_tokenization_spaces", "model_input_names", "chat_template")
_NEW_TOKENS = 128  # if the model has no limit of its own
_COUNT_PADDING = {"min_length": 0, "repetition_penalty": 1, "no_repeat_ngram_size": 0}  # with the values that are off


class Causal(Head):
    name, kind, columns, reader = "causal", UniversalTransformerForCausalLM, ("source",), "read_texts"
    scores = ("perplexity", "bits_per_character", "token_accuracy")
    unused, decodes_in_pieces = ("num_encoder_steps",), True
    pipeline, title, row = "text-generation", "causal language model", "text"

    @classmethod
    def adapt(cls, tokenizer: PreTrainedTokenizerBase, limit: int) -> PreTrainedTokenizerBase:
        tokenizer = super().adapt(tokenizer, limit)
        if not leaves_open(tokenizer):
            tokenizer = causal_tokenizer(tokenizer)
            # Of the plain class, since BERT's or T5's would put its end token back on loading.
            kept = tokenizer.special_tokens_map | {name: getattr(tokenizer, name) for name in _KEPT}
            tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, **kept)
        tokenizer.model_max_length, tokenizer.truncation_side, tokenizer.padding_side = limit, "left", "left"
        tokenizer.init_kwargs |= {"truncation_side": "left", "padding_side": "left"}  # or they would not be saved
        return tokenizer

    @classmethod
    def encode(cls, rows: Dataset, tokenizer: Any, config: Any, lengths: Lengths) -> tuple[Dataset, int]:
        if are_chats(rows, tokenizer):
            return tokenize_chats(rows, tokenizer, tokenizer.model_max_length)
        return tokenize_texts(rows, tokenizer, max_length=tokenizer.model_max_length), 0

    @classmethod
    def collator(cls, tokenizer: PreTrainedTokenizerBase, model: Any) -> Any:
        return partial(_collate, tokenizer.pad_token_id)

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.refuse(self.unused)
        if self.options.get("max_new_tokens") is not None:
            check_count("max_new_tokens", self.options["max_new_tokens"])
        self.is_open = leaves_open(self.tokenizer)

    def prompt(self, text: str) -> list[int]:
        """An empty one is the end token, after which the model writes a whole text."""
        ids, end = self.tokenizer(text, verbose=False).input_ids, self.tokenizer.eos_token_id
        return (ids if self.is_open else ids[:-1]) or [end]

    def read(self, texts: list[Any]) -> list[dict[str, Any] | None]:
        """A long prompt keeps its end."""
        limit, prompts = self.tokenizer.model_max_length, list(map(self.prompt, texts))
        self.notes["cut"] += sum(len(ids) > limit for ids in prompts)
        rows = zip(texts, prompts, strict=True)
        return [{"input_ids": ids[-limit:], "text": text} if ids else None for text, ids in rows]

    def continuation(self, row: dict[str, Any], new: list[int]) -> str:
        """Decoded on its own, it might lose its first space."""
        before, after = (decode(self.tokenizer, ids) for ids in (row["input_ids"], row["input_ids"] + new))
        return after[len(before) :]

    def text(self, row: dict[str, Any], new: list[int]) -> str:
        """The prompt and its continuation, as the stock pipeline gives them."""
        return row["text"] + self.continuation(row, new) if row["text"] else self.continuation(row, new).lstrip()

    def room(self, length: int) -> int:
        """The most tokens that may follow a prompt of this length."""
        given = self.options.get("max_new_tokens")
        if given is None and "max_length" in self.options:
            given = max(self.options["max_length"] - length, 1)
        saved = self.model.generation_config
        most = saved.max_new_tokens or max((saved.max_length or 0) - length, 0) or _NEW_TOKENS
        return max(within_positions(self.model.config, length + (given or most)) - length, 1)

    def run(self, batch: list[dict[str, Any]]) -> list[Output]:
        """Rows go together only where that gives each the output that it would get alone."""
        pads = all(self.setting(name) in (None, off) for name, off in _COUNT_PADDING.items())
        groups: dict[tuple[int, int], list[int]] = {}
        for at, length in enumerate(len(row["input_ids"]) for row in batch):
            groups.setdefault((self.room(length), 0 if pads else length), []).append(at)
        made: dict[int, Output] = {}
        for (most, _), group in groups.items():
            made.update(zip(group, self._generate([batch[at] for at in group], most), strict=True))
        return [made[at] for at in range(len(batch))]

    def _generate(self, rows: list[dict[str, Any]], most: int) -> Iterator[Output]:
        inputs, ends = self.padded(rows, side="left"), self.ends()
        options = self.options | {"max_new_tokens": most, "max_length": None}
        options |= self.streaming(partial(self.text, rows[0]))
        made = self.model.generate(**inputs, **options | {"return_dict_in_generate": True})
        steps = made.ponder_steps.tolist() if "ponder_steps" in made else [[]] * len(rows)
        for row, new, taken in zip(
            rows, made.sequences[:, inputs["input_ids"].shape[1] :].tolist(), steps, strict=True
        ):
            if (last := next((at for at, token in enumerate(new) if token in ends), None)) is not None:
                new = new[: last + 1]  # the rest is filler
            else:
                beyond = len(row["input_ids"]) + len(new) + 1
                self.notes["full" if within_positions(self.model.config, beyond) < beyond else "unfinished"] += 1
            yield Output(self.text(row, new), {"ponder_steps": taken[: len(new)]})

    @torch.no_grad()
    def evaluate(self, rows: Dataset) -> dict[str, Any]:
        """Every token and each text's end is predicted once, from at most the context that the tokenizer allows.

        Of a chat, only the assistant's turns are. Without a start token, a text's first token is given.
        """
        if unused := self.options.keys() - set(CALL_SETTINGS):
            raise UsageError(f"`{min(unused)}` does not apply: a {self.title} is scored without generating.")
        tokenizer = self.tokenizer if self.is_open else causal_tokenizer(self.tokenizer)
        with no_bars():
            encoded, cut = self.encode(rows, tokenizer, self.model.config, {})
        self.notes["cut"] += cut
        lengths = [len(ids) for batch in encoded.iter(1000) for ids in batch["input_ids"]]
        loss = right = steps = tokens = 0.0
        for batch in tqdm(list(by_length(lengths, self.batch_size)), "Scoring", leave=False, disable=None):
            windows = encoded[batch]
            self.notes["unknown"] += sum(self.tokenizer.unk_token_id in ids[1:-1] for ids in windows["input_ids"])
            for output, labels in self._passes(windows["input_ids"], windows["labels"]):
                real = labels != IGNORED
                logits, wanted = output.logits[real].float(), labels[real]
                loss += float(F.cross_entropy(logits, wanted, reduction="sum"))
                right += int((logits.argmax(-1) == wanted).sum())
                steps += int(output.ponder_steps[real].sum())
                tokens += len(wanted)
        scores = {"perplexity": math.exp(min(loss / tokens, 700))}  # more would overflow
        if not are_chats(rows, tokenizer):
            characters = sum(len(text) + 1 for text in rows["source"])
            characters -= sum(rows["goes_on"]) if "goes_on" in rows.column_names else 0  # they have no end
            if not tokenizer("").input_ids:
                firsts = (ids[:1] for batch in rows.iter(1000) for ids in text_ids(tokenizer, batch))
                characters -= sum(len(decode(tokenizer, ids)) for ids in firsts)
            scores["bits_per_character"] = loss / math.log(2) / characters
        return scores | {"token_accuracy": right / tokens, "mean_steps": steps / tokens}

    def _passes(self, rows: list[list[int]], labels: list[list[int]]) -> Iterator[tuple[Any, Tensor]]:
        """The model's outputs, each with the tokens that it should predict.

        `cache_steps` shows only through the cache. So then a prompt goes in at once, and each further token alone.
        """
        cached = self.model.config.cache_steps is not None
        prompts = [next(at for at, label in enumerate(row) if at and label != IGNORED) * cached for row in labels]

        def aligned(values: list[list[int]], filler: int) -> Tensor:
            shifted = [torch.tensor([filler] * (max(prompts) - n) + v) for n, v in zip(prompts, values, strict=True)]
            return pad_sequence(shifted, batch_first=True, padding_value=filler).to(self.model.device)

        ids, wanted = aligned([row[:-1] for row in rows], 0), aligned([row[1:] for row in labels], IGNORED)
        mask = aligned([[1] * (len(row) - 1) for row in rows], 0)
        start, cache = 0, None
        for end in range(max(prompts) or ids.shape[1], ids.shape[1] + 1):
            output = self.model(ids[:, start:end], mask[:, :end], cache, use_cache=cached, **self.options)
            yield output, wanted[:, start:end]
            start, cache = end, output.get(CACHE)


class Chat(Causal):
    """Each text is a user's message, and its output is the answer alone."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.template = Template(self.tokenizer)

    def prompt(self, text: str) -> list[int]:
        return self.template.prompt(text) if text else []

    def text(self, row: dict[str, Any], new: list[int]) -> str:
        return self.continuation(row, new).strip()


def _collate(padding: int, rows: list[dict[str, list[int]]]) -> dict[str, Tensor]:
    """The stock collators do not pad `position_ids`."""
    fillers = {"input_ids": padding, "labels": IGNORED, "position_ids": 0, "attention_mask": 0}
    rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]
    return {name: pad_sequence([torch.tensor(row[name]) for row in rows], True, fillers[name]) for name in rows[0]}


def are_chats(rows: Dataset, tokenizer: PreTrainedTokenizerBase) -> bool:
    return "chat" in rows.column_names and bool(tokenizer.chat_template)
