"""How `train`, `reproduce` and `convert` put a model into its folder, which may also hold the user's files.

The model is written to a hidden draft. Renames then take the old model out and bring the new one in, with the config,
which makes a folder a model, first out and last in. They are listed in a journal beforehand, so that those of a
publication that failed or was killed can be taken back.

A file is deleted only if it still has the checksum that it was published with, or holds the replaced model's weights.
"""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from transformers.utils import CONFIG_NAME

from . import UniversalTransformerConfig
from .card import CARD, TAG
from .errors import UsageError, gist
from .integrations.remote_code import CODE_FILES, PART_FILES

_STAGE, _LOCK, WRITTEN = ".publishing", ".transformers-ut.lock", ".transformers-ut.json"
CHECKPOINTS = "checkpoints"
# Trainer's pushes in mid-training leave out names that start with an underscore.
RUN_RECORD, TOKENS = f"{CHECKPOINTS}/_run.json", f"{CHECKPOINTS}/_tokens"
DRAFT, _OLD, _JOURNAL = f"{_STAGE}/new", f"{_STAGE}/old", f"{_STAGE}/renames.json"

# Transformers would load these with any model in the folder.
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_JSON = r"((generation_|tokenizer_)?config|tokenizer|added_tokens|special_tokens_map)\.json"
_LOADED = re.compile(f"{_WEIGHTS.pattern}|{_JSON}")
# These too, but people often write them by hand.
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates")

Files = dict[str, Any]  # by name: a text, bytes, or a picture

logger = logging.getLogger(__name__)


