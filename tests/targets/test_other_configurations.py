"""Frameworks under settings that must be made before they are imported. Each check runs in a process of its own."""

import os
import subprocess
import sys

import numpy as np
import pytest
from oracle import assert_same

import restride as rs
from restride import ops
from restride.frontend.tensor import call


def run_alone(check, **environment):
    command = [sys.executable, __file__, check.__name__]
    paths = os.pathsep.join(sys.path)
    done = subprocess.run(command, env=os.environ | environment | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def check_query_planning():
    import dask.array as da
    from tiled import Recording

    assert da.array_expr_enabled()
    x = np.arange(60.0).reshape(10, 6)
    chunked = (da.from_array(x, (3, 6)).rechunk((4, 2)) + 1)[1:]  # Dask rewrites both steps
    x = (x + 1)[1:]
    padded = rs.pad(rs.flip(chunked, 0), 2, "reflect")
    assert isinstance(padded, da.Array)
    assert_same((padded * 2)[3:].compute(), np.pad(x[::-1], 2, "reflect")[3:] * 2)
    assert_same(rs.concatenate([chunked, x, Recording(x), chunked]).compute(), np.concatenate([x] * 4))
    assert_same(rs.transpose(chunked, out=np.empty((6, 9))), x.T)
    assert_same(rs.fuse(lambda a, b: a + b)(x, chunked).compute(), x + x)
    assert_same(rs.map_tiles(lambda t: t * 2, chunked, (4, 3), overlap=1).compute(), x * 2)
    assert_same(call(ops.sum, rs.lazy(chunked), 0).compute().compute(), x.sum(0))
    outs = np.empty_like(x), np.empty_like(x)
    rs.fuse(lambda a: (a + 1, a - 1))(chunked, out=outs)
    assert_same(outs, (x + 1, x - 1))


def test_dask_with_query_planning():
    run_alone(check_query_planning, DASK_ARRAY__QUERY_PLANNING="True")


def check_explicit_axes():
    import jax
    from jax.sharding import AxisType, NamedSharding
    from jax.sharding import PartitionSpec as P

    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)
    x = np.arange(48, dtype=np.float32).reshape(8, 6)
    sharded = jax.device_put(x, NamedSharding(mesh, P("a", None)))
    cases = [
        (lambda v: rs.clip(v, 3, 20), P("a", None)),
        (lambda v: rs.pad(v, 1), P("a", None)),
        (lambda v: rs.pad(v, (1, 0)), P(None, None)),
        (lambda v: rs.fold(v, 20, 2), P("a")),
        (lambda v: rs.transpose(rs.unfold(v, 3, 2, edge="pad")), P(None, None, "a")),
        (lambda v: rs.reshape(v, (1, -1)), P(None, "a")),
        (lambda v: rs.paste(v, np.arange(8)[:, None], 9, reduce="max"), P(None)),
        (lambda v: rs.take(v, np.array([7, 0, 3]), axis=0), P(None, None)),
    ]
    for function, spec in cases:
        for run in (function, jax.jit(function)):
            result = run(sharded)
            assert_same(result, function(x))
            assert jax.typeof(result).sharding.spec == spec, (jax.typeof(result), spec)
    both = jax.device_put(x.astype(np.int32), NamedSharding(mesh, P("a", "b")))
    assert_same(rs.fold(both, 20, 2, reduce="mean"), rs.fold(x.astype(np.int32), 20, 2, reduce="mean"))
    with jax.set_mesh(mesh):
        assert_same(rs.pad(sharded, 1), np.pad(x, 1))
        gradient = jax.grad(lambda v: rs.pad(rs.clip(v, 3, 20), 1).sum())(sharded)
    assert_same(gradient, ((x >= 3) & (x <= 20)).astype(np.float32))


@pytest.mark.large
def test_jax_with_explicit_mesh_axes():
    run_alone(check_explicit_axes, XLA_FLAGS="--xla_force_host_platform_device_count=4", JAX_PLATFORMS="cpu")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
