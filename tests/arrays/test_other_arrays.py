import types

import numpy as np
import pytest
from einops import array_api as einops
from oracle import assert_same

import restride as rs


class Exported:
    """An array that offers nothing but DLPack."""

    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


class Standard(Exported):
    def __array_namespace__(self):
        return types.SimpleNamespace(from_dlpack=lambda array: Standard(np.from_dlpack(array)))


def test_dlpack_in_and_out(backend):
    x = np.arange(12.0).reshape(3, 4)[::-1, ::2]
    assert_same(rs.transpose(Exported(x)), x.T)
    result = rs.transpose(Standard(x))
    assert type(result) is Standard
    assert_same(result.values, x.T)
    out = Exported(np.empty((2, 3)))
    assert rs.transpose(x, out=out) is out
    assert_same(out.values, x.T)


def test_dlpack_refusals():
    with pytest.raises(TypeError, match="DLPack"):
        rs.flip(Exported(np.array(["a"])))
    with pytest.raises(ValueError, match="read-only"):
        rs.flip(np.ones(2), out=Exported(np.broadcast_to(1.0, 2)))


def patches(x):
    x = einops.rearrange(x, "b c (h p) (w q) -> b (h w) (p q c)", p=2, q=3)
    packed, shapes = einops.pack([einops.repeat(x[:, 0], "b d -> b two d", two=2), x], "b * d")
    head, rest = einops.unpack(packed, shapes, "b * d")
    return einops.rearrange([rest[:, :2], head], "n b t d -> (b n) d t")


def test_einops_fuses_into_one_pass(backend):
    x, fused = np.arange(2 * 3 * 8 * 6, dtype=np.float32).reshape(2, 3, 8, 6), rs.fuse(patches)
    assert_same(fused(x), patches(x))
    assert fused.explain(x).passes == 1


def test_einops_with_an_unknown_extent():
    y, x = einops.rearrange(rs.input(("n", 6), "int64", "x"), "n (a b) -> b (n a)", a=2), np.arange(18).reshape(3, 6)
    assert_same(y.compute(x=x), einops.rearrange(x, "n (a b) -> b (n a)", a=2))


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: xp.concat(xp.broadcast_arrays(x[:1], x[:, :1]), axis=1),
        lambda xp, x: xp.squeeze(xp.expand_dims(xp.matrix_transpose(x), axis=0), axis=0).mT,
        lambda xp, x: xp.stack(xp.unstack(xp.flip(x, axis=1), axis=1)),
        lambda xp, x: xp.astype(xp.round(xp.clip(xp.divide(x, 2), min=1, max=4)), xp.result_type(xp.int8, xp.uint8)),
        lambda xp, x: xp.take(xp.roll(xp.positive(xp.asarray(x)), 1, axis=0), xp.asarray([2, 0]), axis=1),
        lambda xp, x: xp.tile(xp.repeat(xp.reshape(x, (-1,), copy=True), 2), (2,)),
    ],
)
def test_the_namespace_agrees_with_numpys(function):
    x = np.arange(12.0).reshape(3, 4)
    assert_same(rs.fuse(lambda x: function(x.__array_namespace__(), x))(x), function(np, x))


def test_the_namespace_names_what_it_lacks():
    x = rs.lazy(np.ones((2, 2)))
    with pytest.raises(AttributeError, match="sum is not an operation"):
        einops.reduce(x, "a b -> a", "sum")
    with pytest.raises(ValueError, match="api_version"):
        x.__array_namespace__(api_version="1999.12")


def test_a_mask_is_never_dropped():
    y, masked = rs.flip(rs.input((3,), "float64", "x")), np.ma.masked_less(np.arange(3.0), 1)
    y.compute(x=masked.data)  # now the plan is cached
    with pytest.raises(TypeError, match="mask"):
        y.compute(x=masked)
    with pytest.raises(TypeError, match="mask"):
        rs.map_tiles(lambda batch: np.ma.masked_less(batch, 2), np.arange(4.0), 2)
