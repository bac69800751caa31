"""A start for bAbI in which each fact already reads the other facts that share its words.

From random weights, induction (task 16) stalls near 50% error: it needs three hops, and no hop pays off alone.
"""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

_SHARPNESS = 1.5
_QUIET = 0.3  # for all that writes to the state, except the first head
_NOT_ITSELF = -20.0


@torch.no_grad()
def start_matching(model: PreTrainedModel, masks: Tensor, likeness: float) -> None:
    """Gives every head keys like its queries, and has the first head copy what it finds.

    At a `likeness` of 1 the masks are all ones, so a word looks the same in every place of a fact.
    """
    masks.mul_((1 - likeness**2) ** 0.5).add_(likeness * masks.shape[1] ** -0.5)
    weights, first = model.state_dict(), slice(model.config.attention_head_size)  # by their names in a checkpoint
    for name, weight in weights.items():
        if name.endswith("self_attn.q_proj.weight"):
            keys, values, out = (weights[name.replace("q_proj", f"{kind}_proj")] for kind in ("k", "v", "out"))
            nn.init.orthogonal_(weight[first], _SHARPNESS)  # type: ignore[arg-type]
            keys.copy_(weight[: len(keys)])
            out.mul_(_QUIET)
            out[:, first] = nn.init.orthogonal_(values[first]).T
        elif name.endswith("fc2.weight"):
            weight.mul_(_QUIET)
        elif name.endswith("relative.table.weight"):
            weight[:, 0] = 0
            weight[0, 0] = _NOT_ITSELF
    model.load_state_dict(weights)
