"""The Universal Transformer for Hugging Face Transformers. Importing registers the Auto classes and the pipeline."""

import transformers

from .configuration_universal_transformer import UniversalTransformerConfig
from .modeling_universal_transformer import (
    UniversalTransformerEncoderModel,
    UniversalTransformerForCausalLM,
    UniversalTransformerForSeq2SeqLM,
    UniversalTransformerForSequenceClassification,
    UniversalTransformerForTokenClassification,
    UniversalTransformerModel,
)
from .shipping import AUTO_CLASSES

__all__ = [
    "UniversalTransformerConfig",
    "UniversalTransformerEncoderModel",
    "UniversalTransformerForCausalLM",
    "UniversalTransformerForSeq2SeqLM",
    "UniversalTransformerForSequenceClassification",
    "UniversalTransformerForTokenClassification",
    "UniversalTransformerModel",
]

transformers.AutoConfig.register(UniversalTransformerConfig.model_type, UniversalTransformerConfig, exist_ok=True)
for _auto, _model in AUTO_CLASSES.items():
    getattr(transformers, _auto).register(UniversalTransformerConfig, globals()[_model], exist_ok=True)
