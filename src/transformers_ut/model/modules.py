"""The small modules that layers and heads are built from: norms, dropout and the token embedding."""

from torch import Tensor, nn

from ..configuration_universal_transformer import UniversalTransformerConfig


def new_norm(config: UniversalTransformerConfig, width: int | None = None) -> nn.Module:
    if config.norm_type == "rms":
        return nn.RMSNorm(width or config.hidden_size, config.norm_eps)
    return nn.LayerNorm(width or config.hidden_size, config.norm_eps, bias=config.use_bias)


class Dropout(nn.Dropout):
    """Follows a field of the config, until someone sets `p`, as TRL's `disable_dropout` does."""

    def __init__(self, config: UniversalTransformerConfig, field: str = "dropout") -> None:
        super().__init__()
        self.config, self.field = config, field
        self.given: float | None = None

    @property
    def p(self) -> float:
        rate = getattr(self.config, self.field) if self.given is None else self.given
        return self.config.dropout if rate is None else rate

    @p.setter
    def p(self, value: float) -> None:
        self.given = value


class ScaledEmbedding(nn.Embedding):
    """Stored at the scale of an output layer, and read out √width times larger, as loud as the coordinates."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        # No padding row: the pad id is also the usual start token, which has to learn.
        super().__init__(config.vocab_size, config.embedding_size or config.hidden_size)
        self.embed_scale = self.embedding_dim**0.5 if config.scale_embedding else 1.0

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) * self.embed_scale
