"""Scores and times distilled models beside their source, all in ONNX Runtime on one thread. Run it on an idle machine.

The source gets torch's own exporter. The graphs are kept, so the same command repeats only the timed runs.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from transformers_ut.data import read_inputs, read_labelled, read_tagged
from transformers_ut.export import export
from transformers_ut.export.passes import quantize
from transformers_ut.export.run import Graph
from transformers_ut.inference.heads import Tagger, head_of
from transformers_ut.inference.metrics import entity_scores
from transformers_ut.tasks.record import hardware
from transformers_ut.training import load_model

Batch = dict[str, np.ndarray]
GRAPH, ROUNDED = "model.onnx", "int8.onnx"
_TURN = 32  # rows that a model runs before the next has its turn, so that a slow spell of the machine meets all


def export_source(source: str, tags: bool, folder: Path) -> None:
    kind = transformers.AutoModelForTokenClassification if tags else transformers.AutoModelForSequenceClassification
    inputs = {name: torch.ones(3, 5, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    folder.mkdir(parents=True, exist_ok=True)
    options: dict[str, Any] = {"output_names": ["logits"], "external_data": False, "verbose": False}
    torch.onnx.export(kind.from_pretrained(source), (), folder / GRAPH, kwargs=inputs, dynamic_shapes=axes, **options)


def race(graphs: dict[Any, tuple[Graph, float]], batches: list[Batch]) -> tuple[dict[Any, list[Any]], dict[Any, float]]:
    """Each graph's outputs and seconds, at its threshold."""
    outputs: dict[Any, list[Any]] = {name: [] for name in graphs}
    seconds, turn = dict.fromkeys(graphs, 0.0), max(_TURN // len(batches[0]["input_ids"]), 1)
    for first in range(0, len(batches), turn):
        for name, (graph, threshold) in graphs.items():
            more = {"halting_threshold": np.array(threshold, np.float32)}
            if not first:
                graph(batches[0] | more)  # warms up
            start = time.process_time()
            outputs[name] += [graph(batch | more) for batch in batches[first : first + turn]]
            seconds[name] += time.process_time() - start
    return outputs, seconds


def batches_of(head: Any, rows: list[Any], size: int) -> list[Batch]:
    padded = (head.padded(rows[at : at + size]) for at in range(0, len(rows), size))
    batches = [{name: value.numpy() for name, value in batch.items()} for batch in padded]
    return [{"token_type_ids": np.zeros_like(batch["input_ids"])} | batch for batch in batches]


def answers(head: Any, rows: list[Any], outputs: list[Batch]) -> list[Any]:
    best = (each for output in outputs for each in output["logits"].argmax(-1))
    return [np.array(head.names)[each[row.get("starts", ())]].tolist() for row, each in zip(rows, best, strict=True)]


def points(found: list[Any], wanted: list[Any]) -> float:
    tags = isinstance(found[0], list)
    return 100 * (entity_scores(found, wanted)["entity_f1"] if tags else np.equal(found, wanted).mean())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distilled", description=__doc__)
    parser.add_argument("source", help="the fine-tuned encoder")
    parser.add_argument("data", type=Path, help="test data that no model has seen")
    parser.add_argument("models", type=Path, nargs="+", help="folders that `distill` has made of the source")
    parser.add_argument("--unlabelled", action="store_true", help="the data has texts alone")
    parser.add_argument("--every", type=int, default=8, help="batch 1 is timed on one row in so many")
    parser.add_argument("--work", type=Path, default=Path("runs/distilled-benchmark"), help="folder for the graphs")
    parser.add_argument("--export-only", action="store_true")
    args = parser.parse_args()

    models = {folder.name: load_model(folder, device="cpu") for folder in args.models}
    model, tokenizer = models[args.models[0].name]
    head = head_of(model)(model, tokenizer, 32)
    tags, graphs = isinstance(head, Tagger), {}
    for name, folder in zip(("source", *models), (None, *args.models), strict=True):
        kept = args.work / Path(args.source).name / name
        if not (kept / ROUNDED).exists():
            export(folder, kept) if folder else export_source(args.source, tags, kept)
            quantize(kept / GRAPH, kept / ROUNDED)
        threshold = models[name][0].config.halting_threshold if folder else 1.0
        graphs |= {(name, 32): (Graph(kept / GRAPH, 1), threshold), (name, 8): (Graph(kept / ROUNDED, 1), threshold)}
    if args.export_only:
        return

    reader = read_tagged if tags else read_labelled
    data = read_inputs(args.data, like="tagged" if tags else "labelled")[0] if args.unlabelled else reader(args.data)[0]
    rows: list[Any] = head.read(data[head.columns[0]][:])
    order = sorted(range(len(rows)), key=lambda row: len(rows[row]["input_ids"]))
    rows, data = [rows[row] for row in order], data.select(order)
    outputs, batched = race(graphs, batches_of(head, rows, 32))
    _, alone = race(graphs, batches_of(head, rows[:: args.every], 1))

    source = ("source", 32)
    print(hardware(torch.device("cpu"))["hardware"], f"\nThe source: {batched[source]:.1f} s for {len(rows):,} rows.\n")
    print("| model | bits | score | agreement | mean steps | speed at batch 32 | at batch 1 |\n|---|" + "--:|" * 6)
    for key, made in outputs.items():
        found, steps = answers(head, rows, made), [each["ponder_steps"] for each in made if "ponder_steps" in each]
        cells = [
            "" if args.unlabelled else f"{points(found, data[head.columns[1]][:]):.2f}",
            f"{points(found, answers(head, rows, outputs[source])):.2f}",
            f"{np.concatenate([each[each > 0] for each in steps]).mean():.1f}" if steps else "",
            *(f"{seconds[source] / seconds[key]:.2f}" for seconds in (batched, alone)),
        ]
        print("|", " | ".join([*map(str, key), *cells]), "|")


if __name__ == "__main__":
    main()
