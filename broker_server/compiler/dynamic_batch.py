"""Merges traces at several batch sizes and lengths into one graph that accepts any.

The traces have the same nodes, and differ only in constants such as shapes and the divisor of a mean.
Each such constant is replaced by nodes that compute it from the shape of an input.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace
from numpy.typing import NDArray

from broker_server.compiler.builder import GraphBuilder, TracedConstant, UnsupportedFeatureError
from broker_server.compiler.example_specs import BatchSize
from broker_server.compiler.size_polynomial import fit_polynomial
from broker_server.compiler.tracer import RandomDraw
from fedge.model.graph import ELEMENT_TYPES, ConstantTensor, Graph, Node, Port
from fedge.model.plan import Plan
from fedge.model.plan_spec import RandomInput

TRACED_BATCH_SIZES = (3, 5, 7)  # Two sizes determine a linear function, and the third validates it.
# With a varying axis, four sizes determine and validate a polynomial of up to three terms.
_TRACED_SIZES_WITH_LENGTH = ((3, 13), (5, 19), (7, 11), (4, 17))
_CANDIDATE_EXPONENTS = (1, -1, 2, -2, 0.5, -0.5)
_BATCH_DEPENDENCE_MESSAGE = (
    "a computation that changes with the batch size, such as a Python loop over the examples"
)
_LENGTH_DEPENDENCE_MESSAGE = (
    "a computation that changes with the length or the batch size, such as a recurrent layer or a "
    'convolution along the varying axis (model.padding = "max_length" gives every batch the same length)'
)


class Trace(NamedTuple):
    """The nodes, inputs and outputs that were recorded at one batch size."""

    builder: GraphBuilder
    inputs: list[Port]
    outputs: list[tuple[Port, str]]  # Each output port, with the name of the value that it exposes.
    size: BatchSize
    random_draws: list[RandomDraw]


def list_traced_sizes(max_length: int, has_varying_length: bool) -> tuple[BatchSize, ...]:
    """Return the sizes to trace. `max_length` is 0 if no input has a length axis."""
    if not has_varying_length:
        return tuple(BatchSize(count, max_length) for count in TRACED_BATCH_SIZES)
    # A slice up to the maximum length could be a whole tensor, for which torch dispatches another operator.
    lengths = sorted(length for _, length in _TRACED_SIZES_WITH_LENGTH)
    if max_length > lengths[-1]:
        return tuple(BatchSize(*size) for size in _TRACED_SIZES_WITH_LENGTH)
    return tuple(
        BatchSize(count, max_length - len(lengths) + lengths.index(length))
        for count, length in _TRACED_SIZES_WITH_LENGTH
    )


def create_size_error(sizes: Sequence[BatchSize]) -> UnsupportedFeatureError:
    """Return the error for traces at `sizes` that no single graph reproduces."""
    return UnsupportedFeatureError(
        _LENGTH_DEPENDENCE_MESSAGE if _is_length_varying(sizes) else _BATCH_DEPENDENCE_MESSAGE
    )


def _is_length_varying(sizes: Sequence[BatchSize]) -> bool:
    return sizes[0].length != sizes[1].length


def merge_traces(traces: Sequence[Trace], plan: Plan, constants: dict[str, ConstantTensor]) -> Graph:
    """Return the graph of `traces`, one for each of `list_traced_sizes`. Add its constants to `constants`.

    Raise UnsupportedFeatureError if the traces differ in a way that no function of their sizes fits.
    """
    sizes = tuple(trace.size for trace in traces)
    node_lists, traced_constants = zip(*map(_renumber_live_values, traces), strict=True)
    nodes = node_lists[0]
    if any(other_nodes != nodes for other_nodes in node_lists[1:]):
        raise create_size_error(sizes)

    merger = _TraceMerger(constants, sizes, plan)
    merged_names: dict[str, str] = {}
    for node in nodes:
        for name in node.inputs:
            if name in traced_constants[0]:
                versions = [trace_constants[name] for trace_constants in traced_constants]
                is_reshape_target = node.operator == "Reshape" and name == node.inputs[1]
                merged_names[name] = merger.merge_constant(versions, is_reshape_target)
        input_names = [merged_names.get(name, name) for name in node.inputs]
        output_names = merger.add_unique_node(node.operator, input_names, len(node.outputs), node.attributes)
        merged_names.update(zip(node.outputs, output_names, strict=True))

    inputs = _merge_ports([trace.inputs for trace in traces], sizes)
    outputs = _merge_ports([[port for port, _ in trace.outputs] for trace in traces], sizes)
    merged_nodes = merger.bind_outputs({port.name: merged_names[port.name] for port in outputs})
    return Graph(inputs, merged_nodes, outputs)


def add_size_functions(plan: Plan, traces: Sequence[Trace]) -> Plan:
    """Return `plan` with its random inputs' sizes and its memory per example, from gradient `traces`."""
    sizes = tuple(trace.size for trace in traces)
    if not _is_length_varying(sizes):
        sizes = tuple(BatchSize(size.example_count, 0) for size in sizes)
    random_inputs = []
    length_terms = {}
    for draws in zip(*(trace.random_draws for trace in traces), strict=True):
        polynomial = fit_polynomial(sizes, tuple(draw.element_count for draw in draws), True)
        if polynomial is None:
            raise create_size_error(sizes)
        name, distribution, _ = draws[0]
        fixed_size, size_per_example = (int(polynomial.get((exponent, 0), 0)) for exponent in (0, 1))
        random_inputs.append(RandomInput(name, distribution, fixed_size, size_per_example))
        if terms := tuple((int(coefficient), i, j) for (i, j), coefficient in polynomial.items() if j):
            length_terms[name] = terms
    plan = replace(plan, random_inputs=tuple(random_inputs), random_size_terms=length_terms or UNSET)
    return replace(plan, example_bytes=_estimate_example_bytes(traces, plan.max_length))


