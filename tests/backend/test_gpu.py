"""Arrays that live on a device, with each library that can hold them."""

import random
import subprocess
import sys

import chains
import graphs
import numpy as np
import oracle
import pytest
from oracle import assert_same

import restride as rs
from restride.backend.gpu import mapping, patterns, runner
from tests.support.fusing import fuse_as_numpy


class PyOpenCL:
    backend = "opencl"

    def __init__(self):
        import pyopencl.array

        self.cl = pyopencl
        self.queue = pyopencl.CommandQueue(pyopencl.Context([pyopencl.get_platforms()[0].get_devices()[0]]))

    def put(self, x):
        return self.cl.array.to_device(self.queue, x)

    def get(self, x):
        return x.get()


class Torch:
    backend = "cuda"

    def put(self, x):
        return __import__("torch").from_numpy(x).cuda()

    def get(self, x):
        return x.cpu().numpy()


class CuPy:
    backend = "cuda"

    def put(self, x):
        return __import__("cupy").asarray(x)

    def get(self, x):
        return x.get()


needs_gpu = pytest.mark.skipif("cuda" not in rs.backends(), reason="needs an NVIDIA GPU")


@pytest.fixture(scope="module", params=[PyOpenCL, *(pytest.param(kind, marks=needs_gpu) for kind in (Torch, CuPy))])
def library(request):
    return request.param()


@pytest.fixture
def compiles(monkeypatch):
    """The sources of the kernels that are compiled during a test."""
    sources, original = [], runner.kernel_source
    monkeypatch.setattr(runner, "kernel_source", lambda *args: sources.append(original(*args)) or sources[-1])
    return sources


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


def test_results_stay_in_the_callers_library(library):
    mean = numbers(3, 1, 1)
    function = fuse_as_numpy(lambda x: (np.pad(x, ((4, 4), (0, 0), (0, 0)))[..., ::-1].transpose(2, 0, 1) - mean) / 3)
    x = numbers(40, 64, 3, dtype=np.uint8)
    given = library.put(x)
    result = function(given)
    assert type(result) is type(given)
    assert getattr(result, "queue", None) is getattr(given, "queue", None)
    assert function.explain(given).backend == library.backend
    assert_same(library.get(result), function.__wrapped__(x))


def test_views_and_out(library):
    x, canvas = numbers(30, 41), numbers(60, 50)
    out = library.put(canvas)
    rs.flip(library.put(x)[3:23:2, 1:], 1, out=out[5:35:3, 7:47])
    canvas[5:35:3, 7:47] = x[3:23:2, :0:-1]
    assert_same(library.get(out), canvas)


def test_out_may_overlap_an_input(library):
    x = numbers(5000)
    given = library.put(x)
    rs.flip(given[:4000], out=given[1000:])
    fuse_as_numpy(lambda a: a * 2 + 1)(given, out=given)
    assert_same(library.get(given), np.concatenate([x[:1000], x[3999::-1]]) * 2 + 1)


def test_out_may_overlap_an_input_in_another_sub_buffer(library):
    if library.backend != "opencl":
        pytest.skip("only OpenCL has sub-buffers")
    x = numbers(5120)
    whole = library.put(x)
    buffers = [whole.base_data.get_sub_region(start * x.itemsize, 4096 * x.itemsize) for start in (0, 1024)]
    source, out = (library.cl.array.Array(library.queue, 4096, x.dtype, data=each) for each in buffers)
    rs.flip(source, out=out)
    assert_same(library.get(whole), np.concatenate([x[:1024], x[4095::-1]]))


def test_two_outs_may_interleave_but_not_overlap(library):
    both, x, out = fuse_as_numpy(lambda x: (x, -x)), library.put(np.arange(1, 4)), library.put(np.zeros(6, int))
    with pytest.raises(ValueError, match="share memory"):
        both(x, out=(out[:3], out[2:5]))
    both(x, out=(out[::2], out[1::2]))
    assert library.get(out).tolist() == [1, -1, 2, -2, 3, -3]
    assert library.get(both(x, out=(out[:3], library.put(np.zeros(3, int))))[1]).tolist() == [-1, -2, -3]


