import tempfile

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification, pipeline

from tests import tiny
from tests.convert.sources import edit_config, edit_tensors, refused, save
from tests.tiny import close
from transformers_ut.convert import convert, from_albert

LABELS = {"id2label": {0: "O", 1: "B-é", 2: "I-é"}}


def pairs():
    inputs = tiny.inputs((20, 3, 9))
    return {**inputs, "token_type_ids": (torch.arange(20) >= torch.tensor([[7], [2], [4]])) * inputs["attention_mask"]}


def check(model, albert, field="logits"):
    batch = pairs()
    ours, theirs = model(**batch)[field], albert(**batch)[field]
    real = batch["attention_mask"].bool() if ours.shape[1] == 20 else slice(None)
    close(ours[real], theirs[real])


@pytest.fixture
def source(tmp_path):
    save(tmp_path / "albert", "AlbertForMaskedLM")
    return tmp_path / "albert"


@settings(max_examples=10)
@given(
    hidden_act=st.sampled_from(["gelu_new", "gelu", "relu"]),
    embedding_size=st.sampled_from([6, 16]),
    inner_group_num=st.integers(1, 2),
    num_hidden_layers=st.integers(1, 4),
    layer_norm_eps=st.sampled_from([1e-12, 0.1]),
    tie_word_embeddings=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_it_is_albert(**drawn):
    with tempfile.TemporaryDirectory() as folder:
        albert, model = save(folder, "AlbertForMaskedLM", **drawn), from_albert(folder)
    check(model, albert)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == drawn["tie_word_embeddings"]


@pytest.mark.parametrize(
    ("head", "options", "labels"),
    [
        ("SequenceClassification", LABELS, torch.tensor([2, 0, 1])),
        ("SequenceClassification", {"num_labels": 1}, torch.tensor([0.5, 2.0, -1.0])),
        ("SequenceClassification", {**LABELS, "problem_type": "multi_label_classification"}, torch.eye(3)),
        ("TokenClassification", LABELS, (pairs()["input_ids"] % 3).where(pairs()["attention_mask"] == 1, -100)),
        ("QuestionAnswering", {}, None),
    ],
)
def test_a_fine_tuned_model_keeps_its_head_and_labels(head, options, labels, tmp_path):
    albert = save(tmp_path / "albert", f"AlbertFor{head}", **options)
    convert(tmp_path / "albert", tmp_path / "out")
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(tmp_path / "out")
    for field in ("start_logits", "end_logits") if labels is None else ("logits",):
        check(model, albert, field)
    assert model.config.id2label == albert.config.id2label
    assert [model.config.label2id[name] for name in albert.config.id2label.values()] == list(albert.config.id2label)
    if labels is not None:
        close(model(**pairs(), labels=labels).loss, albert(**pairs(), labels=labels).loss)


@pytest.mark.parametrize(
    ("architecture", "auto", "theirs", "ours"),
    [
        ("AlbertModel", AutoModel, "last_hidden_state", "last_hidden_state"),
        ("AlbertForPreTraining", AutoModelForMaskedLM, "prediction_logits", "logits"),
    ],
)
def test_a_pretrained_model_keeps_its_pooler_for_a_classifier(architecture, auto, theirs, ours, tmp_path):
    albert, real = save(tmp_path / "albert", architecture), pairs()["attention_mask"].bool()
    convert(tmp_path / "albert", tmp_path / "out")
    model = auto.from_pretrained(tmp_path / "out")
    close(model(**pairs())[ours][real], albert(**pairs())[theirs][real])
    auto.from_pretrained(tmp_path / "out").save_pretrained(tmp_path / "again")
    stock, model = (AutoModelForSequenceClassification.from_pretrained(tmp_path / name) for name in ("albert", "again"))
    model.classifier.load_state_dict(stock.classifier.state_dict())
    check(model, stock)


@pytest.mark.parametrize(
    "head", ["Model", "ForPreTraining", "ForMaskedLM", "ForTokenClassification", "ForQuestionAnswering"]
)
def test_a_lora_classifier_is_the_same_when_reloaded(head, tmp_path):
    save(tmp_path / "albert", f"Albert{head}")
    convert(tmp_path / "albert", tmp_path / "out")
    first, second = (AutoModelForSequenceClassification.from_pretrained(tmp_path / "out") for _ in range(2))
    model = get_peft_model(first, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path / "adapter")
    check(PeftModel.from_pretrained(second, tmp_path / "adapter"), model)


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification"])
@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_the_classifier_has_its_own_dropout(head, rate, tmp_path):
    save(tmp_path, f"AlbertFor{head}", classifier_dropout_prob=rate, hidden_dropout_prob=0.5 - rate)
    model, seen = from_albert(tmp_path).train(), []
    model.model.eval()
    model.classifier.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(**tiny.inputs((5,) * 40))
    assert (seen[0] == 0).float().mean() == pytest.approx(rate, abs=0.08)


def test_files_like_the_published_ones_give_what_transformers_makes_of_them(source):
    extras = {"predictions.bias": torch.randn(24), "predictions.decoder.bias": torch.zeros(24)}
    edit_tensors(source, extras | {"albert.embeddings.position_ids": torch.arange(20)[None]})
    check(from_albert(source), AutoModelForMaskedLM.from_pretrained(source))


def test_fill_mask(source, tmp_path):
    tiny.tokenizer(mask_token="u").save_pretrained(source)
    convert(source, tmp_path / "out")
    ours, theirs = (pipeline("fill-mask", model=str(folder))("a b u c") for folder in (tmp_path / "out", source))
    assert ours == [{**each, "score": pytest.approx(each["score"], abs=1e-5)} for each in theirs]


@pytest.mark.parametrize("halting", ["act", "confidence"])
def test_a_halting_rule_starts_at_full_depth(halting, source):
    output, fixed = from_albert(source, halting=halting)(**pairs()), from_albert(source)(**pairs())
    assert torch.equal(output.ponder_steps, 3 * pairs()["attention_mask"])
    assert (output.logits - fixed.logits).norm() < 0.05 * fixed.logits.norm()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"num_hidden_groups": 3}, {}, "sets 'num_hidden_groups' to 3"),
        ({"position_embedding_type": "relative_key"}, {}, "sets 'position_embedding_type' to 'relative_key'"),
        ({"architectures": ["AlbertForMultipleChoice"]}, {}, "the architecture AlbertForMultipleChoice"),
        ({"architectures": ["AlbertForTokenClassification"]}, {}, "lacks the tensor classifier.weight"),
        ({"architectures": ["AlbertModel"]}, {"halting": "confidence"}, "has no head"),
        ({"embedding_size": 8}, {}, "word_embeddings.weight has the shape (24, 6)"),
        ({}, {"halting": "basic"}, "`halting` must be one of"),
        ({}, {"layers_per_step": 1}, "`layers_per_step` applies to Llama, T5"),
        ({}, {"haltng": "act"}, "`haltng` applies to no family"),
    ],
)
def test_what_cannot_convert_is_refused_by_name(changes, options, message, source):
    edit_config(source, **changes)
    refused(source, message, **options)
