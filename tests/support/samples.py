"""Input arrays that several test files share."""

import math

import numpy as np


def counting(shape, dtype="int32"):
    """1, 2, 3... in C order, so that a misplaced element shows, and so does a zero from padding."""
    return np.arange(1, math.prod(shape) + 1).reshape(shape).astype(dtype)
