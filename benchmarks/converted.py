"""Tokens a second in `generate`, for a model of the Llama family and its unfolded conversion, taking turns."""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM

from transformers_ut.convert import from_llama

LENGTH = 32


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.converted", description=__doc__)
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    models = AutoModelForCausalLM.from_pretrained(args.source).float(), from_llama(args.source).float().eval()
    print("| batch | stock | converted |\n|--:|--:|--:|")
    for batch in (1, 8):
        rates: tuple[list[float], ...] = [], []
        for _ in range(args.rounds + 1):  # The first warms up.
            ids = torch.randint(100, 10_000, (batch, LENGTH))
            for model, timed in zip(models, rates, strict=True):
                began = time.perf_counter()
                model.generate(ids, min_new_tokens=LENGTH, max_new_tokens=LENGTH, do_sample=False)
                timed.append(batch * LENGTH / (time.perf_counter() - began))
        print(f"| {batch} | " + " | ".join(f"{statistics.median(timed[1:]):.1f}" for timed in rates) + " |")


if __name__ == "__main__":
    main()
