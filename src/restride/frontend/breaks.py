"""A step of a user's function that is not fused, and where it stands."""

import sys
from typing import NamedTuple

from restride._support.frames import users_frame


class Break(NamedTuple):
    operation: str
    reason: str
    filename: str
    line: int

    def __str__(self) -> str:
        return f"{self.operation} at {self.filename}:{self.line} {self.reason}"

    def at_users_line(self) -> "Break":
        """The same step, at the line that has called into installed libraries."""
        frame = users_frame()
        return self if frame is None else self._replace(filename=frame.f_code.co_filename, line=frame.f_lineno)


def break_at_caller(operation: str, reason: str) -> Break:
    """At the innermost line that is not an array library's, nor restride's own."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ("restride", "numpy", "torch"):
        frame = frame.f_back
    return Break(operation, reason, frame.f_code.co_filename, frame.f_lineno)
