"""No setting is ignored in silence: each value changes what a model does, or it is refused or named."""

import json
import warnings
from dataclasses import fields
from functools import cache

import pytest
import torch
from transformers import AutoModel, PreTrainedConfig

import transformers_ut as ut
from tests import tiny
from tests.model.test_config_changes import LIVE, REFUSED
from tests.model.test_invariants import LLAMA3
from tests.test_format import CHECKPOINTS
from transformers_ut.configuration_universal_transformer import PARTS
from transformers_ut.inference.settings import check_parts
from transformers_ut.model.parts.registry import is_built_in

SEQ2SEQ, CAUSAL = ut.UniversalTransformerForSeq2SeqLM, ut.UniversalTransformerForCausalLM
CLASSIFIER, TAGGER = ut.UniversalTransformerForSequenceClassification, ut.UniversalTransformerForTokenClassification
MASKED, ANSWERS = ut.UniversalTransformerForMaskedLM, ut.UniversalTransformerForQuestionAnswering
SHAPE = {"vocab_size": tiny.VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
ROW = torch.tensor([0, 1, 1])
LABELS = {CLASSIFIER: {"labels": ROW}, ANSWERS: {"start_positions": ROW, "end_positions": ROW}}
# The head sets these, or Transformers' collators, pipelines and `generate` read them, as for any model.
NOT_OURS = {"format_version", "is_encoder_decoder", "is_decoder"}
NOT_OURS |= {"pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"}
VALUES = {name: value for name, value in (REFUSED | LIVE).items() if name not in NOT_OURS} | {
    "state_init": "random",
    "state_init_std": 0.3,
    "cache_steps": 1,
    "backprop_steps": 1,
    "classifier_dropout": 0.5,
    "join_pairs": True,
    "use_cache": False,
    "halting_patience": 1,
    "halting_in_training": True,
    "halting_whole_rows": True,
    "halting_neighbours": 1,
    "halting_dropout": 0.9,
    "step_loss_exponent": 3,
    "rotary_scaling": LLAMA3,
    "max_position_embeddings": 20,
    "grid_shape": [2, 7],
}
OF_HALTING = [name for name in VALUES if name.startswith(("halt", "ponder", "step_loss", "loss_at", "num_encoder"))]
OF_POSITIONS = ["sinusoid_base", "max_position_offset", "position_restart_token_id", "rotary_scaling", "grid_shape"]
OF_ATTENTION = ["num_key_value_heads", "head_size", "qk_norm", "qk_bias", "attention_dropout", "halted_keys"]
NEEDS = {"grid": {"grid_shape": [7, 2]}, "confidence": {"halting_threshold": 0.6}, "kl": {"halting_threshold": 0.97}}
NEEDS |= {"neighbours": NEEDS["grid"], "stable": NEEDS["confidence"]}
NEEDS |= {"converged": {"halting_threshold": 0.45}, "gate": {"halting_threshold": 0.9}}


def ours(field):
    return [name for name, part in PARTS[field].items() if is_built_in(part)]


WALKS = [
    *((head, {}, VALUES) for head in (SEQ2SEQ, CAUSAL, CLASSIFIER, TAGGER, MASKED, ANSWERS)),
    *((TAGGER, {"halting": rule, **NEEDS.get(rule, {})}, OF_HALTING) for rule in ours("halting")),
    *(
        (
            SEQ2SEQ,
            {"position_embedding": name, "step_embedding": "none", "dropout": 0, **NEEDS.get(name, {})},
            OF_POSITIONS,
        )
        for name in ours("position_embedding")
    ),
    (TAGGER, {"halting": "confidence", "halting_threshold": 0.6, "halting_in_training": True}, ["halting_dropout"]),
    (CLASSIFIER, {"pooling": "first", "embedding_size": 6}, ["pooler_act", "embedding_norm"]),
    (TAGGER, {"self_attention": False}, OF_ATTENTION),
    (CAUSAL, {"use_bias": False, "input_injection": True, "state_init": "random"}, ["qk_bias", "state_init_std"]),
    (CLASSIFIER, {"problem_type": "regression", "num_labels": 1}, ["label_smoothing"]),
]


def behaviour(head, settings):
    """What a user can see of a model: its weights' names, outputs, loss and gradients, and a step from its cache."""
    torch.manual_seed(0)
    model = head(ut.UniversalTransformerConfig(**SHAPE | settings))
    seen = [(name, weight.shape, weight.sum().item()) for name, weight in model.state_dict().items()]
    inputs = tiny.inputs() | LABELS.get(head, {"labels": tiny.inputs()["input_ids"] % 2})
    output = tiny.scramble(model, 0).train()(**inputs)
    seen += [output.loss.item(), [each.sum().item() for each in tiny.gradients(model, output.loss).values()]]
    with torch.no_grad():
        seen += [value.tolist() for value in model.eval()(**inputs).values()]
        ids = inputs["input_ids"][:1]
        if model.can_generate():
            name, source = ("decoder_input_ids", {"input_ids": ids}) if head is SEQ2SEQ else ("input_ids", {})
            cached = model(**source, **{name: ids}).cache
            seen.append(cached and model(**source, **{name: ids}, cache=cached).logits.tolist())
    return seen, model


@cache
def of_later_heads():
    """A checkpoint with an encoder can be opened with another head, which then reads these."""
    plain = {head: behaviour(head, {})[0] for head in (CLASSIFIER, MASKED)}
    wanted = {"pooling": CLASSIFIER, "classifier_dropout": CLASSIFIER, "tie_word_embeddings": MASKED}
    assert all(behaviour(head, {name: VALUES[name]})[0] != plain[head] for name, head in wanted.items())
    return {*wanted, "keep_pooler", "join_pairs"}  # the last two as the tests of converting and of pairs show


def test_the_walk_has_every_setting():
    own = {field.name for field in fields(ut.UniversalTransformerConfig)} - {f.name for f in fields(PreTrainedConfig)}
    of_parts = {name for field in PARTS for choice in ours(field) for name in PARTS[field][choice].settings}
    assert (own | of_parts) - NOT_OURS == VALUES.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "base", "names"), WALKS, ids=[f"{head.__name__[23:]}-{base}" for head, base, _ in WALKS]
)
def test_a_value_has_an_effect_or_else_is_refused_or_named(head, base, names):
    plain, wrong = behaviour(head, base)[0], []
    for name in (name for name in names if VALUES[name] != base.get(name)):
        with warnings.catch_warnings(record=True, action="always") as said:
            try:
                seen, model = behaviour(head, base | {name: VALUES[name]})
            except ValueError as refusal:
                assert name in str(refusal)
                continue
        named = any(f"`{name}` has no effect" in str(warning.message) for warning in said)
        for_tools = name == "max_position_embeddings" and head in (CAUSAL, SEQ2SEQ)  # such as a server
        kept = (for_tools or (head is not CAUSAL and name in of_later_heads())) and name in model.config.to_diff_dict()
        if named == (seen != plain or kept):
            wrong.append((name, "named, but has an effect" if named else "ignored"))
    assert not wrong


