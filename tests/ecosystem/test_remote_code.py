"""Checkpoints that run on their own code: fine-tuning, PEFT, lm-evaluation-harness and the bundled models."""

import json
import math

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

import transformers_ut as ut
from tests import tiny
from tests.processes import ROOT, python
from transformers_ut.integrations.remote_code import AUTO_MAP, CARD_CODE, CODE_FILES

CARDS = sorted(config.parent for config in (ROOT / "model_cards").glob("*/config.json"))
QUESTIONS = [
    {"text": "a b c", "choices": ["d e", "f"], "label": 0},
    {"text": "g", "choices": ["h", "i j k"], "label": 1},
]
HEADS = {
    "seq2seq": ut.UniversalTransformerForSeq2SeqLM,
    "causal": ut.UniversalTransformerForCausalLM,
    "masked": ut.UniversalTransformerForMaskedLM,
}


def write_tasks(folder):
    folder.mkdir()
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}}}
    generating = {"generation_kwargs": {"until": ["</s>"], "max_gen_toks": 4}}
    for task, metric, settings in [
        ("choose", "acc", {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}),
        ("write", "exact_match", {"output_type": "generate_until", "doc_to_target": "text", **generating}),
    ]:
        scoring = {"metric_list": [{"metric": metric, "aggregation": "mean", "higher_is_better": True}]}
        settings |= {"task": task, "test_split": "test", "doc_to_text": "text", **data, **scoring}
        (folder / f"{task}.yaml").write_text(yaml.safe_dump(settings))


def check_harness(found, models, tokenizer):
    def ids(text):
        return tokenizer(text, return_tensors="pt", add_special_tokens=False).input_ids

    assert "`backend=seq2seq`" in found["refusal"]
    for kind in ("causal", "seq2seq"):
        model = models[kind]
        for question, scores, (text,) in zip(QUESTIONS, found[kind]["choose"], found[kind]["write"], strict=True):
            prompt = tokenizer(question["text"], return_tensors="pt", add_special_tokens=kind == "seq2seq").input_ids
            for choice, (score, _) in zip(map(ids, question["choices"]), scores, strict=True):
                if kind == "causal":
                    logits = model(torch.cat((prompt, choice), 1)).logits[:, prompt.shape[1] - 1 : -1]
                else:
                    logits = model(prompt, labels=choice).logits
                assert score == pytest.approx(logits.log_softmax(-1).gather(2, choice[..., None]).sum().item(), 1e-4)
            written = model.generate(prompt, max_new_tokens=4)[0, prompt.shape[1] if kind == "causal" else 1 :]
            assert text.split()[:3] == tokenizer.decode(written, skip_special_tokens=True).split()[:3]


@pytest.mark.slow
def test_tools_run_on_a_checkpoints_own_code(tmp_path):
    """One process for all, since each would spend most of its time on imports."""
    models = {name: tiny.model(head, tie_word_embeddings=name == "masked") for name, head in HEADS.items()}
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = None
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        (tiny.tokenizer(mask_token="<mask>") if name == "masked" else tokenizer).save_pretrained(tmp_path / name)
    write_tasks(tmp_path / "tasks")
    python(ROOT / "tests/ecosystem/without_package.py", cwd=tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())

    training = report["training"]
    assert training["targets"] == ["q_proj", "v_proj"]
    axes = {name: run["eval_axes"] for name, run in training["runs"].items()}
    assert axes == {"translation": 2, "causal": 3, "masked": 3, "classes": 2}
    assert all(math.isfinite(run["loss"] + run["eval_loss"]) for run in training["runs"].values())
    # The checkpoint's code, too, has Trainer shift the labels that it smooths.
    blocks = torch.tensor(tokenizer("a b c d e f g h h i j k l m n " * 2).input_ids[:24]).view(4, 6)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned-AutoModelForCausalLM")(blocks).logits
    shifted = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), blocks[:, 1:], label_smoothing=0.1)
    assert training["runs"]["causal"]["eval_loss"] == pytest.approx(shifted.item(), 1e-4)
    filler = AutoModelForMaskedLM.from_pretrained(tmp_path / "tuned-AutoModelForMaskedLM")
    assert training["filled"]["token"] == filler(torch.tensor([[3, 24, 5, 1]])).logits[0, 1].argmax()

    check_harness(report["harness"], models, tokenizer)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_a_card_only_imports_the_package(card):
    assert {path.name: path.read_text() for path in card.glob("*.py")} == dict.fromkeys(CODE_FILES, CARD_CODE)
    config = json.loads((card / "config.json").read_text())
    assert config["auto_map"].items() <= AUTO_MAP.items()
    assert any(name.endswith(config["architectures"][0]) for name in config["auto_map"].values())


TOO_OLD = """
import sys, torch, transformers
from transformers import AutoModelForSeq2SeqLM

openers = [lambda: AutoModelForSeq2SeqLM.from_pretrained(".", trust_remote_code=True)]
openers.append(lambda: __import__("transformers_ut"))
for name, version in (("transformers", "5.16.1"), ("transformers", "4.57.6"), ("torch", "2.5.1+cu124")):
    installed, sys.modules[name].__version__ = sys.modules[name].__version__, version
    for opener in openers:
        try:
            opener()
        except ImportError as error:
            print(error)
    sys.modules[name].__version__ = installed
"""


@pytest.mark.slow
def test_a_version_that_is_too_old_is_named_in_one_line(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    needs = ["transformers 5.17 or later, but 5.16.1", "transformers 5.17 or later, but 4.57.6"]
    expected = [
        f"The Universal Transformer needs {need} is installed."
        for need in (*needs, "torch 2.6 or later, but 2.5.1+cu124")
        for _ in range(2)
    ]
    assert python("-c", TOO_OLD, cwd=tmp_path).splitlines() == expected
