"""The manual's examples run, and its tables and links are true."""

import ast
import re
import shlex
import shutil
from dataclasses import fields
from functools import partial
from pathlib import Path

import pytest
from transformers import PreTrainedConfig

from tests import tiny
from tests.processes import ROOT
from transformers_ut import UniversalTransformerConfig, training
from transformers_ut.cli.parser import parse
from transformers_ut.configuration_universal_transformer import PARTS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
CARDS = sorted(ROOT.glob("model_cards/*/README.md"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_examples_run(page, hub, tmp_path, monkeypatch):
    if page.name == "serving.md":
        pytest.importorskip("transformers", minversion="5.19")
    for field, parts in PARTS.items():
        monkeypatch.setitem(PARTS, field, dict(parts))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "model_cards", "model_cards")
    for part in (tiny.model(), tiny.tokenizer()):
        part.push_to_hub("me/my-model")
        part.save_pretrained("runs/quickstart")
        part.save_pretrained("runs/dates")
    for name in ("dates.csv", "test.csv"):
        Path(name).write_text("source,target\n" + "".join(f"{day} May 2020,2020-05-{day}\n" for day in range(10, 20)))
    monkeypatch.setattr(training, "train", partial(training.train, max_steps=1, hidden_size=16))
    names = {"model": tiny.model(), "tokenizer": tiny.tokenizer()}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.S):
        exec(compile(example, page, "exec"), names)


def test_the_commands_parse(tmp_path, monkeypatch):
    monkeypatch.setitem(PARTS, "halting", dict(PARTS["halting"]))
    monkeypatch.chdir(tmp_path)
    Path("settled.py").write_text(re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)[0])
    manual = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    lines = re.findall(r"^transformers-ut (.+)", manual, re.M)
    assert len([parse(shlex.split(line, comments=True)) for line in lines]) > 10


def test_the_reference_has_every_config_field_with_its_default():
    tables = (ROOT / "docs/reference.md").read_text().partition("## Arguments")[0]
    rows = re.findall(r"^\| `([a-z_]+)` \| `([^`]+)` \|", tables, re.M)
    ours = {field.name for field in fields(UniversalTransformerConfig)} - {f.name for f in fields(PreTrainedConfig)}
    defaults = {name: getattr(UniversalTransformerConfig(), name) for name in ours | {"is_encoder_decoder"}}
    assert {name: ast.literal_eval(value) for name, value in rows} == defaults


@pytest.mark.parametrize("page", PAGES + CARDS, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for link in re.findall(r'(?:\]\(|src=")(?!https:)([^)"]+)', page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]  # as on GitHub


def test_the_readme_is_short_and_links_every_page():
    readme = (ROOT / "README.md").read_text()
    assert len(readme.split()) <= 900
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
