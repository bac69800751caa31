"""Injections that own the step: the examples' `update` and memory, and the one that carries only the answer."""

import runpy

import pytest
import torch

import transformers_ut as ut
from tests import reference, tiny
from tests.export.conftest import needs_loops
from tests.export.test_graphs import loops
from tests.model.invariants import FURTHER, INVARIANTS, Case, dense_layout
from tests.processes import ROOT
from tests.training.test_symbols import SMALL, passes, squares  # noqa: F401
from transformers_ut.configuration_universal_transformer import PARTS
from transformers_ut.export import export
from transformers_ut.export.run import open_head
from transformers_ut.training import generate, load_model, train

EXAMPLES = {"gated": ROOT / "examples/gated_update.py", "two_states": ROOT / "examples/two_states.py"}
TAGGER = ut.UniversalTransformerForTokenClassification


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.setitem(PARTS, "input_injection", dict(PARTS["input_injection"]))
    for path in EXAMPLES.values():
        runpy.run_path(str(path))


class Gated(reference.Stack):
    def step_input(self, state, step):
        self.before = state
        return super().step_input(state, step)

    def block(self, x, *args):
        output = super().block(x, *args)
        share = self.linear("injection.gate", torch.cat((self.before, output), dim=1)).sigmoid()
        return (1 - share) * self.before + share * output


class TwoStates(reference.Stack):
    latent = 0

    def step_input(self, state, step):
        self.answer = state
        return state + self.latent + self.inputs * (step % 2) + self.coordinate(step)

    def block(self, x, step, *args):
        if step % 2 == 0:
            return super().block(x, step, *args)
        self.latent = super().block(x, step, *args)
        return self.answer


@pytest.mark.parametrize("more", [{}, {"halting": "basic"}, {"num_blocks": 2, "num_prelude_layers": 1}])
@pytest.mark.parametrize(("name", "stack"), [("gated", Gated), ("two_states", TwoStates)])
def test_the_invariants_hold(monkeypatch, name, stack, more):
    monkeypatch.setattr(reference, "Stack", stack)
    options = {"input_injection": name, "state_init": "zeros", "norm_position": "post", **more}
    case = Case(
        options | ({"latent_steps": 1} if stack is TwoStates else {}), None, (6, 3, 5), seed=0, given_state=True
    )
    assert case.usable
    for invariant in FURTHER + INVARIANTS:
        invariant(case)


@torch.no_grad()
def test_a_pass_goes_on_from_an_earlier_ones_state_and_memory():
    model, inputs = tiny.model(TAGGER, input_injection="two_states", state_init="zeros", halting="none"), tiny.inputs()
    state = model(**inputs, num_encoder_steps=3, output_final_state=True).final_state
    going_on = {"num_encoder_steps": 2, "initial_step": torch.tensor([3] * 3)}
    tiny.close(model(**inputs, initial_state=state, **going_on).logits, whole := model(**inputs).logits)
    assert not torch.allclose(model(**inputs, initial_state=state[..., :16], **going_on).logits, whole, atol=0.01)
    with pytest.raises(ValueError, match="must have the width 16, or 32 with the memory, got 20"):
        model(**inputs, initial_state=state[..., :20])


@pytest.mark.slow
@needs_loops
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_short_and_trains_on_puzzles_reloads_and_exports(name, tmp_path, passes):  # noqa: F811
    text = EXAMPLES[name].read_text()
    assert len(text.splitlines()) <= 60 and "transformers_ut." not in text
    settings = {"input_injection": name, "state_init": "zeros", "max_steps": 3, "learning_rate": 0, "spoil": 0}
    train(squares(), tmp_path / "model", grid_shape=[3, 3], **SMALL | settings)
    del PARTS["input_injection"][name]
    model, tokenizer = load_model(tmp_path / "model", trust_remote_code=True)
    tiny.close(model(passes[0]["input_ids"]).logits, passes[2]["logits"])  # Three turns add up to one pass.

    export(tmp_path / "model", tmp_path / "graph", trust_remote_code=True)
    assert [len(each) for each in loops(tmp_path / "graph")] == [1]
    puzzles = squares()["source"][:5]
    assert list(open_head(tmp_path / "graph").outputs(puzzles, 2)) == list(generate(model, tokenizer, puzzles))


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"update": lambda self, state, output, number: output[:1]}, "must return the next state alone"),
        ({"start_memory": lambda self, state: {"a": state}}, "needs an `update` too"),
        (
            {"start_memory": lambda self, state: {"a": state}, "update": lambda *a, memory: (a[2], {})},
            "the next memory",
        ),
        ({"start_memory": lambda self, state: {"a": state[0]}, "update": None}, "'a' must be floats, with a row"),
    ],
)
def test_a_careless_part_is_refused(methods, message):
    ut.register_injection(
        "careless", type("Careless", (ut.Injection,), {"forward": lambda *a, **memory: a[1], **methods})
    )
    with pytest.raises(ValueError, match=message):
        tiny.model(TAGGER, input_injection="careless")(**tiny.inputs())


ANSWER = {"input_injection": "answer", "num_labels": 5, "step_embedding": "none"}


@pytest.mark.parametrize("layout", [torch.enable_grad, dense_layout])
def test_only_the_answer_passes_from_step_to_step(layout):
    model, rows = (
        tiny.model(TAGGER, **ANSWER, halting="stable", halting_threshold=0.01, halting_whole_rows=True),
        tiny.rows(9, 2, 6, 1),
    )
    stack, logits, steps = reference.Stack(model, "encoder"), [], []
    for row in rows:
        stack.positions, stack.offset, stack.source, fed, answers = torch.arange(len(row)), 0, None, 0, []
        while len(answers) < 5 and not (answers[1:] and torch.equal(*answers[-2:])):
            state = stack.block(model.get_input_embeddings()(row) + fed + stack.coordinate(1), 1)
            answers.append((scores := model.classifier(stack.finish(state))).argmax(1))
            fed = stack.weights["injection.answers.weight"][answers[-1]]
        logits, steps = [*logits, scores], steps + [len(answers)] * len(row)
    ids, mask = tiny.pad(rows, side="left")
    with layout():
        output = model(ids, mask)
    tiny.close(output.logits[mask == 1], torch.cat(logits))
    assert output.ponder_steps[mask == 1].tolist() == steps and len(set(steps)) > 1


@pytest.mark.parametrize("head", [ut.UniversalTransformerEncoderModel, ut.UniversalTransformerForCausalLM])
def test_there_is_no_answer_without_a_head_of_labels(head):
    with pytest.raises(ValueError, match="needs a head that chooses among `num_labels` labels"):
        tiny.model(head, **ANSWER)(**tiny.inputs())
