"""The tables of rules that translate ATen operators to ONNX.

A lowering emits ONNX nodes. A rewrite expresses an operator in other torch operators, which are then
traced. An operator in neither table is traced through torch's own decomposition of it.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

OperatorRule: TypeAlias = Callable[..., Any]
RuleT = TypeVar("RuleT", bound=OperatorRule)

# lowering(builder, result, *arguments) returns the name of each output. `result` is what torch computed,
# and supplies shapes and dtypes. `arguments` are all those of the schema in order, with each tensor as a
# `SymbolicTensor`. A lowering must add the same nodes at every batch size.
LOWERINGS: dict[str, OperatorRule] = {}
# rewrite(*arguments) returns the operator's result, computed with other torch operators.
REWRITES: dict[str, OperatorRule] = {}


def register_lowering(*operator_names: str) -> Callable[[RuleT], RuleT]:
    """Return a decorator that adds a lowering for `operator_names`.

    A name such as "sum" matches all overloads, and a name such as "max.dim" matches one.
    """
    return lambda rule: _register_rule(LOWERINGS, operator_names, rule)


def register_rewrite(*operator_names: str) -> Callable[[RuleT], RuleT]:
    """Return a decorator that adds a rewrite for `operator_names`, named as in `register_lowering`."""
    return lambda rule: _register_rule(REWRITES, operator_names, rule)


def _register_rule(table: dict[str, OperatorRule], operator_names: tuple[str, ...], rule: RuleT) -> RuleT:
    table.update(dict.fromkeys(operator_names, rule))
    return rule


def find_rule(table: dict[str, OperatorRule], operator: Any) -> OperatorRule | None:
    """Return the rule in `table` for this overload of `operator`, or else for all its overloads, or None."""
    if operator.namespace != "aten":
        return None
    overload_name = operator.__name__
    return table.get(overload_name) or table.get(overload_name.partition(".")[0])
