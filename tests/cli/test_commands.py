import inspect
import json
import re
import shutil
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
from datasets import Dataset
from transformers import pipeline

from tests import tiny
from transformers_ut import (
    UniversalTransformerConfig,
    UniversalTransformerForCausalLM,
    UniversalTransformerForSequenceClassification,
    UniversalTransformerForTokenClassification,
)
from transformers_ut.cli.parser import parse
from transformers_ut.configuration_universal_transformer import PARTS
from transformers_ut.data.symbols import symbol_tokenizer
from transformers_ut.inference.settings import part_settings
from transformers_ut.training.carry import Recipe

from .conftest import TINY

PNG = b"\x89PNG"


def test_train_leaves_curves_that_the_card_shows(model):
    assert (model / "learning-curves.png").read_bytes().startswith(PNG)
    assert "(learning-curves.png)" in (model / "README.md").read_text()


def test_train_takes_a_yaml_file_under_its_flags(command, data, tmp_path):
    (tmp_path / "run.yaml").write_text(
        f"train: {data}\noutput: {tmp_path / 'model'}\ntokenizer: words\ndropout: 0.3\nhidden_size: 64\n"
        "label_smoothing_factor: 1e-1\neval_strategy: no\nlogging-strategy: no\ndisable_tqdm: true\nrun_name:\n"
        "lr_scheduler_type: cosine_with_min_lr\nlr_scheduler_kwargs: {min_lr_rate: 0.1}\n"
    )
    status, out, err = command("train", "--config", tmp_path / "run.yaml", *TINY, "--halting_bias", "-1.5")
    config = json.loads((tmp_path / "model/config.json").read_text())
    assert status == 0
    assert [config[name] for name in ("hidden_size", "dropout", "label_smoothing", "halting_bias")] == [
        16,
        0.3,
        0.1,
        -1.5,
    ]
    assert out.split()[:3] == ["rows", "1", "exact_match"]  # and no log before it
    assert "1 row held out from" in err and "Drew no learning curves" in err


