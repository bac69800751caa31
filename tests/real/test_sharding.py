"""Two real processes under DeepSpeed and FSDP2 make the updates of one. A stock Llama is the control."""

import json
from functools import cache

import pytest
import torch

from tests import tiny
from tests.processes import torchrun
from tests.real.sharding import WRAPPING, cases, is_tied, new_model, new_trainer

SHARDS_ON_CPU = hasattr(torch.cpu.Stream, "record_event")  # FSDP2 needs it, and torch 2.6 lacks it.


def check(engines, folder):
    @cache
    def alone(case, tied):
        trainer = new_trainer(case, folder / "alone", tied)
        trainer.train()
        return trainer

    for engine in engines:
        for case in cases(engine):
            place, trainer = folder / engine / case, alone(case, is_tied(engine))
            expected, start = trainer.model, new_model(case, is_tied(engine)).state_dict()
            first, second = (json.loads((place / f"rank-{rank}.json").read_text()) for rank in range(2))
            assert first["sharded"] == (engine != "zero2")
            assert first["wrapper"].startswith("FSDP" if engine in WRAPPING else "DeepSpeedEngine")
            assert (first["depths"] != second["depths"]) == case.endswith(("act", "confidence", "blocks")), (
                engine,
                case,
            )

            saved = type(expected).from_pretrained(place)
            torch.testing.assert_close(
                saved.state_dict(), expected.state_dict(), atol=1e-5, rtol=0, msg=f"{engine} {case}: {{}}".format
            )
            assert all((start[name] - x).abs().max() > 1e-4 for name, x in saved.state_dict().items() if "fc1" in name)
            inputs = tiny.inputs([5]) | {"max_new_tokens": 4}
            assert torch.equal(saved.generate(**inputs), expected.eval().generate(**inputs))
            if "predictions" in first:
                assert first["predictions"] == trainer.predict(trainer.train_dataset[:4]).predictions.tolist()


def test_deepspeed(tmp_path):
    torchrun("tests.real.sharding", "zero2,zero3", tmp_path, DS_ACCELERATOR="cpu")
    check(("zero2", "zero3"), tmp_path)


@pytest.mark.skipif(not SHARDS_ON_CPU, reason="This torch cannot run FSDP2 on a CPU")
@pytest.mark.parametrize(
    "engines", ["fsdp-by-layer", pytest.param("fsdp-by-size,fsdp-by-small-size", marks=pytest.mark.exhaustive)]
)
def test_fsdp(engines, tmp_path):
    torchrun("tests.real.sharding", engines, tmp_path)
    check(engines.split(","), tmp_path)
