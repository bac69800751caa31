"""Scores and times the script of a tagger's export, in float32 and in 8 bits, by the CPU time of one thread."""

import argparse
import tempfile
import time
from pathlib import Path

from transformers_ut.data import read_tagged
from transformers_ut.export import export
from transformers_ut.export.run import open_head
from transformers_ut.inference.metrics import entity_scores


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.albert.int8", description=__doc__)
    parser.add_argument("model", type=Path, help="the folder of a tagger")
    parser.add_argument("data", type=Path, help="a CoNLL file, which the export does not see")
    parser.add_argument("--every", type=int, default=1, help="takes one sentence in so many")
    args = parser.parse_args()
    rows = read_tagged(args.data)[0].shard(args.every, 0, contiguous=False)
    texts = [" ".join(words) for words in rows["words"]]

    print("| weights | batch | entity F1 | sentences a second | rows that differ from batch 1 |\n|---|--:|--:|--:|--:|")
    for weights in ("float32", "int8"):
        with tempfile.TemporaryDirectory() as folder:
            export(args.model, folder, int8=weights == "int8")
            head, tags = open_head(Path(folder), threads=1), {}
            for size in (1, 32):
                start = time.process_time()
                tags[size] = [line.split() for line in head.outputs(texts, size)]
                speed = len(texts) / (time.process_time() - start)
                score = 100 * entity_scores(tags[size], rows["tags"][:])["entity_f1"]
                changed = sum(a != b for a, b in zip(tags[1], tags[size], strict=True))
                print(f"| {weights} | {size} | {score:.1f} | {speed:.0f} | {changed} of {len(texts)} |", flush=True)


if __name__ == "__main__":
    main()
