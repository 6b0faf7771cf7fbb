"""The steps that one call of PyTorch comes to, made from the operators that a `Recorder` saw it run.

A recording serves every later call with the same function, layouts, modes and other arguments. Such a call cannot raise
an error that the recorded one did not, unless that depends on values, for which the rules make no line.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from restride._support.layout import dense_strides, is_dense
from restride._support.trees import leaves_of
from restride.arrays.torch import numpy_dtype, torch_dtype
from restride.frontend.log.operations import Layout
from restride.frontend.torch import ambient, forms
from restride.frontend.torch.forms import FLOAT_LAYOUT, Mark, Signature, TorchOperation
from restride.frontend.torch.functions import MAY_IGNORE_VALUES, Function
from restride.frontend.torch.operators import UnsupportedError
from restride.graph import Source, unknowns, walk

aten = torch.ops.aten

NOT_FUSED = "runs in PyTorch, between the fused parts"
HAS_UNKNOWN_SHAPE = "has a shape that depends on the values; choose with torch.where"
NEEDS_VALUES = "needs the values, which are not known yet; keep them in tensors, and choose with torch.where"

_PROMOTE_THEMSELVES = frozenset({"add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge"})
_LARGEST_LITERAL = 1 << 12
DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32}
    | {torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}
)


class Refusal(NamedTuple):
    """Why a call is left to PyTorch. With no `reason` that is no break."""

    reason: str | None


class Blank(NamedTuple):
    """A result, in PyTorch's terms."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_tracked: bool


class Step(NamedTuple):
    """`inputs` and `outputs` are places in a call's list of tensors, and `floats` in its list of floats.

    A view has no operation, and `view` has its function and other arguments. An output that is not used is None.
    """

    inputs: Sequence[int]
    outputs: Sequence[int | None]
    floats: Sequence[int] = ()
    operation: TorchOperation | None = None
    blanks: Sequence[Blank] = ()
    view: tuple[Any, tuple[Any, ...], dict[str, Any]] | None = None


class Recording(NamedTuple):
    """A call's tensors are its operands, and then `extras`, which has its literals and room for the steps' outputs."""

    steps: Sequence[Step]
    extras: Sequence[Any]
    results: Sequence[int]
    container: type | None
    device: torch.device
    fuses_well: bool = True
    is_tracked: bool = False


