"""Converted looped models in the tools that people use them with."""

import json

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from tests import tiny
from tests.convert.looped import FAMILIES, first_state, save_looped
from tests.data.conftest import cache  # noqa: F401
from tests.processes import python
from tests.tiny import close
from transformers_ut import training
from transformers_ut.convert import convert

pytestmark = pytest.mark.slow
every_family = pytest.mark.parametrize("family", FAMILIES)

IDS = tiny.inputs((6, 6))["input_ids"]
QUIET = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
ONE_PLAIN_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, **QUIET}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("looped")
    for family in FAMILIES:
        save_looped(folder / f"{family}-source", family)
        convert(folder / f"{family}-source", folder / family)
    return folder


def sft(model, folder, lora=None, **settings):
    rows = Dataset.from_dict({"input_ids": IDS.tolist()})
    return SFTTrainer(
        model,
        SFTConfig(str(folder), **settings),
        train_dataset=rows,
        processing_class=tiny.tokenizer(),
        peft_config=lora,
    )


def loss_of(output, trainer):
    """Ouro's is the loss that its gate expects, less a share of the gate's entropy. TRL scores the last loop."""
    losses = torch.stack([F.cross_entropy(x[:, :-1].mT, IDS[:, 1:], reduction="none") for x in output.step_logits])
    if not output.gates or trainer == "SFTTrainer":
        return losses[-1].mean()
    first, second, _ = output.gates
    exits = torch.stack((first, (1 - first) * second, (1 - first) * (1 - second)))
    return (exits[..., :-1] * losses).sum(0).mean() + 0.05 * (exits * exits.log())[..., :-1].sum(0).mean()


@every_family
@pytest.mark.parametrize("trainer", ["Trainer", "SFTTrainer"])
def test_an_update_is_that_of_the_plain_reference(family, trainer, models, tmp_path):
    authors = save_looped(tmp_path, family)
    for tensor in authors.tensors.values():
        tensor.requires_grad_()
    if authors.settings.get("tie_embeddings"):
        authors.tensors["lm_head.weight"] = authors.tensors["transformer.wte.weight"]
    loss_of(authors(IDS, zeros := torch.zeros(2, 6, 16)), trainer).backward()
    authors.tensors = {name: x if x.grad is None else x - 0.1 * x.grad for name, x in authors.tensors.items()}

    without_chance = (
        {"state_init": "zeros", "depth_distribution": "uniform", "backprop_steps": None} if authors.raven else {}
    )
    model = AutoModelForCausalLM.from_pretrained(models / family, **without_chance)
    before, rows = model(IDS).logits, [{"input_ids": row, "labels": row} for row in IDS]
    if trainer == "Trainer":
        Trainer(model, TrainingArguments(tmp_path, **ONE_PLAIN_STEP), train_dataset=rows).train()
    else:
        model.model.decoder.recurrence.halting.requires_grad_(False)  # which TRL cannot train
        sft(model, tmp_path, **ONE_PLAIN_STEP).train()
    close(after := model.eval()(IDS).logits, authors(IDS, zeros).logits, 1e-3)
    assert (after - before).abs().max() > 0.1


@every_family
def test_lora_learns_under_the_models_own_recipe_and_reloads(family, models, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(models / family)
    call = {"input_ids": IDS, "labels": IDS, **first_state(model, 2, 6)}
    before, gate = model(**call), ["halting.unit"] if family == "ouro" else None  # which TRL cannot train
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", exclude_modules=gate)
    trainer = sft(model, tmp_path, lora, max_steps=6, learning_rate=0.01, **QUIET)
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    after = trainer.model.eval()(**call)
    assert after.loss < 0.9 * before.loss
    again = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(models / family), tmp_path / "adapter")
    close(again.merge_and_unload()(**call).logits, after.logits, 1e-3)


@pytest.mark.parametrize(
    ("family", "options"), [*((name, {}) for name in FAMILIES), ("ouro", {"halting_threshold": 0.5})]
)
def test_the_static_cache_gives_the_same_scores(family, options, models):
    model = AutoModelForCausalLM.from_pretrained(models / family)
    call = {**tiny.inputs(side="left"), **first_state(model, 3, 11), **options}
    call |= {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    close(model.generate(**call, cache_implementation="static").logits, model.generate(**call, use_cache=False).logits)


@pytest.mark.parametrize("halting", ["converged", "kl"])
def test_huginn_stops_early_without_training(halting, models):
    settings = {"halting": halting, "halting_threshold": 0.7, "num_decoder_steps": 12, "state_init": "zeros"}
    model = AutoModelForCausalLM.from_pretrained(models / "huginn", **settings)
    assert 2 <= model(IDS).ponder_steps.float().mean() < 12
    call = {**tiny.inputs(side="left"), "min_new_tokens": 3, "max_new_tokens": 3}
    assert torch.equal(model.generate(**call), model.generate(**call, use_cache=False))


@pytest.mark.parametrize("family", ["ouro", "recurrent-olmo"])
def test_our_command_fine_tunes_them_in_float32_with_their_recipe(family, tmp_path):
    save_looped(tmp_path / "source", family, torch.bfloat16)
    convert(tmp_path / "source", tmp_path / "out")
    rows = Dataset.from_dict({"source": ["a b c d", "c"]})
    settings = {"validation": rows, "start_from": tmp_path / "out", "max_steps": 8, "learning_rate": 0.01}
    training.train(rows, tmp_path / "run", **settings)
    before, after = (training.load_model(tmp_path / name) for name in ("out", "run"))
    assert training.evaluate(*after, rows)["perplexity"] < training.evaluate(*before, rows)["perplexity"] / 2
    fields = ("halting", "halting_threshold", "ponder_weight", "state_init", "depth_distribution", "backprop_steps")
    assert all(getattr(after[0].config, name) == getattr(before[0].config, name) for name in fields)
    assert after[0].dtype == torch.float32


HARNESS = """
import json, sys

sys.modules["transformers_ut"] = None
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

found = {}
for family in sys.argv[1:]:
    start = {} if family in ("ouro", "nanbeige") else {"state_init": "zeros"}
    model = HFLM(family, trust_remote_code=True, device="cpu", batch_size=2, add_bos_token=False, **start)
    scores = model.loglikelihood([Instance("loglikelihood", {}, (text, " d e"), 0) for text in ("a b c", "f")])
    until = {"until": ["</s>"], "max_gen_toks": 3}
    texts = model.generate_until([Instance("generate_until", {}, (text, until), 0) for text in ("a b c", "f")])
    found[family] = [[score for score, _ in scores], texts, model.max_length]
json.dump(found, open("found.json", "w"))
"""


def test_without_the_package_the_harness_scores_them_as_the_reference_does(models, tmp_path):
    python("-c", HARNESS, *FAMILIES, cwd=models, HF_MODULES_CACHE=tmp_path / "modules")
    for family, (scores, texts, length) in json.loads((models / "found.json").read_text()).items():
        authors = save_looped(tmp_path / family, family)

        def logits(ids, authors=authors):
            return authors(torch.tensor([ids]), torch.zeros(1, len(ids), 16)).logits[0].log_softmax(-1)

        for prompt, score, text in zip(([3, 4, 5], [8]), scores, texts, strict=True):
            assert score == pytest.approx(logits([*prompt, 6])[[-2, -1], [6, 7]].sum().item(), abs=1e-4)
            new = []
            while len(new) < 3 and 1 not in new:
                new.append(logits(prompt + new)[-1].argmax().item())
            assert text.strip() == tiny.tokenizer().decode(new, skip_special_tokens=True)
        assert length == (32 if family == "huginn" else 64)
