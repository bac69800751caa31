"""The head for strings of symbols, and training with a carried state."""

import itertools
import json
import random

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_forward_hook
from transformers import AutoTokenizer, TrainerCallback, pipeline

from tests.processes import python
from transformers_ut import UniversalTransformerForTokenClassification
from transformers_ut.inference.evaluation import records
from transformers_ut.inference.heads import Tagger, head_of
from transformers_ut.training import evaluate, generate, load_model, train

from .conftest import pairs

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 16, "num_encoder_steps": 6, "steps_per_update": 2, "max_steps": 6, "disable_tqdm": True}
SMALL |= {"per_device_train_batch_size": 8, "carry_pool": 0}


def rows(sources, solutions):
    return Dataset.from_dict({"source": list(sources), "solution": list(solutions)})


def squares():
    """Latin squares of 3 by 3, with the diagonal and one more cell empty."""
    lines = ["".join(line) for line in itertools.permutations("123")]
    solved = ["".join(s) for s in itertools.permutations(lines, 3) if all(len({*c}) == 3 for c in zip(*s, strict=True))]
    made = [(square, {0, 4, 8, more}) for square in solved for more in (1, 2, 3, 5, 6, 7)]
    sources = ("".join("." if at in empty else digit for at, digit in enumerate(square)) for square, empty in made)
    return rows(sources, (square for square, _ in made))


def strings(alphabet="abc", longest=9):
    """With random solutions, which no model gets right."""
    draw = random.Random(0)
    lengths = [draw.randint(6, longest) for _ in range(42)]
    return rows(*(["".join(draw.choices(letters, k=n)) for n in lengths] for letters in (alphabet, "uvwxyz")))


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def solver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("solver")
    settings = {"hidden_size": 32, "max_steps": 120, "eval_steps": 120, "learning_rate": 0.02}
    return folder, train(squares(), folder, grid_shape=(3, 3), **settings)


@pytest.fixture
def passes():
    """The arguments and the output of each training pass."""
    seen = []

    def note(module, args, kwargs, output):
        if isinstance(module, UniversalTransformerForTokenClassification) and module.training:
            seen.append(kwargs | {"final_state": output.get("final_state"), "logits": output.logits.detach()})

    with register_module_forward_hook(note, with_kwargs=True):
        yield seen


def test_the_defaults_train_a_solver_that_halts(solver):
    folder, results = solver
    assert results["exact_match"] == 1
    model, tokenizer = load_model(folder)
    assert (model.config.num_encoder_steps, model.config.position_embedding) == (256, "grid")
    assert results["mean_steps"] < 16
    assert list(generate(model, tokenizer, ["..32.131.", "", "003201310"])) == ["123231312", "", "123231312"]
    assert len(tokenizer("003201310").input_ids) == 9
    cells = pipeline("token-classification", model=str(folder))("003201310", ignore_labels=[])
    assert "".join(cell["entity"] for cell in cells) == "123231312"


def test_whole_rows_and_cells_are_scored(solver):
    results = evaluate(*load_model(solver[0]), rows(["..32.131."] * 2, ["123231312", "123231333"]))
    assert (results["exact_match"], results["accuracy"]) == (0.5, 16 / 18)


def test_a_short_input_is_refused(solver):
    with pytest.raises(ValueError, match="'123' has 3 cells, but a grid of 3,3 has 9"):
        list(generate(*load_model(solver[0]), ["123"]))
    solve = pipeline("token-classification", model=str(solver[0]))
    for puzzles in ("..32.131", ["..32.131.", "..32.131"]):
        with pytest.raises(ValueError, match=r"A puzzle has 8 cells, but `grid_shape` \[3, 3\] has 9"):
            solve(puzzles, batch_size=2)


def test_strings_of_several_lengths_keep_their_length(tmp_path):
    train(strings(), tmp_path, **SMALL)
    assert list(map(len, generate(*load_model(tmp_path), ["ab", "abcabcabcabc", "c"]))) == [2, 12, 1]


