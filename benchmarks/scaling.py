"""How cost follows the job on a CPU: long rows, finished rows, high caps and drafts. `python -m benchmarks.scaling`"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from . import models, worker
from .__main__ import elsewhere
from .workloads import END, VOCABULARY

_SENTENCES = (
    "Two children are playing in the snow.",
    "A man in a blue shirt is standing on a ladder and cleaning a window.",
    "A group of people are walking down a busy street in the city.",
    "A brown dog is running through the grass with a ball in its mouth.",
)


def _seconds(*runs: Callable[[], Any]) -> list[float]:
    """The median of each, taking turns, after a round that warms up."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(6):
        for run, taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]


@torch.no_grad()
def peak_of_a_pass(positions: str, halting: str, length: int, batch: int = 1, vocabulary: int = 1000) -> float:
    """MiB above the idle model, at width 64. With several rows, each is shorter than the last."""
    torch.manual_seed(0)
    model = models.causal(64, positions, halting, vocabulary).eval()
    if halting == "act":  # Tokens halt at all steps.
        model.model.decoder.recurrence.halting.unit.weight.mul_(20)
        model.model.decoder.recurrence.halting.unit.bias.zero_()
    ids = torch.randint(vocabulary, (batch, length))
    mask = (torch.arange(length) < length - torch.arange(batch)[:, None]).long()
    model(ids[:, :8])
    setup = worker.Setup(64, "cpu", "float32", 1, Path())
    before = worker.mebibytes(setup, "VmRSS")
    model(ids, attention_mask=mask)
    return worker.mebibytes(setup, "VmHWM") - before


def peak_of_an_update(steps: int, backprop_steps: int | None) -> float:
    """MiB above the idle model, for 16 rows of 128 tokens at width 256."""
    model, ids = models.causal(256, "rotary", vocabulary=1000).train(), torch.randint(1000, (16, 128))
    model.config.backprop_steps = backprop_steps
    optimizer = torch.optim.AdamW(model.parameters())
    setup = worker.Setup(256, "cpu", "float32", 1, Path())
    before = worker.mebibytes(setup, "VmRSS")
    for _ in range(3):  # From the second on, the optimizer's state is there, and the allocator reuses what was freed.
        model(ids, labels=ids, num_decoder_steps=steps).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return worker.mebibytes(setup, "VmHWM") - before


def finished_rows(width: int, short: int) -> list[float]:
    """Seconds for 32 rows of which one runs ten times as long as the rest, and for that row alone."""
    model, ids = models.ours(width, "none", generates=True).eval(), torch.randint(3, VOCABULARY, (32, 32))

    def end_the_others(so_far: Tensor, scores: Tensor) -> Tensor:
        scores[:, END] = -torch.inf
        if so_far.shape[1] == short:
            scores[1:, END] = torch.inf
        return scores

    generate = partial(model.generate, max_new_tokens=10 * short, logits_processor=[end_the_others])
    return _seconds(partial(generate, ids), partial(generate, ids[:1]))


def caps(width: int, tried: tuple[int, ...]) -> list[float]:
    """Seconds to generate under each cap, when all tokens halt at step 2."""
    model, ids = models.ours(width, "act", generates=True).eval(), torch.randint(3, VOCABULARY, (1, 32))
    for stack in (model.model.encoder, model.model.decoder):
        stack.recurrence.halting.unit.bias.data.fill_(1)
    generate = partial(model.generate, ids, min_new_tokens=32, max_new_tokens=32)
    return _seconds(*(partial(generate, num_encoder_steps=cap, num_decoder_steps=cap) for cap in tried))


def early_exit(folder: Path) -> dict[int | None, float]:
    """Seconds for a few sentences, by `assistant_early_exit`."""
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    inputs = [tokenizer(sentence, return_tensors="pt").input_ids for sentence in _SENTENCES]

    def translate(steps: int | None) -> list[list[int]]:
        return [model.generate(ids, num_beams=1, assistant_early_exit=steps)[0].tolist() for ids in inputs]

    drafts = [None, *range(1, model.config.num_decoder_steps)]
    assert all(translate(steps) == translate(None) for steps in drafts)
    return dict(zip(drafts, _seconds(*(partial(translate, steps) for steps in drafts)), strict=True))


def main() -> None:
    print("| causal pass at width 64 | tokens | peak MiB |\n|---|--:|--:|")
    for positions, halting, length in (
        ("llama", "none", 12_000),
        ("rotary", "none", 12_000),
        ("rotary", "act", 12_000),
        ("rotary", "act", 40_000),
        ("relative", "act", 16_000),
    ):
        peak = elsewhere(peak_of_a_pass, positions, halting, length)
        print(f"| {positions}, halting {halting} | {length:,} | {peak:,.0f} |", flush=True)
    peak = elsewhere(peak_of_a_pass, "rotary", "none", 64, 8, 250_000)
    print(f"\nA padded batch whose logits take {8 * 64 * 250_000 * 4 / 2**20:.0f} MiB peaks at {peak:.0f} MiB.")
    for steps, backprop_steps in ((4, None), (64, None), (64, 4)):
        peak = elsewhere(peak_of_an_update, steps, backprop_steps)
        print(f"An update at {steps} steps with {backprop_steps=} peaks at {peak:,.0f} MiB.")
    for width in (512, 128):
        batch, alone = finished_rows(width, 10)
        print(f"Width {width}: 31 rows of 10 tokens and one of 100 take {batch / alone:.2f} times that row alone.")
    low, high = caps(128, (6, 100_000))
    print(f"At 2 steps, a cap of 100,000 takes {high / low:.2f} times a cap of 6.")
    seconds = early_exit(Path(__file__).parents[1] / "model_cards" / "translation")
    for steps in list(seconds)[1:]:
        print(f"assistant_early_exit={steps} takes {seconds[steps] / seconds[None]:.2f} times plain greedy decoding.")


if __name__ == "__main__":
    main()
