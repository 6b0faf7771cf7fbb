"""Each operation as a function from nodes to nodes: it checks its arguments and builds primitives."""

from restride.ops.arithmetic import astype, clip, copy, detach, imag, nan_to_num, real, rint, round, view, where
from restride.ops.assignment import assign
from restride.ops.collating import collate
from restride.ops.filtering import correlate
from restride.ops.gather import crops, take
from restride.ops.indexing import flip, slice
from restride.ops.joining import array_split, concatenate, repeat, roll, split, stack, tile, unstack
from restride.ops.merging import fold, paste
from restride.ops.padding import pad
from restride.ops.reducing import all, any, argmax, argmin, max, mean, min, std, sum, var
from restride.ops.resizing import resize
from restride.ops.scanning import accumulate
from restride.ops.selection import getitem, take_along_axis
from restride.ops.shaping import broadcast_to, expand_dims, moveaxis, reshape, squeeze, swapaxes, transpose
from restride.ops.strides import diagonal, strided
from restride.ops.ufuncs import UFUNCS, UnsupportedError, ufunc
from restride.ops.warping import warp
from restride.ops.windows import sliding_window_view, unfold

__all__ = [
    "UFUNCS",
    "UnsupportedError",
    "accumulate",
    "all",
    "any",
    "argmax",
    "argmin",
    "array_split",
    "assign",
    "astype",
    "broadcast_to",
    "clip",
    "collate",
    "concatenate",
    "copy",
    "correlate",
    "crops",
    "detach",
    "diagonal",
    "expand_dims",
    "flip",
    "fold",
    "getitem",
    "imag",
    "max",
    "mean",
    "min",
    "moveaxis",
    "nan_to_num",
    "pad",
    "paste",
    "real",
    "repeat",
    "reshape",
    "resize",
    "rint",
    "roll",
    "round",
    "slice",
    "sliding_window_view",
    "split",
    "squeeze",
    "stack",
    "std",
    "strided",
    "sum",
    "swapaxes",
    "take",
    "take_along_axis",
    "tile",
    "transpose",
    "ufunc",
    "unfold",
    "unstack",
    "var",
    "view",
    "warp",
    "where",
]
