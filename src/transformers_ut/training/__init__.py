"""Training, generating and scoring with the stock Trainer and pipeline."""

from ..inference.calibration import calibrate, compare_settings
from ..inference.evaluation import evaluate, generate, sweep_steps, sweep_threshold
from ..inference.loading import load_model
from ..inference.metrics import Bleu, Chrf, ExactMatch, MeanSteps, TokenAccuracy
from .distillation import distill
from .entry import train
from .ponder import PonderCallback

__all__ = [
    "Bleu",
    "Chrf",
    "ExactMatch",
    "MeanSteps",
    "PonderCallback",
    "TokenAccuracy",
    "calibrate",
    "compare_settings",
    "distill",
    "evaluate",
    "generate",
    "load_model",
    "sweep_steps",
    "sweep_threshold",
    "train",
]
