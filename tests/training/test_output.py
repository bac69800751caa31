"""Whatever goes wrong, the output folder holds one whole model and all of the user's files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, TrainerCallback

from transformers_ut.publishing import WRITTEN
from transformers_ut.training import checkpoints, load_model, train

from .conftest import pairs
from .test_trainer import At, Killed, config, kill, run, weights


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def model(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "model")


@pytest.mark.slow
@pytest.mark.parametrize("event", ["on_train_begin", "on_train_end"])
def test_a_full_disk_is_named_and_the_same_call_finishes(model, event):
    resource = pytest.importorskip("resource")
    before, limits = contents(model), resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = {event: lambda *args, **kwargs: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))}
    try:
        with pytest.raises(OSError, match=r"cannot be saved in .* MB free"):
            run(model, type("Fill", (TrainerCallback,), fill)(), overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(model) == before
    run(model)
    assert config(model)["hidden_size"] == 16


def test_a_diverged_run_stops_at_once_and_spares_the_earlier_model(model):
    before = contents(model)
    with pytest.raises(
        ValueError, match=r"diverged: after update \d, the loss is nan.*`learning_rate`, which is 1e\+30"
    ):
        run(model, watcher := At(), overwrite=True, learning_rate=1e30, max_steps=50, warmup_steps=0)
    assert len(watcher.steps) <= 3 and contents(model) == before


@pytest.mark.slow
def test_weights_that_the_last_update_spoils_are_not_saved(model):
    class Spoil(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == state.max_steps:
                model.get_input_embeddings().weight.data.fill_(torch.nan)

    before = contents(model)
    for strategy in ("steps", "no"):
        with pytest.raises(ValueError, match="diverged"):
            run(model, Spoil(), overwrite=True, save_strategy=strategy)
    assert contents(model) == before


def test_of_two_runs_in_one_folder_the_second_is_refused(tmp_path):
    def second():
        with pytest.raises(ValueError, match="Another run is using"), checkpoints.claim(tmp_path):
            pass

    run(tmp_path, At(1, second))
    with checkpoints.claim(tmp_path), pytest.raises(ValueError, match="Another run is using"):
        run(tmp_path, overwrite=True, hidden_size=8)
    assert load_model(tmp_path)[0].config.hidden_size == 16
    assert [path.name for path in tmp_path.glob(".*")] == [WRITTEN]


def test_overwriting_removes_the_old_models_files_and_no_others(model):
    mine = {"train.py": b"1", "notes.txt": b"2", "adapter.safetensors": b"3", "learning-curves.png": b"4"}
    mine |= {"copy.py": b"# Part of transformers-ut, and then changed"}
    older = {"special_tokens_map.json": b"{}", "modeling_universal_transformer.py": b"# Part of transformers-ut"}
    for name, content in (mine | older).items():
        (model / name).write_bytes(content)
    (model / "checkpoints/notes.txt").write_text("5")
    run(model, overwrite=True)
    files = contents(model)
    assert mine.items() <= files.items() and not older.items() & files.items()
    assert (model / "checkpoints/notes.txt").read_text() == "5"


def test_overwriting_keeps_what_the_user_added_to_the_card_and_to_other_files(model):
    (model / "figure.png").write_bytes(b"mine")
    added = {"README.md": "\n![My figure](figure.png)\n", "generation_config.json": " "}
    added["modeling_universal_transformer.py"] = "# mine\n"
    for name, text in added.items():
        (model / name).write_text((model / name).read_text() + text)
    before = contents(model)
    run(model, overwrite=True)
    kept = {name: content for name, content in contents(model).items() if name.endswith(".old")}
    assert kept == {f"{name}.1.old": before[name] for name in added} and contents(model)["figure.png"] == b"mine"


def test_a_file_that_was_put_into_a_checkpoint_is_named_before_training(model):
    (mine := next(model.glob("checkpoints/checkpoint-*")) / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"would delete .*notes\.txt"):
        run(model, overwrite=True)
    assert mine.exists()


def test_a_tokenizer_with_several_chat_templates_is_saved_and_saved_over(model, tmp_path):
    templates = {"default": "{{ one }}", "tool_use": "{{ two }}"}
    AutoTokenizer.from_pretrained(model, chat_template=templates).save_pretrained(model)
    for _ in range(2):
        train(pairs(), tmp_path / "new", start_from=model, overwrite=True, max_steps=1)
    assert AutoTokenizer.from_pretrained(tmp_path / "new").chat_template == templates
    assert not list((tmp_path / "new").glob("*.old"))


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "config.json",
        "model.safetensors",
        "modeling_universal_transformer.py",
        "checkpoints/checkpoint-7/mine.txt",
    ],
)
def test_a_users_file_in_the_way_is_named_before_training(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match="which transformers-ut did not write"):
        run(tmp_path, watcher := At(), overwrite=True, curves=True)
    assert not watcher.steps and [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_a_file_that_comes_during_training_costs_neither_itself_nor_the_model(tmp_path):
    run(tmp_path, At(1, lambda: (tmp_path / "README.md").write_text("mine")))
    assert contents(tmp_path)["README.md.1.old"] == b"mine" and load_model(tmp_path)


class Scores(TrainerCallback):
    """Gives the validation after each update a known loss, which is best after the second."""

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        metrics["eval_loss"] = abs(state.global_step - 2)


KEEP_BEST = {"eval_strategy": "steps", "eval_steps": 1, "predict_with_generate": False}
KEEP_BEST |= {"load_best_model_at_end": True, "metric_for_best_model": "loss"}


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A run that was killed with checkpoints 2 and 3, and the weights of one that was not."""
    folder, whole = tmp_path_factory.mktemp("stopped"), tmp_path_factory.mktemp("whole")
    with pytest.raises(Killed):
        run(folder, Scores(), At(3, kill), **KEEP_BEST)
    run(whole, Scores(), **KEEP_BEST)
    return folder, weights(whole)


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero(path):
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))


