"""Running totals, small products and their kin as NumPy code spells them: values, dtypes, strides and errors."""

# ruff: noqa: E501

import numpy as np
import pytest
from capturing import captured, check_script
from differential import compare
from skimage import color, transform

import restride as rs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def arguments(seed):
    """`x` and `u` are images, in C order for an even seed. `m` is a matrix, and `n` has NaNs and an infinity."""
    rng = np.random.default_rng(seed)
    x, m, n = (rng.integers(-9, 9, shape).astype("f4") / 4 for shape in ((4, 5, 3), (3, 3), (4, 6)))
    n[0], n[1, 1:], n[2, ::2], n[3, 0] = np.nan, np.nan, np.nan, np.inf
    x, u = (np.asarray(image, order="CF"[seed % 2]) for image in (x, rng.integers(0, 256, x.shape, "u1")))
    return x, u, m, n


def function_of(source):
    *statements, last = source.split("; ")
    scope = {"np": np}
    exec(f"def function(x, u, m, n): {'; '.join([*statements, f'return {last}'])}", scope)
    return scope["function"]


@pytest.mark.parametrize(
    "source",
    [
        "x.cumsum(), x.cumsum(1), np.cumsum(u, -1), np.cumsum(u, axis=0, dtype='u1'), (u > 99).cumsum(1), n.cumsum(1)",
        "x.cumprod(0), np.cumprod(u, 2), np.cumsum(x[0, 0, 0]), x.astype('f2').cumsum(0), (x * 1j).cumsum(1)",
        "np.maximum.accumulate(u), np.minimum.accumulate(n, 1), np.logical_or.accumulate(x, axis=2)",
        "np.nancumsum(n, 1), np.nancumprod(n, 0), np.bitwise_xor.accumulate(u, 1), np.add.accumulate(u, dtype=bool)",
        "y = np.zeros((5, 5, 3), 'f4'); np.cumsum(x, 0, out=y[1:]); x.cumsum(1, None, x); y",
        "np.add.outer(m[:, 0], m[1]), np.multiply.outer(u[0], m), np.outer(m, x[0]), np.less.outer(m[0], [0, 1])",
        "x @ m, x @ m.T, x @ m[0], m[0] @ m, m[0] @ m[1], m @ x.transpose(0, 2, 1), x[:, None] @ np.stack([m, m])",
        "u @ m, u @ u[0, :3], u @ [1, 2, 3], [[1, 2, 3]] @ m, (u > 99) @ (m > 0), x.astype('f2') @ m.astype('f2')",
        "np.matmul(x, m), np.dot(x, m), x.dot(m[0]), np.dot(m, x[:, :3]), np.inner(x, m), np.dot(m.T, m.T), n.T @ n",
        "np.tensordot(x, m, (2, 1)), np.tensordot(m, x, ([0], [2])), np.tensordot(x[:2, :3], m[:2], ([0, 1], [0, 1]))",
        "np.einsum('hwc,dc->hwd', x, m), np.einsum('hwc,dc->dhw', x, m), np.einsum('...c, cd', u, m)",
        "np.einsum('ij,jk', m, m), np.einsum('ba,aC', m, m), np.einsum('i...,i...->...', x, x), np.einsum('i,i', *m[:2])",
        "np.einsum('hwc,cd,hwd->hw', x, m, x), np.einsum('ij,kj->ijk', m[:, :1], m), np.einsum('hwc,d->hw', x, m[0, :2])",
        "np.nanvar(n, 1), np.nanstd(n, 0), np.nanstd(n[:3]), np.nanvar(n, 1, ddof=1, keepdims=True), np.nanstd(u, (0, 1))",
        "np.cbrt(x), np.cbrt(n), np.cbrt(u)",
        "np.isin(u, [1, 200, 300]), np.isin(x, (0.25, 1), invert=True), np.isin(n, n[2:, :2]), np.isin(u, u[0, 0, 0])",
        "np.isin(x, 0.1), np.isin(u > 9, [1]), np.isin(u, m)",
    ],
)
def test_it_is_fused_whole(source, without_compiling):
    rounds = any(name in source for name in ("nanvar", "cbrt"))
    compare(rs.fuse(function_of(source), strict=True), function_of(source), arguments, range(2), rounds=rounds)


