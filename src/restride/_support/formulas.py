"""A derivation's steps as one Python function, for the short ones that must run without the compiler."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from restride._support.symbolic import OPERATIONS, Formulas

Evaluate: TypeAlias = Callable[[Sequence[Any]], tuple[Any, ...] | None]
"""From the inputs to the outputs. None where a guard fails, or where a step raises."""

_SPELLINGS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "floordiv": "{0} // {1}",
    "mod": "{0} % {1}",
    "truediv": "{0} / {1}",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
    "less": "1 if {0} < {1} else 0",
    "at_most": "1 if {0} <= {1} else 0",
    "equal": "1 if {0} == {1} else 0",
}


def as_function(formulas: Formulas) -> Evaluate:
    scope: dict[str, Any] = {f"do_{op}": function for op, function in OPERATIONS.items()}
    lines = []
    for position, (op, a, b) in enumerate(formulas.steps):
        if op == "constant":
            scope[f"v{position}"] = a
        elif op == "guard":
            lines.append(f"if {'not ' * b}v{a}: return None")
        else:
            spelling = f"inputs[{a}]" if op == "input" else _SPELLINGS.get(op, f"do_{op}({{0}}, {{1}})")
            lines.append(f"v{position} = {spelling.format(f'v{a}', f'v{b}')}")
    lines.append(f"return ({''.join(f'v{position}, ' for position in formulas.outputs)})")
    body = "\n  ".join(lines)
    exec(f"def evaluate(inputs):\n try:\n  {body}\n except (ArithmeticError, ValueError):\n  return None", scope)
    return scope["evaluate"]
