"""Folds a language model, trains the loop and the same layers run once alike, and gives each one's perplexity.

The text is LAMBADA's novels, of which every eighth is held out. The same command resumes.
"""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path

from transformers_ut.data import read_texts
from transformers_ut.training import evaluate, load_model

from .commands import command, is_model

FOLD = {"num_prelude_layers": 12, "layers_per_step": 6, "num_coda_layers": 6, "fold": "last"}
TRAINING = {"per_device_train_batch_size": 4, "learning_rate": 2e-4, "eval_strategy": "no", "save_steps": 50}
WORDS, HELD_OUT = 160, 8
PASSAGES = {"train": 20_000, "validation": 4, "test": 48}


def passages(novel: Path) -> Iterator[str]:
    """Whole sentences, until they have `WORDS` words."""
    words: list[str] = []
    for line in novel.read_text(encoding="utf-8").splitlines():
        words += line.split()
        if len(words) >= WORDS:
            yield " ".join(words[: 2 * WORDS])
            words = []


def write_texts(novels: list[Path], work: Path) -> None:
    held = novels[::HELD_OUT]
    rest = [novel for novel in novels if novel not in held]
    for name, books in (("train", rest), ("validation", held), ("test", held)):
        texts = [text for book in books for text in passages(book)]
        chosen = random.Random(name).sample(texts, min(PASSAGES[name], len(texts)))
        (work / f"{name}.txt").write_text("\n".join(chosen) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.folding", description=__doc__)
    parser.add_argument("data", type=Path, help="LAMBADA's folder, which holds train-novels")
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--updates", type=int, default=300, help="of 4 passages, for each model")
    parser.add_argument("--work", type=Path, default=Path("runs/folding"), help="folder for the models")
    args = parser.parse_args()
    work, novels = args.work, sorted((args.data / "train-novels").rglob("*.txt"))
    if len(novels) < 2:
        parser.error(f"{args.data / 'train-novels'} must hold at least two novels, as .txt files")
    work.mkdir(parents=True, exist_ok=True)
    write_texts(novels, work)

    for name, fold in (("original", {}), ("fold", FOLD)):
        if not is_model(work / name):
            command("convert", args.source, output=work / name, **fold)
    files = {"from": work / "fold", "train": work / "train.txt", "validation": work / "validation.txt"}
    for name, depth in (("looped", {}), ("once", {"num_decoder_steps": 1})):
        if not is_model(work / name):
            command("train", output=work / name, max_steps=args.updates, **files, **TRAINING, **depth)

    test = read_texts(work / "test.txt")[0]

    def perplexity(name: str, **changes: int) -> str:
        model, tokenizer = load_model(work / name, **changes)  # Untrained, it has the source's precision.
        return f"{evaluate(model.float(), tokenizer, test, batch_size=4)['perplexity']:.1f}"

    print("| perplexity | untrained | trained |\n|---|--:|--:|")
    print(f"| original | {perplexity('original')} | |", flush=True)
    print(f"| fold | {perplexity('fold')} | {perplexity('looped')} |", flush=True)
    print(f"| its layers run once | {perplexity('fold', num_decoder_steps=1)} | {perplexity('once')} |")


if __name__ == "__main__":
    main()
