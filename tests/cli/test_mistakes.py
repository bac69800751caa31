import ast
import json
import re
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
from transformers import PreTrainedConfig, Seq2SeqTrainingArguments

import transformers_ut.data
from transformers_ut.cli.early import setting_names
from transformers_ut.configuration_universal_transformer import PARTS, UniversalTransformerConfig
from transformers_ut.model.parts.registry import is_built_in
from transformers_ut.tasks.presets import TASKS
from transformers_ut.training.carry import Recipe

from .conftest import TINY


def cause(result):
    """The one line that says what went wrong. Only reports of reading may stand before it."""
    *before, line = result.err.splitlines()
    assert result.status != 0 and result.out == "" and line.startswith("error: ")
    assert all("Read " in report or report.startswith(("Kept ", "Scoring ")) for report in before)
    return line


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --train none.csv --output out", "none.csv: no such file"),
        ("train --train empty.csv --output out", "empty.csv is empty"),
        ("train --train DATA --output out --source-column x", "no column 'x'. Choose from 'input', 'output'"),
        ("train --train DATA --output out --lerning-rate 1", "unrecognized arguments: --lerning-rate"),
        (
            "train --train DATA --output out --hidden-size 30",
            "--num-attention-heads must be a divisor of --hidden-size",
        ),
        ("train --train DATA --output out --max-steps many", "--max-steps must be an integer, got 'many'"),
        ("train --train DATA --output out --metric-for-best-model f1", "must be one of loss, exact_match"),
        ("train --train DATA --output out --from MODEL --tokenizer words", "Leave out --tokenizer."),
        ("train --train DATA --output MODEL", "already holds a model. Choose another folder, or set --overwrite."),
        ("train --train DATA --output empty.csv", "is a file"),
        ("train --train DATA", "required: --output"),
        ("train --config none.yaml", "No such file or directory: 'none.yaml'"),
        ("train --config empty.csv", "must hold lines such as"),
        ("preview wide.csv", "Set --source-column and --target-column."),
        ("preview DATA DATA DATA", "Got 3 files"),
        ("generate . one", ". holds no model"),
        ("generate ./none one", "no such folder"),
        ("generate MODEL one --input DATA", "not both"),
        ("generate MODEL one --device moon", "The device moon cannot be used"),
        ("generate MODEL one --num-beams 0", "--num-beams: must be an integer of at least 1"),
        ("evaluate MODEL --data DATA --sweep 2", "must be above 0 and at most 1"),
        ("plot MODEL one --output a.gif", "must end in .png, .svg or .html"),
        ("plot MODEL one --output none/a.png", "there is no folder none"),
        (
            "train --train DATA --output out --head classifier --max-new-tokens 3",
            "--max-new-tokens does not apply to a",
        ),
        ("train --train DATA --output out --head causal --target-column 2", "--target-column does not apply"),
        ("train --train DATA --output out --paragraphs true", "--paragraphs does not apply"),
        ("train --train DATA --output out --streaming", "--streaming does not apply to --head seq2seq"),
        ("train --train none*.txt --output out --head causal", "none*.txt matches no file"),
        ("train --train DATA --output out --start-from MODEL", "unrecognized arguments: --start-from"),
        ("train --train DATA --output out --ponder-weight -1e-3", "--ponder-weight must be a number of at least 0"),
        ("generate MODEL one --seed 1", "--seed applies to sampling"),
        ("evaluate MODEL --data DATA --plot a.png --plot-metric f1", "must be one of exact_match"),
        ("generate MODEL one --import none.py", "none.py: no such file to import"),
        ("generate MODEL one --temperature 0", "must be a number above 0"),
        ("generate MODEL one --halting none --halting-threshold 0.5", "--halting-threshold has no effect"),
        ("evaluate MODEL --data DATA --sweep --sweep-steps 2", "not both"),
        ("train --train DATA --output out --untied --from MODEL", "Leave out --untied."),
        ("train --train DATA --output out --untied --num-encoder-steps 3", "must be equal"),
        ("train --train DATA --output out --learning-rate -1", "Invalid learning rate"),
        ("train --train DATA --output out --lr-scheduler-type steep", "steep is not a valid"),
        ("train --train DATA --output out --lr-scheduler-type cosine_with_min_lr", "min_lr"),
        ("calibrate MODEL --data DATA", "required: --max-drop"),
        ("calibrate MODEL --data DATA --max-drop -1", "--max-drop must be a number above 0"),
        ("calibrate MODEL --data DATA --max-drop 0.01", "rows would do, or a larger --max-drop"),
        ("evaluate MODEL --data none.csv", "none.csv: no such file"),
        ("generate MODEL one --pairs", "--pairs does not apply to a text-to-text model"),
        ("generate MODEL one --chat", "--chat"),
        ("export MODEL --output out --data DATA", "--data serves only to judge --int8"),
        ("generate MODEL one --halting none --halted-keys last", "--halted-keys has no effect"),
        ("dance", "invalid choice: 'dance'"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(command, model, data, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.csv").touch()
    (tmp_path / "wide.csv").write_text("left,middle,right\n1,2,3\n4,5,6\n")
    result = command(*({"MODEL": model, "DATA": data}.get(word, word) for word in words.split()))
    assert message in cause(result)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", lambda content: content[: len(content) // 2], "cut short or damaged"),
        ("model.safetensors", lambda content: b"", "cut short or damaged"),
        ("model.safetensors", None, "No weights load"),
        ("config.json", lambda content: content[:50], "has a damaged config"),
        ("config.json", lambda content: b'{"model_type": "t5"}', "not a Universal Transformer"),
        ("config.json", lambda content: content.replace(b'per_step": 1', b'per_step": 2'), "do not fit its config"),
        ("config.json", lambda content: b"[]", "config"),
        (
            "config.json",
            lambda content: content.replace(b'"architectures": [', b'"architectures": 3, "a": ['),
            "config",
        ),
        ("config.json", lambda content: content.replace(b'"float32"', b'"soup"'), "has a damaged config"),
        ("generation_config.json", lambda content: content[:50], "generation_config.json is damaged"),
        ("generation_config.json", lambda content: b"[]", "generation_config.json is damaged"),
        ("tokenizer_config.json", lambda content: content[:50], "No tokenizer loads"),
        ("tokenizer_config.json", lambda content: b'{"model_max_length": "far"}', "No tokenizer loads"),
        ("generation_config.json", lambda content: b"{}", "has no decoder_start_token_id"),
        ("generation_config.json", lambda content: b'{"bos_token_id": 0, "num_beams": "4"}', "must be a number"),
        ("tokenizer_config.json", None, "has no tokenizer_config.json"),
        ("tokenizer.json", lambda content: content[:50], "No tokenizer loads"),
    ],
)
def test_a_damaged_model(command, model, tmp_path, name, change, message):
    path = shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("checkpoints")) / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    assert message in cause(command("generate", path.parent, "one"))


