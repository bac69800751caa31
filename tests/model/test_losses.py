"""The arithmetic of the heads that read each token."""

import pytest
import torch
import torch.nn.functional as F

import transformers_ut as ut
from tests import tiny
from tests.test_heads import encoded
from tests.tiny import close
from transformers_ut.model import losses


def test_masked_language_modelling():
    model, labels = tiny.model(ut.UniversalTransformerForMaskedLM), tiny.rows(7, 3, 5, seed=1)
    labels[0][1:], labels[1][:1], labels[2][:2] = -100, -100, -100
    output, rows = model(**tiny.inputs(), labels=tiny.pad(labels, -100)[0]), encoded(model)
    logits = model.lm_head(model.transform(torch.cat([row.output for row in rows])))
    cost = (rows[0].cost + 2 * rows[1].cost + 3 * rows[2].cost) / 6
    close(output.logits[tiny.inputs()["attention_mask"] == 1], logits)
    close(output.loss, F.cross_entropy(logits, torch.cat(labels)) + 0.1 * cost)


def test_question_answering_leaves_out_padding_and_an_end_that_was_cut_off():
    model = tiny.model(ut.UniversalTransformerForQuestionAnswering)
    starts, ends = torch.tensor([2, 1, 0]), torch.tensor([6, 4, 3])  # The second row has three tokens.
    output, rows = model(**tiny.inputs(), start_positions=starts, end_positions=ends), encoded(model)
    scores = [model.qa_outputs(row.output).log_softmax(0) for row in rows]
    answers = scores[0][2, 0] + scores[0][6, 1] + scores[1][1, 0] + scores[2][0, 0] + scores[2][3, 1]
    close(output.end_logits.log_softmax(1)[1, :3], scores[1][:, 1])
    close(output.loss, (-answers + 0.1 * (2 * rows[0].cost + rows[1].cost + 2 * rows[2].cost)) / 5)


@pytest.mark.parametrize("training", [False, True])
def test_logits_made_in_pieces_are_the_same(training, monkeypatch):
    model, batch, calls = tiny.model().train(training), tiny.batch(), []
    expected = model(**batch, use_cache=False)
    monkeypatch.setitem(losses.MAX_LOGITS, training, 1)
    model.lm_head.register_forward_hook(lambda *_: calls.append(None))
    output = model(**batch, use_cache=False)
    close(dict(output), dict(expected))
    close(tiny.gradients(model, output.loss), tiny.gradients(model, expected.loss))
    assert len(calls) > 1
