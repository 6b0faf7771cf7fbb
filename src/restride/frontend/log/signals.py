"""Python's handlers of signals, which run between any two instructions, where no flush can come first."""

import dis
import functools
import signal
import sys
import threading
from types import CodeType
from typing import Any

_getsignal = sys.modules["_signal"].getsignal  # the public one looks each answer up in an enum
_NUMBERS = [*map(int, signal.valid_signals())]
_ONLY_PASSING_ON = ("asyncio.", "trio.", "ipykernel.", "pytest_timeout", "torch.utils.data.")
"""The handlers of these modules raise an error or wake a loop."""
_SETTING_FLAGS = (
    *("RESUME", "NOP", "COPY_FREE_VARS", "RETURN_", "RAISE_VARARGS", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST"),
    *("LOAD_GLOBAL", "LOAD_DEREF", "STORE_FAST", "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"),
)
"""How the names of instructions begin that call nothing and read no array."""


def may_reach_arrays() -> bool:
    """Whether a handler could interrupt this thread, and read or write an array."""
    if threading.current_thread() is not threading.main_thread():
        return False
    return not all(map(_is_harmless, filter(callable, map(_getsignal, _NUMBERS))))


def _is_harmless(handler: Any) -> bool:
    if handler is signal.default_int_handler:
        return True
    function = handler.func if type(handler) is functools.partial else handler
    if str(getattr(function, "__module__", "")).startswith(_ONLY_PASSING_ON):
        return True
    code = getattr(function, "__code__", None)
    return type(code) is CodeType and _only_sets_flags(code)


@functools.lru_cache(64)
def _only_sets_flags(code: CodeType) -> bool:
    return all(each.opname.startswith(_SETTING_FLAGS) for each in dis.get_instructions(code))
