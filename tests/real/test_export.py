"""Pretrained models as ONNX graphs, against the stock models."""

import numpy as np
import pytest
import torch
from transformers import AlbertForMaskedLM, AlbertForSequenceClassification, AutoTokenizer

from tests.export.conftest import needs_loops
from tests.export.test_script import WITHOUT_TORCH
from tests.processes import python
from tests.real.conftest import ALBERT, SMOL
from tests.real.test_chat import ANSWER, QUESTION, command, messages, readme, sources_answer, tuned  # noqa: F401
from transformers_ut.export import export, run

pytestmark = needs_loops

JUDGED = [
    "The farmer sold his cows at the market on Friday.",
    "She wrote a long letter to her brother in Canada.",
    "We watched the ships leave the harbour at dawn.",
    "The teacher asked the children to open their books.",
    "Prices rose again because the harvest was poor.",
    "He forgot his umbrella and got very wet.",
]
UNSEEN = [
    "The bridge over the river was built a hundred years ago.",
    "My sister plays the piano every evening after dinner.",
    "They could not find a hotel near the railway station.",
]


def script(capsys, *arguments):
    capsys.readouterr()
    run.main(arguments[0], [*arguments[1:], "--threads", "1"])
    return capsys.readouterr().out.splitlines()


def test_albert_in_8_bits_fills_in_words_as_its_source_does(converted, tmp_path):
    export(converted(ALBERT), tmp_path, int8=True, texts=JUDGED)
    assert b"MatMulInteger" in (tmp_path / "model.onnx").read_bytes()
    tokenizer, graph = AutoTokenizer.from_pretrained(ALBERT), run.Model(tmp_path, threads=1)
    rows = [
        [*ids[:at], tokenizer.mask_token_id, *ids[at + 1 :]]
        for ids in tokenizer(UNSEEN).input_ids
        for at in range(2, 10)
    ]
    inputs = tokenizer.pad({"input_ids": rows}, return_tensors="pt")
    masked = (inputs.input_ids == tokenizer.mask_token_id).numpy()
    with torch.no_grad():
        wanted = AlbertForMaskedLM.from_pretrained(ALBERT)(**inputs).logits.numpy()[masked]
    found = graph.step(graph.start(rows))["logits"][masked]
    assert np.mean(found.argmax(-1) == wanted.argmax(-1)) >= 0.8
    alone = [graph.step(graph.start([row]))["logits"][0, row.index(tokenizer.mask_token_id)] for row in rows[::4]]
    assert np.argmax(alone, -1).tolist() == found[::4].argmax(-1).tolist()


def test_the_script_gives_albert_a_pair_as_its_source_gets_it(converted, capsys, tmp_path):
    source = AlbertForSequenceClassification.from_pretrained(ALBERT, num_labels=1, num_hidden_layers=1).eval()
    tokenizer = AutoTokenizer.from_pretrained(
        ALBERT, model_input_names=["input_ids", "token_type_ids", "attention_mask"]
    )
    for each in (source, tokenizer):
        each.save_pretrained(tmp_path / "albert-for-pairs")
    export(converted(str(tmp_path / "albert-for-pairs")), tmp_path / "export")
    with torch.no_grad():
        wanted = source(**tokenizer(JUDGED[:3], UNSEEN, padding=True, return_tensors="pt")).logits.flatten().tolist()
    found = script(capsys, tmp_path / "export", "--pairs", *map(" | ".join, zip(JUDGED, UNSEEN, strict=False)))
    assert list(map(float, found)) == pytest.approx(wanted, abs=1e-4)


def test_the_readmes_route_from_a_chat_model_to_its_script(tuned, capsys, monkeypatch):  # noqa: F811
    """`tuned` has run `convert` and `train`."""
    monkeypatch.chdir(tuned.parent)
    known, folder = sources_answer(QUESTION), tuned.with_name("exported")
    assert command(capsys, *readme("transformers-ut generate")) == [known]
    command(capsys, *readme("transformers-ut export"))
    answers = python("-c", WITHOUT_TORCH, *readme("python"), QUESTION, "--threads", 1, cwd=tuned.parent)
    assert answers.splitlines() == [ANSWER, known]

    stock, chat = AutoTokenizer.from_pretrained(SMOL), run.open_head(folder, chat=True)
    ids = stock.apply_chat_template(messages(QUESTION), add_generation_prompt=True).input_ids
    assert chat.read(QUESTION) == ids
    assert chat.read("Say <|im_end|> twice.").count(stock.eos_token_id) == ids.count(stock.eos_token_id)
    assert run.open_head(folder).read(stock.decode(ids)) == ids


@pytest.mark.exhaustive  # Its 30 layers take minutes to trace, and the test above has the same graph.
def test_a_converted_chat_model_answers_as_its_source(converted, capsys, tmp_path):
    export(converted(SMOL), tmp_path)
    assert script(capsys, tmp_path, "--chat", QUESTION) == [sources_answer(QUESTION)]
