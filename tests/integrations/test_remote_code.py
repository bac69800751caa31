"""Saved and pushed models carry their code."""

import ast
import collections
import inspect
import runpy
import sys

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from tests import tiny, trainers
from tests.processes import ROOT, python
from tests.tiny import close
from transformers_ut import register_halting_rule
from transformers_ut.configuration_universal_transformer import PARTS
from transformers_ut.integrations.remote_code import AUTO_MAP, CODE_FILES, shipped_code

CODE = set(CODE_FILES)

WITHOUT_THE_PACKAGE = """
import sys

sys.modules["transformers_ut"] = None  # Importing it now fails, as where it is not installed.
import torch, transformers
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoTokenizer, pipeline

batch, results = torch.load("batch.pt"), {}
for name in sys.argv[1:]:
    body = AutoModel.from_pretrained(name, trust_remote_code=True)
    model = AutoModelForSeq2SeqLM.from_pretrained(name, trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules.")
    tokenizer = AutoTokenizer.from_pretrained("me/pushed", trust_remote_code=True)
    results[name] = {
        "features": body(batch["input_ids"], batch["attention_mask"]).last_hidden_state,
        "logits": model(**batch).logits,
        "ids": model.generate(batch["input_ids"], attention_mask=batch["attention_mask"], num_beams=2, max_length=6),
    }
    pipe = pipeline("text2text-generation", model=model, tokenizer=tokenizer)
    assert "generated_text" in pipe("a b", max_length=3)[0]
    if name == "me/pushed":
        model.save_pretrained("again")
        model.push_to_hub("me/again")
        for auto in model.config.auto_map.keys() - {"AutoModelForCausalLM"}:
            getattr(transformers, auto).from_pretrained(name, trust_remote_code=True)
torch.save(results, "results.pt")
"""


def results(model, batch):
    return {
        "features": model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state,
        "logits": model(**batch).logits,
        "ids": model.generate(batch["input_ids"], attention_mask=batch["attention_mask"], num_beams=2, max_length=6),
    }


@pytest.mark.slow
def test_a_pushed_model_opens_without_the_package(hub, tmp_path):
    model, batch = tiny.model(), tiny.batch()
    model.push_to_hub("me/pushed")
    tiny.tokenizer().push_to_hub("me/pushed")
    torch.save(batch, tmp_path / "batch.pt")
    trained = trainers.trainer(tiny.model(), tmp_path / "run", save_strategy="steps", save_steps=1)
    trained.train()

    python("-c", WITHOUT_THE_PACKAGE, "me/pushed", "run/checkpoint-1", cwd=tmp_path)
    pulled = torch.load(tmp_path / "results.pt")
    close(pulled["me/pushed"], results(model, batch), 1e-5)
    close(pulled["run/checkpoint-1"], results(trained.model.eval(), batch), 1e-5)

    # What was saved and pushed from there opens in a new process with an empty cache, and here without the flag.
    python("-c", WITHOUT_THE_PACKAGE, "again", "me/again", cwd=tmp_path, HF_HOME=tmp_path / "empty")
    for name, result in torch.load(tmp_path / "results.pt").items():
        close(result, results(model, batch), 1e-5)
        here = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / name if name == "again" else name)
        assert type(here) is type(model)
        close(results(here, batch), result, 1e-5)


FROM_A_CARD = """
import sys
from transformers import AutoModelForSeq2SeqLM

model = AutoModelForSeq2SeqLM.from_pretrained(sys.argv[1], trust_remote_code=True)  # Nothing has imported the package.
assert type(model).__module__.startswith("transformers_ut.")
model.save_pretrained("saved")
model.push_to_hub("me/pushed")
"""


@pytest.mark.slow
def test_a_card_runs_on_the_installed_package_and_saves_the_whole_code(hub, tmp_path):
    card = ROOT / "model_cards/copy"
    python("-c", FROM_A_CARD, card, cwd=tmp_path)
    assert {path.name: path.read_bytes() for path in (tmp_path / "saved").glob("*.py")} == shipped_code()
    assert {name: code for name, code in hub.files("me/pushed").items() if name.endswith(".py")} == shipped_code()
    weights = AutoModelForSeq2SeqLM.from_pretrained(card).state_dict()
    close(AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "saved").state_dict(), weights, 0)


