"""A checkpoint of the authors' implementation, tensor2tensor 1.15, as a model that gives the same logits."""

import os
import re
from pathlib import Path

import torch
from torch import Tensor

from .. import UniversalTransformerConfig, UniversalTransformerForSeq2SeqLM
from ..errors import UsageError
from .hparams import HParams
from .target_space import TARGET_SPACES, target_space
from .variables import read_variables
from .weights import EMBEDDING, OUTPUT_LAYER, STACKS, State, Weights, some, under

_ROOT = "universal_transformer"
_SPACE_TABLE = "body/target_space_embedding/kernel"


def from_tensor2tensor(
    folder: str | os.PathLike[str], *, target_space_id: int | None = None
) -> UniversalTransformerForSeq2SeqLM:
    """Convert a folder with `hparams.json`, and `weights.npz` or else a TensorFlow checkpoint: its latest one.

    Args:
        target_space_id: The problem's `SpaceID`. By default it is read from the settings or the optimizer's slots.

    Raises:
        ValueError: A setting is not supported, the target space is unknown, or a tensor is missing, left over or of
            the wrong shape.
        ImportError: There is only a checkpoint, and TensorFlow is not installed.
    """
    folder = Path(folder).expanduser()
    hparams = HParams(folder)
    config = hparams.config()
    weights, slots = read_variables(folder, watched=f"{_ROOT}/{_SPACE_TABLE}")
    config.vocab_size = _vocabulary_size(weights)
    variables = _Variables(weights, config)

    table = variables.embeddings(hparams.integer("symbol_modality_num_shards", 16))
    # Id 0, which starts the decoder, is embedded as zeros but scored with its row. So the two tables cannot be tied.
    state = {OUTPUT_LAYER: table, EMBEDDING: table.index_fill(0, torch.tensor(0), 0)}
    for stack in STACKS:
        state |= under(f"model.{stack}.recurrence", variables.stack(stack))
    if hparams.choice("use_target_space_embedding"):
        # It is added to the encoder's input once, as the first step's signal is.
        spaces = variables.take(_SPACE_TABLE, TARGET_SPACES, config.hidden_size)
        row = target_space(target_space_id, hparams, slots)
        state["model.encoder.recurrence.coordinates.steps.weight"][0] += spaces[row]
    elif target_space_id is not None:
        raise UsageError(f"`target_space_id` has no effect: {hparams.path} turns 'use_target_space_embedding' off.")
    return weights.build(UniversalTransformerForSeq2SeqLM, config, state)


def _vocabulary_size(weights: Weights) -> int:
    """From the table's name. The problem decides it, and what is shared, only after the settings have been saved."""
    if not any(name.startswith(f"{_ROOT}/") for name in weights.left):
        roots = some({name.partition("/")[0] for name in weights.left}) or "none"
        raise UsageError(f"{weights.origin} is not of the model {_ROOT}: its variables' scopes are {roots}.")
    found = (re.match(rf"{_ROOT}/(symbol_modality_(\d+)_\d+/\w+)/", name) for name in weights.left)
    tables = {match[1]: int(match[2]) for match in found if match}
    if [name.rpartition("/")[2] for name in tables] != ["shared"]:
        raise UsageError(
            f"Inputs, targets and softmax must share one vocabulary, but the tables in {weights.origin} are: "
            f"{some(tables) or 'none'}."
        )
    return tables.popitem()[1]


class _Variables:
    """Takes tensors by their names, and returns them by ours, with the state's channels in our order."""

    def __init__(self, weights: Weights, config: UniversalTransformerConfig) -> None:
        self.weights, self.config, self.width = weights, config, config.hidden_size

    def take(self, name: str, *shape: int, channels: int | None = -1) -> Tensor:
        """Its sines fill the first half of the state, ours every other channel. `channels` is the state's axis."""
        tensor = self.weights.take(f"{_ROOT}/{name}", *shape)
        if channels is None:
            return tensor
        return tensor.index_select(channels, torch.arange(self.width).view(2, -1).T.flatten())

    def embeddings(self, shards: int) -> Tensor:
        size = self.config.vocab_size
        heights = (size // shards + (number < size % shards) for number in range(shards))
        scope = f"symbol_modality_{size}_{self.width}/shared"
        return torch.cat([self.take(f"{scope}/weights_{n}", height, self.width) for n, height in enumerate(heights)])

    def stack(self, stack: str) -> State:
        config, act = self.config, self.config.halting != "none"
        loop = f"body/{stack}/universal_transformer_{'act' if act else 'basic'}"
        steps = self.take(f"{loop}/layer_embedding", config.num_encoder_steps, 1, 1, self.width)
        state = {"coordinates.steps.weight": steps[:, 0, 0] * self.width**0.5}
        for number in range(config.layers_per_step):
            state |= under(f"layers.{number}", self.layer(f"{loop}/rec_layer_{number}", stack == "decoder"))
        if act:
            unit = f"{loop}/sigmoid_activation_for_pondering/dense"
            state["halting.unit.weight"] = self.take(f"{unit}/kernel", self.width, 1, channels=0).T
            state["halting.unit.bias"] = self.take(f"{unit}/bias", 1, channels=None)
        if config.norm_position == "pre":
            state |= under("final_norm", self.norm(f"body/{stack}"))
        return state

    def layer(self, scope: str, cross_attention: bool) -> State:
        attentions = {"self_attn": "self_attention"} | ({"cross_attn": "encdec_attention"} if cross_attention else {})
        state = under("transition", self.transition(f"{scope}/ffn"))
        for ours, theirs in attentions.items():
            state |= under(ours, self.attention(f"{scope}/{theirs}/multihead_attention"))
        for ours, theirs in (attentions | {"transition": "ffn"}).items():
            state |= under(f"{ours}_norm", self.norm(f"{scope}/{theirs}"))
        return state

    def norm(self, scope: str) -> State:
        place = "layer_prepostprocess" if self.config.norm_position == "pre" else "layer_postprocess"
        name = f"{scope}/{place}/layer_norm/layer_norm"
        return {"weight": self.take(f"{name}_scale", self.width), "bias": self.take(f"{name}_bias", self.width)}

    def attention(self, scope: str) -> State:
        state: State = {}
        for ours, theirs, channels in (("q", "q", 0), ("k", "k", 0), ("v", "v", 0), ("out", "output_transform", 1)):
            kernel = self.take(f"{scope}/{theirs}/kernel", self.width, self.width, channels=channels)
            state |= under(f"{ours}_proj", {"weight": kernel.T, "bias": torch.zeros(self.width)})
        return state

    def transition(self, scope: str) -> State:
        width, inner = self.width, self.config.intermediate_size
        state: State = {}
        for number, (taps, reads, writes) in enumerate([(3, width, inner), (5, inner, width)], 1):
            first = number == 1  # it reads the state, and the second writes to it
            side = -2 if first else -1
            if self.config.transition == "sepconv":
                name = f"{scope}/sepconv_relu_sepconv/conv{number}_single"
                depthwise = self.take(f"{name}/depthwise_kernel", taps, 1, reads, 1, channels=-2 if first else None)
                state[f"depthwise{number}.conv.weight"] = depthwise.permute(2, 3, 1, 0)
                kernel = self.take(f"{name}/pointwise_kernel", 1, 1, reads, writes, channels=side)[0, 0]
            else:
                name = f"{scope}/conv{number}"
                kernel = self.take(f"{name}/kernel", reads, writes, channels=side)
            state[f"fc{number}.weight"] = kernel.T
            state[f"fc{number}.bias"] = self.take(f"{name}/bias", writes, channels=None if first else -1)
        return state
