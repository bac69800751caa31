"""Brings a converted T5's activations into the range of float16, without changing its outputs.

Flan-T5's state reaches several times float16's largest number. Only RMS norms read that state, so all that writes to it
can be made smaller together, and epsilon with it. A power of two does that without rounding.
"""

import logging
import math

import torch
from torch import Tensor, nn

from .. import UniversalTransformerForSeq2SeqLM
from .weights import EMBEDDING, OUTPUT_LAYER, build

_LARGEST = torch.finfo(torch.float16).max
_HEADROOM = 4  # Other inputs go higher than the probe does.
_PROBE_SHAPE = (16, 16)

logger = logging.getLogger(__name__)


def fit_float16(model: UniversalTransformerForSeq2SeqLM) -> UniversalTransformerForSeq2SeqLM:
    """A model that fits stays as it is, since smaller weights need another learning rate."""
    peak = _peak(model)
    if peak <= _LARGEST or not math.isfinite(peak):
        return model
    halvings = math.ceil(math.log2(peak * _HEADROOM / _LARGEST))
    logger.info(f"Activations reach {peak:,.0f}, too much for float16. Scaled the state by 1/{2**halvings}.")
    return _shrunk(model, halvings)


@torch.no_grad()
def _peak(model: UniversalTransformerForSeq2SeqLM) -> float:
    """The largest input of any norm or dense layer, on random tokens. Low ids are the common words, so most are low."""
    peaks: list[Tensor] = []
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs: peaks.append(inputs[0].abs().max()))
        for module in model.modules()
        if isinstance(module, nn.Linear | nn.RMSNorm)
    ]
    ids = (model.config.vocab_size ** torch.rand(_PROBE_SHAPE, generator=torch.Generator().manual_seed(0))).long()
    ids[:, -1] = 1
    model(ids, labels=ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(peaks).max().item()


def _shrunk(model: UniversalTransformerForSeq2SeqLM, halvings: int) -> UniversalTransformerForSeq2SeqLM:
    config, state = model.config, model.state_dict()
    # Two matrices in a row share the factor, which keeps both nearer to the size that they were trained at.
    first = halvings // 2
    inner = first if config.transition == "gated" else 0
    shares = {
        EMBEDDING: halvings,
        "v_proj.weight": first,
        "out_proj.weight": halvings - first,
        "up.weight": inner,
        "fc2.weight": halvings - inner,
    }
    if config.tie_word_embeddings:
        del state[OUTPUT_LAYER]
        shares["decoder.recurrence.final_norm.weight"] = -halvings
    for name, tensor in state.items():
        tensor *= 0.5 ** next((share for ending, share in shares.items() if name.endswith(ending)), 0)
    config.norm_eps *= 0.25**halvings
    return build(UniversalTransformerForSeq2SeqLM, config, state)
