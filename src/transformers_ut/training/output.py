"""The output folder: whether a run may use it, where it resumes, and how a finished model gets there.

A run works in `checkpoints/`, and its model moves up only once it is whole. So an older model stays until then.
"""

import filecmp
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from accelerate import PartialState
from filelock import FileLock, Timeout
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from ..errors import gist
from .ownership import check_free, model_files
from .publishing import settle, swap

CHECKPOINTS = "checkpoints"
# Trainer's pushes in mid-training leave out names that start with an underscore.
DRAFT = f"{CHECKPOINTS}/_model"
_RECORD = f"{CHECKPOINTS}/_run.json"
_LOCK = ".transformers-ut.lock"

# These do not change what is learnt, so a run may resume with other values.
_FREE = re.compile(r"(log|logging|save|eval|per_device_eval|hub)_.*|push_to_hub|report_to|run_name|disable_tqdm")


def describe(**settings: Any) -> dict[str, Any]:
    """What makes two runs the same, as it will read back from JSON."""
    kept = {name: value for name, value in settings.items() if not _FREE.fullmatch(name)}
    return json.loads(json.dumps(kept, default=str))


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    return ", ".join(name if " " in name else f"`{name}`" for name in old | new if old.get(name) != new.get(name))


def is_unfinished(output: Path) -> bool:
    return _record(output).get("finished") is False


@contextmanager
def claim(output: Path) -> Iterator[None]:
    """Keeps other runs out of the folder. One that it made is removed again if it stays empty."""
    if output.exists() and not output.is_dir():
        raise ValueError(f"{output} is a file. Give a folder for the model.")
    with ExitStack() as undo:
        if PartialState().is_main_process:
            for made in reversed([path for path in (output, *output.parents) if not path.exists()]):
                undo.callback(_remove_if_empty, made)
            try:
                undo.enter_context(FileLock(output / _LOCK, blocking=False))
            except Timeout:
                raise ValueError(f"Another run is using {output}. Wait for it, or choose another folder.") from None
            undo.callback(_remove_lock, output)
            settle(output)
        PartialState().wait_for_everyone()
        yield


@contextmanager
def writing(output: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # torch, safetensors and tokenizers each report a full disk with an error of their own
        free = shutil.disk_usage(output).free // 10**6
        raise OSError(
            f"Cannot save in {output}, whose disk has {free:,} MB free: {gist(error)}. "
            "Mend that, and run the same command again to resume."
        ) from error


def find_checkpoint(output: Path, run: dict[str, Any], overwrite: bool, *needed: str) -> Path | None:
    """The checkpoint from which this run resumes, or None for a fresh start. Raises if that would lose something."""
    record, checkpoints = _record(output), list(output.glob(f"{CHECKPOINTS}/checkpoint-*"))
    if foreign := [path for path in checkpoints if not (record and _step(path))]:
        raise ValueError(f"Trainer would delete {foreign[0]}, which transformers-ut did not write. Move it away.")
    last = max(filter(_is_whole, checkpoints), key=_step, default=None)
    changed = differences(record.get("run", {}), run)
    resumes = is_unfinished(output) and not changed
    if not (resumes or overwrite):
        if is_unfinished(output) and last:
            raise ValueError(
                f"{output} holds an unfinished run that differs in {changed}. "
                "Repeat that run to resume it, or set `overwrite` to start again."
            )
        if any(output.glob("*.safetensors")):
            raise ValueError(f"{output} already holds a model. Choose another folder, or set `overwrite`.")
        names = {path.name for path in output.iterdir() if not path.name.startswith(".")}
        if names - {CHECKPOINTS} or (names and not record and any(output.glob(f"{CHECKPOINTS}/[!_]*"))):
            raise ValueError(f"{output} is not empty. Choose another folder, or set `overwrite` to write into it.")
    check_free(output, needed)
    return last if resumes else None


def begin(output: Path, run: dict[str, Any], checkpoint: Path | None) -> None:
    """Record the run, and remove checkpoints that are another run's or that a kill left half written."""
    processes = PartialState()
    processes.wait_for_everyone()  # all have looked at the folder
    if processes.is_main_process:
        for folder in [*output.glob(f"{CHECKPOINTS}/checkpoint-*"), output / DRAFT]:
            if checkpoint is None or not _is_whole(folder):
                shutil.rmtree(folder, ignore_errors=True)
        write_record(output, run, finished=False)
    processes.wait_for_everyone()


def publish(output: Path, new_model: bool = True) -> list[str]:
    """Move the drafted files into the output folder, and return their names. A new model ousts all of an older one."""
    names = sorted(path.name for path in (output / DRAFT).iterdir())
    same = filecmp.cmpfiles(output, output / DRAFT, names, shallow=False)[0]
    check_free(output, set(names) - set(same))
    with writing(output):
        swap(output, output / DRAFT, model_files(output) if new_model else ())
    return names


def write_record(output: Path, run: dict[str, Any], finished: bool) -> None:
    with writing(output):
        draft = (output / _RECORD).with_suffix(".tmp")
        draft.parent.mkdir(exist_ok=True)
        draft.write_text(json.dumps({"finished": finished, "run": run}, indent=2))
        draft.replace(output / _RECORD)


def _record(output: Path) -> dict[str, Any]:
    try:
        return json.loads((output / _RECORD).read_text())
    except (OSError, ValueError):
        return {}


def _step(checkpoint: Path) -> int:
    """0 for a name that Trainer did not give."""
    step = checkpoint.name.removeprefix("checkpoint-")
    return int(step) if step.isdecimal() else 0


def _is_whole(checkpoint: Path) -> bool:
    try:
        TrainerState.load_from_json(checkpoint / TRAINER_STATE_NAME)  # Trainer writes it last
    except (OSError, ValueError):
        return False
    return True


def _remove_lock(output: Path) -> None:
    with suppress(OSError):  # Windows removes no open file, and there the lock does it
        (output / _LOCK).unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
