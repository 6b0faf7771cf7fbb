"""A segment as one node of PyTorch's autograd. Its derivatives are segments too, run through the same node."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch

from restride._support.cache import BoundedCache, value_key
from restride._support.dtypes import is_inexact
from restride._support.errors import ShapeError
from restride.arrays import describe, library_of
from restride.arrays.torch import LIBRARY, has_no_data
from restride.graph import Map, Node, Reshape, Source, dims, gradients, unknowns, walk
from restride.runtime import Segment, placement
from restride.targets.torch import custom_op

Value = TypeVar("Value")
DERIVED_PER_SEGMENT = 32

_derived: WeakKeyDictionary[Segment, BoundedCache[Any]] = WeakKeyDictionary()
_serials = itertools.count()


def run(segment: Segment, arrays: Sequence[Any], outs: Sequence[Any] | None) -> list[Any]:
    if segment.deciding or not all(dims.is_known(*source.shape) for source in segment.sources):
        segment = _bound(segment, arrays)
    if outs is not None:
        _check_outs(segment, outs)
    results = apply(segment, arrays)
    return results if outs is None else [out.copy_(result) for out, result in zip(outs, results)]


def apply(segment: Segment, arrays: Sequence[Any]) -> list[Any]:
    return list(_Node.apply(segment, *arrays))


def _cached(segment: Segment, key: object, make: Callable[[], Value]) -> Value:
    cache = _derived.get(segment)
    if cache is None:
        cache = _derived[segment] = BoundedCache(DERIVED_PER_SEGMENT)
    return cache.get(key) or cache.add(key, make())


def _bound(segment: Segment, arrays: Sequence[Any]) -> Segment:
    """The segment with every extent known, so that a gradient needs no input for its shape alone."""

    def make() -> Segment:
        outputs, sources = segment.bind(arrays)
        bound = Segment(outputs, sources[: len(segment.inputs)], frozen=segment.frozen)
        bound.sources, bound.held = sources, segment.held
        return bound

    described = [describe(array) for array in arrays]
    values = [value_key(arrays[position].tolist()) for position in segment.deciding]
    return _cached(segment, ("bound", *described, *values), make)


def _check_outs(segment: Segment, outs: Sequence[Any]) -> None:
    placement.check_count(outs, len(segment.outputs))
    for out, output in zip(outs, segment.outputs):
        if not isinstance(out, torch.Tensor):
            raise TypeError(f"out= is a {type(out).__name__}, which would drop the gradient: detach the input first")
        shape, dtype = describe(out)
        if shape != output.shape:
            raise ShapeError(f"out= has shape {shape}, and the result has shape {output.shape}")
        if dtype != output.dtype:
            raise TypeError(f"out= has dtype {dtype}, and the result has dtype {output.dtype}")
    detached = [out.detach() for out in outs]
    placement.check_apart([LIBRARY.view(out) for out in detached if not LIBRARY.takes_part(out)])


class _Derivative(NamedTuple):
    """A segment that reads some of another's arrays, at `positions`, and then one seed for each of `seeds`."""

    segment: Segment
    positions: dict[Node, int]
    seeds: list[Source]
    conjugates: bool

    def __call__(self, arrays: dict[int, Any], seeds: Sequence[Any]) -> list[Any]:
        fed = {source: arrays[position] for source, position in self.positions.items()}
        fed |= {source: seed.conj() if self.conjugates else seed for source, seed in zip(self.seeds, seeds)}
        results = apply(self.segment, [fed.get(source, source.data) for source in self.segment.sources])
        return [result.conj_physical() for result in results] if self.conjugates else results


def _seed(node: Node) -> tuple[Source, Node]:
    """An input of a node's shape and dtype. An input's extent must be an int or a symbol, and not an expression."""
    shape = tuple(extent if isinstance(extent, int) else dims.symbol(f"seed {next(_serials)}") for extent in node.shape)
    source = Source((), shape, node.dtype)
    return source, Reshape((source,), node.shape)


def _derivative(segment: Segment, results: list[Node], seeds: list[Source], conjugates: bool) -> _Derivative:
    read = set(unknowns(results)[0])
    positions = {s: at for at, s in enumerate(segment.sources) if s in read or custom_op.is_extent(s)}
    fed = len(segment.inputs)
    inputs = [source for source, at in positions.items() if at < fed or isinstance(source.data, torch.Tensor)]
    derived = Segment(results, [*inputs, *seeds], frozen=segment.frozen)
    return _Derivative(derived, positions, seeds, conjugates)  # type: ignore[arg-type]


