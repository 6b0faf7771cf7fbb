"""The PyTorch front end: a call with tensors is read as PyTorch code or as NumPy code, and then dispatched.

    a call -> `recorder` -> `tape` -> `simplifying` -> `scheduling` (with `lowering`, `operators`, `costs`) -> `replay`

`reading` puts the recorder under the watcher for `fuse`, and `compiler` puts it behind `torch.compile`.
"""

import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from restride._support.cache import BoundedCache
from restride._support.errors import FusionError
from restride.arrays.torch import is_tracing
from restride.frontend.bypass import may_be_refusal
from restride.frontend.dispatch import SIGNATURES_PER_FUNCTION, Dispatcher
from restride.frontend.generalising import SizelessArguments
from restride.frontend.numpy.readings import FOREIGN
from restride.frontend.options import Options
from restride.frontend.structure import Arguments
from restride.frontend.tensor import Tensor
from restride.frontend.torch.agreeing import AgreeingReading, Disagreement
from restride.frontend.torch.ambient import saved_tensors_are_hooked, surroundings
from restride.frontend.torch.choosing import Choice, choose
from restride.frontend.torch.reading import NeedsCopies, TorchReading
from restride.frontend.torch.replay import LateError, Replay
from restride.runtime import Explanation, current_settings

_TORCH, _ON_COPIES = TorchReading(), TorchReading(on_copies=True)
# An explanation shows the segments of a small call too, though such a call may be left to PyTorch.
_EXPLAINED = TorchReading(always_fuses=True), TorchReading(on_copies=True, always_fuses=True)


class _Known:
    """What earlier calls of one function have shown. `settled` is the choice for all arguments, if there is one."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        function, semantics = dispatcher.function, dispatcher.options.semantics
        is_module = isinstance(getattr(function, "__self__", function), torch.nn.Module)
        self.settled = Choice(semantics == "numpy") if semantics or is_module else None
        self.may_be_numpy = self.settled is None
        self.choices: BoundedCache[Choice] = BoundedCache(SIGNATURES_PER_FUNCTION)
        self.ways: BoundedCache[TorchReading | None] = BoundedCache(SIGNATURES_PER_FUNCTION)
        """For signatures that do not go the usual way: another reading, or None where the plain function is faster."""
        self.agreeing: BoundedCache[AgreeingReading | None] = BoundedCache(SIGNATURES_PER_FUNCTION)
        """By family: the reading, if its calls have given the same both ways."""


_known: weakref.WeakKeyDictionary[Dispatcher, _Known] = weakref.WeakKeyDictionary()


def call(dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
    return _routed(dispatcher, args, kwargs, out, dispatcher.call, _call_as_torch)


def explain(dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Explanation:
    return _routed(dispatcher, args, kwargs, out, dispatcher.explain, _explain_as_torch)


def is_pytorch_code(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """For a call that PyTorch's own compiler meets."""
    return not _reads_as_numpy(Dispatcher(function, Options()), args, kwargs)


def _known_of(dispatcher: Dispatcher) -> _Known:
    return _known.get(dispatcher) or _known.setdefault(dispatcher, _Known(dispatcher))


