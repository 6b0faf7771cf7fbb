"""Work on which `fuse` could lose, beside the plain code: `python -m benchmarks.never_slower`.

The rule under test: any sequence of calls takes at most 1.1x the plain time, plus 5 us a call, plus 0.2 s once in a
process. No call takes over 0.25 s longer than the plain one, and peak memory is at most 100 MB more.
"""

import argparse
import functools
import gc
import importlib
import itertools
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

import restride as rs
from benchmarks import race, sequences
from benchmarks.sequences import draw, onto_canvas, to_model_input
from restride._support.background import Task
from tests.real.case import SMALL

RATIO, SECONDS_A_CALL, SECONDS_ONCE = 1.1, 5e-6, 0.2
LONGEST_DELAY, MOST_MEMORY = 0.25, 100e6


def allowed(plain_seconds, calls):
    return RATIO * plain_seconds + SECONDS_A_CALL * calls + SECONDS_ONCE


def chosen(name, options):
    return not options.only or any(part in name for part in options.only)


def in_new_process(suite, name, side):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package has its bytecode cached
    command = [sys.executable, "-m", "benchmarks.sequences", suite, name, side]
    printed = subprocess.check_output(command, env=environment).splitlines()
    ending = time.time() - float(printed[-1])
    return json.loads(printed[-2]) | {"exit": ending}


def report_sequences(options):
    """Each side has a process of its own, and is timed from its first call to its exit."""
    columns = "calls", "plain, ms", "fused / plain", "worst call, +ms", "exit, +ms", "memory, +MB", "breaks the rule on"
    in_new_process("NumPy", "heat, 50 steps, once", "fused")  # caches the bytecode
    for suite, make in sequences.SUITES.items():
        names = [name for name in make() if chosen(f"{suite} {name}", options)]
        if names:
            race.print_row(suite, *columns, header=True)
        for name in names:
            plain, ours = (in_new_process(suite, name, side) for side in ("plain", "fused"))
            np.testing.assert_allclose(ours["digest"], plain["digest"], rtol=1e-5, err_msg=name)
            calls, theirs, mine = len(plain["seconds"]), sum(plain["seconds"]), sum(ours["seconds"])
            delay = max(np.subtract(ours["seconds"], plain["seconds"]))
            ending, memory = (ours[key] - plain[key] for key in ("exit", "peak"))
            faults = {
                "time": mine + max(ending, 0) > allowed(theirs, calls),
                "one call": delay > LONGEST_DELAY,
                "memory": memory > MOST_MEMORY,
            }
            excess = round(delay * 1e3), round(ending * 1e3), round(memory / 1e6)
            race.print_row(name, calls, theirs * 1e3, mine / theirs, *excess, ", ".join(filter(faults.get, faults)))
        print()


def batches():
    """For each name: the usual code, ours, a maker of one batch, and the calls of a round."""
    padded, on_canvas = (
        functools.partial(pad_sequence, batch_first=True),
        functools.partial(onto_canvas, zeros=torch.zeros),
    )

    def pieces(count):
        return lambda: [np.ones((draw(1, 8), 4), np.float32) for _ in range(count)]

    return {
        "tokens": (padded, rs.collate, lambda: [torch.randint(30_000, (draw(16, 512),)) for _ in range(32)], 100),
        "spectrograms": (padded, rs.collate, lambda: [torch.rand(draw(200, 1000), 80) for _ in range(16)], 30),
        "canvas": (on_canvas, rs.collate, lambda: [*map(torch.from_numpy, sequences.images())], 10),
        "concatenate_1000": (np.concatenate, rs.concatenate, pieces(1000), 10),
        "concatenate_10000": (np.concatenate, rs.concatenate, pieces(10_000), 3),
    }


def race_batches(usual, ours, make_batch, calls, rounds):
    """Seconds a call, the usual code's and ours. Each round has new shapes."""
    gc.collect()
    gc.freeze()  # making the arguments brings on full collections, which take 0.2 s over the libraries' objects
    times = {usual: [], ours: []}
    for turn in range(rounds):
        given = [make_batch() for _ in range(calls)]
        for function in (usual, ours) if turn % 2 else (ours, usual):
            start = time.perf_counter()
            for batch in given:
                function(batch)
            times[function].append((time.perf_counter() - start) / calls)
    # Means, since a median would hide the rounds that paid for compiling.
    return statistics.mean(times[usual]), statistics.mean(times[ours])


def report_batches(options):
    race.print_row("`rs.collate` and `rs.concatenate`", "usual, us", "restride, us", "restride / usual", header=True)
    for name, (usual, ours, make_batch, calls) in batches().items():
        if chosen(name, options):
            batch = make_batch()
            torch.testing.assert_close(ours(batch), usual(batch), rtol=0, atol=0)
            race.warm_up(lambda ours=ours, make_batch=make_batch: ours(make_batch()), 0.05)
            theirs, mine = race_batches(usual, ours, make_batch, calls, options.rounds)
            race.print_row(name, theirs * 1e6, mine * 1e6, mine / theirs)


class Photos(torch.utils.data.Dataset):
    """Gives each sample beside the seconds that its transform took."""

    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        draw = random.Random(number).randint
        with Image.open(self.paths[number]) as file:
            image = file.convert("RGB")
        start = time.perf_counter()
        sample = self.transform(image, draw(0, image.height - 224), draw(0, image.width - 224), draw(0, 1) == 1)
        return sample, time.perf_counter() - start


