"""The keywords of `fuse`."""

from typing import NamedTuple


class Options(NamedTuple):
    strict: bool = False
    views: bool = False
    semantics: str | None = None
    needs_graph: bool = False
    """Not one of them: set for `vjp`, for which a plain run is of no use."""
