from tests.training.conftest import cache, loaded, trained  # noqa: F401
