"""Nothing is dropped or guessed without a note, and a refusal names the true cause."""

import io
import json
import lzma
import re
import tarfile
from pathlib import Path

import chardet
import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transformers_ut.data import DataError, read_inputs, read_pairs

SHARED = Path(__file__).parents[3] / "shared" / "inputs"
seeded = settings(max_examples=50, derandomize=True, deadline=None, database=None)
word = st.text("bdmou", min_size=2, max_size=6)
phrase = st.lists(word, min_size=1, max_size=4).map(" ".join)


def inputs(path, **options):
    dataset, report = read_inputs(path, **options)
    return list(dataset["source"]), str(report)


def pairs(path, **options):
    dataset, report = read_pairs(path, **options)
    return [(row["source"], row["target"]) for row in dataset], str(report)


def mended(path):
    """The pairs that come of doing what the refusal says."""
    with pytest.raises(DataError, match=r"found no separator .*tried a tab, a comma, a semicolon and a bar") as refusal:
        read_pairs(path)
    return pairs(path, delimiter=re.search(r"Set `delimiter` to (.+) to split", str(refusal.value))[1].strip("'"))[0]


@pytest.mark.parametrize(
    ("name", "content", "options", "note"),
    [
        ("a.tsv", "go\twent\tPST\n", {"source_column": 1, "target_column": 2}, "Left out column 3 ('PST')"),
        ("a.csv", "source,target,tense\ngo,went,PST\n", {}, "Left out column 'tense' ('PST')"),
        ("a.csv", "source,target,\n" + "go,went,\n" * 300 + "go,went,late\n", {}, "Left out column 3 ('late')"),
        ("a.jsonl", '{"src": "go", "tgt": "went", "sure": false}', {}, "Left out column 'sure'"),
        ("a.json", '{"task": "past", "rows": [{"src": "go", "tgt": "went"}]}', {}, "left out 'task'"),
        ("a.tsv", 'src\ttgt\n"go"\twent\n', {}, "as quoting, not as text"),
        ("a.json", '[["go", "went"]]', {"delimiter": ";"}, "no need to set `delimiter`: JSON has none"),
        ("a.csv", "question,answer\ngo,went\nsee,saw\n", {}, "Took line 1 ('question', 'answer') as column names"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_what_is_left_out_or_guessed_is_named(save, name, content, options, note):
    found, report = pairs(save(content, name), **options)
    assert found[0] == ("go", "went") and note in report


@pytest.mark.parametrize("columns", ["1,3", [1, 3]])
def test_a_source_spans_columns(read, columns):
    assert read("go\twent\tPST\n", "a.tsv", source_column=columns, target_column=2)[0] == [("go | PST", "went")]


@seeded
@given(
    st.lists(st.tuples(word, word), min_size=2, max_size=8),
    st.sampled_from([("question", "answer"), ("Input", "Output"), ("response", "prompt")]),
    st.integers(1, 8),
    st.sampled_from(["\n", "\n\n"]),
)
def test_a_row_of_usual_names_among_its_like_is_data(save, rows, names, place, end):
    rows.insert(min(place, len(rows) - 1), names)
    path = save("".join(f"{source},{target}{end}" for source, target in rows))
    assert pairs(path)[0] == rows
    assert inputs(path)[0] == [source for source, _ in rows]


@pytest.mark.parametrize(
    ("top", "options"),
    [
        ("Opposites\nquestion,answer", {}),
        ("Opposites, by hand\nquestion,answer", {}),
        ("Author,Ann\n\nquestion,answer", {}),
        ("Author,Ann\nsource,target", {}),
        ("Exported,2024-01-31\nBy,Ann\nquestion,answer", {}),
        ("Author,Ann\nquestion,answer", {"source_column": "question"}),
    ],
)
def test_a_header_below_a_title_is_still_found(read, top, options):
    assert read(f"{top}\nfar,near\nold,new\n", **options)[0] == [("far", "near"), ("old", "new")]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.tsv", ["Dusk fell.", '"Wait here.', 'I will be back."', "He waited."]),
        ("a.csv", ["Dusk fell .", '" Wait here .', 'I will be back . "']),
        ("a.csv", ["Dusk fell.", '"Wait" he said.', "We did."]),
        ("a.tsv", ['"Never closed.', "Dusk fell."]),
    ],
)
def test_quotation_marks_in_a_list_of_inputs_are_text(save, name, lines):
    found, report = inputs(save("\n".join(lines), name))
    assert found == lines and "Kept the quotation marks" in report


def test_a_quoted_cell_of_one_column_may_hold_a_line_break(save):
    path = save('Dusk fell.\n"Wait here.\nSit down."\n')
    found, report = inputs(path)
    assert found == ["Dusk fell.", "Wait here.\nSit down."] and "set `delimiter` to none" in report
    assert inputs(path, delimiter="none")[0] == ["Dusk fell.", '"Wait here.', 'Sit down."']
    assert inputs(save('input\n"a\nb"\n', "a.tsv"))[0] == ["a\nb"]


def test_a_title_does_not_make_quotation_marks_join_the_lines_of_a_tsv(read):
    assert read('My pairs\n"Go on.\tx\nNow."\ty\n', "a.tsv")[0] == [('"Go on.', "x"), ('Now."', "y")]


@pytest.mark.parametrize(
    ("top", "lines"),
    [
        ("", ["Well, is it late?"]),
        ("", ["March 4, 1999", "May 5, 2001"]),
        ("", ["It rained; we left.", "It snowed; we stayed."]),
        ("sentence\n", ["Yes, please", "No, thanks"] * 6),
        ("text\n", ["1,200", "35,000"] * 6),
    ],
)
def test_a_line_of_input_is_not_cut_at_its_punctuation(save, top, lines):
    assert inputs(save(top + "\n".join(lines)))[0] == lines


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "a cat,eine Katze\nmy dog,mein Hund\n"),
        ("a.csv", "English, German\na cat, eine Katze\nmy dog, mein Hund\n"),
        ("a.txt", "a cat\teine Katze\nmy dog\tmein Hund\n"),
        ("a.txt", "source;target\na cat;eine Katze\nmy dog;mein Hund\n"),
    ],
)
def test_pairs_serve_as_inputs_and_the_target_is_named(save, name, content):
    found, report = inputs(save(content, name))
    assert found == ["a cat", "my dog"] and "('eine Katze')" in report
    assert inputs(save(content, name), delimiter="none", header=False)[0] == content.splitlines()


