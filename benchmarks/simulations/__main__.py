"""Simulation kernels under `fuse`, beside NumPy, JAX and Numba. Figures are gains over NumPy."""

import argparse
import copy
import statistics
import time

import numpy as np

import restride as rs
from benchmarks import race
from benchmarks.programs import heat
from benchmarks.simulations.jobs import JOBS

SIZES = {"cache": 8e6, "memory": 500e6}


def in_place(function, arguments):
    return lambda: (function(*arguments), *arguments)


def contenders(kernel, arguments, peers):
    """Each gives the result, and then the arguments as they are afterwards."""
    found = {"restride": in_place(rs.fuse(kernel), copy.deepcopy(arguments))}
    if "JAX" in peers:
        from benchmarks.simulations import jax_port

        found["JAX"] = jax_port.ported(kernel, copy.deepcopy(arguments))
    if "Numba" in peers:
        from benchmarks.simulations import numba_port

        if hasattr(numba_port, kernel.__name__):
            found["Numba"] = in_place(getattr(numba_port, kernel.__name__), copy.deepcopy(arguments))
    return found


def check(got, expected):
    """Nearly all cells, since JAX contracts its arithmetic and some kernels magnify last bits."""
    for ours, plain in zip(got, expected, strict=True):
        if isinstance(plain, np.ndarray):
            assert np.isclose(np.ravel(ours)[::7], plain.ravel()[::7], rtol=1e-4, atol=1e-8).mean() > 0.999


def seconds_of(call):
    """Of one call, among as many as fill some milliseconds."""
    time.sleep(0.02)
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < 0.1:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls


def measure(name, size, options):
    kernel, make = JOBS[name]
    arguments = make(size)
    calls, plain = contenders(kernel, arguments, options.peers), in_place(kernel, arguments)
    expected = plain()
    for call in calls.values():
        check(call(), expected)
    race.warm_up(calls["restride"], options.warm_seconds)
    ratios, seconds = race.race(calls, plain, options.rounds, seconds_of)
    return seconds, {name: 1 / ratio for name, ratio in ratios.items()}


def report_time_steps(options):
    """On a grid of 500 MB: 16 steps in one call, beside 16 calls of one step."""
    grid, fused = np.random.default_rng(0).random((7900, 7900)), rs.fuse(heat)
    together, apart = lambda: fused(grid, 16), lambda: [fused(grid, 1) for _ in range(16)]
    for call in (together, apart):
        race.warm_up(call, options.warm_seconds / 2)
    ratios, seconds = race.race({"apart": apart}, together, options.rounds, seconds_of)
    print(f"16 time steps in one call take {seconds * 1e3:.0f} ms: {ratios['apart']:.2f} times as fast as one a call")


def report_shared_read(options):
    x, parts = np.ones((4096, 4096), np.float32), [lambda x: x * 2, lambda x: x + 1, lambda x: x - 3]
    fused, each = rs.fuse(lambda x: (x * 2, x + 1, x - 3), strict=True), [rs.fuse(part, strict=True) for part in parts]
    ratios, seconds = race.race({"apart": lambda: [f(x) for f in each]}, lambda: fused(x), options.rounds * 3)
    print(f"three results of one read take {seconds * 1e3:.0f} ms: {ratios['apart']:.2f} times as fast as three calls")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the beginnings of names")
    parser.add_argument("--sizes", nargs="+", default=[*SIZES], choices=SIZES)
    parser.add_argument("--peers", nargs="*", default=["JAX", "Numba"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm-seconds", type=float, default=6)
    options = race.parse_options(parser)
    for size in options.sizes:
        race.print_row(f"kernel, in {size}", "NumPy, ms", "restride", *options.peers, header=True)
        leads = []
        for name in [name for name in JOBS if name.startswith(tuple(options.only))]:
            with np.errstate(all="ignore"):
                seconds, gains = measure(name, SIZES[size], options)
            race.print_row(name, seconds * 1e3, *[gains.get(each, "") for each in ("restride", *options.peers)])
            leads += [gains["restride"] / gains["JAX"]] if "JAX" in gains else []
        if leads:
            print(
                f"\nover JAX: {statistics.geometric_mean(leads):.2f} as a geometric mean, {min(leads):.2f} at least\n"
            )
    for name, report in (("time steps", report_time_steps), ("shared read", report_shared_read)):
        if name.startswith(tuple(options.only)):
            report(options)


if __name__ == "__main__":
    main()
