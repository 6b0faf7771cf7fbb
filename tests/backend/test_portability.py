"""Other systems and processors, as far as they can be checked from this one."""

import ctypes
import itertools
import platform
import random
import struct
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import chains
import numpy as np
import pytest
from fuzz import schedule_like_large_work

import restride as rs
from restride._support import system
from restride._support.system import Cache
from restride.backend import llvm
from restride.backend.llvm import driver, formulas, jit, resample, table
from restride.backend.llvm.ir import module
from restride.backend.llvm.target import Target, host
from restride.runtime import recipes

APPLE = Target("arm64-apple-darwin", "apple-m1", "", 128 << 10, 12 << 20, 12 << 20)
WINDOWS = Target("x86_64-pc-windows-msvc", "x86-64-v3", "+avx2,+f16c")
OLD_WINDOWS = Target("x86_64-pc-windows-msvc", "x86-64-v2", "")
on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86-64 processor")
TARGETS = [
    pytest.param(APPLE, id="apple"),
    pytest.param(WINDOWS, id="windows-avx2", marks=on_x86),  # llvmlite assembles only for its own processor
    pytest.param(OLD_WINDOWS, id="windows-sse4", marks=on_x86),
]
# By default, each instruction set and each format of object once.
SWEPT_TARGETS = [
    pytest.param(APPLE, id="apple"),
    pytest.param(OLD_WINDOWS, id="windows-sse4", marks=on_x86),
    pytest.param(Target("x86_64-unknown-linux-gnu", "x86-64-v4", "+avx2,+f16c,+avx512bw"), id="linux-avx512"),
    pytest.param(WINDOWS, id="windows-avx2", marks=[on_x86, pytest.mark.large]),
    pytest.param(Target("aarch64-unknown-linux-gnu", "generic", "+neon"), id="linux-aarch64", marks=pytest.mark.large),
]

LARGE_FRAME = """
define i64 @kernel(i64 %at) nounwind {
  %frame = alloca [300000 x i8]
  %first = getelementptr i8, ptr %frame, i64 %at
  store volatile i64 %at, ptr %first
  %back = load volatile i64, ptr %first
  ret i64 %back
}"""


def undefined_symbols(code):
    """What a 64-bit ELF or Mach-O object needs from elsewhere."""
    if code.startswith(b"\x7fELF"):
        start, count = struct.unpack_from("<Q12xH", code, 40)
        sections = [struct.unpack_from("<4xI16xQQI", code, start + 64 * number) for number in range(count)]
        at, size, link = next(section[1:] for section in sections if section[0] == 2)
        strings, symbols = sections[link][1], struct.iter_unpack("<I2xH16x", code[at : at + size])
    else:
        assert code.startswith(b"\xcf\xfa\xed\xfe")
        command = 32
        while (header := struct.unpack_from("<II", code, command))[0] != 2:
            command += header[1]
        at, count, strings = struct.unpack_from("<III", code, command + 8)
        symbols = struct.iter_unpack("<IxB10x", code[at : at + 16 * count])
    return {code[strings + name :].partition(b"\0")[0].decode() for name, section in symbols if name and not section}


def run(script):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.split("\n")[:-1]


@pytest.mark.parametrize("target", TARGETS)
def test_a_call_to_the_c_library_would_be_seen_but_a_large_frame_needs_none(target):
    remainder = "define double @kernel(double %a, double %b) { %c = frem double %a, %b\n ret double %c }"
    assert {name.lstrip("_") for name in undefined_symbols(jit.compile_object(remainder, target))} == {"fmod"}
    assert not undefined_symbols(jit.compile_object(LARGE_FRAME, target))


def test_a_large_frame_runs():
    code = jit.Code(LARGE_FRAME, ["kernel"])
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(code.addresses[0])(16) == 16


