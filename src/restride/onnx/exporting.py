"""`export`: tensors as an ONNX model."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from restride import graph
from restride._support.errors import ShapeError
from restride.dialects.mnn import Var
from restride.frontend.tensor import Tensor
from restride.graph import Node, Source
from restride.targets.onnx.model import model_of


def export(tensor: Tensor | Var | Sequence[Tensor | Var] | Mapping[str, Tensor | Var]) -> Any:
    """An `onnx.ModelProto` that computes a tensor, or a sequence or mapping of tensors.

    Each `input` becomes a model input of the same name, with its unknown extents left open. Arrays become
    initializers. Outputs are called `output`, `output_0`, `output_1`... or by the mapping's keys.
    """
    return model_of(_named(tensor), renames=not isinstance(tensor, Mapping))


export.__module__ = "restride.onnx"


def _named(tensor: Any) -> dict[str, Node]:
    if isinstance(tensor, list | tuple):
        tensor = {f"output_{position}": item for position, item in enumerate(tensor)}
    named = tensor if isinstance(tensor, Mapping) else {"output": tensor}
    if not named or not all(isinstance(name, str) and name for name in named):
        raise ValueError(f"export: there must be at least one output, and each needs a name, not {list(named)}")
    if all(isinstance(item, Var) for item in named.values()):
        return dict(zip(named, _variables(list(named.values()))))
    for item in named.values():
        if not isinstance(item, Tensor):
            raise TypeError(f"export takes Tensors, not a {type(item).__name__}: begin the chain with restride.input")
    return {name: item._node for name, item in named.items()}


def _variables(variables: list[Var]) -> list[Node]:
    """The graphs of the MNN dialect's variables. Placeholders that were not written are named in order of use."""
    nodes, names = [], (f"input_{position}" for position in itertools.count())
    for variable in variables:
        built = variable._build()
        if isinstance(built, str):
            raise ShapeError(f"export: {built}")
        nodes.append(built._node)

    def named(node: Node) -> Node:
        return (
            Source((), node.shape, node.dtype, next(names)) if isinstance(node, Source) and node.data is None else node
        )

    return graph.rebuild(nodes, named)
