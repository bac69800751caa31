"""`position_embedding="neighbours"` in an encoder, where each cell gathers the few keys that it sees."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import transformers_ut as ut
from tests import tiny
from tests.model.invariants import dense_layout

TAGGER = ut.UniversalTransformerForTokenClassification


def model(*shape, **more):
    return tiny.model(TAGGER, position_embedding="neighbours", grid_shape=list(shape), **more)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(1, 5), st.integers(2, 6), st.sampled_from(["left", "right"]), st.booleans(), st.integers(1, 2))
def test_gathering_equals_attention_over_all_cells(rows, columns, side, dense, key_heads):
    tagger, cells = model(rows, columns, num_key_value_heads=key_heads), rows * columns
    ids, mask = tiny.pad(tiny.rows(cells, cells // 2, cells), side=side)
    with dense_layout() if dense else torch.enable_grad():
        gathered, whole = (tagger(ids, mask, labels=ids % 2, output_attentions=each) for each in (False, True))
    tiny.close(gathered.logits, whole.logits)
    tiny.close(tiny.gradients(tagger, gathered.loss), tiny.gradients(tagger, whole.loss))


def test_given_positions_may_leave_cells_out():
    tagger, ids, positions = model(4, 4), tiny.rows(6)[0][None], torch.tensor([[0, 1, 5, 6, 10, 15]])
    tiny.close(*(tagger(ids, position_ids=positions, output_attentions=each).logits for each in (False, True)))


@pytest.mark.parametrize("steps", [1, 2])
def test_a_step_reaches_one_cell_further_and_not_round_the_edge(steps):
    tagger, ids = model(5, 6, halting="none", num_encoder_steps=steps), tiny.rows(30)[0][None]
    changed = ids.index_fill(1, torch.tensor(2 * 6 + 5), 1)
    moved = (tagger(ids).logits != tagger(changed).logits).any(-1).view(5, 6)
    assert moved.nonzero().tolist() == [[r, c] for r in range(2 - steps, 3 + steps) for c in range(5 - steps, 6)]


def test_the_work_follows_the_cells_and_not_their_square():
    class Count(TorchDispatchMode):
        numbers = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.numbers += sum(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            return result

    work = []
    for size in (10, 40):
        tagger, ids = model(size, size, halting="none"), tiny.rows(size * size)[0][None]
        with Count() as count:
            tagger(ids, labels=ids % 2).loss.backward()
        work.append(count.numbers)
    assert 12 < work[1] / work[0] <= 16


def test_the_weights_serve_a_grid_of_any_size(tmp_path):
    model(3, 3).save_pretrained(tmp_path)
    ids = tiny.rows(35)[0][None]
    tiny.close(TAGGER.from_pretrained(tmp_path, grid_shape=[5, 7])(ids).logits, model(5, 7)(ids).logits)


def test_new_heads_look_evenly_at_the_four_sides():
    with tiny.quietly():
        new = TAGGER(tiny.config(position_embedding="neighbours", num_attention_heads=4))
    table = new.model.encoder.recurrence.coordinates.positions.table.weight
    assert (table == table.max()).tolist() == [[way % 2 == 1] * 4 for way in range(9)]


@pytest.mark.parametrize("shape", [(9,), (3, 3, 3), (3, 0)])
def test_the_shape_must_be_rows_and_columns(shape):
    with pytest.raises(ValueError, match="`grid_shape` must be"):
        model(*shape)
