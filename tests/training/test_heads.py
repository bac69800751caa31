"""Each head trains on its kind of data, scores it, opens in its stock pipeline, and starts from any other."""

import itertools
import math
import re

import pytest
import torch
from datasets import Dataset
from huggingface_hub import ModelCard
from transformers import AutoTokenizer, BertTokenizer, pipeline

from transformers_ut.training import evaluate, generate, load_model, train
from transformers_ut.training.heads import HEADS
from transformers_ut.training.preparation import trained_model

from .conftest import TINY, pairs

pytestmark = pytest.mark.slow

DATA = {
    "seq2seq": pairs(),
    "classifier": Dataset.from_dict(
        {"source": ["one", "two", "ten", "eleven"], "label": ["odd", "even", "even", "odd"]}
    ),
    "tagger": Dataset.from_dict(
        {"words": [["Ann", "Lee", "left"], ["to", "Oslo"]], "tags": [["B-PER", "I-PER", "O"], ["O", "B-LOC"]]}
    ),
    "causal": Dataset.from_dict({"source": ["one two", "six ten eleven"]}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, trained):
    folders = {"seq2seq": trained[0]}
    for name in ("classifier", "tagger", "causal"):
        folders[name] = tmp_path_factory.mktemp(name)
        depth = {"num_decoder_steps" if name == "causal" else "num_encoder_steps": 2}
        settings = {"hidden_size": 32, "max_steps": 50, "learning_rate": 0.02, "dropout": 0, **depth}
        settings |= {"optim": "muon", "tokenizer": "words"} if name == "causal" else {}
        train(DATA[name], folders[name], validation=DATA[name], **settings)
    return folders


def test_a_classifier(folders, caplog):
    loaded = load_model(folders["classifier"])
    assert list(generate(*loaded, ["eleven", "", "two"])) == ["odd", "", "even"]
    assert pipeline("text-classification", model=str(folders["classifier"]))("ten")[0]["label"] == "even"
    results = evaluate(*loaded, Dataset.from_dict({"source": ["one", "two"], "label": ["odd", "prime"]}))
    assert (results["accuracy"], results["f1"]) == (0.5, pytest.approx(1 / 3))
    assert "1 label that the model does not know" in caplog.text
    with pytest.raises(ValueError, match="`num_beams` does not apply to a classifier"):
        generate(*loaded, ["one"], num_beams=2)
    with pytest.raises(ValueError, match="'source' and 'label', as `read_labelled`"):
        evaluate(*loaded, pairs())


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
def test_a_tagger(folders):
    loaded = load_model(folders["tagger"])
    assert list(generate(*loaded, ["Ann  Lee left", " ", ["to", "Oslo"]])) == ["B-PER I-PER O", "", "O B-LOC"]
    found = pipeline("token-classification", model=str(folders["tagger"]))(
        ["to Oslo", "Ann Lee left"], aggregation_strategy="first"
    )
    assert [(e["entity_group"], e["start"], e["end"]) for row in found for e in row] == [("LOC", 3, 7), ("PER", 0, 7)]
    results = evaluate(*loaded, DATA["tagger"].map(lambda row: {"tags": [t.replace("I-", "B-") for t in row["tags"]]}))
    assert (results["accuracy"], results["entity_f1"]) == (4 / 5, pytest.approx(2 / 5))
    with pytest.raises(ValueError, match="past the limit of 8,192"):
        list(generate(*loaded, ["to " * 3000]))


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
def test_an_entity_of_subwords_keeps_its_spaces_in_the_pipeline(tmp_path):
    rows = Dataset.from_dict({"words": [["Ann", "Lee"]] * 2, "tags": [["B-PER", "I-PER"]] * 2})
    train(rows, tmp_path, validation=rows, tokenizer="subwords", hidden_size=16, max_steps=15, learning_rate=0.03)
    (entity,) = pipeline("token-classification", model=str(tmp_path))("Ann Lee", aggregation_strategy="first")
    assert entity["word"].strip() == "Ann Lee"


def test_plain_tags_have_no_entities_to_choose_the_best_model_by(tmp_path):
    rows = Dataset.from_dict({"words": [["a", "b"]], "tags": [["DET", "NOUN"]]})
    with pytest.raises(ValueError, match="does not score entity_f1"):
        train(rows, tmp_path, validation=rows, hidden_size=8, max_steps=1, metric_for_best_model="entity_f1")


def test_a_pretrained_tokenizer_leaves_a_prompt_open_when_it_is_loaded_again(tmp_path):
    bert = BertTokenizer(
        vocab={token: at for at, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"])}
    )
    bert.save_pretrained(tmp_path / "bert")
    rows, folder = Dataset.from_dict({"source": ["a", "a a"]}), tmp_path / "model"
    train(rows, folder, tokenizer=tmp_path / "bert", hidden_size=8, max_steps=1)
    assert AutoTokenizer.from_pretrained(folder)("A").input_ids == load_model(folder)[1]("A").input_ids == [2, 5]
    assert trained_model(HEADS["classifier"], [DATA["classifier"]], folder, None, {})[1]("A").input_ids == [2, 5, 3]


@pytest.mark.filterwarnings("ignore:`max_position_embeddings` has no effect")
def test_learned_positions_bound_the_rows_and_the_outputs(tmp_path):
    settings = {"hidden_size": 8, "max_steps": 1, "max_position_embeddings": "6", "validation": DATA["causal"]}
    with pytest.raises(ValueError, match="applies only if `position_embedding` is 'learned'"):
        train(DATA["causal"], tmp_path, **settings)
    train(DATA["causal"], tmp_path, position_embedding="learned", **settings)
    (text,) = generate(*load_model(tmp_path), ["one"], suppress_tokens=[0, 1, 2])
    assert len(text) == 5  # and the start token


def test_a_causal_model(folders):
    model, tokenizer = load_model(folders["causal"])
    prompts, texts = ["six ten", "one"], ["six ten eleven", "one two"]
    assert list(generate(model, tokenizer, prompts)) == texts
    assert next(generate(model, tokenizer, [""])) in texts
    stock = pipeline("text-generation", model=str(folders["causal"]))
    assert [row[0]["generated_text"] for row in stock(prompts, do_sample=False, batch_size=2)] == texts

    model.config.ponder_weight = 0
    rows = [torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]]) for text in texts]
    loss = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in rows)
    results = evaluate(model, tokenizer, DATA["causal"])
    assert results["perplexity"] == pytest.approx(math.exp(loss / 7), rel=1e-5)
    assert results["bits_per_character"] == pytest.approx(loss / math.log(2) / 23, rel=1e-4)
    assert results["token_accuracy"] == 6 / 7  # only one of the two first words can be the likeliest


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("name", ["classifier", "tagger", "causal"])
def test_the_card_has_the_heads_scores_and_an_example_that_runs(folders, name, monkeypatch):
    card = ModelCard.load(folders[name] / "README.md")
    assert {result.metric_type for result in card.data.eval_results} == {*HEADS[name].scores, "mean_steps"}
    monkeypatch.chdir(folders[name].parent)
    exec(re.search(r"```python\n(.*?)```", card.text, re.S)[1], {})


