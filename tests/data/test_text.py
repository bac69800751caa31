import gzip

import pytest

from transformers_ut.data import DataError, read_inputs, read_labelled, read_pairs, read_tagged, read_texts, text

TEXT = "source,target\nGrüße,“café” 5 €\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_are_found(read, encoding):
    assert read(TEXT.encode(encoding))[0] == [("Grüße", "“café” 5 €")]


def test_gzip(read):
    assert read(gzip.compress(TEXT.encode()), "data.csv.gz")[0] == [("Grüße", "“café” 5 €")]
    with pytest.raises(DataError, match="Check that it is whole"):
        read(gzip.compress(TEXT.encode())[:-9], "data.csv.gz")


def test_windows_1252_is_found_on_the_last_line_and_reported(read):
    pairs, report = read(("source,target\n" + f"{'a' * 999},b\n" * 1100 + "été,x\n").encode("cp1252"))
    assert pairs[-1] == ("été", "x")
    assert "as Windows-1252. If 'été,x' looks wrong" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("shift", range(4))
def test_a_character_across_the_end_of_the_sample(read, monkeypatch, encoding, shift):
    monkeypatch.setattr(text, "_CHUNK", 200)
    pairs = [("a" * (shift + 1), "b"), *[("我们今天很高兴😀", "we are glad today")] * 20]
    for _ in range(12):
        pairs[0] = (pairs[0][0] + "aaaa", "b")
        assert read(("\ufeffsource,target\n" + "".join(f"{s},{t}\n" for s, t in pairs)).encode(encoding))[0] == pairs


@pytest.mark.parametrize(
    ("word", "encoding"), [("Привет всем друзьям", "cp1251"), ("こんにちは", "shift_jis"), ("你好世界", "gbk")]
)
def test_other_code_pages_must_be_named(read, word, encoding):
    content = f"source,target\n{word},x\n".encode(encoding)
    with pytest.raises(DataError, match=r"does not look like text in UTF-8.*set `encoding`"):
        read(content)
    assert read(content, encoding=encoding)[0] == [(word, "x")]


@pytest.mark.parametrize(("word", "encoding"), [("mały", "cp1250"), ("Bücher", "mac_roman")])
def test_a_code_page_that_passes_for_windows_1252_shows_in_the_note(read, word, encoding):
    content = f"source,target\n{word},x\n".encode(encoding)
    shown = word.encode(encoding).decode("cp1252")
    assert f"as Windows-1252. If '{shown},x' looks wrong, set `encoding`" in str(read(content)[1])
    assert read(content, encoding=encoding)[0] == [(word, "x")]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (TEXT.encode() + "été,x\n".encode("cp1252"), {}, "set `encoding`"),
        (TEXT.encode("cp1252"), {"encoding": "utf-8"}, "cannot decode the text .not utf-8 near 'source,target"),
        (TEXT.encode("utf-16")[:-1], {}, "does not look like text"),
        (TEXT, {"encoding": "klingon"}, "'klingon' is not an encoding"),
        (bytes(range(256)), {}, "does not look like text"),
        (bytes(range(128)), {}, "does not look like text"),
    ],
)
def test_refusals_name_the_cause(read, content, options, message):
    with pytest.raises(DataError, match=message):
        read(content, **options)


def test_aligned_files_split_at_line_feeds_only(save):
    sources = save('"one\ttab\r\n\r\nodd\r\u2028\x0cends\r\n\r\n\r\n', "train.en")
    dataset, report = read_pairs(sources, save("eins\nzwei\ndrei", "train.de"))
    assert dataset.to_dict() == {"source": ['"one\ttab', "odd\r\u2028\x0cends"], "target": ["eins", "drei"]}
    assert report.skipped == {"no source": 1}


@pytest.mark.parametrize(("sources", "targets"), [(3, 1200), (1200, 3)])
def test_aligned_files_of_different_lengths_are_refused_with_both_counts(save, sources, targets):
    with pytest.raises(DataError, match=rf"a.en has {sources:,} lines but .*a.de has {targets:,}\."):
        read_pairs(save("x\n" * sources, "a.en"), save("y\n" * targets, "a.de"))


def test_the_limit_on_a_row(read):
    assert len(read(f"source,target\n{'a' * 900_000},b\n")[0][0][0]) == 900_000
    with pytest.raises(DataError, match="line 2: the row is past the limit of 1,000,000 characters"):
        read(f"source,target\n{'a' * 1_000_001},b\n")
    with pytest.raises(DataError, match="record 1: the row is past the limit"):
        read(f'[{{"source": "{"a" * 1_100_000}", "target": "b"}}]', "data.json")


LONG = "a" * 1_000_001
HALF = "a" * 600_000


@pytest.mark.parametrize(
    ("reader", "name", "content"),
    [
        (read_pairs, "a.csv", f'source,target\n\n"{HALF}\n{HALF}",b\n'),
        (read_pairs, "a.jsonl", f'["a", "b"]\n\n["{HALF}", "{HALF}"]\n'),
        (read_labelled, "a.tsv", f"a\tb\n\n{LONG}\tb\n"),
        (read_tagged, "a.conll", f"a O\n\n{HALF} O\n{HALF} O\n"),
        (read_texts, "a.txt", f"a\n\n{HALF}\n{HALF}\n\nb\n"),
        (read_inputs, "a.txt", f"a\n\n{LONG}\n"),
    ],
    ids=lambda value: value[:8] if isinstance(value, str) else None,
)
def test_every_reader_refuses_a_long_row_with_its_line(save, reader, name, content):
    with pytest.raises(DataError, match=r"line 3\b.*past the limit of 1,000,000 characters"):
        reader(save(content, name))


def test_a_row_at_the_limit_is_read(save):
    assert read_inputs(save(f"{LONG[1:]}\r\nb\r\n", "a.txt"))[0]["source"] == [LONG[1:], "b"]
