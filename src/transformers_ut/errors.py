"""The error that users' input raises, and the wording that messages share."""

from collections.abc import Sequence


class UsageError(ValueError):
    """A mistake in what the caller gave. Any other error from this package is a bug in it."""


class DataError(UsageError):
    """Data or a tokenizer cannot be used. The message is one line that names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "")


def gist(error: BaseException) -> str:
    """Another library's message, cut to fit inside one of ours."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