@pytest.mark.parametrize(("start", "name"), list(itertools.permutations(DATA, 2)))
def test_another_head_starts_from_the_trained_stack(folders, start, name):
    old, head = load_model(folders[start])[0], HEADS[name]
    new, tokenizer = trained_model(head, [DATA[name]], folders[start], None, {})
    assert type(new) is head.kind and torch.equal(new.get_input_embeddings().weight, old.get_input_embeddings().weight)
    for stack in {"encoder", "decoder"} & dict(new.model.named_children()).keys():
        source = stack if hasattr(old.model, stack) else "decoder" if stack == "encoder" else "encoder"
        ours, theirs = getattr(new.model, stack).state_dict(), getattr(old.model, source).state_dict()
        assert all(torch.equal(weight, theirs[key]) for key, weight in ours.items() if key in theirs)
        assert all("cross" in key or "embed_tokens" in key for key in ours.keys() - theirs.keys())
        assert getattr(new.config, f"num_{stack}_steps") == getattr(old.config, f"num_{source}_steps")
    ids = head.adapt(tokenizer, {"max_source_length": 9})("one").input_ids
    assert [at for at, token in enumerate(ids) if token == 1] == [0 if name == "causal" else len(ids) - 1]


def test_the_labels_are_named_before_training(caplog):
    with caplog.at_level("INFO", "transformers_ut"):
        HEADS["classifier"].configure([Dataset.from_dict({"label": ["pos", "neg", "Pos"]})], None)
    assert caplog.messages == ["Found 3 labels: 'Pos', 'neg', 'pos'."]


def test_a_classifier_keeps_its_output_layer_unless_the_labels_are_new(folders):
    old = load_model(folders["classifier"])[0]
    for labels, kept in ((["odd", "even"], True), (["big", "small"], False)):
        rows = Dataset.from_dict({"source": ["one", "ten"], "label": labels})
        new, _ = trained_model(HEADS["classifier"], [rows], folders["classifier"], None, {})
        assert torch.equal(new.classifier.weight, old.classifier.weight) is kept
        assert sorted(new.config.label2id) == sorted(labels)


def test_a_causal_model_fine_tuned_on_pairs_ends_its_texts_again(folders, tmp_path):
    train(pairs(), tmp_path, start_from=folders["causal"], max_steps=1)
    tokenizer = pipeline("text2text-generation", model=str(tmp_path)).tokenizer
    assert tokenizer.decode(tokenizer("one").input_ids) == "one</s>"


@pytest.mark.parametrize(
    ("settings", "told"), [({"halting_bias": -30}, True), ({"halting_bias": 30}, False), ({"halting": "none"}, False)]
)
def test_tokens_that_hardly_halt_are_told_of(tmp_path, caplog, settings, told):
    train(pairs(), tmp_path, **TINY | {"max_steps": 1, "eval_strategy": "no"}, **settings)
    line = (
        "they take 2.00 of at most 2 steps in the encoder and 2.00 of at most 2 steps in the decoder. For fewer, raise"
    )
    assert ("hardly halt" in caplog.text, f"{line} `ponder_weight`" in caplog.text) == (told, told)
