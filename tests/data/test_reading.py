import os
import tarfile
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pytest

from transformers_ut.data import DataError, formats, read_inputs, read_pairs, store

MULTI30K = Path(__file__).parents[3] / "shared" / "data" / "multi30k.tar.xz"


@pytest.mark.parametrize(
    ("name", "content", "options", "inputs"),
    [
        ("in.txt", "source\n\nMarch 4, 1999\n007\n", {}, ["source", "", "March 4, 1999", "007"]),
        ("in.txt", "Input\tOutput\na\tb\n".encode("utf-16"), {}, ["a"]),
        ("in.csv", "input\nMarch 4, 1999\nMay 5, 2001\n", {}, ["March 4, 1999", "May 5, 2001"]),
        ("in.csv", 'input\n"March 4, 1999"\n007\n', {}, ["March 4, 1999", "007"]),
        ("in.csv", "My dates\n\ninput\n007\n", {}, ["007"]),
        ("in.csv", "cat\ndog\nquestion\nmouse\n", {}, ["cat", "dog", "question", "mouse"]),
        ("in.csv", "1 May 2001\nMarch 4, 1999\n5 May 2001\n", {}, ["1 May 2001", "March 4, 1999", "5 May 2001"]),
        ("in.csv", "target,source\n,a\nb,\n", {}, ["a", ""]),
        ("in.csv", "messy,tidy\n1 May,05-01\n2 May,05-02\n", {}, ["1 May", "2 May"]),
        ("in.csv", "a,b,c\n1,2,3\n", {"source_column": "c"}, ["3"]),
        ("in.jsonl", '{"id": 1, "utterance": "a"}\n{"id": 2, "utterance": "b"}\n', {}, ["a", "b"]),
        ("in.json", '["a", "b"]', {}, ["a", "b"]),
    ],
)
def test_inputs(save, name, content, options, inputs):
    assert read_inputs(save(content, name), **options)[0].to_dict() == {"source": inputs}


def test_hidden_characters_are_kept_and_reported(read):
    pairs, report = read('source,target\n1\xa0May,l’été\n"a\nb",c\u200b\n\uff11,d\n')
    assert pairs == [("1\xa0May", "l’été"), ("a\nb", "c\u200b"), ("\uff11", "d")]
    assert report.notes == [
        "Kept 1 row with a no-break space (first at line 2).",
        "Kept 1 row with a line break (first at line 3).",
        "Kept 1 row with an invisible character (first at line 3).",
        "Kept 1 row with a full-width digit (first at line 5).",
    ]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("data.csv", "", {}, "data.csv is empty"),
        ("data.xlsx", b"PK\x03\x04....", {}, "Save the sheet as CSV"),
        ("data.parquet", "a,b\n", {}, "not a whole Parquet file"),
        ("data.csv", "a,b\n", {"split": "test"}, "Leave out `subset` and `split`"),
        ("data.csv", "a,b\n", {"delimiter": '"'}, "cannot be a delimiter"),
        ("data.en", "a\n", {"targets": "missing.de"}, "missing.de: no such file"),
    ],
)
def test_refusals_name_the_cause(read, name, content, options, message):
    with pytest.raises(DataError, match=message):
        read(content, name, **options)


@pytest.mark.parametrize("name", ["missing.csv", "data/missing.en", "./missing", "a/b/missing"])
def test_a_missing_file_is_not_looked_for_on_the_hub(name):
    with pytest.raises(DataError, match="no such file"):
        read_pairs(name)


def test_the_limit_on_a_file(read, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 10)
    with pytest.raises(DataError, match="past the limit"):
        read("source,target\na,b\n")


def test_a_change_that_keeps_the_size_and_the_time_is_seen(save):
    path = save("source,target\na,b\n")
    stamp = path.stat()
    old, _ = read_pairs(path)
    old.map(dict)
    save("source,target\na,c\n")
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert read_pairs(path)[0].map(dict)[0]["target"] == "c"
    assert old[0]["target"] == "b"


def test_equal_rows_share_one_fingerprint(save):
    first, _ = read_pairs(save("source,target\na,b\n"))
    second, _ = read_pairs(save("a\n", "a.en"), save("b\n", "a.de"))
    assert first._fingerprint == second._fingerprint


@pytest.mark.slow
@pytest.mark.parametrize(("name", "line"), [("a.csv", "{0},{0}\n"), ("a.jsonl", '{{"src": "{0}", "tgt": "{0}"}}\n')])
def test_memory_does_not_grow_with_the_file(save, monkeypatch, name, line):
    monkeypatch.setattr(store, "_BATCH_ROWS", 100)
    peaks = []
    for rows in (800, 8000):
        path = save(line.format("1" * 1500) * rows, name)
        arrow_bytes = pa.total_allocated_bytes()
        tracemalloc.start()
        dataset, _ = read_pairs(path)
        peaks.append(tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes() - arrow_bytes)
        tracemalloc.stop()
        assert len(dataset) == rows
    assert peaks[1] < 2 * peaks[0]


@pytest.mark.slow
@pytest.mark.skipif(not MULTI30K.exists(), reason="needs Multi30k in ../shared/data")
def test_multi30k(tmp_path):
    with tarfile.open(MULTI30K) as archive:
        for name in ("train.en", "train.de"):
            (tmp_path / name).write_bytes(archive.extractfile(f"multi30k/{name}").read())
    dataset, report = read_pairs(tmp_path / "train.en", tmp_path / "train.de")
    assert (len(dataset), report.skipped) == (29_000, {})
    assert dataset[7365]["target"].startswith('"') and "\t" in dataset[7365]["target"]
