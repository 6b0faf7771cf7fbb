"""Checks for people who write or convert operators. Each raises `AssertionError`, and needs no test framework."""

from restride.testing._conformance import conform
from restride.testing._gradients import check_grad
from restride.testing._outputs import check_output

__all__ = ["check_grad", "check_output", "conform"]
