"""Generated code must not hurt its host process. What could crash or hang runs in a process of its own."""

import asyncio
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from oracle import assert_same

import restride as rs
from restride.runtime.overlap import any_two_overlap
from tests.support.fusing import fuse_to_new


def run(script, **environment):
    prelude = "import gc, os, signal, sys, threading, time\nimport numpy as np\nimport restride as rs\n"
    settings = [f"{name}={value}" for name, value in environment.items()]
    command = ["env", *settings, sys.executable, "-W", "ignore", "-c", prelude + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.strip()


def test_chains_between_guard_pages(scale):
    command = [sys.executable, Path(__file__).parents[1] / "support/fuzz.py", "--guarded", "--first-seed", "7000"]
    done = subprocess.run([*command, "--chains", str(24 * scale)], capture_output=True, text=True)
    assert done.stdout.strip() == f"{24 * scale} passed, 0 failed", done.stdout + done.stderr


def test_offsets_past_32_bits(backend, tmp_path):
    side = 70_001
    x = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(side, side))
    x[-100:, -100:] = corner = np.random.default_rng(0).integers(1, 255, (100, 100), np.uint8)
    assert_same(rs.lazy(x).T[-100:, -100:].compute(), corner.T)
    assert_same(rs.crops(x, [[side - 50, side - 40], [0, 0]], (50, 40)), np.stack([corner[50:, 60:], x[:50, :40]]))
    rs.flip(corner, out=x[::700, ::700][1:, 1:])
    assert_same(x[700::700, 700::700], corner[::-1, ::-1])


@pytest.mark.parametrize("side", [40, 1100])
@pytest.mark.opencl_cases(1)
def test_out_that_overlaps_an_input(backend, side):
    original = np.arange(side * side, dtype=np.float32).reshape(side, side)
    for function, source, target in [
        (lambda x: x.T, np.s_[:], np.s_[:]),
        (lambda x: x + 1, np.s_[:-1], np.s_[1:]),
        (lambda x: x * 2 + 1, np.s_[1:, 3:], np.s_[1:, 3:]),
        (lambda x: x - x[::-1], np.s_[:], np.s_[:]),
        (lambda x: x - x[0], np.s_[:], np.s_[:]),
    ]:
        x, expected = original.copy(), original.copy()
        expected[target] = function(original[source])
        fuse_to_new(function)(x[source], out=x[target])
        assert_same(x, expected)


def test_out_that_maps_the_same_file_by_another_name(backend, tmp_path):
    x = np.memmap(tmp_path / "a", np.float32, "w+", shape=(600,))
    x[:] = np.arange(600)
    (tmp_path / "b").hardlink_to(tmp_path / "a")
    rs.flip(x, out=np.memmap(tmp_path / "b", np.float32, "r+"))
    assert x.tolist() == list(range(600))[::-1]


def test_out_that_views_some_fields_leaves_the_others(backend):
    source, target = np.array([(1, 2, 3), (4, 5, 6)], "i4,i4,i4"), np.full(2, 9, "i4,i4,i4")
    rs.flip(source[["f0", "f2"]], out=target[["f0", "f2"]])
    assert target.tolist() == [(4, 9, 6), (1, 9, 3)]


def test_two_outs_may_interleave_but_not_overlap():
    both, x, out = fuse_to_new(lambda x: (x, -x)), np.arange(1, 4), np.zeros(6, int)
    with pytest.raises(ValueError, match="share memory"):
        both(x, out=(out[:3], out[2:5]))
    both(x, out=(out[::2], out[1::2]))
    assert out.tolist() == [1, -1, 2, -2, 3, -3]


def test_any_number_of_outs_are_compared_exactly():
    rng = np.random.default_rng(0)
    for _ in range(1500):
        canvas = np.zeros(rng.integers(2, 7, 3), np.uint16)
        views = []
        for _ in range(rng.integers(2, 5)):
            key = [slice(rng.integers(n), None, rng.choice([-3, -1, 2, 3, 9])) for n in canvas.shape]
            views.append(canvas.view(rng.choice(["u1", "u2"]))[tuple(key)].transpose(rng.permutation(3)))
        for bit, view in enumerate(views):
            view |= 1 << bit if view.itemsize == 1 else 0x101 << bit
        assert any_two_overlap(views) == (np.bitwise_count(canvas.view("u1")) > 1).any()


