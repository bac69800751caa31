"""Two real processes, under DDP and FSDP2."""

import json
import socket

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from tests import tiny, trainers
from tests.processes import python

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


@pytest.mark.slow
def test_two_processes_make_the_update_of_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
    worker = ["-m", "tests.trainers", "ranks", tmp_path]
    variables = {"GLOO_SOCKET_IFNAME": LOOPBACK, "HF_HUB_OFFLINE": 1}
    python("-m", "torch.distributed.run", "--nproc-per-node", 2, *address, *worker, **variables)
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2))

    for name, wrapper, model, data in [
        ("ddp", "DistributedDataParallel", tiny.model(), trainers.pairs()),
        ("ddp-uneven", "DistributedDataParallel", trainers.uneven_model(), trainers.uneven_pairs()),
        ("fsdp", "FSDPUniversalTransformerForSeq2SeqLM", trainers.uneven_model(), trainers.uneven_pairs()),
    ][: 3 if trainers.SHARDS_ON_CPU else 2]:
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

    if not trainers.SHARDS_ON_CPU:
        pytest.skip("DDP passed, but this torch cannot run FSDP2 on a CPU")
    assert first["fsdp"]["units"].count("FSDPRecurrence") == 2
    *weights, refusal = first["every-step"]
    assert first["every-step"] == second["every-step"] and "cannot read a tied head" in refusal
    assert all(torch.tensor(each).isfinite().all() for each in weights)
    alone = trainers.trainer(model, tmp_path / "one", predict_with_generate=True, generation_max_length=6)
    assert first["fsdp"]["predictions"] == alone.predict(data * 2).predictions.tolist()
