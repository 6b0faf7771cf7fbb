"""Float means whose sums pass the greatest float, against exact fractions."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from oracle import assert_same

import restride as rs

STARTS = np.array([[0], [1], [2], [3]])
WEIGHTS = {"none": None, "hann": "hann", "large": np.array([3e30, 1e30, 7e29]), "signed": np.array([-1.0, -3, -2])}


def huge_tiles(dtype):
    """Four windows of three cells, one cell apart."""
    parts = np.array([[1, 0.9, 0.8], [0.9, 1, -0.7], [0.7, -1, -0.9], [-0.9, -1, 1]])
    return (parts * float(ml_dtypes.finfo(dtype).max)).astype(dtype)


def folded(tiles, weights):
    return rs.fold(tiles, 6, reduce="mean", weights=weights)


def pasted(tiles, weights):
    return rs.paste(tiles, STARTS, 6, reduce="mean", weights=weights)


def stitched(tiles, weights):
    remaining = iter(tiles)
    return rs.map_tiles(lambda _: next(remaining)[None], np.zeros(6), 3, overlap=2, weights=weights)


def assert_is_the_mean(found, tiles, weights):
    shares = [1, 1, 1] if weights is None else [1, 4, 1] if isinstance(weights, str) else weights
    limits = ml_dtypes.finfo(tiles.dtype)
    assert found.dtype == tiles.dtype
    for cell, value in enumerate(np.asarray(found)):
        taps = [(tile, cell - tile) for tile in range(4) if 0 <= cell - tile < 3]
        total = sum(Fraction(float(tiles[tap])) * Fraction(shares[tap[1]]) for tap in taps)
        exact = total / sum(Fraction(shares[tap[1]]) for tap in taps)
        assert abs(float(value) - float(exact)) <= 2 * float(limits.eps) * float(limits.max)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("merge", [folded, pasted, stitched])
def test_every_dtype_and_kind_of_weights(without_compiling, merge, name, dtype):
    tiles = huge_tiles(dtype)
    assert_is_the_mean(merge(tiles, WEIGHTS[name]), tiles, WEIGHTS[name])


@pytest.mark.parametrize("name", ["none", "large"])
@pytest.mark.opencl_cases(1)
def test_every_backend(backend, name):
    tiles = huge_tiles(np.float32)
    for merge in (folded, pasted):
        assert_is_the_mean(merge(tiles, WEIGHTS[name]), tiles, WEIGHTS[name])


@pytest.mark.parametrize("name", ["none", "large"])
@pytest.mark.parametrize("merge", [folded, pasted])
def test_every_target(without_compiling, merge, name):
    import dask.array as da
    import jax
    import onnxruntime

    from restride.onnx import export

    tiles, weights = huge_tiles(np.float32), WEIGHTS[name]
    model = export(merge(rs.input(("n", "window"), name="x"), weights))
    for found in [
        jax.jit(lambda x: merge(x, weights))(tiles),
        onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": tiles})[0],
        merge(torch.tensor(tiles, requires_grad=True), weights).detach().numpy(),
        merge(da.from_array(tiles, 2), weights).compute(),
    ]:
        assert_is_the_mean(found, tiles, weights)


@pytest.mark.parametrize("count", [1, 2, 3, 64, 65, 1000])
def test_any_number_of_crops_on_one_cell(without_compiling, count):
    crops, starts = np.full((count, 2), 2.0**127, np.float32), np.zeros((count, 1), int)
    unknown = rs.paste(rs.input(("n", 2), name="crops"), rs.input(("n", 1), int, "starts"), 2, reduce="mean")
    assert_same(unknown.compute(crops=crops, starts=starts), crops[0])
    assert_same(rs.paste(crops, starts, 2, reduce="mean"), crops[0])


@pytest.mark.parametrize("weights", [None, "hann", "gaussian"])
@pytest.mark.parametrize("value", [np.finfo("f4").min, np.finfo("f8").max, np.complex64(3e38 - 2e38j)])
def test_the_greatest_value_comes_back_from_deep_overlaps(without_compiling, value, weights):
    x, options = np.full((12, 11), value), {"edge": "shift", "weights": weights}
    for mean in [
        rs.fold(rs.unfold(x, (8, 8), (1, 2), edge="shift"), x.shape, (1, 2), reduce="mean", **options),
        rs.map_tiles(lambda b: b, x, (8, 8), overlap=(7, 6), flips=(0, 1), **options),
    ]:
        np.testing.assert_allclose(mean / 2, x / 2, rtol=1e-6)


@pytest.mark.parametrize("name", ["none", "hann"])
@pytest.mark.parametrize("merge", [folded, pasted, stitched])
def test_infinities_stay(without_compiling, merge, name):
    tiles = np.zeros((4, 3), np.float32)
    tiles[0, 1], tiles[1, 2], tiles[2, 1], tiles[3, 1] = np.inf, np.inf, -np.inf, -np.inf
    assert_same(merge(tiles, WEIGHTS[name]), np.float32([0, np.inf, 0, np.nan, -np.inf, 0]))


def test_gradients_reach_large_weights():
    def plain(tiles, weights):
        cells = torch.tensor(STARTS + np.arange(3)).flatten()
        total, weight = (torch.zeros(6).index_add(0, cells, x.flatten()) for x in (tiles * weights, weights.repeat(4)))
        return total / weight

    operands = torch.arange(12.0).reshape(4, 3), torch.tensor([300.0, 100, 70])
    found, expected = (
        torch.func.grad(lambda *x, f=f: f(*x).square().sum(), (0, 1))(*operands) for f in (folded, plain)
    )
    torch.testing.assert_close(found, expected)
