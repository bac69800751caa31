"""What halting without training, and fewer cache slots, cost a trained language model in perplexity."""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import transformers_ut  # noqa: F401


@torch.no_grad()
def score(folder: Path, batch: Any, by_token: bool = False, **settings: Any) -> str:
    """A table's cells for mean steps and perplexity. All settings start from the same random state."""
    model, ids, mask = AutoModelForCausalLM.from_pretrained(folder, **settings), batch.input_ids, batch.attention_mask
    torch.manual_seed(0)
    state = model.model.decoder.recurrence.injection.start(model.get_input_embeddings()(ids))
    cache, outputs = None, []
    for part in [slice(at, at + 1) for at in range(ids.shape[1])] if by_token else [slice(ids.shape[1])]:
        given = {"initial_state": state[:, part], "cache": cache, "use_cache": by_token}
        outputs.append(model(ids[:, part], mask[:, : part.stop], **given))
        cache = outputs[-1].cache
    logits, steps = (torch.cat([output[name] for output in outputs], dim=1) for name in ("logits", "ponder_steps"))
    scored = mask[:, 1:].bool()
    perplexity = math.exp(F.cross_entropy(logits[:, :-1][scored], ids[:, 1:][scored]))
    return f"{steps[:, :-1][scored].float().mean():.1f} | {perplexity:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.early_exit", description=__doc__)
    parser.add_argument("model", type=Path, help="a causal model with fixed steps")
    parser.add_argument("text", type=Path, help="a text on each line")
    parser.add_argument("--rows", type=int, default=200)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
    batch = tokenizer(
        args.text.read_text(encoding="utf-8").splitlines()[: args.rows], padding=True, return_tensors="pt"
    )

    print("| setting | mean steps | perplexity |\n|---|--:|--:|")
    for steps in (1, 2, 3, 4, 8, 32):
        print(f"| {steps} fixed steps | {score(args.model, batch, num_decoder_steps=steps)} |", flush=True)
    for rule, threshold in (("converged", 0.8), ("converged", 0.97), ("kl", 0.99), ("kl", 0.999)):
        for keys in ("projected", "last"):
            settings = {"halting": rule, "halting_threshold": threshold, "halted_keys": keys, "num_decoder_steps": 32}
            print(f"| {rule} at {threshold}, {keys} keys | {score(args.model, batch, **settings)} |", flush=True)
    for steps, slots in ((32, 4), (32, 1), (4, 1)):
        cells = score(args.model, batch, by_token=True, num_decoder_steps=steps, cache_steps=slots)
        print(f"| {steps} fixed steps, `cache_steps={slots}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
