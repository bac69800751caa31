"""A conversion gives sentence-transformers the source's embeddings and scores."""

import json

import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from torch import nn

from tests.convert.sources import edit_config, refused, save
from tests.tiny import close
from transformers_ut.convert import convert

TEXTS = ["a b c", "d", "e f g h i j k l m"]


def test_pooling_a_dense_layer_the_prompt_and_the_limit_are_kept(tmp_path):
    save(tmp_path / "bare", "DistilBertModel")
    modules = [Transformer(str(tmp_path / "bare"), max_seq_length=6), Pooling(16, "cls"), Dense(16, 5), Normalize()]
    source = SentenceTransformer(modules=modules, prompts={"query": "u "}, default_prompt_name="query", device="cpu")
    source.save(str(tmp_path / "source"), create_model_card=False)
    convert(tmp_path / "source", tmp_path / "out")
    close(SentenceTransformer(str(tmp_path / "out"), device="cpu").encode(TEXTS), source.encode(TEXTS))


@pytest.mark.parametrize("saved_by", ["sbert_ce_default_activation_function", "sentence_transformers", "modules"])
def test_a_reranker_keeps_its_activation(saved_by, tmp_path):
    save(source := tmp_path / "source", "BertForSequenceClassification", num_labels=1)
    if saved_by == "modules":
        CrossEncoder(str(source), activation_fn=nn.Tanh()).save(str(source), create_model_card=False)
    else:
        name = "torch.nn.modules.activation.Tanh"
        edit_config(source, **{saved_by: {"activation_fn": name} if saved_by == "sentence_transformers" else name})
    convert(source, tmp_path / "out")
    ours, theirs = (CrossEncoder(str(folder), device="cpu") for folder in (tmp_path / "out", source))
    assert isinstance(ours.activation_fn, nn.Tanh)
    pairs = [("a b", text) for text in TEXTS]
    close(ours.predict(pairs), theirs.predict(pairs))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ({"type": "custom.Pooling", "path": "1_Pooling"}, "names custom.Pooling, which is code of its own"),
        ({"type": "sentence_transformers.models.Pooling", "path": "../beside"}, "puts a module in '../beside'"),
        ({"path": "1_Pooling"}, "has a damaged modules.json"),
    ],
)
def test_a_module_that_cannot_be_copied_is_refused(module, message, tmp_path):
    save(source := tmp_path / "source", "BertModel")
    first = {"type": "sentence_transformers.models.Transformer", "path": ""}
    (source / "modules.json").write_text(json.dumps([first, module]))
    refused(source, message)
