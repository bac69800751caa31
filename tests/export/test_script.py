"""The command, and the script that it writes."""

import io
import json
import shutil

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cli.conftest import data, model  # noqa: F401
from tests.processes import python
from transformers_ut.cli import main
from transformers_ut.export import export, run
from transformers_ut.export.check import agreement
from transformers_ut.export.passes import quantize
from transformers_ut.training import generate, load_model, train

from .conftest import needs_loops

pytestmark = [pytest.mark.slow, needs_loops]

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


def test_an_export_of_a_seq2seq_model(model, exported, command, script, tmp_path, capsys):  # noqa: F811
    """One test, since each process that ran a part of it would have to export again."""
    assert python("-c", WITHOUT_TORCH, exported / "run.py", "one", "café", "ten") == "1\n007\n1\\n0\n"
    for flags in ([], ["--batch-size", "1"], ["--halting-threshold", "0.05"], ["--max-new-tokens", "2"]):
        assert script(exported, *flags, stdin=LINES) == command("generate", model, *flags, stdin=LINES).out

    for words, stdin, message in [(["--halting-threshold", "2"], b"", "at most 1"), ([], b"one\n\xff", "Line 2")]:
        with pytest.raises(SystemExit):
            script(exported, *words, stdin=stdin)
        assert message in capsys.readouterr().err

    small = shutil.copytree(exported, tmp_path / "small")
    for graph in small.glob("*.onnx"):
        quantize(graph)
        assert b"MatMulInteger" in graph.read_bytes()
    assert script(small, "one", "café") == "1\n007\n"
    assert agreement(load_model(model)[0], small) > 0.8

    before = sorted(exported.iterdir())
    assert "is not empty" in command("export", model, "--output", exported).err
    assert sorted(exported.iterdir()) == before


def test_a_failed_export_leaves_nothing(command, tmp_path):
    assert command("export", tmp_path, "--output", tmp_path / "new" / "folder").status == 1
    assert not list(tmp_path.iterdir())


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
    rows = Dataset.from_dict(ROWS[head])
    train(rows, saved := tmp_path / "model", validation=rows, learning_rate=0.02, disable_tqdm=True, **options)
    if head == "causal":
        path = saved / "generation_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"max_new_tokens": 5, "num_beams": 2}))
    export(saved, folder := tmp_path / "export")
    assert ("does not follow the saved num_beams" in caplog.text) == (head == "causal")
    reference, greedy = load_model(saved), {"num_beams": 1} if head == "causal" else {}
    script = run.open_head(folder)

    @settings(max_examples=8)
    @given(st.lists(st.text("ab é<s>\u200b", max_size=12).map(str.strip), min_size=1, max_size=5))
    def same(texts):
        found, expected = list(script.outputs(texts, 2)), list(generate(*reference, texts, **greedy))
        if head == "regression":
            found, expected = ([float(x or 0) for x in each] for each in (found, expected))
            expected = pytest.approx(expected, abs=0.01)
        assert found == expected

    same()
