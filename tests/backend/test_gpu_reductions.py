"""Reductions that are shared among a warp or a group of threads keep the plan's order of terms."""

import re

import numpy as np
import pytest
from graphs import reduced, run

import restride as rs
from restride.backend.gpu import mapping, reduce, runner

# The terms, the reduced axes, the operation, and the first stage's threads for a total: in a warp, and warps.
CASES = {
    "rows": ((37, 150), 1, "float64", "add", (16, 1)),
    "a few long rows": ((3, 1500), 1, "float32", "add", (16, 8)),
    "columns": ((7, 3, 9, 100), (0, 2), "float32", "add", (1, 1)),
    "long columns": ((101, 70), 0, "complex128", "add", (1, 8)),
    "several runs": ((5, 7, 45), (0, 2), "complex64", "add", (16, 1)),
    "two accumulators a thread": ((9, 2100), 1, "int8", "minimum", (32, 8)),
}


@pytest.fixture
def variants(monkeypatch):
    found, launches = [], reduce.launch_of
    monkeypatch.setattr(reduce, "launch_of", lambda *args: found.append(args[0][0].variant) or launches(*args))
    return found


def terms(shape, dtype):
    """Of many sizes, so that no other order gives the same sum."""
    generator = np.random.default_rng(0)
    values = generator.normal(size=(2, *shape)) * 10.0 ** generator.integers(-12, 12, shape)
    if np.dtype(dtype).kind == "i":
        return (127 - generator.exponential(20, shape).clip(max=255)).astype(dtype)
    return (values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


@pytest.mark.parametrize("backend", ["opencl", "cuda"], indirect=True)
@pytest.mark.parametrize(("shape", "axes", "dtype", "op", "threads"), CASES.values(), ids=CASES)
def test_bits_are_those_of_the_host(variants, monkeypatch, backend, shape, axes, dtype, op, threads):
    monkeypatch.setattr(mapping, "_SPAN_LIMIT", 3000)  # so that a launch has several boxes
    node = reduced(terms(shape, dtype), axes, op)
    with rs.config(backend="numpy"):
        expected = run(node)
    assert run(node).tobytes() == expected.tobytes()
    assert (variants[0].team, variants[0].warps) == threads


def test_cuda_shuffles_registers_and_needs_barriers_only_between_warps(variants, monkeypatch):
    from restride.backend.gpu import cuda, opencl

    monkeypatch.setattr(runner, "_kernels", runner.BoundedCache(16))
    monkeypatch.setattr(opencl._Launcher, "compile", lambda *_: None)
    monkeypatch.setattr(opencl._Launcher, "launch", lambda *_: None)
    for shape, axes, dtype, op, (team, warps) in CASES.values():
        variants.clear()
        with rs.config(backend="opencl"):
            run(reduced(terms(shape, dtype), axes, op))
        source = (cuda.PRELUDE + runner.kernel_source(variants[:1], 4)).encode()
        program = cuda.nvrtc.nvrtcCreateProgram(source, b"move.cu", 0, [], [])[1]
        assert not cuda.nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=sm_80"])[0]
        ptx = bytearray(cuda.nvrtc.nvrtcGetPTXSize(program)[1])
        cuda.nvrtc.nvrtcGetPTX(program, ptx)
        cuda.nvrtc.nvrtcDestroyProgram(program)
        found = [bool(re.search(pattern, ptx)) for pattern in (rb"shfl\.sync\.down", rb"bar\.sync", rb"\.local")]
        assert found == [team > 1, warps > 1, False]
