"""Metrics for the `evaluate` library. They are classes here because `evaluate.load` needs the network."""

from typing import Any

import evaluate
import sacrebleu
from datasets import Features, List, Value

_TEXTS = {"predictions": Value("string"), "references": Value("string")}
_INTEGERS = List(Value("int64"))


class _Metric(evaluate.Metric):
    _inputs: dict[str, Any] = _TEXTS

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=Features(self._inputs))


class ExactMatch(_Metric):
    """The share of predicted texts that equal their reference."""

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        matches = sum(prediction == reference for prediction, reference in zip(predictions, references, strict=True))
        return {"exact_match": matches / max(len(references), 1)}


class TokenAccuracy(_Metric):
    """The share of positions at which two lists of ids agree. A missing or a surplus token is a wrong one."""

    _inputs = {"predictions": _INTEGERS, "references": _INTEGERS}

    def _compute(self, predictions: list[list[int]], references: list[list[int]]) -> dict[str, float]:
        rows = list(zip(predictions, references, strict=True))
        right = sum(predicted == wanted for row in rows for predicted, wanted in zip(*row, strict=False))
        return {"token_accuracy": right / max(sum(max(map(len, row)) for row in rows), 1)}


class Bleu(_Metric):
    """Corpus BLEU from 0 to 100, with its signature. Keywords of `compute` go to `sacrebleu.BLEU`."""

    def _compute(self, predictions: list[str], references: list[str], **options: Any) -> dict[str, Any]:
        return _corpus_score("bleu", sacrebleu.BLEU(**options), predictions, references)


class Chrf(_Metric):
    """Corpus chrF from 0 to 100, with its signature. Keywords of `compute` go to `sacrebleu.CHRF`."""

    def _compute(self, predictions: list[str], references: list[str], **options: Any) -> dict[str, Any]:
        return _corpus_score("chrf", sacrebleu.CHRF(**options), predictions, references)


class MeanSteps(_Metric):
    """The mean number of steps that a token took, from `ponder_steps`: a list for each row, with 0 at padding."""

    _inputs = {"ponder_steps": _INTEGERS}

    def _compute(self, ponder_steps: list[list[int]]) -> dict[str, float]:
        real = [steps for row in ponder_steps for steps in row if steps]
        return {"mean_steps": sum(real) / max(len(real), 1)}


def _corpus_score(name: str, metric: Any, predictions: list[str], references: list[str]) -> dict[str, Any]:
    score = metric.corpus_score(predictions, [references]).score
    return {name: score, f"{name}_signature": str(metric.get_signature())}
