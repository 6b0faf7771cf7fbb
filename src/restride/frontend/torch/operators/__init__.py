"""The table from ATen operators to nodes. Importing each module fills it."""

from restride.frontend.torch.operators import (
    activations,
    arithmetic,
    convolution,
    creation,
    losses,
    movement,
    pooling,
    reductions,
    resizing,
    sampling,
)
from restride.frontend.torch.operators.table import (
    Call,
    Results,
    UnsupportedError,
    Varying,
    converted,
    extents,
    rule_of,
)

__all__ = [
    "Call",
    "Results",
    "UnsupportedError",
    "Varying",
    "activations",
    "arithmetic",
    "converted",
    "convolution",
    "creation",
    "extents",
    "losses",
    "movement",
    "pooling",
    "reductions",
    "resizing",
    "rule_of",
    "sampling",
]
