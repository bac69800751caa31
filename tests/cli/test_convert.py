import json
import re
from pathlib import Path

import pytest
from transformers import PreTrainedTokenizerFast, pipeline

from tests import tiny
from tests.convert.original import Original
from tests.convert.sources import save
from tests.convert.t5 import save_t5


@pytest.fixture
def source(tmp_path):
    save_t5(tmp_path / "t5")
    return tmp_path / "t5"


@pytest.mark.slow
def test_the_command_folds_a_model_that_then_trains_and_is_pushed(command, source, tmp_path, hub):
    (tmp_path / "pairs.csv").write_text("source,target\na b,b a\nc d,d c\n")
    result = command("convert", source, "--output", tmp_path / "folded", "--layers-per-step", 2, "--fold", "first")
    assert (result.status, result.out) == (0, "") and "T5's layers 0, 1, without 2, 3" in result.err
    data = [f"--{role}={tmp_path / 'pairs.csv'}" for role in ("train", "validation")]
    settings = ["--from", tmp_path / "folded", "--halting", "act", "--max-steps", 1]
    push = ["--push-to-hub", "--hub-model-id", "me/folded"]
    assert command("train", *data, *settings, *push, "--output", tmp_path / "tuned").status == 0
    served = command("generate", "me/folded", "a b")
    assert served.status == 0 and served.out == command("generate", tmp_path / "tuned", "a b").out
    saved = json.loads(hub.files("me/folded")["config.json"])
    assert (saved["halting"], saved["layers_per_step"], saved["num_decoder_steps"]) == ("act", 2, 2)


@pytest.mark.slow
def test_albert_becomes_a_tagger_that_halts(command, tmp_path):
    save(tmp_path / "source", "AlbertForMaskedLM")
    (tmp_path / "source" / "README.md").write_text("---\nlicense: mit\n---\n")
    (tmp_path / "words.conll").write_text("a B-PER\nb O\n\nc O\na B-PER\n")
    assert command("convert", tmp_path / "source", "--output", tmp_path / "albert").status == 0
    data = [f"--{role}={tmp_path / 'words.conll'}" for role in ("train", "validation")]
    settings = ["--from", tmp_path / "albert", "--head=tagger", "--halting=confidence", "--halting-threshold=0.6"]
    schedule = ["--halting-patience", 1, "--max-steps", 25, "--learning-rate", 0.01]
    assert command("train", *data, *settings, *schedule, "--output", tmp_path / "tagger").status == 0
    tagger = pipeline("token-classification", model=str(tmp_path / "tagger"))
    assert [(found["word"], found["entity"]) for found in tagger("c a")] == [("a", "B-PER")]
    assert tagger.model(**tagger.tokenizer("c a", return_tensors="pt")).ponder_steps.min() == 1
    assert "come from `source`, whose licence is `mit`." in (tmp_path / "tagger" / "README.md").read_text()


def test_the_command_keeps_a_language_models_first_and_last_layers(command, tmp_path):
    save(tmp_path / "source", "LlamaForCausalLM", num_hidden_layers=7)
    words = ["convert", tmp_path / "source", "--output", tmp_path / "out", "--layers-per-step", 2]
    assert "--layers-per-step must divide the 7 layers" in command(*words).err
    result = command(*words, "--num-prelude-layers", 2, "--num-coda-layers", 1, "--halting", "act")
    assert result.status == 0 and "The block is layers 2, 5, without 3, 4." in result.err
    saved = json.loads((tmp_path / "out" / "config.json").read_text())
    fields = ("num_prelude_layers", "layers_per_step", "num_decoder_steps", "num_coda_layers", "halting")
    assert [saved[name] for name in fields] == [2, 2, 2, 1, "act"]


def test_the_command_asks_for_the_target_space_and_says_that_there_is_no_tokenizer(command, tmp_path):
    original = Original()
    del original.hparams["target_space_id"]
    words = ["convert", original.save(tmp_path / "run"), "--output", tmp_path / "out"]
    assert "Set --target-space-id" in command(*words).err
    result = command(*words, "--target-space-id", 0)
    assert result.status == 0 and "It has no tokenizer" in result.err
    assert (tmp_path / "out" / "model.safetensors").exists() and not (tmp_path / "out" / ".publishing").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("t5 --output t5", "t5 is not empty"),
        ("t5 --output t5/config.json", "is a file"),
        ("t5/config.json --output out", "is a file"),
        ("./none --output out", "no such folder"),
        ("me/none --output out", "is not a folder, nor a model on the Hub"),
        ("t5 --output out --target-space-id 0", "--target-space-id applies to tensor2tensor"),
        ("t5 --output out --num-coda-layers 1", "--num-coda-layers applies to Llama"),
        ("t5 --output out --layers-per-step 3", "--layers-per-step must divide"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(command, hub, source, monkeypatch, words, message):
    monkeypatch.chdir(source.parent)
    before = sorted(source.parent.rglob("*"))
    result = command("convert", *words.split())
    assert result.status == (2 if "argument --" in result.err else 1)  # as argparse has it
    assert result.err.startswith("error: ") and result.err.count("\n") == 1
    assert message in result.err and sorted(source.parent.rglob("*")) == before


@pytest.mark.slow
@pytest.mark.parametrize("first_to_fail", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_full_disk_gets_one_line_and_leaves_nothing(command, source, tmp_path, first_to_fail):
    resource = pytest.importorskip("resource", reason="Needs a limit on the size of files")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"{number:01000}" for number in range(500)])  # It is written last, so it must be largest.
    tokenizer.save_pretrained(source)
    assert command("convert", source, "--output", tmp_path / "whole").status == 0
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "whole" / first_to_fail).stat().st_size - 1, limits[1]))
    try:
        result = command("convert", source, "--output", tmp_path / "new" / "model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.status == 1 and re.fullmatch("error: The model cannot be saved in .*File too large.*\n", result.err)
    assert not (tmp_path / "new").exists()


def test_a_file_that_appears_meanwhile_is_kept(command, source, tmp_path, monkeypatch):
    theirs = tmp_path / "out" / "config.json"
    monkeypatch.setattr(PreTrainedTokenizerFast, "save_pretrained", lambda *_: theirs.write_text("theirs"))
    result = command("convert", source, "--output", theirs.parent)
    assert result.status == 1 and "config.json" in result.err
    assert list(theirs.parent.iterdir()) == [theirs] and theirs.read_text() == "theirs"


def test_stopped_while_moving_the_files_it_leaves_the_folder_as_it_was(command, source, tmp_path, monkeypatch):
    def replace(file, target, real=Path.replace):
        if file.name == "config.json":
            raise KeyboardInterrupt
        return real(file, target)

    (tmp_path / "out").mkdir()
    (tmp_path / "out" / ".gitattributes").touch()
    monkeypatch.setattr(Path, "replace", replace)
    assert command("convert", source, "--output", tmp_path / "out").status == 130
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".gitattributes"]
