"""Two nodes that share no folder, as two processes on loopback with the variables that torchrun would set."""

import json
import shutil
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.processes import LOOPBACK, ROOT, python
from tests.training.test_corpus import texts_in, write_corpus
from tests.training.test_trainer import weights
from transformers_ut.training import load_model

pytestmark = pytest.mark.slow


def launch(phase, nodes, statuses):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "GLOO_SOCKET_IFNAME": LOOPBACK}
    meeting |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0}

    def node(rank):
        return python(ROOT / "tests/cli/node.py", phase, cwd=nodes[rank], status=statuses[rank], RANK=rank, **meeting)

    with ThreadPoolExecutor() as pool:
        list(pool.map(node, range(2)))


def batches(node, run):
    return [json.loads(line) for line in (node / f"{run}.jsonl").read_text().splitlines()]


def test_two_nodes_share_the_rows_and_resume_after_one_is_killed(tmp_path):
    nodes = tmp_path / "a", tmp_path / "b"
    for node in nodes:
        node.mkdir()
        corpus = write_corpus(node)
    (nodes[1] / "taken").mkdir()
    (nodes[1] / "taken/notes.txt").touch()
    launch("first", nodes, (1, -signal.SIGKILL))
    shutil.rmtree(nodes[1] / "packed/checkpoints/checkpoint-4")  # as if it had died before it could save that
    launch("again", nodes[::-1], (0, 0))  # A restart may number the nodes anew.

    for node in nodes:
        for job, repeated in (("packed", 3), ("stream", 1)):
            torch.testing.assert_close(weights(node / job), weights(nodes[0] / f"{job}-whole"), rtol=0, atol=0)
            assert len(batches(nodes[1], job)) == 6 + repeated

    shares = zip(*(batches(node, "stream-whole") for node in nodes), strict=True)
    rows = [row for update in shares for pair in zip(*update, strict=True) for row in pair]
    seen = texts_in(rows, load_model(nodes[0] / "stream")[1])
    epoch = len({*seen})
    assert len(corpus) - 3 <= epoch < len(seen) and {*seen} < {*corpus}  # all but those that are held out
    assert max(Counter(seen[:epoch]).values()) == 1
