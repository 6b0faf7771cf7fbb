"""Running a function line by line, to see what it is about to read before it does."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FrameType, ModuleType
from typing import Any

from restride.frontend.watching import purity
from restride.frontend.watching.bytecode import Line, Path, analysed, analysis_of
from restride.frontend.watching.reach import HiddenStateError, Reach
from restride.frontend.watching.scope import Scope, static_attribute
from restride.frontend.watching.state import MISSING
from restride.runtime.program import Break

_BY_NAME = (getattr, hasattr, setattr, delattr)
_REFLECTING = frozenset({"__dict__", "__getattribute__", "__setattr__", "__delattr__", "attrgetter", "methodcaller"})
_CONVERSIONS = frozenset({"__array__", "__index__", "__int__", "__float__", "__bool__", "__len__", "__getitem__"})
"""Methods of the function's own objects that restride calls, when it is given one as an operand."""


class CannotFollow(BaseException):
    """Ends a trace, after which the function runs plain. Not an `Exception`, so that the function does not catch it.

    With an `error`, the trace ended because an operation raised that, as the plain function is likely to.
    """

    def __init__(self, cause: Break, error: Exception | None = None) -> None:
        self.cause, self.error = cause, error


class Observer:
    """What a front end adds to the watcher."""

    trusted = purity.TRUSTED
    """Packages whose lines are not watched, and whose compiled code is taken to have no hidden state."""

    def is_watched(self, module: str) -> bool:
        """Whether the lines of a module in a trusted package are watched all the same."""
        return False

    def adopt(self, value: object) -> bool:
        """Whether the front end itself takes care of an object that the function can reach, such as a tensor."""
        return False

    def before_line(self, scope: Scope, line: Line) -> None:
        """Called each time that a watched line is about to run."""

    def on_error(self, error: BaseException) -> None:
        """Called when an exception reaches a watched line, which may catch it."""


