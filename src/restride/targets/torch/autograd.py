"""A segment as one node of PyTorch's autograd. Its derivatives are segments too, run through the same kind of node."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from restride._support.dtypes import is_inexact
from restride.arrays import library_of
from restride.arrays.torch import BUFFER, HOST, VIRTUAL, is_tracing, kind_of, transforms_are_active
from restride.runtime import Segment
from restride.targets.torch import aten
from restride.targets.torch.derivatives import Derivative, cache_of, differentiable_outputs, pullback, pushforward
from restride.targets.torch.execution import execute

Compute = Callable[[Segment, Sequence[Any]], list[Any]]


def is_plain_eager() -> bool:
    """Whether operators simply run: under no trace, no `torch.func` transform and no forward mode."""
    return not (transforms_are_active() or forward_ad._current_level >= 0 or is_tracing())


def apply(segment: Segment, arrays: Sequence[Any]) -> list[Any]:
    """The segment's results, in whichever way the tensors and PyTorch's state call for."""
    tensors = [array for array in arrays if isinstance(array, torch.Tensor)]
    kind = max(map(kind_of, tensors), default=HOST)
    if kind <= BUFFER and is_plain_eager():
        recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        return apply_eagerly(segment, arrays) if recorded else execute(segment, arrays)
    if kind is VIRTUAL or is_tracing() or _functionalizes():
        return aten.lowered(segment, arrays)
    return apply_everywhere(_unwrapped_results, segment, arrays)


def apply_eagerly(segment: Segment, arrays: Sequence[Any]) -> list[Any]:
    """`apply`, given `is_plain_eager` and tensors that have buffers."""
    return list(_apply_eager_node(segment, *arrays))


def apply_everywhere(compute: Compute, segment: Segment, arrays: Sequence[Any]) -> list[Any]:
    """A node that also follows forward mode and `torch.func`. It and its derivatives run through `compute`."""
    return list(_TransformableNode.apply(compute, segment, *arrays))


def _functionalizes() -> bool:
    """PyTorch has no rule for a custom node under `torch.func.functionalize`."""
    functorch = torch._C._functorch
    return any(
        level.key() == functorch.TransformType.Functionalize for level in functorch.get_interpreter_stack() or ()
    )


def _unwrapped_results(segment: Segment, arrays: Sequence[Any]) -> list[Any]:
    """A transform may turn out to have wrapped tensors that have no buffer."""
    virtual = any(isinstance(array, torch.Tensor) and kind_of(array) is VIRTUAL for array in arrays)
    return aten.lowered(segment, arrays) if virtual or is_tracing() else execute(segment, arrays)


class _Backward(NamedTuple):
    """What a node must know, which is the same for every call that wants the gradients of the same sources.

    Gradients flow from the outputs at `smooth` to the sources at `wanted`. `pullback` reads the tensors at `saved`
    and the other arrays at `kept`.
    """

    wanted: tuple[int, ...]
    smooth: tuple[int, ...]
    without_gradient: list[int]
    pullback: Derivative | None
    saved: list[int]
    kept: list[int]


def _backward_for(segment: Segment, needed: tuple[bool, ...], arrays: Sequence[Any]) -> _Backward:
    cache, key = cache_of(segment), (needed, *map(type, arrays))
    found = cache.get(key)
    if found is None:
        tensors = [at for at, array in enumerate(arrays) if isinstance(array, torch.Tensor)]
        wanted = tuple(at for at, need in enumerate(needed) if need)
        possible = differentiable_outputs(segment, tuple(at for at in tensors if is_inexact(segment.sources[at].dtype)))
        smooth = differentiable_outputs(segment, wanted)
        derivative = pullback(segment, wanted, smooth) if smooth else None
        read = derivative.positions if derivative else []
        found = _Backward(
            wanted,
            smooth,
            [at for at in range(len(segment.outputs)) if at not in possible],
            derivative,
            [at for at in read if at in tensors],
            [at for at in read if at not in tensors],
        )
        cache.add(key, found)
    return found


def _prepare(ctx: Any, segment: Segment, backward: _Backward, arrays: Sequence[Any]) -> None:
    """Keep what the gradient reads, and nothing else."""
    kept = {}
    for at in backward.kept:
        # Autograd cannot notice a later write to another library's array, such as a table of starts.
        library = None if segment.frozen and at >= len(segment.inputs) else library_of(arrays[at])
        kept[at] = arrays[at] if library is None else library.snapshot(arrays[at])
    ctx.state = segment, backward, kept
    if backward.saved:
        ctx.save_for_backward(*[arrays[at] for at in backward.saved])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, run: Compute, cotangents: Sequence[Any]) -> list[Any]:
    segment, backward, kept = ctx.state
    found = [None] * len(segment.sources)
    given = tuple([at for at in backward.smooth if cotangents[at] is not None])
    if given:
        derivative = backward.pullback if given == backward.smooth else pullback(segment, backward.wanted, given)
        arrays = kept | dict(zip(backward.saved, ctx.saved_tensors)) if backward.saved else kept
        for at, gradient in zip(backward.wanted, derivative(run, arrays, [cotangents[at] for at in given])):
            found[at] = gradient
    return found


class _EagerNode(torch.autograd.Function):  # type: ignore[misc]
    """Reverse mode alone. A node with `setup_context` has its arguments bound by `inspect` on every call."""

    @staticmethod
    def forward(ctx: Any, segment: Segment, *arrays: Any) -> tuple[Any, ...]:
        results, backward = execute(segment, arrays), _backward_for(segment, ctx.needs_input_grad[1:], arrays)
        _prepare(ctx, segment, backward, arrays)
        if len(backward.smooth) < len(results):
            ctx.mark_non_differentiable(*[result for at, result in enumerate(results) if at not in backward.smooth])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, *_gradients(ctx, apply, cotangents)


# The Python half of `Function.apply` only looks for transforms, which the caller has done.
_apply_eager_node = super(torch.autograd.Function, _EagerNode).apply


class _TransformableNode(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(compute: Compute, segment: Segment, *arrays: Any) -> tuple[Any, ...]:
        return tuple(compute(segment, arrays))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        compute, segment, *arrays = inputs
        backward = _backward_for(segment, ctx.needs_input_grad[2:], arrays)
        _prepare(ctx, segment, backward, arrays)
        ctx.mark_non_differentiable(*[output[at] for at in backward.without_gradient])
        ctx.run = _runner(compute)
        ctx.others = [None if isinstance(array, torch.Tensor) else array for array in arrays]
        ctx.save_for_forward(*[array for array in arrays if isinstance(array, torch.Tensor)])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, None, *_gradients(ctx, ctx.run, cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        (segment, backward, _), tensors, tangents = ctx.state, iter(ctx.saved_tensors), tangents[2:]
        given = tuple(at for at, tangent in enumerate(tangents) if tangent is not None)
        arrays = dict(enumerate(next(tensors) if other is None else other for other in ctx.others))
        results = pushforward(segment, given)(ctx.run, arrays, [tangents[at] for at in given])
        return tuple(None if at in backward.without_gradient else result for at, result in enumerate(results))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], compute: Compute, segment: Segment, *arrays: Any) -> tuple[Any, Any]:
        """One run for each sample. An empty batch runs on zeros, to give the results shapes and gradients."""

        def sample(index: int, array: Any, axis: Any) -> Any:
            if not isinstance(axis, int):
                return array
            return array.select(axis, index) if info.batch_size else array.sum(axis).to(array.dtype)

        samples = [map(functools.partial(sample, at), arrays, in_dims[2:]) for at in range(max(info.batch_size, 1))]
        results = map(torch.stack, zip(*[_runner(compute)(segment, list(inputs)) for inputs in samples]))
        return tuple(result if info.batch_size else result[:0] for result in results), (0,) * len(segment.outputs)


def _runner(compute: Compute) -> Compute:
    """How a node that was made with `compute` runs further segments."""
    return apply if compute is _unwrapped_results else functools.partial(apply_everywhere, compute)
