import json
import warnings

import pytest
from transformers import AutoConfig, AutoModel

from tests import tiny
from transformers_ut import UniversalTransformerConfig, UniversalTransformerForCausalLM


@pytest.mark.parametrize(
    ("name", "value", "accepted"),
    [
        ("halting", "ACT", "one of 'act', 'none', 'input_length'"),
        ("halting", None, "a name"),
        ("transition", "conv", "one of 'ffn', 'gated', 'sepconv'"),
        ("norm_type", "batch", "one of 'layer', 'rms'"),
        ("norm_eps", 0, "a number above 0"),
        ("sinusoid_base", 1, "a number above 1"),
        ("head_size", 0, "None or an integer of at least 1"),
        ("use_bias", 0, "True or False"),
        ("norm_position", "both", "one of 'pre', 'post'"),
        ("position_embedding", "learnt", "one of 'sinusoidal', 'relative', 'rotary'"),
        ("step_embedding", ["none"], "one of"),
        ("hidden_act", "rulu", "one of .*'relu'"),
        ("num_attention_heads", 3, r"a divisor of `hidden_size` \(16\)"),
        ("num_attention_heads", 0, "an integer of at least 1"),
        ("num_encoder_steps", 0, "an integer from 1"),
        ("num_decoder_steps", 2.0, "an integer from 1"),
        ("layers_per_step", True, "an integer of at least 1"),
        ("vocab_size", "24", "an integer of at least 1"),
        ("halting_threshold", 0, "a number above 0 and at most 1"),
        ("halting_threshold", 1.5, "a number above 0 and at most 1"),
        ("halting_bias", float("nan"), "a finite number"),
        ("ponder_weight", -1, "a number of at least 0"),
        ("max_position_offset", -1, "an integer of at least 0"),
        ("dropout", 1, "a number of at least 0 and below 1"),
        ("label_smoothing", "0.1", "a number"),
        ("self_attention", "no", "True or False"),
        ("pad_token_id", 24, r"None or an id below `vocab_size` \(24\)"),
        ("eos_token_id", [1, -1], "None or an id"),
        ("position_restart_token_id", "+", "None or an id"),
    ],
)
def test_a_wrong_value_names_the_field_and_what_it_accepts(name, value, accepted):
    with pytest.raises(ValueError, match=f"`{name}` must be {accepted}"):
        tiny.config(**{name: value})


def test_rotary_positions_need_an_even_head():
    with pytest.raises(ValueError, match="even for rotary"):
        tiny.config(position_embedding="rotary", hidden_size=6)


def test_a_head_size_frees_the_number_of_heads():
    attention = tiny.model(num_attention_heads=3, head_size=5).model.encoder.recurrence.layers[0].self_attn
    assert attention.q_proj.weight.shape == (15, 16) and attention.out_proj.weight.shape == (16, 15)


def test_without_biases_only_the_halting_units_have_one():
    names = [name for name, _ in tiny.model(use_bias=False).named_parameters() if name.endswith("bias")]
    assert len(names) == 2 and all("halting" in name for name in names)


def test_a_language_model_refuses_the_encoders_rule():
    with pytest.raises(ValueError, match="rule for the encoder"):
        UniversalTransformerForCausalLM(tiny.config(halting="input_length"))


def test_restarted_positions_are_refused_where_they_would_have_no_effect():
    with pytest.raises(ValueError, match="`position_restart_token_id` must be None unless"):
        tiny.config(position_restart_token_id=5, position_embedding="rotary")
    with pytest.raises(ValueError, match="setting of the encoder"):
        UniversalTransformerForCausalLM(tiny.config(position_restart_token_id=5))
    encoder = tiny.model(position_restart_token_id=5).get_encoder()
    with pytest.raises(ValueError, match="the encoder needs `input_ids`"):
        encoder(inputs_embeds=encoder.embed_tokens(tiny.inputs()["input_ids"]))


def test_an_override_at_loading_is_checked(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="`halting_threshold` must be"):
        AutoModel.from_pretrained(tmp_path, halting_threshold=7)


def test_a_keyword_that_no_part_knows_warns(tmp_path):
    with pytest.warns(UserWarning, match="`share_kv_cache` is not a config field and has no effect"):
        tiny.model(share_kv_cache=True).save_pretrained(tmp_path)
    with pytest.raises(TypeError, match="share_values"):
        AutoModel.from_pretrained(tmp_path, share_values=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"state_init": "random"}, "needs `input_injection`"),
        ({"norm_before_coda": True}, "off without a coda"),
        ({"depth_distribution": "lognormal_poisson", "max_extra_steps": 2}, "`depth_distribution` must be 'uniform'"),
        ({"halting": "input_length", "backprop_steps": 2}, "need one cap"),
        ({"position_embedding": "grid", "grid_shape": 9}, "`grid_shape` must be"),
        (
            {"position_embedding": "rotary", "rotary_scaling": {"rope_type": "dynamic", "factor": 2}},
            "'linear', 'llama3'",
        ),
        (
            {"position_embedding": "rotary", "rotary_scaling": {"rope_type": "llama3", "factor": 2}},
            "lacks 'original_max",
        ),
    ],
)
def test_settings_that_cannot_work_together_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        tiny.config(**settings)


def test_a_misspelt_field_warns_as_an_override_too(tmp_path):
    tiny.config().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="`num_decoder_step` is not a config field"):
        AutoConfig.from_pretrained(tmp_path, num_decoder_step=3)


def test_a_saved_config_opens_equal_and_without_a_warning(tmp_path):
    model = tiny.model(dropout=0, halting_bias=-1, num_labels=3, sep_token_id=2, finetuning_task="x")
    model.save_pretrained(tmp_path)
    with warnings.catch_warnings(action="error"):
        assert AutoConfig.from_pretrained(tmp_path).to_diff_dict() == model.config.to_diff_dict()


def test_a_layer_count_is_refused():
    with pytest.raises(ValueError, match="use `num_encoder_steps`"):
        UniversalTransformerConfig(num_hidden_layers=2)


def test_a_newer_format_is_refused(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["format_version"] == 3
    (tmp_path / "config.json").write_text(json.dumps({**saved, "format_version": 4, "norm_type": "a later one"}))
    with pytest.raises(ValueError, match=r"`format_version` 4.*up to 3\. Upgrade transformers-ut"):
        AutoModel.from_pretrained(tmp_path)
