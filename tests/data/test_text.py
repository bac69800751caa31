import gzip
import io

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


def test_a_code_page_is_found_on_the_last_line_and_reported(read):
    pairs, report = read(("source,target\n" + f"{'a' * 999},b\n" * 1100 + "été,x\n").encode("cp1252"))
    assert pairs[-1] == ("été", "x")
    assert "If 'été,x' looks wrong" in str(report)


@pytest.mark.parametrize("shift", range(4))
def test_a_character_across_the_end_of_the_sample(read, monkeypatch, shift):
    monkeypatch.setattr(text, "_CHUNK", 20 + shift)
    assert read(f"source,target\n{'😀' * 20},b\n")[0] == [("😀" * 20, "b")]


@pytest.mark.parametrize(
    ("encoding", "sentence"),
    [
        ("cp1250", "Właśnie wróciłem z miasta i nie mogę znaleźć żadnej książki"),
        ("cp1250", "Děkuji za váš dopis a přeji vám krásný večer"),
        ("cp1251", "Сегодня утром мы пошли в магазин за хлебом"),
        ("cp1252", "Après le dîner nous sommes allés à la bibliothèque"),
        ("cp1252", "Mañana por la tarde el niño irá a la estación"),
        ("cp1253", "Σήμερα το πρωί πήγαμε στην αγορά για ψωμί"),
        ("cp1254", "Bugün dışarıda yağmur yağıyor ve çocuklar evde çalışıyor"),
        ("cp1257", "Šiandien ryte ėjome į parduotuvę pirkti duonos ir daržovių"),
        ("cp932", "今日は天気がいいので散歩に行きました"),
        ("gbk", "今天天气很好我们一起去公园散步"),
    ],
)
def test_windows_code_pages_are_found(read, encoding, sentence):
    pairs, report = read(f"source,target\n{sentence},x\n".encode(encoding))
    assert pairs == [(sentence, "x")] and "looks wrong, set `encoding`" in str(report)


@pytest.mark.parametrize("cell", ["GIF89a", "é", "\x1b[0m", "~{ab~}", "é <meta charset=windows-1252>"])
def test_utf_8_is_never_taken_for_anything_else(read, cell):
    assert read(f"{cell},x\n", header=False)[0] == [(cell, "x")]


def test_another_code_page_can_be_named(read):
    assert read("source,target\nBücher,x\n".encode("cp850"), encoding="cp850")[0] == [("Bücher", "x")]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (TEXT.encode() + "été,x\n".encode("cp1252"), {}, "set `encoding`"),
        (TEXT.encode("cp1252"), {"encoding": "utf-8"}, "cannot decode it .not utf-8 near 'source,target"),
        (TEXT.encode("utf-16")[:-1], {}, "cannot decode it"),
        (TEXT, {"encoding": "klingon"}, "'klingon' is not an encoding"),
        (bytes(range(256)), {}, "does not look like text"),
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


def test_a_stream_is_read_under_the_same_limit():
    stream = io.BytesIO(f"\ufeffé\r\n\n{'😀' * 1_000_000}\r\n{LONG * 10}\n".encode())
    lines = text.lines_of(stream, "standard input")
    assert [next(lines) for _ in range(3)] == ["é", "", "😀" * 1_000_000]
    with pytest.raises(DataError, match="standard input, line 4: the row is past the limit"):
        next(lines)
    assert len(stream.read()) > 5_000_000
    for content, message in ((LONG.encode(), "past the limit"), (b"a\n\xe9", "Line 2 of a pipe is not UTF-8")):
        with pytest.raises(DataError, match=message):
            list(text.lines_of(io.BytesIO(content), "a pipe"))