def _estimate_example_bytes(traces: Sequence[Trace], max_length: int) -> int:
    """Return the bytes by which one more example of `max_length` increases all values of `traces`."""
    sizes = tuple(trace.size for trace in traces)
    if not _is_length_varying(sizes):
        smaller, larger = (sum(trace.builder.value_bytes.values()) for trace in traces[:2])
        return (larger - smaller) // (sizes[1].example_count - sizes[0].example_count)
    total_bytes = 0.0
    for name in traces[0].builder.value_bytes:
        byte_counts = tuple(trace.builder.value_bytes.get(name, 0) for trace in traces)
        polynomial = fit_polynomial(sizes, byte_counts, True) or {}
        total_bytes += sum(coefficient * max_length**j for (i, j), coefficient in polynomial.items() if i)
    return int(total_bytes)


def _renumber_live_values(trace: Trace) -> tuple[list[Node], dict[str, TracedConstant]]:
    """Return the live nodes of `trace` and their constants, with the values numbered in order of use.

    The names then do not depend on dead code, whose size may vary with the batch size.
    """
    nodes = _list_live_nodes(trace)
    constants = trace.builder.constants
    new_names: dict[str, str] = {}
    for node in nodes[: len(nodes) - len(trace.outputs)]:
        new_names |= {name: f"value{len(new_names) + index}" for index, name in enumerate(node.outputs)}
    constant_names = dict.fromkeys(name for node in nodes for name in node.inputs if name in constants)
    new_names |= {name: f"constant{index}" for index, name in enumerate(constant_names)}
    renamed_nodes = [_rename_values(node, new_names) for node in nodes]
    return renamed_nodes, {new_names[name]: constants[name] for name in constant_names}


def _rename_values(node: Node, new_names: dict[str, str]) -> Node:
    inputs, outputs = (
        tuple(new_names.get(name, name) for name in names) for names in (node.inputs, node.outputs)
    )
    return Node(node.operator, inputs, outputs, node.attributes)


def _list_live_nodes(trace: Trace) -> list[Node]:
    """Return the nodes that the outputs of `trace` depend on (dead code elimination)."""
    output_nodes = [Node("Identity", (str(value),), (port.name,)) for port, value in trace.outputs]
    live_values = {port.name for port, _ in trace.outputs}
    live_nodes = []
    for node in reversed(trace.builder.nodes + output_nodes):
        if not live_values.isdisjoint(node.outputs):
            live_values.update(node.inputs)
            live_nodes.append(node)
    return live_nodes[::-1]


