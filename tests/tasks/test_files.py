"""The tasks that read files: what they make of them, and how they score."""

import math

import pytest
import torch
from datasets import Dataset

from tests import tiny
from tests.tasks.conftest import write
from transformers_ut.data import DataError
from transformers_ut.inference.heads.base import Output
from transformers_ut.tasks import agreement
from transformers_ut.tasks.agreement import Agreement
from transformers_ut.tasks.babi import Babi
from transformers_ut.tasks.lambada import Lambada
from transformers_ut.tasks.translation import Translation


def loaded(kind, part, data, **options):
    task = kind(part, str(data), **options)
    model = tiny.model(kind.head.kind, **task.load(0, 0))
    return task, model


def test_a_question_sees_the_facts_before_it_newest_first(tmp_path):
    lines = ["1 Mary went home.", "2 Where is Mary? \thome\t1", "3 John left.", "4 Mary left.", "5 Who left?\tj,m\t3 4"]
    for split in ("train", "test"):
        write(tmp_path / "en" / f"qa8_lists_{split}.txt", [*lines, "1 Fred ran.", "2 Who ran?\tfred\t1"])
    task, model = loaded(Babi, "qa8", tmp_path)
    assert [(row["lines"], row["answer"], row["supporting"]) for row in task.training] == [
        (["where is mary", "mary went home"], "home", [1]),
        (["who left", "mary left", "john left", "mary went home"], "j,m", [1, 2]),
    ]
    assert task.validation[0]["lines"] == ["who ran", "fred ran"]
    assert task.validate(model) == 0  # Training never gave this answer.


@pytest.mark.parametrize(("part", "questions"), [("qa1", 60), ("qa1-1k", 20), ("qa3", 20), ("joint", 19 * 60 + 20)])
def test_babi_takes_the_large_file_where_there_is_one_and_holds_out_a_tenth(data, part, questions):
    task, _ = loaded(Babi, part, data)
    assert (len(task.training), len(task.validation)) == (questions * 0.9, questions * 0.1)


def test_a_facts_vector_depends_on_word_order_and_not_on_other_rows(data):
    task, model = loaded(Babi, "qa1", data)
    lines = (["where is mary", "mary john"], ["where is mary", "john mary"], ["john went to the garden"] * 4)
    rows = [{"lines": each, "answer": "garden"} for each in lines]
    logits = model(**task.embed(model, task.collate(rows))).logits
    assert (logits[0] - logits[1]).abs().max() > 1e-2
    tiny.close(logits[:1], model(**task.embed(model, task.collate(rows[:1]))).logits)


def test_babi_reads_the_question_and_only_the_latest_facts(data):
    task, _ = loaded(Babi, "qa1", data, facts=2)
    lines = ["where is mary", "mary went to the garden", "john went to the office", "mary went to the kitchen"]
    whole, cut = (task.collate([{"lines": each, "answer": "garden"}]) for each in (lines, lines[:3]))
    assert whole["input_ids"].shape == (1, 3, 5) and torch.equal(whole["input_ids"], cut["input_ids"])


def test_agreement_tests_only_on_rows_that_training_lacks(data):
    task, model = loaded(Agreement, "agreement", data)
    assert (len(task.training), len(task.validation)) == (37, 4)
    details = task.test(model)["by_attractors"]
    assert [(row["attractors"], row["rows"], row["test_majority"]) for row in details] == [(1, 3, 2 / 3), (2, 1, 1)]


def test_balanced_accuracy_gives_a_constant_answer_one_half():
    rows = [{"label": label} for label in (1, 1, 1, 0)]
    assert agreement.scores([Output("plural", {})] * 4, rows) == {"accuracy": 0.75, "balanced_accuracy": 0.5}


@torch.no_grad()
def test_lambada_scores_the_whole_last_word_and_its_end(data):
    task, model = loaded(Lambada, "lambada", data, vocab_size=400, context=16)
    tokenizer, surprise = task.tokenizer, 0
    starts = [at for token, at in tokenizer.get_vocab().items() if token.startswith(" ")]
    for before, word in (("she opened the", "door"), ("and she saw the", "doorknob")):
        ids, whole = (tokenizer(text, add_special_tokens=False).input_ids for text in (before, f"{before} {word}"))
        for at in range(len(ids), len(whole) + 1):
            chances = model(torch.tensor([whole[:at]])).logits[0, -1].softmax(-1)
            surprise -= math.log(chances[whole[at] if at < len(whole) else starts].sum())
    assert len(whole) > len(ids) + 1
    assert task.test(model)["test_perplexity"] == pytest.approx(math.exp(surprise / 2), rel=1e-3)


