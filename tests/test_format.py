"""Checkpoints of each format version open whole and give the outputs they gave when they were saved.

Never rewrite a folder under `checkpoints`. For a new version, add one with `python -m tests.test_format`.
"""

import json
from pathlib import Path

import pytest
import torch

import transformers_ut as ut
from tests import tiny
from transformers_ut.configuration_universal_transformer import FORMAT_VERSION

CHECKPOINTS = Path(__file__).parent / "checkpoints"
MODELS = {
    "seq2seq": (ut.UniversalTransformerForSeq2SeqLM, {}),
    "seq2seq-options": (
        ut.UniversalTransformerForSeq2SeqLM,
        {
            "transition": "sepconv",
            "norm_position": "post",
            "position_embedding": "relative",
            "step_embedding": "learned",
            "layers_per_step": 2,
            "tie_word_embeddings": False,
        },
    ),
    "seq2seq-gated": (
        ut.UniversalTransformerForSeq2SeqLM,
        {"transition": "gated", "norm_type": "rms", "use_bias": False, "head_size": 4, "halting": "basic"},
    ),
    "seq2seq-restart": (ut.UniversalTransformerForSeq2SeqLM, {"position_restart_token_id": 21}),
    "causal": (ut.UniversalTransformerForCausalLM, {"position_embedding": "rotary", "step_embedding": "none"}),
    "sequence": (ut.UniversalTransformerForSequenceClassification, {"halting": "none"}),
    "tokens": (ut.UniversalTransformerForTokenClassification, {"halting": "input_length", "self_attention": False}),
}


def results(model, inputs):
    output = model(**{name: torch.tensor(value) for name, value in inputs.items()})
    return {name: value for name, value in output.items() if name == "logits" or name.endswith("ponder_steps")}


@pytest.mark.parametrize("folder", sorted(CHECKPOINTS.glob("*/*")), ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_saved_checkpoint_gives_its_outputs(folder):
    saved = json.loads((folder / "expected.json").read_text())
    head = getattr(ut, json.loads((folder / "config.json").read_text())["architectures"][0])
    model, report = head.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    tiny.close(results(model, saved["inputs"]), {name: torch.tensor(value) for name, value in saved["outputs"].items()})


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
