"""tensor2tensor's settings as our config. Those that change the arithmetic in a way we lack are refused."""

import json
from pathlib import Path
from typing import Any

from .. import UniversalTransformerConfig
from ..errors import UsageError, gist

HPARAMS = "hparams.json"

# The first value is tensor2tensor's default, which also stands for a setting that the file lacks.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "recurrence_type": ("basic", "act"),
    "act_type": ("basic", "accumulated"),
    "transformer_ffn_type": ("fc", "sepconv"),
    "layer_preprocess_sequence": ("n", "none"),
    "layer_postprocess_sequence": ("da", "dan"),
    "use_target_space_embedding": (True, False),
    "ffn_layer": ("dense_relu_dense",),
    "norm_type": ("layer",),
    "self_attention_type": ("dot_product",),
    "attention_key_channels": (0,),
    "attention_value_channels": (0,),
    "hard_attention_k": (0,),
    "proximity_bias": (False,),
    "causal_decoder_self_attention": (True,),
    "unidirectional_encoder": (False,),
    "prepend_mode": ("none",),
    "pos": (None,),
    "add_position_timing_signal": (True,),
    "position_start_index": (None,),
    "add_step_timing_signal": (True,),
    "step_timing_signal_type": ("learned",),
    "add_or_concat_timing_signal": ("add",),
    "add_sru": (False,),
    "mix_with_transformer": (None, ""),
    "use_memory_as_final_state": (False,),
    "multiply_embedding_mode": ("sqrt_depth",),
    "shared_embedding_and_softmax_weights": (True,),
    "weight_dtype": ("float32",),  # "bfloat16" stores an encoding of the weights
}
# These matter only to further training, and are carried over where the file has them.
_TRAINING = {
    "layer_prepostprocess_dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "label_smoothing": "label_smoothing",
    "act_loss_weight": "ponder_weight",
}


class HParams:
    """The settings in a folder's `hparams.json`, each checked as it is asked for."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / HPARAMS
        try:
            self.values = json.loads(self.path.read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(f"{self.path} cannot be read: {gist(error)}.") from error
        if not isinstance(self.values, dict):
            raise UsageError(f"{self.path} must hold a JSON object of settings.")

    def choice(self, name: str) -> Any:
        supported = _SUPPORTED[name]
        value = self.values.get(name, supported[0])
        return self._require(value in supported, name, value, " or ".join(map(json.dumps, supported)))

    def integer(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self._get(name, default)
        return self._require(type(value) is int and value >= least, name, value, f"an integer of at least {least}")

    def fraction(self, name: str, default: float | None = None) -> float:
        value = self._get(name, default)
        return self._require(type(value) in (int, float) and 0 <= value < 1, name, value, "a number from 0 to below 1")

    def config(self) -> UniversalTransformerConfig:
        """All but the size of the vocabulary, which may have to be read from the weights."""
        act = self.choice("recurrence_type") == "act"
        chosen = {name: self.choice(name) for name in _SUPPORTED if act or not name.startswith("act_")}
        pre_norm = chosen["layer_preprocess_sequence"] == "n"
        after, needed = chosen["layer_postprocess_sequence"], "da" if pre_norm else "dan"
        self._require(after == needed, "layer_postprocess_sequence", after, f'"{needed}" with this preprocessing')
        width, heads = self.integer("hidden_size", least=4), self.integer("num_heads")
        self._require(width % 2 == 0, "hidden_size", width, "an even number")
        self._require(width % heads == 0, "num_heads", heads, f"a divisor of {width}")
        steps, epsilon = self.integer("act_max_steps" if act else "num_rec_steps"), self.fraction("norm_epsilon", 1e-6)
        self._require(epsilon > 0, "norm_epsilon", epsilon, "a number above 0")
        training = {ours: self.fraction(theirs) for theirs, ours in _TRAINING.items() if theirs in self.values}
        return UniversalTransformerConfig(
            hidden_size=width,
            intermediate_size=self.integer("filter_size"),
            num_attention_heads=heads,
            transition="sepconv" if chosen["transformer_ffn_type"] == "sepconv" else "ffn",
            norm_position="pre" if pre_norm else "post",
            norm_eps=epsilon,
            tie_word_embeddings=False,
            layers_per_step=self.integer("num_inrecurrence_layers", 1),
            num_encoder_steps=steps,
            num_decoder_steps=steps,
            halting=chosen["act_type"] if act else "none",
            **({"halting_threshold": 1 - self.fraction("act_epsilon", 0.01)} if act else {}),
            step_embedding="learned",
            # Its slowest wave has the frequency 1/10000 exactly, where the paper's stops one channel short of that.
            sinusoid_base=10000 ** (width / (width - 2)),
            **{name: value for name, value in training.items() if act or name != "ponder_weight"},
        )

    def _get(self, name: str, default: Any) -> Any:
        if default is None and name not in self.values:
            raise UsageError(f"{self.path} lacks the setting {name!r}.")
        return self.values.get(name, default)

    def _require(self, holds: bool, name: str, value: Any, supported: str) -> Any:
        if not holds:
            raise UsageError(f"{self.path} sets {name!r} to {json.dumps(value)}, but only {supported} is supported.")
        return value
