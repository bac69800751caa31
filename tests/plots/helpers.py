"""What the tests read back from pictures."""

import json
import re
from xml.etree import ElementTree

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

HOSTILE = [
    "<s>",
    "$x$",
    "$\\frac{$",
    "</script>",
    "<!--<script>",
    "<img/onerror=f()>",
    "&amp;",
    "\"'",
    "{{trace}}",
]


def word_tokenizer(words):
    vocabulary = {word: number for number, word in enumerate(dict.fromkeys(["<pad>", "</s>", "<unk>", *words]))}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")


def saved(picture, path):
    picture.save(path)
    return path.read_text(encoding="utf-8")


def svg_texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def page_data(page):
    return json.loads(re.search(r'<script id="trace".*?>(.*?)</script>', page)[1])


def bars(picture):
    """Each token of a ponder picture with the number above it, which its bar's height must agree with."""
    (axes,) = picture.figure.axes
    texts = [text.get_text() for text in axes.texts if text.get_horizontalalignment() == "center"]
    if len(texts) == 3 * len(axes.patches):
        del texts[2::3]  # a tagger's tags
    steps = [int(number) for number in texts[::2]]
    assert len({round(bar.get_height() / count, 6) for bar, count in zip(axes.patches, steps, strict=True)}) == 1
    return texts[1::2], steps


def heat_maps(picture):
    return [image.get_array() for image in picture.figure.axes[0].images[:-2]]  # The last two are the key.
