"""Which code on the stack is the user's own."""

import functools
import sys
from pathlib import PurePath
from types import FrameType


@functools.lru_cache(1024)
def is_installed(filename: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(filename).parts)


def users_frame() -> FrameType | None:
    """The innermost that is of no installed package, and neither Python's nor restride's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if not (package == "restride" or package in sys.stdlib_module_names or is_installed(frame.f_code.co_filename)):
            break
        frame = frame.f_back
    return frame
