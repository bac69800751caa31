"""Reading and tokenizing for the classifier, the tagger and the causal model."""

import json
import tarfile
from pathlib import Path

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, BertTokenizer

from transformers_ut.data import (
    DataError,
    causal_tokenizer,
    check_lengths,
    label_names,
    read_inputs,
    read_labelled,
    read_tagged,
    read_texts,
    tokenize_labelled,
    tokenize_pairs,
    tokenize_tagged,
    tokenize_texts,
    train_tokenizer,
)

CONLL = Path(__file__).parents[3] / "shared" / "data" / "conll2003.tar.xz"
KINDS = ["characters", "words", "subwords"]

LABELLED = {"source": ["a fine film", "dull, long", "great fun"], "label": ["pos", "neg", "pos"]}
ROWS = list(zip(*LABELLED.values(), strict=True))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,Label,Text\n" + "".join(f'1,{label},"{text}"\n' for text, label in ROWS)),
        ("a.csv", "review;sentiment\n" + "".join(f"{text};{label}\n" for text, label in ROWS)),
        ("a.tsv", "".join(f"{text}\t{label}\n" for text, label in ROWS)),
        ("a.tsv", "".join(f"{label}\t{text}\n" for text, label in ROWS)),
        ("a.jsonl", "".join(json.dumps({"mood": label, "said": text}) + "\n" for text, label in ROWS)),
    ],
)
def test_labelled_texts(save, name, content):
    assert read_labelled(save(content, name))[0].to_dict() == LABELLED
    assert read_inputs(save(content, name), like="labelled")[0].to_dict() == {"source": LABELLED["source"]}


def test_two_texts_to_a_label(save):
    path = save("premise,hypothesis,label\nIt rains.,It is wet.,yes\n")
    row = {"source": "It rains. | It is wet.", "pair": ["It rains.", "It is wet."]}
    assert read_labelled(path)[0].to_list() == [row | {"label": "yes"}]
    assert read_inputs(path, like="labelled")[0].to_list() == [row]


def test_class_numbers_get_their_names_and_withheld_ones_are_skipped(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["neg", "pos"]))
    datasets.Dataset.from_dict({"text": list("abc"), "label": [1, -1, 0]}, features).to_parquet(tmp_path / "a.parquet")
    dataset, report = read_labelled(tmp_path / "a.parquet")
    assert dataset.to_dict() == {"source": ["a", "c"], "label": ["pos", "neg"]}
    assert report.skipped == {"no label": 1}


def test_label_ids():
    dataset = datasets.Dataset.from_dict({"source": ["ab", "b", "a"], "label": ["10", "2", "-1"]})
    tokenizer, names = train_tokenizer(dataset, "characters"), label_names(dataset)
    assert names == ["-1", "2", "10"] and "1" not in tokenizer.get_vocab()
    encoded, cut = tokenize_labelled(dataset.select([2, 0]), tokenizer, names, max_length=2)
    assert (encoded.to_dict()["labels"], cut) == ([0, 2], 1)
    with pytest.raises(DataError, match="label '10' is not one of the model's: '-1', '2'"):
        tokenize_labelled(dataset, tokenizer, names[:2])
    with pytest.raises(DataError, match="Every label is '10'"):
        label_names(dataset.select([0]))


TAGGED = {
    "words": [["Ann", "Lee", "Bo", '"'], ["#", "Oslo"]],
    "tags": [["B-PER", "I-PER", "B-PER", "O"], ["O", "B-LOC"]],
}
IOB1 = '-DOCSTART- -X- O\n\nAnn N I-PER\nLee N I-PER\nBo N B-PER\n" Q O\n\n\n# # O\nOslo N I-LOC\n'
RECORDS = [{"tokens": words, "ner_tags": tags} for words, tags in zip(*TAGGED.values(), strict=True)]
SAME_SENTENCES = {
    "iob1.txt": IOB1,
    "tabs.tsv": IOB1.replace(" ", "\t").replace("\n", "\r\n"),
    "numbered.conll": '# sent_id = 1\n1 Ann B-PER\n2 Lee I-PER\n3 Bo B-PER\n4 " O\n \n1 # O\n2 Oslo B-LOC',
    "sheet.csv": 'Word,Tag\nAnn,B-PER\nLee,I-PER\nBo,B-PER\n"""",O\n,\n#,O\nOslo,B-LOC\n',
    "tags-first.txt": 'B-PER\tAnn\nI-PER\tLee\nB-PER\tBo\nO\t"\n\nO\t#\nB-LOC\tOslo\n',
    "ids.tsv": 'sentence_id\twords\tlabels\n0\tAnn\tB-PER\n0\tLee\tI-PER\n0\tBo\tB-PER\n0\t"\tO\n'
    "1\t#\tO\n1\tOslo\tB-LOC",
    "first-ids.csv": 'Sentence #,Word,Tag\nS1,Ann,B-PER\n,Lee,I-PER\n,Bo,B-PER\n,"""",O\nS2,#,O\n,Oslo,B-LOC\n',
    "sentences.tsv": 'tokens\ttags\nAnn Lee Bo "\tB-PER I-PER B-PER O\n# Oslo\tO B-LOC\n',
    "records.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "records.json": json.dumps(RECORDS),
}


