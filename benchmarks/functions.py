"""Unchanged NumPy functions under `fuse`, beside their plain selves and JAX: `python -m benchmarks.functions`."""

import argparse
import functools
import math
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import restride as rs
from benchmarks import race

PALETTE = np.random.default_rng(1).integers(0, 256, (20, 3), np.uint8)


def mosaic(a, b, c, d):
    height, width, _ = a.shape
    canvas = np.full((2 * height + 48, 2 * width + 48, 3), 114, np.uint8)
    for place, image in enumerate((a, b, c, d)):
        top, left = 16 + place // 2 * (height + 16), 16 + place % 2 * (width + 16)
        canvas[top : top + height, left : left + width] = image
    return canvas


def mosaic_in_jax(a, b, c, d):
    height, width, _ = a.shape
    canvas = jnp.full((2 * height + 48, 2 * width + 48, 3), 114, jnp.uint8)
    for place, image in enumerate((a, b, c, d)):
        top, left = 16 + place // 2 * (height + 16), 16 + place % 2 * (width + 16)
        canvas = canvas.at[top : top + height, left : left + width].set(image)
    return canvas


def standardise(image):
    return (image - image.mean(axis=(0, 1))) / image.std(axis=(0, 1))


def mean_pool(x):
    channels, height, width = x.shape
    return x.reshape(channels, height // 2, 2, width // 2, 2).mean(axis=(2, 4))


def rolling_maximum(x):
    return sliding_window_view(x, 16).max(axis=-1)


def rolling_maximum_in_jax(x):
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (16,), (1,), "VALID")


def select(mask, a, b, np=np):
    return np.where(mask, a, b).astype(np.float32)


def colour_classes(scores, palette=PALETTE):
    return palette[scores.argmax(axis=0)]


def decibels(power, np=np):
    return 10 * np.log10(np.maximum(power, 1e-10))


def jobs(megabytes):
    """For each name: the NumPy function, the same in JAX, and a maker of about `megabytes` of arguments."""
    generator = np.random.default_rng(0)

    def square(bytes_per_pixel):
        return (max(math.isqrt(int(megabytes * 1e6) // bytes_per_pixel) // 2 * 2, 4),) * 2

    def floats(*shape):
        return generator.random(shape, np.float32)

    def pixels(*shape):
        return generator.integers(0, 256, shape, np.uint8)

    return {
        "mosaic": (mosaic, mosaic_in_jax, lambda: [pixels(*square(12), 3) for _ in range(4)]),
        "standardise": (standardise, standardise, lambda: [floats(*square(12), 3)]),
        "mean_pool": (mean_pool, mean_pool, lambda: [floats(3, *square(12))]),
        "rolling_maximum": (rolling_maximum, rolling_maximum_in_jax, lambda: [floats(math.prod(square(4)))]),
        "where": (
            select,
            functools.partial(select, np=jnp),
            lambda: [pixels(*square(3)) > 127, pixels(*square(3)), pixels(*square(3))],
        ),
        "argmax_palette": (
            colour_classes,
            lambda scores: colour_classes(scores, jnp.asarray(PALETTE)),
            lambda: [floats(20, *square(80))],
        ),
        "decibels": (decibels, functools.partial(decibels, np=jnp), lambda: [floats(*square(4))]),
    }


def measure(function, in_jax, arguments, rounds, strict):
    """The times of plain NumPy and of JAX as multiples of ours, and ours in seconds."""
    fused, jitted, on_device = rs.fuse(function, strict=strict, views=False), jax.jit(in_jax), jax.device_put(arguments)
    calls = {"NumPy": lambda: function(*arguments), "JAX": lambda: jitted(*on_device).block_until_ready()}
    ours = functools.partial(fused, *arguments)
    race.warm_up(ours)
    # NumPy's own float32 sums drift on large inputs, so the reference is computed in float64.
    expected = function(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in arguments))
    for name, call in {"restride": ours, "JAX": calls["JAX"]}.items():
        np.testing.assert_allclose(call(), expected, rtol=1e-3, atol=1e-3, err_msg=name)
    return race.race(calls, ours, rounds)


def small_call(rounds, strict):
    """A warm call on a small array."""
    scale = 0.5

    def crop_and_scale(x):
        return x[1:-1, ::-1].T * scale

    ratios, seconds = measure(crop_and_scale, crop_and_scale, [np.ones((16, 16), np.float32)], rounds, strict)
    print(
        f"\nA small cached call{' under strict=True' * strict} takes {seconds * 1e6:.1f} us: "
        f"{1 / ratios['JAX']:.2f}x a JAX call, and {1 / ratios['NumPy']:.2f}x the plain function."
    )


def main():
    names = [*jobs(0), "small_call"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--megabytes", nargs="+", type=float, default=[4, 25, 100])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--strict", action="store_true", help="always run the plan")
    options = race.parse_options(parser)
    race.print_row("job", "MB", "restride, ms", "NumPy / restride", "JAX / restride", header=True)
    rows = []
    for name in (name for name in options.only if name != "small_call"):
        for megabytes in options.megabytes:
            function, in_jax, make_arguments = jobs(megabytes)[name]
            ratios, seconds = measure(function, in_jax, make_arguments(), options.rounds, options.strict)
            rows.append((ratios["NumPy"], ratios["JAX"]))
            race.print_row(name, f"{megabytes:g}", seconds * 1e3, *rows[-1])
    if rows:
        race.print_row("geometric mean", "", "", *map(statistics.geometric_mean, zip(*rows)))
    if "small_call" in options.only:
        small_call(options.rounds, strict=False)
        small_call(options.rounds, strict=True)


if __name__ == "__main__":
    main()
