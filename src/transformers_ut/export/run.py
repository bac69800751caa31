"""Runs the exported model in this folder. It needs onnxruntime, numpy and tokenizers, and not torch.

    python run.py "a text" "another text"
    python run.py < inputs.txt

It writes one line for each input. A model that generates takes the likeliest token each time: there are no beams.
"""

import argparse
import io
import json
import os
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

SETTINGS = "export.json"
_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_NOTES = {
    "cut": "Inputs that were cut to the model's limit",
    "unknown": "Inputs with characters or words that the tokenizer does not know",
    "unfinished": "Outputs that reached the length limit, which --max-new-tokens sets",
}

Values = dict[str, np.ndarray]  # by the names of the graphs' inputs and outputs


def read_settings(folder: Path) -> dict[str, Any]:
    return json.loads((folder / SETTINGS).read_bytes())


class Graph:
    def __init__(self, path: Path, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # An idle graph must not hold a core.
        try:
            self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no other base class.
            raise ValueError(f"{path} does not load. Copy the whole folder again. {error}") from error
        self.inputs: dict[str, list[Any]] = {each.name: each.shape for each in self.session.get_inputs()}
        self.outputs = [each.name for each in self.session.get_outputs()]

    def __call__(self, values: Values) -> Values:
        made = self.session.run(self.outputs, {name: values[name] for name in self.inputs})
        return dict(zip(self.outputs, made, strict=True))


class Model:
    """The graphs, on rows of token ids. With 0 `threads`, ONNX Runtime takes all cores."""

    def __init__(self, folder: Path, threads: int = 0) -> None:
        self.settings = read_settings(folder)
        graphs = [Graph(folder / name, threads) for name in self.settings["graphs"]]
        self.encoder = graphs.pop(0) if len(graphs) > 1 else None
        self.graph, self.for_one_row = graphs[0], graphs[-1]  # the only one, or the decoder's
        self.threshold, self.random = self.settings["halting_threshold"], np.random.default_rng(0)

    def start(self, rows: list[list[int]]) -> Values:
        """The inputs for the first `step`. A seq2seq model's encoder runs here."""
        ids, mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
        for number, row in enumerate(rows):
            places = slice(-len(row), None) if self.settings["is_decoder"] else slice(len(row))
            ids[number, places], mask[number, places] = row, 1
        values: Values = {"input_ids": ids, "attention_mask": mask}
        values["halting_threshold"] = np.array(self.threshold, np.float32)
        if self.encoder:
            values |= self.encoder(values | {"token_type_ids": np.zeros_like(ids)})
            start = np.full((len(rows), 1), self.settings["decoder_start_token_id"], np.int64)
            values |= {"input_ids": start, "attention_mask": np.ones_like(start), "encoder_attention_mask": mask}
        for name, (slots, *shape) in ((n, s) for n, s in self.graph.inputs.items() if n.startswith("past_key_values")):
            values[name] = np.zeros((slots, len(rows), shape[1], 0, shape[3]), np.float32)
        return values

    def step(self, values: Values) -> Values:
        """The outputs of the only graph, or of the decoder."""
        if "token_type_ids" in self.graph.inputs:
            values["token_type_ids"] = np.zeros_like(values["input_ids"])
        if "initial_state" in self.graph.inputs:
            noise = self.random.standard_normal((*values["input_ids"].shape, self.graph.inputs["initial_state"][2]))
            while (far := abs(noise) > 3).any():
                noise[far] = self.random.standard_normal(far.sum())
            values["initial_state"] = (noise * self.settings["state_init_std"]).astype(np.float32)
        return (self.for_one_row if len(values["input_ids"]) == 1 else self.graph)(values)

    def following(self, values: Values, outputs: Values, ids: np.ndarray) -> Values:
        """The inputs for the next `step`, which reads one more token of each row."""
        values = values | {"input_ids": ids[:, None]}
        if "attention_mask" in self.graph.inputs:
            values["attention_mask"] = np.hstack((values["attention_mask"], np.ones_like(ids)[:, None]))
        return values | {name.replace("present", "past_key_values"): x for name, x in outputs.items() if "." in name}

    def generate(self, rows: list[list[int]], max_new_tokens: int) -> list[list[int]]:
        """Each row's new tokens, up to its end token."""
        values, ends = self.start(rows), self.settings["eos_token_ids"]
        made: list[list[int]] = [[] for _ in rows]
        running = made
        for _ in range(max_new_tokens):
            outputs = self.step(values)
            ids = outputs["logits"][:, -1].argmax(-1)
            for row, token in zip(running, ids.tolist(), strict=True):
                row.append(token)
            values, kept = self.following(values, outputs, ids), [n for n, r in enumerate(running) if r[-1] not in ends]
            if not kept:
                break
            if len(kept) < len(running):  # Finished rows leave the batch.
                running = [running[number] for number in kept]
                axes = {name: shape.index("batch") for name, shape in self.graph.inputs.items() if shape}
                values |= {name: values[name].take(kept, axis) for name, axis in axes.items()}
        return made


class Head:
    """From texts to ids, and from the model's outputs to texts."""

    def __init__(self, model: Model, tokenizer: Tokenizer, max_new_tokens: int | None) -> None:
        self.model, self.tokenizer, self.max_new_tokens = model, tokenizer, max_new_tokens
        self.settings, self.limit = model.settings, model.settings["max_input_tokens"]
        self.notes: Counter[str] = Counter()

    def read(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(text := self.settings["prefix"] + text).ids
        if len(ids) > self.limit:
            self.notes["cut"] += 1
            self.tokenizer.enable_truncation(self.limit, direction=self.settings["truncation_side"])
            ids = self.tokenizer.encode(text).ids
            self.tokenizer.no_truncation()
        return ids

    def whole(self, text: str, ids: list[int]) -> list[int]:
        if len(ids) > self.limit:
            raise ValueError(f"{text[:40]!r} has {len(ids):,} tokens, past the limit of {self.limit:,}.")
        return ids

    def run(self, texts: list[str], rows: list[list[int]]) -> list[str]:
        logits = self.model.step(self.model.start(rows))["logits"]
        return [self.write(text, each) for text, each in zip(texts, logits, strict=True)]

    def write(self, text: str, logits: np.ndarray) -> str:
        raise NotImplementedError

    def generate(self, rows: list[list[int]], most: int) -> list[list[int]]:
        most, places = self.max_new_tokens or most, self.settings["max_positions"]
        room = places and places - self.settings["is_decoder"] * (max(map(len, rows)) - 1)
        made = self.model.generate(rows, min(most, room or most))
        unfinished = sum(row[-1] not in self.settings["eos_token_ids"] for row in made)
        if unfinished and room and most > room:
            raise ValueError(f"An output runs past the model's {places:,} positions. Lower --max-new-tokens.")
        self.notes["unfinished"] += unfinished
        return made

    def outputs(self, texts: Iterable[str], batch_size: int) -> Iterator[str]:
        """An output for each text, in order, with only a few batches in memory."""
        stream = iter(texts)
        while chunk := list(islice(stream, 32 * batch_size)):
            rows = {at: self.read(text) for at, text in enumerate(chunk) if text or self.settings["is_decoder"]}
            self.notes["unknown"] += sum(self.settings["unk_token_id"] in row for row in rows.values())
            made: dict[int, str] = {}
            for batch in by_length({at: len(row) for at, row in rows.items() if row}, batch_size):
                made.update(zip(batch, self.run([chunk[at] for at in batch], [rows[at] for at in batch]), strict=True))
            yield from (made.get(at, "") for at in range(len(chunk)))


class Seq2Seq(Head):
    def run(self, texts: list[str], rows: list[list[int]]) -> list[str]:
        most = self.settings["max_new_tokens"] or self.settings["max_length"] - 1
        return self.tokenizer.decode_batch(self.generate(rows, most))


class Causal(Head):
    def read(self, text: str) -> list[int]:
        """A long prompt keeps its end. An empty one is the start token."""
        ids, end = self.tokenizer.encode(text).ids, self.settings["tokenizer_eos_token_id"]
        ids = (ids[:-1] if ids[-1:] == [end] else ids) or [end]
        self.notes["cut"] += len(ids) > self.limit
        return ids[-self.limit :]

    def run(self, texts: list[str], rows: list[list[int]]) -> list[str]:
        width = max(map(len, rows))
        most = self.settings["max_new_tokens"] or max((self.settings["max_length"] or 0) - width, 0) or 128
        made = self.generate(rows, max(min(most, (self.settings["max_positions"] or width + most) - width), 1))
        # Decoded on its own, the continuation might lose its first space.
        before, after = map(self.tokenizer.decode_batch, (rows, [a + b for a, b in zip(rows, made, strict=True)]))
        return [text + b[len(a) :] if text else b.lstrip() for text, a, b in zip(texts, before, after, strict=True)]


class Classifier(Head):
    def write(self, text: str, logits: np.ndarray) -> str:
        if self.settings["problem_type"] == "regression":
            return ", ".join(f"{value:.7g}" for value in logits.tolist())
        if self.settings["problem_type"] == "multi_label_classification":
            return ", ".join(self.settings["labels"][number] for number in np.flatnonzero(logits > 0))
        return self.settings["labels"][logits.argmax()]


class Tagger(Head):
    def read(self, text: str) -> list[int]:
        return self.whole(text, self.first_tokens(text.split())[0])

    def write(self, text: str, logits: np.ndarray) -> str:
        return " ".join(self.settings["labels"][logits[at].argmax()] for at in self.first_tokens(text.split())[1])

    def first_tokens(self, words: list[str]) -> tuple[list[int], list[int]]:
        """The ids of a sentence, and where each word's first token is. A word with no token is read as "?"."""
        encoded = self.tokenizer.encode(" ".join(words))
        spans, starts, position = enumerate(encoded.offsets), [], 0
        for number, word in enumerate(words):
            index, (begin, _) = next((item for item in spans if item[1][1] > position), (-1, (0, 0)))
            if index < 0 or begin >= position + len(word):
                if word == "?":
                    raise ValueError(f"The tokenizer has no token of its own for a word of {' '.join(words)[:60]!r}.")
                kept = [word if self.tokenizer.encode(word, add_special_tokens=False).ids else "?" for word in words]
                return self.first_tokens([*kept[:number], "?", *kept[number + 1 :]])
            starts.append(index)
            position += len(word) + 1
        return encoded.ids, starts


class Symbols(Head):
    def read(self, text: str) -> list[int]:
        if (cells := self.settings["grid_cells"]) and len(text) != cells:
            raise ValueError(f"{text[:20]!r} has {len(text):,} characters, but the grid has {cells:,} cells.")
        return self.whole(text, self.tokenizer.encode(text, add_special_tokens=False).ids)

    def write(self, text: str, logits: np.ndarray) -> str:
        return "".join(self.settings["labels"][best] for best in logits[: len(text)].argmax(-1))


HEADS = {head.__name__.lower(): head for head in (Seq2Seq, Causal, Classifier, Tagger, Symbols)}


def by_length(lengths: dict[int, int], batch_size: int) -> Iterator[list[int]]:
    """The batches that `transformers-ut generate` makes: of rows of like length, and with fewer of very long ones."""
    batch: list[int] = []
    for row in sorted(lengths, key=lengths.__getitem__):
        is_full = len(batch) == batch_size or lengths[row] * (len(batch) + 1) > batch_size * 512
        if batch and (is_full or lengths[row] > 2 * sum(lengths[at] for at in batch) / len(batch) + 32):
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def text(value: str) -> str:
    """Trimmed and composed, as the texts that the model was trained on."""
    if any(unicodedata.category(character) == "Cs" for character in value):  # how Python keeps undecodable bytes
        raise argparse.ArgumentTypeError("is not UTF-8 text")
    return unicodedata.normalize("NFC", value.strip())


def standard_input() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield text(line.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise ValueError(f"Line {number} of standard input is not UTF-8.") from None


def open_head(
    folder: Path, threads: int = 0, threshold: float | None = None, max_new_tokens: int | None = None
) -> Head:
    model = Model(folder, threads)
    if (name := model.settings["head"]) is None:
        raise ValueError("This model has no head that gives texts, labels or tags. Call its graph from your own code.")
    if max_new_tokens and name not in ("seq2seq", "causal"):
        raise ValueError("--max-new-tokens applies only to a model that generates.")
    if threshold is not None:
        if "halting_threshold" not in model.graph.inputs:
            raise ValueError("--halting-threshold has no effect, as this model does not halt.")
        if not 0 < threshold <= 1:
            raise ValueError(f"--halting-threshold must be above 0 and at most 1, got {threshold}.")
        model.threshold = threshold
    tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = model.settings["split_special_tokens"]
    return HEADS[name](model, tokenizer, max_new_tokens)


def positive(value: str) -> int:
    if int(value) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {value}")
    return int(value)


def main(folder: Path, argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("texts", nargs="*", type=text, metavar="TEXT", help="inputs (default: standard input's lines)")
    add("--halting-threshold", type=float, metavar="T", help="lower it for fewer steps (default: the saved one)")
    add("--max-new-tokens", type=positive, metavar="N", help="the longest output")
    add("--batch-size", type=positive, default=32, metavar="N", help="inputs at a time (default: 32)")
    add("--threads", type=positive, metavar="N", help="of the CPU (default: all cores)")
    args = parser.parse_intermixed_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)
    try:
        head = open_head(folder, args.threads or 0, args.halting_threshold, args.max_new_tokens)
        texts = args.texts or standard_input()
        # Someone who types wants each answer at once.
        for group in ([line] for line in texts) if not args.texts and sys.stdin.isatty() else [texts]:
            for output in head.outputs(group, args.batch_size):
                print(_LINE_BREAK.sub(r"\\n", output))
    except BrokenPipeError:  # as after `| head`; Python would complain again on flushing at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        parser.exit(141)
    except KeyboardInterrupt:
        parser.exit(130)
    except (ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
    for note, count in (+head.notes).items():
        print(f"{_NOTES[note]}: {count:,}.", file=sys.stderr)


if __name__ == "__main__":
    main(Path(__file__).parent)
