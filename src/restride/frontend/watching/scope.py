"""The values of a frame's variables and of their attributes, found without running any code."""

import builtins
import functools
import inspect
from types import FrameType, MemberDescriptorType, ModuleType
from typing import Any

from restride.frontend.watching.bytecode import Expression, Path
from restride.frontend.watching.state import MISSING


class Scope:
    """A frame before one line. A change to `locals` reaches the frame when the line starts."""

    def __init__(self, frame: FrameType) -> None:
        # Before Python 3.13, each look at `f_locals` undoes the changes that were made to it.
        self.frame, self.locals = frame, frame.f_locals

    def holder(self, path: Path) -> dict[str, Any]:
        return self.frame.f_globals if path.is_global else self.locals

    def resolved(self, path: Path) -> Any:
        """MISSING where the value cannot be found."""
        name, *attributes = path.names
        value = self.holder(path).get(name, vars(builtins).get(name, MISSING) if path.is_global else MISSING)
        return functools.reduce(static_attribute, attributes, value)

    def value_of(self, expression: Expression) -> object:
        """The value of a path or a literal; MISSING for anything else."""
        if expression.path:
            return self.resolved(expression.path)
        return expression.constant if expression.is_literal else MISSING


def static_attribute(owner: object, name: str) -> object:
    if issubclass(type(owner), ModuleType):
        return vars(owner).get(name, MISSING)
    if owner is MISSING or type(owner).__module__ == "restride":
        return MISSING
    found = inspect.getattr_static(owner, name, MISSING)
    if type(found) is MemberDescriptorType and not issubclass(type(owner), type):
        return getattr(owner, name, MISSING)
    return found
