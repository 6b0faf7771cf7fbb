"""Operations under the dtype rules of a library that does not follow NumPy's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from restride import ops
from restride.arrays import Promotion
from restride.graph import Node, cast, constant

_PROMOTING: dict[Any, str] = {getattr(ops, name): name for name in ("ufunc", "rint", "clip", "concatenate", "stack")}


class Operand(NamedTuple):
    node: Node
    promotion: Promotion | None


def keeps_dtype(operation: Callable[..., Any]) -> bool:
    return operation not in _PROMOTING and operation is not ops.astype


def mixes_dtypes(operation: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    """Whether the dtype of the result is left to the rules of promotion."""
    return operation in _PROMOTING and kwargs.get("dtype") is None


def promoted(
    operation: Callable[..., Any],
    promotion: Promotion,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    as_operand: Callable[[Any], Operand],
) -> Operand:
    """The result of an operation that mixes dtypes. Its operands are cast first, so that NumPy's rules find one."""
    name = _PROMOTING[operation]
    joins, prefix = name in ("concatenate", "stack"), args[:1] if name == "ufunc" else ()
    if joins:
        given = list(args[0] if args else kwargs.pop("arrays"))
    else:
        given = [value for value in (*args[len(prefix) :], *kwargs.values()) if value is not None]
    operands = [item if _is_python_number(item) else as_operand(item) for item in given]
    described = [(item.node.dtype, item.promotion) if isinstance(item, Operand) else item for item in operands]
    dtype, rules = promotion.result(args[0] if prefix else name, described)
    # A comparison or a magnitude has another dtype than its operands.
    common = promotion.result("stack", described)[0]
    given_as = common if dtype.kind == "b" or common.kind == "c" else dtype

    def converted(item: Any) -> Any:
        if isinstance(item, Operand):
            return cast(item.node, given_as)
        with np.errstate(over="ignore"):
            return item if name == "clip" and dtype.kind in "iu" else constant(item, given_as)

    is_power = prefix == ("power",) and _is_python_number(operands[1])  # a known exponent makes cheaper code
    nodes = iter([converted(operands[0]), operands[1]] if is_power else map(converted, operands))
    if joins:
        result = operation(list(nodes), *args[1:], **kwargs)
    else:
        positional = [value if value is None else next(nodes) for value in args[len(prefix) :]]
        options = {key: value if value is None else next(nodes) for key, value in kwargs.items()}
        result = operation(*prefix, *positional, **options)
    return Operand(cast(result, dtype), rules)


def _is_python_number(value: Any) -> bool:
    return isinstance(value, int | float | complex) and not isinstance(value, np.generic)
