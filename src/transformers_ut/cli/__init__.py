"""The `transformers-ut` command. Its modules import libraries only when a command needs them, to start quickly."""

import os
import sys
from collections.abc import Sequence

from .messages import logger, messages_on_stderr
from .parser import parse

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Results go to standard output, and all else to standard error."""
    with messages_on_stderr():
        try:
            args = parse(sys.argv[1:] if argv is None else list(argv))
            args.run(args)
            sys.stdout.flush()
        except BrokenPipeError:  # as after `| head`; Python would complain again on flushing at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except KeyboardInterrupt as stop:
            logger.error(f"\nStopped. {stop}".rstrip())
            return 130
        except (ValueError, OSError, ImportError, MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "memory" not in str(error):  # torch's way to say it has none left
                raise
            line = " ".join(map(str.strip, str(error).splitlines()))  # spaces inside may be a delimiter to type
            logger.error(f"error: {line or type(error).__name__}")
            return 1
    return 0
