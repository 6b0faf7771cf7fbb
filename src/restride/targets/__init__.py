"""Runs a segment for frameworks that want a graph or a gradient instead of a buffer.

A library whose adapter says `takes_part` has a module of its name here, with `run(segment, arrays, outs)`.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from restride._support.dtypes import Array
from restride.arrays import adapter, adopted, library_of
from restride.graph import Extent
from restride.runtime import Segment

Function = TypeVar("Function", bound=Callable[..., Any])
Runner = Callable[[Segment, Sequence[Any], Sequence[Any] | None], list[Any]]

inside_torch_call = ContextVar("restride.inside_torch_call", default=False)
"""Set once `dynamo.call` has taken a call, so that the operations within it do not go there again."""


class ForeignExtents(Protocol):
    """A framework's symbolic integers. The user's code sees those, so that the framework learns of each branch."""

    def inward(self, value: Any) -> Any:
        """The `Dim` for a symbolic integer, and any other value as it is."""

    def outward(self, extent: Extent) -> Any:
        """The symbolic integer for an extent."""


def run(segment: Segment, arrays: Sequence[Any], outs: Sequence[Any] | None = None) -> list[Any]:
    """`segment.run`, unless one of the arrays belongs to a framework that must take part."""
    tensors = False
    for array in arrays:
        library = None if type(array) is np.ndarray else library_of(array)
        if library is None:
            continue
        if library.name == "torch":  # its target decides for all tensors at once, and is quicker for plain ones too
            tensors = True
        elif library.takes_part(array):
            return _runner(library.name)(segment, arrays, outs)
    return _runner("torch")(segment, arrays, outs) if tensors else segment.run(arrays, outs)


def host_views(arrays: Sequence[Any]) -> list[Array] | None:
    """Buffers that a CPU kernel can read as they stand, unless a framework must take part in the call."""
    views = []
    for array in arrays:
        if type(array) is np.ndarray and array.dtype.isnative and not array.dtype.hasobject:
            views.append(array)
            continue
        library = adapter(array)
        view = None if library.takes_part(array) else library.view(array)
        if type(view) is not np.ndarray:
            return None
        views.append(view)
    return views


def run_on_host(
    kernel: Callable[[Any, list[Array]], list[Array] | None], argument: Any, arrays: Sequence[Any]
) -> list[Any] | None:
    """What a kernel makes of the `host_views`, as arrays of the same library. None if it gives none."""
    views = host_views(arrays)
    results = None if views is None else kernel(argument, views)
    return results and adopted(results, arrays)


@functools.cache
def _runner(library: str) -> Runner:
    return importlib.import_module(f"restride.targets.{library}").run


@contextmanager
def gradients_recorded() -> Iterator[None]:
    """For a trace that will be used again. Under `no_grad`, what it derives from a parameter would look constant."""
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    with torch.inference_mode(False), torch.enable_grad():
        yield


def dynamo_is_tracing() -> bool:
    """Whether a call must go to `dynamo.call`, as under `torch.compile`, or on fake tensors. Needs PyTorch imported."""
    torch = sys.modules["torch"]
    if torch.compiler.is_dynamo_compiling():
        return True
    if not torch._C._len_torch_dispatch_stack():
        return False
    may_be_symbolic = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return may_be_symbolic and not inside_torch_call.get()


def hidden_from_dynamo(function: Function) -> Function:
    """Keep `torch.compile` out of `function`, whose NumPy calls it would otherwise rewrite as PyTorch's."""

    @functools.wraps(function)
    def hidden(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        from restride.targets.torch.dynamo import eagerly

        return eagerly(function, args, kwargs)

    return cast(Function, hidden)
