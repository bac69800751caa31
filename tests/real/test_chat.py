"""SmolLM2-135M-Instruct, from `convert` to a fine-tuned model that still answers."""

import json
import math
import re
import shlex
from contextlib import chdir

import pytest
import torch
from filelock import FileLock
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from tests.processes import ROOT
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


def readme(start):
    """The arguments of the command of the README's example that starts so."""
    [example] = re.findall(rf"```sh\n([^`]*{SMOL}[^`]*)```", (ROOT / "README.md").read_text())
    [line] = (line for line in example.splitlines() if line.startswith(start))
    return shlex.split(line)[1:]


@pytest.fixture(scope="session")
def tuned(converted):
    """The folder of the model after the README's `train` on CHATS. Beside it are that command's `smol` and chats."""
    assert readme("transformers-ut convert") == ["convert", SMOL, "--output", "smol"]  # which is what `converted` runs
    start = converted(SMOL)
    folder = start.with_name("tuned")
    with FileLock(f"{folder}.lock"), chdir(folder.parent):
        if not (folder / "config.json").exists():
            start.with_name("smol").symlink_to(start)
            chats = write(start.with_name("chats.jsonl"), CHATS)
            # Two chats are too few to hold one out, and their three updates too few for the default rate.
            short = ["--validation", chats, "--learning-rate", 1.5e-4, "--warmup-steps", 0]
            short += ["--lr-scheduler-type", "constant", "--save-strategy", "no", "--eval-strategy", "no"]
            assert main([*readme("transformers-ut train"), *map(str, short)]) == 0
    return folder


def by_source(question):
    """The stock model, its tokenizer, the length of its prompt, and the ids of that prompt and its greedy answer."""
    source, tokenizer = AutoModelForCausalLM.from_pretrained(SMOL), AutoTokenizer.from_pretrained(SMOL)
    asked = tokenizer.apply_chat_template(messages(question), add_generation_prompt=True, return_tensors="pt")
    made = source.generate(**asked, max_new_tokens=12, do_sample=False)
    assert made[0, -1] == tokenizer.eos_token_id
    return source, tokenizer, asked.input_ids.shape[1], made


def sources_answer(question):
    _, tokenizer, length, made = by_source(question)
    return tokenizer.decode(made[0, length:], skip_special_tokens=True)


def test_converted_it_answers_and_scores_as_its_source(converted, capsys, tmp_path):
    source, tokenizer, length, made = by_source(QUESTION)
    answer = tokenizer.decode(made[0, length:], skip_special_tokens=True)
    assert "Paris" in answer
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
