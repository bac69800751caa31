"""A user's whole route on pretrained models and on other people's engines, with the stock model as the control."""

import pytest
from filelock import FileLock

from transformers_ut.cli import main

SMOL, ALBERT, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "albert/albert-base-v2", "google-t5/t5-small"


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def converted(tmp_path_factory, worker_id):
    """Gives the folder that `convert` makes of a name and flags. All tests share it, so copy it before a change."""
    root = tmp_path_factory.getbasetemp()
    root = root if worker_id == "master" else root.parent

    def convert(name, *flags):
        folder = root / "-".join((name.rpartition("/")[2], *(flag.lstrip("-") for flag in flags)))
        with FileLock(f"{folder}.lock"):
            if not (folder / "config.json").exists():
                assert main(["convert", name, "--output", str(folder), *flags]) == 0
        return folder

    return convert
