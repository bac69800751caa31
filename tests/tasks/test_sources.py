"""Each source that the docs name, laid out as its publisher has it, gives what the plain files give."""

import gzip
import io
import json
import shutil
import tarfile

import datasets
import pytest
from huggingface_hub import HfFileSystem

from tests.hub_server import REPO, Handler
from tests.tasks.conftest import write
from transformers_ut.data import DataError
from transformers_ut.tasks.agreement import Agreement
from transformers_ut.tasks.babi import Babi
from transformers_ut.tasks.lambada import Lambada
from transformers_ut.tasks.translation import Translation


def rows(kind, data, part=None, **options):
    task = kind(part or kind.parts[0], str(data), **options)
    task.load(0, 0)
    training = list(task.training)
    return training, list(task.validation), {name: list(test) for name, test in task.tests.items()}


def archive(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as files:
        for name, source in members.items():
            files.add(source, name)
    return path


def test_the_babi_archive(data, tmp_path):
    packed = archive(tmp_path / "babi_tasks_1-20_v1-2.tar.gz", {"tasks_1-20_v1-2": data / "tasks"})
    assert rows(Babi, packed, "joint") == rows(Babi, data, "joint")


def test_the_agreement_archive_as_it_is_now(data, tmp_path):
    members = {f"rnn_agr_simple/{path.name}": path for path in data.glob("numpred.*")}
    packed = archive(tmp_path / "rnn_agr_simple.tar.gz", members)
    assert rows(Agreement, packed) == rows(Agreement, data)
    write(tmp_path / "train", ["VBP\tthe doors"])
    archive(packed, members | {"rnn_agr_simple/numpred.train": tmp_path / "train"})
    assert rows(Agreement, packed)[0] == [{"text": "the doors", "label": 1}]


def test_the_lambada_archive_has_the_novels_in_an_archive_of_their_own(data, tmp_path):
    novels = archive(tmp_path / "train-novels.tar", {"train-novels": data / "train-novels"})
    packed = archive(tmp_path / "lambada-dataset.tar.gz", {path.name: path for path in (novels, *data.glob("lamb*"))})
    shutil.unpack_archive(packed, tmp_path / "unpacked", filter="data")
    assert rows(Lambada, packed) == rows(Lambada, tmp_path / "unpacked") == rows(Lambada, data)


def test_a_clone_of_multi30k(data, tmp_path):
    write(tmp_path / "data/task1/tok/train.lc.norm.tok.en", ["a dog runs ."])
    write(tmp_path / "data/task2/raw/train.1.en.gz", ["another task"])
    (raw := tmp_path / "data/task1/raw").mkdir()
    for path in (*data.glob("*.en"), *data.glob("*.de")):
        (raw / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes() + b"\n"))
    assert rows(Translation, tmp_path) == rows(Translation, data)
    shutil.copy(data / "val.en", raw)  # unpacked for a look, without its twin
    assert rows(Translation, tmp_path) == rows(Translation, data)


def test_wmt14_as_files(data, tmp_path):
    for ours, theirs in {"train": "train", "val": "newstest2013", "test_2016_flickr": "newstest2014"}.items():
        for language in ("en", "de"):
            shutil.copy(data / f"{ours}.{language}", tmp_path / f"{theirs}.{language}")
    assert rows(Translation, tmp_path) == rows(Translation, data)


def test_files_that_do_not_open_are_named(data, tmp_path):
    packed = archive(tmp_path / "cut.tar.gz", {"data": data})
    packed.write_bytes(packed.read_bytes()[:1500])
    (tmp_path / "numpred.val.gz").write_bytes(gzip.compress(b"VBZ\tthe key")[:-9])
    for source, cause in [
        (packed, "cut.tar.gz does not unpack"),
        (data / "numpred.val", "not a whole tar archive"),
        (tmp_path, "numpred.val.gz cannot be read"),
        ("rnn_agr_simple.tar.gz", "no such folder or archive"),
    ]:
        with pytest.raises(DataError, match=cause):
            rows(Agreement, source)