def _reads_as_numpy(dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    known = _known_of(dispatcher)
    return (known.settled or _choice(dispatcher, known, Arguments(args, kwargs, _kind_of))).is_numpy


def _routed(
    dispatcher: Dispatcher,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    out: Any,
    as_numpy: Callable[..., Any],
    as_torch: Callable[[Dispatcher, _Known, Arguments, Any], Any],
) -> Any:
    known = _known_of(dispatcher)
    if known.settled is None and (result := _if_agreeing(dispatcher, known, args, kwargs, out, as_numpy)):
        return result[0]
    if _reads_as_numpy(dispatcher, args, kwargs):
        return as_numpy(FOREIGN, Arguments(args, kwargs, FOREIGN.key_of), out)
    try:
        return as_torch(dispatcher, known, Arguments(args, kwargs, _TORCH.key_of), out)
    except (AttributeError, TypeError, ValueError) as error:
        if not known.may_be_numpy or not _may_be_numpy_spelling(error):
            raise
        # The trial ended before it came to this line, as where NumPy code first makes a tensor of its own.
        try:
            result = as_numpy(FOREIGN, Arguments(args, kwargs, FOREIGN.key_of), out)
        except (AttributeError, TypeError):
            if isinstance(error, AttributeError):
                raise
            raise error from None
    known.settled = Choice(is_numpy=True)
    return result


def _if_agreeing(
    dispatcher: Dispatcher,
    known: _Known,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    out: Any,
    as_numpy: Callable[..., Any],
) -> list[Any]:
    """The result, in a list that is empty if the call needs another reading."""
    if surroundings() is not None or is_tracing():
        return []
    owner = weakref.proxy(dispatcher)

    def agrees(arguments: Arguments) -> bool:
        return _choice(owner, known, Arguments(arguments.args, arguments.kwargs, _kind_of)).agrees

    family = SizelessArguments(args, kwargs, _family_of)
    if family.key not in known.agreeing:
        known.agreeing.add(family.key, AgreeingReading(agrees) if agrees(family) else None)
    reading = known.agreeing.get(family.key)
    try:
        return [] if reading is None else [as_numpy(reading, Arguments(args, kwargs, FOREIGN.key_of), out)]
    except Disagreement:
        known.agreeing.add(family.key, None)
    except Exception as error:
        if not may_be_refusal(error) or agrees(family):  # otherwise it has come to a line that only NumPy can run
            raise
        known.agreeing.add(family.key, None)
    return []


def _family_of(value: Any) -> object:
    if not isinstance(value, torch.Tensor):
        return _TORCH.key_of(value)
    return type(value), value.dtype, value.layout, value.is_nested or value.ndim


def _may_be_numpy_spelling(error: Exception) -> bool:
    if isinstance(error, AttributeError):
        return isinstance(error.obj, torch.Tensor) and hasattr(Tensor, str(error.name))
    if isinstance(error, ValueError):
        return "step must be greater than zero" in str(error)
    return not isinstance(error, FusionError)


def _kind_of(value: Any) -> object:
    if not isinstance(value, torch.Tensor):
        return _TORCH.key_of(value)
    if value.is_nested:
        return type(value)
    return type(value), value.dtype, value.layout, value.shape if type(value) is torch.Tensor else str(value.shape)


def _choice(dispatcher: Dispatcher, known: _Known, arguments: Arguments) -> Choice:
    choice = known.choices.get(arguments.key)
    if choice is None or not choice.holds():
        start = perf_counter()
        choice = known.choices.add(arguments.key, choose(dispatcher.function, arguments, dispatcher.options))
        if dispatcher.pace.is_new:  # later choices count as part of a trace, or of a look
            dispatcher.pace.invest_in_first(perf_counter() - start)
        known.settled = choice if choice.by_spelling else None
        if choice.warning:
            name = getattr(dispatcher.function, "__qualname__", type(dispatcher.function).__name__)
            dispatcher.warn(f"{name} {choice.warning}")
    return choice


def _call_as_torch(dispatcher: Dispatcher, known: _Known, arguments: Arguments, out: Any) -> Any:
    if is_tracing() and out is None:  # the graph gets the function's own operators
        return dispatcher.function(*arguments.args, **arguments.kwargs)
    if surroundings() is False:  # then extents may be symbols, which are no key
        return dispatcher.call(_TORCH, Arguments(arguments.args, arguments.kwargs, _kind_of), out)
    key = arguments.key, _TORCH.context()
    reading = known.ways.get(key, _TORCH)
    may_choose = not dispatcher.options.strict and current_settings().backend is None
    if reading is None or (may_choose and saved_tensors_are_hooked()):
        return dispatcher.run_plain(_TORCH, arguments, out)
    try:
        result = dispatcher.call(reading, arguments, out)
    except LateError as late:
        raise late.error from None
    except NeedsCopies:
        known.ways.add(key, _ON_COPIES)
        result = dispatcher.call(_ON_COPIES, arguments, out)
    program = dispatcher.replayed and dispatcher.replayed.program
    if isinstance(program, Replay) and not program.pays:
        known.ways.add(key, None)
    known.may_be_numpy = False
    if known.settled is None:  # other sizes may be read in another way
        dispatcher.family_shortcut = None
    return result


def _explain_as_torch(dispatcher: Dispatcher, known: _Known, arguments: Arguments, out: Any) -> Explanation:
    try:
        return dispatcher.explain(_EXPLAINED[0], arguments, out, _TORCH)
    except NeedsCopies:
        return dispatcher.explain(_EXPLAINED[1], arguments, out, _ON_COPIES)
