"""Halo groups on devices, against the plain function."""

from unittest import mock

import numpy as np
import pytest

import restride as rs
from restride.backend.gpu import runner
from restride.plan.halos import machines
from tests.backend.test_gpu import library  # noqa: F401
from tests.support import stencils
from tests.support.fusing import fuse_as_numpy


@pytest.fixture
def groups(monkeypatch):
    """Each halo group that a device prepares during a test, with its launch."""
    found, original = [], runner.strip_launch

    def recorded(plan, group, native_half):
        found.append((group, original(plan, group, native_half)))
        return found[-1][1]

    monkeypatch.setattr(runner, "strip_launch", recorded)
    return found


@pytest.fixture
def without_running(monkeypatch):
    """Plans and launches are made for OpenCL, but nothing is compiled."""
    from restride.backend.gpu import opencl

    monkeypatch.setattr(runner, "_kernels", runner.BoundedCache(16))
    monkeypatch.setattr(opencl._Launcher, "compile", lambda *_: None)
    monkeypatch.setattr(opencl._Launcher, "launch", lambda *_: None)
    with rs.config(backend="opencl"):
        yield


def grid(*shape, dtype=np.float32):
    return (np.random.default_rng(0).random(shape) * 9).astype(dtype)


def neighbours(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]


def jacobi(u):
    for _ in range(4):
        u = np.pad(neighbours(u) * 0.25, 1)
    return u


def periodic(u):
    for _ in range(3):
        u = 0.25 * (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1))
    return u


def blur(x):
    weights = [0.05, 0.1, 0.2, 0.3, 0.2, 0.1, 0.05]
    rows = sum(weight * x[..., tap : x.shape[-1] - 6 + tap] for tap, weight in enumerate(weights))
    return sum(weight * rows[..., tap : x.shape[-2] - 6 + tap, :] for tap, weight in enumerate(weights))


def several_results(z):
    smooth = neighbours(neighbours(neighbours(z)))
    return smooth * 2, (smooth.real > 280).astype(np.int8), smooth.imag.astype(np.float16)


@pytest.mark.parametrize(("function", "shape"), [(jacobi, (1800, 1901)), (blur, (3, 3, 600, 601))])
def test_a_chain_of_stencils_is_one_launch(function, shape, library, groups):  # noqa: F811
    x, fused = grid(*shape), fuse_as_numpy(function)
    given = library.put(x)
    np.testing.assert_array_equal(library.get(fused(given)), function(x), strict=True)
    assert (fused.explain(given).passes, len(groups)) == (1, 1)


@pytest.mark.parametrize("function", [jacobi, periodic])
def test_a_group_may_overwrite_its_source(function, library, groups):  # noqa: F811
    x = grid(2600, 2601)
    given = library.put(x)
    fuse_as_numpy(function)(given, out=given)
    np.testing.assert_array_equal(library.get(given), function(x))
    assert [group.in_place for group, _ in groups] == [True]


def test_results_of_several_types_share_a_group(library, groups):  # noqa: F811
    z = grid(50, 122).view(np.complex64)
    with stencils.tiny_strips():
        results = fuse_as_numpy(several_results)(library.put(z))
    np.testing.assert_equal([*map(library.get, results)], [*several_results(z)])
    assert [len(group.written) for group, _ in groups] == [3]


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_a_complex_result_shares_its_reads_with_an_integer(dtype, library):  # noqa: F811
    def both(z):
        return z * z, (abs(z) > 1).astype(int)

    parts = np.random.default_rng(0).integers(-8, 9, (2, 37, 50)) / 8
    z = (parts[0] + 1j * parts[1]).astype(dtype)
    fused, given = fuse_as_numpy(both), library.put(z)
    np.testing.assert_equal([*map(library.get, fused(given))], [*both(z)])
    assert len(fused.explain(given)._plan.stages) == 1


def simulate_in_place(seed, library):  # noqa: F811
    """One of the fuzzer's programs, with its fields on the device and written back through `out=`."""
    function, arguments = stencils.Writer(seed).program().load({"np": np})

    def advanced(*fields):
        fields = [field.copy() for field in fields]
        function(*fields)
        return tuple(fields)

    fields = [np.ascontiguousarray(field) for field in arguments(seed)]
    given = tuple(map(library.put, fields))
    with stencils.tiny_strips(1200):
        fuse_as_numpy(advanced)(*given, out=given)
    np.testing.assert_equal([*map(library.get, given)], [*advanced(*fields)], err_msg=f"seed {seed}")


@pytest.mark.large
def test_random_simulations_in_place(library, groups):  # noqa: F811
    for seed in range(100, 130):
        simulate_in_place(seed, library)
    assert any(group.in_place for group, _ in groups)


@pytest.mark.large
def test_random_simulations_in_tiny_strips(groups):
    for seed in range(20):
        stencils.check(seed, "opencl")
    assert groups


def test_nvrtc_compiles_a_group(groups, without_running, monkeypatch):
    from restride.backend.gpu import cuda, opencl

    monkeypatch.setattr(opencl._Launcher, "native_half", True)
    with stencils.tiny_strips():
        fuse_as_numpy(several_results)(grid(50, 122).view(np.complex64))
    ((_, launch),) = groups
    assert cuda.compile_cubin(runner.strip_source(launch.variants, len(launch.buffers)), 80).startswith(b"\x7fELF")


def test_a_long_chain_is_cut_into_groups_that_fit_a_kernel(groups, without_running):
    def damped(u, *factors):
        for step in range(12):
            u = neighbours(u)
            for factor in factors[step::12]:
                u = u * factor
        return u

    factors = [np.full((1, 1), factor, np.float32) for factor in range(96)]
    with stencils.tiny_strips(3000):
        fuse_as_numpy(damped)(grid(200, 300), *factors)
    assert len(groups) > 1
    for group, launch in groups:
        assert group.workspace_bytes <= machines.DEVICE.kernel.workspace_bytes
        assert len(launch.buffers) <= machines.DEVICE.kernel.arrays


def test_strips_shrink_to_fit_shared_memory(groups, without_running):
    x = grid(320, 320)
    hopeful = machines.DEVICE._replace(workers=1, near_bytes=120_000, most_bytes=60_000)
    with stencils.tiny_strips(), mock.patch.object(machines, "DEVICE", hopeful):
        fuse_as_numpy(jacobi)(x)
    ((group, _),) = groups
    assert group.workspace_bytes <= machines.DEVICE.kernel.workspace_bytes


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (jacobi, (300, 300)),
        (lambda x: (x - x.max(1, keepdims=True)) / x.sum(1, keepdims=True), (8000, 500)),
        (lambda x: (x[:, 1:] + x[:, :-1])[1:] + (x[:, 1:] + x[:, :-1])[:-1], (2000, 2000)),
    ],
    ids=["small", "reductions", "one pass already"],
)
def test_no_group_is_formed_without_a_clear_gain(function, shape, groups, without_running):
    fuse_as_numpy(function)(np.zeros(shape, np.float32))
    assert not groups
