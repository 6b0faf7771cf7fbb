"""A fused call inside `torch.compile`: Dynamo interprets `call`, and puts `_in_graph` in its graph as one node.

There the function is traced with PyTorch's symbolic integers for extents, so one compile serves many shapes.
"""

import itertools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from restride._support.errors import ShapeError
from restride._support.trees import in_order_of, leaves_of, map_leaves
from restride.arrays.torch import has_no_data
from restride.graph import Dim, Extent, dims
from restride.runtime import Segment
from restride.targets import torch as autograd
from restride.targets.torch import custom_op

_PLAIN = (torch.Tensor, int, str, torch.dtype)

# A graph holds only plain values, so it names other objects, which stay here for as long as it may run.
_objects: dict[str, Any] = {}
_closed_over = types.SimpleNamespace()
_serials = itertools.count()


class _Object(NamedTuple):
    name: str


class _Slice(NamedTuple):
    bounds: tuple[Any, ...]


class _Site:
    """One call in a compiled function. `parameters` are the tensors that it closes over and must keep following."""

    def __init__(self, entry: Any, trace: Callable[..., Any], function: Callable[..., Any]) -> None:
        self.entry, self.trace, self.function = entry, trace, function
        self.parameters: list[Any] = []


@torch.compiler.disable(reason="restride runs this call itself")  # type: ignore[untyped-decorator]
def eagerly(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def call(
    entry: Callable[..., Any],
    trace: Callable[..., Any],
    function: Callable[..., Any] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    out: Any,
) -> Any:
    """`entry(*args, **kwargs, out=out)`, which runs what `trace` makes of `function`. None cannot be guarded."""
    leaves = leaves_of((args, kwargs))
    capturable = torch.compiler.is_dynamo_compiling() and any(isinstance(leaf, torch.Tensor) for leaf in leaves)
    if function is None or not capturable or any(_cannot_be_guarded(leaf) for leaf in leaves):
        return eagerly(entry, args, {**kwargs, "out": out})
    site, packed = _literal(_new_site(entry, trace, function)), map_leaves(_packed, (args, kwargs))
    result = _in_graph(site, packed, [])
    if _publish_parameters(site):
        # Only as inputs of the node do they get gradients. The first node is dead code.
        result = _in_graph(site, packed, getattr(_closed_over, site))
    if out is None:
        return result
    targets = leaves_of(in_order_of(result, out, "out="))
    values = [leaf for leaf in leaves_of(result) if isinstance(leaf, torch.Tensor)]
    pairs = list(zip(targets, values))
    fits = all(isinstance(a, torch.Tensor) and a.shape == b.shape and a.dtype == b.dtype for a, b in pairs)
    if len(targets) != len(values) or not fits:
        return eagerly(entry, args, {**kwargs, "out": out})
    for target, value in pairs:
        target.copy_(value)
    return out


def is_closure(function: Any) -> bool:
    """Dynamo watches only a function's code, which functions with different cells or defaults may share."""
    return isinstance(function, types.FunctionType) and bool(function.__code__.co_freevars or function.__defaults__)


def _cannot_be_guarded(leaf: Any) -> bool:
    """Dynamo watches an object's identity, and these may change their value while they keep that."""
    if leaf is None or isinstance(leaf, (*_PLAIN, float, slice, type, np.ndarray)):
        return False
    if isinstance(leaf, types.FunctionType):
        return is_closure(leaf)
    kind = type(leaf)
    if hasattr(kind, "__dataclass_params__"):
        return kind.__dataclass_params__.eq and not kind.__dataclass_params__.frozen
    return kind is set or kind.__module__ == "restride"


def _packed(leaf: Any) -> Any:
    if isinstance(leaf, _PLAIN):
        return leaf
    if isinstance(leaf, float):
        return guard_scalar(leaf)
    if isinstance(leaf, np.ndarray):
        return torch.as_tensor(leaf)
    if isinstance(leaf, slice):
        return _Slice((_packed(leaf.start), _packed(leaf.stop), _packed(leaf.step)))
    return _Object(_literal(_kept(leaf)))


def _literal(name: str) -> str:
    """Dynamo cannot guard the result of a constant function, and does not try to guard a string made from it."""
    return name + ""


def _unpacked(tree: Any) -> Any:
    if isinstance(tree, _Object):
        return _objects[tree.name]
    if isinstance(tree, _Slice):
        return slice(*_unpacked(tree.bounds))
    if isinstance(tree, tuple | list):
        return getattr(type(tree), "_make", type(tree))(map(_unpacked, tree))
    return type(tree)({key: _unpacked(item) for key, item in tree.items()}) if isinstance(tree, dict) else tree


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _kept(value: Any) -> str:
    name = f"object_{next(_serials)}"
    _objects[name] = value
    return name


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _new_site(entry: Any, trace: Callable[..., Any], function: Callable[..., Any]) -> str:
    return _kept(_Site(entry, trace, function))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _publish_parameters(site: str) -> bool:
    setattr(_closed_over, site, _objects[site].parameters)
    return bool(_objects[site].parameters)


class _Extents:
    """Gives each of PyTorch's symbolic integers a `Dim`, and the other way round."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._binding = custom_op.symbolic_binding(self.values)

    def inward(self, value: Any) -> Any:
        if not isinstance(value, torch.SymInt):
            return value
        if value.node.expr.is_number:
            return int(value)
        if value < 0:
            return -self.inward(-value)
        name = f"torch {value}"
        self.values[name] = value
        return dims.symbol(name)

    def outward(self, extent: Extent) -> Any:
        return self._binding.value(extent) if isinstance(extent, Dim) else extent


class _FixedExtents(_Extents):
    """For a function that needs the extents themselves. PyTorch then compiles again for each."""

    def inward(self, value: Any) -> Any:
        return int(value) if isinstance(value, torch.SymInt) else value


@torch._dynamo.nonstrict_trace  # type: ignore[untyped-decorator]
def _in_graph(name: str, packed: Any, parameters: list[Any]) -> Any:
    site, (args, kwargs) = _objects[name], _unpacked(packed)
    tensors = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    # Real tensors come after a graph break, and from a backend that runs Dynamo's graph as it is.
    if torch.compiler.is_dynamo_compiling() or not any(map(has_no_data, tensors)):
        return eagerly(site.entry, args, kwargs)
    trace, extents = _most_general_trace(site, args, kwargs)
    held = trace.program.held
    if any(isinstance(data, torch.Tensor) and has_no_data(data) for data in held):
        torch._dynamo.exc.unimplemented(
            gb_type="a fused function computes with a tensor that it closes over",
            context=repr(site.function),
            explanation="That computation would be outside the compiled graph.",
            hints=["Pass the tensor to the fused function as an argument."],
        )
    following = [at for at, data in enumerate(held) if isinstance(data, torch.Tensor) and _is_followed(data)]
    site.parameters = [held[at] for at in following]
    inputs, constants = trace.program.sources[: len(tensors)], dict(zip(trace.program.sources[len(tensors) :], held))
    fed = dict(zip(inputs, tensors))
    fed |= {trace.program.sources[len(tensors) + at]: tensor for at, tensor in zip(following, parameters)}
    fed |= {custom_op.extent_source(dims.symbol(name)): value for name, value in extents.values.items()}
    segment = Segment(trace.program.outputs, list(fed), frozen=True)
    arrays = [fed[source] if source in fed else constants[source] for source in segment.sources]
    return trace.rebuilt(autograd.apply(segment, arrays))


def _is_followed(tensor: Any) -> bool:
    return tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)


def _most_general_trace(site: _Site, args: Any, kwargs: dict[str, Any]) -> tuple[Any, _Extents]:
    """With every integer symbolic if the function allows that, or else only the extents, or else none."""
    fixed = _FixedExtents()
    kwargs = {
        key: map_leaves(fixed.inward, value) if key in ("axis", "axes") else value for key, value in kwargs.items()
    }
    for _ in range(2):
        try:
            extents = _Extents()
            return site.trace(site.function, args, kwargs, extents), extents
        except (TypeError, ShapeError):
            args, kwargs = map_leaves(fixed.inward, (args, kwargs))
    return site.trace(site.function, args, kwargs, fixed), fixed
