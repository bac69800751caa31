import json
import re
from collections import Counter
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import pipeline

import transformers_ut as ut
from tests import tiny
from transformers_ut import publishing
from transformers_ut.card import write_card
from transformers_ut.configuration_universal_transformer import PARTS
from transformers_ut.data.symbols import symbol_tokenizer
from transformers_ut.inference import calibration
from transformers_ut.inference.budget import Budget
from transformers_ut.inference.evaluation import new_head
from transformers_ut.inference.heads import Classifier, Seq2Seq
from transformers_ut.training import calibrate, evaluate, load_model, sweep_threshold
from transformers_ut.training.models import trained_model

TEXTS = ["a b c d", "e f", "g h i", "j k l m n", "o p", "q r s"]
LABELS = {"id2label": {0: "O", 1: "B-X"}}
LABELLED = {"source": TEXTS, "label": ["O", "B-X"] * 3}
CLASSIFIER, SEQ2SEQ = ut.UniversalTransformerForSequenceClassification, ut.UniversalTransformerForSeq2SeqLM
HEADS = {
    "seq2seq": (SEQ2SEQ, {}, {"source": TEXTS, "target": TEXTS}),
    "causal": (ut.UniversalTransformerForCausalLM, {}, {"source": TEXTS}),
    "classifier": (CLASSIFIER, LABELS, LABELLED),
    "regressor": (CLASSIFIER, {"num_labels": 1}, {"source": TEXTS, "label": [0.5, 1.5] * 3}),
    "several": (
        CLASSIFIER,
        LABELS | {"problem_type": "multi_label_classification"},
        {"source": TEXTS, "label": [["O"], ["O", "B-X"]] * 3},
    ),
    "symbols": (
        ut.UniversalTransformerForTokenClassification,
        {"id2label": {0: "a", 1: "b"}, "finetuning_task": "symbols"},
        {"source": ["abc", "cca"], "solution": ["aba", "bba"]},
    ),
    "tagger": (ut.UniversalTransformerForTokenClassification, LABELS, {"words": [["a", "b"]], "tags": [["O", "B-X"]]}),
}


class Late(ut.HaltingRule):
    """All that differs lies between 0.99 and 0.9999."""

    def forward(self, step, memory):
        return ut.Verdict(1 - 0.1 ** (step.number + 1) >= step.threshold, memory)


@pytest.fixture(autouse=True)
def own_rule(monkeypatch):
    monkeypatch.setitem(PARTS, "halting", dict(PARTS["halting"]))
    ut.register_halting_rule("late", Late)


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(calibration, "_ENOUGH_SECONDS", 0)


@pytest.fixture
def enough_rows(monkeypatch):
    monkeypatch.setattr(Budget, "check", lambda *_: None)


@pytest.fixture
def pick(monkeypatch, enough_rows):
    """Makes the choice in place of the clock: the first result with the given values."""

    def pick(**wanted):
        def choose(_, results):
            return next(result for result in results if wanted.items() <= result.items())

        monkeypatch.setattr(Budget, "choose", choose)

    return pick


def save(folder, head="classifier", **config):
    kind, fields, columns = HEADS[head]
    model = tiny.model(kind, **{"num_encoder_steps": 3, "num_decoder_steps": 3} | fields | config)
    if model.can_generate():
        model.generation_config.max_new_tokens = 2
    model.save_pretrained(folder)
    rows = Dataset.from_dict(columns)
    (symbol_tokenizer(rows) if head == "symbols" else tiny.tokenizer(model_max_length=8)).save_pretrained(folder)
    return rows


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("head", "trained", "rule"),
    [
        *((head, "act", None) for head in HEADS),
        *(("classifier", rule, None) for rule in ("confidence", "gate", "late", "none")),
        ("classifier", "input_length", None),
        ("tagger", "none", "converged"),
        ("causal", "act", "kl"),
    ],
)
def test_the_saved_model_scores_what_was_shown(tmp_path, enough_rows, head, trained, rule):
    rows = save(tmp_path, head, halting=trained)
    before = files(tmp_path)
    results = calibrate(tmp_path, rows, 1e6, device="cpu", **({"halting": rule} if rule else {}))
    (chosen,) = (result for result in results if result["chosen"])
    assert evaluate(*load_model(tmp_path, device="cpu"), rows).items() <= chosen.items()
    assert {result["halting"] for result in results} == {trained, rule or trained, "none"}
    assert {result["mean_steps"] for result in results if result["halting"] == "none"} >= {1, 2, 3}
    assert files(tmp_path) | {"config.json": b""} == before | {"config.json": b""}


