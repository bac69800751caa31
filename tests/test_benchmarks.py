"""The benchmark runs on today's model, and ACT takes the steps that its label says. No test looks at a time."""

import functools
import json
from multiprocessing import Pipe

import pytest
import torch
from datasets import Dataset

from benchmarks import report, scaling, sudoku, worker
from benchmarks.workloads import CAUSAL, COMPILED, DEPTH, ENGINES, EXPORTED, ONE_THREAD, SWEEP, Workload
from tests.processes import python
from transformers_ut.model.outputs import CACHE


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)  # The worker sets it for its whole process.

    def serve(name, kind):
        workload, setup = Workload("small", kind, 8, (), length=4), worker.Setup(32, "cpu", "float32", 1, tmp_path)
        units = worker.halting_units(name, workload, setup) if name.startswith("act") else {}
        if name in EXPORTED:
            worker.export(name, workload, setup)
        ours, theirs = Pipe()
        for seed in (0, 1, 2, None):
            ours.send(seed)
        worker.serve(name, workload, setup, units, theirs)
        return [ours.recv() for _ in range(4)][-1]

    return serve


@pytest.mark.parametrize("name", [name for name in report.LABELS if name not in ENGINES + CAUSAL + COMPILED + EXPORTED])
def test_each_model_generates_and_only_act_reports_steps(name, serve):
    assert ("mean_steps" in serve(name, "generate")) == name.startswith("act")


@pytest.mark.exhaustive
def test_an_export_takes_the_steps_that_its_label_says(serve):
    assert serve("onnx-act-2-int8", "generate")["decoder_steps"] == pytest.approx(2, abs=0.7)


def test_an_easier_sudoku_has_more_of_its_own_solution():
    rows = Dataset.from_dict({"source": ["1.0..6"], "solution": ["123456"]})
    for spoilt in (False, True):
        (puzzle,) = sudoku.with_clues(rows, 5, 1, spoilt)["source"]
        right = [cell == digit for cell, digit in zip(puzzle, "123456", strict=True) if cell not in ".0"]
        assert (len(right), sum(right)) == (5, 5 - spoilt)


@pytest.mark.parametrize("name", CAUSAL)
def test_the_causal_models_train(name, serve):
    assert list(serve(name, "train")) == ["peak_mib"]


@pytest.mark.parametrize("name", COMPILED)
def test_the_compiled_models_generate_with_a_static_cache(name, serve, monkeypatch):
    caches = []

    def noting(forward, fullgraph):
        return functools.wraps(forward)(lambda **inputs: caches.append(inputs[CACHE]) or forward(**inputs))

    monkeypatch.setattr(torch, "compile", noting)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    serve(name, "generate")
    assert caches and all(cache.is_compileable for cache in caches)


@pytest.mark.slow
def test_the_scaling_rows_run_at_a_small_size():
    assert scaling.peak_of_a_pass("relative", "act", 40, 3, 50) >= 0
    assert all(seconds > 0 for seconds in scaling.finished_rows(16, 2) + scaling.caps(16, (6, 60)))


@pytest.mark.parametrize("mean", [1, 2, 4, DEPTH])
def test_act_is_set_to_its_mean_and_tokens_differ(mean, serve):
    figures = serve(f"act-{mean}", "train")
    assert figures["mean_steps"] == pytest.approx(mean, abs=0.5)
    for stack in ("encoder", "decoder"):
        assert (max(figures[f"{stack}_share_by_steps"]) < 1) == (1 < mean < DEPTH)


def test_the_report_compares_with_the_faster_baseline_and_plots(tmp_path):
    speeds = {"fixed": 600, "bart": 200, "t5": 300, "act-2": 1500, SWEEP[0]: 2000, "ct2-int8": 500, ONE_THREAD: 1000}
    figures = {name: {"tokens_per_second": speed, "spread": 0.1, "peak_mib": 9} for name, speed in speeds.items()}
    figures["act-2"]["mean_steps"], figures[SWEEP[0]]["mean_steps"] = 2.1, 1.0
    tables = report.tables({"train": figures})
    assert "faster of BART and T5 | 2.00 |" in tables and "ACT at 2: time over fixed | 0.40 |" in tables
    assert "ACT at 2: speed over CTranslate2 int8 | 1.50 |" in tables
    report.plot({"train": figures}, "A title", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.exhaustive
def test_the_command_prints_tables_and_writes_json(tmp_path):
    flags = ["--widths", 16, "--workloads", "forward", "--models", "fixed", "bart", "--rounds", 2, "--device", "cpu"]
    assert "| BART |" in python("-m", "benchmarks", *flags, "--output", tmp_path)
    assert list(json.loads((tmp_path / "results.json").read_text())["widths"]["16"]["forward"]) == ["fixed", "bart"]
