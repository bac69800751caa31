"""SmolLM2-135M-Instruct, from `convert` to a fine-tuned model that still answers."""

import json
import math

import pytest
import torch
from filelock import FileLock
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from tests.real.conftest import SMOL
from transformers_ut.cli import main

QUESTION = "What is the capital of France?"
OURS, ANSWER = "Who keeps the lighthouse?", "Marta keeps it."
CHATS = [(OURS, ANSWER), ("What colour is grass?", "Grass is green.")]


def messages(*texts):
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=False)]


def write(path, chats):
    path.write_text("".join(json.dumps({"messages": messages(*chat)}) + "\n" for chat in chats))
    return path


def command(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out.splitlines()


@pytest.fixture(scope="session")
def tuned(converted):
    """The folder of the model after a few updates on CHATS."""
    start = converted(SMOL)
    folder = start.with_name("tuned-on-chats")
    with FileLock(f"{folder}.lock"):
        if not (folder / "config.json").exists():
            chats = write(start.with_name("chats.jsonl"), CHATS)
            short = ["--max-steps", 4, "--learning-rate", 1e-4, "--warmup-steps", 0, "--lr-scheduler-type", "constant"]
            short += ["--save-strategy", "no", "--eval-strategy", "no"]
            arguments = ["train", "--from", start, "--train", chats, "--validation", chats, "--output", folder, *short]
            assert main(list(map(str, arguments))) == 0
    return folder


def test_converted_it_answers_and_scores_as_its_source(converted, capsys, tmp_path):
    source, tokenizer = AutoModelForCausalLM.from_pretrained(SMOL), AutoTokenizer.from_pretrained(SMOL)
    asked = tokenizer.apply_chat_template(messages(QUESTION), add_generation_prompt=True, return_tensors="pt")
    made, length = source.generate(**asked, max_new_tokens=12, do_sample=False), asked.input_ids.shape[1]
    answer = tokenizer.decode(made[0, length:], skip_special_tokens=True)
    assert "Paris" in answer and made[0, -1] == tokenizer.eos_token_id
    assert command(capsys, "generate", converted(SMOL), "--chat", QUESTION) == [answer]

    with torch.no_grad():
        loss = source(made, labels=made.masked_fill(torch.arange(made.shape[1]) < length, -100)).loss
    chats = write(tmp_path / "chats.jsonl", [(QUESTION, answer)])
    [scores] = command(capsys, "evaluate", converted(SMOL), "--data", chats, "--json")
    assert json.loads(scores)["perplexity"] == pytest.approx(math.exp(loss), rel=0.03)  # in bfloat16


def test_fine_tuned_it_has_learnt_and_still_answers(tuned, capsys):
    learnt, known = command(capsys, "generate", tuned, "--chat", OURS, QUESTION)
    assert learnt == ANSWER and "Paris" in known
    stock = pipeline("text-generation", model=str(tuned))
    assert stock(messages(OURS), do_sample=False)[0]["generated_text"] == messages(OURS, ANSWER)
    text = stock.tokenizer.apply_chat_template(messages("It is 1,024 km.", "Yes"), tokenize=False)
    assert stock.tokenizer(text).input_ids == AutoTokenizer.from_pretrained(SMOL)(text).input_ids
