"""Running a segment on the buffers of tensors, behind PyTorch's back."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from restride.arrays.torch import HOST, from_numpy, host_view, kind_of
from restride.runtime import Segment, current_settings
from restride.targets.torch.derivatives import cache_of
from restride.targets.torch.threads import on_its_threads

# A segment has a shortcut only once its backend is settled, and some never have one.
_SHORTCUT_ATTEMPTS = 8


def execute(segment: Segment, arrays: Sequence[Any]) -> list[Any]:
    """The results as tensors, even where no array is one."""
    if all([type(a) is np.ndarray or (isinstance(a, torch.Tensor) and kind_of(a) is HOST) for a in arrays]):  # noqa: C419
        return execute_on_host(segment, arrays)
    return [r if isinstance(r, torch.Tensor) else from_numpy(np.asarray(r)) for r in segment.run(arrays)]


def execute_on_host(segment: Segment, arrays: Sequence[Any]) -> list[Any]:
    """For NumPy arrays and `HOST` tensors alone."""
    return on_its_threads(_execute_on_host, segment, arrays)


def _execute_on_host(segment: Segment, arrays: Sequence[Any]) -> list[Any]:
    """A layout that was seen before goes straight to its kernel."""
    views = [array if type(array) is np.ndarray else host_view(array) for array in arrays]
    count = len(segment.inputs)
    if len(segment.outputs) != 1 or not all(map(operator.is_, views[count:], segment.held)):
        return [from_numpy(result) for result in segment.run(views)]
    inputs, cache = views[:count], cache_of(segment)
    key = (current_settings(), *[(view.shape, view.strides, view.dtype) for view in inputs])
    known = cache.get(key, 0)  # the shortcut, or else the number of attempts to get one
    if type(known) is not int:
        return [from_numpy(known(*inputs))]
    (result,) = segment.run(views)
    if known < _SHORTCUT_ATTEMPTS:
        cache.add(key, segment.shortcut(inputs) or known + 1)
    return [from_numpy(result)]
