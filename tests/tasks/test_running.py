"""Every preset runs, and a run can be stopped, repeated and trusted."""

import json
import re
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from tests.tasks.conftest import TINY
from transformers_ut import UniversalTransformerConfig
from transformers_ut.cli.parser import parse
from transformers_ut.tasks import reproduce
from transformers_ut.tasks.algorithmic import Algorithmic
from transformers_ut.tasks.presets import TASKS, plan
from transformers_ut.tasks.record import Clock
from transformers_ut.training.settings import applicable

pytestmark = pytest.mark.slow

FEW = {"validation_rows": 4, "test_rows": 6}
SMALL = {
    "algorithmic": {"parts": ["copy"], "length": 4, "validation_length": 5, "test_length": 10, **FEW},
    "neural-gpu": {"parts": ["consecutive"], "bits": 2, **FEW},
    "parity": {"bits": 2, **FEW},
    "links": {"depth": 2, **FEW},
    "babi": {"parts": ["qa1"]},
    "agreement": {},
    "lambada": {"context": 16},
    "translation": {"max_length": 6, "num_beams": 2},
    "learning-to-execute": {"parts": ["program"], **FEW},
}
DEEP = ("parity", "links")


def copy(output, **settings):
    return reproduce(
        "copy", output, **{"models": ["act"], "seeds": [0], "max_steps": 6, **SMALL["algorithmic"], **TINY, **settings}
    )


@pytest.mark.parametrize("preset", ["cpu", "paper"])
@pytest.mark.parametrize("task", [task for task in TASKS if task not in DEEP])
def test_each_preset_compares_three_models_on_one_budget(task, preset):
    runs = plan(task, preset, None, None, None, {})
    for part in {run.part for run in runs}:
        models = {run.model: run for run in runs if run.part == part}
        act, fixed, transformer = (models[name] for name in ("act", "fixed", "transformer"))
        assert act.arguments == fixed.arguments == transformer.arguments and act.options == transformer.options
        assert act.config.get("halting", "act") == "act" and fixed.config["halting"] == "none"
        assert transformer.config["layers_per_step"] > 1


@pytest.mark.parametrize(
    ("task", "part", "loop"), [*((task, task, "loop") for task in DEEP), ("neural-gpu", "interleaved", "neural-gpu")]
)
def test_the_untied_model_has_the_loops_budget_and_its_depth_in_training(task, part, loop):
    looped, untied = plan(task, "cpu", [part], [loop, "untied"], [0], {})
    assert looped.arguments == untied.arguments and looped.options.items() - untied.options.items() <= {
        ("think_longer", True)
    }
    steps = looped.config["num_encoder_steps"] + looped.config["max_extra_steps"] if task in DEEP else 17
    assert untied.config["layers_per_step"] >= steps and untied.config["num_encoder_steps"] == 1


def test_the_options_for_thinking_longer_are_flags():
    flags = "--input-injection --max-extra-steps 3 --loss-at-every-step --halting confidence --halting-patience 5"
    args = parse(f"reproduce translation --output runs {flags} --position-embedding aligned".split())
    (run,) = plan(args.task, "cpu", None, ["fixed"], None, args.settings)
    wanted = {"input_injection": True, "max_extra_steps": 3, "loss_at_every_step": True, "halting": "confidence"}
    assert run.config.items() >= {**wanted, "halting_patience": 5, "position_embedding": "aligned"}.items()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("task", TASKS)
def test_a_model_gets_only_the_settings_that_apply_to_it(task):
    head = TASKS[task].head
    for run in plan(task, "cpu", None, None, [0], {"ponder_weight": 0.5} if task not in DEEP else {}):
        config = applicable(head, run.config)
        assert ("ponder_weight" in config) == (config.get("halting", "act") == "act")
        with torch.device("meta"):
            head.kind(UniversalTransformerConfig(**config))


def test_a_part_that_the_preset_leaves_out_runs_with_its_general_settings():
    assert {run.part for run in plan("neural-gpu", "paper", None, None, None, {})} == {"consecutive"}
    (run,) = plan("neural-gpu", "paper", ["interleaved"], ["act"], None, {})
    assert (run.part, run.options["bits"]) == ("interleaved", 20)


