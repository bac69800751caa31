"""The causal model as vLLM runs it: our modules, around vLLM's attention, linear layers and norms."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention.attention import Attention, unified_kv_cache_update
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.models.transformers.utils import replace_linear_class
from vllm.model_executor.models.utils import AutoWeightsLoader

from ..configuration_universal_transformer import UniversalTransformerConfig
from ..errors import UsageError
from ..integrations.paged import Engine, run_in_engine, slots_of_layers
from ..model.attention import SelfAttention
from ..model.layer import Layer
from ..model.parts.registry import Part, fill_as_written, is_built_in
from ..model.parts.transitions import FeedForward, GatedFeedForward
from ..modeling_universal_transformer import UniversalTransformerForCausalLM
from .vllm_plugin import hub_arguments, load_own_parts

# How tensor parallelism splits each linear layer. A user's part stays whole and as it is, since it may read a weight.
_SPLITS = {
    SelfAttention: {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "out_proj": "rowwise"},
    FeedForward: {"fc1": "colwise", "fc2": "rowwise"},
    GatedFeedForward: {"fc1": "colwise", "up": "colwise", "fc2": "rowwise"},
}


class Slots(nn.ModuleList, Engine):
    """One of vLLM's attention layers for each layer at each step."""

    def __init__(self, vllm_config: Any, count: int) -> None:
        shape, parallel = vllm_config.model_config, vllm_config.parallel_config
        size = shape.get_head_size()
        heads = shape.get_num_attention_heads(parallel), size, size**-0.5, shape.get_num_kv_heads(parallel)
        cache = vllm_config.cache_config
        super().__init__(Attention(*heads, cache_config=cache, prefix=f"slots.{slot}") for slot in range(count))
        self.layers: list[Any] = list(self)
        backend = self.layers[0].attn_backend
        if not backend.supports_head_size(size):
            raise UsageError(f"vLLM's attention has no `head_size` of {size}. Use `transformers-ut serve`.")
        # A connector that sends the cache elsewhere learns of a slot only as it is attended to.
        self.stores_alone = not backend.forward_includes_kv_cache_update and vllm_config.kv_transfer_config is None

    def attend(self, slot: int, module: Any, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return self.layers[slot](query, keys, values).view(query.shape)

    def store(self, slot: int, keys: Tensor, values: Tensor) -> None:
        layer = self.layers[slot]
        if self.stores_alone:
            unified_kv_cache_update(keys, values, layer.layer_name)
        else:
            layer(keys.new_zeros(len(keys), layer.num_heads, layer.head_size), keys, values)


class LoopedForCausalLM(nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        model_config = vllm_config.model_config
        config, self.steps = copy.copy(model_config.hf_config), model_config.hf_config.num_decoder_steps
        load_own_parts(model_config)
        if config.step_embedding == "learned":  # The table has the saved depth, whichever is asked for.
            saved = UniversalTransformerConfig.get_config_dict(model_config.model, **hub_arguments(model_config))[0]
            config.num_decoder_steps = saved["num_decoder_steps"]
        with torch.device("meta"):  # so that no process ever holds the whole of a layer that is split
            self.looped = UniversalTransformerForCausalLM(config)
        decoder = self.looped.model.decoder
        slots = slots_of_layers(config, decoder._cap(self.steps, 0))
        if check := getattr(decoder.recurrence.coordinates.positions, "check_positions", None):
            check(torch.tensor([[model_config.max_model_len - 1]]))
        self.slots = Slots(vllm_config, sum(map(len, slots)))
        self._allocate(vllm_config.quant_config)

    @torch.no_grad()
    def _allocate(self, quant_config: Any) -> None:
        model = self.looped
        model.lm_head = replace_linear_class(model.lm_head, prefix="lm_head")
        for path, module in list(model.named_modules()):
            for name, split in _SPLITS.get(type(module), {}).items():
                linear = replace_linear_class(getattr(module, name), split, quant_config, prefix=f"{path}.{name}")
                setattr(module, name, linear)
            if isinstance(module, Layer) and model.config.norm_type == "rms":
                for name in module.norm_names.values():
                    setattr(module, name, RMSNorm(model.config.hidden_size, model.config.norm_eps))
        for module in model.modules():
            if any(tensor.is_meta for tensor in (*module.parameters(False), *module.buffers(False))):
                module.to_empty(device=torch.get_default_device(), recurse=False)
        for module in model.modules():
            if isinstance(module, Part) and not is_built_in(type(module)):
                fill_as_written(module)
        if model.config.tie_word_embeddings:
            model.lm_head.weight = model.get_input_embeddings().weight

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        unused = ["model.decoder.recurrence.halting."]  # by a rule without weights that takes the saved one's place
        loaded = AutoWeightsLoader(self.looped, ignore_unexpected_prefixes=unused).load_weights(weights)
        return {f"looped.{name}" for name in loaded}

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.looped.get_input_embeddings()(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        embeddings = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        return run_in_engine(self.looped, self.slots, embeddings, positions, self.steps)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.looped.lm_head(hidden_states)
