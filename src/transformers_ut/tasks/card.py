"""The model card of a finished run."""

from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from ..integrations.model_card import code_span
from ..training.card import code_block
from .task import Result, Task


def _table(rows: list[dict[str, Any]]) -> str:
    names = [name for name in rows[0] if name != "bleu_signature"]
    cells = [[f"{round(row[n], 4):g}" if isinstance(row[n], float) else str(row[n]) for n in names] for row in rows]
    lines = [[name.replace("_", " ") for name in names], ["---"] * len(names), *cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _machine(record: dict[str, Any]) -> str:
    return f"{code_span(record['hardware'])} (threads: {record['threads']})"


def model_card(task: Task, result: Result, name: str) -> str:
    """`name` is what the card's example loads the model by."""
    data = result["task"] if result["part"] == result["task"] else f"{result['task']}-{result['part']}"
    scores = {key: round(value, 4) for key, value in result["test"].items() if isinstance(value, int | float)}
    metadata = ModelCardData(
        model_name=f"{data}-{result['model']}",
        library_name="transformers",
        license=task.licence,
        tags=["universal-transformer", task.kind],
        eval_results=[
            EvalResult(task.kind, data, data, key, value, dataset_split="test") for key, value in scores.items()
        ],
    )
    details = [_table(rows) for rows in result["test"].values() if isinstance(rows, list) and len(rows) > 1]
    options = ", ".join(f"{key} {value}" for key, value in result["options"].items() if value)
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {code_span(metadata.model_name)}",
        f"A model of {result['parameters']:,} parameters, from an experiment on "
        f"[Universal Transformers](https://arxiv.org/abs/1807.03819). {task.describe()}",
        code_block("python", task.usage(name)),
        "## Results",
        _table([{"on the test data": key.replace("_", " "), "value": value} for key, value in scores.items()]),
        *details,
        f"The checkpoint is from update {result['chosen_update']:,} of {result['updates']:,}, chosen on validation "
        f"data by {task.validated_by}. `result.json` has the details, and `config.json` the model's settings.",
        "## Training",
        code_block("sh", result["command"]),
        f"It took {result['seconds']:,.0f} s on {_machine(result)}, and was tested on {_machine(result['tested_on'])}."
        + (f" The task's settings: {code_span(options)}." if options else ""),
        "## Data and limits",
        task.data_and_limits(),
    ]
    return "\n\n".join(sections) + "\n"
