"""Rounds as many of an export's dense layers to 8 bits as its answers on real text allow."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from .. import publishing
from ..data.labels import MULTI, REGRESSION
from ..data.token_ids import MAX_ROW_TOKENS
from ..errors import UsageError, count
from . import run
from .passes import Shape, dense_weights, quantize
from .sentences import SENTENCES

_MAX_LOSS = 0.01
_MIN_SHARE = 0.1  # of the dense layers' weights. Rounding fewer gains nothing.
_MAX_TEXTS, _BATCH_SIZE, _NEW_TOKENS = 512, 32, 16
_MASKED_COPIES = 3  # of a text, each with another word masked
_MAX_UNKNOWN = 0.1  # of the tokens of our sentences
_RIVALS = 8  # Any answer that is less likely than so many counts as impossible.

logger = logging.getLogger(__name__)


class Row(NamedTuple):
    ids: list[int]
    places: Any  # an index of the tokens whose outputs are answers
    types: list[int] | None = None


def sample(texts: Iterable[Any]) -> list[Any]:
    """Evenly spread, as a file may be sorted by its label."""
    if isinstance(texts, str | Path) or not (kept := [text for text in texts if text]):
        raise UsageError("`texts` must be a list of the model's inputs, and not all of them empty.")
    return kept[:: -(-len(kept) // _MAX_TEXTS)]


def to_8_bits(folder: Path, model: Any, tokenizer: Any, texts: list[Any] | None) -> None:
    """Tries all layers at once. If that fails, it tries them shape by shape, those with the most weights first."""
    rows, described = _rows(folder, model, tokenizer, texts)
    judge = Judge(folder, model, rows)
    if not judge.can_tell:
        raise UsageError(
            f"The model always gives the same answer to {described}, so they cannot show what `int8` costs. "
            "Pass varied inputs of your own as `texts`."
        )
    with TemporaryDirectory(dir=folder) as aside:
        moved = [path.rename(Path(aside, path.name)) for path in sorted(folder.glob("*.onnx*"))]
        floats = [path for path in moved if path.suffix == ".onnx"]
        weights = sum(map(dense_weights, floats), Counter[Shape]())

        def loss_with(shapes: Collection[Shape]) -> float:
            for path in floats:
                with publishing.writing(folder):
                    quantize(path, folder / path.name, shapes)
            return judge.loss(folder)

        logger.info(f"Judging 8 bits on {described}.")
        kept = list(weights)
        if not (loss := loss_with(kept)) <= _MAX_LOSS:
            logger.info(f"With all dense layers in 8 bits, the answers are {loss:.1%} worse. Trying fewer.")
            kept = []
            for shape, _ in tqdm(weights.most_common(), "Trying", leave=False, disable=None):
                kept += [shape] * (loss_with([*kept, shape]) <= _MAX_LOSS)
            loss = loss_with(kept)
    advice = "" if texts else " To judge it on inputs of your own, pass them as `texts`."
    if (share := sum(weights[shape] for shape in kept) / weights.total()) < _MIN_SHARE:
        raise UsageError(f"In 8 bits, this model's answers are over {_MAX_LOSS:.0%} worse. Leave out `int8`.{advice}")
    logger.info(f"In 8 bits are {share:.0%} of the dense layers' weights. The answers are {loss:.1%} worse.{advice}")


class Judge:
    """Holds the answers of the float32 graphs, and says how much worse those of other graphs are.

    The float32 probabilities stand in for labels: the loss is the share of right answers that they expect to be lost.
    So the other side of a near tie costs little. A model that generates is held to the float32 graphs' own text.
    For outputs that are numbers and not choices, the loss is the squared error as a share of their variance.
    """

    def __init__(self, folder: Path, model: Any, rows: list[Row]) -> None:
        runner, batches = run.Model(folder), run.by_length({n: len(row.ids) for n, row in enumerate(rows)}, _BATCH_SIZE)
        self.batches = [[rows[number] for number in batch] for batch in batches]
        self.problem_type = runner.settings.get("problem_type")
        self.written = [self._write(runner, batch) if model.can_generate() else None for batch in self.batches]
        self.chooses = self.problem_type != REGRESSION and "last_hidden_state" not in runner.graph.outputs
        if self.chooses:
            likeliest = [torch.from_numpy(x).softmax(-1).topk(min(_RIVALS, x.shape[1])) for x in self._scores(runner)]
            self.chances, self.answers = (
                torch.nn.utils.rnn.pad_sequence([line for each in likeliest for line in each[part]], True).numpy()
                for part in range(2)
            )
            self.can_tell = np.ptp(self.answers[:, 0]) > 0
        else:
            self.numbers = np.concatenate(list(self._scores(runner)))
            self.can_tell = self.numbers.var(0).any()

    def loss(self, folder: Path) -> float:
        scores = self._scores(run.Model(folder))
        if not self.chooses:
            return float(np.square(np.concatenate(list(scores)) - self.numbers).mean() / self.numbers.var(0).mean())
        chosen, best = np.concatenate([each.argmax(-1) for each in scores]), self.answers[:, 0]
        # As in F1, agreeing on the usual answer earns nothing. Else tagging no word at all would look good.
        usual = np.bincount(best).argmax()
        counted = (best != usual) | (chosen != usual)
        chances = (self.chances * (self.answers == chosen[:, None])).sum(1)
        return float(1 - chances[counted].sum() / self.chances[counted, 0].sum())

    @staticmethod
    def _write(runner: run.Model, batch: list[Row]) -> list[list[int]]:
        room = (runner.settings["max_positions"] or MAX_ROW_TOKENS) - runner.settings["is_decoder"] * len(batch[-1].ids)
        runner.settings["num_beams"] = 1
        return runner.generate([row.ids for row in batch], max(min(_NEW_TOKENS, room), 1))

    def _scores(self, runner: run.Model) -> Iterator[np.ndarray]:
        """A line for each answer, with a score for each choice."""
        for batch, written in zip(self.batches, self.written, strict=True):
            values = runner.start([row.ids for row in batch], [row.types for row in batch])
            if written is None:
                outputs = runner.step(values)
                for number, row in enumerate(batch):
                    yield self._of_row({name: value[number] for name, value in outputs.items()}, row)
                continue
            for at in range(max(map(len, written))):
                outputs = runner.step(values)
                yield outputs["logits"][[at < len(ids) for ids in written], -1]
                values = runner.following(values, outputs, np.array([ids[: at + 1][-1] for ids in written]))

    def _of_row(self, outputs: run.Values, row: Row) -> np.ndarray:
        if "start_logits" in outputs:
            return np.stack((outputs["start_logits"][row.places], outputs["end_logits"][row.places]))
        scores = next(iter(outputs.values()))
        if self.problem_type == MULTI:
            return np.stack((np.zeros_like(scores), scores), 1)
        return scores[None] if scores.ndim == 1 else scores[row.places]


def _rows(folder: Path, model: Any, tokenizer: Any, texts: list[Any] | None) -> tuple[list[Row], str]:
    """What to judge on, and its description."""
    settings, random = run.read_settings(folder), np.random.default_rng(0)
    head = settings["head"] and run.open_head(folder)
    limit = min(settings["max_positions"] or MAX_ROW_TOKENS, MAX_ROW_TOKENS)
    if texts is None and not _reads_english(tokenizer, settings):
        known = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)
        lengths = [settings["grid_cells"] or min(4 + number % 16, limit) for number in range(len(SENTENCES))]
        rows = [Row(random.choice(known, length).tolist(), slice(length)) for length in lengths]
        return rows, f"{count(len(rows), 'random row')} of the model's tokens"

    rows = []
    for text in texts or SENTENCES:
        try:
            ids = head.read(text) if head else tokenizer(text, truncation=True, max_length=limit).input_ids
        except ValueError as error:  # the script's word for an input that does not fit
            raise UsageError(f"One of the `texts` cannot be used: {error}") from error
        words = np.flatnonzero(~np.isin(ids, tokenizer.all_special_ids))
        if isinstance(head, run.Tagger):
            rows.append(Row(ids, head.first_tokens(text.split())[1]))
        elif isinstance(head, run.Causal):  # A whole text would only be ended.
            rows.append(Row(ids[: (len(ids) + 1) // 2], None))
        elif not head and model.get_output_embeddings() is not None and tokenizer.mask_token_id is not None:
            for at in random.permutation(words)[:_MASKED_COPIES]:
                rows.append(Row([*ids[:at], tokenizer.mask_token_id, *ids[at + 1 :]], [at]))
        else:
            rows.append(Row(ids, slice(len(ids)), head.types(text) if head else None))
    rows = [row for row in rows if row.ids]
    return rows, count(len(texts), "text") + " of yours" if texts else count(len(SENTENCES), "English sentence")


def _reads_english(tokenizer: Any, settings: dict[str, Any]) -> bool:
    rows = tokenizer(list(SENTENCES), verbose=False).input_ids
    if settings["head"] == "symbols" or max(map(len, rows)) > (settings["max_positions"] or MAX_ROW_TOKENS):
        return False
    return np.mean(np.concatenate(rows) == tokenizer.unk_token_id) <= _MAX_UNKNOWN