@contextmanager
def claim(folder: Path, wait: bool = False) -> Iterator[None]:
    """Keeps other commands out of the folder. One that it made is removed again if it stays empty."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Give a folder for the model.")
    with ExitStack() as undo:
        for made in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
            undo.callback(_remove, made)
        try:
            undo.enter_context(FileLock(folder / _LOCK, blocking=wait))
        except Timeout:
            raise UsageError(f"Another run is using {folder}. Wait for it, or choose another folder.") from None
        undo.callback(_remove, folder / _LOCK)
        undo.callback(_settle, folder)
        _settle(folder)
        yield


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # How Python, torch, safetensors and tokenizers report a full disk.
        if not isinstance(error, OSError) and type(error) not in (RuntimeError, SafetensorError, Exception):
            raise
        free = shutil.disk_usage(folder).free // 10**6
        raise OSError(
            f"The model cannot be saved in {folder}, whose disk has {free:,} MB free: {gist(error)}. "
            "Mend that, and run the same command again."
        ) from error


def save(parts: list[Any], files: Files, folder: Path) -> None:
    """Publishes a model, its tokenizer and further files in an empty folder."""
    with claim(folder):
        with writing(folder):
            for part in parts:
                part.save_pretrained(folder / DRAFT)
        check_empty(folder)
        publish(folder, files)


def publish(folder: Path, further: Files | None = None, new_model: bool = True) -> list[str]:
    """Moves the draft and `further` files into a claimed folder, and returns their paths there.

    A new model takes the old one's files out. Any that the user has changed, or that is theirs and in the way, is kept.
    """
    draft, written = folder / DRAFT, read_json(folder / WRITTEN)
    with writing(folder):
        draft.mkdir(parents=True, exist_ok=True)
        for name, content in (further or {}).items():
            content = content.encode() if isinstance(content, str) else content
            (draft / name).write_bytes(content) if isinstance(content, bytes) else content.save(draft / name)
        files = [path for path in sorted(draft.rglob("*")) if path.is_file()]
        sums = {name: checksums(draft / name) for name in os.listdir(draft) if not _WEIGHTS.fullmatch(name)}
        write_json(draft / WRITTEN, sums if new_model else written | sums)
    new = sorted(os.listdir(draft), key=lambda name: name == CONFIG_NAME)
    old = [*model_files(folder), *written, *_TEMPLATES] if new_model else []
    renames = []
    for name in sorted({*os.listdir(folder)} & {*old, *new}, key=lambda name: (name != CONFIG_NAME, name)):
        replaced = name == WRITTEN or (name in old and _WEIGHTS.fullmatch(name))
        if replaced or checksums(folder / name) in (written.get(name), sums.get(name)):
            renames.append((name, f"{_OLD}/{name}"))
        else:
            kept = next(other for n in count(1) if not os.path.lexists(folder / (other := f"{name}.{n}.old")))
            logger.warning(f"{folder / name} may hold your own changes, and is kept as {kept}.")
            renames.append((name, kept))
    renames += [(f"{DRAFT}/{name}", name) for name in new]
    with writing(folder):
        for file in files:
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())  # some file systems only now report a full disk
        (folder / _OLD).mkdir()
        write_json(folder / _JOURNAL, renames)
        for source, target in renames:
            (folder / source).replace(folder / target)
        _settle(folder)
    return [file.relative_to(draft).as_posix() for file in files]


def rewrite(folder: Path, files: Iterable[tuple[str, str]]) -> None:
    """Gives files of a claimed folder new texts, in order, each by one rename. All are on the disk before the first."""
    renames, written = [], read_json(folder / WRITTEN)
    untouched = [name for name in written if checksums(folder / name) == written[name]]
    with writing(folder):
        (folder / DRAFT).mkdir(parents=True)
        for number, (name, text) in enumerate(files):
            with (draft := folder / DRAFT / str(number)).open("wb") as stream:
                stream.write(text.encode())
                stream.flush()
                os.fsync(stream.fileno())
            if (folder / name).exists():
                shutil.copymode(folder / name, draft)
            renames.append((draft, folder / name))
        for draft, path in renames:
            draft.replace(path)
        if untouched:
            write_json(folder / WRITTEN, written | {name: checksums(folder / name) for name in untouched})


def _settle(folder: Path) -> None:
    """Takes back the renames of a publication that did not make its last one, and clears the stage."""
    if (journal := folder / _JOURNAL).exists():
        renames = [(folder / source, folder / target) for source, target in json.loads(journal.read_bytes())]
        if renames[-1][0].exists():
            for source, target in reversed(renames):
                if os.path.lexists(target) and not os.path.lexists(source):
                    target.replace(source)
        journal.unlink()
    shutil.rmtree(folder / _STAGE, ignore_errors=True)


def write_json(path: Path, value: Any) -> None:
    """Writes the whole file or none of it."""
    with (draft := path.with_suffix(".tmp")).open("w") as stream:
        json.dump(value, stream, indent=2)
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(path)


def check_empty(folder: Path) -> None:
    if names := sorted(name for name in os.listdir(folder) if not name.startswith(".")):
        raise UsageError(f"{folder} is not empty: it holds {names[0]}. Choose another folder.")


def check_free(folder: Path) -> None:
    """Raises if a file of the user's has a name that every model needs."""
    for name in sorted({*os.listdir(folder)} - {*model_files(folder), *read_json(folder / WRITTEN)}):
        if name in (*CODE_FILES, CARD) or _LOADED.fullmatch(name):
            raise UsageError(
                f"The model needs the name of {folder / name}, which transformers-ut did not write. "
                "Move it away, and run again."
            )


def model_files(folder: Path) -> list[str]:
    """The names of what a model of ours in the folder brought along."""
    marks = ("# Part of transformers-ut", "# A user's part, saved by transformers-ut")
    names = [name for name in (*CODE_FILES, *PART_FILES.values()) if _text(folder / name).startswith(marks)]
    if f'"model_type": "{UniversalTransformerConfig.model_type}"' in _text(folder / CONFIG_NAME):
        names += filter(_LOADED.fullmatch, os.listdir(folder))
    return names + card_files(folder)


def card_files(folder: Path) -> list[str]:
    return [CARD] if f"\n- {TAG}\n" in _text(folder / CARD) else []


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def checksums(path: Path) -> dict[str, str]:
    """Of a file, or of each file under a folder."""
    sums = {}
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb") as stream:
            sums[file.relative_to(path).as_posix()] = hashlib.file_digest(stream, "sha256").hexdigest()
    return sums


def _remove(path: Path) -> None:
    with suppress(OSError):  # a folder that holds something, or a lock on Windows, which removes no open file
        path.rmdir() if path.is_dir() else path.unlink()


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    with suppress(OSError, ValueError):
        if isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}


def is_unfinished(output: Path) -> bool:
    return read_json(output / RUN_RECORD).get("finished") is False
