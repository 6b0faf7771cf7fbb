"""The keywords of `fuse`."""

from typing import NamedTuple


class Options(NamedTuple):
    strict: bool = False
    views: bool = True
    semantics: str | None = None
