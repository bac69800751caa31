"""One model on one workload, in a process of its own, so that memory and thread pools are its own too."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from transformers_ut.integrations.onednn import cpu_kernels

from . import halting, models
from .workloads import CAUSAL, COMPILED, DEPTH, EXPORTED, INT8, ONE_THREAD, Workload


@dataclass(frozen=True)
class Setup:
    width: int
    device: str
    dtype: str
    threads: int
    engine_folder: Path


def _engine(name: str, workload: Workload, setup: Setup) -> Callable[[int], None]:
    import ctranslate2

    translator = ctranslate2.Translator(
        str(setup.engine_folder / "model"),
        setup.device,
        compute_type=name.split("-")[1],
        intra_threads=1 if name == ONE_THREAD else setup.threads,
    )

    def run(seed: int) -> None:
        rows = [list(map(str, row)) for row in workload.inputs(seed)["input_ids"].tolist()]
        length = {"min_decoding_length": workload.length, "max_decoding_length": workload.length}
        results = translator.translate_batch(rows, beam_size=workload.beams, **length)
        assert all(len(result.hypotheses[0]) == workload.length for result in results)

    return run


def export(name: str, workload: Workload, setup: Setup) -> None:
    """Writes the graphs of an `onnx-` model, unless an earlier workload has."""
    from transformers_ut.export.folder import write
    from transformers_ut.export.passes import quantize

    folder, plain = setup.engine_folder / name, name.removesuffix("-int8")
    if folder.exists():
        return
    if name != plain:
        export(plain, workload, setup)
        for graph in shutil.copytree(setup.engine_folder / plain, folder).glob("*.onnx"):
            quantize(graph)
        return
    twin = name.removeprefix("onnx-")
    units = halting_units(twin, workload, setup) if twin.startswith("act") else {}
    folder.mkdir()
    write(torch_contender(twin, workload, setup, units)[0], None, folder)


def _exported(name: str, workload: Workload, setup: Setup, steps: list[Any]) -> Callable[[int], None]:
    from transformers_ut.export.run import Model

    class Counting(Model):
        def step(self, values: Any) -> Any:
            outputs = super().step(values)
            steps.append(outputs["ponder_steps"])
            return outputs

    model = Counting(setup.engine_folder / name, setup.threads)
    model.settings["eos_token_ids"] = []

    def run(seed: int) -> None:
        made = model.generate(workload.inputs(seed)["input_ids"].tolist(), workload.length)
        assert all(len(row) == workload.length for row in made)

    return run


def _model(name: str, workload: Workload, setup: Setup) -> nn.Module:
    family, layers = name.split("-")[0], DEPTH if name == "fixed-untied" else 1
    if family in ("fixed", "act"):
        model = models.ours(setup.width, "none" if family == "fixed" else "act", workload.kind == "generate", layers)
    elif name in CAUSAL:
        model = models.causal(setup.width, name)
    else:
        model = getattr(models, family)(setup.width)
    return model.to(setup.device, getattr(torch, setup.dtype))


def _runner(name: str, model: nn.Module, workload: Workload, setup: Setup) -> Callable[[int], None]:
    training = workload.kind == "train"
    # Trainer's default optimizer, at a rate too small to move the halting away from its mean.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-9, fused=True) if training else None

    def run(seed: int) -> None:
        inputs = {key: value.to(setup.device) for key, value in workload.inputs(seed).items()}
        if model.training != training:
            model.train(training)
        if optimizer:
            model(**inputs, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        elif workload.kind == "forward":
            with torch.no_grad():
                labels = inputs.pop("labels")
                model(
                    decoder_input_ids=labels.clamp(min=0), decoder_attention_mask=labels >= 0, **inputs, use_cache=False
                )
        else:
            del inputs["labels"]
            length = {"min_new_tokens": workload.length, "max_new_tokens": workload.length}
            output = model.generate(**inputs, num_beams=workload.beams, do_sample=False, **length)
            assert output.shape == (workload.batch, workload.length + 1)

    return run


def mebibytes(setup: Setup, field: str) -> float:
    """The process's memory now (VmRSS) or at its peak (VmHWM). On a GPU, what torch has allocated there."""
    if setup.device == "cuda":
        return (torch.cuda.max_memory_allocated() if field == "VmHWM" else 0) / 2**20
    status = Path("/proc/self/status")
    if not status.exists():
        return float("nan")
    return next(int(line.split()[1]) for line in status.read_text().splitlines() if line.startswith(field)) / 1024


