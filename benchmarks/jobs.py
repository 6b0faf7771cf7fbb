"""The jobs that speed is judged on. Each is written once, in the words of `libraries`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

MEAN = np.array([123.675, 116.28, 103.53, 127.5], np.float32).reshape(4, 1, 1)
STD = np.array([58.395, 57.12, 57.375, 64.0], np.float32).reshape(4, 1, 1)


class Job(NamedTuple):
    name: str
    shape: tuple
    dtype: str
    build: Callable
    """Takes a library, and gives the function of one array."""
    sums: bool = False

    def input(self):
        generator = np.random.default_rng(0)
        if np.dtype(self.dtype).kind == "f":
            return generator.random(self.shape, np.float32).astype(self.dtype, copy=False)
        return generator.integers(0, 256, self.shape, np.uint8).astype(self.dtype, copy=False)


def job(function, shape, dtype="float32", *, name=None, sums=False, **options):
    def build(lib):
        bound = functools.partial(function, lib, **options)
        if function is letterbox:
            bound = functools.partial(bound, mean=lib.array(MEAN[: shape[-1]]), std=lib.array(STD[: shape[-1]]))
        return lambda x: lib.finish(bound(x))

    return Job(name or function.__name__, shape, dtype, build, sums)


def strided_slice(lib, x):
    return lib.backward_by_two(x[:, ::2, 1:-1])


def slice_gradient(lib, gradient, of):
    return lib.slice_gradient(strided_slice, of, gradient)


def crop(lib, x, margin=16):
    return x[:, :, margin:-margin, margin:-margin]


def pad_constant(lib, x, width=1):
    return lib.pad(x, [(0, 0), (0, 0), (width, width), (width, width)])


def pad_reflect(lib, x, width=32):
    return lib.reflect(x, width)


def transpose(lib, x, axes=(1, 0)):
    return lib.permute(x, axes)


def letterbox(lib, x, mean, std):
    x = lib.pad(x, [(4, 4), (0, 0), (0, 0)], 114)
    return (lib.to_float(lib.permute(lib.reverse_last(x), (2, 0, 1))) - mean) / std


def vit_patches(lib, x, patch=16):
    n, c, h, w = x.shape
    patches = lib.permute(x.reshape(n, c, h // patch, patch, w // patch, patch), (0, 2, 4, 3, 5, 1))
    return patches.reshape(n, -1, patch * patch * c)


def pixel_shuffle(lib, x, factor=2):
    n, _, h, w = x.shape
    return lib.permute(x.reshape(n, -1, factor, factor, h, w), (0, 1, 4, 2, 5, 3)).reshape(
        n, -1, h * factor, w * factor
    )


def yolo_focus(lib, x):
    return lib.join([x[:, :, ::2, ::2], x[:, :, 1::2, ::2], x[:, :, ::2, 1::2], x[:, :, 1::2, 1::2]], 1)


def swin_shift(lib, x, window=7):
    n, h, w, c = x.shape
    x = lib.roll(x, (-(window // 2),) * 2, (1, 2)).reshape(n, h // window, window, w // window, window, c)
    return lib.permute(x, (0, 1, 3, 2, 4, 5)).reshape(-1, window, window, c)


def im2col(lib, x, k=3):
    n, c, h, w = x.shape
    return lib.taps_first(pad_constant(lib, x, k // 2), k).reshape(n, c * k * k, h * w)


def col2im(lib, x, k=3, size=(56, 56)):
    return lib.fold(lib.permute(x.reshape(x.shape[0], -1, k, k, *size), (0, 1, 4, 5, 2, 3)), size, 1, k // 2)


def window_transpose(lib, x):
    return lib.fold(x, tuple(x.shape[2:4]), 1, x.shape[-1] // 2)


def overlap_add(lib, x, hop=256):
    return lib.fold(x, ((x.shape[1] - 1) * hop + x.shape[2],), hop, 0)


def stitch_3d(lib, x):
    stride = x.shape[-1] // 2
    return lib.fold(x, tuple((count + 1) * stride for count in x.shape[1:4]), stride, 0)


def standard(times=1):
    """The 17 jobs, with about `times` as many elements."""

    def n(count):
        return max(round(count * times), 1)

    side = int(4096 * times**0.5) // 64 * 64
    return [
        job(strided_slice, (n(32), 64, 128, 128)),
        job(crop, (n(8), 64, 224, 224)),
        job(pad_constant, (n(16), 64, 112, 112)),
        job(pad_reflect, (n(4), 3, 1024, 1024)),
        job(transpose, (side, side)),
        job(transpose, (n(16), 64, 112, 112), name="nchw_to_nhwc", axes=(0, 2, 3, 1)),
        job(transpose, (n(8), 1080, 1920, 3), "uint8", name="hwc_to_chw", axes=(0, 3, 1, 2)),
        job(letterbox, (n(1080), 1920, 3), "uint8"),
        job(vit_patches, (n(64), 3, 224, 224)),
        job(pixel_shuffle, (n(4), 256, 128, 128)),
        job(yolo_focus, (n(8), 3, 640, 640)),
        job(swin_shift, (n(32), 56, 56, 96)),
        job(im2col, (n(8), 64, 56, 56)),
        job(col2im, (n(8), 576, 3136), sums=True),
        job(window_transpose, (n(8), 32, 112, 112, 3, 3), "uint8", sums=True),
        job(overlap_add, (n(16), 1000, 1024), sums=True),
        job(stitch_3d, (n(2), 5, 5, 5, 64, 64, 64), sums=True),
    ]


def gradient(times=1):
    batch = max(round(32 * times), 1)
    return [job(slice_gradient, (batch, 32, 126, 64), of=(batch, 64, 128, 128))]


def awkward():
    """The same kinds of job with odd extents, unaligned rows, 4 channels, 5x5 windows and other element sizes."""
    return [
        job(strided_slice, (31, 63, 127, 251), "int16"),
        job(crop, (7, 61, 223, 227), "float64", margin=13),
        job(pad_constant, (33, 63, 113, 217), "uint8", width=3),
        job(pad_reflect, (9, 3, 1021, 1019), "float16", width=13),
        job(transpose, (4099, 3001)),
        job(transpose, (7001, 6007), "uint8", name="transpose_bytes"),
        job(transpose, (2999, 4001, 3), "uint8", name="transpose_pixels", axes=(1, 0, 2)),
        job(transpose, (17, 61, 111, 113), "float64", name="nchw_to_nhwc", axes=(0, 2, 3, 1)),
        job(transpose, (5, 1079, 1917, 4), "uint8", name="hwc_to_chw", axes=(0, 3, 1, 2)),
        job(transpose, (5, 3, 1079, 1917), "int16", name="chw_to_hwc", axes=(0, 2, 3, 1)),
        job(letterbox, (1213, 1917, 4), "uint8"),
        job(vit_patches, (129, 3, 238, 238), "float16", patch=14),
        job(pixel_shuffle, (3, 243, 127, 125), factor=3),
        job(yolo_focus, (31, 3, 638, 642), "uint8"),
        job(swin_shift, (63, 55, 55, 93), "float16", window=5),
        job(im2col, (3, 61, 55, 57), k=5),
        job(col2im, (3, 61 * 25, 55 * 57), sums=True, k=5, size=(55, 57)),
        job(window_transpose, (3, 29, 111, 113, 5, 5), "uint8", sums=True),
        job(window_transpose, (5, 29, 111, 113, 3, 3), name="window_transpose_floats", sums=True),
        job(overlap_add, (13, 1001, 600), "float64", sums=True, hop=150),
        job(stitch_3d, (3, 5, 4, 7, 50, 50, 50), sums=True),
    ]


def cached():
    """The 17 jobs at about a megabyte each."""
    return [
        job(strided_slice, (1, 16, 128, 128)),
        job(crop, (1, 4, 224, 224)),
        job(pad_constant, (1, 12, 112, 112)),
        job(pad_reflect, (1, 3, 192, 192)),
        job(transpose, (384, 384)),
        job(transpose, (1, 64, 48, 48), name="nchw_to_nhwc", axes=(0, 2, 3, 1)),
        job(transpose, (1, 360, 480, 3), "uint8", name="hwc_to_chw", axes=(0, 3, 1, 2)),
        job(letterbox, (216, 320, 3), "uint8"),
        job(vit_patches, (1, 3, 224, 224)),
        job(pixel_shuffle, (1, 32, 64, 64)),
        job(yolo_focus, (1, 3, 224, 224)),
        job(swin_shift, (1, 42, 42, 96)),
        job(im2col, (1, 8, 56, 56)),
        job(col2im, (1, 72, 3136), sums=True),
        job(window_transpose, (1, 8, 112, 112, 3, 3), "uint8", sums=True),
        job(overlap_add, (1, 200, 1024), sums=True),
        job(stitch_3d, (1, 3, 3, 3, 16, 16, 16), sums=True),
    ]
