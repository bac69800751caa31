"""TRL's trainers, which run the stack without the head and compute the loss themselves."""

import math

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer

import transformers_ut as ut
from tests import tiny
from tests.tiny import close
from tests.trainers import arguments, causal_trainer, documents, sft_trainer, updated
from transformers_ut.training import PonderCallback

SPLIT = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
PACKED = {"packing": True, "max_length": 12}
LAYOUTS = {
    "padded": {},
    "accumulated": SPLIT,
    "packed": PACKED,
    "packed-accumulated": PACKED | SPLIT,
    "padding-free": {"padding_free": True, "max_length": None, **SPLIT},
}


def largest_difference(first, second):
    return max((first[name] - second[name]).abs().max() for name in first)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sft_makes_the_update_of_the_models_own_loss(layout, tmp_path):
    trainer = sft_trainer(tmp_path, **LAYOUTS[layout])
    assert (len(trainer.train_dataset) < len(documents())) == layout.startswith("packed")
    weights = updated(trainer)
    close(weights, updated(causal_trainer(tmp_path)), 1e-5)
    assert largest_difference(weights, updated(sft_trainer(tmp_path, {"ponder_weight": 0}, **LAYOUTS[layout]))) > 1e-3


def test_sft_with_an_adapter_in_bf16_feels_the_ponder_weight(tmp_path):
    def train(weight):
        torch.manual_seed(0)
        lora = LoraConfig(task_type="CAUSAL_LM", modules_to_save=["halting"])
        return updated(sft_trainer(tmp_path, {"ponder_weight": weight}, peft_config=lora, bf16=True, **PACKED))

    assert largest_difference(train(0.1), train(0)) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["accumulated", "packed"])
def test_the_callback_logs_and_warms_up_under_sft(layout, tmp_path):
    trainer = sft_trainer(tmp_path, callbacks=[PonderCallback(warmup_steps=5)], logging_steps=1, **LAYOUTS[layout])
    with torch.no_grad():
        rows = [trainer.model(torch.tensor([ids])) for ids in documents()]
    close(updated(trainer), updated(causal_trainer(tmp_path, config={"ponder_weight": 0})), 1e-5)
    steps = torch.cat([row.ponder_steps[0] for row in rows]).float().mean().item()
    assert trainer.state.log_history[0]["ponder_steps"] == pytest.approx(steps)
    costs = [row.ponder_loss.item() for row in rows for _ in range(row.logits.shape[1] - 1)]
    assert trainer.state.log_history[0]["ponder_loss"] == pytest.approx(sum(costs) / len(costs))


@pytest.mark.parametrize("config", [{"loss_at_every_step": True}, {"halting": "confidence"}])
def test_sft_cannot_drop_a_loss_at_every_step(config, tmp_path):
    with pytest.raises(ValueError, match="trains on every step's logits"):
        sft_trainer(tmp_path, config).train()


def preference_trainer(kind, folder, config, **settings):
    """DPO gets the model by its name."""
    texts = ["a b c", "d e", "f g h i", "j"]
    data = Dataset.from_dict({"prompt": texts, "chosen": [" k l", " m"] * 2, "rejected": [" n", " o p q"] * 2})
    common = {"train_dataset": data, "processing_class": tiny.tokenizer()}
    if kind == "reward":
        model = tiny.model(ut.UniversalTransformerForSequenceClassification, num_labels=1, **config)
        return RewardTrainer(model, arguments(folder, RewardConfig, bf16=False, **settings), **common)
    tiny.model(ut.UniversalTransformerForCausalLM, **config).save_pretrained(folder)
    return DPOTrainer(str(folder), args=arguments(folder, DPOConfig, bf16=False, **settings), **common)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dpo", "reward"])
def test_preference_trainers_get_the_ponder_cost_and_turn_dropout_off(kind, tmp_path):
    weights = updated(preference_trainer(kind, tmp_path, {}))
    assert largest_difference(weights, updated(preference_trainer(kind, tmp_path, {"ponder_weight": 0}))) > 1e-3
    noisy = preference_trainer(kind, tmp_path, {"dropout": 0.3, "attention_dropout": 0.3})
    loss = noisy.train().training_loss
    close(noisy.model.state_dict(), weights, 1e-5)
    assert noisy.model.config.dropout == 0.3
    assert kind != "dpo" or loss == pytest.approx(math.log(2))  # The policy starts as its reference.
