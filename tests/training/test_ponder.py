import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainerCallback, TrainingArguments

from transformers_ut import (
    UniversalTransformerConfig,
    UniversalTransformerForCausalLM,
    UniversalTransformerForSeq2SeqLM,
    UniversalTransformerForTokenClassification,
)
from transformers_ut.training import PonderCallback

ROWS = [
    {"input_ids": [3, 4, 5, 1], "attention_mask": [1, 1, 1, 1], "labels": [5, 4, 3, 1]},
    {"input_ids": [6, 1, 0, 0], "attention_mask": [1, 1, 0, 0], "labels": [6, 1, -100, -100]},
]
BATCH = {name: torch.tensor([row[name] for row in ROWS]) for name in ROWS[0]}


def build(head=UniversalTransformerForSeq2SeqLM):
    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_labels": 8}
    model = head(UniversalTransformerConfig(**sizes, dropout=0, ponder_weight=0.4, halting_bias=-0.5))
    for name, weight in model.named_parameters():
        if "halting" in name and weight.dim() == 2:
            torch.nn.init.normal_(weight, std=0.5)  # so that tokens differ in their steps
    return model


def trainer(model, folder, *callbacks, **settings):
    defaults = {"max_steps": 4, "learning_rate": 0, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    args = TrainingArguments(folder, use_cpu=True, **defaults | settings)
    return Trainer(model, args, train_dataset=ROWS, eval_dataset=ROWS[1:], callbacks=list(callbacks))


def logged(run, name):
    return [entry[name] for entry in run.state.log_history if name in entry]


def weights_used(run, model):
    """The ponder weight of each update, worked back from its loss."""
    output = model.eval()(**BATCH)
    cost = output.ponder_loss.item()
    return [0.4 + (loss - output.loss.item()) / cost for loss in logged(run, "loss")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "names"),
    [
        (UniversalTransformerForSeq2SeqLM, ["encoder_ponder_steps", "decoder_ponder_steps"]),
        (UniversalTransformerForCausalLM, ["ponder_steps"]),
        (UniversalTransformerForTokenClassification, ["ponder_steps"]),
    ],
)
def test_logs_means_of_real_training_tokens(tmp_path, head, names):
    model = build(head)
    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    run = trainer(model, tmp_path, PonderCallback(), eval_strategy="steps", eval_steps=1, logging_steps=2, **split)
    run.train()
    output = model.eval()(**BATCH)
    for name in names:
        assert logged(run, name) == pytest.approx([output[name].sum().item() / 6] * 2)
    assert logged(run, "ponder_loss") == pytest.approx([output.ponder_loss.item()] * 2)
    assert {name for name in run.state.log_history[1] if "ponder" in name} == {*names, "ponder_loss"}
    assert not model._forward_hooks and not model._forward_pre_hooks


def test_later_callbacks_see_the_values(tmp_path):
    class Reporter(TrainerCallback):
        seen = []

        def on_log(self, args, state, control, logs, **kwargs):
            self.seen.append(logs.get("ponder_loss"))

    run = trainer(build(), tmp_path, PonderCallback(), Reporter())
    run.train()
    assert Reporter.seen[:4] == logged(run, "ponder_loss")


@pytest.mark.parametrize("adapters", [False, True])
def test_warms_up_linearly(tmp_path, adapters):
    model = build()
    if adapters:
        model = get_peft_model(model, LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules="all-linear", r=1))
    run = trainer(model, tmp_path, PonderCallback(warmup_steps=2))
    run.train()
    assert weights_used(run, model) == pytest.approx([0, 0.2, 0.4, 0.4], abs=1e-5)
    assert len(logged(run, "decoder_ponder_steps")) == 4


@pytest.mark.slow
def test_checkpoints_hold_the_full_weight_and_resume_the_warm_up(tmp_path):
    model = build()
    trainer(model, tmp_path, PonderCallback(warmup_steps=8), save_strategy="steps", save_steps=2).train()
    checkpoint = tmp_path / "checkpoint-2"
    assert model.config.ponder_weight == json.loads((checkpoint / "config.json").read_text())["ponder_weight"] == 0.4

    run = trainer(UniversalTransformerForSeq2SeqLM.from_pretrained(checkpoint), tmp_path, PonderCallback(8))
    run.train(resume_from_checkpoint=str(checkpoint))
    assert weights_used(run, model) == pytest.approx([0, 0.05, 0.1, 0.15], abs=1e-5)
    assert len(logged(run, "ponder_loss")) == 4


def test_a_failed_pass_leaves_the_full_weight(tmp_path):
    model = build()
    run = trainer(model, tmp_path, PonderCallback(warmup_steps=8))
    run.train_dataset = [{**ROWS[0], "labels": [99, 1, 1, 1]}]
    with pytest.raises(ValueError, match="holds the id 99"):
        run.train()
    assert model.config.ponder_weight == 0.4


def test_refuses_a_bad_warm_up():
    with pytest.raises(ValueError, match="`warmup_steps` must be an integer"):
        PonderCallback(0.1)