def test_hundreds_of_outs_that_interleave(monkeypatch):
    x, out, unstack = np.arange(1200).reshape(2, 3, 200), np.zeros((2, 3, 200), int), fuse_to_new(np.unstack)
    columns = np.unstack(out, axis=2)
    with pytest.raises(ValueError, match="share memory"):
        unstack(x, axis=2, out=(*columns[:-1], columns[7]))
    monkeypatch.setattr(np, "shares_memory", lambda *_: pytest.fail("columns were compared pair by pair"))
    unstack(x, axis=2, out=columns)
    assert_same(out, x)


def test_outs_that_overlap_are_refused_in_every_library():
    import dask.array
    import torch
    import zarr

    both, x = fuse_to_new(lambda x: (x, x[::-1]), semantics="numpy"), np.arange(3.0)
    for given, out in [
        (x.astype(object), np.zeros(6, object)),
        (dask.array.from_array(x), np.zeros(6)),
        (torch.tensor(x, requires_grad=True), torch.zeros(6, dtype=torch.float64)),
    ]:
        with pytest.raises(ValueError, match="share memory"):
            both(given, out=(out[:3], out[2:5]))
    stored = zarr.create_array({}, shape=(3,), dtype="f8")
    with pytest.raises(ValueError, match="share memory"):
        both(x, out=(stored, stored))


