"""Trainer runs that the tests share. Run as a module, it is the worker of a test that needs processes."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments, TrainerCallback, set_seed

from tests import tiny


def pairs(count=8):
    lengths = torch.randint(1, 9, (2, count), generator=torch.Generator().manual_seed(0)).tolist()
    sources, targets = tiny.rows(*lengths[0]), tiny.rows(*lengths[1], seed=1)
    return [{"input_ids": s.tolist(), "labels": t.tolist()} for s, t in zip(sources, targets, strict=True)]


def arguments(folder, **settings):
    """One step of plain gradient descent: Adam and clipping would hide a gradient of the wrong size."""
    plain = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "report_to": []}
    return Seq2SeqTrainingArguments(str(folder), **{**plain, **quiet, **settings})


def trainer(model, folder, data=None, callbacks=None, compute_metrics=None, shard=False, **settings):
    tokenizer, data, args = tiny.tokenizer(), data or pairs(), arguments(folder, **settings)
    if shard:
        # Accelerate chooses FSDP for accelerators only. This makes the choice for it; the rest is its usual path.
        state = Accelerator(cpu=True).state
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type="FULL_STATE_DICT"
        )
    return Seq2SeqTrainer(
        model,
        args,
        DataCollatorForSeq2Seq(tokenizer, model),
        data,
        data,
        processing_class=tokenizer,
        callbacks=callbacks,
        compute_metrics=compute_metrics,
    )


class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 5:
            os.kill(os.getpid(), signal.SIGKILL)


def long_run(folder, callbacks=None):
    """A run in which dropout, position offsets, the data's order and the optimizer all have state to restore."""
    set_seed(0)
    model = tiny.model(dropout=0.1, max_position_offset=20)
    schedule = {"optim": "adamw_torch_fused", "learning_rate": 0.01, "lr_scheduler_type": "linear", "max_steps": 9}
    saving = {"save_strategy": "steps", "save_steps": 3}
    return trainer(model, folder, pairs(20), callbacks, per_device_train_batch_size=4, **schedule, **saving)


def uneven_model():
    """Tokens 2 and 3 halt at once, the others late, so that the ranks run the block a different number of times."""
    model = tiny.model()
    with torch.no_grad():
        direction = torch.tensor([1.0, -1.0] * 8)
        model.get_input_embeddings().weight[2:4] = direction * 8
        model.model.encoder.recurrence.halting.unit.weight[:] = direction
    return model


def uneven_pairs():
    return [{**pair, "input_ids": [2, 3] if number % 2 else pair["input_ids"]} for number, pair in enumerate(pairs())]


def on_two_ranks(folder):
    report = {}

    def run(name, model, data=None, **settings):
        depths = []
        model.model.encoder.register_forward_hook(lambda _, args, output: depths.append(int(output.ponder_steps.max())))
        run = trainer(model, folder / name, data, ddp_backend="gloo", **settings)
        run.train()
        run.save_model()
        report[name] = {
            "world_size": run.args.world_size,
            "wrapper": type(run.model_wrapped).__name__,
            "depths": depths[:],
        }
        return run

    uneven = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 4,
        "train_sampling_strategy": "sequential",
    }
    run("ddp", tiny.model(), per_device_train_batch_size=4)
    # Checkpointing turns off DDP's search for unused parameters.
    run("ddp-uneven", uneven_model(), uneven_pairs(), activation_checkpointing=True, **uneven)

    sharded = run(
        "fsdp",
        uneven_model(),
        uneven_pairs(),
        shard=True,
        predict_with_generate=True,
        generation_max_length=6,
        **uneven,
    )
    report["fsdp"]["units"] = [type(unit).__name__ for unit in sharded.model.modules() if "FSDP" in type(unit).__name__]
    report["fsdp"]["predictions"] = sharded.predict(uneven_pairs() * 2).predictions.tolist()
    (folder / f"rank-{sharded.args.process_index}.json").write_text(json.dumps(report))
    torch.distributed.barrier()
    os._exit(0)  # Gloo can deadlock with the interpreter's lock while a process group is freed.


if __name__ == "__main__":
    job, folder = sys.argv[1], Path(sys.argv[2])
    if job == "killed":
        long_run(folder, [Kill()]).train()
    else:
        on_two_ranks(folder)
