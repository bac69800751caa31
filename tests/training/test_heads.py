"""Each head trains on its kind of data, scores it, opens in its stock pipeline, and starts from any other."""

import itertools
import math
import re

import pytest
import torch
from datasets import Dataset
from huggingface_hub import ModelCard
from transformers import AutoTokenizer, BertTokenizer, pipeline

from transformers_ut.inference.heads import HEADS
from transformers_ut.training import evaluate, generate, load_model, train
from transformers_ut.training.models import trained_model

from .conftest import pairs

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
    assert results["exact_match"] == 1 / 2
    with pytest.raises(ValueError, match="past the limit of 8,192"):
        list(generate(*loaded, ["to " * 3000]))


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("kind", ["subwords", "words"])
def test_an_entity_in_the_pipeline_spans_its_words_alone(tmp_path, kind):
    names = [["Ann", "Lee"], ["Ann", "Lee"], ["Xu", "Lee"]]  # the last is too rare for either vocabulary
    rows = Dataset.from_dict({"words": [["so", *name] for name in names], "tags": [["O", "B-PER", "I-PER"]] * 3})
    settings = {"hidden_size": 16, "max_steps": 25, "learning_rate": 0.03, "vocab_size": 6 if kind == "words" else 300}
    train(rows, tmp_path, validation=rows, tokenizer=kind, **settings)
    tagger = pipeline("token-classification", model=str(tmp_path), aggregation_strategy="first")
    for name in ("Ann Lee", "Xu Lee"):
        (entity,) = tagger(text := f"so {name}")
        assert text[entity["start"] : entity["end"]] == name
    assert tagger("so Ann Lee")[0]["word"].strip() == "Ann Lee"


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
    assert trained_model(HEADS["classifier"], [DATA["classifier"]], folder, {})[1]("A").input_ids == [2, 5, 3]


def test_learned_positions_bound_the_rows_and_the_outputs(tmp_path):
    settings = {"hidden_size": 8, "max_steps": 1, "max_position_embeddings": "6", "validation": DATA["causal"]}
    with pytest.raises(ValueError, match="no effect unless `position_embedding` is 'learned'"):
        train(DATA["classifier"], tmp_path, max_position_embeddings=6)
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
    new, tokenizer = trained_model(head, [DATA[name]], folders[start], {})
    embeddings = old.get_input_embeddings().weight
    assert type(new) is head.kind and torch.equal(new.get_input_embeddings().weight[: len(embeddings)], embeddings)
    for stack in {"encoder", "decoder"} & dict(new.model.named_children()).keys():
        source = stack if hasattr(old.model, stack) else "decoder" if stack == "encoder" else "encoder"
        ours, theirs = getattr(new.model, stack).state_dict(), getattr(old.model, source).state_dict()
        assert all(
            torch.equal(weight[: len(theirs[key])], theirs[key]) for key, weight in ours.items() if key in theirs
        )
        assert all("cross" in key or "embed_tokens" in key for key in ours.keys() - theirs.keys())
        assert getattr(new.config, f"num_{stack}_steps") == getattr(old.config, f"num_{source}_steps")
    ids = head.adapt(tokenizer, 9)("one").input_ids
    assert [at for at, token in enumerate(ids) if token == 1] == [0 if name == "causal" else len(ids) - 1]


def test_the_labels_are_named_before_training(caplog):
    with caplog.at_level("INFO", "transformers_ut"):
        HEADS["classifier"].configure([Dataset.from_dict({"label": ["pos", "neg", "Pos"]})], None)
    assert caplog.messages == ["Found 3 labels: 'Pos', 'neg', 'pos'."]


def test_a_classifier_keeps_its_output_layer_unless_the_labels_are_new(folders):
    old = load_model(folders["classifier"])[0]
    for labels, kept in ((["odd", "even"], True), (["big", "small"], False)):
        rows = Dataset.from_dict({"source": ["one", "ten"], "label": labels})
        new, _ = trained_model(HEADS["classifier"], [rows], folders["classifier"], {})
        assert torch.equal(new.classifier.weight, old.classifier.weight) is kept
        assert sorted(new.config.label2id) == sorted(labels)


def test_a_causal_model_fine_tuned_on_pairs_ends_its_texts_again(folders, tmp_path):
    train(pairs(), tmp_path, start_from=folders["causal"], max_steps=1)
    tokenizer = pipeline("text2text-generation", model=str(tmp_path)).tokenizer
    assert tokenizer.decode(tokenizer("one").input_ids) == "one</s>"


def test_a_regression_model_becomes_a_classifier_that_halts_by_confidence(folders, tmp_path):
    model, tokenizer = load_model(folders["classifier"])
    model.config.update({"id2label": {0: "score"}, "label2id": {"score": 0}, "problem_type": "regression"})
    for part in (type(model)(model.config), tokenizer):
        part.save_pretrained(tmp_path)
    new, _ = trained_model(HEADS["classifier"], [DATA["classifier"]], tmp_path, {"halting": "confidence"})
    assert (new.config.halting, new.config.id2label) == ("confidence", {0: "even", 1: "odd"})


@pytest.mark.parametrize("name", ["seq2seq", "classifier", "causal"])
def test_the_saved_model_cuts_texts_where_training_did(tmp_path, name):
    train(DATA[name], tmp_path, validation=DATA[name], hidden_size=8, max_steps=1, max_source_length=5)
    model, tokenizer = load_model(tmp_path)
    widths = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: widths.append(ids[0].numel()))
    options = {} if name == "classifier" else {"max_new_tokens": 1}
    list(generate(model, tokenizer, ["one two ten"], **options))
    pipeline(HEADS[name].pipeline, model=model, tokenizer=str(tmp_path))("one two ten", truncation=True, **options)
    assert max(widths) == 5 and widths.count(5) == 2


@pytest.mark.filterwarnings("ignore:`max_position_embeddings` has no effect")
@pytest.mark.parametrize(
    ("name", "positions", "limit"), [("classifier", 600, 512), ("classifier", 20, 20), ("tagger", 20, 20)]
)
def test_the_saved_limit_is_never_above_the_models_own(tmp_path, name, positions, limit):
    settings = {"hidden_size": 8, "max_steps": 1, "position_embedding": "learned", "max_position_embeddings": positions}
    train(DATA[name], tmp_path, validation=DATA[name], **settings)
    assert AutoTokenizer.from_pretrained(tmp_path).model_max_length == limit
