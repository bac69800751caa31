"""Two model cards in ONNX Runtime: whether the cap costs time, and what int8 costs in BLEU. On one thread."""

import argparse
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import sacrebleu
import torch

from transformers_ut.data import read_pairs
from transformers_ut.export import export
from transformers_ut.export.passes import quantize
from transformers_ut.export.run import open_head
from transformers_ut.training import generate, load_model

CARDS = Path(__file__).parents[1] / "model_cards"


def timed(run: Callable[[], Iterable[Any]]) -> tuple[list[Any], float]:
    start = time.process_time()
    return list(run()), time.process_time() - start


def caps(work: Path) -> str:
    models = {}
    for cap in (30, 400):
        export(CARDS / "parity", work / str(cap), num_encoder_steps=cap)
        models[cap] = open_head(work / str(cap), threads=1).model
    tokenizer, draw = load_model(CARDS / "parity")[1], random.Random(0)
    rows = tokenizer(["".join(draw.choices("01", k=16)) for _ in range(100)]).input_ids

    def seconds(model: Any) -> float:
        return timed(lambda: (model.step(model.start([row])) for row in rows))[1]

    ratio = statistics.median(seconds(models[400]) / seconds(models[30]) for _ in range(15))
    return f"On rows of 16 bits, the parity model takes {ratio:.2f} times as long with a cap of 400 as with one of 30."


def translation(work: Path, sources: list[str], targets: list[str]) -> str:
    export(CARDS / "translation", work / "float32")
    for graph in shutil.copytree(work / "float32", work / "int8").glob("*.onnx"):
        quantize(graph)
    runs: dict[str, Any] = {"PyTorch": partial(generate, *load_model(CARDS / "translation", device="cpu"))}
    runs |= {f"exported, {name}": open_head(work / name, threads=1).outputs for name in ("float32", "int8")}
    lines = ["| | BLEU | sentences a second, batch 1 | batch 32 |", "|---|--:|--:|--:|"]
    for name, run in runs.items():
        (_, alone), (outputs, batched) = (timed(partial(run, sources, batch_size=size)) for size in (1, 32))
        bleu = sacrebleu.corpus_bleu(outputs, [targets]).score
        lines.append(f"| {name} | {bleu:.1f} | {len(sources) / alone:.0f} | {len(sources) / batched:.0f} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exports", description=__doc__)
    parser.add_argument("english", help="a file of Multi30k")
    parser.add_argument("german", help="its translation")
    args = parser.parse_args()
    torch.set_num_threads(1)
    pairs = read_pairs(args.english, args.german)[0]
    with tempfile.TemporaryDirectory() as work:
        print(caps(Path(work)), flush=True)
        print(translation(Path(work), pairs["source"][:], pairs["target"][:]))


if __name__ == "__main__":
    main()
