"""What is timed, and on which models."""

from dataclasses import dataclass

import torch
from torch import Tensor

VOCABULARY, HEADS, DEPTH = 8000, 8, 6
PAD, END, START = 0, 1, 2

OURS = ("fixed", "act-2", "act-6")  # The number is the mean of the steps that the halting unit is set to.
SWEEP = ("act-1", "act-3", "act-4", "act-5")
BASELINES = ("bart", "t5")
# Us without the kernel, us with 6 layers, and BART with the kernel.
CAUSES = ("fixed-plain", "fixed-untied", "bart-kernel")
INT8 = "act-2-int8"
COMPILED = ("fixed-compiled", "act-2-compiled", "bart-compiled")  # with a static cache
CAUSAL = ("rotary", "relative", "llama")  # A decoder alone. The first two are ours, with fixed steps.
# On some CPUs CTranslate2's int8 is faster with one thread than with several, so we compare with the faster.
ONE_THREAD = "ct2-int8-one-thread"
INT8_ENGINES = ("ct2-int8", ONE_THREAD)
ENGINES = ("ct2-float32", *INT8_ENGINES)
EXPORTED = ("onnx-fixed", "onnx-fixed-int8", "onnx-act-2", "onnx-act-2-int8")  # in ONNX Runtime, by the export's script


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str  # generate, forward or train
    batch: int
    contenders: tuple[str, ...]
    length: int = 32
    shortest: int | None = None  # If given, lengths are uniform from this to `length`.
    beams: int = 1
    gpu_width: int | None = None  # If given, it runs only on a GPU, at this width.

    def inputs(self, seed: int) -> dict[str, Tensor]:
        """A new batch for each round, so that no model gains from seeing a shape again."""
        generator = torch.Generator().manual_seed(seed)
        ids = torch.randint(3, VOCABULARY, (2, self.batch, self.length), generator=generator)
        lengths = torch.randint(self.shortest or self.length, self.length + 1, (2, self.batch, 1), generator=generator)
        real = torch.arange(self.length) < lengths
        source, target = ids[0].masked_fill(~real[0], PAD), ids[1].masked_fill(~real[1], -100)
        longest_source, longest_target = lengths.amax((1, 2)).tolist()
        return {
            "input_ids": source[:, :longest_source].contiguous(),
            "attention_mask": real[0, :, :longest_source].long(),
            "labels": target[:, :longest_target].contiguous(),
        }


_TORCH = OURS + BASELINES + CAUSES
_SERVING = (*_TORCH, INT8, *ENGINES)
_GROWTH = ("fixed", "act-2", "bart")
FOR_GROWTH = ("batch-1-long", "batch-8", "batch-8-long")
WORKLOADS = (
    Workload("batch-1", "generate", 1, _SERVING + SWEEP + COMPILED + EXPORTED),
    Workload("batch-8-beams-4", "generate", 8, _SERVING, beams=4),
    Workload("batch-32", "generate", 32, _SERVING + SWEEP + EXPORTED),
    Workload("forward", "forward", 32, _TORCH + SWEEP),
    Workload("train", "train", 32, _TORCH + SWEEP),
    Workload("train-ragged", "train", 32, _TORCH, length=64, shortest=4),
    Workload("batch-1-long", "generate", 1, _GROWTH, length=320),
    Workload("batch-8", "generate", 8, _GROWTH),
    Workload("batch-8-long", "generate", 8, _GROWTH, length=320),
    Workload("batch-32-compiled", "generate", 32, COMPILED, gpu_width=512),
    Workload("train-128x64-ragged", "train", 128, _GROWTH, length=64, shortest=4, gpu_width=512),
    Workload("train-256x128", "train", 256, _GROWTH, length=128, gpu_width=512),
    Workload("train-256x128-wide", "train", 256, _GROWTH, length=128, gpu_width=1024),
    Workload("causal-16x2048", "train", 16, CAUSAL, length=2048, gpu_width=1024),
    Workload("causal-2x16384", "train", 2, CAUSAL, length=16384, gpu_width=1024),
)
