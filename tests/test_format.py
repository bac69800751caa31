"""Checkpoints of each format version open whole and give the outputs they gave when they were saved.

Never rewrite a folder under `checkpoints`. For a new version, add one with `python -m tests.test_format`.
"""

import json
import tarfile
from pathlib import Path

import pytest
import torch

import transformers_ut as ut
from tests import tiny
from transformers_ut.configuration_universal_transformer import FORMAT_VERSION

CHECKPOINTS = Path(__file__).parent / "checkpoints"
MODELS = {
    "blocks": (
        ut.UniversalTransformerForTokenClassification,
        {"num_blocks": 3, "embedding_norm": True, "halting": "confidence", "halting_threshold": 0.6}
        | {"halting_neighbours": 1, "halting_patience": 1},
    ),
    "neighbours": (
        ut.UniversalTransformerForTokenClassification,
        {
            "position_embedding": "neighbours",
            "input_injection": "answer",
            "halting": "stable",
            "halting_threshold": 0.6,
        },
    ),
    "pooler": (ut.UniversalTransformerForSequenceClassification, {"pooling": "first", "pooler_act": "relu"}),
}


def results(model, inputs, wanted=("logits",)):
    output = model(**{name: torch.tensor(value) for name, value in inputs.items()})
    return {name: value for name, value in output.items() if name in wanted or name.endswith("ponder_steps")}


@pytest.mark.parametrize("folder", sorted(CHECKPOINTS.glob("*/*")), ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_saved_checkpoint_gives_its_outputs(folder):
    saved = json.loads((folder / "expected.json").read_text())
    head = getattr(ut, json.loads((folder / "config.json").read_text())["architectures"][0])
    model, report = head.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    tiny.close(results(model, saved["inputs"]), {name: torch.tensor(value) for name, value in saved["outputs"].items()})


@pytest.mark.parametrize("name", ["model", "encoder", "seq2seq", "causal", "sequence", "tokens"])
def test_a_checkpoint_with_the_first_releases_code_opens_and_is_saved_over(name, tmp_path):
    with tarfile.open(CHECKPOINTS / "format-1-with-code.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = next(path.parent for path in tmp_path.rglob("expected.json") if path.parent.name == name)
    saved = json.loads((folder / "expected.json").read_text())
    head = getattr(ut, json.loads((folder / "config.json").read_text())["architectures"][0])
    assert len(list(folder.glob("*.py"))) == 21
    for _ in range(2):
        model, report = head.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        expected = {name: torch.tensor(value) for name, value in saved["outputs"].items()}
        tiny.close(results(model, saved["inputs"], expected), expected)
        model.save_pretrained(folder)


def test_the_current_format_has_its_checkpoints():
    assert {path.name for path in (CHECKPOINTS / f"format-{FORMAT_VERSION}").iterdir()} == set(MODELS)


if __name__ == "__main__":
    for name, (head, settings) in MODELS.items():
        folder, model = CHECKPOINTS / f"format-{FORMAT_VERSION}" / name, tiny.model(head, **settings)
        if not folder.exists():
            model.save_pretrained(folder)
            for code in folder.glob("*.py"):
                code.unlink()
            inputs = {key: value.tolist() for key, value in tiny.inputs((12, 3)).items()}
            outputs = {key: value.tolist() for key, value in results(model, inputs).items()}
            (folder / "expected.json").write_text(json.dumps({"inputs": inputs, "outputs": outputs}) + "\n")