def _pullback(segment: Segment, wanted: tuple[int, ...], given: tuple[int, ...]) -> _Derivative:
    """The gradients of the sources at `wanted`, from those of the outputs at `given`."""

    def make() -> _Derivative:
        outputs = [segment.outputs[position] for position in given]
        seeds, cotangents = zip(*map(_seed, outputs))
        results = gradients(outputs, cotangents, [segment.sources[position] for position in wanted])
        # PyTorch wants the conjugate transpose, which differs from the transpose only where complex values multiply.
        conjugates = any(
            isinstance(node, Map) and node.op in ("multiply", "divide") and node.dtype.kind == "c"
            for node in walk(results)
        )
        return _derivative(segment, results, list(seeds), conjugates)

    return _cached(segment, ("pullback", wanted, given), make)


def _pushforward(segment: Segment, given: tuple[int, ...]) -> _Derivative:
    """The outputs' tangents, from those of the sources at `given`: the transpose of the pullback."""

    def make() -> _Derivative:
        inputs = [segment.sources[position] for position in given]
        cotangents = [_seed(output)[1] for output in segment.outputs]
        seeds, tangents = zip(*map(_seed, inputs))
        results = gradients(gradients(segment.outputs, cotangents, inputs), tangents, cotangents)
        return _derivative(segment, results, list(seeds), conjugates=False)

    return _cached(segment, ("pushforward", given), make)


def _differentiable_outputs(segment: Segment, wanted: tuple[int, ...]) -> tuple[int, ...]:
    def make() -> tuple[int, ...]:
        active: set[Node] = {segment.sources[position] for position in wanted}
        active.update(node for node in walk(segment.outputs) if not active.isdisjoint(node.operands))
        return tuple(at for at, node in enumerate(segment.outputs) if node in active and is_inexact(node.dtype))

    return _cached(segment, ("outputs", wanted), make)


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(segment: Segment, *arrays: Any) -> tuple[Any, ...]:
        tensors = [array for array in arrays if isinstance(array, torch.Tensor)]
        if any(tensor.is_meta or has_no_data(tensor) for tensor in tensors):
            return tuple(custom_op.record(segment, arrays))
        return tuple(custom_op.execute(segment, arrays))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        segment, *arrays = inputs
        ctx.set_materialize_grads(False)
        tensors = {at: array for at, array in enumerate(arrays) if isinstance(array, torch.Tensor)}
        ctx.segment, ctx.tensor_positions = segment, list(tensors)
        ctx.others = {at: array for at, array in enumerate(arrays) if at not in tensors}
        ctx.save_for_forward(*tensors.values())
        ctx.wanted = tuple(at for at, needed in enumerate(ctx.needs_input_grad[1:]) if needed)
        inexact = tuple(at for at, tensor in tensors.items() if tensor.is_floating_point() or tensor.is_complex())
        smooth = _differentiable_outputs(segment, inexact)
        ctx.mark_non_differentiable(*[result for at, result in enumerate(output) if at not in smooth])
        read = _pullback(segment, ctx.wanted, smooth).positions.values() if ctx.wanted and smooth else []
        ctx.saved_positions = [at for at in read if at in tensors]
        ctx.save_for_backward(*[tensors[at] for at in ctx.saved_positions])
        # Autograd cannot notice a later write to another library's array, such as a table of starts.
        changing = len(segment.inputs) if segment.frozen else len(arrays)
        for at in read:
            library = library_of(arrays[at])
            if at not in tensors and at < changing and library is not None:
                ctx.others[at] = library.snapshot(arrays[at])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        smooth = _differentiable_outputs(ctx.segment, ctx.wanted)
        given = tuple(at for at in smooth if cotangents[at] is not None)
        found = {}
        if given:
            arrays = ctx.others | dict(zip(ctx.saved_positions, ctx.saved_tensors))
            results = _pullback(ctx.segment, ctx.wanted, given)(arrays, [cotangents[at] for at in given])
            found = dict(zip(ctx.wanted, results))
        return None, *[found.get(at) for at in range(len(ctx.segment.sources))]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        given = tuple(at for at, tangent in enumerate(tangents) if tangent is not None)
        arrays = ctx.others | dict(zip(ctx.tensor_positions, ctx.saved_tensors))
        results = _pushforward(ctx.segment, given)(arrays, [tangents[at] for at in given])
        inexact = tuple(at for at in ctx.tensor_positions if is_inexact(ctx.segment.sources[at].dtype))
        smooth = _differentiable_outputs(ctx.segment, inexact)
        return tuple(result if at in smooth else None for at, result in enumerate(results))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], segment: Segment, *arrays: Any) -> tuple[Any, Any]:
        """One run for each sample."""

        def sample(index: int, array: Any, axis: Any) -> Any:
            return array if not isinstance(axis, int) else array.select(axis, index)

        samples = [map(functools.partial(sample, index), arrays, in_dims[1:]) for index in range(info.batch_size)]
        results = zip(*[apply(segment, list(inputs)) for inputs in samples])
        return tuple(map(torch.stack, results)), (0,) * len(segment.outputs)