def layout_of(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Layout:
    size = dtype.itemsize
    return tuple(shape), tuple([stride * size for stride in strides]), numpy_dtype(dtype)


def layout_of_tensor(tensor: torch.Tensor) -> Layout:
    return layout_of(tensor.shape, tensor.stride(), tensor.dtype)


class Seen(NamedTuple):
    """An operator that has run. `tensors` are among its arguments, and had these layouts before it."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[torch.Tensor]
    layouts: list[Layout]
    follows: tuple[bool, ...]
    written: list[torch.Tensor]
    outputs: list[Any]


class Observed(NamedTuple):
    """A call that has run. It `has_written` if an operator wrote into an operand's storage."""

    function: Function
    operands: Sequence[torch.Tensor]
    floats: Sequence[float]
    seen: Sequence[Seen]
    literals: Sequence[torch.Tensor]
    has_written: bool
    result: Any


def recording_of(call: Observed) -> Recording:
    """Raises UnsupportedError, or what a rule raises."""
    results = [] if call.result is None else parts_of(call.result)
    if len(tensors_in(results)) != len(results) or not (results or call.has_written):
        raise UnsupportedError(NEEDS_VALUES)
    read = {id(tensor) for each in call.seen for tensor in each.tensors} | {*map(id, results)}
    if call.function.name not in MAY_IGNORE_VALUES and not read.issuperset(map(id, call.operands)):
        raise UnsupportedError(NEEDS_VALUES)
    if call.function.may_write and not any(each.written or not is_view(each.operator) for each in call.seen):
        raise UnsupportedError(NOT_FUSED)  # as `requires_grad_`, which changes a tensor with no operator
    seen, final = _needed(call.seen, results)
    places = {id(tensor): at for at, tensor in enumerate(call.operands)}
    extras: list[Any] = []

    def new_place(tensor: torch.Tensor, extra: Any = None) -> int:
        extras.append(extra)
        places[id(tensor)] = len(call.operands) + len(extras) - 1
        return places[id(tensor)]

    for literal in [each for each in call.literals if id(each) not in places]:
        shared = [tensor for each in seen for tensor in each.written] + final
        if literal.numel() > _LARGEST_LITERAL or any(share_storage(literal, tensor) for tensor in shared):
            raise UnsupportedError("")
        new_place(literal, literal)
    used = {id(tensor) for tensor in final} | {id(tensor) for each in seen for tensor in each.tensors}
    steps = []
    for each in seen:
        if not all(id(tensor) in places for tensor in each.tensors):
            raise UnsupportedError(NOT_FUSED)
        inputs = [places[id(tensor)] for tensor in each.tensors]
        kept = [] if each.written else [at for at, output in enumerate(each.outputs) if id(output) in used]
        outputs = [new_place(output) if at in kept else None for at, output in enumerate(each.outputs)]
        if is_view(each.operator):
            if not all(map(ambient.usual_keys, each.outputs)) or len(inputs) != 1:
                raise UnsupportedError(NOT_FUSED)
            if each.outputs[0].dtype != each.tensors[0].dtype:  # gradients pass through `view_as_complex`
                raise UnsupportedError(NOT_FUSED)
            steps.append(Step(inputs, outputs, view=(each.operator, each.args[1:], each.kwargs)))
        else:
            steps.append(_step(each, inputs, outputs, kept, call.floats))
    made = [tensor for each in seen for tensor in (*each.tensors, *each.outputs) if tensor is not None]
    devices = {tensor.device for tensor in (*made, *final)}
    lines = [step.operation for step in steps if step.operation is not None]
    is_tracked = any(operation.form.is_tracked for operation in lines)
    is_new_leaf = any(
        tensor.requires_grad and tensor.is_leaf
        for tensor in results
        if places.get(id(tensor), -1) not in range(len(call.operands))
    )
    if len(devices) != 1 or not all(id(tensor) in places for tensor in final) or (is_new_leaf and lines):
        raise UnsupportedError("")
    if len(lines) == 1 and is_tracked:
        lines[0].saves = _saved_by(
            results or call.operands[:1], next(each for each in seen if not is_view(each.operator)).tensors
        )
    container = None if isinstance(call.result, torch.Tensor) else type(call.result)
    fuses_well = all(operation.fuses_well for operation in lines)
    return Recording(
        steps, extras, [places[id(each)] for each in final], container, devices.pop(), fuses_well, is_tracked
    )


def _step(seen: Seen, inputs: list[int], outputs: list[int | None], kept: list[int], given: Sequence[float]) -> Step:
    made = seen.written or [seen.outputs[at] for at in kept]
    if not all(tensor.dtype in DTYPES and ambient.usual_keys(tensor) for tensor in made) or len(seen.written) > 1:
        raise UnsupportedError("has a result of a kind that is left to PyTorch")
    layouts = [*map(layout_of_tensor, made)]
    if any(0 in shape for shape, _, _ in (*seen.layouts, *layouts)) or seen.kwargs.get("pin_memory"):
        raise UnsupportedError("")
    target = next(at for at, each in enumerate(seen.tensors) if each is made[0]) if seen.written else None
    if "out" in seen.kwargs:
        target = len(seen.tensors) - 1
    if target is not None:
        _check_write(seen, target)
    elif not all(map(_owns_dense_storage, made)):
        raise UnsupportedError(NOT_FUSED)
    before = getattr(seen.operator, "shape_before", None)
    operator = getattr(seen.operator, "inner", seen.operator)
    numbers = [extent for shape, _, _ in layouts for extent in shape] + [*(before or ())]
    floats: list[int] = []
    template = _template_of((*seen.args, *seen.kwargs.values()), numbers, given, floats)
    results = tuple([(at, len(shape), dtype) for at, (shape, _, dtype) in zip(kept or [0], layouts)])
    follows = seen.follows if any(tensor.requires_grad for tensor in made) else (False,) * len(inputs)
    rank_before = None if before is None else len(before)
    signature = Signature(operator, template, (*seen.kwargs,), follows, results, target, made[0].is_cpu, rank_before)
    operands = [*seen.layouts, *[FLOAT_LAYOUT] * len(floats)]
    operation = TorchOperation(forms.form_of(signature, operands), numbers, operands, () if seen.written else layouts)
    _ = operation.graph  # the rule may refuse
    blanks = [Blank(tuple(x.shape), x.stride(), x.dtype, x.requires_grad) for x in made if not seen.written]
    return Step(inputs, [at for at in outputs if at is not None], floats, operation, blanks)


class _Reshaped(NamedTuple):
    """An operator whose result gets another shape, without becoming a view."""

    inner: Any
    shape_before: tuple[int, ...]


def _needed(seen: Sequence[Seen], results: Sequence[torch.Tensor]) -> tuple[list[Seen], list[torch.Tensor]]:
    """The operators that matter, and the results. A dispatch mode makes PyTorch detach some new tensors."""
    detached = {id(each.outputs[0]): each.tensors[0] for each in seen if each.operator is aten.detach.default}
    is_new = {id(x) for each in seen if not (each.written or is_view(each.operator)) for x in each.outputs}
    final = [
        detached[id(x)] if id(detached.get(id(x))) in is_new and not detached[id(x)].requires_grad else x
        for x in results
    ]
    wanted, kept = {*map(id, final)}, list[Seen]()
    for each in reversed(seen):
        if not (each.written or wanted.intersection(map(id, each.outputs))):
            continue
        last = kept[-1] if kept else None
        if last and last.operator is aten._unsafe_view.default and [*map(id, each.outputs)] == [id(last.tensors[0])]:
            (before,) = each.outputs
            if id(before) in is_new and not each.written and before.is_contiguous():
                each = each._replace(operator=_Reshaped(each.operator, tuple(before.shape)), outputs=kept.pop().outputs)
        kept.append(each)
        wanted.update(map(id, each.tensors))
    if any(each.operator is aten._unsafe_view.default and any(each.follows) for each in kept):
        raise UnsupportedError(NOT_FUSED)
    return kept[::-1], final


def _template_of(value: Any, numbers: list[Any], given: Sequence[float], floats: list[int]) -> Any:
    """Appends its integers to `numbers`, and to `floats` the position in `given` of each float that is there."""
    kind = type(value)
    if isinstance(value, torch.Tensor | Source):
        return Mark.TENSOR
    if kind is int:
        numbers.append(value)
        return Mark.NUMBER
    if kind is float and value in given:
        floats.append(given.index(value))
        return Mark.FLOAT
    if isinstance(value, list | tuple):
        return list if kind is list else tuple, *[_template_of(item, numbers, given, floats) for item in value]
    return Mark.CONSTANT, kind, value.hex() if kind is float else value


def own_recording(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], operands: Sequence[Any], follows: Sequence[bool]
) -> Recording | Refusal:
    """For one of restride's own operations, whose nodes say what it gives."""
    places = {id(tensor): at for at, tensor in enumerate(operands)}
    inputs = [places[id(tensor)] for tensor in tensors_in((args, kwargs))]
    if any(x.dtype not in DTYPES or not x.numel() or x.device != operands[0].device for x in operands):
        return Refusal(None)
    layouts, integers = [layout_of_tensor(operands[at]) for at in inputs], list[int]()
    template = _template_of((*args, *kwargs.values()), integers, (), [])
    sources = [Source((), shape, dtype) for shape, _, dtype in layouts]
    values = forms.filled(template, iter(sources), iter(()), iter(integers))
    try:
        container, nodes = forms.own_nodes(function, values[: len(args)], dict(zip(kwargs, values[len(args) :])))
        blanks = [
            Blank(shape, dense_strides(shape), torch_dtype(x.dtype), any(follows) and x.dtype.kind not in "biu")
            for x, shape in zip(nodes, list[Any](x.shape for x in nodes))
        ]
    except Exception:  # the operation itself is the judge
        return Refusal(None)
    if unknowns(nodes)[2] or any(node.dtype.kind == "c" or 0 in node.shape for node in walk(nodes)):
        return Refusal(None)
    results = tuple([(at, node.ndim, node.dtype) for at, node in enumerate(nodes)])
    tracked = tuple([follows[at] and any(blank.is_tracked for blank in blanks) for at in inputs])
    form = forms.form_of(Signature(function, template, (*kwargs,), tracked, results, None, operands[0].is_cpu), layouts)
    numbers = [*[extent for node in nodes for extent in node.shape], *integers]
    operation = TorchOperation(form, numbers, layouts, [layout_of(*blank[:3]) for blank in blanks])
    outputs = range(len(operands), len(operands) + len(nodes))
    container = container if container in (list, tuple) else None  # type: ignore[assignment]
    step = Step(inputs, outputs, (), operation, blanks)
    return Recording([step], [None] * len(nodes), outputs, container, operands[0].device, True, form.is_tracked)


