"""Trains a small Universal Transformer to reverse digits, with the stock Seq2SeqTrainer."""

import argparse
import random
from statistics import fmean

from datasets import Dataset
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    pipeline,
    set_seed,
)

from transformers_ut import UniversalTransformerConfig
from transformers_ut.data import tokenize_pairs, train_tokenizer
from transformers_ut.training import PonderCallback

HELD_OUT = 1000


def distinct_numbers(count: int) -> list[str]:
    """Strings of 1 to 10 digits. None occurs twice, so the held-out ones are unseen."""
    numbers: set[str] = set()
    while len(numbers) < count:
        numbers.add("".join(random.choices("0123456789", k=random.randint(1, 10))))
    return random.sample(sorted(numbers), count)


def train(numbers: list[str], output: str, seed: int) -> float:
    pairs = Dataset.from_dict({"source": numbers, "target": [number[::-1] for number in numbers]})
    tokenizer = train_tokenizer(pairs, "characters")
    config = UniversalTransformerConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=256,
        num_attention_heads=4,
        dropout=0,
        ponder_weight=0.02,
    )
    model = AutoModelForSeq2SeqLM.from_config(config)
    arguments = Seq2SeqTrainingArguments(
        output,
        max_steps=1000,
        per_device_train_batch_size=48,
        learning_rate=3e-3,
        warmup_steps=100,
        logging_steps=250,
        save_strategy="no",
        dataloader_pin_memory=False,
        seed=seed,
    )
    trainer = Seq2SeqTrainer(
        model,
        arguments,
        DataCollatorForSeq2Seq(tokenizer, model),
        tokenize_pairs(pairs, tokenizer)[0],
        processing_class=tokenizer,
        callbacks=[PonderCallback(warmup_steps=500)],  # It learns the task first, and then to be quick.
    )
    seconds = trainer.train().metrics["train_runtime"]
    trainer.save_model()
    return seconds


def show(numbers: list[str], folder: str) -> None:
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    reverse = pipeline("text2text-generation", model=model, tokenizer=tokenizer)
    results = reverse(numbers, batch_size=100, max_new_tokens=12, return_ponder_steps=True)
    for number, result in zip(numbers[:3], results, strict=False):
        print(f"\n{number} -> {result['generated_text']}")
        for tokens, steps in (("input_tokens", "encoder_ponder_steps"), ("generated_tokens", "decoder_ponder_steps")):
            print(f"  {tokens.split('_')[0]:9}", *(f"{token:>4}" for token in result[tokens]))
            print(f"  {'steps':9}", *(f"{count:>4}" for count in result[steps]))
    right = sum(result["generated_text"] == number[::-1] for number, result in zip(numbers, results, strict=True))
    print(f"\nSequence accuracy on {len(numbers)} unseen inputs: {right / len(numbers):.3f}")
    for stack in ("encoder", "decoder"):
        mean = fmean(count for result in results for count in result[f"{stack}_ponder_steps"])
        print(f"Mean steps in the {stack}: {mean:.1f} of {getattr(model.config, f'num_{stack}_steps')}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="runs/quickstart")
    args = parser.parse_args()
    set_seed(args.seed)
    numbers = distinct_numbers(20_000 + HELD_OUT)
    seconds = train(numbers[HELD_OUT:], args.output, args.seed)
    show(numbers[:HELD_OUT], args.output)
    print(f"Trained in {seconds:.0f} s and saved in {args.output}")
