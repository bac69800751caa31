"""Shows the library's messages on standard error, with flags in place of the names of Python arguments."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import UsageError

logger = logging.getLogger("transformers_ut")


def mistake(error: BaseException) -> str | None:
    """The line to show for a user's mistake or a machine's limit. None for a bug, which keeps its traceback."""
    from huggingface_hub.errors import StrictDataclassError

    if isinstance(error, StrictDataclassError):  # how Transformers refuses a config's value
        error = error.__cause__ or error
    elif not (
        isinstance(error, UsageError | OSError | MemoryError)
        or (isinstance(error, ImportError) and not (error.name or "").startswith("transformers_ut"))
        or (isinstance(error, RuntimeError) and re.search("(out of|allocate|not enough) memory", str(error)))  # torch's
    ):
        return None
    return " ".join(map(str.strip, str(error).splitlines())) or type(error).__name__  # inner spaces may be a delimiter


def _flag(setting: str) -> str:
    name, _, value = setting.partition("=")
    if name.startswith("register_"):  # a function
        return f"`{name}`"
    flag = "--" + name.removeprefix("start_").replace("_", "-")
    return flag if value in ("", "True") else f"{flag} {value}"


class _Formatter(logging.Formatter):
    """Messages put a setting's name in backticks, and leave its spelling to whoever shows them."""

    def format(self, record: logging.LogRecord) -> str:
        parts = (message := record.getMessage()).split("`")
        names = [setting.partition("=")[0] for setting in parts[1::2]]
        if len(parts) % 2 == 0 or not all(map(str.isidentifier, names)):  # the backticks are in the user's own text
            return message
        parts[1::2] = map(_flag, parts[1::2])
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
