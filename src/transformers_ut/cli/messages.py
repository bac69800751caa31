"""Shows the library's messages on standard error, with flags in place of the names of Python arguments."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("transformers_ut")


def _flag(name: str) -> str:
    is_function = name.startswith("register_")
    return f"`{name}`" if is_function else "--" + name.removeprefix("start_").replace("_", "-")


class _Formatter(logging.Formatter):
    """Messages put a setting's name in backticks, and leave its spelling to whoever shows them."""

    def format(self, record: logging.LogRecord) -> str:
        parts = (message := record.getMessage()).split("`")
        names = parts[1::2]
        if len(parts) % 2 == 0 or not all(map(str.isidentifier, names)):  # the backticks are in the user's own text
            return message
        parts[1::2] = map(_flag, names)
        return "".join(parts)


@contextmanager
def messages_on_stderr() -> Iterator[None]:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
