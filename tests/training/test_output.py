"""Whatever goes wrong, the output folder holds one whole model and all of the user's files."""

import errno
import itertools
import os
import shutil

import pytest
import torch
from transformers import TrainerCallback

from transformers_ut.training import load_model, output, train
from transformers_ut.training.publishing import settle, swap

from .conftest import pairs
from .test_trainer import At, config, run

OLD, NEW = {"config": "old", "weights": "old", "stale": "old"}, {"config": "new", "weights": "new", "card": "new"}
CALLS = ("mkdir", "rename", "replace", "symlink", "link", "unlink", "rmdir", "fsync")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def model(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "model")


def swapping(folder, monkeypatch, before_call):
    for place, files in ((folder, OLD | {"mine": "mine"}), (folder / "draft", NEW)):
        place.mkdir()
        for name, text in files.items():
            (place / name).write_text(text)

    def watched(name, real):
        return lambda *args, **kwargs: before_call(name) or real(*args, **kwargs)

    with monkeypatch.context() as patch:
        for name in CALLS:
            patch.setattr(os, name, watched(name, getattr(os, name)))
        swap(folder, folder / "draft", OLD)


def version(folder):
    files = {name: content.decode() for name, content in contents(folder).items()}
    assert files.pop("mine") == "mine" and files in (OLD, NEW)
    return files["config"]


def test_a_kill_at_any_call_of_the_swap_leaves_one_whole_model(tmp_path, monkeypatch):
    copies, busy = [], []

    def copy(_):
        if not busy:
            busy.append(True)
            copies.append(shutil.copytree(tmp_path / "model", tmp_path / str(len(copies)), symlinks=True))
            busy.clear()

    swapping(tmp_path / "model", monkeypatch, copy)
    versions = list(map(version, copies))
    assert versions == sorted(versions, reverse=True) and set(versions) == {"old", "new"}
    for folder, before in zip(copies, versions, strict=True):
        settle(folder)  # as the next run does
        assert version(folder) == before and not any(path.is_symlink() for path in folder.rglob("*"))


def test_a_full_disk_at_any_call_of_the_swap_leaves_one_whole_model(tmp_path, monkeypatch):
    for moment in itertools.count():
        calls = itertools.count()

        def fail(_, moment=moment, calls=calls):
            if next(calls) >= moment:
                raise OSError(errno.ENOSPC, "No space left on device")

        try:
            swapping(tmp_path / str(moment), monkeypatch, fail)
        except OSError:
            version(tmp_path / str(moment))
        else:
            break
    assert moment > 10 and version(tmp_path / str(moment)) == "new"


def test_a_file_system_without_links_gets_the_new_model(tmp_path, monkeypatch):
    def refuse(name):
        if "link" in name and name != "unlink":
            raise OSError(errno.EPERM, "Operation not permitted")

    swapping(tmp_path / "model", monkeypatch, refuse)
    assert version(tmp_path / "model") == "new"


@pytest.mark.slow
@pytest.mark.parametrize("event", ["on_train_begin", "on_train_end"])
def test_a_full_disk_is_named_and_the_same_call_finishes(model, event):
    resource = pytest.importorskip("resource")
    before, limits = contents(model), resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = {event: lambda *args, **kwargs: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))}
    try:
        with pytest.raises(OSError, match=r"Cannot save in .* MB free"):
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
        with pytest.raises(ValueError, match="Another run is using"), output.claim(tmp_path):
            pass

    run(tmp_path, At(1, second))
    with output.claim(tmp_path), pytest.raises(ValueError, match="Another run is using"):
        run(tmp_path, overwrite=True, hidden_size=8)
    assert load_model(tmp_path)[0].config.hidden_size == 16
    assert not list(tmp_path.glob(".*"))


def test_overwriting_removes_the_old_models_files_and_no_others(model):
    mine = {"train.py": b"1", "notes.txt": b"2", "adapter.safetensors": b"3", "learning-curves.png": b"4"}
    mine |= {"copy.py": b"# Part of transformers-ut, and then changed", "chat_template.jinja": b"{{ mine }}"}
    older = {"extra.py": b"# Part of transformers-ut", "special_tokens_map.json": b"{}"}
    older["modeling_universal_transformer.py"] = b"# Part of transformers-ut\nfrom .extra import x\n"
    for name, content in (mine | older).items():
        (model / name).write_bytes(content)
    (model / "checkpoints/notes.txt").write_text("5")
    run(model, overwrite=True)
    files = contents(model)
    assert mine.items() <= files.items() and not older.items() & files.items()
    assert (model / "checkpoints/notes.txt").read_text() == "5"


@pytest.mark.slow
def test_a_chat_template_is_replaced_only_by_itself(model, tmp_path):
    (model / "chat_template.jinja").write_text("{{ mine }}")
    other = shutil.copytree(model, tmp_path / "other")
    (other / "chat_template.jinja").write_text("{{ another }}")
    train(pairs(), model, start_from=model, overwrite=True, max_steps=1)
    with pytest.raises(ValueError, match=r"chat_template\.jinja, which"):
        train(pairs(), model, start_from=other, overwrite=True, max_steps=1)
    assert (model / "chat_template.jinja").read_text() == "{{ mine }}"


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "config.json",
        "model.safetensors",
        "modeling_universal_transformer.py",
        "learning-curves.png",
        "checkpoints/checkpoint-7/mine.txt",
    ],
)
def test_a_users_file_in_the_way_is_named_before_training(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match="which transformers-ut did not write"):
        run(tmp_path, watcher := At(), overwrite=True, curves=True)
    assert not watcher.steps and [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


@pytest.mark.slow
def test_a_file_that_comes_during_training_stays_too(tmp_path):
    with pytest.raises(ValueError, match="did not write"):
        run(tmp_path, At(1, lambda: (tmp_path / "README.md").write_text("mine")))
    assert contents(tmp_path) == {"README.md": b"mine"} and output.is_unfinished(tmp_path)