class Watcher:
    """Watches one call. Unless it `must_finish`, it stops a function that is about to do what cannot be followed.

    `hidden` is then the first such thing. `deadline` is called before each line, and may end the trace too.
    """

    def __init__(self, observer: Observer, *, must_finish: bool = False) -> None:
        self.reach = Reach(observer.trusted, observer.adopt)
        self.state = self.reach.state
        self.hidden: Break | None = None
        self.failure: CannotFollow | None = None
        self.deadline: Callable[[], None] | None = None
        self.is_following = False
        """Whether the running code is the function's own, and not restride's or an import's."""
        self._observer, self._must_finish = observer, must_finish
        self._seen: set[tuple[int, int]] = set()
        self._code: dict[int, CodeType] = {}
        self._inner_code: set[CodeType] = set()
        self._place = "<unknown>", 0
        self._random_states: list[object] = []

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function and watch it. restride's own code comes back here to call one from inside a trace."""
        is_outermost = self._place[1] == 0
        if is_outermost:
            self._place, self._random_states = _definition(function), purity.random_states()
        self.add(function)
        previous, was_following = sys.gettrace(), self.is_following
        self.is_following = True
        sys.settrace(self._on_call)
        try:
            result = function(*args, **kwargs)
            if sys.gettrace() != self._on_call:
                self.note_hidden_state("a debugger", "has taken over the tracing of lines")
        finally:
            sys.settrace(previous)
            self.is_following = was_following
        if self.failure is not None:  # the function caught it
            raise self.failure
        # It is too late to run plain, and another thread may have drawn them. The trace serves this call alone.
        if is_outermost and self.hidden is None and purity.random_states() != self._random_states:
            self.hidden = self.cause("the function", "seems to draw random numbers; draw them outside")
        return result

    def add(self, *values: object) -> None:
        """Objects that the function is given."""
        with self._noting_hidden_state():
            self.reach.add(*values)

    def cause(self, operation: str, reason: str) -> Break:
        """A break at the line that is running."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and not self.has_watched(frame):
            frame = frame.f_back
        return Break(operation, reason, *(self._place if frame is None else (frame.f_code.co_filename, frame.f_lineno)))

    def has_watched(self, frame: FrameType) -> bool:
        return id(frame.f_code) in self._code and _is_own_code(frame)

    def give_up(self, operation: str, reason: str, error: Exception | None = None) -> CannotFollow:
        """The exception to raise at something that cannot be followed."""
        self.failure = self.failure or CannotFollow(self.cause(operation, reason), error)
        return self.failure

    def note_hidden_state(self, operation: str, reason: str) -> None:
        """The function is about to depend on something that no guard can check."""
        self.hidden = self.hidden or self.cause(operation, reason)
        if not self._must_finish:
            raise self.give_up(operation, reason)

    @contextmanager
    def _noting_hidden_state(self) -> Iterator[None]:
        try:
            yield
        except HiddenStateError as error:
            self.note_hidden_state(*error.args)
        except Exception as error:  # an odd object may raise anything, and the function must not see that
            self.note_hidden_state("an object", f"raised {type(error).__name__} when it was looked at: {error}")

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        if not self.is_following:
            if frame.f_code.co_name not in _CONVERSIONS or frame.f_code not in self.reach.functions:
                return None
            self.is_following = True
            with self._noting_hidden_state():
                self._enter(frame.f_code)
            return self._on_line_of_conversion
        module = frame.f_globals.get("__name__")
        package, code = purity.package_of(module), frame.f_code
        if package in purity.UNWATCHED or code in self.reach.cached_code:
            self.is_following, frame.f_trace_lines = False, False
            return self._on_return
        caller = frame.f_back
        from_trusted = caller is not None and caller.f_trace is None and caller.f_code is not Watcher.run.__code__
        trusted = package in self._observer.trusted and not self._observer.is_watched(str(module))
        with self._noting_hidden_state():
            if package in purity.REFLECTIVE and not from_trusted:
                self.reach.use_everything()
            if trusted or (from_trusted and purity.is_standard(package)):
                return None
            self._enter(code)
        return self._on_line

    def _on_return(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "return":
            self.is_following = True
        return self._on_return

    def _on_line_of_conversion(self, frame: FrameType, event: str, detail: Any) -> Any:
        self._on_line(frame, event, detail)
        self.is_following = event != "return"
        return self._on_line_of_conversion

    def _enter(self, code: CodeType) -> None:
        if id(code) not in self._code:
            self._code[id(code)] = code
            self._inner_code.update(item for item in code.co_consts if isinstance(item, CodeType))
            if not analysed(code, code.co_filename).has_positions:
                raise HiddenStateError(code.co_name, "was compiled without column positions, which tracing needs")
            if set(code.co_freevars) - {"__class__"} and not (code in self.reach.functions or code in self._inner_code):
                raise HiddenStateError(code.co_name, "is a closure whose variables cannot be found, and so not checked")
        while waiting := self.reach.functions.get(code):
            self.reach.enter(waiting[-1])

    def _on_line(self, frame: FrameType, event: str, detail: Any) -> Any:
        if event == "exception":
            self._observer.on_error(detail[1])
        elif event == "line":
            line = analysis_of(frame).lines.get(frame.f_lineno)
            if self.deadline is not None:
                self.deadline()
            if line is not None:
                self.is_following, scope = False, Scope(frame)
                with self._noting_hidden_state():
                    self._look_ahead(scope, line)
                with self._noting_hidden_state():
                    self._observer.before_line(scope, line)
                self.is_following = True
        return self._on_line

    def _look_ahead(self, scope: Scope, line: Line) -> None:
        reach, frame, key = self.reach, scope.frame, (id(line), id(scope.frame.f_globals))
        if key not in self._seen:
            self._seen.add(key)
            reach.use(line.attributes, line.stored)
            for name in line.globals:
                reach.use_global(frame.f_globals, name, frame.f_builtins)
            reach.use_loosely(line.loose)
            for module in [module for name in line.imports for module in _imported(name, frame) if module]:
                for name in line.loose:
                    reach.use_in_module(module, name)
            called = {path.names[0] for path, _ in line.calls}
            if (
                _REFLECTING & (line.attributes | line.globals)
                or "vars" in line.globals
                or "getattr" in line.globals - called
            ):
                reach.use_everything()
        for path in line.paths:
            self._follow_path(path, scope)
        for path, arguments in line.calls:
            callee = scope.resolved(path)
            reach.check_call(callee)
            if any(callee is function for function in _BY_NAME):
                owner, name, *_ = *[scope.value_of(argument) for argument in arguments], MISSING, MISSING
                self._use_by_name(owner, name, is_stored=callee in (setattr, delattr))

    def _use_by_name(self, owner: object, name: object, *, is_stored: bool) -> None:
        if type(name) is not str:
            self.reach.use_everything()
            return
        self.reach.use([name], [name] * is_stored)
        self.reach.use_loosely([name])
        if type(owner) is ModuleType or (owner in self.reach and type(getattr(owner, "__dict__", None)) is dict):
            self.reach.ask(vars(owner), name)

    def _follow_path(self, path: Path, scope: Scope) -> None:
        """Tell the reach which attributes a line takes from modules."""
        value = scope.resolved(path.start(1))
        for position, name in enumerate(path.names[1:], 1):
            if issubclass(type(value), ModuleType):
                self.reach.use_in_module(value, name)
            elif value is MISSING or type(value) is property:
                return self.reach.use_loosely(path.names[position:])
            value = static_attribute(value, name)
        if issubclass(type(value), ModuleType):
            self.reach.use_loosely(module=value)


def _imported(name: str, frame: FrameType) -> list[ModuleType | None]:
    """The modules that an import statement may bind. It may be relative, which its name does not show."""
    with suppress(ImportError, ValueError):
        importlib.import_module(name)
    package = str(frame.f_globals.get("__package__") or "").split(".")
    names = [name.partition(".")[0], *[".".join([*package[:n], name]).strip(".") for n in range(len(package) + 1)]]
    return [sys.modules.get(name) for name in names]


def _is_own_code(frame: FrameType) -> bool:
    return not purity.is_standard(purity.package_of(frame.f_globals.get("__name__")))


def _definition(function: Any) -> tuple[str, int]:
    """Where a callable is written, for a cause that has no line of its own."""
    while not hasattr(function, "__code__") and (inner := getattr(function, "func", None)):
        function = inner
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return ("<unknown>", 1) if code is None else (code.co_filename, code.co_firstlineno)
