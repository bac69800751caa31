"""The command, and the script that it writes."""

import io
import json
import shutil

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cli.conftest import data, model  # noqa: F401
from tests.processes import ROOT, python
from transformers_ut.cli import main
from transformers_ut.export import export, run
from transformers_ut.export.int8 import to_8_bits
from transformers_ut.inference.batches import by_length
from transformers_ut.training import generate, load_model, train

from .conftest import needs_loops

pytestmark = [pytest.mark.slow, needs_loops]

CARDS = ROOT / "model_cards"
WITHOUT_TORCH = "import runpy, sys; sys.modules.update(torch=None, transformers=None, transformers_ut=None); "
WITHOUT_TORCH += "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
LINES = "\ufeffone\r\n\n  cafe\u0301 \nten\ntwo</s>\n".encode() + b"two" * 400


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("exported")
    assert main(["export", str(model), "--output", str(folder)]) == 0
    return folder


@pytest.fixture
def script(capsys, monkeypatch):
    def script(folder, *words, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        run.main(folder, list(words))
        return capsys.readouterr().out

    return script


def test_an_export_of_a_seq2seq_model(model, exported, command, script, tmp_path, capsys, monkeypatch):  # noqa: F811
    """One test, since each process that ran a part of it would have to export again."""
    assert python("-c", WITHOUT_TORCH, exported / "run.py", "one", "café", "ten") == "1\n007\n1\\n0\n"
    for flags in (
        [],
        ["--batch-size", "1"],
        ["--halting-threshold", "0.05"],
        ["--max-new-tokens", "2"],
        ["--num-beams", "3"],
    ):
        assert script(exported, *flags, stdin=LINES) == command("generate", model, *flags, stdin=LINES).out

    for words, stdin, message in [
        (["--halting-threshold", "2"], b"", "at most 1"),
        ([], b"one\n\xff", "Line 2"),
        (["--chat"], b"", "chat template"),
        (["--pairs"], b"", "does not apply"),
    ]:
        with pytest.raises(SystemExit):
            script(exported, *words, stdin=stdin)
        assert message in capsys.readouterr().err

    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout.isatty", lambda: True)
        patch.setattr("builtins.print", lambda piece="\n", **_: pieces.append(piece))
        pieces = []
        script(exported, "café")
    assert list(filter(None, pieces)) == ["0", "0", "7", "\n"]

    to_8_bits(small := shutil.copytree(exported, tmp_path / "small"), *load_model(model), None)
    assert all(b"MatMulInteger" in graph.read_bytes() for graph in small.glob("*.onnx"))
    assert script(small, "one", "café") == "1\n007\n"

    (small / "encoder_model.onnx").write_bytes(b"cut")
    with pytest.raises(SystemExit):
        script(small, "one")
    assert "encoder_model.onnx does not load" in capsys.readouterr().err

    before = sorted(exported.iterdir())
    assert "is not empty" in command("export", model, "--output", exported).err
    assert sorted(exported.iterdir()) == before


def test_a_failed_export_leaves_nothing(command, tmp_path, monkeypatch):
    def refuse(_, tokenizer, folder):
        (folder / "model.onnx").touch()
        raise OSError("It went wrong.")

    monkeypatch.setattr("transformers_ut.export.folder.write", refuse)
    assert "It went wrong." in command("export", CARDS / "babi", "--output", tmp_path / "new" / "folder").err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("card", "settings", "message"),
    [
        ("copy", {"halting_threshold": 0.5}, "`halting_threshold` has no effect"),
        ("babi", {"num_decoder_steps": 2}, "`num_decoder_steps` has no effect"),
        ("babi", {"num_encoder_steps": 9}, "the learned step table has 4"),
        ("babi", {"halting_whole_rows": True}, "`halting_whole_rows` has no effect"),
        ("copy", {"texts": ["123"]}, "`texts` serve only to judge `int8`"),
        ("copy", {"int8": True, "texts": "file.txt"}, "`texts` must be a list"),
        ("copy", {"max_new_tokens": 5}, "`max_new_tokens` is not a field"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_setting_that_cannot_apply_is_refused(tmp_path, card, settings, message):
    with pytest.raises(ValueError, match=message):
        export(CARDS / card, tmp_path, **settings)


def test_fewer_steps_and_8_bits(command, script, tmp_path, monkeypatch):
    story, flags = "Mary went to the garden. Where is Mary?", ["--num-encoder-steps", "1"]
    messages = command("export", CARDS / "babi", "--output", folder := tmp_path / "export", *flags).err
    assert all(stage in messages for stage in ("Tracing model.onnx", "Translating", "Checking"))
    assert script(folder, story) == command("generate", CARDS / "babi", story, *flags).out

    def round_with(texts):
        to_8_bits(shutil.copytree(folder, tmp_path / str(len(texts))), *load_model(CARDS / "babi"), texts)

    with pytest.raises(ValueError, match="always gives the same answer to 2 texts of yours"):
        round_with([story, story])
    monkeypatch.setattr("transformers_ut.export.passes._WEIGHT_LEVELS", 0.4)  # which rounds every weight to 0
    with pytest.raises(ValueError, match="answers are over 1% worse"):
        round_with([story.replace("garden", place) for place in ("garden", "kitchen", "office", "hallway")])


@given(st.lists(st.integers(1, 40) | st.integers(1, 4096), max_size=40), st.integers(1, 8))
def test_the_script_makes_the_commands_batches(lengths, size):
    assert list(run.by_length(dict(enumerate(lengths)), size)) == list(by_length(lengths, size))


TEXTS = ["a b", "b a a", "ab", "b b b a"]
ROWS = {
    "classifier": {"source": TEXTS, "label": ["x", "y", "z", "x"]},
    "multi-label": {"source": TEXTS, "label": [["x"], ["y", "z"], [], ["x", "y"]]},
    "regression": {"source": TEXTS, "label": [1.5, -20.0, 300.25, 4.0]},
    "tagger": {"words": [text.split() for text in TEXTS], "tags": [text.upper().split() for text in TEXTS]},
    "symbols": {"source": TEXTS, "solution": [text[::-1] for text in TEXTS]},
    "causal": {"source": TEXTS},
}


@pytest.mark.parametrize("head", ROWS)
def test_the_script_reads_and_writes_as_the_command_does(tmp_path, head, caplog):
    # One step, which needs no loop and so is quick to trace.
    options = {"num_decoder_steps" if head == "causal" else "num_encoder_steps": 1, "hidden_size": 16, "max_steps": 20}
    options |= {} if head in ("tagger", "symbols") else {"max_source_length": 8}
    options |= {"position_embedding": "learned", "max_position_embeddings": 12} if head == "causal" else {}
    rows = Dataset.from_dict(ROWS[head])
    train(rows, saved := tmp_path / "model", validation=rows, learning_rate=0.02, disable_tqdm=True, **options)
    if head == "causal":
        path, more = saved / "generation_config.json", {"max_new_tokens": None, "max_length": 7, "num_beams": 3}
        path.write_text(json.dumps(json.loads(path.read_text()) | more | {"suppress_tokens": [0]}))
    export(saved, folder := tmp_path / "export")
    assert ("does not follow the saved suppress_tokens." in caplog.text) == (head == "causal")
    reference, script = load_model(saved), run.open_head(folder)
    searches = st.just({})
    if head == "causal":
        assert script.settings["num_beams"] == 3
        reference[0].generation_config.suppress_tokens = None
        beams = {"length_penalty": [0.0, 1.0, 2.0], "early_stopping": [False, True, "never"], "num_beams": [2, 3]}
        searches = st.fixed_dictionaries({name: st.sampled_from(values) for name, values in beams.items()})
        searches |= st.just({"num_beams": 1})

    @settings(max_examples=24 if head == "causal" else 8)
    @given(st.lists(st.text("ab é<s>\u200b", max_size=12).map(str.strip), min_size=1, max_size=5), searches)
    def same(texts, search):
        script.settings |= search
        found, expected = list(script.outputs(texts, 3)), list(generate(*reference, texts, batch_size=1, **search))
        if head == "regression":
            found, expected = ([float(x or 0) for x in each] for each in (found, expected))
            expected = pytest.approx(expected, abs=0.01)
        assert found == expected

    same()
    before = list(script.outputs(TEXTS, 4))
    to_8_bits(folder, *reference, TEXTS)
    assert b"MatMulInteger" in (folder / "model.onnx").read_bytes()
    after = list(run.open_head(folder).outputs(TEXTS, 4))
    assert after == list(run.open_head(folder).outputs(TEXTS, 1))
    if head == "regression":
        assert list(map(float, after)) == pytest.approx(list(map(float, before)), abs=10)
    elif head != "causal":
        assert after == before