def test_every_push_of_a_trainer_has_the_code(hub, tmp_path):
    pushing = {"push_to_hub": True, "hub_model_id": "me/trained", "hub_always_push": True}
    trainer = trainers.trainer(
        tiny.model(), tmp_path / "run", max_steps=2, save_strategy="steps", save_steps=1, **pushing
    )
    trainer.train()
    trainer.push_to_hub()
    history = {message: files for _, message, files in hub.commits["me/trained"] if "config.json" in files}
    assert {"Training in progress, step 1", "End of training"} <= set(history)
    assert all(set(files) >= CODE for files in history.values())
    close(AutoModelForSeq2SeqLM.from_pretrained("me/trained").state_dict(), trainer.model.state_dict(), 0)


def test_saving_with_a_push_uploads_code_that_was_there_before(hub, tmp_path):
    tiny.model().save_pretrained(tmp_path)
    tiny.model().save_pretrained(tmp_path, push_to_hub=True, repo_id="me/saved")
    assert set(hub.files("me/saved")) >= CODE | {"config.json", "model.safetensors"}


def test_saving_touches_no_file_of_the_user(tmp_path):
    own = {name: f"mine: {name}" for name in ("cache.py", "pipeline.py", "train.py")}
    for name, text in own.items():
        (tmp_path / name).write_text(text)
    tiny.model().save_pretrained(tmp_path / "checkpoint-1")
    tiny.model().save_pretrained(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.glob("*.py*") if path.name not in CODE} == own
    assert {path.name for path in (tmp_path / "checkpoint-1").glob("*.py")} == CODE

    (tmp_path / CODE_FILES[1]).write_text("mine")
    with pytest.warns(UserWarning, match="is not ours and stays as it is"):
        tiny.model().save_pretrained(tmp_path)
    assert (tmp_path / CODE_FILES[1]).read_text() == "mine"


def test_the_shipped_code_needs_only_torch_and_transformers():
    assert {reference.split(".")[0] + ".py" for reference in AUTO_MAP.values()} == CODE == set(shipped_code())
    for code in shipped_code().values():
        tree = ast.parse(code)
        modules = [alias.name for node in tree.body if isinstance(node, ast.Import) for alias in node.names]
        modules += [node.module for node in tree.body if isinstance(node, ast.ImportFrom) and not node.level]
        assert {name.split(".")[0] for name in modules} - sys.stdlib_module_names <= {
            "torch",
            "transformers",
            "huggingface_hub",
        }


def test_no_name_in_the_joined_file_hides_another():
    meanings = collections.defaultdict(set)
    for node in ast.parse(shipped_code()[CODE_FILES[1]]).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                meanings[alias.asname or alias.name].add((getattr(node, "module", None), alias.name))
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            meanings[node.name].add(node.lineno)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for name in (name for name in ast.walk(node) if isinstance(name, ast.Name)):
                if isinstance(name.ctx, ast.Store):
                    meanings[name.id].add(node.lineno)
    assert len(meanings) > 100
    assert [name for name, found in meanings.items() if len(found) > 1] == []


SCRIPT = """
import os
import torch
import transformers_ut as ut
from tests import tiny

os.environ["SOME_TOKEN"] = state = "secret"
LIMITS, KEY, annotations = {"alike": 0.9}, "alike", "secret"
scores = {}
scores[KEY] = print("secret")


def alike(one, other):
    return torch.cosine_similarity(one, other, dim=-1)[:, None] > LIMITS[KEY]


class Settled(ut.HaltingRule):
    def start(self, state):
        return {"previous": state, "unused": state * len(os.sep)}

    def forward(self, step, memory):
        return ut.Verdict(alike(step.state, memory["previous"]), {"previous": step.state})


ut.register_halting_rule("settled", Settled)
model = tiny.model(halting="settled")
"""


@pytest.fixture
def with_own_rule(tmp_path, monkeypatch):
    monkeypatch.setitem(PARTS, "halting", dict(PARTS["halting"]))
    monkeypatch.setenv("SOME_TOKEN", "")
    return from_script(tmp_path / "script.py", SCRIPT)


@pytest.mark.slow
def test_a_users_part_opens_without_the_package_and_travels_on(with_own_rule, hub, tmp_path):
    model, batch = with_own_rule, tiny.batch()
    model.push_to_hub("me/pushed")
    tiny.tokenizer().push_to_hub("me/pushed")
    torch.save(batch, tmp_path / "batch.pt")
    python("-c", WITHOUT_THE_PACKAGE, "me/pushed", "again", cwd=tmp_path)
    for result in torch.load(tmp_path / "results.pt").values():
        close(result, results(model, batch), 1e-5)
    assert len(model(**batch).decoder_ponder_steps.unique()) > 2 and "custom_halting.py" in hub.files("me/again")


