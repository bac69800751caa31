"""Each pipeline gives what the model gives when called directly."""

import json

import pytest
import torch
from datasets import Dataset
from transformers import pipeline, pipelines
from transformers.pipelines.pt_utils import KeyDataset

import transformers_ut as ut
from tests import tiny
from tests.tiny import close
from transformers_ut.integrations.pipeline import register_pipeline

TEXTS = ["a b c d e f", "g", "h i j k", "l m", "n o p"]
BATCHED = pytest.mark.parametrize("batch_size", [1, 3])
VARIED = {"max_new_tokens": 9, "repetition_penalty": 3.0}


def opened(task, head, folder, padding_side="right", **settings):
    """The pipeline from a saved folder, and the model and tokenizer that were saved."""
    model, tokenizer = tiny.model(head, **settings), tiny.tokenizer(padding_side=padding_side)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return pipeline(task, model=str(folder)), model, lambda text: tokenizer(text, return_tensors="pt")


@pytest.fixture
def text2text(tmp_path):
    # This end token comes at a different place in each row.
    return opened("text2text-generation", ut.UniversalTransformerForSeq2SeqLM, tmp_path, eos_token_id=[1, 11, 17])


@pytest.mark.slow
@BATCHED
@pytest.mark.parametrize("settings", [{}, {"num_beams": 3}, {"num_decoder_steps": 9, "halting_threshold": 0.6}])
def test_text2text(text2text, batch_size, settings):
    pipe, model, encode = text2text
    results = pipe(TEXTS, batch_size=batch_size, return_ponder_steps=True, **VARIED, **settings)
    assert len({len(result["generated_tokens"]) for result in results}) > 1
    for text, result in zip(TEXTS, results, strict=True):
        ids = model.generate(**encode(text), **VARIED, **settings)
        depth = {name: value for name, value in settings.items() if name != "num_beams"}
        output = model(**encode(text), decoder_input_ids=ids[:, :-1], **depth)
        assert result == {
            "generated_text": pipe.tokenizer.decode(ids[0], skip_special_tokens=True),
            "input_tokens": [*text.split(), "</s>"],
            "encoder_ponder_steps": output.encoder_ponder_steps[0].tolist(),
            "generated_tokens": pipe.tokenizer.convert_ids_to_tokens(ids[0, 1:].tolist()),
            "decoder_ponder_steps": output.decoder_ponder_steps[0].tolist(),
        }


@pytest.mark.slow
@BATCHED
def test_text2text_takes_a_text_a_list_a_data_set_or_a_stream(text2text, batch_size):
    pipe, data = text2text[0], Dataset.from_dict({"source": TEXTS})
    each = [pipe(text, **VARIED) for text in TEXTS]
    assert [list(result) for (result,) in each] == [["generated_text"]] * 5
    assert pipe(TEXTS, batch_size=batch_size, **VARIED) == [result for (result,) in each]
    for inputs in (KeyDataset(data, "source"), data["source"], iter(TEXTS)):
        assert list(pipe(inputs, batch_size=batch_size, **VARIED)) == each
    assert pipe([]) == []
    with pytest.raises(TypeError, match="one column"):
        pipe(data)
    with pytest.raises(TypeError, match="takes strings, got int"):
        pipe([3])


@pytest.mark.slow
@BATCHED
def test_text2text_returns_several_sequences(text2text, batch_size):
    pipe, model, encode = text2text
    settings = {**VARIED, "num_beams": 3, "num_return_sequences": 2, "min_new_tokens": 9}
    for text, results in zip(TEXTS, pipe(TEXTS, batch_size=batch_size, return_tensors=True, **settings), strict=True):
        ids = torch.stack([result["generated_token_ids"] for result in results])
        assert torch.equal(ids, model.generate(**encode(text), **settings)[:, 1:])


@pytest.mark.slow
def test_text2text_under_our_own_name_keeps_its_settings_and_saves(text2text, tmp_path):
    pipe = pipeline(
        "universal-transformer", model=str(tmp_path), num_decoder_steps=1, return_ponder_steps=True, **VARIED
    )
    assert pipe(TEXTS) == text2text[0](TEXTS, num_decoder_steps=1, return_ponder_steps=True, **VARIED)
    pipe.save_pretrained(tmp_path / "again")
    assert "custom_pipelines" not in json.loads((tmp_path / "again" / "config.json").read_text())
    assert pipeline("text2text-generation", model=str(tmp_path / "again"))(TEXTS, **VARIED) == text2text[0](
        TEXTS, **VARIED
    )


def test_another_packages_registration_stays(monkeypatch):
    theirs = {"impl": object}
    monkeypatch.setitem(pipelines.PIPELINE_REGISTRY.supported_tasks, "text2text-generation", theirs)
    register_pipeline()
    assert pipelines.PIPELINE_REGISTRY.supported_tasks["text2text-generation"] is theirs


@BATCHED
def test_text_generation(tmp_path, batch_size, caplog):
    pipe, model, encode = opened(
        "text-generation", ut.UniversalTransformerForCausalLM, tmp_path, "left", eos_token_id=None
    )
    settings = {"max_new_tokens": 5, "no_repeat_ngram_size": 2, "do_sample": False, "halting_threshold": 0.8}
    results = pipe(TEXTS, batch_size=batch_size, return_tensors=True, add_special_tokens=True, **settings)
    for text, (result,) in zip(TEXTS, results, strict=True):
        assert result["generated_token_ids"][-5:] == model.generate(**encode(text), **settings)[0, -5:].tolist()
    assert "not supported" not in caplog.text


@BATCHED
def test_text_classification(tmp_path, batch_size):
    pipe, model, encode = opened(
        "text-classification", ut.UniversalTransformerForSequenceClassification, tmp_path, num_labels=3
    )
    for text, result in zip(TEXTS, pipe(TEXTS, batch_size=batch_size), strict=True):
        score, label = model(**encode(text)).logits[0].softmax(-1).max(-1)
        assert result == {"label": f"LABEL_{label}", "score": pytest.approx(score.item(), abs=1e-5)}


@BATCHED
def test_token_classification(tmp_path, batch_size):
    pipe, model, encode = opened(
        "token-classification", ut.UniversalTransformerForTokenClassification, tmp_path, num_labels=3
    )
    for text, result in zip(TEXTS, pipe(TEXTS, batch_size=batch_size), strict=True):
        scores, labels = model(**encode(text)).logits[0, :-1].softmax(-1).max(-1)
        assert [token["entity"] for token in result] == [f"LABEL_{label}" for label in labels]
        close(torch.tensor([token["score"] for token in result]), scores)


@BATCHED
@pytest.mark.parametrize(
    "head",
    [ut.UniversalTransformerForSeq2SeqLM, ut.UniversalTransformerEncoderModel, ut.UniversalTransformerForCausalLM],
)
def test_feature_extraction(tmp_path, batch_size, head):
    pipe, model, encode = opened("feature-extraction", head, tmp_path)
    for text, result in zip(TEXTS, pipe(TEXTS, batch_size=batch_size, return_tensors=True), strict=True):
        expected = model.base_model(**encode(text)).last_hidden_state
        close(result[:, : expected.shape[1]], expected)
