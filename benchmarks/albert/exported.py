"""Times a halting ALBERT tagger against stock ALBERT, both in ONNX Runtime. Run it on an idle machine."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AlbertForTokenClassification
from transformers.utils import ModelOutput

from transformers_ut.export import export
from transformers_ut.export.run import Graph
from transformers_ut.inference.heads.labels import names_of
from transformers_ut.training import load_model

from .data import Sentences
from .timing import Model, race

THRESHOLDS = (0.9, 0.99)
_INPUTS = ("input_ids", "attention_mask")


def tagger(graph: Graph, threshold: float = 1.0) -> Model:
    def run(**batch: Tensor) -> Any:
        batch |= {"token_type_ids": torch.zeros_like(batch["input_ids"]), "halting_threshold": torch.tensor(threshold)}
        outputs = graph({name: value.numpy() for name, value in batch.items()})
        return ModelOutput({name: torch.from_numpy(value) for name, value in outputs.items()})

    return run


def export_stock(source: str, config: Any, example: Any, path: Path) -> None:
    """Its head is untrained, which does not change its time."""
    stock = AlbertForTokenClassification.from_pretrained(source, num_labels=config.num_labels)
    stock.resize_token_embeddings(config.vocab_size, mean_resizing=False)  # Fine-tuning may have added characters.
    inputs, axes = {name: example[name] for name in _INPUTS}, {name: {0: "batch", 1: "length"} for name in _INPUTS}
    torch.onnx.export(
        stock.eval(), (), path, kwargs=inputs, output_names=["logits"], dynamic_shapes=axes, verbose=False
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.albert.exported", description=__doc__)
    parser.add_argument("model", type=Path, help="the folder of a tagger with `halting='confidence'`")
    parser.add_argument("data", type=Path, help="a CoNLL file")
    parser.add_argument("--source", default="albert/albert-base-v2")
    parser.add_argument("--every", type=int, default=1, help="takes one sentence in so many")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    model, tokenizer = load_model(args.model, device="cpu")
    sentences = Sentences(args.data, tokenizer, names_of(model.config), every=args.every)

    with tempfile.TemporaryDirectory() as name:
        export_stock(args.source, model.config, sentences.batches[-1], path := Path(name, "stock.onnx"))
        taggers = {"stock": tagger(Graph(path, args.threads))}
        export(args.model, folder := Path(name, "ours"))
        graph = Graph(folder / "model.onnx", args.threads)
        taggers |= {f"threshold {each}": tagger(graph, each) for each in THRESHOLDS}
        outputs, seconds = race(taggers, sentences.batches)

    print(f"Stock ALBERT takes {seconds['stock']:.1f} s for {len(sentences.rows):,} sentences.\n")
    print("| tagger | F1 | mean steps | time over stock ALBERT's |\n|---|--:|--:|--:|")
    for name in list(taggers)[1:]:
        scores = sentences.scores(outputs[name])
        print(
            f"| {name} | {scores['score']:.1f} | {scores['mean_steps']:.1f} | {seconds[name] / seconds['stock']:.2f} |"
        )


if __name__ == "__main__":
    main()
