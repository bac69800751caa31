"""The model card of a finished run."""

from huggingface_hub import EvalResult, ModelCardData

from ..training.card import code_block, code_span
from .task import Result, Task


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
    table = [f"| {key.replace('_', ' ')} | {value:g} |" for key, value in scores.items()]
    options = ", ".join(f"{key} {value}" for key, value in result["options"].items() if value)
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {code_span(metadata.model_name)}",
        f"A model of {result['parameters']:,} parameters, for one of the experiments in "
        f"[Universal Transformers](https://arxiv.org/abs/1807.03819). {task.describe()}",
        code_block("python", task.usage(name)),
        "## Results",
        "\n".join(["| on the test data | value |", "|---|---|", *table]),
        f"The checkpoint is from update {result['chosen_update']:,} of {result['updates']:,}, chosen on validation "
        f"data by {task.validated_by}. `result.json` has the details, and `config.json` the model's settings.",
        "## Training",
        code_block("sh", result["command"]),
        f"It took {result['seconds']:,.0f} s on {code_span(result['hardware'])} (threads: {result['threads']})."
        + (f" The task's settings: {code_span(options)}." if options else ""),
        "## Data and limits",
        task.data_and_limits(),
    ]
    return "\n\n".join(sections) + "\n"
