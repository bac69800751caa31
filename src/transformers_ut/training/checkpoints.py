"""A run in its output folder: whether it may start there, and from which checkpoint it resumes.

It works in `checkpoints/`, and publishes its model only once that is whole. So an older model stays until then.
Nodes that share no folder each keep the whole run in their own. All processes call the functions here together.
"""

import json
import logging
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from .. import publishing
from ..errors import UsageError
from ..publishing import CHECKPOINTS, DRAFT, RUN_RECORD, checksums, is_unfinished, read_json, write_json, writing

_CHECKSUMS = "_checksums.json"
_AGAIN = "Restore it from a copy, or set `overwrite` to start again."

# These do not change what is learnt, so a run may resume with other values.
_FREE = re.compile(r"(log|logging|save|eval|per_device_eval|hub|local)_.*|push_to_hub|report_to|run_name|disable_tqdm")

logger = logging.getLogger(__name__)


def describe(**settings: Any) -> dict[str, Any]:
    """What makes two runs the same, as it will read back from JSON."""
    kept = {name: value for name, value in settings.items() if not _FREE.fullmatch(name)}
    return json.loads(json.dumps(kept, default=str))


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    return ", ".join(name if " " in name else f"`{name}`" for name in old | new if old.get(name) != new.get(name))


@contextmanager
def _together() -> Iterator[None]:
    """Waits for all processes. If one is refused, all are, so that none waits for it in vain."""
    refusal = None
    try:
        yield
    except UsageError as error:
        refusal = error
    if any(refusals := gather_object([refusal and str(refusal)])):
        raise refusal or UsageError(f"On another node: {next(filter(None, refusals))}")


@contextmanager
def claim(output: Path) -> Iterator[bool]:
    """Whether this process writes the folder: the main one does, and the first of each node that cannot see its."""
    processes = PartialState()
    mark = output / DRAFT / gather_object([uuid.uuid4().hex])[0]
    with ExitStack() as held:
        with _together():
            if processes.is_main_process:
                held.enter_context(publishing.claim(output))
                mark.mkdir(parents=True)
        with _together():
            if apart := processes.is_local_main_process and not mark.exists():
                held.enter_context(publishing.claim(output))
        if processes.is_main_process:
            mark.rmdir()
        yield processes.is_main_process or apart


def find(output: Path, run: dict[str, Any], overwrite: bool) -> Path | None:
    """The checkpoint from which this run resumes, or None for a fresh start. Raises if that would lose something."""
    recorded, checkpoints = (output / RUN_RECORD).exists(), _checkpoints(output)
    earlier = read_json(output / RUN_RECORD).get("run")
    same = isinstance(earlier, dict) and not differences(earlier, run)
    resumes = any(gather_object([same and is_unfinished(output)]))
    with _together():
        foreign = [path for path in checkpoints if not (recorded and _step(path))]
        if foreign := foreign or [path for checkpoint in checkpoints for path in _added(checkpoint)]:
            raise UsageError(f"Trainer would delete {foreign[0]}, which transformers-ut did not write. Move it away.")
        if not ((resumes and same) or overwrite):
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
        publishing.check_free(output)
    return _last_whole(output, checkpoints if same else [], overwrite) if resumes else None


def begin(output: Path, record: dict[str, Any], checkpoint: Path | None, writes: bool) -> None:
    """Records the run, and removes checkpoints that are another run's or that it has passed over."""
    with _together():
        if writes:
            for other in _checkpoints(output):
                if checkpoint is None or _step(other) > _step(checkpoint):
                    shutil.rmtree(other, ignore_errors=True)
            write_record(output, record, finished=False)


def write_record(output: Path, record: dict[str, Any], finished: bool) -> None:
    with writing(output):
        (output / CHECKPOINTS).mkdir(exist_ok=True)
        write_json(output / RUN_RECORD, {"finished": finished, **record})


def seal(checkpoint: Path, own: list[Path], writes: bool) -> None:
    """Gives each folder every process's `own` files, as a restart may number the nodes anew, and then checksums.

    Trainer would resume in silence from a checkpoint that has lost its optimizer, or has zeros for weights.
    """
    files = gather_object([(file.name, file.read_bytes()) for file in own if file.exists()])
    with _together():
        if writes:
            for name, content in files:
                (checkpoint / name).write_bytes(content)
            (checkpoint / _CHECKSUMS).unlink(missing_ok=True)
            write_json(checkpoint / _CHECKSUMS, checksums(checkpoint))


def read_state(checkpoint: Path) -> TrainerState:
    """Trainer's state, in which the best checkpoint lies beside this one even if the folder has moved."""
    state = TrainerState.load_from_json(checkpoint / TRAINER_STATE_NAME)
    if state.best_model_checkpoint:
        state.best_model_checkpoint = str(checkpoint.with_name(Path(state.best_model_checkpoint).name))
    return state


def _last_whole(output: Path, own: list[Path], overwrite: bool) -> Path | None:
    """The last one that is whole on every node."""
    damaged: list[str] = []
    for step in sorted({*gather_object(list(map(_step, own)))}, reverse=True):
        checkpoint = output / CHECKPOINTS / f"checkpoint-{step}"
        files = _damaged(checkpoint) if checkpoint in own else [checkpoint]
        if not files and (best := read_state(checkpoint).best_model_checkpoint):
            files = _damaged(Path(best), weights_only=True)  # the run may end with that model
        rank = PartialState().process_index
        if not (found := gather_object([f"{file}{f' of process {rank}' * bool(rank)}" for file in files])):
            if damaged:
                logger.warning(f"{damaged[0]} is missing or damaged, so the run goes back to {checkpoint.name}.")
            return checkpoint
        damaged += found
    if damaged:
        cause = f"{damaged[0]} is missing or damaged, and no earlier checkpoint is whole."
        # Nothing is lost if the run was killed before its first checkpoint had checksums on all nodes.
        sealed = gather_object([[(checkpoint / _CHECKSUMS).exists() for checkpoint in own]])
        if not overwrite and any(map(any, sealed)) and [False] not in sealed:
            raise UsageError(f"{cause} {_AGAIN}")
        logger.warning(f"{cause} The run starts again.")
    return None


def _damaged(checkpoint: Path, weights_only: bool = False) -> list[Path]:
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
