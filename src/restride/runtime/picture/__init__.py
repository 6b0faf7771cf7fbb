"""A picture of a plan: `parts` finds what each box touches, `labels` words it, and `drawing` lays it out."""

from restride.runtime.picture.drawing import draw

__all__ = ["draw"]