@pytest.fixture
def publish(hub, monkeypatch):
    """Puts a data set on the loopback Hub: its main branch, and the Hub's Parquet copy."""

    def snapshot(self, repo, revision):
        main, copy = hub.commits[repo]
        return copy if revision in ("refs/convert/parquet", copy[0]) else main

    def tree(self, repo, revision, folder):
        files = self.snapshot(repo, revision)[2]
        entries = [{"type": "file", "path": path, "size": len(files[path]), "oid": "0"} for path in files]
        folders = {path.rpartition("/")[0] for path in files} - {""}
        entries += [{"type": "directory", "path": path, "oid": "0"} for path in folders]
        if "recursive=true" not in self.path.lower():
            entries = [entry for entry in entries if entry["path"].rpartition("/")[0] == folder]
        self.reply([entry for entry in entries if entry["path"].startswith(folder)])

    def publish(name, main, copy=()):
        for files in (main, dict(copy)):
            hub.commit(name, "", {path: encoded(content) for path, content in files.items()})
        return name

    def encoded(content):
        if isinstance(content, str):
            return content.encode()
        datasets.Dataset.from_list(content).to_parquet(buffer := io.BytesIO())
        return buffer.getvalue()

    routes = (
        ("GET", f"/api/datasets/{REPO}/tree/(?P<revision>refs/convert/parquet|[^/]+)/?(?P<folder>.*)", "tree"),
        ("GET", f"/api/datasets/{REPO}(/revision/(?P<revision>.*))?", "info"),
        ("GET|HEAD", f"/datasets/{REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.*)", "resolve"),
    )
    for name, value in {"routes": routes, "snapshot": snapshot, "tree": tree}.items():
        monkeypatch.setattr(Handler, name, value)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
    monkeypatch.setattr(datasets.config, "HUB_DATASETS_URL", hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}")
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # It would ask the data set viewer's host.
    HfFileSystem.clear_instance_cache()
    yield publish
    HfFileSystem.clear_instance_cache()


def test_babi_on_the_hub_has_only_a_script_so_its_parquet_copy_is_read(publish):
    story = {"text": ["Mary went home.", "Where is Mary?"], "answer": ["", "home"], "supporting_ids": [[], ["1"]]}
    sizes = {"en-10k-qa1": 20, "en-qa1": 10, "hn-qa1": 2}
    copy = {
        f"{subset}/{split}/0000.parquet": [{"story": story}] * size
        for subset, size in sizes.items()
        for split in ("train", "test")
    }
    name = publish("facebook/babi_qa", {"README.md": "bAbI", "babi_qa.py": "raise SystemExit"}, copy)
    row = {"task": 1, "lines": ["where is mary", "mary went home"], "answer": "home", "supporting": [1]}
    assert rows(Babi, name, "qa1") == ([row] * 18, [row] * 2, {1: [row] * 20})
    assert rows(Babi, name, "qa1-1k")[0] == [row] * 9
    with pytest.raises(DataError, match=r"has no en-10k-qa2/train.*publisher's archive"):
        rows(Babi, name, "qa2")


def repository(subset, splits):
    files = {f"{subset}/{split}-00000-of-00001.parquet": content for split, content in splits.items()}
    data_files = [{"split": split, "path": f"{subset}/{split}-*"} for split in splits]
    header = json.dumps({"configs": [{"config_name": subset, "data_files": data_files}]})
    return files | {"README.md": f"---\n{header}\n---\n"}


def test_lambada_on_the_hub(publish):
    texts = {"train": "she opened the door " * 9, "validation": "she opened it", "test": "she saw it"}
    files = repository("plain_text", {split: [{"text": text, "domain": None}] for split, text in texts.items()})
    training, validation, tests = rows(Lambada, publish("cimec/lambada", files), context=8)
    assert training and len(validation) == 1 and tests == {"test": ["she saw it"], "control": []}


def test_wmt14_on_the_hub(publish):
    splits = {split: [{"translation": {"de": "Hund", "en": split}}] for split in ("train", "validation", "test")}
    training, validation, tests = rows(Translation, publish("wmt/wmt14", repository("de-en", splits)), subset="de-en")
    assert [*training, *validation, *tests["test"]] == [{"source": split, "target": "Hund"} for split in splits]
