"""Bad input is refused by name, and empty rows do no harm."""

import pytest
import torch

from tests import tiny
from tests.tiny import close
from transformers_ut import (
    UniversalTransformerForCausalLM,
    UniversalTransformerForSequenceClassification,
    UniversalTransformerForTokenClassification,
)

IDS = torch.full((3, 7), 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": IDS * 12}, "`input_ids` holds the id 24, but `vocab_size` is 24"),
        ({"input_ids": -IDS}, "`input_ids` holds the id -2"),
        ({"input_ids": IDS.float()}, "`input_ids` must hold integer ids"),
        ({"input_ids": IDS[0]}, r"`input_ids` must have the shape \(batch, length\)"),
        ({"input_ids": IDS[:, :0]}, "not be empty"),
        ({"input_ids": None}, "exactly one of `input_ids` and `inputs_embeds`"),
        ({"inputs_embeds": torch.zeros(3, 7, 16)}, "exactly one of"),
        ({"input_ids": None, "inputs_embeds": torch.zeros(3, 7, 5)}, r"\(batch, length, 16\)"),
        ({"labels": IDS * 50}, "`labels` holds the id 100"),
        ({"labels": -IDS}, "`labels` holds the id -2"),
        ({"labels": IDS[:2]}, "encoder's input has 3 rows, but the decoder's has 2"),
        ({"decoder_input_ids": IDS}, r"`labels` must have the shape \(3, 7\)"),
        ({"decoder_input_ids": IDS[:, :6] * 20}, "`decoder_input_ids` holds the id 40"),
        ({"attention_mask": IDS[:, :5]}, r"`attention_mask` must have the shape \(3, 7\)"),
        ({"attention_mask": torch.ones(3, 1, 7, 7)}, r"`attention_mask` must have the shape \(3, 7\)"),
        ({"attention_mask": torch.full((3, 7), -1e9)}, "must be 1 at tokens and 0 at padding"),
        ({"decoder_attention_mask": torch.ones(3, 7)}, r"`decoder_attention_mask` must have the shape \(3, 6\)"),
        ({"num_encoder_steps": 0}, "`num_encoder_steps` must be an integer from 1"),
        ({"num_decoder_steps": 0}, "`num_decoder_steps` must be an integer from 1"),
        ({"num_decoder_steps": 6}, r"needs 6 steps \(`num_decoder_steps`\), but the learned step table has 5"),
        ({"num_decoder_steps": 10**9}, "`num_decoder_steps` must be an integer from 1 to 100,000"),
        ({"position_ids": IDS.float()}, "`position_ids` must be a tensor of integers"),
        ({"position_ids": IDS[:2]}, r"`position_ids` must have the shape \(3, 7\)"),
        ({"position_ids": -IDS}, "`position_ids` must not be negative"),
        ({"halting_threshold": 2}, "`halting_threshold` must be"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        tiny.model(step_embedding="learned")(**{**tiny.batch(), **change})


@pytest.mark.parametrize("name", ["num_decoder_step", "cu_seq_lens_q"])
def test_an_argument_that_would_be_ignored_is_refused(name):
    with pytest.raises(TypeError, match=f"no argument `{name}`"):
        tiny.model()(**tiny.batch(), **{name: 3})


def test_input_length_names_its_limits():
    model = tiny.model(halting="input_length", step_embedding="learned")
    with pytest.raises(ValueError, match=r"needs 7 steps.*table has 5"):
        model(**tiny.batch())
    with pytest.raises(ValueError, match="the input decides"):
        model(**tiny.batch(), num_encoder_steps=3)


SETTINGS = [
    {},
    {"halting": "none", "transition": "sepconv"},
    {"halting": "input_length", "position_embedding": "rotary"},
    {"position_embedding": "relative", "attn_implementation": "eager", "norm_position": "post"},
]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("source", [0, 4])
def test_a_row_without_labels_changes_nothing(settings, source):
    model, batch = tiny.model(**settings), tiny.batch((7, 3, source), (4, 6, 0))
    with_row, without = model(**batch), model(**{name: value[:2] for name, value in batch.items()})
    assert with_row.logits.isfinite().all()
    close(with_row.logits[:2], without.logits)
    close(with_row.loss, without.loss)
    close(tiny.gradients(model, with_row.loss), tiny.gradients(model, without.loss))


@pytest.mark.parametrize("settings", SETTINGS)
def test_an_empty_source_gives_the_same_result_however_much_padding_it_has(settings):
    model, batch = tiny.model(**settings), tiny.batch((7, 0), (4, 4))
    output = model(**batch)
    alone = model(batch["input_ids"][1:, :1], batch["attention_mask"][1:, :1], labels=batch["labels"][1:])
    close(output.logits[1:], alone.logits)
    assert all(gradient.isfinite().all() for gradient in tiny.gradients(model, output.loss).values())


@pytest.mark.parametrize("settings", SETTINGS[:2] + SETTINGS[3:])
@pytest.mark.parametrize(
    ("head", "labels"),
    [
        (tiny.UniversalTransformerForSeq2SeqLM, (3, 7)),
        (UniversalTransformerForCausalLM, (3, 7)),
        (UniversalTransformerForTokenClassification, (3, 7)),
        (UniversalTransformerForSequenceClassification, (3,)),
    ],
)
def test_a_batch_of_nothing_has_no_loss_and_reaches_every_parameter(settings, head, labels):
    model = tiny.model(head, **settings).train()
    output = model(IDS, torch.zeros_like(IDS), labels=torch.full(labels, -100))
    output.loss.backward()
    assert output.loss == 0
    assert output.logits.isfinite().all()
    assert all(not parameter.grad.any() for parameter in model.parameters())


def test_only_trailing_ignored_labels_are_padding():
    labels = torch.tensor([[-100, 5, -100, 6, -100, -100], [0, 0, 0, 0, 0, 0]])
    output = tiny.model()(IDS[:2], labels=labels)
    assert (output.decoder_ponder_steps > 0).int().tolist() == [[1, 1, 1, 1, 0, 0], [1] * 6]


def test_a_mask_from_the_pad_id_does_not_hide_the_start_token():
    # Such a mask also shows each short row's last label, which thinks, and so would move the ponder cost.
    model, batch = tiny.model(ponder_weight=0), tiny.batch()
    mask = model.prepare_decoder_input_ids_from_labels(batch["labels"]) != model.config.pad_token_id
    close(model(**batch, decoder_attention_mask=mask.long()).loss, model(**batch).loss)


def test_a_single_stack_refuses_the_depth_of_the_other():
    with pytest.raises(ValueError, match="whose depth is `num_decoder_steps`"):
        tiny.model(UniversalTransformerForCausalLM)(IDS, num_encoder_steps=2)
    with pytest.raises(ValueError, match="whose depth is `num_encoder_steps`"):
        tiny.model(UniversalTransformerForTokenClassification)(IDS, num_decoder_steps=2)
