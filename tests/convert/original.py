"""tensor2tensor's model on one row, in its own layout and names. It draws each variable when first asked for it."""

import json

import numpy as np
import torch
import torch.nn.functional as F

HPARAMS = {"hidden_size": 8, "filter_size": 12, "num_heads": 2, "num_rec_steps": 3, "act_max_steps": 4}
HPARAMS |= {"target_space_id": 0}


class Original:
    def __init__(self, vocabulary=20, seed=0, **hparams):
        self.hparams, self.vocabulary, self.variables = HPARAMS | hparams, vocabulary, {}
        self.width, self.generator = self.hparams["hidden_size"], torch.Generator().manual_seed(seed)
        self.pre_norm = self.hparams.get("layer_preprocess_sequence", "n") == "n"
        self.source, self.target = (torch.randint(1, vocabulary, (n,), generator=self.generator) for n in (6, 5))
        self.logits, self.ponder_times = self.run()

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "hparams.json").write_text(json.dumps(self.hparams))
        np.savez(folder / "weights.npz", **self.variables)
        return folder

    def get(self, name, *shape):
        name = f"universal_transformer/{name}"
        if name not in self.variables:
            self.variables[name] = 0.3 * torch.randn(shape, generator=self.generator) + name.endswith("scale")
        return self.variables[name]

    def norm(self, scope, x):
        scale, bias = (self.get(f"{scope}/layer_norm/layer_norm_{part}", self.width) for part in ("scale", "bias"))
        return F.layer_norm(x, (self.width,), scale, bias, self.hparams.get("norm_epsilon", 1e-6))

    def sublayer(self, scope, function, x, *arguments):
        if self.pre_norm:
            return x + function(scope, self.norm(f"{scope}/layer_prepostprocess", x), *arguments)
        return self.norm(f"{scope}/layer_postprocess", x + function(scope, x, *arguments))

    def attention(self, scope, x, memory, causal):
        names = ("q", "k", "v", "output_transform")
        *kernels, out = (self.get(f"{scope}/multihead_attention/{n}/kernel", self.width, self.width) for n in names)
        memory, heads = x if memory is None else memory, self.hparams["num_heads"]
        split = [
            (y @ w).unflatten(1, (heads, -1)).transpose(0, 1) for y, w in zip((x, memory, memory), kernels, strict=True)
        ]
        return F.scaled_dot_product_attention(*split, is_causal=causal).transpose(0, 1).flatten(1) @ out

    def transition(self, scope, x, causal):
        for number, taps, size in ((1, 3, self.hparams["filter_size"]), (2, 5, self.width)):
            x, name = x.relu() if number == 2 else x, f"{scope}/conv{number}"
            if self.hparams.get("transformer_ffn_type") == "sepconv":
                name, left = f"{scope}/sepconv_relu_sepconv/conv{number}_single", taps - 1 if causal else taps // 2
                windows = F.pad(x, (0, 0, left, taps - 1 - left)).unfold(0, taps, 1)
                x = (windows * self.get(f"{name}/depthwise_kernel", taps, 1, x.shape[1], 1)[:, 0, :, 0].T).sum(-1)
                x = x @ self.get(f"{name}/pointwise_kernel", 1, 1, x.shape[1], size)[0, 0]
            else:
                x = x @ self.get(f"{name}/kernel", x.shape[1], size)
            x = x + self.get(f"{name}/bias", size)
        return x

    def stack(self, name, x, memory=None):
        kind, half, causal = self.hparams.get("recurrence_type", "basic"), self.width // 2, memory is not None
        loop = f"body/{name}/universal_transformer_{kind}"
        steps = self.hparams["act_max_steps" if kind == "act" else "num_rec_steps"]
        angles = torch.arange(len(x))[:, None] * 10000 ** (-torch.arange(half) / (half - 1))
        total = times = output = torch.zeros(len(x), 1)
        for signal in self.get(f"{loop}/layer_embedding", steps, 1, 1, self.width)[:, 0] * self.width**0.5:
            x = before = x + torch.cat((angles.sin(), angles.cos()), dim=1) + signal
            for number in range(self.hparams.get("num_inrecurrence_layers", 1)):
                layer = f"{loop}/rec_layer_{number}"
                x = self.sublayer(f"{layer}/self_attention", self.attention, x, None, causal)
                x = self.sublayer(f"{layer}/encdec_attention", self.attention, x, memory, False) if causal else x
                x = self.sublayer(f"{layer}/ffn", self.transition, x, causal)
            if kind != "act":
                output, times = x, times + 1
                continue
            unit = f"{loop}/sigmoid_activation_for_pondering/dense"
            p = (before @ self.get(f"{unit}/kernel", self.width, 1) + self.get(f"{unit}/bias", 1)).sigmoid()
            halts = total + p > 1 - self.hparams.get("act_epsilon", 0.01)
            weight, times = torch.where(halts, 1 - total, p), times + (total < 1)
            total = torch.where(halts, 1, total + p)
            output = weight * x + output * (1 if self.hparams.get("act_type") == "accumulated" else 1 - weight)
        return self.norm(f"body/{name}/layer_prepostprocess", output) if self.pre_norm else output, times[:, 0].long()

    def run(self):
        pieces = np.array_split(range(self.vocabulary), self.hparams.get("symbol_modality_num_shards", 16))
        scope = f"symbol_modality_{self.vocabulary}_{self.width}/shared"
        table = torch.cat([self.get(f"{scope}/weights_{n}", len(rows), self.width) for n, rows in enumerate(pieces)])
        source, target = (table[ids] * self.width**0.5 for ids in (self.source, self.target))
        if self.hparams.get("use_target_space_embedding", True):
            spaces = self.get("body/target_space_embedding/kernel", 32, self.width)
            source = source + spaces[self.hparams["target_space_id"]]
        memory, source_times = self.stack("encoder", source)
        output, target_times = self.stack("decoder", F.pad(target[:-1], (0, 0, 1, 0)), memory)
        return output @ table.T, (source_times, target_times)
