"""Looped language models at their published shapes, with random weights.

`exits` times Ouro-1.4B with a mean of 2 of its 4 loops against all 4. `ouro` and `huginn` measure the conversion of a
sharded bfloat16 checkpoint, then open the result and generate. Huginn takes 15 GB of disk and 9 GB of memory.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from transformers_ut.convert import from_looped
from transformers_ut.integrations.onednn import cpu_kernels

from .commands import command

OURO = {
    **{"model_type": "ouro", "vocab_size": 49152, "hidden_size": 2048, "intermediate_size": 5632, "head_dim": 128},
    **{"num_attention_heads": 16, "num_key_value_heads": 16, "num_hidden_layers": 24, "total_ut_steps": 4},
    **{"rope_theta": 1e6, "rms_norm_eps": 1e-6},
}
HUGINN = {
    **{"model_type": "huginn_raven", "vocab_size": 65536, "n_embd": 5280, "intermediate_size": 17920, "head_dim": 96},
    **{"n_heads": 55, "num_key_value_heads": 55, "qk_bias": True, "tie_embeddings": True, "norm_eps": 1e-6},
    **{"n_layers_in_prelude": 2, "n_layers_in_recurrent_block": 4, "n_layers_in_coda": 2, "rope_base": 5e4},
    **{"mean_recurrence": 32, "mean_backprop_depth": 8, "init_values": {"std": 0.0087, "embed_scale": 5280**0.5}},
}
EXITS = (1, 1, 1, 1, 2, 2, 2, 3, 3, 4)  # the loop at which each of ten token ids stops
SHARD_BYTES = 10**9


def shapes(family: str, settings: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The tensors of "ouro", "nanbeige", "huginn", "recurrent-llama" or "recurrent-olmo", by the authors' names."""
    raven, inner, head = "n_embd" in settings, settings["intermediate_size"], settings["head_dim"]
    width, heads = (
        settings[name] for name in (("n_embd", "n_heads") if raven else ("hidden_size", "num_attention_heads"))
    )
    queries, keys, table = heads * head, settings["num_key_value_heads"] * head, (settings["vocab_size"], width)
    if raven:
        stacks = {"prelude": "prelude", "core_block": "recurrent_block", "coda": "coda"}
        layers = [
            f"transformer.{key}.{n}" for key, name in stacks.items() for n in range(settings[f"n_layers_in_{name}"])
        ]
        parts = {"attn.Wqkv": (queries + 2 * keys, width), "attn.proj": (width, queries)}
        parts |= {"mlp.fc": (2 * inner, width), "mlp.proj": (width, inner)}
        parts |= {f"norm_{number}": (width,) for number in ((1, 2, 3, 4) if family == "huginn" else (1, 2))}
        parts |= {"attn.q_norm": (queries,), "attn.k_norm": (keys,)} if family == "recurrent-olmo" else {}
        rest = {"transformer.wte": table, "transformer.adapter": (width, 2 * width), "transformer.ln_f": (width,)}
        biases = {f"{layer}.attn.qk_bias": (2, 1, heads, head) for layer in layers if settings["qk_bias"]}
    else:
        layers = [f"model.layers.{number}" for number in range(settings["num_hidden_layers"])]
        parts = {
            f"self_attn.{name}_proj": (rows, width) for name, rows in zip("qkv", (queries, keys, keys), strict=True)
        }
        parts |= {"self_attn.o_proj": (width, queries), "mlp.down_proj": (width, inner)}
        parts |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
        ends = ("", "_2") if family == "ouro" else ("",)
        parts |= {f"{name}_layernorm{end}": (width,) for name in ("input", "post_attention") for end in ends}
        rest = {"model.embed_tokens": table, "model.norm": (width,)}
        rest |= {"model.early_exit_gate": (1, width)} if family == "ouro" else {}
        biases = {"model.early_exit_gate.bias": (1,)} if family == "ouro" else {}
    weights = rest | {f"{layer}.{name}": shape for layer in layers for name, shape in parts.items()}
    return {f"{name}.weight": shape for name, shape in (weights | {"lm_head": table}).items()} | biases


def write_checkpoint(folder: Path, family: str, settings: dict[str, Any], dtype: torch.dtype = torch.bfloat16) -> None:
    """In the Hub's layout, a shard at a time. A tied head is stored a second time, as in Huginn."""
    folder.mkdir(exist_ok=True)
    tensors, shard, files = shapes(family, settings), {}, {}
    for number, (name, shape) in enumerate(tensors.items()):
        seed = 0 if name == "lm_head.weight" and settings.get("tie_embeddings") else number
        noise = torch.empty(shape, dtype=dtype).uniform_(-1, 1, generator=torch.Generator().manual_seed(seed))
        shard[name] = noise.mul_((3 / shape[-1]) ** 0.5) if len(shape) > 1 else noise / 4 + name.endswith("weight")
        if sum(tensor.nbytes for tensor in shard.values()) >= SHARD_BYTES or number == len(tensors) - 1:
            save_file(shard, folder / (file := f"model-{number:05}.safetensors"), {"format": "pt"})
            files, shard = files | dict.fromkeys(shard, file), {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(settings))


