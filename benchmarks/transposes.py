"""Permutations into `out=`, as multiples of a copy's time: `python -m benchmarks.transposes`.

By default they are random, of rank 2 to 5, with odd extents and every element size. `--cases` takes a JSON list of
float32 cases, each with a `shape` and `axes`, such as those of HPTT's benchmark.
"""

import argparse
import functools
import json
import math
import random
import statistics
from pathlib import Path

import numpy as np

import restride as rs
from benchmarks import race


def random_cases(count, size=48 << 20):
    rng = random.Random(0)
    for number in range(count):
        dtype, rank = np.dtype(f"u{2 ** (number % 4)}"), 2 + number // 4 % 4
        weights = [rng.uniform(0.5, 1.5) for _ in range(rank)]
        shape = [round((size / dtype.itemsize) ** (weight / sum(weights))) | 1 for weight in weights]
        axes = list(range(rank))
        while axes == sorted(axes):
            rng.shuffle(axes)
        yield shape, axes, dtype


def measure(shape, axes, dtype, rounds):
    x = np.resize(np.arange(251, dtype=dtype), math.prod(shape)).reshape(shape)
    out = np.empty([shape[axis] for axis in axes], dtype)
    call = functools.partial(rs.transpose, x, axes, out=out)
    assert np.array_equal(call(), x.transpose(axes))
    return race.race({"restride": call}, race.memcpy(2 * x.nbytes), rounds)[0]["restride"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path)
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    race.reuse_memory()
    cases = random_cases(options.count)
    if options.cases:
        cases = [(case["shape"], case["axes"], np.dtype("float32")) for case in json.loads(options.cases.read_text())]
    race.print_row("shape", "axes", "dtype", "restride", header=True)
    ratios = []
    for case in cases:
        ratios.append(measure(*case, options.rounds))
        race.print_row(*case, ratios[-1])
    print(f"\n{len(ratios)} cases: median {statistics.median(ratios):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