def test_a_row_keeps_its_state_until_it_has_had_its_turns(tmp_path, passes):
    train(strings(), tmp_path, **SMALL | {"max_steps": 4, "num_encoder_steps": 64, "carry_updates": 3})
    assert [each["num_encoder_steps"] for each in passes] == [2] * 4
    for before, after in itertools.pairwise(passes[:3]):
        assert torch.equal(after["input_ids"], before["input_ids"])
        assert torch.equal(after["initial_state"], before["final_state"])
        assert not after["initial_state"].requires_grad
    assert passes[3]["input_ids"].tolist() != passes[2]["input_ids"].tolist()
    assert not passes[0]["initial_state"].any()
    assert not passes[3]["initial_state"].any()


def test_a_rows_turns_add_up_to_one_pass_with_steps_that_count_on(tmp_path, passes):
    settings = {"max_steps": 3, "learning_rate": 0, "halting": "none", "step_embedding": "sinusoidal"}
    train(strings(), tmp_path, **SMALL | settings)
    assert [each["initial_step"].unique().tolist() for each in passes] == [[0], [2], [4]]
    inputs = {name: passes[0][name] for name in ("input_ids", "attention_mask")}
    real = inputs["attention_mask"].bool()
    torch.testing.assert_close(load_model(tmp_path)[0](**inputs).logits[real], passes[2]["logits"][real])


def test_a_row_waits_in_the_pool_between_its_turns(tmp_path, passes):
    train(strings(), tmp_path, **SMALL | {"carry_pool": 16})
    assert [bool(each["initial_state"].any()) for each in passes] == [False] * 3 + [True] * 3
    for before, after in zip(passes[:3], passes[3:], strict=True):
        assert torch.equal(after["input_ids"], before["input_ids"])
        assert torch.equal(after["initial_state"], before["final_state"])


def test_a_solved_row_gives_its_place_to_a_new_one(solver, tmp_path, passes):
    data = squares().to_dict()
    data["solution"] = [text if at % 2 else "1" * 9 for at, text in enumerate(data["solution"])]
    train(
        Dataset.from_dict(data), tmp_path, start_from=solver[0], max_steps=2, num_encoder_steps=8, carry_pool=0, spoil=0
    )
    first, second = passes
    unsolved = (first["logits"].softmax(-1).gather(-1, first["labels"][..., None]) < 0.95).flatten(1).any(1)
    assert 0 < (kept := int(unsolved.sum())) < 32
    assert torch.equal(second["initial_state"][:kept], first["final_state"][unsolved])
    assert not second["initial_state"][kept:].any()


@pytest.mark.parametrize("settings", [{}, {"reveal": 0}, {"reveal": 0, "permute_symbols": True}])
def test_cells_are_given_away_by_default_but_symbols_are_permuted_only_if_asked(tmp_path, passes, settings, caplog):
    caplog.set_level("INFO", "transformers_ut")
    data = rows(["1......2", "1.....22"] * 8, ["11122232", "11122322"] * 8)
    train(data, tmp_path, validation=data, **SMALL | {"carry_updates": 1} | settings)
    model, tokenizer = load_model(tmp_path)
    seen = {
        (tokenizer.decode(ids), "".join(model.config.id2label[label] for label in labels.tolist()))
        for each in passes
        for ids, labels in zip(each["input_ids"], each["labels"], strict=True)
        if labels[0] >= 0
    }
    assert all(clue in (".", digit) for row in seen for clue, digit in zip(*row, strict=True))
    reveals = "reveal" not in settings
    assert any(source.count(".") < 2 for source, _ in seen) == ("gives some away" in caplog.text) == reveals
    assert any(solution[0] != "1" for _, solution in seen) == ("permute_symbols" in settings)


def test_a_spoilt_row_has_one_wrong_clue_and_no_labels(tmp_path, passes):
    data = rows(["1......2"] * 16, ["11122232"] * 16)
    train(data, tmp_path, validation=data, **SMALL | {"carry_updates": 1, "spoil": 0.5})
    tokenizer, kinds = AutoTokenizer.from_pretrained(tmp_path), set()
    for ids, labels in (row for each in passes for row in zip(each["input_ids"], each["labels"], strict=True)):
        wrong = sum(clue not in (".", digit) for clue, digit in zip(tokenizer.decode(ids), "11122232", strict=True))
        kinds.add((wrong, int((labels < 0).sum())))
    assert kinds == {(0, 0), (1, 8)}