def test_a_damaged_index_of_shards(command, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("checkpoints", "*.safetensors"))
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {')
    assert "cut short or damaged" in cause(command("generate", folder, "one"))


def test_standard_input_in_another_encoding(command, model):
    assert "Line 2 of standard input" in cause(command("generate", model, stdin="one\ncafé\n".encode("cp1252")))


def test_a_huge_line_on_standard_input(command, model):
    assert "standard input, line 1" in cause(command("generate", model, stdin=b"a" * 10**7))


def test_a_name_that_is_no_folder_and_not_on_the_hub(command, hub):
    assert "me/none is not a folder, nor a model on the Hub" in cause(command("generate", "me/none", "one"))


def test_the_early_check_knows_every_setting():
    owners = (UniversalTransformerConfig, Seq2SeqTrainingArguments, Recipe)
    names = {field.name for owner in owners for field in fields(owner)} - {
        each.name for each in fields(PreTrainedConfig)
    }
    built_in = [part for parts in PARTS.values() for part in parts.values() if is_built_in(part)]
    assert names.union(*(part.settings for part in built_in)) <= setting_names(of_tasks=False)
    assert {field.name for task in TASKS.values() for field in fields(task)} <= setting_names(of_tasks=True)
    assert not {"epochs", "lr", "batch_size", "length"} & setting_names(of_tasks=False)


def test_the_users_own_words_are_not_turned_into_flags(command, data):
    assert "'`a b` or ` vocab_size'" in cause(command("preview", data, "--source-column", "`a b` or ` vocab_size"))


@pytest.mark.parametrize("mark", ["  ", " => ", " OUT: "])
def test_the_mend_in_a_refusal_works_as_it_is_shown(command, tmp_path, mark):
    (tmp_path / "a.dict").write_text(f';;; two words\n"MARK{mark}M AA1 R K\nELM{mark}EH1 L M\n')
    shown = re.search("Set --delimiter to '(.+)' to split", cause(command("preview", tmp_path / "a.dict")))[1]
    assert '{"source": "ELM", "target": "EH1 L M"}' in command("preview", tmp_path / "a.dict", "--delimiter", shown).out


def test_the_readers_mark_every_option_that_they_name_so_that_it_shows_as_a_flag():
    bare = re.compile(r"[Ss]et (header|delimiter|encoding|paragraphs|max_|vocab_size)| (source|target)_column")
    for path in Path(transformers_ut.data.__file__).parent.glob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        assert not [text for text in texts if "\n" not in text and bare.search(text)]


def test_a_diverged_run_ends_with_its_cause_on_a_line_below_the_bar(command, data, tmp_path):
    flags = [*TINY, "--learning-rate", 1e30, "--warmup-steps", 0]
    status, _, err = command("train", "--train", data, "--output", tmp_path, *flags)
    assert status == 1 and "%|" in err and err.splitlines()[-1].startswith("error: Training has diverged")


def on_purpose(*_):
    raise ValueError("This cannot happen.")


@pytest.mark.parametrize("bug", [on_purpose, lambda *_: int("x"), lambda *_: json.loads("{"), lambda *_: [][0]])
def test_a_bug_of_ours_keeps_its_traceback(command, data, monkeypatch, bug):
    monkeypatch.setitem(globals(), "__name__", "transformers_ut.somewhere")
    monkeypatch.setattr("transformers_ut.cli.commands._read", bug)
    with pytest.raises((ValueError, IndexError)):
        command("preview", data)
