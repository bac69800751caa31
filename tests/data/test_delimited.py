import csv
import io
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transformers_ut.data import DataError

PAIRS = [("March 4, 1999", "1999-03-04"), ("007", "1.10"), ("NA", "null"), ('say "Grüße"', "café; 5 €")]
BODY = '"March 4, 1999",1999-03-04\n007,1.10\nNA,null\n"say ""Grüße""",café; 5 €\n'
CLEAN = "source,target\n" + BODY


def table(rows, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows(rows)
    return stream.getvalue()


SAME = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "header case and spaces": " Source , TARGET \n" + BODY,
    "semicolons": table([("source", "target"), *PAIRS], delimiter=";"),
    "tabs": table([("source", "target"), *PAIRS], delimiter="\t"),
    "bars": table([("source", "target"), *PAIRS], delimiter="|"),
    "all quoted": table([("source", "target"), *PAIRS], quoting=csv.QUOTE_ALL),
    "space after separator": table([("source", "target"), *PAIRS], quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "excel hint": "sep=:\n" + table([("source", "target"), *PAIRS], delimiter=":"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "reversed and extra columns": table([("id", "output", "note", "input"), *((1, t, "x", s) for s, t in PAIRS)]),
    "title": "Dates, by hand\n\n" + CLEAN,
    "two-row header": "Text,Text\n" + CLEAN,
    "code fence": f"```csv\n{CLEAN}```\n",
    "unusual names": "messy,tidy\n" + BODY,
    "unusual names below a title": "My dates,\n,\nmessy,tidy\n" + BODY,
    "unusual names below export details": "Exported,2024-01-31\nBy,Ann\n\nraw date,clean date\n" + BODY,
    "pandas index": table([("", "messy", "tidy"), *((i, *pair) for i, pair in enumerate(PAIRS))]),
    "no header": BODY,
    "no header, semicolons": table(PAIRS, delimiter=";"),
    "no header, trailing separator": BODY.replace("\n", ",\n"),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_gives_the_pairs_of_the_clean_file(read, content):
    assert read(content)[0] == PAIRS


def test_dates_stay_as_they_were_typed(read):
    dates = ["03/04/2021", "3.4.2021", "4 Mar 2021", "44259"]
    assert read(table([("source", "target"), *((date, date) for date in dates)]))[0] == [(d, d) for d in dates]


@pytest.mark.parametrize("total", ["Total,53", "TOTAL:, 53.0,", 'Grand Total,"$1,053.50"', "Sum,-3\n,\n"])
def test_a_total_below_the_rows_is_skipped(read, total):
    pairs, report = read(f"source,target\ntwenty,20\ntotal,33\n{total}\n")
    assert pairs == [("twenty", "20"), ("total", "33")] and report.skipped["a spreadsheet's total"] == 1


@pytest.mark.parametrize("last", [("total", "gesamt"), ("total", "5 letters"), ("totals up", "5")])
def test_a_last_row_with_other_words_is_data(read, last):
    assert read(table([("source", "target"), ("one", "1"), last]))[0] == [("one", "1"), last]


def test_a_clean_file_needs_no_remark(read):
    assert str(read(CLEAN)[1]) == "Read 4 rows."


def test_skipped_rows_are_counted_by_reason(read):
    pairs, report = read("Title\nsource,target\na,b\n\n , \nc\n,d\nsource,target\ne,f\n")
    assert pairs == [("a", "b"), ("e", "f")]
    assert report.skipped == {"above the table": 1, "empty": 2, "no target": 1, "no source": 1, "the header again": 1}
    assert "Skipped 2 rows: empty (first at line 4)." in str(report)


@pytest.mark.parametrize(
    ("first", "kind"), [("cat,Katze", "data"), ("English,German", "column names"), ("en,de", "column names")]
)
def test_a_guess_about_the_header_is_reported_and_can_be_overruled(read, first, kind):
    content = f"{first}\ndog,Hund\nmouse,Maus\n"
    pairs, report = read(content)
    assert len(pairs) == (3 if kind == "data" else 2)
    assert f"as {kind}. If that is wrong, set `header`" in report.notes[0]
    assert read(content, header=True)[0][0] == ("dog", "Hund")
    assert read(content, header=False)[0][0] == tuple(first.split(","))


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Hi," he said', '"Hallo", sagte er'), ("a", "b")],
        [('"opens here', "x"), ('closes here"', "y")],
        [('a 5" nail', '"Nagel"')],
    ],
)
def test_quotes_in_a_tsv_that_a_script_wrote_are_text(read, pairs):
    found, report = read("source\ttarget\n" + "".join(f"{s}\t{t}\n" for s, t in pairs), "data.tsv")
    assert found == pairs
    assert "Kept the quotation marks" in str(report)


def test_a_line_break_in_the_first_cell_of_a_tsv_is_not_a_title(read):
    assert read('"1 May\n2020"\tx\n2 May\ty\n', "data.tsv")[0] == [("1 May\n2020", "x"), ("2 May", "y")]


def test_a_tab_outranks_the_commas_of_prose(read):
    assert read("1, 2\tx\n3, 4\ty\n", "data.txt")[0] == [("1, 2", "x"), ("3, 4", "y")]


def test_an_ambiguous_separator_must_be_given(read):
    with pytest.raises(DataError, match="both ',' and ';' could separate"):
        read("1,5;2\n3,5;4\n")
    assert read("1,5;2\n3,5;4\n", delimiter=";")[0] == [("1,5", "2"), ("3,5", "4")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("source,target\na,b\nMarch 4, 1999,x\n", "line 3: 3 cells where line 1 has 2"),
        ("source,target,\nMarch 4, 1999,x,\n", "line 2: 4 cells where line 1 has 3"),
        ('source,target\na,b\n"open,c\nd,e\n', "line 3: a quotation mark opens a cell"),
        ('source,target\n"Hi" he said,c\n', "line 2: a quotation mark opens a cell"),
        ("target\nx\ncafé; tea\ny\n", "found no separator"),
        ("source,target\n", "found no pairs"),
        ("source,target\n,a\n,b\n", "found no pairs; 2 rows skipped: no source"),
        ("\n \n", "found no pairs"),
    ],
)
def test_refusals_name_the_cause(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


text = st.text(st.sampled_from(list("ab0é ,;|\"'\\#\t\n")), min_size=1, max_size=8).map(str.strip).filter(bool)


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(text, text), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_a_spreadsheet_writes_is_read_back(read, pairs, delimiter, quoting, encoding):
    content = table([("source", "target"), *pairs], delimiter=delimiter, quoting=quoting)
    assert read(content.encode(encoding))[0] == pairs


@pytest.mark.slow
@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from([b"source", b"target", b"\xff", b"\xc3\xa9", *(bytes([c]) for c in b'a1,;\t"\n\r\0[]{}:')])
    ),
    st.sampled_from(["data.csv", "data.txt", "data.json"]),
)
def test_any_file_gives_pairs_or_a_one_line_refusal(read, pieces, name):
    try:
        pairs, report = read(b"".join(pieces), name)
    except DataError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert len(pairs) == report.rows and all(source and target for source, target in pairs)
