import gc

import pytest
import torch
from hypothesis import HealthCheck, settings
from transformers.utils import logging

from tests.hub_server import running_hub

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
logging.disable_progress_bar()
torch.set_num_threads(1)  # The models are tiny, and some tests run processes side by side.


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="no slow tests, and two cases of each other one")
    parser.addoption("--exhaustive", action="store_true", help="also the grid of options, and slow variants of tests")


def pytest_collection_modifyitems(config, items):
    kept = [item for item in items if config.getoption("exhaustive") or not item.get_closest_marker("exhaustive")]
    if config.getoption("quick"):
        cases = {}
        for item in kept:
            if not item.get_closest_marker("slow"):
                cases.setdefault(item.nodeid.partition("[")[0], []).append(item)
        kept = [item for group in cases.values() for item in dict.fromkeys((group[0], group[-1]))]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk all of torch and Transformers again.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """A Hub on loopback, which this process and its children use in place of the real one."""
    with running_hub(tmp_path_factory.mktemp("hub"), monkeypatch) as server:
        yield server
