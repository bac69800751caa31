"""Generated examples have the right answers, sizes and scores."""

import random
import re
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from transformers_ut import UniversalTransformerConfig
from transformers_ut.tasks import algorithmic, execution, links, neural_gpu, parity, tagging
from transformers_ut.tasks.presets import plan
from transformers_ut.tasks.rows import grown
from transformers_ut.tasks.strings import accuracies

seeded = settings(max_examples=300, derandomize=True, database=None, deadline=None)
generators = st.integers(0, 10**6).map(random.Random)


@seeded
@given(st.sampled_from(["program", "control", "addition"]), st.integers(1, 9), st.integers(1, 8), generators)
def test_programs_print_their_targets(problem, length, nesting, rng):
    row, printed = execution.example(problem, length, nesting, rng), []
    exec(row["source"], {"print": printed.append})
    assert printed == [int(row["target"])]
    assert set(row["source"] + row["target"]) <= set(execution._ALPHABET)
    assert len(row["target"]) < execution.Execution(problem, None).longest_output(row["source"])


def test_programs_have_every_kind_of_statement():
    sources = [execution.example("program", 3, 2, random.Random(seed))["source"] for seed in range(200)]
    assert all(any(mark in source for source in sources) for mark in ("for x", " if ", "*", "-=", "+=", "<", ">"))


def test_recall():
    rows = {name: execution.example(name, 7, 1, random.Random(0)) for name in ("copy", "double", "reverse")}
    digits = rows["copy"]["source"]
    assert len(digits) == 7
    assert [row["target"] for row in rows.values()] == [digits, digits + digits, digits[::-1]]


def test_no_training_program_is_held_out():
    task = execution.Execution("addition", None, length=1, nesting=2, validation_rows=50, test_rows=200)
    task.load(2000, seed=0)
    assert not {row["source"] for row in task.training} & {row["source"] for row in task.validation + task._test}


@seeded
@given(st.integers(3, 400), generators)
def test_sums_are_written_lowest_digit_first(longest, rng):
    row = algorithmic.example("addition", longest, rng)
    assert len(row["source"]) <= longest
    assert str(sum(int(number) for number in row["source"][::-1].split("+"))) == row["target"][::-1]


def test_lengths_are_uniform_and_only_training_rows_depend_on_the_seed():
    first, second = (
        algorithmic.Algorithmic("reverse", None, length=4),
        algorithmic.Algorithmic("reverse", None, length=4),
    )
    first.load(2000, seed=0)
    second.load(2000, seed=1)
    assert all(row["target"] == row["source"][::-1] for row in first.training)
    counts = Counter(len(row["source"]) for row in first.training)
    assert sorted(counts) == [1, 2, 3, 4] and min(counts.values()) > 430
    assert first.validation == second.validation and list(first.training) != list(second.training)
    assert first.training[77] == first.training[77]


@seeded
@given(st.integers(1, 200), generators, st.booleans())
def test_binary_sums(bits, rng, runs):
    row = neural_gpu.example("consecutive", bits, rng, runs)
    assert len(row["source"]) == len(row["target"]) == 2 * bits + 1
    assert sum(int(number, 2) for number in row["source"][::-1].split("+")) == int(row["target"][bits::-1], 2)
    row = neural_gpu.example("interleaved", bits, rng, runs)
    assert len(row["source"]) == len(row["target"]) == 2 * bits + 1
    assert sum(int(row["source"][at:-1:2][::-1], 2) for at in (0, 1)) == int(row["target"][::-2], 2)


def test_long_carries_reach_training_and_validation_but_not_the_test():
    def unbroken(rows):  # The share whose first eight columns all pass a carry on: 1/256 of random rows.
        return sum(bool(re.match("(01|10){8}", row["source"])) for row in rows) / len(rows)

    plain, hard = (neural_gpu.NeuralGpu("interleaved", None, bits=16, long_carries=each) for each in (False, True))
    for task in (plain, hard):
        task.load(400, seed=0)
    assert max(map(unbroken, (plain.training, plain.validation))) < 0.02
    assert min(map(unbroken, (hard.training, hard.validation))) > 0.04
    assert hard.rows("test", 20, 80) == plain.rows("test", 20, 80)


@seeded
@given(st.integers(1, 400), generators)
def test_a_label_is_the_parity_of_the_bits_up_to_its_own(bits, rng):
    row = parity.example(bits, rng)
    assert row["target"] == "".join(str(row["source"][: at + 1].count("1") % 2) for at in range(bits))


def test_parity_has_a_token_for_each_bit_and_validates_at_twice_its_length():
    task = parity.Parity("parity", None, bits=8, curriculum=0.5)
    task.load(100, seed=0)
    assert task.tokenizer.convert_ids_to_tokens(task.tokenizer("011").input_ids) == list("011")
    assert [max(len(row["source"]) for row in rows) for rows in (task.training, task.validation)] == [8, 16]


