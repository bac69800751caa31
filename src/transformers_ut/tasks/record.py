"""A run's `result.json`: where it came from and how it went, and whether it answers a new request."""

import json
import shlex
import subprocess
import time
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerState

from ..card import RESULT
from ..errors import UsageError
from ..integrations.compat import cpu_capabilities
from ..training.checkpoints import describe, differences
from .presets import TASKS, Run
from .task import Result


class Clock(TrainerCallback):
    """The seconds go into Trainer's log history, which is saved with each checkpoint and so outlives a stop."""

    def on_train_begin(self, args: Any, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        self._start = time.monotonic() - _seconds(state)

    def on_log(self, args: Any, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        state.log_history[-1]["seconds"] = time.monotonic() - self._start


def _seconds(state: TrainerState) -> float:
    return max((log.get("seconds", 0.0) for log in state.log_history), default=0.0)


def outcome(state: TrainerState) -> dict[str, Any]:
    scores = {str(log["step"]): round(log["eval_score"], 4) for log in state.log_history if "eval_score" in log}
    return {
        "seconds": round(_seconds(state), 1),
        "updates": state.global_step,
        "chosen_update": state.best_global_step,
        "validation": state.best_metric,
        "validation_by_update": scores,
    }


def _read(path: Path) -> Result:
    try:
        result = json.loads(path.read_bytes())
        identity(result)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged, or is not the result of a run. Move it away.") from error
    return result


def results_in(output: Path) -> list[Result]:
    return [_read(path) for depth in ("*", "*/*") for path in sorted(output.glob(f"{depth}-seed*/{RESULT}"))]


def identity(result: Result) -> dict[str, Any]:
    """All that decides a run's weights."""
    options = {key: value for key, value in result["options"].items() if key not in TASKS[result["task"]].test_only}
    settings = options | result["config"] | result["arguments"] | {"ponder_warmup_steps": result["ponder_warmup_steps"]}
    inputs = {"the task": result["task"], "the data": result["data"], "the number of processes": result["processes"]}
    return inputs | describe(**settings)


def earlier_result(place: Path, wanted: Result, overwrite: bool) -> Result | None:
    """The result of this very run, if it has finished. Raises if another's would be lost."""
    if not (place / RESULT).exists():
        return None
    result = _read(place / RESULT)
    if result["task"] != wanted["task"]:
        raise UsageError(f"{place} holds a run of {result['task']}. Give each task its own folder.")
    changed = differences(identity(result), identity(wanted))
    if changed and not overwrite:
        raise UsageError(
            f"{place} holds a finished run that differs in {changed}. Choose another folder, or set `overwrite`."
        )
    return None if changed else result


def command(run: Run, preset: str, data: str | None, settings: dict[str, Any]) -> str:
    """What makes this run again. It names no folder, as results are published."""
    words = ["transformers-ut", "reproduce", run.task, "--output", f"runs/{run.task}"]
    words += [] if data is None else ["--data", "DIR" if Path(data).exists() else data]
    words += [] if preset == "cpu" else ["--preset", Path(preset).name]
    words += [] if run.part == run.task else ["--parts", run.part]
    words += ["--models", run.model, "--seeds", str(run.seed)]
    for name, value in settings.items():
        words += ["--" + name.replace("_", "-"), value if isinstance(value, str) else json.dumps(value)]
    return shlex.join(words)


def software() -> dict[str, Any]:
    return {
        "commit": _commit(),
        "versions": {name: version(name) for name in ("transformers-ut", "transformers", "torch")},
    }


def hardware(device: torch.device) -> dict[str, Any]:
    cpu = f"{cpu_capabilities().get('cpu_name', 'a CPU')} with {torch.backends.cpu.get_cpu_capability()}"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu if device.type == "cpu" else str(device)
    return {"hardware": name, "threads": torch.get_num_threads()}


def _commit() -> str | None:
    """Of the checkout that this code runs from, or of the git URL that it was installed from."""
    root = Path(__file__).parents[3]
    if (root / ".git").exists() and (root / "src" / "transformers_ut").is_dir():
        try:
            ask = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
            return subprocess.run(ask, cwd=root, capture_output=True, text=True, check=True).stdout.strip()
        except (OSError, subprocess.CalledProcessError):
            return None
    installed = json.loads(distribution("transformers-ut").read_text("direct_url.json") or "{}")
    return installed.get("vcs_info", {}).get("commit_id")
