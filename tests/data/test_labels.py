"""A classifier's labels: classes, several a row, or scores."""

import csv
import io
import json

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transformers_ut.data import DataError, label_names, read_inputs, read_labelled, tokenize_labelled, train_tokenizer

SINGLE, MULTI, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
TEXTS = ["a red door", "an old gate", "a red old van", "the old well"]
LISTS = [["red"], ["old"], ["red", "old"], ["old"]]


def table(cells, delimiter=","):
    rows = [("text", "label"), *((f"text {number}", cell) for number, cell in enumerate(cells))]
    csv.writer(stream := io.StringIO(), delimiter=delimiter).writerows(rows)
    return stream.getvalue()


@pytest.fixture(scope="module")
def labels(save):
    return lambda cells, **options: read_labelled(save(table(cells, ";")), **options)[0]["label"][:]


def lines(form):
    return "".join(form(text, names) + "\n" for text, names in zip(TEXTS, LISTS, strict=True))


def prefixed(names):
    return " ".join(f"__label__{name}" for name in names)


SEVERAL = {
    "commas.tsv": lines(lambda text, names: f"{text}\t{','.join(names)}"),
    "spaced.tsv": lines(lambda text, names: f"{text}\t{'; '.join(names)}"),
    "bars.csv": "text,labels\n" + lines(lambda text, names: f"{text},{'|'.join(names)}"),
    "pandas.csv": "text,labels\n" + lines(lambda text, names: f'{text},"{names}"'),
    "lists.jsonl": lines(lambda text, names: json.dumps({"text": text, "labels": names})),
    "fasttext.txt": lines(lambda text, names: f"{prefixed(names)} {text}"),
    "fasttext-last.txt": lines(lambda text, names: f"{text} {prefixed(names)}"),
    "fasttext.tsv": lines(lambda text, names: f"{prefixed(names)}\t{text}"),
}


@pytest.mark.parametrize("name", SEVERAL)
def test_several_labels_a_row(save, name):
    path = save(SEVERAL[name], name)
    assert read_labelled(path)[0].to_dict() == {"source": TEXTS, "label": LISTS}
    assert read_inputs(path, like="labelled")[0]["source"] == TEXTS


def test_one_fasttext_label_a_row_is_a_class(save):
    rows = read_labelled(save("__label__a one, two\n__label__b three, four\n", "a.txt"))[0]
    assert rows.to_dict() == {"source": ["one, two", "three, four"], "label": ["a", "b"]}


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("1.0", "0.0"), ("TRUE", "FALSE"), ("x", "")])
def test_a_column_for_each_label(save, yes, no):
    path = save(f"id,said,rude,spam\n1,a,{yes},{yes}\n2,b,{no},{no}\n3,c,{no},{yes}\n")
    rows = read_labelled(path, source_column="said", target_column="3,spam")[0]
    assert rows.to_dict() == {"source": ["a", "b", "c"], "label": [["rude", "spam"], [], ["spam"]]}
    with pytest.raises(DataError, match=r"line 3: column 'id' holds '2'.*each must hold 0 or 1"):
        read_labelled(path, source_column="said", target_column="id,spam")


def test_typed_columns(tmp_path):
    def labels(values, feature):
        features = datasets.Features(text=datasets.Value("string"), label=feature)
        datasets.Dataset.from_dict({"text": list("abc"), "label": values}, features).to_parquet(tmp_path / "a.parquet")
        return read_labelled(tmp_path / "a.parquet")[0]["label"][:]

    named = datasets.ClassLabel(names=["0.5", "1.5"])
    assert labels([1, 0, 1], named) == ["1.5", "0.5", "1.5"]
    assert labels([[0, 1], [], None], datasets.List(datasets.ClassLabel(names=["x", "y"]))) == [["x", "y"], []]
    assert labels([0.25, 3, None], datasets.Value("float32")) == [0.25, 3]


@pytest.mark.parametrize(
    ("cells", "wanted"),
    [
        (["3.2", "4", "-.5", "1e-3", "2.5E+01"], [3.2, 4, -0.5, 0.001, 25]),
        ([str(1000 + 37 * n) for n in range(30)], [1000 + 37 * n for n in range(30)]),
        (["1.443,02", "999,50", "12.000"], [1443.02, 999.5, 12000]),
        (["1 443,02 €", "7,00 €"], [1443.02, 7]),
        (["$1,443.02", "$20"], [1443.02, 20]),
        (["12.5%", "-", "3%"], [12.5, 3]),
        (["3.8", "3.800", "0.05"], [3.8, 3.8, 0.05]),
        (["2", "2,3,4", "3"], [["2"], ["2", "3", "4"], ["3"]]),
        (["[0, 1, 1]", "[0, 0, 0]"], [["1", "2"], []]),
        (["['a' 'b c']", "[]"], [["a", "b c"], []]),
        (["a", "b", "c", "a b", "b c", "a c"], [["a"], ["b"], ["c"], ["a", "b"], ["b", "c"], ["a", "c"]]),
    ],
)
def test_the_labels_show_what_they_are(labels, cells, wanted):
    assert labels(cells) == wanted


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "2", "5"],
        ["0.0", "1.0"],
        [str(number) for number in range(77)],
        ["Arts, Crafts", "Sport", "Paris, France", "Lyon, France"],
        ["very good", "good", "bad", "very bad"],
        ["[NEG]", "[POS]"],
        ["1.1", "1.10", "1.2", "2"] * 2,
        ["+", "-", "0"],
        ["spam", "spam", "-"],
        ["PER", "LOC", "-", "-"],
        ["$", "$$", "$$$"],
        ["v1.2", "1.2.3", "007"],
    ],
)
def test_classes_stay_as_they_were_typed(labels, cells):
    assert labels(cells) == cells


