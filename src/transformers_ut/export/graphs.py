"""What each graph computes: the model's own code, between inputs and outputs that have the usual names."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from rich.console import Console
from rich.status import Status
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..configuration_universal_transformer import PARTS
from ..errors import UsageError, count
from ..model.cache import SourceCacheLayer, cache_depths, new_cache, own_cache
from ..model.layer import Layer
from ..model.outputs import CACHE
from ..model.packing import Tokens
from ..model.parts.registry import is_built_in
from ..model.recurrence import Recurrence
from .cache import GraphCacheLayer

Named = dict[str, Tensor]
_OPSET = 20  # From 23 on, attention is one operator, and ONNX Runtime's cannot spread a mask over the queries.
_RESULTS = ("logits", "start_logits", "end_logits", "last_hidden_state", "ponder_steps")
_SIZE = 3  # of each free axis while tracing. A smaller one would be taken for fixed.

logger = logging.getLogger(__name__)


def results(output: Any) -> Named:
    found = {name: output[name] for name in _RESULTS if output.get(name) is not None}
    return found if "ponder_steps" in found else found | {"ponder_steps": output["decoder_ponder_steps"]}


class Graph(nn.Module):
    """A model that is one encoder."""

    file = "model.onnx"

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.config = model, model.config

    def inputs(self) -> dict[str, tuple[Tensor, dict[int, str]]]:
        """An example of each input, and the names of the axes whose size is free."""
        names = ["input_ids", "attention_mask"] + ["token_type_ids"] * bool(self.config.type_vocab_size)
        return {name: _ones(_SIZE, "length") for name in names} | self.settings()

    def settings(self) -> dict[str, tuple[Tensor, dict[int, str]]]:
        threshold = torch.tensor(float(self.config.halting_threshold))
        return {"halting_threshold": (threshold, {})} if self.config.learns_to_halt else {}

    def forward(self, inputs: Named) -> Named:
        return results(self.model(**inputs))


class EncoderGraph(Graph):
    """The first half of a seq2seq model. It also makes the decoder's keys and values of the source, once."""

    file = "encoder_model.onnx"

    def forward(self, inputs: Named) -> Named:
        base = self.model.base_model
        output, decoder = base.encoder(**inputs), base.decoder.recurrence
        outputs, source = results(output), output.last_hidden_state
        if output.get("positions") is not None:
            outputs["encoder_positions"] = output.positions
        for index, layer in enumerate([*decoder.prelude, *decoder.layers, *decoder.coda]):
            made = layer.source_key_values(source, Tokens(*source.shape[:2]))
            outputs[f"encoder_keys.{index}"], outputs[f"encoder_values.{index}"] = made
        return outputs


class DecoderGraph(Graph):
    """Goes on from a cache. A language model takes any number of new tokens, and a seq2seq model one."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.seq2seq = self.config.is_encoder_decoder
        self.file = "decoder_model.onnx" if self.seq2seq else Graph.file
        self.depths = cache_depths(self.config, self.config.num_decoder_steps)
        # A user's transition may open channels of its own, so a pass has to tell.
        cache = model(ids := _ones(_SIZE, "")[0], use_cache=True, **{"decoder_input_ids": ids} if self.seq2seq else {})
        self.channels = [[x.shape[2::2] for x in layer.channels.values()] for layer in own_cache(cache[CACHE]).layers]

    def inputs(self) -> dict[str, tuple[Tensor, dict[int, str]]]:
        new = 1 if self.seq2seq else _SIZE
        found = {"input_ids": (_ones(1, "")[0], {0: "batch"}) if self.seq2seq else _ones(new, "length")}
        if not (self.seq2seq and self.channels[0]):  # Else there is no padding, and the cache tells the length.
            found["attention_mask"] = _ones(_SIZE + new, "total_length")
        if self.seq2seq:
            encoder = EncoderGraph(self.model)
            found["encoder_attention_mask"] = _ones(_SIZE, "source_length")
            for name, value in encoder({"input_ids": _ones(_SIZE, "")[0]}).items():
                if name.startswith("encoder_"):
                    found[name] = value.contiguous(), {0: "batch", value.dim() // 2: "source_length"}
        for index, ((_, slots), channels) in enumerate(zip(self.depths, self.channels, strict=True)):
            for channel, (groups, size) in enumerate(channels):
                past = torch.zeros(slots, _SIZE, groups, _SIZE, size)
                found[f"past_key_values.{index}.{channel}"] = past, {1: "batch", 3: "past_length"}
        return found | self.settings()

    def forward(self, inputs: Named) -> Named:
        inputs, cache = dict(inputs), new_cache(self.seq2seq)
        ids = inputs.pop("input_ids")
        mask: Any = inputs.pop("attention_mask", None)
        length = inputs["past_key_values.0.0"].shape[3] if self.channels[0] else mask.shape[1] - ids.shape[1]
        layers = own_cache(cache).layers = []
        for index, (steps, slots) in enumerate(self.depths):
            past = [inputs.pop(f"past_key_values.{index}.{channel}") for channel in range(len(self.channels[index]))]
            blank = [x.new_zeros(slots, ids.shape[0], x.shape[2], ids.shape[1], x.shape[4]) for x in past]
            layers.append(GraphCacheLayer(steps, slots, length, past, blank))

        if self.seq2seq:
            output = self._from_source(ids, mask, cache, inputs)
        else:
            last = {"logits_to_keep": 1} if self.model.can_generate() else {}
            output = self.model(ids, mask, cache=cache, **last, **inputs)
        present = {f"present.{i}.{j}": x for i, layer in enumerate(layers) for j, x in enumerate(layer.present())}
        return results(output) | present

    def _from_source(self, ids: Tensor, mask: Tensor | None, cache: Any, inputs: Named) -> Any:
        kept = cache.cross_attention_cache.layers = []
        while f"encoder_keys.{len(kept)}" in inputs:
            keys, values = (inputs.pop(f"encoder_{name}.{len(kept)}") for name in ("keys", "values"))
            kept.append(SourceCacheLayer())
            kept[-1].keep(keys, values, 1)
        source_mask = inputs.pop("encoder_attention_mask")
        # With the keys made, only the shape of the encoder's output counts.
        unread = keys.new_zeros(*source_mask.shape, self.config.hidden_size)
        encoded = {"last_hidden_state": unread, "positions": inputs.pop("encoder_positions", None)}
        return self.model(None, source_mask, ids, mask, encoded, cache, **inputs)


class OneRowDecoderGraph(DecoderGraph):
    """For a batch of one. Keeping track of sizes, and of which rows still run, would be most of a small step."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.file = "decoder_one_row_model.onnx"

    def inputs(self) -> dict[str, tuple[Tensor, dict[int, str]]]:
        found = {}
        for name, (example, axes) in super().inputs().items():
            for axis in [axis for axis, size in axes.items() if size == "batch"]:
                example = example.narrow(axis, 0, 1).clone(memory_format=torch.contiguous_format)
            found[name] = example, {axis: size for axis, size in axes.items() if size != "batch"}
        return found


