"""Random functions that take any size, each called on many: `python -m tests.support.sizeless --programs 1000`.

Each call has new extents, strides and scalars, so symbolic kernels and recipes serve most of them. Extents are close
together, and often equal or 1, so that a guard that is missing shows.
"""

import contextlib
import math
import random
import warnings

import numpy as np
from fuzz import guarded, schedule_like_large_work

import restride as rs
from tests.support import differential, programs

CALLS = 24

STEPS = (
    "x.transpose(np.roll(range(x.ndim), 1))", "np.swapaxes(x, {axis}, {axis})", "np.flip(x, {axis})",
    "x[k:]", "x[..., :-1:2]", "x[k : k + 5]", "x[..., ::-3]", "x[len(x) // 3 :]",
    "x[..., j - 2 :]", "x[k % len(x)][None]",
    "x[: int(len(x) * f) + 1]", "x[..., : max(1, min(j, x.shape[-1] // 2))]",
    "np.pad(x, {width}, {mode})", "np.pad(x, [(0, -n % 4) for n in x.shape])", "np.pad(x, (k, j), constant_values=7)",
    "np.pad(x, [(0, math.ceil(n / 8) * 8 - n) for n in x.shape], 'edge')",
    "np.roll(x, k - j, {axis})", "np.concatenate([x, x[::-1]], {axis})", "np.stack([x, -x], -1).reshape(len(x), -1)",
    "x.reshape(-1, x.shape[-1])", "x.reshape(x.shape[::-1])", "x[: len(x) // 2 * 2].reshape(-1, 2, x.shape[-1])",
    "np.repeat(x, 2, {axis})", "np.tile(x, 2)", "np.diff(x, axis={axis})", "x.sum({axis}, keepdims=True) + x",
    "x.max({axis}, keepdims=True)", "np.atleast_2d(x.min({axis}))", "np.atleast_2d((x > 8).any({axis}))",
    "x.ravel()[None]", "x.T", "x.argmax({axis}, keepdims=True)", "x - x.min()", "x.astype({dtype})",
    "np.lib.stride_tricks.sliding_window_view(x, 2, {axis}).max(-1)", "np.where(x > k, x, x * 2)",
    "x * k", "x / len(x)",
    "np.clip(x * f, 0, j)", "x + np.arange(x.shape[-1])", "x if x.shape[0] > x.shape[-1] else x[::-1]",
    "onto_canvas(x, k)", "erased(x, k, j)", "np.ascontiguousarray(x)",
    "rs.resize(x, 9, axis={axis}, method='nearest')", "rs.resize(x, len(x) + j, axis=0, method='nearest')",
    "rs.resize(x.astype(np.float32), (11, 20), axis=(0, -1), method={method}, antialias=True)",
    "rs.resize(x.astype(np.uint8), round(x.shape[-1] * f) + 1, axis=-1, method={method})",
)  # fmt: skip


def onto_canvas(x, k):
    canvas = np.full((len(x) + 3, *x.shape[1:]), 5, x.dtype)
    canvas[k % 4 : k % 4 + len(x)] = x
    return canvas


def erased(x, k, j):
    x = x.copy()
    x[k : k + 3, ..., j:] = 0
    return x


NAMES = {"np": np, "rs": rs, "math": math, "onto_canvas": onto_canvas, "erased": erased}


def random_source(rng):
    def step():
        text = rng.choice(STEPS).replace("{axis}", rng.choice(["0", "-1", "1 % x.ndim"]), 1)
        return text.format(
            axis=rng.choice([0, -1]),
            width=rng.choice([1, 2, (0, 3)]),
            mode=repr(rng.choice(["constant", "edge", "reflect", "wrap"])),
            dtype=rng.choice(["np.float32", "np.int16", "np.float64"]),
            method=repr(rng.choice(["linear", "cubic", "area"])),
        )

    steps = [step() for _ in range(rng.randint(1, 3))]
    # Sums of anything but small whole numbers would depend on their order.
    exact = [text for at, text in enumerate(steps) if ".sum(" not in text or at == 0]
    body = "".join(f"    x = {text}\n" for text in exact)
    return f"arguments = None\ndef program(x, k, j, f):\n{body}    return x, x.shape[0] + k\n"


def maker_of_arguments(rng):
    dtype, layout = rng.choice(["uint8", "int16", "float32", "float64"]), rng.choice(programs.Writer.LAYOUTS)
    spreads = [rng.choice([(3, 3), (1, 6), (8, 14), (8, 14), (30, 90)]) for _ in range(rng.choice([2, 2, 3]))]
    integer = rng.choice([int, int, np.int64])

    def arguments(seed):
        draw = random.Random(seed)
        x = programs.sample(np.random.default_rng(seed), [draw.randint(*spread) for spread in spreads], dtype)
        x = guarded(draw, eval(layout.format("x"), {"np": np, "x": x}))
        return x, integer(draw.randint(0, 4)), draw.randint(1, 6), draw.uniform(0.3, 1.5)

    return arguments


def check_program(seed, describe=False, new_sizes=True):
    rng = random.Random(seed)
    program, arguments = programs.Program(random_source(rng)), maker_of_arguments(rng)
    function, _ = program.load(NAMES)
    as_large = schedule_like_large_work(rng, rng.choice([16, 32, 64])) if seed % 2 else contextlib.nullcontext()

    def plain(*given):
        with rs.config(backend="numpy"):
            return function(*given)

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), as_large:
        try:
            calls = range(seed, seed + CALLS) if new_sizes else [seed] * CALLS
            differential.compare(rs.fuse(function), plain, arguments, calls, zero_signs=False)
        except Exception as error:
            error.add_note(f"# seed {seed}\n{program.source}")
            raise
        return differential.how_it_fuses(function, arguments(0), {}) if describe else None


if __name__ == "__main__":
    programs.run_many(check_program, __doc__)
