"""Chats: from records to messages, and through a model's chat template to token ids."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any

from datasets import Dataset
from jinja2 import TemplateError

from ..errors import DataError, gist
from .columns import note_left_out
from .layouts import JOINER, TEXTS
from .request import Request, Rows
from .token_ids import IGNORED, encoded

if TYPE_CHECKING:  # Transformers takes seconds to import, and reading a file does not need it
    from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]

_KEYS = [("role", "content"), ("from", "value"), ("role", "tool_calls")]
_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(("gpt", "model", "bot", "function_call"), "assistant")
_SIDES = ["prompt", "completion"]  # fields that each hold one side of a chat
_TYPED = "\ufdd0"  # no character in Unicode, so it is free to flag a marker that is part of a message


class Number(str):
    """A JSON number in its own spelling. Inside a tool or a call it is a number again."""


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and any(role in value and text in value for role, text in _KEYS)


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_turn, value[:1]))


def chat_fields(name: str, turns: list[Any]) -> dict[str, str]:
    """A chat as two texts: `name.assistant`, the last answer, and `name.user`, all that comes before it."""
    messages = [_message(turn) for turn in turns if is_turn(turn)]
    if name in _SIDES:
        return {name: _joined(messages)}
    answer = [messages.pop()] if messages and messages[-1]["role"] == "assistant" else []
    return {f"{name}.user": _joined(messages), f"{name}.assistant": _joined(answer)}


def chat_columns(records: Iterable[dict[str, Any]], request: Request) -> list[str]:
    """The fields that make one whole chat, if these records are to be read as such."""
    names = {name for record in records for name, value in record.items() if is_chat(value)}
    if request.layout is not TEXTS:
        return []
    if (wanted := request.columns["source"]) is not None:
        return [name for name in names if name == wanted]
    return _SIDES if names == set(_SIDES) else list(names) if len(names) == 1 else []


def chat_rows(records: Iterable[tuple[str, Any]], names: list[str], request: Request) -> Rows:
    """Each row is a chat as JSON, with its `messages` and its `tools`."""
    request.chats = True
    request.report._note(
        "Read chats. A model with a chat template learns the assistant's turns. Any other learns all turns, "
        f"with {JOINER!r} between them."
    )
    left_out: dict[str, Any] = {}
    for place, record in records:
        turns: list[Any] = [record.get(name) for name in names] if isinstance(record, dict) else [None]
        if not all(is_chat(side) and all(map(is_turn, side)) for side in turns):
            request.report._skip("not a chat", place)
            continue
        system = [{"role": "system", "content": record["system"]}] if record.get("system") else []
        messages = [_message(turn) for turn in chain(system, *turns)]
        if not any(map(_is_answer, messages[1:])):
            request.report._skip("no answer", place)
            continue
        tools = _parsed(_plain(record.get("tools")))
        yield place, [json.dumps({"messages": messages} | ({"tools": tools} if tools else {}), ensure_ascii=False)]
        if len(left_out) <= 20:
            left_out = {k: v for k, v in record.items() if v and k not in (*names, "system", "tools")} | left_out
    note_left_out(left_out.items(), request, " A chat is its turns, with 'system' and 'tools'.")


def with_texts(rows: Dataset) -> Dataset:
    """What `chat_rows` gave moves to `chat`, and `source` gets the turns as one text."""

    def join(chats: list[str]) -> dict[str, list[str]]:
        return {"source": [_joined(json.loads(chat)["messages"]) for chat in chats], "chat": chats}

    return rows.map(join, batched=True, input_columns="source", desc="Reading chats")


def _message(turn: dict[str, Any]) -> Message:
    """In the form that chat templates take: the usual roles, one text, and a call's arguments as an object."""
    message = {key: _plain(value) for key, value in turn.items() if value is not None and key not in ("from", "value")}
    role, content = (turn["role"], turn.get("content")) if "role" in turn else (turn["from"], turn.get("value"))
    texts = [_part(part) for part in (content if isinstance(content, list) else [content])]
    role = str(role).strip().casefold()
    message |= {"role": _ROLES.get(role, role), "content": " ".join(filter(None, texts))}
    if calls := _parsed(message.pop("tool_calls", None)):
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
        for function in map(_function, message["tool_calls"]):
            if isinstance(function, dict) and "arguments" in function:
                function["arguments"] = _parsed(function["arguments"])
    return message


def _part(part: Any) -> str:
    """A part that is not text, such as a picture, leaves its type in its place."""
    if isinstance(part, dict) and "type" in part:
        text = part.get("text") or part.get("value") or part.get("content")
        part = text if str(part["type"]).endswith("text") else part.get("text") or f"[{part['type']}]"
    elif isinstance(part, dict):  # a tool's result may be any object
        part = part.get("text") or json.dumps(_plain(part), ensure_ascii=False)
    return "" if part is None else str(part).strip()


def _function(call: Any) -> Any:
    return call.get("function", call) if isinstance(call, dict) else call


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}  # Parquet fills gaps with None
    if isinstance(value, list):
        return list(map(_plain, value))
    return json.loads(value) if isinstance(value, Number) else value


def _parsed(value: Any) -> Any:
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value


def _is_answer(message: Message) -> bool:
    """A `weight` of 0 is how OpenAI's format marks a turn that is not to be learnt."""
    is_said = bool(message["content"] or "tool_calls" in message)
    return message["role"] == "assistant" and is_said and message.get("weight") != 0