def _ones(length: int, name: str) -> tuple[Tensor, dict[int, str]]:
    return torch.ones(_SIZE, length, dtype=torch.int64), {0: "batch", 1: name}


@torch.no_grad()
def graphs_of(model: Any) -> list[Graph]:
    if model.config.is_encoder_decoder:
        return [EncoderGraph(model), DecoderGraph(model), OneRowDecoderGraph(model)]
    return [DecoderGraph(model) if model.config.is_decoder else Graph(model)]


@torch.no_grad()
def to_onnx(graph: Graph) -> Any:
    """Users' parts get a loop too, unless they need the step's number as an integer."""
    try:
        return _traced(graph, loops=True)
    except (TorchDynamoException, GuardOnDataDependentSymNode):
        if all(is_built_in(graph.config.part(field)) for field in PARTS):
            raise
    try:
        program = _traced(graph, loops=False)
    except GuardOnDataDependentSymNode as error:
        raise UsageError(
            "A part of your own branches on a tensor's value or on the threshold, which no graph can. Use torch.where."
        ) from error
    logger.warning(
        f"A part of your own cannot be traced in a loop, where the step's number is a tensor. So {graph.file} holds "
        "and runs every step up to the cap."
    )
    return program


def _traced(graph: Graph, loops: bool) -> Any:
    for module in graph.modules():
        if isinstance(module, Recurrence):
            module.loops_in_graphs = loops
    inputs = graph.inputs()
    examples = {name: example for name, (example, _) in inputs.items()}
    axes = {name: axes for name, (_, axes) in inputs.items()}
    free = {name: dict.fromkeys(each, torch.export.Dim.DYNAMIC) for name, each in axes.items()}
    layers = count(sum(isinstance(module, Layer) for module in graph.modules()), "layer")
    with progress(f"Tracing {graph.file}. The model has {layers}, and each takes several seconds"), _quietly():
        # Traced here, because the exporter would fall back on strict mode, which loses the writes to the cache.
        program = torch.export.export(graph.eval(), (examples,), dynamic_shapes=(free,), strict=False)
    with progress("Translating it to ONNX, which takes as long again"), _quietly():
        return torch.onnx.export(
            program,
            input_names=list(inputs),
            output_names=program.call_spec.out_spec.context,
            dynamic_shapes=(axes,),
            opset_version=_OPSET,
            verbose=False,
        )


def progress(stage: str) -> Status:
    """Logs the stage. On a terminal, a spinner turns below it, as the call itself reports nothing."""
    logger.info(f"{stage}.")
    return Console(stderr=True).status("")


@contextmanager
def _quietly() -> Iterator[None]:
    """The warnings are about torch's own code."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(earlier)
