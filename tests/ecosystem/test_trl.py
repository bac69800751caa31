"""TRL's trainers, which run the stack without the head and compute the loss themselves."""

import warnings

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, KTOConfig, KTOTrainer, RewardConfig, RewardTrainer

import transformers_ut as ut
from tests import tiny
from tests.tiny import close
from tests.trainers import arguments, causal_trainer, even_documents, sft_trainer, summed_loss, updated
from transformers_ut.integrations.trainer import router_logits
from transformers_ut.training import PonderCallback

SPLIT = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
PACKED = {"packing": True, "max_length": 10}
LAYOUTS = {
    "padded": {},
    "accumulated": SPLIT,
    "packed": PACKED,
    "packed-accumulated": PACKED | SPLIT | {"per_device_train_batch_size": 1},
    "padding-free": {"padding_free": True, "max_length": None, **SPLIT},
}


def largest_difference(first, second):
    return max((first[name] - second[name]).abs().max() for name in first)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sft_makes_the_update_of_the_models_own_loss(layout, tmp_path):
    rows = even_documents()
    trainer = sft_trainer(tmp_path, rows=rows, **LAYOUTS[layout])
    assert (len(trainer.train_dataset) < len(rows)) == layout.startswith("packed")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This loss leaves out")
        weights = updated(trainer)
    close(weights, updated(own := causal_trainer(tmp_path, rows=rows)), 1e-5)
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(own.state.log_history[-1]["train_loss"])
    free = sft_trainer(tmp_path, {"ponder_weight": 0}, rows=rows, **LAYOUTS[layout])
    assert largest_difference(weights, updated(free)) > 1e-3


def test_sfts_smoothing_has_no_way_in_but_a_loss_function_has(tmp_path):
    with pytest.warns(UserWarning, match="leaves out the ponder cost.*`compute_loss_func`"):
        sft_trainer(tmp_path, label_smoothing_factor=0.1).train()

    def loss(outputs, labels, num_items_in_batch):
        return summed_loss(outputs, labels, num_items_in_batch) + 0.1 * outputs.ponder_loss

    rows = even_documents()
    close(updated(sft_trainer(tmp_path, rows=rows, loss=loss)), updated(causal_trainer(tmp_path, rows=rows)), 1e-5)


def test_sft_with_an_adapter_in_bf16_feels_the_ponder_weight(tmp_path):
    def train(weight):
        torch.manual_seed(0)
        lora = LoraConfig(task_type="CAUSAL_LM", modules_to_save=["halting"])
        return updated(sft_trainer(tmp_path, {"ponder_weight": weight}, peft_config=lora, bf16=True, **PACKED))

    assert largest_difference(train(0.1), train(0)) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["accumulated", "packed"])
def test_the_callback_logs_and_warms_up_under_sft(layout, tmp_path):
    data = even_documents()
    trainer = sft_trainer(tmp_path, callbacks=[PonderCallback(5)], rows=data, logging_steps=1, **LAYOUTS[layout])
    with torch.no_grad():
        rows = [trainer.model(torch.tensor([ids])) for ids in data]
    close(updated(trainer), updated(causal_trainer(tmp_path, config={"ponder_weight": 0}, rows=data)), 1e-5)
    steps = torch.cat([row.ponder_steps[0] for row in rows]).float().mean().item()
    assert trainer.state.log_history[0]["ponder_steps"] == pytest.approx(steps)
    costs = [row.ponder_loss.item() for row in rows for _ in range(row.logits.shape[1] - 1)]
    assert trainer.state.log_history[0]["ponder_loss"] == pytest.approx(sum(costs) / len(costs))


@pytest.mark.parametrize("config", [{"loss_at_every_step": True}, {"halting": "confidence"}, {"halting": "gate"}])
def test_sft_cannot_drop_a_loss_at_every_step(config, tmp_path):
    with pytest.raises(ValueError, match="trains on every step's logits"):
        sft_trainer(tmp_path, config).train()


