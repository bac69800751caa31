import math

import evaluate
import pytest

from transformers_ut.inference.metrics import (
    entity_scores,
    error_rates,
    label_scores,
    marks_entities,
    multi_label_scores,
    regression_scores,
)
from transformers_ut.training import Bleu, Chrf, ExactMatch, MeanSteps, TokenAccuracy


@pytest.fixture
def build(tmp_path):
    return lambda metric: metric(cache_dir=str(tmp_path))


def test_exact_match_compares_texts_as_they_are(build):
    metric = build(ExactMatch)
    metric.add(prediction="007", reference="7")
    metric.add_batch(predictions=["a", "A", ""], references=["a", "a", "a"])
    assert metric.compute() == {"exact_match": 0.25}


def test_token_accuracy_counts_missing_and_surplus_tokens(build):
    result = build(TokenAccuracy).compute(predictions=[[], [1, 2, 9, 4], [5]], references=[[7], [1, 2, 3], [5, 6]])
    assert result == {"token_accuracy": 3 / 7}


def test_bleu_has_its_brevity_penalty_and_signature(build):
    result = build(Bleu).compute(predictions=["a b c d"], references=["A b c d e"], lowercase=True)
    assert result["bleu"] == pytest.approx(100 * math.exp(1 - 5 / 4))
    assert result["bleu_signature"].startswith("nrefs:1|case:lc|eff:no|tok:13a|smooth:exp|version:")


def test_chrf_weights_recall(build):
    result = build(Chrf).compute(predictions=["ab"], references=["abcd"], char_order=1)
    assert result["chrf"] == pytest.approx(100 * 5 * 0.5 / (4 + 0.5))


def test_mean_steps_leaves_padding_out(build):
    assert build(MeanSteps).compute(ponder_steps=[[1, 2, 6], [3, 0, 0]]) == {"mean_steps": 3}


def test_metrics_combine(build):
    result = evaluate.combine([build(ExactMatch), build(Chrf)]).compute(predictions=["ab"], references=["ab"])
    assert (result["exact_match"], result["chrf"]) == (1, 100)


def test_error_rates_are_edits_over_the_length_of_all_targets():
    assert error_rates(["a cot sat", ""], ["a cat sat", "no"]) == {"cer": 3 / 11, "wer": 2 / 4}


def test_f1_gives_a_rare_label_an_equal_share():
    assert label_scores(list("aaaa"), list("aaab")) == pytest.approx({"accuracy": 3 / 4, "f1": (6 / 7 + 0) / 2})


def test_several_labels_are_scored_together_each_alone_and_by_row():
    scores = multi_label_scores([["a", "b"], ["a"], [], ["a"]], [["b", "a"], ["a", "c"], [], []])
    assert scores == pytest.approx({"micro_f1": 6 / 8, "f1": (4 / 5 + 1 + 0) / 3, "exact_match": 2 / 4})


def test_scores_have_errors_and_correlations():
    wanted = {"rmse": 3**0.5, "mae": 1, "pearson": 5 / 28**0.5, "spearman": 1}
    assert regression_scores([1, 2, 6], [1, 2, 3]) == pytest.approx(wanted)
    assert regression_scores([2, 2], [1, 3]) == {"rmse": 1, "mae": 1, "pearson": 0, "spearman": 0}


@pytest.mark.parametrize("tags", ["B-X I-X O B-Y", "B-X E-X O S-Y", "B-X L-X O U-Y"])
def test_an_entity_counts_only_with_both_its_ends(tags):
    wanted = tags.split()
    scores = entity_scores([["B-X", "O", "B-X", wanted[3]]], [wanted])
    assert scores == pytest.approx({"entity_precision": 1 / 3, "entity_recall": 1 / 2, "entity_f1": 0.4})
    assert marks_entities(set(wanted)) and not marks_entities({"NOUN", "O"})
