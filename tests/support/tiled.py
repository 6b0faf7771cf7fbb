"""What `map_tiles` means, as a plain loop over tiles; and a source that records what is read of it."""

import itertools
import math

import numpy as np
import oracle


class Recording:
    """Wraps any array that can be sliced."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.reads = []

    def __getitem__(self, key):
        self.reads.append(tuple(range(extent)[part] for extent, part in zip(self.shape, key, strict=True)))
        return self.array[key]

    @property
    def cells_read(self):
        return sum(math.prod(map(len, region)) for region in self.reads)

    def mask(self):
        """Where anything was read, for an array that is small."""
        seen = np.zeros(self.shape, bool)
        for region in self.reads:
            seen[np.ix_(*region)] = True
        return seen


def cut(x, corner, window, axis, mode, fill):
    for a, start, w, name in zip(axis, corner, window, mode or ["constant"] * len(axis)):
        widths = [(0, 0)] * x.ndim
        widths[a] = max(-start, 0), max(start + w - x.shape[a], 0)
        x = np.pad(x, widths, name, **({"constant_values": fill} if name == "constant" else {}))
        x = x.take(range(max(start, 0), max(start, 0) + w), a)
    return x[None]


def is_selected(where, x, corner, window, axis, periodic):
    """Both are stretched to a grid on which their cells are whole."""
    for position, (a, start, w) in enumerate(zip(axis, corner, window)):
        coarse, n = where.shape[position], x.shape[a]
        cells = range(start * coarse, (start + w) * coarse)
        cells = [cell % (n * coarse) for cell in cells if a in periodic or 0 <= cell < n * coarse]
        where = where.repeat(n, position).take(cells, position).any(position, keepdims=True)
    return where.any()


def map_tiles(
    fn,
    x,
    window,
    overlap,
    axis,
    edge="shift",
    reduce="mean",
    weights=None,
    margin=None,
    mode=None,
    fill=0,
    where=None,
    empty=0,
):
    """Every argument has one entry for each tiled axis. `weights` have the shape of what `fn` makes of a window."""
    margin = margin or [0] * len(axis)
    starts, periodic = {}, set()
    for a, w, o, m, name in zip(axis, window, overlap, margin, mode or [None] * len(axis)):
        n = x.shape[a]
        starts[a] = [-((w - n) // 2)] if n < w else oracle.window_starts(n, w, w - o, 1, (0, 0), edge)[0]
        if name == "wrap" and o and n:
            periodic.add(a)
            if n == w or n > w - 2 * m:  # a ring of tiles, laid out once before the axis and once on it
                starts[a] = [turn + start - m for turn in (-n, 0) for start in range(0, n, w - o)]
    weights = oracle._aligned(weights, axis, x.ndim)
    terms = []
    for corner in itertools.product(*[starts[a] for a in sorted(axis)]):
        corner = [dict(zip(sorted(axis), corner))[a] for a in axis]
        (tile,) = fn(cut(x, corner, window, axis, mode, fill))
        shape, cells, taps = list(tile.shape), [slice(None)] * x.ndim, [slice(None)] * x.ndim
        for a, w, m, start in zip(axis, window, margin, corner):
            n, made = x.shape[a], tile.shape[a]
            if m and made == w - 2 * m:
                shape[a], origin, first, stop = (
                    (n, start + m, 0, made) if a in periodic else (n - 2 * m, start, 0, made)
                )
            elif a in periodic:
                shape[a], origin, first, stop = n * made // w, start * made // w, m * made // w, made - m * made // w
            else:
                shape[a], origin = math.ceil(n * made / w), start * made // w
                first, stop = (m * made // w if start > 0 else 0), made - (m * made // w if start + w < n else 0)
            first, stop = max(first, -origin), min(stop, shape[a] - origin)
            stop = max(first, stop)
            taps[a], cells[a] = slice(first, stop), slice(origin + first, origin + stop)
        if where is None or is_selected(where, x, corner, window, axis, periodic):
            terms.append((tuple(cells), tile[tuple(taps)], tuple(taps)))
    return oracle.merge(terms, tuple(shape), tile.dtype, reduce, weights, empty)


def random_case(rng):
    """A function, an array and options, with the expected result."""
    rank = rng.randint(1, 3)
    axis = rng.sample(range(rank), rng.randint(1, rank))
    kind = rng.choice(["same", "same", "valid", "double"])
    window = [rng.randint(1, 7) for _ in axis]
    overlap = [rng.randrange(w) if rng.random() < 0.8 else 0 for w in window]
    margin = [rng.randint(0, o // 2) if rng.random() < 0.6 else 0 for o in overlap]
    shape = [rng.randint(1, 3) for _ in range(rank)]
    for a, m in zip(axis, margin):
        shape[a] = rng.randint(2 * m if kind == "valid" else rng.random() < 0.95, (30, 14, 8)[len(axis) - 1])
    dtype = np.dtype(rng.choice(["float32", "float32", "float16", "float64", "uint8", "int64", "uint64"]))
    reduce = rng.choice(["mean", "mean", "mean", "sum", "max", "min", "last"])

    def fn(batch):
        # Mirrored, so that tiles disagree wherever they overlap.
        batch = np.flip(batch, [a + 1 for a in axis])
        for a, m in zip(axis, margin):
            if kind == "valid":
                batch = batch.take(range(m, batch.shape[a + 1] - m), a + 1)
            elif kind == "double":
                batch = batch.repeat(2, a + 1)
        return batch

    generator = np.random.default_rng(rng.randrange(2**32))
    weights = None
    if (reduce == "mean" or (reduce == "sum" and dtype.kind == "f")) and rng.random() < 0.5:
        made = [{"same": w, "valid": w - 2 * m, "double": 2 * w}[kind] for w, m in zip(window, margin)]
        weights = generator.integers(0, 4, made).astype(np.float32)
    if dtype.kind == "f":
        x = generator.uniform(-100, 100, shape).astype(dtype)
    else:
        x = generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        x = x if weights is None else x % 200
    options = {"window": window, "overlap": overlap, "axis": axis, "margin": margin, "weights": weights}
    options |= {"edge": rng.choice(["shift", "shift", "pad", "drop"]), "reduce": reduce}
    return fn, x, options, map_tiles(fn, x, **options)