FILES = ["trainer_state.json", "optimizer.pt", "scheduler.pt", "rng_state.pth", "model.safetensors", "config.json"]


@pytest.mark.parametrize("damage", [cut, zero, Path.unlink])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_checkpoint_gives_way_to_an_earlier_one_or_is_named(stopped, tmp_path, caplog, name, damage):
    folder = shutil.copytree(stopped[0], tmp_path / "run")
    same = json.loads((folder / "checkpoints/_run.json").read_text())["run"]
    damage(folder / "checkpoints/checkpoint-3" / name)
    assert checkpoints.find(folder, same, False) == folder / "checkpoints/checkpoint-2"
    assert f"checkpoint-3/{name} is missing or damaged, so the run goes back to checkpoint-2" in caplog.text
    damage(folder / "checkpoints/checkpoint-2" / name)
    with pytest.raises(ValueError, match=f"checkpoint-3/{name} is missing or damaged, and no earlier"):
        checkpoints.find(folder, same, False)
    assert checkpoints.find(folder, same, True) is None and "The run starts again" in caplog.text


def test_a_moved_run_with_a_cut_state_goes_back_and_ends_with_the_best_model(stopped, tmp_path, caplog):
    folder = shutil.copytree(stopped[0], tmp_path / "run")
    cut(folder / "checkpoints/checkpoint-3/trainer_state.json")
    run(folder, Scores(), watcher := At(), **KEEP_BEST)
    assert watcher.steps == [3, 4] and "goes back to checkpoint-2" in caplog.text
    torch.testing.assert_close(weights(folder), stopped[1], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("_run.json", '{"fini', "_run.json, which tells what run this is, is damaged"),
        ("_run.json", "[]", "_run.json, which tells what run this is, is damaged"),
        ("checkpoint-2/model.safetensors", "", "checkpoint-2/model.safetensors is missing or damaged"),
    ],
)
def test_a_damaged_record_or_best_model_is_named_and_nothing_is_deleted(stopped, tmp_path, name, content, cause):
    folder = shutil.copytree(stopped[0], tmp_path / "run")
    (folder / "checkpoints" / name).write_text(content)
    before = sorted(folder.rglob("*"))
    with pytest.raises(ValueError, match=cause):
        run(folder, **KEEP_BEST)
    assert sorted(folder.rglob("*")) == before


def test_a_kill_in_the_first_save_starts_again_and_says_so(stopped, tmp_path, caplog):
    folder = shutil.copytree(stopped[0], tmp_path / "run", ignore=shutil.ignore_patterns("*-3", "_check*", "trainer_*"))
    run(folder, Scores(), watcher := At(), **KEEP_BEST)
    assert watcher.steps == [1, 2, 3, 4] and "The run starts again" in caplog.text


def test_a_kill_after_training_takes_no_further_step_and_keeps_the_best_model(stopped, tmp_path):
    at_end = type("AtEnd", (TrainerCallback,), {"on_train_end": lambda *args, **kwargs: kill()})
    with pytest.raises(Killed):
        run(tmp_path, Scores(), at_end(), save_total_limit=1, **KEEP_BEST)
    run(tmp_path, watcher := At(), **KEEP_BEST)
    assert watcher.steps == []
    torch.testing.assert_close(weights(tmp_path), stopped[1], rtol=0, atol=0)
