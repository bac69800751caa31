"""`transformers-ut serve`, with the `openai` client."""

from functools import partial

import pytest

from tests import tiny
from tests.real.conftest import SMOL
from tests.real.engines import random_model
from tests.real.servers import assert_loop_is_as_started, assert_streams_eight_chats, running, save_halting_model
from transformers_ut.cli import main

pytest.importorskip("transformers", minversion="5.27")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The client says so of `completions`.
SERVE = ("-m", "transformers_ut.cli", "serve", "--cache-tokens", 4096)


def test_eight_chats_stream_at_once(converted, tmp_path):
    folder = converted(SMOL)
    with running(tmp_path, *SERVE, folder) as client:
        assert_streams_eight_chats(client, folder)


def test_depth_threshold_and_parts_are_set_at_the_start(tmp_path):
    model = save_halting_model(folder := tmp_path / "model")
    flags = ("--num-decoder-steps", 2, "--halting-threshold", 0.4, "--import", tmp_path / "part.py")
    flags[-1].write_text("import examples.parcae")
    with running(tmp_path, *SERVE, folder, *flags) as client:
        assert_loop_is_as_started(client, folder, model)
        ask = partial(client.completions.create, model=str(folder), prompt="a b", max_tokens=12)
        sampling = ({}, {"temperature": 0}, {"temperature": 9, "top_p": 0.001}, {"temperature": 9, "seed": 0})
        default, greedy, narrow, hot = (ask(**settings).choices[0].text for settings in sampling)
    assert default == greedy == narrow != hot


@pytest.mark.parametrize(
    ("settings", "flags", "named"),
    [
        (None, (), "this is a seq2seq model"),
        ({"transition": "sepconv"}, (), "sepconv"),
        ({"halting": "none"}, ("--halting-threshold", "0.5"), "--halting-threshold has no effect"),
        ({"step_embedding": "learned"}, ("--num-decoder-steps", "9"), "the learned step table has 5"),
        ({"max_position_embeddings": 64}, ("--max-model-len", "65"), "which is 64 tokens"),
    ],
)
def test_what_cannot_be_served_is_refused_in_one_line(settings, flags, named, tmp_path, capsys):
    for part in (random_model(**settings) if settings else tiny.model(), tiny.tokenizer()):
        part.save_pretrained(tmp_path)
    assert main(["serve", str(tmp_path), *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
