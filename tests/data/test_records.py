import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transformers_ut.data import DataError, records

ONE, TWO = '{"source": "007", "target": 1.10}', '{"target": "null", "source": true}'
SAME = {
    "lines": f"{ONE}\n{TWO}\n",
    "lines with gaps and commas": f"\ufeff{ONE},\r\n  \r\n{TWO},\r\n",
    "list": f"[{ONE}, {TWO}]",
    "list on many lines": f"[\n{ONE},\n{TWO}\n]\n",
    "list under a key": f'{{"version": 1, "data": [{ONE}, {TWO}]}}',
    "list of lists": '[["007", 1.10], [true, "null"]]',
    "a list a line": '["007", 1.10]\n[true, "null"]',
    "columns": '{"Input": ["007", true], "Output": [1.10, "null"]}',
    "pandas columns": '{"source": {"0": "007", "1": true}, "target": {"0": 1.10, "1": "null"}}',
    "pandas split": '{"columns": ["source", "target"], "index": [0, 1], "data": [["007", 1.10], [true, "null"]]}',
}


@pytest.mark.parametrize("name", ["data.json", "data.jsonl"])
@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_every_layout_keeps_the_spelling_of_values(read, content, name):
    assert read(content, name)[0] == [("007", "1.10"), ("true", "null")]


def test_missing_values_are_counted(read):
    content = f'{{"target": "a"}}\n{{"source": null, "target": "a"}}\n{{"source": "a", "target": NaN}}\n{ONE}'
    pairs, report = read(content, "data.jsonl")
    assert pairs == [("007", "1.10")]
    assert report.skipped == {"no source": 2, "no target": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{ONE}\n{TWO}\n{ONE[:15]}", "line 3: not valid JSON"),
        (f"// exported\n{ONE}\n", "line 1: not valid JSON .* at '// exported'"),
        (f"```json\n{ONE}\n```", "line 1: not valid JSON .* at '```json'"),
        (f"[\n{ONE},]", "line 2: not valid JSON"),
        ('{"source": ["a", "b"], "target": "c"}', "'source' holds several values"),
        ('{"source": ["a", "b"], "target": ["c"]}', "source has 2, target has 1"),
        (f'{{"train": [{ONE}], "test": [{TWO}]}}', "several lists of records: train, test"),
        ('{"source": "\\ud83d", "target": "c"}', "half a character"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "found no pairs"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals_name_the_cause(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content, "data.json")


def test_json_has_a_size_limit_that_json_lines_does_not(read, monkeypatch):
    monkeypatch.setattr(records, "MAX_JSON_CHARACTERS", 50)
    with pytest.raises(DataError, match="Save it as JSON Lines"):
        read(SAME["list"], "data.json")
    assert len(read(SAME["lines"], "data.json")[0]) == 2


text = st.text(min_size=1).map(lambda text: unicodedata.normalize("NFC", text.strip())).filter(bool)


@pytest.mark.slow
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(text, text), min_size=1, max_size=4), st.booleans())
def test_any_text_is_read_back(read, pairs, ensure_ascii):
    lines = [json.dumps({"source": source, "target": target}, ensure_ascii=ensure_ascii) for source, target in pairs]
    assert read("\n".join(lines), "data.jsonl")[0] == pairs


def test_a_short_file_of_signs_is_read_as_utf_8(read):
    assert read("source,target\n¬p→q,¬p→q\n")[0] == [("¬p→q", "¬p→q")]
