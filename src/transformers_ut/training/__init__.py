"""Training, generating and scoring with the stock Trainer and pipeline."""

from .ponder import PonderCallback

__all__ = ["PonderCallback"]
