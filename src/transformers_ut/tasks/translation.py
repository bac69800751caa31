"""English to German."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedModel

from .. import UniversalTransformerForSeq2SeqLM
from ..data import read_pairs, train_tokenizer
from ..plots import Picture, plot_tradeoff
from ..training import Bleu, evaluate, generate
from . import sources
from .batches import Batched
from .strings import collate_pairs, pipeline_usage
from .task import Result, Row, Task

# Multi30k's names, then WMT's.
_FILES = {"train": ("train",), "validation": ("val", "newstest2013"), "test": ("test_2016_flickr", "newstest2014")}
_THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.9, 0.99)
_DEPTH_FACTORS = (0, 1, 2, 4)  # Times the configured steps, with 0 for one step.


@dataclass
class Translation(Task):
    vocab_size: int = 8000
    max_length: int = 100
    num_beams: int = 4
    subset: str | None = None

    head = UniversalTransformerForSeq2SeqLM
    parts = ("translation",)
    licence = "other"
    kind = "translation"
    summary = "It translates English into German."
    test_only = ("num_beams",)
    credit = "The data is Multi30k, by Elliott et al. 2016. It and this model are for non-commercial research only."
    limits = "The model knows only short descriptions of photographs, and fails on other text."
    validated_by = "sacreBLEU of greedy output"

    def load(self, rows: int, seed: int) -> dict[str, Any]:
        self.training, self.validation, self.tests["test"] = map(self._read, _FILES)
        self.tokenizer = train_tokenizer(self.training, "subwords", self.vocab_size)
        return {"vocab_size": len(self.tokenizer)}

    def collate(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        batch = collate_pairs(self.tokenizer, rows)
        return {name: value[:, : self.max_length].contiguous() for name, value in batch.items()}

    def ordered(self, batch: int, rows: int, seed: int) -> Sequence[Row]:
        targets = (pairs["target"] for pairs in cast(Dataset, self.training).iter(10_000))
        lengths = [len(ids) for texts in targets for ids in self.tokenizer(texts, verbose=False).input_ids]
        return Batched(self.training, lengths, batch, rows, seed)

    def validate(self, model: PreTrainedModel) -> float:
        outputs = self._translate(model, self.validation, use_cache=True, batch_size=256)
        references = [row["target"] for row in self.validation]
        return Bleu(keep_in_memory=True).compute(predictions=outputs, references=references)["bleu"]

    def test(self, model: PreTrainedModel) -> dict[str, Any]:
        scores = self._scores(model, model.config.halting_threshold)
        sweep = [self._scores(model, threshold) for threshold in _THRESHOLDS if model.config.learns_to_halt]
        del scores["halting_threshold"]
        loops = model.config.num_decoder_steps > 1 and model.config.step_embedding != "learned"
        depths = [self._at_depth(model, factor) for factor in _DEPTH_FACTORS if loops]
        return scores | {"by_threshold": sweep, "by_depth": depths}

    def usage(self, name: str) -> str:
        return pipeline_usage(name, "A dog runs on the beach.")

    def data_and_limits(self) -> str:
        assert self.data
        if "multi30k" in self.data.lower() or sources.search(self.data, "test_2016_flickr.en"):
            return super().data_and_limits()
        return (
            "It was trained on the data that the command names, such as WMT14 (Bojar et al. 2014), whose terms apply."
        )

    def draw_model(self, model: PreTrainedModel, result: Result) -> dict[str, Picture]:
        sweep = result["test"]["by_threshold"]
        return {"bleu-against-steps.png": plot_tradeoff(sweep, "bleu")} if sweep else {}

    def _scores(self, model: PreTrainedModel, threshold: float) -> dict[str, Any]:
        options: dict[str, Any] = {"num_beams": self.num_beams, "halting_threshold": threshold}
        start = time.perf_counter()
        self._translate(model, self.tests["test"], **options)  # Timed alone, as counting steps takes one more pass.
        speed = len(self.tests["test"]) / (time.perf_counter() - start)
        scores = evaluate(model, self.tokenizer, self.tests["test"], max_new_tokens=self.max_length, **options)
        kept = {name: scores[name] for name in ("bleu", "chrf", "mean_steps", "bleu_signature")}
        return {"halting_threshold": threshold, **kept, "sentences_a_second": speed}

    def _at_depth(self, model: PreTrainedModel, factor: int) -> dict[str, Any]:
        """At the highest threshold, at which the confidence rule halts no token."""
        caps = {name: factor * getattr(model.config, name) or 1 for name in ("num_encoder_steps", "num_decoder_steps")}
        options: dict[str, Any] = {"num_beams": self.num_beams, "halting_threshold": 1.0, "batch_size": 128, **caps}
        scores = evaluate(model, self.tokenizer, self.tests["test"], max_new_tokens=self.max_length, **options)
        return {**caps, "bleu": scores["bleu"], "mean_steps": scores["mean_steps"]}

    def _translate(self, model: PreTrainedModel, pairs: Any, **options: Any) -> list[str]:
        texts = pairs["source"][:]
        return list(generate(model, self.tokenizer, texts, max_new_tokens=self.max_length, **options))

    def _read(self, split: str) -> Dataset:
        assert self.data
        if sources.is_dataset(self.data):
            return read_pairs(self.data, source_column="en", target_column="de", subset=self.subset, split=split)[0]
        found = next(filter(None, (sources.search(self.data, f"{name}.en") for name in _FILES[split])), None)
        english = found or sources.find(self.data, f"{_FILES[split][0]}.en")
        return read_pairs(english, sources.find(english.parent, english.name.partition(".")[0] + ".de"))[0]