@pytest.mark.parametrize("task", TASKS)
def test_a_run_leaves_a_model_a_result_and_a_card_whose_example_runs(task, data, tmp_path, monkeypatch):
    files = {"data": data} if TASKS[task].needs_data else {}
    model = "loop" if task in DEEP else "act"
    (result,) = reproduce(task, tmp_path, models=[model], seeds=[3], max_steps=2, **SMALL[task], **TINY, **files)
    (saved,) = tmp_path.rglob("result.json")
    assert json.loads(saved.read_text()) == result
    assert (result["seed"], result["updates"], result["config"]["hidden_size"]) == (3, 2, 8)
    assert result["test"] and "commit" in result

    card = ModelCard.load(saved.parent / "README.md")
    assert {row.metric_type: row.metric_value for row in card.data.eval_results} == pytest.approx(
        {name: value for name, value in result["test"].items() if isinstance(value, int | float)}, abs=1e-4
    )
    assert str(data) not in card.content + saved.read_text()
    monkeypatch.chdir(saved.parent.parent)
    exec(re.search(r"```python\n(.*?)```", card.text, re.S)[1], {})


@pytest.mark.parametrize("optim", ["adamw_torch", "muon"])
def test_a_stopped_run_resumes_to_the_same_weights(optim, tmp_path, monkeypatch):
    settings = {"eval_steps": 2, "dropout": 0.1, "optim": optim}
    (whole,) = copy(tmp_path / "whole", **settings)
    collate, seen = Algorithmic.collate, []

    def stop_once(task, rows):
        seen.append(rows)
        if len(seen) == 7:
            raise KeyboardInterrupt
        return collate(task, rows)

    monkeypatch.setattr(Algorithmic, "collate", stop_once)
    with pytest.raises(KeyboardInterrupt):
        copy(tmp_path / "broken", **settings)
    assert list((tmp_path / "broken").rglob("checkpoint-*"))
    (resumed,) = copy(tmp_path / "broken", **settings)
    assert sum(rows == seen[0] for rows in seen) == 1  # It did not start again.
    assert (resumed["test"], resumed["validation_by_update"]) == (whole["test"], whole["validation_by_update"])
    weights = [load_file(tmp_path / name / "copy/act-seed0/model.safetensors") for name in ("whole", "broken")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(("scores", "chosen"), [([0.1, 0.9, 0.2], 4), ([0.9, 0.1, 0.9], 6)])
def test_validation_chooses_the_checkpoint(scores, chosen, tmp_path, monkeypatch):
    weights = []

    def validate(task, model):
        weights.append(model.lm_head.weight.detach().clone())
        return scores[len(weights) - 1]

    monkeypatch.setattr(Algorithmic, "validate", validate)
    (result,) = copy(tmp_path, eval_steps=2, save_steps=6)
    assert (result["chosen_update"], result["validation"]) == (chosen, 0.9)
    saved = load_file(tmp_path / "copy/act-seed0/model.safetensors")["model.encoder.embed_tokens.weight"]
    assert [torch.equal(saved, each) for each in weights] == [update == chosen for update in (2, 4, 6)]


@pytest.mark.parametrize("update", [4, 6])
def test_ctrl_c_at_a_validation_loses_no_score(update, tmp_path, monkeypatch):
    step_end = Clock.on_step_end

    def interrupt(callback, args, state, control, **kwargs):
        if state.global_step == update:
            signal.raise_signal(signal.SIGINT)
        step_end(callback, args, state, control)

    monkeypatch.setattr(Clock, "on_step_end", interrupt)
    with pytest.raises(KeyboardInterrupt):
        copy(tmp_path, eval_steps=2)
    assert list(copy(tmp_path, eval_steps=2)[0]["validation_by_update"]) == ["2", "4", "6"]


def test_a_run_counts_its_seconds_across_a_stop_but_not_the_pause(tmp_path, monkeypatch):
    step_end, clock = Clock.on_step_end, SimpleNamespace(now=500.0)

    def tick(callback, args, state, control, **kwargs):
        clock.now += 10.02
        if state.global_step == 4:
            signal.raise_signal(signal.SIGINT)
        step_end(callback, args, state, control)

    monkeypatch.setattr("transformers_ut.tasks.record.time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(Clock, "on_step_end", tick)
    with pytest.raises(KeyboardInterrupt):
        copy(tmp_path, eval_steps=2)
    clock.now += 1000
    assert copy(tmp_path, eval_steps=2)[0]["seconds"] == 60.1


def test_a_run_on_other_data_or_of_another_task_is_not_reused(data, tmp_path):
    settings = {"models": ["act"], "seeds": [0], "max_steps": 1, "validation_only": True, **TINY}
    other = shutil.copytree(data, tmp_path / "other")
    first = reproduce("agreement", tmp_path / "runs", data=data, **settings)
    assert reproduce("agreement", tmp_path / "runs", data=other, **settings) == first
    (other / "numpred.test.2").write_text("VBZ\tthe dog\n")
    with pytest.raises(ValueError, match="differs in the data"):
        reproduce("agreement", tmp_path / "runs", data=other, **settings)
    with pytest.raises(ValueError, match="holds a run of agreement"):
        reproduce("lambada", tmp_path / "runs", data=data, overwrite=True, **settings)


@pytest.mark.parametrize(("task", "cap"), [("parity", 25), ("links", 18)])
def test_a_model_that_thinks_longer_is_saved_with_the_cap_of_its_largest_test(task, cap, tmp_path):
    reproduce(task, tmp_path, models=["loop"], seeds=[0], max_steps=1, validation_only=True, **SMALL[task], **TINY)
    assert json.loads((tmp_path / "loop-seed0/config.json").read_text())["num_encoder_steps"] == cap


def test_divergence_is_named(tmp_path):
    with pytest.raises(ValueError, match="Lower `learning_rate`"):
        copy(tmp_path, learning_rate=1e30, eval_steps=2)


def test_a_finished_run_is_tested_later_kept_and_replaced_only_when_asked(tmp_path):
    (untested,) = copy(tmp_path, validation_only=True)
    weights = tmp_path / "copy/act-seed0/model.safetensors"
    written = weights.stat().st_mtime_ns
    (tested,) = copy(tmp_path)
    assert "test" not in untested and tested == untested | {name: tested[name] for name in ("test", "tested_on")}
    assert tested["tested_on"] == {name: tested[name] for name in ("hardware", "threads")}
    assert (tmp_path / "accuracy-against-length.png").exists()
    assert copy(tmp_path) == copy(tmp_path, logging_steps=2) == [tested]
    assert sum(band["rows"] for band in copy(tmp_path, test_rows=9)[0]["test"]["by_length"]) == 9
    with pytest.raises(ValueError, match="differs in `dropout`"):
        copy(tmp_path, dropout=0.3)
    assert weights.stat().st_mtime_ns == written
    assert not list(tmp_path.rglob("*.old"))
    mine = [tmp_path / "accuracy-against-length.png", weights.with_name("README.md")]
    for path in mine:
        path.write_bytes(path.read_bytes() + b"my notes")
    copy(tmp_path)
    assert all(path.with_name(f"{path.name}.1.old").read_bytes().endswith(b"my notes") for path in mine)
    (other,) = copy(tmp_path, dropout=0.3, overwrite=True, validation_only=True)
    assert other["config"]["dropout"] == 0.3
    assert not (weights.parent / "README.md").exists()  # It described the model that is gone.


@pytest.mark.parametrize(
    ("task", "settings", "cause"),
    [
        ("sorting", {}, "no task 'sorting'"),
        ("copy", {"preset": "gpu"}, "no preset 'gpu'. Choose from cpu, paper"),
        ("copy", {"preset": __file__}, "YAML|must map"),
        ("copy", {"models": ["lstm"]}, "no model 'lstm'"),
        ("copy", {"models": []}, "Nothing to run"),
        ("copy", {"seed": 1}, "Set `seeds`"),
        ("copy", {"push_to_hub": True}, "`push_to_hub` cannot be set"),
        ("copy", {"ponder_warmup_steps": -1}, "`ponder_warmup_steps` must be at least 0"),
        ("copy", {"length": 0}, "`length` must be at least 1"),
        ("copy", {"curriculum": 60}, "`curriculum` must be from 0 to 1"),
        ("copy", {"repetitive": -0.5}, "`repetitive` must be from 0 to 1"),
        ("copy", {"length": "long"}, "`length` must be an integer"),
        ("copy", {"hiden_size": 8}, "`hiden_size` is neither"),
        ("copy", {"halting": "soon"}, "`halting` must be one of"),
        ("copy", {"models": ["fixed"], "ponder_weight": 0.5}, "`ponder_weight` has no effect"),
        ("copy", {"data": "."}, "leave out `data`"),
        ("babi", {}, "set `data`"),
        ("babi", {"parts": ["qa21"]}, "no part 'qa21'"),
        ("babi", {"data": ".", "matching": 2}, "`matching` must be from 0 to 1"),
        ("babi", {"data": "./missing"}, "no such folder"),
        ("babi", {"data": __file__}, "not a whole tar archive"),
    ],
)
def test_mistakes_are_named_and_write_nothing(task, settings, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        reproduce(task, tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()
