"""A language model's texts: many files, running text, streams, and full rows."""

import gzip
import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformers_ut.data import DataError, causal_tokenizer, read_texts, tokenize_texts, train_tokenizer
from transformers_ut.data.token_ids import IGNORED, packed

CHAT = json.dumps({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]})


def sources(*names, **options):
    return [row["source"] for row in read_texts(*names, **options)[0]]


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/b.txt").write_text("three\n\n")
    (tmp_path / "a.txt").write_bytes("one\r\ntwo é\r\n".encode("utf-16"))
    (tmp_path / "empty.txt").touch()
    (tmp_path / "c[1].jsonl.gz").write_bytes(gzip.compress(b'{"text": "007", "id": 1}\n{"text": "", "id": 2}\n'))
    return tmp_path


@pytest.mark.parametrize("streaming", [False, True])
def test_files_and_globs_are_read_in_order_each_in_its_own_format(corpus, caplog, streaming):
    caplog.set_level("INFO", "transformers_ut")
    rows, report = read_texts(corpus / "**/*.txt", corpus / "c[1].jsonl.gz", streaming=streaming)
    assert [row["source"] for row in rows] == ["one", "two é", "three", "007"]
    assert "Left out 1 empty file" in str(report) and "empty (first at line 2)" in f"{report}{caplog.text}"
    assert not streaming or rows.num_shards == 3


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("*.csv", {}, "matches no file"),
        ("gone.txt", {}, "no such file"),
        ("chat.jsonl", {}, "holds chats"),
        ("chat.jsonl", {"running_text": True}, "holds chats"),
        ("a.txt", {"running_text": True, "paragraphs": True}, "not both"),
    ],
)
def test_what_cannot_be_read_is_named(corpus, streaming, name, options, cause):
    (corpus / "chat.jsonl").write_text(CHAT)
    with pytest.raises(DataError, match=cause):
        sources(corpus / "a.txt", corpus / name, streaming=streaming, **options)


def test_a_stream_reads_no_further_than_it_is_asked(tmp_path):
    (tmp_path / "a.txt").write_bytes("é\n".encode() * 1_200_000 + b"\xff\n")
    rows = iter(read_texts(tmp_path / "a.txt", streaming=True)[0])
    assert next(rows) == {"source": "é"}
    with pytest.raises(DataError, match="cannot decode"):
        read_texts(tmp_path / "a.txt", running_text=True)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_data_sets_folder_streams_by_its_files(tmp_path, suffix):
    for at in range(2):
        part = datasets.Dataset.from_dict({"id": [1, 2], "text": [f"a{at}", f"b{at}"]})
        (part.to_json if suffix == "jsonl" else part.to_parquet)(tmp_path / f"train-{at}.{suffix}")
    assert read_texts(tmp_path, streaming=True)[0].num_shards == 2
    assert sources(tmp_path, streaming=True) == sources(tmp_path) == ["a0", "b0", "a1", "b1"]
    with pytest.raises(DataError, match="not a data set that streams"):
        read_texts(tmp_path, streaming=True, split="test")


@pytest.mark.parametrize("streaming", [False, True])
def test_running_text_is_each_file_with_one_end(tmp_path, streaming):
    books = ["".join(f"line {at}\n" + "\n  indented\n" * (at == 3) for at in range(lines)) for lines in (3000, 9)]
    for at, book in enumerate(books):
        (tmp_path / f"{at}.txt").write_text(book)
    rows, report = read_texts(tmp_path / "*.txt", running_text=True, streaming=streaming)
    rows = datasets.Dataset.from_list(list(rows))
    assert len(rows) > 5 and "line break" not in str(report)
    tokenizer = causal_tokenizer(train_tokenizer(rows, "characters"))
    learnt = [token for ids in tokenize_texts(rows, tokenizer, max_length=50)["labels"] for token in ids[1:]]
    assert tokenizer.decode(learnt) == "".join(book.rstrip() + "</s>" for book in books)


@given(st.lists(st.integers(2, 300), min_size=1, max_size=60), st.integers(2, 130), st.booleans())
def test_packing_predicts_each_label_once_from_the_tokens_before_it(sizes, length, divides):
    sizes = sizes if divides else [min(size, length) for size in sizes]
    texts = [list(range(1000 * at, 1000 * at + size)) for at, size in enumerate(sizes)]
    documents = [(ids, [token if token % 3 else IGNORED for token in ids]) for ids in texts]
    rows = list(packed(documents, length, divides))
    assert all(len({*map(len, row.values())}) == 1 and len(row["labels"]) <= length for row in rows)
    assert not divides or all(len(row["labels"]) >= min(0.96 * length, length - 1) for row in rows[:-1])
    wanted = [label for _, labels in documents for label in labels[1:] if label != IGNORED]
    assert [label for row in rows for label in row["labels"] if label != IGNORED] == wanted
    for row in rows:
        for at, (token, label, position) in enumerate(zip(*row.values(), strict=True)):
            assert row["input_ids"][at - position : at] == list(range(token - position, token))
            assert label in (IGNORED, token if position else IGNORED)
    assert divides or sum(row["position_ids"].count(0) for row in rows) == len(texts)
