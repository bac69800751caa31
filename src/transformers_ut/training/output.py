"""The output folder: whether a run may use it, where it resumes, and how a finished model gets there.

A run works in `checkpoints/`, and its model moves up only once it is whole. So an older model stays until then.
"""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import sort_checkpoints

CHECKPOINTS = "checkpoints"
# Trainer's pushes in mid-training leave out names that start with an underscore.
DRAFT = f"{CHECKPOINTS}/_model"
_RECORD = f"{CHECKPOINTS}/_run.json"
_MODEL_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(added_tokens|special_tokens_map)\.json")

# These do not change what is learnt, so a run may resume with other values.
_FREE = re.compile(r"(log|logging|save|eval|per_device_eval|hub)_.*|push_to_hub|report_to|run_name|disable_tqdm")


def describe(**settings: Any) -> dict[str, Any]:
    """What makes two runs the same, as it will read back from JSON."""
    kept = {name: value for name, value in settings.items() if not _FREE.fullmatch(name)}
    return json.loads(json.dumps(kept, default=str))


def is_unfinished(output: Path) -> bool:
    return _record(output).get("finished") is False


def find_checkpoint(output: Path, run: dict[str, Any], overwrite: bool) -> Path | None:
    """The checkpoint from which this run resumes, or None for a fresh start. Raises if that would lose something."""
    if output.exists() and not output.is_dir():
        raise ValueError(f"{output} is a file. Give a folder for the model.")
    record = _record(output)
    last = next(filter(_is_whole, reversed(_checkpoints(output))), None)
    if is_unfinished(output):
        earlier = record["run"]
        changed = [name for name in earlier | run if earlier.get(name) != run.get(name)]
        if not changed:
            return last
        if last and not overwrite:
            names = ", ".join(name if " " in name else f"`{name}`" for name in changed)
            raise ValueError(
                f"{output} holds an unfinished run that differs in {names}. "
                "Repeat that run to resume it, or set `overwrite` to start again."
            )
    if not overwrite and output.exists():
        if any(output.glob("*.safetensors")):
            raise ValueError(f"{output} already holds a model. Choose another folder, or set `overwrite`.")
        if any(not (path.name.startswith(".") or (record and path.name == CHECKPOINTS)) for path in output.iterdir()):
            raise ValueError(f"{output} is not empty. Choose another folder, or set `overwrite` to write into it.")
    return None


def begin(output: Path, run: dict[str, Any], checkpoint: Path | None) -> None:
    """Record the run, and remove checkpoints that are another run's or that a kill left half written."""
    processes = PartialState()
    processes.wait_for_everyone()  # all have looked at the folder
    if processes.is_main_process:
        for folder in [*_checkpoints(output), output / DRAFT]:
            if checkpoint is None or not _is_whole(folder) or folder == output / DRAFT:
                shutil.rmtree(folder, ignore_errors=True)
        _write_record(output, run, finished=False)
    processes.wait_for_everyone()


def publish(output: Path) -> list[str]:
    """Move the drafted model into the output folder, and return the names of its files."""
    files = sorted((output / DRAFT).iterdir())
    for file in files:
        file.replace(output / file.name)
    for path in output.iterdir():  # what is left of an older model would be loaded along with this one
        if _MODEL_FILE.fullmatch(path.name) and output / DRAFT / path.name not in files:
            path.unlink()
    (output / DRAFT).rmdir()
    return [file.name for file in files]


def finish(output: Path, run: dict[str, Any]) -> None:
    _write_record(output, run, finished=True)


def _checkpoints(output: Path) -> list[Path]:
    return [Path(folder) for folder in sort_checkpoints(str(output / CHECKPOINTS))]


def _is_whole(checkpoint: Path) -> bool:
    try:
        TrainerState.load_from_json(checkpoint / TRAINER_STATE_NAME)  # Trainer writes it last
    except (OSError, ValueError):
        return False
    return True


def _record(output: Path) -> dict[str, Any]:
    try:
        return json.loads((output / _RECORD).read_text())
    except (OSError, ValueError):
        return {}


def _write_record(output: Path, run: dict[str, Any], finished: bool) -> None:
    draft = (output / _RECORD).with_suffix(".tmp")
    draft.parent.mkdir(parents=True, exist_ok=True)
    draft.write_text(json.dumps({"finished": finished, "run": run}, indent=2))
    draft.replace(output / _RECORD)