@pytest.mark.parametrize("rule", ["act", "basic", "accumulated", "confidence", "gate", "converged", "kl", "late"])
def test_each_threshold_of_a_sweep_gives_more_steps(rule):
    model = tiny.model(CLASSIFIER, halting=rule, **LABELS)
    sweep = sweep_threshold(model, tiny.tokenizer(), Dataset.from_dict(LABELLED))
    assert 4 <= len(sweep) <= 15 and 0.99 in [result["halting_threshold"] for result in sweep]
    assert all(low["mean_steps"] < high["mean_steps"] for low, high in pairwise(sweep))


def result(f1, ms, noise=0.0, steps=1):
    return {"f1": f1, "rmse": -f1, "ms_per_row": ms, "ms_noise": noise, "mean_steps": steps}


@pytest.mark.parametrize("metric", ["f1", "rmse"])
@pytest.mark.parametrize(
    ("results", "wanted"),
    [
        ([result(0.9, 10), result(0.89, 5), result(0.88, 1)], 1),  # 0.9 - 0.89 is just over 0.01 in floats
        ([result(0.9, 5.2), result(0.89, 5)], 0),
        ([result(0.9, 7), result(0.89, 5, noise=2)], 0),
        ([result(0.9, 5, steps=3), result(0.9, 5.1, steps=2)], 1),
        ([result(0.9, 3, steps=3), result(0.9, 5, steps=2)], 0),
    ],
)
def test_the_clock_decides_only_where_it_can_tell(results, wanted, metric):
    assert Budget(0.01, metric, None).choose(results) is results[wanted]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.lists(st.builds(result, st.floats(0, 1), st.floats(1, 9), st.floats(0, 2)), min_size=1, max_size=6),
    st.floats(0, 1),
)
def test_the_choice_keeps_the_budget_and_nothing_beats_it_twice(results, budget):
    chosen = Budget(budget, "f1", None).choose(results)
    assert max(each["f1"] for each in results) <= chosen["f1"] + budget + 1e-9
    assert not any(each["f1"] > chosen["f1"] and each["ms_per_row"] <= chosen["ms_per_row"] for each in results)


class Marked:
    """Stands in for a head that gets the marked rows wrong."""

    scores = ("accuracy",)

    def __init__(self, wrong):
        self.wrong, self.seen, self.notes, self.endless = wrong, 0, Counter(), 0

    def evaluate(self, rows):
        self.seen += len(rows)
        self.notes["unfinished"] += self.endless
        return {"accuracy": 1 - self.wrong[rows["number"][:]].mean()}


def marked(size, *shares, seed=0):
    random = np.random.default_rng(seed)
    return Dataset.from_dict({"number": range(size)}), [Marked(random.random(size) < share) for share in shares]


@pytest.mark.parametrize("seed", range(5))
def test_only_what_is_clearly_outside_the_budget_is_left_out_and_soon(seed):
    rows, heads = marked(2000, 0.1, 0.09, 0.11, 0.3, 0.1, 0.9, seed=seed)
    heads[-2].endless = 1
    assert Budget(0.02, "accuracy", None).hopeful(heads, 0, rows) == [0, 1, 2]
    assert heads[-1].seen == heads[-2].seen == 32


def test_a_noisy_drop_needs_more_rows_than_a_steady_one():
    rows, (one, other) = marked(400, 0.3, 0.3)
    budget, best = Budget(0.01, "accuracy", None), one.evaluate(rows)
    budget.check(best, one, [one], rows)
    with pytest.raises(ValueError, match="400 rows cannot show") as refusal:
        budget.check(best, one, [other], rows)
    needed = int(re.search(r"About (\S+)", str(refusal.value))[1].replace(",", ""))
    assert 1 / 3 < needed / (2 * 0.3 * 0.7 / 0.01**2) < 3


