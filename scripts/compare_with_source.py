"""Compares converted ALBERT or Llama-family models with their source, on the first lines of a text file.

For ALBERT it gives the largest difference of logits on padded pairs of lines. For a language model it gives that on
padded lines, how many greedy continuations are the same, and the perplexity of the lines joined into one text.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer
from transformers.utils import logging

import transformers_ut  # noqa: F401

PROMPTS, WINDOW = 8, 256


def difference(models: list[Any], batch: Any) -> float:
    theirs, ours = (model(**batch).logits[batch["attention_mask"].bool()] for model in models)
    return (theirs - ours).abs().max().item()


def perplexity(model: Any, ids: torch.Tensor) -> float:
    windows = [window for window in ids.split(WINDOW, dim=1) if window.shape[1] > 1]
    total = sum(model(window, labels=window).loss * (window.shape[1] - 1) for window in windows)
    return (total / sum(window.shape[1] - 1 for window in windows)).exp().item()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a folder or a name on the Hub")
    parser.add_argument("converted", help="its conversion, unfolded")
    parser.add_argument("file", type=Path, help="sentences, one a line")
    parser.add_argument("--lines", type=int, default=40, help="how many of its first lines to take")
    args = parser.parse_args()
    logging.disable_progress_bar()

    lines, names = args.file.read_text(encoding="utf-8").splitlines()[: args.lines], (args.source, args.converted)
    auto = AutoModelForCausalLM if AutoConfig.from_pretrained(args.converted).is_decoder else AutoModelForMaskedLM
    models = [auto.from_pretrained(name, dtype=torch.float32) for name in names]
    tokenizer = AutoTokenizer.from_pretrained(args.converted)
    print(
        f"Same token ids: {tokenizer(lines).input_ids == AutoTokenizer.from_pretrained(args.source)(lines).input_ids}."
    )
    if auto is AutoModelForMaskedLM:
        pairs = tokenizer(lines[:-1:2], lines[1::2], padding=True, return_token_type_ids=True, return_tensors="pt")
        print(f"Largest difference of logits: {difference(models, pairs):.1e}.")
        return

    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(lines[:PROMPTS], padding=True, padding_side="right", return_tensors="pt")
    print(f"Largest difference of logits: {difference(models, batch):.1e}.")
    starts = [" ".join(line.split()[:6]) for line in lines[:PROMPTS]]
    prompts = tokenizer(starts, padding=True, padding_side="left", return_tensors="pt")
    greedy = {"max_new_tokens": 24, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    same = sum(map(torch.equal, *(model.generate(**prompts, **greedy) for model in models)))
    print(f"Same greedy continuations: {same} of {len(starts)}.")
    ids = tokenizer(" ".join(lines), return_tensors="pt").input_ids
    for name, model in zip(names, models, strict=True):
        print(f"{name}: perplexity {perplexity(model, ids):,.2f} on {ids.numel():,} tokens")


if __name__ == "__main__":
    main()
