"""English to German."""

import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from statistics import fmean
from typing import Any, cast

from datasets import Dataset
from transformers import PreTrainedModel

from ..data import read_pairs, train_tokenizer
from ..inference.evaluation import evaluate
from ..inference.heads import Seq2Seq
from ..plots import Picture, plot_tradeoff
from ..plots.words import plot_word_steps
from . import sources
from .task import Result, Row, Task

# Multi30k's names, then WMT's.
_FILES = {"train": ("train",), "validation": ("val", "newstest2013"), "test": ("test_2016_flickr", "newstest2014")}
_THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.9, 0.99)
_CAPS = ("num_encoder_steps", "num_decoder_steps")
_DEPTH_FACTORS = (0, 1, 2, 4)  # Times the configured steps, with 0 for one step.
_BATCH, _FREQUENT, _SHOWN = 64, 10, 15  # A word that occurs this often may be among so many in the picture.


@dataclass
class Translation(Task):
    vocab_size: int = 8000
    max_length: int = 100
    num_beams: int = 4
    subset: str | None = None

    head = Seq2Seq
    parts = ("translation",)
    licence = "other"
    test_only = ("num_beams",)
    validated_by = "sacreBLEU of greedy output"

    def load(self, rows: int, seed: int) -> dict[str, Any]:
        self.training, self.validation, self.tests["test"] = map(self._read, _FILES)
        self.tokenizer = train_tokenizer(self.training, "subwords", self.vocab_size)
        return {"vocab_size": len(self.tokenizer)}

    def encode(self, row: Row) -> Row:
        encoded = self.tokenizer(row["source"], text_target=row["target"], verbose=False)
        return {name: ids[: self.max_length] for name, ids in encoded.items()}

    def lengths(self) -> list[int]:
        targets = (pairs["target"] for pairs in cast(Dataset, self.training).iter(10_000))
        return [len(ids) for texts in targets for ids in self.tokenizer(texts, verbose=False).input_ids]

    def validate(self, model: PreTrainedModel) -> float:
        return self._scores(model, self.validation, num_beams=1, use_cache=True, batch_size=256)["bleu"]

    def test(self, model: PreTrainedModel) -> dict[str, Any]:
        config, score = model.config, partial(self._scores, model, self.tests["test"], num_beams=self.num_beams)
        rule, deepest = config.part("halting"), config.num_decoder_steps
        thresholds = [{"halting_threshold": threshold} for threshold in _THRESHOLDS if rule.adaptive]
        depths = [{"num_decoder_steps": steps} for steps in range(1, deepest + 1) if rule.reads_head]
        if config.max_extra_steps and config.step_embedding != "learned":  # It was trained for any depth.
            depths = [{name: factor * getattr(config, name) or 1 for name in _CAPS} for factor in _DEPTH_FACTORS]
        return score() | {
            "by_threshold": [each | score(**each) for each in thresholds],
            # At the highest threshold, the confidence rule halts no token.
            "by_depth": [each | score(**each, halting_threshold=1.0) for each in depths],
        }

    @property
    def call(self) -> str:
        return f'"A dog runs on the beach.", max_new_tokens={self.max_length}'

    @property
    def summary(self) -> str:
        multi30k = "multi30k" in self.data.lower() or sources.search(self.data, "test_2016_flickr.en")
        return "It translates English into German. " + (
            "It knows only short descriptions of photographs, and fails on other text. The data is Multi30k, by "
            "Elliott et al. 2016. It and this model are for non-commercial research only."
            if multi30k
            else "The terms of the data that it was trained on apply, such as those of WMT14 (Bojar et al. 2014)."
        )

    def draw_model(self, model: PreTrainedModel, result: Result) -> dict[str, Picture]:
        if not (sweep := result["test"]["by_threshold"]):
            return {}
        if not model.config.max_extra_steps:
            sweep = [{"halting": model.config.halting, **each} for each in sweep]
            sweep += [{"halting": "none", **each} for each in result["test"]["by_depth"]]
        pictures = {"bleu-against-steps.png": plot_tradeoff(sweep, "bleu")}
        if words := self._steps_by_word(model):
            panels = {"Slowest frequent words": dict(words[::-1][:_SHOWN]), "Quickest": dict(words[:_SHOWN])}
            pictures["words.png"] = plot_word_steps(panels, model.config.num_decoder_steps)
        return pictures

    def _steps_by_word(self, model: PreTrainedModel) -> list[tuple[str, float]]:
        """The frequent words of its greedy translations, from the fewest mean steps for a piece to the most."""
        translate = self.head(model, self.tokenizer, _BATCH).generator
        options = {"batch_size": _BATCH, "max_new_tokens": self.max_length, "return_ponder_steps": True}
        words: list[tuple[str, list[int]]] = []
        for made in translate(self.tests["test"]["source"][:], **options):
            for at, (piece, steps) in enumerate(
                zip(made["generated_tokens"], made["decoder_ponder_steps"], strict=True)
            ):
                word, taken = words.pop() if at and piece.isalpha() else ("", [])
                words.append((word + piece.strip(), [*taken, steps]))
        by_word = defaultdict(list)
        for word, taken in words:
            by_word[word].append(fmean(taken))
        frequent = [(word, fmean(each)) for word, each in by_word.items() if word.isalpha() and len(each) >= _FREQUENT]
        return sorted(frequent, key=itemgetter(1))

    def _scores(self, model: PreTrainedModel, pairs: Any, **options: Any) -> dict[str, Any]:
        start = time.perf_counter()
        scores = evaluate(model, self.tokenizer, pairs, max_new_tokens=self.max_length, **options)
        kept = {name: scores[name] for name in ("bleu", "chrf", "mean_steps", "bleu_signature")}
        kept["decoder_steps"] = scores["decoder_ponder_steps"]
        return {**kept, "sentences_a_second": len(pairs) / (time.perf_counter() - start)}

    def _read(self, split: str) -> Dataset:
        if sources.is_dataset(self.data):
            return read_pairs(self.data, source_column="en", target_column="de", subset=self.subset, split=split)[0]
        found = next(filter(None, (sources.search(self.data, f"{name}.en") for name in _FILES[split])), None)
        english = found or sources.find(self.data, f"{_FILES[split][0]}.en")
        return read_pairs(english, sources.find(english.parent, english.name.partition(".")[0] + ".de"))[0]
