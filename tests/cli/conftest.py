import io
from typing import NamedTuple

import pytest

from tests.data.conftest import cache  # noqa: F401  (keeps these tests out of the user's cache too)
from transformers_ut.cli import main

TINY = ["--hidden-size", "16", "--num-encoder-steps", "2", "--num-decoder-steps", "2", "--max-steps", "2"]


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys, monkeypatch):
    def command(*words, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return command


@pytest.fixture(scope="package")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "words.csv"
    path.write_text('input,output\none,1\ntwo,2\ncafé,007\nten,"1\n0"\n', encoding="utf-8")
    return path


@pytest.fixture(scope="package")
def model(tmp_path_factory, data):
    """The folder of a model that knows `data` by heart."""
    folder = tmp_path_factory.mktemp("model")
    settings = ["--hidden-size", "32", "--max-steps", "100", "--learning-rate", "1e-2", "--dropout", "0"]
    assert main(["train", f"--train={data}", f"--validation={data}", f"--output={folder}", *TINY, *settings]) == 0
    return folder
