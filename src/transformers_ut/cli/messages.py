"""Shows the library's messages on standard error, with flags in place of the names of Python arguments."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("transformers_ut")

_OPTION = re.compile(
    r"""(?P<quoted>(?<!\w)'[^']*'|"[^"]*")"""  # the user's own text
    r"|`(?P<marked>[a-z][a-z0-9_]*)`"
    r"|(?<![^ ])(?P<bare>(?:source|target)_column|max_(?:source|target)_length|vocab_size"
    r"|(?<=[Ss]et )(?:header|encoding|delimiter))(?=[ ,]|\.?$|\. )",
    re.MULTILINE,
)


def with_flags(message: str) -> str:
    def flag(match: re.Match[str]) -> str:
        name = match["marked"] or match["bare"]
        return match[0] if name is None else "--" + name.removeprefix("start_").replace("_", "-")

    return _OPTION.sub(flag, message)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return with_flags(record.getMessage())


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
