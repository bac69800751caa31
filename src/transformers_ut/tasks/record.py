"""A run's `result.json`: where it came from, whether it answers a new request, and the card that reports it."""

import json
import shlex
import subprocess
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

import torch

from ..card import PAPER, code_block, table, write_card
from ..errors import UsageError
from ..integrations.compat import cpu_capabilities
from ..integrations.model_card import code_span
from ..publishing import DRAFT, writing
from ..training.output import describe, differences
from .presets import TASKS, Run
from .task import Result, Task

RESULT = "result.json"


def write_result(place: Path, result: Result) -> None:
    """Into the draft, to be published with the files that it describes."""
    with writing(place):
        (place / DRAFT).mkdir(parents=True, exist_ok=True)
        (place / DRAFT / RESULT).write_text(json.dumps(result, indent=1) + "\n")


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
    settings = describe(
        **options, **result["config"], **result["arguments"], ponder_warmup_steps=result["ponder_warmup_steps"]
    )
    return {
        "the task": result["task"],
        "the data": result["data"],
        "the number of processes": result["processes"],
        **settings,
    }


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


def model_card(task: Task, result: Result, name: str, pictures: list[str]) -> str:
    """`name` is what the card's example loads the model by."""
    data, test = "-".join(dict.fromkeys([result["task"], result["part"]])), result["test"]
    machines = [f"{code_span(each['hardware'])} (threads: {each['threads']})" for each in (result, result["tested_on"])]
    sections = {
        "Results": [
            *(table(rows) for rows in test.values() if isinstance(rows, list) and len(rows) > 1),
            *(f"![A picture of the results]({picture})" for picture in pictures),
            f"These are scores on the test data. The checkpoint is from update {result['chosen_update']:,} of "
            f"{result['updates']:,}, chosen on validation data by {task.validated_by}.",
        ],
        "Training": [
            code_block("sh", result["command"]),
            f"It took {result['seconds']:,.0f} s on {machines[0]}, and was tested on {machines[1]}. "
            f"`{RESULT}` has all settings.",
        ],
    }
    summary = f"A model of {result['parameters']:,} parameters, from an experiment on the {PAPER}. {task.describe()}"
    metadata: dict[str, Any] = {"pipeline": task.head.pipeline, "scored_on": (data, "test"), "license": task.licence}
    return write_card(f"{data}-{result['model']}", summary, task.usage(name), sections, scores=test, **metadata)
