"""Whether a function that is given tensors is NumPy code or PyTorch code, when `semantics=` does not say.

The function is tried both ways, with no lasting effect. It gets made-up values for that, because real ones can hide
a difference: a matrix of zeros equals its transpose.
"""

from __future__ import annotations

import enum
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import _pop_mode, _push_mode
from torch.utils._python_dispatch import _disable_current_modes

from restride import targets
from restride._support.trees import leaves_of
from restride.arrays.torch import has_no_data
from restride.frontend import recording
from restride.frontend.following import Attempt
from restride.frontend.numpy.readings import FOREIGN
from restride.frontend.reading import Options, Reading
from restride.frontend.recording import OuterTensorError
from restride.frontend.structure import Arguments
from restride.frontend.tensor import Tensor
from restride.frontend.torch import schemas
from restride.frontend.torch.reading import NeedsCopies, TorchReading, TorchTracer
from restride.frontend.torch.recorder import why_not_ordinary
from restride.frontend.watching import CannotFollow
from restride.frontend.watching.reach import HiddenStateError
from restride.runtime import config
from restride.runtime.program import Program

_LARGEST_PROBE = 1 << 27
_PATTERN = 4099  # a prime, so that the repeats of the made-up values line up with no axis
_LOPSIDED = (0, 1, 0, 0, 1, 1, 0, 1, 1)  # a few random booleans would often be symmetric
_POSITIONS = (torch.int32, torch.int64)
_OPERATORS = frozenset(
    """add sub mul div neg abs pow remainder floor_divide lt le gt ge eq ne matmul bitwise_not""".split()  # noqa: SIM905
)
_HOW = 'pass semantics="torch" or semantics="numpy" to choose'


class Choice(NamedTuple):
    """`by_spelling` says that the other reading does not run, and so the choice holds for other arguments too."""

    is_numpy: bool
    by_spelling: bool = False
    warning: str | None = None
    holds: Callable[[], bool] = lambda: True
    agrees: bool = False
    """Whether it is read as NumPy code, has no effects, and gives the same values and dtypes as it stands."""


class _Difference(enum.IntEnum):
    NONE, PROMOTION, VALUES = range(3)


class _OnlyPyTorch(BaseException):
    """The function has used a spelling that NumPy lacks."""


class _Trial(TorchTracer):
    """Runs the function as PyTorch code, for as long as it might be NumPy code too."""

    runs_anywhere = True

    def add_argument(self, array: Any) -> None:
        if isinstance(array, torch.Tensor):
            super().add_argument(array)

    def on_function(self, function: Callable[..., Any], name: str) -> None:
        is_shared = name.startswith("__") or name.rstrip("_") in _OPERATORS or hasattr(Tensor, name)
        if not (is_shared and schemas.is_method(function)) and name not in schemas.METADATA:
            raise _OnlyPyTorch

    def program(self, arrays: Sequence[Any]) -> Program:
        tape = self.finished(arrays)
        for operation in tape.operations:
            writes_outside = any(value.storage.external for value in operation.written)
            # Behind a branch on values, the side that this trial did not take could differ.
            if writes_outside or operation.expected is not None or operation.mode != tape.mode:
                raise _OnlyPyTorch
        first = len(self.recorder.arrays)
        self.recorder.arrays += arrays
        return Program([], len(self.recorder.arrays), range(first, first + len(arrays)))


class _TrialReading(TorchReading):
    def tracer(self, recorder: recording.Recorder, options: Options) -> TorchTracer:
        return _Trial(recorder, options, on_copies=False, always_fuses=False)


class _Run(NamedTuple):
    leaves: list[Any]
    holds: Callable[[], bool]
    is_pure: bool


def choose(function: Callable[..., Any], arguments: Arguments, options: Options) -> Choice:
    with _by_itself():
        tensors = [array for array in arguments.arrays if isinstance(array, torch.Tensor)]
        shapes = [_concrete_shape(tensor) for tensor in tensors]
        if any(tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized for tensor in tensors):
            return Choice(is_numpy=False)
        if any(math.prod(shape) > _LARGEST_PROBE and not _has_values(t) for t, shape in zip(tensors, shapes)):
            return Choice(is_numpy=_runs(function, arguments))
        try:
            probes = _probes(arguments, as_positions=False)
            as_torch = _run(function, probes, _TrialReading())
            if as_torch is None and any(tensor.dtype in _POSITIONS for tensor in tensors):
                probes = _probes(arguments, as_positions=True)
                as_torch = _run(function, probes, _TrialReading())
        except (_OnlyPyTorch, NeedsCopies):
            return Choice(is_numpy=False, by_spelling=True)
        except HiddenStateError:  # a second run would repeat what cannot be taken back
            return Choice(is_numpy=False)
        if as_torch is None:
            is_numpy = _runs(function, probes)
            return Choice(is_numpy, by_spelling=is_numpy)
        as_numpy = _run(function, probes, FOREIGN)
        if as_numpy is None:
            return Choice(is_numpy=False)
        difference = max(map(_difference, as_torch.leaves, as_numpy.leaves), default=_Difference.NONE)
    if difference is _Difference.VALUES or len(as_torch.leaves) != len(as_numpy.leaves):
        warning = f"gives other results as NumPy code than as PyTorch code, and is read as PyTorch code; {_HOW}"
        return Choice(False, warning=warning, holds=as_torch.holds)
    if difference is _Difference.PROMOTION:
        warning = f"promotes dtypes in another way as PyTorch code, and is read as NumPy code; {_HOW}"
        return Choice(True, warning=warning, holds=as_torch.holds)
    keeps_more = options.views or any(why_not_ordinary(tensor) for tensor in tensors if _has_values(tensor))
    return Choice(not keeps_more, holds=as_torch.holds, agrees=as_torch.is_pure and not keeps_more)


