"""The last steps of a NumPy program: its results, and its writes into arguments."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from restride._support.dtypes import Array
from restride.frontend.memory import Recipe, on_array, read_only, recipe
from restride.frontend.numpy.values import as_tensor
from restride.frontend.tensor import Tensor
from restride.graph import Node, movement

if TYPE_CHECKING:
    from restride.frontend.numpy.reading import NumpyTracer


def record(tracer: NumpyTracer, arrays: Sequence[Any], stored: Sequence[Tensor]) -> list[int]:
    """The register of each result. One segment computes them all, and makes the writes.

    The last ones are `stored` in the function's state, where a later call may write through one and read another.
    """
    for array in arrays:
        if isinstance(array, np.ndarray) and type(array) is not np.ndarray and not isinstance(array, np.memmap):
            raise tracer.watcher.give_up(f"a {type(array).__name__}", "is returned; make it outside, of a plain array")
    tensors = [as_tensor(array) for array in arrays]
    viewing = len(arrays) if tracer.options.views else min(len(stored), len(arrays))
    new = len(arrays) - viewing * tracer.can_run_plain
    plans = [*_as_new_arrays(tracer, tensors[:new]), *_as_views(tracer, arrays[new:], tensors[new:])]
    pending = list({id(source): source for source, _ in plans if type(source) is list}.values())
    nodes = [node for (node,) in pending] + [memory.node for memory in tracer.written.values()]
    made = tracer.recorder.fuse(nodes, [*[None] * len(pending), *tracer.written]) if nodes else []
    computed = dict(zip(map(id, pending), made))
    registers = []
    for tensor, (source, view) in zip(tensors, plans):
        register = source if isinstance(source, int) else computed[id(source)]
        if tensor._is_scalar and tracer.can_run_plain:
            view = (*view, (np.ndarray.__getitem__, ()))
        registers += tracer.recorder.call_later(functools.partial(_viewed, view), [register], 1) if view else [register]
    return registers


_Plan = tuple[int | list[Node], Recipe]
"""A register, or a list with the one node to compute, and the view of that which is the result."""


def _as_new_arrays(tracer: NumpyTracer, tensors: Sequence[Tensor]) -> list[_Plan]:
    plans: list[_Plan] = []
    for tensor in tensors:
        node, memory = tensor._node, tensor._view.memory
        register = tracer.recorder.register_of(node)
        array = None if register is None else tracer.recorder.arrays[register]
        is_new = register is not None and register >= tracer.recorder.arguments and not memory.twins
        fits = is_new and type(array) is np.ndarray and array.flags.c_contiguous and array.flags.writeable
        plans.append((register, ()) if fits and (register, ()) not in plans else ([node], ()))  # type: ignore[arg-type]
    return plans


def _as_views(tracer: NumpyTracer, arrays: Sequence[Any], tensors: Sequence[Tensor]) -> list[_Plan]:
    """Each result as the same view of the whole array that it views in NumPy."""
    plans: list[_Plan] = []
    owners: dict[int, list[Node]] = {}
    for array, tensor in zip(arrays, tensors):
        view, memory = tensor._view, tensor._view.memory
        is_outside = isinstance(array, np.ndarray) and (array.base is not None or array in tracer.watcher.reach)
        if memory.twins or memory.layout is None or view.layout is None or is_outside:
            raise tracer.watcher.give_up("a result", "has strides that cannot be told; return a copy of it")
        steps = recipe(view.steps()) + ((read_only,),) * (not view.writable)
        if memory.register is not None and (memory.borrowed or memory.node is memory.original):
            plans.append((memory.register, steps))
            continue
        axes = memory.layout.axis_order()
        node = memory.node if memory.backing is None else as_tensor(memory.backing)._node
        owner = owners.setdefault(id(memory), [movement.transpose(node, axes)])
        back = ((np.ndarray.transpose, tuple(np.argsort(axes).tolist())),) * (axes != sorted(axes))
        plans.append((owner, (*back, *steps)))
    return plans


def _viewed(view: Recipe, array: Array) -> tuple[list[Array], None]:
    return [on_array(view, array)], None
