"""Recognising the objects of optional packages."""

import sys
from typing import Any


def torch_tensor_type() -> Any:
    """For `isinstance` and `issubclass`. Before PyTorch is imported it is an empty tuple, which nothing matches."""
    return getattr(sys.modules.get("torch"), "Tensor", ())


def is_from(value: object, package: str, *classes: str) -> bool:
    """Whether `value` is of one of a package's classes, with no need to import that package."""
    return any(
        kind.__module__.partition(".")[0] == package and (not classes or kind.__name__ in classes)
        for kind in type(value).__mro__
    )
