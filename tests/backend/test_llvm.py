"""The CPU backend's own machinery: every way of scheduling, every vector width, and what must not compile."""

import itertools
import random

import chains
import ml_dtypes
import numpy as np
import pytest
from fuzz import check_chain, schedule_like_large_work
from oracle import assert_same

import restride as rs
from restride.backend import llvm
from restride.backend.groups import group_boxes
from restride.backend.llvm import driver, formulas, jit, table
from restride.backend.llvm.target import Target, host
from restride.plan.model import Access, Box, Step
from tests.support.fusing import fuse_to_new

TARGETS = {
    "aarch64": Target("aarch64-unknown-linux-gnu", "generic", "+neon"),
    "sse4": Target("x86_64-unknown-linux-gnu", "x86-64-v2", ""),
    "avx2": Target("x86_64-unknown-linux-gnu", "x86-64-v3", "+avx2,+f16c"),
    "avx512": Target("x86_64-unknown-linux-gnu", "x86-64-v4", "+avx2,+f16c,+avx512bw"),
}
REAL = [dtype for dtype in dict.fromkeys(chains.NUMBERS) if dtype.kind != "c"]

pytestmark = pytest.mark.usefixtures("on_llvm")


@pytest.fixture
def compiled(monkeypatch):
    """The IR that is compiled during a test."""
    sources, original = [], jit.compile_object
    monkeypatch.setattr(jit, "compile_object", lambda source, *rest: sources.append(source) or original(source, *rest))
    return sources


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_chains_when_blocked_staged_streamed_and_threaded(vector_bytes, scale):
    for seed in range(14 * scale):
        rng = random.Random(seed * 64 + vector_bytes)
        with schedule_like_large_work(rng, vector_bytes):
            check_chain(rng, chains.NUMBERS + chains.WORDS)


def test_single_elements_with_gaps_between_them_make_no_group():
    copy = (Step("read", np.dtype("u4"), (0,)),)
    columns = [Box((9,), Access(1, offset, (16,)), (Access(0, 0, (4,)),), copy) for offset in (0, 8)]
    assert [group.boxes for group in group_boxes(columns, 256, 256)] == [[column] for column in columns]


@pytest.mark.parametrize("name", TARGETS)
def test_ir_compiles_for_other_processors_and_calls_no_helper(name, monkeypatch):
    target, sources = TARGETS[name], {}

    class Captured:
        def __init__(self, source, *_):
            sources[source] = None
            self.addresses = [0]

    monkeypatch.setattr(llvm, "host", lambda: target)
    monkeypatch.setattr(table, "Code", Captured)
    monkeypatch.setattr(table, "_kernels", table.BoundedCache(99))
    monkeypatch.setattr(table.Table, "run", lambda *_: None)
    x = rs.lazy(np.zeros((200, 256, 3), np.uint8))
    halves = rs.rint(x.astype(np.float64).clip(1, 9)).astype(np.float16) / 3
    for tensor in (x.transpose(2, 0, 1), x[..., 0].T.astype(np.float32), halves.astype("bfloat16"), rs.fold(x, 258)):
        tensor.compute()
    assert len(sources) >= 4
    for source, is_minor in [*itertools.product(sources, (False, True)), (driver.driver_source(target), False)]:
        code = jit.compile_object(source, target, is_minor)
        assert code.startswith(b"\x7fELF")
        assert not [name for name in (b"__trunc", b"__extend", b"__gnu_", b"roundeven", b"memcpy") if name in code]


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_chains_in_kernels_that_are_not_optimised(vector_bytes, monkeypatch, scale):
    monkeypatch.setattr(table, "_kernels", table.BoundedCache(99))
    monkeypatch.setattr(table, "Code", lambda source, names, _: jit.Code(source, names, True))
    for seed in range(12 * scale):
        rng = random.Random(seed * 64 + vector_bytes + 1)
        with schedule_like_large_work(rng, vector_bytes):
            check_chain(rng, chains.NUMBERS + chains.WORDS)


@pytest.mark.parametrize("native_half", [False, host().native_half])
def test_every_half_float_and_every_rounding_boundary(native_half, monkeypatch):
    monkeypatch.setattr(Target, "native_half", native_half)
    for half in (np.float16, ml_dtypes.bfloat16):
        every = np.arange(2**16, dtype=np.uint16).view(half)
        with np.errstate(all="ignore"):
            wide = every.astype(np.float64)
            ties = (wide[1:] + wide[:-1]) / 2
            assert_same(fuse_to_new(lambda x: x.astype(np.float32))(every), every.astype(np.float32))
            for dtype in (np.float32, np.float64):
                exact = np.concatenate([wide, ties, [65519.9, 65520, 1e300, 1e-300]]).astype(dtype)
                near = np.concatenate([exact, np.nextafter(exact, np.inf), np.nextafter(exact, -np.inf)])
                assert_same(fuse_to_new(lambda x, half=half: x.astype(half))(near), near.astype(half))


