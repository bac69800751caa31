"""Changes to a traced graph, which make it quicker in ONNX Runtime or let it run there at all."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common
from onnxruntime.quantization import QuantType, quantize_dynamic

_DRAWS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")


def tidy(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Where" and node.outputs[0].dtype == ir.DataType.BOOL:
            _replace_boolean_where(node)
        else:
            _join_reshapes(node)
    common.RemoveUnusedNodesPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for loop in [node for node in model.graph if node.op_type == "Loop"]:
        _hoist_invariants(loop)
    # The metadata holds stack traces, with the paths of the machine that exported.
    common.ClearMetadataAndDocStringPass()(model)
    common.NameFixPass()(model)


def _replace_boolean_where(node: Any) -> None:
    """ONNX Runtime has no `Where` for booleans."""
    condition, chosen, other = node.inputs
    opposite = ir.node("Not", [condition])
    halves = [ir.node("And", [condition, chosen]), ir.node("And", [opposite.outputs[0], other])]
    _replace(node, opposite, *halves, ir.node("Or", [half.outputs[0] for half in halves]))


def _only_reshapes(node: Any) -> bool:
    """Whether it leaves all values in their order."""
    if node is None or node.op_type not in ("Transpose", "Gather") or (shape := node.inputs[0].shape) is None:
        return node is not None and node.op_type in ("Reshape", "Squeeze", "Unsqueeze")
    if node.op_type == "Gather":
        return shape[node.attributes.get_int("axis", 0)] == 1 and node.inputs[1].shape in ([], [1])
    moved = [axis for axis in node.attributes.get_ints("perm") if shape[axis] != 1]
    return moved == sorted(moved)


def _join_reshapes(node: Any) -> None:
    """Makes one operator of a chain. In a step for one token, each costs about as much as a small product."""
    if not _only_reshapes(node) or node.outputs[0].shape is None:
        return
    shape, source = [size if isinstance(size, int) else -1 for size in node.outputs[0].shape], node.inputs[0]
    if shape.count(-1) > 1 or 0 in shape:
        return
    while _only_reshapes(source.producer()):
        source = source.producer().inputs[0]
    sizes = ir.node("Constant", [], {"value": ir.tensor(shape, ir.DataType.INT64)})
    _replace(node, sizes, ir.node("Reshape", [source, sizes.outputs[0]]))


def _replace(node: Any, *new: Any) -> None:
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], new, node.outputs, new[-1].outputs)


def _hoist_invariants(loop: Any) -> None:
    """Moves what is the same at every step in front of the loop."""
    body = loop.attributes["body"].as_graph()
    for value in list(body.initializers.values()):
        del body.initializers[value.name]
        value.name = f"{loop.name}.{value.name}"
        loop.graph.register_initializer(value)
    for node in list(body):
        invariant = all(value is None or value.graph is not body for value in node.inputs)
        if invariant and node.op_type not in _DRAWS and not any(value.is_graph_output() for value in node.outputs):
            body.remove(node)
            loop.prepend(node)


def quantize(path: Path) -> None:
    """Makes the weights of the dense layers 8-bit integers. Each product rounds its input to 8 bits too."""
    model, data = onnx.load(path), path.with_name(f"{path.name}.data")
    is_large = data.exists()
    data.unlink(missing_ok=True)
    with quietly():  # Its advice to preprocess is for graphs without loops.
        quantize_dynamic(
            model,
            path,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=True,  # Without it, sums overflow on a CPU that lacks VNNI.
            weight_type=QuantType.QInt8,
            use_external_data_format=is_large,
            extra_options={"EnableSubgraph": True},
        )
    # It sorts the operators without regard to what a loop's body reads from outside, which other runtimes refuse.
    quantized = ir.load(path)
    quantized.graph.sort()
    ir.save(quantized, path)


@contextmanager
def quietly() -> Iterator[None]:
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(earlier)