@contextmanager
def _by_itself() -> Iterator[None]:
    """Away from the caller's transforms, modes and backend."""
    with _disable_current_modes(), torch._C._DisableFuncTorch(), config(backend="auto"):
        stack = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())]
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                yield
        finally:
            for mode in reversed(stack):
                _push_mode(mode)


def _run(function: Callable[..., Any], probes: Arguments, reading: Reading) -> _Run | None:
    """None if the function does not run under this reading."""
    arguments = Arguments(probes.args, probes.kwargs, reading.key_of)
    attempt = Attempt(function, arguments, reading, Options(semantics="numpy" if reading is FOREIGN else "torch"))
    try:
        trace = attempt.follow()
        results = trace.program.run(attempt.recorder.arrays, targets.run, (), attempt.recorder.steps_run)
    except OuterTensorError:
        raise
    except (Exception, CannotFollow):
        if attempt.watcher.hidden is not None and reading is not FOREIGN:
            raise HiddenStateError from None
        return None
    finally:
        attempt.roll_back()
    others = [leaf for leaf in leaves_of(trace.result([None] * len(results), arguments)) if leaf is not None]
    numbers = [number for leaf in others for number in (leaf if isinstance(leaf, torch.Size) else [leaf])]
    leaves = [*results[: trace.returned], *[n for n in numbers if isinstance(n, int | float | str)]]
    return _Run(leaves, trace.holds, is_pure=not attempt.unrepeatable and not trace.changes)


def _runs(function: Callable[..., Any], arguments: Arguments) -> bool:
    """Whether it can be traced as NumPy code."""
    attempt = Attempt(function, Arguments(arguments.args, arguments.kwargs, FOREIGN.key_of), FOREIGN, Options())
    try:
        attempt.follow()
    except (Exception, CannotFollow):
        return False
    finally:
        attempt.roll_back()
    return True


def _has_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or has_no_data(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def _concrete_shape(tensor: torch.Tensor) -> list[int]:
    """A symbolic extent gives its example, and stays symbolic."""
    return [] if tensor.is_nested else [n if isinstance(n, int) else n.node.hint or 2 for n in tensor.shape]


def _probes(arguments: Arguments, *, as_positions: bool) -> Arguments:
    """Tensors of the same shapes and dtypes. With `as_positions`, wide integers keep to the range that they have."""
    generator = np.random.default_rng(0)

    def probe(array: Any) -> Any:
        if not isinstance(array, torch.Tensor):
            return array.copy() if isinstance(array, np.ndarray) else array
        shape, pattern = _concrete_shape(array), generator.permutation(_PATTERN)
        size, line = math.prod(shape), torch.from_numpy(pattern)
        if array.is_floating_point() or array.is_complex():
            line = line.double() * (8 / _PATTERN) - 4
        elif array.dtype == torch.bool:
            line = torch.cat([torch.tensor(_LOPSIDED), line[len(_LOPSIDED) :] % 2])
        elif as_positions and array.dtype in _POSITIONS:
            low, high = map(int, array.aminmax()) if size and _has_values(array) else (0, 0)
            line = line % min(high - low + 1, _PATTERN) + low
        line = line.to(array.device if _has_values(array) else "cpu", array.dtype)
        return line.repeat(-(-size // _PATTERN))[:size].view(shape)

    return arguments.substituted([*map(probe, arguments.arrays)])


def _difference(a: Any, b: Any) -> _Difference:
    if not isinstance(a, torch.Tensor) or isinstance(b, int | float | str):
        return _Difference.NONE if not isinstance(a, torch.Tensor) and repr(a) == repr(b) else _Difference.VALUES
    b = torch.as_tensor(b, device=a.device)
    if a.shape != b.shape:
        return _Difference.VALUES
    rounding = max([torch.finfo(x.dtype).eps for x in (a, b) if x.is_floating_point() or x.is_complex()], default=0)
    if a.dtype == b.dtype and torch.equal(a, b):
        return _Difference.NONE
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    x, y, tolerance = a.detach().to(wide), b.detach().to(wide), math.sqrt(rounding)
    scale = float(x.abs().nan_to_num(0, 0).mean()) if x.numel() else 0
    if not torch.allclose(x, y, tolerance, tolerance * scale, equal_nan=True):
        return _Difference.VALUES
    return _Difference.NONE if a.dtype == b.dtype else _Difference.PROMOTION
