"""`train` starts from a model of the BERT family without `convert`."""

import json

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import TrainerCallback

from tests.convert.sources import save
from transformers_ut.cli import main
from transformers_ut.convert import ENCODER_TYPES, convert
from transformers_ut.inference.loading import head_in
from transformers_ut.training import train

ROWS = Dataset.from_dict({"source": ["a b", "c d e", "f", "g h"], "label": ["yes", "no", "yes", "no"]})
SHORT = {"validation": ROWS, "max_steps": 4, "save_steps": 2, "eval_steps": 2, "disable_tqdm": True}


class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 3:
            raise SystemExit


class Steps(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, args, state, control, **kwargs):
        self.seen.append(state.global_step)


@pytest.mark.parametrize("architecture", ["AlbertForMaskedLM", "RobertaModel"])
def test_a_stopped_run_ends_as_one_from_the_conversion_does(architecture, tmp_path):
    save(source := tmp_path / "source", architecture)
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    convert(source, tmp_path / "converted")
    train(ROWS, tmp_path / "wanted", start_from=tmp_path / "converted", halting="confidence", **SHORT)
    with pytest.raises(SystemExit):
        train(ROWS, tmp_path / "out", start_from=source, halting="confidence", callbacks=[Kill()], **SHORT)
    train(ROWS, tmp_path / "out", start_from=source, halting="confidence", callbacks=[steps := Steps()], **SHORT)

    assert steps.seen == [3, 4]
    found, wanted = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "wanted"))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert "Its weights come from `source`, whose licence is `mit`." in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    ("settings", "title"),
    [
        ({"num_labels": 1}, "regression model"),
        ({"problem_type": "multi_label_classification"}, "multi-label classifier"),
    ],
)
def test_the_kind_of_classifier_is_known_before_converting(settings, title, tmp_path):
    save(tmp_path, "XLMRobertaForSequenceClassification", **settings)
    assert head_in(tmp_path, ENCODER_TYPES).title == title


def command(folder, rows, *flags):
    (data := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["train", "--from", folder / "source", "--train", data, "--output", folder / "out", "--max-steps", 1]
    return main(list(map(str, [*words, *flags])))


@pytest.mark.parametrize(
    ("family", "head", "rows"),
    [
        ("DistilBert", "ForSequenceClassification", [{"text": text, "label": "O"} for text in "abc"]),
        ("Bert", "ForTokenClassification", [{"tokens": [word], "tags": ["O"]} for word in "abc"]),
    ],
)
def test_the_command_keeps_the_sources_head_and_labels(family, head, rows, tmp_path):
    source = save(tmp_path / "source", family + head, id2label={0: "X", 1: "Y", 2: "O"})
    rows = [*rows, {"text": "d", "label": "X"} if "text" in rows[0] else {"tokens": ["d"], "tags": ["X"]}]
    assert command(tmp_path, rows) == 0
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["architectures"] == [f"UniversalTransformer{head}"]
    assert list(config["id2label"].values()) == ["X", "Y", "O"]
    kept = load_file(tmp_path / "out/model.safetensors")["classifier.weight"]
    torch.testing.assert_close(kept, source.classifier.weight, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "flags", "message"),
    [
        (
            "LlamaForCausalLM",
            [],
            "is not a Universal Transformer: its model type is 'llama'. Run 'transformers-ut convert'",
        ),
        ("LlamaForCausalLM", ["--head", "classifier"], "is not a Universal Transformer"),
        ("BertForMaskedLM", [], "has no head that gives texts, labels or tags"),
        ("BertModel", ["--head", "classifier", "--hidden-size", 32], "do not fit its config"),
    ],
)
def test_a_mistake_names_the_source(architecture, flags, message, tmp_path, capsys):
    save(tmp_path / "source", architecture)
    assert command(tmp_path, ROWS, *flags) != 0
    assert f"{tmp_path / 'source'} {message}" in capsys.readouterr().err.splitlines()[-1]
