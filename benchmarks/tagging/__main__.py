"""Fine-tunes ALBERT on CoNLL-2003 with and without halting, then scores and times both. Run it on an idle machine.

Threshold and patience are chosen on the development set, and no others see the test set.
The same command resumes, and repeats only the timed runs.
"""

import argparse
import json
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import AlbertForTokenClassification

from transformers_ut.tasks.record import hardware
from transformers_ut.training import load_model

from . import pictures
from .scoring import Scores, Sentences, Tagger, choose, race, run
from .training import schedule, train_ours, train_stock

FILES = ("eng.train", "eng.testa", "eng.testb")
THRESHOLDS = (0.5, 0.7, 0.9, 0.99)
PATIENCES = (1, 2, 3)
MARGIN = 0.5  # how far below stock ALBERT's development F1 a choice may lie
TIMED = 6  # The sweep times so many development batches, from short to long.


def taggers_in(work: Path, device: str) -> tuple[dict[str, Tagger], Any]:
    stock = AlbertForTokenClassification.from_pretrained(work / "stock").to(device)
    fixed, tokenizer = load_model(work / "ours", device=device, halting="none")
    taggers: dict[str, Tagger] = {"stock": stock}
    for patience in PATIENCES:
        model, _ = load_model(work / "ours", device=device, halting_patience=patience)
        for each in THRESHOLDS:
            taggers[f"patience {patience}, threshold {each}"] = partial(model, halting_threshold=each)
    depths = range(1, stock.config.num_hidden_layers + 1)
    return taggers | {f"steps {each}": partial(fixed, num_encoder_steps=each) for each in depths}, tokenizer


def develop(taggers: dict[str, Tagger], sentences: Sentences, depth: int, path: Path) -> dict[str, Scores]:
    """Every tagger's scores, which are kept in `path` as they come."""
    scores = json.loads(path.read_text()) if path.exists() else {}
    for name, tagger in taggers.items():
        if name in scores:
            continue
        if name.startswith("steps"):  # One pass serves all depths.
            outputs = run(partial(taggers[f"steps {depth}"], output_steps=True), sentences.batches)
            for steps, each in enumerate(zip(*(output.step_logits for output in outputs), strict=True), 1):
                scores[f"steps {steps}"] = {"f1": sentences.f1(list(each)), "mean_steps": steps}
        else:
            outputs = run(tagger, sentences.batches)
            effort = {} if name == "stock" else {"effort": sentences.effort(outputs)}
            scores[name] = sentences.scores(outputs, depth) | effort
        write(path, scores)
        print(f"Scored {name} on the development set.", flush=True)
    return {name: scores[name] for name in taggers}


def measure(data: Path, work: Path, device: str, every: int) -> dict[str, Any]:
    taggers, tokenizer = taggers_in(work, device)
    config = taggers["stock"].config
    names, depth = [config.id2label[number] for number in range(config.num_labels)], config.num_hidden_layers
    development = Sentences(data / FILES[1], tokenizer, names, device, every)
    test = Sentences(data / FILES[2], tokenizer, names, device)
    scores = develop(taggers, development, depth, work / f"development-{every}.json")
    halting = {name: each for name, each in scores.items() if name.startswith("patience")}
    threshold = choose(halting, scores["stock"]["f1"] - MARGIN)
    efforts = {name: each.pop("effort", None) for name, each in scores.items()}

    outputs, seconds = race({name: taggers[name] for name in ("stock", threshold)}, test.batches)
    tested = {name: test.scores(each, depth) | {"seconds": round(seconds[name], 3)} for name, each in outputs.items()}

    skipped = {f"steps {each}" for each in range(5, depth) if each not in (6, 8)}  # to save time
    stride = max(len(development.batches) // TIMED, 1)
    sample = development.batches[stride // 2 :: stride]
    _, seconds = race({name: tagger for name, tagger in taggers.items() if name not in skipped}, sample)
    for name in seconds:
        scores[name]["time"] = round(seconds[name] / seconds["stock"], 3)
    counts = {"test": len(test.words), "development": len(development.words)}
    counts["development_timed"] = sum(len(batch["input_ids"]) for batch in sample)
    return {"sentences": counts, "test": tested, "development": scores, "effort": efforts[threshold]}


def summary(result: dict[str, Any]) -> str:
    stock, halting = (each["seconds"] for each in result["test"].values())
    rows = [f"| {name} | {each['f1']:.1f} | {each['mean_steps']:.3g} |" for name, each in result["test"].items()]
    return "\n".join(["| tagger | test F1 | mean steps |", "|---|--:|--:|", *rows]) + (
        f"\n\nStock ALBERT takes {stock:.3g} s, halting {halting:.3g} s ({stock / halting:.1f} times as fast), "
        f"on {result['hardware']}, threads: {result['threads']}."
    )


def write(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps(content, indent=1) + "\n")
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tagging", description=__doc__)
    parser.add_argument("data", type=Path, help=f"a folder with {', '.join(FILES)}")
    parser.add_argument("--source", default="albert/albert-base-v2")
    parser.add_argument("--updates", type=int, default=2000, help="for each model")
    parser.add_argument("--batch-size", type=int, default=32, help="in training")
    parser.add_argument("--every", type=int, default=1, help="scores one development sentence in so many")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for scoring and timing")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for scoring and timing")
    parser.add_argument("--work", type=Path, default=Path("runs/tagging"), help="folder for the models")
    parser.add_argument("--result", type=Path, default=Path("benchmarks/tagging/result.json"))
    parser.add_argument("--pictures", type=Path, default=Path("docs/images"))
    args = parser.parse_args()
    if missing := [file for file in FILES if not (args.data / file).is_file()]:
        parser.error(f"{args.data} lacks {', '.join(missing)}")
    if min(args.updates, args.batch_size, args.every, args.threads) < 1:
        parser.error("--updates, --batch-size, --every and --threads must be at least 1")
    recipe = {"source": args.source, "updates": args.updates, "batch_size": args.batch_size}
    record = args.work / "recipe.json"
    if record.exists() and (earlier := json.loads(record.read_text())) != recipe:
        parser.error(f"{args.work} holds the models of {earlier}. Choose another --work")
    write(record, recipe)

    for train in (train_ours, train_stock):
        train(args.source, args.data, args.work, schedule(args.updates, args.batch_size))
    torch.set_num_threads(args.threads)
    result = recipe | hardware(torch.device(args.device))
    result |= {name: version(name) for name in ("torch", "transformers")}
    result |= measure(args.data, args.work, args.device, args.every)
    write(args.result, result)
    pictures.f1_against_time(result).save(args.pictures / "tagging-time.png")
    pictures.slowest_words(result).save(args.pictures / "tagging-words.png")
    print(summary(result))


if __name__ == "__main__":
    main()