def _check_write(seen: Seen, target: int) -> None:
    """An operator that writes computes in its operands' dtype, and then casts. Most rules compute in the result's."""
    written = seen.tensors[target]
    if layout_of_tensor(written) != seen.layouts[target] or torch._debug_has_internal_overlap(written) == 1:
        raise UnsupportedError("changes the shape of its result, or writes into cells that share memory")
    name = seen.operator.overloadpacket.__name__.removesuffix("_")
    if torch.Tag.pointwise in seen.operator.tags and name not in _PROMOTE_THEMSELVES:
        operands = [tensor for tensor in seen.tensors if tensor.ndim or "out" in seen.kwargs]
        if any(tensor.dtype not in (written.dtype, torch.bool) for tensor in operands):
            raise UnsupportedError("writes another dtype than it reads, which is left to PyTorch")


def _saved_by(results: Sequence[torch.Tensor], operands: Sequence[torch.Tensor]) -> frozenset[int]:
    node, saved = results[0].grad_fn, []
    for name in [name for name in dir(node) if name.startswith("_saved_")]:
        try:
            saved += tensors_in([getattr(node, name)])
        except RuntimeError:  # the operator itself has overwritten it
            continue
    return frozenset([at for at, operand in enumerate(operands) if any(share_storage(operand, x) for x in saved)])


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor)]


def parts_of(result: Any) -> list[Any]:
    return [*result] if isinstance(result, list | tuple) else [result]


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(ambient.usual_keys(a) and ambient.usual_keys(b)) and a.untyped_storage() is b.untyped_storage()


def _owns_dense_storage(tensor: torch.Tensor) -> bool:
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    shape, strides = (tuple([numbers[axis] for axis in order]) for numbers in (tensor.shape, tensor.stride()))
    return is_dense(shape, strides, 1) and not tensor.storage_offset()


def is_view(operator: Any) -> bool:
    return getattr(operator, "is_view", False) or operator is aten._unsafe_view.default
