"""Converted models in the tools that their sources are used with, and their cards."""

import pytest
import torch
import transformers
from datasets import Dataset
from huggingface_hub import ModelCard, upload_folder
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from tests import tiny
from tests.convert.original import Original
from tests.convert.sources import save
from tests.data.conftest import cache  # noqa: F401
from tests.processes import python
from tests.tiny import close
from transformers_ut import training
from transformers_ut.convert import convert

pytestmark = pytest.mark.slow

FOLDED = {"num_prelude_layers": 1, "num_coda_layers": 1, "layers_per_step": 1}
IDS = tiny.inputs((6, 6))["input_ids"]


def converted(folder, architecture, **options):
    original = save(folder / "source", architecture, num_hidden_layers=4, tie_word_embeddings=True)
    convert(folder / "source", folder / "out", **options)
    auto = getattr(transformers, f"AutoModelFor{architecture.partition('For')[2]}")
    return original, auto.from_pretrained(folder / "out")


def train(model, folder):
    settings = {"max_steps": 3, "learning_rate": 0.01, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    rows = [{"input_ids": row, "labels": row} for row in IDS]
    Trainer(model, TrainingArguments(folder / "run", **settings), train_dataset=rows).train()
    return model.eval()(input_ids=IDS).logits


@pytest.mark.parametrize("architecture", ["AlbertForMaskedLM", "LlamaForCausalLM"])
def test_trainer_makes_the_updates_that_it_makes_to_the_original(architecture, tmp_path):
    """So a recipe's learning rate carries over, which it would not to rescaled weights."""
    original, model = converted(tmp_path, architecture)
    before, after = model(IDS).logits, train(model, tmp_path)
    close(after, train(original, tmp_path), 2e-3)
    assert (after - before).abs().max() > 0.3


@pytest.mark.parametrize(
    ("architecture", "task", "options"),
    [("AlbertForMaskedLM", None, {"halting": "confidence"}), ("Qwen2ForCausalLM", "CAUSAL_LM", FOLDED)],
)
def test_lora_trains_and_merges(architecture, task, options, tmp_path):
    _, model = converted(tmp_path, architecture, **options)
    before = model(IDS).logits
    model = get_peft_model(model, LoraConfig(task_type=task, r=2, target_modules="all-linear"))
    after = train(model, tmp_path)
    assert (after - before).abs().max() > 0.01
    close(model.merge_and_unload()(IDS).logits, after)


@pytest.mark.parametrize("options", [{}, FOLDED, FOLDED | {"halting": "act"}])
def test_the_static_cache_gives_the_same_scores(options, tmp_path):
    _, model = converted(tmp_path, "LlamaForCausalLM", **options)
    call = {**tiny.inputs(side="left"), "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    close(model.generate(**call, cache_implementation="static").logits, model.generate(**call).logits)


@pytest.mark.parametrize(
    "columns", [{}, {"target": ["b", "a"]}, {"label": ["x", "y"]}], ids=["causal", "seq2seq", "classifier"]
)
def test_our_command_trains_a_llama_that_has_no_padding_token_and_no_row_for_one(columns, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = None
    save(tmp_path / "source", "LlamaForCausalLM", vocab_size=len(tokenizer), pad_token_id=None)
    tokenizer.add_special_tokens({"bos_token": tokenizer.eos_token})
    tokenizer.save_pretrained(tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "out")
    rows = Dataset.from_dict({"source": ["a b c d", "c"], **columns})
    training.train(rows, tmp_path / "run", validation=rows, start_from=tmp_path / "out", max_steps=1)
    model, tokenizer = training.load_model(tmp_path / "run")
    assert tokenizer.pad_token == tokenizer.eos_token and model.config.vocab_size == len(tokenizer)
    alone, together = (training.evaluate(model, tokenizer, rows, batch_size=size) for size in (1, 2))
    assert alone == {
        name: pytest.approx(value, 1e-4) if type(value) is float else value for name, value in together.items()
    }


def test_our_command_starts_a_classifier_from_alberts_pooler(tmp_path):
    albert = save(tmp_path / "source", "AlbertForPreTraining")
    convert(tmp_path / "source", tmp_path / "out")
    rows = Dataset.from_dict({"source": ["a b c d", "c"], "label": ["x", "y"]})
    training.train(
        rows, tmp_path / "run", validation=rows, start_from=tmp_path / "out", max_steps=1, learning_rate=1e-6
    )
    close(training.load_model(tmp_path / "run")[0].pooler.weight, albert.albert.pooler.weight)


WITHOUT_THE_PACKAGE = """
import re, sys

sys.modules["transformers_ut"] = None
import torch, transformers

ids, logits = torch.load("ids.pt"), {}
for name in ("albert", "llama"):
    exec(re.search("```python(.*?)```", open(f"{name}/README.md").read(), re.S)[1])
    auto = getattr(transformers, "AutoModelFor" + type(model).__name__.partition("For")[2])
    logits[name] = [each(ids).logits for each in (model, auto.from_pretrained(f"me/{name}", trust_remote_code=True))]
    assert tokenizer("a").input_ids == [3, 1]
torch.save(logits, "logits.pt")
"""


def test_pushed_or_as_the_card_says_they_open_without_the_package(hub, tmp_path):
    expected = {}
    for name, architecture in (("albert", "AlbertForMaskedLM"), ("llama", "LlamaForCausalLM")):
        original, model = converted(tmp_path, architecture)
        model.push_to_hub(f"me/{name}")
        convert(tmp_path / "source", tmp_path / name)
        (tmp_path / "out").rename(tmp_path / f"{name}-pushed")
        expected[name] = [original(IDS).logits] * 2
    torch.save(IDS, tmp_path / "ids.pt")
    python("-c", WITHOUT_THE_PACKAGE, cwd=tmp_path)
    close(torch.load(tmp_path / "logits.pt"), expected)


def test_the_card_names_the_source_and_its_licence(hub, tmp_path):
    save(source := tmp_path / "source", "LlamaForCausalLM", num_hidden_layers=4).push_to_hub("them/base")
    (source / "README.md").write_text("---\nlicense: other\nlicense_name: <b>own</b>\n---\n")
    (source / "LICENSE").write_text("The terms.")
    upload_folder(repo_id="them/base", folder_path=source)
    convert("them/base", tmp_path / "out", **FOLDED)
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert (card.data.base_model, card.data.license, card.data.license_name) == ("them/base", "other", "<b>own</b>")
    assert "its licence, `<b>own</b>`" in card.text and "needs fine-tuning" in card.text
    assert "convert them/base --output out --num-prelude-layers 1 --num-coda-layers 1 --layers-per-step 1" in card.text
    assert (tmp_path / "out" / "LICENSE").read_text() == "The terms."

    for _ in range(2):
        AutoModelForCausalLM.from_pretrained(tmp_path / "out").push_to_hub("me/mine")
        assert ModelCard.load("me/mine").text.count("from `them/base`, whose licence is `<b>own</b>`.") == 1
    origin = AutoModelForCausalLM.from_pretrained("me/mine").config.converted_from
    assert origin == {"name": "them/base", "license": "other", "license_name": "<b>own</b>"}


@pytest.mark.parametrize("card", [None, "---\nlicense: [\n---\n"])
def test_a_folder_without_a_licence_gets_none_and_its_path_stays_private(card, tmp_path, caplog):
    source = Original().save(tmp_path / "private-run")
    if card:
        (source / "README.md").write_text(card)
    convert(source, tmp_path / "out")
    made = ModelCard.load(tmp_path / "out" / "README.md")
    assert made.data.license is None and made.data.base_model is None and "`private-run`" in made.text
    assert str(tmp_path) not in made.content + (tmp_path / "out" / "config.json").read_text()
    assert "names a licence" in caplog.text