@pytest.mark.slow
def test_train_scores_on_a_split_of_the_data_set(command, data, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.csv").write_bytes(data.read_bytes())
    (tmp_path / "set/test.csv").write_text("input,output\none,1\ntwo,2\n")
    words = ["train", "--train", tmp_path / "set", "--validation-split", "test", "--output", tmp_path / "model"]
    status, out, err = command(*words, *TINY, "--logging-strategy", "no", "--eval-strategy", "no")
    assert (status, out.split()[:2]) == (0, ["rows", "2"]) and " on 4 rows" in err


@pytest.mark.slow
def test_train_pushes_the_model_and_nothing_else(command, data, tmp_path, hub):
    (tmp_path / "private.txt").write_text("mine")
    flags = ["--push-to-hub", "--hub-model-id", "me/words", "--overwrite"]
    assert command("train", "--train", data, "--output", tmp_path, *TINY, *flags).status == 0
    files = hub.files("me/words")
    assert set(files) == {path.name for path in tmp_path.glob("[!.]*")} - {"private.txt", "checkpoints"}
    assert {"learning-curves.png", "modeling_universal_transformer.py"} <= set(files)
    assert b"model='me/words'" in files["README.md"] and b"| exact match |" in files["README.md"]
    local = pipeline("text2text-generation", model=str(tmp_path))("one")[0]["generated_text"]
    assert command("generate", "me/words", "one").out == local.replace("\n", r"\n") + "\n"


def test_generate_treats_texts_as_the_readers_do(command, model):
    result = command("generate", model, " one ", "--num-beams", 2, "cafe\u0301", "ten")
    assert result == (0, "1\n007\n1\\n0\n", "")


def test_a_text_may_start_with_a_dash():
    assert parse(["generate", "model", "--num-beams", "2", "--", "-x", "--help", "y"]).texts == ["-x", "--help", "y"]


def test_generate_keeps_the_lines_of_standard_input(command, model):
    assert command("generate", model, stdin="\ufeffone\r\n\r\ncafé".encode()).out == "1\n\n007\n"


def test_generate_reads_a_file(command, model, data):
    assert command("generate", model, "--input", data).out == "1\n2\n007\n1\\n0\n"


def test_evaluate_writes_a_table_or_json(command, model, tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    (tmp_path / "b.txt").write_text("1\n22\n")
    words = ["evaluate", model, "--data", tmp_path / "a.txt", tmp_path / "b.txt"]
    results = json.loads(command(*words, "--json").out)
    assert (results["rows"], results["exact_match"], results["token_accuracy"]) == (2, 0.5, 2 / 3)
    table = {line.split()[0]: line.split()[1:] for line in command(*words).out.splitlines()}
    assert table["token_accuracy"] == ["0.6667"] and table["chrf"][1] == results["chrf_signature"]


def test_evaluate_sweeps_and_draws(command, model, data, tmp_path):
    out = command("evaluate", model, "--data", data, "--sweep", 1e-9, 0.99, "--plot", tmp_path / "sweep.svg").out
    head, low, high = (line.split() for line in out.splitlines()[:3])
    assert (head[:3], low[:2], high[2]) == (
        ["halting_threshold", "mean_steps", "exact_match"],
        ["1e-09", "1.00"],
        "1.0000",
    )
    assert "<svg" in (tmp_path / "sweep.svg").read_text()


def test_calibrate_shows_the_sweep_and_saves_its_choice(command, model, data, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers_ut.inference.calibration._ENOUGH_SECONDS", 0)
    folder = shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("checkpoints"))
    sweep = json.loads(command("evaluate", folder, "--data", data, "--sweep", "--json").out)
    status, out, err = command("calibrate", folder, "--data", data, "--max-drop", 1.5, "--plot", tmp_path / "a.svg")
    head, *rows = (line.split() for line in out.splitlines())
    assert status == 0 and "on 4 rows, and the best setting's 2." in err
    assert head[-5:] == ["exact_match", "merit", "ms_per_row", "ms_noise", "chosen"]
    assert [row[0] for row in rows] == [result["halting"] for result in sweep]
    (chosen,) = (row for row in rows if row[-1] == "*")
    assert f"{json.loads(command('evaluate', folder, '--data', data, '--json').out)['mean_steps']:.2f}" == chosen[-6]
    assert "fixed depth" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(("name", "mark"), [("a.png", PNG), ("a.html", b"<html")])
def test_plot(command, model, tmp_path, name, mark):
    assert command("plot", model, "one", "--output", tmp_path / name, "--num-decoder-steps", 1)[:2] == (0, "")
    assert mark in (tmp_path / name).read_bytes()


def test_preview_keeps_text_and_reports_with_flags(command, tmp_path):
    (tmp_path / "a.csv").write_bytes("007;1.10\r\n;\r\nGrüße;NA\r\n".encode("cp1252"))
    status, out, err = command("preview", tmp_path / "a.csv")
    assert (status, out) == (0, '{"source": "007", "target": "1.10"}\n{"source": "Grüße", "target": "NA"}\n')
    assert "Skipped 1 row" in err and "set --encoding." in err and "set --header to true." in err
    flags = ["--header", "true", "--source-column", "2", "--target-column", "007", "--delimiter", ";"]
    assert json.loads(command("preview", tmp_path / "a.csv", *flags).out) == {"source": "NA", "target": "Grüße"}


def test_columns_and_chats_reach_the_command(command, tmp_path):
    (tmp_path / "a.tsv").write_text("go\twent\tPAST\nsee\tsees\t3SG\n")
    out = command("preview", tmp_path / "a.tsv", "--source-column", "1,3", "--target-column", 2, "--header", "no").out
    assert json.loads(out.splitlines()[0]) == {"source": "go | PAST", "target": "went"}
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": turns}))
    assert json.loads(command("preview", tmp_path / "a.jsonl").out) == {"source": "hi", "target": "hello"}


@pytest.mark.slow
def test_a_tagger_from_conll_to_its_picture(command, model, tmp_path):
    file, tagger = tmp_path / "a.txt", tmp_path / "out"
    file.write_text("one I-NUM\nto O\ntwo I-NUM\n\nto O\nten I-NUM\n")
    flags = [
        "--head",
        "tagger",
        "--from",
        model,
        "--max-steps",
        30,
        "--learning-rate",
        0.01,
        "--logging-strategy",
        "no",
    ]
    assert command("train", "--train", file, "--validation", file, "--output", tagger, *flags)[0] == 0
    assert command("generate", tagger, "--input", file).out == "B-NUM O B-NUM\nO B-NUM\n"
    head, row = command("evaluate", tagger, "--data", file, "--sweep", 0.99).out.splitlines()
    assert (head.split()[2], row.split()[2]) == ("entity_f1", "1.0000")
    assert command("plot", tagger, "to ten", "--output", tmp_path / "a.html").status == 0
    assert "B-NUM" in (tmp_path / "a.html").read_text()


def test_sampling_repeats_with_its_seed(command, model):
    draws = [command("generate", model, *["one"] * 8, "--temperature", 9, "--seed", seed).out for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.slow
def test_reproduce_takes_settings_as_flags_and_prints_a_line_for_each_run(command, tmp_path):
    sizes = ["--length", 3, "--validation-length", 3, "--test-length", 4, "--validation-rows", 2, "--test_rows", 2]
    result = command("reproduce", "reverse", "--output", tmp_path, "--models", "fixed", "--seeds", 1, 2, *sizes, *TINY)
    header, *rows = (line.split() for line in result.out.splitlines())
    assert result.status == 0 and "sequence_accuracy" in header
    assert [row[:3] for row in rows] == [["reverse", "fixed", "1"], ["reverse", "fixed", "2"]]


def test_version(command):
    assert command("--version") == (0, f"transformers-ut {version('transformers-ut')}\n", "")


def test_evaluate_scores_the_test_split_of_a_data_set(command, model, data, tmp_path):
    (tmp_path / "train.csv").write_bytes(data.read_bytes())
    assert "no split 'test'" in command("evaluate", model, "--data", tmp_path).err
    (tmp_path / "test.csv").write_text("input,output\none,1\ntwo,22\n")
    scores = [
        json.loads(command("evaluate", model, "--data", tmp_path, "--json", *more).out)
        for more in ([], ["--split=train"])
    ]
    assert [(each["rows"], each["exact_match"]) for each in scores] == [(2, 0.5), (4, 1)]


def test_evaluate_sweeps_the_depth_under_another_rule(command, model, data, tmp_path):
    flags = ["--sweep-steps", 1, 2, 5, "--halting", "none", "--plot", tmp_path / "depth.svg"]
    head, *rows = (line.split() for line in command("evaluate", model, "--data", data, *flags).out.splitlines()[:4])
    assert head[:3] == ["steps", "mean_steps", "exact_match"]
    assert [row[:2] for row in rows] == [["1", "1.00"], ["2", "2.00"], ["5", "5.00"]]
    assert "against depth" in (tmp_path / "depth.svg").read_text()


def test_untied_gives_each_step_its_layers_and_no_untrained_rule_is_switched_on(command, data, tmp_path):
    flags = [*TINY, "--layers-per-step", 2, "--halting", "confidence", "--halting-in-training", "--untied"]
    flags += ["--halting-patience", 1]
    status, _, err = command("train", "--train", data, "--output", tmp_path, *flags)
    config = json.loads((tmp_path / "config.json").read_text())
    assert status == 0 and "without --halting, --halting-in-training" in err
    names = ("layers_per_step", "num_encoder_steps", "num_decoder_steps", "halting")
    assert [config[name] for name in names] == [4, 1, 1, "none"]
    assert (
        "do not fit its config with the given --halting" in command("generate", tmp_path, "a", "--halting", "act").err
    )


RULE = """
from transformers_ut import HaltingRule, Verdict, register_halting_rule

class After(HaltingRule):
    settings = {"stop_after": 2}

    def __init__(self, config):
        super().__init__(config)
        self.after = config.stop_after

    @classmethod
    def check(cls, config):
        if config.part_settings()["stop_after"] < 1:
            raise ValueError("`stop_after` must be at least 1.")

    def forward(self, step, memory):
        return Verdict(step.number >= self.after, memory)

register_halting_rule("after", After)
"""


def test_an_imported_part_and_its_settings_are_flags(command, model, data, tmp_path, monkeypatch):
    monkeypatch.setitem(PARTS, "halting", dict(PARTS["halting"]))
    (file := tmp_path / "json.py").write_text(RULE)  # must not hide the module of this name
    rule = ["--import", file, "--halting", "after", "--stop-after"]
    assert json.loads(command("evaluate", model, "--data", data, "--json", *rule, 1).out)["mean_steps"] == 1
    assert inspect.getsourcefile(PARTS["halting"]["after"]) == str(file) and __import__("json") is json
    training = ["train", "--train", data, "--output", tmp_path / "model", *TINY, *rule]
    assert command(*training, 0).err.endswith("error: --stop-after must be at least 1.\n")
    assert command(*training, 1).status == 0
    assert json.loads((tmp_path / "model/config.json").read_text())["stop_after"] == 1
    file.write_text(RULE.replace(">= self.after", "> self.after - 1"))
    assert command(*training, 1, "--overwrite").status == 0
    assert [path.name for path in (tmp_path / "model").glob("custom_*")] == ["custom_halting.py"]
    assert "> self.after - 1" in (tmp_path / "model/custom_halting.py").read_text()


def test_inputs_can_be_cut_elsewhere_than_in_training(command, model):
    result = command("generate", model, "onetwo", "--max-source-length", 4)
    assert result.out == "1\n" and "Cut 1 input to 4 tokens" in result.err


def test_a_model_that_carries_a_part_opens_only_with_trust(command, data, tmp_path, monkeypatch):
    built_in = dict(PARTS["halting"])
    monkeypatch.setitem(PARTS, "halting", dict(built_in))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (file := tmp_path / "rule.py").write_text(RULE)
    flags = ["--import", file, "--halting", "after", "--stop-after", 1]
    assert command("train", "--train", data, "--output", tmp_path / "model", *TINY, *flags).status == 0
    file.unlink()
    PARTS["halting"] = dict(built_in)
    scoring = ["evaluate", tmp_path / "model", "--data", data, "--json"]
    assert "pass --trust-remote-code when you load it." in command(*scoring).err and "after" not in PARTS["halting"]
    assert json.loads(command(*scoring, "--halting", "none").out)["mean_steps"] == 2
    assert json.loads(command(*scoring, "--trust-remote-code").out)["mean_steps"] == 1
    PARTS["halting"] = dict(built_in)
    tuning = ["--from", tmp_path / "model", "--trust-remote-code", "--max-steps", 1]
    assert command("train", "--train", data, "--output", tmp_path / "tuned", *tuning).status == 0


def test_huginns_recipe_trains_and_exits_early_at_loading(command, tmp_path):
    (text := tmp_path / "book.txt").write_text("one two\nsix ten\ntwo six\n")
    manual = (Path(__file__).parents[2] / "docs/your-file.md").read_text()
    recipe = re.search(r"--output huginn (.+?)```", manual, re.S)[1].replace("\\", "").split()
    recipe += ["--head=causal", "--num-decoder-steps=6", "--backprop-steps=2", "--hidden-size=16", "--max-steps=2"]
    assert command("train", "--train", text, "--output", tmp_path / "loop", *recipe).status == 0
    config = json.loads((tmp_path / "loop/config.json").read_text())
    assert [config[name] for name in ("input_injection", "state_init", "backprop_steps")] == ["concat", "random", 2]

    def scores(*flags):
        return json.loads(command("evaluate", tmp_path / "loop", "--data", text, "--json", *flags).out)

    assert scores() == scores() and scores()["mean_steps"] == 6
    assert scores("--halting", "kl", "--halting-threshold", 0.01, "--halted-keys", "last")["mean_steps"] < 6
    assert command("generate", tmp_path / "loop", "one", "--cache-steps", 2).out.startswith("one")
    assert command("train", "--train", text, "--output", tmp_path / "untied", *recipe, "--untied").status == 0


def test_the_help_names_only_real_settings_and_all_of_the_puzzles(command):
    loop, _, puzzles = command("train", "--help").out.partition("the loop:")[2].partition("puzzles, with")
    loop, puzzles = (
        {flag.replace("-", "_") for flag in re.findall(r"^  --([\w-]+)", group, re.M)}
        for group in (loop.partition("--ponder-warmup-steps")[0], puzzles.partition("\nreading")[0])
    )
    assert len(loop) > 10 and loop <= {*dir(UniversalTransformerConfig), *part_settings()}
    assert puzzles == {"grid_shape", "position_embedding", *(field.name for field in fields(Recipe))}


def test_a_chats_answer_streams_on_a_terminal(command, tmp_path, monkeypatch):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for message in messages %}a {{ message.content }} b {% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    tiny.model(UniversalTransformerForCausalLM, eos_token_id=None).save_pretrained(tmp_path)
    words = ["generate", tmp_path, "c d", "e", "--chat", "--max-new-tokens", 4]
    piped, pieces = command(*words), []
    with monkeypatch.context() as terminal:
        terminal.setattr("sys.stdout", SimpleNamespace(isatty=lambda: True, write=pieces.append, flush=lambda: None))
        assert command(*words).status == piped.status == 0
    assert "".join(pieces) == piped.out and piped.out.count("\n") == 2 and len(list(filter(None, pieces))) > 4


def test_typed_texts_reach_a_head_as_its_reader_would_give_them(command, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers_ut.inference.evaluation.generate", lambda _, __, texts: map(repr, texts))
    rows = Dataset.from_dict({"source": [" -"], "solution": [" -"]})
    labels = {"id2label": {0: " ", 1: "-"}, "finetuning_task": "symbols"}
    for part in (tiny.model(UniversalTransformerForTokenClassification, **labels), symbol_tokenizer(rows)):
        part.save_pretrained(tmp_path / "maze")
    for part in (tiny.model(UniversalTransformerForSequenceClassification), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "pairs")
    assert command("generate", tmp_path / "maze", "--", " -", "- ").out == "' -'\n'- '\n"
    assert command("generate", tmp_path / "pairs", "--pairs", stdin=b" a b | c\n").out == "('a b', 'c')\n"


def test_export_judges_8_bits_on_the_inputs_of_a_file(command, model, data, tmp_path, monkeypatch):
    given = {}
    monkeypatch.setattr("transformers_ut.export.export", lambda *_, **options: given.update(options))
    assert command("export", model, "--output", tmp_path, "--int8", "--data", data, "--source-column", 2).status == 0
    assert given["int8"] and list(given["texts"]) == ["1", "2", "007", "1\n0"]


@pytest.mark.parametrize("flags", [[], ["--streaming"]])
def test_a_corpus_is_any_files_and_globs(command, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    for name in ("a.txt", "b.txt", "c.md", "held-1.md", "held-2.md"):
        Path(name).write_text(f"{name} one\ntwo\n")
    books = ["--head", "causal", "--running-text"]
    shown = [json.loads(line) for line in command("preview", "*.txt", "c.md", *books).out.splitlines()]
    assert "".join(row["source"] + "|" * (not row["goes_on"]) for row in shown) == "".join(
        f"{name} one\ntwo|" for name in ("a.txt", "b.txt", "c.md")
    )
    tiny = ["--hidden-size", 8, "--max-steps", 1, "--packing", *flags]
    trained = command("train", "--train", "*.txt", "c.md", "--validation", "held-*", "--output", "lm", *books, *tiny)
    assert trained.status == 0 and ("Streaming from 3 files" if flags else "Packed") in trained.err
    assert command("evaluate", "lm", "--data", "held-*").status == 0


def test_a_streamed_data_set_is_validated_on_a_stream_of_its_other_split(command, tmp_path):
    (data := tmp_path / "data").mkdir()
    for split, rows in (("train", 5), ("validation", 3)):
        (data / f"{split}.jsonl").write_text("".join(f'{{"text": "{split} {at}"}}\n' for at in range(rows)))
    flags = ["--head", "causal", "--streaming", "--validation-split", "validation", "--hidden-size", 8]
    trained = command("train", "--train", data, "--output", tmp_path / "lm", *flags, "--max-steps", 1)
    assert trained.err.count("Streaming from 1 file") == 2 and "3 rows from a separate" in trained.err
