"""Models from existing weights: looped language models, BERT, ALBERT, Llama, T5 and the authors' tensor2tensor code."""

from .encoders import ENCODER_TYPES, from_albert, from_bert
from .families import convert
from .llama import from_llama
from .looped import from_looped
from .t5 import from_t5
from .tensor2tensor import from_tensor2tensor

__all__ = [
    "ENCODER_TYPES",
    "convert",
    "from_albert",
    "from_bert",
    "from_llama",
    "from_looped",
    "from_t5",
    "from_tensor2tensor",
]
