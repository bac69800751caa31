import pytest

from transformers_ut.data import DataError


def first_pair(read, names, **options):
    cells = [f"{number}." for number in range(1, names.count(",") + 2)]
    source, target = read(f"{names}\n{','.join(cells)}\n", header=True, **options)[0][0]
    return int(source[0]), int(target[0])


@pytest.mark.parametrize(
    ("names", "options", "numbers"),
    [
        ("tgt,note,src", {}, (3, 1)),
        ("Target Text,Input-Text,score", {}, (2, 1)),
        ("source,input,output", {}, (2, 3)),
        ("target,anything", {}, (2, 1)),
        ("id,messy,tidy", {}, (2, 3)),
        ("source,target", {"source_column": "target"}, (2, 1)),
        ("a,b,c", {"source_column": "C", "target_column": "a"}, (3, 1)),
        ("a,b,c", {"source_column": 2, "target_column": "3"}, (2, 3)),
        ("en,id", {"source_column": "en", "target_column": "id"}, (1, 2)),
        ("a,A,b", {"source_column": "A", "target_column": "a"}, (2, 1)),
    ],
)
def test_columns_are_found(read, names, options, numbers):
    assert first_pair(read, names, **options) == numbers


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ("a,b,c", {}, r"among 'a' \('1.'\), 'b' \('2.'\), 'c' \('3.'\). Set `source_column` and `target_column`"),
        ("id,target", {}, "cannot tell which columns"),
        ("source,source,target", {}, "cannot tell which columns"),
        ("source,target,input,output", {}, "cannot tell which columns"),
        ("source,target", {"source_column": "sorce"}, "no column 'sorce'. Choose from 'source', 'target'"),
        ("a,b", {"source_column": 0}, "no column 0"),
        ("a,a,b", {"source_column": "a"}, "2 columns named 'a'"),
        ("a,b", {"source_column": "a", "target_column": 1}, "the same column"),
    ],
)
def test_unclear_columns_are_refused(read, names, options, message):
    with pytest.raises(DataError, match=message):
        first_pair(read, names, **options)


def test_the_direction_of_a_translation_is_reported_and_can_be_chosen(read):
    content = '{"url": "x", "translation": {"de": "Hund", "en": "dog"}}\n'
    pairs, report = read(content, "data.jsonl")
    assert pairs == [("Hund", "dog")]
    assert "'translation.de' as the source and 'translation.en' as the target" in str(report)
    assert read(content, "data.jsonl", source_column="en")[0] == [("dog", "Hund")]