def _joined(messages: list[Message]) -> str:
    texts = []
    for message in messages:
        calls = (json.dumps(_function(call), ensure_ascii=False) for call in message.get("tool_calls", ()))
        texts.append(" ".join([message["content"], *calls]).strip())
    return JOINER.join(filter(None, texts))


class Template:
    """A tokenizer's chat template. Only the template writes markers: one inside a message stays text."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        if not tokenizer.chat_template:
            raise DataError("`chat` needs a model with a chat template, and this one has none. Leave it out.")
        self.tokenizer = tokenizer
        self.markers = {token.content: at for at, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.pattern = "({})".format("|".join(map(re.escape, sorted(self.markers, key=len, reverse=True))))

    def prompt(self, text: str) -> list[int]:
        """The ids that ask for the answer to a user's message."""
        return self._encode(self._render([{"role": "user", "content": self._flagged(text)}], asks=True))[0]

    def rows(self, chat: dict[str, Any]) -> Iterator[tuple[list[int], list[int]]]:
        """Ids, and labels for the assistant's turns. That is one row, unless the template rewrites earlier turns."""
        messages, tools = self._flagged(chat["messages"]), self._flagged(chat.get("tools"))
        text = ""
        spans: list[tuple[int, int]] = []
        for at, message in enumerate(messages):
            if not (at and _is_answer(message)):
                continue
            asked, answered = self._render(messages[:at], tools, asks=True), self._render(messages[: at + 1], tools)
            if tools and answered == self._render(messages[: at + 1]):
                raise DataError("The model's chat template leaves out 'tools'. Remove them, or change model.")
            bare = {key: value for key, value in message.items() if key != "tool_calls"}
            if bare != message and answered == self._render([*messages[:at], bare], tools):
                raise DataError("The model's chat template leaves out 'tool_calls'. Remove them, or change model.")
            if not answered.startswith(text):
                yield self._labelled(text, spans)
                spans = []
            text = answered.rstrip()
            spans.append((len(os.path.commonprefix([asked, text])), len(text)))  # noqa: RUF071
        yield self._labelled(text, spans)

    def _labelled(self, text: str, spans: list[tuple[int, int]]) -> tuple[list[int], list[int]]:
        ids, ends = self._encode(text)
        labels = [
            token if any(first < end <= last for first, last in spans) else IGNORED
            for token, end in zip(ids, ends, strict=True)
        ]
        # A base model's turn may end with a marker at which `generate` does not stop.
        stop = [] if ids[-1] == self.tokenizer.eos_token_id else [self.tokenizer.eos_token_id]
        return ids + stop, labels + stop

    def _flagged(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._flagged(key): self._flagged(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._flagged, value))
        return re.sub(self.pattern, _TYPED + r"\1", value.replace(_TYPED, "")) if isinstance(value, str) else value

    def _render(self, messages: list[Message], tools: Any = None, asks: bool = False) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=asks))
        except (TemplateError, TypeError, ValueError) as error:  # a template is the model's own program
            raise DataError(f"The model's chat template refuses it: {gist(error)}.") from error

    def _encode(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and where in the text each token ends."""
        ids: list[int] = []
        ends: list[int] = []
        start, options = 0, {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        for number, piece in enumerate(re.split(_TYPED + self.pattern, text)):
            is_typed = number % 2 == 1
            tokens = self.tokenizer(piece, split_special_tokens=is_typed, **options)
            if is_typed and self.markers[piece] in tokens.input_ids:
                raise DataError(f"A message holds the marker {piece!r}, which this tokenizer cannot keep as text.")
            start += is_typed
            ids += tokens.input_ids
            ends += [start + end for _, end in tokens.offset_mapping]
            start += len(piece)
        return ids, ends


def tokenize_chats(dataset: Dataset, tokenizer: "PreTrainedTokenizerBase", max_length: int) -> tuple[Dataset, int]:
    """Turn `chat` into `input_ids`, `attention_mask` and `labels`, and count the rows that were past `max_length`.

    Those are divided from their end, so that the last answer keeps what led to it. Each label is predicted once.
    """
    if max_length < 2:
        raise DataError(f"A length of {max_length} leaves nothing to predict. Set it to 2 or more.")
    template = Template(tokenizer)

    def parts(chat: str, source: str) -> Iterator[dict[str, Any]]:
        try:
            rows = list(template.rows(json.loads(chat)))
        except DataError as error:
            raise DataError(f"The chat {source[:40]!r}: {error}") from error
        for ids, labels in rows:
            is_cut = len(ids) > max_length
            for end in range(len(ids), 1, 1 - max_length):
                start = max(end - max_length, 0)
                if set(wanted := [IGNORED, *labels[start + 1 : end]]) != {IGNORED}:
                    yield {"input_ids": ids[start:end], "labels": wanted, "cut": is_cut}
                    is_cut = False

    def encode(batch: dict[str, list[str]]) -> dict[str, list[Any]]:
        rows = [row for each in map(parts, batch["chat"], batch["source"]) for row in each]
        return {name: [row[name] for row in rows] for name in rows[0]}

    rows = encoded(dataset, encode)
    return rows.remove_columns("cut"), sum(rows["cut"][:])
