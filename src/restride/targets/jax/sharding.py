"""Arrays on a mesh with explicit axes, where every value's sharding is part of its type.

JAX's own rules refuse to mix a sharded array with our constants, or to scatter into one. So XLA shards the inside of
a graph as it sees fit, and only the results' shardings are stated: an axis that survives stays on its mesh axes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.sharding import NamedSharding, PartitionSpec

from restride.graph import Crops, Node, Paste, Reshape, Transpose, walk

_Spec: TypeAlias = list[tuple[str, ...]]
"""The mesh axes over which each of an array's axes is split."""


def with_explicit_axes(
    compute: Callable[..., list[Any]], outputs: Sequence[Node], fed: Mapping[Node, Any]
) -> Callable[..., list[Any]]:
    """`compute`, which gives `outputs` from the JAX arrays in `fed`, made to take those that are explicitly sharded."""
    shardings = {source: jax.typeof(array).sharding for source, array in fed.items()}
    sharded = {source: sharding for source, sharding in shardings.items() if any(sharding.spec)}
    if not sharded:
        return compute
    first = next(iter(sharded))
    mesh = sharded[first].mesh
    specs: dict[Node, _Spec] = {}
    for node in walk(outputs):
        if node in sharded:
            specs[node] = [(names,) if isinstance(names, str) else tuple(names or ()) for names in sharded[node].spec]
        else:
            specs[node] = _inherited(node, specs, mesh.shape)
    if not isinstance(fed[first], jax.core.Tracer):
        mesh = fed[first].sharding.mesh  # with its devices
    results = [NamedSharding(mesh, PartitionSpec(*[names or None for names in specs[node]])) for node in outputs]
    return jax.sharding.auto_axes(compute, axes=mesh.explicit_axes, out_sharding=results)


def _inherited(node: Node, specs: Mapping[Node, _Spec], sizes: Mapping[str, int]) -> _Spec:
    spec: _Spec = [()] * node.ndim
    for operand in node.operands[: 1 if isinstance(node, Crops | Paste) else None]:
        for origin, names in enumerate(specs[operand]):
            axis = _destination(node, origin) if names else None
            if axis is None or not 0 <= axis < node.ndim or spec[axis] or any(set(names) & set(used) for used in spec):
                continue
            if node.shape[axis] % math.prod(sizes[name] for name in names) == 0:
                spec[axis] = names
    return spec


def _destination(node: Node, axis: int) -> int | None:
    """The axis of `node` that an operand's `axis` becomes."""
    if isinstance(node, Transpose):
        return node.axes.index(axis)
    if isinstance(node, Reshape):
        outer = math.prod(node.x.shape[:axis])
        return next((at for at, n in enumerate(node.shape) if n != 1 and math.prod(node.shape[:at]) == outer), None)
    return axis + isinstance(node, Crops) - isinstance(node, Paste)
