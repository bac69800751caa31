"""The kinds of model that can be trained on a file. Each is one class, which the rest of `training` asks."""

from typing import Any

from datasets import Dataset

from ...data.labels import REGRESSION, problem_type
from ...errors import UsageError
from .base import Head
from .causal import Causal
from .labels import Classifier, Tagger, classifier_for
from .seq2seq import Seq2Seq
from .symbols import Symbols

HEADS: dict[str, type[Head]] = {head.name: head for head in (Seq2Seq, Classifier, Tagger, Symbols, Causal)}


def head_for(rows: Dataset) -> type[Head]:
    """The head that learns from these columns."""
    columns = set(getattr(rows, "column_names", None) or ())
    fitting = (head for head in HEADS.values() if columns >= set(head.columns))
    head = next(fitting, Seq2Seq)
    if head is Causal and columns - {"source", "chat", "goes_on"}:  # pairs with a misnamed target
        head = Seq2Seq
    head = classifier_for(problem_type(rows)) if head is Classifier else head
    head.check(rows)
    return head


def saved_head(config: dict[str, Any]) -> type[Head] | None:
    """The head of a model with these config fields, if it is one of ours."""
    if config.get("is_encoder_decoder", True):
        return Seq2Seq
    if config.get("is_decoder"):
        return Causal
    head = next((head for head in HEADS.values() if head.kind.__name__ in (config.get("architectures") or ())), None)
    if head is Tagger and config.get("finetuning_task") == Symbols.name:
        return Symbols
    if head is Classifier:
        return classifier_for(
            config.get("problem_type") or (REGRESSION if len(config.get("id2label") or ()) == 1 else None)
        )
    return head


def head_of(model: Any) -> type[Head]:
    fields = {
        name: getattr(model.config, name, False)
        for name in ("is_encoder_decoder", "is_decoder", "problem_type", "id2label", "finetuning_task")
    }
    if head := saved_head({**fields, "architectures": [kind.__name__ for kind in type(model).__mro__]}):
        return head
    raise UsageError(f"{type(model).__name__} has no head that gives texts, labels or tags.")