def as_on_the_hub(folder, subsets):
    """A folder laid out like a data set's repository, with the same rows in every split."""
    configs = []
    for name, rows in subsets.items():
        for split in ("train", "validation", "test"):
            Dataset.from_list(rows).to_parquet(folder / name / f"{split}.parquet")
        configs += [f"- config_name: {name}", f"  data_dir: {name}"]
    write(folder / "README.md", ["---", "configs:", *configs, "---"])
    return folder


@pytest.mark.slow
def test_data_sets_in_the_hubs_layouts(tmp_path):
    story = {"text": ["Mary went home.", "Where is Mary?"], "answer": ["", "home"], "supporting_ids": [[], ["1"]]}
    task, _ = loaded(Babi, "qa1", as_on_the_hub(tmp_path / "babi", {"en-10k-qa1": [{"story": story}] * 2}))
    assert task.training == [
        {"task": 1, "lines": ["where is mary", "mary went home"], "answer": "home", "supporting": [1]}
    ]

    novels = as_on_the_hub(tmp_path / "lambada", {"default": [{"text": "she opened the door " * 9}]})
    task, model = loaded(Lambada, "lambada", novels, context=8)
    assert list(task.test(model)) == ["test_perplexity", "test_accuracy", "mean_steps"]

    pair = {"de": "Hund", "en": "dog"}
    for name, row in (("flat", pair), ("nested", {"translation": pair})):
        task, _ = loaded(Translation, "translation", as_on_the_hub(tmp_path / name, {"de-en": [row]}), subset="de-en")
        assert task.training[:] == {"source": ["dog"], "target": ["Hund"]}


@pytest.mark.parametrize(
    ("kind", "name", "content", "cause"),
    [
        (Babi, "other.txt", "x", r"holds no en/qa1_\*_train.txt"),
        (Babi, "en/qa1_a_train.txt", "Mary went home.", "not in bAbI's format"),
        (Babi, "en/qa1_a_train.txt", "", "is empty"),
        (Babi, "en/qa1_a_train.txt", "1 Mary went home.", "too few questions"),
        (Agreement, "other.txt", "x", "holds no numpred.val"),
        (Agreement, "numpred.val", "NN\tthe key", "does not start with VBZ or VBP"),
        (Lambada, "other.txt", "x", "holds no train-novels"),
        (Translation, "other.txt", "x", "holds no train.en"),
    ],
)
def test_wrong_files_are_named(kind, name, content, cause, tmp_path):
    write(tmp_path / name, [content])
    write(tmp_path / "en" / "qa1_a_test.txt", ["1 Mary went home.", "2 Where is Mary?\thome\t1"])
    with pytest.raises(DataError, match=cause):
        loaded(kind, kind.parts[0], tmp_path)


def test_translation_decodes_once_for_its_scores_steps_and_speed(data):
    task, model = loaded(Translation, "translation", data, max_length=3, num_beams=1)
    model.config.num_decoder_steps, rows, generate = 1, [], model.generate
    model.generate = lambda **inputs: rows.append(len(inputs["input_ids"])) or generate(**inputs)
    scores = task.test(model)
    assert sum(rows) == len(task.tests["test"]) * (1 + len(scores["by_threshold"]))
    assert scores["sentences_a_second"] > 0 and scores["mean_steps"] >= 1


def test_translation_joins_pieces_into_the_words_whose_steps_it_draws(data, monkeypatch):
    task, model = loaded(Translation, "translation", data)
    made = {"generated_tokens": ["Ein", " Hu", "nd", ".", "</s>"], "decoder_ponder_steps": [1, 4, 1, 2, 1]}
    rare = {"generated_tokens": ["Katze"], "decoder_ponder_steps": [4]}
    monkeypatch.setattr(task.head, "generator", lambda *_, **options: [made] * 10 + [rare] * 9)
    assert task._steps_by_word(model) == [("Ein", 1), ("Hund", 2.5)]