def test_blocks_that_no_step_reaches_are_named_and_still_saved():
    with pytest.warns(UserWarning, match="`num_blocks` has no effect above 6"):
        config = ut.UniversalTransformerConfig(num_blocks=7)
    assert config.to_diff_dict()["num_blocks"] == 7


@pytest.mark.parametrize("rule", [{"halting": "confidence", "halting_patience": 6}, {"halting": "kl"}])
def test_a_rule_that_can_never_halt_is_named_and_refused_by_the_command(rule):
    with pytest.warns(UserWarning, match="`halting` has no effect with a cap of 2: no token can halt before step"):
        config = ut.UniversalTransformerConfig(**rule, num_decoder_steps=2)
    with pytest.raises(ValueError, match="no token can halt"):
        check_parts(config, rule)


def test_only_settings_that_count_are_saved(tmp_path):
    tiny.model(CAUSAL, halting="none", position_embedding="rotary").save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert not saved.keys() & {"halting_threshold", "halting_bias", "ponder_weight", "num_encoder_steps", "halted_keys"}
    assert saved.keys() >= {"num_decoder_steps", "rotary_scaling", "sinusoid_base"}


def test_a_decoder_keeps_the_length_of_its_context(tmp_path):
    tiny.model(CAUSAL, position_embedding="rotary", max_position_embeddings=77).save_pretrained(tmp_path)
    assert CAUSAL.from_pretrained(tmp_path).config.max_position_embeddings == 77


def test_a_released_checkpoint_loses_its_idle_keys_without_a_word():
    folder = CHECKPOINTS / "format-2" / "concat"
    assert "halting_patience" in json.loads((folder / "config.json").read_text())
    with warnings.catch_warnings(action="error"):
        assert not hasattr(CAUSAL.from_pretrained(folder).config, "halting_patience")
    with pytest.warns(UserWarning, match="`halting_patience` has no effect unless `halting` is 'confidence'"):
        CAUSAL.from_pretrained(folder, halting_patience=3)


def test_a_default_suits_the_other_settings(tmp_path):
    assert [tiny.config(layers_per_step=layers).halted_keys for layers in (1, 2)] == ["projected", "last"]
    assert tiny.config(halting="confidence", halting_in_training=True).halting_dropout == 0.25
    tiny.model(halting="none", layers_per_step=2, halted_keys="projected", num_encoder_steps=12).save_pretrained(
        tmp_path
    )
    model = AutoModel.from_pretrained(tmp_path, halting="act")
    assert model.config.halted_keys == "last"
    assert model(**tiny.inputs()).encoder_ponder_steps[0].tolist() == [12] * 7  # A new unit keeps the trained depth.