def test_a_stray_tab_in_inputs_is_kept_and_named(save):
    found, report = inputs(save("a\tb\nc\n", "a.txt"))
    assert found == ["a\tb", "c"] and "set `delimiter` to tab" in report


@seeded
@given(
    st.lists(st.tuples(phrase, phrase), min_size=1, max_size=5),
    st.sampled_from([" => ", " TGT: ", "  ", " "]),
    st.sampled_from(["", ";;; words, then sounds\n;;; two  spaces\n;;; end\n", "# one; two\n"]),
)
def test_the_mend_for_a_missing_separator_works(save, rows, mark, preface):
    rows = [(f'"{source.split()[0]}' if mark == " " else source, target) for source, target in rows]
    content = preface + "".join(f"{source}{mark}{target}\n" for source, target in [("1.", "2."), *rows])
    assert mended(save(content, "a.dict"))[1:] == rows


def test_a_wrong_delimiter_is_blamed(read):
    with pytest.raises(DataError, match=r"tried ';'\)\. Set `delimiter` to tab"):
        read("go\twent\n", delimiter=";")


def test_an_archive_is_not_blamed_on_its_encoding(read):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))
    for content in (packed.getvalue(), lzma.compress(b"a,b\n")):
        with pytest.raises(DataError, match="Unpack it first"):
            read(content)


def turns(*said, keys=("role", "content")):
    return [dict(zip(keys, turn, strict=True)) for turn in said]


@pytest.mark.parametrize(
    ("record", "source"),
    [
        ({"instruction": "Negate.", "input": "yes", "output": "no"}, "Negate. | yes"),
        ({"instruction": "Say no.", "input": "", "output": "no"}, "Say no."),
        ({"Instruction": "Negate.", "Context": "yes", "Response": "no"}, "Negate. | yes"),
        ({"messages": turns(("system", "Negate."), ("user", "yes"), ("assistant", "no"))}, "Negate. | yes"),
        ({"conversations": turns(("human", "yes"), ("gpt", "no"), keys=("from", "value"))}, "yes"),
        ({"prompt": turns(("user", "yes")), "completion": turns(("assistant", "no"))}, "yes"),
    ],
)
def test_instructions_and_chats(save, tmp_path, record, source):
    datasets.Dataset.from_list([record]).to_parquet(tmp_path / "a.parquet")
    for path in (save(f"{json.dumps(record)}\n" * 2, "a.jsonl"), save(json.dumps([record])), tmp_path / "a.parquet"):
        assert pairs(path)[0][0] == (source, "no")
        assert inputs(path)[0][0] == source


@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared/inputs")
class TestSharedInputs:
    def lines(self, name):
        return (SHARED / name).read_text("utf-8").splitlines()

    def test_pairs(self):
        records = json.loads((SHARED / "instruction.json").read_text())
        joined = [(f"{record['instruction']} | {record['input']}", record["output"]) for record in records]
        assert pairs(SHARED / "instruction.json")[0] == joined
        chats = [tuple(turn["content"] for turn in json.loads(line)["messages"]) for line in self.lines("chat.jsonl")]
        assert pairs(SHARED / "chat.jsonl")[0] == chats
        assert pairs(SHARED / "antonyms.csv")[0] == [tuple(line.split(",")) for line in self.lines("antonyms.csv")]
        assert "Left out column 3" in pairs(SHARED / "inflection.tsv", source_column=1, target_column=2)[1]
        spans = [(f"{a} | {c}", b) for a, b, c in map(str.split, self.lines("inflection.tsv"))]
        assert pairs(SHARED / "inflection.tsv", source_column="1,3", target_column=2)[0] == spans

    @pytest.mark.parametrize(
        ("name", "mark", "comments"),
        [("in-out.txt", " OUT: ", 0), ("lexicon.dict", " ", 0), ("lexicon-comments.dict", "  ", 3)],
    )
    def test_no_separator(self, name, mark, comments):
        assert mended(SHARED / name) == [tuple(line.split(mark, 1)) for line in self.lines(name)[comments:]]

    @pytest.mark.parametrize(
        ("name", "header"),
        [("dates.csv", 1), ("greeting.csv", 0), ("pairs.txt", 0), ("speech.tsv", 0), ("speech-inline.tsv", 0)],
    )
    def test_inputs(self, name, header):
        assert inputs(SHARED / name)[0] == [line.split("\t")[0] for line in self.lines(name)[header:]]

    @pytest.mark.skipif(chardet.__version__.startswith("6."), reason="four characters are too few for chardet 6")
    def test_gbk(self):
        assert pairs(SHARED / "gbk.csv")[0][0] == ("你好", "hello")
