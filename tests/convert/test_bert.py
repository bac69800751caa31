"""BERT, RoBERTa and DistilBERT. What their converter shares with ALBERT's is tested in `test_albert.py`."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

from tests import tiny
from tests.convert.sources import edit_config, edit_tensors, refused, save
from tests.tiny import close
from transformers_ut.convert import convert, from_albert, from_bert

FAMILIES = ["Bert", "DistilBert", "Roberta", "XLMRoberta"]
LABELS = {"id2label": {0: "O", 1: "B-é", 2: "I-é"}}
HEADS = {
    "Model": ["last_hidden_state"],
    "ForMaskedLM": ["logits"],
    "ForSequenceClassification": ["logits"],
    "ForTokenClassification": ["logits"],
    "ForQuestionAnswering": ["start_logits", "end_logits"],
}


def pairs(config, side="right"):
    """The longest row takes every position that the model has."""
    ids, mask = tiny.pad(tiny.rows(20, 3, 9), config.pad_token_id, side)
    second = (torch.arange(20) >= torch.tensor([[7], [2], [4]])) * mask
    return {"input_ids": ids, "attention_mask": mask} | (
        {"token_type_ids": second} if config.model_type == "bert" else {}
    )


def check(model, source, field="logits", theirs=None, side="right"):
    batch = pairs(source.config, side)
    found, wanted = model(**batch)[field], source(**batch)[theirs or field]
    real = batch["attention_mask"].bool() if found.shape[1] == 20 else slice(None)
    close(found[real], wanted[real])


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_head_gives_the_sources_outputs(family, head, tmp_path):
    source = save(tmp_path / "source", family + head, **LABELS if "Classification" in head else {})
    convert(tmp_path / "source", tmp_path / "out")
    model = getattr(transformers, f"AutoModel{head.removeprefix('Model')}").from_pretrained(tmp_path / "out")
    for field in HEADS[head]:
        check(model, source, field)
    assert model.config.id2label == source.config.id2label


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Bert", {"hidden_act": "relu", "layer_norm_eps": 0.1, "tie_word_embeddings": False}),
        ("Bert", {"hidden_act": "gelu_new", "num_hidden_layers": 1}),
        ("Roberta", {"layer_norm_eps": 0.1, "pad_token_id": 0, "tie_word_embeddings": False}),
        ("DistilBert", {"activation": "relu", "sinusoidal_pos_embds": True, "tie_word_embeddings": False}),
    ],
)
def test_settings_are_followed(family, settings, tmp_path):
    source = save(tmp_path, f"{family}ForMaskedLM", **settings)
    check(from_bert(tmp_path), source)


def test_roberta_may_be_padded_on_the_left(tmp_path):
    source = save(tmp_path, "RobertaForMaskedLM")
    check(from_bert(tmp_path), source, side="left")


@pytest.mark.parametrize("names", [["BertForPreTraining"], ["BertForMaskedLM"], None])
def test_files_like_the_first_berts(names, tmp_path):
    source = save(tmp_path, "BertForPreTraining")
    changes = {"bert.embeddings.position_ids": torch.arange(20)[None]}
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        old = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        changes |= {name: None} | {old: tensor}
    edit_tensors(tmp_path, changes)
    edit_config(tmp_path, architectures=names)
    check(from_bert(tmp_path), source, theirs="prediction_logits")


def test_a_config_that_names_no_architecture_needs_no_head(tmp_path):
    source = save(tmp_path, "BertModel")
    edit_config(tmp_path, without=["architectures"])
    check(from_bert(tmp_path), source, "last_hidden_state")


def test_a_roberta_classifier_does_not_use_the_pooler_of_its_body(tmp_path):
    source = save(tmp_path, "RobertaForSequenceClassification")
    edit_tensors(tmp_path, {"roberta.pooler.dense.weight": torch.eye(16), "roberta.pooler.dense.bias": torch.ones(16)})
    check(from_bert(tmp_path), source)


@pytest.mark.parametrize("architecture", ["BertModel", "BertForPreTraining"])
def test_a_pretrained_pooler_is_kept_for_a_classifier(architecture, tmp_path):
    save(tmp_path / "source", architecture)
    convert(tmp_path / "source", tmp_path / "out")
    stock, model = (AutoModelForSequenceClassification.from_pretrained(tmp_path / name) for name in ("source", "out"))
    model.classifier.load_state_dict(stock.classifier.state_dict())
    check(model, stock)


def test_of_two_output_biases_it_takes_the_one_that_transformers_does(tmp_path):
    save(tmp_path, "RobertaForMaskedLM")
    edit_tensors(tmp_path, {"lm_head.bias": torch.randn(24), "lm_head.decoder.bias": torch.randn(24)})
    check(from_bert(tmp_path), AutoModelForMaskedLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(("head", "rate"), [("Sequence", 0.4), ("Token", 0.2)])
def test_each_head_of_distilbert_has_its_own_dropout(head, rate, tmp_path):
    save(tmp_path, f"DistilBertFor{head}Classification", dropout=0.2, seq_classif_dropout=0.4)
    config = from_bert(tmp_path).config
    assert (config.classifier_dropout or config.dropout) == rate


@pytest.mark.parametrize("halting", ["act", "confidence"])
def test_a_halting_rule_starts_at_full_depth(halting, tmp_path):
    batch = pairs((source := save(tmp_path, "BertForMaskedLM")).config)
    output, real = from_bert(tmp_path, halting=halting)(**batch), batch["attention_mask"].bool()
    assert torch.equal(output.ponder_steps, 3 * batch["attention_mask"])
    assert (output.logits - source(**batch).logits)[real].norm() < 0.05 * output.logits[real].norm()


@pytest.mark.parametrize(
    ("halting", "claims"), [("none", "runs all 3. It computes what"), ("act", "runs at most 3. It needs fine-tuning")]
)
def test_the_card_does_not_say_that_a_block_repeats(halting, claims, tmp_path):
    save(tmp_path / "source", "BertModel")
    convert(tmp_path / "source", tmp_path / "out", halting=halting)
    assert (
        f"Each of its 3 steps has a layer of its own, and a token {claims}" in (tmp_path / "out/README.md").read_text()
    )


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("BertModel", {"is_decoder": True}, "sets 'is_decoder' to True"),
        ("BertModel", {"position_embedding_type": "relative_key"}, "sets 'position_embedding_type' to 'relative_key'"),
        ("BertModel", {"architectures": ["BertForMultipleChoice"]}, "the architecture BertForMultipleChoice"),
        ("BertModel", {"num_hidden_layers": 2}, "no place: encoder.layer.2."),
        ("BertForTokenClassification", {"architectures": ["BertModel"]}, "no place: classifier.bias"),
        ("RobertaForMaskedLM", {"hidden_act": "relu"}, "sets 'hidden_act' to 'relu'"),
        ("RobertaModel", {"pad_token_id": None}, "has no 'pad_token_id'"),
    ],
)
def test_what_cannot_convert_is_refused_by_name(architecture, changes, message, tmp_path):
    save(source := tmp_path / "source", architecture)
    edit_config(source, **changes)
    refused(source, message)


def test_from_albert_takes_no_bert(tmp_path):
    save(tmp_path, "BertModel")
    with pytest.raises(ValueError, match="its model_type is 'bert'"):
        from_albert(tmp_path)
