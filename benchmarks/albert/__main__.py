"""Fine-tunes ALBERT with halting, as docs/distilling.md does, and stock ALBERT for as long. Then it compares them.

One stock model has all its steps, and the other the fewest that take as long as halting does in batches of 32.
Run it on an idle machine. The same command keeps the finished models, and repeats the timed runs.
"""

import argparse
import json
import math
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from transformers_ut.inference.heads.labels import names_of
from transformers_ut.plots.words import plot_word_steps
from transformers_ut.tasks.record import hardware
from transformers_ut.training import load_model

from .data import Sentences, Texts
from .pictures import score_against_time
from .timing import Model, race
from .training import train_ours, train_stock

HEADS = {"tagger": Sentences, "classifier": Texts}
THRESHOLDS, DEPTHS = (0.7, 0.9, 0.97, 0.999), (1, 2, 3, 4, 8)
_FEW = 10  # `train` scores its model for the card, and a few rows do for that.
_TIMED = 6  # so many validation batches choose the lower depth


def kept(path: Path, make: Callable[[], Any]) -> Any:
    """What `make` gives, or gave in an earlier run."""
    if not path.exists():
        write(path, make())
    return json.loads(path.read_text())


def write(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps(content, indent=1) + "\n")
    draft.replace(path)


def compare(models: dict[str, Model], rows: Texts) -> tuple[dict[str, Any], list[Any]]:
    """Each model's score and time, and the outputs of the one that halts."""
    outputs, seconds = race(models, rows.batches)
    figures = {name: rows.scores(each) | {"seconds": round(seconds[name], 3)} for name, each in outputs.items()}
    return figures, outputs["halting"]


def measure(args: argparse.Namespace, work: Path) -> dict[str, Any]:
    kind, rows = HEADS[args.head], HEADS[args.head].read(args.train)
    few = kind.read(args.validation)[:_FEW]
    ours = partial(train_ours, args.source, rows, rows.from_dict(few), num_train_epochs=args.epochs, bf16=args.bf16)
    training = {"halting": kept(work / "halting.json", partial(ours, work / "halting"))}

    halting, tokenizer = load_model(work / "halting", device=args.device)
    fixed, _ = load_model(work / "halting", device=args.device, halting="none")
    full, cap = AutoConfig.from_pretrained(args.source), halting.config.num_encoder_steps

    def stock(name: str, depth: int) -> Model:
        settings = (work / f"{name}-{depth}", training["halting"]["cpu_seconds"], args.bf16, depth)
        training[name] = kept(work / f"{name}-{depth}.json", partial(train_stock, args.source, kind, rows, *settings))
        model = kind.stock.from_pretrained(settings[0]).to(args.device)
        # `train` gives new characters tokens of their own, which are unknown to this model.
        known, unknown = full.vocab_size, tokenizer.unk_token_id
        return lambda input_ids, **rest: model(input_ids.where(input_ids < known, unknown), **rest)

    batched = partial(kind, tokenizer=tokenizer, names=names_of(halting.config), device=args.device)
    models = {"stock": stock("stock", full.num_hidden_layers), "halting": halting}
    validation = batched(args.validation, every=args.every)

    def matching_depth() -> int:
        _, seconds = race(models, validation.batches[:: max(len(validation.batches) // _TIMED, 1)])
        return min(math.ceil(full.num_hidden_layers * seconds["halting"] / seconds["stock"]), cap)

    depth = args.depth or kept(work / f"depth-on-{args.device}.json", matching_depth)
    models |= {"shallow": stock("shallow", depth), "cut": partial(fixed, num_encoder_steps=depth)}

    sweep = {f"threshold {each}": partial(halting, halting_threshold=each) for each in THRESHOLDS}
    sweep |= {f"steps {each}": partial(fixed, num_encoder_steps=each) for each in DEPTHS if depth != each <= cap}
    swept, outputs = compare(models | sweep, validation)
    tested = {size: compare(models, batched(args.test, batch_size=size))[0] for size in kind.batch_sizes}
    return {
        "metric": kind.metric,
        "threshold": halting.config.halting_threshold,
        "stock_depth": full.num_hidden_layers,
        "cap": cap,
        "depth": depth,
        "rows": {"validation": len(validation.rows), "test": len(kind.read(args.test))},
        "training": training,
        "test": tested,
        "validation": swept,
        "effort": validation.effort(outputs),
    }


def summary(result: dict[str, Any]) -> str:
    tests, depth = result["test"], result["depth"]
    names = {
        "stock": ("stock ALBERT", result["stock_depth"]),
        "halting": ("halting", None),
        "cut": ("the same weights at a fixed depth", depth),
        "shallow": ("stock ALBERT, fine-tuned at that depth", depth),
    }
    speeds = " | ".join(f"speed at batch {size}" for size in tests)
    lines = [f"| model | {result['metric']} | mean steps | {speeds} |", "|---|" + "--:|" * (2 + len(tests))]
    for key, (name, steps) in names.items():
        first = next(iter(tests.values()))[key]
        speeds = " | ".join(f"{each['stock']['seconds'] / each[key]['seconds']:.1f}" for each in tests.values())
        lines.append(f"| {name} | {first['score']:.1f} | {steps or round(first['mean_steps'], 1)} | {speeds} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.albert", description=__doc__)
    parser.add_argument("head", choices=HEADS)
    for name in ("train", "validation", "test"):
        parser.add_argument(name, type=Path, help="a file")
    parser.add_argument("--source", default="albert/albert-base-v2")
    parser.add_argument("--epochs", type=float, default=3, help="of the model that halts")
    parser.add_argument("--depth", type=int, help="of the shallow model, in place of the one that takes as long")
    parser.add_argument("--bf16", action="store_true", help="in training")
    parser.add_argument("--every", type=int, default=1, help="scores one validation row in so many")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for scoring and timing")
    parser.add_argument("--work", type=Path, default=Path("runs/albert-benchmark"), help="folder for the models")
    parser.add_argument("--results", type=Path, default=Path("benchmarks/albert"), help="folder for the figures")
    parser.add_argument("--pictures", type=Path, default=Path("docs/images"))
    args = parser.parse_args()
    if missing := [str(file) for file in (args.train, args.validation, args.test) if not file.is_file()]:
        parser.error(f"there is no file {', '.join(missing)}")
    if args.epochs <= 0 or args.every < 1 or (args.depth or 1) < 1:
        parser.error("--epochs, --every and --depth must be above 0")
    work = args.work / args.head
    recipe = {"source": args.source, "train": args.train.name, "epochs": args.epochs, "bf16": args.bf16}
    if (earlier := kept(work / "recipe.json", lambda: recipe)) != recipe:
        parser.error(f"{work} holds the models of {earlier}. Choose another --work")

    result = recipe | hardware(torch.device(args.device)) | {name: version(name) for name in ("torch", "transformers")}
    result |= measure(args, work)
    write(args.results / f"{args.head}.json", result)
    score_against_time(result).save(args.pictures / f"{args.head}-time.png")
    if result["effort"]:
        plot_word_steps(result["effort"], result["cap"]).save(args.pictures / f"{args.head}-words.png")
    print(summary(result))


if __name__ == "__main__":
    main()
