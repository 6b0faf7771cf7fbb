"""The table from ATen operators to nodes. Importing each module fills it."""

from restride.frontend.torch.operators import activations, arithmetic, creation, movement, pooling, reductions, views
from restride.frontend.torch.operators.table import Call, Rule, UnsupportedError, converted, rule_of

__all__ = [
    "Call",
    "Rule",
    "UnsupportedError",
    "activations",
    "arithmetic",
    "converted",
    "creation",
    "movement",
    "pooling",
    "reductions",
    "rule_of",
    "views",
]
