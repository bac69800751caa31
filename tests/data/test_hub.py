"""Parquet files, folders, and names, with a folder standing in for the Hub."""

import datetime

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from transformers_ut.data import DataError, read_labelled, read_pairs

TRANSLATIONS = {"id": [1, 2], "translation": [{"de": "Hund", "en": "dog"}, {"de": None, "en": "cat"}]}


def test_parquet(tmp_path):
    pq.write_table(pa.table({"input": ["007", None], "output": [7, 8]}), tmp_path / "data.parquet")
    dataset, report = read_pairs(tmp_path / "data.parquet")
    assert dataset.to_list() == [{"source": "007", "target": "7"}]
    assert "no source (first at row 2)" in str(report)


@pytest.mark.parametrize(
    ("column", "text"),
    [
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array([3.0]), "3"),
        (pa.array([0]), "0"),
        (pa.array([False]), "false"),
        (pa.array([datetime.date(2017, 6, 9)]), "2017-06-09"),
        (pa.array(["été".encode()]), "été"),
        (pa.array(["007"]).dictionary_encode(), "007"),
    ],
)
def test_a_typed_cell_is_spelled_as_people_write_it(tmp_path, column, text):
    pq.write_table(pa.table({"input": ["a"], "output": column}), tmp_path / "data.parquet")
    assert read_pairs(tmp_path / "data.parquet")[0]["target"] == [text]


def test_a_column_that_datasets_has_no_type_for_is_left_out(tmp_path):
    extra = pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))
    pq.write_table(pa.table({"input": ["a"], "output": ["b"], "extra": extra}), path := tmp_path / "data.parquet")
    assert read_pairs(path)[0][0] == {"source": "a", "target": "b"}
    assert read_labelled(path)[0][0] == {"source": "a", "label": "b"}


def test_parquet_refusals(tmp_path):
    path = tmp_path / "data.parquet"
    pq.write_table(pa.table({"input": [["a"]], "output": ["b"]}), path)
    with pytest.raises(DataError, match="row 1: 'input' holds several values"):
        read_pairs(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match="not a whole Parquet file"):
        read_pairs(path)


def test_a_name_with_a_subset_and_a_split(tmp_path, monkeypatch):
    pq.write_table(pa.table(TRANSLATIONS), tmp_path / "valid.parquet")
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- config_name: de-en\n  data_files:\n  - split: validation\n    path: valid.parquet\n---\n"
    )
    for function in ("load_dataset", "load_dataset_builder"):
        real = getattr(datasets, function)
        monkeypatch.setattr(
            datasets, function, lambda name, *a, real=real, **k: real({"me/pets": str(tmp_path)}[name], *a, **k)
        )
    dataset, _ = read_pairs("me/pets", subset="de-en", split="validation", source_column="en")
    assert dataset.to_list() == [{"source": "dog", "target": "Hund"}]
    with pytest.raises(DataError, match=r"train.*validation"):
        read_pairs("me/pets", subset="de-en")
    with pytest.raises(DataError, match="me/typo is not a file, nor a data set on the Hub"):
        read_pairs("me/typo")


def test_a_data_set_of_csv_files_is_not_retyped(tmp_path):
    (tmp_path / "train-1.csv").write_text("source,target\n007,1.10\n")
    (tmp_path / "train-2.csv").write_text("source,target\n008,NA\n")
    (tmp_path / "test.csv").write_text("source,target\n009,null\n")
    assert read_pairs(tmp_path)[0].to_dict() == {"source": ["007", "008"], "target": ["1.10", "NA"]}
    assert read_pairs(tmp_path, split="test")[0].to_dict() == {"source": ["009"], "target": ["null"]}
    with pytest.raises(DataError, match="no split 'dev', only train, test"):
        read_pairs(tmp_path, split="dev")


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: datasets.DatasetDict(train=dataset)])
def test_a_folder_from_save_to_disk(tmp_path, wrap):
    wrap(datasets.Dataset.from_dict(TRANSLATIONS)).save_to_disk(tmp_path)
    assert read_pairs(tmp_path)[0].to_list() == [{"source": "Hund", "target": "dog"}]


def test_an_empty_folder(tmp_path):
    with pytest.raises(DataError, match="is not a data set"):
        read_pairs(tmp_path)
