import logging

import pytest

from tests.cli.conftest import command  # noqa: F401
from tests.data.conftest import cache  # noqa: F401  (keeps these tests out of the user's cache too)
from transformers_ut.integrations.graph_loop import HAS_LOOPS

needs_loops = pytest.mark.skipif(not HAS_LOOPS, reason="An older torch unrolls the loop")

# Else pytest gives this logger a handler, and torch then writes out every graph and guard while it traces.
logging.getLogger("torch.__trace").propagate = True
