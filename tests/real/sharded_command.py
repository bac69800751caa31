"""One of two ranks that run `train` with sharded weights, several times each: `ENGINE FOLDER`."""

import faulthandler
import gc
import json
import os
import sys
from pathlib import Path

import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState

from transformers_ut.cli import main
from transformers_ut.training.trainer import CheckedTrainer

SETTINGS = "--hidden-size 8 --num-decoder-steps 2 --max-steps 4 --eval-steps 2 --dropout 0 --warmup-steps 0"
SETTINGS += " --learning-rate 0.03 --adam-epsilon 0.01 --disable-tqdm"  # Adam would blow rounding errors up.
JOBS = {
    "pairs": "--train {0}/pairs.csv --num-encoder-steps 2 --max-new-tokens 3",
    "stream": "--train {0}/*.txt --head causal --streaming --max-source-length 16 --tokenizer characters",
}


def words(job, folder, engine=None):
    """Four rows in an update: in one process, or as two on each rank."""
    flags = f"train {JOBS[job].format(folder)} {SETTINGS} --per-device-train-batch-size {2 if engine else 4}"
    return [*flags.split(), "--output", str(folder / f"{job}-{engine}"), *(flags_of(engine) if engine else ())]


def flags_of(engine):
    if engine == "fsdp":
        return ["--fsdp"]
    # With no threshold, small weights are sharded too.
    zero = {"stage": int(engine[-1]), "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 600}
    config = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_clipping"), "auto")
    config |= {"zero_optimization": zero | {"stage3_prefetch_bucket_size": 600}, "zero_allow_untested_optimizer": True}
    return ["--deepspeed", json.dumps(config), "--use-cpu", "false", "--ddp-backend", "gloo"]


def allow_on_cpus(engine):
    """Accelerate chooses these engines for accelerators only. This makes the choice for it."""
    if engine == "fsdp":
        start = AcceleratorState.__init__

        def choose(state, *args, fsdp_plugin=None, **kwargs):
            start(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
            if fsdp_plugin:
                state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
                state.fsdp_plugin = fsdp_plugin

        AcceleratorState.__init__ = choose
    else:
        import deepspeed

        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would be compiled.
        PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
        deepspeed.init_distributed("gloo")


def run(flags, stop=None):
    """The status. It is that of Ctrl-C if the run comes to the update after `stop`, or to its end at "end"."""

    def step(trainer, *args, **kwargs):
        weight = next(trainer.model.parameters())
        assert engine == "zero2" or hasattr(weight, "ds_id") or hasattr(weight, "placements")
        if trainer.state.global_step == stop:
            raise KeyboardInterrupt
        return real_step(trainer, *args, **kwargs)

    def train(trainer, **kwargs):
        real_train(trainer, **kwargs)
        if stop == "end":
            raise KeyboardInterrupt

    CheckedTrainer.training_step, CheckedTrainer.train = step, train
    status = main(flags)
    torch.distributed.barrier()
    return status


if __name__ == "__main__":
    faulthandler.dump_traceback_later(200, exit=True)  # A hang says where it is.
    engine, folder = sys.argv[1], Path(sys.argv[2])
    real_step, real_train = CheckedTrainer.training_step, CheckedTrainer.train
    allow_on_cpus(engine)
    gc.freeze()  # DeepSpeed collects many times as it starts.
    pairs, stream = (words(job, folder, engine) for job in JOBS)
    assert run([*pairs, "--optim", "muon"]) == 1
    assert (run(pairs, stop=3), run(pairs)) == (130, 0)
    assert (run(stream, stop=3), run(stream, stop="end"), run(stream)) == (130, 130, 0)
    os._exit(0)  # Gloo can deadlock with the interpreter's lock while a process group is freed.
