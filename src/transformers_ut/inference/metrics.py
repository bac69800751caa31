"""The scores. Those for the `evaluate` library are classes here, because `evaluate.load` needs the network."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import evaluate
import jiwer
import numpy as np
import sacrebleu
from datasets import Features, List, Value

_TEXTS = {"predictions": Value("string"), "references": Value("string")}
_BILOU = {"L-": "E-", "U-": "S-"}  # seqeval knows the same scheme as IOBES
LOWER_IS_BETTER = ("loss", "rmse", "mae", "cer", "wer", "perplexity", "bits_per_character")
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


def error_rates(outputs: list[str], targets: list[str]) -> dict[str, float]:
    """Edits over the length of all targets, in characters and in words."""
    return {"cer": float(jiwer.cer(targets, outputs)), "wer": float(jiwer.wer(targets, outputs))}


def label_scores(outputs: list[str], targets: list[str]) -> dict[str, float]:
    """F1 is the mean over the labels that occur, so that a rare one counts as much as a common one."""
    from sklearn.metrics import accuracy_score, f1_score  # takes a second

    f1 = f1_score(targets, outputs, average="macro", zero_division=0)
    return {"accuracy": float(accuracy_score(targets, outputs)), "f1": float(f1)}


def multi_label_scores(outputs: list[Sequence[str]], targets: list[Sequence[str]]) -> dict[str, float]:
    """F1 over all labels at once, its mean over the labels that occur, and the share of rows that are wholly right."""
    rows = [(set(output), set(target)) for output, target in zip(outputs, targets, strict=True)]
    right = Counter(label for output, target in rows for label in output & target)
    named = Counter(label for row in rows for labels in row for label in labels)
    return {
        "micro_f1": 2 * right.total() / max(named.total(), 1),
        "f1": sum(2 * right[label] / number for label, number in sorted(named.items())) / max(len(named), 1),
        "exact_match": sum(output == target for output, target in rows) / len(rows),
    }


def regression_scores(outputs: list[float], targets: list[float]) -> dict[str, float]:
    """Errors in the scores' own unit, and correlations, which are 0 where one side is constant."""
    from scipy.stats import pearsonr, spearmanr

    errors, varies = np.subtract(outputs, targets), np.ptp(outputs) > 0 and np.ptp(targets) > 0
    return {
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "mae": float(np.abs(errors).mean()),
        "pearson": float(pearsonr(outputs, targets).statistic) if varies else 0.0,
        "spearman": float(spearmanr(outputs, targets).statistic) if varies else 0.0,
    }


def marks_entities(tags: set[str]) -> bool:
    return all(tag == "O" or tag.partition("-")[0] in ("B", "I", "E", "S", "L", "U") for tag in tags)


def entity_scores(outputs: list[list[str]], targets: list[list[str]]) -> dict[str, float]:
    """As CoNLL scores: an entity is right if its kind and both its ends are."""
    from seqeval.metrics.sequence_labeling import precision_recall_fscore_support

    sides = [[[_BILOU.get(tag[:2], tag[:2]) + tag[2:] for tag in tags] for tags in side] for side in (targets, outputs)]
    precision, recall, f1, _ = precision_recall_fscore_support(*sides, average="micro", zero_division=0)
    return {"entity_f1": float(f1), "entity_precision": float(precision), "entity_recall": float(recall)}