@pytest.mark.parametrize(
    "source",
    [
        *("x.cumsum(3)", "x.cumsum((0, 1))", "x.cumsum(True)", "np.add.accumulate(x, None)", "x.cumsum(0, out=m)"),
        *("np.add.accumulate(x[0, 0, 0])", "np.bitwise_or.accumulate(x)", "np.logical_or.accumulate(u, dtype='u1')"),
        *("np.subtract.accumulate(x)", "np.cumsum(x / 7, 0, out=x.astype('f8'))", "(x * 1j).cumprod(0)"),
        *("x @ n", "x @ m[:1]", "x @ 2", "x @ x[:2, :3]", "np.dot(x, m[:1])", "np.dot(x, 2)", "np.matmul(x, m, out=x)"),
        *("x.reshape(5, 12) @ x.reshape(12, 5)", "x[..., :0] @ m[:0]", "(x * 1j) @ m", "x @= m; x"),
        *("x[u[..., 0] > 99] @ m", "m[0] @ x[u[..., 0] > -1][:3]", "y = x[u > 99]; np.matmul(y, y), y @ y"),
        *(
            "np.einsum('ii,ij', m, m)",
            "np.einsum('ij,jk->iz', m, m)",
            "np.einsum('ij,j', x, m)",
            "np.einsum('ij', m, m)",
        ),
        *("np.einsum('...c,c->', x, m[0])", "np.einsum('ij,jk->ii', m, m)", "np.einsum('. ..j,j', x, m[0])"),
        *(
            "np.einsum('hwc,dc->dhw', x, m, optimize=True)",
            "np.einsum(m, [0, 1], m, [1, 2])",
            "np.einsum('ij,jk', m, n)",
        ),
        *(
            "np.isin(u, np.arange(99))",
            "np.isin(u, [])",
            "np.isin(u, {1, 2})",
            "np.isin(u, ['a'])",
            "np.isin(u, [2**70])",
        ),
        *("np.isin(x, [1], kind='table')", "np.nanstd(n, dtype='f8')", "np.nanvar(n, 2)", "np.nanvar(x * 1j)"),
    ],
)
def test_other_arguments_are_left_to_numpy(source, without_compiling):
    compare(rs.fuse(function_of(source)), function_of(source), arguments, [0], rounds=True)


def test_a_product_is_as_accurate_as_blas(backend):
    x, m = np.random.default_rng(0).normal(size=(2, 999, 3)).astype("f4")
    exact, size = x.astype("f8") @ m[:3], np.abs(x) @ np.abs(m[:3])
    ours, theirs = (np.abs(found - exact) / size for found in (rs.fuse(np.matmul)(x, m[:3]), x @ m[:3]))
    assert ours.mean() <= theirs.mean() * 1.05 and ours.max() <= 1.5 * np.finfo("f4").eps


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_rgb2lab_is_one_pass(dtype, on_llvm):
    image = (np.random.default_rng(0).random((90, 70, 3)) ** 3 * (255 if dtype == "uint8" else 1)).astype(dtype)
    fused = rs.fuse(color.rgb2lab, strict=True)
    assert (fused.explain(image).passes, fused.explain(image).boxes) == (1, 1)
    np.testing.assert_allclose(fused(image), color.rgb2lab(image), atol=2e-4)


def test_a_box_mean_through_an_integral_image(on_llvm):
    integral_image = transform.integral_image

    def box_mean(x):
        sums = integral_image(np.pad(x, (3, 2), "reflect"))
        return (sums[5:, 5:] - sums[:-5, 5:] - sums[5:, :-5] + sums[:-5, :-5]) / 25

    x = np.random.default_rng(0).random((40, 50), "f4")
    assert rs.fuse(box_mean).explain(x).passes == 3
    assert np.array_equal(rs.fuse(box_mean, strict=True)(x), box_mean(x))


def test_an_outer_sum_of_small_arrays_is_put_off():
    def relaxed(d):
        return np.minimum(d, np.add.outer(d[:, 3], d[3]))

    d = np.random.default_rng(0).random((200, 200))
    with captured("default"):
        explanation = rs.fuse(relaxed).explain(d)
    assert explanation.passes == 1 and explanation.bytes_read < 1.1 * d.nbytes


def test_floyd_warshall_under_default_settings():
    source = """
def f(a, b):
    for k in range(12):
        a = np.minimum(a, np.add.outer(a[:, k], a[k]))
        np.minimum(b, np.add.outer(b[:, k], b[k]), out=b)
    return a.cumsum(1)[:, :3] @ b[:3]
"""
    check_script(source, "compiled")
