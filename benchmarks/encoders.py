"""CPU milliseconds a sentence, for models of the BERT family and their conversions, taking turns on one thread."""

import argparse
import re
import statistics
import tempfile
import time
from pydoc_data.topics import topics

import torch
import transformers

from transformers_ut.convert import convert

SOURCES = {
    "dslim/bert-base-NER": "AutoModelForTokenClassification",
    "FacebookAI/roberta-base": "AutoModel",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "AutoModelForSequenceClassification",
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
}


def sentences() -> list[str]:
    """English prose that every Python has: its own manual."""
    text = " ".join(" ".join(topics.values()).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z][A-Za-z ,-]{20,200}\.(?= )", text)))


@torch.inference_mode()
def seconds(models: list[torch.nn.Module], batches: list[dict[str, torch.Tensor]]) -> list[list[float]]:
    """For each model, the time of each batch but the first, which warms up. They take turns at going first."""
    times: list[list[float]] = [[], []]
    for number, batch in enumerate(batches):
        for at in (number % 2, 1 - number % 2):
            began = time.process_time()
            models[at](**batch)
            times[at].append(time.process_time() - began)
    return [each[1:] for each in times]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.encoders", description=__doc__)
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=list(SOURCES), metavar="NAME")
    args, texts = parser.parse_args(), sentences()
    torch.set_num_threads(1)
    print("| model | batch | stock | converted | speed-up, and its range |\n|---|--:|--:|--:|--:|")
    for source in args.sources:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            convert(source, folder)
            models = [getattr(transformers, SOURCES[source]).from_pretrained(name) for name in (source, folder)]
            tokenizer = transformers.AutoTokenizer.from_pretrained(source)
            # A conversion skips padding, of which a batch of sorted sentences has little.
            alike = sorted(texts, key=lambda text: len(tokenizer.tokenize(text)))[len(texts) // 3 :]
            for label, rows, size, count in (("1", texts, 1, 60), ("32", texts, 32, 3), ("32, sorted", alike, 32, 4)):
                groups = [rows[start : start + size] for start in range(0, size * (count + 1), size)]
                stock, ours = seconds(models, [tokenizer(group, padding=True, return_tensors="pt") for group in groups])
                cells = [f"{1000 * statistics.mean(each) / size:.1f}" for each in (stock, ours)]
                ratios = [theirs / mine for theirs, mine in zip(stock, ours, strict=True)]
                cells.append(f"{sum(stock) / sum(ours):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
                print(f"| {source} | {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
