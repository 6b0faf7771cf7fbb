"""A fused call inside `torch.compile`: Dynamo interprets `call`, and puts one call of ours in its graph.

`torch.export` comes here too, with or without Dynamo.
"""

import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.fx.immutable_collections import immutable_dict, immutable_list

from restride._support.trees import in_order_of, leaves_of, map_leaves
from restride.arrays.torch import has_no_data
from restride.runtime import Segment
from restride.targets import inside_torch_call
from restride.targets.torch import aten, autograd, symbolic

# Older releases lose track of a function that Dynamo does not interpret, so there each call is a graph break.
CAPTURES = torch.__version__ >= (2, 13)

_MUTABLE: dict[type, Any] = {immutable_list: list, immutable_dict: dict}  # a graph freezes its arguments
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


def _uninterpreted(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    token = inside_torch_call.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        inside_torch_call.reset(token)


def restride_needs_pytorch_2_13_to_stay_in_a_compiled_graph(*call: Any) -> Any:
    """With `fullgraph=True`, older releases show this name as the cause of the error."""
    return _uninterpreted(*call)


eagerly = (
    torch.compiler.disable(_uninterpreted, reason="restride runs this call itself")
    if CAPTURES
    else torch.compiler.disable(restride_needs_pytorch_2_13_to_stay_in_a_compiled_graph)
)


def call(
    entry: Callable[..., Any],
    trace: Callable[..., Any],
    function: Callable[..., Any] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    out: Any,
) -> Any:
    """`entry(*args, **kwargs, out=out)`, which runs what `trace` makes of `function`. None cannot be guarded."""
    if torch.compiler.is_dynamo_compiling():
        if not CAPTURES or function is None or not _can_capture(leaves_of((args, kwargs))):
            return eagerly(entry, args, {**kwargs, "out": out})
        site, packed = _literal(_new_site(entry, trace, function)), map_leaves(_packed, (args, kwargs))
        node = _in_exported_graph if torch.compiler.is_exporting() else _in_compiled_graph
        result = node(site, packed, [])
        if _publish_parameters(site):
            # Only as inputs of the node do they get gradients. The first node is dead code.
            result = node(site, packed, getattr(_closed_over, site))
    elif function is not None and _has_symbolic_extents(args, kwargs):
        result = eagerly(_exported, (trace, function, args, kwargs), {})
    else:
        return eagerly(entry, args, {**kwargs, "out": out})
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


def copied_to(out: Any, result: Any) -> Any:
    """`out=` of PyTorch code."""
    values = [leaf for leaf in leaves_of(result) if isinstance(leaf, torch.Tensor)]
    for target, value in zip(leaves_of(in_order_of(result, out, "out=")), values, strict=True):
        target.copy_(value)
    return out


def _can_capture(leaves: list[Any]) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in leaves) and not any(_cannot_be_guarded(x) for x in leaves)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _has_symbolic_extents(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    leaves = leaves_of((args, kwargs))
    extents = [extent for leaf in leaves if isinstance(leaf, torch.Tensor) for extent in leaf.shape]
    lazy = any(type(leaf).__module__ == "restride" for leaf in leaves)
    return not lazy and any(isinstance(value, torch.SymInt) for value in (*leaves, *extents))


def _exported(trace: Callable[..., Any], function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    traced = symbolic.most_general_trace(trace, function, args, kwargs)
    return traced.result(aten.lowered, traced.held)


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
    kind = _MUTABLE.get(type(tree), type(tree))
    if isinstance(tree, tuple | list):
        return getattr(kind, "_make", kind)(map(_unpacked, tree))
    return kind({key: _unpacked(item) for key, item in tree.items()}) if isinstance(tree, dict) else tree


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


def _in_compiled_graph(name: str, packed: Any, parameters: list[Any]) -> Any:
    return _in_graph(_as_one_operator, name, packed, parameters)


def _in_exported_graph(name: str, packed: Any, parameters: list[Any]) -> Any:
    """An exported graph outlives this process, so it cannot refer to a plan."""
    return _in_graph(aten.lowered, name, packed, parameters)


def _in_graph(run: autograd.Compute, name: str, packed: Any, parameters: list[Any]) -> Any:
    site, (args, kwargs) = _objects[name], _unpacked(packed)
    tensors = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    # Real tensors come after a graph break, and from a backend that runs Dynamo's graph as it is.
    if torch.compiler.is_dynamo_compiling() or not any(map(has_no_data, tensors)):
        return eagerly(site.entry, args, kwargs)
    traced = eagerly(symbolic.most_general_trace, (site.trace, site.function, args, kwargs), {})
    held = list(traced.held)
    if any(isinstance(data, torch.Tensor) and has_no_data(data) for data in held):
        torch._dynamo.exc.unimplemented(
            gb_type="a fused function computes with a tensor that it closes over",
            context=repr(site.function),
            explanation="That computation would be outside the compiled graph.",
            hints=["Pass the tensor to the fused function as an argument."],
        )
    following = [at for at, data in enumerate(held) if isinstance(data, torch.Tensor) and _is_followed(data)]
    site.parameters = [held[at] for at in following]
    for at, tensor in zip(following, parameters):
        held[at] = tensor
    return traced.result(run, held)


def _as_one_operator(segment: Segment, arrays: Sequence[Any]) -> list[Any]:
    return autograd.apply_everywhere(custom_op.opaque, segment, arrays)


def _is_followed(tensor: Any) -> bool:
    return tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)


if CAPTURES:
    from restride.targets.torch import custom_op

    _in_compiled_graph = torch._dynamo.nonstrict_trace(_in_compiled_graph)
    torch.compiler.allow_in_graph(_in_exported_graph)  # torch.export cannot take what nonstrict_trace puts in a graph
