"""Enters the model in the lists by which other libraries know what to do with it."""

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..configuration_universal_transformer import UniversalTransformerConfig
from .pipeline import register_pipeline
from .shipping import AUTO_CLASSES


def register_with_libraries() -> None:
    register_pipeline()
    name = UniversalTransformerConfig.model_type
    # Under `label_smoothing_factor`, Trainer shifts the labels only for the classes on this list.
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault(name, AUTO_CLASSES["AutoModelForCausalLM"])
    try:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as lora_targets
    except ImportError:
        return
    lora_targets.setdefault(name, ["q_proj", "v_proj"])
