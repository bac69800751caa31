from dataclasses import fields
from typing import Any, Literal

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedConfig

from tests import tiny
from transformers_ut import UniversalTransformerConfig
from transformers_ut.training.muon import Muon
from transformers_ut.training.rows import default_tokenizer, hold_out, split
from transformers_ut.training.settings import bfloat16_pays, convert, sort_settings, training_arguments

from .conftest import pairs


def test_text_takes_the_type_of_its_field():
    config = {"dropout": ".5", "halting": "none", "self_attention": "False", "label_smoothing_factor": "0.1"}
    arguments = {"learning_rate": "1e-3", "save_strategy": "no", "run_name": "007", "lr_scheduler_kwargs": '{"a": 1}'}
    assert sort_settings(config | arguments | {"label_names": "labels", "data_seed": "null"}) == (
        {"dropout": 0.5, "halting": "none", "self_attention": False, "label_smoothing": 0.1},
        arguments
        | {"learning_rate": 1e-3, "lr_scheduler_kwargs": {"a": 1}, "label_names": ["labels"], "data_seed": None},
    )


def test_every_field_of_our_own_is_a_setting_unless_the_tokenizer_or_the_head_decides_it():
    config, inherited = UniversalTransformerConfig(), {field.name for field in fields(PreTrainedConfig)}
    decided = {"pad_token_id", "bos_token_id", "eos_token_id", "is_decoder", "format_version"}
    ours = {
        field.name: getattr(config, field.name) for field in fields(config) if field.name not in inherited | decided
    }
    assert sort_settings({name: "null" if value is None else str(value) for name, value in ours.items()}) == (ours, {})


@pytest.mark.parametrize(("metric", "greater"), [("cer", False), ("eval_perplexity", False), ("f1", True)])
def test_the_best_model_has_the_fewest_errors(metric, greater):
    assert training_arguments(1, {"use_cpu": True, "metric_for_best_model": metric}).greater_is_better is greater


def test_the_output_limit_goes_by_its_name_in_generate():
    assert sort_settings({"max_new_tokens": "7"}) == ({}, {"generation_max_length": 8})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hiden_size": 8}, "`hiden_size` is neither"),
        ({"max_steps": "1.5"}, "`max_steps` must be an integer, got 1.5"),
        ({"max_steps": 0}, "`max_steps` must be above 0"),
        ({"learning_rate": "true"}, "`learning_rate` must be a number"),
        ({"learning_rate": "nan"}, "must be a finite number"),
        ({"hub_token": "x"}, "would save it in every checkpoint"),
        ({"eos_token_id": 3}, "the tokenizer decides"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        sort_settings(settings)


@pytest.mark.parametrize(
    ("rows", "given", "steps", "interval"),
    [
        (1_900, {}, 1_500, 150),
        (32_000, {}, 20_000, 2_000),
        (10**7, {}, 100_000, 2_000),
        (3_200, {"num_train_epochs": 7}, -1, 70),
        (3_200, {"max_steps": 9, "eval_steps": 4, "load_best_model_at_end": True}, 9, 4),
        (3_200, {"max_steps": 9, "save_steps": 3, "load_best_model_at_end": True}, 9, 3),
    ],
)
def test_the_schedule_follows_the_data(rows, given, steps, interval):
    args = training_arguments(rows, {"use_cpu": True, **given})
    assert (args.max_steps, args.eval_steps, args.save_steps) == (steps, interval, interval)


@pytest.mark.parametrize(
    ("native", "width", "tokens", "pays"),
    [(True, 768, 320, True), (False, 768, 320, False), (True, 128, 450, False), (True, 96, 32 * 81, True)],
)
def test_bfloat16_is_for_large_products_on_a_cpu_that_has_it(monkeypatch, native, width, tokens, pays):
    monkeypatch.setattr("transformers_ut.training.settings.cpu_capabilities", lambda: {"avx512_bf16": native})
    assert bfloat16_pays(torch.device("cpu"), width, tokens) is pays


def test_the_tokenizer_follows_the_length_of_texts():
    assert default_tokenizer(pairs()) == "characters"
    assert default_tokenizer(pairs({"long " * 10: "text " * 10})) == "subwords"
    for text, kind in (("Okonkwo", "characters"), ("a dull and long film", "subwords")):
        assert default_tokenizer(Dataset.from_dict({"source": [text], "label": ["x"]})) == kind


def test_no_held_out_source_is_trained_on():
    sources = [str(number % 100) for number in range(400)]
    training, validation = hold_out(Dataset.from_dict({"source": sources, "target": sources}))
    assert (len(training), len(validation)) == (380, 20)
    assert not set(training["source"]) & set(validation["source"])


def test_two_sources_are_enough_to_hold_one_out():
    for sources in ("a" + "b" * 99, "b" + "a" * 99):
        parts = hold_out(Dataset.from_dict({"source": list(sources), "target": list(sources)}))
        assert sorted(map(len, parts)) == [1, 99]
    with pytest.raises(ValueError, match="same source"):
        hold_out(pairs({"a": "b"}))


@given(st.integers(100, 400), st.lists(st.integers(2, 150), max_size=4), st.integers(0, 99))
def test_repeated_sources_do_not_swell_the_held_out_share(singles, repeats, salt):
    sources = [f"{salt} {at}" for at, times in enumerate([*repeats, *[1] * singles]) for _ in range(times)]
    training, validation = hold_out(Dataset.from_dict({"source": sources}))
    assert 0.025 <= len(validation) / len(sources) <= 0.075
    assert not set(training["source"][:]) & set(validation["source"][:])


def test_validation_rows_that_are_trained_on_are_not_scored_as_new():
    (training, validation), origin = split(pairs(), pairs({"one": "1", "six": "6"}))
    assert (len(training), validation["source"][:], origin) == (4, ["six"], "from a separate validation set")
    assert split(pairs(), pairs({"one": "1"}))[1] == "that are also in the training data"


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        ("true", bool | str, True),
        ("No", bool | str, False),
        ("concat", bool | str, "concat"),
        ("none", int | None, None),
        ("none", str | None, None),
        ("none", str, "none"),
        ("head", Literal["head", "all"] | None, "head"),
        ("3,3,3,3", Any, [3, 3, 3, 3]),
        (["3", "3"], list, [3, 3]),
        ("9", list, [9]),
        ('{"factor": 8}', Any, {"factor": 8}),
        ("a,b", Any, "a,b"),
    ],
)
def test_a_flag_spells_any_type_of_setting(text, kind, value):
    assert repr(convert("setting", text, kind)) == repr(value)


def test_muon_takes_every_matrix_of_every_layer():
    model = tiny.model(num_prelude_layers=1, num_coda_layers=1, input_injection="concat")
    groups = Muon(model, training_arguments(1, {"use_cpu": True})).param_groups
    taken = {weight for group in groups if group["muon"] for weight in group["params"]}
    left = [name for name, weight in model.named_parameters() if weight.dim() == 2 and weight not in taken]
    assert left and all("embed" in name or "halting" in name for name in left)
