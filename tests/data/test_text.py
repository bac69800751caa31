import gzip

import pytest

from transformers_ut.data import DataError, read_pairs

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


@pytest.mark.parametrize(
    ("word", "encoding"),
    [
        ("Привет", "cp1251"),
        ("こんにちは", "shift_jis"),
        ("你好世界", "gbk"),
        ("mały", "cp1250"),
        ("Bücher", "mac_roman"),
    ],
)
def test_other_code_pages_must_be_named(read, word, encoding):
    content = f"source,target\n{word},x\n".encode(encoding)
    with pytest.raises(DataError, match="line 2: the text is neither UTF-8 nor Windows-1252"):
        read(content)
    assert read(content, encoding=encoding)[0] == [(word, "x")]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (TEXT.encode() + "été,x\n".encode("cp1252"), {}, "line 2 is UTF-8 and line 3 is not"),
        (TEXT.encode("cp1252"), {"encoding": "utf-8"}, "cannot decode"),
        (TEXT.encode("utf-16")[:-1], {}, "cannot decode"),
        (TEXT, {"encoding": "klingon"}, "'klingon' is not an encoding"),
        (bytes(range(256)), {}, "not a text file"),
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
