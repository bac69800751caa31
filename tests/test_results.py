"""The published tables follow from the results, and each published model earns the figures on its card."""

import json
import re
import runpy

import pytest
import transformers
from huggingface_hub import ModelCard

from tests.processes import ROOT
from transformers_ut.shipping import AUTO_CLASSES
from transformers_ut.tasks.presets import TASKS

CARDS = sorted((ROOT / "model_cards").iterdir())


def test_the_tables_are_made_from_the_results():
    assert runpy.run_path(ROOT / "scripts" / "collect_results.py")["page"]() == (ROOT / "docs/results.md").read_text()


def test_the_weights_are_small():
    sizes = [(card / "model.safetensors").stat().st_size for card in CARDS]
    assert max(sizes) < 10e6 and sum(sizes) < 30e6


@pytest.mark.parametrize("folder", CARDS, ids=lambda folder: folder.name)
def test_a_card_is_true(folder, monkeypatch):
    result, card = json.loads((folder / "result.json").read_text()), ModelCard.load(folder / "README.md")
    assert result in [json.loads(path.read_text()) for path in (ROOT / "results" / result["task"]).iterdir()]
    monkeypatch.chdir(ROOT)
    exec(re.search(r"```python\n(.*?)```", card.text, re.S)[1], {})

    task = TASKS[result["task"]](result["part"], None, **result["options"])
    task.load(1, 0)
    auto = next(auto for auto, name in AUTO_CLASSES.items() if name == task.head.__name__)
    task.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    scores = task.test(getattr(transformers, auto).from_pretrained(folder))
    assert card.data.eval_results
    for claim in card.data.eval_results:  # Another CPU may round a close choice the other way.
        assert scores[claim.metric_type] == pytest.approx(claim.metric_value, abs=0.01)
