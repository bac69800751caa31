"""Runs `transformers-ut` as a user would."""

import sys
from pathlib import Path
from subprocess import run
from typing import Any


def command(*words: Any, **flags: Any) -> None:
    named = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    run([sys.executable, "-m", "transformers_ut.cli", *map(str, words), *named], check=True)


def is_model(folder: Path) -> bool:
    return (folder / "config.json").exists()
