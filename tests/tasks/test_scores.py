"""A model that is right but for known places gets the known score."""

import pytest
import torch
import torch.nn.functional as F

from tests import tiny
from transformers_ut.tasks.algorithmic import Algorithmic
from transformers_ut.tasks.babi import Babi
from transformers_ut.tasks.lambada import Lambada
from transformers_ut.tasks.neural_gpu import NeuralGpu, with_fixed_steps


def answering(task, answer=None):
    """A real model, whose logits are replaced by a choice that `answer` makes from the call's arguments."""
    model = tiny.model(task.head.kind, **task.load(1, 0))

    def replace(_, args, inputs, output):
        output["logits"] = F.one_hot(answer(inputs), output.logits.shape[-1]).float()

    if answer:
        model.register_forward_hook(replace, with_kwargs=True)
    return model


def test_a_copier_that_stops_after_five_digits():
    task = Algorithmic("copy", None, test_length=10, test_rows=200)
    model = answering(task)
    model.generate = lambda input_ids, **_: F.pad(input_ids[:, :5], (1, 0))
    scores = task.test(model)
    bands = scores["by_length"]
    assert [(band["longest"], band["sequence_accuracy"]) for band in bands] == [(n, n <= 5) for n in range(1, 11)]
    assert [band["character_accuracy"] for band in bands] == pytest.approx([min(5 / n, 1) for n in range(1, 11)])
    assert scores["sequence_accuracy"] == sum(band["rows"] for band in bands[:5]) / 200


def test_an_adder_with_one_wrong_bit_in_every_other_row():
    def answer(inputs):
        labels = inputs["labels"].clone()
        labels[::2, 0] = 1 - labels[::2, 0]
        return labels

    task = NeuralGpu("consecutive", None, bits=3, test_rows=4)
    scores = task.test(answering(task, answer))
    assert [scores[f"sequence_accuracy_{bits}"] for bits in (3, 6, 30)] == [0.5] * 3
    assert [scores[f"bit_accuracy_{bits}"] for bits in (3, 6, 30)] == pytest.approx([7 / 8, 13 / 14, 61 / 62])


@torch.no_grad()
def test_an_adder_is_also_scored_with_twice_its_steps():
    task = NeuralGpu("interleaved", None, bits=1, test_rows=4)
    model = tiny.model(task.head.kind, **task.load(1, 0), halting="input_length").eval()
    ids = task.collate(task.validation[:2])["input_ids"]
    torch.testing.assert_close(with_fixed_steps(model, ids.shape[1])(ids).logits, model(ids).logits)

    def right_if_doubled(module, args, inputs, output):
        if isinstance(module, task.head.kind):
            doubled = (output.ponder_steps == 2 * inputs["input_ids"].shape[1]).long()
            output["logits"] = F.one_hot((inputs["labels"] + 1 - doubled) % 3, 3).float()

    with torch.nn.modules.module.register_module_forward_hook(right_if_doubled, with_kwargs=True):
        scores = task.test(model)
    for bits in (1, 2, 10):
        assert (scores[f"sequence_accuracy_{bits}"], scores[f"sequence_accuracy_{bits}_with_twice_the_steps"]) == (0, 1)


def test_babi_counts_solved_tasks(data):
    calls = []

    def answer(inputs):
        calls.append(labels := inputs["labels"].clone())
        labels[0] = (labels[0] + (len(calls) == 1)) % 3
        return labels

    task = Babi("joint", str(data))
    scores = task.test(answering(task, answer))
    assert (scores["solved"], scores["error"]) == (19, pytest.approx(1 / 6 / 20))


@torch.no_grad()
def test_the_babi_cards_example_computes_what_training_does(data, tmp_path):
    task = Babi("qa1", str(data))
    model = answering(task)
    for part in (model, task.tokenizer):
        part.save_pretrained(tmp_path)
    exec(task.usage(str(tmp_path)), names := {})
    batch = task.collate([{"lines": names["lines"], "answer": "garden"}])
    tiny.close(names["model"](inputs_embeds=names["facts"][None]).logits, model(**task.embed(model, batch)).logits)


@pytest.mark.parametrize(("after", "accuracy"), [(" she", 1), ("e", 0)])
def test_a_lambada_word_is_right_only_if_it_also_ends(data, after, accuracy):
    def answer(inputs):
        following = F.pad(inputs["input_ids"][:, 1:], (0, 1))
        return following.masked_fill(following == 0, task.tokenizer.get_vocab()[after])

    task = Lambada("lambada", str(data), context=32)
    assert task.test(answering(task, answer))["control_accuracy"] == accuracy
