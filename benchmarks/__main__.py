"""Times the Universal Transformer against BART, T5 and CTranslate2 at one shape, taking turns."""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from transformers_ut.integrations.compat import cpu_capabilities

from . import models, report, worker
from .workloads import CAUSES, ENGINES, EXPORTED, FOR_GROWTH, INT8, SWEEP, WORKLOADS, Workload

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["benchmarks.worker"])


def elsewhere(function: Any, *args: Any) -> Any:
    with processes.Pool(1) as pool:
        return pool.apply(function, args)


def measure(workload: Workload, names: list[str], setup: worker.Setup, rounds: int) -> dict[str, dict[str, Any]]:
    lines = {}
    for name in names:
        units = elsewhere(worker.halting_units, name, workload, setup) if name.startswith("act") else {}
        if name in EXPORTED:
            elsewhere(worker.export, name, workload, setup)
        lines[name], other_end = processes.Pipe()
        processes.Process(target=worker.serve, args=(name, workload, setup, units, other_end), daemon=True).start()
        other_end.close()

    def ask(name: str, seed: int | None) -> Any:
        time.sleep(0.03)  # The last worker's threads spin for a moment before they sleep.
        lines[name].send(seed)
        return lines[name].recv()

    first = {}
    # The first round warms up. Beside a GPU there are cores enough for all to compile at once.
    for group in [names] if setup.device == "cuda" else [[name] for name in names]:
        for name in group:
            lines[name].send(0)
        first |= {name: round(lines[name].recv(), 1) for name in group}
    rates: dict[str, list[float]] = {name: [] for name in names}
    for seed in range(1, rounds + 1):
        tokens = int((workload.inputs(seed)["labels"] >= 0).sum())
        for name in names:
            rates[name].append(tokens / ask(name, seed))

    results = {}
    for name, timed in rates.items():
        low, median, high = statistics.quantiles(timed, method="inclusive")
        spread = round((high - low) / 2 / median, 3)
        results[name] = {
            "tokens_per_second": round(median, 1),
            "spread": spread,
            "first_seconds": first[name],
            **ask(name, None),
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[512, 128], help="the first is studied in full")
    parser.add_argument("--workloads", nargs="+", choices=[workload.name for workload in WORKLOADS], metavar="NAME")
    parser.add_argument("--models", nargs="+", choices=[*report.LABELS, *SWEEP], metavar="NAME")
    parser.add_argument(
        "--rounds", type=int, default=7, help="timed rounds; three times as many at batch 1, half for long rows"
    )
    parser.add_argument("--brief", action="store_true", help="leaves out the plot, the causes of speed and long rows")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the torch models")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmark"), help="folder for the JSON and the plots")
    args = parser.parse_args()

    packages = ["torch", "transformers", *filter(find_spec, ("ctranslate2", "onnxruntime"))]
    cpu = f"{cpu_capabilities().get('cpu_name', 'a CPU')} with {torch.backends.cpu.get_cpu_capability()}"
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else cpu
    run = {
        "hardware": hardware,
        "threads": args.threads,
        "dtype": args.dtype,
        **{name: version(name) for name in packages},
    }
    print(", ".join(f"{name} {value}" for name, value in run.items()))
    args.output.mkdir(parents=True, exist_ok=True)
    widths: dict[int, report.Results] = {}
    for width in args.widths:
        results = widths[width] = {}
        with tempfile.TemporaryDirectory() as folder:
            setup = worker.Setup(width, args.device, args.dtype, args.threads, Path(folder))
            if "ctranslate2" in packages:
                elsewhere(models.convert_bart, width, setup.engine_folder)
            for workload in WORKLOADS:
                names = [name for name in workload.contenders if name in (args.models or [name])]
                names = [name for name in names if name not in ENGINES or "ctranslate2" in packages]
                names = [name for name in names if name != INT8 or (args.device, args.dtype) == ("cpu", "float32")]
                names = [n for n in names if n not in EXPORTED or (args.device == "cpu" and "onnxruntime" in packages)]
                in_full = width == args.widths[0] and not args.brief
                names = [name for name in names if name not in SWEEP + CAUSES or in_full]
                chosen = workload.name in (args.workloads or [workload.name])
                chosen = chosen and not (args.brief and workload.name in FOR_GROWTH)
                if workload.gpu_width and not args.workloads:
                    chosen = args.device == "cuda" and width == args.widths[0]
                if names and chosen:
                    sized = replace(setup, width=workload.gpu_width or width)
                    print(f"Timing {workload.name} at width {sized.width}", file=sys.stderr)
                    rounds = (
                        args.rounds // 2 if workload.length > 64 else args.rounds * (3 if workload.batch == 1 else 1)
                    )
                    results[workload.name] = measure(workload, names, sized, max(rounds, 2))
                    (args.output / "results.json").write_text(json.dumps({**run, "widths": widths}, indent=1) + "\n")
        print(f"\n### Width {width}\n\n{report.tables(results)}", flush=True)
    if not (args.models or args.brief):
        title = f"Width {args.widths[0]}, {hardware}, {args.threads} threads"
        report.plot(widths[args.widths[0]], title, args.output / "time-against-steps.png")


if __name__ == "__main__":
    main()
