"""The `transformers-ut` command. Its modules import libraries only when a command needs them, to start quickly."""

import os
import sys
from collections.abc import Sequence

from .early import check_paths
from .messages import logger, messages_on_stderr, mistake
from .parser import parse

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Results go to standard output, and all else to standard error."""
    with messages_on_stderr():
        try:
            args = parse(sys.argv[1:] if argv is None else list(argv))
            check_paths(args)
            args.run(args)
            sys.stdout.flush()
        except BrokenPipeError:  # as after `| head`; Python would complain again on flushing at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except KeyboardInterrupt as stop:
            logger.error(f"\nStopped. {stop}".rstrip())
            return 130
        except Exception as error:
            if (line := mistake(error)) is None:
                raise
            logger.error(f"error: {line}")
            return 1
    return 0
