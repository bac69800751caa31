"""t5-small, from `convert` to a fine-tuned translator, beside the stock model."""

import json

import pytest
import sacrebleu
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, pipeline

from tests.real.conftest import T5
from tests.real.test_chat import command

PREFIX = "translate English to German: "
PAIRS = {
    "The house is old.": "Das Haus ist alt.",
    "We will travel to Berlin by train tomorrow.": "Wir fahren morgen mit dem Zug nach Berlin.",
    "My sister reads a book every week.": "Meine Schwester liest jede Woche ein Buch.",
}
SOURCES = [PREFIX + source for source in PAIRS]


@pytest.fixture
def data(tmp_path):
    rows = [{"source": source, "target": target} for source, target in zip(SOURCES, PAIRS.values(), strict=True)]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    return tmp_path / "pairs.json"


def test_converted_it_writes_and_scores_as_its_source(converted, data, capsys):
    source, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(T5), AutoTokenizer.from_pretrained(T5)
    texts = [*SOURCES, "The <extra_id_0> walks in <extra_id_1> park."]
    made = source.generate(**tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=20)
    wanted = tokenizer.batch_decode(made, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert wanted[0] == "Das Haus ist alt."
    assert command(capsys, "generate", converted(T5), *texts, "--max-new-tokens", 20) == wanted
    [scores] = command(capsys, "evaluate", converted(T5), "--data", data, "--json")
    assert json.loads(scores)["chrf"] == pytest.approx(sacrebleu.corpus_chrf(wanted[:3], [[*PAIRS.values()]]).score)
    assert json.loads(scores)["exact_match"] < 1


def test_fine_tuned_it_has_learnt_the_pairs(converted, data, capsys, tmp_path):
    short = ["--max-steps", 4, "--learning-rate", 1e-3, "--save-strategy", "no", "--eval-strategy", "no"]
    output = tmp_path / "tuned"
    command(capsys, "train", "--from", converted(T5), "--train", data, "--validation", data, "--output", output, *short)
    made = pipeline("text2text-generation", model=str(output))([*SOURCES, PREFIX + "Thank you."])
    *learnt, other = (row["generated_text"] for row in made)
    assert learnt == list(PAIRS.values()) and "dank" in other.lower()
