"""A call of NumPy as an operation of the log. Its rule, run once on tensors, says whether it fuses and what it gives.

A *template* is a call's arguments as nested tuples, with a mark in the place of each array and each number.
"""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride import ops
from restride._support.cache import BoundedCache
from restride._support.dtypes import is_inexact, is_number
from restride._support.trees import leaves_of
from restride.frontend import layouts
from restride.frontend.log.inference import Formulas, strides_in_order
from restride.frontend.log.operations import Described, Form, Layout, Operation
from restride.frontend.memory import View
from restride.frontend.numpy import calls, masks
from restride.frontend.numpy.functions import Method, name_of
from restride.frontend.numpy.rules import RULES
from restride.frontend.tensor import Scalar, Tensor
from restride.frontend.tracing import numpy_can_run, standing_in, tracing
from restride.graph import Cast, Fold, Map, Node, Paste, Reduce, Scan, Source, movement, unknowns, walk
from restride.runtime.overlap import overlaps_itself
from restride.runtime.positions import Positions

_NEVER_WARN = frozenset({"where", "equal", "less", "less_equal", "maximum", "minimum", "negative", "absolute", "view"})
_WARN_ON_INTEGERS = frozenset({"floor_divide", "remainder", "fmod"})
RESHAPING = (np.reshape, np.ravel, Method("reshape"), Method("ravel"))


class Mark(enum.Enum):
    ARRAY = enum.auto()
    SCALAR = enum.auto()
    MAPPED = enum.auto()
    SWAPPED = enum.auto()
    """An array that was byte-swapped, and of which the operand is a native copy."""
    NUMBER = enum.auto()
    CONSTANT = enum.auto()
    """With a type and a value."""
    TABLE = enum.auto()
    """With the dtype, the shape and the bytes of a small array whose values the rule needs."""

    __hash__ = object.__hash__


class Kind(enum.Enum):
    """How a result is handed over."""

    ARRAY = enum.auto()
    VIEW = enum.auto()
    MAPPED = enum.auto()
    SCALAR = enum.auto()


class Refusal(NamedTuple):
    """Why a call is left to NumPy. With no `reason` that is no break. If it `may_raise`, NumPy may refuse it too."""

    reason: str | None
    may_raise: bool = False


def filled(template: Any, operands: Iterator[Any], numbers: Iterator[Any]) -> Any:
    if type(template) is Mark:
        return next(numbers if template is Mark.NUMBER else operands)
    kind, *parts = template
    if kind is Mark.CONSTANT:
        return float.fromhex(parts[1]) if parts[0] is float else parts[1]
    if kind is Mark.TABLE:
        return np.frombuffer(parts[2], parts[0]).reshape(parts[1])
    items = [filled(part, operands, numbers) for part in parts]
    return slice(*items) if kind is slice else kind(items)


def _marks(template: Any) -> list[Mark]:
    if type(template) is Mark:
        return [] if template is Mark.NUMBER else [template]
    return [] if type(template[0]) is Mark else [mark for part in template[1:] for mark in _marks(part)]