def _merge_ports(ports_by_trace: list[list[Port]], batch_sizes: Sequence[BatchSize]) -> tuple[Port, ...]:
    """Return the ports with a symbolic name for each dimension that differs between the traces."""
    example_counts, lengths = zip(*batch_sizes, strict=True)
    merged_ports = []
    for versions in zip(*ports_by_trace, strict=True):
        name = versions[0].name
        shape: list[int | str] = []
        for axis, sizes in enumerate(zip(*(port.shape for port in versions), strict=True)):
            if len(set(sizes)) == 1:
                shape.append(sizes[0])
            elif sizes == example_counts:
                shape.append("batch")
            elif sizes == lengths:
                shape.append("length")
            else:
                shape.append(f"{name}_{axis}")
        merged_ports.append(Port(name, versions[0].dtype, tuple(shape)))
    return tuple(merged_ports)


class _TraceMerger:
    """Accumulates the merged nodes and constants, and eliminates common subexpressions."""

    def __init__(
        self, constants: dict[str, ConstantTensor], sizes: tuple[BatchSize, ...], plan: Plan
    ) -> None:
        self._sizes = sizes
        self._size_input = next(iter(plan.length_ports or plan.port_specs))  # The sizes come from its shape.
        self._length_axis = plan.port_specs[self._size_input].batch_length_axis
        self._constants = constants
        self._nodes_by_expression: dict[object, Node] = {}

    def add_unique_node(
        self, operator: str, inputs: list[str], output_count: int, attributes: dict[str, Any]
    ) -> tuple[str, ...]:
        """Add an `operator` node unless an equal one exists, and return the names of its outputs."""
        if operator == "Identity":
            return tuple(inputs)
        prefix = f"_{len(self._nodes_by_expression)}"
        output_names = tuple(f"{prefix}_{index}" if index else prefix for index in range(output_count))
        expression = (operator, *inputs, output_count, *attributes.items())
        node = Node(operator, tuple(inputs), output_names, attributes)
        return self._nodes_by_expression.setdefault(expression, node).outputs

    def bind_outputs(self, values_by_output: dict[str, str]) -> tuple[Node, ...]:
        """Return all nodes, with each value in `values_by_output` renamed to its graph output.

        A value that is an input, a constant or already another output is copied by an Identity node.
        """
        nodes = list(self._nodes_by_expression.values())
        produced_values = {name for node in nodes for name in node.outputs}
        new_names = {value: output for output, value in values_by_output.items() if value in produced_values}
        for output, value in values_by_output.items():
            if new_names.get(value) != output:
                nodes.append(Node("Identity", (value,), (output,)))
        return tuple(_rename_values(node, new_names) for node in nodes)

    def merge_constant(self, versions: list[TracedConstant], is_reshape_target: bool) -> str:
        """Return the name of a value that equals each of `versions` at the batch size of its trace.

        If `is_reshape_target` is true, a single batch-dependent dimension becomes -1.
        """
        first_values, dtype = versions[0]
        if any(values.shape != first_values.shape for values, _ in versions):
            raise create_size_error(self._sizes)
        if all(values.tobytes() == first_values.tobytes() for values, _ in versions):
            return self._store_constant(first_values, dtype)
        samples = np.stack([values for values, _ in versions])
        if is_reshape_target:
            is_dynamic = (samples != samples[0]).any(axis=0)
            if np.count_nonzero(is_dynamic) == 1 and -1 not in first_values:
                return self._store_constant(np.where(is_dynamic, -1, first_values), dtype)
        if _is_length_varying(self._sizes):
            return self._add_polynomial(samples, dtype)
        return self._add_batch_size_function(samples, dtype)

    def _add_polynomial(self, samples: NDArray[Any], dtype: str) -> str:
        """Add nodes that compute polynomial(batch_size, length) ** exponent, fitted to `samples`."""
        is_integer = not dtype.startswith("float")
        for exponent in (1,) if is_integer else _CANDIDATE_EXPONENTS:
            with np.errstate(all="ignore"):
                bases = samples if is_integer else samples.astype(np.float64) ** (1 / exponent)
            elements = bases.reshape(len(samples), -1).T.tolist()
            fits = [fit_polynomial(self._sizes, tuple(values), is_integer) for values in elements]
            polynomials = [polynomial for polynomial in fits if polynomial]
            if len(polynomials) == len(fits):
                break
        else:
            raise create_size_error(self._sizes)

        sum_dtype = "int64" if is_integer else "float32"
        value = ""
        for batch_exponent, length_exponent in sorted({key for terms in polynomials for key in terms}):
            coefficients = [terms.get((batch_exponent, length_exponent), 0) for terms in polynomials]
            term = self._store_constant(np.reshape(coefficients, samples.shape[1:]), sum_dtype)
            for axis in [0] * batch_exponent + [self._length_axis] * length_exponent:
                size = self._add_axis_size(axis)
                if not is_integer:
                    size = self._add_node("Cast", size, to=ELEMENT_TYPES[sum_dtype])
                term = self._add_node("Mul", term, size)
            value = self._add_node("Add", value, term) if value else term
        return self._add_power(value, exponent, sum_dtype, dtype)

    def _add_axis_size(self, axis: int) -> str:
        """Return a scalar that holds the size of `axis` of the input."""
        bounds = {"start": axis, "end": axis + 1} if axis else {"end": 1}
        shape = self._add_node("Shape", self._size_input, **bounds)
        return self._add_node("Reshape", shape, self._store_constant([], "int64"))

    def _add_power(self, base: str, exponent: float, base_dtype: str, dtype: str) -> str:
        """Return `base` ** `exponent`, cast from `base_dtype` to `dtype`."""
        if exponent != 1:
            base = self._add_node("Pow", base, self._store_constant(exponent, base_dtype))
        return base if dtype == base_dtype else self._add_node("Cast", base, to=ELEMENT_TYPES[dtype])

    def _add_batch_size_function(self, samples: NDArray[Any], dtype: str) -> str:
        """Add nodes that compute (intercept + slope * batch_size) ** exponent, fitted to `samples`."""
        batch_size = self._add_axis_size(0)
        if dtype in ("int32", "int64") and (coefficients := _fit_linear_function(samples)):
            intercept, slope = (self._store_constant(coefficient, "int64") for coefficient in coefficients)
            value = self._add_node("Add", self._add_node("Mul", batch_size, slope), intercept)
            return self._add_power(value, 1, "int64", dtype)
        if not dtype.startswith("float"):
            raise UnsupportedFeatureError(_BATCH_DEPENDENCE_MESSAGE)

        batch_size = self._add_node("Cast", batch_size, to=ELEMENT_TYPES["float32"])
        for exponent in _CANDIDATE_EXPONENTS:
            with np.errstate(all="ignore"):
                coefficients = _fit_linear_function(samples.astype(np.float64) ** (1 / exponent))
            if coefficients is None:
                continue
            intercept, slope = (self._store_constant(coefficient, "float32") for coefficient in coefficients)
            value = self._add_node("Add", self._add_node("Mul", batch_size, slope), intercept)
            return self._add_power(value, exponent, "float32", dtype)
        raise UnsupportedFeatureError(_BATCH_DEPENDENCE_MESSAGE)

    def _add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.add_unique_node(operator, list(inputs), 1, attributes)[0]

    def _store_constant(self, values: Any, dtype: str) -> str:
        """Store `values` under a hash of their content, so that equal constants share one name."""
        with np.errstate(over="ignore"):
            array = ConstantTensor.from_numpy(np.asarray(values).astype(dtype))
        name = "_" + hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.data).hexdigest()[:12]
        self._constants[name] = array
        return name


def _fit_linear_function(samples: NDArray[Any]) -> tuple[Any, Any] | None:
    """Return (intercept, slope) such that samples[i] = intercept + slope * TRACED_BATCH_SIZES[i], or None."""
    is_float = samples.dtype.kind == "f"
    difference = samples[1] - samples[0]
    size_difference = TRACED_BATCH_SIZES[1] - TRACED_BATCH_SIZES[0]
    slope = difference / size_difference if is_float else difference // size_difference
    intercept = samples[0] - slope * TRACED_BATCH_SIZES[0]
    for batch_size, sample in zip(TRACED_BATCH_SIZES, samples, strict=True):
        if not np.allclose(intercept + slope * batch_size, sample, rtol=1e-6 if is_float else 0, atol=0):
            return None
    return intercept, slope
