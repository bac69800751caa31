"""The graphs against the model. `write` raises unless they agree, and a test here shows that it can."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import transformers_ut as ut
from tests import tiny
from tests.processes import ROOT
from transformers_ut.configuration_universal_transformer import PARTS
from transformers_ut.export import export
from transformers_ut.export.check import check
from transformers_ut.export.folder import write
from transformers_ut.export.run import Model

from .conftest import needs_loops

pytestmark = [pytest.mark.slow, needs_loops]

RULES = tuple(PARTS["halting"])
TAGGER, CAUSAL = ut.UniversalTransformerForTokenClassification, ut.UniversalTransformerForCausalLM
SEQ2SEQ, CLASSIFIER = ut.UniversalTransformerForSeq2SeqLM, ut.UniversalTransformerForSequenceClassification


def operators(graph):
    return [node.op_type for node in graph.node]


def loops(folder):
    """The bodies of each graph's loops."""
    graphs = [onnx.load(path).graph for path in sorted(folder.glob("*.onnx"))]
    return [[node.attribute[0].g for node in graph.node if node.op_type == "Loop"] for graph in graphs]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    model = tiny.model(TAGGER, num_encoder_steps=400, transition="sepconv", position_embedding="rotary")
    write(model, None, folder := tmp_path_factory.mktemp("tagger"))
    return model, folder


def test_a_graph_holds_the_block_once_whatever_the_cap(tagger):
    graph = onnx.load(tagger[1] / "model.onnx").graph
    [[body]] = loops(tagger[1])
    assert operators(body).count("Softmax") == 1 and "Softmax" not in operators(graph)
    assert [value.name for value in graph.input] == ["input_ids", "attention_mask", "halting_threshold"]
    assert [value.name for value in graph.output] == ["logits", "ponder_steps"]
    assert [size.dim_param for size in graph.input[0].type.tensor_type.shape.dim] == ["batch", "length"]


def test_the_threshold_is_an_input_and_the_steps_an_output(tagger):
    (model, folder), rows, totals = tagger, tiny.rows(7, 3, 5), []
    runner = Model(folder)
    for runner.threshold in (0.3, 0.99):
        found = runner.step(runner.start([row.tolist() for row in rows]))
        expected = model(*tiny.pad(rows), halting_threshold=runner.threshold)
        tiny.close(torch.from_numpy(found["logits"]), expected.logits)
        assert found["ponder_steps"].tolist() == expected.ponder_steps.tolist()
        totals.append(found["ponder_steps"].sum())
    assert totals[0] < totals[1] and len(np.unique(found["ponder_steps"])) > 2


def test_a_graph_names_no_file_of_the_machine(tagger):
    assert b".py" not in (tagger[1] / "model.onnx").read_bytes()


@pytest.mark.parametrize("weight", ["classifier.bias", "model.encoder.recurrence.halting.unit.bias"])
def test_the_check_refuses_a_graph_that_differs(tagger, weight):
    other = tiny.model(TAGGER, num_encoder_steps=400, transition="sepconv", position_embedding="rotary")
    check(other, tagger[1])
    other.get_parameter(weight).data += 0.01
    with pytest.raises(ValueError, match="does not give the model's results"):
        check(other, tagger[1])


def test_a_language_model_with_much_in_its_cache(tmp_path):
    recipe = {"num_prelude_layers": 1, "num_coda_layers": 1, "input_injection": "concat", "state_init": "random"}
    write(tiny.model(CAUSAL, halting="confidence", halting_threshold=0.1, cache_steps=2, **recipe), None, tmp_path)
    assert [len(each) for each in loops(tmp_path)] == [1]


RARE_RULES = [rule for rule in RULES if rule not in ("act", "confidence", "none", "stable")]  # The first two are above.


@pytest.mark.parametrize(
    "rule", ["none", "stable", *(pytest.param(rule, marks=pytest.mark.exhaustive) for rule in RARE_RULES)]
)
def test_every_rule(tmp_path, rule):
    """An encoder is the quickest to trace. Fixed steps have a loop of their own, which must also fill a cache."""
    write(tiny.model(CAUSAL if rule == "none" else TAGGER, halting=rule), None, tmp_path)
    assert [len(each) for each in loops(tmp_path)] == [1]


