"""The reading of code on tensors that gives the same values as NumPy code and as PyTorch code.

It is traced as NumPy code. Unlike other NumPy code on tensors, it can also run as it stands.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from restride.frontend.numpy import plain
from restride.frontend.numpy.readings import OtherArrays
from restride.frontend.options import Options
from restride.frontend.structure import Arguments


class Disagreement(BaseException):
    """The call is unlike the others of its family, and needs another reading. It has had no effect."""


class AgreeingReading(OtherArrays):
    """`agrees` tries a call both ways. That is left until the call is to be traced: running plain is right anyway."""

    can_run_plain = needs_same_dtypes = True

    def __init__(self, agrees: Callable[[Arguments], bool]) -> None:
        self._agrees = agrees

    def before_trace(self, arguments: Arguments) -> None:
        if not self._agrees(arguments):
            raise Disagreement

    def finisher(self, options: Options) -> Callable[[list[Any]], Any]:
        return _finished


def _finished(holder: list[Any]) -> Any:
    if type(holder[0]) is torch.Tensor:
        return _as_new(is_alone=sys.getrefcount(holder[0]) == _ONE_HOLDER, value=holder[0])
    return plain.as_result(holder, 0, False, _as_new)


def _base_references(tensor: torch.Tensor) -> int:
    return sys.getrefcount(tensor._base)


def _storage_uses(tensor: torch.Tensor) -> int | None:
    count = getattr(torch._C, "_storage_Use_Count", None)  # builds of 2.6 and 2.7 without CUDA lack it
    return count(tensor.untyped_storage()._cdata) if count else None


with torch.inference_mode(False):
    _ONE_HOLDER = sys.getrefcount((_sample := [torch.empty(1, device="cpu")])[0])
    _ONE_USE = _storage_uses(_sample[0])
    _ONE_VIEW = _base_references(torch.empty(1, device="cpu")[:])


def _as_new(value: Any, is_alone: bool) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_inference():  # whose views have no base
        is_new = _ONE_USE is not None and _storage_uses(value) == _ONE_USE
    else:
        is_new = value._base is None or _base_references(value) == _ONE_VIEW
    return (
        value if is_alone and is_new and value.is_contiguous() else value.clone(memory_format=torch.contiguous_format)
    )
