"""How much score a quicker setting may lose, and whether the data can tell."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from datasets import Dataset

from ..errors import UsageError, count
from .evaluation import Result, spread
from .heads import Head
from .metrics import LOWER_IS_BETTER

TIE = 1.05  # times that are closer than this count as equal
_FOLDS, _FIRST_SAMPLE = 10, 32
_CLEARLY = 4  # standard errors

logger = logging.getLogger(__name__)


@dataclass
class Budget:
    max_drop: float
    metric: str | None  # Without one, it counts in the merit by which training keeps its best checkpoint.
    merit: Callable[[Result], float]
    baseline: float | None = None  # The score that the drop counts from, if not the best setting's.
    least_threshold: float = 0.0  # of those that are tried against a baseline

    def worth(self, result: Result) -> float:
        """The score, with the sign that makes more better."""
        if self.metric is None:
            return self.merit(result)
        if self.metric not in result:
            raise UsageError(f"This data gives no {self.metric}. Choose another `metric`.")
        return -result[self.metric] if self.metric in LOWER_IS_BETTER else result[self.metric]

    def allows(self, results: list[Result]) -> list[bool]:
        best = max(map(self.worth, results))
        if not any(allowed := [self.holds(result, best) for result in results]):
            raise UsageError(f"Even the best setting loses {self._top(best) - best:.4g}, so nothing was changed.")
        return allowed

    def holds(self, result: Result, best: float = math.nan) -> bool:
        return self._top(best) - self.worth(result) <= self.max_drop + 1e-12

    def _top(self, best: float) -> float:
        if self.baseline is None:
            return best
        return -self.baseline if self.metric in LOWER_IS_BETTER else self.baseline

    def choose(self, results: list[Result]) -> Result:
        """The quickest result within the budget. Where the clock cannot tell, the score decides."""
        allowed = [result for result, within in zip(results, self.allows(results), strict=True) if within]
        limit = TIE * min(result["ms_per_row"] + result["ms_noise"] for result in allowed)
        quickest = [result for result in allowed if result["ms_per_row"] <= limit]
        return max(quickest, key=lambda result: (self.worth(result), -result["mean_steps"]))

    def hopeful(self, heads: list[Head], trained: int, rows: Dataset) -> list[int]:
        """The numbers of the heads that growing samples do not show to be clearly outside the budget.

        The worst settings cost the most. With too few steps a model never ends some outputs, and their whole batch runs
        to the length limit. Such a setting is broken and slow, whatever its score.
        """
        kept, size = list(range(len(heads))), _FIRST_SAMPLE
        if 3 * size <= len(rows):
            variance = _variance_of_a_row(*self._by_fold([heads[trained]], spread(rows, 256)))
        while 3 * size <= len(rows):
            sample, scores = spread(rows, size), {}
            for at in kept:
                heads[at].notes.clear()
                scores[at] = self.worth(heads[at].evaluate(sample))
            best = max(scores.values())
            error = math.sqrt(variance / len(sample)) + self._unit(best) / len(sample)
            kept = [at for at in kept if at == trained or best - scores[at] <= self.max_drop + _CLEARLY * error]
            kept = [at for at in kept if heads[at].notes["unfinished"] <= 2 * heads[trained].notes["unfinished"]]
            if left_out := len(scores) - len(kept):
                logger.info(f"Left out {count(left_out, 'setting')} that clearly failed on {len(sample):,} rows.")
            size *= 4
        return kept

    def check(self, best: Result, chosen: Head, rivals: list[Head], rows: Dataset) -> None:
        """Refuses a choice that luck could have made."""
        score, name = self.worth(best), self.metric or next(name for name in chosen.scores if name in best)
        if score <= self.max_drop and name not in LOWER_IS_BETTER:
            raise UsageError(
                f"The best setting scores {score:.4g}, so a `max_drop` of {self.max_drop:g} would allow one that gets "
                "nothing right. It counts in the score's own units. Nothing was changed."
            )
        # Harm to a share of the rows goes unseen, one time in twenty, in three times the inverse of that share.
        needed = 3 * self._unit(score) / self.max_drop
        if rivals and len(rows) > 1:  # And the standard error of a drop must be within the budget.
            (own, *others), size = self._by_fold([chosen, *rivals], spread(rows, 1024))
            needed = max(needed, *(_variance_of_a_row(other - own, size) / self.max_drop**2 for other in others))
        if needed > len(rows):
            raise UsageError(
                f"{count(len(rows), 'row')} cannot show a drop of {self.max_drop:g}, so nothing was changed. "
                f"About {math.ceil(needed / 10) * 10:,} rows would do, or a larger `max_drop`."
            )

    def _unit(self, score: float) -> float:
        """About what a row loses when it goes wrong. An error rate can start at 0."""
        return max(abs(score), self.metric in ("cer", "wer"))

    def _by_fold(self, heads: list[Head], rows: Dataset) -> tuple[np.ndarray, float]:
        """Each head's scores on the same parts of the rows, and their size. Most scores are no mean over rows."""
        folds = [rows.select(range(first, len(rows), _FOLDS)) for first in range(min(_FOLDS, len(rows)))]
        return np.array([[self.worth(head.evaluate(fold)) for fold in folds] for head in heads]), len(rows) / len(folds)


def _variance_of_a_row(scores: np.ndarray, size: float) -> float:
    return float(scores.var(ddof=1) * size)