def test_spoilt_rows_teach_a_solver_not_to_halt_on_a_contradiction(solver, tmp_path):
    solved, halted = sorted(set(squares()["solution"])), []
    wrong = [board[:at] + board[at - 1] + board[at + 1 :] for board in solved for at in (1, 4, 8)]
    for spoil in (0, 0.5):
        settings = {"max_steps": 150, "learning_rate": 0.02, "num_encoder_steps": 8, "carry_pool": 0, "spoil": spoil}
        assert train(squares(), tmp_path / str(spoil), start_from=solver[0], **settings)["halted"] == 1
        halted.append(evaluate(*load_model(tmp_path / str(spoil)), rows(wrong, wrong))["halted"])
    assert halted[1] < 0.1 and halted[0] > 0.5


class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 5:
            raise SystemExit


@pytest.mark.parametrize("data", [squares, strings])
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, data, passes):
    settings = SMALL | {"max_steps": 12, "save_steps": 4, "permute_symbols": True, "carry_pool": 12}
    train(data(), tmp_path / "whole", **settings)
    with pytest.raises(SystemExit):
        train(data(), tmp_path / "killed", callbacks=[Kill()], **settings)
    passes.clear()
    train(data(), tmp_path / "killed", **settings)
    assert len(passes) == 8
    assert passes[0]["initial_state"].any()
    torch.testing.assert_close(weights(tmp_path / "killed"), weights(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.parametrize(("data", "more"), [(strings, {}), (squares, {"spoil": 0.5, "learning_rate": 1.0})])
def test_accumulated_batches_give_the_same_update(tmp_path, data, more):
    settings = SMALL | {"optim": "sgd", "learning_rate": 0.1} | more
    train(data(), tmp_path / "one", **settings)
    train(data(), tmp_path / "two", **settings | {"per_device_train_batch_size": 4}, gradient_accumulation_steps=2)
    torch.testing.assert_close(weights(tmp_path / "one"), weights(tmp_path / "two"))


RANKS = """
import json, sys
from tests.training.test_symbols import Kill, strings, train
from transformers import TrainerCallback

class Check(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        assert args.world_size == 2
        print(f"starts at {state.global_step}")

settings = json.loads(sys.argv[2])
try:
    train(strings(), sys.argv[1], callbacks=[Kill()], **settings)
except SystemExit:
    train(strings(), sys.argv[1], callbacks=[Check()], **settings)
"""


def test_two_processes_resume_and_train_as_one(tmp_path):
    settings = SMALL | {"optim": "sgd", "learning_rate": 0.1, "save_steps": 4, "use_cpu": True}
    train(strings(), tmp_path / "one", **settings)
    (script := tmp_path / "ranks.py").write_text(f"import sys; sys.path.insert(0, '.'){RANKS}")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    printed = python(*torchrun, script, tmp_path / "two", json.dumps(settings | {"per_device_train_batch_size": 4}))
    assert printed.count("starts at 4") == 2
    torch.testing.assert_close(weights(tmp_path / "one"), weights(tmp_path / "two"))


def test_the_untied_baseline_carries_nothing(tmp_path, passes):
    train(squares(), tmp_path, untied=True, grid_shape=[3, 3], hidden_size=16, max_steps=2)
    assert load_model(tmp_path)[0].config.layers_per_step == 16
    assert [(each["num_encoder_steps"], "initial_state" in each) for each in passes] == [(1, False)] * 2


def test_a_solver_that_learns_to_generate_gets_an_end_token(tmp_path):
    train(strings(), tmp_path / "symbols", **SMALL)
    train(pairs(), tmp_path / "pairs", start_from=tmp_path / "symbols", max_steps=1, halting="none")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "pairs")
    assert tokenizer("one").input_ids[-1] == tokenizer.eos_token_id


def test_a_solver_can_become_a_tagger(tmp_path):
    train(strings(), tmp_path / "symbols", **SMALL)
    tagged = Dataset.from_dict({"words": [["a", "b"], ["c"]], "tags": [["X", "Y"], ["X"]]})
    train(tagged, tmp_path / "tagger", start_from=tmp_path / "symbols", max_steps=1)
    assert head_of(load_model(tmp_path / "tagger")[0]) is Tagger


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (squares, {"grid_shape": [2, 2]}, "Row 1: .* a grid of 2,2 has 4 cells"),
        (lambda: rows(["ab", "b"], ["ab", "ab"]), {}, "Row 2: the source has 1 character and its solution 2"),
        (squares, {"input_injection": False}, "To go on from a carried state"),
        (squares, {"carry_updates": 0}, "`carry_updates` must be an integer of at least 1"),
        (squares, {"carry_pool": -1}, "`carry_pool` must be an integer of at least 0"),
        (squares, {"reveal": "17"}, "`reveal` must be a number from 0 to 1"),
        (squares, {"tokenizer": "words"}, "`tokenizer` does not apply to a model of symbols"),
        (squares, {"untied": True, "carry_updates": 4}, "`carry_updates` does not apply"),
        (strings, {"reveal": 0.5}, "`reveal` needs rows whose solutions fill in"),
        (strings, {"spoil": 0.1}, "`spoil` needs rows whose solutions fill in"),
        (squares, {"spoil": 1}, "`spoil` must be a number from 0 to 0.5"),
        (pairs, {"carry_updates": 2}, "`carry_updates` applies only if `head` is 'symbols'"),
    ],
)
def test_mistakes(tmp_path, data, settings, message):
    with pytest.raises(ValueError, match=message):
        train(data(), tmp_path, max_steps=1, **settings)


