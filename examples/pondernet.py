"""PonderNet (Banino et al., 2021) as a halting rule of one's own. It learns to reverse digits in under a minute."""

import math
import sys

import torch
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, Trainer, TrainingArguments, set_seed

from transformers_ut import HaltingRule, Step, UniversalTransformerConfig, Verdict, register_halting_rule


class PonderNet(HaltingRule):
    """Each step gives the chance of halting there. Training weighs each step's loss by it, and runs to the cap."""

    settings = {"prior_halting": 0.3}  # The geometric prior's chance of halting at any one step.

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.unit = nn.Sequential(nn.LayerNorm(config.hidden_size), nn.Linear(config.hidden_size, 1))
        self.prior = config.prior_halting

    def start(self, state: Tensor) -> dict[str, Tensor]:
        ones = state.new_ones(state.shape[0], 1, dtype=torch.float32)
        return {"left": ones, "divergence": 0 * ones}

    def forward(self, step: Step, memory: dict[str, Tensor]) -> Verdict:
        left = memory["left"]  # The chance of not having halted yet.
        chance = left * self.unit(step.state).float().sigmoid()
        # The paper draws the step. This takes a quantile, so that a text always gets the same answer.
        halts = (1 - left + chance > step.threshold) & (not self.training) | step.last
        chance = torch.where(halts, left, chance)

        log_prior = (step.number - 1) * math.log(1 - self.prior) + (step.number < step.cap) * math.log(self.prior)
        divergence = memory["divergence"] + chance * (chance.clamp(min=1e-9).log() - log_prior)
        verdict = Verdict(halts, {"left": left - chance, "divergence": divergence}, cost=divergence)
        if step.head is None:  # An encoder has no loss of its own to weigh, so it passes on the expected state.
            return verdict._replace(weight=chance)
        return verdict._replace(loss_weight=chance) if self.training else verdict


register_halting_rule("pondernet", PonderNet)


def main(folder: str = "runs/pondernet", updates: str = "400") -> None:
    set_seed(0)
    digits = torch.randint(2, 12, (5032, 6))
    rows = [{"input_ids": row, "labels": torch.cat((row.flip(0), torch.tensor([1])))} for row in digits[32:]]
    config = UniversalTransformerConfig(
        vocab_size=12,
        hidden_size=64,
        intermediate_size=128,
        num_attention_heads=4,
        num_encoder_steps=4,
        num_decoder_steps=4,
        dropout=0.0,
        halting="pondernet",
        halting_threshold=0.5,  # the median
        ponder_weight=0.01,  # the paper's beta
        prior_halting=0.4,
    )
    model = AutoModelForSeq2SeqLM.from_config(config)
    arguments = TrainingArguments(
        folder, max_steps=int(updates), per_device_train_batch_size=32, learning_rate=3e-3, save_strategy="no"
    )
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    trainer.save_model()

    unseen = digits[:32]
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "return_dict_in_generate": True, "return_ponder_steps": True}
    before = model.cpu().eval().generate(unseen, **options)
    after = AutoModelForSeq2SeqLM.from_pretrained(folder).generate(unseen, **options)
    print(f"Reversed rightly: {(after.sequences[:, 1:] == unseen.flip(1)).all(1).float().mean():.0%}")
    print(f"Mean decoder steps: {after.decoder_ponder_steps.float().mean():.1f} of 4")
    print(f"The same after reloading: {torch.equal(before.sequences, after.sequences)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