def test_run_time_integers_may_be_on_either_side(library):
    x, indices = numbers(9, 20), np.array([3, 8, -1, 3])
    for given in (indices, library.put(indices), library.put(indices.repeat(2))[::2]):
        assert_same(library.get(rs.take(library.put(x), given, 0)), x[indices])
    assert_same(library.get(rs.slice(library.put(x), library.put(indices[:1]), [7])), x[3:7])
    with pytest.raises(IndexError, match="index 9"):
        rs.take(library.put(x), library.put(indices + 1), 0)


def test_extents_above_the_grid_limits(library):
    x = numbers(65536, 2)
    assert_same(library.get(rs.pad(library.put(x), 1, "reflect")), np.pad(x, 1, "reflect"))
    x = numbers(70000, 13, 13, dtype=np.uint8)
    assert_same(library.get(rs.swapaxes(library.put(x), 1, 2)), x.swapaxes(1, 2))


def test_a_join_of_more_arrays_than_a_kernel_has_arguments(library):
    parts = [np.full(n % 7, n, np.int32) for n in range(260)]
    assert_same(library.get(rs.concatenate([library.put(part) for part in parts])), np.concatenate(parts))


def test_a_new_shape_compiles_nothing(library, compiles):
    for number, shape in enumerate([(2, 3, 64, 64), (1, 3, 33, 71), (5, 4, 128, 20)]):
        compiles.clear()
        x = numbers(*shape, dtype=np.int16)
        result = rs.pad(library.put(x), {2: 2, 3: number + 1})
        assert_same(library.get(result), np.pad(x, [(0, 0), (0, 0), (2, 2), (number + 1, number + 1)]))
        assert not number or not compiles


def test_an_empty_result_launches_nothing(library, monkeypatch):
    monkeypatch.setattr(runner.StageOnDevice, "__call__", lambda *_: pytest.fail("a kernel was launched"))
    assert tuple(rs.slice(library.put(numbers(4, 5)), [3], [1]).shape) == (0, 5)


def test_clear_errors(library):
    given = library.put(numbers(4))
    with pytest.raises(rs.BackendError, match="different devices"):
        rs.concatenate([given, numbers(4)])
    with pytest.raises(rs.BackendError, match="different devices"):
        rs.flip(given, out=numbers(4))
    with rs.config(backend="llvm"), pytest.raises(rs.BackendError, match="llvm backend cannot run"):
        rs.flip(given)
    with pytest.raises(TypeError, match="only the numpy backend"):
        rs.astype(given, object)
    with pytest.raises((MemoryError, RuntimeError), match=r"(?i)allocat|memory"):
        rs.tile(given, 2**40)


def test_opencl_arrays_of_two_contexts_are_refused():
    with pytest.raises(rs.BackendError, match="different devices"):
        rs.concatenate([PyOpenCL().put(numbers(4)), PyOpenCL().put(numbers(4))])


def test_the_opencl_device_can_be_chosen():
    queue = PyOpenCL().queue
    for choice in (queue, queue.device, 0, queue.device.name[:6].upper()):
        with rs.config(backend="opencl", device=choice):
            assert rs.flip(np.arange(3.0)).tolist() == [2, 1, 0]
    with rs.config(backend="opencl", device="no such thing"), pytest.raises(rs.BackendError, match="no OpenCL device"):
        rs.flip(np.arange(3.0))


def test_missing_drivers_are_named_and_not_listed():
    script = """
import sys
sys.modules["pyopencl"] = None
import os, restride as rs
os.environ["CUDA_VISIBLE_DEVICES"] = ""
print(rs.backends())
for name in ("opencl", "cuda"):
    try:
        with rs.config(backend=name):
            rs.flip([1, 2])
    except (ImportError, rs.BackendError) as error:
        print(error)
"""
    listed, opencl, cuda = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[:3]
    assert listed == "['numpy', 'llvm']"
    assert "restride[opencl]" in opencl
    assert "driver" in cuda


