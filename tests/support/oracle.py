"""What each operation means, in NumPy and plain index arithmetic. Nothing here uses restride."""

import itertools
from fractions import Fraction

import numpy as np


def assert_same(actual, expected, note=""):
    """Equal shape, dtype and bits, except that any NaN matches any other."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        actual.shape,
        actual.dtype,
        expected.shape,
        expected.dtype,
        note,
    )
    if expected.dtype.hasobject:
        assert actual.tolist() == expected.tolist(), note
    elif actual.tobytes() != expected.tobytes():
        wide = np.clongdouble if expected.dtype.kind in "fc" or "float" in expected.dtype.name else expected.dtype
        actual, expected = (
            a.astype(np.float32) if a.dtype.kind == "V" and wide is np.clongdouble else a for a in (actual, expected)
        )
        np.testing.assert_array_equal(actual, expected, err_msg=str(note))
        if expected.dtype.kind == "f" and "clip" not in str(note):
            zeros = expected == 0
            np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), err_msg=str(note))


def pad(x, widths, mode="constant", value=0):
    x = x[(*(slice(max(-a, 0), n - max(-b, 0)) for (a, b), n in zip(widths, x.shape)), ...)]
    for axis, (before, after) in enumerate(widths):
        before, after, n = max(before, 0), max(after, 0), x.shape[axis]
        cells = np.arange(-before, n + after)
        if mode == "constant":
            padded = np.full((*x.shape[:axis], len(cells), *x.shape[axis + 1 :]), value, x.dtype)
            padded[(slice(None),) * axis + (slice(before, before + n),)] = x
            x = padded
        elif before or after:
            period = {"edge": 1, "wrap": n, "symmetric": 2 * n, "reflect": max(2 * n - 2, 1)}[mode]
            phase = cells % period
            mirrored = np.where(phase < n, phase, period - phase - (mode == "symmetric"))
            x = x.take(cells.clip(0, n - 1) if mode == "edge" else mirrored, axis)
    return x


def window_starts(size, window, stride, dilation, padding, edge):
    """The starts within the padded axis, and the padding after it."""
    span, padded = (window - 1) * dilation + 1, size + sum(padding)
    starts = list(range(0, padded - span + 1, stride))
    if edge == "shift" and starts[-1] != padded - span:
        starts.append(padded - span)
    following = len(starts) * stride
    if edge == "pad" and (not starts or (starts[-1] + span < padded and following < padding[0] + size)):
        starts.append(following)
    return starts, max(starts[-1] + span - size - padding[0], padding[1])


def unfold(x, window, stride, dilation, padding, axis, edge="drop", mode="constant", fill=0):
    widths, cells = [(0, 0)] * x.ndim, []
    for a, w, s, d, p in zip(axis, window, stride, dilation, padding):
        starts, after = window_starts(x.shape[a], w, s, d, p, edge)
        widths[a] = (p[0], after)
        cells.append(np.add.outer(starts, np.arange(w) * d))
    x = pad(x, widths, mode, fill)
    for a, index in zip(axis, cells):
        x = np.moveaxis(x.take(index, a), a + 1, -1)
    return x


def merge(windows, shape, dtype, reduce, weights, fill):
    """Combine `(cells, values, tap)` triples in order, where `cells` index the result and `tap` the weights."""
    if reduce == "mean" and weights is not None and dtype.kind in "iu" and dtype.itemsize == 8:
        return _weighted_mean_by_halves(list(windows), shape, dtype, weights, fill)
    half = "float16" in dtype.name
    exact = reduce == "mean" and dtype.kind in "biu"
    wide = np.float32 if half else (object if weights is None else np.float64) if exact else dtype
    total, divisor, covered = (
        np.zeros(shape, wide),
        np.zeros(shape, np.zeros(0, wide).real.dtype if not exact else wide),
        np.zeros(shape, bool),
    )
    for cells, values, tap in windows:
        values = values.astype(wide)
        weight = 1 if weights is None else weights[tap].astype(divisor.dtype)
        if reduce in ("sum", "mean"):
            total[cells] += values if weights is None else values * weight
            divisor[cells] += np.asarray(weight).astype(divisor.dtype)
        else:
            combined = (
                values if reduce == "last" else {"max": np.maximum, "min": np.minimum}[reduce](total[cells], values)
            )
            total[cells] = np.where(covered[cells], combined, values)
        covered[cells] = True
    if reduce == "mean":
        covered = divisor != 0
        divisor[~covered] = 1
        if wide is object:
            total = np.array(
                [round(Fraction(int(a), int(b))) for a, b in zip(total.flat, divisor.flat)], object
            ).reshape(shape)
        elif exact and dtype.kind != "b":
            total = np.rint(total / divisor).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        else:
            total = np.rint(total / divisor) if exact else total / divisor
    return np.where(covered, total.astype(dtype), np.array(fill, dtype))


def _weighted_mean_by_halves(windows, shape, dtype, weights, fill):
    """64-bit integers are averaged in float64 in two halves, and a high half that all share is kept as it is."""
    result, limits, shares = np.full(shape, fill, dtype), np.iinfo(dtype), {}
    places = np.arange(result.size).reshape(shape)
    for cells, values, tap in windows:
        for place, value, weight in zip(
            *[a.ravel().tolist() for a in np.broadcast_arrays(places[cells], values, weights[tap])]
        ):
            shares.setdefault(place, []).append((round(float(value) / 2**32), value, float(weight)))
    for place, parts in shares.items():
        high = low = divisor = 0.0
        for half, value, weight in parts:
            high, low, divisor = high + half * weight, low + (value - half * 2**32) * weight, divisor + weight
        if divisor:
            halves = {half for half, _, weight in parts if weight}
            high, low = halves.pop() if len(halves) == 1 else high / divisor, low / divisor
            whole = round(high + low / 2**32)
            mean = whole * 2**32 + round((high - whole) * 2**32 + low)
            result.flat[place] = min(max(mean, limits.min), limits.max)
    return result


def fold(x, size, stride, dilation, padding, axis, edge="drop", reduce="sum", weights=None, fill=0):
    rank = x.ndim - len(axis)
    shape, window = list(x.shape[:rank]), x.shape[rank:]
    starts = []
    for a, n, w, s, d, p in zip(axis, size, window, stride, dilation, padding):
        shape[a] = n
        starts.append([start - p[0] for start in window_starts(n, w, s, d, p, edge)[0]])
    order = np.argsort(axis)

    def windows():
        for ordered in itertools.product(*(range(len(starts[i])) for i in order)):
            position = dict(zip(order, ordered))
            picked = x[tuple(position[axis.index(a)] if a in axis else slice(None) for a in range(rank))]
            picked = np.moveaxis(picked, range(rank - len(axis), rank), axis)
            yield _placed(picked, [starts[i][position[i]] for i in range(len(axis))], dilation, size, axis)

    return merge(windows(), tuple(shape), x.dtype, reduce, _aligned(weights, axis, rank), fill)


def paste(x, starts, size, axis, reduce="sum", weights=None, fill=0):
    shape = [size[axis.index(a)] if a in axis else n for a, n in enumerate(x.shape[1:])]
    windows = (_placed(crop, start, [1] * len(axis), size, axis) for crop, start in zip(x, starts.tolist()))
    return merge(windows, tuple(shape), x.dtype, reduce, _aligned(weights, axis, x.ndim - 1), fill)


def _aligned(weights, axis, rank):
    if weights is None:
        return None
    return np.moveaxis(weights.reshape(weights.shape + (1,) * (rank - len(axis))), range(len(axis)), axis)


def _placed(window, start, dilation, size, axis):
    cells, taps = [slice(None)] * window.ndim, [slice(None)] * window.ndim
    for a, first, d, n in zip(axis, start, dilation, size):
        inside = [tap for tap in range(window.shape[a]) if 0 <= first + tap * d < n]
        taps[a] = slice(inside[0], inside[-1] + 1) if inside else slice(0)
        cells[a] = slice(first + inside[0] * d, first + inside[-1] * d + 1, d) if inside else slice(0)
    return tuple(cells), window[tuple(taps)], tuple(taps)


def crops(x, starts, size, axis, bounds):
    shape = [size[axis.index(a)] if a in axis else n for a, n in enumerate(x.shape)]
    result = np.zeros((len(starts), *shape), x.dtype)
    for crop, start in zip(result, starts.tolist()):
        if bounds == "clamp":
            start = [min(max(s, 0), x.shape[a] - w) for s, a, w in zip(start, axis, size)]
        cells, _, taps = _placed(crop, start, [1] * len(axis), [x.shape[a] for a in axis], axis)
        crop[taps] = x[cells]
    return result
