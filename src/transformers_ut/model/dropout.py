"""Dropout that trainers can turn off, and that is never recomputed with other random numbers."""

from torch import nn

from ..configuration_universal_transformer import UniversalTransformerConfig


class Dropout(nn.Dropout):
    """Follows a field of the config, until someone sets `p`, as TRL's `disable_dropout` does."""

    def __init__(self, config: UniversalTransformerConfig, field: str = "dropout") -> None:
        super().__init__()
        self.config, self.field = config, field
        self.given: float | None = None

    @property
    def p(self) -> float:
        return getattr(self.config, self.field) if self.given is None else self.given

    @p.setter
    def p(self, value: float) -> None:
        self.given = value


def refuse_redrawn_dropout(loop: nn.Module) -> None:
    """Under FSDP2, Accelerate checkpoints the loop without its random state, which makes the gradient wrong."""
    settings = getattr(getattr(loop, "checkpoint_fn", None), "keywords", {})
    if settings.get("preserve_rng_state") is False and any(isinstance(m, nn.Dropout) and m.p for m in loop.modules()):
        raise ValueError(
            "The `activation_checkpointing` of FSDP's config draws dropout anew in the backward pass, so the gradient "
            "would be wrong. Use the training argument of that name, or set `dropout=0` and `attention_dropout=0`."
        )
