"""Segments on PyTorch tensors: on their buffers, as one node of autograd, or as plain operators in a traced graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from restride._support.cache import value_key
from restride._support.errors import ShapeError
from restride.arrays import describe
from restride.arrays.torch import BUFFER, HOST, LIBRARY, VIRTUAL, check_writable, is_in_graph, kind_of
from restride.graph import dims
from restride.runtime import Segment, placement
from restride.targets.torch import autograd
from restride.targets.torch.derivatives import cached
from restride.targets.torch.execution import execute_on_host
from restride.targets.torch.extents import DataDependentError


def run(segment: Segment, arrays: Sequence[Any], outs: Sequence[Any] | None) -> list[Any]:
    """An entry of `outs` may be None, for a new result."""
    kind, needs_gradient = HOST, False
    for array in arrays:
        if isinstance(array, torch.Tensor):
            kind, needs_gradient = max(kind, kind_of(array)), needs_gradient or array.requires_grad
        elif type(array) is not np.ndarray:
            kind = max(kind, BUFFER)
    ordinary = kind <= BUFFER and autograd.is_plain_eager()
    if not (ordinary and needs_gradient and torch.is_grad_enabled()):
        if ordinary and kind is HOST and outs is None:
            return execute_on_host(segment, arrays)
        if ordinary or not any(LIBRARY.takes_part(array) for array in arrays if isinstance(array, torch.Tensor)):
            return segment.run(arrays, outs)
    if cached(segment, "has unknowns", lambda: _has_unknowns(segment)):
        segment = _bound(segment, arrays)
    if outs is not None:
        _check_outs(segment, outs)
    results = autograd.apply_eagerly(segment, arrays) if ordinary else autograd.apply(segment, arrays)
    return results if outs is None else [new if out is None else out.copy_(new) for out, new in zip(outs, results)]


def _has_unknowns(segment: Segment) -> bool:
    return bool(segment.deciding) or not all(dims.is_known(*source.shape) for source in segment.sources)


def _bound(segment: Segment, arrays: Sequence[Any]) -> Segment:
    """The segment with every extent known, so that a gradient needs no input for its shape alone."""
    known = list(arrays)
    for position in segment.deciding:
        known[position] = _constant_values(arrays[position])

    def make() -> Segment:
        outputs, sources = segment.bind(known)
        bound = Segment(outputs, sources[: len(segment.inputs)], frozen=segment.frozen, repeatable=segment.repeatable)
        bound.sources, bound.held = sources, segment.held
        return bound

    described = [describe(array) for array in arrays]
    if any(isinstance(extent, torch.SymInt) for shape, _ in described for extent in shape):
        return segment
    values = [value_key(known[position].tolist()) for position in segment.deciding]
    return cached(segment, ("bound", *described, *values), make)


def _constant_values(array: Any) -> Any:
    """An array whose values decide a shape, and so must be the same whenever a traced graph runs."""
    if not isinstance(array, torch.Tensor):
        return array
    if kind_of(array) is VIRTUAL and getattr(array, "constant", None) is not None:  # a literal, among fake tensors
        return LIBRARY.view(array.constant)
    if kind_of(array) is VIRTUAL or is_in_graph(array):
        raise DataDependentError
    return array if kind_of(array) <= BUFFER else np.array(array.tolist(), describe(array)[1])


def _check_outs(segment: Segment, outs: Sequence[Any]) -> None:
    placement.check_count(outs, len(segment.outputs))
    given = [(out, output) for out, output in zip(outs, segment.outputs) if out is not None]
    for out, output in given:
        if not isinstance(out, torch.Tensor):
            raise TypeError(f"out= is a {type(out).__name__}, which would drop the gradient: detach the input first")
        check_writable(out)
        shape, dtype = describe(out)
        if shape != output.shape:
            raise ShapeError(f"out= has shape {shape}, and the result has shape {output.shape}")
        if dtype != output.dtype:
            raise TypeError(f"out= has dtype {dtype}, and the result has dtype {output.dtype}")
    placement.check_apart([LIBRARY.view(out) for out, _ in given if kind_of(out) <= BUFFER])