@pytest.mark.parametrize("name", SAME_SENTENCES)
def test_tagged_sentences(save, name):
    path = save(SAME_SENTENCES[name], name)
    assert read_tagged(path)[0].to_dict() == TAGGED
    assert read_inputs(path, like="tagged")[0].to_dict() == {"words": TAGGED["words"]}


def test_what_conll_leaves_out_or_changes_is_reported(save):
    report = str(read_tagged(save(IOB1, "a.txt"))[1])
    assert "start of a document (first at line 1)" in report and "Left out column 2" in report and "IOB2" in report
    assert read_tagged(save(IOB1, "a.txt"), target_column=2)[0][1]["tags"] == ["#", "N"]


def test_conllu(save):
    rows = [("1-2", "im", "_", "_"), ("1", "in", "in", "ADP"), ("2", "dem", "der", "DET")]
    path = save("# text = im\n" + "".join("\t".join(row) + "\t_" * 6 + "\n" for row in rows), "a.conllu")
    assert read_tagged(path)[0].to_list() == [{"words": ["in", "dem"], "tags": ["ADP", "DET"]}]
    assert read_tagged(path, target_column="lemma")[0][0]["tags"] == ["in", "der"]


def test_tags_of_a_data_set_get_their_names(tmp_path):
    tags = datasets.List(datasets.ClassLabel(names=["O", "B-LOC"]))
    features = datasets.Features(tokens=datasets.List(datasets.Value("string")), pos_tags=tags, ner_tags=tags)
    rows = {"tokens": [["to", "Oslo"]], "pos_tags": [[0, 0]], "ner_tags": [[0, 1]]}
    datasets.Dataset.from_dict(rows, features).save_to_disk(tmp_path)
    dataset, report = read_tagged(tmp_path)
    assert dataset.to_list() == [{"words": ["to", "Oslo"], "tags": ["O", "B-LOC"]}]
    assert "Left out column 'pos_tags'" in str(report)


def test_plain_sentences_for_a_tagger(save):
    dataset, _ = read_inputs(save("Ann left Oslo\n\nBo came\n", "a.txt"), like="tagged")
    assert dataset.to_dict() == {"words": [["Ann", "left", "Oslo"], [], ["Bo", "came"]]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "a O\nb O\nNew York B-LOC\n", "line 3: 3 cells where most lines have 2"),
        ("a.txt", "a O\nb\nc O\n", "line 2: 1 cell where"),
        ("a.txt", "a\nb\n", "has no tags"),
        ("a.txt", "a" * 999 + " O\n", "past the limit"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "2 words but 1 tag"),
        ("a.csv", """tokens,tags\n"['a', 'b']","['O', 'O']"\n""", "line 2: the words are a list printed as text"),
        ("a.csv", "tokens,tags\n['a' 'b'],[0 0]\n", "a list printed as text"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_of_tagged_files(save, name, content, message):
    with pytest.raises(DataError, match=message):
        read_tagged(save(content * (1001 if "limit" in message else 1), name))


@pytest.fixture(scope="module")
def tokenizers():
    trained = {kind: train_tokenizer(datasets.Dataset.from_dict(TAGGED).repeat(2), kind) for kind in KINDS}
    vocab = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ann", "os", "##lo", "?"]
    return trained | {"bert": BertTokenizer(vocab={token: index for index, token in enumerate(vocab)})}


@pytest.mark.parametrize(
    ("kind", "labels"),
    [
        ("characters", [1, -100, -100, -100, -100, 0, -100, 1, -100, -100, -100]),
        ("words", [1, 0, 1, -100]),
        ("bert", [-100, 1, -100, 0, 1, -100]),
    ],
)
def test_a_tag_goes_to_the_first_token_of_its_word(tokenizers, kind, labels):
    dataset = datasets.Dataset.from_dict({"words": [["Oslo", "\u200b", "Ann"]], "tags": [["X", "O", "X"]]})
    assert tokenize_tagged(dataset, tokenizers[kind], ["O", "X"])[0]["labels"] == labels


@pytest.mark.slow
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("Anslo.é你\u200b", min_size=1), min_size=1), st.sampled_from([*KINDS, "bert"]))
def test_every_word_gets_one_label(tokenizers, words, kind):
    tags = [str(number) for number in range(len(words))]
    row = tokenize_tagged(datasets.Dataset.from_dict({"words": [words], "tags": [tags]}), tokenizers[kind], tags)[0]
    assert [label for label in row["labels"] if label != -100] == list(range(len(words)))
    assert kind == "bert" or row["input_ids"] == tokenizers[kind](" ".join(words)).input_ids


