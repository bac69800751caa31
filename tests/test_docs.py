"""The manual's examples run, and its tables and links are true."""

import ast
import re
import shutil
from dataclasses import fields

import pytest
from transformers import PreTrainedConfig

from tests import tiny
from tests.processes import ROOT
from transformers_ut import UniversalTransformerConfig

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("model", "reference", "training", "hub", "pipelines", "speed"))],
)
def test_the_examples_run(page, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "model_cards", "model_cards")
    for part in (tiny.model(), tiny.tokenizer()):
        part.push_to_hub("me/my-model")
        part.save_pretrained("runs/quickstart")
    examples, names = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S), {}
    assert examples
    for example in examples:
        exec(compile(example, page, "exec"), names)


def test_the_reference_has_every_config_field_with_its_default():
    rows = re.findall(r"^\| `([a-z_]+)` \| `([^`]+)` \|", (ROOT / "docs/reference.md").read_text(), re.M)
    ours = {field.name for field in fields(UniversalTransformerConfig)} - {f.name for f in fields(PreTrainedConfig)}
    defaults = {name: getattr(UniversalTransformerConfig(), name) for name in ours | {"is_encoder_decoder"}}
    assert {name: ast.literal_eval(value) for name, value in rows} == defaults


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r'(?:\]\(|src=")(?!https:)([^)"]+)', page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]  # as on GitHub
