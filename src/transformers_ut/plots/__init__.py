"""Pictures of a model's thinking, of its training, and of quality against compute."""

from .curves import plot_learning_curves
from .picture import Picture
from .thinking import plot_thinking
from .tradeoff import plot_tradeoff

__all__ = ["Picture", "plot_learning_curves", "plot_thinking", "plot_tradeoff"]
