"""Changes to a traced graph, which let it run in ONNX Runtime, or round its weights to 8 bits."""

from collections import Counter
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

Shape = tuple[int, ...]
_PLAIN_GEMM = {"alpha": 1.0, "beta": 1.0, "transA": 0}
_WEIGHT_LEVELS = 63  # With 127, sums overflow on a CPU that lacks VNNI.


def tidy(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Where" and node.outputs[0].dtype == ir.DataType.BOOL:
            _replace_boolean_where(node)
    # The metadata holds stack traces, with the paths of the machine that exported.
    common.ClearMetadataAndDocStringPass()(model)
    common.NameFixPass()(model)


def _replace_boolean_where(node: Any) -> None:
    """ONNX Runtime has no `Where` for booleans."""
    condition, chosen, other = node.inputs
    opposite = ir.node("Not", [condition])
    halves = [ir.node("And", [condition, chosen]), ir.node("And", [opposite.outputs[0], other])]
    _replace(node, opposite, *halves, ir.node("Or", [half.outputs[0] for half in halves]))


def _replace(node: Any, *new: Any) -> None:
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], new, node.outputs, new[-1].outputs)


def dense_weights(path: Path) -> Counter[Shape]:
    """How many weights the dense layers of each shape have."""
    found: Counter[Shape] = Counter()
    for weight in {name: weight for _, name, weight in _dense_layers(ir.load(path))}.values():
        found[weight.shape] += weight.size
    return found


def quantize(path: Path, output: Path | None = None, shapes: Container[Shape] | None = None) -> None:
    """Gives 8-bit weights to the dense layers of these `shapes`, or to all."""
    model, rounded = ir.load(path), {}

    def constant(name: str, value: np.ndarray) -> ir.Value:
        model.graph.register_initializer(made := ir.val(name, const_value=ir.tensor(value, name=name)))
        return made

    axis, tiny = constant("int8.axis", np.array([-1])), constant("int8.tiny", np.array(1e-30, np.float32))
    unit, zero = constant("int8.unit", np.array(1 / 127, np.float32)), constant("int8.zero", np.array(128, np.uint8))
    for node, name, weight in _dense_layers(model):
        if shapes is not None and weight.shape not in shapes:
            continue
        if name not in rounded:
            scales = abs(weight).max(0).clip(1e-30) / _WEIGHT_LEVELS
            integers = np.ascontiguousarray(np.rint(weight / scales), np.int8)
            rounded[name] = constant(f"{name}.int8", integers), constant(f"{name}.scales", scales / 127)
        (x, _, *bias), tape = node.inputs, ir.tape.Tape()
        # A scale for each token. ONNX Runtime's own quantizer has one for the batch, which ties the rows together.
        largest = tape.op("Max", [tape.op("ReduceMax", [tape.op("Abs", [x]), axis]), tiny])
        x = tape.op("QuantizeLinear", [tape.op("Div", [x, largest]), unit, zero])
        x = tape.op("Cast", [tape.op("MatMulInteger", [x, rounded[name][0], zero])], {"to": ir.DataType.FLOAT})
        x = tape.op("Mul", [tape.op("Mul", [x, rounded[name][1]]), largest])
        if any(bias):
            tape.op("Add", [x, *bias])
        _replace(node, *tape.nodes)
    common.RemoveUnusedNodesPass()(model)
    common.CommonSubexpressionEliminationPass()(model)
    common.NameFixPass()(model)
    data = f"{path.name}.data"
    ir.save(model, output or path, external_data=data if path.with_name(data).exists() else None)


def _dense_layers(model: ir.Model) -> Iterator[tuple[Any, str, np.ndarray]]:
    """Each product with a fixed matrix, with a name for that matrix, and its values as (inputs, outputs)."""
    for node in [node for node in model.graph.all_nodes() if node.op_type in ("MatMul", "Gemm")]:
        settings, weight = {name: each.value for name, each in node.attributes.items()}, cast(Any, node.inputs[1])
        is_turned = bool(settings.pop("transB", 0))
        if (source := weight.producer()) and source.op_type == "Transpose":
            weight, is_turned = source.inputs[0], not is_turned
        if weight.is_initializer() and len(weight.const_value.shape) == 2 and settings.items() <= _PLAIN_GEMM.items():
            values = weight.const_value.numpy()
            yield node, weight.name + ".T" * is_turned, values.T if is_turned else values
