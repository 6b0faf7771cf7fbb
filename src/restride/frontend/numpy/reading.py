"""Tracing a function as NumPy code, on NumPy's own arrays or on those of another library."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from restride import targets
from restride._support.dtypes import Array
from restride._support.trees import map_leaves
from restride.arrays import is_array, library_of
from restride.frontend.following import watched_by
from restride.frontend.memory import Memory, Recipe, recipe
from restride.frontend.numbers import Number, may_see_through
from restride.frontend.numpy import breaks, images, results
from restride.frontend.numpy.attributes import Flat
from restride.frontend.numpy.patching import Patches
from restride.frontend.numpy.tables import Indexable, unwrapped
from restride.frontend.numpy.values import tensors_in
from restride.frontend.reading import Options, Tracer
from restride.frontend.recording import Recorder
from restride.frontend.tensor import Tensor, borrowed, promotion_of
from restride.frontend.tracing import Tracing, passing_for_arrays, tracing
from restride.frontend.watching.bytecode import Line
from restride.frontend.watching.purity import package_of
from restride.frontend.watching.reach import HiddenStateError
from restride.frontend.watching.scope import Scope
from restride.frontend.watching.state import Elements
from restride.graph import movement, unknowns
from restride.runtime.program import Break

_PLAIN_CLASSES = (np.ndarray, np.memmap)


class NumpyTracer(Tracer):
    """Without `has_data`, the arguments are tensors already, and there is nothing to run at a break."""

    reads_numpy = True

    def __init__(self, recorder: Recorder, options: Options, *, can_run_plain: bool, has_data: bool = True) -> None:
        super().__init__(recorder, options)
        self.can_run_plain, self.has_data = can_run_plain, has_data
        self.has_swapped_bytes = any(type(a) is np.ndarray and not a.dtype.isnative for a in recorder.arrays)
        self.differentiates = False
        """Whether the running code is there for its gradient, which a break would lose."""
        self.allows_breaks = recorder.variation is None
        self.written: dict[int, Memory] = {}
        """The arguments that the function writes into, by register."""
        self._given: dict[int, Tensor] = {}
        self._patches, self._tracing = Patches(recorder.is_symbolic), Tracing(None)

    def stand_in(self, register: int, array: Any) -> Any:
        if isinstance(array, np.ndarray) and type(array) not in _PLAIN_CLASSES:
            raise self.watcher.give_up(f"a {type(array).__name__}", "has rules of its own; pass a plain array")
        if isinstance(self.recorder.arrays[register], np.ndarray):
            tensor = borrowed(breaks.from_register(self, register))
        else:
            tensor = borrowed(Tensor(self.recorder.source(register), promotion_of(array)))
        self._given[id(tensor)] = tensor
        return images.ImageStandIn(array, tensor, self.watcher.give_up) if images.is_image(array) else tensor

    @contextmanager
    def active(self) -> Iterator[None]:
        tokens = passing_for_arrays.set(True), tracing.set(self._tracing if self.has_data else tracing.get())
        errors = np.geterr()
        try:
            with self._patches.applied(), nullcontext() if self.can_run_plain else targets.gradients_recorded():
                yield
            if np.geterr() != errors:
                self.watcher.note_hidden_state("numpy.seterr", "lasts beyond the call; use numpy.errstate")
        finally:
            if self.watcher.failure is not None:
                np.seterr(**errors)
            passing_for_arrays.reset(tokens[0])
            tracing.reset(tokens[1])

    def is_watched(self, module: str) -> bool:
        return module.startswith("numpy.polynomial")  # it calls `numpy.array` on its arguments, with no dispatch

    def before_line(self, scope: Scope, line: Line) -> None:
        if self.recorder.is_symbolic:
            if may_see_through(scope, line, replaces_type=True):
                raise self.watcher.give_up("the line", "needs the numbers themselves")
            self.builtins.before_line(scope, line)
        self._patches.before_line(scope, line)

    def length_of(self, value: Any) -> Any:
        return value.shape[0] if type(value) is Tensor and value.ndim else len(value)

    def on_error(self, error: BaseException) -> None:
        if self.can_run_plain and isinstance(error, TypeError | AttributeError):
            name = getattr(error, "name", None) if isinstance(error, AttributeError) else None
            ours = any(word in str(error) for word in ("Tensor", "Scalar", "ImageStandIn", "Number"))
            if ours and (name is None or hasattr(np.ndarray, name)):
                raise self.watcher.give_up(type(error).__name__, f"was raised while tracing: {error}")

    def adopt(self, value: object) -> bool:
        if isinstance(value, Tensor):  # it reads its arrays as they are when it runs
            self.recorder.frozen = False
            return True
        if type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device"):
            return True
        packages = {package_of(base.__module__) for base in type(value).__mro__}
        library = None if packages.isdisjoint(("torch", "jax", "jaxlib", "dask")) else library_of(value)
        if library is None:
            return False
        if library.is_transient(value):
            raise HiddenStateError("a tensor", "belongs to one run of its framework; pass it as an argument")
        if library.name == "torch" and not value.requires_grad:  # type: ignore[attr-defined]
            self.watcher.state.probe(lambda: (value.data_ptr(), value.is_inference() or value._version))  # type: ignore[attr-defined]
        elif library.name == "dask":
            self.watcher.state.probe(lambda: value.name)  # type: ignore[attr-defined]
        return True

    def is_array(self, value: object) -> bool:
        return isinstance(value, Tensor | images.ImageStandIn) or is_array(value)

    def is_stand_in(self, value: object) -> bool:
        return issubclass(type(value), Tensor | Indexable | images.ImageStandIn | Number)

    def owns(self, tensor: Tensor) -> bool:
        """Whether a tensor depends on this call's arguments."""
        return any(self.recorder.register_of(source) is not None for source in unknowns([tensor._node])[0])

    def checked_operands(self, operands: Any, function: Any) -> Any:
        """The arguments of a call of NumPy, with no stand-ins but tensors."""

        def checked(leaf: Any) -> Any:
            kind = type(leaf)
            if kind is images.ImageStandIn:
                return leaf._pixels
            leaf = leaf.flattened() if kind is Flat else unwrapped(leaf)
            is_plain = type(leaf) in _PLAIN_CLASSES or self.is_stand_in(leaf)
            if self.can_run_plain and not is_plain and _has_own_rules(leaf):
                reason = (
                    f"is given a {kind.__name__}, which has rules of its own; convert it with numpy.asarray outside"
                )
                raise self.watcher.give_up(breaks.name_of(function), reason)
            return leaf

        return map_leaves(checked, operands)

    def note_write(self, memory: Memory) -> None:
        if memory.register is not None:
            self.written[memory.register] = memory

    def has_flag(self, memory: Memory, name: str) -> bool:
        """`writeable` or `aligned`. They are in no signature, so each call asks its own argument."""
        if not memory.borrowed or memory.register is None:
            return True
        self.recorder.call(lambda array: ((), _has_flag(array, name)), [memory.register])
        return _has_flag(self.recorder.arrays[memory.register], name)

    def materialise(self, tensors: Sequence[Tensor], operation: str) -> tuple[list[int], list[Recipe]]:
        """For each tensor a register, and the view of it that has the tensor's values and, if possible, its strides."""
        nodes, views = [], []
        for tensor in tensors:
            view, memory = tensor._view, tensor._view.memory
            if memory.register is not None and memory.node is memory.original and view.layout and not memory.stale:
                nodes.append(memory.node)
                views.append(recipe(view.steps()))
            else:
                axes = view.layout.axis_order() if view.layout else list(range(tensor.ndim))
                nodes.append(movement.transpose(tensor._node, axes))
                views.append(((np.ndarray.transpose, tuple(np.argsort(axes).tolist())),) * (axes != sorted(axes)))
        registers = self.recorder.compute(nodes)
        if not all(isinstance(self.recorder.arrays[register], np.ndarray) for register in registers):
            raise self.watcher.give_up(operation, "is not fused, and NumPy cannot run it on another library's array")
        return registers, views

    def finish(self, arrays: Sequence[Any]) -> list[int]:
        if self.written:
            outside = [elements.array for elements in self.watcher.state.arrays]
            cause = self.watcher.cause(
                "a write into an argument", "is to memory that is read-only or shared; pass a copy"
            )
            self.admits = functools.partial(_unshared, list(self.written), outside, cause)
        changed = self.watcher.state.changed()
        given = [array for array in self.recorder.arrays[: self.recorder.arguments] if isinstance(array, np.ndarray)]
        for array in [place.array for place in changed if isinstance(place, Elements)]:
            if array.dtype.hasobject:
                raise self.watcher.give_up("the function", "stores objects in an array; keep them in a list")
            if any(np.may_share_memory(array, argument) for argument in given):
                raise self.watcher.give_up("the function", "changes an array that an argument views; pass a copy")
        if any(type(array) is images.ImageStandIn for array in arrays):
            raise self.watcher.give_up("an image", "is returned; return numpy.asarray of it")
        stored = tensors_in([place.read() for place in changed if not isinstance(place, Elements)])
        stored = [tensor for tensor in stored if id(tensor) not in self._given and tensor not in self.watcher.reach]
        with watched_by(self):
            return results.record(self, [*map(unwrapped, arrays)], stored)


def _has_flag(array: object, name: str) -> bool:
    return not isinstance(array, np.ndarray) or getattr(array.flags, name)


def _has_own_rules(value: object) -> bool:
    overrides = hasattr(type(value), "__array_ufunc__") or hasattr(type(value), "__array_function__")
    return overrides and not isinstance(value, type) and getattr(library_of(value), "name", None) != "dask"


def _unshared(written: list[int], outside: list[Array], cause: Break, arrays: Sequence[Any]) -> Break | None:
    """A write shows in other arrays that share the memory, and the trace knew of none."""
    for register in written:
        target = arrays[register]
        others = [array for array in (*arrays, *outside) if isinstance(array, np.ndarray)]
        shared = sum(np.may_share_memory(target, other) and _may_overlap(target, other) for other in others)
        if shared > 1 or not target.flags.writeable or not target.dtype.isnative or 0 in _moving_strides(target):
            return cause
    return None


def _may_overlap(a: Array, b: Array) -> bool:
    try:
        return a is b or np.shares_memory(a, b, max_work=1000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _moving_strides(array: Array) -> list[int]:
    return [stride for extent, stride in zip(array.shape, array.strides) if extent > 1 and array.size]