def test_nvrtc_compiles_each_kind_of_kernel(monkeypatch):
    from restride.backend.gpu import cuda, opencl

    modes, original = set(), runner.kernel_source

    def compiled_for_cuda_too(variants, arguments):
        modes.update(variant.mode for variant in variants)
        assert cuda.compile_cubin(original(variants, arguments), 80).startswith(b"\x7fELF")
        return original(variants, arguments)

    monkeypatch.setattr(runner, "kernel_source", compiled_for_cuda_too)
    monkeypatch.setattr(runner, "_kernels", runner.BoundedCache(16))
    monkeypatch.setattr(patterns, "LEAST_BYTES", 0)
    monkeypatch.setattr(opencl._Launcher, "native_half", True)
    monkeypatch.setattr(opencl._Launcher, "compile", lambda *_: None)
    monkeypatch.setattr(opencl._Launcher, "launch", lambda *_: None)
    x = rs.lazy(numbers(64, 64, 3, dtype=np.float16))
    wide = x.astype(np.float64).clip(1, 9)
    with rs.config(backend="opencl"):
        for tensor in (
            x.transpose(2, 0, 1) / 3,
            x[..., 0].T,
            rs.pad(rs.lazy(numbers(64, 6, 7, dtype=np.uint8)), {1: 1, 2: 1}),
            rs.rint(wide).astype("bfloat16"),
            rs.resize(x.astype(np.uint8), (40, 9), axis=(0, 1), antialias=True),
            rs.resize(x, 90, axis=0, method="nearest"),
            rs.stack([x[[1, 5]], x[[2, 2]]], -1).astype(np.uint8),
            rs.paste(x.astype(np.complex64), np.arange(64)[:, None], (90,), axis=0),
        ):
            tensor.compute()
        terms = x.astype(np.complex64)
        graphs.run(graphs.reduced(terms, (0, 1)), graphs.reduced(x.reshape(64, -1), 1, "maximum"))
        graphs.run(*map(graphs.node_of, (x[0, :, 0][x.astype(np.uint8).clip(0, 63)], x * 2, x + 1)))
    assert modes == {"linear", "planes", "tiled", "gather", "reduce"}


@pytest.mark.parametrize("function", [np.concatenate, sum], ids=["join", "sum"])
def test_no_kernel_takes_more_buffers_than_the_device_allows(function, monkeypatch):
    from restride.backend.gpu import opencl

    counts, launch = [], opencl._Launcher.launch
    monkeypatch.setattr(opencl._Launcher, "most_buffers", lambda *_: 63)
    monkeypatch.setattr(opencl._Launcher, "launch", lambda *args: counts.append(len(args[3])) or launch(*args))
    arrays = [numbers(5) + n for n in range(70)]
    with rs.config(backend="opencl"):
        assert_same(fuse_as_numpy(lambda parts: function(parts))(arrays), function(arrays))
    assert len(counts) > 1 and max(counts) <= 63


def test_a_device_without_float64_adds_in_float32(monkeypatch):
    from restride.backend.gpu import opencl

    monkeypatch.setattr(opencl, "refusal", lambda plan, _: "no float64" if np.dtype("float64") in plan.dtypes else None)
    x = numbers(3, 500)
    with rs.config(backend="opencl"):
        assert_same(graphs.run(graphs.reduced(x, 1)), x.sum(1, keepdims=True))


def test_one_row_of_a_device_array_is_written_in_place(library):
    cache, row = library.put(numbers(8, 50)), library.put(-numbers(1, 50))
    function = fuse_as_numpy(lambda cache, row: np.concatenate([cache[:3], row, cache[5:3:-1], cache[6:]]))
    assert function.explain(cache, row, out=cache).bytes_written == 5 * 50 * 4
    expected = function(numbers(8, 50), -numbers(1, 50))
    assert_same(library.get(function(cache, row, out=cache)), expected)