def test_a_lucky_exact_match_does_not_choose():
    good = result(0, 5) | {"exact_match": 0, "chrf": 55}
    lucky = result(0, 1) | {"exact_match": 1 / 12, "chrf": 20}
    assert Budget(0.01, None, Seq2Seq.merit).choose([lucky, good]) is good


def test_a_model_that_gets_nothing_right_stays_as_it_is(tmp_path):
    rows = save(tmp_path, "seq2seq")
    before = files(tmp_path)
    with pytest.raises(ValueError, match="The best setting scores 0,"):
        calibrate(tmp_path, rows, 0.01, metric="exact_match")
    assert files(tmp_path) == before


def test_outputs_that_never_end_are_stopped_soon_after_the_longest_target():
    model, tokenizer, rows = tiny.model(), tiny.tokenizer(), Dataset.from_dict(HEADS["seq2seq"][2])
    longest = len(tokenizer("j k l m n").input_ids)
    assert longest < calibration._length_limit(model, tokenizer, rows, {})["max_new_tokens"] <= 3 * longest
    assert calibration._length_limit(model, tokenizer, rows, {"max_new_tokens": 99}) == {}


def test_warming_up_and_a_slow_spell_do_not_count(monkeypatch):
    """On a made-up clock, where a batch takes a second for each step, and the first 14 take up to three more."""
    model, clock, calls = tiny.model(CLASSIFIER, **LABELS), [0.0], count()
    heads = [new_head(model, tiny.tokenizer(), 3, num_encoder_steps=steps) for steps in (1, 2, 3)]

    def run(self, batch):
        clock[0] += self.options["num_encoder_steps"] + max(14 - next(calls), 0) / 5

    monkeypatch.setattr(type(heads[0]), "run", run)
    monkeypatch.setattr(calibration, "_ENOUGH_SECONDS", 1000)
    monkeypatch.setattr(calibration, "perf_counter", lambda: clock[0])
    times = calibration.time_heads(heads, Dataset.from_dict(LABELLED))
    assert [each["ms_per_row"] for each in times] == pytest.approx([1000 / 3, 2000 / 3, 1000], rel=0.05)
    assert all(each["ms_noise"] <= 0.05 * each["ms_per_row"] for each in times)


def test_a_second_calibration_starts_from_the_trained_model(tmp_path, pick):
    rows = save(tmp_path, step_embedding="learned")
    (tmp_path / "README.md").write_text(write_card("m", "A model.", "", {"Results": ["Good."]}, pipeline=None))
    trained = config(tmp_path)
    pick(halting="none", num_encoder_steps=1)
    calibrate(tmp_path, rows, 0.01)
    assert config(tmp_path)["calibrated_from"] == {"halting": "act", "num_encoder_steps": 3, "max_extra_steps": 0}
    assert evaluate(*load_model(tmp_path), rows)["mean_steps"] == 1
    pick(halting="act", halting_threshold=0.99, num_encoder_steps=3)
    calibrate(tmp_path, rows, 0.01)
    card = (tmp_path / "README.md").read_text()
    assert config(tmp_path) == trained
    assert card.count("Calibrated to") == 1 and '## Results\n\nCalibrated to `{"halting": "act"' in card


def test_fine_tuning_starts_from_the_trained_settings(tmp_path, pick):
    rows = save(tmp_path, step_embedding="learned")
    pick(halting="none", num_encoder_steps=1)
    calibrate(tmp_path, rows, 0.01)
    model, _ = trained_model(Classifier, [rows], tmp_path, {})
    assert (model.config.halting, model.config.num_encoder_steps, model.config.max_extra_steps) == ("act", 3, 0)
    saved = load_file(tmp_path / "model.safetensors")
    assert all(torch.equal(weight, saved[name]) for name, weight in model.state_dict().items() if "halting" in name)


def steps_of_pipeline(folder):
    (made,) = pipeline("text2text-generation", model=str(folder))("a b", return_ponder_steps=True)
    return max(made["encoder_ponder_steps"]), max(made["decoder_ponder_steps"])


