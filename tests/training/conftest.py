import pytest
from datasets import Dataset

from tests.data.conftest import cache  # noqa: F401  (keeps these tests out of the user's cache too)
from transformers_ut.training import load_model, train

TINY = {"hidden_size": 16, "num_encoder_steps": 2, "num_decoder_steps": 2, "max_steps": 4, "disable_tqdm": True}
WORDS = {"one": "1", "two": "2", "ten": "10", "eleven": "11"}


def pairs(rows=WORDS):
    return Dataset.from_dict({"source": list(rows), "target": list(rows.values())})


@pytest.fixture(scope="package")
def trained(tmp_path_factory):
    """The folder of a model that knows WORDS by heart, and what `train` returned."""
    folder = tmp_path_factory.mktemp("trained")
    settings = TINY | {"hidden_size": 32, "max_steps": 80, "learning_rate": 0.01, "dropout": 0, "num_encoder_steps": 3}
    return folder, train(pairs(), folder, validation=pairs(), **settings)


@pytest.fixture
def loaded(trained):
    return load_model(trained[0], device="cpu")