@needs_gpu
def test_cuda_runs_on_the_current_stream():
    import torch

    function, stream = fuse_as_numpy(lambda x: x.T + 1), torch.cuda.Stream()
    x = torch.zeros(2048, 2048, device="cuda")
    function(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        x.fill_(5)
        result = function(x).cpu()
    assert (result == 6).all()


@needs_gpu
def test_cuda_offsets_past_32_bits():
    import torch

    x = torch.randint(0, 255, (70_001, 70_003), dtype=torch.uint8, device="cuda")
    assert rs.transpose(x).equal(x.T)
    assert rs.pad(x, 1, "wrap")[1:-1, 1:-1].equal(x)
    assert rs.take(x, [70_000, 5], 0).equal(x[[70_000, 5]])
    canvas = rs.paste(x[:2, None, :50], [[70_000, 69_000], [1, 2]], x.shape)
    assert canvas[70_000, 69_000:69_050].equal(x[0, :50])


@needs_gpu
@pytest.mark.parametrize("kind", [Torch, CuPy])
def test_chains_on_cuda_arrays(kind, scale):
    library, dtypes = kind(), list(map(np.dtype, ("float32", "uint8", "float16", "int64")))
    for seed in range(30 * scale):
        chain = chains.random_chain(random.Random(seed), dtypes, chains.LINEAR, layouts=False)
        assert_same(library.get(fuse_as_numpy(chain.apply)(library.put(chain.input))), chain.expected, chain)


@needs_gpu
def test_autograd_on_cuda():
    import torch

    x = torch.rand(2, 9, 9, dtype=torch.float64, device="cuda", requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: rs.unfold(x, (3, 3), 2, padding=1, mode="reflect"), x)
    windows = oracle.unfold(x.detach().cpu().numpy(), [3], [1], [1], [(0, 0)], [2])
    assert_same(rs.unfold(x, 3).detach().cpu().numpy(), windows)


@pytest.mark.parametrize("dtype", [np.uint8, np.float64, pytest.param(np.float16, marks=pytest.mark.large)])
def test_rows_that_share_sectors_are_written_through_a_table(library, monkeypatch, dtype):
    monkeypatch.setattr(patterns, "LEAST_BYTES", 0)
    joined, original = [], patterns.Patterns._joined
    monkeypatch.setattr(patterns.Patterns, "_joined", lambda *args: joined.append(args) or original(*args))

    def windows(x):
        padded = np.pad(np.pad(x, [(0, 0), (1, 2), (0, 0)], "reflect"), [(0, 0), (0, 0), (1, 1)], constant_values=7)
        return np.lib.stride_tricks.sliding_window_view(padded, (2, 3), (1, 2)).transpose(0, 3, 4, 1, 2) * 2

    x = numbers(301, 5, 7, dtype=dtype)
    assert_same(library.get(fuse_as_numpy(windows)(library.put(x))), windows(x))
    assert joined


@pytest.mark.parametrize("dtype", ["S3", "S6", "U3", "U4"])
def test_a_table_reads_every_word_of_a_constant(monkeypatch, dtype):
    monkeypatch.setattr(patterns, "LEAST_BYTES", 0)
    x, fill = numbers(600, 6, dtype=dtype), np.array("abcdef", dtype)
    with rs.config(backend="opencl"):
        result = rs.pad(x, [(0, 0), (1, 2)], constant_values=fill)
    assert_same(result, np.pad(x, [(0, 0), (1, 2)], constant_values=fill))


def test_boxes_too_large_for_32_bit_offsets_are_split(library, monkeypatch):
    monkeypatch.setattr(mapping, "_SPAN_LIMIT", 3000)
    x = numbers(37, 41, 5)
    assert_same(library.get(fuse_as_numpy(lambda x: x[::-1, 1:].T)(library.put(x))), x[::-1, 1:].T)
    starts = np.arange(37)[:, None] * 7 % 50
    pasted = fuse_as_numpy(lambda x: rs.paste(x, starts, (300,), axis=0))(library.put(x))
    assert_same(library.get(pasted), oracle.paste(x, starts, [300], [0]))


def test_asarray_of_a_tensor_copies_from_the_device(library):
    x = numbers(4, 5)
    assert_same(np.asarray(rs.lazy(library.put(x))[::-1]), x[::-1])


@pytest.mark.large
def test_a_kernel_of_many_expressions_unrolls_only_the_largest(library, compiles):
    def stencil(x):
        padded = np.pad(x, 2, constant_values=3)
        return sum(padded[i : i + 20, j : j + 31] for i in range(5) for j in range(5))

    x = numbers(20, 31)
    assert_same(library.get(fuse_as_numpy(stencil)(library.put(x))), stencil(x))
    assert sum(map(len, compiles)) < 200_000
