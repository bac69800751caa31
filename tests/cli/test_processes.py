"""What only a new process can show: what the launcher imports, and training on two ranks."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from .conftest import TINY

pytestmark = pytest.mark.slow

LAUNCH = """
import sys
from _transformers_ut_launcher import main

def run(*words):
    sys.argv[1:] = words
    try:
        return main()
    except SystemExit as stop:
        return stop.code

data, model = sys.argv[1:]
assert (run("--help"), run("train", "--help"), run("generate")) == (0, 0, 2)
assert run("train", "--train", data, "--output", "out", "--hidden-size", "8", "--lerning-rate", "1") == 2
assert run("generate", "./none", "one") == run("evaluate", model, "--data", "none.csv") == 1
assert not {"torch", "transformers", "datasets"} & set(sys.modules)
assert run("preview", data) == 0
assert not {"torch", "transformers"} & set(sys.modules)
assert run("generate", model, "two") == 0 and "transformers_ut.training" not in sys.modules
from transformers import AutoConfig
assert type(AutoConfig.for_model("universal_transformer")).__module__.startswith("transformers_ut")
"""


def python(*words):
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *map(str, words)], capture_output=True, text=True, env=environment, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_launcher_loads_only_what_a_command_needs(data, model):
    assert python("-c", LAUNCH, data, model).endswith("\n2\n")


def test_two_processes_train_and_log_as_one(command, data, tmp_path):
    def train(folder, batch_size):
        flags = ["--dropout", 0, "--optim", "sgd", "--learning-rate", 0.1, "--warmup-steps", 0, "--use-cpu"]
        flags += ["--ponder-warmup-steps", 2, "--ponder-weight", 0.5, "--per-device-train-batch-size", batch_size]
        return ["train", "--train", data, "--validation", data, "--output", tmp_path / folder, *TINY, *flags]

    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert python(*torchrun, "-m", "transformers_ut.cli", *train("two", 2)) == command(*train("one", 4)).out
    assert (tmp_path / "two/checkpoints/checkpoint-2/rng_state_1.pth").exists()
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("one", "two")))
    one, two = (
        json.loads((tmp_path / name / "checkpoints/checkpoint-2/trainer_state.json").read_text())["log_history"][1]
        for name in ("one", "two")
    )
    for name in ("loss", "ponder_loss", "encoder_ponder_steps", "decoder_ponder_steps"):
        assert two[name] == pytest.approx(one[name], rel=1e-4)