@pytest.mark.parametrize(("think_longer", "steps"), [(True, [2, 3, 4, 5, 10, 18, 25]), (False, [3] * 7)])
def test_the_cap_on_steps_grows_with_the_length_only_outside_training(think_longer, steps):
    task = parity.Parity("parity", None, bits=2, test_rows=2, think_longer=think_longer)
    shape = {"hidden_size": 8, "num_attention_heads": 2, "halting": "none", "num_encoder_steps": 3}
    model = task.head.kind(UniversalTransformerConfig(**shape, **task.load(1, 0)))
    assert "num_encoder_steps" not in task.embed(model.train(), task.collate(task.validation))
    test = task.test(model.eval())
    assert [each["mean_steps"] for each in test["by_length"]] == steps
    assert test["correlation_of_place_and_steps"] == 0


def test_the_correlation_is_over_single_bits_and_not_over_the_means_of_places():
    assert tagging.correlation(torch.arange(2).expand(2, 2), torch.tensor([[0.0, 2], [2, 4]])) == pytest.approx(
        0.5**0.5
    )


@seeded
@given(st.integers(1, 70), st.integers(1, 40), generators, st.sampled_from([None, 70]))
def test_a_label_is_the_letter_where_the_links_end(places, depth, rng, among):
    row = links.example(places, depth, rng, among)
    assert row["positions"] == sorted(row["positions"])  # Or else the model would see several documents.
    words = dict(zip(row["positions"], row["source"].split(), strict=True))
    for word, label, expected in zip(words.values(), row["target"], row["depths"], strict=True):
        followed = 0
        while word.isdigit():
            word, followed = words[int(word)], followed + 1
        assert (word, followed) == (label, expected)
    assert max(row["depths"]) == min(depth, places - 1)


def test_links_train_to_their_depth_validate_at_twice_that_and_test_two_unlike_chains_at_four_times():
    task = links.Links("links", None, depth=3, curriculum=0.5)
    task.load(100, seed=0)
    deepest = task.rows("test", 50, 12)
    assert [max(max(row["depths"]) for row in rows) for rows in (task.training, task.validation)] == [3, 6]
    assert {len(row["target"]) for row in (task.training[50], task.validation[0], deepest[0])} == {26}
    assert all(list(Counter(row["target"]).values()) == [13, 13] for row in deepest)
    assert task.tokenizer.unk_token_id not in task.collate(deepest)["input_ids"]


def test_the_first_short_rows_of_links_use_every_position():
    task = links.Links("links", None, depth=3, curriculum=0.5)
    task.load(10_000, seed=0)
    positions = task.collate([task.training[at] for at in range(50)])["position_ids"]
    assert positions.shape == (50, 6) and positions.unique().tolist() == list(range(26))


def test_links_start_with_even_attention():
    task = links.Links("links", None, depth=1, validation_rows=2)
    model = task.head.kind(
        UniversalTransformerConfig(hidden_size=8, num_attention_heads=1, **task.load(1, seed=0))
    ).eval()
    task.initialise(model)
    first = model(**task.collate(task.validation), output_attentions=True).attentions[0]
    torch.testing.assert_close(first, torch.full_like(first, 1 / task.places))


def test_the_longest_quarter_is_scored_alone(monkeypatch):
    task = algorithmic.Algorithmic("copy", None, test_length=8, test_rows=400)
    monkeypatch.setattr(task, "write", lambda _, rows: [row["source"][:6] for row in rows])
    monkeypatch.setattr(task, "mean_steps", lambda *_: 1)
    lengths = Counter(len(row["source"]) for row in task._rows("test", 400, 8))
    assert task.test(None)["sequence_accuracy_from_6"] == lengths[6] / (lengths[6] + lengths[7] + lengths[8])


def test_only_training_rows_are_repetitive():
    task = algorithmic.Algorithmic("copy", None, repetitive=1)
    task.load(100, seed=0)
    assert max(len(set(row["source"])) for row in task.training) == 4
    assert max(len(set(row["source"])) for row in task.validation) == 10


def test_the_curriculum():
    assert [grown(40, at, 0.5) for at in (0, 0.25, 0.499, 0.5, 0.99)] == [2, 21, 40, 40, 40]
    assert grown(40, 0, 0) == 40 and grown(1, 0, 0.5) == 1


def test_training_strings_follow_the_curriculum():
    task = algorithmic.Algorithmic("copy", None, curriculum=0.8)
    task.load(2000, seed=0)
    lengths = [len(row["source"]) for row in task.training]
    assert (max(lengths[:800]), max(lengths)) == (21, 40)


def test_positions_restart_after_the_plus_sign_but_not_in_the_papers_recipe():
    task = algorithmic.Algorithmic("addition", None)
    task.load(1, seed=0)
    for run in plan("addition", "cpu", None, None, None, {}):
        expected = None if run.model.startswith("paper") else task.tokenizer.get_vocab()["+"]
        assert run.config["position_restart_token_id"] == expected


def test_missing_and_surplus_characters_are_wrong():
    scores = accuracies([{"target": "1234"}] * 4, ["1234", "12", "123456", "234"])
    assert scores == pytest.approx({"character_accuracy": (4 + 2 + 4 + 0) / 18, "sequence_accuracy": 0.25})
