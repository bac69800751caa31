"""Fine-tunes both taggers on the same batches with the same schedule. Each resumes, and is skipped once finished."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AlbertForTokenClassification, DataCollatorForTokenClassification, Trainer, set_seed
from transformers.trainer_utils import get_last_checkpoint

from transformers_ut.data import read_tagged, tokenize_tagged
from transformers_ut.training import load_model
from transformers_ut.training.settings import training_arguments

_PART = 4  # rows


def command(*words: Any) -> None:
    subprocess.run([sys.executable, "-m", "transformers_ut.cli", *map(str, words)], check=True)


def schedule(updates: int) -> dict[str, Any]:
    batches = {"max_steps": updates, "per_device_train_batch_size": 8, "data_seed": 0}
    return batches | {"learning_rate": 5e-5, "eval_strategy": "no", "save_steps": 20}


def is_model(folder: Path) -> bool:
    return (folder / "config.json").exists()


def train_ours(source: str, data: Path, work: Path, updates: int) -> None:
    if not is_model(work / "converted"):
        command("convert", source, "--output", work / "converted")
    if is_model(work / "ours"):
        return
    # The command scores its model for the card. A few sentences do for that.
    few = "\n\n".join((data / "eng.testa").read_text(encoding="utf-8").split("\n\n")[:10])
    (work / "few.conll").write_text(few + "\n", encoding="utf-8")
    settings = {"from": work / "converted", "head": "tagger", "halting": "confidence"}
    settings |= {"train": data / "eng.train", "validation": work / "few.conll", "output": work / "ours"}
    command("train", *(f"--{name}={value}" for name, value in (settings | schedule(updates)).items()))


class _Trainer(Trainer):
    """Stock ALBERT computes its padding. Parts of like length give the same loss sooner."""

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], **_: Any) -> Tensor:
        lengths, counts = inputs["attention_mask"].sum(1), (inputs["labels"] >= 0).sum(1)
        losses = []
        for rows in lengths.argsort().split(_PART):
            part = {name: value[rows, : lengths[rows].max()] for name, value in inputs.items()}
            losses.append(model(**part).loss * counts[rows].sum())
        return torch.stack(losses).sum() / counts.sum()


def train_stock(source: str, data: Path, work: Path, updates: int) -> None:
    if is_model(work / "stock"):
        return
    ours, tokenizer = load_model(work / "ours")
    rows = tokenize_tagged(read_tagged(data / "eng.train")[0], tokenizer, list(ours.config.id2label.values()))
    run = work / "stock-run"
    run.mkdir(exist_ok=True)
    args = training_arguments(len(rows), True, {"output_dir": str(run), **schedule(updates)})
    set_seed(args.seed)
    model = AlbertForTokenClassification.from_pretrained(source, id2label=ours.config.id2label)
    trainer = _Trainer(model, args, DataCollatorForTokenClassification(tokenizer), rows)
    last = run / f"checkpoint-{updates}"
    if not (last / "trainer_state.json").exists():
        trainer.train(resume_from_checkpoint=get_last_checkpoint(run))
    last.rename(work / "stock")
    shutil.rmtree(run)
