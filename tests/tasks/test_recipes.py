"""The optimizer, the order of rows and the starting weights that the presets choose."""

import copy
import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TrainingArguments

from tests import tiny
from transformers_ut import UniversalTransformerConfig
from transformers_ut.tasks.babi import Babi, renamed
from transformers_ut.tasks.rows import batched
from transformers_ut.training.muon import Muon


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="This torch has no Muon to compare with")
def test_muon_moves_matrices_as_torchs_muon_does_and_the_rest_as_adamw_does(tmp_path):
    ours = tiny.model(transition="sepconv")
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    weights = dict(theirs.named_parameters())
    matrices = [name for name in weights if name.endswith(("_proj.weight", "fc1.weight", "fc2.weight"))]
    rest = [{"params": w, "weight_decay": 0.5 * (w.dim() > 1)} for name, w in weights.items() if name not in matrices]
    optimizers = [
        Muon(ours, TrainingArguments(tmp_path, learning_rate=0.01, weight_decay=0.5)),
        torch.optim.Muon(map(weights.get, matrices), 0.01, 0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01),
    ]
    for _ in range(3):
        for name, weight in ours.named_parameters():
            weight.grad = torch.randn_like(weight)
            weights[name].grad = weight.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for name, weight in ours.named_parameters():
        difference = (weight - weights[name]).norm() / (weight - start[name]).norm()
        assert difference < (0.05 if name in matrices else 1e-5), name  # torch's rounds to bfloat16


@given(st.lists(st.integers(1, 9), min_size=1, max_size=20), st.integers(1, 3), st.integers(0, 2**32 - 1))
def test_batching_shows_every_row_equally_often_and_can_start_anywhere(lengths, batch, seed):
    arguments = (range(len(lengths)), lengths, batch, 16 * batch * len(lengths), seed)
    rows = list(batched(*arguments))
    assert Counter(rows) == dict.fromkeys(range(len(lengths)), 16 * batch)
    assert batched(*arguments)[len(rows) - 1] == rows[-1]


def test_a_batch_holds_rows_of_like_length_and_batches_come_in_no_order():
    rows = list(batched(range(64), range(64), 4, 64, seed=0))
    batches = [rows[at : at + 4] for at in range(0, 64, 4)]
    assert batches != sorted(batches) == [list(range(at, at + 4)) for at in range(0, 64, 4)]
    assert rows != list(batched(range(64), range(64), 4, 64, seed=1))


@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_under_matching_a_new_model_reads_the_fact_that_shares_a_name(data, seed):
    torch.manual_seed(seed)
    task = Babi("qa1", str(data), matching=0.95)
    shape = {"hidden_size": 96, "num_attention_heads": 1, "position_embedding": "relative", "step_embedding": "none"}
    model = task.head.kind(UniversalTransformerConfig(**shape, **task.load(1, 0))).eval()
    task.initialise(model)
    lines = ["where is mary", "john office", "kitchen mary", "sandra garden"]
    output = model(**task.embed(model, task.collate([{"lines": lines, "answer": "kitchen"}])), output_attentions=True)
    assert output.attentions[0][0, 0, 0, 2] > 0.5


@given(st.integers(0, 10**6).map(random.Random))
def test_renaming_keeps_a_story_true(rng):
    lines = ["where was the milk before the office", "mary went to the office", "john went to the garden"]
    row = renamed({"lines": [*lines, "mary took the milk", "mary went to the garden"], "answer": "garden"}, rng)
    question, moved, other, took, first = (line.split() for line in row["lines"])
    assert moved[0] == took[0] == first[0] != other[0] and question[3] == took[-1]
    assert question[-1] == moved[-1] != first[-1] == other[-1] == row["answer"]


def test_only_training_rows_are_multiplied(data):
    once, more = Babi("joint", str(data)), Babi("joint-renamed", str(data))
    once.load(1, 0), more.load(1, 0)
    before, after = (Counter(row["task"] for row in task.training) for task in (once, more))
    assert {n: after[n] / before[n] for n in before if after[n] != before[n]} == {3: 10}
    assert (once.validation, once.tests) == (more.validation, more.tests)
    assert any("daniel" in line for row in more.training for line in row["lines"])  # who is not in these files
