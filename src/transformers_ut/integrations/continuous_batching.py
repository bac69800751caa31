"""The causal model as Transformers' continuous batching runs it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import ContinuousBatchingManager, ContinuousMixin, PreTrainedConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..errors import UsageError
from .attention import attention_function
from .compat import require_transformers
from .onednn import cpu_kernels
from .paged import Engine, check_servable, run_in_engine, slots_of_layers


class PagedEngine(Engine):
    """All requests lie in one row, and the engine's mask keeps them apart."""

    def __init__(self, model: Any, cache: Any, mask: Tensor | None, positions: Tensor, batch: dict[str, Any]) -> None:
        self.cache, self.mask, self.batch = cache, mask, batch
        self.function = attention_function(model.config._attn_implementation, positions.is_cpu, False)
        position = model.model.decoder.recurrence.coordinates.positions
        self.sink = position.attention_sink
        if mask is not None and hasattr(position, "bias"):
            (ends,) = batch["cu_seq_lens_k"].values()
            keys = torch.arange(mask.shape[-1], device=mask.device) - ends[:-1].repeat_interleave(ends.diff())
            self.mask = mask + position.bias(positions.long(), keys[None]).to(mask.dtype)
        if self.mask is not None and self.sink:
            self.mask = F.pad(self.mask, (1, 0))

    def attend(self, slot: int, module: Any, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        keys, values = self.cache.update(_as_row(keys), _as_row(values), slot, dict(self.batch))
        if self.sink:
            keys, values = F.pad(keys, (0, 0, 1, 0)), F.pad(values, (0, 0, 1, 0))
        settings = {"dropout": 0.0, "scaling": module.head_size**-0.5, "is_causal": False}
        return self.function(module, _as_row(query), keys, values, self.mask, **settings)[0][0]

    def store(self, slot: int, keys: Tensor, values: Tensor) -> None:
        nothing = [index[:0] for index in self.batch.get("read_index", ())]
        self.cache.update(_as_row(keys), _as_row(values), slot, self.batch | {"read_index": nothing})


def _as_row(heads: Tensor) -> Tensor:
    return heads.transpose(0, 1)[None]


class PagedModel(ContinuousMixin):
    """Stands for a model in one manager, at one depth and threshold. Its config has a layer for each cache slot."""

    def __init__(self, model: Any, settings: dict[str, Any]) -> None:
        check_servable(model.config)
        settings = {"num_decoder_steps": model.model.decoder._cap(settings.get("num_decoder_steps"), 0)} | settings
        config = PreTrainedConfig(attn_implementation="sdpa")  # under which the engine makes masks
        config.num_hidden_layers = sum(map(len, slots_of_layers(model.config, settings["num_decoder_steps"])))
        config.num_attention_heads, config.head_dim = model.config.num_attention_heads, model.config.attention_head_size
        config.num_key_value_heads = model.config.num_key_value_heads or config.num_attention_heads
        for name in ("vocab_size", "hidden_size", "eos_token_id", "max_position_embeddings"):
            setattr(config, name, getattr(model.config, name, None))
        self.__dict__.update(served=model.eval(), settings=settings, config=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("served"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.served, name, value)  # A persistent manager leaves itself on the model.

    def eval(self) -> "PagedModel":
        return self

    def __call__(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor | None,
        cache: Any,
        logits_to_keep: Tensor | slice = slice(None),
        **batch: Any,
    ) -> CausalLMOutputWithPast:
        model = self.served
        engine = PagedEngine(model, cache, attention_mask, position_ids, batch)
        with cpu_kernels(model):
            embeddings = model.get_input_embeddings()(input_ids[0])
            states = run_in_engine(model, engine, embeddings, position_ids[0], **self.settings)
            return CausalLMOutputWithPast(logits=model.lm_head(states[logits_to_keep])[None])


class BoundedManager(ContinuousBatchingManager):
    """Refuses a request that may run out of positions. In a pass, that error would end all the others too."""

    def add_request(
        self, input_ids: list[int], request_id: Any = None, max_new_tokens: int | None = None, *args: Any, **kwargs: Any
    ) -> str | None:
        new = max_new_tokens or self.generation_config.max_new_tokens or 2**30
        if check := getattr(self.model.model.decoder.recurrence.coordinates.positions, "check_positions", None):
            try:
                check(torch.tensor([[len(input_ids) + new - 2]]))
            except UsageError as error:
                raise UsageError(f"{len(input_ids)} tokens and up to {new} new ones are too many. {error}") from None
        return super().add_request(input_ids, request_id, max_new_tokens, *args, **kwargs)


def new_manager(model: Any, settings: dict[str, Any], *args: Any, **kwargs: Any) -> ContinuousBatchingManager:
    """The stock `init_continuous_batching`, with the depth and the threshold of `settings`."""
    require_transformers((5, 19), "Continuous batching")
    paged = PagedModel(model, settings)
    manager = paged.init_continuous_batching(*args, **kwargs)
    batching = manager.continuous_batching_config
    if any(batching.cuda_graph_booleans) or batching.varlen_compile_config or batching.decode_compile_config:
        raise UsageError("The loop's length depends on the data, so leave `use_cuda_graph` and compilation off.")
    if manager.model.settings != paged.settings:
        raise UsageError(
            f"The persistent manager runs with {manager.model.settings}. To change that, first call "
            "`destroy_cached_continuous_batching_manager`."
        )
    manager.__class__ = BoundedManager
    return manager
