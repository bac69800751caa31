"""A reader reads only what it is given, and leaves no copy of it."""

import gzip
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import datasets
import pytest

from tests.processes import ROOT
from transformers_ut.data import DataError, read_pairs, read_texts, store

ROWS = "source,target\nsecret-plan,b\n"


def copies(folder):
    return [path for path in folder.rglob("*") if path.is_file() and b"secret-plan" in path.read_bytes()]


@pytest.mark.parametrize(("name", "suffix"), [("csv", "csv"), ("./csv/", "csv"), ("text", "txt"), ("json", "csv")])
def test_a_folder_with_a_builders_name_reads_only_itself(tmp_path, monkeypatch, name, suffix):
    monkeypatch.chdir(tmp_path)
    Path(f"private.{suffix}").write_text("text\nprivate\n")
    with pytest.raises(DataError, match="no such file"):
        read_texts(name)
    Path(name).mkdir()
    Path(name, f"rows.{suffix}").write_text("text\n" * (suffix == "csv") + "meant\n")
    assert read_texts(name)[0]["source"] == ["meant"]


@pytest.mark.parametrize("name", ["train.csv", "train.csv.gz", "train.parquet"])
def test_copies_are_in_the_private_folder_and_not_in_the_cache(tmp_path, cache, name):
    if name.endswith("parquet"):
        datasets.Dataset.from_dict({"source": ["secret-plan"], "target": ["b"]}).to_parquet(tmp_path / name)
    else:
        (tmp_path / name).write_bytes(gzip.compress(ROWS.encode()) if name.endswith("gz") else ROWS.encode())
    before = set(copies(Path(datasets.config.HF_DATASETS_CACHE)))
    for path in (tmp_path, tmp_path / name):
        mapped = read_pairs(path)[0].map(dict)
        assert mapped[0]["source"] == "secret-plan"
        assert Path(mapped.cache_files[0]["filename"]).parent == store.private_folder()
    assert set(copies(cache)) == before
    assert os.name != "posix" or stat.S_IMODE(store.private_folder().stat().st_mode) == 0o700


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL, and a mapped file that can be deleted")
def test_preview_leaves_no_copy_and_removes_only_that_of_a_killed_process(tmp_path):
    (home := tmp_path / "home").mkdir()
    (path := tmp_path / "a.csv").write_text(ROWS)
    env = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    env |= dict.fromkeys(("TMPDIR", "HF_HOME", "HF_DATASETS_CACHE"), str(home))
    preview = [sys.executable, "-c", "from _transformers_ut_launcher import main; main(); input()", "preview", path]

    def start():
        process = subprocess.Popen(preview, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert b"secret-plan" in process.stdout.readline()
        return process

    with start() as first:
        with start() as killed:
            killed.send_signal(signal.SIGKILL)
        assert len(copies(home)) == 2
        first.communicate(b"\n")
    assert len(copies(home)) == 1
    with start() as last:
        last.communicate(b"\n")
    assert not copies(home)


def test_a_temporary_folder_that_cannot_be_written(read, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "private_folder", lambda: tmp_path / "gone")
    with pytest.raises(DataError, match="Set TMPDIR"):
        read(ROWS)
