"""Where the time of a call goes, at width 512 on the CPU: `python -m benchmarks.breakdown`."""

import statistics
import time
from pathlib import Path

import torch

from . import worker
from .workloads import WORKLOADS

_PRODUCTS = ("aten::mm", "aten::addmm", "mkldnn::_linear_pointwise", "mkldnn::_reorder_linear_weight")
_ROUNDS = 3


def main() -> None:
    setup = worker.Setup(512, "cpu", "float32", torch.get_num_threads(), Path())
    print("| workload | model | ms a call | products with weights | attention | all else |\n|---|---|--:|--:|--:|--:|")
    for workload in WORKLOADS:
        if workload.name not in ("batch-1", "batch-8-beams-4", "batch-32", "train"):
            continue
        for name in ("bart", "fixed", "act-2"):
            units = worker.halting_units(name, workload, setup) if name == "act-2" else {}
            _, run = worker.torch_contender(name, workload, setup, units)
            run(0)
            rounds = []
            for seed in range(1, _ROUNDS + 1):
                # The profiler slows small operations, so the whole is timed without it, and the rest is the difference.
                start = time.perf_counter()
                run(seed)
                whole = (time.perf_counter() - start) * 1000
                with torch.profiler.profile() as trace:
                    run(seed)
                own = {event.key: event.self_cpu_time_total / 1000 for event in trace.key_averages()}
                attention = sum(spent for key, spent in own.items() if "flash_attention" in key)
                rounds.append((whole, sum(own.get(key, 0) for key in _PRODUCTS), attention))
            whole, products, attention = map(statistics.median, zip(*rounds, strict=True))
            cells = (f"{spent:,.0f}" for spent in (whole, products, attention, whole - products - attention))
            print(f"| {workload.name} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