class Call(Form):
    """`function` with the arguments of `template`, of which the last have `names`. `is_ours` if it is restride's."""

    def __init__(self, function: Any, template: Any, names: tuple[str, ...], is_ours: bool) -> None:
        self.name, self.function, self.is_ours = name_of(function), function, is_ours
        self._template, self._names, self.marks = template, names, _marks(template)
        self.fills = self.works_in_place = type(function) is np.ufunc and function.nout == 1 and "out" not in names
        self.is_simple = not names and template == (tuple, *self.marks)
        self.formulas: Formulas[NumpyOperation] = Formulas()
        self.refusal: Refusal | None = None
        """One that holds for all sizes."""

    def arguments(self, operands: Sequence[Any], numbers: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        if self.is_simple:
            return operands, {}
        values = filled(self._template, iter(operands), iter(numbers))
        count = len(values) - len(self._names)
        return values[:count], dict(zip(self._names, values[count:]))

    def on_tensors(self, operands: Sequence[Tensor], numbers: Sequence[Any]) -> Any:
        args, kwargs = self.arguments(operands, numbers)
        tokens: list[Any] = [numpy_can_run.set(True), standing_in.set(None), tracing.set(None)]
        try:
            return self.function(*args, **kwargs) if self.is_ours else calls.apply(self.function, tuple(args), kwargs)
        finally:
            for token in tokens:
                token.var.reset(token)

    def tensors(self, nodes: Sequence[Node], found: Sequence[layouts.Layout | None]) -> list[Tensor]:
        kinds = [Scalar if mark is Mark.SCALAR else Tensor for mark in self.marks]
        return [kind(View.owning(node, layout)) for kind, node, layout in zip(kinds, nodes, found)]

    def nodes(self, operands: Sequence[Node], numbers: Sequence[Any]) -> list[Node]:
        tensors = self.tensors(operands, [*map(layouts.dense, operands)])
        result = self.on_tensors(tensors, numbers)
        return [tensor._node for tensor in (leaves_of(result) if self.target is None else [tensors[self.target]])]

    def call(self, operands: Sequence[Any], numbers: Sequence[Any], into: Any) -> tuple[Any, Sequence[Any]]:
        if Mark.SCALAR in self.marks:
            operands = [each[()] if mark is Mark.SCALAR else each for each, mark in zip(operands, self.marks)]
        args, kwargs = self.arguments(operands, numbers)
        if into is not None:
            kwargs["out"] = into
        return functools.partial(self.function, **kwargs) if kwargs else self.function, args


class _Select(Form):
    """`x[mask]`. In a graph it is all of `x`, since it can only be assigned through the same mask again."""

    name, selects = "getitem", True

    def nodes(self, operands: Sequence[Node], numbers: Sequence[Any]) -> list[Node]:
        return [operands[0]]

    def call(self, operands: Sequence[Any], numbers: Sequence[Any], into: Any) -> tuple[Any, Sequence[Any]]:
        return operator.getitem, operands


class _Put(Form):
    """`x[mask] = selection`."""

    name, target = "setitem", 0

    def nodes(self, operands: Sequence[Node], numbers: Sequence[Any]) -> list[Node]:
        x, mask, value = operands
        mask = movement.reshape(mask, (*mask.shape, *[1] * (x.ndim - mask.ndim)))
        return [ops.where(mask, ops.assign(x, ..., value), x)]

    def call(self, operands: Sequence[Any], numbers: Sequence[Any], into: Any) -> tuple[Any, Sequence[Any]]:
        return operator.setitem, operands


SELECT, PUT = _Select(), _Put()


class Delivery(NamedTuple):
    """What the call returns: one result, a `container` of them, or after a write its target or None."""

    kinds: Sequence[Kind] = ()
    container: type | None = None
    returns_target: bool = False
    may_warn: bool = False
    has_positions: bool = False


class NumpyOperation(Operation):
    def __init__(
        self,
        form: Form,
        numbers: Sequence[Any],
        operands: Sequence[Layout],
        results: Sequence[Layout],
        delivery: Delivery,
    ) -> None:
        super().__init__(form, numbers, operands, results)
        self.delivery = delivery


_forms: BoundedCache[Call] = BoundedCache(2048)
known: BoundedCache[NumpyOperation | Refusal] = BoundedCache(8192)
"""By function, template, names, numbers and layouts."""


def operation_of(key: tuple[Any, ...], numbers: Sequence[Any], operands: Sequence[Layout], is_ours: bool) -> Any:
    """The operation or the refusal for a key that is not known yet."""
    function, template, names = key[:3]
    name = function, template, names, *map(type, numbers), *[(len(shape), dtype) for shape, _, dtype in operands]
    form = _forms.get(name) or _forms.add(name, Call(function, template, names, is_ours))
    if form.refusal:
        return form.refusal
    if found := form.formulas.find(numbers, operands):
        return known.add(key, NumpyOperation(form, numbers, operands, found[1], found[0].delivery))
    try:
        operation = _inferred(form, numbers, operands)
    except calls.NotFusedError as error:
        if function not in RULES and not numbers:
            form.refusal = Refusal(error.reason)
        return known.add(key, Refusal(error.reason))
    except Exception as error:  # NumPy is the judge of what the rule did not take
        return known.add(key, Refusal(f"is not fused with these arguments: {error}", may_raise=True))
    if isinstance(operation, NumpyOperation) and not operation.delivery.has_positions:
        form.formulas.add(operation, functools.partial(_shapes, form))
    return known.add(key, operation)


def _tensors(form: Call, operands: Sequence[Layout]) -> tuple[list[Source], list[Tensor]]:
    sources = [Source((), shape, dtype) for shape, _, dtype in operands]
    return sources, form.tensors(sources, [layouts.Layout(*each[:2], each[2].itemsize) for each in operands])


def _shapes(form: Call, numbers: Sequence[Any], operands: Sequence[Layout]) -> list[Any]:
    tensors = _tensors(form, operands)[1]
    result = form.on_tensors(tensors, numbers)
    if form.target is None and _are_views(leaves_of(result), tensors):
        raise TypeError("for these sizes it gives a view")
    if form.target is not None and overlaps_itself(Described(*operands[form.target])):
        raise TypeError("the cells that it writes overlap")
    return [tensor._node.shape for tensor in leaves_of(result) if form.target is None]


def _are_views(results: Sequence[Tensor], operands: Sequence[Tensor]) -> bool:
    memories = [tensor._view.memory for tensor in (*operands, *results)]
    return len(set(map(id, memories))) < len(memories) or any(memory.twins for memory in memories[: len(operands)])


def _inferred(form: Call, numbers: Sequence[Any], operands: Sequence[Layout]) -> NumpyOperation | Refusal:
    if _follows_memory(form, numbers, operands):
        return Refusal(None)
    sources, tensors = _tensors(form, operands)
    result = form.on_tensors(tensors, numbers)
    targets = [
        at for at, (source, tensor) in enumerate(zip(sources, tensors)) if tensor._view.memory.node is not source
    ]
    results = [] if targets else leaves_of(result)
    if (
        not all(isinstance(each, Tensor) for each in results)
        or len(targets) > 1
        or (not targets and form.target is not None)
    ):
        return Refusal(None)
    if any(map(masks.is_pending, results)):
        return Refusal("has a shape that depends on the values; choose with numpy.where")
    nodes = [tensor._node for tensor in results or [tensors[at] for at in targets]]
    if unknowns(nodes)[2]:
        return Refusal("has a shape that depends on the values")
    if _are_views(results, tensors) or any(0 in node.shape for node in nodes) or not nodes:
        return Refusal(None)
    order = walk(nodes)
    is_mixed = len({node.dtype for node in order if node.dtype.kind not in "biu"}) > 1
    if (is_mixed or Cast in map(type, order)) and not all(is_number(node.dtype) for node in order):
        return Refusal("converts what is not a number, which may fail for some values")
    delivery = Delivery(may_warn=not form.is_ours and any(map(_may_warn, order)), has_positions=bool(Positions(nodes)))
    if targets:
        if form.marks[targets[0]] is Mark.SWAPPED:  # the write would go into the copy
            return Refusal(None)
        if overlaps_itself(Described(*operands[targets[0]])):
            return Refusal("writes into an array whose elements share memory")
        form.target, form.fills = targets[0], False
        return NumpyOperation(form, numbers, operands, (), delivery._replace(returns_target=result is not None))
    found = _laid_out(form, numbers, operands, results)
    if found is None:
        return Refusal(None)
    kinds, container = found[1], None if isinstance(result, Tensor) else type(result)
    if container not in (None, tuple, list) or (container and len(result) != len(results)):
        return Refusal(None)
    delivery = delivery._replace(kinds=kinds, container=container, may_warn=delivery.may_warn or Kind.SCALAR in kinds)
    return NumpyOperation(form, numbers, operands, found[0], delivery)


def _follows_memory(form: Call, numbers: Sequence[Any], operands: Sequence[Layout]) -> bool:
    """Whether strides decide the order of its values. A line's nodes are made without them."""
    if form.function not in (*RESHAPING, Method("flatten")) or all(map(_is_in_c_order, operands)):
        return False
    args, kwargs = form.arguments(operands, numbers)
    return any(type(value) is str and value.upper() in ("K", "A") for value in (*args, *kwargs.values()))


def _may_warn(node: Node) -> bool:
    if isinstance(node, Map):
        return node.op not in _NEVER_WARN if is_inexact(node.x.dtype) else node.op in _WARN_ON_INTEGERS
    if isinstance(node, Cast):
        return (is_inexact(node.x.dtype) and not np.can_cast(node.x.dtype, node.dtype)) or node.dtype == np.float16
    if isinstance(node, Scan):
        return is_inexact(node.dtype) and node.op not in _NEVER_WARN
    return isinstance(node, Reduce | Fold | Paste) and is_inexact(node.dtype) and getattr(node, "op", "add") == "add"


def _laid_out(
    form: Call, numbers: Sequence[Any], operands: Sequence[Layout], results: Sequence[Tensor]
) -> tuple[list[Layout], list[Kind]] | None:
    """The layouts and kinds that NumPy gives. Where the rule cannot tell them, a call on zeros does."""
    told = [tensor._view.layout for tensor in results]
    is_odd = not {Mark.MAPPED, Mark.SWAPPED}.isdisjoint(form.marks) or form.function in (np.reshape, Method("reshape"))
    may_view = form.function not in RULES or form.function in (operator.getitem, np.tile, np.roll, np.array, np.isin)
    samples: Sequence[Any] = [None] * len(results)
    is_reordered = type(form.function) is not np.ufunc and not all(map(_is_in_c_order, operands))
    if not form.is_ours and (is_odd or may_view or is_reordered or None in told):
        samples = _sampled(form, numbers, operands, results, is_needed=is_odd or None in told) or samples
    found, kinds = [], []
    for tensor, layout, sample in zip(results, told, samples):
        shape, dtype = tensor._node.shape, tensor.dtype
        if (sample is None and layout is None) or not dtype.isnative or (sample is not None and sample.dtype != dtype):
            return None
        model = sample if layout is None or (is_reordered and sample is not None) else layout
        strides, extents = model.strides, model.shape
        axes = sorted(range(len(shape)), key=lambda axis: (-abs(strides[axis]), extents[axis] == 1))
        found.append((shape, strides_in_order(shape, axes, dtype.itemsize), dtype))  # type: ignore[arg-type]
        if tensor._is_scalar:
            kinds.append(Kind.SCALAR)
        elif isinstance(sample, np.ndarray) and not sample.flags.owndata:
            kinds.append(Kind.MAPPED if type(sample) is np.memmap else Kind.VIEW)
        else:
            kinds.append(Kind.MAPPED if type(sample) is np.memmap else Kind.ARRAY)
    is_whole = all(kind is not Kind.SCALAR or layout[2].kind in "biufc" for kind, layout in zip(kinds, found))
    return (found, kinds) if is_whole else None  # type: ignore[return-value]


def _is_in_c_order(layout: Layout) -> bool:
    steps = [abs(stride) for extent, stride in zip(*layout[:2]) if extent > 1]
    return len(steps) < 2 or (all(steps) and steps == sorted(steps, reverse=True))


def _sampled(
    form: Call, numbers: Sequence[Any], operands: Sequence[Layout], results: Sequence[Tensor], *, is_needed: bool
) -> list[Any] | None:
    """NumPy's own results for operands with two cells on each axis, or if need be for those of full size."""
    for largest in (2, None) if is_needed else (2,):
        zeros = [_zeros(layout, mark, largest) for layout, mark in zip(operands, form.marks)]
        function, arguments = form.call(zeros, numbers, None)
        try:
            with np.errstate(all="ignore"):
                samples = leaves_of(function(*arguments))
        except (IndexError, TypeError, ValueError):
            continue
        shapes = [[[extent > 1 for extent in np.shape(each)] for each in found] for found in (samples, results)]
        if shapes[0] == shapes[1]:
            return samples
    return None


def _zeros(layout: Layout, mark: Mark, largest: int | None) -> Any:
    shape, strides, dtype = layout
    shape = tuple([min(extent, largest or extent) for extent in shape])
    axes = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    stored = [shape[axis] if strides[axis] else min(shape[axis], 1) for axis in axes]
    whole = layouts.Layout(*layout[:2], dtype.itemsize)
    has_gaps = largest is not None and not whole.is_c_contiguous and not whole.is_f_contiguous
    array = np.zeros([*stored, 1 + has_gaps], dtype.newbyteorder() if mark is Mark.SWAPPED else dtype)
    array = array[..., 0].transpose(np.argsort(axes))
    array = array if array.shape == shape else np.broadcast_to(array, shape)
    return array.view(np.memmap) if mark is Mark.MAPPED else array