def _prepare(name: str, setup: Setup) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(setup.threads)
    torch.backends.mkldnn.enabled = name != "fixed-plain"


def halting_units(name: str, workload: Workload, setup: Setup) -> dict[str, Any]:
    """The calibrated parameters of an `act-N` model. Found in another process, whose peak memory does not count."""
    _prepare(name, setup)
    model = _model(name, workload, setup)
    # Enough rows to stand for the timed batches; and halting is the same without a backward pass.
    sample = replace(workload, batch=max(workload.batch, 8), beams=1)
    sample = replace(sample, kind="forward") if workload.kind == "train" else sample
    halting.calibrate(model, partial(_runner(name, model, sample, setup), 10**6), int(name.split("-")[1]))
    return {key: value.tolist() for key, value in model.state_dict().items() if "halting" in key}


def torch_contender(
    name: str, workload: Workload, setup: Setup, units: dict[str, Any]
) -> tuple[nn.Module, Callable[[int], None]]:
    """The model, and a function that runs the workload on the batch of a seed."""
    _prepare(name, setup)
    model = _model(name, workload, setup)
    model.load_state_dict({key: torch.tensor(value) for key, value in units.items()}, strict=False)
    if name == INT8:
        models.in_int8(model)
    if name in COMPILED:
        # An empty folder, so that the first call's time is that of compiling.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(setup.engine_folder / f"{name}-{workload.name}")
        model.generation_config.cache_implementation = "static"
        if setup.device == "cpu":  # On a GPU, `generate` compiles by itself.
            model.forward = torch.compile(model.forward, fullgraph=True)
    return model, _runner(name, model, workload, setup)


def serve(name: str, workload: Workload, setup: Setup, units: dict[str, Any], line: Connection) -> None:
    """Answers each seed with the seconds that its batch took, and None with the peak memory and the steps."""
    _prepare(name, setup)
    before = mebibytes(setup, "VmRSS")
    decoder_steps: list[Any] = []
    if name.startswith("ct2"):
        run = _engine(name, workload, setup)
    elif name in EXPORTED:
        run = _exported(name, workload, setup, decoder_steps)
    else:
        model, run = torch_contender(name, workload, setup, units)

    seeds = []
    with ExitStack() as lent:
        if name == "bart-kernel":
            # What our models do for themselves. BART's weights even stay prepacked from round to round.
            lent.enter_context(cpu_kernels(model, constant_weights=workload.kind == "generate"))
            lent.enter_context(torch.inference_mode(workload.kind == "generate"))
        while (seed := line.recv()) is not None:
            seeds.append(seed)
            start = time.perf_counter()
            run(seed)
            if setup.device == "cuda":
                torch.cuda.synchronize()
            line.send(time.perf_counter() - start)

    result: dict[str, Any] = {"peak_mib": round(mebibytes(setup, "VmHWM") - before, 1)}
    if setup.device == "cuda" and name.startswith("ct2"):
        result["peak_mib"] = float("nan")
    if decoder_steps:
        result["decoder_steps"] = round(sum(each.mean() for each in decoder_steps) / len(decoder_steps), 2)
    if units and name not in COMPILED:  # Hooks would compile it anew. Its steps are those of its eager twin.
        timed = seeds[1:] if workload.batch == 1 else seeds[1:3]
        stacks = halting.steps_taken(model, lambda: [run(seed) for seed in timed])
        result["mean_steps"] = round(torch.cat(stacks).float().mean().item(), 2)
        for stack, steps in zip(("encoder", "decoder"), stacks, strict=True):
            shares = steps.bincount(minlength=DEPTH + 1)[1:] / len(steps)
            result[f"{stack}_share_by_steps"] = [round(share, 3) for share in shares.tolist()]
        if workload.kind == "generate":  # A decoding step lasts until its slowest row halts.
            slowest = stacks[1].view(-1, workload.batch * workload.beams).amax(1)
            result["slowest_row_steps"] = round(slowest.float().mean().item(), 2)
    line.send(result)
