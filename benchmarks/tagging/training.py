"""Fine-tunes both taggers with the same schedule. Each resumes, and is skipped once finished."""

import shutil
from pathlib import Path
from typing import Any

from transformers import AlbertForTokenClassification, DataCollatorForTokenClassification, Trainer, set_seed
from transformers.trainer_utils import get_last_checkpoint

from transformers_ut.data import label_names, load_tokenizer, read_tagged, tokenize_tagged
from transformers_ut.training.settings import training_arguments

from ..commands import command, is_model

HALTING = {"halting_in_training": True, "halting_threshold": 0.9, "halting_patience": 3}


def schedule(updates: int, batch_size: int) -> dict[str, Any]:
    batches = {"per_device_train_batch_size": batch_size, "train_sampling_strategy": "group_by_length"}
    return batches | {"max_steps": updates, "learning_rate": 5e-5, "eval_strategy": "no", "save_steps": 100}


def train_ours(source: str, data: Path, work: Path, schedule: dict[str, Any]) -> None:
    if not is_model(work / "converted"):
        command("convert", source, output=work / "converted")
    if is_model(work / "ours"):
        return
    # The command scores its model for the card. A few sentences do for that.
    few = "\n\n".join((data / "eng.testa").read_text(encoding="utf-8").split("\n\n")[:10])
    (work / "few.conll").write_text(few + "\n", encoding="utf-8")
    settings = {"from": work / "converted", "head": "tagger", "halting": "confidence", **HALTING}
    settings |= {"train": data / "eng.train", "validation": work / "few.conll", "output": work / "ours"}
    command("train", **settings, **schedule)


def train_stock(source: str, data: Path, work: Path, schedule: dict[str, Any]) -> None:
    if is_model(work / "stock"):
        return
    sentences = read_tagged(data / "eng.train")[0]
    tokenizer, names = load_tokenizer(source), label_names(sentences)
    rows = tokenize_tagged(sentences, tokenizer, names)
    run = work / "stock-run"
    run.mkdir(exist_ok=True)
    args = training_arguments(len(rows), True, {"output_dir": str(run), **schedule})
    set_seed(args.seed)
    model = AlbertForTokenClassification.from_pretrained(source, id2label=dict(enumerate(names)))
    trainer = Trainer(model, args, DataCollatorForTokenClassification(tokenizer), rows)
    last = run / f"checkpoint-{args.max_steps}"
    if not (last / "trainer_state.json").exists():
        trainer.train(resume_from_checkpoint=get_last_checkpoint(run))
    last.rename(work / "stock")
    shutil.rmtree(run)
