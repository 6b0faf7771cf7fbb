"""The CPU backend's special tiles and walks, which random chains reach too seldom. Arrays touch guard pages."""

import itertools
import math
import mmap
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle
import pytest
from fuzz import guarded, schedule_like_large_work
from oracle import assert_same

import restride as rs
from restride.backend.llvm import schedule
from tests.support.fusing import fuse_to_new

pytestmark = pytest.mark.usefixtures("on_llvm")


@pytest.fixture
def tasks(monkeypatch):
    """The tasks that are scheduled during a test."""
    seen, original = [], schedule.Scheduler._add_task
    monkeypatch.setattr(schedule.Scheduler, "_add_task", lambda self, task: seen.append(task) or original(self, task))
    return seen


def noise(rng, shape, dtype):
    return np.random.default_rng(rng.getrandbits(32)).integers(-120, 120, shape).astype(dtype)


def check(rng, function, x, expected, **tuning):
    with schedule_like_large_work(rng, rng.choice([16, 32, 32, 64]), **tuning):
        out = guarded(rng, np.empty(expected.shape, expected.dtype))
        assert_same(fuse_to_new(function)(guarded(rng, x), out=out), expected)


@pytest.mark.parametrize(("dtype", "reduce"), [("u1", "sum"), ("i1", "max"), ("u1", "min"), ("i2", "sum")])
def test_integer_taps_that_share_their_loads(dtype, reduce, tasks, scale):
    for seed in range(3 * scale):
        rng = random.Random(f"{dtype}{reduce}{seed}")
        window, size = (rng.choice([2, 3]), rng.choice([2, 3, 4])), (rng.randint(5, 9), rng.randint(70, 99))
        x = noise(rng, (size[0] - window[0] + 1, size[1] - window[1] + 1, *window), dtype)
        x = np.flip(x, [axis for axis in range(4) if seed % 3 and rng.random() < 0.4])
        expected = oracle.fold(x, size, [1, 1], [1, 1], [(0, 0)] * 2, [0, 1], reduce=reduce)
        check(rng, lambda x, size=size: rs.fold(x, size, reduce=reduce), x, expected)
    assert any(len(tile.kernel.taps) > 1 for task in tasks for tile in task.tiles)


def test_a_read_that_counts_twice_and_floats_share_no_loads(tasks):
    def stencil(x, twice):
        terms = [x[i : i + 4, j : j + 360 : 4] for i in range(2) for j in range(2)]
        return sum(terms[1:] + terms[:twice], terms[0])

    rng = random.Random(0)
    for x, twice in ((noise(rng, (5, 400), "u1"), 1), (noise(rng, (5, 400), "f4") / 7, 0)):
        check(rng, lambda x, twice=twice: stencil(x, twice), x, stencil(x, twice))
    assert {(tile.kernel.spread, tile.kernel.taps) for task in tasks for tile in task.tiles} == {(True, (0,))}


@pytest.mark.parametrize(("dtype", "channels"), [("u1", 2), ("u1", 3), ("u1", 4), ("u1", 7), ("u2", 3), ("f4", 3)])
@pytest.mark.parametrize("axes", [(1, 0, 2), (2, 1, 0)])
def test_transposes_of_pixels(dtype, channels, axes, tasks, scale):
    for seed in range(2 * scale):
        rng = random.Random(f"{dtype}{channels}{seed}")
        x = noise(rng, (rng.randint(33, 80), rng.randint(20, 50), channels), dtype)
        x = np.flip(x, [axis for axis in range(3) if seed and rng.random() < 0.5])
        check(rng, lambda x: x.transpose(axes), x, x.transpose(axes))
    assert any(tile.kernel.transposes for task in tasks for tile in task.tiles)


def test_a_transpose_of_many_short_axes_keeps_its_kernel_short(tasks):
    rng = random.Random(0)
    x = noise(rng, (21, 7, 15, 7), "u1")
    check(rng, lambda x: x.transpose(2, 0, 3, 1), x, x.transpose(2, 0, 3, 1))
    assert [math.prod(tile.kernel.extents) <= 1024 for task in tasks for tile in task.tiles] == [True]


def test_staged_blocks_hand_on_their_last_line_at_every_alignment(tasks):
    rng = random.Random(0)
    x = noise(rng, (40, 301, 3), "u1")
    functions = fuse_to_new(lambda x: np.pad(x[..., 0], 2)), fuse_to_new(lambda x: x.transpose(2, 0, 1))
    for function, start in itertools.product(functions, range(64)):
        expected = function.__wrapped__(x)
        memory = np.full(expected.size + 128, 7, np.uint8)
        with schedule_like_large_work(rng, 32, streams_from=0, staged_block=700, round=1 << 20, smallest_chunk=8192):
            function(x, out=memory[start : start + expected.size].reshape(expected.shape))
        assert_same(memory, np.pad(expected.reshape(-1), (start, 128 - start), constant_values=7))
    assert sum(task.stores is schedule.Stores.STAGED for task in tasks) >= 128


def test_short_rows_stream_from_two_halves(tasks):
    rng = random.Random(0)
    x, rows = noise(rng, (6, 11, 70), "f4"), np.array([5, 0, 3, 3, 1, 2])
    for function in (
        lambda x: x[:, 1:, 3:67],
        lambda x: x[::-1, :, 64:0:-2] * 2,
        lambda x: np.take(x[:, 1:, :48], rows, 0),
    ):
        tasks.clear()
        expected = function(x)
        out = np.frombuffer(mmap.mmap(-1, expected.nbytes), "f4").reshape(expected.shape)
        with schedule_like_large_work(rng, 32, streams_from=0, largest_block=256):
            assert_same(fuse_to_new(function)(guarded(rng, x), out=out), expected)
        assert [task.tiles[0].loops[1] is not None for task in tasks] == [True]


def test_small_overlapping_windows_are_walked_along_the_source(tasks):
    rng = random.Random(0)
    x = noise(rng, (3, 5, 42, 50), "f4") / 3
    expected = oracle.fold(x, [84, 150], [21, 25], [1, 1], [(0, 0)] * 2, [0, 1])
    for streams_from in (0, 1 << 40):
        check(rng, lambda x: rs.fold(x, (84, 150), (21, 25)), x, expected, streams_from=streams_from, largest_cell=4096)
    assert any(task.follows_source and len(task.tiles) > 1 for task in tasks)


def test_a_thread_with_a_small_stack_can_stage_blocks(tasks):
    x, fused, results = noise(random.Random(0), (301, 203), "f4"), fuse_to_new(lambda x: x.T), []

    def call():
        with rs.config(backend="llvm"):
            results.append(fused(x, out=out))

    out = np.empty((203, 301), "f4")
    with schedule_like_large_work(random.Random(0), 32, streams_from=0):
        call()
    out[...], usual = 0, threading.stack_size(64 << 10)
    try:
        thread = threading.Thread(target=call)
        thread.start()
        thread.join()
    finally:
        threading.stack_size(usual)
    assert_same(results[1], x.T)
    assert {task.stores for task in tasks} == {schedule.Stores.STAGED}


def test_callers_that_stage_at_once_have_a_scratch_each(tasks):
    fused, start = fuse_to_new(lambda x: np.pad(x, 1)), threading.Barrier(4)

    def work(seed):
        x = noise(random.Random(seed), (700, 301), "f4")
        start.wait()
        with rs.config(backend="llvm"):
            for result in [fused(x) for _ in range(30)]:
                assert_same(result, np.pad(x, 1))

    with schedule_like_large_work(random.Random(0), 32, streams_from=0), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert any(task.stores is schedule.Stores.STAGED for task in tasks)
