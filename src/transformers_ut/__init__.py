"""The Universal Transformer for Hugging Face Transformers. Importing registers the Auto classes and the pipeline."""

import transformers

from .configuration_universal_transformer import UniversalTransformerConfig
from .integrations.remote_code import AUTO_CLASSES
from .model.attention import Neighbours
from .model.parts.halting import HaltingRule, Step, Verdict, register_halting_rule
from .model.parts.injection import Injection, register_injection
from .model.parts.positions import PositionEmbedding, register_position_embedding
from .model.parts.transitions import Transition, register_transition
from .modeling_universal_transformer import (
    UniversalTransformerEncoderModel,
    UniversalTransformerForCausalLM,
    UniversalTransformerForMaskedLM,
    UniversalTransformerForQuestionAnswering,
    UniversalTransformerForSeq2SeqLM,
    UniversalTransformerForSequenceClassification,
    UniversalTransformerForTokenClassification,
    UniversalTransformerModel,
)

__all__ = [
    "HaltingRule",
    "Injection",
    "Neighbours",
    "PositionEmbedding",
    "Step",
    "Transition",
    "UniversalTransformerConfig",
    "UniversalTransformerEncoderModel",
    "UniversalTransformerForCausalLM",
    "UniversalTransformerForMaskedLM",
    "UniversalTransformerForQuestionAnswering",
    "UniversalTransformerForSeq2SeqLM",
    "UniversalTransformerForSequenceClassification",
    "UniversalTransformerForTokenClassification",
    "UniversalTransformerModel",
    "Verdict",
    "register_halting_rule",
    "register_injection",
    "register_position_embedding",
    "register_transition",
]

transformers.AutoConfig.register(UniversalTransformerConfig.model_type, UniversalTransformerConfig, exist_ok=True)
for _auto, _model in AUTO_CLASSES.items():
    getattr(transformers, _auto).register(UniversalTransformerConfig, globals()[_model], exist_ok=True)
