"""With several GPUs and no launcher, Trainer uses `DataParallel`. Here the CPU stands in for three of them."""

import json
import sys

import pytest
import torch
from datasets import Dataset
from torch import nn
from torch.nn.parallel import scatter_gather
from torch.nn.parallel._functions import Gather, Scatter

from transformers_ut.training import train
from transformers_ut.training.settings import Arguments

from .test_symbols import strings
from .test_trainer import weights

pytestmark = pytest.mark.slow

GPUS = 3
LONG = "ten" * 400
CASES = {
    "one long row": ({"source": [*"abcdefghijk", LONG], "target": list("abababababab")}, {"max_new_tokens": 1}),
    "two long rows": ({"source": [*"abcdefghijklmnopqrstuv", LONG, LONG + "s"], "label": list("ab" * 12)}, {}),
    "a last batch of two": ({"source": list("abcde"), "target": list("12121")}, {"max_new_tokens": 1}),
    "packed": ({"source": [f"{at} one two" for at in range(20)]}, {"max_source_length": 32}),
    "carried": (strings().to_dict(), {"num_encoder_steps": 6, "steps_per_update": 2, "carry_pool": 0}),
}


class OnOneCpu(nn.DataParallel):
    """torch's own `scatter`, `replicate` and `gather` decide what each replica gets and what comes back."""

    dim, used = 0, set()

    def forward(self, **inputs):
        _, parts = self.scatter((), inputs, range(GPUS))
        self.used.add(len(parts))
        replicas = self.replicate(self.module, list(range(len(parts))))
        outputs = [replica(**part) for replica, part in zip(replicas, parts, strict=True)]
        return scatter_gather.gather(outputs, "cpu")


@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_the_update_are_those_of_one_device(case, tmp_path, monkeypatch):
    def run(name, batch_size):
        rows, settings = Dataset.from_dict(CASES[case][0]), CASES[case][1]
        settings = settings | {"hidden_size": 8, "max_steps": 3, "dropout": 0, "optim": "sgd", "warmup_steps": 0}
        settings |= {"learning_rate": 0.3, "per_device_train_batch_size": batch_size}
        train(rows, tmp_path / name, validation=rows.select(range(4)), **settings)
        history = json.loads((tmp_path / name / "checkpoints/checkpoint-3/trainer_state.json").read_text())
        names = ("loss", "ponder_loss", "eval_loss")
        return weights(tmp_path / name), [log[name] for log in history["log_history"] for name in names if name in log]

    each = 1 if case == "a last batch of two" else 8
    one = run("one", each * GPUS)
    monkeypatch.setattr(Arguments, "n_gpu", GPUS)
    monkeypatch.setattr(nn, "DataParallel", OnOneCpu)
    # Only the copying between devices is left out.
    monkeypatch.setattr(Scatter, "apply", lambda devices, sizes, dim, tensor: tensor.chunk(len(devices), dim))
    monkeypatch.setattr(Gather, "apply", lambda device, dim, *parts: torch.cat(torch.atleast_1d(parts), dim))
    copies = lambda tensors, devices, detach: [[tensor.clone() for tensor in tensors] for _ in devices]  # noqa: E731
    monkeypatch.setattr(sys.modules["torch.nn.parallel.replicate"], "_broadcast_coalesced_reshape", copies)
    OnOneCpu.used.clear()
    torch.testing.assert_close(run("several", each), one, rtol=1e-4, atol=1e-5)
    assert GPUS in OnOneCpu.used and len(one[1]) == 7