@pytest.mark.slow
@pytest.mark.skipif(not CONLL.exists(), reason="needs CoNLL-2003 in ../shared/data")
@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("eng.train", (14_041, 203_621, 23_499)),
        ("eng.testa", (3_250, 51_362, 5_942)),
        ("eng.testb", (3_453, 46_435, 5_648)),
    ],
)
def test_conll2003(tmp_path, name, counts):
    with tarfile.open(CONLL) as archive:
        (tmp_path / name).write_bytes(archive.extractfile(f"conll2003/{name}").read())
    sentences = read_tagged(tmp_path / name)[0].to_dict()["tags"]
    tags = [tag for sentence in sentences for tag in sentence]
    assert (len(sentences), len(tags), sum(tag.startswith("B-") for tag in tags)) == counts


token = st.tuples(st.text('ab1#",.;é', min_size=1, max_size=4), st.sampled_from(["O", "B-PER", "B-LOC"]))


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.lists(token, min_size=1, max_size=4), min_size=1, max_size=4),
    st.sampled_from([" ", "\t", " NN "]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_sentences_in_conll_are_read_back(save, sentences, mark, end):
    sentences = [[("So", "O")], *sentences]
    content = end.join("".join(f"{word}{mark}{tag}{end}" for word, tag in sentence) for sentence in sentences)
    rows = read_tagged(save(content, "a.txt"))[0]
    assert [list(zip(row["words"], row["tags"], strict=True)) for row in rows] == sentences


@pytest.mark.parametrize(
    ("name", "content", "options", "texts"),
    [
        ("a.txt", 'a, b\n"c\td\n\ne\n', {}, ["a, b", '"c\td', "e"]),
        ("a.txt", "a\r\nb\r\n\r\nc\r\n\r\n\r\nd\r\ne\r\n", {}, ["a\nb", "c", "d\ne"]),
        ("a.txt", "a\nb\n\nc\n\nd\n", {"paragraphs": False}, ["a", "b", "c", "d"]),
        ("a.txt", "a\nb\n", {"paragraphs": True}, ["a\nb"]),
        ("a.jsonl", '{"source": "web", "text": "a"}\n{"text": ""}\n', {}, ["a"]),
    ],
)
def test_texts(save, name, content, options, texts):
    assert read_texts(save(content, name), **options)[0].to_dict() == {"source": texts}


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_causal_tokenizer_leaves_a_prompt_open(tokenizers, tmp_path, kind):
    causal_tokenizer(tokenizers[kind]).save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path)("Ann").input_ids == [1, *tokenizers[kind]("Ann").input_ids[:-1]]


def test_every_token_of_a_text_is_predicted_once(tokenizers):
    dataset, plain = datasets.Dataset.from_dict({"source": ["Ann Lee", "Bo"]}), tokenizers["characters"]
    rows = tokenize_texts(dataset, causal_tokenizer(plain), max_length=4).to_dict()["labels"]
    assert list(map(len, rows)) == [4, 4, 3, 4]
    assert plain.decode([token for row in rows for token in row[1:]]) == "Ann Lee</s>Bo</s>"
    with pytest.raises(DataError, match="causal_tokenizer"):
        tokenize_texts(dataset, plain)


def test_a_row_of_too_many_tokens_is_refused(tokenizers):
    tokenizer = tokenizers["characters"]
    encoded, _ = tokenize_pairs(datasets.Dataset.from_dict({"source": ["A", "A"], "target": ["B", "Oslo"]}), tokenizer)
    check_lengths(encoded, tokenizer, 5)
    with pytest.raises(DataError, match=r"Row 2 \('Oslo'...\) has 5 tokens, past the limit of 4"):
        check_lengths(encoded, tokenizer, 4)