def write_photos(folder, count):
    generator = np.random.default_rng(0)
    paths = [Path(folder, f"{number}.jpg") for number in range(count)]
    for path in paths:
        blobs = Image.fromarray(generator.integers(0, 256, (24, 32, 3), np.uint8))
        blobs.resize(tuple(generator.integers(256, 500, 2).tolist()), Image.Resampling.BICUBIC).save(path)
    return paths


def epoch(paths, transform):
    """The seconds of one epoch with new workers, those of a worker's first transform, and the last batch."""
    start = time.perf_counter()
    firsts = []
    for batch in torch.utils.data.DataLoader(Photos(paths, transform), batch_size=16, num_workers=2):
        firsts.append(batch[1][0].item())
    return time.perf_counter() - start, max(firsts[:2]), batch[0]


def report_loader(options):
    transforms = {"plain": to_model_input, "restride": rs.fuse(to_model_input)}
    with tempfile.TemporaryDirectory() as folder:
        paths = write_photos(folder, options.photos)
        turns = [{name: epoch(paths, each) for name, each in transforms.items()} for _ in range(options.rounds)]
    torch.testing.assert_close(turns[0]["restride"][2], turns[0]["plain"][2], rtol=0, atol=0)
    race.print_row(f"{options.photos} JPEG files", "epoch, ms", "a worker's first call, ms", header=True)
    for name in transforms:
        race.print_row(name, *(statistics.median(turn[name][part] for turn in turns) * 1e3 for part in (0, 1)))


def new_sizes():
    """Sizes of 64 to 512 cells a side, no two with the same area, in a fixed random order."""
    sizes = list({math.prod(size): size for size in itertools.product(range(64, 513, 8), repeat=2)}.values())
    random.Random(0).shuffle(sizes)
    return sizes


def race_case(suite, case, size_of_call, seconds):
    """The plain function's time for a sequence of calls, ours from its very first call, and the number of calls."""

    def arguments(number):
        return suite.arguments(case, size_of_call(number), number)

    plain = case.with_options(suite.load(case))
    ours = case.with_options(rs.fuse(suite.load(case)))

    def timed(function, numbers):
        total = 0.0
        for first in numbers[::batch]:
            calls = [arguments(number) for number in range(first, min(first + batch, numbers.stop))]
            start = time.perf_counter()
            for given in calls:
                function(*given)
            total += time.perf_counter() - start
        return total

    batch, start = 3, time.perf_counter()
    each = timed(plain, range(3)) / 3
    with_arguments = (time.perf_counter() - start) / 3
    count, batch = max(int(min(seconds / each, 4 * seconds / with_arguments)), 4), max(int(0.002 / each), 1)
    before, our_time = timed(plain, range(count // 2)), timed(ours, range(count))
    Task(lambda: None).wait(60)  # a compile that is still running would slow the plain calls
    return before + timed(plain, range(count // 2, count)), our_time, count


def report_suite(options, name):
    suite, sizes = importlib.import_module(f"tests.real.{name}_cases"), new_sizes()
    shapes = {
        "small": lambda _: SMALL,
        "large": lambda _: (options.large, options.large),
        "never repeating": lambda number: sizes[number % len(sizes)],
    }
    print("Our time over the plain function's. A star marks a sequence that breaks the rule on time.\n")
    race.print_row("function", *shapes, header=True)
    rows, slower, excess = [], [], []
    for case in suite.CASES:
        if chosen(case.name, options) and not case.raises:
            suite.load(case)
            gc.collect()  # or the imports and the earlier cases would leave a full collection to fall on this one
            races = [race_case(suite, case, shape, options.seconds) for shape in shapes.values()]
            rows.append([ours / plain for plain, ours, _ in races])
            excess.append([ours - allowed(plain, calls) for plain, ours, calls in races])
            slower.append([seconds > 0 for seconds in excess[-1]])
            race.print_row(case.name, *(f"{ratio:.2f}{' *' * star}" for ratio, star in zip(rows[-1], slower[-1])))
    race.print_row("median", *map(statistics.median, zip(*rows)))
    race.print_row(f"of {len(rows)}, break the rule", *map(sum, zip(*slower)))
    race.print_row("by at most, ms", *[round(max(0, *column) * 1e3) for column in zip(*excess)])


PARTS = {
    "sequences": report_sequences,
    "batches": report_batches,
    "loader": report_loader,
    "numpy": functools.partial(report_suite, name="numpy"),
    "torch": functools.partial(report_suite, name="torch"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=PARTS,
        default=["sequences", "batches", "loader"],
        help="`numpy` and `torch` race every function of tests/real, which takes some minutes",
    )
    parser.add_argument("--only", nargs="+", help="parts of the names of jobs and functions")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--large", type=int, default=768, help="the side of a large image, a multiple of 8")
    parser.add_argument("--seconds", type=float, default=0.12, help="of plain calls, in each race of a suite")
    parser.add_argument("--photos", type=int, default=256)
    options = race.parse_options(parser)
    for part in options.parts:
        PARTS[part](options)
        print()


if __name__ == "__main__":
    main()
