"""The few words in which the jobs are written, as each contender would ordinarily say them."""

import functools
import itertools

import numpy as np

import restride as rs


class NumPy:
    """Also CuPy, given that module."""

    def __init__(self, module=np):
        self.xp = module

    def array(self, values):
        return self.xp.asarray(values)

    def finish(self, x):
        return self.xp.ascontiguousarray(x)

    def permute(self, x, axes):
        return x.transpose(axes)

    def backward_by_two(self, x):
        return x[..., ::-2]

    def reverse_last(self, x):
        return x[..., ::-1]

    def to_float(self, x):
        return x.astype("float32")

    def join(self, parts, axis):
        return self.xp.concatenate(parts, axis)

    def roll(self, x, shifts, axes):
        return self.xp.roll(x, shifts, axes)

    def pad(self, x, widths, value=0):
        return self.xp.pad(x, widths, constant_values=value)

    def reflect(self, x, width):
        return self.xp.pad(x, [(0, 0), (0, 0), (width, width), (width, width)], "reflect")

    def taps_first(self, x, k):
        """Windows of the last two axes, as (n, c, k, k, h, w)."""
        return self.xp.lib.stride_tricks.sliding_window_view(x, (k, k), (2, 3)).transpose(0, 1, 4, 5, 2, 3)

    def zeros(self, like, shape):
        return self.xp.zeros(shape, like.dtype)

    def place(self, shape, parts):
        """The sum of `(slices, values)` pairs, each added in place to an array of zeros."""
        total = None
        for where, values in parts:
            total = self.zeros(values, shape) if total is None else total
            view = total[where]
            view += values
        return total

    def fold(self, x, size, stride, padding):
        """A loop over the taps, the windows or the hops, whichever is shortest."""
        rank = len(size)
        lead, counts, window = x.shape[: -2 * rank], x.shape[-2 * rank : -rank], x.shape[-rank:]
        if rank == 1 and window[0] % stride == 0 and not padding:
            hops = x.reshape(*lead, counts[0], -1, stride)
            parts = (((..., slice(j, j + counts[0]), slice(None)), hops[..., j, :]) for j in range(hops.shape[-2]))
            return self.place((*lead, size[0] // stride, stride), parts).reshape(*lead, -1)
        whole = (slice(None),) * rank
        if np.prod(window) <= np.prod(counts):
            parts = (
                ((..., *[slice(t, t + (n - 1) * stride + 1, stride) for t, n in zip(tap, counts)]), x[(..., *tap)])
                for tap in itertools.product(*map(range, window))
            )
        else:
            parts = (
                ((..., *[slice(i * stride, i * stride + w) for i, w in zip(at, window)]), x[(..., *at, *whole)])
                for at in itertools.product(*map(range, counts))
            )
        total = self.place((*lead, *[n + 2 * padding for n in size]), parts)
        return total[(..., *[slice(padding, padding + n) for n in size])]

    def slice_gradient(self, function, shape, gradient):
        total = self.zeros(gradient, shape)
        function(self, total)[...] = gradient
        return total


class Restride(NumPy):
    def finish(self, x):
        return x

    def fold(self, x, size, stride, padding):
        return rs.fold(x, size, stride, padding=padding)

    def slice_gradient(self, function, shape, gradient):
        return _pullback(function, shape, gradient.dtype)(gradient)[0]


@functools.cache
def _pullback(function, shape, dtype):
    anything = rs.broadcast_to(rs.lazy(np.zeros((), dtype)), shape)
    return rs.vjp(lambda x: function(Restride(), x), anything)[1]


class Jax(NumPy):
    def __init__(self):
        import jax

        jax.config.update("jax_enable_x64", True)
        self.jax, self.xp = jax, jax.numpy

    def finish(self, x):
        return x

    def taps_first(self, x, k):
        h, w = x.shape[2] - k + 1, x.shape[3] - k + 1
        return self.xp.stack([x[:, :, u : u + h, v : v + w] for u in range(k) for v in range(k)], 2)

    def place(self, shape, parts):
        terms = []
        for (_, *where), values in parts:
            spans = [axis.indices(n) for axis, n in zip(where, shape[-len(where) :])]
            widths = [(start, n - stop, step - 1) for (start, stop, step), n in zip(spans, shape[-len(where) :])]
            terms.append(
                self.jax.lax.pad(values, values.dtype.type(0), [(0, 0, 0)] * (len(shape) - len(where)) + widths)
            )
        return sum(terms[1:], terms[0])

    def slice_gradient(self, function, shape, gradient):
        return self.jax.vjp(lambda x: function(self, x), self.xp.zeros(shape, gradient.dtype))[1](gradient)[0]


class Torch(NumPy):
    def __init__(self, device="cpu"):
        import torch

        self.xp, self.device = torch, device

    def array(self, values):
        return self.xp.from_numpy(values).to(self.device)

    def finish(self, x):
        return x.contiguous()

    def permute(self, x, axes):
        return x.permute(axes)

    def backward_by_two(self, x):
        return x[..., (x.shape[-1] - 1) % 2 :: 2].flip(-1)

    def reverse_last(self, x):
        return x.flip(-1)

    def to_float(self, x):
        return x.float()

    def join(self, parts, axis):
        return self.xp.cat(parts, axis)

    def pad(self, x, widths, value=0):
        return self.xp.nn.functional.pad(x, [width for pair in widths[::-1] for width in pair], value=value)

    def reflect(self, x, width):
        return self.xp.nn.functional.pad(x, [width] * 4, "reflect")

    def taps_first(self, x, k):
        return x.unfold(2, k, 1).unfold(3, k, 1).permute(0, 1, 4, 5, 2, 3)

    def zeros(self, like, shape):
        return like.new_zeros(shape)

    def slice_gradient(self, function, shape, gradient):
        total = self.zeros(gradient, shape)
        total[:, ::2, 1:-1, (shape[-1] - 1) % 2 :: 2] = gradient.flip(-1)
        return total
