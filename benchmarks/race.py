"""A fair race: contenders take turns, and figures are medians of ratios within a round."""

import ctypes
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

REUSING_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184", "MALLOC_ARENA_MAX": "1"}
THREADS = len(os.sched_getaffinity(0))

_pool = ThreadPoolExecutor(THREADS)


def reuse_memory():
    """Start again under an allocator that keeps its pages, since first touch can cost more than the move."""
    if not REUSING_ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | REUSING_ALLOCATOR)


def parse_options(parser):
    """Reads the command line, and starts again under the reusing allocator unless it says not to."""
    parser.add_argument("--default-allocator", action="store_true")
    options = parser.parse_args()
    if not options.default_allocator:
        reuse_memory()
    return options


def memcpy(traffic):
    """A copy that reads and writes `traffic` bytes in all. It uses every thread, unless waking them costs more."""
    source, dest = np.ones(traffic // 2, np.uint8), np.ones(traffic // 2, np.uint8)
    threads = THREADS if traffic > 4 << 20 else 1
    share = len(source) // threads

    def part(number):
        ctypes.memmove(dest.ctypes.data + number * share, source.ctypes.data + number * share, share)

    def copy():
        others = [_pool.submit(part, number) for number in range(1, threads)]
        part(0)
        for other in others:
            other.result()

    return copy


def wall_seconds(call):
    """The time of one call, among as many as fill a few milliseconds, after one that is not timed."""
    time.sleep(0.02)  # lets the previous contender's threads stop spinning
    call()
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < 0.005:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls


def warm_up(call, seconds=1.0):
    """Repeats a call for long enough that `fuse` has compiled it, and has chosen between its plan and the function."""
    call()
    start = time.perf_counter()
    while time.perf_counter() - start < seconds:
        call()


def race(contenders, baseline, rounds, seconds=wall_seconds):
    """Each contender's time as a multiple of the baseline's, and the baseline's own in seconds."""
    times = [{name: seconds(call) for name, call in {None: baseline, **contenders}.items()} for _ in range(rounds)]
    ratios = {name: statistics.median(turn[name] / turn[None] for turn in times) for name in contenders}
    return ratios, statistics.median(turn[None] for turn in times)


def print_row(*cells, header=False):
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )
    if header:
        print("|" + " --- |" * len(cells))
