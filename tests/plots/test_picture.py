import html
import re

import matplotlib
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from PIL import Image

from tests import tiny
from tests.plots.helpers import HOSTILE, page_data, saved, svg_texts, word_tokenizer
from transformers_ut import UniversalTransformerEncoderModel
from transformers_ut.plots import plot_learning_curves, plot_thinking
from transformers_ut.plots.labels import readable

MODEL = tiny.model(UniversalTransformerEncoderModel, num_encoder_steps=2)
LOG = [{"step": 1, "loss": 2.0}, {"step": 2, "loss": 0.01}]


def thinking(words=HOSTILE, **options):
    return plot_thinking(MODEL, word_tokenizer(words), " ".join(words), **options)


@pytest.mark.parametrize("kind", ["ponder", "attention"])
def test_each_format_is_written_with_markup_as_text(kind, tmp_path):
    picture = thinking(kind=kind)
    picture.save(str(tmp_path / "new" / "picture.PNG"))
    assert Image.open(tmp_path / "new" / "picture.PNG").format == "PNG"
    assert set(HOSTILE) <= set(svg_texts(saved(picture, tmp_path / "picture.svg")))
    page = saved(picture, tmp_path / "picture.html")
    assert [token.strip() for token in page_data(page)["attentions"][0]["keys"]] == HOSTILE
    assert "://" not in page


WORDS = st.lists(st.sampled_from(HOSTILE) | st.characters(codec="utf-8", exclude_characters=" "), min_size=1).map(
    "".join
)


@pytest.mark.slow
@seed(0)
@settings(max_examples=25, deadline=None, database=None)
@given(st.lists(WORDS, min_size=1, max_size=4))
def test_any_text_stays_text(tmp_path_factory, words):
    folder, picture = tmp_path_factory.getbasetemp(), thinking(words)
    labels = [readable(word) for word in words]
    assert svg_texts(saved(picture, folder / "hostile.svg"))[3::2] == labels
    page = saved(picture, folder / "hostile.html")
    assert page.count("<script") == page.count("</script") == 2
    assert "<!--" not in page
    assert page_data(page)["text"] == " ".join(words)


@pytest.mark.slow
def test_the_callers_matplotlib_settings_neither_count_nor_change(tmp_path):
    def pictures():
        return [saved(picture, tmp_path / "a.svg") for picture in (thinking(), plot_learning_curves(LOG))]

    usual = pictures()
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "savefig.bbox": "tight"}):
        before = matplotlib.rcParams.copy()
        assert pictures() == usual
        assert dict.__eq__(matplotlib.rcParams, before)  # Plain `==` would make matplotlib choose a backend.


def test_a_notebook_gets_the_page_in_a_frame_or_else_the_figure(tmp_path):
    picture = thinking()
    frame = re.fullmatch(r'<iframe [^<>]* srcdoc="([^"<>]*)"></iframe>', picture._repr_html_())
    assert html.unescape(frame[1]) == saved(picture, tmp_path / "page.html")
    assert picture._repr_png_().startswith(b"\x89PNG")
    assert thinking(kind="ponder")._repr_html_().startswith("<img ")


@pytest.mark.parametrize(("name", "cause"), [("a.jpg", "End its name"), ("a", "End its name"), ("f/a.svg", "write")])
def test_a_bad_path_is_refused(name, cause, tmp_path):
    (tmp_path / "f").touch()
    with pytest.raises(ValueError, match=cause):
        thinking().save(tmp_path / name)
