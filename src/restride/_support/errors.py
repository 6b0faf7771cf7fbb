"""The exceptions that restride adds to Python's and NumPy's."""

import importlib
from types import ModuleType


class ShapeError(ValueError):
    """A shape, step or size breaks an operation's rule."""

    __module__ = "restride"


class BackendError(RuntimeError):
    """A backend is missing, or cannot run what it was given."""

    __module__ = "restride"


class FusionError(TypeError):
    """Under `strict=True`, a function does something that cannot be fused."""

    __module__ = "restride"


class FusionWarning(UserWarning):
    """The system refuses executable memory, so work that would be compiled runs on NumPy."""

    __module__ = "restride"


class RefusalError(TypeError):
    """A named backend cannot move or compute with a plan's dtypes."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this feature needs {module}: install the extra restride[{extra}]") from error
