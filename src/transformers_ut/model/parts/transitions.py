"""The transition function that follows attention in each layer."""

from torch import Tensor, nn
from transformers.activations import ACT2FN

from ...configuration_universal_transformer import UniversalTransformerConfig
from ..attention import Neighbours
from .registry import Part, register_part


class Transition(Part):
    """Maps the running tokens, (count, width), to their updates. The layer adds the norm, dropout and the residual.

    Rows of `x` that lie side by side need not be neighbours in the text: `neighbours.slide` is the way to those.
    """

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)

    def forward(self, x: Tensor, neighbours: Neighbours) -> Tensor:
        raise NotImplementedError


class FeedForward(Transition):
    """Two dense layers, applied to each token alone."""

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.fc1 = nn.Linear(config.hidden_size, config.intermediate_size, config.use_bias)
        self.act = ACT2FN[config.hidden_act]
        self.fc2 = nn.Linear(config.intermediate_size, config.hidden_size, config.use_bias)

    def forward(self, x: Tensor, neighbours: Neighbours) -> Tensor:
        return self.fc2(self.act(self.fc1(x)))


class GatedFeedForward(FeedForward):
    """The activation gates a second projection of the token (Shazeer 2020): GEGLU or SwiGLU, by `hidden_act`."""

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.up = nn.Linear(config.hidden_size, config.intermediate_size, config.use_bias)

    def forward(self, x: Tensor, neighbours: Neighbours) -> Tensor:
        return self.fc2(self.act(self.fc1(x)) * self.up(x))


class DepthwiseConvolution(nn.Module):
    """Mixes each feature with the same feature of nearby tokens: centred, or looking back only if causal."""

    def __init__(self, width: int, taps: int, causal: bool) -> None:
        super().__init__()
        # Two-dimensional, because only that kernel reads features last, which is several times faster.
        self.conv = nn.Conv2d(width, width, (1, taps), groups=width, bias=False)
        self.before = taps - 1 if causal else taps // 2
        self.after = taps - 1 - self.before

    def forward(self, x: Tensor, neighbours: Neighbours) -> Tensor:
        return neighbours.slide(x, self._convolve, self.before, self.after)

    def _convolve(self, rows: Tensor) -> Tensor:
        return self.conv(rows[:, None].permute(0, 3, 1, 2))[:, :, 0].transpose(1, 2)


class SeparableConvolution(FeedForward):
    """A depthwise convolution before each dense layer, with the authors' widths of 3 and 5 tokens."""

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.depthwise1 = DepthwiseConvolution(config.hidden_size, 3, causal)
        self.depthwise2 = DepthwiseConvolution(config.intermediate_size, 5, causal)

    def forward(self, x: Tensor, neighbours: Neighbours) -> Tensor:
        x = self.act(self.fc1(self.depthwise1(x, neighbours)))
        return self.fc2(self.depthwise2(x, neighbours))


def register_transition(name: str, cls: type[Transition]) -> None:
    """Makes `transition=name` choose this class."""
    register_part("transition", Transition, name, cls)


register_transition("ffn", FeedForward)
register_transition("gated", GatedFeedForward)
register_transition("sepconv", SeparableConvolution)
