"""Streaming a large corpus: the time to the first update, how full the rows are, tokens a second, and memory."""

import argparse
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import Any

import psutil

FILES = 10
RUNS = {
    "`--packing false`, 32 lines": {"packing": False},
    "1 packed row": {"per_device_train_batch_size": 1},
    "32 packed rows of `--running-text`": {"running_text": True},
    "32 packed rows": {},
}


def write_corpus(texts: list[Path], folder: Path, size: float) -> None:
    """The texts, repeated until the files have `size` bytes in all."""
    sources = cycle(texts)
    for number in range(FILES):
        with (folder / f"{number}.txt").open("wb") as file:
            while file.tell() < size / FILES:
                file.write(next(sources).read_bytes() + b"\n")


def measure(folder: Path, settings: dict[str, Any], launched: float, seconds: float, reading: float) -> dict[str, Any]:
    """Trains for `seconds`. A CPU would need days for the corpus, so the batches are then drawn without the model."""
    import datasets
    from transformers import TrainerCallback

    from transformers_ut.data import read_texts
    from transformers_ut.training import train

    found: dict[str, Any] = {"places": 0, "held": 0, "learnt": 0, "memory": []}

    def note(model: Any, args: Any, batch: dict[str, Any]) -> None:
        found["places"] += batch["attention_mask"].numel()
        found["held"] += int(batch["attention_mask"].sum())
        found["learnt"] += int((batch["labels"][:, 1:] >= 0).sum())

    class Watch(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, model: Any, train_dataloader: Any, **_: Any) -> None:
            if state.global_step == 1:
                found["first"] = time.time() - launched
                model.register_forward_pre_hook(note, with_kwargs=True)
            elif (taken := time.time() - launched - found["first"]) > seconds:
                found["speed"], tokens, end = found["learnt"] / taken, 0, time.time() + reading
                while time.time() < end:
                    tokens += int(next(train_dataloader)["attention_mask"].sum())
                    found["memory"].append((tokens, psutil.Process().memory_info().rss / 2**20))
                raise KeyboardInterrupt

    datasets.disable_progress_bars()
    rows = read_texts(folder / "*.txt", streaming=True, running_text=settings.pop("running_text", False))[0]
    try:
        train(rows, folder / "model", max_steps=100_000, disable_tqdm=True, callbacks=[Watch()], **settings)
    except KeyboardInterrupt:
        shutil.rmtree(folder / "model")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.corpus", description=__doc__)
    parser.add_argument("texts", type=Path, help="a folder of .txt files with a sentence on each line")
    parser.add_argument("--megabytes", type=float, default=500)
    parser.add_argument("--seconds", type=float, default=12, help="of training in each run")
    parser.add_argument("--reading", type=float, default=60, help="seconds in which the last run goes on reading")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_corpus(sorted(args.texts.rglob("*.txt")), Path(name), args.megabytes * 1e6)
        print("| a batch | seconds to the first update | places with a token | tokens a second |\n|---|--:|--:|--:|")
        for label, settings in RUNS.items():
            times = time.time(), args.seconds, 0 if settings else args.reading
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                found = fresh.submit(measure, Path(name), settings, *times).result()
            share = found["held"] / found["places"]
            print(f"| {label} | {found['first']:.0f} | {share:.1%} | {found['speed']:,.0f} |", flush=True)
    print("\n| million tokens read | peak MiB since the row above |\n|--:|--:|")
    memory = found["memory"]
    for part in filter(None, (memory[len(memory) * at // 5 : len(memory) * (at + 1) // 5] for at in range(5))):
        print(f"| {part[-1][0] / 1e6:.1f} | {max(size for _, size in part):,.0f} |")


if __name__ == "__main__":
    main()
