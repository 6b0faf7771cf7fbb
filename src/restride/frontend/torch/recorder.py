"""Running one call under a dispatch mode, so that PyTorch itself says which operators it is, and what they give."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from restride.frontend.torch import ambient
from restride.frontend.torch.functions import Function, warns_of_copying
from restride.frontend.torch.operators import UnsupportedError, rule_of
from restride.frontend.torch.recording import (
    DTYPES,
    HAS_UNKNOWN_SHAPE,
    NEEDS_VALUES,
    NOT_FUSED,
    Observed,
    Recording,
    Refusal,
    Seen,
    is_view,
    layout_of_tensor,
    parts_of,
    recording_of,
    share_storage,
    tensors_in,
)

aten = torch.ops.aten

_PRODUCTS = frozenset({"mm", "addmm", "bmm", "convolution"})


class _RefusedError(Exception):
    pass


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """It stops at an operator that has no rule, before that runs, unless an operand has been written by then."""

    def __init__(self, function: Function, operands: Sequence[torch.Tensor], floats: Sequence[float]) -> None:
        super().__init__()
        self._function, self._operands, self._floats = function, operands, floats
        self._seen: list[Seen] = []
        self._literals: list[torch.Tensor] = []
        self._has_written = False
        self._refusal: Refusal | None = None
        self.has_run = False
        self.result: Any = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operator imports Dynamo, which takes seconds

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Refusal | None:
        """Afterwards `has_run` says whether there is a `result`. An error of the call itself is passed on."""
        if warns_of_copying(self._function, args, kwargs):
            return Refusal(None)
        if self._function.name == "max_pool1d" and not all(x.is_floating_point() for x in self._operands):
            return Refusal(None)  # PyTorch refuses integers, but under a dispatch mode it takes another way
        classes = (*args[1:], kwargs.get("num_classes", -1))[0] if self._function.name == "one_hot" else -1
        flags = [tensor.requires_grad for tensor in self._operands]
        try:
            if type(classes) is int and classes > 0:  # its parts read the values, but only to check them
                self.result = self._run(aten.one_hot.default, (self._operands[0], classes), {})
            else:
                with self:
                    self.result = self._function.call(*args, **kwargs)
        except _RefusedError:
            return self._refusal
        self.has_run = True
        if not self._has_written and flags != [tensor.requires_grad for tensor in self._operands]:
            return Refusal(NOT_FUSED)  # `asarray` sets the flag with no operator
        return self._refusal

    def recording(self) -> Recording | Refusal:
        try:
            return recording_of(
                Observed(
                    self._function,
                    self._operands,
                    self._floats,
                    self._seen,
                    self._literals,
                    self._has_written,
                    self.result,
                )
            )
        except UnsupportedError as error:
            return Refusal(str(error) or None)
        except (TypeError, ValueError, IndexError, OverflowError, NotImplementedError) as error:
            return Refusal(f"has arguments that are left to PyTorch ({error})")

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(operator):  # autograd would have taken it apart, but inference mode skips autograd
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if operator is aten.lift_fresh.default:
            self._literals.append(args[0])
            return args[0]
        if operator is aten.as_strided_.default and self._is_restrided(*args):
            return operator(*args, **kwargs)
        is_known = operator.namespace == "aten" and (is_view(operator) or rule_of(operator.__name__))
        is_masked = operator is aten.index.Tensor and any(x.dtype == torch.bool for x in tensors_in(args[1]))
        if not is_known or is_masked or torch.Tag.inplace_view in operator.tags or _updates_statistics(operator, args):
            name = operator.overloadpacket.__name__
            if not is_known and (name in _PRODUCTS or (name == self._function.name != "repeat_interleave")):
                self._function.is_break = not any(
                    rule_of(f"{name}.{each}") for each in operator.overloadpacket.overloads()
                )
            has_unknown_shape = is_masked or name == "repeat_interleave"
            reason = NEEDS_VALUES if name == "_local_scalar_dense" else NOT_FUSED
            self._refusal = Refusal(HAS_UNKNOWN_SHAPE if has_unknown_shape else reason)
            if not self._has_written:
                raise _RefusedError
        return operator(*args, **kwargs) if self._refusal else self._run(operator, args, kwargs)

    def _is_restrided(self, tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], *offset: int) -> bool:
        """Whether the latest result only gets other strides on axes of extent 1."""
        is_latest = bool(self._seen) and not self._seen[-1].written and self._seen[-1].outputs[0] is tensor
        keeps_cells = all(extent == 1 or old == new for extent, old, new in zip(shape, tensor.stride(), strides))
        return (
            is_latest
            and not is_view(self._seen[-1].operator)
            and (*shape,) == tensor.shape
            and keeps_cells
            and not offset
        )

    def _run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in((args, kwargs))
        if not all(tensor.dtype in DTYPES and ambient.usual_keys(tensor) for tensor in tensors):
            self._refusal = Refusal("has data of a kind that is left to PyTorch")
            return operator(*args, **kwargs)
        given = dict(zip([argument.name for argument in operator._schema.arguments], args)) | kwargs
        written = tensors_in([given.get(name) for name in _written_names(operator)])
        layouts = [*map(layout_of_tensor, tensors)]
        follows = tuple([tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors])
        self._has_written |= any(share_storage(each, operand) for each in written for operand in self._operands)
        result = operator(*args, **kwargs)
        self._seen.append(Seen(operator, args, kwargs, tensors, layouts, follows, written, parts_of(result)))
        return result


def _updates_statistics(operator: Any, args: Sequence[Any]) -> bool:
    """The schema of a batch norm does not say that it writes."""
    return operator is aten.native_batch_norm.default and args[5]


@functools.cache
def _written_names(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]


@functools.cache
def _is_composite(operator: Any) -> bool:
    """Whether it is defined only in terms of other operators."""
    if not torch._C._dispatch_has_kernel(operator.name()):
        return False
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return has("CompositeImplicitAutograd") and not any(map(has, ("CPU", "CUDA", "CompositeExplicitAutograd")))
