"""Two real processes, under DDP. `real/test_sharding.py` has FSDP2 and DeepSpeed."""

import json

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from tests import tiny, trainers
from tests.processes import torchrun


@pytest.mark.slow
def test_two_processes_make_the_update_of_one(tmp_path):
    torchrun("tests.trainers", "ranks", tmp_path)
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2))

    for name, wrapper, model, data in [
        ("ddp", "DistributedDataParallel", tiny.model(), trainers.pairs()),
        ("ddp-uneven", "DistributedDataParallel", trainers.uneven_model(), trainers.uneven_pairs()),
    ]:
        assert [(rank[name]["world_size"], rank[name]["wrapper"]) for rank in (first, second)] == [(2, wrapper)] * 2
        if name != "ddp":
            assert first[name]["depths"] != second[name]["depths"] == [1] * 4
        trainers.trainer(model, tmp_path / "one", data, per_device_train_batch_size=8).train()
        tiny.close(AutoModelForSeq2SeqLM.from_pretrained(tmp_path / name).state_dict(), model.state_dict(), 1e-5)

    for name, (_, alone) in trainers.further_runs(tmp_path / "one").items():
        weights = {f"{name}-{rank}": torch.load(tmp_path / f"{name}-{rank}.pt") for rank in range(2)}
        tiny.close(weights, dict.fromkeys(weights, trainers.updated(alone())), 1e-5)
    for name in ("extra-steps", "drawn-depth"):
        assert first[name] == second[name] and len(set(first[name])) > 1
