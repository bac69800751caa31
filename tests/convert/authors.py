"""The five looped families, written plainly. It needs nothing of ours, so it also serves as a source's own code."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file


class Authors(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.settings = json.loads(Path(folder, "config.json").read_text())
        files = Path(folder).glob("*.safetensors")
        self.tensors = {name: value.float() for file in files for name, value in load_file(file).items()}
        self.raven = self.settings["model_type"] == "huginn_raven"
        self.huginn = "transformer.coda.0.norm_4.weight" in self.tensors

    @classmethod
    def from_pretrained(cls, folder, **_):
        return cls(folder)

    @classmethod
    def register_for_auto_class(cls, *_, **__):
        pass

    def dense(self, name, x):
        return F.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def norm(self, name, x):
        epsilon = self.settings["norm_eps" if self.raven else "rms_norm_eps"]
        return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * self.tensors[f"{name}.weight"]

    def rotate(self, x):
        size = x.shape[-1]
        speeds = self.settings["rope_base" if self.huginn else "rope_theta"] ** (-torch.arange(0, size, 2) / size)
        if scaling := self.settings.get("rope_scaling"):
            turns, low = speeds * scaling["original_max_position_embeddings"] / math.tau, scaling["low_freq_factor"]
            kept = ((turns - low) / (scaling["high_freq_factor"] - low)).clamp(0, 1)
            speeds = speeds * (kept + (1 - kept) / scaling["factor"])
        pairs = torch.complex(*((x[..., 0::2], x[..., 1::2]) if self.huginn else x.chunk(2, -1)))
        return torch.view_as_real(pairs * torch.exp(1j * torch.arange(x.shape[-2])[:, None] * speeds)).flatten(-2)

    def attention(self, at, x):
        size = self.settings["head_dim"]
        if self.raven:
            fused, keys = self.dense(f"{at}.attn.Wqkv", x), self.settings["num_key_value_heads"] * size
            q, k, v = fused.split([fused.shape[-1] - 2 * keys, keys, keys], -1)
        else:
            q, k, v = (self.dense(f"{at}.self_attn.{name}_proj", x) for name in "qkv")
        if f"{at}.attn.q_norm.weight" in self.tensors:
            q, k = self.norm(f"{at}.attn.q_norm", q), self.norm(f"{at}.attn.k_norm", k)
        if (bias := self.tensors.get(f"{at}.attn.qk_bias")) is not None:
            q, k = q + bias[0].flatten(), k + bias[1].flatten()
        q, k, v = (each.unflatten(-1, (-1, size)).transpose(1, 2) for each in (q, k, v))
        read = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True, enable_gqa=True)
        return self.dense(
            f"{at}.attn.proj" if self.raven else f"{at}.self_attn.o_proj", read.transpose(1, 2).flatten(2)
        )

    def mlp(self, at, x):
        if self.raven:
            gate, up = self.dense(f"{at}.mlp.fc", x).chunk(2, -1)
            return self.dense(f"{at}.mlp.proj", F.silu(gate) * up)
        gate, up = self.dense(f"{at}.mlp.gate_proj", x), self.dense(f"{at}.mlp.up_proj", x)
        return self.dense(f"{at}.mlp.down_proj", F.silu(gate) * up)

    def layers(self, stack, count, x):
        for at in (f"{stack}.{number}" for number in range(self.settings[count])):
            for number, (part, name) in enumerate([(self.attention, "input"), (self.mlp, "post_attention")], 1):
                if self.huginn:
                    x = self.norm(f"{at}.norm_{2 * number}", x + part(at, self.norm(f"{at}.norm_{2 * number - 1}", x)))
                elif f"{at}.attn.q_norm.weight" in self.tensors:
                    x = x + self.norm(f"{at}.norm_{number}", part(at, x))
                else:
                    y = part(at, self.norm(f"{at}.norm_{number}" if self.raven else f"{at}.{name}_layernorm", x))
                    x = x + (self.norm(f"{at}.{name}_layernorm_2", y) if self.settings["model_type"] == "ouro" else y)
        return x

    def forward(self, ids, input_states=None, steps=None):
        settings, gates, earlier = self.settings, [], []
        if self.raven:
            x = self.tensors["transformer.wte.weight"][ids] * settings["init_values"]["embed_scale"]
            embedded, x = self.layers("transformer.prelude", "n_layers_in_prelude", x), input_states
            for _ in range(steps or settings["mean_recurrence"]):
                x = self.dense("transformer.adapter", torch.cat((x, embedded), -1))
                x = self.layers("transformer.core_block", "n_layers_in_recurrent_block", x)
            x = self.norm("transformer.ln_f", x) if self.huginn else x
            x = self.norm("transformer.ln_f", self.layers("transformer.coda", "n_layers_in_coda", x))
        else:
            x = self.tensors["model.embed_tokens.weight"][ids]
            for left in reversed(range(steps or settings.get("total_ut_steps") or settings["num_loops"])):
                x = self.layers("model.layers", "num_hidden_layers", x)
                x = x if left and settings.get("skip_loop_final_norm") else self.norm("model.norm", x)
                if settings["model_type"] == "ouro":
                    gates.append(self.dense("model.early_exit_gate", x)[..., 0].sigmoid())
                    earlier += [x] if left else []
        step_logits = [self.dense("lm_head", state) for state in (*earlier, x)]
        return SimpleNamespace(logits=step_logits[-1], step_logits=step_logits, gates=gates)