@pytest.mark.parametrize(
    ("cells", "problem_type", "wanted"),
    [
        (["1", "5"], REGRESSION, [1.0, 5.0]),
        (["3,2", "4"], REGRESSION, [3.2, 4.0]),
        (["3,2", "4"], MULTI, [["3", "2"], ["4"]]),
        (["very good", "bad"], MULTI, [["very good"], ["bad"]]),
        (["1.10", "1.1"], SINGLE, ["1.10", "1.1"]),
        (["a", "b", "a,b"], SINGLE, ["a", "b", "a,b"]),
    ],
)
def test_the_problem_type_can_be_given(labels, cells, problem_type, wanted):
    assert labels(cells, problem_type=problem_type) == wanted


@pytest.mark.parametrize(
    ("cells", "problem_type", "message"),
    [
        (["3,2", "4"], None, "'3,2' could be a number or a list. Set `problem_type`"),
        (["1,200", "900"], REGRESSION, "'1,200' is not a score"),
        (["1.1", "1.10", "2.5"], None, "'1.1' and '1.10' could be two classes or one score"),
        (["1.443,02", "999,50", "NA"], None, "'NA' is not a score"),
        (["$1.50", "$2.25", "€3.10"], None, "'€3.10' is not a score"),
        (["0.5", "1.5", "NA"], None, "'NA' is not a score"),
        (["[0.2, 0.8]", "[0.6, 0.4]"], None, "several scores a row"),
        (["a"], "ranking", "`problem_type` must be one of"),
    ],
)
def test_unclear_labels_are_refused(labels, cells, problem_type, message):
    with pytest.raises(DataError, match=message):
        labels(cells, problem_type=problem_type)


def test_a_decimal_comma_is_no_separator(save):
    path = save("a;b;3,2\nc;d;0,5\n")
    rows = read_labelled(path, source_column="1,2", target_column=3, problem_type=REGRESSION)[0]
    assert rows.to_dict() == {"pair": [["a", "b"], ["c", "d"]], "source": ["a | b", "c | d"], "label": [3.2, 0.5]}


def test_a_dash_among_classes_is_no_label(save):
    rows, report = read_labelled(save(table(["yes", "-", "no", "yes", "no", "-"])))
    assert rows.to_dict() == {"source": [f"text {n}" for n in (0, 2, 3, 4)], "label": ["yes", "no"] * 2}
    assert str(report) == "Read 4 rows.\nSkipped 2 rows: the label is '-' (first at row 2)."


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        (["\uff11", "0", "1"], ["1", "0", "1"]),
        (["\uff0d\uff14\uff0e\uff15", "2.25"], [-4.5, 2.25]),
        (["level\uff11", "level\uff12"], ["level\uff11", "level\uff12"]),
        (["very\xa0good", "bad", "very good"], ["very good", "bad", "very good"]),
    ],
)
def test_full_width_digits_and_no_break_spaces_make_no_class_of_their_own(labels, typed, plain):
    assert labels(typed) == plain


def test_two_spellings_of_one_number_are_named(save):
    assert "Kept '1', '1.0' as two classes" in str(read_labelled(save(table(["1", "0", "1.0"])))[1])


@settings(max_examples=30, derandomize=True)
@given(
    st.lists(st.integers(-(10**9), 10**9), max_size=4),
    st.sampled_from([",.", ".,", " ,", "\xa0,", "'."]),
    st.sampled_from(["{}", "${}", "{} €", "CHF {}"]),
)
def test_prices_are_scores_however_they_are_written(labels, cents, marks, form):
    prices = [each / 100 for each in (144_302, *cents)]
    assert labels(form.format(f"{price:,.2f}".translate(str.maketrans(",.", marks))) for price in prices) == prices


@pytest.mark.parametrize(
    ("header", "classes"), [("Same\t#1 Text\t#2 Text", "ny"), ("Same?\t1st text\t2nd text", "01"), ("", "01")]
)
def test_a_header_is_no_row_when_columns_are_given_by_number(save, header, classes):
    body = "".join(f"{classes[n % 2]}\tIt is {n} now.\tIt was {n} then.\n" for n in range(6))
    rows = read_labelled(save(f"{header}\n{body}", "a.txt"), source_column="2,3", target_column=1)[0]
    assert rows["label"] == list(classes * 3)


def test_the_last_row_counts_too(labels):
    assert labels(["1", "2"] * 600 + ["2.5"])[:2] == [1.0, 2.0]


def test_unclear_columns_are_shown_with_a_cell_each(save):
    with pytest.raises(DataError, match=r"among 1 \('3'\), 2 \('Gate found'\), 3 \('It was open.'\)"):
        read_labelled(save("3,Gate found,It was open.\n1,Van lost,It was red.\n"))


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.text("ab,'\"\\é😀[]", min_size=1), max_size=3, unique=True), max_size=4),
    st.sampled_from([repr, json.dumps]),
)
def test_any_printed_lists_are_read_back(labels, lists, printed):
    assert labels(map(printed, [["a", "b"], *lists])) == [["a", "b"], *lists]


@pytest.mark.parametrize(
    ("cells", "names", "wanted"),
    [(["[]", "['b', 'a']", "['b']"], ["a", "b"], [[0, 1], [0, 0]]), (["0.5", "1", "2"], ["score"], [2, 0.5])],
)
def test_token_ids(save, cells, names, wanted):
    rows = read_labelled(save(table(cells)))[0]
    assert label_names(rows) == names
    encoded = tokenize_labelled(rows.select([2, 0]), train_tokenizer(rows, "characters"), names)[0]
    assert encoded["labels"] == wanted and encoded.with_format("torch")[:]["labels"].is_floating_point()
