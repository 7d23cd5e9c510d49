"""Encodes a group of elementwise nodes and sums for rust_core/kernels/src/training/elementwise.rs."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from fedge.model.graph import KernelNode, Node
from fedge.model.kernels.shape_inference import ValueInfo

_ELEMENTWISE_KERNEL = 0
# In the order of their numbers. Keep(a, b) is a where b is true and else 0, and Drop is the opposite.
_OPCODES = (
    "Store", "Add", "Sub", "Mul", "Div", "Max", "Min", "Greater", "GreaterOrEqual", "Equal", "Keep", "Drop",
    "Relu", "Neg", "Sqrt", "Reciprocal", "Exp", "Sigmoid", "Tanh", "Erf", "Abs", "Not",
)  # fmt: skip
_LOGICAL_OPCODES = {"And": "Mul", "Or": "Max"}  # A boolean is 0.0 or 1.0.
_MIRRORED_OPCODES = {"Less": "Greater", "LessOrEqual": "GreaterOrEqual"}
_BINARY_OPERATORS = {*_OPCODES[1:10], *_LOGICAL_OPCODES, *_MIRRORED_OPCODES, "Pow"}
_UNARY_OPERATORS = {*_OPCODES[12:], "Cast"}
REDUCTION_OPERATORS = ("ReduceMean", "ReduceSum")


class _Instruction(NamedTuple):
    opcode: str
    target: str
    left: str
    right: str


def get_operands(node: Node) -> tuple[str, ...]:
    """Return the inputs of `node` that a kernel reads. Axes and exponents become part of its code."""
    return node.inputs[:1] if node.operator in (*REDUCTION_OPERATORS, "Pow") else node.inputs


def is_encodable(node: Node, values: ValueInfo) -> bool:
    """Return whether a kernel can compute `node`."""
    if node.operator in _UNARY_OPERATORS:
        input_count = 1
    elif node.operator in _BINARY_OPERATORS or node.operator in REDUCTION_OPERATORS:
        input_count = 2
    elif node.operator == "Where":
        input_count = 3
    else:
        return False
    if len(node.inputs) != input_count or len(node.outputs) != 1 or node.outputs[0] not in values.shapes:
        return False
    if not {values.dtypes[name] for name in (*get_operands(node), *node.outputs)} <= {"float32", "bool"}:
        return False
    if node.operator == "Pow":
        return _get_scalar(node.inputs[1], values) in (2, 3)
    if node.operator in REDUCTION_OPERATORS:
        return values.arrays[node.inputs[1]].size > 0
    return node.operator != "Cast" or values.dtypes[node.outputs[0]] == "float32"


def _get_scalar(name: str, values: ValueInfo) -> float | None:
    """Return the value `name` if it is a constant of rank 0, and otherwise None."""
    return float(values.arrays[name]) if name in values.arrays and not values.shapes[name] else None


def encode_group(
    nodes: Sequence[Node], outputs: Collection[str], values: ValueInfo, thread_count: int
) -> KernelNode:
    """Return one node that computes `outputs` from the inputs of `nodes`, which are in topological order."""
    instructions: list[_Instruction] = []
    aliases: dict[str, str] = {}
    output_fields: list[int] = []
    for node in nodes:
        name = node.outputs[0]
        operands = [aliases.get(operand, operand) for operand in get_operands(node)]
        if node.operator == "Cast" or node.operator in REDUCTION_OPERATORS:
            aliases[name] = operands[0]
        else:
            instructions += _translate_node(node, operands, values)
        if name in outputs:
            source = aliases.get(name, name)
            instructions.append(_Instruction("Store", name, source, source))
            output_fields += _encode_output(node, values)

    stored_names = [target for opcode, target, _, _ in instructions if opcode == "Store"]
    computed_names = {target for opcode, target, _, _ in instructions if opcode != "Store"}
    last_reads = {name: index for index, (_, _, *names) in enumerate(instructions) for name in names}
    inputs = [name for name in last_reads if name not in computed_names]
    code = [_ELEMENTWISE_KERNEL, thread_count, len(inputs), len(stored_names), *output_fields]
    slots = {name: index for index, name in enumerate(inputs)}
    slot_count = len(inputs)
    free_slots: list[int] = []
    for index, (opcode, target, left, right) in enumerate(instructions):
        if opcode == "Store":
            target_index = stored_names.index(target)
        else:
            target_index = slots[target] = free_slots.pop() if free_slots else slot_count
            slot_count = max(slot_count, target_index + 1)
        code += [_OPCODES.index(opcode), target_index, slots[left], slots[right]]
        free_slots += sorted(
            slots[name] for name in {left, right} & computed_names if last_reads[name] == index
        )
    return KernelNode("Kernel", tuple(inputs), tuple(stored_names), {"code": tuple(code)})


def _translate_node(node: Node, operands: list[str], values: ValueInfo) -> list[_Instruction]:
    """Return the instructions that compute the output of the elementwise `node` from `operands`."""
    name = node.outputs[0]
    first, last = operands[0], operands[-1]
    if node.operator == "Where":
        if _get_scalar(last, values) == 0:
            return [_Instruction("Keep", name, operands[1], first)]
        if _get_scalar(operands[1], values) == 0:
            return [_Instruction("Drop", name, last, first)]
        return [
            _Instruction("Keep", f"{name}/true", operands[1], first),
            _Instruction("Drop", f"{name}/false", last, first),
            _Instruction("Add", name, f"{name}/true", f"{name}/false"),
        ]
    if node.operator == "Pow":
        if _get_scalar(node.inputs[1], values) == 2:
            return [_Instruction("Mul", name, first, first)]
        return [
            _Instruction("Mul", f"{name}/square", first, first),
            _Instruction("Mul", name, f"{name}/square", first),
        ]
    if node.operator in _MIRRORED_OPCODES:
        return [_Instruction(_MIRRORED_OPCODES[node.operator], name, last, first)]
    return [_Instruction(_LOGICAL_OPCODES.get(node.operator, node.operator), name, first, last)]


def _encode_output(node: Node, values: ValueInfo) -> list[int]:
    """Return the bit mask of the axes that `node` sums, whether it keeps them, and whether it is a mean."""
    if node.operator not in REDUCTION_OPERATORS:
        return [0, 0, 0]
    rank = len(values.shapes[node.inputs[0]])
    axis_mask = sum({1 << axis % rank for axis in values.arrays[node.inputs[1]].ravel().tolist()})
    return [axis_mask, int(bool(node.attributes.get("keepdims", 1))), int(node.operator == "ReduceMean")]
