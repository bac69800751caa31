"""Where a result came from, and which results stand for their seeds."""

import json
import shlex
import subprocess
from collections.abc import Iterable
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

import torch

from .presets import Run
from .task import Result

RESULT = "result.json"


def command(run: Run, preset: str, data: str | None, settings: dict[str, Any]) -> str:
    """What makes this run again. It names no folder, as results are published."""
    words = ["transformers-ut", "reproduce", run.task, "--output", "runs"]
    words += [] if data is None else ["--data", "DIR" if Path(data).exists() else data]
    words += [] if preset == "cpu" else ["--preset", Path(preset).name]
    words += [] if run.part == run.task else ["--parts", run.part]
    words += ["--models", run.model, "--seeds", str(run.seed)]
    for name, value in settings.items():
        words += ["--" + name.replace("_", "-"), value if isinstance(value, str) else json.dumps(value)]
    return shlex.join(words)


def origin(device: torch.device) -> dict[str, Any]:
    cpu = f"{torch.cpu.get_capabilities()['cpu_name']} with {torch.backends.cpu.get_cpu_capability()}"
    return {
        "commit": _commit(),
        "versions": {name: version(name) for name in ("transformers-ut", "transformers", "torch")},
        "hardware": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else cpu
        if device.type == "cpu"
        else str(device),
        "threads": torch.get_num_threads(),
    }


def _commit() -> str | None:
    """Of the checkout that this code runs from, or of the git URL that it was installed from."""
    root = Path(__file__).parents[3]
    if (root / ".git").exists() and (root / "src" / "transformers_ut").is_dir():
        try:
            describe = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
            return subprocess.run(describe, cwd=root, capture_output=True, text=True, check=True).stdout.strip()
        except (OSError, subprocess.CalledProcessError):
            return None
    installed = json.loads(distribution("transformers-ut").read_text("direct_url.json") or "{}")
    return installed.get("vcs_info", {}).get("commit_id")


def best_seeds(results: Iterable[Result]) -> list[Result]:
    """For each part and model, the run with the best validation score. Of equal ones, the lowest seed."""
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result["part"], result["model"]), []).append(result)
    return [max(group, key=lambda result: (result["validation"], -result["seed"])) for group in groups.values()]
