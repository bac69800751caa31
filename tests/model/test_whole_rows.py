"""With `halting_whole_rows`, a row runs as it would with fixed steps, until all its tokens are sure."""

import pytest
import torch

from tests import tiny
from transformers_ut import UniversalTransformerForCausalLM, UniversalTransformerForTokenClassification

RULE = {"halting": "confidence", "halting_whole_rows": True, "halting_patience": 2}


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_row_halts_with_the_fixed_models_output_once_every_token_is_sure(side):
    lengths, shape = (7, 2, 5, 3, 1, 4), {"num_labels": 3, "num_encoder_steps": 9}
    fixed = tiny.model(UniversalTransformerForTokenClassification, halting="none", **shape)
    alone = [torch.cat(fixed(row[None], output_steps=True).step_logits) for row in tiny.rows(*lengths)]
    least_sure = torch.stack([logits.softmax(-1).amax(-1).amin(-1) for logits in alone])
    threshold = least_sure.flatten().sort().values[26:28].mean().item()
    model = tiny.model(UniversalTransformerForTokenClassification, **RULE, halting_threshold=threshold, **shape)
    inputs = tiny.inputs(lengths, side=side)
    output, halted = model(**inputs), set()
    for row, sure in enumerate(least_sure > threshold):
        steps = next((step for step in range(2, 9) if sure[step - 2 : step].all()), 9)
        real = inputs["attention_mask"][row].bool()
        assert output.ponder_steps[row, real].tolist() == [steps] * lengths[row]
        tiny.close(output.logits[row, real], alone[row][steps - 1])
        halted.add(steps)
    assert len(halted) > 2


def test_a_decoder_refuses_it():
    with pytest.raises(ValueError, match="cannot wait for later ones"):
        tiny.model(UniversalTransformerForCausalLM, **RULE)(**tiny.inputs())
