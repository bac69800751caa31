"""Tokens a second and the median time to the first token, for requests of mixed lengths that all arrive at once.

The models are SmolLM2 as published and as converted, and an untrained fold of it with and without halting. Prompts are
pieces of the licence, and every answer runs to its limit. vLLM runs in the environment that `scripts/test-vllm` makes.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig
from transformers.generation import BaseStreamer

from transformers_ut.convert import convert

ROOT = Path(__file__).parents[1]
FOLD = {"num_prelude_layers": 1, "layers_per_step": 7, "num_coda_layers": 1}
HALTING = {"halting": "converged", "halting_threshold": 0.5}
OURS = ("converted", "folded", "halting")
PROMPT, ANSWER, BATCH = (16, 112), (8, 40), 8
ENGINES = ("`generate`, one by one", f"`generate`, batches of {BATCH}", "`generate_batch`", "vLLM")
ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
IN_ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}

Requests = list[tuple[list[int], int]]  # prompts, and how many tokens each wants
Run = Callable[[Requests], list[float]]  # It answers them, and tells when each got its first token.


def new_requests(source: str, count: int) -> Requests:
    text, draw = (
        AutoTokenizer.from_pretrained(source)(" ".join((ROOT / "LICENSE").read_text().split())),
        random.Random(0),
    )
    starts = draw.sample(range(len(text.input_ids) - PROMPT[1]), count)
    return [(text.input_ids[start : start + draw.randint(*PROMPT)], draw.randint(*ANSWER)) for start in starts]


class Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []  # The first is the prompt's.

    def put(self, value: Any) -> None:
        self.times.append(perf_counter())

    def end(self) -> None:
        pass


def padded(model: Any, size: int, steps: list[int], requests: Requests) -> list[float]:
    """A row stops at its own limit. `steps` gets those of each token, if the model may halt."""
    firsts, halts = [], getattr(model.config, "learns_to_halt", False)
    for start in range(0, len(requests), size):
        prompts, counts = zip(*requests[start : start + size], strict=True)
        width, clock = max(map(len, prompts)), Clock()
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
        ends = width + torch.tensor(counts, device=model.device)
        output = model.generate(
            ids.clamp(min=0),
            attention_mask=ids >= 0,
            **{"max_new_tokens": max(counts), "do_sample": False, "eos_token_id": None, "pad_token_id": 0},
            stopping_criteria=[lambda rows, scores, ends=ends: rows.shape[1] >= ends],
            streamer=clock,
            **{"return_dict_in_generate": True, "return_ponder_steps": True} if halts else {},
        )
        firsts += clock.times[1:2] * len(prompts)
        steps += output.ponder_steps[output.ponder_steps > 0].tolist() if halts else []
    return firsts


@contextmanager
def continuous_batching(model: Any) -> Iterator[Run]:
    """`generate_batch`'s manager, which takes a limit for each request."""
    batching = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=512, allow_block_sharing=False)
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1)

    def run(requests: Requests) -> list[float]:
        for prompt, count in requests:
            manager.add_request(prompt, max_new_tokens=count, record_timestamps=True)
        results = [manager.get_result(timeout=600) for _ in requests]
        assert sum(len(result.generated_tokens) for result in results) == sum(count for _, count in requests)
        return [result.timestamps[0] for result in results]

    with model.continuous_batching_context_manager(greedy, continuous_batching_config=batching) as manager:
        yield run


@contextmanager
def vllm_engine(folder: str, dtype: str, eager: bool) -> Iterator[Run]:
    from vllm import LLM, SamplingParams

    small = {"max_model_len": 256, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 2**29}
    small |= {"gpu_memory_utilization": 0.2, "enable_prefix_caching": False, "skip_tokenizer_init": True}
    engine = LLM(folder, dtype=dtype, enforce_eager=eager, **small).llm_engine

    def run(requests: Requests) -> list[float]:
        for number, (prompt, count) in enumerate(requests):
            settings = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
            engine.add_request(str(number), {"prompt_token_ids": prompt}, settings)
        firsts, lengths = {}, {}
        while engine.has_unfinished_requests():
            for output in engine.step():
                firsts.setdefault(output.request_id, perf_counter())
                lengths[output.request_id] = len(output.outputs[0].token_ids)
        assert sum(lengths.values()) == sum(count for _, count in requests)
        return list(firsts.values())

    try:
        yield run
    finally:
        engine.engine_core.shutdown()


def measure(run: Run, requests: Requests, rounds: int) -> str:
    """The quickest round, after a short one to warm up."""
    run([(prompt, 2) for prompt, _ in requests[:2]])
    results = []
    for _ in range(rounds):
        began = perf_counter()
        firsts = run(requests)
        results.append(
            (sum(count for _, count in requests) / (perf_counter() - began), statistics.median(firsts) - began)
        )
    print(results, file=sys.stderr, flush=True)
    return "{:.1f}; {:.1f} s".format(*max(results))


def in_transformers(folder: str, requests: Requests, args: argparse.Namespace) -> tuple[list[str], list[int]]:
    model, steps = AutoModelForCausalLM.from_pretrained(folder, dtype=args.dtype).to(args.device), []
    cells = [measure(partial(padded, model, *how), requests, 1) for how in ((1, steps), (BATCH, []))]
    with continuous_batching(model) as run:
        return [*cells, measure(run, requests, args.rounds)], steps


def in_vllm(file: Path, requests: Requests, args: argparse.Namespace) -> None:
    """Replaces each model's folder in the file by its figures."""
    cells = {}
    for name, folder in json.loads(file.read_text()).items():
        with vllm_engine(folder, args.dtype, eager="compiled" not in name) as run:
            cells[name] = measure(run, requests, args.rounds)
    file.write_text(json.dumps(cells))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--vllm", metavar="PYTHON", help="the Python that has vLLM, such as .venv-vllm/bin/python")
    parser.add_argument("--compiled", action="store_true", help="add the stock model as vLLM compiles it")
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2, help="in each of the two engines")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    requests = new_requests(args.source, args.requests)
    if args.worker:
        return in_vllm(args.worker, requests, args)
    with tempfile.TemporaryDirectory() as work:
        folders, rows = {"stock Llama": args.source} | {name: f"{work}/{name}" for name in OURS}, {}
        convert(args.source, folders["converted"])
        convert(args.source, folders["folded"], **FOLD)
        AutoModelForCausalLM.from_pretrained(folders["folded"], **HALTING).save_pretrained(folders["halting"])
        for name, folder in folders.items():
            rows[name], steps = in_transformers(folder, requests, args)
        if args.vllm:
            folders |= {"stock Llama, compiled": args.source} if args.compiled else {}
            (file := Path(work, "vllm.json")).write_text(json.dumps(folders))
            worker = [args.vllm, "-m", "benchmarks.serving", *sys.argv[1:], "--worker", file]
            subprocess.run(
                worker, cwd=ROOT, env=os.environ | ON_LOOPBACK | IN_ONE_PROCESS, stdout=sys.stderr, check=True
            )
            for name, cell in json.loads(file.read_text()).items():
                rows.setdefault(name, [""] * 3).append(cell)
    print(f"{sum(len(prompt) for prompt, _ in requests)} tokens in, {sum(count for _, count in requests)} out.")
    print(f"With halting, a token takes {statistics.mean(steps):.2f} steps.\n")
    for row in (["model", *ENGINES], ["---", *["--:"] * 4], *([name, *cells] for name, cells in rows.items())):
        print(f"|{'|'.join(row)}|")


if __name__ == "__main__":
    main()
