import pytest
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.plots.helpers import word_tokenizer
from transformers_ut.data import train_tokenizer
from transformers_ut.plots.labels import token_labels


def labels(tokenizer, text):
    return token_labels(tokenizer, tokenizer(text).input_ids)


@pytest.mark.parametrize(
    ("pieces", "decoder", "expected"),
    [
        (["Ġthe", "Ġcat", "s", "Ċ", "Ġ", "Ã©"], decoders.ByteLevel(), [" the", " cat", "s", "\\n", "␣", "é"]),
        (["ĠÃ", "©", "Ã", "x"], decoders.ByteLevel(), [" é¹", "é²", "\ufffd", "x"]),
        (["▁the", "▁cat", "s", "▁"], decoders.Metaspace(), [" the", " cat", "s", "␣"]),
        (["the", "cat", "##s"], decoders.WordPiece(), [" the", " cat", "s"]),
    ],
)
def test_subword_marks_become_the_text_they_stand_for(pieces, decoder, expected):
    core = Tokenizer(models.WordLevel({piece: number for number, piece in enumerate(pieces)}))
    core.pre_tokenizer, core.decoder = pre_tokenizers.WhitespaceSplit(), decoder
    assert labels(PreTrainedTokenizerFast(tokenizer_object=core), " ".join(pieces)) == expected


def test_trained_tokenizers():
    data = Dataset.from_dict({"source": ["the cat\te\u0301"] * 2})
    assert labels(train_tokenizer(data), "the cat猫") == [" the", " cat", "猫¹", "猫²", "猫³", " </s>"]
    characters = train_tokenizer(data, "characters")
    assert labels(characters, "a \t\u0301?") == ["a", "␣", "\\t", "◌\u0301", " <unk>", " </s>"]


def test_long_tokens_are_cut_and_unknown_ids_are_numbered():
    assert token_labels(word_tokenizer(["x" * 50]), [3, 9]) == [" " + "x" * 19 + "…", " <id 9>"]