def each_kind_of_kernel():
    x = rs.lazy(np.zeros((200, 256, 3), np.uint8))
    single, double, picks = x.astype(np.float32), x.astype(np.float64), np.random.default_rng(0).integers(0, 200, 500)
    yield from (x.transpose(2, 0, 1), rs.pad(x, 3), rs.fold(x, 258), rs.take(single, picks, 1), x[picks, picks])
    yield from ((single / 3).astype(np.float16), (double / 3).astype(np.float16), (single / 3).astype("bfloat16"))
    yield from (single.sum(1), single.max(0), x.sum(), double.min(2), double.mean((0, 2)))
    yield from (np.floor(single) % 3, rs.rint(double).astype(np.uint64), x.astype(np.int64) // (x + 1))
    yield from (rs.resize(x, (90, 99), axis=(0, 1)), rs.resize(single[..., 0], (90, 99)), rs.resize(x, 9, axis=1))
    for z in (single, double):
        yield from (np.cbrt(z @ np.ones((3, 3), z.dtype)), np.cumsum(np.cumsum(z, 0), 1))
        yield from (np.exp(z) + np.log(z) + np.tanh(z), np.sin(z) + np.arctan2(z, 2) + z**z)


@pytest.mark.parametrize("target", SWEPT_TARGETS)
def test_objects_need_no_symbol_from_elsewhere(target, monkeypatch, on_llvm, scale):
    sources = dict.fromkeys([driver.driver_source(target), module(formulas._source())])
    monkeypatch.setattr(recipes.Recipes, "may_add", lambda _: False)
    monkeypatch.setattr(llvm, "host", lambda: target)
    monkeypatch.setattr(table, "Code", lambda source, *_: sources.setdefault(source, mock.Mock(addresses=[0])))
    monkeypatch.setattr(resample, "Code", table.Code)
    monkeypatch.setattr(resample, "_code", resample._code.__wrapped__)
    monkeypatch.setattr(table, "_kernels", table.BoundedCache(999))
    monkeypatch.setattr(table.Table, "run", lambda *_: None)
    monkeypatch.setattr(llvm.pool, "run_alone", lambda _: lambda *_: None)
    for tensor in each_kind_of_kernel():
        tensor.compute()
    for seed in range(3 * scale):
        chain = chains.random_chain(rng := random.Random(seed))
        with schedule_like_large_work(rng, target.vector_bytes):
            rs.fuse(chain.apply, views=False)(chain.input)
    assert len(sources) > 25
    for source, is_minor in itertools.product(sources, (False, True)):
        assert not undefined_symbols(jit.compile_object(source, target, is_minor)), (is_minor, source)


@pytest.mark.parametrize(
    "options",
    ["--line 128 --page 16384", pytest.param("--vectors sse4", marks=[on_x86, pytest.mark.large])],
    ids=["apple", "sse4"],
)
def test_chains_with_other_lines_and_vectors(options, scale):
    command = [sys.executable, Path(__file__).parents[1] / "support/fuzz_processors.py", *options.split()]
    done = subprocess.run([*command, "--chains", str(4 * scale)], capture_output=True, text=True)
    assert done.stdout.strip() == f"{4 * scale} passed, 0 failed", done.stdout + done.stderr


def test_fuse_where_there_is_no_fork_affinity_sys_or_proc():
    script = """
    import os, pathlib
    for name in ("fork", "register_at_fork", "sched_getaffinity", "sched_yield", "sysconf"):
        vars(os).pop(name, None)

    def missing(path):
        raise FileNotFoundError(path)

    import numpy as np
    pathlib.Path.read_text = missing
    import restride as rs

    x = np.arange(2e6).reshape(1000, 2000)
    fused = rs.fuse(lambda x: np.pad(x, 1).T * 2)
    for backend in ("auto", "auto", "llvm"):
        with rs.config(backend=backend):
            print(np.array_equal(fused(x), np.pad(x, 1).T * 2))
    """
    assert run(script) == ["True"] * 3


def test_without_executable_memory_work_stays_on_numpy_with_one_warning():
    script = """
    import warnings
    import llvmlite.binding, numpy as np, restride as rs

    def refuse():
        raise PermissionError(13, "cannot allocate executable memory")

    llvmlite.binding.check_jit_execution = refuse
    x = np.arange(1e6).reshape(1000, 1000)
    fused = rs.fuse(lambda x: np.pad(x, 1).T * 2)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(8):
            assert np.array_equal(fused(x), np.pad(x, 1).T * 2) and np.array_equal(rs.lazy(x).T.compute(), x.T)
    print([warning.category.__name__ for warning in seen], "llvm" in rs.backends())
    try:
        with rs.config(backend="llvm"):
            fused(x)
    except rs.BackendError as error:
        print(error)
    """
    assert run(script) == [
        "['FusionWarning'] False",
        "the llvm backend needs executable memory, which this system refuses",
    ]


@pytest.fixture
def pretend(monkeypatch):
    def pretend(name, **functions):
        monkeypatch.setattr(system, "sys", SimpleNamespace(platform=name))
        monkeypatch.setattr(system, "_library", lambda: SimpleNamespace(**functions))
        monkeypatch.setattr(system, "data_caches", system.data_caches.__wrapped__)

    return pretend


def test_caches_on_linux(pretend, monkeypatch, tmp_path):
    pretend("linux")
    monkeypatch.setattr(system, "_LINUX_CACHES", tmp_path)
    assert (system.data_caches(), system.line_bytes(), host.__wrapped__().level1_bytes) == ((), 64, 32 << 10)
    rows = ["Data 1 48K 64", "Instruction 1 64K 64", "Unified 2 2048K 64", "Unified 3"]  # some ARM boards give no size
    for index, row in enumerate(rows):
        (folder := tmp_path / f"index{index}").mkdir()
        for name, text in zip(("type", "level", "size", "coherency_line_size"), row.split()):
            (folder / name).write_text(text + "\n")
    assert system.data_caches() == (Cache(1, 48 << 10, 64), Cache(2, 2 << 20, 64))


def test_caches_on_macos_are_those_of_the_fast_cores(pretend):
    known = {b"hw.l1dcachesize": 64 << 10, b"hw.l2cachesize": 4 << 20, b"hw.cachelinesize": 128}
    known |= {b"hw.perflevel0.l1dcachesize": 128 << 10, b"hw.perflevel0.l2cachesize": 12 << 20}
    pretend("darwin", sysctlbyname=lambda name, value, *_: setattr(value._obj, "value", known.get(name, 0)))
    assert (host.__wrapped__()[3:], system.line_bytes()) == (APPLE[3:], 128)


def test_caches_on_windows(pretend):
    def record(relation, level=0, size=0, kind=0):
        return struct.pack("<QI4xBBHII4x", 1, relation, level, 8, 64, size, kind)

    core = record(0) + record(2, 1, 32 << 10, 2) + record(2, 1, 64 << 10, 1) + record(2, 2, 1 << 20)
    records = core * 2 + record(2, 3, 32 << 20)

    def describe(buffer, size):
        size._obj.value = len(records)
        if buffer is not None:
            buffer.raw = records

    pretend("win32", GetLogicalProcessorInformation=describe)
    assert (host.__wrapped__()[3:], system.line_bytes()) == ((32 << 10, 1 << 20, 32 << 20), 64)


@pytest.mark.parametrize(("compiler", "driver", "works"), [(12, 12040, True), (12, 13000, True), (13, 12080, False)])
def test_a_cuda_compiler_newer_than_the_driver_is_named(compiler, driver, works, monkeypatch):
    pytest.importorskip("cuda.bindings")
    from restride.backend.gpu import cuda

    monkeypatch.setattr(cuda, "_compiler_major", lambda: compiler)
    monkeypatch.setattr(cuda.driver, "cuDriverGetVersion", lambda: (0, driver))
    if works:
        assert cuda._check_versions() is None
    else:
        with pytest.raises(rs.BackendError, match=r"NVRTC 13 .* CUDA 12 driver.*restride\[cuda12\]"):
            cuda._check_versions()