@pytest.mark.parametrize("source", REAL, ids=str)
def test_casts_at_the_edges_of_each_type(source):
    ties = [2**power + 2 ** max(power - kept, 0) for power in range(64) for kept in (8, 24, 99)]
    numbers = [sign * (tie + tip) for tie in ties for tip in (-1, 0, 1) for sign in (1, -1)]
    with np.errstate(all="ignore"):
        x = np.array([number % 2**64 for number in numbers], np.uint64).view(np.int64).astype(source)
        wide = x.astype(np.float64)
        for target in REAL:
            limits = np.iinfo(target) if target.kind in "iu" and source.kind not in "biu" else None
            valid = x if limits is None else x[(wide >= limits.min) & (wide < limits.max)]
            assert_same(rs.astype(valid, target), valid.astype(target), target)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_products_and_quotients(dtype):
    a, b = (chains.values(random.Random(seed), (99,), np.dtype(dtype)) for seed in (1, 2))
    b[::2] *= 1j
    product, quotient = fuse_to_new(lambda a, b: (a * b, a / b))(a, b)
    np.testing.assert_allclose(product, a * b, rtol=8 * np.finfo(dtype).eps)
    np.testing.assert_allclose(quotient, a / b, rtol=8 * np.finfo(dtype).eps)


def test_a_new_size_or_start_compiles_nothing(compiled):
    def prepare(frame, starts):
        padded = np.pad(rs.slice(frame, starts, [None, None]), ((4, 4), (2, 3), (0, 0)), constant_values=114)
        return (padded[..., ::-1].transpose(2, 0, 1).astype(np.float32) - mean) / 58

    formulas.interpreter()  # once in a process, for the first recipe
    mean, fused = np.float32([1, 2, 3]).reshape(3, 1, 1), fuse_to_new(prepare)
    for number, (height, width) in enumerate([(480, 640), (481, 641), (97, 203), (1080, 1920), (1555, 2001)]):
        compiled.clear()
        frame, starts = np.ones((height, width, 3), np.uint8), np.array([number, 2 * number])
        assert_same(fused(frame, starts), prepare(frame, starts))
        assert not number or not compiled


def test_new_crop_positions_neither_plan_nor_compile(compiled, monkeypatch):
    x, generator = np.arange(200 * 300).reshape(200, 300), np.random.default_rng(0)
    rs.crops(x, generator.integers(0, 100, (50, 2)), (20, 30))
    compiled.clear()
    monkeypatch.setattr("restride.runtime.job.make_plan", None)
    starts = generator.integers(0, 100, (50, 2))
    assert_same(rs.crops(x, starts, (20, 30)), np.stack([x[a : a + 20, b : b + 30] for a, b in starts]))
    assert not compiled


@pytest.mark.parametrize("window", [(3, 3), (9, 9)])
def test_float_sums_do_not_depend_on_threads_or_backend(window):
    windows = np.random.default_rng(0).standard_normal((3, 150, 150, *window), np.float32)
    results = []
    for backend, threads in (("numpy", 1), ("llvm", 1), ("llvm", 2), ("opencl", 1)):
        with rs.config(backend=backend, threads=threads):
            results.append(rs.fold(windows, (150, 150), padding=window[0] // 2))
        assert_same(results[-1], results[0])


def test_a_named_backend_does_not_fall_back():
    for x, function in ((np.ones(3, "m8[s]"), lambda x: x + x), (np.ones(3, np.longdouble), lambda x: x * 2)):
        with pytest.raises(TypeError, match="llvm backend cannot run"):
            fuse_to_new(function)(x)
        with rs.config(backend="auto"):
            fused = fuse_to_new(function)
            assert [fused(x).tolist() for _ in range(6)] == [function(x).tolist()] * 6


def test_small_work_waits_for_no_compile_until_it_repeats():
    with rs.config(backend="auto"):
        fused, small = fuse_to_new(lambda x: x.T, strict=True), np.ones((3, 4))
        assert fused.explain(small).backend == "numpy"
        assert fused.explain(np.empty((2000, 2000))).backend == "llvm"
        for _ in range(4):
            fused(small)
        assert fused.explain(small).backend == "llvm"
