"""A rank's peak memory while FSDP2 trains a block of 8 layers. Run it on Linux, under `torchrun`."""

import argparse
import ctypes
import os
import re
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

from transformers_ut import UniversalTransformerConfig, UniversalTransformerForCausalLM

SHAPE = {"vocab_size": 1000, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
M_MMAP_THRESHOLD = -3


def megabytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", action="store_true", help="a stock model of the same size, whose layers run once")
    stock = parser.parse_args().llama
    ctypes.CDLL("libc.so.6").mallopt(M_MMAP_THRESHOLD, 2**16)  # Freed tensors go back to the system at once.
    dist.init_process_group("gloo")
    empty = megabytes("VmRSS")
    config = UniversalTransformerConfig(**SHAPE, layers_per_step=8, num_decoder_steps=4, halting="none")
    llama = LlamaConfig(**SHAPE | {"intermediate_size": 2730}, num_hidden_layers=8)
    model = (LlamaForCausalLM(llama) if stock else UniversalTransformerForCausalLM(config)).train()
    for module in list(model.modules()):
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module)
    fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)
    Path("/proc/self/clear_refs").write_text("5")  # The peak counts from here.
    for _ in range(2):
        ids = torch.randint(3, 1000, (1, 32))
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    weights, peak = model.num_parameters() * 4 // 2**20, megabytes("VmHWM") - empty
    print(f"rank {dist.get_rank()}: {weights} MiB of weights in all, and a peak of {peak} MiB", flush=True)
    dist.barrier()
    os._exit(0)  # Gloo can deadlock with the interpreter's lock while a process group is freed.


if __name__ == "__main__":
    main()
