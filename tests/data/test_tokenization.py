import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AlbertTokenizer, AutoTokenizer, BertTokenizer, PreTrainedTokenizerFast, T5Tokenizer

from transformers_ut.data import DataError, load_tokenizer, tokenize_pairs, train_tokenizer
from transformers_ut.data.tokenization import grow_vocabulary

KINDS = ["characters", "words", "subwords"]
SOURCES = ["the cat sat , didn't it ?", "a </s> and <pad><unk> <0x41>", " two  spaces\tand\na line ", "the cat"] * 2
TARGETS = ["die Katze", "Grüße 😀", "▁ 3.14", "die Katze"] * 2
DATA = Dataset.from_dict({"source": SOURCES, "target": TARGETS})


@pytest.fixture(scope="module")
def reopened(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in KINDS}
    for kind, folder in folders.items():
        train_tokenizer(DATA, kind).save_pretrained(folder)
    return {kind: AutoTokenizer.from_pretrained(folder) for kind, folder in folders.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_training_texts_come_back_exactly(reopened, kind):
    tokenizer = reopened[kind]
    assert (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id) == (0, 1, 2)
    for text in SOURCES + TARGETS:
        encoded = tokenizer(text)
        assert set(encoded) == {"input_ids", "attention_mask"}
        assert encoded.input_ids[-1] == 1 and min(encoded.input_ids[:-1]) > 2
        assert tokenizer.decode([0, *encoded.input_ids, 0], skip_special_tokens=True) == text


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text() | st.sampled_from(["</s>", "<pad>", "<0x41>", " ", "cat"])).map("".join))
def test_subwords_spell_any_text(reopened, text):
    tokenizer = reopened["subwords"]
    assert tokenizer.decode(tokenizer(text).input_ids, skip_special_tokens=True) == text


def test_what_each_kind_makes_of_a_text(reopened):
    assert reopened["characters"].tokenize("cat Z") == ["c", "a", "t", " ", "<unk>"]
    assert reopened["words"].tokenize("cat the cats") == [" cat", " the", "<unk>"]
    assert reopened["subwords"].tokenize("cat the catZ") == [" cat", " the", " cat", "<0x5A>"]


@pytest.mark.parametrize(("kind", "size"), [("characters", 10), ("words", 10), ("subwords", 275), ("subwords", 310)])
def test_the_vocabulary_has_the_size_asked_for_and_is_the_same_every_time(kind, size):
    first, *others = (train_tokenizer(DATA, kind, size).get_vocab() for _ in range(4))
    assert sorted(first.values()) == list(range(size))
    assert all(other == first for other in others)


def test_truncation_keeps_the_end_token_and_counts_each_row_once(reopened):
    tokenizer = reopened["characters"]
    pairs = Dataset.from_dict({"source": ["cat", "cats", "a", "cats"], "target": ["a", "a", "the", "the"]})
    encoded, truncated = tokenize_pairs(pairs, tokenizer, max_source_length=4, max_target_length=3)
    assert truncated == 3
    cat, th = tokenizer(["cat", "th"]).input_ids
    assert encoded[3] == {"input_ids": cat, "attention_mask": [1, 1, 1, 1], "labels": th}
    assert tokenizer.backend_tokenizer.truncation is None
    assert tokenize_pairs(pairs, tokenizer)[1] == 0


def test_inputs_get_no_labels(reopened):
    encoded, _ = tokenize_pairs(Dataset.from_dict({"source": [""]}), reopened["words"])
    assert encoded.to_list() == [{"input_ids": [1], "attention_mask": [1]}]


def test_a_pretrained_tokenizer_gains_padding_and_an_end_token_that_last(tmp_path):
    backend = Tokenizer(models.WordLevel({"a": 0, "b": 1, "?": 2, "<end>": 3}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", padding_side="left").save_pretrained(tmp_path)
    load_tokenizer(tmp_path).save_pretrained(tmp_path / "model")
    batch = AutoTokenizer.from_pretrained(tmp_path / "model")(["a", "b b <end>"], padding=True)
    assert batch.input_ids == [[0, 3, 4, 4], [1, 1, 3, 3]]


def test_text_never_becomes_t5s_end_token_in_a_label(tmp_path):
    vocab = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -2.0), ("a", -2.0)]
    T5Tokenizer(vocab=vocab, extra_ids=0).save_pretrained(tmp_path)
    encoded, _ = tokenize_pairs(Dataset.from_dict({"source": ["a"], "target": ["a</s>a"]}), load_tokenizer(tmp_path))
    assert [token for token in encoded[0]["labels"] if token != 3] == [4, 2, 4, 1]


def test_refusals_name_the_cause(reopened, tmp_path):
    with pytest.raises(DataError, match="Choose characters, words or subwords"):
        train_tokenizer(DATA, "bytes")
    with pytest.raises(DataError, match="reserves 259 tokens"):
        train_tokenizer(DATA, "subwords", 100)
    with pytest.raises(DataError, match="column named 'source'"):
        train_tokenizer(Dataset.from_dict({"text": ["a"]}))
    with pytest.raises(DataError, match="Set `max_target_length` above 1"):
        tokenize_pairs(DATA, reopened["words"], max_target_length=1)
    with pytest.raises(DataError, match="has no tokenizer files"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"version": "1')
    with pytest.raises(DataError, match="No tokenizer loads from"):
        load_tokenizer(tmp_path)
    T5Tokenizer().save_pretrained(tmp_path)
    with pytest.raises(DataError, match="has no vocabulary"):
        load_tokenizer(tmp_path)


PIECES = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -2.0), ("a", -2.0), ("▁a", -1.0)]
OLD = {
    "characters": lambda: train_tokenizer(DATA, "characters"),
    "words": lambda: train_tokenizer(DATA, "words"),
    "t5": lambda: T5Tokenizer(vocab=list(PIECES), extra_ids=2),
    "albert": lambda: AlbertTokenizer(
        vocab=[("<pad>", 0.0), ("<unk>", 0.0), ("[CLS]", 0.0), ("[SEP]", 0.0), *PIECES[3:]]
    ),
    "bert": lambda: BertTokenizer(
        {token: at for at, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "c"])}
    ),
}


@pytest.mark.parametrize("kind", OLD)
def test_a_grown_vocabulary_spells_new_text_and_keeps_its_ids(kind, tmp_path):
    OLD[kind]().save_pretrained(tmp_path)
    tokenizer, text = load_tokenizer(tmp_path), "a aжa жщ"
    before, rows = tokenizer.get_vocab(), Dataset.from_dict({"source": ["a"], "target": [text]})
    added = grow_vocabulary(tokenizer, rows)
    tokenizer.save_pretrained(tmp_path)
    for grown in (tokenizer, AutoTokenizer.from_pretrained(tmp_path)):
        assert grown.decode(grown(text).input_ids, skip_special_tokens=True) == text
        assert before.items() < grown.get_vocab().items()
        assert sorted(grown.get_vocab().values()) == list(range(len(grown))) == list(range(len(before) + added))
    assert grow_vocabulary(tokenizer, rows) == 0


def test_growth_stops_at_the_size_given_with_the_commonest_words():
    tokenizer = OLD["words"]()
    grow_vocabulary(tokenizer, Dataset.from_dict({"source": ["emu dog dog"]}), len(tokenizer) + 1)
    assert tokenizer.tokenize("emu dog") == ["<unk>", " dog"]


def test_subwords_are_not_learnt_from_the_whole_of_an_endless_word():
    tokenizer = train_tokenizer(Dataset.from_dict({"source": ["ab" * 2000]}))
    assert max(map(len, tokenizer.get_vocab())) <= 33
