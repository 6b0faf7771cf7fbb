"""Scans, small products and costly functions under `fuse`, beside their plain selves: `python -m benchmarks.scans`."""

import argparse

import numpy as np
import torch
import torch.nn.functional as F

import restride as rs
from benchmarks import race

MATRIX = np.float32([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])


def _random(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def _tensor(*shape):
    return torch.from_numpy(_random(*shape) * 8 - 4)


def floyd_warshall(distances):
    for k in range(len(distances)):
        distances = np.minimum(distances, np.add.outer(distances[:, k], distances[k]))
    return distances


def drawdown(returns):
    wealth = np.cumprod(1 + (returns - 0.5) / 100, axis=1)
    return 1 - wealth / np.maximum.accumulate(wealth, axis=1)


JOBS = {
    "cumsum down the rows": lambda: (lambda x: x.cumsum(0), _random(1200, 1600)),
    "cumsum along the rows": lambda: (lambda x: x.cumsum(1), _random(1200, 1600)),
    "cumsum along rows of pixels": lambda: (lambda x: x.cumsum(1), _random(1200, 1600, 3)),
    "cumsum of one long signal": lambda: (lambda x: np.cumsum(x * x), _random(2_000_000)),
    "drawdown": lambda: (drawdown, _random(1000, 2500)),
    "colour matrix": lambda: (lambda x: np.clip(x @ MATRIX.T + 0.5, 0, 1), _random(1200, 1600, 3)),
    "Floyd-Warshall": lambda: (floyd_warshall, _random(400, 400)),
    "nanstd": lambda: (lambda x: np.nanstd(x, 0), np.where(_random(1200, 1600) < 0.1, np.nan, _random(1200, 1600))),
    "isin": lambda: (lambda x: np.isin(x, [1, 5, 7]), (_random(1200, 1600) * 20).astype(np.int32)),
    "PyTorch's cumsum": lambda: (lambda x: (x * x).cumsum(1), _tensor(1200, 1600)),
    "PyTorch's GELU": lambda: (lambda x: F.gelu(x + 1), _tensor(1200, 1600)),
    "PyTorch's power": lambda: (lambda x: x.abs() ** 2.2, _tensor(1200, 1600)),
}
"""Each gives a callable and its argument."""


def measure(name, rounds, warm_seconds):
    """The plain time, and the gain once warm."""
    plain, x = JOBS[name]()
    fused = rs.fuse(plain)
    race.warm_up(lambda: fused(x), warm_seconds)
    np.testing.assert_allclose(rs.fuse(plain, strict=True)(x), plain(x), rtol=1e-5, atol=1e-5)
    ratios, ours = race.race({"plain": lambda: plain(x)}, lambda: fused(x), rounds)
    return ratios["plain"] * ours, ratios["plain"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[*JOBS], help="the beginnings of names")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--warm-seconds", type=float, default=3)
    options = race.parse_options(parser)
    race.print_row("job", "plain, ms", "gain", header=True)
    for name in [name for name in JOBS if name.startswith(tuple(options.only))]:
        seconds, gain = measure(name, options.rounds, options.warm_seconds)
        race.print_row(name, seconds * 1e3, gain)


if __name__ == "__main__":
    main()
