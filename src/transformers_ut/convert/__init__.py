"""Models from existing weights: pretrained ALBERT, Llama and T5, and checkpoints of the authors' tensor2tensor code."""

from .albert import from_albert
from .families import convert
from .llama import from_llama
from .t5 import from_t5
from .tensor2tensor import from_tensor2tensor

__all__ = ["convert", "from_albert", "from_llama", "from_t5", "from_tensor2tensor"]
