"""Runs the exported model in this folder. It needs onnxruntime, numpy and tokenizers, and not torch.

    python run.py "a text" "another text"
    python run.py < inputs.txt

It writes one line for each input.
"""

import argparse
import io
import json
import os
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Encoding, Tokenizer

SETTINGS = "export.json"
_BAR = " | "  # between the texts of a pair
_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_NOTES = {
    "cut": "Inputs that were cut to the model's limit",
    "unknown": "Inputs with characters or words that the tokenizer does not know",
    "unfinished": "Outputs that reached the length limit, which --max-new-tokens sets",
    "full": "Outputs that ended at the last position that the model has",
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


class Search:
    """Finds one row's new tokens, by taking the likeliest each time."""

    def __init__(self, limit: int, settings: dict[str, Any]) -> None:
        self.limit, self.settings, self.ends = limit, settings, settings["eos_token_ids"]
        self.best: list[int] = []
        self.width = 1  # its rows in the batch

    def advance(self, logits: np.ndarray) -> list[tuple[int, int]]:
        """Which of its rows go on, each with its next token."""
        self.best.append(token := int(logits.argmax()))
        return [] if token in self.ends or len(self.best) == self.limit else [(0, token)]


class BeamSearch(Search):
    """Ranks and stops as Transformers does."""

    def __init__(self, limit: int, settings: dict[str, Any]) -> None:
        super().__init__(limit, settings)
        self.beams: list[list[int]] = [[]]
        self.sums = np.zeros(1, np.float32)  # of each beam's log probabilities
        self.finished: list[tuple[float, list[int]]] = []

    def advance(self, logits: np.ndarray) -> list[tuple[int, int]]:
        size, penalty, early = (self.settings[name] for name in ("num_beams", "length_penalty", "early_stopping"))
        logits = logits - logits.max(1, keepdims=True)
        sums = logits - np.log(np.exp(logits).sum(1, keepdims=True)) + self.sums[:, None]
        enough = min(size * (1 + len(self.ends)), sums.size)  # even if every beam may end in every way
        likeliest, length = np.argpartition(sums, -enough, None)[-enough:], len(self.beams[0]) + 1
        going: list[tuple[int, int]] = []
        for rank, at in enumerate(sorted(likeliest.tolist(), key=lambda at: -sums.flat[at])):
            beam, token = divmod(at, sums.shape[1])
            if token not in self.ends and length < self.limit:
                going += [(beam, token)] * (len(going) < size)
            elif rank < size:
                self.finished.append((sums[beam, token] / length**penalty, [*self.beams[beam], token]))
        self.finished = sorted(self.finished, reverse=True)[:size]
        self.best = self.finished[0][1] if self.finished else []
        self.beams = [[*self.beams[beam], token] for beam, token in going]
        self.sums = np.array([sums[each] for each in going])
        if going and len(self.finished) == size:
            hope = self.sums[0] / (self.limit if early == "never" and penalty > 0 else length) ** penalty
            return [] if early is True or hope <= self.finished[-1][0] else going
        return going


class Model:
    """The graphs, on rows of token ids. With 0 `threads`, ONNX Runtime takes all cores."""

    def __init__(self, folder: Path, threads: int = 0) -> None:
        self.settings = read_settings(folder)
        graphs = [Graph(folder / name, threads) for name in self.settings["graphs"]]
        self.encoder = graphs.pop(0) if len(graphs) > 1 else None
        self.graph, self.for_one_row = graphs[0], graphs[-1]  # the only one, or the decoder's
        self.threshold = self.settings["halting_threshold"]

    def start(self, rows: list[list[int]], types: Sequence[list[int] | None] = ()) -> Values:
        """The inputs for the first `step`. A seq2seq model's encoder runs here."""
        ids, mask, type_ids = np.zeros((3, len(rows), max(map(len, rows))), np.int64)
        for number, (row, its_types) in enumerate(zip_longest(rows, types)):
            places = slice(-len(row), None) if self.settings["is_decoder"] else slice(len(row))
            ids[number, places], mask[number, places], type_ids[number, places] = row, 1, its_types or 0
        values: Values = {"input_ids": ids, "attention_mask": mask, "token_type_ids": type_ids}
        values["halting_threshold"] = np.array(self.threshold, np.float32)
        if self.encoder:
            values |= self.encoder(values)
            start = np.full((len(rows), 1), self.settings["decoder_start_token_id"], np.int64)
            values |= {"input_ids": start, "attention_mask": np.ones_like(start), "encoder_attention_mask": mask}
        for name, (slots, *shape) in ((n, s) for n, s in self.graph.inputs.items() if n.startswith("past_key_values")):
            values[name] = np.zeros((slots, len(rows), shape[1], 0, shape[3]), np.float32)
        return values

    def step(self, values: Values) -> Values:
        """The outputs of the only graph, or of the decoder."""
        return (self.for_one_row if len(values["input_ids"]) == 1 else self.graph)(values)

    def following(self, values: Values, outputs: Values, ids: np.ndarray) -> Values:
        """The inputs for the next `step`, which reads one more token of each row."""
        values = values | {"input_ids": ids[:, None]}
        if "attention_mask" in self.graph.inputs:
            values["attention_mask"] = np.hstack((values["attention_mask"], np.ones_like(ids)[:, None]))
        return values | {name.replace("present", "past_key_values"): x for name, x in outputs.items() if "." in name}

    def generate(
        self, rows: list[list[int]], limits: int | list[int], show: Callable[[list[int]], None] | None = None
    ) -> list[list[int]]:
        """Each row's new tokens, up to its end token or its limit. `show` sees the first row's as they come."""
        kind = BeamSearch if self.settings.get("num_beams", 1) > 1 else Search
        running = searches = [kind(limit, self.settings) for limit in np.broadcast_to(limits, len(rows)).tolist()]
        values, axes = self.start(rows), {name: s.index("batch") for name, s in self.graph.inputs.items() if s}
        while True:
            outputs, kept, ids, first = self.step(values), [], [], 0
            for search in running:
                going = search.advance(outputs["logits"][first : first + search.width, -1])
                kept += [first + row for row, _ in going]
                ids += [token for _, token in going]
                first, search.width = first + search.width, len(going)
            if show and kind is Search:  # Among beams, none is the output until the end.
                show(searches[0].best)
            if not (running := [search for search in running if search.width]):
                return [search.best for search in searches]
            values = self.following(values, outputs, np.zeros(first, np.int64))
            if kept != list(range(first)):  # Finished rows leave the batch, and beams branch.
                values |= {name: values[name].take(kept, axis) for name, axis in axes.items()}
            values["input_ids"] = np.array(ids, np.int64)[:, None]


class Head:
    """From texts to ids, and from the model's outputs to texts."""

    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.settings, self.limit = model.settings, model.settings["max_input_tokens"]
        self.notes: Counter[str] = Counter()
        self.watcher: Callable[[str], None] | None = None  # is shown a lone row's output as it grows

    def clean(self, text: str) -> str:
        """Trimmed and composed, as the texts that the model was trained on."""
        return unicodedata.normalize("NFC", text.strip())

    def sides(self, text: Any) -> tuple[str, str | None]:
        """The text to tokenize, and its pair."""
        return text, None

    def encode(self, text: Any) -> Encoding:
        self.tokenizer.enable_truncation(self.limit, direction=self.settings["truncation_side"])
        return self.tokenizer.encode(*self.sides(text))

    def read(self, text: str) -> list[int]:
        encoded = self.encode(text)
        self.notes["cut"] += bool(encoded.overflowing)
        return encoded.ids

    def types(self, text: str) -> list[int] | None:
        return None

    def whole(self, text: str, ids: list[int]) -> list[int]:
        if len(ids) > self.limit:
            raise ValueError(f"{text[:40]!r} has {len(ids):,} tokens, past the limit of {self.limit:,}.")
        return ids

    def run(self, texts: list[str], rows: list[list[int]]) -> list[str]:
        logits = self.model.step(self.model.start(rows, [self.types(text) for text in texts]))["logits"]
        return [self.write(text, each) for text, each in zip(texts, logits, strict=True)]

    def write(self, text: str, logits: np.ndarray) -> str:
        raise NotImplementedError

    def outputs(self, texts: Iterable[str], batch_size: int) -> Iterator[str]:
        """An output for each text, in order, with only a few batches in memory."""
        stream = iter(texts)
        while chunk := list(islice(stream, 32 * batch_size)):
            rows = {at: self.read(text) for at, text in enumerate(chunk) if text or type(self) is Causal}
            self.notes["unknown"] += sum(self.settings["unk_token_id"] in row for row in rows.values())
            made: dict[int, str] = {}
            for batch in by_length({at: len(row) for at, row in rows.items() if row}, batch_size):
                made.update(zip(batch, self.run([chunk[at] for at in batch], [rows[at] for at in batch]), strict=True))
            yield from (made.get(at, "") for at in range(len(chunk)))


class Seq2Seq(Head):
    def sides(self, text: Any) -> tuple[str, str | None]:
        return self.settings["prefix"] + text, None

    def limits(self, row: list[int]) -> tuple[int, int]:
        """The most new tokens that the settings allow, and the most that the model's positions do."""
        most = self.settings["max_new_tokens"] or self.settings["max_length"] - 1
        return most, self.settings["max_positions"] or sys.maxsize

    def text(self, given: str, row: list[int], new: list[int]) -> str:
        return self.tokenizer.decode(new)

    def run(self, texts: list[str], rows: list[list[int]]) -> list[str]:
        watcher, limits = self.watcher, [self.limits(row) for row in rows]
        show = None if watcher is None else lambda new: watcher(self.text(texts[0], rows[0], new))
        made = self.model.generate(rows, [max(min(both), 1) for both in limits], show)
        for new, (most, room) in zip(made, limits, strict=True):
            self.notes["full" if room <= most else "unfinished"] += new[-1] not in self.settings["eos_token_ids"]
        return list(map(self.text, texts, rows, made))


class Causal(Seq2Seq):
    def prompt(self, text: str) -> list[int]:
        """An empty one is the end token, after which the model writes a whole text."""
        ids = self.tokenizer.encode(text).ids
        return (ids if self.settings["leaves_open"] else ids[:-1]) or [self.settings["tokenizer_eos_token_id"]]

    def read(self, text: str) -> list[int]:
        """A long prompt keeps its end."""
        self.notes["cut"] += len(ids := self.prompt(text)) > self.limit
        return ids[-self.limit :]

    def limits(self, row: list[int]) -> tuple[int, int]:
        most = self.settings["max_new_tokens"] or max((self.settings["max_length"] or 0) - len(row), 0) or 128
        return most, (self.settings["max_positions"] or sys.maxsize) - len(row)

    def continuation(self, row: list[int], new: list[int]) -> str:
        """Decoded on its own, it might lose its first space."""
        return self.tokenizer.decode(row + new)[len(self.tokenizer.decode(row)) :]

    def text(self, given: str, row: list[int], new: list[int]) -> str:
        return given + self.continuation(row, new) if given else self.continuation(row, new).lstrip()


class Chat(Causal):
    """Each text is a user's message, and its output is the answer alone."""

    def prompt(self, text: str) -> list[int]:
        """Only the template writes markers: one inside the message stays text."""
        markers = {
            token.content: at for at, token in self.tokenizer.get_added_tokens_decoder().items() if token.special
        }
        pieces = re.split("({})".format("|".join(map(re.escape, sorted(markers, key=len, reverse=True)))), text)
        pieces[0] = self.settings["around_message"][0] + pieces[0]
        pieces[-1] += self.settings["around_message"][1]
        ids = []
        for number, piece in enumerate(pieces):
            self.tokenizer.encode_special_tokens = is_typed = number % 2 == 1
            ids += (made := self.tokenizer.encode(piece, add_special_tokens=False).ids)
            if is_typed and markers[piece] in made:
                raise ValueError(f"A message holds the marker {piece!r}, which this tokenizer cannot keep as text.")
        return ids

    def text(self, given: str, row: list[int], new: list[int]) -> str:
        return self.continuation(row, new).strip()


class Classifier(Head):
    def sides(self, text: Any) -> tuple[str, str | None]:
        """Takes a text, or a pair as a tuple. A bar separates only for a model that is known to take pairs."""
        has_form = self.settings["has_pair_form"]
        if isinstance(text, str) and self.settings["pairs"] and has_form:
            text = [part.strip() for part in text.partition(_BAR)[::2]]
        first, second = (text, "") if isinstance(text, str) else text
        return (first + _BAR + second, None) if second and not has_form else (first, second or None)

    def types(self, text: str) -> list[int] | None:
        return self.encode(text).type_ids if self.settings["token_types"] else None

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
    def clean(self, text: str) -> str:
        """Where a space is a cell, it is one at the ends of a row too."""
        has_spaces = self.tokenizer.token_to_id(" ") is not None
        return unicodedata.normalize("NFC", text.strip("\r\n" if has_spaces else None))

    def read(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(text, add_special_tokens=False).ids
        if (cells := self.settings["grid_cells"]) and len(ids) != cells:
            raise ValueError(f"{text[:20]!r} has {len(ids):,} cells, but the grid has {cells:,}.")
        return self.whole(text, ids)

    def run(self, texts: list[str], rows: list[list[int]]) -> list[str]:
        result, boards = self.model.step(self.model.start(rows)), []
        for text, row, logits, steps in zip(texts, rows, result["logits"], result["ponder_steps"], strict=True):
            boards.append("".join(self.settings["labels"][best] for best in logits[: len(row)].argmax(-1)))
            if steps.max() == self.settings["max_steps"]:
                print(f"It never halted on {text[:100]!r}, so that answer is probably wrong.", file=sys.stderr)
        return boards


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
    if any(unicodedata.category(character) == "Cs" for character in value):  # how Python keeps undecodable bytes
        raise argparse.ArgumentTypeError("is not UTF-8 text")
    return value


def standard_input() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(f"Line {number} of standard input is not UTF-8.") from None


def open_head(
    folder: Path, threads: int = 0, chat: bool = False, halting_threshold: float | None = None, **changes: Any
) -> Head:
    """The `changes` are to `max_new_tokens`, `num_beams` and `pairs`."""
    model = Model(folder, threads)
    if (name := model.settings["head"]) is None:
        raise ValueError("This model has no head that gives texts, labels or tags. Call its graph from your own code.")
    for setting in filter(changes.get, changes):
        if setting not in model.settings:
            raise ValueError(f"--{setting.replace('_', '-')} does not apply to a {name} model.")
        model.settings[setting] = changes[setting]
    if chat and not model.settings.get("around_message"):
        raise ValueError("--chat needs a model with a chat template that takes a user's message as it is.")
    if halting_threshold is not None:
        if "halting_threshold" not in model.graph.inputs:
            raise ValueError("--halting-threshold has no effect, as this model does not halt.")
        if not 0 < halting_threshold <= 1:
            raise ValueError(f"--halting-threshold must be above 0 and at most 1, got {halting_threshold}.")
        model.threshold = halting_threshold
    tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = model.settings["split_special_tokens"]
    return (Chat if chat else HEADS[name])(model, tokenizer)


def stream(head: Head, text: str) -> None:
    """Prints the output as it grows, for someone who watches."""
    shown = ""

    def show(output: str) -> None:
        nonlocal shown
        print(output[len(shown) :], end="", flush=True)
        shown += output[len(shown) :]

    head.watcher = lambda output: show(output.rstrip("\ufffd"))  # A character's other bytes are yet to come.
    show(next(head.outputs([text], 1)))
    print()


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
    add("--num-beams", type=positive, metavar="N", help="1 takes the likeliest token each time (default: as saved)")
    add("--chat", action="store_true", help="each input is a user's message, and the output is the answer")
    add("--pairs", action="store_true", help=f"each input is two texts for a classifier, as in 'a{_BAR}b'")
    add("--batch-size", type=positive, default=32, metavar="N", help="inputs at a time (default: 32)")
    add("--threads", type=positive, default=0, metavar="N", help="of the CPU (default: all cores)")
    options = vars(parser.parse_intermixed_args(argv))
    given, batch_size = options.pop("texts"), options.pop("batch_size")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)
    try:
        head = open_head(folder, **options)
        texts, is_typed = map(head.clean, given or standard_input()), not given and sys.stdin.isatty()
        # Someone who types wants each answer at once.
        for group in ([line] for line in texts) if is_typed else [texts]:
            if sys.stdout.isatty() and (is_typed or len(given) == 1):
                stream(head, *group)
            else:
                for output in head.outputs(group, batch_size):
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
