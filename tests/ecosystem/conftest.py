import pytest
from huggingface_hub import constants


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """TRL and `datasets` would report each run to their makers."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
