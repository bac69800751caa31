"""Writes a model's folder, which gets the whole model or nothing."""

import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from transformers.utils import CONFIG_NAME

from ..errors import gist


def check_free(output: Path) -> None:
    if output.exists() and not output.is_dir():
        raise ValueError(f"{output} is a file. Give a folder for the model.")
    if output.exists() and any(not path.name.startswith(".") for path in output.iterdir()):
        raise ValueError(f"{output} is not empty. Choose another folder.")


def save(parts: list[Any], files: dict[str, bytes], output: Path) -> None:
    folder = output.resolve()
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as draft:
            for part in parts:
                part.save_pretrained(draft)
            for name, content in files.items():
                Path(draft, name).write_bytes(content)
            _publish(Path(draft), folder)
    except Exception as error:  # for a full disk, safetensors raises its own class and tokenizers a bare Exception
        raise OSError(f"The model cannot be saved in {output}: {gist(error)}.") from error
    finally:
        for path in new:
            with suppress(OSError):  # it holds the model, or someone else's file
                path.rmdir()


def _publish(draft: Path, folder: Path) -> None:
    """Moves all files or none, and replaces none: the folder was empty, but converting takes a while."""
    with ExitStack() as undo:
        # The config comes last, since it is what makes a folder a model.
        for file in sorted(draft.iterdir(), key=lambda file: file.name == CONFIG_NAME):
            target = folder / file.name
            target.touch(exist_ok=False)
            undo.callback(target.unlink)
            file.replace(target)
        undo.pop_all()
