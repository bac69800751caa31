"""Transformers' own server, on one of our models."""

import gc
import math
from collections.abc import Callable
from typing import Any

import torch
from transformers import ContinuousBatchingConfig

from ..errors import UsageError
from ..integrations.compat import require_transformers
from ..integrations.paged import check_servable

Load = Callable[[], tuple[Any, Any]]


class Loader:
    """Takes the place of the server's `ModelLoader`, which knows only the classes that come with Transformers."""

    def __init__(self, load: Load, settings: dict[str, Any]) -> None:
        self.load, self.settings = load, settings
        model, self.tokenizer = load()  # The model's process would tell a mistake as a crash.
        check_servable(model.config)
        model.model.decoder._cap(settings.get("num_decoder_steps"), 0)
        self.config, self.device = model.config, model.device
        # The server samples only if `do_sample` is set, whatever a request asks. So greedy is a temperature of 0 here.
        defaults = self.defaults = model.generation_config
        defaults.temperature = (defaults.temperature or 1.0) if defaults.do_sample else 0.0
        defaults.top_k, defaults.top_p = defaults.top_k or model.config.vocab_size, defaults.top_p or 1.0
        defaults.do_sample = True

    def load_model_and_processor(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        model, tokenizer = self.load()
        # Each request replaces these values. It cannot set what is off as the engine starts.
        vars(model.generation_config).update(self.settings, do_sample=True, temperature=0.5, top_k=1, top_p=0.5)
        return model, tokenizer

    def load_config(self, name: str) -> tuple[Any, Any]:
        return self.config, self.defaults

    def load_processor(self, name: str) -> Any:
        return self.tokenizer


def serve(
    name: str, load: Load, host: str, port: int, cache_tokens: int | None, max_model_len: int | None, **settings: Any
) -> None:
    """Runs until it is stopped. `load` is pickled, and called again in the model's own process."""
    require_transformers((5, 27), "Serving")
    from transformers.cli.serve import Serve
    from transformers.utils.import_utils import is_serve_available

    if not is_serve_available():
        raise UsageError("Serving needs more packages: pip install 'transformers-ut[serve]'")
    loader = Loader(load, settings)
    longest = getattr(loader.config, "max_position_embeddings", None)
    if max_model_len and longest and max_model_len > longest:
        raise UsageError(f"`max_model_len` can be at most the model's context, which is {longest:,} tokens.")
    gc.collect()
    torch.cuda.empty_cache()

    class Server(Serve):
        def run(self) -> None:
            self.loader = loader
            super().run()

    cache: dict[str, Any] = {}
    if cache_tokens:
        cache["cb_num_blocks"] = math.ceil(cache_tokens / ContinuousBatchingConfig.page_size)
    elif loader.device.type == "cpu":  # The server would fill most of the memory, however much of it is in use.
        cache["cb_max_memory_percent"] = 0.2
    Server(name, continuous_batching=True, host=host, port=port, max_model_len=max_model_len, **cache)
