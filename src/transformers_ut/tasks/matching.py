"""A start for bAbI in which each fact already reads the other facts that share its words.

From random weights, induction (task 16) stalls near 50% error: it needs three hops, and no hop pays off alone.
"""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..attention import SelfAttention
from ..coordinates import RelativeBias
from ..transitions import FeedForward

_SHARPNESS = 1.5
_QUIET = 0.3  # for all that writes to the state, except the first head
_NOT_ITSELF = -20.0


@torch.no_grad()
def start_matching(model: PreTrainedModel, masks: Tensor, likeness: float) -> None:
    """Gives every head keys like its queries, and has the first head copy what it finds.

    At a `likeness` of 1 the masks are all ones, so a word looks the same in every place of a fact.
    """
    masks.mul_((1 - likeness**2) ** 0.5).add_(likeness * masks.shape[1] ** -0.5)
    for module in model.modules():
        if isinstance(module, SelfAttention):
            first = slice(module.head_size)
            nn.init.orthogonal_(module.q_proj.weight[first], _SHARPNESS)  # type: ignore[arg-type]
            module.k_proj.weight.copy_(module.q_proj.weight)
            module.out_proj.weight.mul_(_QUIET)
            module.out_proj.weight[:, first] = nn.init.orthogonal_(module.v_proj.weight[first]).T
        elif isinstance(module, FeedForward):
            module.fc2.weight.mul_(_QUIET)
        elif isinstance(module, RelativeBias):
            module.table.weight[:, 0] = 0
            module.table.weight[0, 0] = _NOT_ITSELF