class PonderingRewardTrainer(RewardTrainer):
    """As the manual has it."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + self.model.config.ponder_weight * outputs.ponder_loss
        return (loss, outputs) if return_outputs else loss


def preference_trainer(kind, folder, config, parts=1, reward=PonderingRewardTrainer):
    """All rows are equally long. Language models are given by their name."""
    texts, answers = ["a b c", "d e f", "g h i", "j k a"], [" k l", " m n", " o p", " q r"]
    data = {"prompt": texts, "chosen": answers, "rejected": answers[::-1]}
    settings = {"bf16": False, "per_device_train_batch_size": 4 // parts, "gradient_accumulation_steps": parts}
    common = {"processing_class": tiny.tokenizer()}
    common["processing_class"].backend_tokenizer.post_processor = None
    if kind == "reward":
        model = tiny.model(ut.UniversalTransformerForSequenceClassification, num_labels=1, **config)
        return reward(
            model, arguments(folder, RewardConfig, **settings), train_dataset=Dataset.from_dict(data), **common
        )
    model = tiny.model(ut.UniversalTransformerForCausalLM, **config)
    model.save_pretrained(folder)
    if kind == "dpo":
        return DPOTrainer(
            str(folder), args=arguments(folder, DPOConfig, **settings), train_dataset=Dataset.from_dict(data), **common
        )
    if kind == "kto":  # With KTO's own loss, TRL's estimate of the divergence depends on the batch.
        rows = Dataset.from_dict({"prompt": texts, "completion": answers, "label": [True, False] * 2})
        return KTOTrainer(
            str(folder),
            args=arguments(folder, KTOConfig, loss_type="apo_zero_unpaired", **settings),
            train_dataset=rows,
            **common,
        )
    sampling = {"num_generations": 2, "max_completion_length": 3, "generation_kwargs": {"min_new_tokens": 3}}
    return GRPOTrainer(
        str(folder),
        lambda completions, **_: [1.0] * len(completions),  # Every advantage is zero.
        arguments(folder, GRPOConfig, disable_dropout=True, **sampling, **settings),
        train_dataset=Dataset.from_dict({"prompt": texts}),
        **common,
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dpo", "kto", "grpo", "reward"])
@pytest.mark.filterwarnings("error:This loss leaves out")
def test_the_ponder_weight_changes_the_update_and_the_split_does_not(kind, tmp_path):
    weights = updated(preference_trainer(kind, tmp_path, {}))
    assert largest_difference(weights, updated(preference_trainer(kind, tmp_path, {"ponder_weight": 0}))) > 1e-3
    close(updated(preference_trainer(kind, tmp_path, {}, parts=2)), weights, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dpo", "reward"])
def test_preference_trainers_turn_dropout_off(kind, tmp_path):
    noisy = preference_trainer(kind, tmp_path, {"dropout": 0.3, "attention_dropout": 0.3})
    close(updated(noisy), updated(preference_trainer(kind, tmp_path, {})), 1e-5)
    assert noisy.model.config.dropout == 0.3


def test_the_stock_reward_trainer_is_told_the_mend(tmp_path):
    with pytest.warns(UserWarning, match="leaves out the ponder cost.*RewardTrainer"):
        preference_trainer("reward", tmp_path, {}, reward=RewardTrainer).train()


@given(st.floats(-50, 500), st.booleans())
def test_the_routers_balancing_loss_is_the_cost(value, masked):
    cost = torch.tensor(value, requires_grad=True)
    logits = router_logits(cost, 6)
    loss = load_balancing_loss_func(
        logits, logits[0].shape[-1], 1, torch.tensor([[1, 1, 0], [1, 0, 0]]) if masked else None
    )
    assert loss.item() == pytest.approx(max(value, 1.01), rel=1e-5)
    assert torch.autograd.grad(loss, cost)[0].item() == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("rule", ["gate", "kl"])
def test_a_rule_without_a_cost_adds_nothing_to_the_logged_loss(rule, tmp_path):
    trainers = [sft_trainer(tmp_path, {"halting": rule, "ponder_weight": weight}) for weight in (0.1, 0)]
    for trainer in trainers:
        trainer.model.model.decoder.recurrence.halting.requires_grad_(False)
    assert trainers[0].train().training_loss == trainers[1].train().training_loss
