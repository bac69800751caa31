"""Parcae's injection as a part of one's own: a learned decay of the state plus a projection of the input.

A small language model with it learns to count on, in under a minute.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

from transformers_ut import Injection, UniversalTransformerConfig, register_injection


class Parcae(Injection):
    """state <- exp(-Δ·A)·state + Δ·B·input. The decay stays below 1, so the state cannot grow without bound."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.log_rate = nn.Parameter(torch.zeros(config.hidden_size))  # log A
        self.interval = nn.Parameter(torch.zeros(config.hidden_size))  # Δ, before a softplus
        self.projection = nn.Linear(config.hidden_size, config.hidden_size, bias=False)  # B
        nn.init.eye_(self.projection.weight)

    def forward(self, state: Tensor, inputs: Tensor, number: int) -> Tensor:
        interval = F.softplus(self.interval)
        return (-interval * self.log_rate.exp()).exp() * state + interval * self.projection(inputs)


register_injection("parcae", Parcae)


def main(folder: str = "runs/parcae", updates: str = "300") -> None:
    set_seed(0)
    starts, strides = torch.randint(20, (2032, 1)), torch.randint(1, 4, (2032, 1))
    texts = 2 + (starts + strides * torch.arange(10)) % 20  # Each counts on by 1, 2 or 3.
    config = UniversalTransformerConfig(
        vocab_size=22,
        hidden_size=64,
        intermediate_size=128,
        num_attention_heads=4,
        num_decoder_steps=4,
        dropout=0.0,
        halting="none",
        step_embedding="none",
        position_embedding="rotary",
        input_injection="parcae",
        state_init="zeros",
        depth_distribution="lognormal_poisson",
        backprop_steps=2,
    )
    model = AutoModelForCausalLM.from_config(config)
    arguments = TrainingArguments(
        folder, max_steps=int(updates), per_device_train_batch_size=32, learning_rate=3e-3, save_strategy="no"
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in texts[32:]])
    trainer.train()
    trainer.save_model()

    prompts, options = texts[:32, :3], {"max_new_tokens": 7, "min_new_tokens": 7}
    uncached = model.cpu().eval().generate(prompts, use_cache=False, **options)
    reloaded = AutoModelForCausalLM.from_pretrained(folder).generate(prompts, use_cache=True, **options)
    print(f"Continued rightly: {(reloaded == texts[:32]).all(1).float().mean():.0%}")
    print(f"The same after reloading, with the cache: {torch.equal(uncached, reloaded)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
