"""A field that is changed on a built model takes effect, or raises when the model next runs or saves."""

import copy
from dataclasses import fields

import pytest
import torch
from transformers import PreTrainedConfig

import transformers_ut as ut
from tests import tiny
from tests.tiny import close

REFUSED = {
    "vocab_size": 30,
    "hidden_size": 32,
    "intermediate_size": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_size": 4,
    "hidden_act": "gelu",
    "transition": "gated",
    "self_attention": False,
    "norm_position": "post",
    "norm_type": "rms",
    "norm_eps": 0.1,
    "use_bias": False,
    "scale_embedding": False,
    "tie_word_embeddings": False,
    "embedding_size": 16,
    "type_vocab_size": 2,
    "pooling": "first",
    "pooler_act": "relu",
    "embedding_norm": True,
    "layers_per_step": 2,
    "num_blocks": 2,
    "num_prelude_layers": 1,
    "num_coda_layers": 1,
    "halting": "none",
    "input_injection": True,
    "qk_norm": "head",
    "qk_bias": True,
    "keep_pooler": True,
    "norm_between_steps": True,
    "norm_before_coda": True,
    "halting_bias": 1.0,
    "position_embedding": "rotary",
    "step_embedding": "none",
    "sinusoid_base": 50,
    "is_encoder_decoder": False,
    "is_decoder": True,
}
LIVE = {
    "num_encoder_steps": 2,
    "num_decoder_steps": 2,
    "depth_distribution": "lognormal_poisson",
    "halted_keys": "last",
    "max_extra_steps": 9,
    "loss_at_every_step": True,
    "halting_threshold": 0.5,
    "ponder_weight": 0.7,
    "max_position_offset": 30,
    "position_restart_token_id": tiny.rows(7)[0][2].item(),
    "dropout": 0.3,
    "attention_dropout": 0.3,
    "label_smoothing": 0.2,
    "decoder_start_token_id": 3,
}
ELSEWHERE = {"join_pairs", "pad_token_id", "bos_token_id", "eos_token_id", "use_cache"}
ELSEWHERE |= {"format_version", "state_init", "state_init_std", "backprop_steps", "cache_steps", "classifier_dropout"}


def loss(model):
    torch.manual_seed(0)
    return model.train()(**tiny.batch()).loss


def test_every_field_is_accounted_for():
    own = {field.name for field in fields(ut.UniversalTransformerConfig)} - {f.name for f in fields(PreTrainedConfig)}
    assert own | {"is_encoder_decoder", "halting_bias"} == REFUSED.keys() | LIVE.keys() | ELSEWHERE


@pytest.mark.parametrize("name", LIVE)
def test_a_change_takes_effect(name):
    model = tiny.model()
    before = loss(model)
    setattr(model.config, name, LIVE[name])
    close(loss(model), loss(tiny.model(**{name: LIVE[name]})), 0)
    assert loss(model) != before


@pytest.mark.parametrize("name", REFUSED)
def test_a_change_that_cannot_take_effect_is_refused(name, tmp_path):
    model = tiny.model()
    setattr(model.config, name, REFUSED[name])
    with pytest.raises(ValueError, match=name):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())
    if name not in ("vocab_size", "tie_word_embeddings"):  # Resizing and tying change these while the model runs.
        with pytest.raises(ValueError, match=name):
            loss(model)


def test_generate_and_its_saved_config_follow_a_change_of_token_unless_they_have_their_own(tmp_path):
    model = tiny.model()
    model.config.decoder_start_token_id = 3
    assert model.generate(**tiny.inputs(), max_new_tokens=1)[:, 0].tolist() == [3, 3, 3]
    model.config.eos_token_id, model.config.pad_token_id, model.generation_config.pad_token_id = 4, 5, 6
    model.save_pretrained(tmp_path)
    saved = type(model).from_pretrained(tmp_path).generation_config
    assert (saved.decoder_start_token_id, saved.eos_token_id, saved.pad_token_id) == (3, 4, 6)


def test_a_threshold_for_fixed_steps_warns():
    with pytest.warns(UserWarning, match="`halting_threshold` has no effect with `halting='none'`"):
        tiny.model(halting="none")(**tiny.batch(), halting_threshold=0.5)


def test_changes_that_only_some_models_notice(tmp_path):
    model = tiny.model(step_embedding="learned")
    model.config.num_decoder_steps = 3
    with pytest.raises(ValueError, match=r"`config\.num_decoder_steps` is 3, but the model was built with 5"):
        model.save_pretrained(tmp_path)
    model = tiny.model(ut.UniversalTransformerForTokenClassification, position_embedding="learned")
    model.config.num_labels = 7
    with pytest.raises(ValueError, match="num_labels"):
        model.save_pretrained(tmp_path)
    model.config.max_position_embeddings = 9
    with pytest.raises(ValueError, match="max_position_embeddings"):
        model(**tiny.inputs())


def test_another_config_in_its_place_and_a_wrong_value_are_refused():
    model = tiny.model()
    with pytest.raises(ValueError, match="`halting_threshold` must be"):
        model.config.halting_threshold = 7
    model.config.halting_threshold = 0.9
    model.config = copy.deepcopy(model.config)
    model.config.num_encoder_steps = 2
    with pytest.raises(ValueError, match="num_encoder_steps"):
        loss(model)


def test_a_second_model_from_a_changed_config_leaves_the_first_alone():
    config = tiny.config()
    first = ut.UniversalTransformerForSeq2SeqLM(config)
    before = loss(first)
    config.hidden_size, config.num_decoder_steps = 32, 2
    assert loss(ut.UniversalTransformerForSeq2SeqLM(config)) != before == loss(first)


def test_a_classifiers_dropout_is_its_own_or_else_the_models():
    head = ut.UniversalTransformerForTokenClassification
    assert tiny.model(head, dropout=0.2).drop.p == 0.2
    model = tiny.model(head, classifier_dropout=0.5).train()
    assert not torch.equal(*(model(**tiny.inputs()).logits for _ in range(2)))
    assert torch.equal(*(model.model(**tiny.inputs())[0] for _ in range(2)))
