"""Running a function line by line, to see what it is about to read before it does."""

import builtins
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FrameType, MemberDescriptorType, ModuleType
from typing import Any

from restride.frontend.watching import purity
from restride.frontend.watching.bytecode import Expression, Line, Path, analysed
from restride.frontend.watching.reach import HiddenStateError, Reach
from restride.frontend.watching.state import MISSING
from restride.runtime.program import Break

_BY_NAME = (getattr, hasattr, setattr, delattr)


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

    def before_line(self, frame: FrameType, line: Line) -> None:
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

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function and watch it. restride's own code comes back here to call one from inside a trace."""
        if self._place[1] == 0:
            self._place = _definition(function)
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
            return None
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
            code = frame.f_code
            line = analysed(code, code.co_filename).lines.get(frame.f_lineno)
            if self.deadline is not None:
                self.deadline()
            if line is not None:
                self.is_following = False
                with self._noting_hidden_state():
                    self._look_ahead(frame, line)
                with self._noting_hidden_state():
                    self._observer.before_line(frame, line)
                self.is_following = True
        return self._on_line

    def _look_ahead(self, frame: FrameType, line: Line) -> None:
        reach, key = self.reach, (id(line), id(frame.f_globals))
        if key not in self._seen:
            self._seen.add(key)
            reach.use(line.attributes, line.stored)
            for name in line.globals:
                reach.use_global(frame.f_globals, name, frame.f_builtins)
            reach.use_loosely(line.loose)
            for module in [module for name in line.imports for module in _imported(name, frame) if module]:
                for name in line.loose:
                    reach.use_in_module(module, name)
            if "__dict__" in line.attributes or "vars" in line.globals:
                reach.use_everything()
        for path in line.paths:
            self._follow_path(path, frame)
        for path, arguments in line.calls:
            callee = resolved(path, frame)
            reach.check_call(callee)
            if any(callee is function for function in _BY_NAME):
                text = _text_of(arguments[1], frame) if len(arguments) > 1 else None
                if text is None:
                    reach.use_everything()
                else:
                    reach.use([text], [text] * (callee in (setattr, delattr)))
                    reach.use_loosely([text])

    def _follow_path(self, path: Path, frame: FrameType) -> None:
        """Tell the reach which attributes a line takes from modules."""
        value = resolved(path._replace(names=path.names[:1]), frame)
        for position, name in enumerate(path.names[1:], 1):
            if issubclass(type(value), ModuleType):
                self.reach.use_in_module(value, name)
            elif value is MISSING or type(value) is property:
                return self.reach.use_loosely(path.names[position:])
            value = _attribute(value, name)
        if issubclass(type(value), ModuleType):
            self.reach.use_loosely(module=value)


def resolved(path: Path, frame: FrameType) -> Any:
    """The value of a variable or of its attributes, found without running any code; MISSING where that cannot be."""
    name, *attributes = path.names
    scope = frame.f_globals if path.is_global else frame.f_locals
    value = scope.get(name, vars(builtins).get(name, MISSING) if path.is_global else MISSING)
    return functools.reduce(_attribute, attributes, value)


def _attribute(owner: object, name: str) -> Any:
    if issubclass(type(owner), ModuleType):
        return vars(owner).get(name, MISSING)
    if owner is MISSING or type(owner).__module__ == "restride":
        return MISSING
    found = inspect.getattr_static(owner, name, MISSING)
    if type(found) is MemberDescriptorType and not issubclass(type(owner), type):
        return getattr(owner, name, MISSING)
    return found


def _text_of(expression: Expression, frame: FrameType) -> str | None:
    value = resolved(expression.path, frame) if expression.path else expression.constant
    return value if isinstance(value, str) else None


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
