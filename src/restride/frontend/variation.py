"""The numbers that a function is traced on, when the trace is to serve other sizes and scalars too."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._support.symbolic import is_symbolic

KINDS = frozenset({int, float, np.int64, np.int32})
"""The types of the scalar arguments that may vary."""


class Variation(NamedTuple):
    """What those arguments become, and each array's shape and strides.

    A trace on symbolic numbers is checked against one on plain numbers. The two share `answers`.
    """

    scalars: Sequence[Any]
    layouts: list[tuple[tuple[int, ...], tuple[int, ...]]]
    is_check: bool
    answers: deque[bool]

    def varies(self, numbers: Iterable[object]) -> bool:
        """Whether any of these is symbolic, or was so at the same point of the trace that is being checked."""
        if self.is_check:
            return bool(self.answers) and self.answers.popleft()
        self.answers.append(any(map(is_symbolic, numbers)))
        return self.answers[-1]