def test_in_blocks_that_take_turns_only_running_tokens_pass_the_dense_layers(tmp_path):
    halting = {"halting": "confidence", "halting_neighbours": 1, "halting_patience": 1, "halting_threshold": 0.5}
    model = tiny.model(TAGGER, num_labels=3, num_blocks=3, num_encoder_steps=3, **halting)
    write(model, None, tmp_path)
    ids, mask = tiny.pad(tiny.rows(12, 2, 9, 14))
    steps = model(ids, mask).ponder_steps

    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    inputs = {"input_ids": ids.numpy(), "attention_mask": mask.numpy(), "halting_threshold": np.array(0.5, np.float32)}
    assert session.run(["ponder_steps"], inputs)[0].tolist() == steps.tolist()
    calls = [each["args"] for each in json.loads(Path(session.end_profiling()).read_text()) if each["cat"] == "Node"]
    shapes = [call["output_type_shape"][0].get("float") for call in calls if "Gemm" in call["op_name"]]
    rows = [count for count, width in shapes if width == model.config.intermediate_size]
    assert rows == [(steps >= step).sum() for step in (1, 2, 3)] and rows[0] > rows[1] > rows[2]


@pytest.mark.exhaustive
def test_a_language_model_whose_blocks_come_round_again(tmp_path):
    write(tiny.model(CAUSAL, num_blocks=2), None, tmp_path)
    [[body]] = loops(tmp_path)
    assert operators(body).count("Loop") == 2


class Twice(ut.HaltingRule):
    """Halts when the first feature has been positive twice in a row."""

    reads_head = False

    def start(self, state):
        return {"was": state.new_zeros(state.shape[0], 1, dtype=torch.bool)}

    def forward(self, step, memory):
        now = step.state[:, :1] > 0
        return ut.Verdict(torch.where(now, memory["was"], now), {"was": now})


class Branching(Twice):
    def forward(self, step, memory):
        return super().forward(step, memory) if step.number > 1 else ut.Verdict(False, memory)


@pytest.mark.parametrize(("rule", "count"), [(Twice, 1), (Branching, 0)])
def test_a_users_rule_gets_a_loop_unless_it_branches_on_the_step(tmp_path, monkeypatch, caplog, rule, count):
    monkeypatch.setitem(PARTS["halting"], "own", rule)
    write(tiny.model(CLASSIFIER, halting="own", num_encoder_steps=3), None, tmp_path)
    assert [len(each) for each in loops(tmp_path)] == [count]
    assert ("runs every step up to the cap" in caplog.text) == (not count)


class Peeking(Twice):
    def forward(self, step, memory):
        return super().forward(step, memory) if step.threshold < 1 else ut.Verdict(False, memory)


def test_a_rule_that_branches_on_the_threshold_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(PARTS["halting"], "own", Peeking)
    with pytest.raises(ValueError, match="branches on a tensor's value or on the threshold"):
        write(tiny.model(CLASSIFIER, halting="own", num_encoder_steps=2), None, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("head", "settings"),
    [
        *((TAGGER, {"halting": rule}) for rule in ("none", "confidence")),
        *((CAUSAL, {"halting": rule}) for rule in RULES if rule not in ("none", "input_length")),
        (
            CLASSIFIER,
            {"halting": "confidence", "pooling": "first", "type_vocab_size": 2, "position_embedding": "learned"},
        ),
        (ut.UniversalTransformerForMaskedLM, {"position_embedding": "relative", "step_embedding": "learned"}),
        (ut.UniversalTransformerForQuestionAnswering, {"norm_type": "rms", "qk_norm": "head", "transition": "gated"}),
        (ut.UniversalTransformerEncoderModel, {"halted_keys": "last", "layers_per_step": 2}),
        (ut.UniversalTransformerModel, {"halting": "input_length", "transition": "sepconv"}),
        (CAUSAL, {"transition": "sepconv", "position_embedding": "rotary", "num_key_value_heads": 1}),
        (SEQ2SEQ, {"halting": "kl", "position_embedding": "aligned", "num_coda_layers": 1, "self_attention": False}),
        (SEQ2SEQ, {"halting": "accumulated", "transition": "sepconv"}),
        (SEQ2SEQ, {"halting": "none", "state_init": "random", "input_injection": True}),
    ],
    ids=str,
)
def test_every_head_and_rule(tmp_path, head, settings):
    write(tiny.model(head, **settings), None, tmp_path)
    assert {len(each) for each in loops(tmp_path)} == {1}


@pytest.mark.exhaustive
@pytest.mark.parametrize("card", sorted(path.parent.name for path in ROOT.glob("model_cards/*/config.json")))
def test_every_card(tmp_path, card):
    export(ROOT / "model_cards" / card, tmp_path)
    assert {len(each) for each in loops(tmp_path)} == {1}
