"""After a kill or a failure at any call, a folder holds one whole model or none, and all of the user's files."""

import errno
import itertools
import os
import shutil
from contextlib import contextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.convert.t5 import save_t5
from transformers_ut.convert import convert
from transformers_ut.publishing import DRAFT, WRITTEN, claim, publish, rewrite, writing

CONFIG = '{"model_type": "universal_transformer", "version": %d}'
MINE = {"notes.txt": "mine", "data/rows.csv": "mine"}
OLD = {"config.json": CONFIG % 1, "model.safetensors": "1", "README.md": "tags:\n- universal-transformer\n"}
OLD |= {"tokenizer.json": "1", "additional_chat_templates/tools.jinja": "by hand"}
NEW = {"config.json": CONFIG % 2, **{f"model-0000{n}-of-00002.safetensors": "2" for n in (1, 2)}}
NEW |= {"model.safetensors.index.json": "2", "tokenizer.json": "2", "additional_chat_templates/rag.jinja": "2"}
AFTER = NEW | MINE | {"additional_chat_templates.1.old/tools.jinja": "by hand"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def read(folder):
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_text("latin-1") for name, path in files.items() if not name.startswith(".")}


def old_model(folder):
    """The template and the user's files came later."""
    with claim(folder):
        publish(folder, {name: text for name, text in OLD.items() if "/" not in name})
    return write(folder, OLD | MINE)


def replace_model(folder):
    with claim(folder):
        write(folder / DRAFT, NEW)
        return publish(folder)


@contextmanager
def before_each_call(action):
    """Of those that change a folder. There are no links, as on many file systems."""
    busy = []

    def watched(real):
        def call(*args, **kwargs):
            if not busy:
                busy.append(True)
                try:
                    action()
                finally:
                    busy.clear()
            return real(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("mkdir", "rename", "replace", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        patch.setattr(os, "link", None)
        patch.setattr(os, "symlink", None)
        yield


def kills(folder, command):
    """The folder as a kill at each point of the command would leave it."""
    copies = []
    with before_each_call(lambda: copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}"))):
        command(folder)
    return [type(folder)(copy) for copy in copies]


def settle(folder):
    with claim(folder):
        pass


def test_after_a_kill_at_any_call_no_mixed_model_loads_and_the_same_call_finishes(tmp_path):
    killed = kills(old_model(tmp_path / "model"), replace_model)
    states = [read(folder) for folder in killed]
    assert OLD | MINE in states and AFTER in states and any("config.json" not in state for state in states)
    for folder, state in zip(killed, states, strict=True):
        assert state in (OLD | MINE, AFTER) or "config.json" not in state
        replace_model(folder)
        assert read(folder) == AFTER and list(folder.glob(".*")) == [folder / WRITTEN]


def test_the_old_model_comes_back_even_if_that_is_killed_too(tmp_path):
    killed = kills(old_model(tmp_path / "model"), replace_model)
    furthest = [folder for folder in killed if "config.json" not in read(folder)][-1]
    for folder in kills(furthest, settle):
        assert read(folder) == OLD | MINE or "config.json" not in read(folder)
        settle(folder)
        assert read(folder) == OLD | MINE


def test_a_failure_at_any_call_leaves_one_whole_model(tmp_path):
    for moment in itertools.count():
        folder, calls = old_model(tmp_path / str(moment)), itertools.count()

        def fail(moment=moment, calls=calls):
            if next(calls) == moment:
                raise OSError(errno.ENOSPC, "No space left on device")

        with suppress(OSError), before_each_call(fail):
            replace_model(folder)
        assert read(folder) in (OLD | MINE, AFTER)
        if next(calls) <= moment:
            break
    assert moment > 20 and read(folder) == AFTER


@settings(max_examples=20)
@given(st.sets(st.sampled_from(sorted({*OLD, *NEW, "figure.png"} - {n for n in NEW | OLD if n.startswith("model")}))))
def test_no_byte_that_the_user_wrote_is_lost_and_none_of_the_old_model_stays(tmp_path_factory, names):
    folder = old_model(tmp_path_factory.mktemp("model"))
    mine = {name: f"{OLD.get(name, '')} my {name}" for name in names}
    replace_model(write(folder, mine))
    after = read(folder)
    assert NEW.items() <= after.items() and set(mine.values()) <= set(after.values())
    assert set(after.values()) <= {*NEW.values(), *mine.values(), "mine", "by hand"}


def test_a_file_that_we_rewrite_stays_ours_unless_the_user_had_changed_it(tmp_path):
    write(old_model(tmp_path), {"README.md": OLD["README.md"] + "mine"})
    with claim(tmp_path):
        rewrite(tmp_path, [("config.json", CONFIG % 3), ("README.md", OLD["README.md"] + "mine, calibrated")])
    replace_model(tmp_path)
    assert read(tmp_path) == AFTER | {"README.md.1.old": OLD["README.md"] + "mine, calibrated"}


def test_a_bug_in_saving_is_not_blamed_on_the_disk(tmp_path):
    with pytest.raises(KeyError), writing(tmp_path):
        raise KeyError


def test_shards_are_moved_and_not_copied(tmp_path):
    with claim(tmp_path):
        before = {name: (write(tmp_path / DRAFT, NEW) / name).stat().st_ino for name in NEW}
        assert publish(tmp_path) == sorted(NEW)
    assert {name: (tmp_path / name).stat().st_ino for name in NEW} == before


def test_a_chat_template_that_the_new_model_lacks_is_kept_under_a_name_that_does_not_load(tmp_path, caplog):
    replace_model(write(tmp_path, {"chat_template.jinja": "new", "chat_template.jinja.1.old": "older"}))
    assert read(tmp_path) == NEW | {"chat_template.jinja.1.old": "older", "chat_template.jinja.2.old": "new"}
    assert "kept as chat_template.jinja.2.old" in caplog.text


@pytest.mark.slow
def test_a_killed_conversion_leaves_the_whole_model_or_nothing_that_blocks_the_same_command(tmp_path):
    save_t5(tmp_path / "t5")
    (tmp_path / "out").mkdir()
    killed = kills(tmp_path / "out", lambda folder: convert(tmp_path / "t5", folder))
    whole = read(tmp_path / "out")
    assert any(0 < len(read(folder)) < len(whole) for folder in killed)
    for folder in killed:
        if read(folder) != whole:
            shutil.rmtree(tmp_path / "out")
            convert(tmp_path / "t5", folder.rename(tmp_path / "out"))
            assert read(tmp_path / "out") == whole and len(list((tmp_path / "out").glob(".*"))) == 1
