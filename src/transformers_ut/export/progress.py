"""Shows that a long call is alive, where the call itself reports nothing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

from tqdm.auto import tqdm

logger = logging.getLogger(__name__)


@contextmanager
def progress(stage: str) -> Iterator[None]:
    """Logs the stage. On a terminal, a clock runs below it."""
    logger.info(f"{stage}.")
    done = Event()

    def tick() -> None:
        with tqdm(bar_format="{elapsed}", leave=False, disable=None) as clock:
            while not done.wait(1):
                clock.refresh()

    (ticker := Thread(target=tick)).start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
