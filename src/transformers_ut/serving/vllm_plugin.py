"""What vLLM runs in each of its processes: it learns our model's name and shape, and what cannot be served."""

from typing import Any

from vllm import ModelRegistry
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig
from vllm.transformers_utils.model_arch_config_convertor import (
    MODEL_ARCH_CONFIG_CONVERTORS,
    ModelArchConfigConvertorBase,
)

from ..configuration_universal_transformer import CALL_SETTINGS, UniversalTransformerConfig
from ..errors import UsageError
from ..integrations.paged import check_servable
from ..integrations.remote_code import AUTO_CLASSES, load_parts


def register() -> None:
    MODEL_ARCH_CONFIG_CONVERTORS[UniversalTransformerConfig.model_type] = Shape
    for name in {*AUTO_CLASSES.values()}:  # All heads, so that each is refused for its own reason.
        ModelRegistry.register_model(name, f"{__package__}.vllm_model:LoopedForCausalLM")
        MODELS_CONFIG_MAP[name] = Checks


def hub_arguments(model_config: Any) -> dict[str, Any]:
    return {"revision": model_config.revision, "token": model_config.hf_token}


def load_own_parts(model_config: Any) -> None:
    trust = {"trust_remote_code": model_config.trust_remote_code, "config": model_config.hf_config}
    load_parts(model_config.model, hub_arguments(model_config) | trust)


class Shape(ModelArchConfigConvertorBase):
    def get_head_size(self) -> int:
        return self.hf_config.attention_head_size

    def get_total_num_kv_heads(self) -> int:
        return self.hf_config.num_key_value_heads or self.hf_config.num_attention_heads


class Checks(VerifyAndUpdateConfig):
    """They run in the process that the user started. A worker would tell a mistake as a crash."""

    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        config, overrides = model_config.hf_config, model_config.hf_overrides
        given = overrides if isinstance(overrides, dict) else {}
        load_own_parts(model_config)
        config.check_fields()
        check_servable(config)
        if idle := config.without_effect(given):
            raise UsageError(idle[0])
        config._warn_of_unknown(given)
        if hasattr(position := config.part("position_embedding"), "bias") or position.attention_sink:
            raise UsageError(
                f"`position_embedding={config.position_embedding!r}` adds to attention's scores, which vLLM's kernels "
                "cannot. Use `transformers-ut serve`."
            )
        saved = model_config.try_get_generation_config()  # As in `generate`, these come before the config's.
        config.update({name: saved[name] for name in CALL_SETTINGS if saved.get(name) and name not in given})
        model_config.model_arch_config = model_config.get_model_arch_config()
        model_config.enforce_eager = True  # The loop's length and shapes depend on the data.

    @staticmethod
    def verify_and_update_config(vllm_config: Any) -> None:
        model_config, processes = vllm_config.model_config, vllm_config.parallel_config.tensor_parallel_size
        if (heads := model_config.get_total_num_kv_heads()) % processes:
            raise UsageError(f"`tensor_parallel_size` must divide the {heads} key heads, got {processes}.")
        if processes > 1 and model_config.hf_config.qk_norm == "full":
            raise UsageError("`qk_norm='full'` spans all heads, so `tensor_parallel_size` must be 1.")
