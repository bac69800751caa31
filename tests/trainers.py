"""Trainer runs that the tests share. Run as a module, it is the worker of a test that needs processes."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import (
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
    set_seed,
)
from transformers.modeling_outputs import CausalLMOutputWithPast

from tests import tiny
from transformers_ut import UniversalTransformerForCausalLM


def pairs(count=8):
    lengths = torch.randint(1, 9, (2, count), generator=torch.Generator().manual_seed(0)).tolist()
    sources, targets = tiny.rows(*lengths[0]), tiny.rows(*lengths[1], seed=1)
    return [{"input_ids": s.tolist(), "labels": t.tolist()} for s, t in zip(sources, targets, strict=True)]


def checkpointing(on=True, **options):
    """The arguments for it, which older releases of Transformers name otherwise."""
    new = "activation_checkpointing" in Seq2SeqTrainingArguments.__dataclass_fields__
    name = "activation_checkpointing" if new else "gradient_checkpointing"
    return {name: on, f"{name}_kwargs": options or None}


def arguments(folder, kind=Seq2SeqTrainingArguments, **settings):
    """One step of plain gradient descent: Adam and clipping would hide a gradient of the wrong size."""
    plain = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "report_to": []}
    return kind(str(folder), **{**plain, **quiet, **settings})


def trainer(model, folder, data=None, callbacks=None, compute_metrics=None, loss=None, **settings):
    tokenizer, data, args = tiny.tokenizer(), data or pairs(), arguments(folder, **settings)
    return Seq2SeqTrainer(
        model,
        args,
        DataCollatorForSeq2Seq(tokenizer, model),
        data,
        data,
        processing_class=tokenizer,
        callbacks=callbacks,
        compute_metrics=compute_metrics,
        compute_loss_func=loss,
    )


def summed_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits
    if isinstance(outputs, CausalLMOutputWithPast):
        logits, labels = logits[:, :-1], labels[:, 1:]
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum") / num_items_in_batch


def even_documents():
    return [row.tolist() for row in tiny.rows(*[5] * 8)]


def documents():
    return [row.tolist() for row in tiny.rows(7, 3, 5, 2, 8, 4, 6, 5)]


def causal_trainer(folder, side="right", config=None, collator=None, rows=None, **settings):
    model = tiny.model(UniversalTransformerForCausalLM, **config or {})
    data = [{"input_ids": ids, "labels": ids} for ids in rows or documents()]
    collator = collator or DataCollatorForSeq2Seq(tiny.tokenizer(padding_side=side))
    return Trainer(model, arguments(folder, **settings), collator, data)


def sft_trainer(folder, config=None, callbacks=None, peft_config=None, rows=None, loss=None, **settings):
    from trl import SFTConfig, SFTTrainer  # Here, as it takes a while.

    return SFTTrainer(
        tiny.model(UniversalTransformerForCausalLM, **config or {}),
        arguments(folder, SFTConfig, **{"bf16": False, **settings}),
        train_dataset=Dataset.from_dict({"input_ids": rows or documents()}),
        processing_class=tiny.tokenizer(),
        callbacks=callbacks,
        peft_config=peft_config,
        compute_loss_func=loss,
    )


def updated(trainer):
    trainer.train()
    return trainer.model.state_dict()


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


def further_runs(folder, **split):
    """Pairs of a run under DDP and the run in one process, by the model's own loss, that makes the same update."""
    smoothed = tiny.model(label_smoothing=0.1)
    # Without checkpointing DDP would search for unused weights, and forgive them.
    truncated = {"backprop_steps": 2, "input_injection": "concat", "state_init": "zeros", "norm_between_steps": True}
    early = {"num_blocks": 5, "halting_threshold": 0.3}
    return {
        "smoothing": (
            lambda: trainer(tiny.model(), folder, label_smoothing_factor=0.1, **split),
            lambda: trainer(smoothed, folder),
        ),
        "own-loss": (
            lambda: trainer(tiny.model(), folder, loss=summed_loss, **split),
            lambda: trainer(tiny.model(ponder_weight=0), folder),
        ),
        "reentrant": (
            lambda: trainer(tiny.model(), folder, **checkpointing(use_reentrant=True), **split),
            lambda: trainer(tiny.model(), folder),
        ),
        "truncated": (
            lambda: trainer(tiny.model(**truncated), folder, **checkpointing(), **split),
            lambda: trainer(tiny.model(**truncated), folder),
        ),
        "idle-blocks": (
            lambda: trainer(tiny.model(**early), folder, **checkpointing(), **split),
            lambda: trainer(tiny.model(**early), folder),
        ),
        "causal": (lambda: causal_trainer(folder, **split), lambda: causal_trainer(folder)),
        "sft": (
            lambda: sft_trainer(folder, rows=even_documents(), **split),
            lambda: causal_trainer(folder, rows=even_documents()),
        ),
    }


def extra_steps(folder, rank, **drawing):
    """The depth of each pass, on a rank with a seed of its own."""
    model, depths = tiny.model(halting="none", num_encoder_steps=1, num_decoder_steps=1, **drawing), []
    model.model.encoder.register_forward_hook(lambda _, args, output: depths.append(int(output.ponder_steps.max())))
    trainer(model, folder, max_steps=8, learning_rate=0.01, seed=rank, data_seed=0, ddp_backend="gloo").train()
    return depths


def on_two_ranks(folder):
    rank, report = int(os.environ["RANK"]), {}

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
    run("ddp-uneven", uneven_model(), uneven_pairs(), **checkpointing(), **uneven)
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
    for name, (build, _) in further_runs(folder, **split).items():
        torch.save(updated(further := build()), folder / f"{name}-{rank}.pt")
        assert isinstance(further.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    report["extra-steps"] = extra_steps(folder, rank, max_extra_steps=3)
    huginn = {"input_injection": "concat", "state_init": "random", "backprop_steps": 1}
    report["drawn-depth"] = extra_steps(folder, rank, depth_distribution="lognormal_poisson", **huginn)

    (folder / f"rank-{rank}.json").write_text(json.dumps(report))
    torch.distributed.barrier()
    os._exit(0)  # Gloo can deadlock with the interpreter's lock while a process group is freed.


if __name__ == "__main__":
    job, folder = sys.argv[1], Path(sys.argv[2])
    if job == "killed":
        long_run(folder, [Kill()]).train()
    else:
        on_two_ranks(folder)
