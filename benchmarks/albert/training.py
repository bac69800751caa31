"""Fine-tunes the model that halts, and then gives stock ALBERT as much CPU time. A finished model is kept."""

import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import Trainer, TrainerCallback, TrainerControl, set_seed

from transformers_ut.convert import convert
from transformers_ut.data import label_names, load_tokenizer
from transformers_ut.training import train
from transformers_ut.training.settings import training_arguments

from ..commands import is_model

_WARM_UP = 0.1
# Stock ALBERT computes padding, so it needs batches of like lengths. Ours gets them too.
_BATCHES = {"per_device_train_batch_size": 16, "train_sampling_strategy": "group_by_length", "eval_strategy": "no"}


class Clock(TrainerCallback):
    """Counts a run's CPU time, and ends the run at the limit. CPU time leaves out what other processes take."""

    def __init__(self, limit: float = float("inf")) -> None:
        self.limit, self.seconds, self.updates = limit, 0.0, 0

    def on_train_begin(self, *_: Any, **kwargs: Any) -> None:
        self.start = time.process_time()

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        self.seconds, self.updates = time.process_time() - self.start, self.updates + 1
        control.should_training_stop |= self.seconds >= self.limit

    def rate(self, _: int) -> float:
        """The usual schedule of the learning rate, by time."""
        done = self.seconds / self.limit
        return max(min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP)), 0)

    def record(self) -> dict[str, Any]:
        return {"cpu_seconds": round(self.seconds, 2), "updates": self.updates}


def train_ours(source: str, rows: Dataset, validation: Dataset, folder: Path, **settings: Any) -> dict[str, Any]:
    """What the guide's `convert` and `train` do. It does not resume, which would spoil its time."""
    if not is_model(converted := folder.with_name("converted")):
        convert(source, converted)
    settings |= {"halting": "confidence", "num_encoder_steps": 8, "save_strategy": "no", "overwrite": True, **_BATCHES}
    train(rows, folder, validation=validation, start_from=converted, callbacks=[clock := Clock()], **settings)
    return clock.record()


def train_stock(
    source: str, kind: Any, rows: Dataset, folder: Path, seconds: float, bf16: bool, depth: int
) -> dict[str, Any]:
    """With the batch size and learning rate that are usual for ALBERT, and only its first `depth` steps."""
    tokenizer, names = load_tokenizer(source), label_names(rows)
    settings = {"learning_rate": 5e-5, "max_steps": 10**6, "disable_tqdm": True}
    settings |= {"output_dir": str(folder), "save_strategy": "no", "logging_steps": 100, "bf16": bf16, **_BATCHES}
    args, clock = training_arguments(len(rows), settings), Clock(seconds)
    set_seed(args.seed)
    model = kind.stock.from_pretrained(source, id2label=dict(enumerate(names)), num_hidden_layers=depth)
    trainer = Trainer(model, args, kind.collator(tokenizer), kind.encode(rows, tokenizer, names), callbacks=[clock])
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.create_optimizer(), clock.rate)
    trainer.train()
    model.save_pretrained(folder)
    return clock.record()