@pytest.mark.parametrize("table", ["sinusoidal", "learned"])
def test_a_pipeline_runs_as_before_until_it_runs_as_chosen(tmp_path, pick, monkeypatch, table):
    rows = save(tmp_path, "seq2seq", halting="late", step_embedding=table)
    path = tmp_path / "generation_config.json"
    held = {"_from_model_config": False, "halting_threshold": 1, "num_encoder_steps": 2, "num_decoder_steps": 2}
    path.write_text(json.dumps(json.loads(path.read_text()) | held))
    seen, replace = [], Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: (seen.append(steps_of_pipeline(tmp_path)), replace(*paths)))
    pick(halting="none", num_encoder_steps=1, num_decoder_steps=1)
    calibrate(tmp_path, rows, 0.01)
    assert seen == [(2, 2)] * 3 and steps_of_pipeline(tmp_path) == (1, 1)
    assert json.loads(path.read_text())["max_new_tokens"] == 2


def test_a_full_disk_changes_nothing(tmp_path, enough_rows, monkeypatch):
    rows = save(tmp_path)
    (tmp_path / "README.md").write_text(write_card("m", "A model.", "", {}, pipeline=None))
    before, calls = files(tmp_path), count()

    def fsync(_):
        if next(calls):
            raise OSError("No space left on device")

    monkeypatch.setattr(publishing.os, "fsync", fsync)
    with pytest.raises(OSError, match="No space left"):
        calibrate(tmp_path, rows, 1)
    assert files(tmp_path) == before


def test_a_users_rule_travels_with_the_model(tmp_path, pick):
    rows = save(tmp_path, halting="none")
    pick(halting="late", halting_threshold=0.99)
    calibrate(tmp_path, rows, 0.01, halting="late")
    del PARTS["halting"]["late"]
    assert evaluate(*load_model(tmp_path, trust_remote_code=True), rows)["mean_steps"] == 1


def test_another_rule_is_scored_with_the_settings_that_are_saved_for_it(tmp_path, pick):
    rows = save(tmp_path, "causal", halting="none")
    pick(halting="kl", halting_threshold=0.5, num_decoder_steps=3)
    results = calibrate(tmp_path, rows, 0.01, halting="kl", halting_threshold=0.5, halted_keys="last")
    (chosen,) = (result for result in results if result["chosen"])
    assert config(tmp_path)["halted_keys"] == "last" and chosen["mean_steps"] < 3
    assert evaluate(*load_model(tmp_path), rows).items() <= chosen.items()


def test_a_file_of_the_users_is_not_replaced(tmp_path, pick):
    rows = save(tmp_path, halting="none")
    (tmp_path / "custom_halting.py").write_text("mine")
    pick(halting="late")
    calibrate(tmp_path, rows, 0.01, halting="late")
    assert (tmp_path / "custom_halting.py").read_text() == "mine"


def test_fixed_depths_share_the_weights():
    model = tiny.model(CLASSIFIER, **LABELS).to(torch.bfloat16)
    fixed = calibration.with_rule(model, "none")
    kept = {weight.data_ptr() for name, weight in model.named_parameters() if "halting" not in name}
    assert {weight.data_ptr() for weight in fixed.parameters()} == kept


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "6 rows cannot show a drop of 0.01, so nothing was changed. About \\d+ rows would do"),
        ({"max_drop": 1}, "would allow one that gets nothing right"),
        ({"max_drop": 0}, "`max_drop` must be"),
        ({"max_drop": float("nan")}, "`max_drop` must be"),
        ({"metric": "bleu"}, "must be one of accuracy, f1"),
        ({"halting": "act"}, "needs weights"),
        ({"halting": "fast"}, "`halting` must be one of"),
        ({"halting_threshold": 0.5}, "has no effect"),
        ({"halted_keys": "last"}, "has no effect"),
        ({"haltng": "kl"}, "`haltng` does not apply"),
        ({"num_beams": 2}, "does not apply"),
        ({"num_decoder_steps": 2}, "does not apply"),
    ],
)
def test_a_mistake_changes_nothing(tmp_path, options, message):
    rows = save(tmp_path, halting="none")
    before = files(tmp_path)
    with pytest.raises(ValueError, match=message):
        calibrate(tmp_path, rows, **{"max_drop": 0.01} | options)
    assert files(tmp_path) == before