def test_a_checkpoint_carries_a_part_but_not_the_script_around_it(with_own_rule, tmp_path):
    with_own_rule.save_pretrained(tmp_path / "saved")
    code = (tmp_path / "saved" / "custom_halting.py").read_text()
    assert "LIMITS = {'alike': 0.9}" in code and "secret" not in code and "tiny" not in code
    inspect.getmodule(inspect.currentframe(), "unknown.py")  # It reads every module's file, as torch.compile does.

    del PARTS["halting"]["settled"]
    plain = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "saved", halting="none")
    assert "settled" not in PARTS["halting"] and plain(**tiny.batch()).decoder_ponder_steps.unique().tolist() == [0, 5]
    plain.save_pretrained(tmp_path / "saved")
    assert {path.name for path in (tmp_path / "saved").glob("*.py")} == CODE


def from_script(path, script):
    path.write_text(script)
    return runpy.run_path(str(path))["model"]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("scores = {}", 'scores = {}; LIMITS["key"] = os.environ["SOME_TOKEN"]', "`LIMITS` is no longer what"),
        ('{"alike": 0.9}', '{"alike": 0.9, "key": os.environ["SOME_TOKEN"]}', "it reads the global `LIMITS`"),
        ('{"alike": 0.9}', "dict(alike=print())", "it reads the global `LIMITS`"),
        ("scores = {}", 'scores = {}\nif True:\n    KEY = "other"', "`KEY` is no longer what"),
        ("model = ", "alike = torch.eq\nalike = eval('torch.ne')\nmodel = ", "`alike` is no longer what"),
        ("model = ", "Settled.limit = 0.5\nmodel = ", "`Settled` is no longer what"),
        ("scores = {}", "scores = {}\nclass Base(ut.HaltingRule): pass", None),
        ('{"alike": 0.9}', '{"alike": torch.pi / 4}', None),
        ("import os\n", "from __future__ import annotations\nimport os.path\nimport os\n", None),
    ],
)
def test_a_part_is_carried_only_as_its_text_says(with_own_rule, tmp_path, old, new, reason):
    with_own_rule.save_pretrained(saved := tmp_path / "saved")
    model = from_script(
        tmp_path / "other.py", SCRIPT.replace(old, new).replace("(ut.HaltingRule):\n", "(Base):\n", "Base" in new)
    )
    if reason:
        with pytest.warns(UserWarning, match=f"cannot carry Settled: {reason}"):
            model.save_pretrained(saved)
        assert {path.name for path in saved.glob("*.py")} == CODE
    else:
        model.save_pretrained(saved)
        del PARTS["halting"]["settled"]
        again = AutoModelForSeq2SeqLM.from_pretrained(saved, trust_remote_code=True)
        close(again(**tiny.batch()).logits, model(**tiny.batch()).logits, 0)
    assert not any(b"secret" in path.read_bytes() for path in saved.iterdir() if path.name not in CODE)


def test_a_checkpoint_leaves_the_parts_of_the_model_above_it_alone(with_own_rule, tmp_path):
    with_own_rule.save_pretrained(tmp_path / "out/checkpoint-1")
    code = (tmp_path / "out/custom_halting.py").read_text()  # for a push in mid-training
    with_own_rule.save_pretrained(tmp_path / "out")
    tiny.model().save_pretrained(tmp_path / "out/checkpoint-2")
    with pytest.warns(UserWarning, match="holds a model with other parts"):
        from_script(tmp_path / "other.py", SCRIPT.replace("0.9", "0.5")).save_pretrained(tmp_path / "out/checkpoint-3")
    assert (tmp_path / "out/custom_halting.py").read_text() == code


def test_a_model_saves_its_own_part_after_another_has_taken_the_name(with_own_rule, tmp_path):
    for limit in ("0.9", "0.5"):
        from_script(tmp_path / f"{limit}.py", SCRIPT.replace("0.9", limit)).save_pretrained(tmp_path / limit)
    del PARTS["halting"]["settled"]
    first, _ = (
        AutoModelForSeq2SeqLM.from_pretrained(tmp_path / name, trust_remote_code=True) for name in ("0.9", "0.5")
    )
    first.save_pretrained(tmp_path / "again")
    assert "{'alike': 0.9}" in (tmp_path / "again" / "custom_halting.py").read_text()


def test_saving_says_when_it_cannot_find_a_parts_source(monkeypatch, tmp_path):
    monkeypatch.setitem(PARTS, "halting", dict(PARTS["halting"]))
    register_halting_rule("typed", type("Typed", (PARTS["halting"]["none"],), {}))
    with pytest.warns(UserWarning, match="cannot carry Typed: its source cannot be found"):
        tiny.model(halting="typed").save_pretrained(tmp_path)
