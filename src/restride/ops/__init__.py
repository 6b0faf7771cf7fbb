"""Each operation as a function from nodes to nodes: it checks its arguments and builds primitives."""

from restride.ops.arithmetic import astype, clip, copy, rint, ufunc
from restride.ops.assignment import assign
from restride.ops.gather import crops, take
from restride.ops.indexing import flip, slice
from restride.ops.joining import array_split, concatenate, repeat, roll, split, stack, tile, unstack
from restride.ops.merging import fold, paste
from restride.ops.numpy_functions import NUMPY_FUNCTIONS
from restride.ops.padding import pad
from restride.ops.selection import getitem, take_along_axis
from restride.ops.shaping import broadcast_to, expand_dims, moveaxis, reshape, squeeze, swapaxes, transpose
from restride.ops.strides import diagonal, strided
from restride.ops.windows import sliding_window_view, unfold

__all__ = [
    "NUMPY_FUNCTIONS",
    "array_split",
    "assign",
    "astype",
    "broadcast_to",
    "clip",
    "concatenate",
    "copy",
    "crops",
    "diagonal",
    "expand_dims",
    "flip",
    "fold",
    "getitem",
    "moveaxis",
    "pad",
    "paste",
    "repeat",
    "reshape",
    "rint",
    "roll",
    "slice",
    "sliding_window_view",
    "split",
    "squeeze",
    "stack",
    "strided",
    "swapaxes",
    "take",
    "take_along_axis",
    "tile",
    "transpose",
    "ufunc",
    "unfold",
    "unstack",
]