def conversion(family: str, settings: dict[str, Any], work: Path) -> None:
    import resource

    write_checkpoint(work / "source", family, settings)
    began = time.perf_counter()
    command("convert", work / "source", output=work / "converted")
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    before, after = (
        sum(f.stat().st_size for f in (work / name).glob("*.safetensors")) for name in ("source", "converted")
    )
    print(f"{before / 1e9:.2f} GB became {after / 1e9:.2f} GB in {seconds:.0f} s.")
    print(f"Memory peaked at {peak / 1e9:.2f} GB, {peak / before:.2f} times the source.", flush=True)
    model = AutoModelForCausalLM.from_pretrained(work / "converted")
    output = model.generate(torch.tensor([[1, 2]]), max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    finite = all(logits.isfinite().all() for logits in output.logits)
    print(
        f"{model.num_parameters():,} parameters in {model.dtype} wrote {output.sequences[0, 2:].tolist()}; {finite=}."
    )


def set_gate(model: Any) -> None:
    """Makes each token id stop as `EXITS` says. Attention runs, but adds nothing, so context cannot move an exit."""
    loop = model.model.decoder.recurrence
    for layer in loop.layers:
        layer.self_attn_post_norm.weight.zero_()
    states: list[torch.Tensor] = []
    with loop.final_norm.register_forward_hook(lambda _, inputs, output: states.append(output.flatten(0, -2))):
        model(torch.arange(len(EXITS))[None])
    wanted = torch.cat([torch.where(torch.tensor(EXITS) <= step, 8.0, -8.0) for step in (1, 2, 3)])
    loop.halting.unit.weight.copy_(torch.linalg.pinv(torch.cat(states[:3]).float()) @ wanted)
    loop.halting.unit.bias.zero_()


def exits(model: Any, batch_sizes: list[int], rounds: int) -> None:
    """Each row has a prompt of 20 tokens, then 10 that come one at a time. The two thresholds take turns."""
    set_gate(model)
    print(
        "| batch | phase | tokens that stop at loop 1, 2, 3, 4 | mean loops | all 4 loops, s | early exit, s | ratio |"
    )
    print("|--:|---|---|--:|--:|--:|--:|")
    for batch in batch_sizes:
        seconds, stops = Counter(), {"prompt": Counter(), "decoding": Counter()}
        for _ in range(rounds):
            rows = torch.stack([torch.cat([torch.randperm(len(EXITS)) for _ in range(3)]) for _ in range(batch)])
            caches = dict.fromkeys((1.0, 0.5))
            for ids in rows.to(model.device).split([20] + [1] * 10, dim=1):
                phase = "prompt" if ids.shape[1] > 1 else "decoding"
                for threshold, cache in caches.items():
                    began = time.perf_counter()
                    output = model(ids, past_key_values=cache, halting_threshold=threshold, logits_to_keep=1)
                    output.logits.sum().item()  # waits for an accelerator
                    seconds[phase, threshold] += (time.perf_counter() - began) / rounds
                    caches[threshold] = output.past_key_values
                stops[phase].update(output.ponder_steps.flatten().tolist())
        for phase, counts in stops.items():
            full, early = seconds[phase, 1.0], seconds[phase, 0.5]
            mean = sum(step * number for step, number in counts.items()) / counts.total()
            spread = ", ".join(str(counts[step]) for step in (1, 2, 3, 4))
            print(
                f"| {batch} | {phase} | {spread} | {mean:.2f} | {full:.2f} | {early:.2f} | {early / full:.2f} |",
                flush=True,
            )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.looped", description=__doc__)
    parser.add_argument("what", choices=("exits", "ouro", "huginn"))
    parser.add_argument("--work", type=Path, help="where to put the temporary files")
    add = parser.add_argument_group("exits").add_argument
    add("--batch-sizes", type=int, nargs="+", default=[1, 8])
    add("--rounds", type=int, default=1)
    add("--dtype", choices=("float32", "bfloat16"), default="float32")
    add("--device", default="cpu")
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(dir=args.work) as work:
        if args.what != "exits":
            return conversion(args.what, OURO if args.what == "ouro" else HUGINN, Path(work))
        write_checkpoint(Path(work), "ouro", OURO)
        model = from_looped(work).to(args.device, getattr(torch, args.dtype))
    with cpu_kernels(model, constant_weights=True):  # as in `generate`
        exits(model, args.batch_sizes, args.rounds)


if __name__ == "__main__":
    main()