def test_threads_call_and_compile_at_once():
    shared, start = fuse_to_new(lambda x: np.pad(x, 1).T * 2), threading.Barrier(8)

    def work(number):
        x = np.random.default_rng(number).integers(0, 99, (500 + number % 2, 700)).astype(["f4", "i2"][number % 2])
        own = fuse_to_new(lambda x: x[:, :: number + 2] - number)
        start.wait()
        with rs.config(backend="llvm"):
            for _ in range(25):
                assert_same(shared(x), np.pad(x, 1).T * 2)
                assert_same(own(x), x[:, :: number + 2] - number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_config_is_local_to_a_thread_and_to_a_task():
    def backend():
        return fuse_to_new(np.flip).explain(np.ones(3)).backend

    async def task(name):
        with rs.config(backend=name):
            await asyncio.sleep(0)
            return backend()

    async def both():
        return await asyncio.gather(task("llvm"), task("numpy"))

    with rs.config(backend="llvm"), ThreadPoolExecutor(1) as pool:
        assert (backend(), pool.submit(backend).result()) == ("llvm", "numpy")
    assert asyncio.run(both()) == ["llvm", "numpy"]


def test_fork_after_use_and_during_a_compile():
    script = """
    x = np.arange(1e6).reshape(1000, 1000)
    rs.transpose(x)
    stop = threading.Event()

    def compile_for_ever():
        def deep(x, depth):
            for _ in range(depth):
                x = x * 3 + 1
            return x
        with rs.config(backend="llvm"):
            for depth in range(1, 10_000):
                if not stop.is_set():
                    rs.fuse(views=False)(deep)(x, depth % 60 + 1)

    thread = threading.Thread(target=compile_for_ever)
    thread.start()
    for number in range(12):
        time.sleep(0.013 * number)
        child = os.fork()
        if not child:
            signal.alarm(60)
            function = lambda x: x[:, ::number + 2].T - 1
            os._exit(int(not np.array_equal(rs.fuse(function, views=False)(x), function(x))))
        print(os.waitpid(child, 0)[1], end="")
    stop.set()
    thread.join()
    """
    assert run(script) == "0" * 12


def test_ctrl_c_leaves_no_thread_writing():
    script = """
    x, out = np.ones((4000, 4000)), np.zeros((4000, 4000))
    rs.transpose(x, out=out)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for delay in range(1, 9):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay * 0.004)
            while True:
                rs.transpose(x, out=out)
                rs.flip(x)
        except KeyboardInterrupt:
            out[...] = 0
            time.sleep(0.02)
            assert not out.any()
    print(rs.transpose(x, out=out).all())
    """
    assert run(script) == "True"


@pytest.mark.parametrize(
    ("setup", "limit", "most"),
    [("", "1", 1), ("", "2,1", 2), ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", "", 1)],
)
def test_thread_count_respects_affinity_and_omp_num_threads(setup, limit, most):
    script = f"""
    {setup}
    rs.transpose(np.ones((3000, 3000)))
    print(threading.active_count(), len(os.sched_getaffinity(0)))
    """
    threads, cpus = map(int, run(script, OMP_NUM_THREADS=limit).split())
    assert threads == min(most, cpus)


@pytest.mark.large
def test_thousands_of_shapes_functions_and_kernels_leave_memory_flat():
    script = """
    from restride.backend.llvm import table
    table._kernels.capacity = 8

    def resident():
        gc.collect()
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def churn(numbers):
        for n in numbers:
            x = np.ones((n % 50 + 1, n // 50 + 40), np.float32)
            rs.pad(x, 1)
            rs.fuse(views=False)(lambda x: x.T + n)(x)
            if n % 10 == 0:
                function = lambda x: x[:, :: n // 10 % 15 + 2].astype(["i4", "f8", "i2"][n % 3])
                rs.fuse(function, views=False)(np.ones((2, 999), "f4"))

    with rs.config(backend="llvm"):
        churn(range(700))
        before = resident()
        churn(range(700, 700 + 6000))
    print(resident() - before)
    """
    assert int(run(script)) < 6 << 20


@pytest.mark.large
def test_freed_kernels_give_their_memory_back():
    script = """
    from restride.backend.llvm.jit import Code

    def resident_after(count):
        for _ in range(count):
            Code("define void @kernel() { ret void }", ["kernel"])
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    x = np.arange(2e6).reshape(1000, 2000)
    rs.transpose(x)
    before = resident_after(100)
    print(resident_after(500) - before, np.array_equal(rs.transpose(x), x.T))
    """
    growth, older_kernels_work = run(script).split()
    assert int(growth) < 1 << 20
    assert older_kernels_work == "True"


def test_too_large_is_refused_under_a_memory_cap():
    script = """
    import resource
    rs.transpose(np.ones((2000, 2000)))
    size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (size + (300 << 20),) * 2)
    x, wide = np.ones((3, 3)), np.broadcast_to(np.ones(1), (10**6, 10**6))

    for attempt in (
        lambda: rs.tile(x, (10**6, 10**6)),
        lambda: rs.pad(x, 10**7, "reflect"),
        lambda: rs.pad(x, 2**62),
        lambda: rs.repeat(x, [10**11] * 3, 0),
        lambda: rs.fold(wide[None, None, :, :], (10**6, 10**6)),
        lambda: rs.fold(np.broadcast_to(1.0, (10**5,) * 2 + (10**3,) * 2), (100_999, 100_999)),
        lambda: rs.fuse(views=False)(lambda x: x.T.reshape(x.shape[0] * 2, -1).T)(wide[1:]),
        lambda: rs.array_split(x, 10**12),
        lambda: rs.unstack(wide.reshape(-1)),
    ):
        try:
            attempt()
        except (MemoryError, rs.ShapeError) as error:
            print(bool(str(error)))
    """
    assert run(script).split() == ["True"] * 9


@pytest.mark.parametrize("backend_name", ["numpy", pytest.param("llvm", marks=pytest.mark.large)])
def test_a_chain_of_1000_operations_and_a_join_of_10000_arrays(backend_name):
    def long(x):
        for step in range(1000):
            x = (np.roll(x, 1, 0), x.T, x + 1, np.pad(x, 1)[1:-1, 1:-1], x[::-1])[step % 5]
        return x

    x, parts = np.arange(35 * 35).reshape(35, 35), [np.full((n % 3, 2), n) for n in range(10_000)]
    with rs.config(backend=backend_name):
        assert_same(fuse_to_new(long)(x), long(x))
        assert_same(rs.concatenate(parts), np.concatenate(parts))
