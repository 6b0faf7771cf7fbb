"""A function from an installed library, and the arguments that a user would give it."""

import functools
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

from tests.support.vision import import_torchvision

SMALL = (24, 32)
"""A size is rows and columns, both multiples of 8. Each case makes arguments with about that many pixels or samples."""


class Case(NamedTuple):
    path: str
    """Where the function is, as `module:name`. It is imported only when it is needed."""
    arguments: Callable
    """Takes a source of data, and gives the positional arguments."""
    options: dict
    """The keyword arguments."""
    fusible: bool
    """Whether it uses only work that the manual says is fused. A language model set this, by reading the source."""
    rounds: bool
    """Whether it sums floats or uses a transcendental function, so that its last bits may differ."""
    raises: bool
    """Whether the arguments are ones that the function refuses."""
    build: Callable | None
    """For a class or a factory: takes it, and gives the callable."""
    variant: str

    @property
    def name(self):
        library, function = self.path.partition(".")[0].partition(":")[0], self.path.partition(":")[2]
        return f"{library}.{function}" + (f"-{self.variant}" if self.variant else "")

    def load(self):
        if self.path.startswith(("torchvision", "timm", "transformers", "monai")):
            import_torchvision()
        found = pkgutil.resolve_name(self.path)
        return self.build(found) if self.build else found

    def with_options(self, function):
        return functools.partial(function, **self.options)


def _case(fusible, path, arguments, *, rounds=False, raises=False, build=None, variant="", **options):
    return Case(path, arguments, options, fusible, rounds, raises, build, variant)


fusible = functools.partial(_case, True)
mixed = functools.partial(_case, False)
"""A case that also does other work, such as a matrix product, a sort, a branch on values or a call into C."""


def made_with(*args, **kwargs):
    return lambda factory: factory(*args, **kwargs)