def test_a_further_try_starts_from_another_random_state(tmp_path):
    train(strings(), tmp_path, **SMALL | {"state_init": "random", "num_encoder_steps": 3, "max_steps": 1})
    texts, solver = strings()["source"][:12], load_model(tmp_path)
    once, again = (list(records(*solver, texts, tries=tries)) for tries in (1, 4))
    assert [each["mean_steps"] for each in again] == [12] * 12
    gains = [last["confidence"] - first["confidence"] for first, last in zip(once, again, strict=True)]
    assert min(gains) >= 0 and max(gains) > 1e-3
    assert list(generate(*solver, texts, tries=4, batch_size=1)) == [each["output"] for each in again]


def test_tries_that_could_change_nothing_are_refused(solver):
    for changes, message in (({}, "Each try would be the same"), ({"halting": "none"}, "but `halting` is 'none'")):
        with pytest.raises(ValueError, match=message):
            generate(*load_model(solver[0], **changes), ["..32.131."], tries=2)


def test_a_cell_that_changes_weighs_as_much_as_asked(tmp_path, passes):
    data, losses = rows(["ab.b"] * 16, ["abab"] * 16), []
    settings = SMALL | {"max_steps": 1, "reveal": 0, "logging_steps": 1, "steps_per_update": 1}

    class Log(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            losses.extend([logs["loss"]] if "loss" in logs else [])

    train(data, tmp_path, validation=data, change_weight=5, callbacks=[Log()], **settings)
    each = torch.nn.functional.cross_entropy(passes[0]["logits"][0], passes[0]["labels"][0], reduction="none")
    assert losses == [pytest.approx(float(each @ torch.tensor([1.0, 1, 5, 1]) / 4), abs=1e-3)]


def test_with_only_its_answer_a_row_leaves_once_the_solution_is_ruled_out(tmp_path, passes):
    sources = ["".join(letters) for letters in itertools.product("abcde", repeat=3)]
    data = rows(sources, (source.translate(str.maketrans("abcde", "bcdea")) for source in sources))
    train(data, tmp_path, input_injection="answer", **SMALL | {"max_steps": 2, "per_device_train_batch_size": 40})
    (model, tokenizer), (first, second) = load_model(tmp_path), passes
    tokens = torch.tensor(tokenizer.convert_tokens_to_ids(list(model.config.id2label.values())))
    goes_on = (tokens[first["logits"].argmax(-1)] != first["input_ids"]).all(1)  # Every cell must change.
    assert 0 < goes_on.sum() == second["initial_step"].count_nonzero() < 40
    assert torch.equal(second["input_ids"][: goes_on.sum()], first["input_ids"][goes_on])
