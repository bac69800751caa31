"""The page in a real browser. Two pictures share one document, as in a notebook, and a script operates the first."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

from tests import tiny
from tests.plots.helpers import HOSTILE, word_tokenizer
from transformers_ut.plots import plot_thinking
from transformers_ut.plots.style import BLUES

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")

FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --dump-dom"
if hasattr(os, "geteuid") and os.geteuid() == 0:
    FLAGS += " --no-sandbox"  # Chromium does not start as root without it.
VISITOR = """<pre></pre><script>onload = () => {
  const [page, other] = [...document.querySelectorAll("iframe")].map((frame) => frame.contentDocument);
  const all = (selector) => [...page.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((element) => element.textContent);
  const slider = page.querySelector("input"), steps = [];
  for (let step = 1; step <= slider.max; step++) {
    slider.value = step;
    slider.dispatchEvent(new Event("input"));
    const maps = all("canvas").map((canvas) => {
      const { left, top } = canvas.getBoundingClientRect();
      canvas.dispatchEvent(new PointerEvent("pointermove", { clientX: left + 20, clientY: top + 5 }));
      const pixels = [...canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data];
      return { pixels, readout: texts("#readout")[0] };
    });
    const halted = all(".token").map((token) => token.classList.contains("halted"));
    steps.push({ maps, halted, label: texts("label")[0], other: other.querySelector("label").textContent });
  }
  document.querySelector("pre").textContent = JSON.stringify({
    steps, text: texts("#text"), tokens: texts(".token span"), counts: texts(".token small"),
    keys: texts(".keys div"), scripts: page.scripts.length, intruders: all("img, s").length,
  });
};</script>"""


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    """What the browser saw, the model's attention for each kind, and its steps."""
    model, tokenizer, text = tiny.model(layers_per_step=2), word_tokenizer(HOSTILE), " ".join(HOSTILE)
    frame = plot_thinking(model, tokenizer, text, max_new_tokens=3, min_new_tokens=3)._repr_html_()
    folder = tmp_path_factory.mktemp("browser")
    (folder / "notebook.html").write_text(f'<!doctype html><meta charset="utf-8">{frame}{frame}{VISITOR}', "utf-8")
    command = [CHROMIUM, *FLAGS.split(), f"--user-data-dir={folder / 'profile'}", (folder / "notebook.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout

    ids = tokenizer(text, return_tensors="pt").input_ids
    written = model.generate(ids, max_new_tokens=3, min_new_tokens=3)
    with torch.no_grad():
        output = model(ids, decoder_input_ids=written[:, :-1], output_attentions=True)
    kinds = output.encoder_attentions, output.cross_attentions, output.decoder_attentions
    steps = output.encoder_ponder_steps[0].tolist() + output.decoder_ponder_steps[0].tolist()
    return json.loads(html.unescape(re.search(r"<pre>(.*?)</pre>", dom)[1])), kinds, steps


def test_hostile_tokens_stay_text(visit):
    seen, _, _ = visit
    assert seen["text"] == [" ".join(HOSTILE)]
    assert seen["tokens"][: len(HOSTILE)] == seen["keys"][: len(HOSTILE)] == HOSTILE
    assert (seen["scripts"], seen["intruders"]) == (2, 0)


def test_the_control_moves_its_own_picture_through_the_steps(visit):
    seen, _, steps = visit
    assert seen["counts"] == [str(count) for count in steps]
    assert len(seen["steps"]) == max(steps) > min(steps)
    for step, shown in enumerate(seen["steps"], 1):
        assert (shown["label"], shown["other"]) == (f"Step {step} of {max(steps)}", f"Step 1 of {max(steps)}")
        assert shown["halted"] == [count < step for count in steps]


def test_each_step_shows_the_models_weights(visit):
    seen, kinds, _ = visit
    for step, shown in enumerate(seen["steps"]):
        expected = [head.numpy() for kind in kinds for layer in kind[2 * step : 2 * step + 2] for head in layer[0]]
        for drawn, weights in zip(shown["maps"], expected, strict=True):
            colours = BLUES(np.sqrt(np.where(weights.any(1, keepdims=True), weights, np.nan)))
            np.testing.assert_allclose(drawn["pixels"], colours.ravel() * 255, atol=3)
            if weights[0].any():
                assert float(drawn["readout"].split()[-1]) == pytest.approx(weights[0, 1], abs=6e-4)
            else:
                assert "halted after step" in drawn["readout"]
