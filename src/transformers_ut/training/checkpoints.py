"""A run in its output folder: whether it may start there, and from which checkpoint it resumes.

It works in `checkpoints/`, and publishes its model only once that is whole. So an older model stays until then.
"""

import json
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from .. import publishing
from ..errors import UsageError
from ..publishing import CHECKPOINTS, RUN_RECORD, check_free, checksums, is_unfinished, read_json, write_json, writing

_CHECKSUMS = "_checksums.json"
_AGAIN = "Restore it from a copy, or set `overwrite` to start again."

# These do not change what is learnt, so a run may resume with other values.
_FREE = re.compile(r"(log|logging|save|eval|per_device_eval|hub)_.*|push_to_hub|report_to|run_name|disable_tqdm")

logger = logging.getLogger(__name__)


def describe(**settings: Any) -> dict[str, Any]:
    """What makes two runs the same, as it will read back from JSON."""
    kept = {name: value for name, value in settings.items() if not _FREE.fullmatch(name)}
    return json.loads(json.dumps(kept, default=str))


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    return ", ".join(name if " " in name else f"`{name}`" for name in old | new if old.get(name) != new.get(name))


@contextmanager
def claim(output: Path) -> Iterator[None]:
    """The main process holds the folder for all."""
    with publishing.claim(output) if PartialState().is_main_process else nullcontext():
        PartialState().wait_for_everyone()
        yield


def find(output: Path, run: dict[str, Any], overwrite: bool) -> Path | None:
    """The checkpoint from which this run resumes, or None for a fresh start. Raises if that would lose something."""
    recorded, checkpoints = (output / RUN_RECORD).exists(), _checkpoints(output)
    foreign = [path for path in checkpoints if not (recorded and _step(path))]
    if foreign := foreign or [path for checkpoint in checkpoints for path in _added(checkpoint)]:
        raise UsageError(f"Trainer would delete {foreign[0]}, which transformers-ut did not write. Move it away.")
    earlier = read_json(output / RUN_RECORD).get("run")
    resumes = is_unfinished(output) and isinstance(earlier, dict) and not differences(earlier, run)
    if not (resumes or overwrite):
        if checkpoints and not isinstance(earlier, dict):
            raise UsageError(f"{output / RUN_RECORD}, which tells what run this is, is damaged. {_AGAIN}")
        if checkpoints and earlier and is_unfinished(output):
            raise UsageError(
                f"{output} holds an unfinished run that differs in {differences(earlier, run)}. "
                "Repeat that run to resume it, or set `overwrite` to start again."
            )
        if any(output.glob("*.safetensors")):
            raise UsageError(f"{output} already holds a model. Choose another folder, or set `overwrite`.")
        names = {path.name for path in output.iterdir() if not path.name.startswith(".")}
        if names - {CHECKPOINTS} or (not recorded and any(output.glob(f"{CHECKPOINTS}/[!_]*"))):
            raise UsageError(f"{output} is not empty. Choose another folder, or set `overwrite` to write into it.")
    check_free(output)
    return _last_whole(checkpoints, overwrite) if resumes and checkpoints else None


def begin(output: Path, record: dict[str, Any], checkpoint: Path | None) -> None:
    """Records the run, and removes checkpoints that are another run's or that it has passed over."""
    processes = PartialState()
    processes.wait_for_everyone()  # all have looked at the folder
    if processes.is_main_process:
        for other in _checkpoints(output):
            if checkpoint is None or _step(other) > _step(checkpoint):
                shutil.rmtree(other, ignore_errors=True)
        write_record(output, record, finished=False)
    processes.wait_for_everyone()


def write_record(output: Path, record: dict[str, Any], finished: bool) -> None:
    with writing(output):
        (output / CHECKPOINTS).mkdir(exist_ok=True)
        write_json(output / RUN_RECORD, {"finished": finished, **record})


def write_checksums(checkpoint: Path) -> None:
    """Trainer would resume in silence from a checkpoint that has lost its optimizer, or has zeros for weights."""
    (checkpoint / _CHECKSUMS).unlink(missing_ok=True)
    write_json(checkpoint / _CHECKSUMS, checksums(checkpoint))


def read_state(checkpoint: Path) -> TrainerState:
    """Trainer's state, in which the best checkpoint lies beside this one even if the folder has moved."""
    state = TrainerState.load_from_json(checkpoint / TRAINER_STATE_NAME)
    if state.best_model_checkpoint:
        state.best_model_checkpoint = str(checkpoint.with_name(Path(state.best_model_checkpoint).name))
    return state


def _last_whole(checkpoints: list[Path], overwrite: bool) -> Path | None:
    damaged: list[Path] = []
    for checkpoint in checkpoints:
        if not (files := _damaged(checkpoint)) and (best := read_state(checkpoint).best_model_checkpoint):
            files = _damaged(Path(best), weights_only=True)  # the run may end with that model
        if not files:
            if damaged:
                logger.warning(f"{damaged[0]} is missing or damaged, so the run goes back to {checkpoint.name}.")
            return checkpoint
        damaged += files
    # One without checksums was being saved when the run was killed.
    if not overwrite and any((checkpoint / _CHECKSUMS).exists() for checkpoint in checkpoints):
        raise UsageError(f"{damaged[0]} is missing or damaged, and no earlier checkpoint is whole. {_AGAIN}")
    logger.warning(f"{damaged[0]} is missing or damaged, and no earlier checkpoint is whole. The run starts again.")
    return None


def _damaged(checkpoint: Path, weights_only: bool = False) -> list[Path]:
    if not (checkpoint / _CHECKSUMS).exists():  # a kill came before them; of its own files, Trainer writes this last
        return [] if read_json(checkpoint / TRAINER_STATE_NAME) else [checkpoint / TRAINER_STATE_NAME]
    if not (saved := read_json(checkpoint / _CHECKSUMS)):
        return [checkpoint / _CHECKSUMS]
    names = [name for name in saved if not weights_only or name.startswith(("model", "config.json"))]
    return [checkpoint / name for name in names if checksums(checkpoint / name).get(".") != saved[name]]


def _added(checkpoint: Path) -> list[Path]:
    """The files that were put there after it was saved."""
    saved = read_json(checkpoint / _CHECKSUMS)
    files = [path for path in checkpoint.rglob("[!._]*") if saved and path.is_file() and path.suffix != ".pyc"]
    return [path for path in files if path.relative_to(checkpoint).as_posix() not in saved]


def _checkpoints(output: Path) -> list[Path]:
    """From last to first."""
    return sorted(output.glob(f"{CHECKPOINTS}/checkpoint-*"), key=_step, reverse=True)


def _step(checkpoint: Path) -> int:
    """0 for a name that Trainer did not give."""
    step = checkpoint.name.removeprefix("checkpoint-")
    return int(step) if step.isdecimal() else 0
