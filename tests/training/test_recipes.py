"""The defaults with which `train` makes tokens halt."""

import json

import pytest
from datasets import Dataset
from transformers import BertTokenizer, TrainerCallback

from transformers_ut import UniversalTransformerConfig
from transformers_ut.inference.heads import HEADS
from transformers_ut.training import settings, train
from transformers_ut.training.models import new_model, trained_model
from transformers_ut.training.settings import default_config

from .conftest import pairs

NAMES = ["B-PER", "I-PER", "O", "S-LOC"]
ROWS = {
    "tagger": Dataset.from_dict({"words": [["abb", "ab", "ab", "a"]], "tags": [["B-PER", "O", "S-LOC", "I-PER"]]}),
    "classifier": Dataset.from_dict({"source": ["one", "two"], "label": ["odd", "even"]}),
    "seq2seq": pairs(),
}


@pytest.mark.parametrize(
    ("halting", "expected"),
    [("confidence", "O B-PER I-PER I-PER O O S-LOC S-LOC I-PER O"), ("act", "- B-PER - - O - S-LOC - I-PER -")],
)
def test_every_token_gets_a_tag_if_it_must_become_sure(halting, expected):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "##b"]
    tokenizer = BertTokenizer(vocab={token: at for at, token in enumerate(tokens)})
    config = UniversalTransformerConfig(halting=halting, id2label=dict(enumerate(NAMES)))
    (row,) = HEADS["tagger"].encode(ROWS["tagger"], tokenizer, config, {})[0]
    assert " ".join("-" if label < 0 else NAMES[label] for label in row["labels"]) == expected


@pytest.mark.parametrize(
    ("given", "untied", "expected"),
    [
        ({}, False, {"ponder_weight": 0.01, "halting_bias": -1}),
        ({"num_decoder_steps": 8}, False, {"ponder_weight": 0.01}),
        ({"max_extra_steps": 6}, False, {"ponder_weight": 0.01}),
        ({"ponder_weight": 0, "halting_bias": 2}, False, {"ponder_weight": 0, "halting_bias": 2}),
        ({"halting": "gate"}, False, {}),
        ({}, True, {}),
    ],
)
def test_a_new_model_pays_more_for_steps_under_act_alone(given, untied, expected):
    config = default_config(100, given, untied)
    assert {name: config[name] for name in config.keys() & {"ponder_weight", "halting_bias"}} == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "given", "expected"),
    [
        ("tagger", {}, (True, 0.25, 1, 2)),
        ("classifier", {"halting_patience": 3, "num_encoder_steps": 5}, (True, 0.25, 3, 2)),
        ("tagger", {"halting_in_training": False}, (False, None, 1, 2)),
        ("seq2seq", {"num_decoder_steps": 4}, (False, None, 2, 0)),
    ],
)
def test_a_trained_model_that_gains_the_confidence_rule_learns_to_exit_early(trained, head, given, expected):
    config = trained_model(HEADS[head], [ROWS[head]], trained[0], {"halting": "confidence", **given})[0].config
    names = ("halting_in_training", "halting_dropout", "halting_patience", "step_loss_exponent")
    assert tuple(getattr(config, name) for name in names) == expected


@pytest.mark.slow
def test_fine_tuning_keeps_the_settings_of_a_rule_that_calibration_has_switched_off(tmp_path):
    rows, head = ROWS["classifier"], HEADS["classifier"]
    train(rows, tmp_path, validation=rows, hidden_size=8, halting="confidence", halting_patience=3, max_steps=1)
    saved = json.loads((path := tmp_path / "config.json").read_text())
    for changes in ({}, {"halting": "none", "calibrated_from": {"halting": "confidence"}}):
        path.write_text(json.dumps(saved | changes))
        for given in ({}, {"halting": "confidence"}):
            config = trained_model(head, [rows], tmp_path, given)[0].config
            assert (config.halting, config.halting_in_training, config.halting_patience) == ("confidence", False, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wide_from", "given", "expected"), [(33, {}, 3e-4), (32, {}, 7e-5), (32, {"learning_rate": 0.5}, 0.5)]
)
def test_a_wide_model_is_fine_tuned_gently(trained, tmp_path, monkeypatch, wide_from, given, expected):
    class Watcher(TrainerCallback):
        def on_train_begin(self, *_, optimizer, **kwargs):
            raise InterruptedError(optimizer.defaults["lr"])

    monkeypatch.setattr(settings, "_WIDE", wide_from)  # the trained model's width is 32
    with pytest.raises(InterruptedError) as stop:
        train(pairs(), tmp_path, validation=pairs(), start_from=trained[0], callbacks=[Watcher()], **given)
    assert stop.value.args == (expected,)


@pytest.mark.filterwarnings("error:.*has no effect")
@pytest.mark.parametrize("given", [{}, {"halting": "none"}, {"halting": "confidence"}])
@pytest.mark.parametrize("untied", [False, True])
@pytest.mark.parametrize("head", ["classifier", "causal", "symbols"])
def test_the_defaults_give_a_model_only_what_applies_to_it(head, untied, given):
    rows = Dataset.from_dict({"source": ["a.", "b."], "label": ["x", "y"], "solution": ["ab", "ba"]})
    config = new_model(HEADS[head], [rows], None, {"hidden_size": 8, **given}, untied)[0].config
    assert not config.without_effect(vars(config))


def test_a_given_setting_is_judged_by_the_model_that_is_trained(trained):
    with pytest.raises(ValueError, match="`ponder_weight` has no effect"):
        new_model(HEADS["seq2seq"], [pairs()], None, {"halting": "none", "ponder_weight": 0.5})
    with pytest.raises(ValueError, match="`cache_steps` has no effect"):
        trained_model(HEADS["classifier"], [ROWS["classifier"]], trained[0], {"cache_steps": 1})
