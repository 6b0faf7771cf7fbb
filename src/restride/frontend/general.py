"""What a general trace offers. It serves the calls of one family whose numbers pass its guards."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from restride._support.symbolic import Derivation
from restride.frontend.structure import Build
from restride.runtime.program import Program

MOST_ARRAYS = 64
"""Calls with more get no general trace."""


class Evidence(NamedTuple):
    """The programs of one call, traced on symbolic numbers and on its plain `numbers`."""

    program: Program
    expected: Program
    derivation: Derivation
    numbers: Sequence[Any]
    returned_numbers: Sequence[Any]
    inputs: Sequence[Any]


class General(ABC):
    """An *instance* is what a subclass works out from the numbers of one call."""

    holds: Callable[[], bool]
    result: Build

    @abstractmethod
    def instance(self, numbers: Sequence[Any]) -> Any:
        """None where the guards fail. Its `extras` are the numbers that the function returns."""

    @abstractmethod
    def run_if_ready(self, instance: Any, inputs: Sequence[Any]) -> list[Any] | None:
        """The results, unless they need planning or compiling."""

    @abstractmethod
    def run(self, instance: Any, inputs: Sequence[Any]) -> list[Any]: ...

    @abstractmethod
    def preparation(self, instance: Any, inputs: Sequence[Any]) -> Callable[[], object] | None:
        """Work for the background, after which such a call is ready. None if there is none worth doing."""

    @abstractmethod
    def program(self, instance: Any, arrays: int) -> Program | None:
        """A program for this call alone, unless tracing the call would give a better one."""
