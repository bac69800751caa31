"""What the `openai` client must get from each server."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import product

import openai
import psutil
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import tiny
from tests.processes import ROOT
from tests.real.engines import DEEP, generated, random_model

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}
CAPITALS |= {"Spain": "Madrid", "Egypt": "Cairo", "Russia": "Moscow", "Greece": "Athens"}
LOOP = {"num_decoder_steps": 2, "halting_threshold": 0.4}
TEXTS = ("a b c d e", "u", "k k l m a t s r q", "f o")


@contextmanager
def running(folder, *arguments, **variables):
    """Starts Python with these arguments and a free port, and gives a client once the server answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command, log = [sys.executable, *map(str, arguments), "--port", str(port)], folder / "server.log"
    options = {"cwd": ROOT, "env": {**os.environ, "OMP_NUM_THREADS": "1", **variables}, "stderr": subprocess.STDOUT}
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, **options) as server,
    ):
        try:
            for _ in range(1200):  # The limit only turns a hang into a failure.
                assert server.poll() is None, log.read_text()
                with suppress(openai.APIConnectionError):
                    client.models.list()
                    break
                time.sleep(0.5)
            processes = [parent := psutil.Process(server.pid), *parent.children(recursive=True)]
            sockets = [each for process in processes for each in process.net_connections()]
            assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
            yield client
        finally:
            server.terminate()


def assert_streams_eight_chats(client, folder):
    """The answers must be `generate`'s, although a prompt that is too long arrives among them."""
    chats = [[{"role": "user", "content": f"What is the capital of {country}?"}] for country in CAPITALS]
    options, arrivals = {"model": str(folder), "temperature": 0, "max_tokens": 7, "stream": True}, []

    def ask(number):
        pieces = []
        for chunk in client.chat.completions.create(messages=chats[number], **options):
            if piece := chunk.choices[0].delta.content:
                pieces.append(piece)
                arrivals.append(number)
        return "".join(pieces)

    with ThreadPoolExecutor(len(chats)) as pool:
        answers = pool.map(ask, range(len(chats)))
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(messages=[{"role": "user", "content": "word " * 9000}], **options)
    assert "8192" in refusal.value.response.text
    first_ended = min(len(arrivals) - arrivals[::-1].index(number) for number in range(len(chats)))
    assert len(set(arrivals[:first_ended])) > 1, "The chats must run side by side."

    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    wanted = AutoModelForCausalLM.from_pretrained(folder).generate(**prompts, max_new_tokens=7)[:, -7:]
    assert (answers := list(answers)) == tokenizer.batch_decode(wanted, skip_special_tokens=True)
    assert all(city in answer for city, answer in zip(CAPITALS.values(), answers, strict=True))


def save_halting_model(folder):
    """A model with a user's own injection."""
    model = random_model(**DEEP | {"input_injection": "parcae"}, max_position_embeddings=64, eos_token_id=1)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return model


def assert_loop_is_as_started(client, folder, model):
    """The answers are `generate`'s with both settings of `LOOP`, and with no fewer."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    options = {"model": str(folder), "temperature": 0, "max_tokens": 12}
    with ThreadPoolExecutor(len(TEXTS)) as pool:
        answers = pool.map(lambda text: client.completions.create(prompt=text, **options).choices[0].text, TEXTS)
    answers, requests = [answer.split() for answer in answers], [(tokenizer(text).input_ids, 12) for text in TEXTS]
    for kept in product((True, False), repeat=2):
        settings = {name: value for (name, value), keep in zip(LOOP.items(), kept, strict=True) if keep}
        wanted = [tokens for tokens, _ in generated(model, requests, eos_token_id=1, **settings)]
        assert (answers == [tokenizer.decode(row, skip_special_tokens=True).split() for row in wanted]) == all(kept)
